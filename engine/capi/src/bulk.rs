//! Memory that a caller offers its handler, to be read or written in parts.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use spinwire::Buffer;
use spinwire::lowlevel::{self, peer_from_bits};
use spinwire::rpc::{BulkSlice, Context, Deferred, Failure};

use crate::arguments::{array, needed, out, span};
use crate::callbacks::enter_context;
use crate::calling::{procedure_of, spinwire_peer, spinwire_procedure};
use crate::core::{Kept, enter, spinwire_core};
use crate::error::spinwire_result::{self, SPINWIRE_OK};
use crate::error::with_error;
use crate::serving::{MOVING, spinwire_incoming};

/// Like spinwire_call(), and offers the handler `bulk_len` bytes at `bulk`: to write if `is_writable`, and
/// otherwise to read. They may be any number, and move only when the handler asks for them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_call_with_bulk(
    core: Option<&spinwire_core>,
    peer: spinwire_peer,
    procedure: spinwire_procedure,
    request: *const c_void,
    len: usize,
    bulk: *mut c_void,
    bulk_len: usize,
    is_writable: bool,
    reply: Option<&mut MaybeUninit<*const c_void>>,
    reply_len: Option<&mut MaybeUninit<usize>>,
) -> spinwire_result {
    let (reply, reply_len) = (out(reply, "reply"), out(reply_len, "reply_len"));
    enter(core, |core, Kept { replies, .. }| {
        let (reply, reply_len, mut bulk) =
            (reply?, reply_len?, span(bulk.cast(), bulk_len, "bulk")?);
        // SAFETY: both are the caller's for the length of the call, and one that is written overlaps no
        // other.
        let (request, bulk) = unsafe {
            let bulk = if is_writable {
                BulkSlice::Writable(bulk.as_mut())
            } else {
                BulkSlice::Readable(bulk.as_ref())
            };
            (array(request.cast(), len, "request")?, bulk)
        };
        replies.swap(0, 1);
        core.call_with_bulk(
            peer_from_bits(peer),
            procedure_of(procedure),
            request,
            bulk,
            &mut replies[0],
        )?;
        (*reply, *reply_len) = (replies[0].as_ptr().cast(), replies[0].len());
        Ok(())
    })
}

/// Describes the memory that a call's caller has offered. With none, the length is 0. Also in a callback.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_bulk_of(
    core: Option<&spinwire_core>,
    call: spinwire_incoming,
    len: Option<&mut MaybeUninit<usize>>,
    is_writable: Option<&mut MaybeUninit<bool>>,
) -> spinwire_result {
    let (len, is_writable) = (out(len, "len"), out(is_writable, "is_writable"));
    enter_context(core, |_, context, calls| {
        let bulk = context.bulk(calls.deferred(call)?);
        (*len?, *is_writable?) = bulk.map_or((0, false), |bulk| (bulk.len, bulk.is_writable));
        Ok(())
    })
}

/// Takes the end of a part of a call's bulk. The buffer is the program's again, and the call is still to
/// be answered.
pub type spinwire_on_part = Option<
    extern "C" fn(
        arg: *mut c_void,
        core: &spinwire_core,
        call: spinwire_incoming,
        result: spinwire_result,
    ),
>;

pub(crate) struct Part {
    call: spinwire_incoming,
    on_part: extern "C" fn(*mut c_void, &spinwire_core, spinwire_incoming, spinwire_result),
    arg: *mut c_void,
}

impl Part {
    fn end(self, core: &spinwire_core, result: spinwire::Result<()>) {
        let tell = |result| (self.on_part)(self.arg, core, self.call, result);
        result.map_or_else(|error| with_error(error, tell), |()| tell(SPINWIRE_OK));
    }

    pub fn abandon(self, core: &spinwire_core) {
        self.end(core, Err(lowlevel::call_error(Failure::Cancelled, true)));
    }
}

/// Starts to read `len` bytes of a call's bulk, from byte `offset` on, and defers the call. Also in a
/// callback.
///
/// Unless this fails, `on_part` runs exactly once: where a handler could, or else in spinwire_close().
/// Until then `into` is the library's, and the call can be neither answered nor given another part.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_bulk_read(
    core: Option<&spinwire_core>,
    call: spinwire_incoming,
    offset: usize,
    into: *mut c_void,
    len: usize,
    on_part: spinwire_on_part,
    arg: *mut c_void,
) -> spinwire_result {
    // SAFETY: the header says the same of the buffer.
    unsafe { move_part(core, call, (offset, false), (into, len), (on_part, arg)) }
}

/// Like spinwire_bulk_read(), to write the bulk.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_bulk_write(
    core: Option<&spinwire_core>,
    call: spinwire_incoming,
    offset: usize,
    from: *const c_void,
    len: usize,
    on_part: spinwire_on_part,
    arg: *mut c_void,
) -> spinwire_result {
    // SAFETY: the header says the same of the buffer.
    unsafe { move_part(core, call, (offset, true), (from, len), (on_part, arg)) }
}

/// # Safety
///
/// The buffer stays until `on_part` runs. Nothing else writes it, or reads one that is read into.
unsafe fn move_part(
    core: Option<&spinwire_core>,
    call: spinwire_incoming,
    (offset, is_write): (usize, bool),
    (start, len): (*const c_void, usize),
    (on_part, arg): (spinwire_on_part, *mut c_void),
) -> spinwire_result {
    enter_context(core, |link, context, calls| {
        let (bytes, on_part) =
            (span(start.cast::<u8>(), len, "the buffer")?, needed(on_part, "on_part")?);
        calls.deferred(call)?;
        let handle = calls.parts.add(|_| Ok(Part { call, on_part, arg }))?;
        let incoming = calls.incoming.get_mut(call)?;
        incoming.is_deferred = true;
        let deferred = incoming.answer.take().ok_or(MOVING)?;
        let then = move |deferred: Deferred, result, _: Buffer, context: &mut Context<'_>| {
            // SAFETY: this core runs it.
            let core = unsafe { link.get() };
            let part = {
                let calls = &mut *core.callbacks.calls.borrow_mut();
                _ = calls.incoming.get_mut(call).map(|incoming| incoming.answer = Some(deferred));
                calls.parts.take(handle)
            };
            _ = part.map(|part| core.callbacks.run(context, || part.end(core, result)));
        };
        // SAFETY: the caller vouches for the bytes, and the buffer is dropped before `on_part` returns.
        let buffer = unsafe { lowlevel::borrow(bytes) };
        match is_write {
            true => context.write_bulk(deferred, offset, buffer, then),
            false => context.read_bulk(deferred, offset, buffer, then),
        }
        Ok(())
    })
}
