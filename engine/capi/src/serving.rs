//! Serving calls.

use std::ffi::{CString, c_char, c_void};
use std::mem::MaybeUninit;
use std::time::Instant;

use spinwire::Buffer;
use spinwire::lowlevel::{self, peer_to_bits};
use spinwire::rpc::{Bytes, Call, Deferred, Failure, Handler, Head, Listener, PeerEvent, Shard};

use self::spinwire_event::*;
use crate::admitting::{Admission, Lent};
use crate::arguments::{array, c_text, handle, needed, out, text};
use crate::callbacks::{Calls, Link, enter_context};
use crate::calling::{procedure_of, spinwire_peer, spinwire_procedure};
use crate::core::{SPINWIRE_FOREVER, enter, spinwire_core};
use crate::error::spinwire_result::{self, SPINWIRE_ERR_ARGUMENT, SPINWIRE_ERR_CANCELLED};
use crate::error::{Fault, Outcome, boundary};

/// An address at which clients find a service. Any thread may use it.
pub struct spinwire_listener {
    listener: Listener,
    address: CString,
}

/// A call that has come to this core, until it is answered. The number may visit other threads, but
/// only its core can answer.
pub type spinwire_incoming = u64;

/// Serves a procedure, and must not block. `request` has no alignment, and lasts until this
/// returns. By then the call is answered or deferred; otherwise its caller gets
/// SPINWIRE_ERR_HANDLER, unless it is one-way.
///
/// Handlers, and all other callbacks, run on the core's thread whenever the core polls or waits: in
/// spinwire_idle(), a receive or a collective alike. spinwire_hold_handlers() keeps them from that.
pub type spinwire_handler = Option<
    extern "C" fn(
        arg: *mut c_void,
        core: &spinwire_core,
        call: spinwire_incoming,
        peer: spinwire_peer,
        request: *const c_void,
        len: usize,
    ),
>;

/// News of a peer. Later releases may add kinds, which a program passes over.
#[repr(i32)]
pub enum spinwire_event {
    /// A connection has been made, or a rank has had its first call from or to this core.
    SPINWIRE_PEER_JOINED = 1,
    /// The connection has been closed.
    SPINWIRE_PEER_LEFT = 2,
    /// The peer has crashed or fallen silent.
    SPINWIRE_PEER_LOST = 3,
}

/// Takes news of a peer. `reason` says who has gone and why, and lasts until this returns.
pub type spinwire_on_event = Option<
    extern "C" fn(
        arg: *mut c_void,
        core: &spinwire_core,
        peer: spinwire_peer,
        event: spinwire_event,
        reason: *const c_char,
    ),
>;

pub(crate) struct Incoming {
    /// The engine has it while a part of its bulk moves.
    pub answer: Option<Deferred>,
    pub is_deferred: bool,
}

pub(crate) const MOVING: Fault =
    SPINWIRE_ERR_ARGUMENT.because("a part of the call's bulk is moving; wait for its callback");

impl Calls {
    /// A call that may be answered now.
    pub fn deferred(&self, call: spinwire_incoming) -> Outcome<&Deferred> {
        self.incoming.get(call)?.answer.as_ref().ok_or(MOVING)
    }

    fn take_deferred(&mut self, call: spinwire_incoming) -> Outcome<Deferred> {
        self.deferred(call)?;
        self.incoming.take(call)?.answer.ok_or(MOVING)
    }
}

/// Listens at "HOST:PORT", where port 0 takes a free one. Clients need the same `key`, which may be
/// empty only on a loopback address, and then admits only this user.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_listen(
    address: *const c_char,
    key: *const c_char,
    listener: Option<&mut MaybeUninit<*mut spinwire_listener>>,
) -> spinwire_result {
    boundary(|| {
        let place = out(listener, "listener")?;
        crate::log::start();
        // SAFETY: both are C strings.
        let (address, key) = unsafe { (text(address, "address")?, text(key, "key")?) };
        let listener = Listener::bind(address, key)?;
        *place = handle(spinwire_listener { address: c_text(listener.address()), listener });
        Ok(())
    })
}

/// The address that it listens at, with the real port. It lasts as long as the listener.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_listener_address(listener: Option<&spinwire_listener>) -> *const c_char {
    listener.map_or(c"", |listener| &listener.address).as_ptr()
}

/// Frees it and its address, unless it is NULL. Clients that have connected stay.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_listener_free(listener: Option<Box<spinwire_listener>>) {
    boundary(|| {
        drop(listener);
        Ok(())
    });
}

/// Has this core take a share of the listener's clients, until it drains or closes.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_serve(
    core: Option<&spinwire_core>,
    listener: Option<&spinwire_listener>,
) -> spinwire_result {
    enter(core, |core, _| Ok(core.serve(&needed(listener, "listener")?.listener)?))
}

/// Like spinwire_serve(), as shard `index` of `count`, which spinwire_connect_shard() chooses among.
/// Clients are kept waiting until every shard serves.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_serve_shard(
    core: Option<&spinwire_core>,
    listener: Option<&spinwire_listener>,
    index: u32,
    count: u32,
) -> spinwire_result {
    enter(core, |core, _| {
        Ok(core.serve_shard(&needed(listener, "listener")?.listener, Shard { index, count })?)
    })
}

/// Keeps handlers and all other callbacks from running, until spinwire_release_handlers(). Requests wait
/// meanwhile. Holds may be nested.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_hold_handlers(core: Option<&spinwire_core>) -> spinwire_result {
    enter(core, |core, _| {
        lowlevel::hold_handlers(core);
        Ok(())
    })
}

/// Ends one spinwire_hold_handlers().
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_release_handlers(core: Option<&spinwire_core>) -> spinwire_result {
    let not_held = SPINWIRE_ERR_ARGUMENT.because("the handlers are not being held");
    enter(core, |core, _| lowlevel::release_handlers(core).then_some(()).ok_or(not_held))
}

/// Has `handler` serve a procedure on this core, in place of any earlier one. With NULL, none does.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_register(
    core: Option<&spinwire_core>,
    procedure: spinwire_procedure,
    handler: spinwire_handler,
    arg: *mut c_void,
) -> spinwire_result {
    register(core, procedure, (handler, arg), None)
}

pub(crate) fn register(
    core: Option<&spinwire_core>,
    procedure: spinwire_procedure,
    (handler, arg): (spinwire_handler, *mut c_void),
    admission: Option<Admission>,
) -> spinwire_result {
    let link = needed(core.map(Link::to), "core");
    enter(core, |core, _| match (link?, handler) {
        (_, None) => {
            core.unregister(procedure_of(procedure));
            Ok(())
        }
        (link, handler) => {
            Ok(core.register(procedure_of(procedure), Service { link, handler, arg, admission })?)
        }
    })
}

struct Service {
    link: Link,
    handler: spinwire_handler,
    arg: *mut c_void,
    admission: Option<Admission>,
}

impl Handler for Service {
    fn handle(&mut self, request: Bytes<'_>, call: Call<'_>) {
        let Some(handler) = self.handler else { return };
        // SAFETY: this core runs it.
        let (core, peer) = (unsafe { self.link.get() }, peer_to_bits(call.peer()));
        lend(core, call, |call| {
            let run =
                |start: *const u8, len| handler(self.arg, core, call, peer, start.cast(), len);
            if request.is_in_own_buffer() {
                Lent::hand_over(request.into_buffer(), run);
            } else {
                run(request.as_ptr(), request.len());
            }
        });
    }

    fn admit(&mut self, head: &Head<'_>) -> Result<Buffer, Failure> {
        self.admission.map_or(Ok(Buffer::default()), |admission| admission.ask(self.arg, head))
    }
}

/// Gives a call a number for `handler`, and ends it if that has neither answered nor deferred it.
#[inline]
fn lend(core: &spinwire_core, call: Call<'_>, handler: impl FnOnce(spinwire_incoming)) {
    let (is_one_way, (answer, mut context)) = (call.is_one_way(), call.defer());
    let calls = &core.callbacks.calls;
    let added = calls
        .borrow_mut()
        .incoming
        .add(|_| Ok(Incoming { answer: Some(answer), is_deferred: false }));
    let Ok(handle) = added else { return };
    core.callbacks.run(&mut context, || handler(handle));
    let incoming = &mut calls.borrow_mut().incoming;
    if incoming.get(handle).is_ok_and(|call| !call.is_deferred)
        && let Ok(Incoming { answer: Some(answer), .. }) = incoming.take(handle)
    {
        if is_one_way {
            context.reply(answer, &[])
        } else {
            context.fail(answer, Failure::Unanswered)
        }
    }
}

/// Lets a call be answered after its handler has returned. It must be answered in the end, even if
/// it is one-way or no longer wanted. Also in a callback.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_defer(
    core: Option<&spinwire_core>,
    call: spinwire_incoming,
) -> spinwire_result {
    enter_context(core, |_, _, calls| {
        calls.incoming.get_mut(call).map(|call| call.is_deferred = true)
    })
}

/// Answers a call with a copy of `reply`. If nobody waits for that, it is dropped. Also in a
/// callback.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_reply(
    core: Option<&spinwire_core>,
    call: spinwire_incoming,
    reply: *const c_void,
    len: usize,
) -> spinwire_result {
    enter_context(core, |_, context, calls| {
        // SAFETY: it is the caller's buffer for the length of the call.
        let reply = unsafe { array(reply.cast(), len, "reply") }?;
        calls.take_deferred(call).map(|call| context.reply(call, reply))
    })
}

/// Answers a call with SPINWIRE_ERR_HANDLER, and a code of the program's. Also in a callback.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_fail(
    core: Option<&spinwire_core>,
    call: spinwire_incoming,
    code: u64,
) -> spinwire_result {
    enter_context(core, |_, context, calls| {
        calls.take_deferred(call).map(|call| context.fail(call, Failure::Code(code)))
    })
}

/// Answers a call that has had no effect with SPINWIRE_ERR_OVERLOADED, so that its caller knows
/// that it can try again. Also in a callback.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_refuse(
    core: Option<&spinwire_core>,
    call: spinwire_incoming,
) -> spinwire_result {
    enter_context(core, |_, context, calls| {
        calls.take_deferred(call).map(|call| context.refuse(call, Failure::Overloaded))
    })
}

/// Returns SPINWIRE_OK if anyone still waits for the answer to a call, and otherwise
/// SPINWIRE_ERR_CANCELLED. Also in a callback.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_check_wanted(
    core: Option<&spinwire_core>,
    call: spinwire_incoming,
) -> spinwire_result {
    enter_context(core, |_, context, calls| {
        let is_wanted =
            calls.incoming.get(call)?.answer.as_ref().is_none_or(|it| context.is_wanted(it));
        is_wanted
            .then_some(())
            .ok_or(SPINWIRE_ERR_CANCELLED.because("its caller has given up or gone"))
    })
}

/// Gives the nanoseconds until a call's caller gives up, or SPINWIRE_FOREVER if that has no deadline.
/// A call that is past its deadline is never started. Also in a callback.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_time_left(
    core: Option<&spinwire_core>,
    call: spinwire_incoming,
    nanoseconds: Option<&mut MaybeUninit<u64>>,
) -> spinwire_result {
    let nanoseconds = out(nanoseconds, "nanoseconds");
    enter_context(core, |_, context, calls| {
        let call = calls.deferred(call)?;
        let left = |at: Instant| at.saturating_duration_since(Instant::now()).as_nanos() as u64;
        let otherwise = if context.is_wanted(call) { SPINWIRE_FOREVER } else { 0 };
        *nanoseconds? = context.deadline(call).map_or(otherwise, left);
        Ok(())
    })
}

/// Has `on_event` told of each peer that joins or leaves from now on, in place of any earlier one.
/// With NULL, nobody is.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_watch_peers(
    core: Option<&spinwire_core>,
    on_event: spinwire_on_event,
    arg: *mut c_void,
) -> spinwire_result {
    let link = needed(core.map(Link::to), "core");
    enter(core, |core, _| {
        let link = link?;
        core.on_peer(move |event, context| {
            let Some(on_event) = on_event else { return };
            let (peer, event, reason) = match event {
                PeerEvent::Joined { peer, .. } => (peer, SPINWIRE_PEER_JOINED, CString::default()),
                PeerEvent::Left { peer, is_lost, reason, .. } => (
                    peer,
                    if is_lost { SPINWIRE_PEER_LOST } else { SPINWIRE_PEER_LEFT },
                    c_text(reason),
                ),
                _ => return,
            };
            // SAFETY: this core runs it.
            let core = unsafe { link.get() };
            core.callbacks
                .run(context, || on_event(arg, core, peer_to_bits(peer), event, reason.as_ptr()));
        });
        Ok(())
    })
}

/// Takes no more clients, and refuses new calls as never run. Returns SPINWIRE_AGAIN for as long as
/// earlier ones have not been answered.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_drain(core: Option<&spinwire_core>) -> spinwire_result {
    enter(core, |core, _| {
        core.drain();
        core.is_drained().then_some(()).ok_or(Fault::Again)
    })
}
