//! One peer on a network fabric: the handshake, and then its link.

use crate::counters::Counters;
use crate::names::Peer;
use crate::time::{MILLISECOND, Nanos, Time};
use crate::transport::bursts::Burst;
use crate::transport::net::driver::{Driver, MAX_HEADER, Path};
use crate::transport::net::link::{Link, RetryLimit, Seal, Silent};
use crate::transport::table::PeerTable;
use crate::wire::CloseReason;
use crate::wire::datagram::{HEADER, LinkId, MIN_DATAGRAM};
use crate::wire::handshake::{Handshake, Sealing};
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

pub(super) struct Connection {
    pub path: Path,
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

    /// Either kind of handshake opens the link, so two cores may connect to each other at once. The
    /// sizes are the fabric's safe and longest datagram.
    pub fn on_handshake(
        &mut self,
        handshake: &Handshake,
        [safe, most]: [usize; 2],
        secrets: [&Key; 2],
    ) {
        if let Phase::Connecting(_) = self.phase {
            let agreed = most.min(handshake.max_datagram as usize).max(MIN_DATAGRAM);
            let ids @ [own, peer] = [self.link_id, LinkId(handshake.link_id)];
            let is_sealed = self.wants_sealing || handshake.sealing.is_wanted;
            let seal = is_sealed.then(|| Seal::new(secrets, own, peer));
            self.phase = Phase::Open(Link::new(ids, [safe.min(agreed), agreed], seal));
        }
        self.owes_hello_ack |= handshake.is_hello;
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
    pub fn transmit(
        &mut self,
        now: Time,
        (peer, table): (Peer, &PeerTable),
        driver: &mut dyn Driver,
        retry_limit: RetryLimit,
        counters: &Counters,
    ) -> bool {
        let (path, link_id) = (self.path, self.link_id.0);
        let sealing = Sealing { is_wanted: self.wants_sealing, ..Sealing::default() };
        let mut send_handshake = |is_hello| {
            let max_datagram = driver.properties().max_datagram as u32;
            let handshake = |from, to| Handshake {
                is_hello,
                fabric: driver.properties().kind,
                from,
                to,
                link_id,
                max_datagram,
                sealing,
            };
            let sealed = table.seal_handshake(peer, handshake);
            stage_handshake(driver, path, &sealed)
        };
        match &mut self.phase {
            Phase::Connecting(connecting) => {
                let wait = retry_limit.back_off(FIRST_RETRY, connecting.attempts);
                connecting.retry_at.get_or_insert(now + wait);
                connecting.sent = connecting.sent || send_handshake(true);
                connecting.sent
            }
            Phase::Open(link) | Phase::Closing(link) | Phase::Closed(link) => {
                self.owes_hello_ack = self.owes_hello_ack && !send_handshake(false);
                link.transmit(now, (driver, path), retry_limit, counters) && !self.owes_hello_ack
            }
        }
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        match &self.phase {
            Phase::Connecting(connecting) => connecting.retry_at.unwrap_or(Time::NEVER),
            Phase::Open(link) | Phase::Closing(link) | Phase::Closed(link) => link.deadline(),
        }
    }

    /// To be called at [`Connection::deadline`], and followed by [`Connection::transmit`].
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
fn stage_handshake(driver: &mut dyn Driver, path: Path, sealed: &[u8]) -> bool {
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
