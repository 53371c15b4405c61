//! Connecting to peers, and calling them.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::rc::Rc;

use spinwire::lowlevel::{self, Standing, peer_from_bits, peer_to_bits};
use spinwire::rpc::{Context, Failure, Procedure, Started};
use spinwire::{Buffer, Error, Rank};

use crate::arguments::{array, needed, out, span, text};
use crate::callbacks::{Link, enter_context};
use crate::core::{Kept, enter, spinwire_core};
use crate::error::spinwire_result::{self, SPINWIRE_OK};
use crate::error::{Outcome, with_error};
use crate::requests::{self, spinwire_request};

/// So many buffers of up to so many bytes are kept for later calls.
const SPARE: (usize, usize) = (1024, 64 << 10);

/// The buffers of calls that have ended.
#[derive(Default)]
pub(crate) struct Spare(Vec<Vec<u8>>);

impl Spare {
    fn copy(&mut self, request: &[u8]) -> Outcome<Buffer> {
        let mut copy = self.0.pop().unwrap_or_default();
        copy.try_reserve(request.len())
            .map_err(|_| lowlevel::call_error(Failure::Overloaded, false))?;
        copy.extend_from_slice(request);
        Ok(copy.into())
    }

    pub fn put(&mut self, buffer: Buffer) {
        let mut buffer = buffer.into_vec();
        if self.0.len() < SPARE.0 && buffer.capacity() <= SPARE.1 {
            buffer.clear();
            self.0.push(buffer);
        }
    }
}

/// One connection of one core: to a rank of its job, a service or a client. Once that has ended,
/// its calls give SPINWIRE_ERR_CLOSED, and a peer that comes again has another number.
pub type spinwire_peer = u64;

/// What is called, from SPINWIRE_PROCEDURE(). Every core answers the highest number by itself, with
/// no bytes, so that cannot be registered.
pub type spinwire_procedure = u64;

/// A call that spinwire_start_call() has started, until its callback runs.
pub type spinwire_outgoing = u64;

/// Takes the end of a call. After an error, the spinwire_error_ functions tell of it. That, and
/// `reply`, last until this returns.
pub type spinwire_on_reply = Option<
    extern "C" fn(
        arg: *mut c_void,
        core: &spinwire_core,
        result: spinwire_result,
        reply: *const c_void,
        len: usize,
    ),
>;

pub(crate) struct Outgoing {
    started: Started,
    on_reply: extern "C" fn(*mut c_void, &spinwire_core, spinwire_result, *const c_void, usize),
    arg: *mut c_void,
}

impl Outgoing {
    fn end(self, core: &spinwire_core, reply: Result<&[u8], Error>) {
        let tell = |result, reply: &[u8]| {
            (self.on_reply)(self.arg, core, result, reply.as_ptr().cast(), reply.len());
        };
        match reply {
            Ok(reply) => tell(SPINWIRE_OK, reply),
            Err(error) => with_error(error, |result| tell(result, b"")),
        }
    }

    pub fn abandon(self, core: &spinwire_core) {
        self.end(core, Err(lowlevel::call_error(Failure::Cancelled, true)));
    }
}

#[inline]
pub(crate) fn procedure_of(bits: spinwire_procedure) -> Procedure {
    Procedure::new((bits >> 32) as u32, (bits >> 16) as u16, bits as u16)
}

/// Connects to the service at "HOST:PORT", through the best fabric that the two share. `key` is the
/// service's. It tries once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_connect(
    core: Option<&spinwire_core>,
    address: *const c_char,
    key: *const c_char,
    peer: Option<&mut MaybeUninit<spinwire_peer>>,
) -> spinwire_result {
    let peer = out(peer, "peer");
    enter(core, |core, _| {
        // SAFETY: both are C strings.
        let (peer, address, key) = unsafe { (peer?, text(address, "address")?, text(key, "key")?) };
        *peer = peer_to_bits(core.connect(address, key)?);
        Ok(())
    })
}

/// Like spinwire_connect(), to the shard that owns `number`, such as the hash of a key. That is the one
/// with the index `number % *count`. A service without shards has a count of 1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_connect_shard(
    core: Option<&spinwire_core>,
    address: *const c_char,
    key: *const c_char,
    number: u64,
    peer: Option<&mut MaybeUninit<spinwire_peer>>,
    count: Option<&mut MaybeUninit<u32>>,
) -> spinwire_result {
    let (peer, count) = (out(peer, "peer"), out(count, "count"));
    enter(core, |core, _| {
        // SAFETY: both are C strings.
        let (address, key) = unsafe { (text(address, "address")?, text(key, "key")?) };
        let (peer, count) = (peer?, count?);
        let (id, shard) = core.connect_shard(address, key, number)?;
        (*peer, *count) = (peer_to_bits(id), shard.count);
        Ok(())
    })
}

/// Ends the connection to a service or a client, and with it the calls either way.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_disconnect(
    core: Option<&spinwire_core>,
    peer: spinwire_peer,
) -> spinwire_result {
    enter(core, |core, _| {
        core.disconnect(peer_from_bits(peer));
        Ok(())
    })
}

/// Gives another rank of the job as a peer to call.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_peer_of(
    core: Option<&spinwire_core>,
    rank: u32,
    peer: Option<&mut MaybeUninit<spinwire_peer>>,
) -> spinwire_result {
    let peer = out(peer, "peer");
    enter(core, |core, _| {
        *peer? = peer_to_bits(core.peer(Rank(rank))?);
        Ok(())
    })
}

/// Calls a procedure, which runs at most once, and waits for its reply. That lasts until the core's
/// next spinwire_call() has returned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_call(
    core: Option<&spinwire_core>,
    peer: spinwire_peer,
    procedure: spinwire_procedure,
    request: *const c_void,
    len: usize,
    reply: Option<&mut MaybeUninit<*const c_void>>,
    reply_len: Option<&mut MaybeUninit<usize>>,
) -> spinwire_result {
    let (reply, reply_len) = (out(reply, "reply"), out(reply_len, "reply_len"));
    enter(core, |core, Kept { replies, .. }| {
        // SAFETY: it is the caller's for the length of the call, or the last reply, which stays.
        let request = unsafe { array(request.cast(), len, "request") }?;
        let (reply, reply_len) = (reply?, reply_len?);
        replies.swap(0, 1);
        core.call(peer_from_bits(peer), procedure_of(procedure), request, &mut replies[0])?;
        (*reply, *reply_len) = (replies[0].as_ptr().cast(), replies[0].len());
        Ok(())
    })
}

/// One of the pieces that a request is gathered from, or that a reply is scattered over.
#[repr(C)]
pub struct spinwire_piece {
    /// Its first byte. Those of a request are only read.
    pub start: *mut c_void,
    /// Its length in bytes.
    pub len: usize,
}

/// Like spinwire_call(), for a request in pieces and a reply that lands in the program's memory. Nothing
/// long is copied aside. The reply's pieces overlap no others. One that they cannot hold gives
/// SPINWIRE_ERR_TOO_LARGE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_call_vectored(
    core: Option<&spinwire_core>,
    peer: spinwire_peer,
    procedure: spinwire_procedure,
    request: *const spinwire_piece,
    request_count: usize,
    reply: *const spinwire_piece,
    reply_count: usize,
    reply_len: Option<&mut MaybeUninit<usize>>,
) -> spinwire_result {
    let reply_len = out(reply_len, "reply_len");
    enter(core, |core, Kept { pieces, .. }| {
        // SAFETY: both lists are the caller's for the length of the call.
        let lists = unsafe {
            [array(request, request_count, "request")?, array(reply, reply_count, "reply")?]
        };
        let reply_len = reply_len?;
        pieces.clear();
        pieces
            .try_reserve(request_count + reply_count)
            .map_err(|_| lowlevel::call_error(Failure::Overloaded, false))?;
        for piece in lists.into_iter().flatten() {
            pieces.push(span(piece.start.cast(), piece.len, "a piece's start")?);
        }
        let (request, reply) = pieces.split_at_mut(request_count);
        // SAFETY: references have the layout of pointers. The pieces are the caller's for the length of
        // the call, and those that are written overlap no others.
        let (request, reply) = unsafe {
            (
                &*(std::ptr::from_ref(request) as *const [&[u8]]),
                &mut *(std::ptr::from_mut(reply) as *mut [&mut [u8]]),
            )
        };
        *reply_len =
            core.call_vectored(peer_from_bits(peer), procedure_of(procedure), request, reply)?;
        Ok(())
    })
}

/// Copies `data` and starts a call as a request, which can be waited for together with messages and
/// collectives. The core's time-out as it is now holds for the call.
///
/// `reply` is the library's until the request has been released, and then has the reply, whose length
/// is in the status. A longer one than `capacity` gives SPINWIRE_ERR_TRUNCATED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_icall(
    core: Option<&spinwire_core>,
    peer: spinwire_peer,
    procedure: spinwire_procedure,
    data: *const c_void,
    len: usize,
    reply: *mut c_void,
    capacity: usize,
    request: Option<&mut MaybeUninit<spinwire_request>>,
) -> spinwire_result {
    let request = out(request, "request");
    enter(core, |core, kept| {
        let (request, reply) = (request?, span(reply.cast(), capacity, "reply")?);
        // SAFETY: it is the caller's buffer for the length of the call.
        let copy = kept.spare_requests.copy(unsafe { array(data.cast(), len, "data") }?)?;
        *request = kept.requests.add(|_| {
            let pending = core.start_call(peer_from_bits(peer), procedure_of(procedure), copy);
            Ok(requests::Started::Call { pending, reply })
        })?;
        Ok(())
    })
}

/// Makes a one-way call. spinwire_flush() waits until all have been handled, and reports the first
/// that failed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_notify(
    core: Option<&spinwire_core>,
    peer: spinwire_peer,
    procedure: spinwire_procedure,
    request: *const c_void,
    len: usize,
) -> spinwire_result {
    enter(core, |core, _| {
        // SAFETY: it is the caller's buffer for the length of the call.
        let request = unsafe { array(request.cast(), len, "request") }?;
        Ok(core.notify(peer_from_bits(peer), procedure_of(procedure), request)?)
    })
}

/// Copies the request and starts a call, with the core's time-out as it is now. `call` may be NULL.
/// Also in a callback.
///
/// Unless this fails, `on_reply` runs exactly once: where a handler could, or else in
/// spinwire_close(). Replies come in any order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_start_call(
    core: Option<&spinwire_core>,
    peer: spinwire_peer,
    procedure: spinwire_procedure,
    request: *const c_void,
    len: usize,
    on_reply: spinwire_on_reply,
    arg: *mut c_void,
    call: Option<&mut MaybeUninit<spinwire_outgoing>>,
) -> spinwire_result {
    let call = out(call, "call");
    enter_context(core, |link, context, calls| {
        // SAFETY: it is the caller's buffer for the length of the call.
        let request = unsafe { array(request.cast(), len, "request") }?;
        let (on_reply, copy) = (needed(on_reply, "on_reply")?, calls.spare.copy(request)?);
        let then = calls.deliverer.get_or_insert_with(|| deliverer(link)).clone();
        let (target, timeout) = (
            (peer_from_bits(peer), procedure_of(procedure)),
            core.and_then(spinwire_core::timeout),
        );
        let handle = calls.outgoing.add(|handle| {
            let started = lowlevel::call(context, target, copy, timeout, (then, handle));
            Ok(Outgoing { started, on_reply, arg })
        })?;
        call.into_iter().for_each(|call| *call = handle);
        Ok(())
    })
}

fn deliverer(link: Link) -> Standing {
    // SAFETY: this core runs it.
    Rc::new(move |handle, reply, context| deliver(unsafe { link.get() }, context, handle, reply))
}

fn deliver(
    core: &spinwire_core,
    context: &mut Context<'_>,
    handle: spinwire_outgoing,
    reply: spinwire::Result<Buffer>,
) {
    let Ok(outgoing) = core.callbacks.calls.borrow_mut().outgoing.take(handle) else { return };
    core.callbacks.run(context, || outgoing.end(core, reply.as_deref().map_err(Error::clone)));
    core.callbacks.calls.borrow_mut().spare.put(reply.unwrap_or_default());
}

/// Gives up a call, whose callback then gets SPINWIRE_ERR_CANCELLED unless the reply is already
/// here. The peer may still run it. Also in a callback.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_cancel_call(
    core: Option<&spinwire_core>,
    call: spinwire_outgoing,
) -> spinwire_result {
    enter_context(core, |_, context, calls| {
        calls.outgoing.get(call).map(|outgoing| context.cancel(outgoing.started))
    })
}
