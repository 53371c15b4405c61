//! Bounded rings that pass values from one thread to one other: between two cores, or between a
//! core and an ordinary thread.
//!
//! The `try_` methods never wait, which suits a core's loop. The others block a thread that has
//! nothing else to do. No operation takes a lock, allocates, or enters the kernel unless the other
//! end sleeps.
//!
//! ```
//! use spinwire::handoff;
//!
//! let (mut jobs, mut inbox) = handoff::ring::<u32>(64)?;
//! let worker = std::thread::spawn(move || std::iter::from_fn(|| inbox.recv()).sum::<u32>());
//! (1..=100).for_each(|job| jobs.send(job).expect("the worker is there"));
//! drop(jobs);
//! assert_eq!(worker.join().unwrap(), 5050);
//! # Ok::<(), spinwire::Error>(())
//! ```

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Wake, Waker};
use std::thread::Thread;

use atomic_waker::AtomicWaker;
use crossbeam_utils::CachePadded;

use crate::error::{Error, Result};
use crate::sys::wakeup;

/// A blocking operation spins for so many looks, and yields for as many more. That outlasts waking
/// the other end, so two that trade values do not both keep falling asleep.
const LOOKS: u32 = 128;
/// More than this in one ring is taken for a mistake.
const MAX_BYTES: usize = 1 << 32;

/// Makes a ring that holds up to `capacity` values.
pub fn ring<T: Send>(capacity: usize) -> Result<(Sender<T>, Receiver<T>)> {
    if capacity == 0 || capacity.saturating_mul(size_of::<T>().max(1)) > MAX_BYTES {
        return Err(Error::invalid("a ring holds at least one value, and at most 4 GiB"));
    }
    let ((producer, consumer), sides) =
        (rtrb::RingBuffer::new(capacity), Arc::<[CachePadded<Side>; 2]>::default());
    let end = |own| End { sides: sides.clone(), own, standing: None };
    let remains = Remains::default();
    Ok((
        Sender { producer, remains: remains.clone(), end: end(0) },
        Receiver { consumer, remains, end: end(1) },
    ))
}

/// Why a value was not sent. It comes back.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SendError<T> {
    /// There is no room for now.
    #[error("the ring is full")]
    Full(T),
    /// The receiver has been dropped.
    #[error("the ring's receiver has gone")]
    Closed(T),
}

/// Why there is no value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RecvError {
    /// There is none for now.
    #[error("the ring is empty")]
    Empty,
    /// The sender has been dropped, and all that it sent has been received.
    #[error("the ring's sender has gone")]
    Closed,
}

#[derive(Default)]
struct Side {
    is_asleep: AtomicU64,
    is_closed: AtomicU64,
    waker: AtomicWaker,
}

/// What the two ends have in common: waiting for the other, and waking it.
struct End {
    sides: Arc<[CachePadded<Side>; 2]>,
    own: usize,
    standing: Option<Waker>,
}

impl End {
    #[inline]
    fn is_alone(&self) -> bool {
        self.sides[1 - self.own].is_closed.load(Ordering::Acquire) != 0
    }

    #[inline]
    fn wake_other(&self) {
        let other = &self.sides[1 - self.own];
        if wakeup::needs_wakeup(&other.is_asleep) {
            other.waker.wake();
        }
    }

    fn mark_asleep(&self, waker: &Waker) {
        self.sides[self.own].waker.register(waker);
        wakeup::mark_asleep(&self.sides[self.own].is_asleep);
    }

    /// Whether the ring has what this end needs. If not, the standing waker is woken once it may.
    #[inline]
    fn look(&self, mut is_ready: impl FnMut() -> bool) -> bool {
        is_ready()
            || self.standing.as_ref().is_some_and(|waker| {
                self.mark_asleep(waker);
                is_ready()
            })
    }

    /// Blocks until the ring has what this end needs, or the other end has gone.
    fn wait(&self, mut is_ready: impl FnMut() -> bool) {
        thread_local! {
            static WAKER: Waker = Arc::new(Unpark(std::thread::current())).into();
        }
        let mut is_over = || is_ready() || self.is_alone();
        let mut looks = 0_u32;
        while !is_over() {
            looks = looks.saturating_add(1);
            if looks < LOOKS {
                std::hint::spin_loop();
            // A thread that is ending has no waker any more.
            } else if looks < 2 * LOOKS || WAKER.try_with(|waker| self.mark_asleep(waker)).is_err()
            {
                std::thread::yield_now();
            } else if !is_over() {
                std::thread::park();
            }
        }
    }

    fn close(&self) {
        self.sides[self.own].is_closed.store(1, Ordering::Release);
        self.wake_other();
    }

    fn set_waker(&mut self, waker: &Waker) {
        self.standing = (!waker.will_wake(Waker::noop())).then(|| waker.clone());
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.close();
    }
}

/// The reading end, once its receiver has gone. Values that nobody will read are dropped at once,
/// since somebody may be waiting on that: the caller of a deferred call, say.
type Remains<T> = Arc<Mutex<Option<rtrb::Consumer<T>>>>;

#[cold]
fn discard<T>(remains: &Remains<T>) {
    let mut remains = remains.lock().unwrap_or_else(PoisonError::into_inner);
    while remains.as_mut().is_some_and(|consumer| consumer.pop().is_ok()) {}
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// The end of a ring that values go in by. Dropping it closes the ring.
pub struct Sender<T> {
    producer: rtrb::Producer<T>,
    remains: Remains<T>,
    end: End,
}

impl<T> Sender<T> {
    /// The fence in waking the receiver also means that one of the two ends sees a value that was
    /// sent just as the receiver went.
    #[inline]
    fn notify_other(&self) {
        self.end.wake_other();
        if self.end.is_alone() {
            discard(&self.remains);
        }
    }

    /// Sends a value if there is room.
    #[inline]
    pub fn try_send(&mut self, value: T) -> Result<(), SendError<T>> {
        let has_room = self.end.look(|| !self.producer.is_full());
        if self.end.is_alone() {
            return Err(SendError::Closed(value));
        } else if !has_room {
            return Err(SendError::Full(value));
        }
        self.producer.push(value).map_err(|rtrb::PushError::Full(value)| SendError::Full(value))?;
        self.notify_other();
        Ok(())
    }

    /// Waits for room, and sends a value. It comes back if the receiver has gone.
    pub fn send(&mut self, value: T) -> Result<(), T> {
        self.end.wait(|| !self.producer.is_full());
        self.try_send(value).map_err(|(SendError::Full(value) | SendError::Closed(value))| value)
    }

    /// Sends as many values as there is room for, all at one moment, and returns their number.
    /// The rest stay in the iterator.
    pub fn try_send_batch(
        &mut self,
        values: &mut impl Iterator<Item = T>,
    ) -> Result<usize, SendError<()>> {
        let has_room = self.end.look(|| !self.producer.is_full());
        if self.end.is_alone() {
            return Err(SendError::Closed(()));
        }
        let room =
            self.producer.write_chunk_uninit(self.producer.slots()).ok().filter(|_| has_room);
        let count = room.ok_or(SendError::Full(()))?.fill_from_iter(values);
        self.notify_other();
        Ok(count)
    }

    /// From now on, once an operation has found the ring full, `waker` is woken when there is room
    /// or the receiver goes. A core that may sleep gives [its own](crate::Core::waker).
    pub fn set_waker(&mut self, waker: &Waker) {
        self.end.set_waker(waker);
    }

    /// Whether the receiver has gone.
    pub fn is_closed(&self) -> bool {
        self.end.is_alone()
    }
}

/// The end of a ring that values come out of. Dropping it closes the ring, and drops them.
pub struct Receiver<T> {
    consumer: rtrb::Consumer<T>,
    remains: Remains<T>,
    end: End,
}

impl<T> Drop for Receiver<T> {
    fn drop(&mut self) {
        let consumer = std::mem::replace(&mut self.consumer, rtrb::RingBuffer::new(0).1);
        *self.remains.lock().unwrap_or_else(PoisonError::into_inner) = Some(consumer);
        self.end.close();
        discard(&self.remains);
    }
}

impl<T> Receiver<T> {
    #[inline]
    fn check(&self) -> Result<(), RecvError> {
        let has_values = || !self.consumer.is_empty();
        match self.end.look(has_values) {
            true => Ok(()),
            false if !self.end.is_alone() => Err(RecvError::Empty),
            // Its last values may have come just before it went.
            false => has_values().then_some(()).ok_or(RecvError::Closed),
        }
    }

    /// The oldest value, if there is one.
    #[inline]
    pub fn try_recv(&mut self) -> Result<T, RecvError> {
        self.check()?;
        self.consumer.pop().map_err(|_| RecvError::Empty).inspect(|_| self.end.wake_other())
    }

    /// Waits for a value. `None` once the sender has gone and none is left.
    pub fn recv(&mut self) -> Option<T> {
        self.end.wait(|| !self.consumer.is_empty());
        self.try_recv().ok()
    }

    /// Appends up to `most` values to `into`, frees their room at one moment, and returns their
    /// number.
    pub fn try_recv_batch(
        &mut self,
        into: &mut impl Extend<T>,
        most: usize,
    ) -> Result<usize, RecvError> {
        self.check()?;
        let count = self.consumer.slots().min(most);
        into.extend(self.consumer.read_chunk(count).map_err(|_| RecvError::Empty)?);
        self.end.wake_other();
        Ok(count)
    }

    /// From now on, once an operation has found the ring empty, `waker` is woken when a value comes
    /// or the sender goes. A core that may sleep gives [its own](crate::Core::waker).
    pub fn set_waker(&mut self, waker: &Waker) {
        self.end.set_waker(waker);
    }
}

impl<T> fmt::Debug for Sender<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sender").field("room", &self.producer.slots()).finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for Receiver<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receiver").field("values", &self.consumer.slots()).finish_non_exhaustive()
    }
}
