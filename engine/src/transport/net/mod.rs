//! Peers on a network fabric: sorting datagrams to their connections, and running their timers.
//!
//! A turn touches only the connections that have something to send or a timer running.

mod connection;
mod connections;
pub(crate) mod driver;
mod link;

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::Once;
use std::time::Duration;

use self::connection::{Connection, Phase};
use self::connections::Connections;
use super::table::{Departed, PeerTable, Route};
use crate::counters::{Counter, Counters};
use crate::memory::registration::Cache;
use crate::memory::{Pool, Tail};
use crate::names::{FabricKind, Peer};
use crate::time::{MICROSECOND, MILLISECOND, Nanos, Time};
use crate::transport::net::driver::{BATCH, Driver, Path};
use crate::transport::net::link::{Link, Moment, Patience};
use crate::wire::datagram::{Header, stamped};
use crate::wire::frame::Head;
use crate::wire::handshake::{Handshake, Refusal};
use crate::wire::key::Key;
use crate::wire::rpc::are_calls;
use crate::wire::{CloseReason, version_mismatch};

/// The low bits of a link id are the peer's number, and the rest are random.
const PEER_MASK: u64 = crate::config::MAX_RANKS as u64 - 1;
/// A longer gap between two polls means that the core was away, or not running.
const ABSENCE: Nanos = MILLISECOND;
/// An empty poll of a socket costs more than a whole message on shared memory. So one that has been
/// quiet for `QUIET` is polled only once in `SPARING`.
const QUIET: Nanos = MILLISECOND;
const SPARING: Nanos = 5 * MICROSECOND;

pub(crate) struct Net {
    pub fabric: Box<dyn Driver>,
    /// After the fabric, so that nothing is being sent when its registrations end.
    pub cache: Option<Cache>,
    pub kind: FabricKind,
    /// It stands in for an RDMA port that is active, which the user should hear of.
    pub is_fallback: bool,
    /// The fabric's safe and longest datagram.
    sizes: [usize; 2],
    roster: Connections,
    /// Keeps datagrams that arrive out of order, so that the receive ring is never held up.
    stash: Pool,
    /// No timer runs out before this.
    next_timer: Time,
    last_poll: Time,
    /// When it counts as quiet. Never, if polls are cheap.
    quiet_at: Time,
    is_armed: bool,
    batch: driver::Batch,
    /// Greetings of the last poll, which need the fabric and so wait until it is free.
    greetings: VecDeque<(Result<Handshake, Refusal>, Option<SocketAddr>)>,
    /// Likewise, where the first datagram of each link came from.
    first_heard: Vec<(Path, SocketAddr)>,
    leaving: Option<CloseReason>,
    incarnation: Key,
    patience: Patience,
    counters: Counters,
}

impl Net {
    /// `incarnation` is random, so that datagrams meant for an earlier core are not taken.
    pub fn new(
        mut fabric: Box<dyn Driver>,
        incarnation: u64,
        peer_timeout: Nanos,
        node: Option<u32>,
        counters: &Counters,
    ) -> io::Result<Net> {
        Ok(Net {
            stash: Pool::new(fabric.pool().capacity(), fabric.properties().max_datagram, node)?,
            kind: fabric.properties().kind,
            sizes: [fabric.properties().safe_datagram, fabric.properties().max_datagram],
            is_fallback: false,
            quiet_at: if fabric.properties().polls_the_kernel {
                Time::default()
            } else {
                Time::NEVER
            },
            is_armed: false,
            batch: driver::Batch::new(),
            fabric,
            cache: None,
            roster: Connections::default(),
            next_timer: Time::NEVER,
            last_poll: Time::default(),
            greetings: VecDeque::with_capacity(BATCH),
            first_heard: Vec::with_capacity(BATCH),
            leaving: None,
            incarnation: Key::new(&incarnation.to_le_bytes()),
            patience: Patience { timeout: peer_timeout },
            counters: counters.clone(),
        })
    }

    /// Starts the handshake.
    pub fn dial(&mut self, peer: Peer, table: &mut PeerTable) {
        let (own, rank) = (table.rank(Peer::OWN), table.rank(peer));
        if self.is_fallback && !table.is_guest(peer) {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| {
                let reason = table.directory.why_not(FabricKind::Verbs, own, rank);
                tracing::warn!("rank {own} uses UDP to rank {rank}, although this host has an active RDMA port: {reason}");
            });
        }
        let address = table.card(peer).offer(self.kind).as_ref().map_err(ToString::to_string);
        match address.and_then(|address| self.fabric.open_path(&address.bytes)) {
            Ok(path) => {
                // Guests take each other's numbers, but never their names. And the id that one
                // learns must tell it nothing of another's.
                let [a, b, c, d, e, f, g, h, ..] = self.incarnation.digest(&rank.0.to_le_bytes());
                let link_id =
                    u64::from_le_bytes([a, b, c, d, e, f, g, h]) & !PEER_MASK | u64::from(peer.0);
                self.roster.add(peer, Connection::new(path, link_id));
            }
            Err(reason) => table.depart(peer, Departed::Unreachable(reason.into()), true),
        }
    }

    /// Packs a frame, whose body `fill` writes piece by piece. False if there is no room yet.
    #[inline]
    pub fn push(&mut self, peer: Peer, head: Head, fill: impl FnMut(&mut [u8])) -> bool {
        match self.roster.touch(peer).map(|connection| &mut connection.phase) {
            Some(Phase::Open(link)) => link.push(self.fabric.pool(), head, fill),
            _ => false,
        }
    }

    pub fn push_tail(&mut self, peer: Peer, head: Head, tail: Tail) -> bool {
        match self.roster.touch(peer).map(|connection| &mut connection.phase) {
            Some(Phase::Open(link)) => link.push_tail(self.fabric.pool(), head, tail),
            _ => false,
        }
    }

    pub fn piece(&mut self, peer: Peer) -> usize {
        match self.roster.get(peer).map(|connection| &connection.phase) {
            Some(Phase::Open(link)) => link.piece(self.fabric.pool()),
            _ => 0,
        }
    }

    /// Whether so much is packed for `peer` that waiting for more gains nothing.
    #[inline]
    pub fn batch_is_full(&mut self, peer: Peer) -> bool {
        self.roster.get(peer).and_then(Connection::link).is_some_and(|link| link.unsent() >= BATCH)
    }

    /// Whether a poll could help a send that has just left: an earlier one has not been
    /// acknowledged, or a timer has run out.
    #[inline]
    pub fn needs_poll(&mut self, peer: Peer, now: Time) -> bool {
        now >= self.next_timer
            || self.link(peer).is_none_or(|link| link.unacknowledged() > 1 || link.unsent() > 0)
    }

    /// Polls a batch, passes on the records in it, and returns the number of completions.
    pub fn poll(
        &mut self,
        now: Time,
        table: &mut PeerTable,
        deliver: &mut impl FnMut(Peer, &[u8]),
    ) -> usize {
        if !std::mem::take(&mut self.is_armed)
            && now >= self.quiet_at
            && now.since(self.last_poll) < SPARING
        {
            return 0;
        }
        let before = std::mem::replace(&mut self.last_poll, now);
        let at = Moment { now, arrival: if now.since(before) > ABSENCE { before } else { now } };
        let Net { fabric, roster, stash, greetings, first_heard, counters, .. } = self;
        let (kind, sizes) = (self.kind, self.sizes);
        let batch = &mut self.batch;
        batch.clear();
        let completions = fabric.poll(batch);
        let mut take = |datagram: &[u8], origin: Option<SocketAddr>, pool: &mut Pool| {
            if Handshake::is_one(datagram) {
                let greeting = table.open_greeting(datagram, kind);
                // Data may follow in this very batch, so a link that can open does so now.
                if let Ok(greeting) = &greeting
                    && let Some(connection) =
                        table.find_any(greeting.from).and_then(|peer| roster.get(peer))
                {
                    connection.on_greeting(greeting, sizes);
                }
                return greetings.push_back((greeting, origin));
            }
            let found = Header::parse(datagram).and_then(|parts| {
                let peer = Peer((parts.0.link_id.get() & PEER_MASK) as u32);
                let connection = roster
                    .touch(peer)
                    .filter(|known| parts.0.link_id == stamped(known.link_id, parts.1.len()))?;
                Some((parts, peer, connection))
            });
            let Some((parts, peer, connection)) = found else {
                return counters.bump(Counter::Rejected);
            };
            tracing::trace!(from = %table.rank(peer), header = ?parts.0, len = parts.1.len());
            let had_left = matches!(connection.phase, Phase::Left(_));
            let Some(link) = connection.link() else { return counters.bump(Counter::Rejected) };
            let (is_there, is_guest) = (table.route(peer) != Route::Gone, table.is_guest(peer));
            link.on_datagram(parts, at, (pool, stash), counters, &mut |record| {
                if is_guest && !are_calls(record) {
                    counters.bump(Counter::Rejected);
                } else if is_there {
                    deliver(peer, record)
                }
            });
            if let Some(farewell) = link.farewell().filter(|_| !had_left) {
                table.depart(peer, Departed::after(farewell), !link.holds_messages());
                link.clear(pool, stash);
                connection.on_goodbye();
            }
            first_heard.extend(
                origin.filter(|_| !connection.heard).map(|origin| (connection.path, origin)),
            );
            (connection.heard, connection.heard_lately) = (true, true);
        };
        while let Some(received) = batch.pop() {
            // SAFETY: the driver is not polled meanwhile.
            take(unsafe { received.bytes() }, received.origin, fabric.pool());
        }
        while let Some((greeting, origin)) = self.greetings.pop_front() {
            self.on_greeting(greeting, origin, table);
        }
        self.first_heard
            .drain(..)
            .for_each(|(path, origin)| self.fabric.on_heard(path, origin, true));
        if completions > 0 {
            self.stir(now);
        }
        completions
    }

    #[inline]
    fn stir(&mut self, now: Time) {
        self.quiet_at = self.quiet_at.max(now + QUIET);
    }

    #[cold]
    fn on_greeting(
        &mut self,
        greeting: Result<Handshake, Refusal>,
        origin: Option<SocketAddr>,
        table: &mut PeerTable,
    ) {
        let from = match greeting {
            Ok(Handshake { from, .. }) | Err(Refusal::Version { from, .. }) => Some(from),
            Err(Refusal::Foreign) => None,
        };
        let Some(peer) = from.and_then(|rank| table.caller(rank, self.kind)) else {
            return self.counters.bump(Counter::Rejected);
        };
        match greeting {
            Ok(greeting) => {
                if self.roster.get(peer).is_none() {
                    self.dial(peer, table);
                }
                if let Some(connection) = self.roster.touch(peer) {
                    connection.on_greeting(&greeting, self.sizes);
                    origin.into_iter().for_each(|origin| {
                        self.fabric.on_heard(connection.path, origin, !greeting.is_hello)
                    });
                }
            }
            Err(Refusal::Version { version, .. }) => {
                self.sever(peer, Departed::Unreachable(version_mismatch(version).into()), table);
            }
            Err(Refusal::Foreign) => {}
        }
    }

    /// Runs the timers that have run out.
    #[inline]
    pub fn run_timers(&mut self, now: Time, table: &mut PeerTable) {
        if now < self.next_timer {
            return;
        }
        self.next_timer = Time::NEVER;
        for at in (0..self.roster.timed.len()).rev() {
            let peer = self.roster.timed[at];
            let deadline = self.roster.get(peer).map_or(Time::NEVER, |known| known.deadline());
            if now < deadline && deadline != Time::NEVER {
                self.next_timer = self.next_timer.min(deadline);
                continue;
            }
            // `transmit` puts it back if it has a timer again.
            self.roster.timed.swap_remove(at);
            let Some(connection) = self.roster.touch(peer) else { continue };
            connection.is_timed = false;
            if now >= deadline && connection.on_timer(now, self.patience, &self.counters).is_err() {
                let timeout = Duration::from_nanos(self.patience.timeout);
                let ends = self.fabric.describe(connection.path);
                let reason = format!("no answer for {timeout:?} ({ends})").into();
                let fate = if connection.heard {
                    Departed::Lost(reason)
                } else {
                    Departed::Unreachable(reason)
                };
                self.sever(peer, fate, table);
            }
        }
    }

    /// Forgets a peer without a word. If it lives, it will find this core silent.
    #[cold]
    pub fn sever(&mut self, peer: Peer, fate: Departed, table: &mut PeerTable) {
        let link = self.roster.get(peer).and_then(Connection::link);
        table.depart(peer, fate, !link.is_some_and(|link| link.holds_messages()));
        self.forget(peer);
    }

    fn forget(&mut self, peer: Peer) {
        let Some(mut connection) = self.roster.remove(peer) else { return };
        if let Some(link) = connection.link() {
            link.clear(self.fabric.pool(), &mut self.stash);
            link.rest(&mut self.roster.workspaces);
        }
        self.fabric.close_path(connection.path);
    }

    /// Says goodbye to one peer.
    pub fn dismiss(&mut self, peer: Peer) {
        self.roster
            .touch(peer)
            .into_iter()
            .for_each(|connection| connection.say_goodbye(CloseReason::Closed));
    }

    /// Forgets a peer that has gone, unless a goodbye to it is still on its way.
    pub fn try_forget(&mut self, peer: Peer) -> bool {
        let is_leaving = self.roster.get(peer).is_some_and(|known| known.is_saying_goodbye());
        if !is_leaving {
            self.forget(peer);
        }
        !is_leaving
    }

    #[inline]
    pub fn has_due(&self) -> bool {
        !self.roster.due.is_empty()
    }

    /// Sends all that is due, with one doorbell.
    pub fn transmit(&mut self, now: Time, table: &PeerTable) {
        let Connections { connections, due, timed, workspaces, .. } = &mut self.roster;
        due.retain(|&peer| {
            let Some(connection) = &mut connections[peer] else { return false };
            if let Some(farewell) = self.leaving {
                connection.say_goodbye(farewell);
            }
            let (fabric, counters) = (&mut *self.fabric, &self.counters);
            connection.is_due = connection.has_due(now)
                && !connection.transmit(now, (peer, table), fabric, self.patience, counters);
            let deadline = connection.deadline();
            if deadline != Time::NEVER && !std::mem::replace(&mut connection.is_timed, true) {
                timed.push(peer);
            }
            // One that is listed comes by again, so a link in steady use keeps its workspace.
            if !connection.is_timed
                && let Some(link) = connection.link()
            {
                link.rest(workspaces);
            }
            self.next_timer = self.next_timer.min(deadline);
            connection.is_due
        });
        // When the send queue is short of room, another peer goes first next time.
        if due.len() > 1 {
            due.rotate_left(1);
        }
        self.fabric.ring_doorbell();
        self.stir(now);
    }

    pub fn await_news(&mut self, peer: Peer) {
        if let Some(connection) = self.roster.get(peer)
            && !std::mem::replace(&mut connection.is_awaited, true)
        {
            self.roster.awaited.push(peer);
        }
    }

    /// Asks after the awaited peers, except those that were heard since they were last checked on.
    pub fn check_on_awaited(&mut self, everyone: bool) {
        if everyone {
            (0..self.roster.connections.len()).for_each(|peer| self.await_news(Peer(peer)));
        }
        while let Some(peer) = self.roster.awaited.pop() {
            let Some(connection) = self.roster.touch(peer) else { continue };
            connection.is_awaited = false;
            if let Phase::Open(link) = &mut connection.phase
                && !std::mem::take(&mut connection.heard_lately)
            {
                link.ask();
            }
        }
    }

    /// A peer that has not acknowledged every eager message yet.
    pub fn undelivered(&self) -> Option<Peer> {
        self.roster.iter().find_map(|(peer, connection)| match &connection.phase {
            Phase::Open(link) | Phase::Leaving(link) if link.holds_messages() => Some(peer),
            _ => None,
        })
    }

    pub fn links(&self) -> impl Iterator<Item = &Link> {
        self.roster.iter().filter_map(|(_, connection)| match &connection.phase {
            Phase::Open(link) => Some(link),
            _ => None,
        })
    }

    pub fn link(&mut self, peer: Peer) -> Option<&mut Link> {
        self.roster.get(peer)?.link()
    }

    /// Whether every open link has had every frame acknowledged.
    pub fn is_idle(&self) -> bool {
        let is_busy = |phase: &Phase| matches!(phase, Phase::Open(link) if link.holds_frames());
        !self.roster.iter().any(|(_, connection)| is_busy(&connection.phase))
    }

    /// Says goodbye on every link, and on any that opens from now on.
    pub fn leave(&mut self, farewell: CloseReason) {
        self.leaving = Some(farewell);
        for peer in (0..self.roster.connections.len()).map(Peer) {
            self.roster.touch(peer).into_iter().for_each(|known| known.heard_lately = false);
        }
    }

    /// Whether a peer that has not acknowledged the goodbye was heard since the last call.
    pub fn take_missed_goodbye(&mut self) -> bool {
        (0..self.roster.connections.len()).fold(false, |any, peer| {
            any | self.roster.get(Peer(peer)).is_some_and(|known| {
                std::mem::take(&mut known.heard_lately) && known.is_saying_goodbye()
            })
        })
    }

    /// Whether every peer knows that this core is leaving, or has left itself.
    pub fn has_left(&self) -> bool {
        self.roster.iter().all(|(_, connection)| match &connection.phase {
            Phase::Leaving(link) => link.is_idle(),
            Phase::Left(_) => !connection.is_due,
            Phase::Calling(_) | Phase::Open(_) => false,
        })
    }

    /// The last poll before a sleep is not spared.
    pub fn arm(&mut self) -> bool {
        self.is_armed = true;
        self.fabric.arm()
    }

    pub fn next_timer(&self) -> Time {
        self.next_timer
    }

    #[cfg(test)]
    pub fn blocks_in_use(&mut self) -> [usize; 2] {
        [&*self.fabric.pool(), &self.stash].map(|pool| pool.capacity() - pool.available())
    }
}
