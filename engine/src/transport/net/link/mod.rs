//! Reliability for one peer on a network driver: frames arrive exactly once and in order.
//!
//! A link has no clock and never blocks. Its owner passes in what arrives and the time, calls
//! [`Link::transmit`] after anything has happened, and comes back at [`Link::deadline`].

mod congestion;
mod mtu;
mod queue;
mod receiver;
mod ring;
mod rtt;
mod sender;
mod workspace;

use zerocopy::{FromZeros, IntoBytes};

use crate::counters::{Counter, Counters};
use crate::memory::{Block, Pool, ZeroCopyPart, write_frame};
use crate::time::{MICROSECOND, MILLISECOND, Nanos, Time};
use crate::transport::net::driver::{Driver, Path};
use crate::wire::CloseReason;
use crate::wire::datagram::{
    ACK, Bitmap, CLOSE, DATA, FAILED, GAPS, HEADER, Header, LinkId, MTU_ACK, MTU_PROBE,
};
use crate::wire::frame::{Head, Outgoing};
use mtu::MtuSearch;
use receiver::Receiver;
use sender::Sender;
pub(crate) use workspace::{MAX_RECORD, Workspace};

/// How long an acknowledgement waits for data to ride on.
const ACK_DELAY: Nanos = 50 * MICROSECOND;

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

/// The peer has not answered for the whole time-out.
pub(crate) struct Silent;

pub(crate) struct Link {
    sender: Sender,
    pub receiver: Receiver,
    mtu: MtuSearch,
    own_id: LinkId,
    peer_id: LinkId,
}

impl Link {
    /// Datagrams start at `safe` bytes, and grow towards `ceiling` as far as the path allows.
    pub fn new(own_id: LinkId, peer_id: LinkId, safe: usize, ceiling: usize) -> Link {
        let (sender, mtu) =
            (Sender::new(safe - HEADER, peer_id.first_seq()), MtuSearch::new(safe, ceiling));
        Link { sender, receiver: Receiver::new(own_id.first_seq()), mtu, own_id, peer_id }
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
        driver.send_frame(path, zerocopy::transmute!(header), frame, queue.datagrams.is_empty())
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
    pub fn push_zero_copy(&mut self, pool: &mut Pool, head: Head, zero_copy: ZeroCopyPart) -> bool {
        self.sender.queue.push_zero_copy(pool, head, zero_copy)
    }

    /// The payload that a frame of a large message may carry now, which may be none.
    pub fn piece(&self, pool: &Pool) -> usize {
        self.sender.queue.piece(pool, self.sender.window_is_open())
    }

    /// Makes sure that something awaits an answer, so that a dead peer is found out.
    pub fn ask(&mut self) {
        if self.is_idle() {
            self.sender.queue.push_empty(0);
        }
    }

    /// Nothing may be pushed after this.
    pub fn close(&mut self, close_reason: CloseReason) {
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
            self.on_mtu_datagram(header, body.len());
            return false;
        }
        let is_data = header.has(DATA);
        let is_next =
            is_data && self.receiver.on_data((header, body), number, at, reorder, counters);
        let bitmap = <&Bitmap>::try_from(body).ok().filter(|_| !is_data);
        // Only a datagram that also knows a sequence number may move the range of packet numbers.
        if self.sender.on_ack(header, bitmap, at, pool) || is_next {
            self.receiver.greatest = self.receiver.greatest.max(number);
        }
        is_next
    }

    #[cold]
    fn on_mtu_datagram(&mut self, header: &Header, body_len: usize) {
        let size = header.seq.get().into();
        match header.flags {
            _ if header.ack != self.own_id.first_seq().0 => {}
            MTU_PROBE => self.mtu.owed = self.mtu.owed.max(HEADER + body_len),
            _ if self.mtu.on_answer(size) => {
                tracing::debug!("a path carries datagrams of {size} bytes");
                self.sender.queue.max_body = size - HEADER;
            }
            _ => {}
        }
    }

    /// Answers the peer's MTU probe, and makes our own. One that the fabric refuses is as good as
    /// lost.
    #[cold]
    fn try_sizes(&mut self, now: Time, driver: &mut dyn Driver, path: Path) {
        let mut header = |flags, size: usize| Header {
            flags,
            address: self.peer_id.address(
                self.sender.take_number(),
                if flags == MTU_PROBE { size - HEADER } else { 0 },
            ),
            seq: (size as u16).into(),
            ack: self.peer_id.first_seq().0.into(),
            ..Header::new_zeroed()
        };
        if self.mtu.owed > 0 {
            driver.stage(
                path,
                header(MTU_ACK, std::mem::take(&mut self.mtu.owed)).as_bytes(),
                None,
            );
        }
        if let Some(size) = self.mtu.due(now, || driver.path_limit(path))
            && let Some(padding) = driver.pool().take()
        {
            driver.pool().extend(&padding, size - HEADER).fill(0);
            // It goes alone, since a virtual link lets a GSO batch through whatever its MTU.
            driver.ring_doorbell();
            driver.stage(path, header(MTU_PROBE, size).as_bytes(), Some(&padding));
            driver.ring_doorbell();
            driver.pool().release(padding);
        }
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
        let header = self.receiver.header(|| now);
        let (is_silent, was_spilled) = (self.sender.is_silent(), self.sender.queue.is_spilled);
        if was_spilled {
            self.sender.queue.restore(driver.pool(), if is_silent { 1 } else { usize::MAX });
        }
        let mut carried_ack = false;
        let complete = self.sender.transmit(now, retry_limit, counters, &mut |datagram| {
            let len = datagram.body.map_or(0, |block| driver.pool().total_len(block));
            let (flags, address) =
                (DATA | datagram.flags | header.flags, self.peer_id.address(datagram.number, len));
            let header = Header { flags, seq: datagram.seq.0.into(), address, ..header };
            let staged = driver.stage(path, header.as_bytes(), datagram.body);
            carried_ack |= staged && !header.has(GAPS);
            staged
        });
        if is_silent && (was_spilled || 2 * driver.pool().available() < driver.pool().capacity()) {
            self.sender.queue.spill(driver.pool());
        }
        if !carried_ack && now >= self.receiver.ack_at() {
            let mut ack = [0; HEADER + size_of::<Bitmap>()];
            let len = if header.has(GAPS) { size_of::<Bitmap>() } else { 0 };
            let (flags, address) =
                (ACK | header.flags, self.peer_id.address(self.sender.take_number(), len));
            ack[..HEADER].copy_from_slice(Header { flags, address, ..header }.as_bytes());
            ack[HEADER..].copy_from_slice(&self.receiver.bitmap());
            if !driver.stage(path, &ack[..HEADER + len], None) {
                return false;
            }
            counters.bump(Counter::AcksSent);
            carried_ack = true;
        }
        if carried_ack {
            self.receiver.on_ack_sent();
        }
        complete
    }

    /// Whether [`Link::transmit`] has something to do that no timer stands for.
    #[inline(always)]
    pub fn has_backlog(&self, now: Time) -> bool {
        self.sender.has_backlog() || now >= self.receiver.ack_at()
    }

    /// Whether there is nothing to send, not even an acknowledgement.
    #[inline]
    pub fn is_quiet(&self, now: Time) -> bool {
        self.is_idle() && now < self.receiver.ack_at() && self.mtu.is_quiet(now)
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
    }
}
