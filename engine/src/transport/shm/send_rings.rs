//! The rings that a core writes.

use std::io;
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::sync::atomic::{Ordering, compiler_fence, fence};

use arrayvec::ArrayVec;

use super::cells::{CELL, Cell, Cells, OwnCells};
use super::ring::{LINE, Writer};
use super::segment::{Doorbell, MIN_RING, STAGING_LEN, Segment};
use super::staging::Staged;
use crate::counters::{Counter, Counters};
use crate::memory::copy;
use crate::names::{Peer, PerPeer};
use crate::sys::alarm::EventFd;
use crate::sys::mapping::Mapping;
use crate::sys::wakeup;
use crate::transport::Urgency;
use crate::transport::bursts::Burst;
use crate::wire::CloseReason;
use crate::wire::frame::{HEAD, Head, MAX_PREFIX};

/// Lines that have left their last reader's own cache are quicker to write again: on Zen 4, long
/// transfers take twice as long through 256 KiB. Far larger rings leave the shared cache too.
const MAX_RING: usize = 2 << 20;
/// A service may have many clients. So only this many rings to external peers have the greatest length at
/// a time, and the others this one.
const LONG_EXTERNAL_RINGS: usize = 2;
const EXTERNAL_RING: usize = 256 << 10;
/// What a core's rings take together if it writes to every local peer, until they reach the
/// minimum.
const ALL_RINGS: usize = 4 << 20;
/// A record of packed frames is published at this length, so that the reader works meanwhile.
const FULL_RECORD: usize = 512;
/// Packed frames up to this length are staged.
const SHORT_FRAME: usize = 128;
const _: () = assert!(FULL_RECORD + SHORT_FRAME <= STAGING_LEN);
/// From this length on, a body goes in a cell if there is one.
const IN_CELL: usize = 1024;
/// Bodies that two moves copy.
const TINY: RangeInclusive<usize> = 8..=32;
/// The piece in which a large message crosses. Writer and reader copy different pieces at once.
const PIECE: usize = 16 << 10;
const _: () = assert!(HEAD + MAX_PREFIX + PIECE <= CELL);
/// Paced bulk waits while so much is unread, which takes its reader about 10 µs.
const PACED_AHEAD: usize = 6 * PIECE;

struct SendRing {
    writer: Writer<Segment>,
    /// The reader's, once it has answered.
    doorbell: Option<(Doorbell, EventFd)>,
    /// The reader may sleep, and would then not look at what is staged.
    may_sleep: bool,
    /// The reader has had every eager message once it passes this position.
    messages_end: u64,
    unflushed: bool,
    burst: Burst,
    /// Those behind this ring, until the peer has sent its own.
    cell_memory: Option<Mapping>,
    cells: Option<Box<OwnCells>>,
    /// The length of the open record while that is in the staging area, and otherwise 0.
    staged: usize,
}

impl SendRing {
    /// The place for a frame, which is the next thing that the reader will get.
    #[inline(always)]
    fn append(&mut self, len: usize, may_wait: bool) -> Option<&mut [u8]> {
        let at = self.staged;
        if may_wait
            && len <= SHORT_FRAME
            && at == self.writer.open_len()
            && self.writer.try_extend(len)
        {
            // The last record must show before its bytes here are overwritten.
            fence(Ordering::Release);
            self.staged += len;
            return Some(self.writer.shared.staging_mut(at, len));
        }
        if at > 0 {
            self.flush();
        }
        let offset = self.writer.append(len)?;
        Some(self.writer.shared.bytes_mut(offset, len))
    }

    /// Sends a frame in a cell, and otherwise gives `fill` back.
    #[inline(never)]
    fn push_in_cell<F: FnOnce(&mut [u8])>(&mut self, head: Head, fill: F) -> Option<F> {
        if self.staged > 0 {
            self.flush();
        }
        let (len, has_line) = (HEAD + head.body_len(), self.writer.has_line());
        let Some((cell, bytes)) =
            self.cells.as_mut().filter(|_| has_line).and_then(|cells| cells.take(len))
        else {
            return Some(fill);
        };
        fill(bytes);
        self.writer.pass_cell(cell.number(), len as u16);
        if head.is_eager() {
            self.mark_message();
        }
        self.flush();
        None
    }

    /// Notes that the last frame was an eager message.
    #[inline(always)]
    fn mark_message(&mut self) {
        self.messages_end = self.writer.mark();
        if self.staged > 0 {
            let staged = Staged::new(self.writer.position(), self.staged);
            self.writer.shared.staged().store(staged.0, Ordering::Release);
        }
    }

    #[inline(always)]
    fn flush(&mut self) {
        if self.staged > 0 {
            let len = std::mem::take(&mut self.staged);
            self.writer.shared.unstage(len, self.writer.end() - len);
        }
        self.writer.publish();
        // The processor may still swap the store and the load; `ReceiveRings` allows for that.
        compiler_fence(Ordering::SeqCst);
        if self.is_unwatched() {
            self.ring_doorbell();
        }
    }

    /// Whether the reader may have to be told of a record.
    #[inline(always)]
    fn is_unwatched(&self) -> bool {
        self.may_sleep | (self.writer.shared.parked().load(Ordering::Relaxed) != 0)
    }

    #[inline(never)]
    fn ring_doorbell(&self) {
        let Some((doorbell, eventfd)) = &self.doorbell else { return };
        let parked = self.writer.shared.parked().load(Ordering::Relaxed);
        if parked != 0 {
            doorbell.ring(parked);
        }
        if wakeup::needs_wakeup(doorbell.is_asleep()) {
            eventfd.ring();
        }
    }

    fn is_delivered(&self) -> bool {
        let (read, shared) = (self.writer.look_at_reader(), &self.writer.shared);
        let [staged, taken] =
            [shared.staged(), shared.taken()].map(|word| Staged(word.load(Ordering::Acquire)));
        read >= self.messages_end
            || (read + 1 == self.messages_end && staged.len_at(read) > 0 && taken == staged)
    }
}

pub(crate) struct SendRings {
    rings: PerPeer<Option<SendRing>>,
    unflushed: Vec<Peer>,
    flushes: u64,
    ring_bytes: usize,
    long_external: ArrayVec<Peer, LONG_EXTERNAL_RINGS>,
    node: Option<u32>,
    counters: Counters,
}

impl SendRings {
    /// The most payload that a frame of a large message should carry.
    pub const PIECE: usize = PIECE;

    pub fn new(local_peers: usize, node: Option<u32>, counters: Counters) -> SendRings {
        let ring_bytes = (ALL_RINGS / local_peers.next_power_of_two()).clamp(MIN_RING, MAX_RING);
        let unflushed = Vec::with_capacity(local_peers);
        SendRings {
            rings: PerPeer::default(),
            unflushed,
            flushes: 0,
            ring_bytes,
            long_external: ArrayVec::new(),
            node,
            counters,
        }
    }

    /// Makes the ring to `peer`, which can be written at once, and returns its memory to pass on.
    pub fn open(&mut self, peer: Peer, is_external: bool) -> io::Result<OwnedFd> {
        let is_long = is_external && !self.long_external.is_full();
        let external = if is_long { MAX_RING } else { EXTERNAL_RING };
        let ((segment, cells), file) =
            Segment::create(if is_external { external } else { self.ring_bytes }, self.node)?;
        self.long_external.extend(is_long.then_some(peer));
        let writer = Writer::new(segment);
        *self.rings.entry(peer) = Some(SendRing {
            writer,
            doorbell: None,
            may_sleep: true,
            messages_end: 0,
            unflushed: false,
            burst: Burst::default(),
            cell_memory: Some(cells),
            cells: None,
            staged: 0,
        });
        Ok(file)
    }

    /// Joins the cells behind the ring to `peer` with those behind its own.
    pub(super) fn pair_cells(&mut self, peer: Peer, theirs: Mapping) -> Option<Cells> {
        let ring = self.rings.entry(peer).as_mut()?;
        let cells = Cells::new(ring.cell_memory.take()?, theirs);
        ring.cells = Some(OwnCells::new(cells.clone()).into());
        Some(cells)
    }

    /// Keeps a cell of `peer`'s that has been read.
    #[inline(never)]
    pub(super) fn keep_cell(&mut self, peer: Peer, number: u8) {
        if let Some(Some(SendRing { cells: Some(cells), .. })) = self.rings.get_mut(peer) {
            cells.keep(Cell::named(number));
        }
    }

    pub fn attach_doorbell(&mut self, peer: Peer, doorbell: Doorbell, eventfd: EventFd) {
        if let Some(ring) = self.rings.entry(peer) {
            (ring.may_sleep, ring.doorbell) = (doorbell.may_sleep(), Some((doorbell, eventfd)));
            // The ring may have been parked while there was no doorbell to ring.
            ring.flush();
        }
    }

    #[inline(always)]
    pub fn reaches(&self, peer: Peer) -> bool {
        matches!(self.rings.get(peer), Some(Some(_)))
    }

    /// Adds a frame, which `fill` writes. False if the ring is full, or there is none.
    #[inline(always)]
    pub fn push(
        &mut self,
        peer: Peer,
        head: Head,
        urgency: Urgency,
        mut fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let Some(Some(ring)) = self.rings.get_mut(peer) else { return false };
        let at_once = match urgency {
            Urgency::Now => true,
            Urgency::Soon => ring.burst.is_early(self.flushes) || ring.is_unwatched(),
            Urgency::Later => false,
        };
        if head.body_len() >= IN_CELL && ring.cells.as_ref().is_some_and(|cells| cells.has_any()) {
            let Some(unused) = ring.push_in_cell(head, fill) else {
                self.counters.add(Counter::BytesSent, (HEAD + head.body_len()) as u64);
                return true;
            };
            fill = unused;
        }
        let Some(frame) = ring.append(HEAD + head.body_len(), !at_once) else {
            ring.flush();
            self.counters.bump(Counter::RingFull);
            return false;
        };
        fill(frame);
        if head.is_eager() {
            ring.mark_message();
        }
        if at_once
            || ring.writer.open_len() >= FULL_RECORD
            || (urgency == Urgency::Soon && ring.staged == 0)
        {
            ring.flush();
        } else if !std::mem::replace(&mut ring.unflushed, true) {
            self.unflushed.push(peer);
        }
        self.counters.add(Counter::BytesSent, (HEAD + head.body_len()) as u64);
        true
    }

    /// [`SendRings::push`] for a [`TINY`] eager frame that follows others in the staging area, and
    /// does not fill their record. False for any other.
    #[inline(always)]
    pub fn push_tiny(&mut self, peer: Peer, head: Head, body: &[u8]) -> bool {
        let Some(Some(ring)) = self.rings.get_mut(peer) else { return false };
        let (at, len) = (ring.staged, HEAD + body.len());
        let fits = TINY.contains(&body.len())
            && at > 0
            && at + len < FULL_RECORD
            && ring.writer.try_extend(len);
        if fits {
            let (front, rest) = ring.writer.shared.staging_mut(at, len).split_at_mut(HEAD);
            front.copy_from_slice(&head.to_bytes());
            copy(rest, body);
            ring.staged = at + len;
            ring.mark_message();
            self.counters.add(Counter::BytesSent, len as u64);
        }
        fits
    }

    /// Two pieces, if the reader has nearly caught up.
    pub fn paced_burst(&self, peer: Peer) -> Option<usize> {
        let writer = &self.rings.get(peer)?.as_ref()?.writer;
        let unread = (writer.position() - writer.look_at_reader()) as usize * LINE;
        Some(if unread < PACED_AHEAD { 2 * PIECE } else { 0 })
    }

    /// Lets the readers see every frame.
    #[inline]
    pub fn flush(&mut self) {
        self.flushes += 1;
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
        self.long_external.retain(|long| *long != peer);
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

#[cfg(test)]
mod tests {
    use super::super::ring::Shared;
    use super::*;

    #[test]
    fn only_the_first_clients_have_long_rings_and_a_later_one_takes_a_place_that_is_free() {
        let mut rings = SendRings::new(1, None, Counters::new());
        let open = |rings: &mut SendRings, peer| {
            rings.open(Peer(peer), true).unwrap();
            rings.rings[Peer(peer)].as_ref().unwrap().writer.shared.lines() * LINE
        };
        assert_eq!(
            [1, 2, 3].map(|peer| open(&mut rings, peer)),
            [MAX_RING, MAX_RING, EXTERNAL_RING]
        );
        rings.remove(Peer(1));
        assert_eq!([4, 5].map(|peer| open(&mut rings, peer)), [MAX_RING, EXTERNAL_RING]);
    }
}
