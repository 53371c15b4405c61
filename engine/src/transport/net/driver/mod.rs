//! Drivers: what moves datagrams between cores.
//!
//! A [`Driver`] promises nothing, and a link on top makes it reliable.

#[allow(unsafe_code)]
mod batch;
#[allow(unsafe_code)]
mod connected;
#[allow(unsafe_code)]
mod faulty;
pub(crate) mod raw;
#[cfg(test)]
#[allow(unsafe_code)]
pub(crate) mod simulated;
#[cfg(test)]
#[allow(unsafe_code)]
mod tests;
#[allow(unsafe_code)]
pub(crate) mod udp;
#[cfg(feature = "verbs")]
#[allow(unsafe_code)]
pub(crate) mod verbs;
pub(crate) mod xdp;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use arrayvec::ArrayVec;

pub(crate) use batch::{Batch, Polling};
pub(crate) use connected::{
    Direction, QueuePairEvent, QueuePairId, RC_DEPTH, RcQueuePairs, Work, rc_queue_pairs_within,
};
#[cfg(test)]
pub(crate) use faulty::FaultInjector;
pub(crate) use faulty::{Chance, Faulty};

use crate::config::{Selection, Steering};
use crate::counters::Counters;
use crate::memory::registration::Registrar;
use crate::memory::{Block, Pool, write_frame};
use crate::names::FabricKind;
use crate::sys::sandbox::{Need, require};
use crate::wire::datagram::HEADER;
use crate::wire::frame::Outgoing;

/// The most completions, or records of one ring, that one pass of the progress loop takes.
pub(crate) const BATCH: usize = 40;
/// The longest header that [`Driver::stage`] is given: a handshake, or an ack with its bitmap.
pub(crate) const MAX_HEADER: usize = 64;

/// A driver's number for the path to one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Path(pub u32);

impl Path {
    /// No driver is ever given it.
    pub const NONE: Path = Path(u32::MAX);
}

/// What a driver is and can do. None of it changes.
#[derive(Clone, Copy)]
pub(crate) struct Properties {
    pub kind: FabricKind,
    /// It is UDP that goes past the kernel by AF_XDP.
    pub is_xdp: bool,
    /// The longest datagram that this end carries, header included.
    pub max_datagram: usize,
    /// The longest that crosses any path. A link probes longer ones before it relies on them.
    pub safe_datagram: usize,
    /// A poll is a system call, and so is worth sparing while nothing happens.
    pub polls_the_kernel: bool,
    /// A doorbell is a system call, and so is worth sharing between messages.
    pub sends_by_the_kernel: bool,
    /// A zero-copy send may be from any memory, since that is read by the next doorbell.
    pub sends_from_any_memory: bool,
}

/// Gives any thread [`Driver::reach`] and [`Driver::address`] as they would be now. It may block.
pub(crate) type AddressSource = Box<dyn Fn() -> Option<(Vec<String>, Vec<u8>)> + Send + Sync>;

/// Datagrams that may be lost, repeated or reordered, but arrive whole. No method blocks.
pub(crate) trait Driver: Send {
    fn properties(&self) -> Properties;

    /// What a peer passes to [`Driver::open_path`] to reach this core.
    fn address(&self) -> Vec<u8>;

    /// The longest that a path's first hop takes. `None` until the path is settled. It may enter
    /// the kernel.
    fn path_limit(&self, _: Path) -> Option<usize> {
        Some(self.properties().max_datagram)
    }

    /// The places that this end can reach. It can talk to an end that shares one.
    fn reach(&self) -> Vec<String>;

    /// Lets other hosts reach a driver that was opened for this one alone. True if that has changed
    /// its address and descriptors. From then on, a closed port shows as a reset among the datagrams.
    fn listen_externally(&mut self) -> std::io::Result<bool> {
        Ok(false)
    }

    /// There is one if the address changes as the host's interfaces come and go.
    fn address_source(&self) -> Option<AddressSource> {
        None
    }

    /// Notes that the path's peer was heard from `origin`, and whether that `proves` that it hears
    /// us that way too.
    fn on_received(&mut self, _: Path, _origin: SocketAddr, _proves: bool) {}

    /// Has a spare choose again among the addresses of the path's peer. The one that answered before may
    /// be on the very port that has failed.
    fn doubt(&mut self, _: Path) {}

    /// Drops what the device has yet to send, unless it soon shows that it is still sending.
    fn doubt_sends(&mut self) {}

    /// Sends a datagram to where one came from that is no peer's.
    fn answer_stranger(&mut self, _origin: SocketAddr, _datagram: &[u8]) {}

    /// Starts to find a path to a peer, or says why there can be none.
    fn open_path(&mut self, address: &[u8]) -> Result<Path, String>;

    /// Frees a path, which has had its doorbell.
    fn close_path(&mut self, _: Path) {}

    /// Both ends of a path, for someone who wants to know why it does not work.
    fn describe(&self, path: Path) -> String;

    /// How many datagrams of `len` bytes can wait for a poll. A ring that can grow first makes room for as
    /// many as are `wanted`.
    fn receive_capacity(&mut self, len: usize, wanted: usize) -> usize;

    /// Whether its port is known not to work, as of the last [`Driver::handle_events`].
    fn is_down(&self) -> bool {
        false
    }

    /// The memory that bodies are sent from.
    fn pool(&mut self) -> &mut Pool;

    /// There is one if bodies may end in registered bytes of the program's, for a zero-copy send.
    fn registrar(&self) -> Option<Box<dyn Registrar>> {
        None
    }

    /// There are some if the device has RDMA reads and writes. A poll takes in their completions.
    fn rc_queue_pairs(&mut self) -> Option<&mut dyn RcQueuePairs> {
        None
    }

    /// Drops whatever the device has yet to send.
    fn discard_sends(&mut self) {}

    /// Adds a datagram to the batch. The header is copied, and the body may be read at any time
    /// until its reference is released. False if the queue is full or the path is not ready: try
    /// again later.
    fn stage(&mut self, path: Path, header: &[u8], body: Option<&Block>) -> bool;

    /// Sends the batch, if there is one.
    fn ring_doorbell(&mut self);

    /// Sends a frame in a datagram of its own, and returns the block that keeps it. `None` as for
    /// `stage`, or if [`Pool::can_give`] none. Being here, it takes one indirect call in all.
    fn send_frame(
        &mut self,
        path: Path,
        header: u128,
        frame: &Outgoing<'_>,
        holds_none: bool,
    ) -> Option<Block> {
        let pool = Some(self.pool()).filter(|pool| pool.can_give(1, holds_none))?;
        let (block, front, body) = pool.take_with_header(frame.len())?;
        *front = header.to_ne_bytes();
        write_frame(body, frame);
        if self.send(path, &block) {
            return Some(block);
        }
        self.pool().release(block);
        None
    }

    /// Sends a block from [`Pool::take_with_header`]. Nothing else is staged. False as for `stage`.
    #[inline]
    fn send(&mut self, path: Path, block: &Block) -> bool {
        self.stage_and_ring(path, block)
    }

    /// [`Driver::send`] by way of the batch.
    #[inline(never)]
    fn stage_and_ring(&mut self, path: Path, block: &Block) -> bool {
        let mut header = [0; HEADER];
        header.copy_from_slice(&self.pool().with_header(block)[..HEADER]);
        let is_staged = self.stage(path, &header, Some(block));
        self.ring_doorbell();
        is_staged
    }

    /// Takes up to a batch of completions, and returns how many. The datagrams among them are
    /// added to `batch`. Their memory is used again from the next poll on.
    fn poll(&mut self, batch: &mut Batch) -> usize;

    /// A descriptor that becomes readable when [`Driver::handle_events`] has work.
    fn events(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Descriptors that become readable when a poll has work, once [`Driver::arm`] was called.
    fn arrivals(&self) -> ArrayVec<BorrowedFd<'_>, 2> {
        ArrayVec::new()
    }

    /// Comes before the last poll ahead of a sleep, and may enter the kernel. False if the driver
    /// has to be polled whatever its descriptor says.
    fn arm(&mut self) -> bool {
        false
    }

    /// Whether it has datagrams that leave only if it is polled.
    fn is_held_up(&self) -> bool {
        false
    }

    /// Handles rare events. Unlike the other methods, this one may enter the kernel.
    fn handle_events(&mut self) {}

    /// Makes the device's queues fail, as after an error in a work request.
    #[cfg(test)]
    fn inject_failure(&mut self) {
        unimplemented!("only a verbs queue pair can fail");
    }
}

/// What a driver is opened for, which decides its memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// It may come to have so many peers, and the core may open a spare RDMA port beside it.
    Main {
        peers: usize,
        has_spare_port: bool,
    },
    Spare,
}

impl Role {
    /// For a driver with no spare, and few peers.
    pub const PLAIN: Role = Role::Main { peers: 1, has_spare_port: false };
}

/// What a core asks for when it opens a driver.
#[derive(Clone)]
#[cfg_attr(not(feature = "verbs"), allow(dead_code, reason = "some of it is for verbs"))]
pub(crate) struct OpenParameters<'a> {
    /// The RDMA device and port that the core was given, or why it has none.
    pub port: Result<(&'a str, u8), String>,
    pub devices: &'a Selection,
    pub steering: &'a Steering,
    pub max_datagram: usize,
    /// The most RC queue pairs that the core is to have.
    pub rc_queue_pairs: usize,
    pub role: Role,
    /// The core's NUMA node.
    pub node: Option<u32>,
    /// Whether every rank is in this network namespace, so that loopback is enough.
    pub is_one_stack: bool,
    /// Whether UDP is to go past the kernel.
    pub wants_xdp: bool,
    /// How many cores share the process's limits.
    pub cores: usize,
    /// The same throughout a job, and most likely different in any other.
    pub job_id: u32,
    /// Where background threads may run.
    pub cpus: &'a Arc<[u32]>,
    pub counters: &'a Counters,
}

/// A driver, or why it is not supported here, or else a real error.
pub(crate) type Opened = Result<Result<Box<dyn Driver>, String>, String>;

pub(crate) fn open(kind: FabricKind, parameters: &OpenParameters<'_>) -> Opened {
    match (kind, &parameters.port) {
        (FabricKind::Udp, _) => require(Need::Udp)
            .map_err(|error| error.to_string())
            .and_then(|()| udp::open(parameters)),
        (_, Err(reason)) => Ok(Err(reason.clone())),
        #[cfg(feature = "verbs")]
        (FabricKind::Verbs, Ok(port)) => verbs::open(*port, parameters).map(Ok),
        _ => Ok(Err("it is no network fabric".into())),
    }
}

/// What is known of an RDMA port.
#[derive(Clone, Debug, Default, serde::Serialize)]
pub(crate) struct PortInfo {
    pub device: String,
    pub port: u8,
    pub state: &'static str,
    pub link_layer: &'static str,
    pub mtu: u32,
    /// As the kernel words it, such as `100 Gb/sec (4X EDR)`.
    pub rate: Option<String>,
    /// The same in Mb/s, from the port's attributes, or 0 if they do not say.
    pub megabits: u32,
    /// The one that is used, on InfiniBand.
    pub partition_key: Option<u16>,
    pub firmware: Option<String>,
    pub lid: Option<u16>,
    pub gids: Vec<String>,
    pub gid_types: BTreeSet<String>,
    pub interfaces: Vec<String>,
    pub subnets: Vec<String>,
    /// Why verbs cannot run on it, as words to follow its name.
    pub problem: Option<String>,
}

impl PortInfo {
    pub fn name(&self) -> String {
        format!("{}:{}", self.device, self.port)
    }

    /// Everything that a list of devices may name it.
    pub fn names(&self) -> Vec<String> {
        [self.device.clone(), self.name()].into_iter().chain(self.interfaces.clone()).collect()
    }
}

#[cfg(feature = "verbs")]
pub(crate) use verbs::{
    expand as expand_verbs, locked_bytes_for, shorten as shorten_verbs, survey as rdma_ports,
    tell_apart,
};

#[cfg(not(feature = "verbs"))]
pub(crate) fn tell_apart(_: &mut [PortInfo], _: &Steering) {}

#[cfg(not(feature = "verbs"))]
pub(crate) fn rdma_ports(_: &Steering) -> Result<Vec<PortInfo>, String> {
    Err("spinwire was built without its `verbs` feature".into())
}

#[cfg(not(feature = "verbs"))]
pub(crate) fn locked_bytes_for(_mtu: usize) -> [usize; 2] {
    [0, 0]
}

#[cfg(not(feature = "verbs"))]
pub(crate) fn shorten_verbs(_: &[u8]) -> Option<Vec<u8>> {
    None
}

#[cfg(not(feature = "verbs"))]
pub(crate) fn expand_verbs(_: &[u8], _job_id: u32) -> Option<(Vec<String>, Vec<u8>)> {
    None
}
