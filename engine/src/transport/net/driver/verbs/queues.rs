//! A port's queue pair, as both the engine and the raw endpoint use it: opening it, posting chains
//! of work requests, taking completions, and recovering from a failure.
//!
//! Its user owns the memory, and numbers the work requests.

use std::fmt::Display;
use std::io;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ffi::ibv_send_flags as Flags;
use ibverbs_sys as ffi;

use super::address::{Address, q_key};
use super::memory::explain;
use super::paths::{Paths, Target};
use super::ports;
use crate::counters::{Counter, Counters};
use crate::sys::verbs::{Capacity, Domain, QueuePair};
use crate::transport::net::driver::raw::MAX_PARTS;
use crate::transport::net::driver::{BATCH, OpenParameters, RC_DEPTH};

/// The most in a work request: a raw receive's buffers, between its GRH and its overflow.
pub(super) const MAX_PIECES: usize = MAX_PARTS + 2;
/// A device that has gone, or cannot reset a queue pair, must not be asked again at every poll.
const RESET_EVERY: Duration = Duration::from_millis(250);

/// In the id of a work request of an RC queue pair, whose completion comes to the same queue.
pub(super) const CONNECTED: u64 = 1 << 63;

/// Bytes for a work request, with their registration's key. An inline send needs no key.
#[inline(always)]
pub(super) fn piece(bytes: *const [u8], lkey: u32) -> ffi::ibv_sge {
    ffi::ibv_sge { addr: bytes.expose_provenance() as u64, length: bytes.len() as u32, lkey }
}

#[inline(always)]
fn address(send: &mut ffi::ibv_send_wr, id: u64, to: Target, [is_inline, is_signalled]: [bool; 2]) {
    send.wr_id = id;
    send.send_flags = if is_inline { Flags::IBV_SEND_INLINE.0 } else { 0 }
        | if is_signalled { Flags::IBV_SEND_SIGNALED.0 } else { 0 };
    send.wr.ud.ah = to.handle;
    (send.wr.ud.remote_qpn, send.wr.ud.remote_qkey) = (to.queue_pair, to.q_key);
}

/// Work requests that are posted with one call. They are linked once, to each other and to their
/// pieces, and the chain is cut after the last one only while it is posted.
struct Chain<R> {
    /// A box, which is reached only through this pointer so that the links stay valid.
    requests: NonNull<[Linked<R>; BATCH]>,
    len: usize,
}

type Linked<R> = (R, [ffi::ibv_sge; MAX_PIECES]);

impl<R> Chain<R> {
    /// `make` is given a request's successor and its pieces.
    fn new(make: impl Fn(*mut R, *mut ffi::ibv_sge) -> R) -> Chain<R> {
        let requests = NonNull::from(Box::leak(Box::<[Linked<R>; BATCH]>::new_uninit())).cast();
        let mut next = std::ptr::null_mut();
        for at in (0..BATCH).rev() {
            // SAFETY: this is within the box, which nothing else has.
            unsafe {
                let linked = NonNull::cast::<Linked<R>>(requests).as_ptr().add(at);
                linked.write((make(next, (&raw mut (*linked).1).cast()), Default::default()));
                next = &raw mut (*linked).0;
            }
        }
        Chain { requests, len: 0 }
    }

    #[inline(always)]
    fn get(&mut self, at: usize) -> &mut Linked<R> {
        // SAFETY: the box is live and initialised, and `&mut self` rules out any other borrow.
        unsafe { &mut (*self.requests.as_ptr())[at] }
    }

    #[inline(always)]
    fn head(&self) -> *mut R {
        // SAFETY: the box is live.
        unsafe { &raw mut (*self.requests.as_ptr())[0].0 }
    }

    /// Adds a request to a chain that is not full. Returns it, with how many pieces and bytes it
    /// has. Empty pieces are left out, since some devices take a length of 0 for 2 GiB.
    #[inline(always)]
    fn push(&mut self, pieces: impl IntoIterator<Item = ffi::ibv_sge>) -> (&mut R, usize, usize) {
        self.len += 1;
        let ((request, list), mut count, mut bytes) = (self.get(self.len - 1), 0, 0);
        for piece in pieces {
            if piece.length > 0 {
                list[count] = piece;
                (count, bytes) = (count + 1, bytes + piece.length as usize);
            }
        }
        (request, count, bytes)
    }

    /// Gives `post` the head of a chain that is not empty, and empties it.
    #[inline(always)]
    fn post<T>(&mut self, next: fn(&mut R) -> &mut *mut R, post: impl FnOnce(*mut R) -> T) -> T {
        let last = std::mem::take(&mut self.len) - 1;
        let link = std::mem::replace(next(&mut self.get(last).0), std::ptr::null_mut());
        let outcome = post(self.head());
        *next(&mut self.get(last).0) = link;
        outcome
    }
}

impl<R> Drop for Chain<R> {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and is freed once.
        drop(unsafe { Box::from_raw(self.requests.as_ptr()) });
    }
}

/// A work request that has succeeded, by its number.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Completed {
    Receive(u32),
    /// It stands for all the sends before it too.
    Send(u32),
}

/// Counts resets. A work request's id is `epoch << 33 | is send << 32 | number`.
#[derive(Clone, Copy, Default)]
struct Epoch(u64);

impl Epoch {
    const SEND: u64 = 1 << 32;

    fn next(self) -> Epoch {
        Epoch((self.0 + 2 * Epoch::SEND) & !CONNECTED)
    }

    #[inline(always)]
    fn id(self, is_send: bool, number: u32) -> u64 {
        self.0 | if is_send { Epoch::SEND } else { 0 } | u64::from(number)
    }

    fn has(self, id: u64) -> bool {
        id ^ self.0 < 2 * Epoch::SEND
    }

    /// `None` if the id is from before a reset, or of the other queue.
    #[inline(always)]
    fn read(self, id: u64, is_receive: bool) -> Option<Completed> {
        let number = id as u32;
        match is_receive {
            true => (id == self.id(false, number)).then_some(Completed::Receive(number)),
            false => (id == self.id(true, number)).then_some(Completed::Send(number)),
        }
    }
}

pub(super) struct Queues {
    // The queue pair comes first, so that it is destroyed before the address handles.
    pub queue_pair: QueuePair,
    pub paths: Paths,
    pub domain: Arc<Domain>,
    pub counters: Counters,
    /// The longest datagram that the port and the settings allow.
    pub max_datagram: usize,
    sends: Chain<ffi::ibv_send_wr>,
    lone_send: ffi::ibv_send_wr,
    receives: Chain<ffi::ibv_recv_wr>,
    pub completions: Box<[ffi::ibv_wc; BATCH]>,
    epoch: Epoch,
    pub partition_index: u16,
    q_key: u32,
    /// Why the queue pair needs a reset.
    pub failure: Option<io::Error>,
    /// When the last reset was, if it failed.
    pub reset_failed_at: Option<Instant>,
}

// SAFETY: the chains point only to themselves, and to handles and memory that move with this value.
unsafe impl Send for Queues {}

impl Queues {
    /// `prepare` is given the MTU. It makes the user's memory, which must be dropped after the
    /// queues, and says what capacity the sends and the receives need.
    pub fn open<M>(
        (name, number): (&str, u8),
        parameters: &OpenParameters<'_>,
        prepare: impl FnOnce(&Arc<Domain>, usize) -> io::Result<(M, [Capacity; 2])>,
    ) -> Result<(Queues, M), String> {
        let OpenParameters { steering, cpus, cores, counters, .. } = *parameters;
        crate::sys::limits::allow_locking();
        let (device, port) = ports::open(name, number, steering)
            .map_err(|error| format!("cannot open {name}:{number}: {error}"))?;
        let mtu = port.address.mtu as usize;
        let failed = |action| {
            move |error| format!("{name}:{number}: {}", explain(action, &error, mtu, cores))
        };
        let domain =
            Domain::new(device, steering.is_relaxed).map_err(failed("make a protection domain"))?;
        let (memory, [sends, receives]) =
            prepare(&domain, mtu).map_err(failed("register memory"))?;
        let mut queue_pair =
            QueuePair::new(&domain, [sends, receives], parameters.rc_queue_pairs * RC_DEPTH)
                .map_err(failed("make a queue pair"))?;
        tracing::info!(
            "queue pair {} on {}: {} receives, {} bytes inline",
            queue_pair.number,
            port.address,
            receives.requests,
            queue_pair.max_inline
        );
        let (partition_index, q_key) = (port.partition_index, q_key(parameters.job_id));
        queue_pair.start(number, partition_index, q_key).map_err(failed("start the queue pair"))?;
        let paths = Paths::new(port.address, steering.clone(), domain.clone(), cpus.clone());
        let opcode = ffi::ibv_wr_opcode::IBV_WR_SEND;
        let queues = Queues {
            queue_pair,
            paths: paths.map_err(failed("start a thread"))?,
            domain,
            counters: counters.clone(),
            max_datagram: mtu.min(parameters.max_datagram),
            sends: Chain::new(|next, sg_list| ffi::ibv_send_wr {
                next,
                sg_list,
                opcode,
                ..Default::default()
            }),
            lone_send: ffi::ibv_send_wr { num_sge: 1, opcode, ..Default::default() },
            receives: Chain::new(|next, sg_list| ffi::ibv_recv_wr {
                next,
                sg_list,
                ..Default::default()
            }),
            completions: Box::new([Default::default(); BATCH]),
            epoch: Epoch::default(),
            partition_index,
            q_key,
            failure: None,
            reset_failed_at: None,
        };
        Ok((queues, memory))
    }

    pub fn address(&self) -> Vec<u8> {
        let (port, queue_pair) = (self.paths.own.clone(), self.queue_pair.number);
        crate::wire::encode(&Address { port, queue_pair, q_key: self.q_key })
    }

    #[inline(always)]
    pub fn staged_sends(&self) -> usize {
        self.sends.len
    }

    /// Adds a send to fewer than [`BATCH`] staged ones. Returns whether it is inline, so that its
    /// pieces are needed only until it is posted.
    #[inline(always)]
    pub fn stage_send(
        &mut self,
        number: u32,
        to: Target,
        pieces: impl IntoIterator<Item = ffi::ibv_sge>,
        is_signalled: bool,
    ) -> bool {
        let (request, count, bytes) = self.sends.push(pieces);
        let is_inline = self.queue_pair.inlines(bytes, count);
        request.num_sge = count as i32;
        address(request, self.epoch.id(true, number), to, [is_inline, is_signalled]);
        is_inline
    }

    /// Posts a send of one piece that is not empty, while no other is staged.
    ///
    /// # Safety
    /// As for [`Queues::post_sends`].
    #[inline(always)]
    pub unsafe fn post_one(
        &mut self,
        number: u32,
        to: Target,
        mut piece: ffi::ibv_sge,
        inline_and_signalled: [bool; 2],
    ) {
        debug_assert!(self.sends.len == 0);
        self.lone_send.sg_list = &raw mut piece;
        address(&mut self.lone_send, self.epoch.id(true, number), to, inline_and_signalled);
        // SAFETY: the request is whole, and handles outlive the queue pair. The caller answers for
        // the piece.
        if let Err(error) = unsafe { self.queue_pair.post_sends(&raw mut self.lone_send) } {
            self.fail("cannot post a send", error);
        }
        self.counters.bump(Counter::Doorbells);
        self.counters.bump(Counter::DatagramsSent);
    }

    #[inline]
    pub fn signal_last_send(&mut self) {
        if let Some(last) = self.sends.len.checked_sub(1) {
            self.sends.get(last).0.send_flags |= Flags::IBV_SEND_SIGNALED.0;
        }
    }

    /// Posts the staged sends, of which there is at least one, with one doorbell.
    ///
    /// # Safety
    /// Their pieces are valid. Those of a send that is not inline stay so, registered and
    /// unchanged, until it completes, a recovery says that the device has let go, or this is gone.
    #[inline(always)]
    pub unsafe fn post_sends(&mut self) {
        let count = self.sends.len as u64;
        // SAFETY: the chain is linked, and handles outlive the queue pair. The caller answers for
        // the pieces.
        let post = |head| unsafe { self.queue_pair.post_sends(head) };
        if let Err(error) = self.sends.post(|it| &mut it.next, post) {
            self.fail("cannot post sends", error);
        }
        self.counters.bump(Counter::Doorbells);
        self.counters.add(Counter::DatagramsSent, count);
    }

    #[inline(always)]
    pub fn staged_receives(&self) -> usize {
        self.receives.len
    }

    /// Adds a receive to fewer than [`BATCH`] staged ones.
    #[inline(always)]
    pub fn stage_receive(&mut self, number: u32, pieces: impl IntoIterator<Item = ffi::ibv_sge>) {
        let (request, count, _) = self.receives.push(pieces);
        (request.wr_id, request.num_sge) = (self.epoch.id(false, number), count as i32);
    }

    /// Posts the staged receives, of which there is at least one.
    ///
    /// # Safety
    /// Their pieces stay valid and registered, and nothing else uses them, until they complete, a
    /// recovery says that the device has let go, or this is dropped.
    #[inline(always)]
    pub unsafe fn post_receives(&mut self) {
        // SAFETY: the chain is linked, and the caller answers for the pieces.
        let post = |head| unsafe { self.queue_pair.post_receives(head) };
        if let Err(error) = self.receives.post(|it| &mut it.next, post) {
            self.fail("cannot post receives", error);
        }
    }

    /// Takes up to `most` of a batch into `completions`, and returns how many.
    #[inline(always)]
    pub fn poll(&mut self, most: usize) -> usize {
        self.queue_pair.poll(&mut self.completions[..most.min(BATCH)]).unwrap_or_else(|error| {
            self.fail("cannot poll", error);
            0
        })
    }

    /// What one of the last poll's completions says. `None` if that is nothing to rely on, as holds
    /// for all that follow a failure.
    #[inline(always)]
    pub fn completed(&mut self, at: usize) -> Option<Completed> {
        let completion = &self.completions[at];
        let is_receive = completion.opcode() & ffi::ibv_wc_opcode::IBV_WC_RECV != 0;
        match self.epoch.read(completion.wr_id(), is_receive) {
            Some(completed) if completion.is_valid() && self.failure.is_none() => Some(completed),
            _ => {
                self.reject(at);
                None
            }
        }
    }

    /// Of a failed completion, only the id and the status can be trusted.
    #[cold]
    fn reject(&mut self, at: usize) {
        match self.completions[at].error() {
            _ if self.failure.is_some() || self.completions[at].wr_id() & CONNECTED != 0 => {}
            Some((status, _)) if self.epoch.has(self.completions[at].wr_id()) => {
                self.fail("a work request failed", QueuePair::describe_status(status));
            }
            _ => self.counters.bump(Counter::BadCompletions),
        }
    }

    /// Notes that the queue pair needs a reset.
    #[cold]
    pub fn fail(&mut self, what: &str, why: impl Display) {
        if self.failure.is_none() {
            // A port that keeps failing must not flood the log.
            if (self.counters.get(Counter::QueuePairResets) + 1).is_power_of_two() {
                tracing::warn!("resetting the queue pair on {}: {what}: {why}", self.paths.own);
            }
            self.failure = Some(io::Error::other(format!("{what}: {why}")));
        }
    }

    pub fn may_recover(&self) -> bool {
        self.reset_failed_at.is_none_or(|at| at.elapsed() >= RESET_EVERY)
    }

    /// Drains the queue pair from any state, and starts it again. Once the device has let go of all
    /// work requests, `resume` is to take back their memory and post receives.
    #[cold]
    pub fn recover(&mut self, resume: impl FnOnce(&mut Queues)) {
        self.counters.bump(Counter::QueuePairResets);
        (self.failure, self.sends.len) = (None, 0);
        match self.queue_pair.drain(&mut self.completions[..]) {
            Ok(()) => {
                self.epoch = self.epoch.next();
                let port = self.paths.own.port;
                if let Err(error) = self.queue_pair.start(port, self.partition_index, self.q_key) {
                    self.fail("cannot start it", error);
                }
                resume(self);
            }
            Err(error) => self.fail("cannot drain it", error),
        }
        self.reset_failed_at = self.failure.is_some().then(Instant::now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_counts_only_in_its_own_epoch_and_queue() {
        let (before, now) = (Epoch::default(), Epoch::default().next());
        assert_eq!(now.read(now.id(false, 7), true), Some(Completed::Receive(7)));
        assert_eq!(now.read(now.id(true, u32::MAX), false), Some(Completed::Send(u32::MAX)));
        for is_send in [false, true] {
            let (old, new) = (before.id(is_send, 7), now.id(is_send, 7));
            assert_eq!([now.read(new, is_send), now.read(old, !is_send)], [None, None]);
            assert!(now.has(new) && !now.has(old));
        }
    }
}
