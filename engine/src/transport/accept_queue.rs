//! Peers outside the job that are expected to make contact: a service's clients.
//!
//! Two such cores first meet at the service's address, where they exchange worker addresses and
//! names, and derive a key for this connection alone.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, Sender, channel};

use super::table::Contact;
use crate::names::Name;

/// Checks on peers after which one that was expected and has not come is forgotten: a whole peer
/// time-out.
const MAX_PENDING_CHECKS: u32 = 9;

/// A name that is no rank, and that this process has not given out lately.
pub(crate) fn fresh_name() -> Name {
    static NAMES: AtomicU32 = AtomicU32::new(0);
    let names = Name::BY_ADDRESS.0 - Name::FIRST_EXTERNAL.0;
    Name(Name::FIRST_EXTERNAL.0 + NAMES.fetch_add(1, Relaxed) % names)
}

pub(super) struct AcceptQueue {
    pub sender: Sender<Contact>,
    receiver: Receiver<Contact>,
    /// Each with the checks that it has waited through.
    expected: BTreeMap<Name, (Contact, u32)>,
}

impl AcceptQueue {
    pub fn new() -> AcceptQueue {
        let (sender, receiver) = channel();
        AcceptQueue { sender, receiver, expected: BTreeMap::new() }
    }

    fn refresh(&mut self) {
        self.expected.extend(self.receiver.try_iter().map(|contact| (contact.name, (contact, 0))));
    }

    /// A client is queued before it is told its name, so it cannot come too early.
    pub fn find(&mut self, name: Name) -> Option<&Contact> {
        self.refresh();
        self.expected.get(&name).map(|(contact, _)| contact)
    }

    pub fn remove(&mut self, name: Name) {
        self.expected.remove(&name);
    }

    pub fn check(&mut self) {
        self.refresh();
        self.expected.retain(|_, (_, checks)| {
            *checks += 1;
            *checks < MAX_PENDING_CHECKS
        });
    }
}
