//! Reliability for one peer on a network fabric: frames arrive exactly once and in order.
//!
//! A link has no clock and never blocks. Its owner passes in what arrives and the time, calls
//! [`Link::transmit`] after anything has happened, and comes back at [`Link::deadline`].

mod congestion;
mod mtu;
mod queue;
mod receiver;
mod rtt;
mod sender;
mod workspace;

use zerocopy::{FromZeros, IntoBytes};

use crate::counters::{Counter, Counters};
use crate::memory::{Pool, Tail};
use crate::time::{MICROSECOND, MILLISECOND, Nanos, Time};
use crate::transport::net::driver::{Driver, Path};
use crate::wire::CloseReason;
use crate::wire::datagram::{
    ACK, Bitmap, DATA, FAILED, GAPS, GOODBYE, HEADER, Header, MTU_ACK, MTU_PROBE, stamped,
};
use crate::wire::frame::Head;
use mtu::MtuSearch;
use receiver::Receiver;
use sender::Sender;
pub(crate) use workspace::Workspace;

/// How long an acknowledgement waits for data to ride on.
const ACK_DELAY: Nanos = 50 * MICROSECOND;

/// The time of a turn, and when the datagrams that it polls may have arrived.
#[derive(Clone, Copy)]
pub(crate) struct Moment {
    pub now: Time,
    /// Earlier than `now` after an absence, which must not count as time on the wire.
    pub arrival: Time,
}

/// How long to go on asking a peer that does not answer.
#[derive(Clone, Copy)]
pub(crate) struct Patience {
    pub timeout: Nanos,
}

impl Patience {
    /// Even at the longest interval, this many questions go unanswered before a peer is lost.
    const QUESTIONS: Nanos = 32;
    /// Losses come in bursts of so many datagrams as well as of so much time. Slower probes would
    /// take seconds to use up such a burst, and leave a link idle for long after an outage.
    const LONGEST_WAIT: Nanos = 32 * MILLISECOND;

    /// The wait after `attempts` unanswered questions.
    pub fn back_off(self, first: Nanos, attempts: u32) -> Nanos {
        let longest = Self::LONGEST_WAIT.max(4 * first).min(self.timeout / Self::QUESTIONS);
        first.saturating_mul(1 << attempts.min(32)).min(longest)
    }
}

/// The peer has not answered for the whole time-out.
pub(crate) struct Silent;

pub(crate) struct Link {
    sender: Sender,
    receiver: Receiver,
    sizing: MtuSearch,
    /// The id that the peer chose.
    link_id: u64,
}

impl Link {
    /// Datagrams start at `safe` bytes, and grow towards `ceiling` as far as the path allows.
    pub fn new(link_id: u64, safe: usize, ceiling: usize) -> Link {
        let (sender, sizing) = (Sender::new(safe - HEADER), MtuSearch::new(safe, ceiling));
        Link { sender, receiver: Receiver::new(), sizing, link_id }
    }

    /// Packs a frame, whose body `fill` writes piece by piece. False if there is no room.
    #[inline]
    pub fn push(&mut self, pool: &mut Pool, head: Head, fill: impl FnMut(&mut [u8])) -> bool {
        self.sender.queue.push(pool, head, fill)
    }

    /// Packs a frame whose body stays where it is, and is no longer than [`Link::piece`].
    pub fn push_tail(&mut self, pool: &mut Pool, head: Head, tail: Tail) -> bool {
        self.sender.queue.push_tail(pool, head, tail)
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
    pub fn say_goodbye(&mut self, farewell: CloseReason) {
        self.sender
            .queue
            .push_empty(GOODBYE | if farewell == CloseReason::Failed { FAILED } else { 0 });
    }

    /// Takes a datagram, and passes on every record of frames that it completes.
    #[inline]
    pub fn on_datagram(
        &mut self,
        (header, body): (&Header, &[u8]),
        at: Moment,
        (pool, stash): (&mut Pool, &mut Pool),
        counters: &Counters,
        deliver: &mut impl FnMut(&[u8]),
    ) {
        match header.kind {
            DATA => {
                self.receiver.on_data((header, body), at, stash, counters, deliver);
                self.sender.on_ack(header, None, at, pool);
            }
            ACK => self.sender.on_ack(header, <&Bitmap>::try_from(body).ok(), at, pool),
            MTU_PROBE => self.sizing.owed = self.sizing.owed.max(HEADER + body.len()),
            _ => {
                let size = header.seq.get() as usize;
                if self.sizing.on_answer(size) {
                    tracing::debug!("a path carries datagrams of {size} bytes");
                    self.sender.queue.max_body = size - HEADER;
                }
            }
        }
    }

    /// Answers the peer's trial, and makes our own. One that the fabric refuses is as good as lost.
    #[cold]
    fn try_sizes(&mut self, now: Time, fabric: &mut dyn Driver, path: Path) {
        let header = |kind, size: usize| Header {
            kind,
            link_id: stamped(self.link_id, if kind == MTU_PROBE { size - HEADER } else { 0 }),
            seq: (size as u32).into(),
            ..Header::new_zeroed()
        };
        if self.sizing.owed > 0 {
            fabric.stage(
                path,
                header(MTU_ACK, std::mem::take(&mut self.sizing.owed)).as_bytes(),
                None,
            );
        }
        if let Some(size) = self.sizing.due(now, || fabric.path_limit(path))
            && let Some(padding) = fabric.pool().take()
        {
            fabric.pool().extend(&padding, size - HEADER).fill(0);
            // It goes alone, since a virtual link lets a train through whatever its MTU.
            fabric.ring_doorbell();
            fabric.stage(path, header(MTU_PROBE, size).as_bytes(), Some(&padding));
            fabric.ring_doorbell();
            fabric.pool().release(padding);
        }
    }

    /// Stages what is due. False if the fabric refused something, which must be offered again.
    pub fn transmit(
        &mut self,
        now: Time,
        (fabric, path): (&mut dyn Driver, Path),
        patience: Patience,
        counters: &Counters,
    ) -> bool {
        if !self.sizing.is_quiet(now) {
            self.try_sizes(now, fabric, path);
        }
        let mut header = Header::new_zeroed();
        self.receiver.stamp(&mut header, now);
        let (is_silent, was_spilled) = (self.sender.is_silent(), self.sender.queue.is_spilled);
        if was_spilled {
            self.sender.queue.restore(fabric.pool(), if is_silent { 1 } else { usize::MAX });
        }
        let mut carried_ack = false;
        let complete = self.sender.transmit(now, patience, counters, &mut |datagram| {
            let (seq, serial) = (datagram.seq.0.into(), datagram.serial.into());
            let len = datagram.body.map_or(0, |block| fabric.pool().len_with_tail(block));
            let (flags, link_id) = (datagram.flags | header.flags, stamped(self.link_id, len));
            let header = Header { kind: DATA, flags, seq, serial, link_id, ..header };
            let staged = fabric.stage(path, header.as_bytes(), datagram.body);
            carried_ack |= staged && !header.has(GAPS);
            staged
        });
        if is_silent && (was_spilled || 2 * fabric.pool().available() < fabric.pool().capacity()) {
            self.sender.queue.spill(fabric.pool());
        }
        if !carried_ack && now >= self.receiver.ack_at() {
            let mut ack = [0; HEADER + size_of::<Bitmap>()];
            let len = if header.has(GAPS) { size_of::<Bitmap>() } else { 0 };
            let link_id = stamped(self.link_id, len);
            ack[..HEADER].copy_from_slice(Header { kind: ACK, link_id, ..header }.as_bytes());
            ack[HEADER..].copy_from_slice(&self.receiver.bitmap());
            if !fabric.stage(path, &ack[..HEADER + len], None) {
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

    /// Whether there is nothing to send, not even an acknowledgement.
    #[inline]
    pub fn is_quiet(&self, now: Time) -> bool {
        self.is_idle() && now < self.receiver.ack_at() && self.sizing.is_quiet(now)
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        self.sender.deadline().min(self.receiver.ack_at()).min(self.sizing.deadline)
    }

    pub fn on_timer(
        &mut self,
        now: Time,
        patience: Patience,
        counters: &Counters,
    ) -> Result<(), Silent> {
        self.sender.on_timer(now, patience, counters)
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
        self.sizing.state()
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

    /// The peer's goodbye, once everything before it has been delivered.
    pub fn farewell(&self) -> Option<CloseReason> {
        self.receiver.farewell
    }

    /// Gives back every block. The link still acknowledges what it has had.
    pub fn clear(&mut self, pool: &mut Pool, stash: &mut Pool) {
        self.sender.clear(pool);
        self.receiver.clear(stash);
        self.sizing.stop();
    }
}
