//! The rings that a core writes.

use std::io;
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::sync::atomic::{Ordering, compiler_fence};

use super::ring::Writer;
use super::segment::{Doorbell, MIN_RING, Segment};
use crate::counters::{Counter, Counters};
use crate::memory::copy;
use crate::names::{Peer, PerPeer};
use crate::sys::alarm::EventFd;
use crate::sys::wakeup;
use crate::wire::CloseReason;
use crate::wire::frame::{HEAD, Head};

/// Lines that have left their last reader's own cache are quicker to write again: on Zen 4, long
/// transfers take twice as long through 256 KiB. Far larger rings leave the shared cache too.
const MAX_RING: usize = 2 << 20;
/// A service may have many clients.
const GUEST_RING: usize = 256 << 10;
/// What a core's rings take together if it writes to every neighbour, until they reach the minimum.
const ALL_RINGS: usize = 4 << 20;
/// A record of packed frames is published at this length, so that the reader works meanwhile.
const FULL_RECORD: usize = 512;
/// Packed frames up to this length are gathered aside. Written one by one, each line would hold up
/// the writer for as long as it takes to fetch it, while one copy fetches them all at once.
const SHORT_FRAME: usize = 128;
/// Bodies that two moves copy.
const TINY: RangeInclusive<usize> = 8..=32;
/// The piece in which a large message crosses. Writer and reader copy different pieces at once.
const PIECE: usize = 16 << 10;

struct SendRing {
    writer: Writer<Segment>,
    bell: Option<Doorbell>,
    /// There is one if the reader may sleep.
    buzzer: Option<EventFd>,
    /// The reader has had every eager message once it passes this position.
    messages_end: u64,
    unflushed: bool,
    /// The last frames of the open record, which have their place in the ring but are not in it yet.
    aside: Box<[u8; FULL_RECORD + SHORT_FRAME]>,
    aside_len: usize,
}

impl SendRing {
    /// The place for a frame, which is the next thing that the reader will get.
    #[inline(always)]
    fn append(&mut self, len: usize, may_wait: bool) -> Option<&mut [u8]> {
        if may_wait && len <= SHORT_FRAME && self.writer.try_extend(len) {
            self.aside_len += len;
            return Some(&mut self.aside[self.aside_len - len..self.aside_len]);
        }
        self.catch_up();
        let offset = self.writer.append(len)?;
        Some(self.writer.shared.bytes_mut(offset, len))
    }

    #[inline(always)]
    fn catch_up(&mut self) {
        let len = std::mem::take(&mut self.aside_len);
        if len > 0 {
            let offset = self.writer.end() - len;
            self.writer.shared.bytes_mut(offset, len).copy_from_slice(&self.aside[..len]);
        }
    }

    #[inline(always)]
    fn flush(&mut self) {
        self.catch_up();
        self.writer.publish();
        // The processor may still swap the store and the load; `ReceiveRings` allows for that.
        compiler_fence(Ordering::SeqCst);
        let parked = self.writer.shared.parked().load(Ordering::Relaxed);
        if parked != 0
            && let Some(bell) = &self.bell
        {
            bell.ring(parked);
        }
        if let (Some(buzzer), Some(bell)) = (&self.buzzer, &self.bell)
            && wakeup::rouse(bell.is_asleep())
        {
            buzzer.ring();
        }
    }

    fn is_delivered(&self) -> bool {
        self.writer.look_at_reader() >= self.messages_end
    }
}

pub(crate) struct SendRings {
    outlets: PerPeer<Option<SendRing>>,
    unflushed: Vec<Peer>,
    ring_bytes: usize,
    node: Option<u32>,
    counters: Counters,
}

impl SendRings {
    /// The most payload that a frame of a large message should carry.
    pub const PIECE: usize = PIECE;

    pub fn new(neighbours: usize, node: Option<u32>, counters: Counters) -> SendRings {
        let ring_bytes = (ALL_RINGS / neighbours.next_power_of_two()).clamp(MIN_RING, MAX_RING);
        let unflushed = Vec::with_capacity(neighbours);
        SendRings { outlets: PerPeer::default(), unflushed, ring_bytes, node, counters }
    }

    /// Makes the ring to `peer`, which can be written at once, and returns its memory to pass on.
    pub fn open(&mut self, peer: Peer, is_guest: bool) -> io::Result<OwnedFd> {
        let (segment, file) =
            Segment::create(if is_guest { GUEST_RING } else { self.ring_bytes }, self.node)?;
        let writer = Writer::new(segment);
        *self.outlets.entry(peer) = Some(SendRing {
            writer,
            bell: None,
            buzzer: None,
            messages_end: 0,
            unflushed: false,
            aside: Box::new([0; _]),
            aside_len: 0,
        });
        Ok(file)
    }

    /// Takes the reader's buzzer from `files`, if it has one.
    pub fn attach_bell(
        &mut self,
        peer: Peer,
        bell: Doorbell,
        files: &mut impl Iterator<Item = OwnedFd>,
    ) {
        let buzzer = bell.may_sleep().then(|| files.next()).flatten().map(EventFd);
        if let Some(outlet) = self.outlets.entry(peer) {
            (outlet.bell, outlet.buzzer) = (Some(bell), buzzer);
            // The ring may have been parked while there was no bell to ring.
            outlet.flush();
        }
    }

    #[inline(always)]
    pub fn reaches(&self, peer: Peer) -> bool {
        matches!(self.outlets.get(peer), Some(Some(_)))
    }

    /// Adds a frame, whose body `fill` writes, and with `at_once` lets the reader see it. False if
    /// the ring is full, or there is none.
    #[inline(always)]
    pub fn push(
        &mut self,
        peer: Peer,
        head: Head,
        at_once: bool,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let Some(Some(outlet)) = self.outlets.get_mut(peer) else { return false };
        let Some(frame) = outlet.append(HEAD + head.body_len(), !at_once) else {
            outlet.flush();
            self.counters.bump(Counter::RingFull);
            return false;
        };
        let (front, body) = frame.split_at_mut(HEAD);
        // The reader is polling the head's line, so that is written last and taken from it once.
        fill(body);
        front.copy_from_slice(&head.to_bytes());
        let mark = outlet.writer.mark();
        if at_once || outlet.writer.open_len() >= FULL_RECORD {
            outlet.flush();
        } else if !std::mem::replace(&mut outlet.unflushed, true) {
            self.unflushed.push(peer);
        }
        if head.is_eager() {
            outlet.messages_end = mark;
        }
        true
    }

    /// [`SendRings::push`] for a [`TINY`] eager frame that follows others aside, and does not
    /// fill their record. False for any other.
    #[inline(always)]
    pub fn push_tiny(&mut self, peer: Peer, head: Head, body: &[u8]) -> bool {
        let Some(Some(outlet)) = self.outlets.get_mut(peer) else { return false };
        let (at, len) = (outlet.aside_len, HEAD + body.len());
        let fits = TINY.contains(&body.len())
            && (1..FULL_RECORD).contains(&at)
            && outlet.writer.open_len() + len < FULL_RECORD
            && outlet.writer.try_extend(len);
        if fits {
            outlet.aside[at..at + HEAD].copy_from_slice(&head.to_bytes());
            copy(&mut outlet.aside[at + HEAD..at + len], body);
            (outlet.aside_len, outlet.messages_end) = (at + len, outlet.writer.mark());
        }
        fits
    }

    /// Lets the readers see every frame.
    #[inline]
    pub fn flush(&mut self) {
        while let Some(peer) = self.unflushed.pop() {
            if let Some(outlet) = &mut self.outlets[peer] {
                outlet.unflushed = false;
                outlet.flush();
            }
        }
    }

    /// A peer that has not read every eager message yet.
    pub fn undelivered(&self) -> Option<Peer> {
        let waits = |outlet: &Option<SendRing>| outlet.as_ref().is_some_and(|o| !o.is_delivered());
        self.outlets.iter().find(|(_, outlet)| waits(outlet)).map(|(peer, _)| peer)
    }

    /// Frees the ring to `peer`, and tells whether every eager message in it was read.
    pub fn close(&mut self, peer: Peer) -> bool {
        self.outlets.entry(peer).take().is_none_or(|outlet| outlet.is_delivered())
    }

    /// Leaves word for one reader.
    pub fn say_goodbye(&mut self, peer: Peer) {
        self.flush();
        self.outlets
            .entry(peer)
            .iter()
            .for_each(|outlet| outlet.writer.shared.set_farewell(CloseReason::Closed));
    }

    /// Leaves word for the readers, who look for it once the sockets hang up.
    pub fn set_farewell(&mut self, farewell: CloseReason) {
        self.flush();
        for outlet in self.outlets.iter().filter_map(|(_, outlet)| outlet.as_ref()) {
            outlet.writer.shared.set_farewell(farewell);
        }
    }
}
