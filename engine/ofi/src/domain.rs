//! A domain: one core, all that its objects keep, and the lock around both.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::ptr::NonNull;
use std::sync::{Mutex, Once, PoisonError};
use std::time::{Duration, Instant};

use slab::Slab;
use spinwire::rma::Region;
use spinwire::{Config, Core, lowlevel};
use tracing::level_filters::LevelFilter;

use crate::abi::*;
use crate::av::AddressVector;
use crate::counter::Counter;
use crate::cq::Queue;
use crate::endpoint::Endpoint;
use crate::error::{Outcome, boundary, logged, require, unsupported};
use crate::info::or_zeroes;
use crate::{atomics, av, counter, cq, endpoint, mr};

table!(OBJECT = { close: close, bind: unsupported, control: unsupported, ops_open: unsupported });
table!(DOMAIN = {
    av_open: av::open,
    cq_open: cq::open,
    endpoint: endpoint::open,
    scalable_ep: unsupported,
    cntr_open: counter::open,
    poll_open: unsupported,
    stx_ctx: unsupported,
    srx_ctx: unsupported,
    query_atomic: atomics::query,
    query_collective: unsupported,
});

pub struct State {
    pub endpoint: Endpoint,
    pub vectors: Slab<AddressVector>,
    pub queues: Slab<Queue>,
    pub counters: Slab<Counter>,
    /// There is no region for memory that only this end uses.
    pub regions: Slab<Option<Region<u8>>>,
    pub core: Core,
}

#[repr(C)]
pub struct Domain {
    fid: fid_domain,
    /// There is none under `FI_THREAD_DOMAIN`, where the program makes one call at a time.
    lock: Option<Mutex<()>>,
    /// The core and all that shares its reference counts, which pass from thread to thread together.
    state: UnsafeCell<State>,
    pub api_version: u32,
}

impl Domain {
    #[inline(always)]
    pub fn with<T>(&self, body: impl FnOnce(&mut State) -> T) -> T {
        let _guard =
            self.lock.as_ref().map(|lock| lock.lock().unwrap_or_else(PoisonError::into_inner));
        // SAFETY: the lock or the program keeps other threads out, and the provider calls nothing back.
        body(unsafe { &mut *self.state.get() })
    }

    /// Makes progress until `ready` has an outcome, or for so many milliseconds unless those are negative.
    /// Other threads get their turns meanwhile.
    pub fn wait<T>(
        &self,
        milliseconds: c_int,
        mut ready: impl FnMut(&mut State) -> Option<T>,
    ) -> Option<T> {
        /// A wait that has lasted so long polls only now and then.
        const SPIN: Duration = Duration::from_millis(10);
        let (start, timeout) =
            (Instant::now(), u64::try_from(milliseconds).ok().map(Duration::from_millis));
        loop {
            let outcome = self.with(&mut ready);
            if outcome.is_some() || timeout.is_some_and(|timeout| start.elapsed() >= timeout) {
                return outcome;
            } else if start.elapsed() > SPIN {
                std::thread::sleep(SPIN / 100);
            } else if self.lock.is_some() {
                std::thread::yield_now();
            }
        }
    }
}

/// One of a domain's objects, as the program has it. `index` is its place in the domain's state.
#[repr(C)]
pub struct Object<F> {
    fid: F,
    domain: NonNull<Domain>,
    pub index: usize,
}

impl<F> Object<F> {
    pub fn new(fid: F, domain: &Domain, index: usize) -> *mut Object<F> {
        Box::into_raw(Box::new(Object { fid, domain: domain.into(), index }))
    }

    #[inline(always)]
    pub fn domain(&self) -> &Domain {
        // SAFETY: a domain refuses to close while it has objects.
        unsafe { self.domain.as_ref() }
    }

    /// Frees an object once `remove` has taken it out of its domain.
    ///
    /// # Safety
    ///
    /// It is from [`Object::new`], and is used no more after a success.
    pub unsafe fn close(
        object: *mut Self,
        remove: impl FnOnce(&mut State, usize) -> Outcome,
    ) -> isize {
        boundary(|| {
            // SAFETY: the caller vouches for that.
            unsafe {
                (*object).domain().with(|state| remove(state, (*object).index))?;
                drop(Box::from_raw(object));
            }
            Ok(())
        })
    }
}

/// Sends the engine's log to standard error.
pub fn start_log() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let level = Config::from_env().ok().and_then(|config| config.log_level().parse().ok());
        let log = tracing_subscriber::fmt().with_max_level(level.unwrap_or(LevelFilter::WARN));
        let log = log.with_ansi(false).log_internal_errors(false).with_writer(std::io::stderr);
        let _ = tracing::subscriber::set_global_default(log.finish());
    });
}

pub unsafe extern "C" fn open(
    fabric: &fid_fabric,
    info: &fi_info,
    made: &mut *mut Domain,
    context: *mut c_void,
) -> isize {
    boundary(|| {
        start_log();
        let core = Config::from_env()
            .and_then(|config| lowlevel::open(config.cores(1)))
            .map_err(logged)?;
        lowlevel::untie(&core);
        // SAFETY: the program's attributes are null or valid.
        let needs_lock = unsafe { or_zeroes(info.domain_attr) }.threading != FI_THREAD_DOMAIN;
        let (endpoint, vectors, queues, counters, regions) = Default::default();
        let fid = fid { fclass: FI_CLASS_DOMAIN, context, ops: OBJECT.slot() };
        *made = Box::into_raw(Box::new(Domain {
            fid: fid_domain { fid, ops: DOMAIN.slot(), mr: mr::REGISTRATION.slot() },
            lock: needs_lock.then(Mutex::default),
            state: State { endpoint, vectors, queues, counters, regions, core }.into(),
            api_version: fabric.api_version,
        }));
        Ok(())
    })
}

/// Dropping the core delivers what was injected, and logs what it cannot.
unsafe extern "C" fn close(domain: *mut Domain) -> isize {
    boundary(|| {
        // SAFETY: it is a box from `open`. With no object left, nothing else points to it.
        unsafe {
            let objects = (*domain).with(|state| {
                let State { endpoint, vectors, queues, counters, regions, .. } = state;
                usize::from(endpoint.is_open())
                    + vectors.len()
                    + queues.len()
                    + counters.len()
                    + regions.len()
            });
            require(objects == 0, libc::EBUSY).map(|()| drop(Box::from_raw(domain)))
        }
    })
}
