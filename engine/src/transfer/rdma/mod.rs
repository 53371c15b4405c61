//! Moving a transfer's bytes by RDMA, and going back to frames if that fails at any point.
//!
//! The receiver reads, so that the sender may compute meanwhile. But a service exposes none of its
//! memory, so it writes what it sends to a client. Memory is always taken back at once: by the peer's
//! word that it is done, or else by closing the connection.

mod access;
mod receive;
mod send;

pub(super) use access::Accesses;
pub(crate) use access::{Access, AccessId, RegionKey};
pub(super) use receive::RdmaReceive;
pub(super) use send::RdmaSend;

use super::{Channel, Transfers};
use crate::names::Peer;
use crate::transport::{Departure, Rdma, RdmaEvent};
use crate::wire::transfer::{Body, Epoch, Notice};

/// Whoever moves the bytes tells the other end each time that so many more have gone, since that
/// end gives up on a transfer that stands still.
const REPORT_EVERY: usize = 4 << 20;

fn is_report_due(moved: usize, more: usize) -> bool {
    moved % REPORT_EVERY < more
}

/// Whose operation it is, by its index in its table. It has none once it has left that.
#[derive(Clone, Copy)]
enum Token {
    Receive(usize),
    Send(usize),
    Access(usize),
}

impl Token {
    fn encode(self) -> u64 {
        match self {
            Token::Receive(index) => (index as u64) << 2,
            Token::Send(index) => (index as u64) << 2 | 1,
            Token::Access(index) => (index as u64) << 2 | 2,
        }
    }

    fn decode(token: u64) -> Token {
        [Token::Receive, Token::Send, Token::Access][(token & 3) as usize]((token >> 2) as usize)
    }
}

impl Channel<'_> {
    /// The way to the transport's RDMA. What `work` has to tell peers is queued before this returns.
    fn with_rdma<T>(
        &mut self,
        work: impl FnOnce(&mut Rdma<'_>, &mut Transfers) -> Option<T>,
    ) -> Option<T> {
        let outcome = work(&mut self.peers.rdma()?, self.transfers);
        self.transfers.uses_rdma = true;
        while let Some((peer, epoch, notice)) = self.peers.rdma()?.next_notice() {
            self.control(peer, &Body::Connection(epoch, notice).encode());
        }
        outcome
    }

    /// `None` if it is impossible.
    #[cold]
    pub(super) fn on_notice(&mut self, peer: Peer, epoch: Epoch, notice: Notice) -> Option<()> {
        if self.peers.has_rdma_to(peer) {
            return self.with_rdma(|rdma, _| rdma.on_notice(peer, epoch, notice));
        } else if let Notice::Connect(_) = notice {
            self.control(peer, &Body::Connection(epoch, Notice::Disconnect).encode());
        }
        Some(())
    }

    /// Returns how much there was to do.
    #[inline(never)]
    pub(super) fn advance_rdma(&mut self) -> usize {
        let mut work = 0;
        while self.transfers.uses_rdma
            && let Some(event) = self.with_rdma(|rdma, _| rdma.next_event())
        {
            let (RdmaEvent::Moved { token, .. } | RdmaEvent::Failed { token }) = event;
            match Token::decode(token) {
                Token::Receive(index) => self.on_read_event(index, event),
                Token::Send(index) => self.on_write_event(index, event),
                Token::Access(index) => self.on_access_event(index, event),
            };
            work += 1;
        }
        self.transfers.uses_rdma =
            self.transfers.uses_rdma && self.peers.rdma().is_some_and(|rdma| rdma.is_busy());
        work
    }

    pub(super) fn disconnect_departed(&mut self, departures: &[Departure]) {
        self.with_rdma(|rdma, _| {
            departures.iter().for_each(|departure| rdma.forget(departure.peer));
            Some(())
        });
        self.advance_rdma();
    }
}
