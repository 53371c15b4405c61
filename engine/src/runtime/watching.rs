//! Telling a monitor what a core is waiting for.

use super::driver::Driver;
use super::engine::Engine;
use crate::collective::TaskId;
use crate::message::Awaits;
use crate::monitor::{Need, Wait, Window};
use crate::names::Peer;
use crate::wire::frame::RequestId;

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
