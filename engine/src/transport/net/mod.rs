//! Peers on a network: a reliable link to each, over one driver.
//!
//! Progress touches only the connections that have something to send or a timer running.

mod connection;
mod connections;
pub(crate) mod driver;
mod failover;
mod grants;
mod link;
mod paths;
#[allow(unsafe_code)]
mod rdma;
#[allow(unsafe_code)]
mod receive;
mod reset;
mod spares;
#[allow(unsafe_code)]
mod zero_copy;

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Once;
use std::time::Duration;

pub(crate) use rdma::{Rdma, RdmaEvent, Staged};
pub(super) use receive::Record;
pub(crate) use zero_copy::ZeroCopy;

use self::connection::{Connection, Phase, Way};
use self::connections::Connections;
use self::driver::{Driver, Path, Properties};
use self::grants::Grants;
use self::link::{Link, RetryLimit, Silent};
use self::receive::Inbox;
use self::reset::Resets;
use self::spares::Spares;
use super::clock::Clock;
use super::table::{Departed, PeerTable};
use crate::config::Encrypt;
use crate::counters::{Counter, Counters};
use crate::memory::registration::Cache;
use crate::names::{FabricKind, Peer};
use crate::time::{MILLISECOND, Nanos, Time};
use crate::wire::CloseReason;
use crate::wire::datagram::LinkId;
use crate::wire::frame::{HEAD, Head, Outgoing};
use crate::wire::handshake::Rail;
use crate::wire::key::Key;

/// An empty poll of a socket costs more than a whole message on shared memory. So one that has been
/// quiet for this long is polled sparingly.
const QUIET: Nanos = MILLISECOND;

pub(crate) struct Net {
    driver: Box<dyn Driver>,
    /// After the driver, so that nothing is being sent when its registrations end.
    cache: Option<Cache>,
    /// After the cache, so that no device has its staging area when that is unmapped.
    rdma: Option<Box<rdma::State>>,
    spares: Spares,
    /// The rails whose ports are known not to work.
    down: [bool; Rail::ALL.len()],
    /// The links that have left their first path, and whether the user has heard of that.
    moved: usize,
    has_warned: bool,
    grants: Grants,
    pub properties: Properties,
    /// It stands in for an RDMA port that is active, which the user should hear of.
    pub is_fallback: bool,
    pub encrypt: Encrypt,
    /// Some link is sealed, or has been.
    has_sealed: bool,
    /// There are none unless the core has peers outside its job, or may have.
    resets: Option<Resets>,
    connections: Connections,
    inbox: Inbox,
    /// The last time that was read. It may be long ago.
    now: Time,
    /// No timer runs out before this.
    next_timer: Time,
    /// When it counts as quiet. Never, if polls are cheap.
    quiet_at: Time,
    closing: Option<CloseReason>,
    /// Makes the link ids.
    secret: Key,
    /// Hides the peer's number in a link id from those who have seen none.
    index_mask: u64,
    retry_limit: RetryLimit,
    counters: Counters,
}

/// A connection's round trip and datagram sizes, and how much it has in flight.
pub(crate) struct LinkLevels {
    pub round_trip: Option<Nanos>,
    /// The size in use, and the most that it could be.
    pub sizes: [usize; 2],
    pub is_probing: bool,
    pub unacknowledged: usize,
    pub is_sealed: bool,
}

impl Net {
    /// `incarnation` is random, so that datagrams meant for an earlier core are not taken.
    pub fn new(
        mut driver: Box<dyn Driver>,
        cache: Option<Cache>,
        incarnation: u64,
        peer_timeout: Nanos,
        node: Option<u32>,
        counters: &Counters,
    ) -> io::Result<Net> {
        let (properties, secret) = (driver.properties(), Key::new(&incarnation.to_le_bytes()));
        Ok(Net {
            inbox: Inbox::new(driver.pool().capacity(), properties.max_datagram, node)?,
            quiet_at: if properties.polls_the_kernel { Time::default() } else { Time::NEVER },
            index_mask: random(&secret, b"index") & LinkId::INDEX_MASK,
            driver,
            cache,
            rdma: None,
            spares: Spares::default(),
            down: Default::default(),
            moved: 0,
            has_warned: false,
            grants: Grants::default(),
            properties,
            is_fallback: false,
            encrypt: Encrypt::Never,
            has_sealed: false,
            resets: None,
            connections: Connections::default(),
            now: Time::default(),
            next_timer: Time::NEVER,
            closing: None,
            secret,
            retry_limit: RetryLimit { timeout: peer_timeout },
            counters: counters.clone(),
        })
    }

    pub fn driver(&self) -> &dyn Driver {
        &*self.driver
    }

    /// Descriptors that become readable when [`Net::handle_events`] has work.
    pub fn events(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.driver.events().into_iter().chain(self.spares.events())
    }

    /// See [`Driver::listen_externally`].
    pub fn listen_externally(&mut self) -> io::Result<bool> {
        self.resets.get_or_insert_default();
        self.driver.listen_externally()
    }

    pub(super) fn cache(&mut self) -> Option<&mut Cache> {
        self.cache.as_mut()
    }

    /// Starts the handshake.
    pub(super) fn start_connect(&mut self, peer: Peer, table: &mut PeerTable) {
        if let Some(rank) = table.member(peer).filter(|_| self.is_fallback && table.is_in_job(peer))
        {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| {
                let own = table.job.own;
                let reason = table.job.addresses.why_not(FabricKind::Verbs, own, rank);
                tracing::warn!("rank {own} uses UDP to rank {rank}, although this host has an active RDMA port: {reason}");
            });
        }
        let address =
            table.address(peer).on(self.properties.kind).as_ref().map_err(ToString::to_string);
        let (path, paths) = match address.and_then(|address| self.driver.open_path(&address.bytes))
        {
            Ok(path) => (path, None),
            Err(reason) => match self.open_paths(peer, Err(reason.clone()), table) {
                None => return table.depart(peer, Departed::Unreachable(reason.into()), true),
                paths => (Path::NONE, paths),
            },
        };
        // External peers take each other's numbers, but never their names. And the random bits that one
        // learns must tell it nothing of another's.
        let high = random(&self.secret, &table.name(peer).0.to_le_bytes()) & !LinkId::INDEX_MASK;
        let link_id = LinkId(high | (u64::from(peer.0) ^ self.index_mask));
        let wants_sealing = match self.encrypt {
            Encrypt::Auto => {
                self.properties.kind == FabricKind::Udp && table.member(peer).is_none()
            }
            chosen => chosen == Encrypt::Always,
        };
        let mut connection = Connection::new(path, link_id, wants_sealing);
        (connection.has_sought_paths, connection.paths) = (paths.is_some(), paths);
        self.connections.add(peer, connection);
        if path == Path::NONE || self.down[0] {
            self.search(peer, false, table);
        }
    }

    /// Sends a frame in a datagram of its own, if nothing is in the way. All that the peer does not
    /// wait for comes after the doorbell.
    #[inline(always)]
    pub(super) fn send_at_once(&mut self, peer: Peer, frame: &Outgoing<'_>, clock: &Clock) -> bool {
        let Connections { all, workspaces, timed, .. } = &mut self.connections;
        let Some(Some(connection)) = all.get_mut(peer) else { return false };
        let Connection {
            phase: Phase::Open(link),
            path,
            is_due: false,
            is_on_spare: false,
            is_timed,
            ..
        } = &mut **connection
        else {
            return false;
        };
        link.ensure_workspace(workspaces);
        let Some(block) = link.send_at_once(frame, (&mut *self.driver, *path), || clock.now())
        else {
            return false;
        };
        self.counters.add(Counter::BytesSent, frame.len() as u64);
        let last_read = self.now;
        let read = || {
            self.now = clock.now();
            self.quiet_at = self.quiet_at.max(self.now + QUIET);
            self.now
        };
        if let Some(deadline) =
            link.on_sent_at_once((block, frame.head), (last_read, read), self.retry_limit)
        {
            self.next_timer = self.next_timer.min(deadline);
            if !std::mem::replace(is_timed, true) {
                timed.push(peer);
            }
        }
        if link.wants_ack() || self.inbox.is_urgent {
            self.settle(clock);
        }
        true
    }

    /// Counts a non-blocking send, and tells whether it is among the first few since the last flush.
    pub(super) fn is_early_in_burst(&mut self, peer: Peer, flushes: u64) -> bool {
        self.connections.get(peer).is_none_or(|connection| connection.burst.is_early(flushes))
    }

    /// Packs a frame, whose body `fill` writes piece by piece. False if there is no room yet.
    #[inline]
    pub(super) fn push(&mut self, peer: Peer, head: Head, fill: impl FnMut(&mut [u8])) -> bool {
        let link = self.connections.touch(peer).and_then(Connection::open_link);
        let is_packed = link.is_some_and(|link| link.push(self.driver.pool(), head, fill));
        self.count_sent(is_packed, head)
    }

    #[inline(always)]
    fn count_sent(&self, is_packed: bool, head: Head) -> bool {
        self.counters
            .add(Counter::BytesSent, if is_packed { (HEAD + head.body_len()) as u64 } else { 0 });
        is_packed
    }

    /// [`Net::push`] for a frame that joins others in a datagram. False if there is no such one.
    #[inline(always)]
    pub(super) fn append(&mut self, peer: Peer, frame: &Outgoing<'_>) -> bool {
        let link = self.connections.touch(peer).and_then(Connection::open_link);
        let is_packed = link.is_some_and(
            #[inline(always)]
            |link| link.append(self.driver.pool(), frame),
        );
        self.count_sent(is_packed, frame.head)
    }

    /// The payload that a bulk frame may carry now, which may be none.
    pub(super) fn piece(&mut self, peer: Peer) -> usize {
        let link = self.connections.get(peer).and_then(Connection::open_link);
        link.map_or(0, |link| link.piece(self.driver.pool()))
    }

    pub(super) fn paced_burst(&mut self, peer: Peer) -> Option<usize> {
        let link = self.connections.get(peer)?.open_link()?;
        self.properties.sends_by_the_kernel.then(|| link.paced_burst())
    }

    /// The number of datagrams for `peer` that are packed and have never left.
    #[inline]
    pub(super) fn unsent(&mut self, peer: Peer) -> usize {
        self.connections.get(peer).and_then(Connection::link).map_or(0, |link| link.unsent())
    }

    #[inline(always)]
    pub(super) fn has_due(&self) -> bool {
        !self.connections.due.is_empty()
    }

    /// Whether something has to be done that no descriptor will signal.
    pub(super) fn is_held_up(&self) -> bool {
        self.has_due()
            || self.driver.is_held_up()
            || self.spares.is_held_up()
            || self.rdma.as_ref().is_some_and(|rdma| rdma.has_events())
    }

    /// Whether a timer had run out when the time was last read.
    #[inline(always)]
    pub(super) fn is_overdue(&self) -> bool {
        self.now >= self.next_timer
    }

    /// Sends all that is due, with one doorbell. True if something of that must wait for an answer.
    pub(super) fn transmit(&mut self, now: Time, table: &PeerTable) -> bool {
        let mut is_held = false;
        self.now = self.now.max(now);
        self.settle_as_of_now();
        let (Connections { all, due, timed, workspaces, added, .. }, now) =
            (&mut self.connections, self.now);
        due.retain(|&peer| {
            let Some(connection) = &mut all[peer] else { return false };
            if let Some(reason) = self.closing {
                connection.close(reason);
            }
            if connection.link().is_some_and(|link| link.needs_grant(now)) {
                let driver = self.spares.driver(connection.rail(), &mut *self.driver);
                self.grants.renew(connection, driver, *added, now);
            }
            let (driver, counters) = (&mut *self.driver, &self.counters);
            let way = Way { now, peer, table, driver, retry_limit: self.retry_limit, counters };
            connection.is_due = match connection.paths {
                None => connection.has_due(now) && !connection.transmit(way),
                Some(_) => !Net::transmit_on_paths(connection, way, &mut self.spares),
            };
            is_held |= connection.link().is_none_or(|link| link.unsent() > 0);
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
        self.driver.ring_doorbell();
        self.quiet_at = self.quiet_at.max(now + QUIET);
        is_held
    }

    /// Runs the timers and sends what is due, for a wait outside the loop.
    #[inline(never)]
    pub(super) fn catch_up(&mut self, now: Time, table: &mut PeerTable) {
        self.now = now;
        self.settle_as_of_now();
        if self.is_overdue() {
            self.run_timers(table);
        }
        if self.has_due() {
            self.transmit(now, table);
        }
    }

    /// Runs the timers that have run out.
    #[inline(never)]
    pub(super) fn run_timers(&mut self, table: &mut PeerTable) {
        let now = self.now;
        self.next_timer = Time::NEVER;
        for at in (0..self.connections.timed.len()).rev() {
            let peer = self.connections.timed[at];
            let deadline = self.connections.get(peer).map_or(Time::NEVER, |known| known.deadline());
            if now < deadline && deadline != Time::NEVER {
                self.next_timer = self.next_timer.min(deadline);
                continue;
            }
            // `transmit` puts it back if it has a timer again.
            self.connections.timed.swap_remove(at);
            let Some(connection) = self.connections.touch(peer) else { continue };
            connection.is_timed = false;
            if now < connection.own_deadline() {
                continue;
            }
            let (outcome, has_received) = (
                connection.on_timer(now, self.retry_limit, &self.counters),
                connection.has_received,
            );
            let is_open = connection.link().is_some();
            if let Err(Silent { was_reset }) = outcome {
                let (timeout, ends) =
                    (Duration::from_nanos(self.retry_limit.timeout), self.describe_silence(peer));
                let reason = match was_reset {
                    true => format!("its process has ended or restarted ({ends})").into(),
                    false => format!("no answer for {timeout:?} ({ends})").into(),
                };
                let how = if has_received {
                    Departed::Lost(reason)
                } else {
                    Departed::Unreachable(reason)
                };
                self.abort_connection(peer, how, table);
            } else if connection.is_silent() {
                // A link that opens by a spare's answer is not silent, and still has no path.
                self.search(peer, is_open, table);
            }
        }
    }

    pub(super) fn next_timer(&self) -> Time {
        self.rdma.as_ref().map_or(Time::NEVER, |rdma| rdma.next_check()).min(self.next_timer)
    }

    /// Forgets a peer without a word. If it lives, it will find this core silent.
    #[cold]
    pub(super) fn abort_connection(&mut self, peer: Peer, how: Departed, table: &mut PeerTable) {
        self.settle_as_of_now();
        let link = self.connections.get(peer).and_then(Connection::link);
        table.depart(peer, how, !link.is_some_and(|link| link.holds_messages()));
        self.forget(peer);
    }

    fn forget(&mut self, peer: Peer) {
        self.inbox.forget(peer);
        let Some(mut connection) = self.connections.remove(peer) else { return };
        if let Some(link) = connection.link() {
            link.clear(self.driver.pool(), &mut self.inbox.reorder);
            link.rest(&mut self.connections.workspaces);
        }
        self.close_paths(&connection);
    }

    /// Closes the connection to one peer.
    pub(super) fn disconnect_peer(&mut self, peer: Peer) {
        self.settle_as_of_now();
        self.inbox.drop_record_of(peer);
        self.connections.touch(peer).into_iter().for_each(|known| known.close(CloseReason::Closed));
    }

    /// Forgets a peer that has gone, unless a close is still on its way to it.
    pub(super) fn try_forget(&mut self, peer: Peer) -> bool {
        let is_closing = self.connections.get(peer).is_some_and(|known| known.is_closing());
        if !is_closing {
            self.forget(peer);
        }
        !is_closing
    }

    pub(super) fn mark_awaited(&mut self, peer: Peer) {
        if let Some(connection) = self.connections.get(peer)
            && !std::mem::replace(&mut connection.is_awaited, true)
        {
            self.connections.awaited.push(peer);
        }
    }

    /// Makes sure that something awaits `peer`'s answer.
    pub(super) fn probe(&mut self, peer: Peer) {
        self.connections
            .touch(peer)
            .and_then(Connection::open_link)
            .into_iter()
            .for_each(Link::ask);
    }

    /// Probes the awaited peers, except those that were heard since they were last checked on.
    pub(super) fn check_on_awaited(&mut self, everyone: bool) {
        if everyone {
            (0..self.connections.all.len()).for_each(|peer| self.mark_awaited(Peer(peer)));
        }
        while let Some(peer) = self.connections.awaited.pop() {
            let Some(connection) = self.connections.touch(peer) else { continue };
            connection.is_awaited = false;
            if let Phase::Open(link) = &mut connection.phase
                && !std::mem::take(&mut connection.received_since_check)
            {
                link.ask();
            }
        }
        self.cache.iter_mut().for_each(Cache::sweep);
    }

    /// A peer that has not acknowledged every eager message yet.
    pub(super) fn undelivered(&self) -> Option<Peer> {
        self.connections.iter().find_map(|(peer, connection)| match &connection.phase {
            Phase::Open(link) | Phase::Closing(link) if link.holds_messages() => Some(peer),
            _ => None,
        })
    }

    fn open_links(&self) -> impl Iterator<Item = (Peer, &Link)> {
        self.connections.iter().filter_map(|(peer, connection)| match &connection.phase {
            Phase::Open(link) => Some((peer, link)),
            _ => None,
        })
    }

    pub(super) fn levels(&self, peer: Peer) -> Option<LinkLevels> {
        let Phase::Open(link) = &self.connections.all.get(peer)?.as_ref()?.phase else {
            return None;
        };
        let (sizes, is_probing) = link.sizes();
        let (round_trip, unacknowledged) = (link.round_trip(), link.unacknowledged());
        Some(LinkLevels {
            round_trip,
            sizes,
            is_probing,
            unacknowledged,
            is_sealed: link.is_sealed(),
        })
    }

    /// The blocks that datagrams are sent from: how many are in use, and how many there are.
    pub(super) fn blocks(&mut self) -> [usize; 2] {
        let pool = self.driver.pool();
        [pool.in_use(), pool.capacity()]
    }

    /// Whether every open link has had every frame acknowledged.
    pub(super) fn is_idle(&self) -> bool {
        !self.open_links().any(|(_, link)| link.holds_frames())
    }

    /// Closes every link, and any that opens from now on.
    pub(super) fn close(&mut self, reason: CloseReason) {
        self.closing = Some(reason);
        for peer in (0..self.connections.all.len()).map(Peer) {
            self.connections
                .touch(peer)
                .into_iter()
                .for_each(|known| known.received_since_check = false);
        }
    }

    /// Whether a peer that has not acknowledged the close was heard since this last ran.
    pub(super) fn take_missed_close(&mut self) -> bool {
        (0..self.connections.all.len()).fold(false, |any, peer| {
            any | self.connections.get(Peer(peer)).is_some_and(|known| {
                std::mem::take(&mut known.received_since_check) && known.is_closing()
            })
        })
    }

    /// Whether every peer knows that this core has closed, or has closed itself.
    pub(super) fn is_closed(&self) -> bool {
        self.connections.iter().all(|(_, connection)| match &connection.phase {
            Phase::Closing(link) => link.is_idle(),
            Phase::Closed(_) => !connection.is_due,
            Phase::Connecting(_) | Phase::Open(_) => false,
        })
    }

    /// Handles the driver's rare events.
    pub(super) fn handle_events(&mut self, now: Time, table: &PeerTable) {
        self.now = self.now.max(now);
        self.driver.handle_events();
        self.spares.handle_events();
        self.check_rails(table);
    }

    /// Comes before the last poll ahead of a sleep, which is then not spared.
    pub(super) fn arm(&mut self) -> bool {
        self.inbox.is_armed = true;
        self.driver.arm() && self.spares.arm()
    }

    #[cfg(test)]
    pub fn blocks_in_use(&mut self) -> [usize; 2] {
        [self.blocks()[0], self.inbox.reorder.in_use()]
    }
}

fn random(secret: &Key, purpose: &[u8]) -> u64 {
    u64::from_le_bytes(secret.digest(purpose).as_chunks().0[0])
}
