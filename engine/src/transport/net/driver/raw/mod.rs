//! What a raw endpoint and its driver share: the requests, and the interface between them.

mod requests;
mod types;

use std::net::SocketAddr;

use crate::memory::Buffer;
use crate::names::FabricKind;
pub(crate) use requests::{Report, Request, Requests, Slot};
pub use types::{Address, Buffers, Completion, Destination, Fault, Refused};
pub(crate) use types::{RawAddress, plain};

/// The most buffers in a list.
pub const MAX_PARTS: usize = 8;
/// The longest payload of an inject. A send of up to so much is copied too.
pub const MAX_INJECT: usize = 256;
/// The sends, and as many receives, that an endpoint holds until they have been polled.
pub(crate) const DEPTH: usize = 256;

/// Who sent a datagram, as numbers that are quick to compare.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Origin {
    /// An IPv6 address, a GID or a LID.
    pub address: u128,
    /// A UDP port with its scope, or a queue pair.
    pub port: u64,
}

impl Origin {
    /// No destination has it.
    pub const UNKNOWN: Origin = Origin { address: 0, port: u64::MAX };

    #[inline]
    pub fn ip(from: SocketAddr) -> Origin {
        let (ip, scope) = match from {
            SocketAddr::V4(from) => (from.ip().to_ipv6_mapped(), 0),
            SocketAddr::V6(from) => (*from.ip(), from.scope_id()),
        };
        Origin { address: ip.to_bits(), port: u64::from(scope) << 16 | u64::from(from.port()) }
    }
}

pub(crate) struct Facts {
    pub kind: FabricKind,
    pub address: Address,
    /// The length of the header that prefix mode shows.
    pub header: usize,
    pub max_payload: usize,
}

/// A driver that sends from and receives into the program's buffers.
pub(crate) trait Raw: Send {
    fn facts(&self) -> Facts;

    /// Adds the next destination. Returns the longest payload for it, and what its datagrams may
    /// come from. It may block for some seconds.
    fn insert(&mut self, place: &RawAddress) -> Result<(usize, Vec<Origin>), String>;

    /// A buffer that it needs no copy for, if that takes a special one and there is such.
    fn alloc(&mut self, len: usize, prefix: usize) -> Option<Buffer>;

    /// Comes as a receive, or a send that is not short, starts.
    fn admit(&mut self, _: Slot, _: &mut Buffers, _is_receive: bool) -> Result<(), Fault> {
        Ok(())
    }

    /// Posts what has been queued, as far as there is room.
    fn ring_doorbell(&mut self, requests: &mut Requests);

    /// Ends the sends and receives that have completed.
    fn poll(&mut self, requests: &mut Requests);

    /// Makes the device's queues fail, as after an error in a work request.
    #[cfg(all(test, feature = "verbs"))]
    fn inject_failure(&mut self) {
        unimplemented!("only a verbs queue pair can fail");
    }
}
