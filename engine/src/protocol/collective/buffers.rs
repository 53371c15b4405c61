//! The memory that a collective works in, and ranges of it.

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;

use crate::memory::{Buffer, Runs};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Area {
    /// Never written.
    Input,
    Output,
    Scratch,
}

/// A range of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Span {
    pub area: Area,
    pub start: usize,
    pub len: usize,
}

impl Span {
    pub const EMPTY: Span = Span { area: Area::Output, start: 0, len: 0 };

    /// The part at these offsets.
    #[inline]
    pub fn part(self, range: Range<usize>) -> Span {
        debug_assert!(range.start <= range.end && range.end <= self.len);
        Span { area: self.area, start: self.start + range.start, len: range.end - range.start }
    }

    #[inline(always)]
    pub fn overlaps(self, other: Span) -> bool {
        let end = (self.start + self.len).min(other.start + other.len);
        self.area == other.area && self.start.max(other.start) < end
    }
}

/// A task's three areas. The transfer layer may have spans of them, so no reference is ever made to
/// more than the span in use. A plan keeps the spans of one round apart.
pub(super) struct Buffers<'a> {
    /// In the order of [`Area`]. The scratch ends with the staging area of a custom operation.
    areas: [*mut [u8]; 3],
    task: PhantomData<&'a mut [u8]>,
}

impl Buffers<'_> {
    /// # Safety
    ///
    /// The areas hold initialised bytes, and stay for as long as this. The last two are apart from
    /// each other and the first, may be written, and are used by nothing but the task and its
    /// transfers, except that the program may read what no step writes.
    #[inline(always)]
    pub unsafe fn new(areas: [*mut [u8]; 3]) -> Self {
        Buffers { areas, task: PhantomData }
    }

    #[inline(always)]
    fn locate(&self, Span { area, start, len }: Span) -> *mut [u8] {
        let area = self.areas[area as usize];
        assert!(start <= area.len() && len <= area.len() - start);
        std::ptr::slice_from_raw_parts_mut(area.cast::<u8>().wrapping_add(start), len)
    }

    #[inline(always)]
    pub fn read(&self, span: Span) -> &[u8] {
        // SAFETY: it lies within its area, and writing takes `&mut self`.
        unsafe { &*self.locate(span) }
    }

    #[inline(always)]
    pub fn write(&mut self, span: Span) -> &mut [u8] {
        self.operands(None, span).1
    }

    /// `to`, and a span to read meanwhile that does not overlap it.
    #[inline(always)]
    fn operands(&mut self, from: Option<Span>, to: Span) -> (Option<&[u8]>, &mut [u8]) {
        assert!(to.area != Area::Input && !from.is_some_and(|from| from.overlaps(to)));
        // SAFETY: they lie within their areas and apart, and `to` is in one that may be written.
        unsafe { (from.map(|from| &*self.locate(from)), &mut *self.locate(to)) }
    }

    /// Two spans of one length, which are the same or do not overlap. The first is `None` if they
    /// are the same.
    #[inline(always)]
    pub fn both(&mut self, from: Span, to: Span) -> (Option<&[u8]>, &mut [u8]) {
        self.operands(Some(from).filter(|from| (from.area, from.start) != (to.area, to.start)), to)
    }

    /// [`Buffers::both`], after a third span that does not overlap `to`.
    pub fn three(
        &mut self,
        other: Span,
        from: Span,
        to: Span,
    ) -> (&[u8], Option<&[u8]>, &mut [u8]) {
        assert!(!other.overlaps(to));
        // SAFETY: it lies within its area, and apart from the one span that is written.
        let other = unsafe { &*self.locate(other) };
        let (from, to) = self.both(from, to);
        (other, from, to)
    }

    /// Packs the runs in `from` into the scratch. Their gaps are not touched.
    pub fn pack(&mut self, from: Span, runs: &Runs, to: Span) {
        assert!(runs.extent() <= from.len && from.area != to.area);
        let start = self.locate(from).cast();
        // SAFETY: the runs lie within their area, which is another than the one that is written.
        unsafe { runs.pack(start, 0, self.write(to)) }
    }

    /// Unpacks the scratch into the runs in `to`. Their gaps are not touched, so the program may be
    /// reading those.
    pub fn unpack(&mut self, from: Span, runs: &Runs, to: Span) {
        assert!(runs.extent() <= to.len && to.area == Area::Output && from.area != to.area);
        // SAFETY: the runs lie within the output, which may be written, and `from` in another area.
        unsafe { runs.unpack(self.locate(to).cast(), 0, self.read(from)) }
    }

    /// A span for the transfer layer.
    ///
    /// # Safety
    ///
    /// The task keeps its areas until the buffer has come back. Meanwhile nothing else writes the
    /// span or, if the buffer is written, reads it. One in the input is not written.
    pub unsafe fn lend(&mut self, span: Span) -> Buffer {
        // SAFETY: the caller has promised what a borrowed buffer needs.
        NonNull::new(self.locate(span))
            .map_or_else(Buffer::default, |bytes| unsafe { Buffer::borrowed(bytes) })
    }
}
