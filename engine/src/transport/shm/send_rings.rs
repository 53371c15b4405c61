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
const EXTERNAL_RING: usize = 256 << 10;
/// What a core's rings take together if it writes to every local peer, until they reach the
/// minimum.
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
    doorbell: Option<Doorbell>,
    /// There is one if the reader may sleep.
    eventfd: Option<EventFd>,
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
            && let Some(doorbell) = &self.doorbell
        {
            doorbell.ring(parked);
        }
        if let (Some(eventfd), Some(doorbell)) = (&self.eventfd, &self.doorbell)
            && wakeup::needs_wakeup(doorbell.is_asleep())
        {
            eventfd.ring();
        }
    }

    fn is_delivered(&self) -> bool {
        self.writer.look_at_reader() >= self.messages_end
    }
}

pub(crate) struct SendRings {
    rings: PerPeer<Option<SendRing>>,
    unflushed: Vec<Peer>,
    ring_bytes: usize,
    node: Option<u32>,
    counters: Counters,
}

impl SendRings {
    /// The most payload that a frame of a large message should carry.
    pub const PIECE: usize = PIECE;

    pub fn new(local_peers: usize, node: Option<u32>, counters: Counters) -> SendRings {
        let ring_bytes = (ALL_RINGS / local_peers.next_power_of_two()).clamp(MIN_RING, MAX_RING);
        let unflushed = Vec::with_capacity(local_peers);
        SendRings { rings: PerPeer::default(), unflushed, ring_bytes, node, counters }
    }

    /// Makes the ring to `peer`, which can be written at once, and returns its memory to pass on.
    pub fn open(&mut self, peer: Peer, is_external: bool) -> io::Result<OwnedFd> {
        let (segment, file) =
            Segment::create(if is_external { EXTERNAL_RING } else { self.ring_bytes }, self.node)?;
        let writer = Writer::new(segment);
        *self.rings.entry(peer) = Some(SendRing {
            writer,
            doorbell: None,
            eventfd: None,
            messages_end: 0,
            unflushed: false,
            aside: Box::new([0; _]),
            aside_len: 0,
        });
        Ok(file)
    }

    /// Takes the reader's eventfd from `files`, if it has one.
    pub fn attach_doorbell(
        &mut self,
        peer: Peer,
        doorbell: Doorbell,
        files: &mut impl Iterator<Item = OwnedFd>,
    ) {
        let eventfd = doorbell.may_sleep().then(|| files.next()).flatten().map(EventFd);
        if let Some(ring) = self.rings.entry(peer) {
            (ring.doorbell, ring.eventfd) = (Some(doorbell), eventfd);
            // The ring may have been parked while there was no doorbell to ring.
            ring.flush();
        }
    }

    #[inline(always)]
    pub fn reaches(&self, peer: Peer) -> bool {
        matches!(self.rings.get(peer), Some(Some(_)))
    }

    /// Adds a frame, which `fill` writes, and with `at_once` lets the reader see it. False if
    /// the ring is full, or there is none.
    #[inline(always)]
    pub fn push(
        &mut self,
        peer: Peer,
        head: Head,
        at_once: bool,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let Some(Some(ring)) = self.rings.get_mut(peer) else { return false };
        let Some(frame) = ring.append(HEAD + head.body_len(), !at_once) else {
            ring.flush();
            self.counters.bump(Counter::RingFull);
            return false;
        };
        fill(frame);
        let mark = ring.writer.mark();
        if at_once || ring.writer.open_len() >= FULL_RECORD {
            ring.flush();
        } else if !std::mem::replace(&mut ring.unflushed, true) {
            self.unflushed.push(peer);
        }
        if head.is_eager() {
            ring.messages_end = mark;
        }
        true
    }

    /// [`SendRings::push`] for a [`TINY`] eager frame that follows others aside, and does not
    /// fill their record. False for any other.
    #[inline(always)]
    pub fn push_tiny(&mut self, peer: Peer, head: Head, body: &[u8]) -> bool {
        let Some(Some(ring)) = self.rings.get_mut(peer) else { return false };
        let (at, len) = (ring.aside_len, HEAD + body.len());
        let fits = TINY.contains(&body.len())
            && (1..FULL_RECORD).contains(&at)
            && ring.writer.open_len() + len < FULL_RECORD
            && ring.writer.try_extend(len);
        if fits {
            ring.aside[at..at + HEAD].copy_from_slice(&head.to_bytes());
            copy(&mut ring.aside[at + HEAD..at + len], body);
            (ring.aside_len, ring.messages_end) = (at + len, ring.writer.mark());
        }
        fits
    }

    /// Lets the readers see every frame.
    #[inline]
    pub fn flush(&mut self) {
        while let Some(peer) = self.unflushed.pop() {
            if let Some(ring) = &mut self.rings[peer] {
                ring.unflushed = false;
                ring.flush();
            }
        }
    }

    /// A peer that has not read every eager message yet.
    pub fn undelivered(&self) -> Option<Peer> {
        let waits = |ring: &Option<SendRing>| ring.as_ref().is_some_and(|o| !o.is_delivered());
        self.rings.iter().find(|(_, ring)| waits(ring)).map(|(peer, _)| peer)
    }

    /// Frees the ring to `peer`, and tells whether every eager message in it was read.
    pub fn remove(&mut self, peer: Peer) -> bool {
        self.rings.entry(peer).take().is_none_or(|ring| ring.is_delivered())
    }

    /// Leaves word for one reader.
    pub fn close_one(&mut self, peer: Peer) {
        self.flush();
        self.rings
            .entry(peer)
            .iter()
            .for_each(|ring| ring.writer.shared.set_close_reason(CloseReason::Closed));
    }

    /// Leaves word for the readers, who look for it once the sockets hang up.
    pub fn close_all(&mut self, close_reason: CloseReason) {
        self.flush();
        for ring in self.rings.iter().filter_map(|(_, ring)| ring.as_ref()) {
            ring.writer.shared.set_close_reason(close_reason);
        }
    }
}
