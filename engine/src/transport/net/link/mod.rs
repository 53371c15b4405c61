//! Reliability for one peer on a network driver: frames arrive exactly once and in order.
//!
//! A link has no clock and never blocks. Its owner passes in what arrives and the time, calls
//! [`Link::transmit`] after anything has happened, and comes back at [`Link::deadline`].

mod congestion;
mod fragments;
mod mtu;
mod probes;
mod queue;
mod receiver;
mod ring;
mod rtt;
mod seal;
mod sender;
mod workspace;

use zerocopy::{FromBytes, IntoBytes};

use crate::counters::{Counter, Counters};
use crate::memory::{Block, Pool, ZeroCopyPart, write_frame};
use crate::time::{MICROSECOND, MILLISECOND, Nanos, Time};
use crate::transport::net::driver::{Driver, MAX_HEADER, Path};
use crate::wire::CloseReason;
use crate::wire::datagram::{
    ACK, AckDelay, CLOSE, DATA, FAILED, GAPS, Grant, HEADER, Header, LinkId, Seq, TAG,
};
use crate::wire::frame::{Head, Outgoing};
use fragments::Fragments;
use mtu::MtuSearch;
use receiver::Receiver;
pub(crate) use seal::{Seal, Unopened};
use sender::Sender;
pub(crate) use workspace::{MAX_RECORD, Workspace};

/// How long an acknowledgement waits for data to ride on.
const ACK_DELAY: Nanos = 50 * MICROSECOND;

/// A longer gap between two polls means that the core was away, or not running.
pub(super) const ABSENCE: Nanos = MILLISECOND;
/// A peer that has not answered for so long is more than busy.
pub(super) const SILENCE: Nanos = 30 * MILLISECOND;
/// The bytes in a nanosecond that a core can send through the kernel, and through the fastest card.
pub(super) const KERNEL_RATE: u64 = 4;
pub(super) const CARD_RATE: u64 = 50;

/// When a poll's datagrams are taken, and when they may have arrived.
#[derive(Clone, Copy)]
pub(crate) struct PollTime {
    pub now: Time,
    /// Earlier than `now` after an absence, which must not count as time on the wire. `NEVER` if
    /// the clock was not read for them.
    pub arrival: Time,
}

/// How long to go on asking a peer that does not answer.
#[derive(Clone, Copy)]
pub(crate) struct RetryLimit {
    pub timeout: Nanos,
}

impl RetryLimit {
    /// Even at the longest interval, this many questions go unanswered before a peer is lost.
    const QUESTIONS: Nanos = 32;
    /// Losses come in bursts of so many datagrams as well as of so much time. Slower probes would
    /// take seconds to use up such a burst, and leave a link idle for long after an outage.
    const LONGEST_WAIT: Nanos = 32 * MILLISECOND;

    /// The wait after `attempts` unanswered questions.
    #[inline(always)]
    pub fn back_off(self, first: Nanos, attempts: u32) -> Nanos {
        let longest = Self::LONGEST_WAIT.max(4 * first).min(self.timeout / Self::QUESTIONS);
        first.saturating_mul(1 << attempts.min(32)).min(longest)
    }
}

/// The peer has not answered for the whole time-out, or for a moment after a reset.
pub(crate) struct Silent {
    pub was_reset: bool,
}

pub(crate) struct Link {
    sender: Sender,
    pub receiver: Receiver,
    mtu: MtuSearch,
    /// The longest datagram that both ends take, on any path.
    longest: usize,
    /// [`KERNEL_RATE`] or [`CARD_RATE`].
    rate: u64,
    own_id: LinkId,
    peer_id: LinkId,
    seal: Option<Box<Seal>>,
    /// There are none unless the path has narrowed.
    fragments: Option<Box<Fragments>>,
}

/// [`Driver::stage`] for the datagram with this packet number, which is sealed if the link is.
#[inline]
fn stage(
    seal: &mut Option<Box<Seal>>,
    (driver, path): (&mut dyn Driver, Path),
    (number, header): (u64, &[u8]),
    body: Option<&Block>,
) -> bool {
    match seal {
        None => driver.stage(path, header, body),
        Some(seal) => seal.stage((driver, path), number, header, body),
    }
}

impl Link {
    /// Datagrams start at `safe` bytes, and grow towards `ceiling` as far as the path allows.
    pub fn new(
        [own_id, peer_id]: [LinkId; 2],
        [safe, ceiling]: [usize; 2],
        rate: u64,
        seal: Option<Box<Seal>>,
    ) -> Link {
        let (sender, receiver) =
            (Sender::new(0, peer_id.first_seq()), Receiver::new(own_id.first_seq()));
        let mut link = Link {
            sender,
            receiver,
            mtu: MtuSearch::new(safe, ceiling),
            longest: ceiling,
            rate,
            own_id,
            peer_id,
            seal,
            fragments: None,
        };
        link.sender.queue.max_body = safe - link.overhead();
        link
    }

    /// Starts afresh on a path with these sizes. See [`Sender::on_new_path`].
    pub fn on_new_path(&mut self, sizes: [usize; 2], has_failed: bool) {
        let [safe, ceiling] = sizes.map(|size| size.min(self.longest));
        (self.mtu, self.sender.queue.max_body) =
            (MtuSearch::new(safe, ceiling), safe - self.overhead());
        self.sender.on_new_path(has_failed);
    }

    /// What a datagram has besides its body.
    fn overhead(&self) -> usize {
        HEADER + if self.is_sealed() { TAG } else { 0 }
    }

    pub fn is_sealed(&self) -> bool {
        self.seal.is_some()
    }

    /// Leaves a sealed datagram in `opened` as it was before it was sealed.
    pub fn open(&mut self, datagram: &[u8], opened: &mut Vec<u8>) -> Result<(), Unopened> {
        let read = || {
            let (header, body) = Header::ref_from_prefix(datagram).ok()?;
            self.own_id.packet_number(header, body.len().checked_sub(TAG)?, self.receiver.greatest)
        };
        let (number, seal) = read().zip(self.seal.as_mut()).ok_or(Unopened::Foreign)?;
        datagram.clone_into(opened);
        seal.open(number, opened).map(|()| opened.truncate(datagram.len() - TAG))
    }

    /// Takes a reset, and tells whether it names a datagram that is on its way on this link. Nobody
    /// who has not seen that datagram can make one, and the peer's next acknowledgement undoes it.
    pub fn on_reset(&mut self, reset: &Header, pool: &Pool) -> bool {
        let is_named = |(numbers, len): ([u64; 2], usize)| {
            numbers.iter().any(|&number| self.peer_id.address(number, len) == reset.address)
        };
        let is_own = self.sender.transmissions_of(Seq(reset.seq.get()), pool).is_some_and(is_named);
        if is_own {
            self.sender.on_reset();
        }
        is_own
    }

    /// Sends a frame in a datagram of its own, if nothing is in the way. The caller then gives the
    /// block to [`Link::on_sent_at_once`].
    #[inline(always)]
    pub fn send_at_once(
        &mut self,
        frame: &Outgoing<'_>,
        (driver, path): (&mut dyn Driver, Path),
        now: impl FnOnce() -> Time,
    ) -> Option<Block> {
        let next = self.sender.next_at_once().filter(|_| !self.receiver.has_gaps())?;
        let queue = Some(&self.sender.queue).filter(|queue| queue.fits(frame.len()))?;
        let mut header = self.receiver.header(now);
        header.flags |= DATA | next.flags;
        (header.seq, header.address) =
            (next.seq.0.into(), self.peer_id.address(next.number, frame.len()));
        let (header, holds_none) = (zerocopy::transmute!(header), queue.datagrams.is_empty());
        match &mut self.seal {
            None => driver.send_frame(path, header, frame, holds_none),
            Some(seal) => seal.send_frame((driver, path), (next.number, header), frame, holds_none),
        }
    }

    /// `now` is the last time that was read, and `clock` is asked only if that will not do. Returns
    /// the deadline of a timer that this has started.
    #[inline(always)]
    pub fn on_sent_at_once(
        &mut self,
        (block, head): (Block, Head),
        (now, clock): (Time, impl FnOnce() -> Time),
        retry_limit: RetryLimit,
    ) -> Option<Time> {
        let fresh = self.sender.wants_time(self.receiver.owes_ack()).then(clock);
        self.sender.on_sent_at_once(block, head.is_eager(), fresh.unwrap_or(now), fresh.is_some());
        self.receiver.on_ack_sent();
        fresh.and_then(|now| self.sender.start_probe_timer(|| now, retry_limit))
    }

    /// Whether an acknowledgement that has been put off should be processed, lest the window fill.
    #[inline(always)]
    pub fn wants_ack(&self) -> bool {
        self.sender.wants_ack()
    }

    /// `None` if the datagram is forged, stale or not whole.
    #[inline(always)]
    pub fn packet_number(&self, header: &Header, body: &[u8]) -> Option<u64> {
        self.own_id.packet_number(header, body.len(), self.receiver.greatest)
    }

    /// Takes the acknowledgement in a datagram that the receiver expected.
    #[inline(always)]
    pub fn on_ack(
        &mut self,
        header: &Header,
        (at, clock): (PollTime, impl FnOnce() -> Time),
        pool: &mut Pool,
        retry_limit: RetryLimit,
    ) {
        self.sender.on_ack(header, None, at, pool);
        self.sender.start_probe_timer(clock, retry_limit);
    }

    /// Packs a frame, whose body `fill` writes piece by piece. False if there is no room.
    #[inline]
    pub fn push(&mut self, pool: &mut Pool, head: Head, fill: impl FnMut(&mut [u8])) -> bool {
        self.sender.queue.push(pool, head, fill)
    }

    /// Adds a frame to the last datagram, if that has room and has not left.
    #[inline(always)]
    pub fn append(&mut self, pool: &mut Pool, frame: &Outgoing<'_>) -> bool {
        self.sender.queue.extend(pool, frame.head).map(|place| write_frame(place, frame)).is_some()
    }

    /// Packs a frame whose body stays where it is, and is no longer than [`Link::piece`].
    #[inline(always)]
    pub fn push_zero_copy(&mut self, pool: &mut Pool, head: Head, zero_copy: ZeroCopyPart) -> bool {
        self.sender.queue.push_zero_copy(pool, head, zero_copy)
    }

    /// The payload that a frame of a large message may carry now, which may be none.
    #[inline(always)]
    pub fn piece(&self, pool: &Pool) -> usize {
        self.sender.queue.piece(pool, self.sender.window_is_open())
    }

    /// A GSO batch, unless as much is unacknowledged as it takes to keep the path busy.
    pub fn paced_burst(&mut self) -> usize {
        self.sender.paced_burst()
    }

    /// Makes sure that something awaits an answer, so that a dead peer is found out.
    pub fn ask(&mut self) {
        if self.is_idle() {
            self.sender.queue.push_empty(0);
        }
    }

    /// Nothing may be pushed after this.
    pub fn close(&mut self, close_reason: CloseReason) {
        self.mtu.stop();
        self.sender
            .queue
            .push_empty(CLOSE | if close_reason == CloseReason::Failed { FAILED } else { 0 });
    }

    /// Takes any datagram. True if it is data in sequence, which the receiver is then to accept.
    pub fn on_datagram(
        &mut self,
        (header, body): (&Header, &[u8]),
        number: u64,
        at: PollTime,
        (pool, reorder): (&mut Pool, &mut Pool),
        counters: &Counters,
    ) -> bool {
        if header.flags < ACK {
            self.on_mtu_datagram(header, body.len(), pool);
            return false;
        }
        let is_data = header.has(DATA);
        let is_next =
            is_data && self.receiver.on_data((header, body), number, at, reorder, counters);
        let bitmap = Some(body).filter(|_| !is_data && header.has(GAPS));
        // Only a datagram that also knows a sequence number may move the range of packet numbers.
        let is_current = self.sender.on_ack(header, bitmap, at, pool);
        if is_current || is_next {
            self.receiver.greatest = self.receiver.greatest.max(number);
        }
        if is_current && !is_data {
            self.sender.on_grant(Grant(header.seq.get()), self.rate, at.now);
        }
        is_next
    }

    /// Takes a fragment, and returns its datagram once that is whole.
    pub fn join(&mut self, datagram: &[u8], longest: usize) -> Option<Vec<u8>> {
        let (header, body) = Header::ref_from_prefix(datagram).ok()?;
        let number = self.packet_number(header, body)?;
        self.fragments.get_or_insert_default().join((header, body), number, longest)
    }

    /// Stages what is due. False if the fabric refused something, which must be offered again.
    pub fn transmit(
        &mut self,
        now: Time,
        (driver, path): (&mut dyn Driver, Path),
        retry_limit: RetryLimit,
        counters: &Counters,
    ) -> bool {
        if !self.mtu.is_quiet(now) {
            self.try_sizes(now, driver, path);
        }
        let mut header = self.receiver.header(|| now);
        let (is_silent, was_spilled) = (self.sender.is_silent(), self.sender.queue.is_spilled);
        if was_spilled {
            self.sender.queue.restore(driver.pool(), if is_silent { 1 } else { usize::MAX });
        }
        let max_body = self.sender.queue.max_body;
        let (size, mut carried_ack) = (max_body + self.overhead(), false);
        let flush = |it: &mut Option<Box<Fragments>>, driver: &mut dyn Driver, to| {
            it.as_mut().is_none_or(|it| it.flush((driver, path), to, size))
        };
        let mut is_cut = flush(&mut self.fragments, driver, self.peer_id);
        let complete = self.sender.transmit(now, retry_limit, counters, &mut |datagram| {
            let len = datagram.body.map_or(0, |block| driver.pool().total_len(block));
            let (flags, address) =
                (DATA | datagram.flags | header.flags, self.peer_id.address(datagram.number, len));
            let own = Header { flags, seq: datagram.seq.0.into(), address, ..header };
            if let Some(block) = datagram.body.filter(|_| len > max_body) {
                if !is_cut {
                    return false;
                }
                let (fragments, seal) =
                    (self.fragments.get_or_insert_default(), self.seal.as_deref_mut());
                fragments.start((datagram.number, &own), (driver.pool(), block), seal);
                is_cut = flush(&mut self.fragments, driver, self.peer_id);
                return true;
            }
            let numbered = (datagram.number, own.as_bytes());
            let staged = stage(&mut self.seal, (driver, path), numbered, datagram.body);
            if staged && !header.has(GAPS) {
                // The peer has to process each acknowledgement that gives a round trip, and one is enough.
                (carried_ack, header.ack_delay) = (true, AckDelay::UNKNOWN);
            }
            staged
        });
        if std::mem::take(&mut self.sender.was_stuck_again) {
            self.try_short(driver, path);
        }
        if is_silent && (was_spilled || 2 * driver.pool().available() < driver.pool().capacity()) {
            self.sender.queue.spill(driver.pool());
        }
        if self.receiver.owes_grant || (!carried_ack && now >= self.receiver.ack_at()) {
            if !self.stage_ack(header, (driver, path)) {
                return false;
            }
            counters.bump(Counter::AcksSent);
            (carried_ack, self.receiver.owes_grant) = (true, false);
        }
        if carried_ack {
            self.receiver.on_ack_sent();
        }
        complete && is_cut
    }

    /// Stages an acknowledgement that carries no data, and so has room for the grant and the bitmap.
    fn stage_ack(&mut self, header: Header, (driver, path): (&mut dyn Driver, Path)) -> bool {
        let (len, number) =
            (self.receiver.bitmap_len().min(self.sender.queue.max_body), self.sender.take_number());
        let (flags, address) = (ACK | header.flags, self.peer_id.address(number, len));
        let header = Header { flags, address, seq: self.receiver.grant.0.into(), ..header };
        if HEADER + len + TAG <= MAX_HEADER {
            let mut ack = [0; MAX_HEADER];
            ack[..HEADER].copy_from_slice(header.as_bytes());
            self.receiver.write_bitmap(&mut ack[HEADER..][..len]);
            return stage(&mut self.seal, (driver, path), (number, &ack[..HEADER + len]), None);
        }
        let Some(block) = driver.pool().take() else { return false };
        self.receiver.write_bitmap(driver.pool().extend(&block, len));
        let is_staged =
            stage(&mut self.seal, (driver, path), (number, header.as_bytes()), Some(&block));
        driver.pool().release(block);
        is_staged
    }

    /// Whether [`Link::transmit`] has something to do that no timer stands for.
    #[inline(always)]
    pub fn has_backlog(&self, now: Time) -> bool {
        self.sender.has_backlog() || self.receiver.is_due(now)
    }

    /// Whether there is nothing to send, not even an acknowledgement.
    #[inline]
    pub fn is_quiet(&self, now: Time) -> bool {
        self.is_idle() && !self.receiver.is_due(now) && self.mtu.is_quiet(now)
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        self.sender.deadline().min(self.receiver.ack_at()).min(self.mtu.deadline)
    }

    pub fn on_timer(
        &mut self,
        now: Time,
        retry_limit: RetryLimit,
        counters: &Counters,
    ) -> Result<(), Silent> {
        self.sender.on_timer(now, retry_limit, counters)
    }

    /// The number of datagrams that are packed and have never left.
    pub fn unsent(&self) -> usize {
        self.sender.unsent()
    }

    /// Whether the peer has not answered for longer than a busy one would.
    pub fn is_silent(&self) -> bool {
        self.sender.is_silent()
    }

    /// Whether [`Link::transmit`] is about to acknowledge more than a request or an answer.
    #[inline]
    pub fn needs_grant(&self, now: Time) -> bool {
        self.receiver.is_due(now) || (self.receiver.is_streaming() && self.sender.has_backlog())
    }

    /// The window that keeps the path busy, in either direction.
    pub fn longest_window(&self) -> usize {
        self.sender.longest_window()
    }

    pub fn unacknowledged(&self) -> usize {
        self.sender.queue.datagrams.len()
    }

    pub fn round_trip(&self) -> Option<Nanos> {
        self.sender.rtt.estimate()
    }

    /// The datagram size in use and the most that it could be, and whether more is being tried.
    pub fn sizes(&self) -> ([usize; 2], bool) {
        self.mtu.state()
    }

    /// Whether everything has been acknowledged.
    pub fn is_idle(&self) -> bool {
        self.sender.queue.datagrams.is_empty()
    }

    /// Whether any frame has not been acknowledged.
    pub fn holds_frames(&self) -> bool {
        self.sender.queue.holds_frames()
    }

    /// Whether an eager message has not been acknowledged.
    pub fn holds_messages(&self) -> bool {
        self.sender.queue.holds_messages()
    }

    /// The peer's close message, once everything before it has been delivered.
    pub fn close_reason(&self) -> Option<CloseReason> {
        self.receiver.close_reason
    }

    /// Gives back every block. The link still acknowledges what it has had.
    pub fn clear(&mut self, pool: &mut Pool, reorder: &mut Pool) {
        self.sender.clear(pool);
        self.receiver.clear(reorder);
        self.mtu.stop();
        self.fragments = None;
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    #[test]
    fn only_the_reset_of_an_unacknowledged_datagram_counts_and_an_acknowledgement_undoes_it() {
        let (limit, counters) = (RetryLimit { timeout: 10_000 * MILLISECOND }, Counters::new());
        let mut pool = Pool::new(8, 1024, None).unwrap();
        let mut link = Link::new(
            [LinkId(0x1234_5678_9abc), LinkId(0xfedc_ba98_7654)],
            [1024; 2],
            CARD_RATE,
            None,
        );
        // Sends a datagram, and returns its reset.
        let ask = |link: &mut Link, now| {
            let (mut reset, id) = (Header::new_zeroed(), link.peer_id);
            link.ask();
            link.sender.transmit(now, limit, &counters, &mut |datagram| {
                (reset.seq, reset.address) =
                    (datagram.seq.0.into(), id.address(datagram.number, 0));
                true
            });
            reset
        };
        let lost_at = |link: &mut Link| loop {
            let now = link.sender.deadline();
            if let Err(Silent { was_reset }) = link.on_timer(now, limit, &counters) {
                return (now.0 / MILLISECOND, was_reset);
            }
        };
        link.ensure_workspace(&mut Vec::new());
        let reset = ask(&mut link, Time(0));
        for bit in 0..64 {
            let address = (reset.address.get() ^ 1 << bit).into();
            assert!(!link.on_reset(&Header { address, ..reset }, &pool));
        }
        assert!(!link.on_reset(&Header { seq: reset.seq + 1, ..reset }, &pool));
        assert!(link.on_reset(&reset, &pool));
        let (ack, at) = (
            Header { ack: reset.seq + 1, ..reset },
            PollTime { now: Time(0), arrival: Time::NEVER },
        );
        link.on_ack(&ack, (at, || Time(0)), &mut pool, limit);
        assert!(!link.on_reset(&reset, &pool));

        let next = ask(&mut link, Time(0));
        assert!(matches!(lost_at(&mut link), (10_000.., false)));
        link.clear(&mut pool, &mut Pool::new(1, 1, None).unwrap());
        let reset = ask(&mut link, Time(0));
        assert!(reset.seq != next.seq && link.on_reset(&reset, &pool));
        assert!(matches!(lost_at(&mut link), (30..100, true)));
    }
}
