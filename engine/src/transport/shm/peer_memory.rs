//! Reaching into a local peer's memory: through its heap where that is mapped, and otherwise
//! through the kernel where that is allowed.

use std::io;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::segment::Doorbell;
use super::slot::Slot;
use crate::memory::Heap;
use crate::sys::remote::Process;
use crate::wire::transfer::{RemoteAddress, SlotHandle};

pub(crate) struct PeerMemory {
    doorbell: Doorbell,
    process: Process,
    is_proved: OnceLock<bool>,
    heap: OnceLock<Arc<Heap>>,
    /// How many buffers of this core's it may be writing to.
    targets: AtomicUsize,
}

impl PeerMemory {
    /// `id` is what the kernel calls its process here, and 0 if it has no name for it.
    pub fn new(doorbell: Doorbell, id: libc::pid_t) -> Arc<PeerMemory> {
        let process = Process { id, proof: doorbell.proof() };
        Arc::new(PeerMemory {
            doorbell,
            process,
            is_proved: OnceLock::new(),
            heap: OnceLock::new(),
            targets: 0.into(),
        })
    }

    pub fn attach_heap(&self, file: OwnedFd) -> io::Result<()> {
        Heap::attach(file).map(|heap| _ = self.heap.set(heap))
    }

    pub fn slot(&self, handle: SlotHandle) -> Slot<'_> {
        self.doorbell.slot(handle)
    }

    fn mapped(&self, place: RemoteAddress, at: usize) -> Option<(&Heap, usize)> {
        Some((
            self.heap.get()?,
            usize::try_from(place.in_heap.checked_sub(1)?).ok()?.checked_add(at)?,
        ))
    }

    fn through_kernel(&self, place: RemoteAddress, at: usize) -> Option<u64> {
        let prove = || {
            let proved = self.process.prove();
            let note = |error: &_| {
                tracing::info!("long messages with a local peer take two copies: {error}")
            };
            proved.inspect_err(note).is_ok()
        };
        (place.address != 0 && *self.is_proved.get_or_init(prove))
            .then(|| place.address.checked_add(at as u64))?
    }

    pub fn reaches(&self, place: RemoteAddress, len: usize) -> bool {
        self.mapped(place, 0).is_some_and(|(heap, offset)| heap.contains(offset, len))
            || self.through_kernel(place, 0).is_some()
    }

    pub fn read(&self, source: RemoteAddress, at: usize, into: &mut [u8]) -> bool {
        self.mapped(source, at).is_some_and(|(heap, offset)| heap.read(offset, into))
            || self
                .through_kernel(source, at)
                .is_some_and(|address| self.process.read(address, into).is_ok())
    }

    /// The bytes where they lie, if they are in its heap.
    pub fn bytes(&self, source: RemoteAddress, at: usize, len: usize) -> Option<&[u8]> {
        self.mapped(source, at).and_then(|(heap, offset)| heap.bytes(offset, len))
    }

    /// Where so many bytes are mapped, if they are in its heap. That holds for as long as this lives.
    pub fn address(&self, place: RemoteAddress, len: usize) -> Option<NonNull<u8>> {
        self.mapped(place, 0).and_then(|(heap, offset)| heap.address(offset, len))
    }

    pub fn write(&self, target: RemoteAddress, at: usize, from: &[u8]) -> bool {
        self.mapped(target, at).is_some_and(|(heap, offset)| heap.write(offset, from))
            || self
                .through_kernel(target, at)
                .is_some_and(|address| self.process.write(address, from).is_ok())
    }

    /// Only the thread that holds the engine counts.
    pub fn count_target(&self, change: isize) {
        self.targets.store(self.targets.load(Relaxed).wrapping_add_signed(change), Relaxed);
    }

    pub fn may_be_writing(&self) -> bool {
        self.targets.load(Relaxed) > 0
    }
}
