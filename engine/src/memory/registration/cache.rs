//! One core's registrations.
//!
//! An entry stands for a region, and counts only while that lives. So nothing here watches the
//! allocator, and yet no registration can go stale. An entry outlasts its eviction, so that a slice
//! of the region is still known for what it is.
//!
//! Peers can read a region from its first send by RDMA on. Any other remote right is only ever given
//! with a registration of exactly the bytes of one operation, which ends with its lease.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::ops::Range;
use std::sync::Arc;

use slab::Slab;

use super::{Member, Pin, Registrar};
use crate::counters::{Counter, Counters};
use crate::memory::{OwnHeap, Pinning, Region, WeakRegion};
use crate::names::Rights;
use crate::sys::mapping::Mapping;

/// Regions seldom overlap, so one that holds an address is among the last few that start before it.
const NEAREST: usize = 8;

#[derive(Clone, Copy)]
pub(crate) struct Policy {
    pub limit: usize,
    /// Whether a registration stays when nothing uses it.
    pub keeps_idle: bool,
}

/// Keeps a registration from eviction, until it is released.
#[must_use]
pub(crate) struct Lease {
    entry: usize,
    pub key: u32,
    pub remote_key: u32,
}

struct Entry {
    bytes: Range<usize>,
    /// `None` for memory that is borrowed for one operation.
    region: Option<WeakRegion>,
    pin: Option<Box<dyn Pin>>,
    rights: Rights,
    leases: u32,
    used_at: u64,
}

impl Entry {
    /// `None` once it can serve no new send.
    fn pinning(&self) -> Option<Pinning> {
        self.region.as_ref()?.pinning()
    }

    fn pages(&self) -> Range<usize> {
        let page = rustix::param::page_size();
        self.bytes.start / page * page..self.bytes.end.next_multiple_of(page)
    }

    fn is_evictable(&self) -> bool {
        self.pin.is_some() && self.leases == 0 && self.pinning() != Some(Pinning::Persistent)
    }
}

pub(crate) struct Cache {
    entries: Slab<Entry>,
    /// By first address and identity, which no other region has while a witness lasts.
    index: BTreeMap<(usize, usize), usize>,
    registrar: Box<dyn Registrar>,
    policy: Policy,
    pool: Option<Member>,
    pinned: usize,
    uses: u64,
    learnt_since_sweep: usize,
    process: u32,
    counters: Counters,
}

impl Cache {
    pub fn new(
        registrar: Box<dyn Registrar>,
        policy: Policy,
        pool: Option<Member>,
        counters: &Counters,
    ) -> Cache {
        let (entries, index, counters) =
            (Slab::with_capacity(8), BTreeMap::new(), counters.clone());
        Cache {
            entries,
            index,
            registrar,
            policy,
            pool,
            pinned: 0,
            uses: 0,
            learnt_since_sweep: 0,
            process: std::process::id(),
            counters,
        }
    }

    fn find(&self, bytes: &Range<usize>) -> Option<usize> {
        let nearest = self.index.range(..=(bytes.start, usize::MAX)).rev().take(NEAREST);
        let holds = |entry: &Entry| bytes.end <= entry.bytes.end && entry.pinning().is_some();
        let found = nearest.map(|(_, &at)| at).filter(|&at| holds(&self.entries[at]));
        found.min_by_key(|&at| self.entries[at].pin.is_none())
    }

    /// Whether a device would still see these bytes after a fork.
    pub fn may_pin(&self, bytes: &Range<usize>) -> bool {
        crate::sys::registrations_survive_forks()
            || OwnHeap::locate(bytes.start, self.process).is_some()
    }

    /// Whether these addresses lie in a region that is known here.
    pub fn knows(&self, bytes: &Range<usize>) -> bool {
        self.find(bytes).is_some()
    }

    /// Makes a region known, without registering it.
    fn learn(&mut self, region: &Arc<Region>) -> usize {
        let name = (region.bytes.start, Arc::as_ptr(region).addr());
        if let Some(&at) = self.index.get(&name) {
            return at;
        }
        self.learnt_since_sweep += 1;
        if self.learnt_since_sweep > self.entries.len() / 8 {
            self.sweep();
        }
        let at = self.add(region.bytes.clone(), Some(WeakRegion::of(region)));
        self.index.insert(name, at);
        at
    }

    fn add(&mut self, bytes: Range<usize>, region: Option<WeakRegion>) -> usize {
        let rights = Rights::NONE;
        self.entries.insert(Entry { bytes, region, pin: None, rights, leases: 0, used_at: 0 })
    }

    /// A registration that is kept if the bytes are known here or lie in `region`, and otherwise one
    /// for this operation. Peers can read it if it `is_readable`. `None` means: copy them.
    pub fn acquire_any(
        &mut self,
        bytes: Range<usize>,
        region: Option<&Arc<Region>>,
        is_readable: bool,
    ) -> Option<Lease> {
        self.may_pin(&bytes).then_some(())?;
        let rights = if is_readable { Rights::READ } else { Rights::NONE };
        match self.entry_for(&bytes, region).filter(|&at| self.allow(at, rights)) {
            Some(at) => self.pin_and_lease(at),
            None => self.acquire_exact(bytes, rights, false),
        }
    }

    /// [`Cache::acquire_any`] for bytes that this core's device is to write.
    pub fn acquire_writable(
        &mut self,
        bytes: Range<usize>,
        region: Option<&Arc<Region>>,
    ) -> Option<Lease> {
        let lease = self.acquire_any(bytes, region, false)?;
        if self.entries[lease.entry].pin.as_ref().is_some_and(|pin| pin.is_writable()) {
            return Some(lease);
        }
        self.release(lease);
        None
    }

    /// A registration for bytes that are known here, or lie in `region`. `None` means: copy them.
    #[cfg(any(test, feature = "verbs"))]
    pub fn acquire(&mut self, bytes: &Range<usize>, region: Option<&Arc<Region>>) -> Option<Lease> {
        self.entry_for(bytes, region).and_then(|at| self.pin_and_lease(at))
    }

    fn entry_for(&mut self, bytes: &Range<usize>, region: Option<&Arc<Region>>) -> Option<usize> {
        self.find(bytes).or_else(|| region.map(|region| self.learn(region)))
    }

    /// Gives an entry these rights from its next registration on. False if it lacks them and is in use.
    fn allow(&mut self, at: usize, rights: Rights) -> bool {
        if !self.entries[at].rights.contains(rights) && self.entries[at].leases == 0 {
            self.unpin(at);
            self.entries[at].rights = rights;
        }
        self.entries[at].rights.contains(rights)
    }

    fn pin_and_lease(&mut self, at: usize) -> Option<Lease> {
        if self.entries[at].pin.is_some() {
            self.counters.bump(Counter::RegistrationHits);
        } else {
            self.pin(at, true);
        }
        self.lease(at)
    }

    /// Makes a region known, and registers it if there is room as things are. Returns whether it is
    /// registered now.
    pub fn prepare(&mut self, region: &Arc<Region>) -> bool {
        let at = self.learn(region);
        let is_kept = region.pinning() == Pinning::Persistent
            || (self.policy.keeps_idle && region.pinning() == Pinning::Cached);
        if is_kept && !region.bytes.is_empty() {
            self.pin(at, region.pinning() == Pinning::Persistent);
        }
        self.entries[at].pin.is_some()
    }

    /// A registration of a mapping of the engine's own, which no forked child gets.
    pub fn acquire_mapping(&mut self, mapping: &Mapping) -> Option<Lease> {
        mapping.keep_from_children().ok()?;
        let start = mapping.address(0, 0).expose_provenance();
        self.acquire_unchecked(start..start + mapping.len(), Rights::NONE, true)
    }

    /// A registration of exactly these bytes, which ends with its lease. Unless it `may_evict`, there
    /// must be room for it as things are.
    pub fn acquire_exact(
        &mut self,
        bytes: Range<usize>,
        rights: Rights,
        may_evict: bool,
    ) -> Option<Lease> {
        self.may_pin(&bytes).then(|| self.acquire_unchecked(bytes, rights, may_evict))?
    }

    fn acquire_unchecked(
        &mut self,
        bytes: Range<usize>,
        rights: Rights,
        may_evict: bool,
    ) -> Option<Lease> {
        let at = self.add(bytes, None);
        self.entries[at].rights = rights;
        self.pin(at, may_evict);
        self.lease(at).or_else(|| {
            self.entries.remove(at);
            None
        })
    }

    fn lease(&mut self, at: usize) -> Option<Lease> {
        let entry = &mut self.entries[at];
        let [key, remote_key] = entry.pin.as_ref()?.keys();
        entry.leases += 1;
        Some(Lease { entry: at, key, remote_key })
    }

    pub fn release(&mut self, Lease { entry: at, .. }: Lease) {
        self.uses += 1;
        let entry = &mut self.entries[at];
        (entry.leases, entry.used_at) = (entry.leases - 1, self.uses);
        let stays = match entry.pinning() {
            Some(Pinning::Cached) => self.policy.keeps_idle,
            other => other == Some(Pinning::Persistent),
        };
        if entry.leases == 0 && !stays {
            self.unpin(at);
            if self.entries[at].region.is_none() {
                self.entries.remove(at);
            }
        }
    }

    /// Tries, evicts and tries again. In the end it asks the pool's other members for next time.
    #[cold]
    fn pin(&mut self, at: usize, may_evict: bool) {
        self.counters.bump(Counter::RegistrationMisses);
        let pages = self.entries[at].pages();
        let most = self.pool.as_ref().map_or(usize::MAX, Member::budget).min(self.policy.limit);
        loop {
            let shortfall = match self.try_pin(at, &pages, most) {
                Ok(()) => return,
                Err(shortfall) => shortfall,
            };
            let idle = self.entries.iter().filter(|(_, entry)| entry.is_evictable());
            let kept = self.pinned - idle.map(|(_, entry)| entry.pages().len()).sum::<usize>();
            if !may_evict || shortfall == 0 || kept + pages.len() > most {
                break;
            } else if self.evict(shortfall) == 0 {
                self.pool.iter_mut().for_each(|pool| pool.ask(shortfall));
                break;
            }
        }
        self.counters.bump(Counter::RegistrationFailures);
    }

    /// Fails with the bytes that should be freed first, or 0 if that would not help.
    fn try_pin(&mut self, at: usize, pages: &Range<usize>, most: usize) -> Result<(), usize> {
        let total = self.pinned + pages.len();
        if total > most {
            return Err(total - most);
        }
        self.pool.as_ref().map_or(Ok(()), |pool| pool.reserve(total))?;
        let pin = self.registrar.register(self.entries[at].bytes.clone(), self.entries[at].rights);
        self.set_pinned(if pin.is_ok() { total } else { self.pinned });
        self.entries[at].pin = Some(pin.map_err(|error| {
            tracing::debug!("cannot register {} bytes: {error}", pages.len());
            let is_full = matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::WouldBlock);
            if is_full { pages.len() } else { 0 }
        })?);
        Ok(())
    }

    fn set_pinned(&mut self, bytes: usize) {
        self.pinned = bytes;
        self.counters.set(Counter::PinnedBytes, bytes as u64);
        self.pool.iter().for_each(|pool| pool.hold(bytes));
    }

    fn unpin(&mut self, at: usize) {
        if self.entries[at].pin.take().is_some() {
            self.set_pinned(self.pinned - self.entries[at].pages().len());
        }
    }

    /// Frees `wanted` bytes if it can, and returns how many it did. What has no owner any more goes
    /// first, and then what has been idle longest.
    fn evict(&mut self, wanted: usize) -> usize {
        let before = self.pinned;
        let idle = self.entries.iter().filter(|(_, entry)| entry.is_evictable());
        let mut idle: Vec<_> =
            idle.map(|(at, entry)| (entry.pinning().is_some(), entry.used_at, at)).collect();
        idle.sort_unstable();
        for (is_live, _, at) in idle {
            if is_live && before - self.pinned >= wanted {
                break;
            }
            self.unpin(at);
            self.counters.add(Counter::RegistrationEvictions, is_live.into());
        }
        before - self.pinned
    }

    /// Forgets the regions that have ended, whose pages stay pinned until then.
    pub fn sweep(&mut self) {
        self.learnt_since_sweep = 0;
        let mut index = std::mem::take(&mut self.index);
        index.retain(|_, &mut at| {
            let is_over = self.entries[at].leases == 0 && self.entries[at].pinning().is_none();
            if self.entries[at].leases == 0 && self.entries[at].pinning() == Some(Pinning::Bypass) {
                self.unpin(at);
            } else if is_over {
                self.unpin(at);
                self.entries.remove(at);
            }
            !is_over
        });
        self.index = index;
    }

    /// Gives up idle registrations, if another member of the pool has asked for that.
    #[inline]
    pub fn evict_on_request(&mut self) {
        if let Some(wanted) = self.pool.as_mut().and_then(Member::news) {
            let freed = self.evict(wanted);
            self.pool.iter().for_each(|pool| pool.answer(freed));
        }
    }
}
