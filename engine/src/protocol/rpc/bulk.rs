//! A call's bulk: memory of the caller's that the handler reads or writes, a part at a time.
//!
//! A part is a call in the other direction, which the caller's engine answers by itself. So it takes
//! the same rendezvous as any request or reply, and a service still starts all RDMA.

use super::caller::{Call, Caller, CallerStage};
use super::lanes::{Lanes, Token};
use super::server::{CallId, answer};
use crate::error::Failure;
use crate::memory::{Buffer, Memory};
use crate::transfer::{Channel, Ended, Mode, Protocol, Sink, Source};
use crate::transport::Urgency;
use crate::wire::frame::EAGER_MAX;
use crate::wire::rpc::Body;
use crate::wire::transfer::Rts;

/// More transfers than this have a call's memory only if its callee asks for several parts at once.
const MOST_TRANSFERS: u32 = 64;

/// A callee's request for a part.
pub(super) struct Part<'a> {
    /// The request, and the call that has the bulk.
    pub own: CallId,
    pub of: u64,
    pub offset: u64,
    pub len: u64,
    pub is_write: bool,
    /// A write's bytes, or else their RTS.
    pub bytes: &'a [u8],
    pub rts: Option<Rts>,
}

impl Caller {
    /// Serves a part. `None` if that is impossible.
    pub fn on_part(
        &mut self,
        lanes: &mut Lanes,
        channel: &mut Channel<'_>,
        Part { own, of, offset, len, is_write, bytes, rts }: Part<'_>,
    ) -> Option<()> {
        let carried = rts.map_or(bytes.len(), |rts| rts.len) as u64;
        (carried == if is_write { len } else { 0 } && (is_write || rts.is_none())).then_some(())?;
        let total = 2 * self.calls.len() + MOST_TRANSFERS as usize;
        let mut refuse = |channel: &mut Channel<'_>, failure: Failure| {
            answer(lanes, channel, own, failure.answer(false), Urgency::Later);
            Some(())
        };
        let has_offered = |call: &&mut Call| {
            call.options.peer == own.peer
                && matches!(call.stage, CallerStage::Sending(_) | CallerStage::Sent)
        };
        let Some(call) = self.running(of).filter(has_offered) else {
            return refuse(channel, Failure::Cancelled);
        };
        let is_writing = matches!(call.part, Some((_, Some(_))));
        (!is_writing && call.transfers < MOST_TRANSFERS).then_some(())?;
        let range =
            || Some(usize::try_from(offset).ok()?..offset.checked_add(len)?.try_into().ok()?);
        let bulk = call.memory.bulk.as_mut().filter(|bulk| bulk.is_writable == is_write);
        let Some((bulk, range)) =
            bulk.zip(range()).filter(|(it, part)| part.end <= it.buffer.len())
        else {
            return refuse(channel, Failure::OutOfBounds);
        };
        if channel.transfers.reserve(Protocol::Rpc, total).is_err() {
            return refuse(channel, Failure::Overloaded);
        }
        let (peer, slot, len) = (own.peer.peer(), of as u32 as usize, range.len());
        let transfer = match rts {
            None if is_write => {
                bulk.buffer[range].copy_from_slice(bytes);
                answer(lanes, channel, own, Body::Reply(&[]), Urgency::Later);
                return Some(());
            }
            None if len <= EAGER_MAX => {
                answer(lanes, channel, own, Body::Reply(&bulk.buffer[range]), Urgency::Later);
                return Some(());
            }
            Some(rts) => {
                // SAFETY: the call keeps its bulk until its transfers have ended. Only one of them
                // writes at a time, and nothing reads a bulk that may be written.
                let part = unsafe { Buffer::borrowed((&mut bulk.buffer[range]).into()) };
                let sink =
                    Sink::streamed(Token::BulkWritten(slot).owner(), Memory::One(part), None);
                (channel.accept(peer, rts, sink), Some(own.id))
            }
            None => {
                // SAFETY: the call keeps its bulk until its transfers have ended, and nothing writes
                // one that may be read.
                let mut part =
                    Memory::One(unsafe { Buffer::borrowed((&bulk.buffer[range]).into()) });
                let (owner, mut rts) = (Token::BulkRead(slot).owner(), None);
                let source =
                    Source { owner, memory: &mut part, len, mode: Mode::OnRequest, grain: 1 };
                // An earlier one has been received or refused, unless the callee breaks the rules.
                if let Some((earlier, _)) = call.part {
                    channel.abandon_send(earlier);
                }
                let send =
                    channel.start_rendezvous(peer, source, |_, it| rts.replace(it).is_none())?;
                answer(lanes, channel, own, Body::ReplyRts(rts?), Urgency::Later);
                (send, None)
            }
        };
        (call.part, call.transfers) = (Some(transfer), call.transfers + 1);
        Some(())
    }

    /// Answers a write whose transfer has ended.
    pub fn on_part_written(
        &mut self,
        lanes: &mut Lanes,
        channel: &mut Channel<'_>,
        slot: usize,
        ended: Ended,
    ) {
        let call = &mut self.calls[slot];
        if let Some((_, Some(id))) = call.part.take() {
            let body = ended.result.map_or(Failure::Cancelled.answer(true), |()| Body::Reply(&[]));
            answer(lanes, channel, CallId { peer: call.options.peer, id }, body, Urgency::Later);
        }
        self.on_transfer_ended(channel, slot);
    }
}

impl Call {
    /// Starts to take the bulk back from a part that is on its way.
    pub fn stop_part(&mut self, channel: &mut Channel<'_>) {
        match self.part {
            Some((receive, Some(_))) => channel.cancel_receive(receive, None),
            Some((send, None)) => {
                channel.cancel_send(send);
                channel.abandon_send(send);
            }
            None => {}
        }
    }
}
