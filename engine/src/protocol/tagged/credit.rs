//! The receiver's side of credit: how much each sender may have waiting here.
//!
//! A sender's limit is cumulative: the cost of all its eager messages that have been received,
//! plus its window. A window starts small, and grows to a fair share once its sender uses it.

use super::limits::Limits;
use crate::names::{Peer, PerPeer};

#[derive(Default)]
struct Account {
    freed: u64,
    /// `freed` at the last grant.
    granted: u64,
    /// No grant is due while `freed` is below this.
    due: u64,
    /// What the window has beyond its first size.
    extra: u64,
    is_active: bool,
}

pub(super) struct Credit {
    accounts: PerPeer<Account>,
    /// The part of the budget that no window has.
    spare: u64,
    active: u64,
    limits: Limits,
}

impl Credit {
    pub fn new(limits: Limits) -> Credit {
        Credit { accounts: PerPeer::default(), spare: limits.budget / 2, active: 0, limits }
    }

    /// Notes that messages no longer take up room. True if it is time to [`Credit::grant`].
    #[inline(always)]
    pub fn free(&mut self, peer: Peer, cost: u64) -> bool {
        let account = self.accounts.entry(peer);
        account.freed += cost;
        account.freed >= account.due
    }

    /// Returns a new limit if a quarter of the window is free.
    pub fn grant(&mut self, peer: Peer) -> Option<u64> {
        let Limits { budget, first_window, max_window, .. } = self.limits;
        let account = &mut self.accounts[peer];
        account.due = account.granted + (first_window + account.extra) / 4;
        if account.freed < account.due {
            return None;
        }
        self.active += u64::from(!std::mem::replace(&mut account.is_active, true));
        let fair = (budget / 2 / self.active).min(max_window - first_window);
        // A limit never goes down, so a window shrinks only by what has just been freed.
        let least = account.extra.saturating_sub(account.freed - account.granted);
        let available = self.spare + account.extra;
        account.extra = fair.clamp(least, available);
        account.granted = account.freed;
        account.due = account.granted + (first_window + account.extra) / 4;
        self.spare = available - account.extra;
        Some(self.limit(peer))
    }

    /// The last limit that `peer` was given.
    pub fn limit(&self, peer: Peer) -> u64 {
        let account = self.accounts.get(peer);
        self.limits.first_window + account.map_or(0, |account| account.granted + account.extra)
    }

    pub fn on_departure(&mut self, peer: Peer) {
        let account = std::mem::take(self.accounts.entry(peer));
        self.spare += account.extra;
        self.active -= u64::from(account.is_active);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn active_senders_share_the_budget_and_no_limit_goes_down() {
        let limits = Limits::for_job(1000);
        let mut credit = Credit::new(limits);
        let mut known = [limits.first_window; 16];
        for senders in [1, 16] {
            for _ in 0..4000 {
                for peer in 0..senders {
                    if credit.free(Peer(peer), 1024)
                        && let Some(limit) = credit.grant(Peer(peer))
                    {
                        assert!(limit >= known[peer as usize]);
                        known[peer as usize] = limit;
                    }
                }
                let extra: u64 = credit.accounts.iter().map(|(_, account)| account.extra).sum();
                assert_eq!(extra + credit.spare, limits.budget / 2);
            }
            let share = (limits.budget / 2 / u64::from(senders)).min(limits.max_window - 32768);
            assert!((0..senders).all(|peer| credit.accounts[Peer(peer)].extra == share));
        }
    }
}
