//! The longest of many spans of time, kept without a pause to sort them.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use serde::{Deserialize, Serialize};

/// In nanoseconds. Spans are ordered by length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Span {
    pub len: u64,
    pub end: u64,
}

impl Span {
    pub fn start(self) -> u64 {
        self.end.saturating_sub(self.len)
    }

    pub fn overlap(self, other: Span) -> u64 {
        self.end.min(other.end).saturating_sub(self.start().max(other.start()))
    }
}

#[derive(Default)]
pub(super) struct Largest {
    heap: BinaryHeap<Reverse<Span>>,
    most: usize,
    /// Only what is longer is kept.
    floor: u64,
}

impl Largest {
    pub fn new(most: usize, floor: u64) -> Largest {
        // Filled once, so that its pages are there before the clock starts.
        let mut room = vec![Reverse(Span { len: 1, end: 1 }); most + 1];
        room.clear();
        Largest { heap: room.into(), most, floor }
    }

    #[inline]
    pub fn offer(&mut self, span: Span) {
        if span.len > self.floor {
            self.keep(span);
        }
    }

    #[cold]
    fn keep(&mut self, span: Span) {
        self.heap.push(Reverse(span));
        if self.heap.len() > self.most {
            self.floor = self.heap.pop().map_or(0, |shortest| shortest.0.len);
        }
    }

    /// The longest first.
    pub fn into_sorted(self) -> Vec<Span> {
        self.heap.into_sorted_vec().into_iter().map(|span| span.0).collect()
    }
}
