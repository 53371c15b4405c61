//! The state of every buffer that the device may use, against which completions are checked.
//!
//! A work request's id is `epoch << 32 | is send << 31 | slot`. The epoch counts resets of the
//! queue pair, so that a completion from before one contradicts the ledger like any other stray.

use crate::memory::{Loan, Pool};

const SEND: u64 = 1 << 31;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Receive {
    Free,
    /// The device may write it.
    Posted,
    /// The layers above are reading it.
    Lent,
}

enum Send {
    Free,
    /// The device may read its header, and the body that is on loan.
    Sending(Option<Loan>),
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Completed {
    /// This receive slot holds a datagram, and is now lent.
    Receive(usize),
    Sends,
    Contradiction,
}

pub(super) struct Ledger {
    receives: Box<[Receive]>,
    free_receives: Vec<u32>,
    /// A ring, since sends complete in order. Its length is a power of two.
    sends: Box<[Send]>,
    oldest_send: usize,
    sending: usize,
    epoch: u32,
}

impl Ledger {
    pub fn new(sends: usize, receives: usize) -> Ledger {
        debug_assert!(sends.is_power_of_two());
        Ledger {
            receives: vec![Receive::Free; receives].into(),
            free_receives: (0..receives as u32).collect(),
            sends: (0..sends).map(|_| Send::Free).collect(),
            oldest_send: 0,
            sending: 0,
            epoch: 0,
        }
    }

    fn id(&self, kind: u64, slot: usize) -> u64 {
        u64::from(self.epoch) << 32 | kind | slot as u64
    }

    /// Marks a free receive slot as posted, and returns it with its id.
    #[inline]
    pub fn post_receive(&mut self) -> Option<(usize, u64)> {
        let slot = self.free_receives.pop()? as usize;
        self.receives[slot] = Receive::Posted;
        Some((slot, self.id(0, slot)))
    }

    #[inline]
    pub fn free_receives(&self) -> usize {
        self.free_receives.len()
    }

    /// Takes back a slot that [`Ledger::complete`] lent.
    #[inline]
    pub fn free_receive(&mut self, slot: usize) {
        debug_assert!(self.receives[slot] == Receive::Lent);
        self.receives[slot] = Receive::Free;
        self.free_receives.push(slot as u32);
    }

    /// Marks the next send slot as sending, and returns it with its id. `None` if all are.
    #[inline]
    pub fn start_send(&mut self, loan: impl FnOnce() -> Option<Loan>) -> Option<(usize, u64)> {
        if self.sending == self.sends.len() {
            return None;
        }
        let slot = (self.oldest_send + self.sending) & (self.sends.len() - 1);
        self.sends[slot] = Send::Sending(loan());
        self.sending += 1;
        Some((slot, self.id(SEND, slot)))
    }

    /// Ends the loan of an inline send, whose body was copied when it was posted.
    #[inline]
    pub fn on_copied(&mut self, id: u64, pool: &mut Pool) {
        if let Send::Sending(loan) = &mut self.sends[(id % SEND) as usize]
            && let Some(loan) = loan.take()
        {
            pool.end_loan(loan);
        }
    }

    /// Whether the id is of this epoch. Of a failed completion, nothing more can be trusted.
    pub fn is_current(&self, id: u64) -> bool {
        id >> 32 == u64::from(self.epoch)
    }

    /// Accounts for a successful completion. One of a send stands for all sends before it too.
    #[inline]
    pub fn complete(&mut self, id: u64, is_receive: bool, pool: &mut Pool) -> Completed {
        let slot = (id % SEND) as usize;
        if !self.is_current(id) || is_receive != (id & SEND == 0) {
            Completed::Contradiction
        } else if is_receive && self.receives.get(slot) == Some(&Receive::Posted) {
            self.receives[slot] = Receive::Lent;
            Completed::Receive(slot)
        } else if !is_receive && matches!(self.sends.get(slot), Some(Send::Sending(_))) {
            let before = slot.wrapping_sub(self.oldest_send) & (self.sends.len() - 1);
            self.free_sends(before + 1, pool);
            Completed::Sends
        } else {
            Completed::Contradiction
        }
    }

    fn free_sends(&mut self, count: usize, pool: &mut Pool) {
        for _ in 0..count {
            let send = std::mem::replace(&mut self.sends[self.oldest_send], Send::Free);
            if let Send::Sending(Some(loan)) = send {
                pool.end_loan(loan);
            }
            self.oldest_send = (self.oldest_send + 1) & (self.sends.len() - 1);
        }
        self.sending -= count;
    }

    /// Frees everything, once the queue pair has been reset.
    pub fn reset(&mut self, pool: &mut Pool) {
        self.free_sends(self.sending, pool);
        self.receives.fill(Receive::Free);
        self.free_receives.clear();
        self.free_receives.extend(0..self.receives.len() as u32);
        self.epoch = self.epoch.wrapping_add(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Starts a send of a block that its link has already let go of.
    fn send(ledger: &mut Ledger, pool: &mut Pool) -> Option<u64> {
        let block = pool.take().unwrap();
        let started = ledger.start_send(|| Some(pool.lend(&block)));
        pool.release(block);
        started.map(|(_, id)| id)
    }

    #[test]
    fn a_signalled_send_frees_the_unsignalled_ones_before_it() {
        let (mut ledger, mut pool) = (Ledger::new(4, 1), Pool::new(8, 64, None).unwrap());
        for _lap in 0..3 {
            let ids: Vec<_> = std::iter::from_fn(|| send(&mut ledger, &mut pool)).collect();
            assert_eq!(pool.available(), 4);
            let third_oldest = ids[ids.len() - 2];
            assert_eq!(ledger.complete(third_oldest, false, &mut pool), Completed::Sends);
            assert_eq!(pool.available(), 7);
        }
    }

    #[test]
    fn completions_that_contradict_a_buffers_state_change_nothing() {
        let (mut ledger, mut pool) = (Ledger::new(4, 2), Pool::new(8, 64, None).unwrap());
        let (slot, receive) = ledger.post_receive().unwrap();
        let sent = send(&mut ledger, &mut pool).unwrap();
        let strays = [
            (receive ^ 1, true),
            (receive, false),
            (receive + 1000, true),
            (receive | 1 << 32, true),
            (sent, true),
            (sent + 1, false),
            (sent + 1000, false),
        ];
        for (id, is_receive) in strays {
            assert_eq!(ledger.complete(id, is_receive, &mut pool), Completed::Contradiction);
        }
        assert_eq!(ledger.complete(receive, true, &mut pool), Completed::Receive(slot));
        assert_eq!(ledger.complete(receive, true, &mut pool), Completed::Contradiction);
        assert_eq!(ledger.complete(sent, false, &mut pool), Completed::Sends);
        assert_eq!(ledger.complete(sent, false, &mut pool), Completed::Contradiction);
        assert_eq!(pool.available(), 8);
    }

    #[test]
    fn a_reset_frees_everything_and_outdates_what_was_posted() {
        let (mut ledger, mut pool) = (Ledger::new(4, 1), Pool::new(8, 64, None).unwrap());
        let (_, before) = ledger.post_receive().unwrap();
        send(&mut ledger, &mut pool).unwrap();
        ledger.reset(&mut pool);
        let (slot, after) = ledger.post_receive().unwrap();
        assert_eq!(pool.available(), 8);
        assert_eq!(ledger.complete(before, true, &mut pool), Completed::Contradiction);
        assert_eq!(ledger.complete(after, true, &mut pool), Completed::Receive(slot));
    }
}
