//! Telling a monitor what a core is waiting for.

use std::time::Duration;

use super::engine::Engine;
use super::request::Request;
use super::worker::Worker;
use crate::counters::{Counter, Counters};
use crate::names::Peer;
use crate::progress::monitor::{Need, OpenCall, Wait, Window};
use crate::protocol::tagged::Awaits;

impl Worker {
    #[cold]
    pub(crate) fn answer_monitor(&mut self, is_away: bool) {
        let window = Window::of(&self.counters);
        if let Some(question) = window.question() {
            self.engine.store_levels(&self.counters);
            let now = self.engine.transport.now();
            let oldest = self.engine.calls.oldest(now);
            let call = oldest.map(|(peer, procedure, age)| OpenCall {
                peer: self.engine.transport.table.title(peer),
                procedure,
                age: Duration::from_nanos(age),
            });
            let wait = self.engine.wait(self.blocked_on, oldest.map(|call| call.0));
            window.answer(question, is_away, wait.unwrap_or_default(), call.as_ref());
        }
    }
}

impl Engine {
    /// A receive may have been posted long before it is needed, so it comes last, unless it is
    /// known to be waited for.
    fn wait(&self, blocked_on: Option<Request>, callee: Option<Peer>) -> Option<Wait> {
        let on = |need, peer: Option<Peer>| Wait {
            need,
            peer: peer.map(|peer| self.transport.table.name(peer)),
            ..Wait::default()
        };
        let request = |id| {
            let (peer, number) = self.messages.subject(id)?;
            let need = match self.awaits(Request::Message(id)) {
                Awaits::Nothing => return None,
                Awaits::Message(_) => Need::Message,
                Awaits::Room => Need::Room,
                Awaits::Match(_) | Awaits::OwnReceive => Need::Match,
                Awaits::Bytes(_) => Need::Transfer,
            };
            Some(Wait { number, ..on(need, peer) })
        };
        let collective = |task| {
            let (number, call, peer) = self.collectives.subject(task)?;
            Some(Wait { number: Some(number), call, ..on(Need::Collective, peer) })
        };
        let call = || Some(on(Need::Reply, Some(callee?)));
        let access = || Some(on(Need::Access, Some(self.rma.awaited().next()?)));
        let known = blocked_on.and_then(|block| match block {
            Request::Message(id) => request(id),
            Request::Collective(task) => collective(task),
            Request::Call(_) => call(),
            Request::Access(_) => access(),
        });
        known
            .or_else(|| collective(self.collectives.running().next()?))
            .or_else(call)
            .or_else(access)
            .or_else(|| Some(on(Need::Message, self.probed.last()?.peer())))
            .or_else(|| request(self.messages.oldest()?))
            .or_else(|| Some(on(Need::Acknowledgement, Some(self.transport.undelivered()?))))
    }
}

impl Engine {
    pub fn store_levels(&mut self, counters: &Counters) {
        let [used, blocks] = self.transport.blocks();
        let links = || {
            (0..self.transport.table.len())
                .filter_map(|peer| self.transport.link_levels(Peer(peer)))
        };
        let trips = || links().filter_map(|link| link.round_trip);
        let mean = trips().sum::<u64>().checked_div(trips().count() as u64);
        counters.set(Counter::RoundTripNs, mean.unwrap_or(0));
        counters.set(Counter::LongestRoundTripNs, trips().max().unwrap_or(0));
        let (table, [sends, receives, waiting]) = (&self.transport.table, self.messages.depths());
        let [calls, unanswered] = self.calls.depths();
        for (counter, level) in [
            (Counter::Peers, table.present().count() + table.externals().count()),
            (Counter::OpenSends, sends),
            (Counter::OpenReceives, receives),
            (Counter::WaitingMessages, waiting),
            (Counter::OpenCollectives, self.collectives.running().count()),
            (Counter::OpenCalls, calls),
            (Counter::UnansweredCalls, unanswered),
            (Counter::UnacknowledgedDatagrams, links().map(|link| link.unacknowledged).sum()),
            (Counter::PoolBlocks, blocks),
            (Counter::PoolBlocksUsed, used),
        ] {
            counters.set(counter, level as u64);
        }
    }
}
