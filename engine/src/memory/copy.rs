//! Copying that is quick for the short lengths where a call to `memcpy` is most of the cost.

/// The slices have the same length.
#[inline(always)]
pub(crate) fn copy(to: &mut [u8], from: &[u8]) {
    match from.len() {
        16..=32 => both_ends::<16>(to, from),
        8..16 => both_ends::<8>(to, from),
        4..8 => both_ends::<4>(to, from),
        _ => to.copy_from_slice(from),
    }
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
    fn every_short_length_is_copied_whole() {
        for len in 0..70 {
            let (from, mut to) = (Vec::from_iter(1..=len), vec![0; len.into()]);
            super::copy(&mut to, &from);
            assert_eq!(to, from);
        }
    }
}
