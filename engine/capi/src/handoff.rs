//! Rings that pass pointers from one thread to one other.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use spinwire::handoff::{self, Receiver, RecvError, SendError, Sender};

use crate::arguments::{Arg, handle, needed, out};
use crate::core::spinwire_core;
use crate::error::spinwire_result::{self, *};
use crate::error::{Fault, Outcome, boundary};

/// The end of a ring that pointers go in by. Any thread may use it, but one at a time.
pub struct spinwire_sender(End<Sender<Value>>, spinwire_discard);

/// The end of a ring that pointers come out of. Any thread may use it, but one at a time.
pub struct spinwire_receiver(End<Receiver<Value>>);

/// Takes a pointer that was sent and will never be received, on the thread of either end.
pub type spinwire_discard = Option<extern "C" fn(value: *mut c_void)>;

struct Value(Arg, spinwire_discard);

impl Value {
    fn into_pointer(mut self) -> *mut c_void {
        self.1 = None;
        self.0.get()
    }
}

impl Drop for Value {
    fn drop(&mut self) {
        self.1.into_iter().for_each(|discard| discard(self.0.get()));
    }
}

/// Turns a second thread away, where a lock would make it wait.
struct End<T> {
    is_taken: AtomicBool,
    end: UnsafeCell<T>,
}

impl<T> End<T> {
    fn new(end: T) -> End<T> {
        End { is_taken: AtomicBool::new(false), end: UnsafeCell::new(end) }
    }

    #[inline]
    fn with<R>(&self, call: impl FnOnce(&mut T) -> R) -> Outcome<R> {
        if self.is_taken.swap(true, Acquire) {
            return Err(
                SPINWIRE_ERR_WRONG_THREAD.because("another call is using this end of the ring")
            );
        }
        // SAFETY: the flag keeps everyone else out, and orders this after the last use.
        let value = call(unsafe { &mut *self.end.get() });
        self.is_taken.store(false, Release);
        Ok(value)
    }
}

const GONE: Fault = SPINWIRE_ERR_CLOSED.because("the ring's other end has been freed");

/// Makes a ring for up to `capacity` pointers, between a core and an ordinary thread or two of
/// either. It takes no lock. `discard` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_ring_new(
    capacity: usize,
    discard: spinwire_discard,
    sender: Option<&mut MaybeUninit<*mut spinwire_sender>>,
    receiver: Option<&mut MaybeUninit<*mut spinwire_receiver>>,
) -> spinwire_result {
    let (sender, receiver) = (out(sender, "sender"), out(receiver, "receiver"));
    boundary(|| {
        let (sender, receiver, ends) = (sender?, receiver?, handoff::ring(capacity)?);
        *sender = handle(spinwire_sender(End::new(ends.0), discard));
        *receiver = handle(spinwire_receiver(End::new(ends.1)));
        Ok(())
    })
}

#[inline]
fn give(
    sender: Option<&spinwire_sender>,
    value: *mut c_void,
    send: impl FnOnce(&mut Sender<Value>, Value) -> Result<(), SendError<Value>>,
) -> spinwire_result {
    boundary(|| {
        let spinwire_sender(end, discard) = needed(sender, "sender")?;
        let (refused, fault) = match end.with(|end| send(end, Value(Arg::new(value), *discard)))? {
            Ok(()) => return Ok(()),
            Err(SendError::Full(refused)) => (refused, Fault::Again),
            Err(SendError::Closed(refused)) => (refused, GONE),
        };
        refused.into_pointer();
        Err(fault)
    })
}

#[inline]
fn take(
    receiver: Option<&spinwire_receiver>,
    value: Option<&mut MaybeUninit<*mut c_void>>,
    receive: impl FnOnce(&mut Receiver<Value>) -> Result<Value, RecvError>,
) -> spinwire_result {
    boundary(|| {
        let (value, received) =
            (out(value, "value")?, needed(receiver, "receiver")?.0.with(receive)?);
        *value = received
            .map_err(|why| if why == RecvError::Empty { Fault::Again } else { GONE })?
            .into_pointer();
        Ok(())
    })
}

/// Sends a pointer, which may be NULL, or returns SPINWIRE_AGAIN if the ring is full. After any
/// result but SPINWIRE_OK, the pointer is still the caller's.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_ring_try_send(
    sender: Option<&spinwire_sender>,
    value: *mut c_void,
) -> spinwire_result {
    give(sender, value, Sender::try_send)
}

/// Like spinwire_ring_try_send(), but waits for room. It is for a thread that has no core.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_ring_send(
    sender: Option<&spinwire_sender>,
    value: *mut c_void,
) -> spinwire_result {
    give(sender, value, |end, value| end.send(value).map_err(SendError::Closed))
}

/// Gives the oldest pointer. If there is none, it returns SPINWIRE_AGAIN, or SPINWIRE_ERR_CLOSED
/// once the sender has been freed.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_ring_try_recv(
    receiver: Option<&spinwire_receiver>,
    value: Option<&mut MaybeUninit<*mut c_void>>,
) -> spinwire_result {
    take(receiver, value, Receiver::try_recv)
}

/// Like spinwire_ring_try_recv(), but waits for a pointer. It is for a thread that has no core.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_ring_recv(
    receiver: Option<&spinwire_receiver>,
    value: Option<&mut MaybeUninit<*mut c_void>>,
) -> spinwire_result {
    take(receiver, value, |end| end.recv().ok_or(RecvError::Closed))
}

/// From now on, once an operation has found the ring full, `core` is woken when there is room.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_sender_wakes(
    sender: Option<&spinwire_sender>,
    core: Option<&spinwire_core>,
) -> spinwire_result {
    boundary(|| {
        let waker = &needed(core, "core")?.waker;
        needed(sender, "sender")?.0.with(|end| end.set_waker(waker))
    })
}

/// From now on, once an operation has found the ring empty, `core` is woken when a pointer comes. A
/// core that sleeps needs this, and reads until the ring is empty before it idles.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_receiver_wakes(
    receiver: Option<&spinwire_receiver>,
    core: Option<&spinwire_core>,
) -> spinwire_result {
    boundary(|| {
        let waker = &needed(core, "core")?.waker;
        needed(receiver, "receiver")?.0.with(|end| end.set_waker(waker))
    })
}

/// Frees this end, unless it is NULL. What it has sent can still be received.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_sender_free(sender: Option<Box<spinwire_sender>>) {
    drop(sender);
}

/// Frees this end, unless it is NULL, and discards what is in the ring.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_receiver_free(receiver: Option<Box<spinwire_receiver>>) {
    drop(receiver);
}
