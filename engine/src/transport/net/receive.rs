//! From a driver's datagrams to records of frames, in order and one at a time.
//!
//! A record is taken where it lies. The acknowledgement that came with it is put off until the
//! window or a timer needs it, so that nothing delays the program's answer.

use std::io;
use std::net::SocketAddr;
use std::ptr::NonNull;

use zerocopy::FromBytes;

use super::connection::{Connection, Phase};
use super::connections::Connections;
use super::driver::{BATCH, Batch, Polling};
use super::link::{ABSENCE, MAX_RECORD, PollTime, Unopened};
use super::{Net, QUIET};
use crate::counters::Counter;
use crate::memory::Pool;
use crate::memory::registration::Cache;
use crate::names::Peer;
use crate::time::{MICROSECOND, Nanos, Time};
use crate::transport::clock::Clock;
use crate::transport::table::{Departed, PeerTable, Route};
use crate::wire::datagram::{AckDelay, FRAGMENT, Header, LinkId, RESET, Seq};
use crate::wire::handshake::{Handshake, Refusal};
use crate::wire::version_mismatch;

/// How often a quiet socket is polled.
const QUIET_POLL_INTERVAL: Nanos = 5 * MICROSECOND;

/// A wait reads the clock for its timers once in so many empty polls.
const CLOCK_EVERY: u32 = 32;

/// Frames that stay where they are until their network's next poll or next record.
#[derive(Clone, Copy)]
pub(crate) struct Record {
    pub peer: Peer,
    pub bytes: NonNull<[u8]>,
}

pub(super) struct Inbox {
    batch: Batch,
    polling: Polling,
    /// A record that was looked at and not taken.
    unread: Option<Record>,
    /// A link that may have early datagrams which are in order now.
    reordering: Option<Peer>,
    /// The last record that did not lie in one datagram of the batch.
    assembled: Vec<u8>,
    /// The last sealed datagram, decrypted.
    opened: Vec<u8>,
    /// Keeps datagrams that arrive out of order, so that the receive ring is never held up.
    pub reorder: Pool,
    /// The last datagram taken, if its link has yet to see its acknowledgement and its arrival.
    unsettled: Option<(Peer, Header, Time)>,
    /// That has a round trip to give, so it is settled at the first moment at which no record waits.
    pub is_urgent: bool,
    /// Its link has a datagram or an acknowledgement to send, before the program goes on.
    has_backlog: bool,
    /// When the batch may have arrived. `NEVER` until the clock has been read for it.
    arrival: Time,
    /// The known times of the last poll but one, and of the last.
    polls: [Time; 2],
    pub is_armed: bool,
    /// The device has not read a datagram for so long that its queue is to be emptied.
    pub must_discard: bool,
}

// SAFETY: a record points into the driver or into these vectors, which move with the inbox.
unsafe impl Send for Inbox {}

impl Inbox {
    pub fn new(blocks: usize, max_datagram: usize, node: Option<u32>) -> io::Result<Inbox> {
        Ok(Inbox {
            batch: Batch::new(),
            polling: Polling::default(),
            unread: None,
            reordering: None,
            assembled: Vec::with_capacity(MAX_RECORD),
            opened: Vec::with_capacity(max_datagram),
            reorder: Pool::new(blocks, max_datagram, node)?,
            unsettled: None,
            is_urgent: false,
            has_backlog: false,
            arrival: Time::NEVER,
            polls: [Time::default(); 2],
            is_armed: false,
            must_discard: false,
        })
    }

    pub fn drop_record_of(&mut self, peer: Peer) {
        self.unread.take_if(|record| record.peer == peer);
    }

    pub fn forget(&mut self, peer: Peer) {
        self.drop_record_of(peer);
        self.reordering.take_if(|known| *known == peer);
        self.unsettled.take_if(|known| known.0 == peer);
    }

    /// Takes `now` as the time at which the batch is taken in.
    fn time_arrival(&mut self, now: Time) {
        let before = self.polls[0];
        (self.arrival, self.polls[1]) =
            (if now.since(before) > ABSENCE { before } else { now }, now);
    }
}

impl Net {
    /// Whether every record of the last poll has been taken.
    #[inline(always)]
    pub(in crate::transport) fn is_drained(&self) -> bool {
        self.inbox.batch.is_empty()
            && self.inbox.unread.is_none()
            && self.inbox.reordering.is_none()
    }

    /// Whether polls are system calls, and have found nothing for a while.
    #[inline(always)]
    pub(in crate::transport) fn is_quiet(&self) -> bool {
        self.now >= self.quiet_at
    }

    /// Polls the driver of a network that is drained, and returns the number of completions.
    #[inline(always)]
    fn poll_driver(&mut self, most: usize) -> usize {
        let inbox = &mut self.inbox;
        inbox.batch.clear();
        inbox.batch.most = most;
        (inbox.arrival, inbox.polls) = (Time::NEVER, [inbox.polls[1], self.now]);
        let mut completions = self.driver.poll(&mut inbox.batch);
        if self.spares.is_polled {
            completions += self.spares.poll(&mut inbox.batch, completions);
        }
        inbox.polling.note(completions);
        completions
    }

    /// [`Net::poll_driver`] for the loop, which has just read the time. A network that is not
    /// drained counts as having work. `is_blocked` says that a send waits for an acknowledgement.
    #[inline]
    pub(in crate::transport) fn poll(&mut self, now: Time, is_blocked: bool) -> usize {
        self.now = self.now.max(now);
        if !self.is_drained() {
            return 1;
        }
        let is_spared =
            self.is_quiet() && self.now.since(self.inbox.polls[1]) < QUIET_POLL_INTERVAL;
        if !std::mem::take(&mut self.inbox.is_armed) && is_spared {
            return 0;
        }
        if std::mem::take(&mut self.inbox.must_discard) {
            self.driver.discard_sends();
        }
        self.cache.iter_mut().for_each(Cache::evict_on_request);
        // The acknowledgement that frees a window, or makes a probe needless, may stand second.
        let most = if is_blocked || self.is_overdue() { BATCH } else { self.inbox.polling.most() };
        let completions = self.poll_driver(most);
        if completions > 0 {
            self.inbox.time_arrival(self.now);
            self.quiet_at = self.quiet_at.max(self.now + QUIET);
        }
        completions
    }

    /// The next record of the last poll.
    #[inline(always)]
    pub(in crate::transport) fn next_record(
        &mut self,
        table: &mut PeerTable,
        clock: &Clock,
    ) -> Option<Record> {
        if self.inbox.unread.is_some() {
            return self.inbox.unread.take();
        }
        loop {
            if self.inbox.reordering.is_some()
                && let Some(record) = self.next_reordered(table)
            {
                return Some(record);
            }
            let received = self.inbox.batch.pop()?;
            // SAFETY: the driver is polled, or discards its sends, only once the network is
            // drained. A record says for how long it may be used.
            let mut datagram = unsafe { received.bytes() };
            if self.has_sealed {
                let Some(opened) = self.unseal(datagram, table) else { continue };
                // SAFETY: it is that datagram, or stays until the next is taken.
                datagram = unsafe { opened.as_ref() };
            }
            if let Some(record) = self
                .take_expected(datagram, clock)
                .or_else(|| self.take_any(datagram, table, clock))
            {
                return Some(record);
            }
        }
    }

    /// A datagram as it was before it was sealed, if it was. `None` if it has been dropped.
    #[inline(never)]
    fn unseal(&mut self, datagram: &[u8], table: &PeerTable) -> Option<NonNull<[u8]>> {
        let header = self.header_of(datagram);
        let sealed = header.filter(|(header, _)| {
            ![RESET, FRAGMENT].contains(&header.flags) && !Handshake::is_one(datagram)
        });
        let link = sealed.and_then(|(_, peer)| self.connections.get(peer)?.link());
        let Some(link) = link.filter(|link| link.is_sealed()) else { return Some(datagram.into()) };
        match link.open(datagram, &mut self.inbox.opened) {
            Ok(()) => return Some(self.inbox.opened.as_slice().into()),
            Err(Unopened::Replayed) => [Counter::Rejected, Counter::Replays]
                .into_iter()
                .for_each(|it| self.counters.bump(it)),
            Err(Unopened::Altered) => self.counters.bump(Counter::Rejected),
            Err(Unopened::Foreign) => self.on_stray(header, self.inbox.batch.last_origin(), table),
        }
        None
    }

    /// Whatever stands in a header's place, with the peer that it would be from.
    fn header_of<'a>(&self, datagram: &'a [u8]) -> Option<(&'a Header, Peer)> {
        Header::ref_from_prefix(datagram).ok().map(|(header, _)| (header, self.addressee(header)))
    }

    /// Makes a record that has not been taken the next again.
    pub(in crate::transport) fn put_back(&mut self, record: Record) {
        self.inbox.unread = Some(record);
    }

    #[inline(always)]
    fn addressee(&self, header: &Header) -> Peer {
        Peer(((header.address.get() ^ self.index_mask) & LinkId::INDEX_MASK) as u32)
    }

    /// Takes the commonest datagram: data in sequence, on an open link. It leaves any other alone.
    #[inline(always)]
    fn take_expected(&mut self, datagram: &[u8], clock: &Clock) -> Option<Record> {
        let (header, body) = Header::parse(datagram)?;
        let peer = self.addressee(header);
        // A later acknowledgement stands for an earlier one, unless that gives a round trip.
        if self.inbox.unsettled.is_some_and(|(other, earlier, _)| {
            other != peer || earlier.ack_delay != AckDelay::UNKNOWN
        }) {
            self.process_ack(Some(clock));
        }
        let Connection {
            phase: Phase::Open(link), has_received: true, received_since_check, ..
        } = self.connections.get(peer)?
        else {
            return None;
        };
        let number = link.packet_number(header, body).filter(|_| link.receiver.expects(header))?;
        let mut at = PollTime { now: self.now, arrival: self.inbox.arrival };
        let is_sampled = Seq(header.seq.get()).is_sampled();
        if at.arrival == Time::NEVER && (is_sampled || header.ack_delay != AckDelay::UNKNOWN) {
            self.now = clock.now();
            self.inbox.time_arrival(self.now);
            // Timing the answer to every timed datagram would time them all.
            at = PollTime {
                now: self.now,
                arrival: if is_sampled { self.inbox.arrival } else { Time::NEVER },
            };
        }
        link.receiver.on_expected(header, number, at);
        *received_since_check = true;
        self.inbox.is_urgent = header.ack_delay != AckDelay::UNKNOWN;
        self.inbox.has_backlog = link.has_backlog(self.now);
        self.inbox.unsettled = Some((peer, *header, self.inbox.arrival));
        self.counters.add(Counter::BytesReceived, body.len() as u64);
        Some(Record { peer, bytes: body.into() })
    }

    /// Does the bookkeeping that was put off for the last datagram.
    #[inline(always)]
    pub(in crate::transport) fn settle(&mut self, clock: &Clock) {
        if self.inbox.unsettled.is_some() {
            self.process_ack(Some(clock));
        }
    }

    /// The same where the clock has just been read.
    #[inline(always)]
    pub(in crate::transport) fn settle_as_of_now(&mut self) {
        if self.inbox.unsettled.is_some() {
            self.process_ack(None);
        }
    }

    /// One look for a record by a wait outside the loop, which also runs the timers.
    /// `looks` counts that wait's calls, and `from` is whom it is for.
    #[inline(always)]
    pub(in crate::transport) fn look(
        &mut self,
        (from, looks): (Option<Peer>, u32),
        table: &mut PeerTable,
        clock: &Clock,
    ) -> Option<Record> {
        if self.is_drained() {
            if self.inbox.is_urgent || self.has_due() {
                self.settle_and_send(table, clock);
            }
            if self.poll_driver(self.inbox.polling.most()) == 0 {
                if looks % CLOCK_EVERY == CLOCK_EVERY - 1 {
                    self.catch_up(clock.now(), table);
                } else if self.inbox.unsettled.is_some_and(|(peer, ..)| Some(peer) != from) {
                    // It would otherwise have to be done when the awaited datagram is here.
                    self.settle_and_send(table, clock);
                }
                return None;
            }
        }
        self.next_record(table, clock)
    }

    /// Ends a wait outside the loop: sends what its datagrams have made room for, or asked for.
    #[inline(always)]
    pub(in crate::transport) fn end_wait(&mut self, table: &PeerTable, clock: &Clock) {
        if self.inbox.has_backlog || self.has_due() {
            self.settle_and_send(table, clock);
        }
    }

    #[inline(never)]
    fn settle_and_send(&mut self, table: &PeerTable, clock: &Clock) {
        self.process_ack(Some(clock));
        if self.has_due() {
            self.transmit(clock.now(), table);
        }
    }

    #[inline(never)]
    fn process_ack(&mut self, clock: Option<&Clock>) {
        (self.inbox.is_urgent, self.inbox.has_backlog) = (false, false);
        let Some((peer, header, arrival)) = self.inbox.unsettled.take() else { return };
        let Connections { all, due, timed, .. } = &mut self.connections;
        let Some(Connection { phase: Phase::Open(link), is_due, is_timed, .. }) =
            all[peer].as_deref_mut()
        else {
            return;
        };
        let at = PollTime { now: self.now, arrival };
        let read = || clock.map_or(at.now, Clock::now);
        link.on_ack(&header, (at, read), self.driver.pool(), self.retry_limit);
        if link.has_backlog(self.now) && !std::mem::replace(is_due, true) {
            due.push(peer);
        }
        if !std::mem::replace(is_timed, true) {
            timed.push(peer);
        }
        self.next_timer = self.next_timer.min(link.deadline());
    }

    /// Takes the datagram that was popped last, whatever it is.
    #[inline(never)]
    fn take_any(
        &mut self,
        datagram: &[u8],
        table: &mut PeerTable,
        clock: &Clock,
    ) -> Option<Record> {
        self.settle(clock);
        let origin = self.inbox.batch.last_origin();
        if Handshake::is_one(datagram) {
            self.now = clock.now();
            self.on_handshake(datagram, origin, table);
            return None;
        } else if datagram.first() == Some(&FRAGMENT) {
            return self.take_fragment(datagram, table, clock);
        }
        if self.inbox.arrival == Time::NEVER {
            self.now = clock.now();
            self.inbox.time_arrival(self.now);
        }
        let found = Header::parse(datagram).and_then(|(header, body)| {
            let peer = self.addressee(header);
            Some((
                peer,
                header,
                body,
                self.connections.get(peer)?.link()?.packet_number(header, body)?,
            ))
        });
        let Some((peer, header, body, number)) = found else {
            self.on_stray(self.header_of(datagram), origin, table);
            return None;
        };
        tracing::trace!(from = table.name(peer).0, ?header, len = body.len());
        let connection = self.connections.touch(peer)?;
        if let Some(origin) = origin.filter(|_| !connection.has_received) {
            self.driver.on_received(connection.path, origin, true);
        }
        (connection.has_received, connection.received_since_check) = (true, true);
        let (link, Inbox { reorder, assembled, arrival, .. }) =
            (connection.link()?, &mut self.inbox);
        let (at, pools) =
            (PollTime { now: self.now, arrival: *arrival }, (self.driver.pool(), reorder));
        link.on_datagram((header, body), number, at, pools, &self.counters).then_some(())?;
        let is_whole = link.receiver.accept(header.flags, body, assembled);
        self.inbox.reordering = Some(peer);
        is_whole.then(|| self.assembled(peer, table))?
    }

    #[cold]
    fn take_fragment(
        &mut self,
        fragment: &[u8],
        table: &mut PeerTable,
        clock: &Clock,
    ) -> Option<Record> {
        let (_, peer) = self.header_of(fragment)?;
        let whole =
            self.connections.get(peer)?.link()?.join(fragment, self.properties.max_datagram)?;
        let opened = self.unseal(&whole, table)?;
        // SAFETY: it is that datagram, or stays until the next is taken. The record is a copy.
        self.take_any(unsafe { opened.as_ref() }, table, clock)
    }

    fn assembled(&self, peer: Peer, table: &PeerTable) -> Option<Record> {
        let bytes = self.inbox.assembled.as_slice().into();
        self.counters.add(Counter::BytesReceived, self.inbox.assembled.len() as u64);
        (table.route(peer) != Route::Gone).then_some(Record { peer, bytes })
    }

    /// The next record among datagrams that came early. After the last, the peer may have closed.
    #[inline(never)]
    fn next_reordered(&mut self, table: &mut PeerTable) -> Option<Record> {
        let peer = self.inbox.reordering.take()?;
        let (connection, inbox) = (self.connections.touch(peer)?, &mut self.inbox);
        let was_closed = matches!(connection.phase, Phase::Closed(_));
        let link = connection.link()?;
        while link.receiver.accept_early(&mut inbox.reorder, &mut inbox.assembled) {
            if table.route(peer) != Route::Gone {
                inbox.reordering = Some(peer);
                return self.assembled(peer, table);
            }
        }
        if let Some(reason) = link.close_reason().filter(|_| !was_closed) {
            table.depart(peer, Departed::after(reason), !link.holds_messages());
            link.clear(self.driver.pool(), &mut inbox.reorder);
            connection.on_peer_close();
        }
        None
    }

    #[cold]
    fn on_handshake(&mut self, sealed: &[u8], origin: Option<SocketAddr>, table: &mut PeerTable) {
        match table.open_handshake(sealed, self.properties.kind) {
            Some((peer, Ok(handshake))) => {
                if self.connections.get(peer).is_none() {
                    self.start_connect(peer, table);
                }
                let Some(connection) = self.connections.touch(peer) else { return };
                let secrets = table.secrets(peer, handshake.sealing);
                connection.on_handshake(&handshake, &self.properties, secrets);
                if connection.link().is_some_and(|link| link.is_sealed()) {
                    self.has_sealed = true;
                    self.driver.pool().keep_some();
                }
                if let Some(on_path) = handshake.on_path {
                    self.on_path_message(peer, on_path, origin, table);
                } else if let Some(origin) = origin {
                    self.driver.on_received(connection.path, origin, !handshake.is_hello);
                }
            }
            Some((peer, Err(Refusal::Version { version, .. }))) => {
                self.abort_connection(
                    peer,
                    Departed::Unreachable(version_mismatch(version).into()),
                    table,
                );
            }
            _ => self.counters.bump(Counter::Rejected),
        }
    }
}
