//! Copying that is quick at the lengths where a call to `memcpy` is not.

use crate::sys::cache::copy_long;
use crate::wire::frame::{HEAD, Outgoing};

/// Below this, the C library copies with a loop of its own.
const LONG: usize = 2049;

/// The slices have the same length.
#[inline(always)]
pub(crate) fn copy(to: &mut [u8], from: &[u8]) {
    match from.len() {
        16..=32 => both_ends::<16>(to, from),
        8..16 => both_ends::<8>(to, from),
        4..8 => both_ends::<4>(to, from),
        LONG.. => copy_long(to, from),
        _ => to.copy_from_slice(from),
    }
}

/// Writes a frame into a place of its length. The head comes last, since a ring's reader is polling
/// that line, and should take it from the writer only once.
#[inline(always)]
pub(crate) fn write_frame(to: &mut [u8], frame: &Outgoing<'_>) {
    let (head, body) = to.split_at_mut(HEAD);
    let (prefix, payload) = body.split_at_mut(frame.prefix().len());
    for (to, from) in [(payload, frame.payload), (prefix, frame.prefix())] {
        if !from.is_empty() {
            copy(to, from);
        }
    }
    head.copy_from_slice(&frame.head.to_bytes());
}

/// Two moves that may overlap cover any length from `N` to `2 * N`.
#[inline(always)]
fn both_ends<const N: usize>(to: &mut [u8], from: &[u8]) {
    let last = from.len() - N;
    to[..N].copy_from_slice(&from[..N]);
    to[last..last + N].copy_from_slice(&from[last..]);
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_length_is_copied_whole_to_any_place_and_no_further() {
        let from = Vec::from_iter((1..=251).cycle().take(70_000));
        for len in (0..70).chain(2040..2180).chain([8192, 65_536, 65_537]) {
            for start in 0..65 {
                let (mut to, end) = (vec![0; len + 130], start + len);
                super::copy(&mut to[start..end], &from[len % 7..][..len]);
                assert!(to[start..end] == from[len % 7..][..len], "{len} bytes to {start}");
                assert!(to[..start].iter().chain(&to[end..]).all(|&byte| byte == 0));
            }
        }
    }
}
