//! Noticing at once that a service or a client on UDP has ended or restarted.
//!
//! Its host then says that the port is closed, which the driver passes on as a reset. Or a new core has
//! the port, knows no such link, and sends one.

use std::net::SocketAddr;

use zerocopy::IntoBytes;

use super::Net;
use super::connection::{Connection, Phase};
use crate::counters::Counter;
use crate::names::Peer;
use crate::time::{MILLISECOND, Time};
use crate::transport::table::PeerTable;
use crate::wire::datagram::{DATA, Header, RESET};

/// The most that are sent, and the most that are looked at, in a millisecond. Anyone can cause either.
const MOST: u32 = 16;

#[derive(Default)]
pub(super) struct Resets {
    since: Time,
    /// Those sent since then, and those looked at.
    counts: [u32; 2],
}

impl Resets {
    fn allows(&mut self, which: usize, now: Time) -> bool {
        if now.since(self.since) >= MILLISECOND {
            *self = Resets { since: now, counts: [0; 2] };
        }
        self.counts[which] = self.counts[which].saturating_add(1);
        self.counts[which] <= MOST
    }
}

impl Net {
    /// Takes a datagram that is for no link. `addressee` is the peer that it claims to be from.
    #[cold]
    pub(super) fn on_stray(
        &mut self,
        header: Option<(&Header, Peer)>,
        origin: Option<SocketAddr>,
        table: &PeerTable,
    ) {
        let mut is_allowed =
            |which| self.resets.as_mut().is_some_and(|it| it.allows(which, self.now));
        match (header, origin) {
            (Some((header, _)), _) if header.flags == RESET && is_allowed(1) => {
                let is_its = |peer| {
                    let link = self.connections.get(peer).and_then(Connection::link);
                    link.is_some_and(|link| link.on_reset(header, self.driver.pool()))
                };
                if table.externals().any(is_its) {
                    return;
                }
            }
            // The answer to a hello may have been lost, which its peer cannot know.
            (Some((header, addressee)), Some(origin))
                if header.has(DATA)
                    && self
                        .connections
                        .get(addressee)
                        .is_none_or(|it| !matches!(it.phase, Phase::Connecting(_)))
                    && is_allowed(0) =>
            {
                self.driver.answer_stranger(origin, Header { flags: RESET, ..*header }.as_bytes());
            }
            _ => {}
        }
        self.counters.bump(Counter::Rejected);
    }
}
