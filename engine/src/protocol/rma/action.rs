//! What a one-sided operation does, and the checks that its caller and its target both make.

use std::ptr::NonNull;

use crate::error::AccessFault;
use crate::memory::copy_racing;
use crate::names::Rights;
use crate::reduction::Update;
use crate::wire::rma::Shape;

#[derive(Clone, Copy)]
pub(crate) enum Action {
    Put,
    Get,
    Accumulate(Update),
    /// An atomic on one value, which gives the old one. It has no bytes.
    Fetch {
        update: Update,
        operand: u64,
        expected: u64,
    },
}

impl Action {
    pub fn name(self) -> &'static str {
        match self {
            Action::Put => "a put",
            Action::Get => "a get",
            Action::Accumulate(_) => "an accumulate",
            Action::Fetch { .. } => "an atomic",
        }
    }

    /// The right that it needs, the bytes that it touches if it has `len`, and their alignment.
    #[inline(always)]
    pub fn needs(self, len: usize) -> (Rights, usize, usize) {
        match self {
            Action::Put => (Rights::WRITE, len, 1),
            Action::Get => (Rights::READ, len, 1),
            Action::Accumulate(update) => (Rights::ATOMIC, len, update.width()),
            Action::Fetch { update, .. } => (Rights::ATOMIC, update.width(), update.width()),
        }
    }

    #[inline(always)]
    pub fn check(self, shape: Shape, offset: usize, len: usize) -> Result<(), AccessFault> {
        let (right, len, width) = self.needs(len);
        if !shape.rights.contains(right) {
            Err(AccessFault::NotAllowed)
        } else if offset > shape.len || len > shape.len - offset {
            Err(AccessFault::OutOfBounds)
        } else if (offset.wrapping_add(shape.skew.into()) | len) & (width - 1) != 0 && len > 0 {
            Err(AccessFault::Misaligned)
        } else {
            Ok(())
        }
    }

    /// Does it, and returns an atomic's old value.
    ///
    /// # Safety
    ///
    /// `place` is in exposed memory, and has passed [`Action::check`]. `bytes` may be read, and for a
    /// get written.
    #[inline(always)]
    pub unsafe fn perform(self, place: *mut u8, bytes: NonNull<[u8]>) -> u64 {
        let (own, len) = (bytes.cast::<u8>().as_ptr(), bytes.len());
        // SAFETY: the caller vouches for both.
        unsafe {
            match self {
                Action::Put => copy_racing(own, place, len),
                Action::Get => copy_racing(place, own, len),
                Action::Accumulate(update) => update.apply_all(place, bytes.as_ref()),
                Action::Fetch { update, operand, expected } => {
                    return update.apply(place, operand, expected);
                }
            }
        }
        0
    }
}
