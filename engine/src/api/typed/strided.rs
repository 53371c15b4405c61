//! Views of parts of an array, such as a column or a face.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Index, IndexMut, Range};
use std::ptr::NonNull;

use super::data::width_of;
use crate::error::{Error, Result};
use crate::memory::{MAX_AXES, Place, Runs, dense_strides};
use crate::reduction::Plain;

/// A part of an array with `N` axes, up to four, which can be read and sent without packing.
///
/// The last axis varies fastest, as in C. `view[[i, j]]` is an element, and with two axes `view[i]`
/// is a row. As for a slice, an index beyond the end panics.
///
/// ```
/// use spinwire::{Config, Core, Strided, StridedMut, Tag};
///
/// let mut core = Core::open(Config::default())?;
/// let (world, from, mut to) = (core.world(), [1, 2, 3, 4, 5, 6], [0; 6]);
/// let last_column = Strided::new(&from, [2, 3])?.part([0..2, 2..3])?;
/// let mut first_column = StridedMut::new(&mut to, [2, 3])?.part([0..2, 0..1])?;
/// world.sendrecv(&mut core, (0, Tag(0), &last_column), (0, Tag(0), &mut first_column))?;
/// assert_eq!(to, [3, 0, 0, 6, 0, 0]);
/// # Ok::<(), spinwire::Error>(())
/// ```
#[derive(Clone, Copy)]
#[doc(alias = "MPI_Type_create_subarray")]
pub struct Strided<'a, T, const N: usize>(pub(super) Elements<T, N>, PhantomData<&'a [T]>);

/// A [`Strided`] view that can also be written and received into.
///
/// [`StridedMut::split_at`] gives parts that are used at the same time, such as a ghost column that
/// is being received and the cells beside it.
pub struct StridedMut<'a, T, const N: usize>(pub(super) Elements<T, N>, PhantomData<&'a mut [T]>);

/// They lie within one slice, and no two indices name the same one.
#[derive(Clone, Copy)]
pub(super) struct Elements<T, const N: usize> {
    start: NonNull<T>,
    extents: [usize; N],
    /// The last is 1.
    strides: [usize; N],
}

// SAFETY: it stands for the reference in its view's marker, which decides what may cross threads.
unsafe impl<T, const N: usize> Send for Elements<T, N> {}
// SAFETY: as for `Send`.
unsafe impl<T, const N: usize> Sync for Elements<T, N> {}

impl<T: Plain, const N: usize> Elements<T, N> {
    fn dense(data: NonNull<[T]>, shape: [usize; N]) -> Result<Self> {
        const { assert!(N >= 1 && N <= MAX_AXES, "a strided view has 1 to 4 axes") };
        let len = shape.iter().try_fold(1, |len: usize, &extent| len.checked_mul(extent));
        if len != Some(data.len()) {
            return Err(Error::invalid_with(
                "a buffer has the wrong length",
                format_args!("the array has {} elements, but its shape is {shape:?}", data.len()),
            ));
        }
        Ok(Elements { start: data.cast(), extents: shape, strides: dense_strides(&shape) })
    }

    #[inline]
    fn offset(&self, index: [usize; N]) -> usize {
        index.iter().zip(self.strides).map(|(index, stride)| index * stride).sum()
    }

    #[inline]
    fn part(self, ranges: [Range<usize>; N]) -> Result<Self> {
        if ranges
            .iter()
            .zip(self.extents)
            .any(|(range, end)| range.start > range.end || range.end > end)
        {
            return Err(Error::invalid_with(
                "a part does not lie within its array",
                format_args!("it is {ranges:?}, and the shape is {:?}", self.extents),
            ));
        }
        let extents = ranges.each_ref().map(Range::len);
        let first =
            if extents.contains(&0) { 0 } else { self.offset(ranges.map(|range| range.start)) };
        // SAFETY: that is one of the elements, or the start itself.
        Ok(Elements { start: unsafe { self.start.add(first) }, extents, ..self })
    }

    fn split_at(self, axis: usize, index: usize) -> Result<[Self; 2]> {
        let end = *self.extents.get(axis).ok_or_else(|| {
            Error::invalid_with(
                "there is no such axis",
                format_args!("it is {axis}, and the array has {N}"),
            )
        })?;
        let half = |range: Range<usize>| {
            self.part(std::array::from_fn(|at| {
                if at == axis { range.clone() } else { 0..self.extents[at] }
            }))
        };
        Ok([half(0..index)?, half(index..end)?])
    }

    #[inline]
    #[track_caller]
    fn element(&self, index: [usize; N]) -> NonNull<T> {
        let is_inside = index.iter().zip(self.extents).all(|(&index, extent)| index < extent);
        assert!(is_inside, "the index {index:?} is beyond the shape {:?}", self.extents);
        // SAFETY: that is one of the elements.
        unsafe { self.start.add(self.offset(index)) }
    }

    /// Each has at least one element.
    fn rows(self) -> impl Iterator<Item = NonNull<[T]>> {
        let count =
            if self.extents.contains(&0) { 0 } else { self.extents[..N - 1].iter().product() };
        (0..count).map(move |mut number: usize| {
            let mut index = [0; N];
            for axis in (0..N - 1).rev() {
                (index[axis], number) = (number % self.extents[axis], number / self.extents[axis]);
            }
            NonNull::slice_from_raw_parts(self.element(index), self.extents[N - 1])
        })
    }

    #[inline]
    pub fn place(&self) -> Place {
        Place::of_runs(self.start.cast(), Runs::of(width_of::<T>(), &self.extents, &self.strides))
    }
}

impl<T: Plain> Elements<T, 2> {
    fn vector(data: NonNull<[T]>, blocks: usize, block: usize, stride: usize) -> Result<Self> {
        let end = match blocks.checked_sub(1).filter(|_| block > 0) {
            Some(before) => before.saturating_mul(stride).saturating_add(block),
            None => 0,
        };
        if block > stride || end > data.len() {
            return Err(Error::invalid_with(
                "blocks must lie within their array, and not overlap",
                format_args!(
                    "it has {} elements, for {blocks} blocks of {block} that start {stride} apart",
                    data.len()
                ),
            ));
        }
        Ok(Elements { start: data.cast(), extents: [blocks, block], strides: [stride, 1] })
    }

    #[inline]
    #[track_caller]
    fn row(&self, row: usize) -> NonNull<[T]> {
        let is_empty = self.extents[1] == 0 && row < self.extents[0];
        NonNull::slice_from_raw_parts(
            if is_empty { self.start } else { self.element([row, 0]) },
            self.extents[1],
        )
    }
}

impl<'a, T: Plain, const N: usize> Strided<'a, T, N> {
    /// All of an array with this shape.
    pub fn new(data: &'a [T], shape: [usize; N]) -> Result<Self> {
        Ok(Strided(Elements::dense(data.into(), shape)?, PhantomData))
    }

    /// A part of an array, of which the rest may be in use elsewhere.
    ///
    /// # Safety
    ///
    /// The part may be read during `'a`, and nothing writes it.
    pub(crate) unsafe fn within(
        data: NonNull<[T]>,
        shape: [usize; N],
        part: [Range<usize>; N],
    ) -> Result<Self> {
        Ok(Strided(Elements::dense(data, shape)?.part(part)?, PhantomData))
    }

    /// The number of elements along each axis.
    #[inline]
    pub fn shape(&self) -> [usize; N] {
        self.0.extents
    }

    /// The elements with these indices along each axis, which then count from 0.
    #[inline]
    pub fn part(self, ranges: [Range<usize>; N]) -> Result<Self> {
        Ok(Strided(self.0.part(ranges)?, PhantomData))
    }

    /// The runs along the last axis, in order.
    pub fn rows(self) -> impl Iterator<Item = &'a [T]> {
        // SAFETY: the view borrows its elements for `'a`.
        self.0.rows().map(|row| unsafe { row.as_ref() })
    }
}

impl<'a, T: Plain> Strided<'a, T, 2> {
    /// So many `blocks` of `block` elements, which start `stride` elements apart. A column of a
    /// matrix is `Strided::vector(&matrix[column..], rows, 1, columns)`.
    #[doc(alias = "MPI_Type_vector")]
    pub fn vector(data: &'a [T], blocks: usize, block: usize, stride: usize) -> Result<Self> {
        Ok(Strided(Elements::vector(data.into(), blocks, block, stride)?, PhantomData))
    }
}

impl<'a, T: Plain, const N: usize> StridedMut<'a, T, N> {
    /// As [`Strided::new`].
    pub fn new(data: &'a mut [T], shape: [usize; N]) -> Result<Self> {
        Ok(StridedMut(Elements::dense(data.into(), shape)?, PhantomData))
    }

    /// As [`Strided::shape`].
    #[inline]
    pub fn shape(&self) -> [usize; N] {
        self.0.extents
    }

    /// As [`Strided::part`]. To use the whole again afterwards, [reborrow](StridedMut::reborrow) it.
    #[inline]
    pub fn part(self, ranges: [Range<usize>; N]) -> Result<Self> {
        Ok(StridedMut(self.0.part(ranges)?, PhantomData))
    }

    /// The elements before `index` along an axis, and the rest.
    pub fn split_at(self, axis: usize, index: usize) -> Result<(Self, Self)> {
        let [before, rest] = self.0.split_at(axis, index)?;
        Ok((StridedMut(before, PhantomData), StridedMut(rest, PhantomData)))
    }

    /// The same elements, for a shorter time.
    #[inline]
    pub fn reborrow(&mut self) -> StridedMut<'_, T, N> {
        StridedMut(self.0, PhantomData)
    }

    /// The same elements, to be read.
    #[inline]
    pub fn view(&self) -> Strided<'_, T, N> {
        Strided(self.0, PhantomData)
    }

    /// As [`Strided::rows`].
    ///
    /// ```
    /// let mut cells = [0; 6];
    /// spinwire::StridedMut::vector(&mut cells, 2, 2, 3)?.rows_mut().for_each(|row| row.fill(1));
    /// assert_eq!(cells, [1, 1, 0, 1, 1, 0]);
    /// # Ok::<(), spinwire::Error>(())
    /// ```
    pub fn rows_mut(&mut self) -> impl Iterator<Item = &mut [T]> {
        // SAFETY: the view has its elements to itself, and no two rows share one.
        self.0.rows().map(|mut row| unsafe { row.as_mut() })
    }
}

impl<'a, T: Plain> StridedMut<'a, T, 2> {
    /// As [`Strided::vector`].
    pub fn vector(data: &'a mut [T], blocks: usize, block: usize, stride: usize) -> Result<Self> {
        Ok(StridedMut(Elements::vector(data.into(), blocks, block, stride)?, PhantomData))
    }
}

impl<'a, T: Plain, const N: usize> From<StridedMut<'a, T, N>> for Strided<'a, T, N> {
    fn from(view: StridedMut<'a, T, N>) -> Self {
        Strided(view.0, PhantomData)
    }
}

macro_rules! reading {
    ($($view:ident),+) => {$(
        impl<T: Plain, const N: usize> Index<[usize; N]> for $view<'_, T, N> {
            type Output = T;

            #[inline]
            fn index(&self, index: [usize; N]) -> &T {
                // SAFETY: the view borrows its elements.
                unsafe { self.0.element(index).as_ref() }
            }
        }

        impl<T: Plain> Index<usize> for $view<'_, T, 2> {
            type Output = [T];

            #[inline]
            fn index(&self, row: usize) -> &[T] {
                // SAFETY: the view borrows its elements.
                unsafe { self.0.row(row).as_ref() }
            }
        }

        impl<T, const N: usize> fmt::Debug for $view<'_, T, N> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($view)).field("shape", &self.0.extents).finish_non_exhaustive()
            }
        }
    )+};
}

reading!(Strided, StridedMut);

impl<T: Plain, const N: usize> IndexMut<[usize; N]> for StridedMut<'_, T, N> {
    #[inline]
    fn index_mut(&mut self, index: [usize; N]) -> &mut T {
        // SAFETY: the view has its elements to itself.
        unsafe { self.0.element(index).as_mut() }
    }
}

impl<T: Plain> IndexMut<usize> for StridedMut<'_, T, 2> {
    #[inline]
    fn index_mut(&mut self, row: usize) -> &mut [T] {
        // SAFETY: the view has its elements to itself.
        unsafe { self.0.row(row).as_mut() }
    }
}
