//! The memory of engine buffers: one growing `memfd` for each process, which its local peers map.
//!
//! Each process maps a fixed span of it, so a buffer's place is a subtraction. Only the part within
//! the file may be touched, and the file never shrinks.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};
use rustix::process::{Resource, getrlimit};

use super::buffer::Buffer;
use super::region::Region;
use crate::sys::mapping::Mapping;

/// A host's worth of these must fit in 47 bits.
const MAX_SPAN: usize = 1 << 38;

pub(crate) struct Heap {
    mapping: Mapping,
    file: OwnedFd,
    /// The file is at least so long, and the mapping is open that far.
    known: AtomicUsize,
}

impl Heap {
    /// A process maps each heap once, whichever of its cores hear of it.
    pub fn attach(file: OwnedFd) -> io::Result<Arc<Heap>> {
        static ALL: Mutex<BTreeMap<(u32, u64), Weak<Heap>>> = Mutex::new(BTreeMap::new());
        let name = (std::process::id(), rustix::fs::fstat(&file)?.st_ino);
        let mut all = ALL.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|_, heap| heap.strong_count() > 0);
        if let Some(heap) = all.get(&name).and_then(Weak::upgrade) {
            return Ok(heap);
        } else if all.len() >= 4 && getrlimit(Resource::As).current.is_some() {
            return Err(io::Error::other("a quarter of `ulimit -v` has gone to such mappings"));
        }
        let heap =
            Arc::new(Heap { mapping: Mapping::growing(&file, span())?, file, known: 0.into() });
        all.insert(name, Arc::downgrade(&heap));
        Ok(heap)
    }

    /// It enters the kernel only if the file must have grown.
    #[inline]
    pub fn contains(&self, offset: usize, len: usize) -> bool {
        let Some(end) = offset.checked_add(len).filter(|&end| end <= self.mapping.len()) else {
            return false;
        };
        end <= self.known.load(Acquire) || self.catch_up().is_ok_and(|size| end <= size)
    }

    /// Opens as much of the mapping as the file has now, and returns that.
    #[cold]
    fn catch_up(&self) -> io::Result<usize> {
        let size = (rustix::fs::fstat(&self.file)?.st_size as usize).min(self.mapping.len());
        self.mapping.open(size)?;
        self.known.fetch_max(size, Release);
        Ok(size)
    }

    /// False if the range is not in the heap. Its owner may be changing it, if the send has been
    /// cancelled, and the reader then drops what it got.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> bool {
        let is_inside = self.contains(offset, into.len());
        if is_inside {
            // SAFETY: the range is mapped and within the file, and any bytes are valid.
            unsafe {
                self.mapping.address(offset, into.len()).copy_to(into.as_mut_ptr(), into.len())
            };
        }
        is_inside
    }

    /// The same without a copy.
    pub fn bytes(&self, offset: usize, len: usize) -> Option<&[u8]> {
        self.contains(offset, len).then(|| self.mapping.bytes(offset, len))
    }

    /// Where a range of the heap is mapped, for as long as this lives.
    pub fn address(&self, offset: usize, len: usize) -> Option<NonNull<u8>> {
        self.contains(offset, len).then(|| NonNull::new(self.mapping.address(offset, len)))?
    }

    /// False if the range is not in the heap. Its owner has given it to be written.
    pub fn write(&self, offset: usize, from: &[u8]) -> bool {
        let is_inside = self.contains(offset, from.len());
        if is_inside {
            // SAFETY: the range is mapped and within the file. Its owner leaves it alone until the
            // single-copy slot says that this writer is done.
            unsafe {
                self.mapping.address(offset, from.len()).copy_from(from.as_ptr(), from.len())
            };
        }
        is_inside
    }
}

/// All of the host's memory, unless address space is short.
fn span() -> usize {
    let info = rustix::system::sysinfo();
    let memory = (info.totalram as usize).saturating_mul(info.mem_unit as usize);
    let allowed = getrlimit(Resource::As).current.map_or(MAX_SPAN, |limit| limit as usize / 16);
    memory.min(allowed).min(MAX_SPAN).next_multiple_of(rustix::param::page_size())
}

/// This process's heap.
pub(crate) struct OwnHeap {
    heap: Arc<Heap>,
    /// A forked child has none of its memory.
    process: u32,
    /// Lengths by offset, with no two adjacent.
    free: Mutex<BTreeMap<usize, usize>>,
}

static OWN: OnceLock<Result<OwnHeap, String>> = OnceLock::new();

impl OwnHeap {
    fn new() -> io::Result<OwnHeap> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        crate::sys::stdio::reserve();
        let file = rustix::fs::memfd_create("spinwire-buffers", flags)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
        let heap = Heap::attach(file)?;
        let free = Mutex::new([(0, heap.mapping.len())].into());
        Ok(OwnHeap { heap, process: std::process::id(), free })
    }

    /// The heap and the offset in it, if this address lies there. `process` is this one's id.
    #[inline]
    pub fn locate(address: usize, process: u32) -> Option<(BorrowedFd<'static>, usize)> {
        let Heap { mapping, file, .. } =
            &*OWN.get()?.as_ref().ok().filter(|own| own.process == process)?.heap;
        let offset = address.wrapping_sub(mapping.address(0, 0).addr());
        (offset < mapping.len()).then(|| (file.as_fd(), offset))
    }

    /// `len` zeroes on a NUMA node, or why the heap cannot give them.
    pub fn alloc(len: usize, node: Option<u32>) -> Result<Buffer, String> {
        let own = OWN.get_or_init(|| OwnHeap::new().map_err(|error| error.to_string())).as_ref()?;
        if own.process != std::process::id() {
            return Err("this process was forked from one that has some".into());
        }
        let room = len.checked_next_multiple_of(rustix::param::page_size()).unwrap_or(usize::MAX);
        let extent = Extent { own, offset: own.take(room)?, len: room };
        own.heap.mapping.prefer(extent.offset, room, node);
        let bytes =
            std::ptr::slice_from_raw_parts_mut(own.heap.mapping.address(extent.offset, len), len);
        let bytes = NonNull::new(bytes).ok_or("it is mapped at zero")?;
        Ok(Buffer::over(Region::owning(extent, |_| bytes)))
    }

    fn take(&self, len: usize) -> Result<usize, String> {
        let mut free = self.free.lock().unwrap_or_else(PoisonError::into_inner);
        let (&offset, &room) =
            free.iter().find(|(_, room)| **room >= len).ok_or("there is no room for so much")?;
        if !self.heap.contains(offset, len) {
            let grow = |()| Ok(rustix::fs::ftruncate(&self.heap.file, (offset + len) as u64)?);
            crate::sys::check_file_len(offset + len)
                .and_then(grow)
                .and_then(|()| self.heap.catch_up())
                .map_err(|error| error.to_string())?;
        }
        free.remove(&offset);
        free.extend((room > len).then_some((offset + len, room - len)));
        Ok(offset)
    }
}

/// The pages of one buffer.
struct Extent {
    own: &'static OwnHeap,
    offset: usize,
    len: usize,
}

impl Drop for Extent {
    fn drop(&mut self) {
        let Extent { own, mut offset, mut len } = *self;
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        if own.process != std::process::id() {
            return;
        }
        // Where a sandbox refuses that, the pages stay for the next buffer.
        if rustix::fs::fallocate(&own.heap.file, hole, offset as u64, len as u64).is_err() {
            (offset..offset + len).step_by(4096).for_each(|at| _ = own.heap.write(at, &[0; 4096]));
        }
        let mut free = own.free.lock().unwrap_or_else(PoisonError::into_inner);
        len += free.remove(&(offset + len)).unwrap_or(0);
        if let Some((&before, &room)) =
            free.range(..offset).next_back().filter(|&(at, room)| at + room == offset)
        {
            (offset, len) = (before, room + len);
        }
        free.insert(offset, len);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_start_as_zeroes_and_never_overlap() {
        let (mut random, mut live) = (fastrand::Rng::with_seed(1), Vec::<Buffer>::new());
        for _ in 0..1000 {
            let mut buffer = OwnHeap::alloc(random.usize(1..40_000), None).unwrap();
            assert!(buffer.iter().all(|&byte| byte == 0));
            assert!(
                OwnHeap::locate(buffer.as_ptr_range().end.addr() - 1, std::process::id()).is_some()
            );
            buffer.fill(random.u8(1..));
            live.push(buffer);
            while live.len() > random.usize(5..30) {
                let old = live.swap_remove(random.usize(..live.len()));
                assert!(old[0] != 0 && old.iter().all(|&byte| byte == old[0]));
            }
        }
        assert!(OwnHeap::locate([0; 8].as_ptr().addr(), std::process::id()).is_none());
        assert!(OwnHeap::alloc(usize::MAX, None).is_err());
    }
}
