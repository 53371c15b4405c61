//! An endpoint's sends and receives. Each stays in one slot from its start until it is polled.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;

use arrayvec::ArrayVec;

use super::{Buffers, Completion, DEPTH, Destination, Fault, MAX_INJECT, Origin};
use crate::memory::Buffer;

/// Every value is a slot, so no index needs a check.
pub(crate) type Slot = u8;
const _: () = assert!(DEPTH == Slot::MAX as usize + 1);

/// When a send gives a completion.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Report {
    Always,
    OnFailure,
    /// It is an inject, whose buffer is the endpoint's own.
    Never,
}

pub(crate) struct Request {
    pub buffers: Buffers,
    pub context: u64,
    pub len: usize,
    pub peer: Option<Destination>,
    pub from: Option<SocketAddr>,
    pub report: Report,
    /// A driver whose sends finish out of order sets it once it needs the buffers no more.
    pub result: Option<Result<(), Fault>>,
}

impl Request {
    /// The index of a send's destination.
    #[inline(always)]
    pub fn to(&self) -> usize {
        self.peer.map_or(0, |to| to.index as usize)
    }

    /// Whether a send is copied, wherever it lies.
    #[inline(always)]
    pub fn is_short(&self) -> bool {
        self.len <= MAX_INJECT
    }
}

/// Requests are numbered as they start, and are posted and end in that order.
pub(crate) struct Queue {
    slots: Box<[Request; DEPTH]>,
    /// A stack, so that a buffer which is posted again as it completes gets the same slot.
    free: ArrayVec<Slot, DEPTH>,
    by_number: [Slot; DEPTH],
    /// How many have ended, have been given to the driver, and have started.
    pub ended: usize,
    pub posted: usize,
    pub started: usize,
}

impl Queue {
    fn new() -> Queue {
        let vacant = |_| Request {
            buffers: Vec::new().into(),
            context: 0,
            len: 0,
            peer: None,
            from: None,
            report: Report::Always,
            result: None,
        };
        // An array would be built on the stack first.
        let Ok(slots) = Vec::from_iter((0..DEPTH).map(vacant)).try_into() else { unreachable!() };
        let free = (0..=Slot::MAX).collect();
        Queue { slots, free, by_number: [0; DEPTH], ended: 0, posted: 0, started: 0 }
    }

    #[inline(always)]
    pub fn room(&self) -> usize {
        self.free.len()
    }

    #[inline(always)]
    pub fn has_unposted(&self) -> bool {
        self.posted != self.started
    }

    #[inline(always)]
    pub fn get(&self, number: usize) -> &Request {
        &self.slots[usize::from(self.by_number[number % DEPTH])]
    }

    #[inline(always)]
    pub fn get_mut(&mut self, number: usize) -> (Slot, &mut Request) {
        let slot = self.by_number[number % DEPTH];
        (slot, &mut self.slots[usize::from(slot)])
    }

    /// The oldest that has been posted and has not ended.
    #[inline(always)]
    pub fn oldest(&mut self) -> Option<(Slot, &mut Request)> {
        (self.ended != self.posted).then(|| self.get_mut(self.ended))
    }

    /// Puts the buffers in a slot, for the caller to fill in the rest. There must be room.
    #[inline(always)]
    pub fn start(&mut self, buffers: Buffers, context: u64) -> (Slot, &mut Request) {
        let slot = self.free.pop().expect("the endpoint has checked for room");
        self.by_number[self.started % DEPTH] = slot;
        self.started += 1;
        let request = &mut self.slots[usize::from(slot)];
        // A free slot has an empty list, which owns nothing.
        std::mem::forget(std::mem::replace(&mut request.buffers, buffers));
        (request.context, request.result) = (context, None);
        (slot, request)
    }

    /// Takes back the request that was started last, and has not been posted.
    #[cold]
    pub fn withdraw(&mut self) -> Buffers {
        self.started -= 1;
        self.vacate(self.by_number[self.started % DEPTH])
    }

    #[inline(always)]
    fn vacate(&mut self, slot: Slot) -> Buffers {
        self.free.push(slot);
        std::mem::replace(&mut self.slots[usize::from(slot)].buffers, Vec::new().into())
    }
}

pub(crate) struct Requests {
    /// What the first buffer keeps free for the header. 0 outside prefix mode.
    pub prefix: usize,
    pub sends: Queue,
    pub receives: Queue,
    /// Those that wait to be polled, each with whether it is a receive.
    done: VecDeque<(Slot, bool)>,
    /// A buffer for each inject that there is room for.
    pub inject_buffers: Vec<Buffers>,
    /// The driver has failed, and could not be reset.
    pub is_broken: bool,
    sources: HashMap<Origin, Destination>,
    /// The last sender, since hashing takes longer than all the rest of a receive.
    last_source: (Origin, Option<Destination>),
}

impl Requests {
    pub fn new(prefix: usize) -> Requests {
        let inject_buffer = |_| Buffer::from(vec![0; prefix + MAX_INJECT]).into();
        Requests {
            prefix,
            sends: Queue::new(),
            receives: Queue::new(),
            done: VecDeque::with_capacity(2 * DEPTH),
            inject_buffers: (0..DEPTH).map(inject_buffer).collect(),
            is_broken: false,
            sources: HashMap::new(),
            last_source: (Origin::UNKNOWN, None),
        }
    }

    pub fn add_sources(&mut self, origins: Vec<Origin>, peer: Destination) {
        self.sources.extend(origins.into_iter().map(|origin| (origin, peer)));
        self.last_source = (Origin::UNKNOWN, None);
    }

    #[cold]
    fn look_up(&mut self, origin: Origin) {
        self.last_source = (origin, self.sources.get(&origin).copied());
    }

    /// Ends the oldest send, which has been posted.
    #[inline(always)]
    pub fn end_send(&mut self, result: Result<(), Fault>) {
        let (slot, send) = self.sends.get_mut(self.sends.ended);
        send.result = Some(result);
        match send.report {
            Report::Never => self.inject_buffers.push(self.sends.vacate(slot)),
            Report::OnFailure if result.is_ok() => drop(self.sends.vacate(slot)),
            _ => self.done.push_back((slot, false)),
        }
        self.sends.ended += 1;
    }

    /// Ends the oldest sends that have a result.
    #[inline]
    pub fn end_finished_sends(&mut self) {
        while let Some(result) = self.sends.oldest().and_then(|(_, send)| send.result) {
            self.end_send(result);
        }
    }

    /// Ends the oldest receive, which has had as much of a payload of `len` bytes as fits.
    #[inline(always)]
    pub fn end_receive(&mut self, len: usize, origin: Origin) -> &mut Request {
        if origin != self.last_source.0 {
            self.look_up(origin);
        }
        self.receives.ended += 1;
        let (slot, receive) = self.receives.get_mut(self.receives.ended - 1);
        self.done.push_back((slot, true));
        let fits = self.prefix + len <= receive.buffers.total();
        receive.result = Some(if fits { Ok(()) } else { Err(Fault::Truncated) });
        (receive.len, receive.peer) = (len, self.last_source.1);
        receive
    }

    /// The same on IP.
    #[inline]
    pub fn end_receive_from(&mut self, len: usize, from: Option<SocketAddr>) {
        self.end_receive(len, from.map_or(Origin::UNKNOWN, Origin::ip)).from = from;
    }

    #[inline(always)]
    pub fn has_completions(&self) -> bool {
        !self.done.is_empty()
    }

    #[inline(always)]
    pub fn next_completion(&mut self) -> Option<Completion> {
        let (slot, is_receive) = self.done.pop_front()?;
        let queue = if is_receive { &mut self.receives } else { &mut self.sends };
        let buffers = queue.vacate(slot);
        let Request { context, len, peer, from, result, .. } = queue.slots[usize::from(slot)];
        let result = result.unwrap_or(Ok(()));
        Some(Completion { context, is_receive, result, len, peer, from, buffers })
    }
}
