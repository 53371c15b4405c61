//! The system's monotonic clock, interpolated with the processor's counter.
//!
//! The counter takes under half the time to read. It is scaled to run slightly slow, and is set by
//! the system's clock again after [`PERIOD`]. So it does not drift, and is never ahead: a deadline
//! does not come early. Until a background thread has calibrated it, and where the kernel does not
//! trust it, every reading is the system's.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use rustix::thread::{MembarrierCommand, membarrier};

use super::thread::spawn_quiet;
use crate::time::{MICROSECOND, Nanos, Time, nanos};

/// The counter loses one part in so many, which is twice what NTP slews the system's clock by.
const SLOWNESS: u64 = 1000;
/// In this time it falls 128 ns behind.
const PERIOD: Nanos = 128 * MICROSECOND;
/// A job that is over by then never calibrates.
const CALIBRATE_AFTER: Duration = Duration::from_millis(100);
/// The counter's rate is measured across a sleep of this length.
const RATE_SPAN: Duration = Duration::from_millis(20);

static COUNTER: OnceLock<Counter> = OnceLock::new();
/// One for each CPU that a mask can name. They are static, so that a clock is `Copy`.
static STATES: [CachePadded<State>; 1024] = [const { CachePadded::new(State::new()) }; 1024];

/// Counts from when it was made. Its copies never go backwards, on whichever threads they are read
/// in turn.
#[derive(Clone, Copy)]
pub(crate) struct Clock {
    origin: Instant,
    first: Nanos,
    state: &'static State,
}

impl Clock {
    pub fn new() -> Clock {
        // A core registers for this next, which takes some 10 ms once there is a second thread.
        let _ = membarrier(MembarrierCommand::RegisterPrivateExpedited);
        Clock::calibrating_on(&super::cpu::allowed().unwrap_or_default().into())
    }

    /// For a thread that is pinned already. `cpus` is where background threads may run.
    pub fn calibrating_on(cpus: &Arc<[u32]>) -> Clock {
        // A forked child inherits this, and so never waits for a thread that it does not have.
        static HAS_STARTED: AtomicBool = AtomicBool::new(false);
        if !HAS_STARTED.swap(true, Relaxed) {
            let calibrate = || _ = Counter::calibrate().map(|counter| COUNTER.set(counter));
            if let Err(error) = spawn_quiet("spinwire-clock", cpus.clone(), calibrate) {
                tracing::debug!("staying with the system's clock: {error}");
            }
        }
        // In this order, no deadline seems to come before its time.
        let (origin, first) = (Instant::now(), system());
        Clock { origin, first, state: State::claim(first) }
    }

    #[inline]
    pub fn now(self) -> Time {
        let now = match COUNTER.get() {
            Some(counter) => self.state.interpolate(|| counter.read(), system),
            None => system(),
        };
        Time(self.state.advance(now).saturating_sub(self.first))
    }

    #[inline]
    pub fn time_of(self, instant: Instant) -> Time {
        Time(nanos(instant.saturating_duration_since(self.origin)))
    }
}

#[inline(never)]
fn system() -> Nanos {
    // SAFETY: it is a C struct of integers, for which zero is valid.
    let mut time: libc::timespec = unsafe { std::mem::zeroed() };
    // SAFETY: the pointer is to a live `timespec`. This clock always exists.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as Nanos * 1_000_000_000 + time.tv_nsec as Nanos
}

/// What a clock remembers, in the system's time.
struct State {
    /// From the counter to the system's clock, as it was at `set_at`.
    offset: AtomicU64,
    set_at: AtomicU64,
    latest: AtomicU64,
}

impl State {
    const fn new() -> State {
        State { offset: AtomicU64::new(0), set_at: AtomicU64::new(0), latest: AtomicU64::new(0) }
    }

    /// An unused one, or else the one that has been idle longest. Clocks that come to share one
    /// still tell the time.
    fn claim(now: Nanos) -> &'static State {
        let is_claimed =
            |state: &&State| state.latest.compare_exchange(0, now, Relaxed, Relaxed).is_ok();
        let all = || STATES.iter().map(|state| &**state);
        all().find(is_claimed).unwrap_or_else(|| {
            let idlest = all().min_by_key(|state| state.latest.load(Relaxed)).unwrap_or(&STATES[0]);
            idlest.advance(now);
            idlest
        })
    }

    /// A counter that leaps either way, as over a suspension, is set again like one that is due.
    #[inline]
    fn interpolate(&self, counter: impl Fn() -> Nanos, system: impl Fn() -> Nanos) -> Nanos {
        let now = counter().wrapping_add(self.offset.load(Relaxed));
        if now.wrapping_sub(self.set_at.load(Relaxed)) < PERIOD {
            return now;
        }
        self.set(counter, system)
    }

    #[cold]
    fn set(&self, counter: impl Fn() -> Nanos, system: impl Fn() -> Nanos) -> Nanos {
        // In this order, a delay between the two leaves the counter behind and not ahead.
        let now = system();
        self.offset.store(now.wrapping_sub(counter()), Relaxed);
        self.set_at.store(now, Relaxed);
        now
    }

    /// A processor may read its counter before it has taken over from another thread. A fence would
    /// prevent that, and double the cost.
    #[inline]
    fn advance(&self, now: Nanos) -> Nanos {
        let now = now.max(self.latest.load(Relaxed));
        self.latest.store(now, Relaxed);
        now
    }
}

struct Counter {
    source: quanta::Clock,
    /// Nanoseconds in 2³² ticks, less the slowness.
    scale: u64,
}

impl Counter {
    /// `None` if the kernel does not keep time by the counter, or its rate cannot be measured.
    fn calibrate() -> Option<Counter> {
        std::thread::sleep(CALIBRATE_AFTER);
        super::stdio::reserve();
        let chosen = "/sys/devices/system/clocksource/clocksource0/current_clocksource";
        if !matches!(std::fs::read_to_string(chosen).ok()?.trim(), "tsc" | "arch_sys_counter") {
            return None;
        }
        // quanta spins, mostly for under a millisecond and at worst for 200. This leaves a core on
        // the same CPU nine tenths of that time. On Linux it applies to the calling thread alone.
        let _ = rustix::process::nice(10);
        let source = quanta::Clock::new();
        // Its own rate can be some percent out if it was preempted.
        let read_both = || {
            let bracket = |_| (system(), source.raw(), system());
            let (before, ticks, after) = (0..16).map(bracket).min_by_key(|it| it.2 - it.0)?;
            (after - before < 2 * MICROSECOND).then_some((before, ticks))
        };
        let start = read_both()?;
        std::thread::sleep(RATE_SPAN);
        let end = read_both()?;
        let ticks = u128::from(end.1.checked_sub(start.1)?);
        let scale = u64::try_from((u128::from(end.0 - start.0) << 32).checked_div(ticks)?).ok()?;
        Some(Counter { source, scale: scale - scale / SLOWNESS })
    }

    #[inline]
    fn read(&self) -> Nanos {
        ((u128::from(self.source.raw()) * u128::from(self.scale)) >> 32) as Nanos
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    #[test]
    fn a_counter_that_drifts_and_leaps_stays_just_behind_the_system_for_days() {
        let (state, mut random) = (State::new(), fastrand::Rng::with_seed(1));
        let (mut time, mut count, mut last) = (1 << 40, 1_u64 << 50, 0);
        for step in 1..=1_000_000 {
            let span = if step % 1000 == 0 { 600_000_000_000 } else { 2000 * random.u64(..10) };
            // NTP slews by up to one part in 2,000, either way.
            (time, count) = (time + span, count + span - span / 2000 * random.u64(1..=3));
            if step % 9973 == 0 {
                count = random.u64(..1 << 60);
            }
            let now = state.advance(state.interpolate(|| count, || time));
            assert!(last <= now && now <= time && time - now <= 2 * PERIOD / SLOWNESS, "{step}");
            last = now;
        }
    }

    #[test]
    fn threads_that_take_turns_see_no_step_back_and_no_early_deadline() {
        let (clock, last) = (Clock::new(), Mutex::new(Time(0)));
        let end = Instant::now() + 2 * (CALIBRATE_AFTER + RATE_SPAN);
        let read = || {
            loop {
                let mut last = last.lock().unwrap();
                let now = clock.now();
                assert!(std::mem::replace(&mut *last, now) <= now);
                if now >= clock.time_of(end) {
                    break;
                }
            }
            assert!(Instant::now() >= end);
        };
        std::thread::scope(|scope| _ = [scope.spawn(read), scope.spawn(read)]);
    }

    #[test]
    fn a_clock_that_is_read_keeps_its_state_to_itself() {
        let busy = Clock::new();
        for _ in 0..2 * STATES.len() {
            busy.now();
            assert!(!std::ptr::eq(State::claim(system()), busy.state));
        }
    }
}
