//! The memory that a collective works in, and ranges of it.

use std::ops::Range;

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

    pub fn overlaps(self, other: Span) -> bool {
        let end = (self.start + self.len).min(other.start + other.len);
        self.area == other.area && self.start.max(other.start) < end
    }
}

pub(super) struct Buffers<'a> {
    pub input: &'a [u8],
    pub output: &'a mut [u8],
    /// The plan's scratch, and after it the staging area of a custom operation.
    pub scratch: &'a mut [u8],
}

impl Buffers<'_> {
    #[inline(always)]
    pub fn read(&self, span: Span) -> &[u8] {
        let area: &[u8] = match span.area {
            Area::Input => self.input,
            Area::Output => self.output,
            Area::Scratch => self.scratch,
        };
        &area[span.start..][..span.len]
    }

    #[inline(always)]
    pub fn write(&mut self, span: Span) -> &mut [u8] {
        let area = if span.area == Area::Output { &mut self.output } else { &mut self.scratch };
        &mut area[span.start..][..span.len]
    }

    /// Two spans of one length, which are the same or do not overlap. The first is `None` if they
    /// are the same.
    #[inline(always)]
    pub fn both(&mut self, from: Span, to: Span) -> (Option<&[u8]>, &mut [u8]) {
        let (target, other) = match to.area {
            Area::Output => (&mut *self.output, &*self.scratch),
            _ => (&mut *self.scratch, &*self.output),
        };
        if from.area != to.area {
            let source = if from.area == Area::Input { self.input } else { other };
            (Some(&source[from.start..][..to.len]), &mut target[to.start..][..to.len])
        } else if from.start == to.start {
            (None, &mut target[to.start..][..to.len])
        } else if from.start < to.start {
            let (front, back) = target.split_at_mut(to.start);
            (Some(&front[from.start..][..to.len]), &mut back[..to.len])
        } else {
            let (front, back) = target.split_at_mut(from.start);
            (Some(&back[..to.len]), &mut front[to.start..][..to.len])
        }
    }
}
