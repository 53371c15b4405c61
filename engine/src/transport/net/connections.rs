//! A network's connections, and the lists of those that need something.

use super::connection::Connection;
use crate::names::{Peer, PerPeer};
use crate::transport::net::link::Workspace;
use crate::wire::datagram::{SHORT_WINDOW, WINDOW};

/// So many links can be busy at once from the start. Workspaces for more are made on demand,
/// and grow as they are used.
const READY_WORKSPACES: usize = 64;
/// So many of those hold the longest window. A pool has the blocks for no more.
const LONG_WORKSPACES: usize = 2;

#[derive(Default)]
pub(super) struct Connections {
    pub all: PerPeer<Option<Box<Connection>>>,
    /// Those with something to send.
    pub due: Vec<Peer>,
    /// Those with a timer running.
    pub timed: Vec<Peer>,
    /// Those to check on.
    pub awaited: Vec<Peer>,
    pub workspaces: Vec<Workspace>,
    pub added: usize,
    made: usize,
}

impl Connections {
    /// Also makes room for the connection in each list, so that none grows on the data path.
    pub fn add(&mut self, peer: Peer, connection: Connection) {
        *self.all.entry(peer) = Some(Box::new(connection));
        self.added += 1;
        for list in [&mut self.due, &mut self.timed, &mut self.awaited] {
            list.reserve(self.added.saturating_sub(list.len()));
        }
        if self.made < self.added.min(READY_WORKSPACES) {
            self.made += 1;
            self.workspaces.reserve(self.made);
            let window = if self.made <= LONG_WORKSPACES { WINDOW } else { SHORT_WINDOW };
            self.workspaces.insert(0, Workspace::new(window));
        }
        self.touch(peer);
    }

    pub fn remove(&mut self, peer: Peer) -> Option<Box<Connection>> {
        let connection = self.all.entry(peer).take()?;
        self.added -= 1;
        for list in [&mut self.due, &mut self.timed, &mut self.awaited] {
            list.retain(|&listed| listed != peer);
        }
        Some(connection)
    }

    #[inline]
    pub fn get(&mut self, peer: Peer) -> Option<&mut Connection> {
        self.all.get_mut(peer)?.as_deref_mut()
    }

    /// The connection, made ready for work and noted as having something to send.
    #[inline(always)]
    pub fn touch(&mut self, peer: Peer) -> Option<&mut Connection> {
        let connection = self.all.get_mut(peer)?.as_deref_mut()?;
        if !std::mem::replace(&mut connection.is_due, true) {
            self.due.push(peer);
        }
        if let Some(link) = connection.link() {
            link.ensure_workspace(&mut self.workspaces);
        }
        Some(connection)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Peer, &Connection)> {
        self.all.iter().filter_map(|(peer, slot)| Some((peer, slot.as_deref()?)))
    }
}
