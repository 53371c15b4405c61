//! How things stand in a core: worked out only when someone asks, with no lock and no allocation.

use std::time::Duration;

use super::core::Core;
use super::engine::Engine;
use crate::counters::{Counter, Counters};
use crate::names::Rank;

/// What a core has learnt of the network between it and one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LinkState {
    /// The smoothed round-trip time, once there has been a sample.
    pub round_trip: Option<Duration>,
    /// The longest datagram that is known to get there, and so the longest that is sent.
    pub datagram: usize,
    /// The longest that both ends and this host's interface allow.
    #[doc(hidden)]
    pub full_datagram: usize,
    /// Whether longer datagrams are still being tried.
    #[doc(hidden)]
    pub is_trying: bool,
}

impl Core {
    /// Brings the [levels](Counter::is_level) among this core's counters up to date.
    pub fn update_levels(&mut self) {
        self.enter(|driver| driver.engine.store_levels(&driver.counters));
    }

    /// `None` unless this core is in contact with `rank` over a network.
    pub fn link_to(&self, rank: Rank) -> Option<LinkState> {
        self.enter(|driver| {
            let peer = driver.engine.peers.table.find(rank)?;
            let link = driver.engine.peers.network(peer)?.link(peer)?;
            let ([datagram, full_datagram], is_trying) = link.sizes();
            let round_trip = link.round_trip().map(Duration::from_nanos);
            Some(LinkState { round_trip, datagram, full_datagram, is_trying })
        })
    }
}

impl Engine {
    pub(super) fn store_levels(&mut self, counters: &Counters) {
        let (mut blocks, mut free) = (0, 0);
        for pool in self.peers.networks.iter_mut().map(|network| network.fabric.pool()) {
            (blocks, free) = (blocks + pool.capacity(), free + pool.available());
        }
        let links = || self.peers.networks.iter().flat_map(|network| network.links());
        let trips = || links().filter_map(|link| link.round_trip());
        let mean = trips().sum::<u64>().checked_div(trips().count() as u64);
        counters.set(Counter::RoundTripNs, mean.unwrap_or(0));
        counters.set(Counter::LongestRoundTripNs, trips().max().unwrap_or(0));
        let (table, [sends, receives, waiting]) = (&self.peers.table, self.messages.depths());
        let [calls, unanswered] = self.calls.depths();
        for (counter, level) in [
            (Counter::Peers, table.present().count() + table.guests().count()),
            (Counter::OpenSends, sends),
            (Counter::OpenReceives, receives),
            (Counter::WaitingMessages, waiting),
            (Counter::OpenCollectives, self.collectives.running().count()),
            (Counter::OpenCalls, calls),
            (Counter::UnansweredCalls, unanswered),
            (Counter::UnacknowledgedDatagrams, links().map(|link| link.unacknowledged()).sum()),
            (Counter::PoolBlocks, blocks),
            (Counter::PoolBlocksUsed, blocks - free),
        ] {
            counters.set(counter, level as u64);
        }
    }
}
