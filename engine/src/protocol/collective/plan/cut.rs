//! Checks the length of a collective's buffer, and cuts it into blocks.

use std::fmt::Display;

use super::builder::Blocks;
use crate::error::{Error, Result};
use crate::protocol::collective::args::Order;
use crate::protocol::collective::buffers::{Area, Span};

/// One of a collective's buffers.
#[derive(Clone, Copy)]
pub(super) struct Side<'a> {
    pub span: Span,
    /// What the program calls it.
    pub name: &'static str,
    /// The element at which each of its blocks starts.
    pub displacements: Option<&'a [usize]>,
    pub order: &'a Order<'a>,
}

/// Where the blocks of a buffer lie.
pub(super) struct Cut<'a> {
    /// With no displacements, it ends with the last block.
    pub whole: Span,
    edges: Edges<'a>,
    displacements: Option<&'a [usize]>,
    unit: usize,
}

enum Edges<'a> {
    /// Each block has this length.
    Equal(usize),
    At(&'a [usize]),
}

impl<'a> Side<'a> {
    fn unit(self) -> usize {
        self.order.form.width
    }

    #[cold]
    fn wrong_length(self, complaint: impl Display) -> Error {
        let (name, len) = (self.name, self.span.len / self.unit());
        let details =
            format!("the {name} of {} has {len} elements, {complaint}", self.order.name());
        Error::invalid_with("a buffer has the wrong length", details)
    }

    /// Its first `len` bytes, which it needs for the reason given. Only an output may have more: the
    /// rest of an input would be left out without a word.
    pub fn fit(self, len: usize, reason: impl Display) -> Result<Span> {
        if len == self.span.len || (len < self.span.len && self.span.area == Area::Output) {
            return Ok(self.span.part(0..len));
        }
        Err(self.wrong_length(format_args!("but needs {}, {reason}", len / self.unit())))
    }

    fn cut(self, whole: Span, edges: Edges<'a>) -> Cut<'a> {
        Cut { whole, edges, displacements: self.displacements, unit: self.unit() }
    }

    /// Into equal blocks that fill it.
    pub fn divide(self, blocks: usize) -> Result<Cut<'a>> {
        if !(self.span.len / self.unit()).is_multiple_of(blocks) {
            return Err(self.wrong_length(format_args!("which do not divide into {blocks} blocks")));
        }
        Ok(self.cut(self.span, Edges::Equal(self.span.len / blocks)))
    }

    /// Into equal blocks of `len` bytes.
    pub fn repeat(self, blocks: usize, len: usize) -> Result<Cut<'a>> {
        let reason = format_args!("for {blocks} blocks of {}", len / self.unit());
        Ok(self.cut(self.fit(len.saturating_mul(blocks), reason)?, Edges::Equal(len)))
    }

    /// Into blocks with these counts. `is_written` if they are received into.
    pub fn by_counts(
        self,
        (blocks, counts): (usize, &[usize]),
        is_written: bool,
        offsets: &'a mut Vec<usize>,
    ) -> Result<Cut<'a>> {
        for (list, what) in [(Some(counts), "counts"), (self.displacements, "displacements")] {
            if let Some(len) = list.map(<[usize]>::len).filter(|&len| len != blocks) {
                let (name, collective) = (self.name, self.order.name());
                return Err(Error::invalid_with(
                    "a list has the wrong length",
                    format_args!(
                        "the {name} of {collective} has {blocks} blocks, but {len} {what}"
                    ),
                ));
            }
        }
        if let Some(displacements) = self.displacements {
            self.check_displacements(counts, displacements, is_written, offsets)?;
        }
        offsets.clear();
        offsets.push(0);
        for (at, count) in counts.iter().enumerate() {
            offsets.push(offsets[at].saturating_add(count.saturating_mul(self.unit())));
        }
        let whole = match self.displacements {
            Some(_) => self.span,
            None => self.fit(offsets[blocks], "which is the sum of its counts")?,
        };
        Ok(self.cut(whole, Edges::At(offsets)))
    }

    /// An empty block may have any displacement.
    fn check_displacements(
        self,
        counts: &[usize],
        starts: &[usize],
        is_written: bool,
        sorted: &mut Vec<usize>,
    ) -> Result<()> {
        let range = |block: usize| starts[block]..starts[block].saturating_add(counts[block]);
        sorted.clear();
        sorted.extend((0..counts.len()).filter(|&block| counts[block] > 0));
        if let Some(&block) = sorted.iter().find(|&&it| range(it).end > self.span.len / self.unit())
        {
            return Err(
                self.wrong_length(format_args!("but block {block} is at {:?}", range(block)))
            );
        }
        sorted.sort_unstable_by_key(|&block| starts[block]);
        match sorted.windows(2).find(|pair| is_written && range(pair[0]).end > starts[pair[1]]) {
            Some(&[a, b]) => Err(Error::invalid_with(
                "blocks that are received into overlap",
                format_args!(
                    "in the {} of {}, block {a} is at {:?} and block {b} at {:?}",
                    self.name,
                    self.order.name(),
                    range(a),
                    range(b)
                ),
            )),
            _ => Ok(()),
        }
    }
}

impl Cut<'_> {
    /// For a rank that has only its own block.
    pub fn equal(len: usize) -> Cut<'static> {
        Cut { whole: Span::EMPTY, edges: Edges::Equal(len), displacements: None, unit: 1 }
    }

    fn edge(&self, block: usize) -> usize {
        match self.edges {
            Edges::Equal(len) => block * len,
            Edges::At(offsets) => offsets[block],
        }
    }

    pub fn with_blocks<T>(&self, work: impl FnOnce(Blocks<'_>) -> T) -> T {
        let edge = |block| self.edge(block);
        let start = |block: usize| match self.displacements {
            Some(starts) if edge(block + 1) > edge(block) => starts[block] * self.unit,
            _ => 0,
        };
        work(Blocks { edge: &edge, start: self.displacements.map(|_| &start as _) })
    }

    pub fn block(&self, block: usize) -> Span {
        self.with_blocks(|blocks| blocks.one(self.whole, block))
    }
}
