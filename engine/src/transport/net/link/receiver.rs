//! The receiving half of a link: order, duplicates, and when to acknowledge.

use std::collections::VecDeque;

use super::{ACK_DELAY, Moment};
use crate::counters::{Counter, Counters};
use crate::memory::{Block, Pool};
use crate::time::{MICROSECOND, Time};
use crate::wire::CloseReason;
use crate::wire::datagram::{
    ACK_NOW, Bitmap, CONTINUES, FAILED, GAPS, GOODBYE, Header, REPEATED, SERIAL_BASE, Seq, WINDOW,
};
use crate::wire::frame::MAX_FRAME;

/// A stream is acknowledged at least this often, so that its window keeps moving.
const ACK_EVERY: u32 = 16;

pub(super) struct Early {
    body: Block,
    flags: u8,
}

pub(super) struct Receiver {
    expected: Seq,
    /// Entry `i` is for datagram `expected + i`. Empty when there are no gaps.
    pub early: VecDeque<Option<Early>>,
    /// The beginning of a frame that spans datagrams.
    pub partial: Vec<u8>,
    echo: u16,
    echo_arrival: Time,
    unacked: u32,
    saw_duplicate: bool,
    ack_at: Time,
    pub farewell: Option<CloseReason>,
}

impl Receiver {
    pub fn new() -> Receiver {
        Receiver {
            expected: Seq::FIRST,
            early: VecDeque::new(),
            partial: Vec::new(),
            echo: SERIAL_BASE,
            echo_arrival: Time::default(),
            unacked: 0,
            saw_duplicate: false,
            ack_at: Time::NEVER,
            farewell: None,
        }
    }

    /// Takes a sequenced datagram, and passes on every record that it completes.
    #[inline]
    pub fn on_data(
        &mut self,
        (header, body): (&Header, &[u8]),
        at: Moment,
        stash: &mut Pool,
        counters: &Counters,
        deliver: &mut impl FnMut(&[u8]),
    ) {
        let mut urgent = header.has(ACK_NOW) || self.has_gaps();
        match Seq(header.seq.get()).after(self.expected) {
            Some(_) if self.farewell.is_some() => return counters.bump(Counter::Rejected),
            Some(0) => {
                self.accept(header.flags, body, deliver);
                while let Some(Early { body, flags }) =
                    self.early.front_mut().and_then(Option::take)
                {
                    self.accept(flags, stash.bytes(&body), deliver);
                    stash.release(body);
                }
            }
            Some(ahead) if self.early.get(ahead).is_none_or(Option::is_none) => {
                // What is dropped here must not be echoed, or it would seem to have arrived.
                let block = if ahead < WINDOW { stash.take() } else { None };
                let Some(block) = block else { return counters.bump(Counter::StashOverflows) };
                stash.extend(&block, body.len()).copy_from_slice(body);
                self.early.resize_with(self.early.len().max(ahead + 1), || None);
                self.early[ahead] = Some(Early { body: block, flags: header.flags });
                counters.bump(Counter::OutOfOrder);
                urgent = true;
            }
            _ => {
                counters.bump(Counter::Duplicates);
                (urgent, self.saw_duplicate) = (true, true);
            }
        }
        (self.echo, self.echo_arrival) = (header.serial.get(), at.arrival);
        self.unacked += 1;
        let delay = if urgent || self.unacked >= ACK_EVERY { 0 } else { ACK_DELAY };
        self.ack_at = self.ack_at.min(at.now + delay);
    }

    #[inline]
    fn accept(&mut self, flags: u8, body: &[u8], deliver: &mut impl FnMut(&[u8])) {
        self.expected = self.expected.plus(1);
        self.early.pop_front();
        if flags & GOODBYE != 0 {
            let failed = flags & FAILED != 0;
            self.farewell = Some(if failed { CloseReason::Failed } else { CloseReason::Closed });
        } else if flags & CONTINUES == 0 && self.partial.is_empty() {
            deliver(body);
        } else {
            self.partial.extend_from_slice(body);
            // An overlong frame is passed on too, to be found malformed.
            if flags & CONTINUES == 0 || self.partial.len() > MAX_FRAME {
                deliver(&self.partial);
                self.partial.clear();
            }
        }
    }

    fn has_gaps(&self) -> bool {
        !self.early.is_empty()
    }

    /// When an acknowledgement must leave, with data or without.
    pub fn ack_at(&self) -> Time {
        self.ack_at
    }

    /// Fills in what a header says about the peer's datagrams.
    #[inline]
    pub fn stamp(&self, header: &mut Header, now: Time) {
        let waited = now.since(self.echo_arrival) / MICROSECOND;
        header.flags =
            if self.has_gaps() { GAPS } else { 0 } | if self.saw_duplicate { REPEATED } else { 0 };
        header.ack = self.expected.0.into();
        header.echo = self.echo.into();
        header.ack_delay = u16::try_from(waited).unwrap_or(u16::MAX).into();
    }

    pub fn bitmap(&self) -> Bitmap {
        let mut bitmap = Bitmap::default();
        for (bit, early) in self.early.iter().enumerate() {
            bitmap[bit / 8] |= u8::from(early.is_some()) << (bit % 8);
        }
        bitmap
    }

    pub fn on_ack_sent(&mut self) {
        (self.unacked, self.ack_at, self.saw_duplicate) = (0, Time::NEVER, false);
    }

    /// Frees all but what it takes to acknowledge a repeated goodbye.
    pub fn clear(&mut self, stash: &mut Pool) {
        self.early.drain(..).flatten().for_each(|early| stash.release(early.body));
        self.partial.clear();
    }
}
