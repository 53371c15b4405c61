//! Memory that is ready for long messages: the engine's own, and what the program vouches for.

use std::io::Write;
use std::sync::{Arc, Once};

use super::core::Core;
use crate::counters::Counter;
use crate::error::Result;
use crate::memory::{Buffer, OwnHeap, Pinning, Region};
use crate::wire::frame::EAGER_MAX;

impl Core {
    /// A buffer of `len` zeroes on this core's NUMA node, which is the fastest kind for long
    /// messages. Neighbours copy from and to it without the kernel, and it is registered with the
    /// core's RDMA device. That holds for its slices in blocking calls too.
    ///
    /// This takes system calls, so use the buffer again. A forked child must not touch its bytes.
    pub fn alloc(&mut self, len: usize) -> Result<Buffer> {
        if len <= EAGER_MAX {
            return Buffer::zeroed(len);
        }
        let mut buffer = OwnHeap::alloc(len, self.node()).or_else(|reason| {
            static WARNED: Once = Once::new();
            let warn =
                || tracing::warn!("using ordinary memory for engine buffers, since {reason}");
            Buffer::zeroed(len).inspect(|_| WARNED.call_once(warn))
        })?;
        self.pin(buffer.region());
        Ok(buffer)
    }

    /// Registers memory that no [`Buffer`] owns, so that this core's long sends from slices of it
    /// need no copy on verbs. It is never needed, and where it cannot be done they are copied.
    ///
    /// # Safety
    ///
    /// Until [`Core::invalidate_memory`], or the end of the core, these addresses must keep their
    /// pages: they must not be freed, unmapped, remapped or discarded with `madvise`. Otherwise a
    /// later send from them may carry what the old pages hold. They may be written as usual.
    #[allow(unsafe_code)]
    pub unsafe fn register_memory(&mut self, bytes: &[u8], pinning: Pinning) {
        let region = Region::of(bytes);
        region.set_pinning(pinning);
        self.pin(&region);
        self.foreign().push(region);
    }

    /// Ends each registration by [`Core::register_memory`] that overlaps these addresses.
    pub fn invalidate_memory(&mut self, bytes: *const [u8]) {
        let (start, end) = (bytes.addr(), bytes.addr().saturating_add(bytes.len()));
        let is_apart = |own: &std::ops::Range<usize>| {
            own.start != start && (own.end <= start || end <= own.start)
        };
        self.foreign().retain(|region| is_apart(&region.bytes));
        self.with_cache(|cache| cache.sweep());
    }

    fn with_cache(&self, call: impl FnOnce(&mut crate::pinning::Cache)) {
        self.enter(|driver| {
            driver.engine.peers.registering().and_then(|network| network.cache.as_mut()).map(call)
        });
    }

    fn pin(&self, region: &Arc<Region>) {
        self.with_cache(|cache| {
            cache.learn(region);
            if !region.bytes.is_empty()
                && let Some(lease) = cache.acquire(&region.bytes, None)
            {
                cache.release(lease);
            }
        });
    }

    pub(super) fn print_registrations(&self) {
        use Counter::*;
        let counts = [
            RegistrationHits,
            RegistrationMisses,
            RegistrationFailures,
            RegistrationEvictions,
            PinnedBytes,
        ];
        let [hits, misses, failures, evictions, pinned] =
            counts.map(|counter| self.counters().get(counter));
        let line = format!(
            "spinwire: rank {}: registrations: hits {hits}, misses {misses}, failures {failures}, evictions {evictions}, bytes pinned {pinned}\n",
            self.rank()
        );
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
}
