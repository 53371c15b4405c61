//! The sender's part: it offers its memory to be read, or writes to a client's.

use super::{Token, is_report_due};
use crate::counters::Counter;
use crate::memory::registration::Lease;
use crate::memory::{Memory, Node};
use crate::names::{Peer, Rights};
use crate::transfer::send::{Exposure, Send};
use crate::transfer::table::index;
use crate::transfer::{Channel, Interruption, Mode, SendStage};
use crate::transport::{Direction, RdmaEvent, Work};
use crate::wire::transfer::{Body, RdmaAddress, RdmaOffer, RdmaProtocol, TransferId};

pub(in crate::transfer) struct RdmaSend {
    pub offer: RdmaOffer,
    source: RdmaAddress,
    lease: Lease,
    writing: Option<Node>,
    /// It is wholly readable, and waits to hear whether its cancel was in time.
    pub is_cancelled: bool,
}

impl RdmaSend {
    /// Whether the receiver can finish without another word.
    pub fn is_wholly_readable(&self) -> bool {
        self.offer.protocol == RdmaProtocol::Read
    }
}

impl Send {
    fn rdma(&mut self) -> Option<&mut RdmaSend> {
        if let Exposure::Rdma(rdma) = &mut self.exposure { Some(rdma) } else { None }
    }
}

impl Channel<'_> {
    /// `None` if there is no connection yet, or the memory cannot be registered.
    pub(in crate::transfer) fn offer_rdma(
        &mut self,
        peer: Peer,
        (memory, len): (&mut Memory, usize),
        mode: Mode,
    ) -> Option<RdmaSend> {
        // An RTS that finds no room is made again at each pass, and so would its registration be.
        (self.peers.piece(peer, 0) > 0).then_some(())?;
        let is_member = self.peers.table.member(peer).is_some();
        let protocol = match mode {
            _ if self.peers.table.is_client(peer) => RdmaProtocol::Write,
            Mode::Received | Mode::Buffered => RdmaProtocol::Read,
            Mode::Timed | Mode::OnRequest => RdmaProtocol::ReadAllButLast,
        };
        self.with_rdma(|rdma, _| {
            let (epoch, (bytes, region)) = (rdma.connect(peer)?, memory.addresses(len)?);
            let (address, is_read) = (bytes.start as u64, protocol != RdmaProtocol::Write);
            // A service gets a key to this one request, and to nothing around it.
            let lease = match is_read && !is_member {
                true => rdma.cache.acquire_exact(bytes, Rights::READ, false),
                false => rdma.cache.acquire_any(bytes, region, is_read),
            }?;
            rdma.begin_exposure(peer);
            let offer = match is_read {
                true => RdmaOffer { protocol, epoch, address, key: lease.remote_key },
                false => RdmaOffer { protocol, epoch, address: 0, key: 0 },
            };
            let source = RdmaAddress { address, key: lease.key };
            Some(RdmaSend { offer, source, lease, writing: None, is_cancelled: false })
        })
    }

    /// Takes a send's memory back. Unless its receiver `is_done` with it, that closes the connection.
    pub(in crate::transfer) fn end_rdma_send(&mut self, peer: Peer, send: RdmaSend, is_done: bool) {
        self.with_rdma(|rdma, _| {
            send.writing.into_iter().for_each(|write| rdma.cancel(write));
            let is_done = is_done || send.offer.protocol == RdmaProtocol::Write;
            rdma.end_exposure(peer, send.offer.epoch, is_done);
            rdma.cache.release(send.lease);
            Some(())
        });
    }

    /// [`Channel::end_rdma_send`] for a send in the table. False if it does not use RDMA.
    pub(in crate::transfer) fn stop_rdma_send(&mut self, id: TransferId, is_done: bool) -> bool {
        let Some((peer, send)) = self.transfers.sends.table.get_mut(id) else { return false };
        match std::mem::replace(&mut send.exposure, Exposure::None) {
            Exposure::Rdma(rdma) => {
                self.end_rdma_send(peer, rdma, is_done);
                true
            }
            other => {
                send.exposure = other;
                false
            }
        }
    }

    /// A CTS says that the receiver has stopped after so many bytes. False if the send does not use RDMA.
    pub(in crate::transfer) fn stop_rdma_for_cts(
        &mut self,
        peer: Peer,
        id: TransferId,
        moved: u64,
    ) -> bool {
        let Some(send) = self.transfers.sends.table.named_by(peer, id) else { return false };
        let moved = moved.min(send.len as u64);
        let Some(&mut RdmaSend { is_cancelled, .. }) = send.rdma() else { return false };
        self.transfers.counters.add(Counter::RdmaBytes, moved);
        self.stop_rdma_send(id, true);
        if is_cancelled {
            self.end_send(id, Err(Interruption::Cancelled));
        }
        true
    }

    /// Asks the receiver of a wholly readable send to stop. False for any other send.
    pub(in crate::transfer) fn cancel_readable(&mut self, id: TransferId) -> bool {
        let Some((peer, send)) = self.transfers.sends.table.get_mut(id) else { return false };
        let (stage, receive) = (send.stage, send.receive);
        let Some(rdma) = send.rdma().filter(|rdma| rdma.is_wholly_readable()) else { return false };
        rdma.is_cancelled = true;
        if stage == SendStage::Sending {
            self.control(peer, &Body::Abort { receive }.encode());
        }
        true
    }

    /// Notes the receive that has taken up an offer, and returns that offer's send. `None` if there is
    /// no such offer any more.
    fn on_accepted(
        &mut self,
        peer: Peer,
        (id, receive): (TransferId, TransferId),
    ) -> Option<&mut Send> {
        let lane = self.transfers.scheduler.lanes.entry(peer);
        lane.moved = lane.moved.wrapping_add(1);
        let is_offered = |send: &&mut Send| matches!(send.exposure, Exposure::Rdma(_));
        let mut stands = false;
        // One that has been cancelled is matched all the same, since its FIN may be on the way.
        if let Some(send) = self.transfers.sends.table.named_by(peer, id).filter(is_offered) {
            let protocol = send.owner.protocol;
            (send.receive, stands) = (receive, !send.rdma()?.is_cancelled);
            if std::mem::replace(&mut send.stage, SendStage::Sending) == SendStage::RtsSent {
                self.on_matched(peer, protocol, false);
            }
        }
        if !stands {
            self.control(peer, &Body::Abort { receive }.encode());
            return None;
        }
        self.transfers.sends.table.named_by(peer, id)
    }

    /// `None` if it is impossible.
    pub(in crate::transfer) fn on_reading(
        &mut self,
        peer: Peer,
        ids: (TransferId, TransferId),
    ) -> Option<()> {
        let Some(send) = self.on_accepted(peer, ids) else { return Some(()) };
        (send.rdma()?.offer.protocol != RdmaProtocol::Write).then_some(())
    }

    /// `None` if it is impossible.
    pub(in crate::transfer) fn on_exposed(
        &mut self,
        peer: Peer,
        (id, receive): (TransferId, TransferId),
        len: u64,
        remote: RdmaAddress,
    ) -> Option<()> {
        let Some(send) = self.on_accepted(peer, (id, receive)) else { return Some(()) };
        let len = usize::try_from(len).ok().filter(|len| (1..=send.len).contains(len))?;
        let &mut RdmaSend { offer, source: local, .. } = send
            .rdma()
            .filter(|it| it.offer.protocol == RdmaProtocol::Write && it.writing.is_none())?;
        send.len = len;
        let (token, direction) = (Token::Send(index(id)).encode(), Direction::Write);
        let started = self.with_rdma(|rdma, transfers| {
            rdma.is_open(peer, offer.epoch).then_some(())?;
            // SAFETY: the send keeps its memory and its lease until `end_rdma_send` has cancelled this.
            let write = unsafe { rdma.start(peer, token, Work { direction, local, remote, len }) };
            transfers.sends.table.get_mut(id)?.1.rdma()?.writing = write;
            write
        });
        if started.is_none() {
            self.on_cts(peer, (id, receive), (Some(0), len as u64), None)?;
        }
        Some(())
    }

    pub(super) fn on_write_event(&mut self, index: usize, event: RdmaEvent) -> Option<()> {
        let id = self.transfers.sends.table.id_at(index)?;
        let (peer, send) = self.transfers.sends.table.get_mut(id)?;
        let (receive, wants_fin) = (send.receive, send.wants_fin);
        let RdmaEvent::Moved { len, is_last, .. } = event else {
            send.rdma()?.writing = None;
            self.transfers.counters.bump(Counter::RdmaFallbacks);
            // The receiver cannot tell how much has arrived, so all of it goes again.
            let len = send.len as u64;
            return self.on_cts(peer, (id, receive), (Some(0), len), None);
        };
        send.sent += len;
        let sent = send.sent;
        if is_last {
            (send.rdma()?.writing, send.stage) = (None, SendStage::Sent);
            self.stop_rdma_send(id, true);
        }
        self.transfers.counters.add(Counter::RdmaBytes, len as u64);
        let lane = &mut self.transfers.scheduler.lanes[peer];
        lane.moved = lane.moved.wrapping_add(1);
        if is_last || is_report_due(sent, len) {
            self.control(peer, &Body::Written { receive, len: sent as u64 }.encode());
        }
        (is_last && !wants_fin).then(|| self.end_send(id, Ok(())))
    }
}
