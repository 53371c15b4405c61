//! Simulated RC queue pairs and registrations.
//!
//! As on a card, a key works on every queue pair of its port, and the bytes move some time after the
//! post. Keys are used again at once, so one that has gone stale reaches whatever is there by then.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use slab::Slab;

use super::{Port, Switch, Wire};
use crate::memory::registration::{Pin, Registrar};
use crate::names::Rights;
use crate::time::{MILLISECOND, Nanos, Time};
use crate::transport::net::driver::{
    Direction, Path, QueuePairEvent, QueuePairId, RC_DEPTH, RcQueuePairs, Work,
};
use crate::wire::transfer::{QueuePairAddress, RdmaAddress};

/// A port that is down holds work requests up for so long.
const RETRIES: Nanos = 500 * MILLISECOND;

/// A port, and a queue pair's serial there.
type Name = (u32, u32);

enum Step {
    Create,
    Connect,
    Move(Work),
}

struct QueuePair {
    id: QueuePairId,
    allows_access: bool,
    peer: Option<Name>,
    has_failed: bool,
    steps: VecDeque<(Time, Step)>,
}

#[derive(Default)]
pub(crate) struct Cards {
    queue_pairs: BTreeMap<Name, QueuePair>,
    registrations: Slab<(u32, Range<usize>, Rights)>,
    /// Remote accesses that a key or a queue pair did not allow.
    pub violations: usize,
}

impl Cards {
    fn of(&self, port: u32) -> impl Iterator<Item = (&Name, &QueuePair)> {
        self.queue_pairs.range((port, 0)..=(port, u32::MAX))
    }

    pub fn next_event(&self, port: u32) -> Time {
        let firsts = self.of(port).filter_map(|(_, it)| it.steps.front());
        firsts.map(|step| step.0).min().unwrap_or(Time::NEVER)
    }

    /// How many queue pairs a port has, and how many of those let their peers use a key.
    pub fn queue_pairs(&self, port: u32) -> [usize; 2] {
        [self.of(port).count(), self.of(port).filter(|(_, it)| it.allows_access).count()]
    }

    /// The bytes at a port to which peers have this right.
    pub fn exposed(&self, port: u32, right: Rights) -> usize {
        let theirs =
            self.registrations.iter().filter(|(_, it)| it.0 == port && it.2.contains(right));
        theirs.map(|(_, it)| it.1.len()).sum()
    }

    fn reach(&self, port: u32, at: RdmaAddress, len: usize, right: Rights) -> Option<*mut u8> {
        let (owner, bytes, rights) = self.registrations.get(at.key as usize)?;
        let start = at.address as usize;
        let is_inside = bytes.start <= start && start.checked_add(len)? <= bytes.end;
        (*owner == port && is_inside && rights.contains(right))
            .then(|| std::ptr::with_exposed_provenance_mut(start))
    }
}

impl Wire {
    /// Moves the bytes of a work request, or some of them.
    fn perform(&mut self, own: Name, work: Work) -> Result<(), &'static str> {
        let Work { direction, local, remote, len } = work;
        let (cards, is_read) = (&self.cards, direction == Direction::Read);
        let local = cards.reach(own.0, local, len, Rights::NONE).expect("the memory is registered");
        let peer = cards.queue_pairs[&own].peer.expect("it is connected");
        let theirs =
            cards.queue_pairs.get(&peer).filter(|it| it.peer == Some(own) && !it.has_failed);
        let right = if is_read { Rights::READ } else { Rights::WRITE };
        let allows_access = theirs.ok_or("retries exceeded")?.allows_access;
        let Some(remote) = cards.reach(peer.0, remote, len, right).filter(|_| allows_access) else {
            self.cards.violations += 1;
            return Err("remote access error");
        };
        let fails = self.happens(self.faults.rdma_failure);
        let len = if fails { self.random.usize(..=len) } else { len };
        let (from, to) = if is_read { (remote, local) } else { (local, remote) };
        // SAFETY: both ranges are registered, and none can cease to be while the wire is locked.
        unsafe { to.copy_from(from, len) };
        if fails { Err("injected") } else { Ok(()) }
    }
}

impl Port {
    fn add_step(&self, id: QueuePairId, step: Step) {
        let mut wire = self.switch.wire();
        let latency = wire.faults.latency;
        let due = wire.now() + wire.random.u64(2 * latency..=10 * latency);
        let steps = &mut wire.cards.queue_pairs.get_mut(&(self.number, id.serial)).unwrap().steps;
        steps.push_back((due, step));
        assert!(steps.len() <= RC_DEPTH);
    }
}

impl RcQueuePairs for Port {
    fn create(&mut self, id: QueuePairId, _: Path, allows_access: bool) {
        let steps = VecDeque::with_capacity(RC_DEPTH);
        let made = QueuePair { id, allows_access, peer: None, has_failed: false, steps };
        self.switch.wire().cards.queue_pairs.insert((self.number, id.serial), made);
        self.add_step(id, Step::Create);
    }

    fn connect(&mut self, id: QueuePairId, QueuePairAddress([port, serial]): QueuePairAddress) {
        let (own, peer) = ((self.number, id.serial), Some((port as u32, serial as u32)));
        self.switch.wire().cards.queue_pairs.get_mut(&own).unwrap().peer = peer;
        self.add_step(id, Step::Connect);
    }

    fn destroy(&mut self, id: QueuePairId) {
        self.switch.wire().cards.queue_pairs.remove(&(self.number, id.serial)).unwrap();
    }

    unsafe fn post(&mut self, id: QueuePairId, work: Work) {
        assert!(work.len > 0);
        self.add_step(id, Step::Move(work));
    }

    fn next_event(&mut self) -> Option<(QueuePairId, QueuePairEvent)> {
        let mut wire = self.switch.wire();
        let now = wire.now();
        let is_cut = |it: &QueuePair| {
            it.peer.is_some_and(|(peer, _)| {
                wire.down.contains(&peer) || wire.down.contains(&self.number)
            })
        };
        let is_due = |(_, it): &(_, &QueuePair)| {
            it.steps
                .front()
                .is_some_and(|step| step.0 + if is_cut(it) { RETRIES } else { 0 } <= now)
        };
        let (&own, &QueuePair { id, has_failed, .. }) = wire.cards.of(self.number).find(is_due)?;
        let (_, step) = wire.cards.queue_pairs.get_mut(&own)?.steps.pop_front()?;
        let chance = wire.faults.rdma_failure;
        let event = match step {
            _ if has_failed => Err("flushed"),
            Step::Move(work) => wire.perform(own, work).map(|()| QueuePairEvent::Completed),
            _ if wire.happens(chance) => Err("injected"),
            Step::Create => {
                Ok(QueuePairEvent::Created(QueuePairAddress([own.0.into(), own.1.into()])))
            }
            Step::Connect => Ok(QueuePairEvent::Connected),
        };
        wire.cards.queue_pairs.get_mut(&own)?.has_failed = event.is_err();
        Some((id, event.unwrap_or_else(|why| QueuePairEvent::Failed(why.into()))))
    }

    fn inject_failure(&mut self) {
        let mut wire = self.switch.wire();
        let own = wire.cards.queue_pairs.range_mut((self.number, 0)..=(self.number, u32::MAX));
        own.for_each(|(_, it)| it.has_failed = true);
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        self.switch.wire().cards.queue_pairs.retain(|name, _| name.0 != self.number);
    }
}

/// Registers any memory.
pub(super) struct Domain {
    pub switch: Switch,
    pub port: u32,
}

struct Registration(Switch, usize);

impl Registrar for Domain {
    fn register(&self, bytes: Range<usize>, rights: Rights) -> std::io::Result<Box<dyn Pin>> {
        let key = self.switch.wire().cards.registrations.insert((self.port, bytes, rights));
        Ok(Box::new(Registration(self.switch.clone(), key)))
    }
}

impl Pin for Registration {
    fn keys(&self) -> [u32; 2] {
        [self.1 as u32; 2]
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.0.wire().cards.registrations.remove(self.1);
    }
}
