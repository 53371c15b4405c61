//! Finding the longest datagram that a path carries, after RFC 8899.
//!
//! A link starts at a size that any path takes, and moves up only to one that a padded datagram has
//! been seen to cross. It tries the ceiling first, then plain Ethernet, and then halves the gap.
//! These MTU probes are outside the link's order and window, so losing one costs nothing.
//!
//! A path that narrows shows by a long datagram that vanishes again and again, while short probes are
//! answered. The link then falls back to the size that any path takes, and searches anew.

use crate::time::{MILLISECOND, Nanos, Time};
use crate::wire::datagram::{SAFE_DATAGRAM, Seq};

/// A UDP payload in a 1500-byte frame, over IPv4 and over IPv6.
const ETHERNET: [usize; 2] = [1472, 1452];
/// The waits double, and together outlast the time that a busy peer's progress thread takes to step in.
const FIRST_WAIT: Nanos = 2 * MILLISECOND;
const ATTEMPTS: u32 = 4;
/// So many short probes must be answered while one datagram stays unacknowledged.
const ANSWERS: u8 = 3;
/// A path that has narrowed is searched again so often, for as long as the link is in use.
const RAISE_EVERY: Nanos = 30_000 * MILLISECOND;

pub(super) struct MtuSearch {
    /// The longest that is known to cross.
    carried: usize,
    /// The longest that may still do so.
    upper_bound: usize,
    ceiling: usize,
    /// The most that both ends take, whatever the first hop does.
    agreed: usize,
    raise_at: Time,
    /// The datagram for which short probes have been answered, and how many.
    suspect: (Seq, u8),
    /// The size being probed, and how often it has been sent.
    probe: Option<(usize, u32)>,
    has_started: bool,
    pub deadline: Time,
    /// The length of the peer's longest MTU probe that has not been answered.
    pub owed: usize,
}

impl MtuSearch {
    pub fn new(safe: usize, ceiling: usize) -> MtuSearch {
        MtuSearch {
            carried: safe,
            upper_bound: ceiling,
            ceiling,
            agreed: ceiling,
            raise_at: Time::NEVER,
            suspect: (Seq(0), 0),
            probe: None,
            has_started: false,
            deadline: Time::NEVER,
            owed: 0,
        }
    }

    #[inline]
    pub fn is_quiet(&self, now: Time) -> bool {
        self.has_started && now < self.deadline.min(self.raise_at) && self.owed == 0
    }

    /// The size to try now, if one is due. `first_hop` is asked until the path is settled.
    #[inline]
    pub fn due(&mut self, now: Time, first_hop: impl FnOnce() -> Option<usize>) -> Option<usize> {
        if now >= self.raise_at {
            (self.has_started, self.probe, self.raise_at) = (false, None, now + RAISE_EVERY);
        }
        if !self.has_started {
            self.ceiling = self.agreed.min(first_hop()?);
            (self.upper_bound, self.has_started) = (self.ceiling, true);
        } else if now < self.deadline {
            return None;
        }
        if let Some((size, ATTEMPTS)) = self.probe {
            (self.upper_bound, self.probe) = (size - 1, None);
        }
        let Some((size, attempts)) = self.probe.or_else(|| self.next_size().map(|size| (size, 0)))
        else {
            (self.probe, self.deadline) = (None, Time::NEVER);
            return None;
        };
        (self.probe, self.deadline) = (Some((size, attempts + 1)), now + (FIRST_WAIT << attempts));
        Some(size)
    }

    fn next_size(&self) -> Option<usize> {
        let open = self.carried + 1..=self.upper_bound;
        let mut likely = [self.ceiling].into_iter().chain(ETHERNET);
        (!open.is_empty()).then(|| {
            likely
                .find(|size| open.contains(size))
                .unwrap_or((self.carried + self.upper_bound).div_ceil(2))
        })
    }

    /// Takes the peer's word that an MTU probe of `size` arrived. False if that is no news.
    pub fn on_answer(&mut self, size: usize) -> bool {
        let is_news = self.carried < size && size <= self.ceiling;
        if is_news {
            // An answer to a size that was given up shows that the peer was only slow.
            self.upper_bound =
                if size > self.upper_bound { self.ceiling } else { self.upper_bound };
            (self.carried, self.probe, self.deadline) = (size, None, Time::default());
            if size == self.agreed {
                self.raise_at = Time::NEVER;
            }
        }
        is_news
    }

    /// Takes the answer to a short probe, which has come while `stuck` is still unacknowledged. True if
    /// the size falls back.
    pub fn on_short_answer(&mut self, stuck: Seq) -> bool {
        self.suspect = (stuck, if self.suspect.0 == stuck { self.suspect.1 + 1 } else { 1 });
        let has_narrowed = self.suspect.1 >= ANSWERS;
        if has_narrowed {
            (self.carried, self.raise_at, self.suspect.1) = (SAFE_DATAGRAM, Time::default(), 0);
        }
        has_narrowed
    }

    /// What is carried and the ceiling, and whether the search goes on.
    pub fn state(&self) -> ([usize; 2], bool) {
        ([self.carried, self.ceiling], !self.has_started || self.deadline != Time::NEVER)
    }

    /// Keeps the size that it has, whatever answers are still on their way.
    pub fn stop(&mut self) {
        (self.upper_bound, self.ceiling, self.agreed) = (self.carried, self.carried, self.carried);
        (self.probe, self.deadline, self.has_started) = (None, Time::NEVER, true);
        self.raise_at = Time::NEVER;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the size that is found, and the number of MTU probes.
    fn search(first_hop: usize, path: usize) -> (usize, usize) {
        let (mut sizing, mut probes) = (MtuSearch::new(548, 8972), 0);
        while !sizing.has_started || sizing.deadline != Time::NEVER {
            if let Some(size) =
                sizing.due(if probes == 0 { Time(0) } else { sizing.deadline }, || Some(first_hop))
            {
                assert!(size <= first_hop);
                probes += 1;
                // Every other MTU probe is lost, whatever its size.
                assert!(size > path || probes % 2 == 1 || sizing.on_answer(size));
            }
        }
        (sizing.carried, probes)
    }

    #[test]
    fn a_late_answer_does_not_start_a_stopped_search_again() {
        let mut search = MtuSearch::new(548, 8972);
        assert_eq!(search.due(Time(0), || Some(1472)), Some(1472));
        search.stop();
        assert!(!search.on_answer(1472) && search.is_quiet(Time(RAISE_EVERY)));
    }

    #[test]
    fn the_exact_size_is_found_and_the_usual_one_at_once() {
        assert_eq!(search(1472, 1472), (1472, 2));
        for path in (548..=8972).step_by(13).chain([1452, 1472, 8972]) {
            let (found, probes) = search(8972, path);
            assert!(found == path && probes <= 64, "{found} for {path} in {probes}");
        }
    }
}
