//! The side of the exchange of every process but the first.

use std::time::{Duration, Instant};

use super::session::{self, Claim, MAX_OPENING, Nonce, Session, Verdict};
use super::socket::{RootAddress, Stream};
use crate::wire::key::Key;

/// Waited beyond the time-out, so that the root's own account of who is missing can arrive.
const GRACE: Duration = Duration::from_secs(2);
const MAX_VERDICT: usize = 1 << 30;

pub(super) struct Member {
    stream: Stream,
    session: Session,
}

impl Member {
    /// Keeps calling until the root listens, since it may start later.
    pub fn call(
        root: &RootAddress,
        secret: &Key,
        nonce: Nonce,
        timeout: Duration,
    ) -> Result<Member, String> {
        let deadline = Instant::now() + timeout;
        let mut pause = Duration::from_micros(500);
        let mut stream = loop {
            match root.connect(deadline) {
                Ok(stream) => break stream,
                Err(error) if Instant::now() >= deadline => {
                    return Err(format!("process 0 did not answer within {timeout:?}: {error}"));
                }
                Err(_) => std::thread::sleep(pause),
            }
            pause = (pause * 5 / 4).min(Duration::from_millis(200));
        };
        let failed =
            |cause: &dyn std::fmt::Display| format!("cannot talk to what listens there: {cause}");
        let opening = stream
            .send(&session::opening(&nonce), deadline + GRACE)
            .and_then(|()| stream.receive(MAX_OPENING, deadline + GRACE))
            .map_err(|error| failed(&error))?;
        let theirs = session::read_opening(&opening).map_err(|reason| failed(&reason))?;
        Ok(Member { stream, session: Session::new(secret, &theirs, &nonce) })
    }

    pub fn round(&mut self, claim: &Claim, timeout: Duration) -> Verdict {
        let deadline = Instant::now() + timeout + GRACE;
        // A root that has given up may have left its reason, even if it no longer listens.
        let sent = self.stream.send(&self.session.seal(claim), deadline);
        let answer = self.stream.receive(MAX_VERDICT, deadline).map_err(|error| {
            format!("process 0 gave no answer: {}", sent.err().unwrap_or(error))
        })?;
        let verdict = self.session.open::<Verdict>(&answer);
        verdict.ok_or("this process's SPINWIRE_KEY differs from process 0's")?
    }
}
