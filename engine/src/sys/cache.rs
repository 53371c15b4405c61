//! Hints to the processor's caches, and copies that use them.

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

/// Copies with non-temporal stores, which neither read the lines that they fill nor keep them cached. The
/// slices have the same length.
pub(crate) fn copy_non_temporal(to: &mut [u8], from: &[u8]) {
    // SAFETY: that is a place of this length, which nothing else uses.
    unsafe { write_non_temporal(to[..from.len()].as_mut_ptr(), from) };
}

/// The same, onto the end of a vector.
pub(crate) fn append_non_temporal(to: &mut Vec<u8>, from: &[u8]) {
    to.reserve(from.len());
    // SAFETY: the vector has room for the bytes, and they are written before they count.
    unsafe {
        write_non_temporal(to.as_mut_ptr().add(to.len()), from);
        to.set_len(to.len() + from.len());
    }
}

/// Arm's processors need no special stores: they notice when whole lines are written in a row.
///
/// # Safety
///
/// `to` has room for the bytes, and nothing else uses that.
#[inline(never)]
unsafe fn write_non_temporal(to: *mut u8, from: &[u8]) {
    // SAFETY: all lies within the two, the lines are aligned, and the fence precedes any use of them.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_mm_loadu_si128, _mm_sfence, _mm_stream_si128};

        let start = from.len().min(to.addr().wrapping_neg() % 64);
        let end = from.len() - (from.len() - start) % 64;
        to.copy_from_nonoverlapping(from.as_ptr(), start);
        for line in (start..end).step_by(64) {
            prefetch(&from[(line + AHEAD).min(end - 1)..][..1]);
            for at in (line..line + 64).step_by(16) {
                _mm_stream_si128(to.add(at).cast(), _mm_loadu_si128(from.as_ptr().add(at).cast()));
            }
        }
        to.add(end).copy_from_nonoverlapping(from.as_ptr().add(end), from.len() - end);
        _mm_sfence();
    }
    // SAFETY: the caller vouches for the place.
    #[cfg(not(target_arch = "x86_64"))]
    unsafe {
        to.copy_from_nonoverlapping(from.as_ptr(), from.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_non_temporal_copy_of_any_length_fills_its_place_and_no_more() {
        let from = Vec::from_iter((1..=251).cycle().take(17_000));
        for (len, start) in
            (0..200).chain([16_384]).flat_map(|len| (0..65).map(move |it| (len, it)))
        {
            let (from, mut copied, mut appended) =
                (&from[len % 7..][..len], vec![0; len + 130], vec![0; start]);
            copy_non_temporal(&mut copied[start..][..len], from);
            append_non_temporal(&mut appended, from);
            assert!(appended == [&vec![0; start], from].concat(), "{len} bytes to {start}");
            appended.resize(copied.len(), 0);
            assert!(copied == appended, "{len} bytes to {start}");
        }
    }
}
