//! Memory that is ready for long messages: the engine's own, and what the program vouches for.

use std::io::Write;
use std::sync::Once;

use super::core::Core;
use crate::counters::Counter;
use crate::error::Result;
use crate::memory::registration::Cache;
use crate::memory::{Buffer, OwnHeap, Pinning, Region};
use crate::wire::frame::EAGER_MAX;

impl Core {
    /// A buffer of `len` zeroes on this core's NUMA node, which is the fastest kind for long
    /// messages. Local peers copy from and to it without the kernel, and it is registered with the
    /// core's RDMA device. That holds for its slices in blocking operations too. One of up to 8 KiB
    /// is ordinary memory, since such messages are always copied.
    ///
    /// This takes system calls, so use the buffer again. A forked child must not touch its bytes.
    ///
    /// ```
    /// use spinwire::{Config, Rank, Tag};
    ///
    /// spinwire::run(Config::default().cores(2), |core| {
    ///     let mut block = core.alloc(1 << 20)?;
    ///     if core.rank() == Rank(0) {
    ///         block.fill(7);
    ///         return core.send(Rank(1), Tag(0), &block);
    ///     }
    ///     core.recv(Rank(0), Tag(0), &mut block).map(|_| assert_eq!(block[99], 7))
    /// })?;
    /// # Ok::<(), spinwire::Error>(())
    /// ```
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
        self.with_cache(|cache| cache.prepare(buffer.region()));
        Ok(buffer)
    }

    /// Registers memory that no [`Buffer`] owns, so that this core's long sends from slices of it,
    /// and long receives into them, need no copy on verbs. It is never needed, and where it cannot be done they are copied.
    /// Returns whether a device has it now. If not, a send tries again.
    ///
    /// # Safety
    ///
    /// Until [`Core::invalidate_memory`], or the end of the core, these addresses must keep their
    /// pages: they must not be freed, unmapped, remapped or discarded with `madvise`. Otherwise a
    /// later send from them may carry what the old pages hold, and a receive may land there. They may be written as usual.
    #[allow(unsafe_code)]
    pub unsafe fn register_memory(&mut self, bytes: &[u8], pinning: Pinning) -> bool {
        let region = Region::of(bytes);
        region.set_pinning(pinning);
        self.vouched_for().push(region.clone());
        self.with_cache(|cache| cache.prepare(&region)) == Some(true)
    }

    /// Ends each registration by [`Core::register_memory`] that overlaps these addresses.
    pub fn invalidate_memory(&mut self, bytes: *const [u8]) {
        let (start, end) = (bytes.addr(), bytes.addr().saturating_add(bytes.len()));
        let is_apart = |own: &std::ops::Range<usize>| {
            own.start != start && (own.end <= start || end <= own.start)
        };
        self.vouched_for().retain(|region| is_apart(&region.bytes));
        self.with_cache(|cache| cache.sweep());
    }

    fn with_cache<T>(&self, call: impl FnOnce(&mut Cache) -> T) -> Option<T> {
        self.enter(|worker| worker.engine.transport.registrations().map(call))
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
