//! What a raw endpoint and its fabric share: the queues of sends and receives, which end in order.

mod types;

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;

use arrayvec::ArrayVec;

use crate::memory::Buffer;
use crate::names::FabricKind;
pub use types::{Address, Buffers, Completion, Destination, Fault, Refused};
pub(crate) use types::{Place, plain};

/// The most buffers in a list.
pub const MAX_PARTS: usize = 8;
/// The longest payload of an inject. A send of up to so much is copied too.
pub const MAX_INJECT: usize = 256;
/// The sends, and as many receives, that an endpoint holds until they have been polled.
pub(crate) const DEPTH: usize = 256;

/// Who sent a datagram.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[cfg_attr(not(feature = "verbs"), allow(dead_code))]
pub(crate) enum Origin {
    Ip(SocketAddr),
    /// With a queue pair's number.
    Gid([u8; 16], u32),
    Lid(u16, u32),
}

pub(crate) struct Outgoing {
    pub to: Destination,
    pub len: usize,
    /// The payload, if it is short.
    pub copy: Option<ArrayVec<u8, MAX_INJECT>>,
    /// `None` for an inject.
    pub buffers: Option<Buffers>,
    pub context: u64,
    pub is_reported: bool,
    /// The fabric sets it once it needs the buffers no more.
    pub result: Option<Result<(), Fault>>,
}

impl Outgoing {
    /// The payload, with the number of the buffer that each piece is in.
    pub fn pieces(&self, prefix: usize) -> impl Iterator<Item = (usize, &[u8])> {
        let copy = self.copy.as_deref().filter(|copy| !copy.is_empty()).map(|copy| (0, copy));
        let given = self.buffers.iter().filter(|_| self.copy.is_none());
        copy.into_iter().chain(given.flat_map(move |buffers| buffers.pieces(prefix, self.len)))
    }
}

pub(crate) struct Queues {
    /// What the first buffer keeps free for the header. 0 outside prefix mode.
    pub prefix: usize,
    pub sends: VecDeque<Outgoing>,
    /// With their contexts.
    pub receives: VecDeque<(Buffers, u64)>,
    /// How many, from the front, the fabric has been given.
    pub sends_posted: usize,
    pub receives_posted: usize,
    pub done: VecDeque<Completion>,
    pub sources: HashMap<Origin, Destination>,
}

impl Queues {
    pub fn new(prefix: usize) -> Queues {
        let (sends, receives) = (VecDeque::with_capacity(DEPTH), VecDeque::with_capacity(DEPTH));
        let (done, sources) = (VecDeque::with_capacity(2 * DEPTH), HashMap::new());
        Queues { prefix, sends, receives, sends_posted: 0, receives_posted: 0, done, sources }
    }

    /// Ends the oldest sends that have a result. One that failed is reported, asked for or not.
    #[inline]
    pub fn retire_sends(&mut self) {
        while let Some(result) = self.sends.front().and_then(|send| send.result)
            && let Some(Outgoing { to, len, buffers, context, is_reported, .. }) =
                self.sends.pop_front()
        {
            self.sends_posted -= 1;
            if let Some(buffers) = buffers.filter(|_| is_reported || result.is_err()) {
                let (peer, from) = (Some(to), None);
                self.done.push_back(Completion {
                    context,
                    is_receive: false,
                    result,
                    len,
                    peer,
                    from,
                    buffers,
                });
            }
        }
    }

    /// Ends the oldest receive, which has had as much of a payload of `len` bytes as fits.
    #[inline]
    pub fn end_receive(&mut self, len: usize, origin: Option<Origin>) {
        let Some((buffers, context)) = self.receives.pop_front() else { return };
        self.receives_posted -= 1;
        self.done.push_back(Completion {
            context,
            is_receive: true,
            result: if self.prefix + len <= buffers.total() {
                Ok(())
            } else {
                Err(Fault::Truncated)
            },
            len,
            peer: origin.and_then(|origin| self.sources.get(&origin).copied()),
            from: if let Some(Origin::Ip(from)) = origin { Some(from) } else { None },
            buffers,
        });
    }
}

pub(crate) struct Facts {
    pub kind: FabricKind,
    pub address: Address,
    /// The length of the header that prefix mode shows.
    pub header: usize,
    pub max_payload: usize,
}

/// A fabric that sends from and receives into the program's buffers.
pub(crate) trait Raw: Send {
    fn facts(&self) -> Facts;

    /// Adds the next destination. Returns the longest payload for it, and what its datagrams may
    /// come from. It may block for some seconds.
    fn insert(&mut self, place: &Place) -> Result<(usize, Vec<Origin>), String>;

    /// A buffer that it needs no copy for, if that takes a special one and there is such.
    fn alloc(&mut self, len: usize, prefix: usize) -> Option<Buffer>;

    /// Comes just before a send or a receive is queued, with the buffers that are not copied.
    fn admit(&mut self, _: &mut [Buffer], _is_receive: bool) -> Result<(), Fault> {
        Ok(())
    }

    /// Posts what has been queued, as far as there is room.
    fn ring_doorbell(&mut self, queues: &mut Queues);

    /// Gives sends their results, and ends receives.
    fn poll(&mut self, queues: &mut Queues);
}
