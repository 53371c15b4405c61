//! Non-blocking operations, as the program holds them.

use std::fmt;
use std::marker::PhantomData;
use std::rc::{Rc, Weak};

use super::worker_cell::WorkerCell;
use crate::error::Result;
use crate::memory::{Buffer, Memory, SharedBuffer};
use crate::names::Status;
use crate::progress::request::{self, Dropped};
use crate::protocol::tagged::RequestId;

/// What a non-blocking operation sends from: a [`Buffer`], a [`SharedBuffer`], or a `Vec<Buffer>`
/// as a gather list.
pub trait Payload: Sealed {}

/// What a non-blocking operation receives into: a [`Buffer`], or a `Vec<Buffer>` as a scatter list.
///
/// ```compile_fail
/// let mut core = spinwire::Core::open(spinwire::Config::default()).unwrap();
/// let _ = core.irecv(core.rank(), spinwire::Tag(0), spinwire::SharedBuffer::default());
/// ```
pub trait PayloadMut: Payload {}

impl Payload for Buffer {}
impl Payload for SharedBuffer {}
impl Payload for Vec<Buffer> {}
impl PayloadMut for Buffer {}
impl PayloadMut for Vec<Buffer> {}

/// Generic code elsewhere could call the methods of [`Sealed`], and so make shared bytes
/// writable, if it did not need one of these.
pub struct Private(pub(super) ());

/// Public only in name, so that [`Payload`] can grow and cannot be implemented elsewhere.
pub trait Sealed: Sized {
    #[doc(hidden)]
    fn into_memory(self, _: Private) -> Memory;
    #[doc(hidden)]
    fn take_from(memory: &mut Memory) -> Self;
}

impl Sealed for Buffer {
    #[inline(always)]
    fn into_memory(self, _: Private) -> Memory {
        Memory::One(self)
    }

    #[inline(always)]
    fn take_from(memory: &mut Memory) -> Self {
        memory.take_buffer()
    }
}

impl Sealed for SharedBuffer {
    fn into_memory(self, _: Private) -> Memory {
        Memory::One(self.unwrap_to_read())
    }

    fn take_from(memory: &mut Memory) -> Self {
        SharedBuffer::rewrap(memory.take_buffer())
    }
}

impl Sealed for Vec<Buffer> {
    fn into_memory(self, _: Private) -> Memory {
        Memory::List(self)
    }

    fn take_from(memory: &mut Memory) -> Self {
        if let Memory::List(buffers) = std::mem::take(memory) { buffers } else { Vec::new() }
    }
}

// Only the engine can name it, for requests whose type is kept elsewhere.
#[doc(hidden)]
impl Payload for Memory {}

impl Sealed for Memory {
    #[inline(always)]
    fn into_memory(self, _: Private) -> Memory {
        self
    }

    #[inline(always)]
    fn take_from(memory: &mut Memory) -> Self {
        std::mem::take(memory)
    }
}

/// How a request ended. The buffer comes back whether it succeeded or not.
#[derive(Debug)]
#[must_use = "the request may have failed"]
#[non_exhaustive]
pub struct Completion<B = Buffer> {
    /// The message, or why there is none.
    pub result: Result<Status>,
    /// The buffer, at its full length. A receive has written the first [`Status::len`] bytes. It is
    /// empty only after [`Error::Abandoned`](crate::Error::Abandoned), if a local peer that was
    /// stopped may still write to it, and when thousands of requests in a row have been refused with
    /// [`Error::OutOfMemory`](crate::Error::OutOfMemory) and not waited for.
    pub buffer: B,
}

impl<B> Completion<B> {
    /// The status and the buffer, or the error alone.
    #[inline(always)]
    pub fn into_result(self) -> Result<(Status, B)> {
        Ok((self.result?, self.buffer))
    }
}

/// A send or receive that was started, to be ended by [`Core::wait`](crate::Core::wait) or
/// [`Core::cancel`](crate::Core::cancel).
///
/// Only the core that started a request can end it. Another drops it, and reports the mistake.
///
/// Dropping a send lets it go on, and a failure then shows at the next flush or close. Dropping a
/// receive cancels it, and drops its message if it already has one.
#[must_use = "a request holds its buffer and its result"]
pub struct Request<B = Buffer>(pub(super) Handle, pub(super) PhantomData<B>);

impl<B> fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").finish_non_exhaustive()
    }
}

/// The right to collect a request from one core.
pub(super) struct Handle {
    id: RequestId,
    worker_cell: Weak<WorkerCell>,
}

impl Handle {
    #[inline]
    pub fn new(id: RequestId, worker_cell: &Rc<WorkerCell>) -> Handle {
        Handle { id, worker_cell: Rc::downgrade(worker_cell) }
    }

    /// The request's id, if it belongs to this core.
    #[inline]
    pub fn id_at(&self, worker_cell: &Rc<WorkerCell>) -> Option<RequestId> {
        std::ptr::eq(self.worker_cell.as_ptr(), Rc::as_ptr(worker_cell)).then_some(self.id)
    }

    /// Like [`Handle::id_at`], and the caller takes on collecting the request.
    #[inline(always)]
    pub fn into_id(mut self, worker_cell: &Rc<WorkerCell>) -> Option<RequestId> {
        let id = self.id_at(worker_cell)?;
        let worker_cell = std::mem::take(&mut self.worker_cell);
        std::mem::forget(self);
        drop(worker_cell);
        Some(id)
    }
}

impl Drop for Handle {
    #[inline]
    fn drop(&mut self) {
        WorkerCell::release(
            &self.worker_cell,
            Dropped::Request(request::Request::Message(self.id)),
        );
    }
}
