//! Credit: how much of its eager frames each sender may have waiting at a receiver.
//!
//! A limit is cumulative: the cost of all the sender's frames that take up no more room, plus its
//! window. A window starts small, and grows to a fair share once its sender uses it.

use super::limits::Limits;

/// One protocol's credit with one peer, in both directions. The costs are totals since the start.
#[derive(Default)]
pub(super) struct Account {
    pub spent: u64,
    /// The peer's last limit. It is 0 until the account is opened.
    pub limit: u64,
    pub freed: u64,
    /// No grant is due while `freed` is below this.
    pub due: u64,
    /// `freed` at the last grant.
    granted: u64,
    /// What the window has beyond its first size.
    extra: u32,
    is_active: bool,
}

impl Account {
    /// The last limit that the peer was given.
    pub fn given(&self, limits: &Limits) -> u64 {
        limits.first_window + self.granted + u64::from(self.extra)
    }
}

/// One protocol's shared credit.
pub(super) struct Budget {
    /// The part that no window has.
    spare: u64,
    active: u64,
}

impl Budget {
    pub fn new(limits: &Limits) -> Budget {
        Budget { spare: limits.shared, active: 0 }
    }

    /// Returns a new limit if a quarter of the window is free.
    pub fn grant(&mut self, account: &mut Account, limits: &Limits) -> Option<u64> {
        let (Limits { shared, first_window, max_window, .. }, extra) =
            (*limits, u64::from(account.extra));
        account.due = account.granted + (first_window + extra) / 4;
        if account.freed < account.due {
            return None;
        }
        self.active += u64::from(!std::mem::replace(&mut account.is_active, true));
        let fair = (shared / self.active).min(max_window - first_window);
        // A limit never goes down, so a window shrinks only by what has just been freed.
        let (least, available) =
            (extra.saturating_sub(account.freed - account.granted), self.spare + extra);
        let extra = fair.clamp(least, available);
        (account.granted, account.extra) = (account.freed, extra as u32);
        account.due = account.granted + (first_window + extra) / 4;
        self.spare = available - extra;
        Some(account.given(limits))
    }

    /// Takes back the share of a peer that has gone.
    pub fn close(&mut self, account: &mut Account) {
        let account = std::mem::take(account);
        self.spare += u64::from(account.extra);
        self.active -= u64::from(account.is_active);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn active_senders_share_the_budget_and_no_limit_goes_down() {
        let limits = Limits::for_peers(1000);
        let (mut budget, mut accounts) = (Budget::new(&limits), <[Account; 16]>::default());
        for senders in [1, 16] {
            for _ in 0..4000 {
                for account in &mut accounts[..senders] {
                    let known = account.given(&limits);
                    account.freed += 1024;
                    assert!(budget.grant(account, &limits).is_none_or(|limit| limit >= known));
                }
                let usable =
                    accounts.iter().map(|account| account.given(&limits) - account.granted);
                assert_eq!(usable.sum::<u64>() + budget.spare, limits.promised(16));
            }
            let share = (limits.shared / senders as u64).min(limits.max_window - 32768);
            assert!(accounts[..senders].iter().all(|account| u64::from(account.extra) == share));
        }
    }
}
