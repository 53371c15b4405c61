//! The type that programs use. Each operation enters the worker and hands over to a sibling module.

use std::cell::RefCell;
use std::fmt;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::collective::Collective;
use super::group::Group;
use super::request::{Completion, Payload, PayloadMut, Private, Request};
use super::scope::Entries;
use super::seat::join;
use super::worker_cell::WorkerCell;
use super::{blocking, completing, nonblocking};
use crate::bootstrap::joined::{Identity, Joined};
use crate::bootstrap::service::Acceptor;
use crate::config::Config;
use crate::counters::Counters;
use crate::error::{During, Error, Result};
use crate::memory::{Buffer, Memory, Region};
use crate::names::{FabricKind, Rank, Source, Status, Tag, Tags};
use crate::progress::closing;
use crate::progress::messages::Labels;
use crate::progress::monitor::Window;
use crate::progress::sleeping::WaitSet;
use crate::progress::thread::ProgressThread;
use crate::progress::waiting::Wait;
use crate::progress::worker::Worker;
use crate::protocol::collective::{GroupId, Kind};
use crate::protocol::rpc::Handlers;
use crate::protocol::tagged::RequestId;
use crate::reduction::{Operator, Plain};
use crate::sys::cpu::Pinned;
use crate::sys::thread::Thread;
use crate::transport::WorkerAddress;
use crate::wire::CloseReason;

/// One rank of a job: a thread's own queues, and the methods that use them.
///
/// Messages between two ranks arrive exactly once, and are matched in the order they were sent.
/// An operation that has returned never depends on this thread calling again: while it is busy with
/// other things, a background thread acknowledges, resends and moves requests along.
///
/// The messages here are of bytes, among all ranks. [`Core::world`] has the same ones for any
/// [`Plain`] type, and [`Core::scope`] starts them on borrowed memory.
///
/// A core stays on the thread that opened it:
///
/// ```compile_fail
/// let core = spinwire::Core::open(spinwire::Config::default()).unwrap();
/// std::thread::spawn(move || core.rank());
/// ```
pub struct Core {
    // The progress thread comes first, so that it stops before the engine is dropped.
    thread: ProgressThread,
    worker_cell: Rc<WorkerCell>,
    // After the engine, so that it finds nothing left to release.
    world: Group,
    identity: Identity,
    deadline: Option<Instant>,
    handlers: RefCell<Handlers>,
    /// The scopes in which the program holds its handlers off.
    pub(super) holds: u32,
    /// One for each listener that it serves.
    acceptors: Vec<Arc<Acceptor>>,
    /// The memory that the program has vouched for.
    vouched_for: Vec<Arc<Region>>,
    /// The tables of scopes that have ended, for later ones.
    pub(super) spare_entries: Vec<Entries>,
    is_closed: bool,
    _pinned: Option<Pinned>,
}

impl Core {
    /// Joins the job with one core, on this thread. For several, see [`run`](crate::run) and
    /// [`join`](crate::join).
    pub fn open(config: Config) -> Result<Core> {
        let reason = "Core::open opens one core; use spinwire::run or spinwire::join for several";
        if config.cores > 1 {
            return Err(Error::invalid(reason));
        }
        join(config)?.pop().ok_or(Error::invalid(reason))?.open()
    }

    pub(super) fn take(Joined { thread, mut owner, identity }: Joined) -> Result<Core> {
        let pin =
            |cpu| Pinned::to(cpu).during(format_args!("pin rank {} to CPU {cpu}", identity.rank));
        owner.enter().thread = Some(Thread::current());
        let worker_cell = WorkerCell::new(owner);
        Ok(Core {
            _pinned: identity.cpu.map(pin).transpose()?,
            thread,
            world: Group::new(
                GroupId::WORLD,
                identity.world.clone(),
                identity.rank.0 as usize,
                &worker_cell,
            ),
            worker_cell,
            deadline: None,
            identity,
            handlers: RefCell::default(),
            holds: 0,
            acceptors: Vec::new(),
            vouched_for: Vec::new(),
            spare_entries: Vec::new(),
            is_closed: false,
        })
    }

    #[inline(always)]
    pub(super) fn enter<T>(&self, call: impl FnOnce(&mut Worker) -> T) -> T {
        self.worker_cell.enter(call)
    }

    /// Like [`Core::enter`], with the program's handlers, whether those are held off or not.
    #[inline(always)]
    pub(super) fn enter_serving<T>(&self, call: impl FnOnce(&mut Worker, &mut Handlers) -> T) -> T {
        self.enter(|worker| call(worker, &mut self.handlers.borrow_mut()))
    }

    /// The CPUs that threads which work for this core may use.
    pub(super) fn cpus(&self) -> Arc<[u32]> {
        self.identity.site.mask.clone()
    }

    pub(super) fn acceptors(&mut self) -> &mut Vec<Arc<Acceptor>> {
        &mut self.acceptors
    }

    #[inline]
    pub(super) fn wait_set(&self) -> Option<&Arc<WaitSet>> {
        self.identity.wait_set.as_ref()
    }

    pub(super) fn vouched_for(&mut self) -> &mut Vec<Arc<Region>> {
        &mut self.vouched_for
    }

    pub(super) fn node(&self) -> Option<u32> {
        self.identity.site.node(&self.identity.place)
    }

    pub(super) fn address(&self) -> &WorkerAddress {
        &self.identity.address
    }

    pub(super) fn peer_timeout(&self) -> Duration {
        self.identity.peer_timeout
    }

    /// Opens the network fabrics that the job had no need of, and returns the worker address with
    /// them.
    pub(super) fn open_networks(&mut self) -> Result<WorkerAddress> {
        self.identity.open_networks(&mut self.worker_cell.borrow_mut(), &self.thread.signals)?;
        Ok(self.identity.address.clone())
    }

    #[inline]
    pub(super) fn worker_cell(&self) -> &Rc<WorkerCell> {
        &self.worker_cell
    }

    #[inline]
    pub(super) fn waiting(&self) -> Wait<'_> {
        let handlers = (self.holds == 0).then_some(&self.handlers);
        Wait { idling: self.identity.idling, deadline: self.deadline, handlers }
    }

    /// This core's number. A process's cores have consecutive ranks.
    pub fn rank(&self) -> Rank {
        self.identity.rank
    }

    /// The number of ranks in the job.
    pub fn size(&self) -> u32 {
        self.identity.addresses.size()
    }

    /// The CPU that this core is pinned to. `None` if pinning is off, or no CPU was free.
    pub fn cpu(&self) -> Option<u32> {
        self.identity.cpu
    }

    /// The RDMA port that it was given, such as `mlx5_0:1`.
    pub fn port(&self) -> Option<String> {
        self.identity.place.port.as_ref().map(|port| port.name())
    }

    /// The fabric that carries messages to `rank`. `None` for this core itself, for a rank that is
    /// not in the job, and for one that shares no fabric with this.
    pub fn fabric_to(&self, rank: Rank) -> Option<FabricKind> {
        self.enter(|worker| {
            let transport = &worker.engine.transport;
            let contact = transport.table.job.contact(rank).filter(|_| rank != self.rank())?;
            Some(transport.carrier(contact.fabric?, self.address(), &contact.address))
        })
    }

    /// This core's counters. Clone them to read from another thread.
    pub fn counters(&self) -> &Counters {
        &self.identity.counters
    }

    /// Sends a message, and returns when `data` may be used again.
    ///
    /// Up to 8 KiB, that is without waiting for a receive, unless megabytes of such messages are
    /// already waiting for one. A longer message returns once it has been received. A message to
    /// this core itself is copied, and never waits.
    pub fn send(&mut self, to: Rank, tag: Tag, data: &[u8]) -> Result<()> {
        if self.enter(|worker| blocking::try_send(worker, to, tag.into(), data)) {
            return Ok(());
        }
        self.send_vectored(to, tag, &[data])
    }

    /// Like [`Core::send`], for one message that is gathered from `parts`.
    #[inline(never)]
    pub fn send_vectored(&mut self, to: Rank, tag: Tag, parts: &[&[u8]]) -> Result<()> {
        self.enter(|worker| blocking::send_parts(worker, self.waiting(), (to, tag.into()), parts))
    }

    /// Waits for the oldest message that fits `from` and `tags`, and writes it to `buffer`.
    #[inline]
    pub fn recv(
        &mut self,
        from: impl Into<Source>,
        tags: impl Into<Tags>,
        buffer: &mut [u8],
    ) -> Result<Status> {
        let Labels { label, ignore } = tags.into().into();
        self.recv_slice(from.into(), (label.tag, ignore), buffer)
    }

    #[inline(never)]
    fn recv_slice(
        &mut self,
        from: Source,
        (tag, ignore): (u64, u64),
        buffer: &mut [u8],
    ) -> Result<Status> {
        let tags = Tags::Masked { tag: Tag(tag), ignore };
        match self.enter(
            #[inline(always)]
            |worker| blocking::try_receive(worker, self.waiting(), (from, tags.into()), buffer),
        ) {
            Some(status) => Ok(status),
            None => self.recv_any((from, tags), &mut [buffer]),
        }
    }

    /// Like [`Core::recv`], for one message that is scattered over `parts`.
    #[inline]
    pub fn recv_vectored(
        &mut self,
        from: impl Into<Source>,
        tags: impl Into<Tags>,
        parts: &mut [&mut [u8]],
    ) -> Result<Status> {
        self.recv_any((from.into(), tags.into()), parts)
    }

    #[inline(never)]
    fn recv_any(
        &mut self,
        (from, tags): (Source, Tags),
        parts: &mut [&mut [u8]],
    ) -> Result<Status> {
        self.enter(|worker| {
            blocking::receive_parts(worker, self.waiting(), (from, tags.into()), parts)
        })
    }

    /// Like [`Core::recv`], into a buffer that is allocated at the message's length.
    pub fn recv_alloc(
        &mut self,
        from: impl Into<Source>,
        tags: impl Into<Tags>,
    ) -> Result<(Status, Buffer)> {
        let request = self.irecv_alloc(from, tags);
        self.wait(request).into_result()
    }

    /// Waits for a message that fits, and describes it without receiving it. A receive for its
    /// rank and tag gets that very message, unless its sender cancels it first.
    ///
    /// ```
    /// use spinwire::{Config, Core, Source, Tag, Tags};
    ///
    /// let mut core = Core::open(Config::default())?;
    /// core.send(core.rank(), Tag(4), b"hello")?;
    /// let found = core.probe(Source::Any, Tags::Any)?;
    /// let mut inbox = vec![0; found.len];
    /// core.recv(found.rank, found.tag, &mut inbox)?;
    /// assert_eq!(inbox, b"hello");
    /// # Ok::<(), spinwire::Error>(())
    /// ```
    pub fn probe(&mut self, from: impl Into<Source>, tags: impl Into<Tags>) -> Result<Status> {
        let wanted = (from.into(), tags.into().into());
        self.enter(|worker| {
            blocking::find(worker, self.waiting(), wanted, |engine, found| {
                Ok(engine.status_of(found))
            })
        })
    }

    /// Like [`Core::probe`], but polls once and does not wait.
    pub fn try_probe(
        &mut self,
        from: impl Into<Source>,
        tags: impl Into<Tags>,
    ) -> Result<Option<Status>> {
        let wanted = (from.into(), tags.into().into());
        self.poll();
        self.enter(|worker| {
            blocking::try_find(worker, wanted, |engine, found| Ok(engine.status_of(found)))
        })
    }

    /// Starts a send. Any error, and the buffer, come back through the request.
    ///
    /// It needs no further call to leave. The first eight to each peer since the last poll go at once.
    /// Later short ones may be packed together, and arrive within about 200 µs. To pack them all
    /// behind one doorbell, use [`Core::batch`].
    ///
    /// ```
    /// use spinwire::{Buffer, Config, Core, Tag};
    ///
    /// let mut core = Core::open(Config::default())?;
    /// let inbox = vec![Buffer::zeroed(2)?, Buffer::zeroed(3)?];
    /// let receive = core.irecv(core.rank(), Tag(1), inbox);
    /// let send = core.isend(core.rank(), Tag(1), Buffer::from(b"hello".to_vec()));
    /// core.wait(send).result?;
    /// let (status, inbox) = core.wait(receive).into_result()?;
    /// assert_eq!((status.len, &inbox[1][..]), (5, &b"llo"[..]));
    /// # Ok::<(), spinwire::Error>(())
    /// ```
    #[inline(always)]
    pub fn isend<B: Payload>(&mut self, to: Rank, tag: Tag, buffer: B) -> Request<B> {
        nonblocking::start(
            &self.worker_cell,
            (buffer, RequestId::UNSTARTED_SEND),
            |buffer| buffer.into_memory(Private(())),
            #[inline(always)]
            |worker, id| nonblocking::send(worker, id, to, tag),
        )
    }

    /// Starts a receive. Receives that fit the same message are served in the order they started.
    #[inline(always)]
    pub fn irecv<B: PayloadMut>(
        &mut self,
        from: impl Into<Source>,
        tags: impl Into<Tags>,
        buffer: B,
    ) -> Request<B> {
        let (from, tags) = (from.into(), tags.into());
        nonblocking::start(
            &self.worker_cell,
            (buffer, RequestId::UNSTARTED_RECEIVE),
            |buffer| buffer.into_memory(Private(())),
            #[inline(always)]
            |worker, id| nonblocking::receive(worker, id, from, tags.into()),
        )
    }

    /// Like [`Core::irecv`], into a buffer that is allocated at the message's length.
    pub fn irecv_alloc(&mut self, from: impl Into<Source>, tags: impl Into<Tags>) -> Request {
        let (from, tags) = (from.into(), tags.into());
        let receive = |worker: &mut Worker, id| nonblocking::receive(worker, id, from, tags.into());
        nonblocking::start(
            &self.worker_cell,
            (Vec::new(), RequestId::UNSTARTED_RECEIVE),
            Memory::Vector,
            receive,
        )
    }

    /// The group of all the job's ranks, which has every collective.
    #[inline]
    pub fn world(&self) -> Group {
        self.world.clone()
    }

    /// Returns when every rank of the job has called it.
    ///
    /// This, [`Core::broadcast`] and [`Core::allreduce`] are those of [`Core::world`], so they fail for
    /// good once a rank has died. Survivors go on with the group that [`Group::shrink`] gives.
    #[inline]
    pub fn barrier(&mut self) -> Result<()> {
        self.world().barrier().run(self)
    }

    /// Replaces `data` on every rank of the job with that of `root`.
    #[inline]
    pub fn broadcast<T: Plain>(&mut self, data: &mut [T], root: Rank) -> Result<()> {
        self.world().broadcast(root).run_in_place(self, data)
    }

    /// Replaces `data` on every rank of the job with that of all, combined element by element.
    ///
    /// ```
    /// use spinwire::{Config, Op};
    ///
    /// let sums = spinwire::run(Config::default().cores(3), |core| {
    ///     let mut sum = [f64::from(core.rank().0), 1.0];
    ///     core.allreduce(&mut sum, Op::Sum).map(|()| sum)
    /// })?;
    /// assert_eq!(sums, [[3.0, 3.0]; 3]);
    /// # Ok::<(), spinwire::Error>(())
    /// ```
    #[inline]
    pub fn allreduce<'a, T: Plain>(
        &mut self,
        data: &mut [T],
        op: impl Operator<'a, T>,
    ) -> Result<()> {
        Collective::new(&self.world(), Kind::Allreduce).method(op.method()).run_in_place(self, data)
    }

    /// Whether the request has ended, so that [`Core::wait`] would return at once. If it has not,
    /// this polls once and looks again.
    pub fn test<B: Payload>(&mut self, request: &Request<B>) -> bool {
        completing::test(self, request)
    }

    /// Waits for a request to end. If the deadline passes first, the request is cancelled; to wait
    /// a while and keep it, use [`Core::wait_any`].
    #[inline(always)]
    pub fn wait<B: Payload>(&mut self, request: Request<B>) -> Completion<B> {
        nonblocking::end(&self.worker_cell, || Some(self.waiting()), request)
    }

    /// Waits until one of the requests has ended, and returns the lowest such index. All stay as
    /// they are, also after an error.
    ///
    /// ```
    /// use spinwire::{Config, Core, Error, Source, Tag};
    ///
    /// let mut core = Core::open(Config::default())?;
    /// let receives = [1, 2].map(|tag| core.irecv_alloc(Source::Any, Tag(tag)));
    /// core.send(core.rank(), Tag(2), b"second")?;
    /// assert_eq!(core.wait_any(&receives)?, 1);
    /// let [first, second] = receives;
    /// assert_eq!(&*core.wait(second).buffer, b"second");
    /// assert_eq!(core.cancel(first).result, Err(Error::Cancelled));
    /// # Ok::<(), spinwire::Error>(())
    /// ```
    pub fn wait_any<B: Payload>(&mut self, requests: &[Request<B>]) -> Result<usize> {
        self.wait_any_of(requests)
    }

    /// Ends a request now, with [`Error::Cancelled`] unless it was too late for that. If its
    /// message was on its way, the other end fails with [`Error::Aborted`].
    ///
    /// The bytes of a send of 8 to 64 KiB leave before it is matched, so this first hears from its peer
    /// whether it was too late. With no answer for a second, it ends with [`Error::InDoubt`].
    pub fn cancel<B: Payload>(&mut self, request: Request<B>) -> Completion<B> {
        nonblocking::end(&self.worker_cell, || None, request)
    }

    /// Waits until every message sent so far has reached its peer, and has been received there if
    /// it went by rendezvous. Reports, once, sends that returned and then could not be delivered.
    /// It does the same for one-way calls.
    pub fn flush(&mut self) -> Result<()> {
        self.enter(|worker| blocking::flush(worker, self.waiting()))
    }

    /// Times a round trip to `rank`, whose program need do nothing for it.
    pub fn ping(&mut self, rank: Rank) -> Result<Duration> {
        self.enter(|worker| blocking::ping(worker, self.waiting(), rank))
    }

    /// Runs `body`, in which blocking operations fail with [`Error::TimedOut`] rather than wait
    /// past `deadline`. Of nested deadlines the earliest counts.
    ///
    /// A blocking collective that times out revokes its group. Any other operation that does has
    /// sent or received nothing. For that, a long send first hears from its peer that it was not
    /// matched, and a message that was matched is let finish. Only if the peer stands still for a
    /// second is that given up, with [`Error::Abandoned`] or [`Error::InDoubt`].
    pub fn with_deadline<T>(&mut self, deadline: Instant, body: impl FnOnce(&mut Core) -> T) -> T {
        struct Restore<'a>(&'a mut Core, Option<Instant>);
        impl Drop for Restore<'_> {
            fn drop(&mut self) {
                self.0.deadline = self.1;
            }
        }
        let outer = self.deadline;
        self.deadline = Some(outer.map_or(deadline, |outer| outer.min(deadline)));
        body(Restore(self, outer).0)
    }

    /// [`Core::with_deadline`], counted from now.
    ///
    /// ```
    /// use spinwire::{Config, Core, Error, Source, Tags};
    /// use std::time::Duration;
    ///
    /// let mut core = Core::open(Config::default())?;
    /// let found = core.with_timeout(Duration::from_millis(1), |core| core.probe(Source::Any, Tags::Any));
    /// assert_eq!(found, Err(Error::TimedOut));
    /// # Ok::<(), spinwire::Error>(())
    /// ```
    pub fn with_timeout<T>(&mut self, timeout: Duration, body: impl FnOnce(&mut Core) -> T) -> T {
        match Instant::now().checked_add(timeout) {
            Some(deadline) => self.with_deadline(deadline, body),
            None => body(self),
        }
    }

    /// Flushes, for as long as live peers need, and tells the peers that the core has closed.
    /// Receives are cancelled, and messages that were not received are dropped. Collectives are let
    /// finish, and a mismatch that none of them has reported is reported now. A close message that
    /// is not acknowledged takes up to a second, or up to the peer time-out if the peer is heard
    /// meanwhile.
    ///
    /// Dropping a core closes it too, as [`Core::close_within`] does with the peer time-out, but
    /// can only log what was not delivered. In a forked child, neither does anything.
    pub fn close(self) -> Result<()> {
        self.close_within(Duration::MAX)
    }

    /// Like [`Core::close`], but gives up on sends after `timeout`, and peers then count this core
    /// as lost. The close message may take up to half a second more.
    pub fn close_within(mut self, timeout: Duration) -> Result<()> {
        self.leave(timeout, CloseReason::Closed)
    }

    /// Leaves so that peers count this core as lost.
    pub(crate) fn fail(&mut self) {
        // The program's own failure is the one to report.
        let _ = self.leave(closing::LINGER, CloseReason::Failed);
    }

    /// Goes without a word, as a killed process does.
    #[cfg(test)]
    pub(crate) fn crash(mut self) {
        self.is_closed = true;
    }

    #[cfg(test)]
    pub(crate) fn open_sends(&self) -> usize {
        self.enter(|worker| worker.engine.messages.depths()[0])
    }

    fn leave(&mut self, timeout: Duration, reason: CloseReason) -> Result<()> {
        if std::mem::replace(&mut self.is_closed, true) || self.thread.is_forked() {
            return Ok(());
        }
        self.acceptors.clear();
        let deadline = Instant::now().checked_add(timeout);
        let wait = Wait { deadline, handlers: None, ..self.waiting() };
        let closed = self.enter(|worker| closing::close(worker, wait, reason));
        Window::of(self.counters()).close();
        if self.identity.site.config.registration_summary {
            self.print_registrations();
        }
        closed
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.fail();
        } else if let Err(error) = self.leave(self.identity.peer_timeout, CloseReason::Closed) {
            tracing::warn!("rank {}: {error}", self.rank());
        }
    }
}

impl fmt::Debug for Core {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut core = f.debug_struct("Core");
        core.field("rank", &self.rank()).field("size", &self.size()).finish_non_exhaustive()
    }
}
