//! Process 0's side of the exchange: it gathers from all, and tells all.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;

use super::session::{self, Claim, MAX_CLAIM, MAX_OPENING, Nonce, Session, Verdict};
use super::socket::{Stream, wait};
use crate::wire::key::Key;

/// How many callers beyond the job's own may be in line before the oldest is dropped.
const STRANGERS: usize = 64;
/// How long a process may take to read a verdict.
const TELLING: Duration = Duration::from_secs(10);

/// Someone who has connected and not yet shown the key.
struct Caller {
    stream: Stream,
    nonce: Nonce,
    session: Option<Session>,
}

struct Member {
    stream: Stream,
    session: Session,
    contribution: Option<Vec<u8>>,
}

pub(super) struct Root {
    /// Closed once every process has come.
    listener: Option<OwnedFd>,
    callers: VecDeque<Caller>,
    /// Entry `i` is process `i + 1`.
    members: Vec<Option<Member>>,
    secret: Key,
    job_id: Nonce,
    last_refusal: Option<String>,
}

impl Root {
    pub fn new(listener: OwnedFd, processes: u32, secret: Key, job_id: Nonce) -> Root {
        let members = (1..processes).map(|_| None).collect();
        let (listener, callers) = (Some(listener), VecDeque::new());
        Root { listener, callers, members, secret, job_id, last_refusal: None }
    }

    pub fn round(&mut self, own: Vec<u8>, timeout: Duration) -> Verdict {
        let verdict = self.gather(timeout).map(|()| {
            let others = self.members.iter_mut().flatten().filter_map(|m| m.contribution.take());
            (self.job_id, std::iter::once(own).chain(others).collect())
        });
        (self.listener, self.callers) = (None, VecDeque::new());
        let deadline = Instant::now() + TELLING;
        for member in self.members.iter_mut().flatten() {
            // One that cannot be told has gone, which the next round or first contact will show.
            let _ = member.stream.send(&member.session.seal(&verdict), deadline);
        }
        verdict
    }

    fn gather(&mut self, timeout: Duration) -> Result<(), String> {
        let deadline = Instant::now() + timeout;
        loop {
            self.answer_callers()
                .map_err(|error| format!("process 0 cannot take calls: {error}"))?;
            self.hear_members()?;
            let is_missing =
                |member: &Option<Member>| member.as_ref().is_none_or(|m| m.contribution.is_none());
            let missing: Vec<_> =
                (1..).zip(&self.members).filter(|(_, m)| is_missing(m)).map(|(n, _)| n).collect();
            if missing.is_empty() {
                return Ok(());
            }
            let members = self.members.iter().flatten().filter(|m| m.contribution.is_none());
            let streams = self.callers.iter().map(|c| &c.stream).chain(members.map(|m| &m.stream));
            let sockets = self.listener.iter().chain(streams.map(|stream| &stream.socket));
            wait(sockets, PollFlags::IN, deadline).map_err(|error| match error.kind() {
                ErrorKind::TimedOut => self.describe_missing(&missing, timeout),
                _ => format!("process 0 cannot wait for the others: {error}"),
            })?;
        }
    }

    fn describe_missing(&self, missing: &[u32], timeout: Duration) -> String {
        const SHOWN: usize = 16;
        let names: Vec<_> = missing.iter().take(SHOWN).map(u32::to_string).collect();
        let more = missing.len().saturating_sub(SHOWN);
        format!(
            "process{} {}{} did not arrive within {timeout:?}{}",
            if missing.len() > 1 { "es" } else { "" },
            names.join(", "),
            if more > 0 { format!(" and {more} more") } else { String::new() },
            self.last_refusal
                .as_ref()
                .map_or(String::new(), |why| format!("; a caller was refused: {why}")),
        )
    }

    fn hear_members(&mut self) -> Result<(), String> {
        for (process, member) in (1..).zip(&mut self.members) {
            let Some(member) = member.as_mut().filter(|m| m.contribution.is_none()) else {
                continue;
            };
            let left = |cause: &dyn std::fmt::Display| format!("process {process} left: {cause}");
            if let Some(sealed) = member.stream.try_receive(MAX_CLAIM).map_err(|e| left(&e))? {
                let claim: Claim = member.session.open(&sealed).ok_or_else(|| left(&"bad seal"))?;
                member.contribution = Some(claim.contribution);
            }
        }
        Ok(())
    }

    /// Nothing here waits, so a caller that says nothing holds up nobody.
    fn answer_callers(&mut self) -> io::Result<()> {
        for _ in 0..STRANGERS {
            let mut stream = match self.listener.as_ref().map(Stream::accept) {
                Some(Ok(stream)) => stream,
                Some(Err(error)) if error.raw_os_error() == Some(libc::EMFILE) => {
                    return Err(io::Error::other(format!("{error}; raise `ulimit -n`")));
                }
                _ => break,
            };
            let nonce = crate::sys::random().map_err(io::Error::other)?;
            if stream.send(&session::opening(&nonce), Instant::now()).is_ok() {
                self.callers.push_back(Caller { stream, nonce, session: None });
            }
            if self.callers.len() > self.members.len() + STRANGERS {
                self.callers.pop_front();
            }
        }
        for caller in std::mem::take(&mut self.callers) {
            if let Err(reason) = self.hear_caller(caller) {
                tracing::warn!("refused a caller at the job's root: {reason}");
                self.last_refusal = Some(reason);
            }
        }
        Ok(())
    }

    /// Makes the caller a member, puts it back in line, or says why it is refused.
    fn hear_caller(&mut self, mut caller: Caller) -> Result<(), String> {
        let most = if caller.session.is_some() { MAX_CLAIM } else { MAX_OPENING };
        let Some(message) = caller.stream.try_receive(most).map_err(|error| error.to_string())?
        else {
            self.callers.push_back(caller);
            return Ok(());
        };
        let Some(mut session) = caller.session else {
            let theirs = session::read_opening(&message)?;
            caller.session = Some(Session::new(&self.secret, &caller.nonce, &theirs));
            return self.hear_caller(caller);
        };
        let Some(Claim { process, processes, contribution }) = session.open(&message) else {
            let _ = caller.stream.send(&[], Instant::now());
            return Err("its SPINWIRE_KEY differs from process 0's".into());
        };
        let size = self.members.len() + 1;
        let reason = match self.members.get_mut((process as usize).wrapping_sub(1)) {
            _ if processes as usize != size => {
                format!(
                    "SPINWIRE_SIZE is {processes} in process {process}, but {size} in process 0"
                )
            }
            Some(place @ None) => {
                *place = Some(Member {
                    stream: caller.stream,
                    session,
                    contribution: Some(contribution),
                });
                return Ok(());
            }
            _ => format!("another process already has SPINWIRE_RANK={process}"),
        };
        let _ = caller.stream.send(&session.seal(&Verdict::Err(reason.clone())), Instant::now());
        Err(reason)
    }
}
