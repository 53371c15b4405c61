//! One peer on a network fabric: the handshake, and then its link.

use crate::counters::Counters;
use crate::names::Peer;
use crate::time::{MILLISECOND, Nanos, Time};
use crate::transport::net::driver::{Driver, Path};
use crate::transport::net::link::{Link, Patience, Silent};
use crate::transport::table::PeerTable;
use crate::wire::CloseReason;
use crate::wire::datagram::MIN_DATAGRAM;
use crate::wire::handshake::Handshake;

/// The wait for the answer to a first hello.
const FIRST_RETRY: Nanos = MILLISECOND;

/// Hellos that have not been answered.
#[derive(Default)]
pub(super) struct Calling {
    attempts: u32,
    silence: Nanos,
    /// `None` until the timer has been started for this attempt.
    retry_at: Option<Time>,
    sent: bool,
}

pub(super) enum Phase {
    Calling(Calling),
    Open(Link),
    /// Our goodbye is in the link.
    Leaving(Link),
    /// The peer said goodbye. The link is kept to acknowledge that again if need be.
    Left(Link),
}

pub(super) struct Connection {
    pub path: Path,
    /// What the peer's datagrams must carry.
    pub link_id: u64,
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
    pub fn new(path: Path, link_id: u64) -> Connection {
        Connection {
            path,
            link_id,
            phase: Phase::Calling(Calling::default()),
            heard: false,
            heard_lately: false,
            is_due: false,
            is_timed: false,
            is_awaited: false,
            owes_welcome: false,
        }
    }

    #[inline]
    pub fn link(&mut self) -> Option<&mut Link> {
        match &mut self.phase {
            Phase::Calling(_) => None,
            Phase::Open(link) | Phase::Leaving(link) | Phase::Left(link) => Some(link),
        }
    }

    /// Either kind of greeting opens the link, so two cores may call each other at once. The sizes
    /// are the fabric's safe and longest datagram.
    pub fn on_greeting(&mut self, greeting: &Handshake, [safe, most]: [usize; 2]) {
        if let Phase::Calling(_) = self.phase {
            let agreed = most.min(greeting.max_datagram as usize).max(MIN_DATAGRAM);
            self.phase = Phase::Open(Link::new(greeting.link_id, safe.min(agreed), agreed));
        }
        self.owes_welcome |= greeting.is_hello;
    }

    /// Queues the goodbye, if the link is open and has none yet.
    pub fn say_goodbye(&mut self, farewell: CloseReason) {
        self.phase = match std::mem::replace(&mut self.phase, Phase::Calling(Calling::default())) {
            Phase::Open(mut link) => {
                link.say_goodbye(farewell);
                Phase::Leaving(link)
            }
            other => other,
        };
    }

    /// Whether our goodbye has yet to be acknowledged.
    pub fn is_saying_goodbye(&self) -> bool {
        matches!(&self.phase, Phase::Leaving(link) if !link.is_idle())
    }

    pub fn on_goodbye(&mut self) {
        self.phase = match std::mem::replace(&mut self.phase, Phase::Calling(Calling::default())) {
            Phase::Open(link) | Phase::Leaving(link) => Phase::Left(link),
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
        fabric: &mut dyn Driver,
        patience: Patience,
        counters: &Counters,
    ) -> bool {
        let (path, link_id) = (self.path, self.link_id);
        let mut greet = |is_hello| {
            let max_datagram = fabric.properties().max_datagram as u32;
            let greeting = |from, to| Handshake {
                is_hello,
                fabric: fabric.properties().kind,
                from,
                to,
                link_id,
                max_datagram,
            };
            fabric.stage(path, &table.greet(peer, greeting), None)
        };
        match &mut self.phase {
            Phase::Calling(calling) => {
                let wait = patience.back_off(FIRST_RETRY, calling.attempts);
                calling.retry_at.get_or_insert(now + wait);
                calling.sent = calling.sent || greet(true);
                calling.sent
            }
            Phase::Open(link) | Phase::Leaving(link) | Phase::Left(link) => {
                self.owes_welcome = self.owes_welcome && !greet(false);
                link.transmit(now, (fabric, path), patience, counters) && !self.owes_welcome
            }
        }
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        match &self.phase {
            Phase::Calling(calling) => calling.retry_at.unwrap_or(Time::NEVER),
            Phase::Open(link) | Phase::Leaving(link) | Phase::Left(link) => link.deadline(),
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
            Phase::Calling(calling) => {
                let silence = calling.silence + patience.back_off(FIRST_RETRY, calling.attempts);
                *calling =
                    Calling { attempts: calling.attempts + 1, silence, ..Calling::default() };
                if silence < patience.timeout { Ok(()) } else { Err(Silent) }
            }
            Phase::Open(link) | Phase::Leaving(link) | Phase::Left(link) => {
                link.on_timer(now, patience, counters)
            }
        }
    }
}
