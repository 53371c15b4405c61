//! The registrations of the buffers in a raw endpoint's work requests.
//!
//! The last request to end keeps its leases until a poll finds nothing. So a buffer that is posted
//! again at once needs no search of the cache.

use std::ops::Range;
use std::sync::{Arc, Weak};

use arrayvec::ArrayVec;

use super::queues::Queues;
use crate::config::Config;
use crate::counters::{Counter, Counters};
use crate::memory::registration::{Cache, Lease, cache_for};
use crate::memory::{Buffer, Pinning, Region, addresses};
use crate::transport::net::driver::raw::{DEPTH, Fault, MAX_PARTS, Slot};

/// A request's slot, and whether it is a receive.
type Holder = (Slot, bool);

struct Held {
    lease: Lease,
    /// These tell its buffer from a later one at the same address.
    region: Weak<Region>,
    bytes: Range<usize>,
}

pub(super) struct Leases {
    pub cache: Cache,
    /// By holder, and then by buffer. An empty buffer has none.
    held: Vec<ArrayVec<Option<Held>, MAX_PARTS>>,
    recent: Option<Holder>,
    keeps_idle: bool,
    counters: Counters,
}

#[inline(always)]
fn index((slot, is_receive): Holder) -> usize {
    2 * usize::from(slot) + usize::from(is_receive)
}

impl Leases {
    pub fn new(config: &Config, queues: &Queues) -> crate::error::Result<Leases> {
        Ok(Leases {
            cache: cache_for(config, Box::new(queues.domain.clone()), &queues.counters)?,
            held: (0..2 * DEPTH).map(|_| ArrayVec::new()).collect(),
            recent: None,
            keeps_idle: config.registration_cache,
            counters: queues.counters.clone(),
        })
    }

    #[inline(always)]
    pub fn key(&self, holder: Holder, part: usize) -> u32 {
        self.held[index(holder)][part].as_ref().map_or(0, |held| held.lease.key)
    }

    #[inline(always)]
    pub fn acquire(&mut self, holder: Holder, buffers: &mut [Buffer]) -> Result<(), Fault> {
        if let ([Some(held)], [buffer]) = (&self.held[index(holder)][..], &mut *buffers)
            && held.bytes == addresses(buffer)
            && let region = buffer.region()
            && held.region.as_ptr() == Arc::as_ptr(region)
        {
            self.recent = None;
            self.counters.bump(Counter::RegistrationHits);
            return Ok(());
        }
        self.look_up(holder, buffers)
    }

    #[inline(never)]
    fn look_up(&mut self, holder: Holder, buffers: &mut [Buffer]) -> Result<(), Fault> {
        self.release_recent();
        for buffer in buffers {
            let (bytes, may_pin) = (addresses(buffer), self.cache.may_pin(&addresses(buffer)));
            let held = if bytes.is_empty() {
                None
            } else if may_pin && let Some(lease) = self.cache.acquire(&bytes, Some(buffer.region()))
            {
                Some(Held { lease, region: Arc::downgrade(buffer.region()), bytes })
            } else {
                self.release(holder);
                return Err(Fault::Unregistered);
            };
            self.held[index(holder)].push(held);
        }
        Ok(())
    }

    /// Notes that the device needs the holder's buffers no more.
    #[inline(always)]
    pub fn end(&mut self, holder: Holder, buffers: &mut [Buffer]) {
        self.release_recent();
        match buffers {
            [buffer] if self.keeps_idle && !buffer.is_empty() => {
                self.recent = Some(holder);
                if buffer.region().pinning() == Pinning::Bypass {
                    self.release_recent();
                }
            }
            _ => self.release(holder),
        }
    }

    #[inline(always)]
    pub fn release_recent(&mut self) {
        if let Some(holder) = self.recent {
            self.recent = None;
            self.release(holder);
        }
    }

    #[inline(never)]
    fn release(&mut self, holder: Holder) {
        self.held[index(holder)]
            .drain(..)
            .flatten()
            .for_each(|held| self.cache.release(held.lease));
    }
}
