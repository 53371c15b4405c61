//! What the departure of a peer does to requests.
//!
//! A receive for any source cannot know whom it needs. So a loss fails those that are waiting, or
//! else the next that would wait, once in each group that the peer was a member of.

use std::collections::{BTreeMap, VecDeque};

use super::requests::State;
use super::{Failure, Messages, Pattern, Senders};
use crate::names::{Peer, Rank};
use crate::transfer::Channel;
use crate::transport::Departure;

/// Lost peers that no receive has reported yet, by the id of their group. No list is empty.
#[derive(Default)]
pub(super) struct Losses(BTreeMap<u64, VecDeque<Peer>>);

impl Losses {
    /// Whether such a receive has one to report.
    #[inline(always)]
    pub fn concern(&self, pattern: &Pattern) -> bool {
        !self.0.is_empty() && self.has(pattern.senders())
    }

    #[cold]
    fn has(&self, senders: Senders) -> bool {
        matches!(senders, Senders::AnyOf(group) if self.0.contains_key(&group))
    }

    pub fn add(&mut self, group: u64, peer: Peer) {
        let peers = self.0.entry(group).or_default();
        if !peers.contains(&peer) {
            peers.push_back(peer);
        }
    }

    pub fn take(&mut self, group: u64) -> Option<Peer> {
        let peers = self.0.get_mut(&group)?;
        let first = peers.pop_front();
        if peers.is_empty() {
            self.forget(group);
        }
        first
    }

    pub fn forget(&mut self, group: u64) {
        self.0.remove(&group);
    }
}

impl Messages {
    /// Fails what waits for peers that have gone. The transfer layer ends what it has itself.
    /// `groups_of` gives the ids of a rank's groups.
    #[cold]
    pub fn on_departures(
        &mut self,
        channel: &mut Channel<'_>,
        departures: &[Departure],
        groups_of: &dyn Fn(Rank) -> Vec<u64>,
    ) {
        let table = &channel.peers.table;
        for departure in departures {
            self.peers.entry(departure.peer).is_gone = table.member(departure.peer).is_some();
        }
        // Clients come and go, and no message is theirs.
        if departures.iter().any(|departure| self.is_gone(departure.peer)) {
            for departure in departures.iter().filter(|departure| departure.is_loss) {
                let groups = groups_of(table.rank(departure.peer));
                groups.into_iter().for_each(|group| self.unreported.add(group, departure.peer));
            }
            self.fail_dependants(channel);
        }
        self.end_transfers(channel);
    }

    fn fail_dependants(&mut self, channel: &mut Channel<'_>) {
        let mut reported = BTreeMap::new();
        for slot in self.requests.slots_where(|state| {
            matches!(state, State::Queued(..) | State::Posted(_) | State::Pinging(_))
        }) {
            let cause = match self.requests[slot].state {
                State::Posted(pattern)
                    if pattern.source().is_none() && pattern.reports_losses() =>
                {
                    let group = pattern.key().1.group();
                    *reported.entry(group).or_insert_with(|| self.unreported.take(group))
                }
                other => other.peer().filter(|&peer| self.is_gone(peer)),
            };
            if let Some(peer) = cause {
                self.fail(channel, slot, Failure::Gone(peer));
            }
        }
    }

    /// A member of a new group was lost while that was being formed.
    pub fn note_loss(&mut self, group: u64, peer: Peer) {
        self.unreported.add(group, peer);
    }
}
