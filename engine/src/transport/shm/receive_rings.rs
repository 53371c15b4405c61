//! The rings that a core reads, and which of them it polls.
//!
//! A ring that stays quiet for a sweep is marked as parked, which makes its writer ring this
//! core's bell. It leaves the polled set one sweep later. Neither side fences: a writer that
//! missed the mark stored its record a whole sweep before the last poll, and should even that not
//! be seen, each sweep also looks into one parked ring. So a race can cost time but no message.
//!
//! A core that sleeps cannot come back to look, so for that both sides fence, as `sys::wakeup` does.
//! Only writers to a core that may sleep pay for it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;

use super::ring::{Reader, Record, Shared};
use super::segment::{Doorbell, Segment};
use crate::counters::{Counter, Counters};
use crate::names::Peer;
use crate::sys::alarm::EventFd;
use crate::sys::cache::prefetch;
use crate::sys::remote::Token;
use crate::sys::wakeup;
use crate::transport::net::driver::BATCH;
use crate::wire::CloseReason;
use crate::wire::rpc::are_calls;

/// Polls between two sweeps: some tens of microseconds.
const SWEEP: u32 = 4096;
/// The polls that take about as long as a wait for a neighbour's answer.
const SNATCH: u32 = 8;
/// So few rings cost less to poll than a bell costs to ring.
const ALWAYS_POLLED: usize = 4;
/// A record below this length may be many short frames, each of which would wait for its own line.
const PACKED: usize = 1024;

/// What the reader of a record wants next.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Flow {
    More,
    /// A blocking call is done. Later records stay in the ring, and are not copied aside.
    Enough,
}

struct ReceiveRing {
    peer: Peer,
    reader: Reader<Segment>,
    quiet_sweeps: u32,
    is_guest: bool,
}

impl ReceiveRing {
    fn bell_bit(&self) -> u64 {
        1 << (self.peer.0 % u64::BITS)
    }

    /// `None` if they are more than a guest may send.
    #[inline(always)]
    fn frames(&self, record: &Record) -> Option<&[u8]> {
        let bytes = self.reader.shared.bytes(record.offset, record.len);
        (!self.is_guest || are_calls(bytes)).then_some(bytes)
    }

    /// Returns the number of records read, or `None` if the ring is corrupt.
    #[inline]
    fn read(
        &mut self,
        most: usize,
        deliver: &mut impl FnMut(Peer, &[u8]) -> Flow,
    ) -> Option<usize> {
        let mut count = 0;
        while count < most
            && let Some(record) = self.reader.peek().ok()?
        {
            let frames = self.frames(&record)?;
            if frames.len() < PACKED {
                prefetch(frames);
            }
            let flow = deliver(self.peer, frames);
            self.release(record);
            count += 1;
            if flow == Flow::Enough {
                break;
            }
        }
        Some(count)
    }

    #[inline(always)]
    fn release(&mut self, record: Record) {
        self.reader.release(record);
        if self.quiet_sweeps > 1 {
            self.reader.shared.parked().store(0, Relaxed);
        }
        self.quiet_sweeps = 0;
    }

    fn is_empty(&mut self) -> bool {
        matches!(self.reader.peek(), Ok(None))
    }
}

pub(crate) struct ReceiveRings {
    polled: Vec<ReceiveRing>,
    parked: Vec<ReceiveRing>,
    pub bell: Doorbell,
    /// What neighbours know this process by.
    _token: Token,
    bell_file: OwnedFd,
    /// What writers wake this core by, if it may sleep.
    buzzer: Option<EventFd>,
    /// Since the last sweep.
    polls: u32,
    sweeps: usize,
    counters: Counters,
}

impl ReceiveRings {
    pub fn new(neighbours: usize, may_sleep: bool, counters: Counters) -> io::Result<ReceiveRings> {
        let token = Token::new()?;
        let (bell, bell_file) = Doorbell::create(may_sleep, token.proof())?;
        let buzzer = may_sleep.then(EventFd::new).transpose()?;
        let (polled, parked) = (Vec::with_capacity(neighbours), Vec::with_capacity(neighbours));
        Ok(ReceiveRings {
            polled,
            parked,
            bell,
            _token: token,
            bell_file,
            buzzer,
            polls: 0,
            sweeps: 0,
            counters,
        })
    }

    pub fn bell_file(&self) -> BorrowedFd<'_> {
        self.bell_file.as_fd()
    }

    pub fn buzzer_file(&self) -> Option<BorrowedFd<'_>> {
        self.buzzer.as_ref().map(|buzzer| buzzer.0.as_fd())
    }

    /// From now on, a record rings the buzzer. The next poll finds all that came before.
    pub fn arm(&mut self) {
        self.buzzer.iter().for_each(EventFd::silence);
        wakeup::doze(self.bell.is_asleep());
        self.wake(u64::MAX);
    }

    pub fn disarm(&self) {
        self.bell.is_asleep().store(0, Relaxed);
    }

    pub fn attach(&mut self, peer: Peer, is_guest: bool, file: &OwnedFd) -> io::Result<()> {
        let reader = Reader::new(Segment::attach(file)?);
        self.polled.push(ReceiveRing { peer, reader, quiet_sweeps: 0, is_guest });
        Ok(())
    }

    /// Passes on a batch of records from each ring, and returns how many there were.
    #[inline]
    pub fn poll(
        &mut self,
        deliver: &mut impl FnMut(Peer, &[u8]) -> Flow,
        mut corrupt: impl FnMut(Peer),
    ) -> usize {
        if !self.parked.is_empty() {
            let rung = self.bell.take();
            if rung != 0 {
                self.wake(rung);
            }
        }
        let mut count = 0;
        for inlet in &mut self.polled {
            match inlet.read(BATCH, deliver) {
                Some(records) => count += records,
                None => corrupt(inlet.peer),
            }
        }
        self.polls = self.polls.saturating_add(1);
        if self.polls >= SWEEP {
            self.sweep();
        }
        count
    }

    /// Looks at the polled rings up to `looks` times, and offers `take` the first record that
    /// turns up. The record stays in its ring unless `take` returns something.
    #[inline(always)]
    pub fn snatch<T>(
        &mut self,
        looks: u32,
        take: impl FnOnce(Peer, &[u8]) -> Option<T>,
    ) -> Option<T> {
        let rings = self.polled.len();
        if rings == 0 {
            return None;
        }
        // This counts towards a sweep too, since turns can be rare.
        self.polls = self.polls.saturating_add(SNATCH);
        let mut left = looks as usize;
        while left > 0 {
            left = left.saturating_sub(rings);
            for inlet in &mut self.polled {
                if let Some(record) = inlet.reader.peek().ok()? {
                    let taken = take(inlet.peer, inlet.frames(&record)?)?;
                    inlet.release(record);
                    return Some(taken);
                }
            }
            if !self.parked.is_empty() && self.bell.is_rung() {
                break;
            }
        }
        None
    }

    /// Like [`ReceiveRings::snatch`], for the ring of `peer` alone. It looks again for as long as
    /// `is_patient` says so.
    #[inline(always)]
    pub fn snatch_from(
        &mut self,
        peer: Peer,
        mut is_patient: impl FnMut() -> bool,
        take: impl FnOnce(&[u8]) -> Option<()>,
    ) -> Option<()> {
        let inlet = self.polled.iter_mut().find(|inlet| inlet.peer == peer)?;
        loop {
            if let Some(record) = inlet.reader.peek().ok()? {
                take(inlet.reader.shared.bytes(record.offset, record.len))?;
                inlet.release(record);
                return Some(());
            }
            is_patient().then_some(())?;
        }
    }

    #[cold]
    fn wake(&mut self, rung: u64) {
        let has_news = |inlet: &mut ReceiveRing| inlet.bell_bit() & rung != 0 && !inlet.is_empty();
        self.polled.extend(self.parked.extract_if(.., has_news));
    }

    #[cold]
    fn sweep(&mut self) {
        (self.polls, self.sweeps) = (0, self.sweeps.wrapping_add(1));
        if self.polled.len() + self.parked.len() > ALWAYS_POLLED {
            self.parked.extend(self.polled.extract_if(.., |inlet| {
                // The first sweep after a record does not end a whole quiet period.
                inlet.quiet_sweeps += 1;
                if inlet.quiet_sweeps == 2 {
                    inlet.reader.shared.parked().store(inlet.bell_bit(), Relaxed);
                }
                let parks = inlet.quiet_sweeps > 2 && inlet.is_empty();
                if parks {
                    self.counters.bump(Counter::RingsParked);
                }
                parks
            }));
        }
        if let Some(turn) = self.sweeps.checked_rem(self.parked.len())
            && !self.parked[turn].is_empty()
        {
            self.polled.push(self.parked.swap_remove(turn));
        }
    }

    /// Passes on all that is left in the ring of a peer that has gone, frees it, and returns the
    /// peer's last word.
    pub fn close(
        &mut self,
        peer: Peer,
        deliver: &mut impl FnMut(Peer, &[u8]),
    ) -> Option<CloseReason> {
        let take = |inlets: &mut Vec<ReceiveRing>| {
            let at = inlets.iter().position(|inlet| inlet.peer == peer)?;
            Some(inlets.swap_remove(at))
        };
        let mut inlet = take(&mut self.polled).or_else(|| take(&mut self.parked))?;
        let farewell = inlet.reader.shared.farewell();
        // A ring holds at most a record a line, which bounds this even if the writer still runs.
        let most = inlet.reader.shared.lines();
        inlet.read(most, &mut |peer, record| {
            deliver(peer, record);
            Flow::More
        });
        farewell
    }
}
