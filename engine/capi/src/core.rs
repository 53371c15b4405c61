//! A core as C holds it: whose it is, the way into it, and its loop.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::Waker;
use std::time::Duration;

use spinwire::{Buffer, Claim, Core, Counters, CustomOp};

use crate::arguments::{Arg, needed, out};
use crate::callbacks::Callbacks;
use crate::calling::Spare;
use crate::data::List;
use crate::error::spinwire_result::{self, *};
use crate::error::{Fault, Outcome, boundary};
use crate::groups::Groups;
use crate::handles::Handles;
use crate::messages::SPINWIRE_ANY_RANK;
use crate::regions::OneSided;
use crate::requests::{Plain, Started};

/// As a time-out: none.
pub const SPINWIRE_FOREVER: u64 = u64::MAX;

/// One rank of a job: a thread's own queues.
pub struct spinwire_core {
    // Other threads touch only these.
    thread: AtomicU64,
    rank: u32,
    size: u32,
    is_pinned: bool,
    pub(crate) counters: Counters,
    pub(crate) waker: Waker,

    timeout: Cell<Option<Duration>>,
    /// Borrowed for the length of each call, and so in every callback. `None` while it closes.
    state: RefCell<Option<State>>,
    pub(crate) callbacks: Callbacks,
}

pub(crate) struct State {
    pub core: Core,
    pub kept: Kept,
}

/// What the library keeps in the program's place.
pub(crate) struct Kept {
    pub plain: Handles<Plain>,
    pub requests: Handles<Started>,
    pub claims: Handles<Claim<u8>>,
    /// The lists of requests that have ended, for later ones.
    pub spare_lists: Vec<List>,
    /// The same for the buffers of calls.
    pub spare_requests: Spare,
    /// Room for a list of indices or counts.
    pub indices: Vec<usize>,
    pub groups: Groups,
    pub one_sided: OneSided,
    pub ops: Handles<CustomOp<u8>>,
    /// By address.
    pub buffers: HashMap<usize, Buffer>,
    /// They alternate, so that one call's reply can be the next one's request.
    pub replies: [Vec<u8>; 2],
    /// Room for the pieces of a call.
    pub pieces: Vec<std::ptr::NonNull<[u8]>>,
    process: u32,
}

impl State {
    pub fn close(self, timeout: Option<Duration>) -> Outcome {
        let State { mut core, mut kept } = self;
        // Closing would not wait for a local peer that is writing. A forked child has none.
        let cancels = kept.process == std::process::id();
        for Plain { request, is_receive } in kept.plain.take_all() {
            if cancels && is_receive {
                let _ = core.cancel(request);
            }
        }
        for started in kept.requests.take_all() {
            match started {
                Started::Message { mut message, list, .. } => {
                    if cancels && message.is_receive() {
                        let _ = message.cancel(&mut core);
                    }
                    // A send goes on, and reads its list until the core has closed.
                    kept.spare_lists.push(list);
                }
                Started::Access(mut get) if cancels && get.is_get => {
                    _ = get.access.cancel(&mut core)
                }
                _ => {}
            }
        }
        Ok(core.close_within(timeout.unwrap_or(Duration::MAX))?)
    }
}

thread_local! {
    static THREAD: Cell<u64> = const { Cell::new(0) };
}

/// What a fork adds to the number of its thread in the child.
const FORK: u64 = 1 << 48;

/// Unlike the system's, this number is never another thread's later.
#[inline]
fn this_thread() -> u64 {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    if THREAD.get() == 0 {
        THREAD.set(COUNT.fetch_add(1, Relaxed) + 1);
    }
    THREAD.get()
}

/// A child shares its parent's rings, and would write into them.
fn keep_cores_from_children() {
    static ONCE: Once = Once::new();
    extern "C" fn in_child() {
        THREAD.set(this_thread().wrapping_add(FORK));
    }
    // SAFETY: the handler only changes a number of its own thread's.
    ONCE.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
}

const IN_CALLBACK: Fault = SPINWIRE_ERR_IN_CALLBACK
    .because("the core is in the middle of a call, and its callbacks may not make this one");
const STALE_REQUEST: &str = "the request has ended, or is not this core's";
const CLOSING: Fault = SPINWIRE_ERR_CLOSED.because("the core is closing");

impl spinwire_core {
    pub(crate) fn new(core: Core) -> spinwire_core {
        spinwire::lowlevel::untie(&core);
        keep_cores_from_children();
        let kept = Kept {
            plain: Handles::new(STALE_REQUEST),
            requests: Handles::new(STALE_REQUEST),
            claims: Handles::new("the claim has been received or freed, or is not this core's"),
            spare_lists: Vec::new(),
            spare_requests: Spare::default(),
            indices: Vec::new(),
            groups: Groups::new(core.world()),
            one_sided: OneSided::new(),
            ops: Handles::new("the op is neither built in nor this core's"),
            buffers: HashMap::new(),
            replies: Default::default(),
            pieces: Vec::new(),
            process: std::process::id(),
        };
        spinwire_core {
            thread: AtomicU64::new(this_thread()),
            rank: core.rank().0,
            size: core.size(),
            is_pinned: core.cpu().is_some(),
            counters: core.counters().clone(),
            waker: core.waker(),
            timeout: Cell::new(None),
            state: RefCell::new(Some(State { core, kept })),
            callbacks: Callbacks::new(),
        }
    }

    #[inline(always)]
    pub(crate) fn check_thread(&self) -> Outcome {
        match self.thread.load(Relaxed) == this_thread() {
            true => Ok(()),
            false if self.is_parents() => Err(SPINWIRE_ERR_WRONG_THREAD
                .because("the core belongs to the process that this one was forked from")),
            false => Err(SPINWIRE_ERR_WRONG_THREAD.because("the core belongs to another thread")),
        }
    }

    /// Whether its thread is this one, or the one that this was forked from.
    #[cold]
    fn is_parents(&self) -> bool {
        self.thread.load(Relaxed) % FORK == this_thread() % FORK
    }

    pub(crate) fn timeout(&self) -> Option<Duration> {
        self.timeout.get()
    }

    #[inline(always)]
    pub(crate) fn state(&self) -> Outcome<RefMut<'_, State>> {
        self.check_thread()?;
        let state = self.state.try_borrow_mut().map_err(|_| IN_CALLBACK)?;
        RefMut::filter_map(state, Option::as_mut).map_err(|_| CLOSING)
    }

    pub(crate) fn take_state(&self) -> Outcome<State> {
        self.check_thread().or_else(|error| self.is_parents().then_some(()).ok_or(error))?;
        self.state.try_borrow_mut().ok().and_then(|mut state| state.take()).ok_or(IN_CALLBACK)
    }
}

/// The body of a function that takes a core. It runs under the core's time-out.
#[inline(always)]
pub(crate) fn enter(
    handle: Option<&spinwire_core>,
    call: impl FnOnce(&mut Core, &mut Kept) -> Outcome,
) -> spinwire_result {
    boundary(|| {
        let handle = needed(handle, "core")?;
        let State { core, kept } = &mut *handle.state()?;
        match handle.timeout() {
            None => call(core, kept),
            Some(timeout) => core.with_timeout(timeout, |core| call(core, kept)),
        }
    })
}

/// The core's number in its job, or SPINWIRE_ANY_RANK for NULL. Any thread.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_rank(core: Option<&spinwire_core>) -> u32 {
    core.map_or(SPINWIRE_ANY_RANK, |core| core.rank)
}

/// The number of ranks in the job, or 0 for NULL. Any thread.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_size(core: Option<&spinwire_core>) -> u32 {
    core.map_or(0, |core| core.size)
}

/// Makes the core this thread's, unless it is pinned to another. The program sees to it, as by a
/// mutex, that the earlier thread's operations have all returned.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_take_over(core: Option<&spinwire_core>) -> spinwire_result {
    boundary(|| {
        let (core, thread) = (needed(core, "core")?, this_thread());
        if core.thread.load(Relaxed) == thread {
            return Ok(());
        } else if core.is_pinned {
            return Err(SPINWIRE_ERR_WRONG_THREAD.because("the core has pinned another thread"));
        }
        // Besides its pin, only counts of references tie a core to a thread. All are in this
        // handle.
        core.thread.store(thread, Relaxed);
        Ok(())
    })
}

/// From now on, each operation that waits gives SPINWIRE_ERR_TIMED_OUT after so many nanoseconds.
/// At first that is SPINWIRE_FOREVER. Also in a callback.
///
/// A blocking collective that times out revokes its group. A send or receive that does has sent or
/// received nothing.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_set_timeout(
    core: Option<&spinwire_core>,
    nanoseconds: u64,
) -> spinwire_result {
    boundary(|| {
        let core = needed(core, "core")?;
        core.check_thread()?;
        core.timeout
            .set((nanoseconds != SPINWIRE_FOREVER).then(|| Duration::from_nanos(nanoseconds)));
        Ok(())
    })
}

/// Keeps something else going while a core waits.
pub type spinwire_hook = Option<extern "C" fn(arg: *mut c_void)>;

/// Has every operation that waits for more than a few microseconds run `hook` again and again, on
/// the core's thread. The core stands still meanwhile, so it must return promptly. A core that
/// sleeps wakes for it every 200 microseconds. NULL removes it. spinwire_connect() may not run it,
/// nor does a wait for a local peer that has been stopped in the middle of a write.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_while_waiting(
    core: Option<&spinwire_core>,
    hook: spinwire_hook,
    arg: *mut c_void,
) -> spinwire_result {
    enter(core, |core, _| {
        match (hook, Arg::new(arg)) {
            (Some(hook), arg) => core.while_waiting(move || hook(arg.get())),
            (None, _) => spinwire::lowlevel::remove_hook(core),
        }
        Ok(())
    })
}

/// Makes one pass of the core's loop, and runs the callbacks that are due.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_poll(core: Option<&spinwire_core>) -> spinwire_result {
    enter(core, |core, _| {
        core.poll();
        Ok(())
    })
}

/// Like spinwire_poll(), but if the `idle` setting is "sleep", it waits until something has
/// happened since it last returned. A loop looks at all that it cares for, and then idles.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_idle(core: Option<&spinwire_core>) -> spinwire_result {
    enter(core, |core, _| Ok(core.idle()?))
}

/// Ends spinwire_idle(), or makes the descriptor readable. Any thread, and also a signal handler.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_wake(core: Option<&spinwire_core>) -> spinwire_result {
    boundary(|| needed(core, "core").map(|core| core.waker.wake_by_ref()))
}

/// A descriptor for the program's own poll or epoll loop, if the `idle` setting is "sleep". Never
/// read from it or close it.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_descriptor(
    core: Option<&spinwire_core>,
    descriptor: Option<&mut MaybeUninit<c_int>>,
) -> spinwire_result {
    let descriptor = out(descriptor, "descriptor");
    enter(core, |core, _| {
        *descriptor? = core.descriptor()?.as_raw_fd();
        Ok(())
    })
}

/// Returns SPINWIRE_OK if the program may now wait for the descriptor to be readable, with no other
/// operation in between. SPINWIRE_AGAIN means that something has happened: poll, look, and arm
/// again.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_arm(core: Option<&spinwire_core>) -> spinwire_result {
    enter(core, |core, _| match core.arm()? {
        true => Ok(()),
        false => Err(Fault::Again),
    })
}
