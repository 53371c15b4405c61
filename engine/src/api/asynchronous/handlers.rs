//! Handlers that await.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::panic::AssertUnwindSafe;
use std::rc::Rc;
use std::time::Instant;

use futures_channel::oneshot;
use futures_util::FutureExt;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::AsyncCore;
use crate::api::request::{Payload, PayloadMut, Private};
use crate::api::rpc::{Method, typed};
use crate::error::{Error, Failure, Result};
use crate::memory::{Buffer, Memory, SharedBuffer};
use crate::protocol::rpc::{Bulk, Bytes, Call, Context, Deferred, PeerId, Procedure};

/// Spawns the task for a request.
type Starter = Rc<dyn Fn(Buffer, Incoming)>;

struct Arrival {
    procedure: Procedure,
    request: Buffer,
    call: Deferred,
    about: About,
}

#[derive(Clone, Copy)]
struct About {
    peer: PeerId,
    deadline: Option<Instant>,
    bulk: Option<Bulk>,
    is_one_way: bool,
}

/// A core's async handlers. Their requests are queued inside the engine, and started outside it, where
/// they can use the core.
#[derive(Default)]
pub(super) struct Procedures {
    starters: RefCell<HashMap<Procedure, Starter>>,
    arrivals: Rc<RefCell<VecDeque<Arrival>>>,
}

impl Procedures {
    pub fn clear(&self) {
        drop(self.starters.take());
    }

    pub fn has_arrivals(&self) -> bool {
        !self.arrivals.borrow().is_empty()
    }
}

/// What an async handler answers with: nothing, a vector, a [`Buffer`] or a [`SharedBuffer`].
#[derive(Debug)]
pub struct Reply(ReplyBytes);

#[derive(Debug)]
enum ReplyBytes {
    Owned(Buffer),
    Shared(SharedBuffer),
}

impl From<()> for Reply {
    fn from((): ()) -> Reply {
        Buffer::default().into()
    }
}

impl From<Vec<u8>> for Reply {
    fn from(bytes: Vec<u8>) -> Reply {
        Buffer::from(bytes).into()
    }
}

impl From<Buffer> for Reply {
    fn from(buffer: Buffer) -> Reply {
        Reply(ReplyBytes::Owned(buffer))
    }
}

impl From<SharedBuffer> for Reply {
    fn from(bytes: SharedBuffer) -> Reply {
        Reply(ReplyBytes::Shared(bytes))
    }
}

/// The call that an async handler is serving.
pub struct Incoming {
    core: AsyncCore,
    about: About,
    /// It is with the engine while a part of its bulk moves.
    call: Option<Deferred>,
    part: Option<oneshot::Receiver<(Deferred, Result<()>, Memory)>>,
    is_refused: bool,
}

impl Incoming {
    /// The core that it has come to. Unlike any other clone that a handler may have, this and its clones
    /// do not keep the handlers and the tasks alive.
    pub fn core(&self) -> &AsyncCore {
        &self.core
    }

    /// Who made it.
    pub fn peer(&self) -> PeerId {
        self.about.peer
    }

    /// See [`Call::deadline`].
    pub fn deadline(&self) -> Option<Instant> {
        self.about.deadline
    }

    /// The memory that its caller has offered, if any.
    pub fn bulk(&self) -> Option<Bulk> {
        self.about.bulk
    }

    /// Whether anyone still waits for the answer. A handler is never stopped midway.
    pub fn is_wanted(&self) -> bool {
        self.call.as_ref().map_or(self.part.is_some(), |call| {
            self.with_context(|context| context.is_wanted(call))
        })
    }

    /// Notes that the handler has had no effect. If that then returns the failure, its caller is told that
    /// it never ran.
    pub fn refuse(&mut self, failure: Failure) -> Failure {
        self.is_refused = true;
        failure
    }

    /// Fills `into` from the bulk, from byte `offset` on. See [`Context::read_bulk`].
    pub async fn read<B: PayloadMut>(&mut self, offset: usize, into: B) -> Result<B, Failure> {
        self.move_part((offset, false), into).await
    }

    /// Writes `from` to the bulk, from byte `offset` on. See [`Context::write_bulk`].
    pub async fn write<B: Payload>(&mut self, offset: usize, from: B) -> Result<B, Failure> {
        self.move_part((offset, true), from).await
    }

    async fn move_part<B: Payload>(
        &mut self,
        part: (usize, bool),
        payload: B,
    ) -> Result<B, Failure> {
        self.end_part().await;
        let (call, (done, ended)) =
            (self.call.take().ok_or(Failure::Disconnected)?, oneshot::channel());
        let then = move |call, result, memory, _: &mut Context<'_>| {
            drop(done.send((call, result, memory)))
        };
        self.with_context(|context| {
            context.move_part(call, part, payload.into_memory(Private(())), then)
        });
        self.part = Some(ended);
        match self.end_part().await.ok_or(Failure::Disconnected)? {
            (Ok(()), mut memory) => Ok(B::take_from(&mut memory)),
            (Err(Error::Call { failure, .. }), _) => Err(failure),
            _ => Err(Failure::Overloaded),
        }
    }

    /// False if its handler is not to be started. That of a one-way call is, even if its caller has gone.
    fn begin(&mut self) -> bool {
        let call = self.call.take();
        self.call = self.with_context(|context| context.begin(call?));
        self.call.is_some()
            || (self.about.is_one_way && self.about.deadline.is_none_or(|at| Instant::now() < at))
    }

    /// Waits for the part that is moving, if there is one. Its own future may have been dropped.
    async fn end_part(&mut self) -> Option<(Result<()>, Memory)> {
        let ended = self.part.as_mut()?.await;
        self.part = None;
        let (call, result, memory) = ended.ok()?;
        self.call = Some(call);
        Some((result, memory))
    }

    async fn answer(mut self, answer: Result<Reply, Failure>) {
        self.end_part().await;
        let Some(call) = self.call.take() else { return };
        self.with_context(|context| match answer {
            Ok(Reply(ReplyBytes::Owned(buffer))) => context.reply_buffer(call, buffer),
            Ok(Reply(ReplyBytes::Shared(bytes))) => context.reply_shared(call, bytes),
            Err(failure) if self.is_refused && failure != Failure::Panicked => {
                context.refuse(call, failure)
            }
            Err(failure) => context.fail(call, failure),
        });
    }

    fn with_context<T>(&self, work: impl FnOnce(&mut Context<'_>) -> T) -> T {
        self.core.with(|core| core.with_context(work))
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Incoming").field("peer", &self.about.peer).finish_non_exhaustive()
    }
}

impl AsyncCore {
    /// Has an async `handler` serve a procedure, in place of any earlier one. Each call is a task on this
    /// thread, and what it returns is the answer. If it panics, its call fails.
    pub fn register<R: Into<Reply>>(
        &self,
        procedure: Procedure,
        handler: impl AsyncFn(Buffer, &mut Incoming) -> Result<R, Failure> + 'static,
    ) -> Result<()> {
        let (arrivals, handler) = (self.0.procedures.arrivals.clone(), Rc::new(handler));
        let queue = move |request: Bytes, call: Call| {
            let about = About {
                peer: call.peer(),
                deadline: call.deadline(),
                bulk: call.bulk(),
                is_one_way: call.is_one_way(),
            };
            let (request, (call, mut context)) = (request.into_buffer(), call.defer());
            context.note_queued(&call);
            arrivals.borrow_mut().push_back(Arrival { procedure, request, call, about });
        };
        self.with(|core| core.register(procedure, queue))?;
        let start = move |request, mut call: Incoming| {
            let (core, handler) = (call.core.clone(), handler.clone());
            core.spawn(async move {
                if !call.begin() {
                    return;
                }
                let run = async { handler(request, &mut call).await.map(R::into) };
                let answer = AssertUnwindSafe(run).catch_unwind().await;
                call.answer(answer.unwrap_or(Err(Failure::Panicked))).await;
            });
        };
        let earlier = self.0.procedures.starters.borrow_mut().insert(procedure, Rc::new(start));
        drop(earlier);
        Ok(())
    }

    /// [`AsyncCore::register`] with types. A request that is no `Q` is refused with [`Failure::Malformed`].
    pub fn register_typed<Q: DeserializeOwned, R: Serialize>(
        &self,
        method: Method<Q, R>,
        handler: impl AsyncFn(Q, &mut Incoming) -> Result<R, Failure> + 'static,
    ) -> Result<()> {
        self.register(method.procedure(), async move |bytes: Buffer, call: &mut Incoming| {
            let request = typed::decode(&bytes).map_err(|failure| call.refuse(failure))?;
            typed::encode(&handler(request, call).await?, bytes.into_vec())
        })
    }

    pub(super) fn start_handlers(&self) {
        let Procedures { starters, arrivals } = &self.0.procedures;
        while let Some(Arrival { procedure, request, call, about }) =
            arrivals.borrow_mut().pop_front()
        {
            let call = Incoming {
                core: AsyncCore(self.0.clone(), None),
                about,
                call: Some(call),
                part: None,
                is_refused: false,
            };
            if let Some(start) = starters.borrow().get(&procedure) {
                start(request, call);
            }
        }
    }

    pub(super) fn unregister_all(&self) {
        let starters = self.0.procedures.starters.take();
        starters.keys().for_each(|&procedure| self.with(|core| core.unregister(procedure)));
    }
}
