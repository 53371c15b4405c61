//! When the progress thread wakes, and when it makes progress in its core's place.
//!
//! | The core | The thread |
//! |---|---|
//! | Has traffic, and so restarts its watchdog, or has none | Wakes after its longest pause |
//! | Has let the watchdog run out, or has made no pass in such a pause | Polls for it, ever more rarely, and then sleeps on its transports |
//! | Has set the timer for something long, and is away when that runs out | Polls for it at once, and sleeps on its transports in between |

use std::time::{Duration, Instant};

/// A core is found to be away after one to two of these.
pub(crate) const TICK: Duration = Duration::from_millis(7);
/// The first pause after a pass that found nothing to do. Each further one is twice as long.
const SHORTEST_PAUSE: Duration = Duration::from_micros(50);
/// A monitor has no way to wake the thread, and neither has a core that stops polling.
pub(crate) const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// A core that is inside the engine when its timer runs out may leave without having seen that. The thread looks
/// again after so many ticks, or until the core has made a pass.
const FURTHER_TICKS: u32 = 4;

/// What a pass in the core's place came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ThreadPass {
    Worked,
    /// There was nothing to do, and nothing will tell when there is.
    Idle,
    /// The transports will wake the thread, and no timer runs out for so long. It `is_urgent` if
    /// something long is in flight.
    Armed {
        next_timer: Duration,
        is_urgent: bool,
    },
}

/// What the thread has seen on waking.
#[derive(Clone, Copy)]
pub(super) struct Wakeup {
    pub now: Instant,
    pub passes: u64,
    /// The core's timer has run out; and was set for something long.
    pub has_expired: bool,
    pub wants_help: bool,
    pub has_arrival: bool,
}

pub(super) struct Schedule {
    passes: u64,
    /// `None` once the core's timer has run out, until it makes a pass.
    last_polled: Option<Instant>,
    ticks_left: u32,
    /// The timer has run out, and the core has made no pass since.
    wants_help: bool,
    last: Option<ThreadPass>,
    /// The last pause, and the longest that there may be.
    pub pause: Duration,
    longest: Duration,
}

impl Schedule {
    /// `longest` is [`TICK`] for a thread that must go on ticking.
    pub fn new(now: Instant, longest: Duration) -> Schedule {
        Schedule {
            passes: 0,
            last_polled: Some(now),
            ticks_left: FURTHER_TICKS,
            wants_help: false,
            last: None,
            pause: TICK,
            longest,
        }
    }

    /// Decides on the next pause. `pass_for_core` makes a
    /// pass unless the core is inside the engine, and is told whether to arm the transports anyway.
    pub fn on_wakeup(
        &mut self,
        seen: Wakeup,
        pass_for_core: impl FnOnce(bool) -> Option<ThreadPass>,
    ) {
        if std::mem::replace(&mut self.passes, seen.passes) != seen.passes {
            (self.last_polled, self.wants_help, self.last) = (Some(seen.now), false, None);
            self.ticks_left = 0;
        }
        if seen.has_expired {
            (self.last_polled, self.ticks_left) = (None, FURTHER_TICKS);
        }
        if seen.wants_help {
            (self.wants_help, self.pause) = (true, SHORTEST_PAUSE);
        }
        let before = self.last.take();
        if seen.has_arrival && matches!(before, Some(ThreadPass::Armed { is_urgent: false, .. })) {
            // A program that sleeps on the core's descriptor has been woken too, and goes first.
            self.pause = TICK;
            return;
        }
        let is_away = self.last_polled.is_none_or(|polled| seen.now - polled >= TICK);
        let backed_off = (2 * self.pause).clamp(SHORTEST_PAUSE, TICK);
        let was_armed = matches!(before, Some(ThreadPass::Armed { .. }));
        self.last = is_away
            .then(|| pass_for_core(self.longest > TICK && (was_armed || backed_off == TICK)))
            .flatten();
        self.pause = match self.last {
            Some(ThreadPass::Worked) => Duration::ZERO,
            Some(ThreadPass::Idle) => backed_off,
            // A local peer makes no fence, so its record may show only a moment later.
            Some(ThreadPass::Armed { .. }) if !was_armed || seen.has_arrival => SHORTEST_PAUSE,
            Some(ThreadPass::Armed { next_timer, .. }) => {
                next_timer.clamp(SHORTEST_PAUSE, self.longest)
            }
            None if self.wants_help && backed_off < TICK => backed_off,
            None if self.ticks_left > 0 => {
                self.ticks_left -= 1;
                TICK
            }
            None => self.longest,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ARMED: ThreadPass =
        ThreadPass::Armed { next_timer: Duration::from_secs(1), is_urgent: false };

    fn wakeup(now: Instant, passes: u64, has_expired: bool) -> Wakeup {
        Wakeup { now, passes, has_expired, wants_help: false, has_arrival: false }
    }

    /// The wake-ups in a second, after one to settle. `passes` gives the core's at a time.
    fn wakeups(passes: impl Fn(u64) -> u64, is_inside: bool, longest: Duration) -> usize {
        let start = Instant::now();
        let (mut schedule, mut now) = (Schedule::new(start, longest), start);
        let times = std::iter::from_fn(|| {
            now += schedule.pause;
            let seen = wakeup(now, passes((now - start).as_micros() as u64), false);
            schedule.on_wakeup(seen, |arms| {
                (!is_inside).then_some(if arms { ARMED } else { ThreadPass::Idle })
            });
            Some((now - start).as_secs())
        });
        times.take_while(|&second| second < 2).filter(|&second| second == 1).count()
    }

    #[test]
    fn it_ticks_only_if_there_is_no_timer() {
        let polling = wakeups(|time| time, false, LONGEST_PAUSE);
        let [asleep, away] =
            [true, false].map(|is_inside| wakeups(|_| 1, is_inside, LONGEST_PAUSE));
        assert_eq!([polling, asleep, away], [4; 3]);
        assert_eq!(wakeups(|time| time, false, TICK), 143);
    }

    #[test]
    fn a_core_that_was_inside_when_its_watchdog_ran_out_is_tried_again() {
        let start = Instant::now();
        let (mut schedule, mut tries) = (Schedule::new(start, LONGEST_PAUSE), 0);
        let pauses = [2, 3, 4, 5, 6].map(|tick| {
            schedule.on_wakeup(wakeup(start + tick * TICK, 9, tick == 2), |_| {
                tries += 1;
                None
            });
            schedule.pause
        });
        assert_eq!((tries, pauses), (5, [TICK, TICK, TICK, TICK, LONGEST_PAUSE]));
    }

    #[test]
    fn after_the_watchdog_it_makes_passes_for_as_long_as_there_is_work() {
        let now = Instant::now();
        let mut schedule = Schedule::new(now, LONGEST_PAUSE);
        let pauses = [true, false, false].map(|has_expired| {
            schedule.on_wakeup(wakeup(now, 9, has_expired), |_| Some(ThreadPass::Worked));
            schedule.pause
        });
        assert_eq!(pauses, [Duration::ZERO; 3]);
    }

    #[test]
    fn the_timer_brings_help_at_once_and_until_the_core_is_back() {
        let now = Instant::now();
        let (mut schedule, mut passes_made) = (Schedule::new(now, LONGEST_PAUSE), 0);
        for (passes, wants_help) in [(1, false), (2, true), (2, false), (2, false), (3, false)] {
            schedule.on_wakeup(Wakeup { wants_help, ..wakeup(now, passes, wants_help) }, |_| {
                passes_made += 1;
                Some(ThreadPass::Worked)
            });
        }
        assert_eq!((passes_made, schedule.pause), (3, LONGEST_PAUSE));
    }
}
