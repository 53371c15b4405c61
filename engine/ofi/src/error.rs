//! The engine's errors as libfabric's numbers, and the boundary that no panic crosses.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};

use spinwire::Error;
use spinwire::rma::AccessFault;

use crate::abi::{FI_ENOKEY, FI_EOTHER, FI_ETRUNC};

/// The error is positive.
pub type Outcome<T = ()> = Result<T, c_int>;

pub fn number_of(error: &Error) -> c_int {
    match error {
        Error::Truncated { .. } => FI_ETRUNC,
        Error::Cancelled => libc::ECANCELED,
        Error::PeerLost { .. } | Error::PeerLeft { .. } => libc::ECONNRESET,
        Error::Unreachable { .. } => libc::EHOSTUNREACH,
        Error::Aborted { .. } => libc::ECONNABORTED,
        Error::OutOfMemory { .. } | Error::TooManyRequests { .. } => libc::ENOMEM,
        Error::Access { fault: AccessFault::UnknownKey, .. } => FI_ENOKEY,
        Error::Access { fault: AccessFault::NotAllowed, .. } => libc::EACCES,
        Error::Access { .. } | Error::InvalidArgument { .. } | Error::Setting { .. } => {
            libc::EINVAL
        }
        _ => libc::EIO,
    }
}

/// MPIs print only the number, so the cause goes to the log.
#[cold]
pub fn logged(error: Error) -> c_int {
    tracing::warn!("{error}");
    number_of(&error)
}

pub fn require(holds: bool, otherwise: c_int) -> Outcome {
    if holds { Ok(()) } else { Err(otherwise) }
}

/// Runs the body of a function that returns a count, or an error below zero.
#[inline(always)]
pub fn counting(body: impl FnOnce() -> Outcome<usize>) -> isize {
    let counted = || body().map_or_else(|error| -(error as isize), |count| count as isize);
    catch_unwind(AssertUnwindSafe(counted)).unwrap_or(-(FI_EOTHER as isize))
}

/// The same for one that returns 0 for success. C reads the result as an `int` or as a `ssize_t`, which
/// come in the same register.
#[inline(always)]
pub fn boundary(body: impl FnOnce() -> Outcome) -> isize {
    counting(|| body().map(|()| 0))
}

/// Stands for any function that the provider lacks. It reads none of its arguments.
pub extern "C" fn unsupported() -> isize {
    -(libc::ENOSYS as isize)
}
