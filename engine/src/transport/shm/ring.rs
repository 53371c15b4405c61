//! A single-producer, single-consumer ring of records, made of cache lines.
//!
//! A record starts on a line, with an 8-byte flag that holds its length and the number of the
//! lap. The first 56 bytes share that line, so a short message costs the reader one cache miss.
//! The writer stores the flag last, and the reader never writes to a line.
//!
//! A flag of an earlier lap has the wrong number. Payload of an earlier lap could look like
//! anything, so the writer remembers which lines begin with payload, and zeroes such a word
//! before it publishes the record that leads the reader to it.
//!
//! This file holds the protocol alone: it hands out offsets, and the caller moves the bytes.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sys::sync::Word;

pub(super) const LINE: usize = 64;
const FLAG: usize = 8;
/// The length of a record that only fills the ring up to its end.
const SKIP: u32 = u32::MAX;
/// In the length of a record whose bytes are in a cell. That has the cell's number from bit 16 on.
const IN_CELL: u32 = 1 << 31;
/// Claiming more lines than this holds up the reader, who is fetching the last record meanwhile.
const MOST_CLAIMED: usize = 16;

/// The words that a ring's two ends share.
pub(super) trait Shared {
    type Word: Word;

    /// A power of two.
    fn lines(&self) -> usize;
    fn first_word(&self, line: usize) -> &Self::Word;
    /// How many lines the reader has finished with, since the start.
    fn consumed(&self) -> &Self::Word;
    /// A hint that these lines will be written soon.
    fn claim(&self, _lines: Range<usize>) {}
}

/// A place in the ring, in lines since the start.
#[derive(Clone, Copy)]
struct Cursor {
    position: u64,
    lines: usize,
}

impl Cursor {
    #[inline]
    fn line(self) -> usize {
        self.position as usize & (self.lines - 1)
    }

    #[inline]
    fn lines_to_end(self) -> usize {
        self.lines - self.line()
    }

    /// Never zero, so untouched memory holds no flag.
    #[inline]
    fn lap(self) -> u32 {
        (self.position >> self.lines.trailing_zeros()) as u32 | 1 << 31
    }

    #[inline]
    fn payload_offset(self) -> usize {
        self.line() * LINE + FLAG
    }
}

#[inline]
fn lines_for(len: usize) -> usize {
    (FLAG + len).div_ceil(LINE)
}

pub(super) struct Writer<S> {
    pub shared: S,
    /// Where the open record starts.
    head: Cursor,
    /// The bytes in the open record.
    open: usize,
    /// How many it is known to have room for.
    room: usize,
    /// The reader's position when it was last looked at.
    consumed: u64,
    begins_with_payload: Box<[bool]>,
}

impl<S: Shared> Writer<S> {
    pub fn new(shared: S) -> Self {
        let lines = shared.lines();
        let begins_with_payload = vec![false; lines].into();
        let head = Cursor { position: 0, lines };
        Writer { shared, head, open: 0, room: 0, consumed: 0, begins_with_payload }
    }

    /// One line stays free, for the word after the last record.
    #[inline]
    fn free_lines(&self) -> usize {
        self.head.lines - 1 - (self.head.position - self.consumed) as usize
    }

    /// Adds `len` bytes to the open record, and returns the offset at which to write them. It may
    /// publish what was added before. `None` if the ring is full.
    #[inline(always)]
    pub fn append(&mut self, len: usize) -> Option<usize> {
        let fits = self.try_extend(len) || (self.make_room(len) && self.try_extend(len));
        fits.then(|| self.end() - len)
    }

    /// Like [`Writer::append`], if the open record is known to have that room.
    #[inline(always)]
    pub fn try_extend(&mut self, len: usize) -> bool {
        let fits = self.open + len <= self.room;
        if fits {
            self.open += len;
        }
        fits
    }

    /// The offset at which the open record ends.
    #[inline(always)]
    pub fn end(&self) -> usize {
        self.head.payload_offset() + self.open
    }

    #[cold]
    fn make_room(&mut self, len: usize) -> bool {
        self.publish();
        self.consumed = self.look_at_reader();
        let rest = self.head.lines_to_end();
        if lines_for(len) > rest && rest <= self.free_lines() {
            self.commit(SKIP, rest);
        }
        self.room = (self.free_lines().min(self.head.lines_to_end()) * LINE).saturating_sub(FLAG);
        len <= self.room
    }

    #[inline]
    pub fn open_len(&self) -> usize {
        self.open
    }

    /// Publishes the open record, and tells whether there is a line for another.
    #[inline]
    pub fn has_line(&mut self) -> bool {
        self.publish();
        self.room > 0 || self.make_room(1)
    }

    /// Publishes a record whose bytes are in a cell. It follows [`Writer::has_line`].
    #[inline]
    pub fn pass_cell(&mut self, number: u8, len: u16) {
        self.commit(IN_CELL | u32::from(number) << 16 | u32::from(len), 1);
    }

    /// Lets the reader see the open record.
    #[inline(always)]
    pub fn publish(&mut self) {
        if self.open > 0 {
            self.commit(self.open as u32, lines_for(self.open));
            self.open = 0;
        }
    }

    #[inline(always)]
    fn commit(&mut self, len: u32, lines: usize) {
        let start = self.head;
        self.head.position += lines as u64;
        let next = self.head.line();
        if self.begins_with_payload[next] {
            self.begins_with_payload[next] = false;
            self.shared.first_word(next).set(0, Relaxed);
        }
        let flag = u64::from(start.lap()) << 32 | u64::from(len);
        self.shared.first_word(start.line()).set(flag, Release);
        self.room = self.room.saturating_sub(lines * LINE);
        if lines > 1 {
            self.begins_with_payload[start.line() + 1..start.line() + lines].fill(true);
            // The next record is likely to be as long. Its first line is left to the reader.
            if lines <= MOST_CLAIMED {
                self.shared.claim(next + 1..next + 1 + lines.min(self.room / LINE));
            }
        }
    }

    /// Where the open record starts.
    #[inline(always)]
    pub fn position(&self) -> u64 {
        self.head.position
    }

    /// A position that the reader passes when it has read all that was appended so far.
    #[inline]
    pub fn mark(&self) -> u64 {
        self.head.position + u64::from(self.open > 0)
    }

    /// The reader's position, kept within what is possible whatever the other process wrote.
    pub fn look_at_reader(&self) -> u64 {
        self.shared.consumed().get(Acquire).clamp(self.consumed, self.head.position)
    }
}

pub(super) struct Reader<S> {
    pub shared: S,
    tail: Cursor,
    /// So much of the next record has been taken from the staging area.
    pub skip: usize,
}

/// Where a record's bytes are.
#[derive(Clone, Copy)]
pub(crate) struct Record {
    pub offset: usize,
    pub len: usize,
    /// They are in the cell with this number instead.
    pub cell: Option<u8>,
}

/// A flag whose record does not fit in the ring.
#[derive(Debug)]
pub(super) struct Corrupt;

impl<S: Shared> Reader<S> {
    pub fn new(shared: S) -> Self {
        Reader { tail: Cursor { position: 0, lines: shared.lines() }, shared, skip: 0 }
    }

    /// The next record. It stays in place until [`Reader::release`].
    #[inline(always)]
    pub fn peek(&mut self) -> Result<Option<Record>, Corrupt> {
        loop {
            let flag = self.shared.first_word(self.tail.line()).get(Acquire);
            if (flag >> 32) as u32 != self.tail.lap() {
                return Ok(None);
            }
            let len = flag as u32 as usize;
            if flag as u32 == SKIP {
                self.advance(self.tail.lines_to_end());
            } else if lines_for(len) <= self.tail.lines_to_end() && len >= self.skip {
                let offset = self.tail.payload_offset() + self.skip;
                return Ok(Some(Record { offset, len: len - self.skip, cell: None }));
            } else if flag as u32 & IN_CELL != 0 && self.skip == 0 {
                return Ok(Some(Record {
                    offset: 0,
                    len: usize::from(flag as u16),
                    cell: Some((flag >> 16) as u8),
                }));
            } else {
                return Err(Corrupt);
            }
        }
    }

    #[inline]
    pub fn release(&mut self, record: Record) {
        let skipped = std::mem::take(&mut self.skip);
        self.advance(if record.cell.is_some() { 1 } else { lines_for(skipped + record.len) });
    }

    #[inline]
    pub fn position(&self) -> u64 {
        self.tail.position
    }

    /// The writer looks at the position only when the room that it knows of runs out, so this
    /// store nearly always hits the reader's own cache.
    #[inline]
    fn advance(&mut self, lines: usize) {
        self.tail.position += lines as u64;
        self.shared.consumed().set(self.tail.position, Release);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    /// Payload moves as relaxed words, so loom shows stale ones wherever ordering is missing.
    struct Words<W> {
        words: Vec<W>,
        consumed: W,
    }

    impl<W: Word> Shared for Arc<Words<W>> {
        type Word = W;

        fn lines(&self) -> usize {
            self.words.len() * 8 / LINE
        }

        fn first_word(&self, line: usize) -> &W {
            &self.words[line * LINE / 8]
        }

        fn consumed(&self) -> &W {
            &self.consumed
        }
    }

    type Ends<W> = (Writer<Arc<Words<W>>>, Reader<Arc<Words<W>>>);

    fn ring<W: Word>(lines: usize) -> Ends<W> {
        let words = (0..lines * LINE / 8).map(|_| W::default()).collect();
        let shared = Arc::new(Words { words, consumed: W::default() });
        (Writer::new(shared.clone()), Reader::new(shared))
    }

    /// Payload that is exactly the flag of a short record on the lap after `lap`.
    fn forgery(lap: u64, record: usize) -> u64 {
        (lap + 1) << 32 | 1 << 63 | (8 + record as u64 % 40)
    }

    /// Writes the last word of the record, and each that begins a line.
    fn touched(offset: usize, len: usize) -> impl Iterator<Item = usize> {
        let last = (offset + len) / 8 - 1;
        (offset / 8..=last).filter(move |&word| word == last || word % 8 == 0)
    }

    fn try_write<W: Word>(writer: &mut Writer<Arc<Words<W>>>, number: usize, len: usize) -> bool {
        let Some(offset) = writer.append(len) else { return false };
        let value = forgery(writer.head.position / writer.head.lines as u64, number);
        touched(offset, len).for_each(|word| writer.shared.words[word].set(value, Relaxed));
        writer.publish();
        true
    }

    fn try_read<W: Word>(reader: &mut Reader<Arc<Words<W>>>, number: usize, len: usize) -> bool {
        let Some(record) = reader.peek().unwrap() else { return false };
        assert_eq!(record.len, len, "record {number}");
        let value = forgery(reader.tail.position / reader.tail.lines as u64, number);
        for word in touched(record.offset, len) {
            assert_eq!(reader.shared.words[word].get(Relaxed), value, "record {number}");
        }
        reader.release(record);
        true
    }

    fn check_with_loom(lengths: &'static [usize]) {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(3);
        model.check(move || {
            let (mut writer, mut reader) = ring::<loom::sync::atomic::AtomicU64>(4);
            let writing = loom::thread::spawn(move || {
                for (number, &len) in lengths.iter().enumerate() {
                    while !try_write(&mut writer, number, len) {
                        loom::thread::yield_now();
                    }
                }
            });
            for (number, &len) in lengths.iter().enumerate() {
                while !try_read(&mut reader, number, len) {
                    loom::thread::yield_now();
                }
            }
            assert!(reader.peek().unwrap().is_none());
            writing.join().unwrap();
        });
    }

    #[test]
    fn loom_payload_never_passes_for_a_flag_on_the_next_lap() {
        check_with_loom(&[64, 64, 48]);
    }

    #[test]
    fn loom_a_record_that_skips_the_end_waits_for_the_reader() {
        check_with_loom(&[128, 64]);
    }

    #[test]
    fn records_of_any_length_survive_many_laps() {
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let lengths: Vec<_> = (0..2000).map(|_| 8 * random.usize(1..60)).collect();
            let (mut writer, mut reader) = ring::<std::sync::atomic::AtomicU64>(16);
            let (mut written, mut read) = (0, 0);
            while read < lengths.len() {
                if written < lengths.len() && random.bool() {
                    written += usize::from(try_write(&mut writer, written, lengths[written]));
                } else {
                    let found = try_read(&mut reader, read, lengths[read]);
                    assert_eq!(found, read < written, "seed {seed}");
                    read += usize::from(found);
                }
            }
        }
    }

    #[test]
    fn a_flag_that_points_past_the_end_is_refused() {
        let (writer, mut reader) = ring::<std::sync::atomic::AtomicU64>(4);
        writer.shared.words[0].set(1 << 63 | 4096, Relaxed);
        assert!(reader.peek().is_err());
    }
}
