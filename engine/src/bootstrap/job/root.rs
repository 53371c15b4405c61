//! Process 0's side of the exchange: it gathers from all, and tells all.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::Credentials;
use super::session::{self, Claim, JoinResult, MAX_CLAIM, MAX_OPENING, Nonce, Session, pack};
use super::socket::{Stream, wait};

/// How many connections beyond the job's own may be in line before the oldest is dropped.
const MAX_UNAUTHENTICATED: usize = 64;
/// How long the processes may take to read the join's result.
const RESULT_TIMEOUT: Duration = Duration::from_secs(30);
/// A process of the job shows the key sooner than this.
const AUTH_TIMEOUT: Duration = Duration::from_secs(1);
/// After so long, the log says who is being waited for.
const LOG_MISSING_AFTER: Duration = Duration::from_secs(5);

/// Someone who has connected and not yet shown the key.
struct PendingConnection {
    stream: Stream,
    nonce: Nonce,
    session: Option<Session>,
    since: Instant,
}

struct Member {
    stream: Stream,
    session: Session,
    contribution: Option<Vec<u8>>,
}

pub(super) struct Root {
    /// Closed once every process has come.
    listener: Option<OwnedFd>,
    pending: VecDeque<PendingConnection>,
    /// Entry `i` is process `i + 1`.
    members: Vec<Option<Member>>,
    secret: Credentials,
    job_id: Nonce,
    last_refusal: Option<String>,
    refusals: u64,
    /// The limit on open files, if it had to be raised for a socket to each process.
    file_limit: Option<Rlimit>,
}

impl Root {
    pub fn new(listener: OwnedFd, processes: u32, secret: Credentials, job_id: Nonce) -> Root {
        let members = (1..processes).map(|_| None).collect();
        let (limit, sockets) =
            (getrlimit(Resource::Nofile), u64::from(processes) + MAX_UNAUTHENTICATED as u64);
        let file_limit =
            limit.current.filter(|&current| current < 2 * sockets).and_then(|current| {
                let current = Some((current + sockets).min(limit.maximum.unwrap_or(u64::MAX)));
                setrlimit(Resource::Nofile, Rlimit { current, ..limit }).ok().map(|()| limit)
            });
        Root {
            listener: Some(listener),
            pending: VecDeque::new(),
            members,
            secret,
            job_id,
            last_refusal: None,
            refusals: 0,
            file_limit,
        }
    }

    /// Returns every contribution. The others get them too, or else only word that all have come.
    pub fn round(
        &mut self,
        own: Vec<u8>,
        timeout: Duration,
        spreads: bool,
    ) -> Result<Vec<Vec<u8>>, String> {
        let all = self.gather(timeout).map(|()| {
            let others =
                self.members.iter_mut().flatten().filter_map(|member| member.contribution.take());
            Vec::from_iter(std::iter::once(own).chain(others))
        });
        let told = |all: &Vec<_>| (self.job_id, pack(if spreads { all } else { &[] }));
        let join_result: JoinResult = all.as_ref().map(told).map_err(String::clone);
        (self.listener, self.pending) = (None, VecDeque::new());
        let deadline = Instant::now() + RESULT_TIMEOUT;
        for member in self.members.iter_mut().flatten() {
            // One that cannot be told has gone, which the next round or first contact will show.
            let _ = member.stream.send(&member.session.seal(&join_result), deadline);
        }
        all
    }

    fn missing(&self) -> impl Iterator<Item = usize> {
        let is_missing =
            |member: &Option<Member>| member.as_ref().is_none_or(|m| m.contribution.is_none());
        (1..)
            .zip(&self.members)
            .filter(move |(_, member)| is_missing(member))
            .map(|(process, _)| process)
    }

    /// Nothing here waits for any one socket, so a caller that says nothing holds up nobody.
    fn gather(&mut self, timeout: Duration) -> Result<(), String> {
        let start = Instant::now();
        // Once all have come, a long wait is the program's own affair.
        let mut wake_after =
            if self.listener.is_some() { LOG_MISSING_AFTER.min(timeout) } else { timeout };
        while self.missing().next().is_some() {
            if start.elapsed() >= timeout {
                let refusal =
                    self.last_refusal.iter().map(|why| format!("; a caller was refused: {why}"));
                return Err(format!(
                    "{} did not arrive within {timeout:?}{}",
                    self.name_missing(),
                    String::from_iter(refusal)
                ));
            } else if start.elapsed() >= wake_after {
                tracing::warn!(
                    "still waiting for {} to join the job, for up to {timeout:?}",
                    self.name_missing()
                );
                wake_after = timeout;
            }
            let awaited: Vec<_> =
                self.missing().filter(|process| self.members[process - 1].is_some()).collect();
            let members = awaited
                .iter()
                .flat_map(|process| &self.members[process - 1])
                .map(|member| &member.stream);
            let streams = members.chain(self.pending.iter().map(|connection| &connection.stream));
            let sockets = streams.map(|stream| &stream.socket).chain(&self.listener);
            let ready = wait(sockets, PollFlags::IN, start + wake_after);
            let mut ready = ready
                .map_err(|error| format!("process 0 cannot wait for the others: {error}"))?
                .into_iter();
            for (process, _) in
                awaited.into_iter().zip(&mut ready).filter(|(_, is_ready)| *is_ready)
            {
                self.read_member(process)
                    .map_err(|cause| format!("process {process} left: {cause}"))?;
            }
            for (connection, is_ready) in
                std::mem::take(&mut self.pending).into_iter().zip(&mut ready)
            {
                if !is_ready {
                    self.pending.push_back(connection);
                } else if let Err(reason) = self.read_pending(connection) {
                    self.note_refusal(reason);
                }
            }
            self.accept_connections()
                .map_err(|error| format!("process 0 cannot take calls: {error}"))?;
        }
        Ok(())
    }

    /// Strangers must not flood the log.
    fn note_refusal(&mut self, reason: String) {
        if self.last_refusal.as_ref() != Some(&reason) {
            self.refusals += 1;
            if self.refusals <= 4 || self.refusals.is_power_of_two() {
                tracing::warn!("refused a caller at the job's root: {reason}");
            }
            self.last_refusal = Some(reason);
        }
    }

    fn name_missing(&self) -> String {
        const SHOWN: usize = 32;
        let names: Vec<_> = self.missing().take(SHOWN).map(|process| process.to_string()).collect();
        match self.missing().count() {
            1 => format!("process {}", names[0]),
            ..=SHOWN => format!("processes {}", names.join(", ")),
            count => format!("processes {} and {} more", names.join(", "), count - SHOWN),
        }
    }

    fn read_member(&mut self, process: usize) -> io::Result<()> {
        if let Some(member) = &mut self.members[process - 1]
            && let Some(sealed) = member.stream.try_receive(MAX_CLAIM)?
        {
            let claim: Claim = member.session.open(&sealed).ok_or(io::ErrorKind::InvalidData)?;
            member.contribution = Some(claim.contribution);
        }
        Ok(())
    }

    fn accept_connections(&mut self) -> io::Result<()> {
        let most = self.missing().count() + MAX_UNAUTHENTICATED;
        for _ in 0..MAX_UNAUTHENTICATED {
            let mut stream = match self.listener.as_ref().map(Stream::accept) {
                Some(Ok(stream)) => stream,
                Some(Err(error)) if error.raw_os_error() == Some(libc::EMFILE) => {
                    return self.make_room(error);
                }
                _ => break,
            };
            let nonce = crate::sys::random().map_err(io::Error::other)?;
            if stream.send(&session::opening(&nonce), Instant::now()).is_ok() {
                self.pending.push_back(PendingConnection {
                    stream,
                    nonce,
                    session: None,
                    since: Instant::now(),
                });
            }
            if self.pending.len() > most {
                self.pending.pop_front();
            }
        }
        Ok(())
    }

    /// The descriptors have run out. That ends the job only if strangers cannot be the cause.
    fn make_room(&mut self, error: io::Error) -> io::Result<()> {
        let awaited = self.members.iter().filter(|member| member.is_none()).count();
        if self.pending.len() < awaited {
            return Err(error);
        }
        let is_overdue =
            self.pending.front().is_some_and(|first| first.since.elapsed() > AUTH_TIMEOUT);
        if self.pending.len() > awaited || is_overdue {
            self.pending.pop_front();
            self.note_refusal("there are too few descriptors; raise `ulimit -n`".into());
        } else {
            // The listener stays readable, so the next wait would end at once.
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    }

    /// Makes the connection a member, puts it back in line, or says why it is refused.
    fn read_pending(&mut self, mut connection: PendingConnection) -> Result<(), String> {
        let most = if connection.session.is_some() { MAX_CLAIM } else { MAX_OPENING };
        let Some(message) =
            connection.stream.try_receive(most).map_err(|error| error.to_string())?
        else {
            self.pending.push_back(connection);
            return Ok(());
        };
        let Some(mut session) = connection.session else {
            let theirs = session::read_opening(&message)?;
            connection.session = Some(Session::new(&self.secret.key, &connection.nonce, &theirs));
            return self.read_pending(connection);
        };
        let Some(Claim { process, processes, contribution }) = session.open(&message) else {
            let _ = connection.stream.send(&[], Instant::now());
            return Err("its SPINWIRE_KEY differs from process 0's".into());
        };
        if let Err(refusal) = self.secret.check_user(&connection.stream) {
            let _ = connection.stream.send(&[], Instant::now());
            return Err(refusal.to_string());
        }
        let size = self.members.len() + 1;
        let reason = match self.members.get_mut((process as usize).wrapping_sub(1)) {
            _ if processes as usize != size => {
                format!(
                    "SPINWIRE_SIZE is {processes} in process {process}, but {size} in process 0"
                )
            }
            Some(place @ None) => {
                *place = Some(Member {
                    stream: connection.stream,
                    session,
                    contribution: Some(contribution),
                });
                return Ok(());
            }
            _ => format!("another process already has SPINWIRE_RANK={process}"),
        };
        let _ =
            connection.stream.send(&session.seal(&JoinResult::Err(reason.clone())), Instant::now());
        Err(reason)
    }
}

impl Drop for Root {
    fn drop(&mut self) {
        let _ = self.file_limit.map(|limit| setrlimit(Resource::Nofile, limit));
    }
}
