//! A link's datagrams from when they are packed until they are acknowledged.

use super::ring::Ring;
use crate::memory::{Block, Pool, ZeroCopyPart, write_frame};
use crate::time::Time;
use crate::wire::datagram::{CONTINUES, SHORT_WINDOW};
use crate::wire::frame::{HEAD, Head, Outgoing};

/// Places in the window that large messages leave to small ones.
const RESERVED: usize = 48;
/// A bulk frame fills up a datagram that has room for so many of its bytes.
const SHORTEST_PIECE: usize = 256;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum DatagramStage {
    #[default]
    Unsent,
    InFlight,
    /// Waits to be sent again.
    Lost,
    /// Acknowledged selectively, and kept only for its place.
    Arrived,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Transmission {
    pub number: u64,
    pub at: Time,
}

#[derive(Default)]
pub(super) struct Datagram {
    pub body: Option<Block>,
    /// The body, while it has given its block back.
    pub spilled: Option<Box<[u8]>>,
    pub flags: u8,
    pub stage: DatagramStage,
    /// The clock was read for its transmissions. If not, they left somewhat after their times.
    pub is_timed: bool,
    pub first: Transmission,
    pub last: Transmission,
}

pub(super) struct Queue {
    pub datagrams: Ring<Datagram>,
    /// The longest body that the path is known to carry. Those that are packed may be longer.
    pub max_body: usize,
    /// The most datagrams that it may hold.
    pub most: usize,
    /// Whether the last datagram can take more frames.
    open: bool,
    /// How many datagrams, from the front, it takes to deliver every eager message.
    messages_end: usize,
    /// Whether any datagram may be spilled.
    pub is_spilled: bool,
}

impl Queue {
    pub fn new(max_body: usize) -> Queue {
        Queue {
            datagrams: Ring::default(),
            max_body,
            most: SHORT_WINDOW,
            open: false,
            messages_end: 0,
            is_spilled: false,
        }
    }

    /// The last datagram's body, if that may take more frames.
    #[inline(always)]
    fn open_body(&self) -> Option<&Block> {
        let last = self.datagrams.get(self.datagrams.len().wrapping_sub(1))?;
        last.body.as_ref().filter(|_| self.open && last.stage == DatagramStage::Unsent)
    }

    /// The place for a frame at the end of the last datagram, if that has room and has not left.
    #[inline(always)]
    pub fn extend<'a>(&mut self, pool: &'a mut Pool, head: Head) -> Option<&'a mut [u8]> {
        let len = HEAD + head.body_len();
        let block = self.open_body().filter(|block| pool.len(block) + len <= self.max_body)?;
        let place = pool.extend(block, len);
        if head.is_eager() {
            self.messages_end = self.datagrams.len();
        }
        Some(place)
    }

    /// Packs a frame, whose body `fill` writes piece by piece. False if there is no room.
    #[inline]
    pub fn push(&mut self, pool: &mut Pool, head: Head, mut fill: impl FnMut(&mut [u8])) -> bool {
        if let Some(place) = self.extend(pool, head) {
            let (front, body) = place.split_at_mut(HEAD);
            front.copy_from_slice(&head.to_bytes());
            fill(body);
            return true;
        }
        let len = HEAD + head.body_len();
        if !self.has_room(
            pool,
            if len <= self.max_body { 1 } else { len.div_ceil(self.max_body) },
            self.most,
        ) {
            return false;
        }
        self.spread(pool, head, fill);
        if head.is_eager() {
            self.messages_end = self.datagrams.len();
        }
        true
    }

    /// Packs a frame whose body is no longer than a [piece](Queue::piece). That stays where it is, unless it
    /// fits behind other frames.
    #[inline(always)]
    pub fn push_zero_copy(&mut self, pool: &mut Pool, head: Head, zero_copy: ZeroCopyPart) -> bool {
        if let Some(place) = self.extend(pool, head) {
            write_frame(place, &Outgoing::whole(head, zero_copy.bytes()));
            return true;
        }
        let Some(block) = pool.take() else { return false };
        pool.extend(&block, HEAD).copy_from_slice(&head.to_bytes());
        pool.attach(&block, zero_copy);
        self.append(Some(block), 0);
        self.open = false;
        true
    }

    /// Whether the window and the path take one more datagram, with a body of `len` bytes.
    #[inline(always)]
    pub fn fits(&self, len: usize) -> bool {
        len <= self.max_body && self.datagrams.len() < self.most
    }

    /// Keeps a datagram that has left. `is_message` says that it holds an eager message.
    #[inline(always)]
    pub fn push_sent(&mut self, body: Block, is_message: bool, sent: Transmission, is_timed: bool) {
        let new = self.datagrams.push();
        (new.body, new.flags, new.stage) = (Some(body), 0, DatagramStage::InFlight);
        (new.first, new.last, new.is_timed) = (sent, sent, is_timed);
        if is_message {
            self.messages_end = self.datagrams.len();
        }
    }

    /// Puts a frame into as many new datagrams as it needs.
    fn spread(&mut self, pool: &mut Pool, head: Head, mut fill: impl FnMut(&mut [u8])) {
        let (mut front, mut left) = (Some(head.to_bytes()), head.body_len());
        while let Some(block) = pool.take() {
            if let Some(front) = front.take() {
                pool.extend(&block, HEAD).copy_from_slice(&front);
            }
            let piece = left.min(self.max_body - pool.len(&block));
            fill(pool.extend(&block, piece));
            left -= piece;
            self.append(Some(block), if left > 0 { CONTINUES } else { 0 });
            if left == 0 {
                break;
            }
        }
        self.open = HEAD + head.body_len() <= self.max_body;
    }

    #[inline(always)]
    fn has_room(&self, pool: &Pool, datagrams: usize, most: usize) -> bool {
        self.datagrams.len() + datagrams <= most
            && pool.can_give(datagrams, self.datagrams.is_empty())
    }

    /// The payload that a frame of a large message may carry now. Such frames are packed only
    /// when they can leave at once, so a small message never queues behind many.
    ///
    /// It fills up the datagram of an RTS or a CTS before it. Only datagrams of one length go as one
    /// GSO batch, and each batch is a trip through the kernel at both ends.
    #[inline(always)]
    pub fn piece(&self, pool: &Pool, window_is_open: bool) -> usize {
        if !(window_is_open && self.has_room(pool, 1, self.most - RESERVED)) {
            return 0;
        }
        let whole = self.max_body - HEAD;
        let rest = self.open_body().and_then(|block| whole.checked_sub(pool.len(block)));
        rest.filter(|&rest| rest >= SHORTEST_PIECE).unwrap_or(whole)
    }

    /// Adds a datagram with no frames: a question whether the peer is there, or a close message.
    pub fn push_empty(&mut self, flags: u8) {
        self.append(None, flags);
    }

    fn append(&mut self, body: Option<Block>, flags: u8) {
        *self.datagrams.push() = Datagram { body, flags, is_timed: true, ..Datagram::default() };
    }

    #[inline(always)]
    pub fn pop(&mut self, pool: &mut Pool) {
        if let Some(datagram) = self.datagrams.pop() {
            match datagram.body.take() {
                Some(block) => pool.release(block),
                None => datagram.spilled = None,
            }
        }
        self.messages_end = self.messages_end.saturating_sub(1);
    }

    /// Moves every body to the heap. Dead peers would otherwise hold the pool until their time-out.
    #[cold]
    pub fn spill(&mut self, pool: &mut Pool) {
        self.is_spilled = true;
        for datagram in self.datagrams.iter_mut() {
            if let Some(block) = datagram.body.take() {
                datagram.spilled =
                    Some([pool.bytes(&block), pool.zero_copy_bytes(&block)].concat().into());
                pool.release(block);
            }
        }
    }

    /// Gives blocks to up to `most` datagrams from the front, as far as there are any to spare.
    #[cold]
    pub fn restore(&mut self, pool: &mut Pool, most: usize) {
        for (at, datagram) in self.datagrams.iter_mut().take(most).enumerate() {
            if let Some(bytes) = &datagram.spilled
                && pool.can_give(1, at == 0)
                && let Some(block) = pool.take()
            {
                pool.extend(&block, bytes.len()).copy_from_slice(bytes);
                (datagram.body, datagram.spilled) = (Some(block), None);
            }
        }
        self.is_spilled = self.datagrams.iter().any(|datagram| datagram.spilled.is_some());
    }

    pub fn holds_frames(&self) -> bool {
        self.datagrams.iter().any(|datagram| datagram.body.is_some() || datagram.spilled.is_some())
    }

    pub fn holds_messages(&self) -> bool {
        self.messages_end > 0
    }
}

#[cfg(test)]
#[allow(unsafe_code)]
mod tests {
    use super::*;
    use crate::wire::transfer::{Body, TransferId};

    #[test]
    fn bulk_behind_a_short_frame_leaves_datagrams_of_one_length() {
        let (bytes, head) = ([7; 1456], |len| Body::data_head(TransferId(1), 0, len));
        for (short, is_filled) in [(40, true), (1168, true), (1169, false)] {
            let (mut queue, mut pool) = (Queue::new(1456), Pool::new(8, 1456, None).unwrap());
            assert!(queue.push(&mut pool, head(short), |out| out.fill(1)));
            for _ in 0..3 {
                let len = queue.piece(&pool, true);
                // SAFETY: the bytes outlive the pool.
                let part = unsafe { ZeroCopyPart::new(&bytes[..len], 0, 0) };
                assert!(queue.push_zero_copy(&mut pool, head(len), part));
            }
            let bodies = queue.datagrams.iter().flat_map(|datagram| &datagram.body);
            let lens = Vec::from_iter(bodies.map(|block| pool.total_len(block)));
            let unfilled = (!is_filled).then_some(HEAD + short);
            assert_eq!(lens, Vec::from_iter(unfilled.into_iter().chain([1456; 3])));
        }
    }
}
