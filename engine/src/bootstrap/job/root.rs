//! The root's side of the exchange: it gathers from all, and tells all.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::Credentials;
use super::listening::Listening;
use super::session::{
    self, JoinRequest, JoinResult, MAX_OPENING, MAX_REQUEST, Nonce, Session, pack,
};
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
    listener: Option<Listening>,
    pending: VecDeque<PendingConnection>,
    /// This process's index.
    own: usize,
    /// By process. This one's entry stays empty.
    members: Vec<Option<Member>>,
    /// Whether the places come from our own settings, and not from a launcher.
    pub is_by_hand: bool,
    secret: Credentials,
    job_id: Nonce,
    last_refusal: Option<String>,
    refusals: u64,
    /// The limit on open files before and after, if it had to be raised for a socket to each
    /// process.
    file_limit: Option<(Rlimit, Rlimit)>,
}

impl Root {
    pub fn new(
        listener: Listening,
        (own, processes): (u32, u32),
        secret: Credentials,
        job_id: Nonce,
    ) -> Root {
        let members = (0..processes).map(|_| None).collect();
        let (limit, sockets) =
            (getrlimit(Resource::Nofile), u64::from(processes) + MAX_UNAUTHENTICATED as u64);
        let file_limit =
            limit.current.filter(|&current| current < 2 * sockets).and_then(|current| {
                let current = Some((current + sockets).min(limit.maximum.unwrap_or(u64::MAX)));
                let raised = Rlimit { current, ..limit };
                setrlimit(Resource::Nofile, raised).ok().map(|()| (limit, raised))
            });
        Root {
            listener: Some(listener),
            pending: VecDeque::new(),
            own: own as usize,
            members,
            is_by_hand: false,
            secret,
            job_id,
            last_refusal: None,
            refusals: 0,
            file_limit,
        }
    }

    /// Every process gets every contribution if it `spreads`. Otherwise process 0 does, and the
    /// others only word that all have come.
    pub fn round(
        &mut self,
        own: Vec<u8>,
        timeout: Duration,
        spreads: bool,
    ) -> Result<Vec<Vec<u8>>, String> {
        let all = self.gather(timeout).map(|()| {
            let others =
                self.members.iter_mut().flatten().filter_map(|member| member.contribution.take());
            let mut all = Vec::from_iter(others);
            all.insert(self.own, own);
            all
        });
        let result = |has_all: bool| -> JoinResult {
            let all = all.as_ref().map_err(String::clone)?;
            Ok((self.job_id, pack(if has_all { all } else { &[] })?))
        };
        let (for_others, for_first) =
            (result(spreads), (!spreads && self.own > 0).then(|| result(true)));
        (self.listener, self.pending) = (None, VecDeque::new());
        let deadline = Instant::now() + RESULT_TIMEOUT;
        for (process, member) in self.members.iter_mut().enumerate() {
            let Some(member) = member else { continue };
            let result = for_first.as_ref().filter(|_| process == 0).unwrap_or(&for_others);
            // One that cannot be told has gone, which the next round or first contact will show.
            let _ = member.stream.send(&member.session.seal(result), deadline);
        }
        all.map(|all| if spreads || self.own == 0 { all } else { Vec::new() })
    }

    fn missing(&self) -> impl Iterator<Item = usize> {
        let is_missing = |&process: &usize| {
            let member = self.members[process].as_ref();
            process != self.own && member.is_none_or(|member| member.contribution.is_none())
        };
        (0..self.members.len()).filter(is_missing)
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
                self.missing().filter(|process| self.members[*process].is_some()).collect();
            let members = awaited
                .iter()
                .flat_map(|process| &self.members[*process])
                .map(|member| &member.stream);
            let streams = members.chain(self.pending.iter().map(|connection| &connection.stream));
            let listeners = self.listener.iter().flat_map(|listener| &listener.sockets);
            let sockets = streams.map(|stream| &stream.socket).chain(listeners);
            let ready = wait(sockets, PollFlags::IN, start + wake_after);
            let mut ready = ready
                .map_err(|error| {
                    format!("process {} cannot wait for the others: {error}", self.own)
                })?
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
                .map_err(|error| format!("process {} cannot take calls: {error}", self.own))?;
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
        if let Some(member) = &mut self.members[process]
            && let Some(sealed) = member.stream.try_receive(MAX_REQUEST)?
        {
            let request: JoinRequest =
                member.session.open(&sealed).ok_or(io::ErrorKind::InvalidData)?;
            member.contribution = Some(request.contribution);
        }
        Ok(())
    }

    fn accept_connections(&mut self) -> io::Result<()> {
        let most = self.missing().count() + MAX_UNAUTHENTICATED;
        for _ in 0..MAX_UNAUTHENTICATED {
            let mut stream = match self.listener.as_ref().map(Listening::accept) {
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
        let awaited = self.members.iter().filter(|member| member.is_none()).count() - 1;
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
        let most = if connection.session.is_some() { MAX_REQUEST } else { MAX_OPENING };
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
        let Some(JoinRequest { process, processes, contribution }) = session.open(&message) else {
            let _ = connection.stream.send(&[], Instant::now());
            return Err(
                "it belongs to another job, or its SPINWIRE_KEY differs from the root's".into()
            );
        };
        if let Err(refusal) = self.secret.check_user(&connection.stream) {
            let _ = connection.stream.send(&[], Instant::now());
            return Err(refusal.to_string());
        }
        let (own, size) = (self.own, self.members.len());
        let (rank_name, size_name) = if self.is_by_hand {
            ("SPINWIRE_RANK=", "SPINWIRE_SIZE")
        } else {
            ("the launcher's rank ", "the job's size")
        };
        let reason = match self.members.get_mut(process as usize) {
            _ if processes as usize != size => {
                format!(
                    "{size_name} is {processes} in process {process}, but {size} in process {own}"
                )
            }
            Some(place @ None) if process as usize != own => {
                *place = Some(Member {
                    stream: connection.stream,
                    session,
                    contribution: Some(contribution),
                });
                return Ok(());
            }
            _ => format!("another process already has {rank_name}{process}"),
        };
        let _ =
            connection.stream.send(&session.seal(&JoinResult::Err(reason.clone())), Instant::now());
        Err(reason)
    }
}

impl Drop for Root {
    fn drop(&mut self) {
        // If it has changed since, something else relies on it.
        if let Some((before, raised)) = self.file_limit
            && getrlimit(Resource::Nofile) == raised
        {
            let _ = setrlimit(Resource::Nofile, before);
        }
    }
}
