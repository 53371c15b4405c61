//! The identity of a buffer's memory, by which a registration knows that it still exists.
//!
//! Buffers hold a region strongly and caches weakly. The last buffer lets go of it before the
//! memory is freed, so an address that is used again never passes for the old one. A cache never
//! holds one strongly, even for a moment, since that would hide its end from other caches.

use std::any::{Any, TypeId};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, RefUnwindSafe, UnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, Weak};

/// How long memory stays registered with an RDMA device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pinning {
    /// From its first long send, until the room is needed.
    #[default]
    Cached,
    /// From its first long send, for as long as it lives.
    Persistent,
    /// Only while it is being sent.
    Bypass,
}

pub(crate) struct Region {
    /// Addresses.
    pub bytes: Range<usize>,
    pinning: Arc<AtomicU8>,
    /// A box that nothing touches until it is dropped or given back.
    owner: Option<NonNull<dyn Any + Send>>,
    kind: Option<TypeId>,
}

// SAFETY: the owner is `Send`, and is reached only by whoever has the whole region.
unsafe impl Send for Region {}
// SAFETY: a shared region gives no access to its owner.
unsafe impl Sync for Region {}
impl UnwindSafe for Region {}
impl RefUnwindSafe for Region {}

impl Region {
    /// For memory that something else keeps.
    pub fn of(bytes: &[u8]) -> Arc<Region> {
        Arc::new(Region {
            bytes: addresses(bytes),
            pinning: Arc::default(),
            owner: None,
            kind: None,
        })
    }

    /// The bytes that `lend` finds in `owner` stay borrowed for as long as the region has it.
    pub(super) fn owning<T: Any + Send>(
        owner: T,
        lend: impl FnOnce(&mut T) -> NonNull<[u8]>,
    ) -> (Arc<Region>, NonNull<[u8]>) {
        let mut owner = NonNull::from(Box::leak(Box::new(owner)));
        let mut region = Region {
            bytes: 0..0,
            pinning: Arc::default(),
            owner: Some(owner),
            kind: Some(TypeId::of::<T>()),
        };
        // SAFETY: the box has just been made, and this is the only use of it until it is freed.
        let bytes = lend(unsafe { owner.as_mut() });
        region.bytes = bytes.addr().get()..bytes.addr().get() + bytes.len();
        (Arc::new(region), bytes)
    }

    pub(super) fn owns<T: Any>(&self) -> bool {
        self.kind == Some(TypeId::of::<T>())
    }

    pub(super) fn into_owner(mut self) -> Option<Box<dyn Any + Send>> {
        self.take_owner()
    }

    fn take_owner(&mut self) -> Option<Box<dyn Any + Send>> {
        // SAFETY: it came from a box, and is taken once. No buffer has the region any more.
        self.owner.take().map(|owner| unsafe { Box::from_raw(owner.as_ptr()) })
    }

    pub fn pinning(&self) -> Pinning {
        read(&self.pinning)
    }

    pub fn set_pinning(&self, pinning: Pinning) {
        self.pinning.store(pinning as u8, Relaxed);
    }
}

impl Drop for Region {
    /// This may be in the middle of a pass. A panic has been reported by its hook.
    fn drop(&mut self) {
        let owner = AssertUnwindSafe(self.take_owner());
        let _ = catch_unwind(move || drop(owner));
    }
}

pub(crate) fn addresses(bytes: &[u8]) -> Range<usize> {
    let Range { start, end } = bytes.as_ptr_range();
    start.expose_provenance()..end.addr()
}

fn read(pinning: &AtomicU8) -> Pinning {
    [Pinning::Cached, Pinning::Persistent, Pinning::Bypass][pinning.load(Relaxed) as usize]
}

/// What a cache keeps of a region.
pub(crate) struct WeakRegion {
    region: Weak<Region>,
    pinning: Arc<AtomicU8>,
}

impl WeakRegion {
    pub fn of(region: &Arc<Region>) -> WeakRegion {
        WeakRegion { region: Arc::downgrade(region), pinning: region.pinning.clone() }
    }

    /// `None` once the region has ended. Whoever has got its addresses since then sees that, as the
    /// allocator orders freeing before the next use.
    #[inline]
    pub fn pinning(&self) -> Option<Pinning> {
        (self.region.strong_count() > 0).then(|| read(&self.pinning))
    }
}
