//! The memory of a call that this core makes, and where its reply goes.

use crate::error::{Failure, Result};
use crate::memory::{Buffer, Cursor, Memory};

/// Memory that a call's handler may read, or else write.
pub(crate) struct Offered {
    pub buffer: Buffer,
    pub is_writable: bool,
}

/// Any of it may be borrowed. The engine is done with all of it once the call has ended.
#[derive(Default)]
pub(crate) struct CallMemory {
    pub request: Memory,
    /// If this is empty, the reply gets a vector.
    pub reply: Memory,
    /// The reply takes the request's place instead, if it fits there.
    pub reuses_request: bool,
    pub bulk: Option<Offered>,
    pub reply_len: usize,
}

impl CallMemory {
    /// For a request that its reply replaces.
    #[inline]
    pub fn in_place(request: Memory) -> CallMemory {
        CallMemory { request, reuses_request: true, ..CallMemory::default() }
    }

    /// Makes `reply` ready for `len` bytes. A vector takes at most `longest`.
    pub(super) fn place_reply(&mut self, len: usize, longest: usize) -> Result<()> {
        if matches!(self.reply, Memory::Empty) {
            self.reply = match self.takes_reply(len) {
                true => std::mem::take(&mut self.request),
                false => Memory::Vector(Vec::new()),
            };
        }
        let (room, whose) = match &mut self.reply {
            Memory::Vector(bytes) => {
                bytes.clear();
                (longest, "SPINWIRE_CALL_MEMORY here is")
            }
            given => (given.capacity(), "its buffer holds"),
        };
        if len > room {
            let cause = format!("the reply has {len} bytes, and {whose} {room}");
            return Err(Failure::TooLarge.error(true, Some(cause.into())));
        }
        self.reply_len = len;
        self.reply.prepare(len).ok_or_else(|| Failure::Overloaded.error(true, None))
    }

    fn takes_reply(&self, len: usize) -> bool {
        self.reuses_request
            && matches!(self.request, Memory::Vector(_) | Memory::One(_))
            && len <= self.request.capacity()
    }

    /// Takes the reply of a call that `has_succeeded`, at its length. Otherwise it is the buffer that the
    /// reply would have had.
    pub fn take_buffer(&mut self, has_succeeded: bool) -> Buffer {
        let is_unplaced = matches!(self.reply, Memory::Empty);
        let mut buffer = self.reply.take_buffer();
        if is_unplaced && self.takes_reply(0) {
            buffer = self.request.take_buffer();
        } else if has_succeeded
            && self.takes_reply(self.reply_len)
            && self.request.buffer().is_some()
        {
            // A device was still reading the request when the reply came.
            self.request.write(&mut Cursor::default(), &buffer);
            buffer = self.request.take_buffer();
        }
        if has_succeeded {
            buffer.truncate(self.reply_len);
        }
        buffer
    }
}
