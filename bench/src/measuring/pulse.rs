//! Signs of life of this thread's core: the gaps between them, and when it sent anything again.
//!
//! A rank beats once in each iteration, and between the passes of any longer wait. So a gap is a
//! time in which it did not poll.

use std::cell::RefCell;

use spinwire::{Core, Counter, Counters};

use super::clock::{self, Reading};
use super::largest::{Largest, Span};
use super::system::time_kept_waiting;

/// At each size, the longest gaps are kept, of those over a microsecond.
const GAPS: usize = 8192;
const SHORTEST_GAP: u64 = 1000;
const RETRANSMITS: usize = 4 << 20;
/// Less than this is the kernel's own work, and no time slice of another program's.
const SHORTEST_DISTURBANCE: u64 = 2_000_000;

/// Both lists are in order of time.
#[derive(Default)]
pub(crate) struct Log {
    gaps: Vec<Span>,
    /// When each beat that found more was, and their number so far.
    retransmits: Vec<(u64, u64)>,
    /// The largest share of any size's time for which the thread was kept from its CPU.
    pub cpu_taken: f64,
}

impl Log {
    /// The most that any one gap covers of `span`.
    pub fn longest_gap(&self, span: Span) -> u64 {
        let later = &self.gaps[self.gaps.partition_point(|gap| gap.end <= span.start())..];
        let within = later.iter().take_while(|gap| gap.start() < span.end);
        within.map(|gap| gap.overlap(span)).max().unwrap_or(0)
    }

    pub fn retransmits(&self, span: Span) -> u64 {
        let until = |time| {
            let beats = self.retransmits.partition_point(|&(at, _)| at <= time);
            beats.checked_sub(1).map_or(0, |last| self.retransmits[last].1)
        };
        until(span.end) - until(span.start())
    }
}

struct Pulse {
    counters: Counters,
    /// A core that sleeps has gaps by design.
    has_gaps: bool,
    last: u64,
    /// The counter at the start, and at the last beat.
    retransmits: [u64; 2],
    gaps: Largest,
    cpu: Option<u32>,
    /// When this size began, and how long the thread had been kept waiting until then.
    size_start: Option<(u64, u64)>,
    log: Log,
}

thread_local! {
    static PULSE: RefCell<Option<Pulse>> = const { RefCell::new(None) };
}

pub(crate) fn start(core: &mut Core) {
    let has_gaps = core.descriptor().is_err();
    if has_gaps {
        core.while_waiting(beat);
    }
    PULSE.set(Some(Pulse {
        counters: core.counters().clone(),
        has_gaps,
        last: clock::now(),
        retransmits: [core.counters().get(Counter::Retransmits); 2],
        gaps: Largest::new(GAPS, SHORTEST_GAP),
        cpu: core.cpu(),
        size_start: None,
        log: Log { retransmits: Vec::with_capacity(RETRANSMITS / 64), ..Log::default() },
    }));
}

#[inline]
pub(crate) fn beat() {
    beat_at(clock::now());
}

#[inline]
pub(crate) fn beat_at(now: u64) {
    PULSE.with_borrow_mut(|pulse| {
        let Some(pulse) = pulse else { return };
        let len = now.saturating_sub(std::mem::replace(&mut pulse.last, now));
        pulse.gaps.offer(Span { len, end: now });
        let ([first, last], count) =
            (&mut pulse.retransmits, pulse.counters.get(Counter::Retransmits));
        if count != *last && pulse.log.retransmits.len() < RETRANSMITS {
            pulse.log.retransmits.push((now, count - *first));
            *last = count;
        }
    });
}

/// Keeps the long iterations of one size from crowding out the gaps of another.
pub(crate) fn next_size() {
    PULSE.with_borrow_mut(|pulse| {
        if let Some(Pulse { gaps, log, has_gaps: true, cpu, size_start, .. }) = pulse {
            let (now, waited) = (clock::now(), time_kept_waiting(*cpu));
            if let Some((then, before)) = size_start.replace((now, waited))
                && waited >= before + SHORTEST_DISTURBANCE
            {
                log.cpu_taken = log
                    .cpu_taken
                    .max((waited - before) as f64 / (now - then).max(1) as f64)
                    .min(1.0);
            }
            log.gaps
                .extend(std::mem::replace(gaps, Largest::new(GAPS, SHORTEST_GAP)).into_sorted());
        }
    });
}

/// [`next_size`] for an end that learns of sizes from what it is sent.
#[inline]
pub(crate) fn follow_size(last: &mut usize, size: usize) {
    if std::mem::replace(last, size) != size {
        next_size();
    }
}

/// Its times are on rank 0's clock.
pub(crate) fn finish(readings: [Reading; 2]) -> Log {
    next_size();
    let mut log = PULSE.take().map(|pulse| pulse.log).unwrap_or_default();
    log.gaps.sort_unstable_by_key(|gap| gap.end);
    let times = log.gaps.iter_mut().map(|gap| &mut gap.end);
    for time in times.chain(log.retransmits.iter_mut().map(|(time, _)| time)) {
        *time = clock::in_common(readings, *time);
    }
    log
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_falls_within_a_sample_counts_for_it() {
        let span = |start, end| Span { len: end - start, end };
        let log = Log {
            gaps: vec![span(0, 100), span(120, 130), span(190, 400)],
            retransmits: vec![(50, 1), (150, 3), (160, 4), (300, 9)],
            cpu_taken: 0.0,
        };
        assert_eq!(
            [span(95, 200), span(70, 200), span(100, 120)].map(|it| log.longest_gap(it)),
            [10, 30, 0]
        );
        assert_eq!(
            [span(95, 200), span(0, 50), span(301, 400)].map(|it| log.retransmits(it)),
            [3, 1, 0]
        );
    }
}
