//! Messages, collectives, calls and connecting, as futures. Each starts when it is first polled.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::task::{Poll, Waker};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::driving::{AsyncCore, OnDrop};
use crate::api::completing::{self, Waitable};
use crate::api::core::Core;
use crate::api::operation::Operation;
use crate::api::request::{Completion, Payload, PayloadMut, Request};
use crate::api::rpc::connecting::{PANICKED, unanswered};
use crate::api::rpc::{Answer, Invocation, Method};
use crate::bootstrap::service::{Shard, Unmet};
use crate::error::Result;
use crate::memory::Buffer;
use crate::names::{Rank, Source, Status, Tag, Tags};
use crate::protocol::rpc::{CallMemory, PeerId, Procedure};
use crate::protocol::tagged::Awaits;
use crate::reduction::{Element, Op, Plain};

/// The receive of a dropped future that had found its message, with what it asked for.
pub(super) type Kept = ((Source, Tags), Request);

impl AsyncCore {
    /// Sends a message, and gives the buffer back. If this is dropped, the send goes on.
    pub async fn send<B: Payload>(&self, to: Rank, tag: Tag, buffer: B) -> Completion<B> {
        self.complete(self.with(|core| core.isend(to, tag, buffer))).await
    }

    /// Receives a message into a buffer of its length. Dropping this loses no message, so it suits `select!`:
    /// one that it has found goes to the next `recv` with the same `from` and `tags`, and to no other.
    pub async fn recv(
        &self,
        from: impl Into<Source>,
        tags: impl Into<Tags>,
    ) -> Result<(Status, Buffer)> {
        let wanted = (from.into(), tags.into());
        let at = self.0.kept.borrow().iter().position(|kept| kept.0 == wanted);
        let kept = at.map(|at| self.0.kept.borrow_mut().remove(at).1);
        let request = RefCell::new(Some(
            kept.unwrap_or_else(|| self.with(|core| core.irecv_alloc(wanted.0, wanted.1))),
        ));
        let _guard = OnDrop(|| {
            let mut request = request.take();
            self.on_drop(|core| {
                // In one step, or the progress thread could match it between the two.
                core.enter(|worker| {
                    let awaits = completing::awaits(&worker.engine, core.worker_cell(), &request);
                    drop(request.take_if(|_| matches!(awaits, Some(Awaits::Message(_)))));
                    worker.release_dropped();
                })
            });
            if let Some(request) = request {
                // An older one stays ahead of those that were dropped after it.
                let mut kept = self.0.kept.borrow_mut();
                let at = at.unwrap_or(usize::MAX).min(kept.len());
                kept.insert(at, (wanted, request));
            }
        });
        self.ended(&InCell(&request)).await?;
        let request = request.take().ok_or(PANICKED)?;
        self.with(|core| core.wait(request)).into_result()
    }

    /// Receives a message into `buffer`. Dropping this cancels the receive, and drops a message that it has
    /// found.
    pub async fn recv_into<B: PayloadMut>(
        &self,
        from: impl Into<Source>,
        tags: impl Into<Tags>,
        buffer: B,
    ) -> Completion<B> {
        self.complete(self.with(|core| core.irecv(from, tags, buffer))).await
    }

    async fn complete<B: Payload>(&self, request: Request<B>) -> Completion<B> {
        match self.ended(&request).await {
            Ok(()) => self.with(|core| core.wait(request)),
            Err(error) => {
                Completion { result: Err(error), ..self.with(|core| core.cancel(request)) }
            }
        }
    }

    /// Waits for anything that has been started, such as any collective of any group, or a one-sided
    /// operation, and takes its result in. Dropping this leaves it as it is.
    ///
    /// ```
    /// use spinwire::asynchronous::AsyncCore;
    /// use spinwire::{Config, Core};
    ///
    /// let core = AsyncCore::new(Core::open(Config::default())?);
    /// let mut gather = core.with(|core| core.world().allgather().start(core, vec![7], vec![0]));
    /// core.block_on(core.wait(&mut gather))?;
    /// assert_eq!(gather.output(), [7]);
    /// # Ok::<(), spinwire::Error>(())
    /// ```
    pub async fn wait(&self, started: &mut (impl Waitable + ?Sized)) -> Result<()> {
        self.ended(started).await?;
        self.with(|core| started.conclude(core))
    }

    /// [`Core::barrier`]. If this or another collective is dropped, it goes on, so the ranks stay in step.
    pub async fn barrier(&self) -> Result<()> {
        self.wait(&mut self.with(|core| core.world().barrier().start(core))).await
    }

    /// [`Core::broadcast`].
    pub async fn broadcast<T: Plain>(&self, data: Vec<T>, root: Rank) -> Result<Vec<T>> {
        self.output(self.with(|core| core.world().broadcast(root).start_in_place(core, data))).await
    }

    /// [`Core::allreduce`].
    pub async fn allreduce<T: Element>(&self, data: Vec<T>, op: Op) -> Result<Vec<T>> {
        self.output(self.with(|core| core.world().allreduce(op).start_in_place(core, data))).await
    }

    async fn output<T: Plain>(&self, mut operation: Operation<T>) -> Result<Vec<T>> {
        self.wait(&mut operation).await.map(|()| operation.into_vectors().1)
    }

    /// Calls a procedure. Dropping this, or any other call, cancels it, and it may still run.
    pub async fn call(
        &self,
        peer: PeerId,
        procedure: Procedure,
        request: impl Into<Buffer>,
    ) -> Result<Buffer> {
        self.invoke(peer, Invocation::new(procedure, request)).await.into_result()
    }

    /// [`AsyncCore::call`] with more ways to give the request, the reply and bulk.
    pub async fn invoke(&self, peer: PeerId, call: Invocation) -> Answer {
        let shared = call.options.shared;
        let (result, memory) = self.call_raw(peer, call).await;
        Answer::new(result, memory, shared)
    }

    /// [`AsyncCore::call`] with types.
    pub async fn call_typed<Q: Serialize, R: DeserializeOwned>(
        &self,
        peer: PeerId,
        method: Method<Q, R>,
        request: &Q,
    ) -> Result<R> {
        method.decode(&self.invoke(peer, method.invocation(request)?).await.into_result()?)
    }

    pub(in crate::api) async fn call_raw(
        &self,
        peer: PeerId,
        call: Invocation,
    ) -> (Result<()>, CallMemory) {
        let pending = self.with(|core| core.invoke(peer, call));
        let waited = self.ended(&pending).await;
        let (result, memory) = self.with(|core| pending.end(core, None));
        (waited.and(result), memory)
    }

    /// [`Core::drain`], and then waits until every call that has arrived has been answered.
    pub async fn drain(&self) {
        self.with(Core::drain);
        poll_fn(|context| {
            if self.0.core.borrow().is_drained() {
                return Poll::Ready(());
            }
            let mut draining = self.0.draining.borrow_mut();
            if !draining.iter().any(|known| known.will_wake(context.waker())) {
                draining.push(context.waker().clone());
            }
            Poll::Pending
        })
        .await;
    }

    /// [`Core::connect`]. Names are resolved, and the service is met, on other threads. Dropping this leaves no
    /// connection. The first to another host opens the core's network fabrics, which takes milliseconds.
    pub async fn connect(&self, address: &str, key: &str) -> Result<PeerId> {
        self.meet(address, key, None).await.map(|(peer, _)| peer).map_err(|unmet| unmet.error)
    }

    /// [`Core::connect_shard`], as [`AsyncCore::connect`] does it.
    pub async fn connect_shard(
        &self,
        address: &str,
        key: &str,
        number: u64,
    ) -> Result<(PeerId, Shard)> {
        self.meet(address, key, Some(number)).await.map_err(|unmet| unmet.error)
    }

    pub(in crate::api) async fn meet(
        &self,
        address: &str,
        key: &str,
        number: Option<u64>,
    ) -> Result<(PeerId, Shard), Unmet> {
        let meeting =
            self.elsewhere(self.with(|core| core.meeting_step(address, key, number))?).await??;
        let own = self.with(|core| core.address_for(&meeting))?;
        let (contact, shard) = self.elsewhere(move || meeting.finish(&own)).await??;
        let unmet = |error| Unmet { error: unanswered(address, error), may_pass: true };
        let (peer, is_kept) =
            (self.with(|core| core.add_service(contact)).map_err(unmet)?, Cell::new(false));
        let _guard = OnDrop(|| {
            self.on_drop(|core| {
                if !is_kept.get() {
                    core.disconnect(peer)
                }
            })
        });
        let ping = Invocation::new(Procedure::PING, Vec::new())
            .timeout(self.with(|core| core.peer_timeout()));
        self.invoke(peer, ping).await.result.map_err(unmet)?;
        is_kept.set(true);
        Ok((peer, shard))
    }

    async fn elsewhere<T: Send + 'static>(
        &self,
        step: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let result =
            self.with(|core| Core::on_another_thread(core, step, Waker::noop().clone()))?;
        result.await.or(Err(PANICKED))
    }
}

/// A receive that a guard may take back.
struct InCell<'a>(&'a RefCell<Option<Request>>);

impl completing::Sealed for InCell<'_> {
    fn named(&self, at: completing::At<'_>) -> completing::Named {
        self.0.borrow().named(at)
    }
}
