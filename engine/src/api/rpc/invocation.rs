//! A call that owns its memory, and how it ended.

use std::fmt;
use std::time::Duration;

use crate::error::Result;
use crate::memory::{Buffer, Memory, SharedBuffer};
use crate::protocol::rpc::{CallMemory, Offered, Procedure};

/// A call with its buffers, for [`Core::invoke`](crate::Core::invoke), a [`Client`](super::Client) or
/// an [`AsyncCore`](crate::asynchronous::AsyncCore). Nothing long is copied, and the buffers come back
/// in its [`Answer`].
///
/// ```
/// use spinwire::rpc::{Bytes, Call, Invocation, Procedure};
/// use spinwire::{Buffer, Config, Rank};
///
/// const ECHO: Procedure = Procedure::new(1, 1, 0);
/// spinwire::run(Config::default().cores(2), |core| {
///     core.register(ECHO, |request: Bytes, call: Call| call.reply(&request))?;
///     let other = core.peer(Rank(1 - core.rank().0))?;
///     let pieces = vec![b"head, ".to_vec().into(), b"body".to_vec().into()];
///     let call = Invocation::vectored(ECHO, pieces).reply_into(Buffer::zeroed(64)?);
///     let answer = core.invoke(other, call).wait(core);
///     assert_eq!((&*answer.buffer, answer.pieces.len()), (&b"head, body"[..], 2));
///     core.barrier()
/// })?;
/// # Ok::<(), spinwire::Error>(())
/// ```
#[must_use = "it does nothing until it is invoked"]
pub struct Invocation {
    pub(in crate::api) memory: CallMemory,
    pub(in crate::api) options: Options,
}

#[derive(Clone, Copy)]
pub(in crate::api) struct Options {
    pub procedure: Procedure,
    pub timeout: Option<Duration>,
    pub shard_by: Option<u64>,
    pub is_idempotent: bool,
    pub shared: Shared,
}

/// Which of a call's buffers are shared, and so must never be handed out to be written.
#[derive(Clone, Copy, Default)]
pub(in crate::api) struct Shared {
    request: bool,
    bulk: bool,
}

impl Invocation {
    fn of(procedure: Procedure, memory: CallMemory) -> Invocation {
        let (timeout, shard_by, is_idempotent, shared) = Default::default();
        Invocation {
            memory,
            options: Options { procedure, timeout, shard_by, is_idempotent, shared },
        }
    }

    /// A request in one buffer. The reply replaces it there, if that is a vector or long enough.
    pub fn new(procedure: Procedure, request: impl Into<Buffer>) -> Invocation {
        Invocation::of(procedure, CallMemory::in_place(Memory::of(request.into())))
    }

    /// A request that is gathered from pieces. The handler gets it whole.
    pub fn vectored(procedure: Procedure, pieces: Vec<Buffer>) -> Invocation {
        Invocation::of(
            procedure,
            CallMemory { request: Memory::List(pieces), ..CallMemory::default() },
        )
    }

    /// A request in bytes that the program keeps.
    pub fn shared(procedure: Procedure, request: SharedBuffer) -> Invocation {
        let request = Memory::One(request.unwrap_to_read());
        let mut call = Invocation::of(procedure, CallMemory { request, ..CallMemory::default() });
        call.options.shared.request = true;
        call
    }

    /// Has the reply land in `buffer`, which is cut to its length. One that is longer than that fails
    /// with [`Failure::TooLarge`](super::Failure::TooLarge), and `SPINWIRE_CALL_MEMORY` does not apply.
    pub fn reply_into(mut self, buffer: impl Into<Buffer>) -> Invocation {
        (self.memory.reply, self.memory.reuses_request) = (Memory::One(buffer.into()), false);
        self
    }

    /// Offers the handler `bulk` to [read](super::Context::read_bulk), in place of any other bulk.
    pub fn readable(self, bulk: impl Into<Buffer>) -> Invocation {
        self.offering(Offered { buffer: bulk.into(), is_writable: false }, false)
    }

    /// The same for bytes that the program keeps.
    pub fn readable_shared(self, bulk: SharedBuffer) -> Invocation {
        self.offering(Offered { buffer: bulk.unwrap_to_read(), is_writable: false }, true)
    }

    /// Offers the handler `bulk` to [write](super::Context::write_bulk), in place of any other bulk.
    pub fn writable(self, bulk: impl Into<Buffer>) -> Invocation {
        self.offering(Offered { buffer: bulk.into(), is_writable: true }, false)
    }

    fn offering(mut self, bulk: Offered, is_shared: bool) -> Invocation {
        (self.memory.bulk, self.options.shared.bulk) = (Some(bulk), is_shared);
        self
    }

    /// Gives up so long after it is invoked, unless another deadline comes first.
    pub fn timeout(mut self, timeout: Duration) -> Invocation {
        self.options.timeout = Some(timeout);
        self
    }

    /// Has a [`Client`](super::Client) call the [shard](super::Shard) that owns this number.
    pub fn shard_by(mut self, number: u64) -> Invocation {
        self.options.shard_by = Some(number);
        self
    }

    /// Says that running it twice does no harm. A [`Client`](super::Client) then makes it again after a
    /// lost connection, even if it may have run. The reply does not replace the request.
    pub fn idempotent(mut self) -> Invocation {
        (self.options.is_idempotent, self.memory.reuses_request) = (true, false);
        self
    }
}

impl fmt::Debug for Invocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Invocation")
            .field("procedure", &self.options.procedure)
            .finish_non_exhaustive()
    }
}

/// How a call ended, with its buffers. Those that it did not have, or that were shared, are empty. So are
/// all after dozens of calls in a row have been refused with
/// [`Error::OutOfMemory`](crate::Error::OutOfMemory) and not waited for.
#[derive(Debug)]
#[must_use = "the call may have failed"]
#[non_exhaustive]
pub struct Answer {
    /// Why there is no reply, if there is none.
    pub result: Result<()>,
    /// The reply, as a rule in the request's buffer, which [`Buffer::resize`] makes long again. If the call
    /// never ran, the request is still in its own buffer.
    pub buffer: Buffer,
    /// The request's buffer, if the reply is in another.
    pub request: Buffer,
    /// The pieces of a vectored request.
    pub pieces: Vec<Buffer>,
    /// The memory that the handler was offered.
    pub bulk: Buffer,
}

impl Answer {
    #[inline]
    pub(in crate::api) fn new(
        result: Result<()>,
        mut memory: CallMemory,
        shared: Shared,
    ) -> Answer {
        let buffer = memory.take_buffer(result.is_ok());
        let (request, pieces) = match memory.request {
            Memory::List(pieces) => (Buffer::default(), pieces),
            Memory::One(buffer) if !shared.request => (buffer, Vec::new()),
            Memory::Vector(bytes) => (bytes.into(), Vec::new()),
            _ => Default::default(),
        };
        let bulk = memory.bulk.filter(|_| !shared.bulk).map(|bulk| bulk.buffer).unwrap_or_default();
        Answer { result, buffer, request, pieces, bulk }
    }

    /// The reply, or the error alone.
    pub fn into_result(self) -> Result<Buffer> {
        self.result.map(|()| self.buffer)
    }
}
