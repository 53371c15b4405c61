//! Whether a borrowed slice is better copied through the pool, or registered for its call.
//!
//! That depends on the card, the pages and the network's speed, so both ways are timed as sends go,
//! for each power of two in length.

use crate::time::Nanos;

/// Below this, registering costs more than copying on any machine.
const SHORTEST: usize = 256 << 10;
/// Sends that take turns at first, and how seldom the slower way is tried after that.
const HEATS: u32 = 6;
const RETRY_EVERY: u32 = 64;

#[derive(Clone, Copy, Default)]
struct Class {
    sends: u32,
    /// Nanoseconds for each byte, when copied and when registered. 0 until there is a time.
    paces: [f32; 2],
}

#[derive(Default)]
pub(crate) struct Race([Class; 12]);

impl Race {
    fn class(&mut self, len: usize) -> Option<&mut Class> {
        let last = self.0.len() - 1;
        Some(&mut self.0[last.min((len / SHORTEST).checked_ilog2()? as usize)])
    }

    /// Whether to register. `None` for a length that is always copied.
    pub fn choose(&mut self, len: usize) -> Option<bool> {
        let class = self.class(len)?;
        class.sends = class.sends.wrapping_add(1);
        // Ending a registration is not in the times, so it has to win by a tenth.
        let is_faster = class.paces[1] < 0.9 * class.paces[0];
        Some(match class.sends {
            ..=HEATS => class.sends.is_multiple_of(2),
            sends => is_faster != sends.is_multiple_of(RETRY_EVERY),
        })
    }

    /// A time that is better counts at once. A worse one may be chance, and counts a little.
    pub fn record(&mut self, len: usize, was_registered: bool, time: Nanos) {
        let Some(class) = self.class(len) else { return };
        let (known, pace) =
            (&mut class.paces[usize::from(was_registered)], time as f32 / len as f32);
        *known = if *known == 0.0 { pace } else { pace.min(1.1 * *known) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_faster_way_is_found_for_each_length_and_again_after_a_change() {
        let mut race = Race::default();
        let mut registered = |len, times: [Nanos; 2]| {
            let send = |_: &u32| {
                let choice = race.choose(len) == Some(true);
                race.record(len, choice, times[usize::from(choice)]);
                choice
            };
            (0..640).filter(send).count()
        };
        assert_eq!(registered(100_000, [9000, 1000]), 0);
        assert_eq!(registered(1 << 20, [1000, 2000]), 13);
        assert_eq!(registered(8 << 20, [2000, 1000]), 627);
        assert!(registered(1 << 20, [1000, 500]) > 560);
    }
}
