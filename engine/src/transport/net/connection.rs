//! One peer on a network fabric: the handshake, and then its link.

use crate::counters::Counters;
use crate::names::Peer;
use crate::time::{MILLISECOND, Nanos, Time};
use crate::transport::net::driver::{Driver, Path};
use crate::transport::net::link::{Link, Patience, Silent};
use crate::transport::table::PeerTable;
use crate::wire::CloseReason;
use crate::wire::datagram::{LinkId, MIN_DATAGRAM};
use crate::wire::handshake::Handshake;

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
    /// Our goodbye is in the link.
    Closing(Link),
    /// The peer said goodbye. The link is kept to acknowledge that again if need be.
    Closed(Link),
}

pub(super) struct Connection {
    pub path: Path,
    /// What the peer's datagrams must carry.
    pub link_id: LinkId,
    pub phase: Phase,
    /// Whether the peer has acknowledged or sent anything on the link.
    pub heard: bool,
    /// Whether it has done so since the last check on it, or on its goodbye.
    pub heard_lately: bool,
    /// Whether this is in the network's list of those with something to send.
    pub is_due: bool,
    /// Whether this is in the network's list of those with a timer running.
    pub is_timed: bool,
    /// Whether this is in the network's list of those to check on.
    pub is_awaited: bool,
    owes_welcome: bool,
}

impl Connection {
    pub fn new(path: Path, link_id: LinkId) -> Connection {
        Connection {
            path,
            link_id,
            phase: Phase::Connecting(Connecting::default()),
            heard: false,
            heard_lately: false,
            is_due: false,
            is_timed: false,
            is_awaited: false,
            owes_welcome: false,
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

    /// Either kind of handshake opens the link, so two cores may call each other at once. The sizes
    /// are the fabric's safe and longest datagram.
    pub fn on_handshake(&mut self, handshake: &Handshake, [safe, most]: [usize; 2]) {
        if let Phase::Connecting(_) = self.phase {
            let agreed = most.min(handshake.max_datagram as usize).max(MIN_DATAGRAM);
            self.phase = Phase::Open(Link::new(
                self.link_id,
                LinkId(handshake.link_id),
                safe.min(agreed),
                agreed,
            ));
        }
        self.owes_welcome |= handshake.is_hello;
    }

    /// Queues the goodbye, if the link is open and has none yet.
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

    /// Whether our goodbye has yet to be acknowledged.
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
        self.owes_welcome || !matches!(&self.phase, Phase::Open(link) if link.is_quiet(now))
    }

    /// Stages what is due. False if the fabric refused something, which must be offered again.
    pub fn transmit(
        &mut self,
        now: Time,
        (peer, table): (Peer, &PeerTable),
        driver: &mut dyn Driver,
        patience: Patience,
        counters: &Counters,
    ) -> bool {
        let (path, link_id) = (self.path, self.link_id.0);
        let mut greet = |is_hello| {
            let max_datagram = driver.properties().max_datagram as u32;
            let handshake = |from, to| Handshake {
                is_hello,
                fabric: driver.properties().kind,
                from,
                to,
                link_id,
                max_datagram,
            };
            driver.stage(path, &table.seal_handshake(peer, handshake), None)
        };
        match &mut self.phase {
            Phase::Connecting(connecting) => {
                let wait = patience.back_off(FIRST_RETRY, connecting.attempts);
                connecting.retry_at.get_or_insert(now + wait);
                connecting.sent = connecting.sent || greet(true);
                connecting.sent
            }
            Phase::Open(link) | Phase::Closing(link) | Phase::Closed(link) => {
                self.owes_welcome = self.owes_welcome && !greet(false);
                link.transmit(now, (driver, path), patience, counters) && !self.owes_welcome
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
        patience: Patience,
        counters: &Counters,
    ) -> Result<(), Silent> {
        match &mut self.phase {
            Phase::Connecting(connecting) => {
                let silence =
                    connecting.silence + patience.back_off(FIRST_RETRY, connecting.attempts);
                *connecting = Connecting {
                    attempts: connecting.attempts + 1,
                    silence,
                    ..Connecting::default()
                };
                if silence < patience.timeout { Ok(()) } else { Err(Silent) }
            }
            Phase::Open(link) | Phase::Closing(link) | Phase::Closed(link) => {
                link.on_timer(now, patience, counters)
            }
        }
    }
}
