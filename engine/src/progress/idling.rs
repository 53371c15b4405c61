//! What a core does when a pass found nothing to do: spin, yield or sleep.
//!
//! With `auto`, it finds out for itself whether it shares its CPU:
//!
//! ```text
//!              a long wait yields once, another thread runs, and soon gives the CPU back
//!   spinning ───────────────────────────────────────────────────────────────────────────▶ yielding
//!            ◀───────────────────────────────────────────────────────────────────────────
//!                  yields find nobody any more, or one loses the CPU for a time slice
//! ```
//!
//! Yielding pays only beside threads that wait too. One that computes would keep the CPU for a whole
//! time slice at every message, so it is offered the CPU only during long waits. And only a core that
//! has lately been kept from running makes such offers, so one that is alone makes no system call.

use std::time::{Duration, Instant};

use crate::config::Idle;
use crate::counters::{Counter, Counters};
use crate::sys::thread::Switches;
use crate::topology::{CorePlacement, Quota};

/// A core that may sleep first stays awake for this long, since waking takes about as long.
pub(crate) const SPIN_BEFORE_SLEEP: Duration = Duration::from_micros(20);
/// The same under a quota that the job's own cores cannot use up.
const SPIN_UNDER_LOOSE_QUOTA: Duration = Duration::from_millis(1);
/// A spinning core reads the clock once in so many empty passes.
const REVIEW_EVERY: u32 = 32;
/// It offers its CPU each time that it has waited for so long.
const LONG_WAIT: Duration = Duration::from_micros(200);
/// So long between two reviews may mean that another thread has run, such as a core in a long wait.
const GAP: Duration = Duration::from_micros(150);
/// How many offers follow such a gap. The scheduler need not take the first.
const OFFERS: u32 = 4;
/// More than another core spins for, and less than the scheduler's shortest time slice.
const SLOW_YIELD: Duration = Duration::from_micros(600);
/// A yielding core spins again after so long with at most one switch, which may be to a timer's work.
const QUIET_SPELL: Duration = Duration::from_millis(1);

/// The policy, which is fixed when a core joins.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Idling {
    Spin,
    /// It spins, but yields while its CPU is shared.
    Auto,
    /// The same, and a wait that goes on sleeps, since yielding uses up a quota as spinning does.
    AutoUnder(Quota),
    /// It shares its CPU with other ranks.
    Yield,
    /// It yields for a moment, and then sleeps until there is work.
    Sleep,
    /// The same, but in short spells while shared memory is open, where reading wakes nobody.
    Nap,
}

impl Idling {
    pub fn new(setting: Idle, place: &CorePlacement) -> Idling {
        match (place.quota, setting) {
            (Some(quota), _) => Idling::AutoUnder(quota),
            (None, Idle::Auto) if !place.is_oversubscribed => Idling::Auto,
            (None, Idle::Spin) => Idling::Spin,
            (None, Idle::Auto | Idle::Yield) => Idling::Yield,
            (None, Idle::Sleep) => Idling::Sleep,
        }
    }

    /// Whether it spins while it has a CPU to itself.
    #[inline(always)]
    pub fn spins(self) -> bool {
        matches!(self, Idling::Spin | Idling::Auto | Idling::AutoUnder(_))
    }

    fn spin_before_sleep(self) -> Duration {
        match self {
            Idling::AutoUnder(Quota::Tight) => SPIN_BEFORE_SLEEP,
            Idling::AutoUnder(Quota::Loose) => SPIN_UNDER_LOOSE_QUOTA,
            _ => Duration::MAX,
        }
    }
}

/// All that the policy asks of the system, so that tests can play its part.
pub(crate) trait Scheduler {
    fn now(&self) -> Instant;
    fn yield_now(&mut self);
    fn switches(&mut self) -> Option<Switches>;
}

#[derive(Default)]
pub(crate) struct Kernel;

impl Scheduler for Kernel {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn yield_now(&mut self) {
        std::thread::yield_now();
    }

    fn switches(&mut self) -> Option<Switches> {
        Switches::so_far()
    }
}

/// What `auto` has seen of its CPU.
#[derive(Default)]
pub(crate) struct Idler<S = Kernel> {
    scheduler: S,
    /// While it yields: when it last counted its switches, and how many there were.
    yielding: Option<(Instant, Option<Switches>)>,
    empty_passes: u32,
    offers_left: u32,
    last_review: Option<Instant>,
    spell: Option<IdleSpell>,
}

/// A time in which the core has had nothing to do.
#[derive(Clone, Copy)]
struct IdleSpell {
    since: Instant,
    next_offer: Instant,
    /// The fast paths do not tell of their work, but they count it.
    operations: u64,
}

impl<S: Scheduler> Idler<S> {
    #[inline(always)]
    pub fn is_yielding(&self) -> bool {
        self.yielding.is_some()
    }

    #[inline(always)]
    pub fn on_work(&mut self) {
        self.spell = None;
    }

    /// It may yield once. True if it is time to sleep instead.
    #[inline(always)]
    pub fn on_empty_pass(&mut self, idling: Idling, counters: &Counters) -> bool {
        self.empty_passes = self.empty_passes.wrapping_add(1);
        (self.is_yielding() || self.empty_passes.is_multiple_of(REVIEW_EVERY))
            && self.review(idling, counters)
    }

    #[inline(never)]
    fn review(&mut self, idling: Idling, counters: &Counters) -> bool {
        let (now, operations) = (self.scheduler.now(), operations(counters));
        if self.last_review.replace(now).is_some_and(|last| now - last >= GAP) {
            self.offers_left = OFFERS;
        }
        self.spell.take_if(|spell| spell.operations != operations);
        let fresh = IdleSpell { since: now, next_offer: now + LONG_WAIT, operations };
        let IdleSpell { since, next_offer, .. } = *self.spell.get_or_insert(fresh);
        if now - since >= idling.spin_before_sleep() {
            return true;
        }
        match self.yielding {
            Some(counted) => self.keep_yielding(now, counted),
            None if self.offers_left > 0 && now >= next_offer => self.offer(now),
            None => {}
        }
        false
    }

    fn offer(&mut self, start: Instant) {
        let before = self.scheduler.switches();
        self.scheduler.yield_now();
        let (after, now) = (self.scheduler.switches(), self.scheduler.now());
        let counts = before.zip(after);
        // A yield never blocks. If the thread did, a tracer has stopped it, and has had the CPU.
        let is_traced = counts.is_some_and(|(before, after)| after.voluntary > before.voluntary);
        let was_taken = counts.map_or(now - start >= GAP, |(before, after)| {
            after.involuntary > before.involuntary && !is_traced
        });
        self.offers_left = match (was_taken, is_traced) {
            (true, _) => OFFERS,
            (_, true) => 0,
            _ => self.offers_left - 1,
        };
        self.yielding = (was_taken && now - start < SLOW_YIELD).then_some((now, after));
        self.last_review = Some(now);
        self.spell.iter_mut().for_each(|spell| spell.next_offer = now + LONG_WAIT);
    }

    fn keep_yielding(&mut self, start: Instant, (since, before): (Instant, Option<Switches>)) {
        self.scheduler.yield_now();
        let now = self.scheduler.now();
        if now - start >= SLOW_YIELD {
            self.yielding = None;
        } else if now - since >= QUIET_SPELL {
            let after = self.scheduler.switches();
            let is_shared = before
                .zip(after)
                .is_some_and(|(before, after)| after.involuntary > before.involuntary + 1);
            self.yielding = is_shared.then_some((now, after));
        }
        if !self.is_yielding() {
            self.offers_left = OFFERS;
        }
    }
}

fn operations(counters: &Counters) -> u64 {
    use Counter::{CallsMade, CallsServed, Collectives, MessagesReceived, MessagesSent};
    [MessagesSent, MessagesReceived, Collectives, CallsMade, CallsServed]
        .into_iter()
        .fold(0, |sum, counter| sum.wrapping_add(counters.get(counter)))
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;

    use super::*;

    const PASS: Duration = Duration::from_nanos(100);
    const SLICE: Duration = Duration::from_millis(3);
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);

    /// One CPU in virtual time.
    #[derive(Default)]
    struct Model {
        time: Duration,
        /// For how long another thread runs at a yield, if there is one.
        neighbour: Option<Duration>,
        is_traced: bool,
        switches: [u64; 2],
        yields: u32,
    }

    impl Scheduler for Model {
        fn now(&self) -> Instant {
            *START + self.time
        }

        fn yield_now(&mut self) {
            self.yields += 1;
            self.time += self.neighbour.unwrap_or_default();
            self.switches[1] += u64::from(self.neighbour.is_some());
        }

        fn switches(&mut self) -> Option<Switches> {
            self.switches[0] += u64::from(self.is_traced);
            Some(Switches { voluntary: self.switches[0], involuntary: self.switches[1] })
        }
    }

    /// Returns how often it yielded in one wait of this length.
    fn wait(idler: &mut Idler<Model>, length: Duration) -> u32 {
        let (end, counters) = (idler.scheduler.time + length, Counters::new());
        while idler.scheduler.time < end {
            idler.scheduler.time += PASS;
            assert!(!idler.on_empty_pass(Idling::Auto, &counters));
        }
        idler.on_work();
        std::mem::take(&mut idler.scheduler.yields)
    }

    /// A core that a neighbour has just kept from its CPU.
    fn beside(neighbour: Duration) -> Idler<Model> {
        let mut idler = Idler::<Model>::default();
        wait(&mut idler, LONG_WAIT);
        (idler.scheduler.neighbour, idler.scheduler.time) = (Some(neighbour), SLICE);
        idler
    }

    #[test]
    fn a_core_that_is_alone_never_yields_however_long_it_waits() {
        assert_eq!(wait(&mut Idler::default(), 10 * SLICE), 0);
    }

    #[test]
    fn beside_another_core_it_yields_at_once_and_spins_again_when_that_has_gone() {
        let mut idler = beside(LONG_WAIT);
        wait(&mut idler, 2 * LONG_WAIT);
        idler.scheduler.neighbour = Some(10 * PASS);
        assert!((0..10_000).all(|_| wait(&mut idler, PASS) == 1));
        idler.scheduler.neighbour = None;
        wait(&mut idler, 4 * QUIET_SPELL);
        assert_eq!(wait(&mut idler, 10 * SLICE), 0);
    }

    #[test]
    fn a_thread_that_computes_gets_the_cpu_only_in_long_waits() {
        let mut idler = beside(LONG_WAIT);
        wait(&mut idler, 2 * LONG_WAIT);
        idler.scheduler.neighbour = Some(SLICE);
        assert_eq!(wait(&mut idler, PASS), 1);
        assert!((0..100).all(|_| wait(&mut idler, LONG_WAIT / 2) == 0));
        assert_eq!(wait(&mut idler, 10 * SLICE), 10);
    }

    #[test]
    fn a_tracer_is_no_neighbour() {
        let mut idler = beside(10 * PASS);
        idler.scheduler.is_traced = true;
        assert_eq!(wait(&mut idler, 10 * SLICE), 1);
    }

    #[test]
    fn traffic_on_the_fast_path_keeps_a_core_under_a_quota_awake() {
        let (mut idler, counters) = (Idler::<Model>::default(), Counters::new());
        let mut should_sleep = || {
            idler.scheduler.time += PASS;
            idler.on_empty_pass(Idling::AutoUnder(Quota::Tight), &counters)
        };
        for _ in 0..1000 {
            counters.bump(Counter::CallsServed);
            assert!(!should_sleep());
        }
        assert!((0..1000).any(|_| should_sleep()));
    }
}
