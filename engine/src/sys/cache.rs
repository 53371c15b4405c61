//! Hints to the processor's caches.

/// Asks for a cache line, so that a later store need not wait for another CPU to give it up.
#[inline(always)]
pub(crate) fn prefetch_to_write(line: *const u8) {
    // SAFETY: a prefetch changes nothing that a program can see, and never faults. A processor that
    // lacks this one does nothing.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
    }
    let _ = line;
}

/// Asks for these bytes all at once, where reading them would ask for one line after another.
#[inline(always)]
pub(crate) fn prefetch(bytes: &[u8]) {
    for line in bytes.chunks(64).map(<[u8]>::as_ptr) {
        // SAFETY: a prefetch changes nothing that a program can see, and never faults.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::asm!("prefetcht0 [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        }
        // SAFETY: as above.
        #[cfg(target_arch = "aarch64")]
        unsafe {
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        }
        let _ = line;
    }
}
