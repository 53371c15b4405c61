//! The sending half of a link: what to send next, what has been lost, and when to ask.
//!
//! Every transmission has its own packet number, which acknowledgements echo. A datagram is lost when
//! one sent after it has arrived and it has not: three packet numbers later, or long enough ago. That
//! finds lost retransmissions too, and makes every round-trip sample unambiguous.

use super::congestion::Congestion;
use super::queue::{DatagramStage, Queue, Transmission};
use super::rtt::Rtt;
use super::{ABSENCE, KERNEL_RATE, PollTime, RetryLimit, SILENCE, Silent};
use crate::counters::{Counter, Counters};
use crate::memory::{Block, Pool};
use crate::time::{MILLISECOND, Nanos, Time};
use crate::wire::datagram::{
    ACK_NOW, CLOSE, GAPS, Grant, Header, PACKET_NUMBER_BASE, REPEATED, SHORT_WINDOW, Seq, WINDOW,
};

/// RFC 9002's `kPacketThreshold`.
const REORDERING: u64 = 3;
/// So many datagrams in flight are a stream, and no longer requests and their answers.
const STREAM: usize = 8;
/// The payload of a whole paced burst, which fits one GSO batch.
const PACED_BURST: usize = 62_000;
/// Paced bulk may have so much unacknowledged, or what a core can send through the kernel in a round trip.
/// That bridges a receiver's fault on a huge page.
const PACED_AHEAD: usize = 400_000;
/// After a reset, a peer has so long to show that it is there all the same. That is twice what the
/// progress thread of one that computes may take.
const AFTER_RESET: Nanos = 30 * MILLISECOND;

/// After a pause of so long, and a few round trips, the receiver no longer counts on this sender.
const PAUSE: Nanos = 2 * MILLISECOND;

/// A datagram that has been sent again so often may be too long for its path.
const STUCK: u8 = 2;

/// A datagram that is ready for its header.
pub(super) struct Outgoing<'a> {
    pub seq: Seq,
    pub number: u64,
    pub flags: u8,
    pub body: Option<&'a Block>,
}

pub(super) struct Sender {
    pub queue: Queue,
    /// The number of the queue's first datagram.
    front: Seq,
    /// How many datagrams, from the front, have left at least once.
    sent: usize,
    flying: usize,
    lost: usize,
    newest_number: u64,
    /// The newest transmission known to have arrived.
    arrived_number: u64,
    pub rtt: Rtt,
    congestion: Congestion,
    loss_at: Time,
    probe_at: Time,
    probe_due: bool,
    /// The last datagram that is packed asks to be acknowledged at once.
    is_paced: bool,
    /// Probes since the last progress, and the time that they were given to be answered.
    probes: u32,
    silence: Nanos,
    /// The silence at which the peer counts as lost, if there has been a reset during it.
    lost_at: Option<Nanos>,
    /// The last datagram that was sent again while it was the first, and how often.
    repairs: (Seq, u8),
    /// That datagram has just been sent again, and is stuck.
    pub was_stuck_again: bool,
    /// When the timer was last started, or a grant came.
    busy_at: Time,
}

impl Sender {
    pub fn new(max_body: usize, first: Seq) -> Sender {
        Sender {
            queue: Queue::new(max_body),
            front: first,
            sent: 0,
            flying: 0,
            lost: 0,
            newest_number: PACKET_NUMBER_BASE,
            arrived_number: PACKET_NUMBER_BASE,
            rtt: Rtt::new(),
            congestion: Congestion::new(0),
            loss_at: Time::NEVER,
            probe_at: Time::NEVER,
            probe_due: false,
            is_paced: false,
            probes: 0,
            silence: 0,
            lost_at: None,
            repairs: (first, 0),
            was_stuck_again: false,
            busy_at: Time::default(),
        }
    }

    pub fn unsent(&self) -> usize {
        self.queue.datagrams.len() - self.sent
    }

    pub fn window_is_open(&self) -> bool {
        self.flying + self.lost + self.unsent() < self.congestion.window()
    }

    pub fn paced_burst(&mut self) -> usize {
        let most = PACED_AHEAD.max(self.rtt.shortest().saturating_mul(KERNEL_RATE) as usize);
        let ahead = self.queue.datagrams.len() * self.queue.max_body;
        let has_room = ahead < most && self.unsent() * self.queue.max_body < PACED_BURST / 2;
        self.is_paced |= has_room && ahead + PACED_BURST >= most;
        if has_room { PACED_BURST } else { 0 }
    }

    /// Whether the peer has not answered for longer than a busy one would.
    pub fn is_silent(&self) -> bool {
        self.silence >= SILENCE
    }

    pub fn deadline(&self) -> Time {
        self.loss_at.min(self.probe_at)
    }

    /// The first and the last packet number of a datagram that has left and is unacknowledged, and
    /// its body's length.
    pub fn transmissions_of(&self, seq: Seq, pool: &Pool) -> Option<([u64; 2], usize)> {
        let datagram =
            self.queue.datagrams.get(seq.after(self.front).filter(|&at| at < self.sent)?)?;
        let len = match (&datagram.body, &datagram.spilled) {
            (Some(block), _) => pool.total_len(block),
            (None, spilled) => spilled.as_ref().map_or(0, |bytes| bytes.len()),
        };
        Some(([datagram.first.number, datagram.last.number], len))
    }

    /// The first datagram, if it has been sent again several times.
    pub fn stuck(&self) -> Option<Seq> {
        (self.repairs.1 >= STUCK && self.repairs.0 == self.front && self.sent > 0)
            .then_some(self.front)
    }

    pub fn longest_window(&self) -> usize {
        self.congestion.ceiling
    }

    /// Takes the receiver's grant. The window may grow to twice what the path holds at `rate`, in bytes for
    /// each nanosecond.
    pub fn on_grant(&mut self, grant: Grant, rate: u64, now: Time) {
        self.busy_at = now;
        let holds = self.rtt.shortest().saturating_mul(2 * rate) / self.queue.max_body as u64;
        let most = WINDOW.min(8 * self.queue.max_body);
        self.congestion.on_grant(grant, (holds.min(most as u64) as usize).max(SHORT_WINDOW));
        // Only bulk needs a long queue, and the window shows whether there is any.
        self.queue.most =
            (2 * self.congestion.window()).clamp(SHORT_WINDOW, self.congestion.ceiling);
    }

    /// Forgets what was learnt about the old path. If that `has_failed`, all that it had is lost.
    pub fn on_new_path(&mut self, has_failed: bool) {
        (self.rtt, self.congestion) = (Rtt::new(), Congestion::new(self.newest_number));
        (self.probe_at, self.probes, self.silence) = (Time::NEVER, 0, 0);
        (self.loss_at, self.repairs.1) = (Time::NEVER, 0);
        for datagram in self.queue.datagrams.iter_mut() {
            datagram.is_timed &= datagram.stage == DatagramStage::Unsent;
            if has_failed && datagram.stage == DatagramStage::InFlight {
                datagram.stage = DatagramStage::Lost;
                (self.flying, self.lost) = (self.flying - 1, self.lost + 1);
            }
        }
    }

    pub fn on_reset(&mut self) {
        self.lost_at.get_or_insert(self.silence + AFTER_RESET);
    }

    /// Uses up a packet number, for a datagram that is not sequenced.
    pub fn take_number(&mut self) -> u64 {
        self.newest_number += 1;
        self.newest_number
    }

    /// Returns its deadline, unless it was running or there is nothing to wait for.
    #[inline(always)]
    pub fn start_probe_timer(
        &mut self,
        now: impl FnOnce() -> Time,
        retry_limit: RetryLimit,
    ) -> Option<Time> {
        if self.probe_at != Time::NEVER || self.queue.datagrams.is_empty() {
            return None;
        }
        let (now, interval) = (now(), self.probe_interval(retry_limit));
        if now.since(std::mem::replace(&mut self.busy_at, now)) > PAUSE + 2 * interval {
            self.congestion.on_pause();
        }
        self.probe_at = now + interval;
        Some(self.probe_at)
    }

    /// Whether a datagram waits to leave, for the first time or again.
    #[inline(always)]
    pub fn has_backlog(&self) -> bool {
        self.unsent() + self.lost > 0 || self.probe_due || self.queue.is_spilled
    }

    /// The next datagram, if nothing is ahead of it and the window has room.
    #[inline(always)]
    pub fn next_at_once(&self) -> Option<Outgoing<'static>> {
        let window = self.congestion.window();
        let flags = if self.flying + 1 >= window { ACK_NOW } else { 0 };
        let (seq, number) = (self.front.plus(self.sent), self.newest_number + 1);
        (!self.has_backlog() && self.flying < window).then_some(Outgoing {
            seq,
            number,
            flags,
            body: None,
        })
    }

    /// Whether the next datagram is worth reading the clock for: it starts the timer, or samples the
    /// round trip, or its core neither streams nor receives and would not see the timer run out.
    #[inline(always)]
    pub fn wants_time(&self, has_received: bool) -> bool {
        self.probe_at == Time::NEVER
            || self.front.plus(self.sent).is_sampled()
            || (!has_received && self.flying < STREAM)
    }

    #[inline(always)]
    pub fn wants_ack(&self) -> bool {
        self.flying >= STREAM || 2 * self.flying >= self.congestion.window()
    }

    /// Keeps the datagram of [`Sender::next_at_once`], which has left.
    #[inline(always)]
    pub fn on_sent_at_once(&mut self, body: Block, is_message: bool, now: Time, is_timed: bool) {
        let number = self.take_number();
        self.queue.push_sent(body, is_message, Transmission { number, at: now }, is_timed);
        (self.sent, self.flying) = (self.sent + 1, self.flying + 1);
    }

    /// Offers `emit` what may leave now, repairs first. False if it refused something.
    pub fn transmit(
        &mut self,
        now: Time,
        retry_limit: RetryLimit,
        counters: &Counters,
        emit: &mut impl FnMut(Outgoing<'_>) -> bool,
    ) -> bool {
        if self.queue.datagrams.is_empty() {
            return true;
        }
        self.start_probe_timer(|| now, retry_limit);
        // A probe ignores the window, which stays full for as long as nothing is acknowledged.
        if self.probe_due && !self.send(0, now, counters, emit) {
            return false;
        }
        self.probe_due = false;
        if self.queue.is_spilled && self.is_silent() {
            return true;
        }
        let mut index = if self.lost > 0 { 0 } else { self.sent };
        while self.flying < self.congestion.window()
            && let Some(datagram) = self.queue.datagrams.get(index)
        {
            let is_due = matches!(datagram.stage, DatagramStage::Unsent | DatagramStage::Lost);
            if is_due && !self.send(index, now, counters, emit) {
                return false;
            }
            index += 1;
        }
        true
    }

    fn send(
        &mut self,
        index: usize,
        now: Time,
        counters: &Counters,
        emit: &mut impl FnMut(Outgoing<'_>) -> bool,
    ) -> bool {
        let is_last_paced = self.is_paced && index + 1 == self.queue.datagrams.len();
        let datagram = &mut self.queue.datagrams[index];
        if datagram.spilled.is_some() {
            return false;
        }
        let is_repair = datagram.stage != DatagramStage::Unsent;
        let fills_window = self.flying + 1 >= self.congestion.window();
        let urgent = is_repair || fills_window || is_last_paced || datagram.flags & CLOSE != 0;
        let number = self.newest_number + 1;
        let flags = datagram.flags | if urgent { ACK_NOW } else { 0 };
        let (seq, body) = (self.front.plus(index), datagram.body.as_ref());
        if !emit(Outgoing { seq, number, flags, body }) {
            return false;
        }
        (self.newest_number, self.is_paced) = (number, self.is_paced && !is_last_paced);
        datagram.last = Transmission { number, at: now };
        if is_repair {
            counters.bump(Counter::Retransmits);
            if index == 0 {
                let earlier = if self.repairs.0 == seq { self.repairs.1 } else { 0 };
                self.repairs = (seq, earlier.saturating_add(1));
                self.was_stuck_again = self.repairs.1 >= STUCK;
            }
        } else {
            datagram.first = datagram.last;
            self.sent += 1;
        }
        self.lost -= usize::from(datagram.stage == DatagramStage::Lost);
        self.flying += usize::from(datagram.stage != DatagramStage::InFlight);
        datagram.stage = DatagramStage::InFlight;
        true
    }

    /// Takes in what a header says about our datagrams. False if that is out of date, or impossible.
    #[inline]
    pub fn on_ack(
        &mut self,
        header: &Header,
        bitmap: Option<&[u8]>,
        at: PollTime,
        pool: &mut Pool,
    ) -> bool {
        let acked = Seq(header.ack.get()).after(self.front).filter(|&acked| acked <= self.sent);
        let Some(acked) = acked else { return false };
        let age = (self.newest_number as u16).wrapping_sub(header.echo.get());
        let echo = self.newest_number.saturating_sub(age.into());
        let (flying, probes) = (self.flying, self.probes);
        let probe_is_ahead = probes > 0 && acked > 0 && self.queue.datagrams[0].last.number > echo;
        // As a rule, all but the last have nothing to teach.
        let is_plain = flying == self.sent && probes == 0 && !self.congestion.may_grow(flying);
        let plain = if is_plain { acked.saturating_sub(1) } else { 0 };
        self.flying -= plain;
        (0..plain).for_each(|_| self.queue.pop(pool));
        for _ in plain..acked {
            self.on_arrived(0, (header, echo), at, flying);
            self.queue.pop(pool);
        }
        (self.front, self.sent) = (self.front.plus(acked), self.sent - acked);
        let awaited = self.flying + self.lost;
        if let Some(bitmap) = bitmap {
            self.on_bitmap(bitmap, (header, echo), at, flying);
        }
        // A datagram that was acknowledged selectively is news again when it leaves the queue.
        if acked > 0 || self.flying + self.lost < awaited {
            if self.is_silent() {
                self.congestion.on_outage_end(self.newest_number);
            }
            (self.probe_at, self.probe_due, self.probes, self.silence) = (Time::NEVER, false, 0, 0);
            self.lost_at = None;
        }
        if self.probes < probes {
            // The probe was needless if the original arrived as well, or is what is answered.
            self.rtt.on_probe_answered(header.has(REPEATED) || probe_is_ahead);
        }
        // With gaps that it does not list, a header cannot show that anything is missing.
        if bitmap.is_some() || !header.has(GAPS) {
            self.arrived_number = self.arrived_number.max(echo);
        }
        self.loss_at = Time::NEVER;
        if self
            .queue
            .datagrams
            .get(0)
            .is_some_and(|oldest| oldest.first.number < self.arrived_number)
        {
            self.find_losses(at.now);
        }
        true
    }

    #[cold]
    fn on_bitmap(&mut self, bitmap: &[u8], echo: (&Header, u64), at: PollTime, flying: usize) {
        // The first bit stands for the first gap, so it is never believed.
        for index in 1..self.sent.min(8 * bitmap.len()) {
            if bitmap[index / 8] >> (index % 8) & 1 == 1 {
                self.on_arrived(index, echo, at, flying);
            }
        }
    }

    /// `echo` is the packet number that the header names, and `flying` what was in flight when it came.
    #[inline(always)]
    fn on_arrived(
        &mut self,
        index: usize,
        (header, echo): (&Header, u64),
        at: PollTime,
        flying: usize,
    ) {
        let datagram = &mut self.queue.datagrams[index];
        match std::mem::replace(&mut datagram.stage, DatagramStage::Arrived) {
            DatagramStage::InFlight => self.flying -= 1,
            DatagramStage::Lost => self.lost -= 1,
            DatagramStage::Unsent | DatagramStage::Arrived => return,
        }
        self.congestion.on_acked(datagram.last.number, flying);
        let timed = if datagram.first.number == echo { datagram.first } else { datagram.last };
        if timed.number == echo
            && datagram.is_timed
            && let Some(waited) = header.ack_delay.get()
        {
            self.rtt.sample(at.arrival.since(timed.at), waited, at.now.since(at.arrival) < ABSENCE);
        }
    }

    #[inline(never)]
    fn find_losses(&mut self, now: Time) {
        self.loss_at = Time::NEVER;
        let delay = self.rtt.loss_delay();
        // First transmissions are in order, so the search ends where they pass what has arrived.
        let overtaken = self.queue.datagrams.iter_mut().take(self.sent);
        for datagram in overtaken.take_while(|datagram| datagram.first.number < self.arrived_number)
        {
            let Transmission { number, at } = datagram.last;
            if datagram.stage != DatagramStage::InFlight || number >= self.arrived_number {
                continue;
            }
            if self.arrived_number - number >= REORDERING || now >= at + delay {
                datagram.stage = DatagramStage::Lost;
                (self.flying, self.lost) = (self.flying - 1, self.lost + 1);
                self.congestion.on_lost(number, self.newest_number);
            } else {
                self.loss_at = self.loss_at.min(at + delay);
            }
        }
    }

    /// A probe does not shrink the window: most often the peer was just not polling.
    pub fn on_timer(
        &mut self,
        now: Time,
        retry_limit: RetryLimit,
        counters: &Counters,
    ) -> Result<(), Silent> {
        if now >= self.loss_at {
            self.find_losses(now);
        }
        if now >= self.probe_at {
            // Counting what the probes were given, not what the clock says, makes it harmless for
            // a job to be stopped and continued.
            self.silence += self.probe_interval(retry_limit);
            if self.silence >= self.lost_at.unwrap_or(Nanos::MAX).min(retry_limit.timeout) {
                return Err(Silent { was_reset: self.lost_at.is_some() });
            }
            self.probes += 1;
            self.probe_due = true;
            self.probe_at = now + self.probe_interval(retry_limit);
            counters.bump(Counter::Probes);
        }
        Ok(())
    }

    #[inline(always)]
    fn probe_interval(&self, retry_limit: RetryLimit) -> Nanos {
        retry_limit.back_off(self.rtt.probe_timeout(), self.probes)
    }

    /// Forgets everything, when the peer has gone.
    pub fn clear(&mut self, pool: &mut Pool) {
        while !self.queue.datagrams.is_empty() {
            self.queue.pop(pool);
        }
        let datagrams = std::mem::take(&mut self.queue.datagrams);
        *self = Sender {
            newest_number: self.newest_number,
            ..Sender::new(self.queue.max_body, self.front.plus(self.sent))
        };
        self.queue.datagrams = datagrams;
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    #[test]
    fn no_timer_outlives_a_datagram_that_was_acknowledged_selectively_first() {
        let (mut sender, mut pool) = (Sender::new(100, Seq(0)), Pool::new(2, 100, None).unwrap());
        let (now, retry_limit) = (Time(0), RetryLimit { timeout: 1000 * MILLISECOND });
        (0..2).for_each(|_| sender.on_sent_at_once(pool.take().unwrap(), true, now, true));
        for (ack, bitmap) in [(0, Some(&[0b10][..])), (1, None), (2, None)] {
            let header = Header { ack: ack.into(), flags: GAPS, ..Header::new_zeroed() };
            assert!(sender.on_ack(&header, bitmap, PollTime { now, arrival: now }, &mut pool));
            sender.start_probe_timer(|| now, retry_limit);
            assert_eq!(sender.deadline() == Time::NEVER, ack == 2);
        }
    }
}
