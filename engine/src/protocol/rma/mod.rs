//! One-sided operations. Their public face is [`crate::rma`].
//!
//! A caller attaches to a region, and is told where it is if it can get there by itself. Each operation
//! then takes the first of these ways that is open:
//!
//! 1. Loads, stores and atomics, on memory that is mapped here.
//! 2. The kernel's copy to or from a local peer.
//! 3. An RDMA write or read.
//! 4. Frames, which the target's engine serves.
//!
//! A processor does every atomic, so those on one word are atomic whichever way each has come.

mod action;
mod attachments;
mod flushing;
mod operations;
mod regions;

use std::ptr::NonNull;
use std::sync::Arc;

use slab::Slab;

pub(crate) use action::Action;
pub(crate) use attachments::Target;
pub(crate) use operations::{Bytes, OperationId, Order};

use self::attachments::{Attachment, AttachmentStage, departure, refusal};
use self::flushing::Lanes;
use self::operations::Operations;
use self::regions::Regions;
use crate::counters::{Counter, Counters};
use crate::error::{AccessFault, Error, Result};
use crate::memory::{Exposed, Reserve};
use crate::names::{Peer, Rights};
use crate::transfer::{Channel, Protocol};
use crate::transport::Departure;
use crate::wire::frame::Frame;
use crate::wire::rma::{Body, Control, RegionName, Shape};

/// More frames than this wait only for a peer that ignores its window.
const MOST_QUEUED: usize = 8 << 20;

/// It stands for its attachment until that is [detached](Rma::detach).
#[derive(Clone, Copy)]
pub(crate) struct AttachmentId(usize);

pub(crate) struct Rma {
    regions: Regions,
    attachments: Slab<Attachment>,
    operations: Operations,
    lanes: Lanes,
    counters: Counters,
}

impl Rma {
    pub fn new(counters: &Counters) -> Rma {
        let (regions, attachments, operations, lanes) = Default::default();
        Rma { regions, attachments, operations, lanes, counters: counters.clone() }
    }

    // The target's side.

    /// The secret in its name has only those bits.
    pub fn expose(
        &mut self,
        memory: Arc<Exposed>,
        rights: Rights,
        secret_bits: u64,
    ) -> Result<(RegionName, Shape)> {
        self.regions.expose(memory, rights, secret_bits)
    }

    /// Starts to take a region back.
    pub fn revoke(&mut self, channel: &mut Channel<'_>, name: RegionName) {
        for (peer, number) in self.regions.revoke(channel, name) {
            self.tell(channel, peer, (name, number), Control::Revoke);
        }
    }

    /// Whether the engine has let go of a region's memory.
    pub fn has_released(&mut self, name: RegionName) -> bool {
        !self.regions.has(name)
    }

    /// Whether a peer may come to need this core's help at any moment.
    pub fn has_regions(&self) -> bool {
        !self.regions.is_empty()
    }

    // Attaching.

    /// The peer is asked at the first use. Until it has answered, `shape` is taken on trust.
    pub fn attach(
        &mut self,
        target: Target,
        name: RegionName,
        shape: Shape,
    ) -> Result<AttachmentId> {
        self.attachments.reserve_total(self.attachments.len() + 1)?;
        Ok(AttachmentId(self.attachments.insert(Attachment::new(target, name, shape))))
    }

    /// Asks for the region, unless that has been done, and returns its peer.
    pub fn ask(
        &mut self,
        channel: &mut Channel<'_>,
        AttachmentId(at): AttachmentId,
    ) -> Result<Peer> {
        let attachment = &mut self.attachments[at];
        attachment.failure.clone().map_or(Ok(()), Err)?;
        let peer = match attachment.target {
            Target::Rank(rank) => channel.peers.reach(rank)?,
            Target::Peer(peer) => peer,
        };
        attachment.target = Target::Peer(peer);
        if channel.peers.table.is_gone(peer) {
            return Err(departure(&channel.peers.table, peer));
        } else if attachment.stage == AttachmentStage::Unasked {
            let name = attachment.name;
            attachment.stage = AttachmentStage::Asked;
            self.tell(channel, peer, (name, at as u32), Control::Attach);
        }
        Ok(peer)
    }

    /// The region's length, once its peer has answered.
    pub fn answer(&self, AttachmentId(at): AttachmentId) -> Option<Result<usize>> {
        let Attachment { stage, failure, shape, .. } = &self.attachments[at];
        failure.clone().map(Err).or((*stage == AttachmentStage::Answered).then_some(Ok(shape.len)))
    }

    /// Its operations go on.
    pub fn detach(&mut self, channel: &mut Channel<'_>, AttachmentId(at): AttachmentId) {
        self.attachments[at].is_dropped = true;
        self.settle(channel, at);
    }

    /// Gives up the place of an attachment that has ended, once nothing uses that.
    fn settle(&mut self, channel: &mut Channel<'_>, at: usize) {
        let attachment = &mut self.attachments[at];
        if attachment.by_rdma > 0 || !(attachment.is_dropped || attachment.failure.is_some()) {
            return;
        }
        let (name, holds_at) = (attachment.name, attachment.place.take().and(attachment.peer()));
        (attachment.mapped, attachment.memory) = (None, None);
        if attachment.is_dropped && attachment.stage != AttachmentStage::Asked {
            self.attachments.remove(at);
        }
        if let Some(peer) = holds_at {
            self.tell(channel, peer, (name, at as u32), Control::Detach);
        }
    }

    fn tell(
        &mut self,
        channel: &mut Channel<'_>,
        peer: Peer,
        about: (RegionName, u32),
        control: Control,
    ) {
        match peer {
            Peer::OWN => self.on_control(channel, peer, about, control),
            _ => channel.control(peer, &Body::Control(about.0, about.1, control).encode()),
        }
    }

    fn on_control(
        &mut self,
        channel: &mut Channel<'_>,
        peer: Peer,
        (name, number): (RegionName, u32),
        control: Control,
    ) {
        let (at, is_it) =
            (number as usize, |it: &&mut Attachment| (it.peer(), it.name) == (Some(peer), name));
        let unknown =
            |what| refusal(&channel.peers.table, peer, what, AccessFault::UnknownKey, None);
        match (control, self.attachments.get_mut(at).filter(is_it)) {
            (Control::Attach, _) => {
                let answer = self.regions.grant(channel, name, (peer, number));
                return self.tell(channel, peer, (name, number), answer);
            }
            (Control::Detach, _) => return self.regions.on_detach(channel, name, (peer, number)),
            (Control::Grant(shape, place), Some(attachment))
                if attachment.stage == AttachmentStage::Asked =>
            {
                attachment.on_grant(channel.peers, peer, shape, place)
            }
            (Control::Deny, Some(attachment)) if attachment.stage == AttachmentStage::Asked => {
                attachment.stage = AttachmentStage::Answered;
                attachment.end(unknown("attaching"));
            }
            (Control::Revoke, Some(attachment)) if attachment.place.is_some() => {
                attachment.end(unknown("an access"))
            }
            // It has crossed a detach.
            _ => return,
        }
        self.settle(channel, at);
    }

    /// The fast path: does an operation on mapped memory, and returns an atomic's old value. Otherwise
    /// nothing has been done.
    ///
    /// # Safety
    ///
    /// `bytes` may be read, and for a get written.
    #[inline(always)]
    pub unsafe fn try_mapped(&self, order: Order, bytes: NonNull<[u8]>) -> Option<u64> {
        let Order { attachment: AttachmentId(at), offset, action, .. } = order;
        let attachment = self.attachments.get(at)?;
        let start = attachment.mapped?.0;
        action.check(attachment.shape, offset, bytes.len()).ok()?;
        // SAFETY: it has been checked. The region keeps its memory until this core has detached, which
        // first clears `mapped`. The caller vouches for the bytes.
        Some(unsafe { action.perform(start.as_ptr().add(offset), bytes) })
    }

    // The loop.

    /// Takes in a frame. `None` if it is impossible.
    #[inline(never)]
    pub fn on_frame(
        &mut self,
        channel: &mut Channel<'_>,
        peer: Peer,
        frame: Frame<'_>,
    ) -> Option<()> {
        (channel.transfers.queued_bytes_for(peer) <= MOST_QUEUED).then_some(())?;
        match Body::parse(frame)? {
            Body::Control(name, number, control) => {
                self.on_control(channel, peer, (name, number), control)
            }
            Body::Request(name, offset, request) => {
                self.counters.bump(Counter::AccessesServed);
                self.regions.serve(channel, peer, (name, offset), request)?
            }
            Body::Flush(id) => self.regions.on_flush(channel, peer, id),
            Body::Reply(id, bytes) => self.on_answer(channel, peer, id, Ok(bytes))?,
            Body::Refusal(id, fault) => self.on_answer(channel, peer, id, Err(fault))?,
        }
        Some(())
    }

    /// Ends the operations whose RDMA has ended, and returns how much there was to do.
    #[inline(always)]
    pub fn advance(&mut self, channel: &mut Channel<'_>) -> usize {
        if channel.transfers.has_ended(Protocol::Rma) { self.end_accesses(channel) } else { 0 }
    }

    /// Follows the transfer layer's own handling of them.
    #[cold]
    pub fn on_departures(&mut self, channel: &mut Channel<'_>, departures: &[Departure]) {
        self.end_accesses(channel);
        self.regions.on_departures(channel, departures);
        self.fail_where(channel, |channel, peer| {
            let table = &channel.peers.table;
            table.is_gone(peer).then(|| departure(table, peer))
        });
        let table = &channel.peers.table;
        let is_vacated = |&peer: &Peer| table.is_gone(peer) && table.member(peer).is_none();
        for (_, attachment) in self.attachments.iter_mut().filter(|it| !it.1.is_disconnected()) {
            if let Some(peer) = attachment.peer().filter(is_vacated) {
                attachment.failure = Some(departure(table, peer));
            }
        }
        departures.iter().for_each(|gone| self.lanes.on_departure(&channel.peers.table, gone.peer));
    }

    /// Ends every operation and attachment for whose peer there is an error.
    fn fail_where(
        &mut self,
        channel: &mut Channel<'_>,
        why: impl Fn(&Channel<'_>, Peer) -> Option<Error>,
    ) {
        for (id, peer) in self.operations.running() {
            why(channel, peer).into_iter().for_each(|error| self.give_up(channel, id, error));
        }
        let is_open = |it: &Attachment| it.failure.is_none() || it.stage == AttachmentStage::Asked;
        let open = self.attachments.iter().filter(|(_, it)| is_open(it));
        for (at, peer) in Vec::from_iter(open.filter_map(|(at, it)| Some((at, it.peer()?)))) {
            let Some(error) = why(channel, peer) else { continue };
            self.attachments[at].stage = AttachmentStage::Answered;
            self.attachments[at].end(error);
            self.settle(channel, at);
        }
    }

    /// The peers that something waits for.
    pub fn awaited(&self) -> impl Iterator<Item = Peer> {
        let asked = self.attachments.iter().filter(|(_, it)| it.stage == AttachmentStage::Asked);
        let asked = asked.filter_map(|(_, attachment)| attachment.peer());
        self.lanes.awaited().chain(asked).chain(self.regions.awaited())
    }

    // Closing.

    /// Revokes every region. Operations go on.
    pub fn close(&mut self, channel: &mut Channel<'_>) {
        self.regions.names().into_iter().for_each(|name| self.revoke(channel, name));
    }

    /// Whether every operation has left, and no local peer can reach this core's memory.
    pub fn is_drained(&self) -> bool {
        self.unfinished().is_none()
    }

    /// A peer for which an operation has yet to leave, or which can still reach this core's memory.
    pub fn unfinished(&self) -> Option<Peer> {
        let unsent = self.lanes.listed().find(|&peer| !self.has_sent_all(peer));
        unsent.or_else(|| self.regions.local_holders().next())
    }

    /// Comes before peers are told of the close, after which they count this core as no holder.
    pub fn stop(&mut self, channel: &mut Channel<'_>) {
        let closed = Error::invalid("the core has closed");
        self.end_accesses(channel);
        self.fail_where(channel, |_, _| Some(closed.clone()));
        self.attachments.iter_mut().for_each(|(_, attachment)| attachment.end(closed.clone()));
    }
}
