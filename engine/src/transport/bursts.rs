//! Whether non-blocking sends through the kernel have lately come in bursts.
//!
//! The first send after a poll leaves at once, since it may be the only one. Ahead of a burst that
//! gains nothing and costs a doorbell, which on UDP takes as long as a hundred sends.

/// So many sends between two polls make a burst.
const LONG: u32 = 8;
/// After so many bursts in a row, the next is expected. One short run ends that.
const STREAK: u32 = 4;

#[derive(Default)]
pub(super) struct Bursts {
    sends: u32,
    in_a_row: u32,
}

impl Bursts {
    /// Counts a send, and tells whether it should leave at once.
    #[inline]
    pub fn on_send(&mut self, is_first: bool) -> bool {
        if is_first {
            let was_long = std::mem::take(&mut self.sends) >= LONG;
            self.in_a_row = if was_long { STREAK.min(self.in_a_row + 1) } else { 0 };
        }
        self.sends = self.sends.saturating_add(1);
        is_first && self.in_a_row < STREAK
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_send_waits_only_while_bursts_keep_coming() {
        let mut bursts = Bursts::default();
        let at_once = [64, 8, 9, 64, 64, 1, 1, 64, 7, 64].map(|sends| {
            let first = bursts.on_send(true);
            assert!((1..sends).all(|_| !bursts.on_send(false)));
            first
        });
        assert_eq!(at_once, [true, true, true, true, false, false, true, true, true, true]);
    }
}
