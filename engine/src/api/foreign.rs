//! What the C library needs beyond the public API: memory that the engine does not own, and types
//! that are known only at run time.
//!
//! This is no part of the API, and changes without notice. The C library asks for the engine's
//! exact version.

use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

pub use super::batch::{begin_batch, end_batch};
use super::collective::Collective;
use super::core::Core;
use super::group::Group;
use super::operation::Operation;
use super::request::Request;
use super::{forming, nonblocking};
use crate::config::Config;
use crate::counters::Counter;
use crate::error::{Error, Result};
use crate::memory::{Buffer, Erased};
use crate::names::Rank;
use crate::progress::engine::Engine;
use crate::progress::request;
use crate::protocol::collective::Lengths;
pub use crate::protocol::rpc::Standing;
use crate::protocol::rpc::{self, Callback, Context, Failure, PeerId, Procedure};
use crate::protocol::tagged::Awaits;
use crate::reduction::{CustomOp, Element, Form, Kernel, Method, Op};

/// Changes the setting that has this name in a file, or as a variable.
pub fn set(config: &mut Config, name: &str, value: &str) -> Result<()> {
    config.set(name, value)
}

/// A setting's value as a number: a switch as 0 or 1, and a time in nanoseconds.
pub fn number(config: &Config, name: &str) -> Result<u64> {
    config.number(name)
}

/// Lets a core outlive the thread that opened it, for another to take over.
pub fn untie(core: &Core) {
    core.enter(|worker| worker.thread = None);
}

/// The name of every counter.
pub fn counter_names() -> impl Iterator<Item = &'static str> {
    Counter::ALL.iter().map(|counter| counter.name())
}

/// A buffer that costs no allocation.
///
/// # Safety
///
/// The bytes stay until its request has been waited for or cancelled or, for a send, until the core
/// has gone. Nothing else writes them meanwhile, or reads those of a receive. The buffer goes to
/// [`Core::isend`] or [`Core::irecv`], and is otherwise only dropped.
#[inline]
pub unsafe fn borrow(bytes: NonNull<[u8]>) -> Buffer {
    // SAFETY: the engine never hands such a request back while the bytes are exposed.
    unsafe { Buffer::borrowed(bytes) }
}

/// An element's type.
#[derive(Clone, Copy)]
pub struct Type {
    form: Form,
    kernel: fn(Op) -> Option<Kernel>,
}

impl Type {
    /// That of `T`.
    #[inline]
    pub const fn of<T: Element>() -> Type {
        Type { form: Form::of::<T>(), kernel: Kernel::best::<T::Scalar> }
    }

    /// So many bytes, on which only a custom operation works.
    #[inline]
    pub const fn opaque(width: usize) -> Type {
        Type { form: Form { width, ..Form::of::<u8>() }, kernel: |_| None }
    }

    /// The bytes in an element.
    #[inline]
    pub const fn width(self) -> usize {
        self.form.width
    }

    /// Makes a collective take its bytes as elements of this type. They must be whole ones.
    #[inline]
    pub fn apply_to(self, mut collective: Collective<'_, u8>) -> Collective<'_, u8> {
        collective.order.form = self.form;
        if let Method::Builtin(_, kernel) = &mut collective.order.method {
            *kernel = self.kernel;
        }
        collective
    }
}

/// A barrier in the form of the other collectives.
#[inline]
pub fn barrier(group: &Group) -> Collective<'_, u8> {
    group.barrier().0
}

/// An operation on runs of elements. `apply(out, own, other, other_is_higher)` writes to `out` the
/// combination of `other` with `own` or, without that, with `out` itself.
pub fn custom_op(
    name: &str,
    apply: impl Fn(&mut [u8], Option<&[u8]>, &[u8], bool) + Send + Sync + 'static,
) -> CustomOp<u8> {
    CustomOp::on_bytes(name, Arc::new(apply))
}

/// Starts a collective on borrowed bytes. Without `input` it is in place.
///
/// # Safety
///
/// The two do not overlap, and stay until a wait has seen the operation end, or the core has gone.
/// Nothing else writes them meanwhile, or reads the output. The operation is not started again.
pub unsafe fn start(
    collective: Collective<'_, u8>,
    core: &mut Core,
    input: Option<NonNull<[u8]>>,
    output: NonNull<[u8]>,
) -> Result<Operation<u8>> {
    let lengths = Lengths { input: input.map(NonNull::len), output: output.len() };
    let mut operation = Operation::plan(core, collective.group, &collective.order, lengths);
    // SAFETY: a task touches its vectors only while it runs, and never writes its input.
    let borrow = |bytes| unsafe { Erased::borrowed(bytes) };
    operation.start_on(core, |_| [input.map(borrow).unwrap_or_default(), borrow(output)])?;
    Ok(operation)
}

/// Revokes a group whose next collective this core cannot make, for a bad argument.
#[cold]
pub fn refuse(group: &Group, core: &Core) {
    if let Ok(id) = group.id_at(core) {
        forming::refuse(core, id, &Error::InvalidArgument { reason: "" });
    }
}

/// Something of one core's that has been started.
#[derive(Debug)]
pub enum Started {
    /// A send.
    Send(Request),
    /// A receive.
    Receive(Request),
    /// A collective.
    Collective(Operation<u8>),
}

/// [`Core::wait_any`] for a mixture, in which each has its index with it.
pub fn wait_any<'a>(
    core: &mut Core,
    started: impl Iterator<Item = (usize, &'a Started)> + Clone,
) -> Result<usize> {
    let awaits = |engine: &Engine, started: &Started| match started {
        Started::Send(request) | Started::Receive(request) => {
            nonblocking::awaits(engine, core.worker_cell(), request)
        }
        Started::Collective(operation) => operation
            .running()
            .map_or(Awaits::Nothing, |task| engine.awaits(request::Request::Collective(task))),
    };
    core.enter(|worker| nonblocking::wait_any(worker, core.waiting(), started, awaits))
}

/// Makes a group without a word to its other members, who each do the same before any uses it.
pub fn labelled_group(core: &mut Core, members: &[Rank], label: u64) -> Result<Group> {
    forming::labelled(core, members, label)
}

/// [`Context::call`] without its allocation: `then` gets `number` with the reply.
pub fn call(
    context: &mut Context<'_>,
    target: (PeerId, Procedure),
    request: Buffer,
    timeout: Option<Duration>,
    (then, number): (Standing, u64),
) -> rpc::Started {
    context.start(target, request, timeout, Callback::Standing(then, number))
}

/// Undoes [`Core::while_waiting`].
pub fn remove_hook(core: &mut Core) {
    drop(core.enter(|worker| worker.hook.take()));
}

/// The error of a call that has failed outside the engine.
pub fn call_error(failure: Failure, may_have_run: bool) -> Error {
    failure.error(may_have_run, None)
}

/// A peer's slot has as many bits as a rank. The rest last for 10^12 connections.
const SLOT_BITS: u32 = 24;

/// A peer as a number, which is never 0.
#[inline]
pub fn peer_to_bits(peer: PeerId) -> u64 {
    peer.serial << SLOT_BITS | u64::from(peer.slot)
}

/// A number that stands for no peer gives one whose connection has ended.
#[inline]
pub fn peer_from_bits(bits: u64) -> PeerId {
    PeerId { slot: (bits % (1 << SLOT_BITS)) as u32, serial: bits >> SLOT_BITS }
}
