//! The side of the exchange of every process but the root.

use std::time::{Duration, Instant};

use super::Credentials;
use super::session::{self, JoinRequest, JoinResult, MAX_OPENING, Session};
use super::socket::Stream;
use crate::config::RootAddress;

/// Waited beyond the time-out, so that the root's own account of who is missing can arrive.
const GRACE: Duration = Duration::from_secs(2);
const MAX_JOIN_RESULT: usize = 1 << 30;
const WRONG_KEY: &str = "it belongs to another job, or this process's SPINWIRE_KEY differs from \
    the root's (under srun and torchrun, its default is in ~/.config/spinwire/key)";

/// The addresses at one of which the root listens.
pub(super) struct Roots {
    pub addresses: Vec<RootAddress>,
    /// What messages call the root.
    pub name: String,
}

impl Roots {
    pub fn of_process_0(addresses: Vec<RootAddress>) -> Roots {
        Roots { addresses, name: "process 0".into() }
    }
}

pub(super) struct Member {
    stream: Stream,
    session: Session,
    root_name: String,
}

/// Why a connection to one address came to nothing.
enum Miss {
    /// Nothing is there, or not yet.
    Absent(String),
    /// Something else is.
    Stranger(String),
    /// The root is, and the exchange failed.
    Failed(String),
}

impl Member {
    /// Makes the first round. It keeps calling at each of `roots`, since the root may start later.
    pub fn join(
        Roots { addresses: roots, name }: &Roots,
        secret: &Credentials,
        request: &JoinRequest,
        timeout: Duration,
    ) -> Result<(Member, JoinResult), String> {
        let deadline = Instant::now() + timeout;
        let mut pause = Duration::from_micros(500);
        // What a stranger said tells more than that it has gone since.
        let mut causes = vec![(false, String::new()); roots.len()];
        loop {
            for (root, known) in roots.iter().zip(&mut causes) {
                // An address that drops connection attempts silently must not keep the others from
                // being tried.
                let connect_timeout = (Duration::from_millis(250) + 16 * pause).min(timeout);
                let answer_by = if roots.len() == 1 {
                    deadline + GRACE
                } else {
                    Instant::now() + 2 * connect_timeout
                };
                match Member::connect(
                    (root, name),
                    (connect_timeout, answer_by),
                    secret,
                    request,
                    timeout,
                ) {
                    Ok(joined) => return Ok(joined),
                    Err(Miss::Stranger(cause)) if roots.len() == 1 => {
                        return Err(format!("at {root}, {cause}"));
                    }
                    Err(Miss::Failed(cause)) => return Err(cause),
                    Err(Miss::Absent(_)) if known.0 => {}
                    Err(Miss::Absent(cause)) => known.1 = format!("at {root}, {cause}"),
                    Err(Miss::Stranger(cause)) => *known = (true, format!("at {root}, {cause}")),
                }
            }
            if roots.is_empty() {
                return Err(format!("{name} has no address that this host could reach"));
            } else if Instant::now() >= deadline {
                let causes: Vec<_> = causes.into_iter().map(|(_, cause)| cause).collect();
                return Err(format!(
                    "{name} did not answer within {timeout:?}: {}",
                    causes.join("; ")
                ));
            }
            std::thread::sleep(pause);
            pause = (pause * 5 / 4).min(Duration::from_millis(200));
        }
    }

    /// Nothing is sent to a listener that has not shown itself to be a root.
    fn connect(
        (root, name): (&RootAddress, &str),
        (connect_timeout, answer_by): (Duration, Instant),
        secret: &Credentials,
        request: &JoinRequest,
        timeout: Duration,
    ) -> Result<(Member, JoinResult), Miss> {
        let mut stream = root.connect(connect_timeout).map_err(|error| match error.kind() {
            std::io::ErrorKind::InvalidInput => Miss::Stranger(error.to_string()),
            _ => Miss::Absent(error.to_string()),
        })?;
        let opening =
            stream.receive(MAX_OPENING, answer_by).map_err(|error| match error.kind() {
                // A root that is swamped hangs up on some callers.
                std::io::ErrorKind::UnexpectedEof | std::io::ErrorKind::ConnectionReset => {
                    Miss::Absent(error.to_string())
                }
                std::io::ErrorKind::TimedOut => {
                    Miss::Absent("something listens there, but says nothing".into())
                }
                _ => Miss::Stranger(format!("what listens there is no root: {error}")),
            })?;
        let theirs = session::read_opening(&opening).map_err(Miss::Stranger)?;
        secret.check_user(&stream).map_err(|error| match error.kind() {
            std::io::ErrorKind::NotConnected => Miss::Absent(error.to_string()),
            _ => Miss::Stranger(error.to_string()),
        })?;
        let nonce = crate::sys::random().map_err(|error| Miss::Failed(error.to_string()))?;
        stream
            .send(&session::opening(&nonce), answer_by)
            .map_err(|error| Miss::Absent(error.to_string()))?;
        let session = Session::new(&secret.key, &theirs, &nonce);
        let mut member = Member { stream, session, root_name: name.into() };
        let join_result = member.exchange(request, timeout).map_err(Miss::Failed)?;
        Ok((member, join_result.ok_or(Miss::Stranger(WRONG_KEY.into()))?))
    }

    pub fn round(&mut self, request: &JoinRequest, timeout: Duration) -> JoinResult {
        self.exchange(request, timeout)?.ok_or(WRONG_KEY)?
    }

    /// `None` if the answer is not sealed with our key.
    fn exchange(
        &mut self,
        request: &JoinRequest,
        timeout: Duration,
    ) -> Result<Option<JoinResult>, String> {
        let deadline = Instant::now() + timeout + GRACE;
        // A root that has given up may have left its reason, even if it no longer listens.
        let sent = self.stream.send(&self.session.seal(request), deadline);
        let answer = self.stream.receive(MAX_JOIN_RESULT, deadline);
        let answer = answer.map_err(|error| {
            format!("{} gave no answer: {}", self.root_name, sent.err().unwrap_or(error))
        })?;
        Ok(self.session.open(&answer))
    }
}
