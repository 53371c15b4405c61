//! The receiving half of a link: order, duplicates, and when to acknowledge.

use std::collections::VecDeque;

use super::{ACK_DELAY, PollTime};
use crate::counters::{Counter, Counters};
use crate::memory::{Block, Pool};
use crate::time::Time;
use crate::wire::CloseReason;
use crate::wire::datagram::{
    ACK_NOW, AckDelay, CLOSE, CONTINUES, DATA, FAILED, GAPS, Grant, Header, PACKET_NUMBER_BASE,
    REPEATED, SHORT_WINDOW, Seq, WINDOW,
};
use crate::wire::frame::MAX_FRAME;

/// A stream is acknowledged at least this often, so that its window keeps moving.
const ACK_EVERY: u32 = 16;

pub(crate) struct Early {
    body: Block,
    flags: u8,
}

pub(crate) struct Receiver {
    expected: Seq,
    /// Entry `i` is for datagram `expected + i`. Empty when there are no gaps.
    pub early: VecDeque<Option<Early>>,
    /// The beginning of a frame that spans datagrams.
    pub partial: Vec<u8>,
    echo: u16,
    /// `NEVER` if that was not measured.
    echo_arrival: Time,
    /// The greatest packet number so far.
    pub greatest: u64,
    unacked: u32,
    saw_duplicate: bool,
    ack_at: Time,
    pub grant: Grant,
    /// The next acknowledgement must not ride on data, which has no place for the grant.
    pub owes_grant: bool,
    pub close_reason: Option<CloseReason>,
}

impl Receiver {
    pub fn new(first: Seq) -> Receiver {
        Receiver {
            expected: first,
            early: VecDeque::new(),
            partial: Vec::new(),
            echo: PACKET_NUMBER_BASE as u16,
            greatest: PACKET_NUMBER_BASE,
            echo_arrival: Time::NEVER,
            unacked: 0,
            saw_duplicate: false,
            ack_at: Time::NEVER,
            grant: Grant::FIRST,
            owes_grant: false,
            close_reason: None,
        }
    }

    /// Whether a datagram is plain data that comes in sequence, with nothing held before it.
    #[inline(always)]
    pub fn expects(&self, header: &Header) -> bool {
        header.flags & !ACK_NOW == DATA && header.seq == self.expected.0 && self.is_clear()
    }

    #[inline(always)]
    pub fn is_clear(&self) -> bool {
        self.early.is_empty() && self.partial.is_empty()
    }

    /// Takes a datagram that it [expects](Receiver::expects).
    #[inline(always)]
    pub fn on_expected(&mut self, header: &Header, number: u64, at: PollTime) {
        (self.expected, self.greatest) = (self.expected.plus(1), self.greatest.max(number));
        self.note_arrival(number, header.has(ACK_NOW), at);
    }

    #[inline(always)]
    fn note_arrival(&mut self, number: u64, is_urgent: bool, at: PollTime) {
        (self.echo, self.echo_arrival) = (number as u16, at.arrival);
        self.unacked += 1;
        // Its sender may be waiting for a wider window.
        self.owes_grant |= is_urgent;
        let delay = if is_urgent || self.unacked >= ACK_EVERY { 0 } else { ACK_DELAY };
        self.ack_at = self.ack_at.min(Time(at.now.0 + delay));
    }

    /// Takes any sequenced datagram. If it comes in sequence, [`Receiver::accept`] is next.
    pub fn on_data(
        &mut self,
        (header, body): (&Header, &[u8]),
        number: u64,
        at: PollTime,
        reorder: &mut Pool,
        counters: &Counters,
    ) -> bool {
        let place = Seq(header.seq.get()).after(self.expected);
        let is_urgent = header.has(ACK_NOW) || self.has_gaps() || place != Some(0);
        match place {
            Some(_) if self.close_reason.is_some() => {
                counters.bump(Counter::Rejected);
                return false;
            }
            Some(0) => {}
            Some(ahead) if self.early.get(ahead).is_none_or(Option::is_none) => {
                // What is dropped here must not be echoed, or it would seem to have arrived.
                // A forger has to guess as well as on a link with a short window.
                let is_near = ahead < WINDOW.min(self.early.len() + SHORT_WINDOW);
                let Some(block) = is_near.then(|| reorder.take()).flatten() else {
                    counters.bump(Counter::StashOverflows);
                    return false;
                };
                reorder.extend(&block, body.len()).copy_from_slice(body);
                self.early.resize_with(self.early.len().max(ahead + 1), || None);
                self.early[ahead] = Some(Early { body: block, flags: header.flags });
                counters.bump(Counter::OutOfOrder);
            }
            _ => {
                counters.bump(Counter::Duplicates);
                self.saw_duplicate = true;
            }
        }
        self.note_arrival(number, is_urgent, at);
        place == Some(0)
    }

    /// Takes the next datagram in sequence. True if that completes a record, which is then
    /// `record`.
    pub fn accept(&mut self, flags: u8, body: &[u8], record: &mut Vec<u8>) -> bool {
        self.expected = self.expected.plus(1);
        self.early.pop_front();
        if flags & CLOSE != 0 {
            let failed = flags & FAILED != 0;
            self.close_reason =
                Some(if failed { CloseReason::Failed } else { CloseReason::Closed });
            return false;
        }
        self.partial.extend_from_slice(body);
        // An overlong frame is passed on too, to be found malformed.
        let is_whole = flags & CONTINUES == 0 || self.partial.len() > MAX_FRAME;
        if is_whole {
            std::mem::swap(&mut self.partial, record);
            self.partial.clear();
        }
        is_whole
    }

    /// Accepts datagrams that came early and are in order now, until one completes a record.
    pub fn accept_early(&mut self, reorder: &mut Pool, record: &mut Vec<u8>) -> bool {
        while self.close_reason.is_none()
            && let Some(Early { body, flags }) = self.early.front_mut().and_then(Option::take)
        {
            let is_whole = self.accept(flags, reorder.bytes(&body), record);
            reorder.release(body);
            if is_whole {
                return true;
            }
        }
        false
    }

    #[inline(always)]
    pub fn has_gaps(&self) -> bool {
        !self.early.is_empty()
    }

    #[inline(always)]
    pub fn owes_ack(&self) -> bool {
        self.unacked > 0
    }

    /// Whether the peer sends without waiting for answers.
    #[inline(always)]
    pub fn is_streaming(&self) -> bool {
        self.unacked > 1
    }

    pub fn is_at_full_rate(&self) -> bool {
        self.unacked >= ACK_EVERY
    }

    /// A sender that `is_new` may not have had the last grant, or may have let it decay.
    pub fn set_grant(&mut self, grant: Grant, is_new: bool) {
        let [old, new] = [self.grant.now(), grant.now()];
        self.owes_grant |= is_new || (self.is_streaming() && old.max(new) >= 2 * old.min(new));
        self.grant = grant;
    }

    #[inline(always)]
    pub fn is_due(&self, now: Time) -> bool {
        now >= self.ack_at || self.owes_grant
    }

    /// When an acknowledgement must leave, with data or without.
    pub fn ack_at(&self) -> Time {
        self.ack_at
    }

    /// A header with what it says about the peer's datagrams. The time is asked for only if the
    /// last arrival was timed.
    #[inline(always)]
    pub fn header(&self, now: impl FnOnce() -> Time) -> Header {
        Header {
            flags: if self.has_gaps() { GAPS } else { 0 }
                | if self.saw_duplicate { REPEATED } else { 0 },
            ack_delay: match self.echo_arrival {
                Time::NEVER => AckDelay::UNKNOWN,
                arrival => AckDelay::new(now().since(arrival)),
            },
            echo: self.echo.into(),
            ack: self.expected.0.into(),
            seq: 0.into(),
            address: 0.into(),
        }
    }

    pub fn bitmap_len(&self) -> usize {
        self.early.len().div_ceil(8)
    }

    /// Writes as much of the bitmap as there is room for.
    pub fn write_bitmap(&self, bitmap: &mut [u8]) {
        bitmap.fill(0);
        for (bit, early) in self.early.iter().take(8 * bitmap.len()).enumerate() {
            bitmap[bit / 8] |= u8::from(early.is_some()) << (bit % 8);
        }
    }

    #[inline(always)]
    pub fn on_ack_sent(&mut self) {
        (self.unacked, self.ack_at, self.saw_duplicate) = (0, Time::NEVER, false);
        self.echo_arrival = Time::NEVER;
    }

    /// Frees all but what it takes to acknowledge a repeated close message.
    pub fn clear(&mut self, reorder: &mut Pool) {
        self.early.drain(..).flatten().for_each(|early| reorder.release(early.body));
        self.partial.clear();
    }
}
