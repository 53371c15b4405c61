//! The paths that a link could take, and the choice of the one that it does.
//!
//! A probe is a hello that names its path, and is answered on that path. When the link falls silent, every
//! path is probed in rounds, and the link moves once another has made several round trips while its own
//! has made none. A busy peer answers on all of them or on none, and so causes no move. From then on
//! the better paths are probed, and the link goes back to the first that is steady.

use arrayvec::ArrayVec;

use super::driver::Path;
use crate::time::{MILLISECOND, Nanos, Time};
use crate::wire::handshake::{PathMessage, Rail, Rails};

/// Every pair of two RDMA ports at each end, and UDP.
pub(super) const MOST_PATHS: usize = 5;
/// The time between rounds. It doubles with every other round that nothing answers, up to a limit.
const ROUND: Nanos = 10 * MILLISECOND;
const LONGEST_ROUND: Nanos = 320 * MILLISECOND;
/// The round trips, one after the other, that a path must make before a link moves to it.
const ANSWERS: u8 = 3;
/// UDP must make so many more beside a spare RDMA port, whose first probes are spent on address handles.
const GRACE: u8 = 3;
/// The rounds of a search that the link's silence does not keep going.
const ROUNDS_WITHOUT_SILENCE: u8 = 8;

pub(super) struct Candidate {
    pub rails: Rails,
    /// Only the first can be an error.
    pub path: Result<Path, String>,
    /// The longest datagram that is sure to cross it, and the longest that its ends take.
    pub sizes: [usize; 2],
    /// What the next answer must carry. Each answer changes it, so old ones do not count.
    token: u8,
    answers: u8,
    is_last_resort: bool,
    /// The token of the peer's probe, until that is answered.
    owed: Option<u8>,
}

impl Candidate {
    pub fn new(
        rails: Rails,
        path: Result<Path, String>,
        sizes: [usize; 2],
        is_last_resort: bool,
    ) -> Candidate {
        Candidate { rails, path, sizes, token: 0, answers: 0, is_last_resort, owed: None }
    }
}

/// Why a link has left the path that it had.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cause {
    Failure,
    BetterPath,
    /// The peer has found that the new one works.
    Peer,
}

pub(super) struct Move {
    pub from: usize,
    pub cause: Cause,
}

pub(super) struct Paths {
    /// Best first.
    pub all: ArrayVec<Candidate, MOST_PATHS>,
    current: usize,
    /// While the current path is in doubt: the rounds that are left once the link is not silent.
    search: Option<u8>,
    next_round: Time,
    unanswered_rounds: u32,
    /// The peer is to be told that the current path works.
    owes_choice: bool,
}

impl Paths {
    pub fn new(all: ArrayVec<Candidate, MOST_PATHS>) -> Paths {
        let next_round = Time::NEVER;
        Paths {
            all,
            current: 0,
            search: None,
            next_round,
            unanswered_rounds: 0,
            owes_choice: false,
        }
    }

    pub fn current(&self) -> &Candidate {
        &self.all[self.current]
    }

    pub fn is_on_first(&self) -> bool {
        self.current == 0
    }

    pub fn find(&self, rails: Rails) -> Option<usize> {
        self.all.iter().position(|candidate| candidate.rails == rails && candidate.path.is_ok())
    }

    pub fn deadline(&self) -> Time {
        self.next_round
    }

    /// Starts to probe every path, unless it is doing so. A search `for_silence` ends with that.
    pub fn search(&mut self, now: Time, for_silence: bool) -> bool {
        let is_new = self.search.is_none();
        if is_new {
            self.start_counting();
            self.next_round = now;
        }
        self.search = self.search.max(Some(if for_silence { 0 } else { ROUNDS_WITHOUT_SILENCE }));
        is_new
    }

    /// Has the better paths probed at once, since one may have come back.
    pub fn hurry(&mut self, now: Time) {
        (self.next_round, self.unanswered_rounds) = (now, 0);
    }

    pub fn stop(&mut self) {
        (self.search, self.next_round) = (None, Time::NEVER);
    }

    fn start_counting(&mut self) {
        self.unanswered_rounds = 0;
        for candidate in &mut self.all {
            (candidate.token, candidate.answers) = (candidate.token.wrapping_add(1), 0);
        }
    }

    /// Gives `send` what is due. It may lose any of that.
    pub fn transmit(
        &mut self,
        now: Time,
        is_silent: bool,
        mut send: impl FnMut(Rails, Path, PathMessage),
    ) {
        let mut probed = 0;
        if now >= self.next_round {
            self.search = self
                .search
                .and_then(|left| if is_silent { Some(left) } else { left.checked_sub(1) });
            probed = if self.search.is_some() { self.all.len() } else { self.current };
            // A path is worth going back to only if it answers without a long break.
            if self.search.is_none() && self.unanswered_rounds > 3 {
                self.all.iter_mut().for_each(|candidate| candidate.answers = 0);
            }
            let wait = (ROUND << (self.unanswered_rounds / 2).min(8)).min(LONGEST_ROUND);
            self.next_round = if probed > 0 { now + wait } else { Time::NEVER };
            self.unanswered_rounds = self.unanswered_rounds.saturating_add(1);
        }
        for (at, candidate) in self.all.iter_mut().enumerate() {
            let (Ok(path), is_current) = (&candidate.path, at == self.current) else { continue };
            let answer = candidate.owed.take().map(PathMessage::Answer);
            let choice = (is_current && std::mem::take(&mut self.owes_choice))
                .then_some(PathMessage::Choice);
            // The current path gets two chances, so that mere loss seldom looks like its failure.
            let probes = if at < probed { 1 + usize::from(is_current) } else { 0 };
            let probes = std::iter::repeat_n(PathMessage::Probe(candidate.token), probes);
            for message in answer.into_iter().chain(choice).chain(probes) {
                send(candidate.rails, *path, message);
            }
        }
    }

    /// Takes a message that came on the path `at`. `is_down` says that a rail of this core's is known not to work.
    pub fn on_message(
        &mut self,
        (at, message): (usize, PathMessage),
        (now, is_silent): (Time, bool),
        is_down: impl FnOnce(Rail) -> bool,
    ) -> Option<Move> {
        let cause = match message {
            PathMessage::Probe(token) => {
                self.all[at].owed = Some(token);
                return None;
            }
            PathMessage::Choice => Cause::Peer,
            PathMessage::Answer(token) if token != self.all[at].token => return None,
            PathMessage::Answer(token) => {
                let is_searching = self.search.is_some_and(|left| is_silent || left > 0);
                let is_dead = self.current().path.is_err() || is_down(self.current().rails.own);
                let candidate = &mut self.all[at];
                (candidate.token, candidate.answers) =
                    (token.wrapping_add(1), candidate.answers.saturating_add(1));
                let is_steady =
                    candidate.answers >= ANSWERS + GRACE * u8::from(candidate.is_last_resort);
                (self.next_round, self.unanswered_rounds) = (self.next_round.min(now + ROUND), 0);
                match () {
                    () if at == self.current => Cause::BetterPath,
                    () if is_searching && (is_steady || is_dead) => Cause::Failure,
                    () if at < self.current && is_steady => Cause::BetterPath,
                    () => return None,
                }
            }
        };
        // The peer hears even of a path that has not changed, since it may have missed the change.
        (self.search, self.owes_choice, self.next_round) =
            (None, cause != Cause::Peer, now + ROUND);
        self.start_counting();
        let from = std::mem::replace(&mut self.current, at);
        (from != at).then_some(Move { from, cause })
    }
}
