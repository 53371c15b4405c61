//! One-sided operations.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use spinwire::lowlevel::{self, Change, RemoteOperation};
use spinwire::rma::Access;
use spinwire::{Core, Tag};

use crate::arguments::{TOO_LONG, array, out, span};
use crate::core::{Kept, enter, spinwire_core};
use crate::elements::{built_in, element, spinwire_op, spinwire_type};
use crate::error::Outcome;
use crate::error::spinwire_result::{self, SPINWIRE_ERR_ARGUMENT};
use crate::regions::spinwire_remote;
use crate::requests::{By, Started, spinwire_request};

/// As the op of an atomic or an accumulate: the operand replaces the element.
pub const SPINWIRE_REPLACE: spinwire_op = 108;
/// As the op of an atomic: the element is only read, and there is no operand.
pub const SPINWIRE_NO_OP: spinwire_op = 109;

/// One that has been started.
pub(crate) struct StartedAccess {
    pub access: Access<[u8; 8]>,
    /// Where an atomic's old value goes. It is empty otherwise.
    old: NonNull<[u8]>,
    pub is_get: bool,
}

impl StartedAccess {
    pub fn end(&mut self, core: &mut Core, by: By) -> spinwire::Result<()> {
        let ended =
            if by == By::Waiting { self.access.wait(core) } else { self.access.cancel(core) }?;
        // SAFETY: the caller's place is the library's until now.
        ended.iter().for_each(|&bits| unsafe { deliver(bits, self.old) });
        Ok(())
    }
}

const NOTHING: NonNull<[u8]> = NonNull::slice_from_raw_parts(NonNull::dangling(), 0);

/// # Safety
///
/// `old` has at most eight bytes, which may be written.
#[inline(always)]
unsafe fn deliver(bits: [u8; 8], old: NonNull<[u8]>) {
    // SAFETY: the caller vouches for that.
    unsafe {
        match old.len() {
            8 => old.cast::<[u8; 8]>().write(bits),
            len => old.cast::<u8>().as_ptr().copy_from(bits.as_ptr(), len),
        }
    }
}

/// An operation, its bytes, and the place for an atomic's old value.
struct Order(RemoteOperation, NonNull<[u8]>, NonNull<[u8]>);

/// The body of every operation.
///
/// # Safety
///
/// The order's memory is the library's until the operation has ended.
#[inline(always)]
unsafe fn access(
    core: Option<&spinwire_core>,
    (remote, offset): (spinwire_remote, usize),
    request: Option<&mut MaybeUninit<spinwire_request>>,
    order: impl FnOnce() -> Outcome<Order>,
) -> spinwire_result {
    let request = out(request, "request").ok();
    enter(core, |core, Kept { one_sided, requests, .. }| {
        let (at, Order(operation, bytes, old)) = ((one_sided.remote(remote)?, offset), order()?);
        // SAFETY: the caller vouches for the memory.
        unsafe {
            match request {
                None => deliver(lowlevel::access(core, at, operation, bytes)?, old),
                Some(request) => {
                    *request = requests.add(|_| {
                        let access = lowlevel::start_access(core, at, operation, bytes);
                        let is_get = matches!(operation, RemoteOperation::Get);
                        Ok(Started::Access(StartedAccess { access, old, is_get }))
                    })?
                }
            }
        }
        Ok(())
    })
}

/// Writes `data` at `offset`, and ends when `data` may be used again. It is sure to be there only after
/// a flush. Puts and gets with no flush between them may be done in any order.
///
/// This and the operations below block if `request` is NULL. One that is out of bounds, misaligned or
/// not allowed touches nothing. One that times out or is cancelled may have been done, or partly so.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_put(
    core: Option<&spinwire_core>,
    remote: spinwire_remote,
    offset: usize,
    data: *const c_void,
    len: usize,
    request: Option<&mut MaybeUninit<spinwire_request>>,
) -> spinwire_result {
    let order = || Ok(Order(RemoteOperation::Put, span(data.cast(), len, "data")?, NOTHING));
    // SAFETY: the caller's buffer is the library's while the request runs.
    unsafe { access(core, (remote, offset), request, order) }
}

/// Fills `buffer` from `offset` on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_get(
    core: Option<&spinwire_core>,
    remote: spinwire_remote,
    offset: usize,
    buffer: *mut c_void,
    len: usize,
    request: Option<&mut MaybeUninit<spinwire_request>>,
) -> spinwire_result {
    let order = || Ok(Order(RemoteOperation::Get, span(buffer.cast(), len, "buffer")?, NOTHING));
    // SAFETY: the caller's buffer is the library's while the request runs.
    unsafe { access(core, (remote, offset), request, order) }
}

/// A blocking put, and then an empty message with this tag to the region's rank. Once that has been
/// received, this put and all earlier ones to that rank are there. For a window, the message is in the
/// group that it was made from.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_put_notify(
    core: Option<&spinwire_core>,
    remote: spinwire_remote,
    offset: usize,
    data: *const c_void,
    len: usize,
    tag: u64,
) -> spinwire_result {
    enter(core, |core, kept| {
        // SAFETY: it is the caller's buffer for the length of the call.
        let data = unsafe { array(data.cast(), len, "data") }?;
        Ok(kept.one_sided.remote(remote)?.put_notify(core, offset, data, Tag(tag))?)
    })
}

#[inline(always)]
fn change(op: spinwire_op) -> Outcome<Change> {
    let reason = "one-sided operations take only the built-in ops";
    match op {
        SPINWIRE_REPLACE => Ok(Change::Swap),
        SPINWIRE_NO_OP => Ok(Change::Load),
        _ => built_in(op).map(Change::Apply).ok_or_else(|| SPINWIRE_ERR_ARGUMENT.because(reason)),
    }
}

/// Combines `count` elements from `offset` on with `data`, each atomically. It ends as a put does.
///
/// This and the atomics take integers and floats of up to 64 bits, at addresses that are multiples of
/// their size. All of one size on one element are atomic against each other, whichever cores and
/// transports they come from. Those through one remote stay in order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_accumulate(
    core: Option<&spinwire_core>,
    remote: spinwire_remote,
    offset: usize,
    data: *const c_void,
    count: usize,
    r#type: spinwire_type,
    op: spinwire_op,
    request: Option<&mut MaybeUninit<spinwire_request>>,
) -> spinwire_result {
    let order = || {
        let of = element(r#type)?;
        let bytes = span(data.cast(), count.checked_mul(of.width()).ok_or(TOO_LONG)?, "data")?;
        Ok(Order(RemoteOperation::Accumulate(of, change(op)?), bytes, NOTHING))
    };
    // SAFETY: the caller's buffer is the library's while the request runs.
    unsafe { access(core, (remote, offset), request, order) }
}

/// # Safety
///
/// The values that the change needs are NULL, or may be read as that type.
#[inline(always)]
unsafe fn atomic(
    r#type: spinwire_type,
    change: Change,
    [operand, expected]: [*const c_void; 2],
    old: *mut c_void,
) -> Outcome<Order> {
    let of = element(r#type)?;
    // A wider type is refused further on.
    let width = of.width().min(8);
    let read = |value: *const c_void, is_needed, name| -> Outcome<[u8; 8]> {
        let mut bits = [0; 8];
        // SAFETY: the caller vouches for that.
        match unsafe { array::<u8>(value.cast(), if is_needed { width } else { 0 }, name) }? {
            bytes if bytes.len() == 8 => bits.copy_from_slice(bytes),
            bytes => bits[..bytes.len()].copy_from_slice(bytes),
        }
        Ok(bits)
    };
    let values = [
        read(operand, change != Change::Load, "operand")?,
        read(expected, change == Change::CompareSwap, "expected")?,
    ];
    Ok(Order(RemoteOperation::Fetch(of, change, values), NOTHING, span(old.cast(), width, "old")?))
}

/// Combines one element with `operand`, and gives what it was. SPINWIRE_SUM makes that a fetch-and-add,
/// and SPINWIRE_REPLACE a swap. The operand is read at once, and a request writes `old` when it is
/// waited for.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_fetch_op(
    core: Option<&spinwire_core>,
    remote: spinwire_remote,
    offset: usize,
    operand: *const c_void,
    old: *mut c_void,
    r#type: spinwire_type,
    op: spinwire_op,
    request: Option<&mut MaybeUninit<spinwire_request>>,
) -> spinwire_result {
    // SAFETY: both are the caller's values of that type, and `old` is the library's while the request runs.
    unsafe {
        access(core, (remote, offset), request, || atomic(r#type, change(op)?, [operand; 2], old))
    }
}

/// Replaces one element with `operand` if it has the bits of `expected`, and gives what it was.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_compare_swap(
    core: Option<&spinwire_core>,
    remote: spinwire_remote,
    offset: usize,
    expected: *const c_void,
    operand: *const c_void,
    old: *mut c_void,
    r#type: spinwire_type,
    request: Option<&mut MaybeUninit<spinwire_request>>,
) -> spinwire_result {
    // SAFETY: as for `spinwire_fetch_op`.
    unsafe {
        access(core, (remote, offset), request, || {
            atomic(r#type, Change::CompareSwap, [operand, expected], old)
        })
    }
}

/// Waits until every one-sided operation of this core's on that region's core has been done there. It
/// reports the first failure among them that nothing else has.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_remote_flush(
    core: Option<&spinwire_core>,
    remote: spinwire_remote,
) -> spinwire_result {
    enter(core, |core, kept| Ok(kept.one_sided.remote(remote)?.flush(core)?))
}

/// The same for every peer.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_flush_remotes(core: Option<&spinwire_core>) -> spinwire_result {
    enter(core, |core, _| Ok(core.flush_remotes()?))
}
