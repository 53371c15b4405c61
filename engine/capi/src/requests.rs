//! Requests: what has been started or prepared, and ending one.

use std::mem::MaybeUninit;
use std::ptr::NonNull;

use spinwire::lowlevel::{self, BorrowedMessage, BorrowedOperation};
use spinwire::rpc::{Answer, Pending};
use spinwire::{Core, Error, Request, Waitable};

use crate::accesses::StartedAccess;
use crate::core::{Kept, enter, spinwire_core};
use crate::data::List;
use crate::error::spinwire_result::{self, SPINWIRE_ERR_ARGUMENT, SPINWIRE_ERR_TRUNCATED};
use crate::error::{Fault, Outcome};
use crate::messages::{Report, spinwire_status};

/// A send, receive, collective, call or one-sided operation that has been started. It goes on while its thread does other
/// things, until spinwire_wait() or spinwire_cancel() releases it. Errors come from those. A
/// collective with an op from spinwire_op_new() goes on only within operations on its core.
///
/// One that was made with SPINWIRE_PREPARE is idle at first, and again wherever another would be
/// released. spinwire_start() runs it, and only spinwire_request_free() releases it.
pub type spinwire_request = u64;

/// Options of a function: 0, or those that it names, joined with `|`.
pub type spinwire_flags = u32;

/// Makes a request that can be started many times, and does not start it. Its buffers are the
/// library's only while it runs.
pub const SPINWIRE_PREPARE: spinwire_flags = 1;
/// A send ends only once a receive has matched it, however short it is.
pub const SPINWIRE_SYNCHRONOUS: spinwire_flags = 2;
/// Polls once, and returns SPINWIRE_AGAIN in place of waiting.
pub const SPINWIRE_NO_WAIT: spinwire_flags = 4;
/// A halo is also exchanged with the diagonal neighbours.
pub const SPINWIRE_CORNERS: spinwire_flags = 8;

/// Which of the `known` flags are set. Any other is an error.
#[inline]
pub(crate) fn options<const N: usize>(
    flags: spinwire_flags,
    known: [spinwire_flags; N],
) -> Outcome<[bool; N]> {
    match known.iter().fold(flags, |rest, flag| rest & !flag) {
        0 => Ok(known.map(|flag| flags & flag != 0)),
        _ => Err(SPINWIRE_ERR_ARGUMENT.because("`flags` has one that this function does not take")),
    }
}

/// A send or receive of bytes.
pub(crate) struct Plain {
    pub request: Request,
    pub is_receive: bool,
}

/// What the number of any other request stands for. These are kept apart since they are much larger.
pub(crate) enum Started {
    Message { message: BorrowedMessage, list: List, is_prepared: bool },
    Collective { operation: BorrowedOperation, is_prepared: bool },
    Call { pending: Pending, reply: NonNull<[u8]> },
    Access(StartedAccess),
}

impl Started {
    fn is_prepared(&self) -> bool {
        matches!(
            self,
            Started::Message { is_prepared: true, .. }
                | Started::Collective { is_prepared: true, .. }
        )
    }
}

/// How a request is ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum By {
    Waiting,
    Cancelling,
}

impl Kept {
    #[inline]
    pub fn waitable(&self, request: spinwire_request) -> Outcome<&dyn Waitable> {
        if let Some(plain) = self.plain.find(request) {
            return Ok(&plain.request);
        }
        Ok(match self.requests.get(request)? {
            Started::Message { message, .. } => message,
            Started::Collective { operation, .. } => operation,
            Started::Call { pending, .. } => pending,
            Started::Access(started) => &started.access,
        })
    }

    /// Ends a request, and releases it unless it is a prepared one.
    #[inline(always)]
    pub fn end(
        &mut self,
        core: &mut Core,
        request: spinwire_request,
        by: By,
        report: Report<'_>,
    ) -> Outcome {
        if self.plain.find(request).is_none() {
            return self.end_other(core, request, by, report);
        }
        let request = self.plain.take(request)?.request;
        report.of(if by == By::Waiting { core.wait(request) } else { core.cancel(request) }.result)
    }

    #[inline(never)]
    fn end_other(
        &mut self,
        core: &mut Core,
        request: spinwire_request,
        by: By,
        report: Report<'_>,
    ) -> Outcome {
        let started = self.requests.get_mut(request)?;
        let outcome = match (&mut *started, by) {
            (Started::Message { message, .. }, _) => {
                let ended =
                    if by == By::Waiting { message.wait(core) } else { message.cancel(core) };
                ended.transpose().map_or(Ok(()), |result| report.of(result))
            }
            (Started::Collective { operation, .. }, By::Waiting) => match operation.wait(core) {
                // It goes on, and still has its buffers.
                Err(error) if lowlevel::is_running(core, operation) => return Err(error.into()),
                ended => ended.map_err(Fault::from),
            },
            (Started::Access(started), _) => match started.end(core, by) {
                Err(error) if lowlevel::is_running(core, &started.access) => {
                    return Err(error.into());
                }
                ended => ended.map_err(Fault::from),
            },
            (Started::Collective { .. }, By::Cancelling) => {
                let reason = "a collective cannot be cancelled: revoke its group, and wait for it";
                return Err(SPINWIRE_ERR_ARGUMENT.because(reason));
            }
            _ => {
                let Started::Call { pending, reply } = self.requests.take(request)? else {
                    return Ok(());
                };
                return self.end_call(
                    if by == By::Waiting { pending.wait(core) } else { pending.cancel(core) },
                    reply,
                    report,
                );
            }
        };
        if !started.is_prepared() {
            self.release(request)?;
        }
        outcome
    }

    fn end_call(&mut self, answer: Answer, reply: NonNull<[u8]>, report: Report<'_>) -> Outcome {
        let (len, capacity) = (answer.buffer.len(), reply.len());
        if answer.result.is_ok() {
            // SAFETY: the caller's buffer is the library's until now, and is no vector of its own.
            unsafe {
                reply
                    .cast::<u8>()
                    .as_ptr()
                    .copy_from_nonoverlapping(answer.buffer.as_ptr(), len.min(capacity))
            };
            report.of_len(len);
        }
        self.spare_requests.put(answer.buffer);
        answer.result?;
        let message =
            || format!("the reply has {len} bytes, but the buffer holds {capacity}").into();
        if len <= capacity { Ok(()) } else { Err(Fault::Own(SPINWIRE_ERR_TRUNCATED, message())) }
    }

    /// It is not running.
    fn release(&mut self, request: spinwire_request) -> Outcome {
        if let Started::Message { list, .. } = self.requests.take(request)? {
            self.recycle(list);
        }
        Ok(())
    }
}

/// Waits for a request to end, releases it, and returns how it ended. After SPINWIRE_ERR_TIMED_OUT
/// it is not released, and goes on. A collective and a one-sided operation have no status, and a call
/// only a length. An idle
/// request gives SPINWIRE_OK.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_wait(
    core: Option<&spinwire_core>,
    request: spinwire_request,
    status: Option<&mut MaybeUninit<spinwire_status>>,
) -> spinwire_result {
    let (handle, report) = (core, Report::to(status));
    enter(core, |core, kept| {
        if handle.and_then(spinwire_core::timeout).is_some() {
            // Any other error comes again below, and then ends the request.
            if core.wait_any_of([kept.waitable(request)?]) == Err(Error::TimedOut) {
                return Err(Error::TimedOut.into());
            }
        }
        kept.end(core, request, By::Waiting, report)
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
        lowlevel::test(core, kept.waitable(request)?).then_some(()).ok_or(Fault::Again)
    })
}

/// Ends a request now, and releases it. Returns SPINWIRE_ERR_CANCELLED, or else how
/// it had already ended. If a local peer has been stopped while it writes to the buffer, this waits
/// for it.
///
/// The bytes of a send of 8 to 64 KiB leave before it is matched, and a longer one may be read by RDMA.
/// So this first hears from its peer whether it was too late.
/// With no answer for a second, it returns SPINWIRE_ERR_IN_DOUBT.
///
/// A collective cannot be cancelled: revoke its group, and wait.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_cancel(
    core: Option<&spinwire_core>,
    request: spinwire_request,
    status: Option<&mut MaybeUninit<spinwire_status>>,
) -> spinwire_result {
    let report = Report::to(status);
    enter(core, |core, kept| kept.end(core, request, By::Cancelling, report))
}

/// Starts an idle request, and returns at once. It allocates nothing.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_start(
    core: Option<&spinwire_core>,
    request: spinwire_request,
) -> spinwire_result {
    enter(core, |core, kept| {
        match kept.waitable(request).map(drop).map(|()| kept.requests.get_mut(request))? {
            Ok(Started::Message { message, .. }) => Ok(message.start(core)?),
            Ok(Started::Collective { operation, .. }) => Ok(operation.start(core)?),
            _ => {
                Err(SPINWIRE_ERR_ARGUMENT.because("the request was not made with SPINWIRE_PREPARE"))
            }
        }
    })
}

/// Releases an idle request. One that is running must be waited for or cancelled first.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_request_free(
    core: Option<&spinwire_core>,
    request: spinwire_request,
) -> spinwire_result {
    enter(core, |core, kept| match lowlevel::is_running(core, kept.waitable(request)?) {
        true => {
            Err(SPINWIRE_ERR_ARGUMENT.because("the request is running; wait for it or cancel it"))
        }
        false => kept.release(request),
    })
}
