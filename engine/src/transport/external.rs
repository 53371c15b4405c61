//! Peers outside the job: a service's clients, and a client's services.
//!
//! Two such cores first meet at the service's address, where they trade cards and derive a key for
//! this connection alone. Each gives the other a name from beyond all ranks, and greetings carry
//! that. So a restarted peer is a stranger to whatever was meant for the last one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, Sender, channel};

use super::address::WorkerAddress;
use crate::names::{FabricKind, Rank};
use crate::wire::key::Key;

/// The first name, and whom every greeting between guests is addressed to.
pub(crate) const FIRST_EXTERNAL: Rank = Rank(1 << 31);
/// Checks on peers after which one that was announced and has not come is forgotten: a whole
/// peer time-out.
const PATIENCE: u32 = 9;

pub(crate) struct External {
    /// What this core calls it, and what it calls this core.
    pub name: Rank,
    pub alias: Rank,
    pub card: WorkerAddress,
    pub fabric: FabricKind,
    pub key: Key,
    /// For messages to people: "the service at node1:7000".
    pub title: Arc<str>,
    /// Counts it among a core's clients for as long as it is there.
    pub _token: Option<Arc<()>>,
}

/// A name that this process has not given out lately.
pub(crate) fn fresh_name() -> Rank {
    static NAMES: AtomicU32 = AtomicU32::new(0);
    Rank(NAMES.fetch_add(1, Relaxed) | FIRST_EXTERNAL.0)
}

/// Clients that have been announced to this core, and have yet to greet it.
pub(crate) struct AcceptQueue {
    pub door: Sender<External>,
    announced: Receiver<External>,
    /// Each with the checks that it has sat through.
    expected: BTreeMap<Rank, (External, u32)>,
}

impl AcceptQueue {
    pub(super) fn new() -> AcceptQueue {
        let (door, announced) = channel();
        AcceptQueue { door, announced, expected: BTreeMap::new() }
    }

    fn refresh(&mut self) {
        self.expected.extend(self.announced.try_iter().map(|guest| (guest.name, (guest, 0))));
    }

    /// A client is announced before it is told its name, so it cannot come too early.
    pub(super) fn find(&mut self, name: Rank) -> Option<&External> {
        self.refresh();
        self.expected.get(&name).map(|(guest, _)| guest)
    }

    pub(super) fn take(&mut self, name: Rank) -> Option<External> {
        self.expected.remove(&name).map(|(guest, _)| guest)
    }

    pub(super) fn check(&mut self) {
        self.refresh();
        self.expected.retain(|_, (_, checks)| {
            *checks += 1;
            *checks < PATIENCE
        });
    }
}
