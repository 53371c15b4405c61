//! Strided layouts: equal runs of bytes at regular distances, such as a column or a face.

use std::ops::Range;
use std::ptr::copy_nonoverlapping;

/// The most axes that an array may have. Its last one gives the runs.
pub(crate) const MAX_AXES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Level {
    count: usize,
    /// In bytes.
    stride: usize,
}

/// Where bytes lie, counted from the first. Packed, the runs follow each other without gaps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Runs {
    run: usize,
    /// The innermost comes first. Those that are not needed have a count of 1.
    levels: [Level; MAX_AXES - 1],
}

/// Runs in a line.
struct Stretch {
    /// Where the first lies, and where it does among those that are being packed.
    place: usize,
    packed: usize,
    run: usize,
    count: usize,
}

impl Runs {
    pub const fn whole(len: usize) -> Runs {
        Runs { run: len, levels: [Level { count: 1, stride: 0 }; _] }
    }

    /// The elements of `width` bytes in an array that exists, with these extents, and strides in
    /// elements. The last stride is 1.
    pub fn of(width: usize, extents: &[usize], strides: &[usize]) -> Runs {
        if extents.contains(&0) {
            return Runs::whole(0);
        }
        let (mut runs, mut used) = (Runs::whole(width), 0);
        for (&count, &stride) in extents.iter().zip(strides).rev().filter(|axis| *axis.0 > 1) {
            if used == 0 && stride * width == runs.run {
                runs.run *= count;
            } else {
                runs.levels[used] = Level { count, stride: stride * width };
                used += 1;
            }
        }
        runs
    }

    /// The offset and the runs of a part of a dense array, whose last axis varies fastest.
    pub fn of_part(
        width: usize,
        shape: &[usize; MAX_AXES],
        part: &[Range<usize>; MAX_AXES],
    ) -> (usize, Runs) {
        if part.iter().any(Range::is_empty) {
            return (0, Runs::whole(0));
        }
        let strides = dense_strides(shape);
        let first: usize =
            part.iter().zip(strides).map(|(range, stride)| range.start * stride).sum();
        (first * width, Runs::of(width, &part.each_ref().map(Range::len), &strides))
    }

    pub fn len(&self) -> usize {
        self.levels.iter().fold(self.run, |len, level| len * level.count)
    }

    /// From the first byte to behind the last.
    pub fn extent(&self) -> usize {
        self.levels.iter().fold(self.run, |end, level| end + (level.count - 1) * level.stride)
    }

    pub fn is_contiguous(&self) -> bool {
        self.levels[0].count == 1
    }

    /// Goes through the bytes that are at this range when packed, as far as there are any.
    #[inline(always)]
    fn stretches(&self, range: Range<usize>, mut take: impl FnMut(Stretch)) {
        let ([inner, middle, outer], end) = (self.levels, range.end.min(self.len()));
        let mut at = range.start;
        while at < end {
            let (number, within) = (at / self.run, at % self.run);
            let (line, index) = (number / inner.count, number % inner.count);
            let place = line / middle.count * outer.stride
                + line % middle.count * middle.stride
                + index * inner.stride
                + within;
            let (run, count) = match (end - at) / self.run {
                whole @ 1.. if within == 0 => (self.run, whole.min(inner.count - index)),
                _ => ((self.run - within).min(end - at), 1),
            };
            take(Stretch { place, packed: at - range.start, run, count });
            at += run * count;
        }
    }

    /// The range of each run, in order.
    pub fn for_each(&self, mut take: impl FnMut(Range<usize>)) {
        self.stretches(0..usize::MAX, |Stretch { place, run, count, .. }| {
            let starts = (0..count).map(|number| place + number * self.levels[0].stride);
            starts.for_each(|start| take(start..start + run));
        });
    }

    /// Packs the bytes after the first `skip` into `out`.
    ///
    /// # Safety
    ///
    /// The runs from `start` on may be read, and are apart from `out`.
    pub unsafe fn pack(&self, start: *const u8, skip: usize, out: &mut [u8]) {
        self.stretches(skip..skip + out.len(), |Stretch { place, packed, run, count }| {
            let to = (out[packed..][..run * count].as_mut_ptr(), run);
            // SAFETY: these are some of the runs, and `out` has room for them.
            unsafe { copy_runs(to, (start.add(place), self.levels[0].stride), run, count) }
        });
    }

    /// Unpacks `bytes` behind the first `skip`, and drops what does not fit.
    ///
    /// # Safety
    ///
    /// The runs from `start` on may be written, and are apart from `bytes`.
    pub unsafe fn unpack(&self, start: *mut u8, skip: usize, bytes: &[u8]) {
        self.stretches(skip..skip + bytes.len(), |Stretch { place, packed, run, count }| {
            let from = (bytes[packed..][..run * count].as_ptr(), run);
            // SAFETY: these are some of the runs, and `bytes` has enough for them.
            unsafe { copy_runs((start.add(place), self.levels[0].stride), from, run, count) }
        });
    }
}

/// The strides of a dense array, in elements. They mean nothing if it is empty.
pub(crate) fn dense_strides<const N: usize>(shape: &[usize; N]) -> [usize; N] {
    std::array::from_fn(|axis| shape[axis + 1..].iter().fold(1, |it: usize, &n| it.wrapping_mul(n)))
}

/// # Safety
///
/// Each side has `count` runs at its stride, and the two are apart.
#[inline(never)]
unsafe fn copy_runs(to: (*mut u8, usize), from: (*const u8, usize), run: usize, count: usize) {
    #[inline(always)]
    unsafe fn copy(to: (*mut u8, usize), from: (*const u8, usize), run: usize, count: usize) {
        for number in 0..count {
            // SAFETY: the caller vouches for that.
            unsafe {
                copy_nonoverlapping(from.0.add(number * from.1), to.0.add(number * to.1), run)
            }
        }
    }
    // SAFETY: the caller vouches for that.
    unsafe {
        // A column has runs of one element, for which a call to `memcpy` would take most of the time.
        match run {
            4 => copy(to, from, 4, count),
            8 => copy(to, from, 8, count),
            16 => copy(to, from, 16, count),
            _ => copy(to, from, run, count),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_part_of_an_array_is_packed_and_unpacked_in_pieces_of_any_length() {
        let random = &mut fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let width = [1, 3, 4, 8, 16][random.usize(..5)];
            let shape = [(); MAX_AXES].map(|()| random.usize(1..5));
            let part = shape.map(|extent| match random.usize(..extent) {
                0 => 0..extent,
                start => start..random.usize(start..=extent),
            });
            let strides = dense_strides(&shape);
            let is_inside = |byte: &usize| {
                (0..MAX_AXES).all(|at| part[at].contains(&(byte / width / strides[at] % shape[at])))
            };
            let array = Vec::from_iter((0..width * shape[0] * strides[0]).map(|_| random.u8(1..)));
            let places = Vec::from_iter((0..array.len()).filter(is_inside));
            let (offset, runs) = Runs::of_part(width, &shape, &part);
            assert_eq!(offset + runs.extent(), places.last().map_or(0, |last| last + 1));
            let mut listed = Vec::new();
            runs.for_each(|run| listed.extend(run.map(|place| offset + place)));
            assert_eq!((listed, runs.len()), (places.clone(), places.len()));

            let (mut packed, mut copy) = (vec![0; places.len() + 9], vec![0; array.len()]);
            let step = random.usize(1..50);
            for (number, piece) in packed.chunks_mut(step).enumerate() {
                // SAFETY: both arrays hold the runs, as their extent shows.
                unsafe {
                    runs.pack(array[offset..].as_ptr(), number * step, piece);
                    runs.unpack(copy[offset..].as_mut_ptr(), number * step, piece);
                }
            }
            assert!(packed.into_iter().eq(places.iter().map(|&at| array[at]).chain([0; 9])));
            assert!((0..array.len()).all(|at| copy[at] == array[at] * u8::from(is_inside(&at))));
        }
    }
}
