//! The caller's side of a region: what it knows of it, and how it reaches it.

use std::ptr::NonNull;
use std::sync::Arc;

use super::Action;
use crate::error::{AccessFault, Error};
use crate::names::{Peer, Rank};
use crate::transport::{PeerMemory, PeerTable, Peers};
use crate::wire::rma::{DirectAddress, RegionName, Shape};

/// Whose region it is. There is no contact with a rank before its first use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Target {
    Rank(Rank),
    Peer(Peer),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum AttachmentStage {
    Unasked,
    Asked,
    Answered,
}

pub(super) struct Attachment {
    pub target: Target,
    pub name: RegionName,
    pub shape: Shape,
    pub stage: AttachmentStage,
    /// Where the region is mapped here, once operations may use that. It is the fast path's only test.
    pub mapped: Option<Mapped>,
    /// This core is a holder for as long as there is one.
    pub place: Option<DirectAddress>,
    /// It keeps a local peer's heap mapped.
    pub memory: Option<Arc<PeerMemory>>,
    /// Its operations that are under way by RDMA.
    pub by_rdma: u32,
    /// Why it can be used no more.
    pub failure: Option<Error>,
    pub is_dropped: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Mapped(pub NonNull<u8>);

// SAFETY: it is an address in exposed memory, which belongs to no thread.
unsafe impl Send for Mapped {}

impl Attachment {
    pub fn new(target: Target, name: RegionName, shape: Shape) -> Attachment {
        Attachment {
            target,
            name,
            shape,
            stage: AttachmentStage::Unasked,
            mapped: None,
            place: None,
            memory: None,
            by_rdma: 0,
            failure: None,
            is_dropped: false,
        }
    }

    pub fn peer(&self) -> Option<Peer> {
        if let Target::Peer(peer) = self.target { Some(peer) } else { None }
    }

    pub fn on_grant(
        &mut self,
        peers: &Peers,
        peer: Peer,
        shape: Shape,
        place: Option<DirectAddress>,
    ) {
        (self.stage, self.shape, self.place) = (AttachmentStage::Answered, shape, place);
        self.memory = peers.memory_of(peer);
    }

    /// Maps the region, if it is this core's own or lies in a local peer's heap.
    pub fn map(&mut self) {
        let Some(DirectAddress::Local(place)) = self.place else { return };
        let start = match (self.peer(), &self.memory) {
            (Some(Peer::OWN), _) => {
                NonNull::new(std::ptr::with_exposed_provenance_mut(place.address as usize))
            }
            (_, memory) => memory.as_ref().and_then(|memory| memory.address(place, self.shape.len)),
        };
        self.mapped = start.filter(|start| start.addr().get() as u8 == self.shape.skew).map(Mapped);
    }

    /// Whether its service or client has gone, whose number may be another's by now.
    pub fn is_disconnected(&self) -> bool {
        matches!(self.failure, Some(Error::Access { fault: AccessFault::Disconnected, .. }))
    }

    pub fn end(&mut self, failure: Error) {
        self.mapped = None;
        self.failure.get_or_insert(failure);
    }

    /// The error for an operation that does not fit the region.
    #[cold]
    pub fn misfit(
        &self,
        table: &PeerTable,
        fault: AccessFault,
        order: (Action, usize, usize),
    ) -> Error {
        let ((action, offset, len), Shape { len: size, rights, .. }) = (order, self.shape);
        let (right, len, width) = action.needs(len);
        let details = match fault {
            AccessFault::NotAllowed => format!("it needs {right:?}, and the region has {rights:?}"),
            AccessFault::Misaligned => {
                format!("byte {offset} is at no address that is a multiple of {width}")
            }
            _ => format!("it has {len} bytes from byte {offset} on, and the region has {size}"),
        };
        refusal(table, self.peer().unwrap_or(Peer::OWN), action.name(), fault, Some(details.into()))
    }
}

#[cold]
pub(super) fn refusal(
    table: &PeerTable,
    peer: Peer,
    what: &str,
    fault: AccessFault,
    details: Option<Arc<str>>,
) -> Error {
    let operation = match table.member(peer) {
        Some(rank) => format!("{what} at rank {rank}"),
        None => format!("{what} at a service or client"),
    };
    Error::Access { fault, operation: operation.into(), details }
}

/// What depends on a peer that has gone fails with this.
pub(super) fn departure(table: &PeerTable, peer: Peer) -> Error {
    match table.member(peer) {
        Some(_) => table.error(peer),
        None => refusal(
            table,
            peer,
            "an access",
            AccessFault::Disconnected,
            Some(table.close_reason(peer).1),
        ),
    }
}
