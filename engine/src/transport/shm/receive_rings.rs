//! The rings that a core reads, and which of them it polls.
//!
//! A ring that stays quiet for a sweep is marked as parked, which makes its writer ring this
//! core's doorbell. It leaves the polled set one sweep later. Neither side fences: a writer that
//! missed the mark stored its record a whole sweep before the last poll, and should even that not
//! be seen, each sweep also looks into one parked ring. So a race can cost time but no message.
//!
//! A core that sleeps cannot come back to look, so for that both sides fence, as `sys::wakeup` does.
//! Only writers to a core that may sleep pay for it. A progress thread that sleeps marks every ring
//! as parked instead, and looks once more a little later.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;

use super::cells::{Cell, Cells};
use super::ring::{LINE, Reader, Record, Shared};
use super::segment::{Doorbell, STAGING_LEN, Segment};
use crate::counters::{Counter, Counters};
use crate::names::Peer;
use crate::sys::alarm::EventFd;
use crate::sys::cache::prefetch;
use crate::sys::remote::Token;
use crate::sys::wakeup;
use crate::wire::CloseReason;

/// Polls between two sweeps: some tens of microseconds.
const SWEEP: u32 = 4096;
/// The polls that take about as long as a wait for a local peer's answer.
const WAIT: u32 = 8;
/// So few rings cost less to poll than a doorbell costs to ring.
const ALWAYS_POLLED: usize = 4;
/// A record below this length may be many short frames, each of which would wait for its own line.
const PACKED: usize = 1024;

/// A record that is still in its ring, with its writer and its bytes.
type Peeked<'a> = (Peer, Record, &'a [u8]);

pub(super) struct ReceiveRing {
    peer: Peer,
    reader: Reader<Segment>,
    /// `None` only if no ring could be made in the other direction.
    cells: Option<Cells>,
    quiet_sweeps: u32,
}

impl ReceiveRing {
    fn doorbell_bit(&self) -> u64 {
        1 << (self.peer.0 % u64::BITS)
    }

    /// `None` if the record is in a cell that does not exist.
    #[inline(always)]
    fn bytes(&self, record: Record) -> Option<&[u8]> {
        match record.cell {
            None => Some(self.reader.shared.bytes(record.offset, record.len)),
            Some(number) => self.cells.as_ref()?.bytes(Cell::named(number), record.len),
        }
    }

    /// Passes on all that is left in the ring of a peer that has gone, and returns its last word.
    pub fn drain(&mut self, mut deliver: impl FnMut(Peer, &[u8])) -> Option<CloseReason> {
        let reason = self.reader.shared.close_reason();
        // A ring holds at most a record a line, which bounds this even if the writer still runs.
        for _ in 0..self.reader.shared.lines() {
            let Ok(Some(record)) = self.reader.peek() else { break };
            let Some(bytes) = self.bytes(record) else { break };
            deliver(self.peer, bytes);
            self.release(record);
        }
        let mut copy = [0; STAGING_LEN];
        self.reader
            .take_staged(&mut copy)
            .into_iter()
            .for_each(|len| deliver(self.peer, &copy[..len]));
        reason
    }

    #[inline(always)]
    fn release(&mut self, record: Record) {
        self.reader.release(record);
        if self.quiet_sweeps > 1 {
            self.reader.shared.parked().store(0, Relaxed);
        }
        self.quiet_sweeps = 0;
    }

    #[inline(always)]
    fn is_empty(&mut self) -> bool {
        matches!(self.reader.peek(), Ok(None))
    }

    /// A writer that has begun to stage frames goes on with that, and rings no doorbell.
    fn may_be_parked(&mut self) -> bool {
        self.reader.staged() == 0 && self.is_empty()
    }
}

pub(crate) struct ReceiveRings {
    polled: Vec<ReceiveRing>,
    parked: Vec<ReceiveRing>,
    pub(super) doorbell: Doorbell,
    /// What local peers know this process by.
    _token: Token,
    doorbell_file: OwnedFd,
    /// What writers wake this core or its progress thread by.
    eventfd: EventFd,
    /// Since the last sweep.
    polls: u32,
    sweeps: usize,
    counters: Counters,
}

impl ReceiveRings {
    pub fn new(
        local_peers: usize,
        may_sleep: bool,
        counters: Counters,
    ) -> io::Result<ReceiveRings> {
        let token = Token::new()?;
        let (doorbell, doorbell_file) = Doorbell::create(may_sleep, token.proof())?;
        let eventfd = EventFd::new()?;
        let (polled, parked) = (Vec::with_capacity(local_peers), Vec::with_capacity(local_peers));
        Ok(ReceiveRings {
            polled,
            parked,
            doorbell,
            _token: token,
            doorbell_file,
            eventfd,
            polls: 0,
            sweeps: 0,
            counters,
        })
    }

    pub fn doorbell_file(&self) -> BorrowedFd<'_> {
        self.doorbell_file.as_fd()
    }

    pub fn eventfd(&self) -> BorrowedFd<'_> {
        self.eventfd.0.as_fd()
    }

    /// From now on, a record rings the eventfd. The next poll finds all that came before.
    pub fn arm(&mut self) {
        self.eventfd.silence();
        for ring in self.polled.iter_mut().filter(|_| !self.doorbell.may_sleep()) {
            ring.quiet_sweeps = ring.quiet_sweeps.max(2);
            ring.reader.shared.parked().store(ring.doorbell_bit(), Relaxed);
        }
        wakeup::mark_asleep(self.doorbell.is_asleep());
        self.wake(u64::MAX);
    }

    pub fn disarm(&self) {
        self.doorbell.is_asleep().store(0, Relaxed);
    }

    pub(super) fn attach(&mut self, peer: Peer, segment: Segment, cells: Option<Cells>) {
        self.polled.push(ReceiveRing {
            peer,
            reader: Reader::new(segment),
            cells,
            quiet_sweeps: 0,
        });
    }

    /// Begins a poll, and returns the number of rings to look at.
    #[inline(always)]
    pub fn begin_poll(&mut self) -> usize {
        if !self.parked.is_empty() {
            let rung = self.doorbell.take();
            if rung != 0 {
                self.wake(rung);
            }
        }
        self.polls = self.polls.saturating_add(1);
        if self.polls >= SWEEP {
            self.sweep();
        }
        self.polled.len()
    }

    #[inline(always)]
    pub fn polled(&self) -> usize {
        self.polled.len()
    }

    /// The next record of a polled ring, and its bytes. It fails with the peer of a corrupt ring.
    #[inline(always)]
    pub(super) fn peek(&mut self, ring: usize) -> Result<Option<Peeked<'_>>, Peer> {
        let ring = &mut self.polled[ring];
        let Some(record) = ring.reader.peek().map_err(|_| ring.peer)? else { return Ok(None) };
        let bytes = ring.bytes(record).ok_or(ring.peer)?;
        if (LINE..PACKED).contains(&bytes.len()) {
            prefetch(bytes);
        }
        Ok(Some((ring.peer, record, bytes)))
    }

    #[inline(always)]
    pub(super) fn release(&mut self, ring: usize, record: Record) {
        self.polled[ring].release(record);
        self.counters.add(Counter::BytesReceived, record.len as u64);
    }

    /// Copies out the frames that the writer of an empty ring has staged.
    pub fn take_staged(
        &mut self,
        ring: usize,
        copy: &mut [u8; STAGING_LEN],
    ) -> Option<(Peer, usize)> {
        let ReceiveRing { peer, reader, .. } = &mut self.polled[ring];
        let len = reader.take_staged(copy)?;
        self.counters.add(Counter::BytesReceived, len as u64);
        Some((*peer, len))
    }

    #[inline(always)]
    pub fn has_staged(&self, ring: usize) -> bool {
        self.polled[ring].reader.staged() > self.polled[ring].reader.skip
    }

    /// A wait outside the loop counts towards a sweep too, since polls can be rare.
    #[inline(always)]
    pub fn count_wait(&mut self) {
        self.polls = self.polls.saturating_add(WAIT);
    }

    /// A polled ring that has a record. It fails if only a poll can go on.
    #[inline(always)]
    pub fn find_record(&mut self) -> Result<Option<usize>, ()> {
        match self.polled.iter_mut().position(|ring| !ring.is_empty()) {
            None if !self.parked.is_empty() && self.doorbell.is_rung() => Err(()),
            found => Ok(found),
        }
    }

    /// The polled ring of `peer` and its next record, for which it looks as long as `keep_polling`
    /// says. The bytes stay until the record is released. A corrupt ring is left to the next poll.
    #[inline(always)]
    pub fn await_record(
        &mut self,
        peer: Peer,
        mut keep_polling: impl FnMut() -> bool,
    ) -> Option<(usize, Record, NonNull<[u8]>)> {
        self.count_wait();
        let (at, ring) = self.polled.iter_mut().enumerate().find(|(_, ring)| ring.peer == peer)?;
        loop {
            if let Some(record) = ring.reader.peek().ok()? {
                let bytes = ring.bytes(record)?.into();
                return Some((at, record, bytes));
            }
            keep_polling().then_some(())?;
        }
    }

    #[cold]
    fn wake(&mut self, rung: u64) {
        let has_records =
            |ring: &mut ReceiveRing| ring.doorbell_bit() & rung != 0 && !ring.is_empty();
        self.polled.extend(self.parked.extract_if(.., has_records));
    }

    #[cold]
    fn sweep(&mut self) {
        (self.polls, self.sweeps) = (0, self.sweeps.wrapping_add(1));
        if self.polled.len() + self.parked.len() > ALWAYS_POLLED {
            self.parked.extend(self.polled.extract_if(.., |ring| {
                // The first sweep after a record does not end a whole quiet period.
                ring.quiet_sweeps += 1;
                if ring.quiet_sweeps == 2 {
                    ring.reader.shared.parked().store(ring.doorbell_bit(), Relaxed);
                }
                let parks = ring.quiet_sweeps > 2 && ring.may_be_parked();
                if parks {
                    self.counters.bump(Counter::RingsParked);
                }
                parks
            }));
        }
        if let Some(next) = self.sweeps.checked_rem(self.parked.len())
            && !self.parked[next].may_be_parked()
        {
            self.polled.push(self.parked.swap_remove(next));
        }
    }

    pub(super) fn remove(&mut self, peer: Peer) -> Option<ReceiveRing> {
        let take = |rings: &mut Vec<ReceiveRing>| {
            rings.iter().position(|ring| ring.peer == peer).map(|at| rings.swap_remove(at))
        };
        take(&mut self.polled).or_else(|| take(&mut self.parked))
    }
}
