//! Results as C sees them, and each thread's last error.

use std::borrow::Cow;
use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use spinwire::rma::AccessFault;
use spinwire::rpc::Failure;
use spinwire::{Error, Rank};

use self::spinwire_result::*;
use crate::arguments::c_text;
use crate::messages::SPINWIRE_ANY_RANK;

/// How an operation ended. Later releases may add errors.
#[repr(i32)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum spinwire_result {
    /// It did what was asked.
    SPINWIRE_OK = 0,
    /// There is no message, value or room for now. This is no error, and has no message.
    SPINWIRE_AGAIN = 1,
    /// A pointer is NULL, or an argument makes no sense.
    SPINWIRE_ERR_ARGUMENT = 2,
    /// The request, group or call has ended, or is another core's.
    SPINWIRE_ERR_STALE = 3,
    /// The core is another thread's, or another thread is using this end of a ring.
    SPINWIRE_ERR_WRONG_THREAD = 4,
    /// A callback may not use this function.
    SPINWIRE_ERR_IN_CALLBACK = 5,
    /// A setting is unknown, or has a value that cannot be used.
    SPINWIRE_ERR_SETTING = 6,
    /// The job could not be formed, or a fabric could not be opened.
    SPINWIRE_ERR_SETUP = 7,
    /// Memory has run out, or the core holds too many requests.
    SPINWIRE_ERR_NO_MEMORY = 8,
    /// The core's time-out has passed.
    SPINWIRE_ERR_TIMED_OUT = 9,
    /// It was cancelled before it finished.
    SPINWIRE_ERR_CANCELLED = 10,
    /// The message was longer than the buffer, which holds its beginning.
    SPINWIRE_ERR_TRUNCATED = 11,
    /// One end gave up on a long message or call midway.
    SPINWIRE_ERR_ABORTED = 12,
    /// The wait could never end: no sender is left, or it is held up by its earlier messages.
    SPINWIRE_ERR_DEADLOCK = 13,
    /// The peer, the connection or the ring's other end has closed.
    SPINWIRE_ERR_CLOSED = 14,
    /// The peer crashed or fell silent.
    SPINWIRE_ERR_PEER_LOST = 15,
    /// Contact with the rank or the service was never made.
    SPINWIRE_ERR_UNREACHABLE = 16,
    /// A send that had returned is not known to have arrived.
    SPINWIRE_ERR_UNDELIVERED = 17,
    /// Members of a group disagree on a collective. The group is revoked.
    SPINWIRE_ERR_MISMATCH = 18,
    /// A member died, left or gave up. spinwire_group_shrink() makes a group of the rest.
    SPINWIRE_ERR_REVOKED = 19,
    /// The peer has no such procedure.
    SPINWIRE_ERR_NO_PROCEDURE = 20,
    /// The request or the reply is longer than its receiver ever takes.
    SPINWIRE_ERR_TOO_LARGE = 21,
    /// The peer has no room for the call now.
    SPINWIRE_ERR_OVERLOADED = 22,
    /// The service takes no more calls.
    SPINWIRE_ERR_DRAINING = 23,
    /// The handler failed the call, or gave no answer.
    SPINWIRE_ERR_HANDLER = 24,
    /// A fault in the library. Close the core.
    SPINWIRE_ERR_INTERNAL = 25,
    /// A started send was given up after its bytes had left, and may still be received.
    SPINWIRE_ERR_IN_DOUBT = 26,
    /// A message's length is no whole number of elements, so its sender has used another type.
    SPINWIRE_ERR_PARTIAL_ELEMENT = 27,
    /// The key is wrong or another core's, or its region has been revoked.
    SPINWIRE_ERR_KEY = 28,
    /// A one-sided operation does not lie within its region.
    SPINWIRE_ERR_OUT_OF_BOUNDS = 29,
    /// An atomic's address is no multiple of its size.
    SPINWIRE_ERR_MISALIGNED = 30,
    /// The region was exposed without the right that the operation needs.
    SPINWIRE_ERR_NOT_ALLOWED = 31,
}

/// Why an operation fails. It is put into words only when someone asks.
pub(crate) enum Fault {
    Again,
    Engine(Error),
    Null(&'static str),
    Own(spinwire_result, Cow<'static, str>),
}

pub(crate) type Outcome<T = ()> = Result<T, Fault>;

impl From<Error> for Fault {
    fn from(error: Error) -> Fault {
        Fault::Engine(error)
    }
}

impl spinwire_result {
    pub(crate) const fn because(self, reason: &'static str) -> Fault {
        Fault::Own(self, Cow::Borrowed(reason))
    }
}

impl Fault {
    pub fn result(&self) -> spinwire_result {
        match self {
            Fault::Again => SPINWIRE_AGAIN,
            Fault::Engine(error) => of_error(error),
            Fault::Null(_) => SPINWIRE_ERR_ARGUMENT,
            Fault::Own(result, _) => *result,
        }
    }

    fn message(&self) -> CString {
        match self {
            Fault::Again => CString::default(),
            Fault::Engine(error) => c_text(error),
            Fault::Null(name) => c_text(format_args!("`{name}` is NULL")),
            Fault::Own(_, reason) => c_text(reason),
        }
    }
}

fn of_error(error: &Error) -> spinwire_result {
    match error {
        Error::InvalidRank { .. } | Error::InvalidArgument { .. } => SPINWIRE_ERR_ARGUMENT,
        Error::Truncated { .. } => SPINWIRE_ERR_TRUNCATED,
        Error::PartialElement { .. } => SPINWIRE_ERR_PARTIAL_ELEMENT,
        Error::TimedOut => SPINWIRE_ERR_TIMED_OUT,
        Error::Cancelled => SPINWIRE_ERR_CANCELLED,
        Error::Abandoned { .. } | Error::Aborted { .. } => SPINWIRE_ERR_ABORTED,
        Error::InDoubt { .. } => SPINWIRE_ERR_IN_DOUBT,
        Error::PeerLeft { .. } => SPINWIRE_ERR_CLOSED,
        Error::PeerLost { .. } => SPINWIRE_ERR_PEER_LOST,
        Error::Unreachable { .. } | Error::Connect { .. } => SPINWIRE_ERR_UNREACHABLE,
        Error::NoSender | Error::Stalled { .. } => SPINWIRE_ERR_DEADLOCK,
        Error::Undelivered { .. } => SPINWIRE_ERR_UNDELIVERED,
        Error::Mismatch { .. } => SPINWIRE_ERR_MISMATCH,
        Error::Revoked { .. } => SPINWIRE_ERR_REVOKED,
        Error::Call { failure, .. } => of_failure(*failure),
        Error::Access { fault, .. } => match fault {
            AccessFault::UnknownKey => SPINWIRE_ERR_KEY,
            AccessFault::OutOfBounds => SPINWIRE_ERR_OUT_OF_BOUNDS,
            AccessFault::Misaligned => SPINWIRE_ERR_MISALIGNED,
            AccessFault::NotAllowed => SPINWIRE_ERR_NOT_ALLOWED,
            _ => SPINWIRE_ERR_CLOSED,
        },
        Error::OutOfMemory { .. } | Error::TooManyRequests { .. } => SPINWIRE_ERR_NO_MEMORY,
        Error::Setting { .. } => SPINWIRE_ERR_SETTING,
        Error::Setup { .. } => SPINWIRE_ERR_SETUP,
        _ => SPINWIRE_ERR_INTERNAL,
    }
}

fn of_failure(failure: Failure) -> spinwire_result {
    match failure {
        Failure::UnknownClass | Failure::UnknownVersion | Failure::UnknownMethod => {
            SPINWIRE_ERR_NO_PROCEDURE
        }
        Failure::TooLarge => SPINWIRE_ERR_TOO_LARGE,
        Failure::Overloaded => SPINWIRE_ERR_OVERLOADED,
        Failure::Draining => SPINWIRE_ERR_DRAINING,
        Failure::Aborted => SPINWIRE_ERR_ABORTED,
        Failure::TimedOut => SPINWIRE_ERR_TIMED_OUT,
        Failure::Cancelled => SPINWIRE_ERR_CANCELLED,
        Failure::Disconnected => SPINWIRE_ERR_CLOSED,
        Failure::OutOfBounds => SPINWIRE_ERR_OUT_OF_BOUNDS,
        _ => SPINWIRE_ERR_HANDLER,
    }
}

thread_local! {
    /// With its message, once that has been asked for.
    static LAST: RefCell<Option<(Fault, Option<CString>)>> = const { RefCell::new(None) };
}

/// Makes it this thread's last error.
#[cold]
fn record(fault: Fault) -> spinwire_result {
    let result = fault.result();
    // A thread that is ending has nowhere to keep it.
    let _ = LAST.try_with(|last| last.replace(Some((fault, None))));
    result
}

/// Makes it the last error only for the length of `tell`, since the operation that is running has
/// not failed.
pub(crate) fn with_error(error: Error, tell: impl FnOnce(spinwire_result)) {
    let earlier = LAST.try_with(RefCell::take).ok().flatten();
    tell(record(error.into()));
    let _ = LAST.try_with(|last| last.replace(earlier));
}

/// The body of every function that can fail.
#[inline(always)]
pub(crate) fn boundary(call: impl FnOnce() -> Outcome) -> spinwire_result {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(())) => SPINWIRE_OK,
        Ok(Err(Fault::Again)) => SPINWIRE_AGAIN,
        Ok(Err(fault)) => record(fault),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
            record(Fault::Own(SPINWIRE_ERR_INTERNAL, format!("internal error: {text}").into()))
        }
    }
}

fn last_fault<T>(read: impl FnOnce(&Fault) -> Option<T>) -> Option<T> {
    LAST.try_with(|last| read(&last.borrow().as_ref()?.0)).ok().flatten()
}

fn of_last<T>(read: impl FnOnce(&Error) -> Option<T>) -> Option<T> {
    last_fault(|fault| if let Fault::Engine(error) = fault { read(error) } else { None })
}

/// Why the last operation of this thread's that failed did so. Never NULL, and valid until another
/// fails.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_error_message() -> *const c_char {
    let kept = LAST.try_with(|last| {
        let mut last = last.borrow_mut();
        last.as_mut().map(|(fault, text)| text.get_or_insert_with(|| fault.message()).as_ptr())
    });
    kept.ok().flatten().unwrap_or(c"no error is on record for this thread".as_ptr())
}

/// The other rank that this thread's last error is about, or else SPINWIRE_ANY_RANK.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_error_rank() -> u32 {
    let rank = of_last(|error| match *error {
        Error::Truncated { rank, .. }
        | Error::PartialElement { rank, .. }
        | Error::Abandoned { rank, .. }
        | Error::InDoubt { rank, .. }
        | Error::Aborted { rank, .. }
        | Error::PeerLeft { rank, .. }
        | Error::PeerLost { rank, .. }
        | Error::Unreachable { rank, .. }
        | Error::Stalled { rank, .. }
        | Error::Undelivered { rank, .. }
        | Error::Revoked { rank, .. } => Some(rank),
        _ => None,
    });
    rank.map_or(SPINWIRE_ANY_RANK, |Rank(rank)| rank)
}

/// After an error of spinwire_call(), spinwire_notify() or a started call: whether the peer may
/// have run it. If not, it is safe to make it again.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_error_may_have_run() -> bool {
    let may_have = last_fault(|fault| match fault {
        Fault::Engine(Error::Call { may_have_run, .. }) => Some(*may_have_run),
        _ => Some(matches!(fault.result(), SPINWIRE_ERR_INTERNAL | SPINWIRE_ERR_TRUNCATED)),
    });
    may_have.unwrap_or(true)
}

/// After SPINWIRE_ERR_HANDLER, the code that the handler gave spinwire_fail(), or else 0.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_error_handler_code() -> u64 {
    let code = of_last(|error| match *error {
        Error::Call { failure: Failure::Code(code), .. } => Some(code),
        _ => None,
    });
    code.unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error_with_its_text() {
        assert!(boundary(|| panic!("slot {}\0", 1 + 1)) == SPINWIRE_ERR_INTERNAL);
        // SAFETY: it is a C string until the next operation fails.
        let message = unsafe { std::ffi::CStr::from_ptr(spinwire_error_message()) };
        assert_eq!(message, c"internal error: slot 2\\u{0}");
    }
}
