//! When a receiver asks a sender that has no credit for an RTS for each of its small messages.
//!
//! Such a message costs its receiver a round trip, and a sender that outruns its receiver would
//! send no other kind. So small messages wait at their sender for credit. But a receive may be for
//! one of them, while all the credit is in messages that nobody takes. A receiver therefore demands
//! them if it waits for anything, and has stopped taking that sender's messages.

use super::Messages;
use crate::names::{Peer, PerPeer};
use crate::time::{MILLISECOND, Nanos, Time};
use crate::transfer::{Channel, Protocol, Transfers};
use crate::wire::tagged::Body;

const PERIOD: Nanos = MILLISECOND;
/// The credit that ten short messages free. To a receiver that takes fewer in a period, a round
/// trip makes little difference.
const MIN_FREED_CREDIT: u64 = 2560;

#[derive(Default)]
pub(super) struct Demand {
    /// The senders that have said they are stalled, each with the credit that had been freed at the
    /// last look.
    stalled: Vec<(Peer, Option<u64>)>,
    is_listed: PerPeer<bool>,
    next_look: Time,
    /// A probe has found nothing since the last look.
    pub has_probed: bool,
}

impl Demand {
    pub fn reserve(&mut self, peers: u32) {
        self.stalled.reserve(peers as usize - self.stalled.len());
        self.is_listed.entry(Peer(peers - 1));
    }

    pub fn on_stalled(&mut self, peer: Peer) {
        if !std::mem::replace(self.is_listed.entry(peer), true) {
            self.stalled.push((peer, None));
        }
    }
}

impl Messages {
    #[inline(always)]
    pub fn next_timer(&self) -> Time {
        let may_wait =
            || !self.posted.is_empty() || self.demand.has_probed || self.closing.is_some();
        if !self.demand.stalled.is_empty() && may_wait() {
            self.demand.next_look
        } else {
            Time::NEVER
        }
    }

    /// It counts as work, so that a probe is repeated before the core sleeps.
    #[cold]
    pub(super) fn demand_from_stalled(&mut self, channel: &mut Channel<'_>, now: Time) -> usize {
        let Demand { stalled, is_listed, next_look, has_probed } = &mut self.demand;
        let periods = 1 + now.since(*next_look) / PERIOD;
        (*next_look, *has_probed) = (now + PERIOD, false);
        stalled.retain_mut(|(peer, before)| {
            let [limit, freed] = channel.transfers.credit_of(*peer, Protocol::Tagged);
            let is_stalled =
                self.peers[*peer].stalled_at == Some(limit) && !self.peers[*peer].is_gone;
            let is_slow = before
                .replace(freed)
                .is_some_and(|before| freed.saturating_sub(before) < MIN_FREED_CREDIT * periods);
            if is_stalled && is_slow {
                channel.control(*peer, &Body::Demand.encode());
            }
            is_listed[*peer] = is_stalled && !is_slow;
            is_listed[*peer]
        });
        1
    }

    /// Whether `peer` holds back messages, and will until one of its earlier ones is received.
    pub fn is_stalled(&self, transfers: &Transfers, peer: Peer) -> bool {
        self.peers.get(peer).is_some_and(|state| {
            !state.is_gone
                && state.unexpected_rts >= transfers.limits.unmatched_rts
                && state.stalled_at == Some(transfers.credit_of(peer, Protocol::Tagged)[0])
        })
    }
}
