//! The receiver's part: it reads into its own memory or through the staging area, or lets a service
//! write.

use arrayvec::ArrayVec;

use super::{Token, is_report_due};
use crate::counters::Counter;
use crate::memory::registration::Lease;
use crate::memory::{Memory, Node};
use crate::names::{Peer, Rights};
use crate::transfer::Channel;
use crate::transfer::method::RDMA_UNCACHED;
use crate::transfer::receive::Receive;
use crate::transfer::table::index;
use crate::transport::{Direction, Rdma, RdmaEvent, Staged, Work};
use crate::wire::frame::EAGER_MAX;
use crate::wire::transfer::{Body, Epoch, RdmaAddress, RdmaOffer, RdmaProtocol, TransferId};

/// One half of a receive's staging is read into while the other is taken in.
const HALF: usize = 128 << 10;

pub(in crate::transfer) enum RdmaReceive {
    Direct {
        lease: Lease,
        read: Option<Node>,
    },
    Staged {
        room: Staged,
        /// Oldest first.
        reads: ArrayVec<Node, 2>,
        /// The bytes at the front for which reads have been started.
        asked: usize,
    },
    Exposed(Lease, Epoch),
}

impl Receive {
    /// Where its reads end.
    fn readable(&self) -> usize {
        let protocol = self.rts.rdma.map(|offer| offer.protocol);
        self.len - usize::from(protocol == Some(RdmaProtocol::ReadAllButLast))
    }

    /// The length of a staged read, which cuts no value in two.
    fn chunk(&self) -> usize {
        HALF - HALF % self.sink.reduction.as_ref().map_or(1, |it| it.kernel.grain)
    }

    /// Whether the bytes are stored just as they come, from the start of its memory.
    fn is_plain(&self) -> bool {
        self.sink.reduction.is_none()
            && !matches!(&self.sink.memory, Memory::Vector(bytes) if !bytes.is_empty())
    }

    fn read_directly(
        &mut self,
        rdma: &mut Rdma<'_>,
        to: (Peer, u64),
        remote: RdmaAddress,
    ) -> Option<()> {
        let (len, is_plain) = (self.readable(), self.is_plain());
        let (bytes, region) = self.sink.memory.addresses(self.len).filter(|_| is_plain)?;
        (region.is_some() || self.len >= RDMA_UNCACHED || rdma.cache.knows(&bytes)).then_some(())?;
        let (address, lease) = (bytes.start as u64, rdma.cache.acquire_writable(bytes, region)?);
        let (direction, local) = (Direction::Read, RdmaAddress { address, key: lease.key });
        // SAFETY: the receive keeps its memory and its lease, and writes nothing there, until
        // `stop_rdma_receive` has cancelled this.
        let read = unsafe { rdma.start(to.0, to.1, Work { direction, local, remote, len }) };
        match read {
            Some(_) => self.rdma = Some(RdmaReceive::Direct { lease, read }),
            None => rdma.cache.release(lease),
        }
        read.map(drop)
    }

    /// Starts a read into each half that is free. `None` if there is none outstanding after that.
    fn read_staged(&mut self, rdma: &mut Rdma<'_>, (peer, token): (Peer, u64)) -> Option<()> {
        let (end, chunk, RdmaOffer { address, key, epoch, .. }) =
            (self.readable(), self.chunk(), self.rts.rdma?);
        let Some(RdmaReceive::Staged { room, reads, asked }) = &mut self.rdma else { return None };
        while *asked < end && !reads.is_full() && rdma.is_open(peer, epoch) {
            let work = Work {
                direction: Direction::Read,
                local: room.address.plus(*asked / chunk % 2 * HALF),
                remote: RdmaAddress { address, key }.plus(*asked),
                len: chunk.min(end - *asked),
            };
            // SAFETY: the half is not looked at before this has ended, nor given back before
            // `stop_rdma_receive` has cancelled it.
            let Some(read) = (unsafe { rdma.start(peer, token, work) }) else { break };
            reads.push(read);
            *asked += work.len;
        }
        (!reads.is_empty()).then_some(())
    }

    /// The key is for exactly this receive's bytes, and ends with it.
    fn expose(&mut self, rdma: &mut Rdma<'_>, peer: Peer, epoch: Epoch) -> Option<RdmaAddress> {
        let is_plain = self.is_plain();
        let (bytes, _) = self.sink.memory.addresses(self.len).filter(|_| is_plain)?;
        let address = bytes.start as u64;
        let lease = rdma.cache.acquire_exact(bytes, Rights::WRITE, false)?;
        if let Memory::Vector(bytes) = &mut self.sink.memory {
            // Only the sender's word says that they have been written.
            bytes.resize(self.len, 0);
        }
        rdma.begin_exposure(peer);
        let target = RdmaAddress { address, key: lease.remote_key };
        self.rdma = Some(RdmaReceive::Exposed(lease, epoch));
        Some(target)
    }

    fn release(&mut self, rdma: &mut Rdma<'_>, peer: Peer, is_whole: bool) -> Option<()> {
        match self.rdma.take()? {
            RdmaReceive::Direct { lease, read } => {
                read.into_iter().for_each(|read| rdma.cancel(read));
                rdma.cache.release(lease);
            }
            RdmaReceive::Staged { room, reads, .. } => {
                reads.into_iter().for_each(|read| rdma.cancel(read));
                rdma.unstage(room);
            }
            RdmaReceive::Exposed(lease, epoch) => {
                rdma.end_exposure(peer, epoch, is_whole);
                rdma.cache.release(lease);
                if let (Memory::Vector(bytes), false) = (&mut self.sink.memory, is_whole) {
                    bytes.clear();
                }
            }
        }
        Some(())
    }
}

impl Channel<'_> {
    /// Takes up the offer in a new receive's RTS if it can, and returns the answer for its sender.
    pub(in crate::transfer) fn begin_rdma(
        &mut self,
        peer: Peer,
        id: TransferId,
        receive: &mut Receive,
    ) -> Option<Body<'static>> {
        let RdmaOffer { protocol, epoch, address, key } =
            receive.rts.rdma.filter(|_| receive.len > EAGER_MAX && !receive.rts.is_optimistic)?;
        let (send, to) = (receive.rts.send, (peer, Token::Receive(index(id)).encode()));
        let is_client = self.peers.table.is_client(peer);
        self.with_rdma(|rdma, _| {
            rdma.is_open(peer, epoch).then_some(())?;
            if protocol == RdmaProtocol::Write {
                let target = (!is_client).then(|| receive.expose(rdma, peer, epoch))??;
                return Some(Body::Exposed { send, receive: id, len: receive.len as u64, target });
            }
            if receive.read_directly(rdma, to, RdmaAddress { address, key }).is_none() {
                let room = rdma.stage(receive.len.min(2 * HALF).next_multiple_of(HALF))?;
                receive.rdma = Some(RdmaReceive::Staged { room, reads: ArrayVec::new(), asked: 0 });
                receive
                    .read_staged(rdma, to)
                    .or_else(|| receive.release(rdma, peer, false).and(None))?;
            }
            Some(Body::Reading { send, receive: id })
        })
    }

    /// Takes a receive's memory back, if RDMA has it.
    pub(in crate::transfer) fn stop_rdma_receive(&mut self, id: TransferId, is_whole: bool) {
        if self.transfers.receives.table.get(id).is_some_and(|(_, receive)| receive.rdma.is_some())
        {
            self.with_rdma(|rdma, transfers| {
                let (peer, receive) = transfers.receives.table.get_mut(id)?;
                receive.release(rdma, peer, is_whole)
            });
        }
    }

    /// The sender uses frames after all. `None` if it was not to write.
    #[cold]
    pub(in crate::transfer) fn stop_exposing(&mut self, id: TransferId) -> Option<()> {
        let rdma = &self.transfers.receives.table.get(id)?.1.rdma;
        matches!(rdma, Some(RdmaReceive::Exposed(..))).then(|| self.stop_rdma_receive(id, false))
    }

    pub(in crate::transfer) fn on_written(&mut self, peer: Peer, id: TransferId, len: u64) {
        let lane = self.transfers.scheduler.lanes.entry(peer);
        lane.moved = lane.moved.wrapping_add(1);
        if self.transfers.receives.table.named_by(peer, id).is_some_and(|receive| {
            matches!(receive.rdma, Some(RdmaReceive::Exposed(..))) && len == receive.len as u64
        }) {
            self.transfers.counters.add(Counter::RdmaBytes, len);
            self.end_receive(id, Ok(()));
        }
    }

    pub(super) fn on_read_event(&mut self, index: usize, event: RdmaEvent) -> Option<()> {
        let id = self.transfers.receives.table.id_at(index)?;
        let goes_on = self.with_rdma(|rdma, transfers| {
            let (peer, receive) = transfers.receives.table.get_mut(id)?;
            let (len, has_ended) = match event {
                RdmaEvent::Moved { len, is_last, .. } => (Some(len), is_last),
                RdmaEvent::Failed { .. } => (None, true),
            };
            let at = receive.received / receive.chunk() % 2 * HALF;
            match receive.rdma.as_mut()? {
                RdmaReceive::Direct { read, .. } => {
                    read.take_if(|_| has_ended);
                    receive.received += len?;
                    // SAFETY: the device has completed its reads that far, and they come in order.
                    receive.cursor =
                        unsafe { receive.sink.memory.assume_written(receive.received) };
                }
                RdmaReceive::Staged { room, reads, .. } => {
                    reads.remove(0);
                    let bytes = rdma.staged(room, at, len?);
                    receive.take_in(bytes)?;
                }
                RdmaReceive::Exposed(..) => return None,
            }
            transfers.counters.add(Counter::RdmaBytes, len? as u64);
            let lane = transfers.scheduler.lanes.entry(peer);
            lane.moved = lane.moved.wrapping_add(1);
            if has_ended {
                receive.read_staged(rdma, (peer, Token::Receive(index).encode()))?;
            }
            Some(is_report_due(receive.received, len?))
        });
        let (peer, receive) = self.transfers.receives.table.get(id)?;
        let (send, cts) = (receive.rts.send, receive.cts(id, false));
        match goes_on {
            Some(false) => {}
            Some(true) => self.control(peer, &Body::Reading { send, receive: id }.encode()),
            None if receive.received == receive.len => self.end_receive(id, Ok(())),
            None => {
                let has_failed = receive.received < receive.readable();
                self.transfers.counters.add(Counter::RdmaFallbacks, has_failed.into());
                self.stop_rdma_receive(id, false);
                self.control(peer, &cts.encode());
            }
        }
        Some(())
    }
}
