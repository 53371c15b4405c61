//! Hints to the processor's caches, and a copy that uses them.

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

/// Copies some KiB, to or from lines that another CPU has. The slices have the same length.
///
/// The C library uses `rep movsb` at these lengths. On Zen 3 that makes a message between
/// local peers 10 to 15% slower than a loop does.
#[inline(never)]
pub(crate) fn copy_long(to: &mut [u8], from: &[u8]) {
    // Only AMD has SSE4a. Far longer copies are better done without the caches.
    #[cfg(target_arch = "x86_64")]
    if (AHEAD..=64 << 10).contains(&from.len())
        && is_x86_feature_detected!("sse4a")
        && is_x86_feature_detected!("avx2")
    {
        // SAFETY: the processor has AVX2.
        return unsafe { copy_by_lines(to, from) };
    }
    to.copy_from_slice(from);
}

/// How far beyond the line that is copied the next ones are asked for.
#[cfg(target_arch = "x86_64")]
const AHEAD: usize = 1024;

/// Every store but the first and the last fills one whole line.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn copy_by_lines(to: &mut [u8], from: &[u8]) {
    let (skew, last) = (to.as_ptr().addr().wrapping_neg() % 64, from.len() - 64);
    prefetch(&from[..AHEAD]);
    to[..64].copy_from_slice(&from[..64]);
    let lines = to[skew..].as_chunks_mut::<64>().0.iter_mut().zip(from[skew..].as_chunks().0);
    for (at, (to, line)) in lines.enumerate() {
        prefetch(&from[(at * 64 + AHEAD).min(last)..][..1]);
        *to = *line;
    }
    to[last..].copy_from_slice(&from[last..]);
}
