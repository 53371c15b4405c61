//! One peer on a network fabric: the handshake, and then its link.

use crate::counters::Counters;
use crate::names::{Name, Peer};
use crate::time::{MILLISECOND, Nanos, Time};
use crate::transport::bursts::Burst;
use crate::transport::net::driver::{Driver, MAX_HEADER, Path, Properties};
use crate::transport::net::link::{
    CARD_RATE, KERNEL_RATE, Link, RetryLimit, SILENCE, Seal, Silent,
};
use crate::transport::net::paths::Paths;
use crate::transport::table::PeerTable;
use crate::wire::CloseReason;
use crate::wire::datagram::{HEADER, LinkId, MIN_DATAGRAM};
use crate::wire::handshake::{Handshake, Rail, Sealing};
use crate::wire::key::Key;

/// The wait for the answer to a first hello.
const FIRST_RETRY: Nanos = MILLISECOND;

/// Hellos that have not been answered.
#[derive(Default)]
pub(super) struct Connecting {
    attempts: u32,
    silence: Nanos,
    /// `None` until the timer has been started for this attempt.
    retry_at: Option<Time>,
    sent: bool,
}

pub(super) enum Phase {
    Connecting(Connecting),
    Open(Link),
    /// Our close message is in the link.
    Closing(Link),
    /// The peer has closed. The link is kept to acknowledge that again if need be.
    Closed(Link),
}

/// What a connection transmits with.
pub(super) struct Way<'a> {
    pub now: Time,
    pub peer: Peer,
    pub table: &'a PeerTable,
    /// The network's own.
    pub driver: &'a mut dyn Driver,
    pub retry_limit: RetryLimit,
    pub counters: &'a Counters,
}

pub(super) struct Connection {
    /// Between the two networks' own drivers. It may be [`Path::NONE`] if there are `paths`.
    pub path: Path,
    /// There are none until that path is in doubt, or the peer probes another.
    pub paths: Option<Box<Paths>>,
    pub has_sought_paths: bool,
    /// The link does not use `path`.
    pub is_on_spare: bool,
    /// The last period of the network's grants in which the peer streamed.
    pub streamed_in: Option<u32>,
    /// What the peer's datagrams must carry.
    pub link_id: LinkId,
    pub phase: Phase,
    /// Whether the peer has acknowledged or sent anything on the link.
    pub has_received: bool,
    /// Whether it has done so since the last check on it, or on its close message.
    pub received_since_check: bool,
    /// Whether this is in the network's list of those with something to send.
    pub is_due: bool,
    /// Whether this is in the network's list of those with a timer running.
    pub is_timed: bool,
    /// Whether this is in the network's list of those to check on.
    pub is_awaited: bool,
    pub burst: Burst,
    owes_hello_ack: bool,
    wants_sealing: bool,
}

impl Connection {
    pub fn new(path: Path, link_id: LinkId, wants_sealing: bool) -> Connection {
        Connection {
            path,
            paths: None,
            has_sought_paths: false,
            is_on_spare: path == Path::NONE,
            streamed_in: None,
            link_id,
            phase: Phase::Connecting(Connecting::default()),
            has_received: false,
            received_since_check: false,
            is_due: false,
            is_timed: false,
            is_awaited: false,
            burst: Burst::default(),
            owes_hello_ack: false,
            wants_sealing,
        }
    }

    #[inline]
    pub fn open_link(&mut self) -> Option<&mut Link> {
        if let Phase::Open(link) = &mut self.phase { Some(link) } else { None }
    }

    #[inline]
    pub fn link(&mut self) -> Option<&mut Link> {
        match &mut self.phase {
            Phase::Connecting(_) => None,
            Phase::Open(link) | Phase::Closing(link) | Phase::Closed(link) => Some(link),
        }
    }

    /// Either kind of handshake opens the link, so two cores may connect to each other at once.
    pub fn on_handshake(&mut self, handshake: &Handshake, own: &Properties, secrets: [&Key; 2]) {
        if let Phase::Connecting(_) = self.phase {
            let (safe, rate) =
                (own.safe_datagram, if own.sends_by_the_kernel { KERNEL_RATE } else { CARD_RATE });
            let agreed = own.max_datagram.min(handshake.max_datagram as usize).max(MIN_DATAGRAM);
            let ids @ [own, peer] = [self.link_id, LinkId(handshake.link_id)];
            let is_sealed = self.wants_sealing || handshake.sealing.is_wanted;
            let seal = is_sealed.then(|| Seal::new(secrets, own, peer));
            self.phase = Phase::Open(Link::new(ids, [safe.min(agreed), agreed], rate, seal));
        }
        self.owes_hello_ack |= handshake.is_hello && handshake.on_path.is_none();
    }

    /// The rail of this core's that the link sends by.
    pub fn rail(&self) -> Rail {
        self.paths.as_ref().map_or(Rail::FIRST, |paths| paths.current().rails.own)
    }

    /// Whether the peer has not answered for longer than a busy one would.
    pub fn is_silent(&self) -> bool {
        match &self.phase {
            Phase::Connecting(connecting) => connecting.silence >= SILENCE,
            Phase::Open(link) | Phase::Closing(link) => link.is_silent(),
            Phase::Closed(_) => false,
        }
    }

    /// Queues the close message, if the link is open and has none yet.
    pub fn close(&mut self, reason: CloseReason) {
        self.phase =
            match std::mem::replace(&mut self.phase, Phase::Connecting(Connecting::default())) {
                Phase::Open(mut link) => {
                    link.close(reason);
                    Phase::Closing(link)
                }
                other => other,
            };
    }

    /// Whether our close message has yet to be acknowledged.
    pub fn is_closing(&self) -> bool {
        matches!(&self.phase, Phase::Closing(link) if !link.is_idle())
    }

    pub fn on_peer_close(&mut self) {
        self.phase =
            match std::mem::replace(&mut self.phase, Phase::Connecting(Connecting::default())) {
                Phase::Open(link) | Phase::Closing(link) => Phase::Closed(link),
                other => other,
            };
    }

    /// False if [`Connection::transmit`] would do nothing, as after most arrivals.
    #[inline]
    pub fn has_due(&self, now: Time) -> bool {
        self.owes_hello_ack || !matches!(&self.phase, Phase::Open(link) if link.is_quiet(now))
    }

    /// Stages what is due. False if the fabric refused something, which must be offered again.
    #[inline]
    pub fn transmit(&mut self, mut way: Way<'_>) -> bool {
        let (is_sent, path) = (self.transmit_handshake(&mut way), self.path);
        let Way { now, driver, retry_limit, counters, .. } = way;
        self.link().is_none_or(|link| link.transmit(now, (driver, path), retry_limit, counters))
            && is_sent
    }

    /// A hello, but for the names of its two ends.
    pub fn terms(&self, way: &Way<'_>) -> Handshake {
        let Properties { kind, max_datagram, .. } = way.driver.properties();
        Handshake {
            is_hello: true,
            fabric: kind,
            from: Name::BY_ADDRESS,
            to: Name::BY_ADDRESS,
            link_id: self.link_id.0,
            max_datagram: max_datagram as u32,
            sealing: Sealing { is_wanted: self.wants_sealing, ..Sealing::default() },
            on_path: None,
        }
    }

    /// The part of [`Connection::transmit`] that opens the link.
    #[inline]
    pub fn transmit_handshake(&mut self, way: &mut Way<'_>) -> bool {
        let is_hello = match &mut self.phase {
            Phase::Connecting(connecting) => {
                let wait = way.retry_limit.back_off(FIRST_RETRY, connecting.attempts);
                connecting.retry_at.get_or_insert(way.now + wait);
                if connecting.sent {
                    return true;
                }
                true
            }
            _ if self.owes_hello_ack => false,
            _ => return true,
        };
        let terms = self.terms(way);
        let sealed = way.table.seal_handshake(way.peer, |from, to| Handshake {
            is_hello,
            from,
            to,
            ..terms
        });
        // With other paths, the first must not hold up the loop for as long as it is not ready.
        let is_sent = self.path == Path::NONE
            || stage_handshake(way.driver, self.path, &sealed)
            || self.is_on_spare;
        match &mut self.phase {
            Phase::Connecting(connecting) => connecting.sent = is_sent,
            _ => self.owes_hello_ack = !is_sent,
        }
        is_sent
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        self.paths.as_ref().map_or(Time::NEVER, |paths| paths.deadline()).min(self.own_deadline())
    }

    #[inline]
    pub fn own_deadline(&self) -> Time {
        match &self.phase {
            Phase::Connecting(connecting) => connecting.retry_at.unwrap_or(Time::NEVER),
            Phase::Open(link) | Phase::Closing(link) | Phase::Closed(link) => link.deadline(),
        }
    }

    /// To be called at [`Connection::own_deadline`], and followed by [`Connection::transmit`].
    pub fn on_timer(
        &mut self,
        now: Time,
        retry_limit: RetryLimit,
        counters: &Counters,
    ) -> Result<(), Silent> {
        match &mut self.phase {
            Phase::Connecting(connecting) => {
                let silence =
                    connecting.silence + retry_limit.back_off(FIRST_RETRY, connecting.attempts);
                *connecting = Connecting {
                    attempts: connecting.attempts + 1,
                    silence,
                    ..Connecting::default()
                };
                if silence < retry_limit.timeout {
                    Ok(())
                } else {
                    Err(Silent { was_reset: false })
                }
            }
            Phase::Open(link) | Phase::Closing(link) | Phase::Closed(link) => {
                link.on_timer(now, retry_limit, counters)
            }
        }
    }
}

/// One with an introduction is too long for a header, and goes on in a block.
pub(super) fn stage_handshake(driver: &mut dyn Driver, path: Path, sealed: &[u8]) -> bool {
    if sealed.len() <= MAX_HEADER {
        return driver.stage(path, sealed, None);
    }
    let Some(block) = driver.pool().take() else { return false };
    let (header, body) = sealed.split_at(HEADER);
    driver.pool().extend(&block, body.len()).copy_from_slice(body);
    let is_staged = driver.stage(path, header, Some(&block));
    driver.ring_doorbell();
    driver.pool().release(block);
    is_staged
}
