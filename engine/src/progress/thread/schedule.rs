//! When the progress thread wakes, and when it makes progress in its core's place.
//!
//! | The core | The thread |
//! |---|---|
//! | Has traffic | Ticks, to notice when it goes away |
//! | Polls, waits or sleeps with none | Is tickless, until the core has traffic again |
//! | Has been away for a tick | Polls for it, ever more rarely, and then sleeps on its transports |
//! | Has set the timer, and is away when that runs out | Polls for it at once, and sleeps on its transports in between |

use std::time::{Duration, Instant};

/// A core is found to be away after one to two of these.
pub(crate) const TICK: Duration = Duration::from_millis(7);
/// The first pause after a pass that found nothing to do. Each further one is twice as long.
const SHORTEST_PAUSE: Duration = Duration::from_micros(50);
/// A monitor has no way to wake the thread, and neither has a core that stops polling.
pub(crate) const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// The ticks without traffic after which they stop.
const QUIET_TICKS: u32 = 4;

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
    pub traffic: u64,
    /// The core's timer has run out.
    pub wants_help: bool,
    pub has_arrival: bool,
    /// The core has not seen a reason to start the ticks again.
    pub is_tickless: bool,
}

pub(super) struct Schedule {
    passes: u64,
    traffic: u64,
    last_polled: Instant,
    quiet_ticks: u32,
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
            traffic: 0,
            last_polled: now,
            quiet_ticks: 0,
            wants_help: false,
            last: None,
            pause: TICK,
            longest,
        }
    }

    /// Decides on the next pause, and returns whether the thread is now tickless. `pass_for_core` makes a
    /// pass unless the core is inside the engine, and is told whether to arm the transports anyway.
    pub fn on_wakeup(
        &mut self,
        seen: Wakeup,
        pass_for_core: impl FnOnce(bool) -> Option<ThreadPass>,
    ) -> bool {
        if std::mem::replace(&mut self.passes, seen.passes) != seen.passes {
            (self.last_polled, self.wants_help, self.last) = (seen.now, false, None);
        }
        let has_traffic = std::mem::replace(&mut self.traffic, seen.traffic) != seen.traffic;
        self.quiet_ticks = if has_traffic { 0 } else { self.quiet_ticks.saturating_add(1) };
        if seen.wants_help {
            (self.wants_help, self.pause, self.quiet_ticks) = (true, SHORTEST_PAUSE, 0);
        }
        let before = self.last.take();
        if seen.has_arrival && matches!(before, Some(ThreadPass::Armed { is_urgent: false, .. })) {
            // A program that sleeps on the core's descriptor has been woken too, and goes first.
            self.pause = TICK;
            return false;
        }
        let is_away = self.wants_help || seen.now - self.last_polled >= TICK;
        let backed_off = (2 * self.pause).clamp(SHORTEST_PAUSE, TICK);
        let was_armed = matches!(before, Some(ThreadPass::Armed { .. }));
        self.last = is_away
            .then(|| pass_for_core(self.longest > TICK && (was_armed || backed_off == TICK)))
            .flatten();
        let stops_ticks;
        (self.pause, stops_ticks) = match self.last {
            Some(ThreadPass::Worked) => (Duration::ZERO, false),
            Some(ThreadPass::Idle) => (backed_off, false),
            // A local peer makes no fence, so its record may show only a moment later.
            Some(ThreadPass::Armed { .. }) if !was_armed || seen.has_arrival => {
                (SHORTEST_PAUSE, true)
            }
            Some(ThreadPass::Armed { next_timer, .. }) => {
                (next_timer.clamp(SHORTEST_PAUSE, self.longest), true)
            }
            None if self.wants_help && backed_off < TICK => (backed_off, false),
            None if self.quiet_ticks < QUIET_TICKS || self.longest == TICK => (TICK, false),
            // One more tick shows whether the core had traffic just before it could see that.
            None => (if seen.is_tickless { self.longest } else { TICK }, true),
        };
        stops_ticks
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ARMED: ThreadPass =
        ThreadPass::Armed { next_timer: Duration::from_secs(1), is_urgent: false };

    /// The wake-ups in a second, after one to settle. `core` gives its passes and traffic at a time.
    fn wakeups(core: impl Fn(u64) -> [u64; 2], is_inside: bool) -> usize {
        let start = Instant::now();
        let (mut schedule, mut now, mut is_tickless) =
            (Schedule::new(start, LONGEST_PAUSE), start, false);
        let times = std::iter::from_fn(|| {
            now += schedule.pause;
            let [passes, traffic] = core((now - start).as_micros() as u64);
            let seen =
                Wakeup { now, passes, traffic, wants_help: false, has_arrival: false, is_tickless };
            is_tickless |= schedule.on_wakeup(seen, |arms| {
                (!is_inside).then_some(if arms { ARMED } else { ThreadPass::Idle })
            });
            Some((now - start).as_secs())
        });
        times.take_while(|&second| second < 2).filter(|&second| second == 1).count()
    }

    #[test]
    fn it_ticks_only_while_the_core_has_traffic() {
        assert_eq!(wakeups(|time| [time, time], true), 143);
        let polling = wakeups(|time| [time, 1], false);
        let (asleep, away) = (wakeups(|_| [1, 1], true), wakeups(|_| [1, 1], false));
        assert_eq!([polling, asleep, away], [4; 3]);
    }

    #[test]
    fn the_timer_brings_help_at_once_and_until_the_core_is_back() {
        let now = Instant::now();
        let (mut schedule, mut passes_made) = (Schedule::new(now, LONGEST_PAUSE), 0);
        for (passes, wants_help) in [(1, false), (2, true), (2, false), (2, false), (3, false)] {
            let seen = Wakeup {
                now,
                passes,
                traffic: passes,
                wants_help,
                has_arrival: false,
                is_tickless: false,
            };
            schedule.on_wakeup(seen, |_| {
                passes_made += 1;
                Some(ThreadPass::Worked)
            });
        }
        assert_eq!((passes_made, schedule.pause), (3, TICK));
    }
}
