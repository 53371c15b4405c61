//! Ending what has been started: messages and collectives alike.

use std::mem::MaybeUninit;

use spinwire::{Error, Operation, Request, Waitable};

use crate::arguments::{array, out};
use crate::core::{enter, spinwire_core};
use crate::error::{Fault, spinwire_result};
use crate::messages::{Report, spinwire_status};

/// A send, receive or collective that has been started. It goes on while its thread does other
/// things, until spinwire_wait() or spinwire_cancel() releases it. Errors come from those. A
/// collective with an op from spinwire_op_new() goes on only within operations on its core.
pub type spinwire_request = u64;

/// What a request's number stands for.
pub(crate) enum Started {
    Send(Request),
    Receive(Request),
    Collective(Operation<u8>),
}

impl Started {
    #[inline]
    fn waitable(&self) -> &dyn Waitable {
        match self {
            Started::Send(request) | Started::Receive(request) => request,
            Started::Collective(operation) => operation,
        }
    }
}

/// Waits for a request to end, releases it, and returns how it ended. After SPINWIRE_ERR_TIMED_OUT
/// it is not released, and goes on. A collective has no status.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_wait(
    core: Option<&spinwire_core>,
    request: spinwire_request,
    status: Option<&mut MaybeUninit<spinwire_status>>,
) -> spinwire_result {
    let (handle, report) = (core, Report::to(status));
    enter(core, |core, kept| {
        if handle.and_then(spinwire_core::timeout).is_some() {
            let started = [Some(kept.requests.get(request)?.waitable())];
            // Any other error comes again below, and then ends the request.
            if core.wait_any_of(started) == Err(Error::TimedOut) {
                return Err(Error::TimedOut.into());
            }
        }
        match kept.requests.take(request)? {
            Started::Send(request) | Started::Receive(request) => {
                report.of(core.wait(request).result)
            }
            Started::Collective(mut operation) => Ok(operation.wait(core).map(drop)?),
        }
    })
}

/// Returns SPINWIRE_OK if spinwire_wait() would return at once, and otherwise SPINWIRE_AGAIN, after
/// polling once. It does not release the request.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_test(
    core: Option<&spinwire_core>,
    request: spinwire_request,
) -> spinwire_result {
    enter(core, |core, kept| {
        let has_ended = match kept.requests.get(request)? {
            Started::Send(request) | Started::Receive(request) => core.test(request),
            Started::Collective(operation) => operation.test(core),
        };
        has_ended.then_some(()).ok_or(Fault::Again)
    })
}

/// Waits until one of the requests has ended, and gives the lowest such index. It releases none.
/// Those that are 0 are passed over.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_wait_any(
    core: Option<&spinwire_core>,
    requests: *const spinwire_request,
    count: usize,
    index: Option<&mut MaybeUninit<usize>>,
) -> spinwire_result {
    let index = out(index, "index");
    enter(core, |core, kept| {
        // SAFETY: it is the caller's array for the length of the call.
        let (index, requests) = (index?, unsafe { array(requests, count, "requests") }?);
        let listed =
            requests.iter().map(|&request| (request != 0).then(|| kept.requests.get(request)));
        listed.clone().flatten().try_for_each(|started| started.map(drop))?;
        *index = core.wait_any_of(listed.map(|started| Some(started?.ok()?.waitable())))?;
        Ok(())
    })
}

/// Ends a send or receive now, and releases it. Returns SPINWIRE_ERR_CANCELLED, or else how it had
/// already ended. If a local peer has been stopped while it writes to the buffer, this waits for
/// it.
///
/// The bytes of a send of 8 to 64 KiB leave before it is matched, so this first hears from its peer
/// whether it was too late. With no answer for a second, it returns SPINWIRE_ERR_IN_DOUBT.
///
/// A collective cannot be cancelled: revoke its group, and wait.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_cancel(
    core: Option<&spinwire_core>,
    request: spinwire_request,
    status: Option<&mut MaybeUninit<spinwire_status>>,
) -> spinwire_result {
    let report = Report::to(status);
    enter(core, |core, kept| {
        if !matches!(kept.requests.get(request)?, Started::Collective(_))
            && let Started::Send(request) | Started::Receive(request) =
                kept.requests.take(request)?
        {
            return report.of(core.cancel(request).result);
        }
        let reason = "a collective cannot be cancelled: revoke its group, and wait for it";
        Err(spinwire_result::SPINWIRE_ERR_ARGUMENT.because(reason))
    })
}
