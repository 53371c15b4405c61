//! How things stand in a core: worked out only when someone asks, with no lock and no allocation.

use std::time::Duration;

use super::core::Core;
use super::driver::Driver;
use super::engine::Engine;
use crate::collective::TaskId;
use crate::counters::{Counter, Counters};
use crate::message::Awaits;
use crate::monitor::{Need, Wait, Window};
use crate::names::{Peer, Rank};
use crate::wire::frame::RequestId;

/// What a core has learnt of the network between it and one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LinkState {
    /// The smoothed round-trip time, once there has been a sample.
    pub round_trip: Option<Duration>,
    /// The longest datagram that is known to get there, and so the longest that is sent.
    pub datagram: usize,
    /// The longest that both ends and this host's interface allow.
    pub full_datagram: usize,
    /// Whether longer datagrams are still being tried.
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

/// What a call last had to wait for. It may have ended since.
#[derive(Clone, Copy)]
pub(super) enum Block {
    Request(RequestId),
    Collective(TaskId),
    Call,
}

impl Driver {
    #[cold]
    pub(super) fn answer_monitor(&mut self, is_away: bool) {
        let window = Window::of(&self.counters);
        if let Some(question) = window.question() {
            self.engine.store_levels(&self.counters);
            window.answer(question, is_away, self.engine.wait(self.blocked_on).unwrap_or_default());
        }
    }
}

impl Engine {
    fn store_levels(&mut self, counters: &Counters) {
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

    /// A receive may have been posted long before it is needed, so it comes last, unless it is
    /// known to be waited for.
    fn wait(&self, blocked_on: Option<Block>) -> Option<Wait> {
        let on = |need, peer: Option<Peer>| Wait {
            need,
            peer: peer.map(|peer| self.peers.table.rank(peer)),
            ..Wait::default()
        };
        let request = |id| {
            let (peer, number) = self.messages.subject(id)?;
            let need = match self.messages.awaits(id) {
                Awaits::Nothing => return None,
                Awaits::Message(_) => Need::Message,
                Awaits::Room => Need::Room,
                Awaits::Match(_) => Need::Match,
                Awaits::Bytes(_) => Need::Transfer,
            };
            Some(Wait { number, ..on(need, peer) })
        };
        let collective = |task| {
            let (number, call, peer) = self.collectives.subject(task)?;
            Some(Wait { number: Some(number), call, ..on(Need::Collective, peer) })
        };
        let call = || Some(on(Need::Reply, Some(self.calls.callee()?)));
        let known = blocked_on.and_then(|block| match block {
            Block::Request(id) => request(id),
            Block::Collective(task) => collective(task),
            Block::Call => call(),
        });
        known
            .or_else(|| collective(self.collectives.running().next()?))
            .or_else(call)
            .or_else(|| Some(on(Need::Message, *self.probed.last()?)))
            .or_else(|| request(self.messages.oldest()?))
            .or_else(|| Some(on(Need::Acknowledgement, Some(self.peers.undelivered()?))))
    }
}
