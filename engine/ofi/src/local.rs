//! The program's own memory: its buffers, and its places for answers.

use std::ffi::c_char;
use std::ptr::NonNull;

use crate::abi::iovec;
use crate::error::{Outcome, require};
use crate::info::IOV_LIMIT;

type Bytes = NonNull<[u8]>;

/// # Safety
///
/// Unless `count` is 0, so many lie at `start` for as long as the slice is used.
#[inline(always)]
pub unsafe fn slice<'a, T>(start: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller vouches for that.
    if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, count) } }
}

/// Copies as much as there is `room` for, and leaves the whole length there.
///
/// # Safety
///
/// `to` has that room.
pub unsafe fn copy_out(bytes: &[u8], to: *mut u8, room: &mut usize) {
    // SAFETY: the caller vouches for that.
    unsafe { to.copy_from(bytes.as_ptr(), bytes.len().min(std::mem::replace(room, bytes.len()))) };
}

/// Copies as much as there is `room` for with a zero after it, and returns how much that is.
///
/// # Safety
///
/// `to` has that room.
pub unsafe fn copy_text(text: &[u8], to: *mut c_char, room: usize) -> usize {
    let Some(len) = room.checked_sub(1).map(|most| most.min(text.len())) else { return 0 };
    // SAFETY: the caller vouches for that.
    unsafe {
        to.copy_from(text.as_ptr().cast(), len);
        to.add(len).write(0);
    }
    len + 1
}

/// The buffers of one transfer.
#[derive(Clone, Copy)]
pub struct Pieces<'a>(&'a [iovec]);

impl<'a> Pieces<'a> {
    /// # Safety
    ///
    /// Their bytes are the provider's to read, or for a receive or a read to write, until the transfer has
    /// completed or its endpoint has closed.
    #[inline(always)]
    pub unsafe fn new(pieces: &'a [iovec]) -> Outcome<Pieces<'a>> {
        let is_sound = |piece: &iovec| {
            piece.iov_len == 0 || (!piece.iov_base.is_null() && piece.iov_len < 1 << 60)
        };
        require(pieces.len() <= IOV_LIMIT && pieces.iter().all(is_sound), libc::EINVAL)
            .map(|()| Pieces(pieces))
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.0.iter().map(|piece| piece.iov_len).sum()
    }

    /// The bytes, if they are in one piece.
    #[inline(always)]
    pub fn whole(self) -> Option<NonNull<[u8]>> {
        match self.0 {
            [] => Some(NonNull::from(&mut [][..])),
            [piece] => Some(bytes_of(piece)),
            _ => None,
        }
    }

    /// A copy of them all.
    pub fn gather(self) -> Outcome<Vec<u8>> {
        let mut copy = Vec::new();
        copy.try_reserve_exact(self.len()).or(Err(libc::ENOMEM))?;
        // SAFETY: `new` was promised that they may be read.
        self.0.iter().for_each(|piece| copy.extend_from_slice(unsafe { bytes_of(piece).as_ref() }));
        Ok(copy)
    }

    /// Where a transfer is to write, and what then has to pass that on to several pieces.
    #[inline(always)]
    pub fn sink(self) -> Outcome<(Bytes, Option<Box<Scatter>>)> {
        if let Some(whole) = self.whole() {
            return Ok((whole, None));
        }
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(self.len()).or(Err(libc::ENOMEM))?;
        bytes.resize(self.len(), 0);
        let mut scatter = Box::new(Scatter { bytes, pieces: self.0.to_vec() });
        Ok((scatter.bytes.as_mut_slice().into(), Some(scatter)))
    }
}

#[inline(always)]
fn bytes_of(piece: &iovec) -> NonNull<[u8]> {
    NonNull::slice_from_raw_parts(
        NonNull::new(piece.iov_base.cast()).unwrap_or(NonNull::dangling()),
        piece.iov_len,
    )
}

pub struct Scatter {
    bytes: Vec<u8>,
    pieces: Vec<iovec>,
}

impl Scatter {
    /// Passes on the first `len` bytes, once the transfer has ended.
    pub fn finish(&self, len: usize) {
        let mut rest = &self.bytes[..len.min(self.bytes.len())];
        for piece in self.pieces.iter().map(bytes_of) {
            let now;
            (now, rest) = rest.split_at(rest.len().min(piece.len()));
            // SAFETY: `Pieces::new` was promised that they may be written, and there is no completion yet.
            unsafe { piece.cast::<u8>().as_ptr().copy_from(now.as_ptr(), now.len()) };
        }
    }
}
