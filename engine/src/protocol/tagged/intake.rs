//! Sorting the frames that arrive, and parting from a peer whose frames are impossible.

use super::inbound::{self, Around};
use super::requests::{State, Transfer, Way};
use super::{Envelope, Failure, Lent, Messages};
use crate::names::Peer;
use crate::transport::Flow;
use crate::wire::frame::{Control, Frame, Head, Label, Other};

impl Messages {
    /// Takes in a record of frames from `peer`. Those of other layers go to `above`, which
    /// answers `None` if one is impossible.
    #[inline]
    pub fn on_record(
        &mut self,
        peer: Peer,
        mut record: &[u8],
        lent: &mut Lent<'_, '_>,
        mut above: impl FnMut(Other<'_>, &mut Lent<'_, '_>) -> Option<Flow>,
    ) -> Flow {
        let mut flow = Flow::More;
        if self.expelled.contains(&peer) {
            return flow;
        }
        while !record.is_empty() {
            if Head::parse(record).is_some_and(|(head, _)| head.is_eager()) {
                let around =
                    Around { requests: &mut self.requests, outbound: &mut self.outbound, lent };
                let was_blocking;
                (record, was_blocking) = self.inbound.take_expected(around, peer, record);
                flow = if was_blocking { Flow::Enough } else { flow };
                if record.is_empty() {
                    break;
                }
            }
            let around =
                &mut Around { requests: &mut self.requests, outbound: &mut self.outbound, lent };
            let Some((frame, rest)) = Frame::parse(record) else { return self.expel(peer) };
            let is_sound = match frame {
                Frame::Eager { label, bytes } => {
                    let envelope = Envelope { peer, label, len: bytes.len() };
                    if self.inbound.on_eager(around, envelope, bytes) {
                        flow = Flow::Enough;
                    }
                    true
                }
                Frame::Data { receive, bytes } => {
                    inbound::on_data(around, (peer, receive), bytes, true)
                }
                Frame::Ahead(bytes) => {
                    let take = |receive| inbound::on_data(around, (peer, receive), bytes, false);
                    self.inbound.taker(peer).is_none_or(take)
                }
                Frame::Control(control) => {
                    // An answer may follow, for which the program is about to post its receive.
                    if matches!(control, Control::Confirm { .. }) && matches!(lent, Lent::Source(_))
                    {
                        flow = Flow::Enough;
                    }
                    self.on_control(peer, control, lent)
                }
                Frame::Other(raw) => above(raw, lent).map(|wish| flow = flow.max(wish)).is_some(),
            };
            if !is_sound {
                return self.expel(peer);
            }
            record = rest;
        }
        flow
    }

    #[cold]
    fn expel(&mut self, peer: Peer) -> Flow {
        self.expelled.push(peer);
        Flow::Enough
    }

    /// False if the frame is impossible. One about a request that has ended is merely late.
    fn on_control(&mut self, peer: Peer, control: Control, lent: &mut Lent<'_, '_>) -> bool {
        let Messages { requests, outbound, inbound, .. } = self;
        let named = |id| requests.find_for(peer, id).map(|slot| (slot, requests[slot].state));
        match control {
            Control::Announce { label, send, len, ticket } => {
                let Ok(len) = usize::try_from(len) else { return false };
                let around = &mut Around { requests, outbound, lent };
                inbound.on_announce(around, Envelope { peer, label, len }, (send, ticket));
            }
            Control::Reply { send, receive, len, takes_ahead } => {
                return outbound.on_reply(
                    requests,
                    peer,
                    (send, receive),
                    (len, None, takes_ahead),
                );
            }
            Control::Share { send, receive, len, target } => {
                return outbound.on_reply(
                    requests,
                    peer,
                    (send, receive),
                    (len, Some(target), false),
                );
            }
            Control::Confirm { send } => match named(send) {
                Some((slot, State::Confirming(envelope))) => {
                    outbound.finish(requests, slot, Ok(envelope))
                }
                Some((slot, State::Sending(Transfer { envelope, .. })))
                    if matches!(requests[slot].way, Way::Slot(_)) =>
                {
                    outbound.finish(requests, slot, Ok(envelope));
                }
                _ => {}
            },
            Control::Decline { send, closing, was_matched } => {
                if let Some((slot, state)) = named(send).filter(|(_, state)| state.is_send()) {
                    let failure = match state {
                        _ if closing => Failure::Gone(peer),
                        State::Announced(_) if !was_matched => Failure::Cancelled,
                        _ => Failure::Aborted(peer),
                    };
                    self.fail(slot, failure);
                }
            }
            Control::Withdraw { label, send } => {
                // Otherwise it was matched, and the reply is on its way.
                if inbound.on_withdraw(peer, label, send) {
                    outbound.control(
                        peer,
                        Control::Decline { send, closing: false, was_matched: false },
                    );
                }
            }
            Control::Abort { receive } => {
                if let Some((slot, State::Receiving(_))) = named(receive) {
                    self.fail(slot, Failure::Aborted(peer));
                }
            }
            Control::Credit { limit } => outbound.on_credit(peer, limit),
            Control::Stalled { limit } => inbound.on_stalled(peer, limit),
            Control::Ping { request } => outbound.control(peer, Control::Pong { request }),
            Control::Pong { request } => {
                if let Some((slot, State::Pinging(_))) = named(request) {
                    let answer = Envelope { peer, label: Label::default(), len: 0 };
                    requests[slot].state = State::Done(Ok(answer));
                }
            }
        }
        true
    }
}
