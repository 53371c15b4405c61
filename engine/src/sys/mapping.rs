//! Memory that something besides this thread may touch: another process, or a device.
//!
//! Accessors lend only the range asked for, never the whole mapping, so that a part which the
//! other side is using is never behind a Rust reference. The ring and the verbs driver's slot
//! states decide who may use a range.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{Advice, MapFlags, MprotectFlags, ProtFlags};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const HUGE_PAGE: usize = 2 << 20;

/// A reservation of less is as likely to succeed as any other allocation.
pub(crate) const LARGE: usize = 32 << 10;
/// What a large reservation leaves for small allocations, whose failure would abort the process.
const HEADROOM: usize = 2 << 20;

/// Checks that so many bytes could be allocated now, with room to spare.
pub(crate) fn check_room(bytes: usize) -> io::Result<()> {
    let (len, anywhere) = (bytes.saturating_add(HEADROOM), std::ptr::null_mut());
    // SAFETY: the kernel chooses the address, and the mapping goes again before anyone knows of it.
    unsafe {
        let base = rustix::mm::mmap_anonymous(anywhere, len, READ_WRITE, MapFlags::PRIVATE)?;
        Ok(rustix::mm::munmap(base, len)?)
    }
}

pub(crate) struct Mapping {
    base: NonNull<u8>,
    len: usize,
    /// It may be `len` rounded up to a page, or a huge page.
    mapped: usize,
}

// SAFETY: a mapping is owned like a `Box<[u8]>`, and belongs to no thread.
unsafe impl Send for Mapping {}
// SAFETY: a shared one lends only bytes to be read, atomic words and addresses.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Zeroed memory on a NUMA node, and on huge pages if it is large and there are any. On
    /// ordinary pages it takes up no room until it is touched.
    pub fn private(len: usize, node: Option<u32>) -> io::Result<Mapping> {
        Mapping::huge(len, node).map_or_else(|| Mapping::lazy(len, node), Ok)
    }

    /// The same, but always on ordinary pages.
    pub fn lazy(len: usize, node: Option<u32>) -> io::Result<Mapping> {
        Mapping::anonymous(len, MapFlags::empty(), node)
    }

    /// [`Mapping::private`] for memory that a device will pin, and that so takes up room anyway. Each whole
    /// 2 MiB asks for a transparent huge page, which saves TLB misses after the program has computed.
    pub fn for_device(len: usize, node: Option<u32>) -> io::Result<Mapping> {
        if len < HUGE_PAGE {
            return Mapping::private(len, node);
        } else if let Some(mapping) = Mapping::huge(len, node) {
            return Ok(mapping);
        }
        let pages = len.next_multiple_of(rustix::param::page_size());
        let mut front = Mapping::lazy(HUGE_PAGE + pages + 1, node)?;
        let mut mapping = front.split_off(HUGE_PAGE - front.base.addr().get() % HUGE_PAGE);
        drop(mapping.split_off(pages));
        mapping.len = len;
        prefer_huge_pages(mapping.bytes_mut(0, len));
        Ok(mapping)
    }

    fn anonymous(len: usize, flags: MapFlags, node: Option<u32>) -> io::Result<Mapping> {
        let flags = flags | MapFlags::PRIVATE;
        // SAFETY: the kernel chooses the address, so nothing that exists is replaced.
        let base =
            unsafe { rustix::mm::mmap_anonymous(std::ptr::null_mut(), len, READ_WRITE, flags)? };
        Mapping::adopt(base, len).inspect(|mapping| mapping.prefer(0, len, node))
    }

    /// The pages are taken now, since a cgroup that has none to give answers a touch with SIGBUS.
    fn huge(len: usize, node: Option<u32>) -> Option<Mapping> {
        (len >= HUGE_PAGE / 2).then_some(())?;
        let flags = MapFlags::HUGETLB | MapFlags::HUGE_2MB;
        let mut mapping = Mapping::anonymous(len.next_multiple_of(HUGE_PAGE), flags, node).ok()?;
        mapping.advise(Advice::LinuxPopulateWrite).ok()?;
        mapping.keep_from_children().ok()?;
        mapping.len = len;
        Some(mapping)
    }

    /// Asks for pages from `node`, whichever thread touches them first. A refusal, as in some
    /// containers, leaves them on the node of that thread.
    pub fn prefer(&self, offset: usize, len: usize, node: Option<u32>) {
        let mut nodes = [0_u64; 16];
        let Some(node) = node.filter(|&node| node < u64::BITS * 16) else { return };
        nodes[node as usize / 64] = 1 << (node % 64);
        let (bits, no_flags) = (nodes.len() * 64 + 1, 0_u32);
        // SAFETY: the range is in this mapping, the mask has that many bits (the kernel counts one
        // more), and a policy does not change the contents.
        unsafe {
            libc::syscall(
                libc::SYS_mbind,
                self.address(offset, len),
                len,
                libc::MPOL_PREFERRED,
                nodes.as_ptr(),
                bits,
                no_flags,
            )
        };
    }

    /// Zeroed memory on a NUMA node, and a descriptor with which another process can map it.
    pub fn shareable(len: usize, node: Option<u32>) -> io::Result<(Mapping, OwnedFd)> {
        Mapping::named("spinwire", len, node)
    }

    /// [`Mapping::shareable`], with the name that `/proc` shows.
    pub fn named(name: &str, len: usize, node: Option<u32>) -> io::Result<(Mapping, OwnedFd)> {
        super::check_file_len(len)?;
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        super::stdio::reserve();
        let file = rustix::fs::memfd_create(name, flags)?;
        rustix::fs::ftruncate(&file, len as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Mapping::shared(&file).inspect(|mapping| mapping.prefer(0, len, node))?, file))
    }

    /// Maps a whole file. It must be sealed, since touching a page that was cut off is a SIGBUS.
    pub fn shared(file: impl AsFd) -> io::Result<Mapping> {
        let len = usize::try_from(rustix::fs::fstat(&file)?.st_size).map_err(io::Error::other)?;
        Mapping::sealed(file, len)
    }

    /// Reserves a span that a sealed file may grow into. Children and core dumps get none of it.
    ///
    /// None of it can be touched until it is opened. Otherwise a tool that reads all memory, such
    /// as valgrind's leak check, would take a signal for each page beyond the file.
    pub fn growing(file: impl AsFd, span: usize) -> io::Result<Mapping> {
        let mapping = Mapping::sealed(file, span)?;
        // SAFETY: the range is this mapping, and nothing has been lent from it.
        unsafe {
            rustix::mm::mprotect(mapping.base.as_ptr().cast(), span, MprotectFlags::empty())
        }?;
        mapping.advise(Advice::LinuxDontDump)?;
        mapping.keep_from_children().map(|()| mapping)
    }

    /// Makes the first `len` bytes of a growing mapping usable.
    pub fn open(&self, len: usize) -> io::Result<()> {
        let access = MprotectFlags::READ | MprotectFlags::WRITE;
        // SAFETY: the range is in this mapping, and only gains access.
        Ok(unsafe { rustix::mm::mprotect(self.address(0, len).cast(), len, access) }?)
    }

    fn sealed(file: impl AsFd, len: usize) -> io::Result<Mapping> {
        if !rustix::fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("the shared memory is not sealed"));
        }
        Mapping::trusted(file, len)
    }

    /// Maps the start of a file that nobody cuts short.
    pub fn trusted(file: impl AsFd, len: usize) -> io::Result<Mapping> {
        Mapping::of_device(file, 0, len)
    }

    /// Maps what the kernel offers at this offset.
    pub fn of_device(file: impl AsFd, offset: u64, len: usize) -> io::Result<Mapping> {
        // SAFETY: the kernel chooses the address, so nothing that exists is replaced.
        let base = unsafe {
            rustix::mm::mmap(std::ptr::null_mut(), len, READ_WRITE, MapFlags::SHARED, file, offset)?
        };
        Mapping::adopt(base, len)
    }

    fn adopt(base: *mut std::ffi::c_void, len: usize) -> io::Result<Mapping> {
        let base = NonNull::new(base.cast()).ok_or_else(|| io::Error::other("mapped at zero"))?;
        let mapping = Mapping { base, len, mapped: len };
        if len >= LARGE {
            check_room(0)?;
        }
        Ok(mapping)
    }

    /// Makes all from `offset` on a mapping of its own. That is a whole number of pages into this one,
    /// which is not on huge pages.
    pub fn split_off(&mut self, offset: usize) -> Mapping {
        assert!(
            offset.is_multiple_of(rustix::param::page_size())
                && offset < self.len
                && self.mapped == self.len
        );
        // SAFETY: the offset is within the mapping.
        let (base, len) = (unsafe { self.base.add(offset) }, self.len - offset);
        (self.len, self.mapped) = (offset, offset);
        Mapping { base, len, mapped: len }
    }

    /// Both ranges are this thread's to use.
    #[inline(always)]
    pub fn copy_within(&mut self, from: usize, to: usize, len: usize) {
        // SAFETY: `address` has checked both ranges, and `&mut self` shows that none is lent.
        unsafe { self.address(from, len).copy_to(self.address(to, len), len) };
    }

    /// Keeps the memory out of forked children. On older kernels, copy-on-write would otherwise
    /// leave a device using the child's pages.
    pub fn keep_from_children(&self) -> io::Result<()> {
        self.advise(Advice::LinuxDontFork)
    }

    /// Maps every page now, where the kernel can, so that no later touch has to wait for that.
    pub fn populate(&self) {
        let _ = self.advise(Advice::LinuxPopulateWrite);
    }

    fn advise(&self, advice: Advice) -> io::Result<()> {
        // SAFETY: the range is this mapping, and no advice given here changes its contents.
        Ok(unsafe { rustix::mm::madvise(self.base.as_ptr().cast(), self.mapped, advice) }?)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn whole(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.base, self.len)
    }

    /// The address of a range, which is checked to lie inside the mapping.
    #[inline]
    pub fn address(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(len <= self.len && offset <= self.len - len);
        self.base.as_ptr().wrapping_add(offset)
    }

    #[inline]
    pub fn bytes(&self, offset: usize, len: usize) -> &[u8] {
        // SAFETY: the range is mapped while `self` lives, any bytes are valid, and `bytes_mut`
        // needs `&mut self`. The other side leaves the range alone until it is handed back.
        unsafe { std::slice::from_raw_parts(self.address(offset, len), len) }
    }

    #[inline]
    pub fn bytes_mut(&mut self, offset: usize, len: usize) -> &mut [u8] {
        // SAFETY: as for `bytes`, and `&mut self` rules out any other borrow from this mapping.
        unsafe { std::slice::from_raw_parts_mut(self.address(offset, len), len) }
    }

    /// The word at `offset`, a multiple of 8.
    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8));
        // SAFETY: the word is mapped while `self` lives, and aligned since the base is a page.
        // Both sides reach it only atomically for as long as it serves as a word.
        unsafe { AtomicU64::from_ptr(self.address(offset, 8).cast()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that was mapped, and every borrow of it has ended.
        let _ = unsafe { rustix::mm::munmap(self.base.as_ptr().cast(), self.mapped) };
    }
}

/// Asks for huge pages in new memory that is about to be filled. Faulting in small ones can take many times
/// as long as the copy.
pub(crate) fn prefer_huge_pages<Byte>(room: &mut [Byte]) {
    const { assert!(size_of::<Byte>() == 1) };
    let start = room.as_mut_ptr().align_offset(HUGE_PAGE).min(room.len());
    let len = (room.len() - start) / HUGE_PAGE * HUGE_PAGE;
    if len > 0 {
        let first = room[start..].as_mut_ptr().cast();
        // SAFETY: the range is borrowed, and this advice changes none of its contents.
        _ = unsafe { rustix::mm::madvise(first, len, rustix::mm::Advice::LinuxHugepage) };
    }
}

/// Whether the page with this address is mapped and in memory.
pub(crate) fn is_resident(address: usize) -> bool {
    let (page, mut state) = (address & !(rustix::param::page_size() - 1), 0_u8);
    // SAFETY: the kernel only looks the page up, and writes one byte for it.
    let result =
        unsafe { libc::mincore(std::ptr::without_provenance_mut(page), 1, &raw mut state) };
    result == 0 && state & 1 == 1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_devices_memory_begins_on_a_huge_page_and_is_all_there() {
        for len in [HUGE_PAGE, HUGE_PAGE + 65, 3 * HUGE_PAGE - 1] {
            let mut mapping = Mapping::for_device(len, None).unwrap();
            assert_eq!((mapping.address(0, len).addr() % HUGE_PAGE, mapping.len()), (0, len));
            assert!(mapping.bytes(0, len).iter().all(|&byte| byte == 0));
            mapping.bytes_mut(0, len).fill(1);
        }
    }

    #[test]
    fn a_page_is_resident_once_it_has_been_touched() {
        let mut mapping = Mapping::lazy(4 * HUGE_PAGE, None).unwrap();
        let address = mapping.address(HUGE_PAGE + 5, 1).addr();
        assert!(!is_resident(address) && !is_resident(0));
        mapping.bytes_mut(HUGE_PAGE, 1)[0] = 1;
        assert!(is_resident(address));
    }
}
