//! How things stand in a core: worked out only when someone asks, with no lock and no allocation.

use std::time::Duration;

use super::core::Core;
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
    /// Brings the [levels](crate::Counter::is_level) among this core's counters up to date.
    pub fn update_levels(&mut self) {
        self.enter(|worker| worker.engine.store_levels(&worker.counters));
    }

    /// `None` unless this core is in contact with `rank` over a network.
    pub fn link_to(&self, rank: Rank) -> Option<LinkState> {
        self.enter(|worker| {
            let peer = worker.engine.transport.table.job.find(rank)?;
            let link = worker.engine.transport.link_levels(peer)?;
            let ([datagram, full_datagram], is_trying) = (link.sizes, link.is_probing);
            let round_trip = link.round_trip.map(Duration::from_nanos);
            Some(LinkState { round_trip, datagram, full_datagram, is_trying })
        })
    }
}
