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
/// A reading of the counter is used for that if the system's clock places it within so long.
const WIDEST_BRACKET: Nanos = 2 * MICROSECOND;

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
        // the same CPU nine tenths of that time. With less, the thread outlives a short program under
        // valgrind, which reports that as a leak. On Linux it applies to the calling thread alone.
        let _ = rustix::process::nice(10);
        let source = quanta::Clock::new();
        // Its own rate can be some percent out if it was preempted.
        let scale = measure_scale(|| source.raw(), system, || std::thread::sleep(RATE_SPAN))?;
        Some(Counter { source, scale })
    }

    #[inline]
    fn read(&self) -> Nanos {
        scaled(self.source.raw(), self.scale)
    }
}

#[inline(always)]
fn scaled(ticks: u64, scale: u64) -> Nanos {
    ((u128::from(ticks) * u128::from(scale)) >> 32) as Nanos
}

/// Takes the least time that can lie between two readings of the counter. So the result is never too large,
/// wherever the thread is preempted. `None` if either stands, or the system's clock is too slow to place the counter.
fn measure_scale(
    ticks: impl Fn() -> u64,
    system: impl Fn() -> Nanos,
    wait: impl FnOnce(),
) -> Option<u64> {
    let bracket = || {
        let readings = (0..16).map(|_| (system(), ticks(), system()));
        readings.min_by_key(|it| it.2 - it.0).filter(|it| it.2 - it.0 < WIDEST_BRACKET)
    };
    let (_, first, start) = bracket()?;
    wait();
    let (end, last, _) = bracket()?;
    let count = last.checked_sub(first).filter(|&count| count > 0)?;
    let scale = u64::try_from((u128::from(end - start) << 32) / (u128::from(count) + 1)).ok()?;
    (scale > 0).then_some(scale - scale / SLOWNESS)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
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
    fn the_rate_is_slightly_slow_wherever_its_measurement_is_preempted() {
        for (seed, megahertz) in (0..600).zip([25, 1000, 2600].into_iter().cycle()) {
            let (time, mut random) = (Cell::new(1 << 40), fastrand::Rng::with_seed(seed));
            let (calls, preempted_at) = (Cell::new(0), random.u32(..96));
            let system = || {
                let is_preempted = calls.replace(calls.get() + 1) == preempted_at;
                time.update(|time| time + if is_preempted { 4_000_000 } else { 20 });
                time.get()
            };
            let wait = || time.update(|time| time + nanos(RATE_SPAN));
            let scale = measure_scale(|| system() * megahertz / 1000, system, wait).unwrap();
            let second = scaled(megahertz * 1_000_000, scale);
            assert!((998_900_000..=999_000_000).contains(&second), "seed {seed}: {second}");
        }
    }

    #[test]
    fn the_counter_is_not_used_if_a_clock_stands_or_it_cannot_be_placed() {
        let time = Cell::new(0);
        let after = |step| time.replace(time.get() + step);
        assert_eq!(measure_scale(|| 0, || after(20), || ()), None);
        assert_eq!(measure_scale(|| after(20), || 0, || ()), None);
        assert_eq!(measure_scale(|| time.get(), || after(WIDEST_BRACKET), || ()), None);
    }

    #[test]
    fn threads_that_take_turns_see_no_step_back_and_no_early_deadline() {
        let (clock, last) = (Clock::new(), Mutex::new(Time(0)));
        let read_until = |end| {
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
        // The last round is by the counter, on a machine that has one.
        for _ in 0..50 {
            let (is_calibrated, end) = (COUNTER.get().is_some(), Instant::now() + CALIBRATE_AFTER);
            let read = || read_until(end);
            std::thread::scope(|scope| _ = [scope.spawn(read), scope.spawn(read)]);
            if is_calibrated {
                break;
            }
        }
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
