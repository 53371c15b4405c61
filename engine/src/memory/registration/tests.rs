//! The cache against a plain model, and pools.

use std::sync::{Arc, Mutex};

use super::*;
use crate::counters::{Counter, Counters};
use crate::memory::{Pinning, Region, addresses};

/// A device that notes its registrations, by key, and refuses as it is told.
#[derive(Default)]
struct Device {
    live: Vec<Option<Range<usize>>>,
    refusals: usize,
}

#[derive(Clone, Default)]
struct Fake(Arc<Mutex<Device>>);

struct FakePin(Fake, u32);

impl Registrar for Fake {
    fn register(&self, bytes: Range<usize>, _: Rights) -> io::Result<Box<dyn Pin>> {
        let mut device = self.0.lock().unwrap();
        if device.refusals > 0 {
            device.refusals -= 1;
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        device.live.push(Some(pages(&bytes)));
        Ok(Box::new(FakePin(self.clone(), device.live.len() as u32 - 1)))
    }
}

impl Pin for FakePin {
    fn keys(&self) -> [u32; 2] {
        [self.1; 2]
    }
}

impl Drop for FakePin {
    fn drop(&mut self) {
        self.0.0.lock().unwrap().live[self.1 as usize] = None;
    }
}

fn pages(bytes: &Range<usize>) -> Range<usize> {
    let page = rustix::param::page_size();
    bytes.start / page * page..bytes.end.next_multiple_of(page)
}

/// A buffer, as the model knows it.
struct Known {
    region: Option<Arc<Region>>,
    pages: Range<usize>,
    pinning: Pinning,
    key: Option<u32>,
    leases: usize,
    used_at: usize,
}

struct Model {
    buffers: Vec<Known>,
    policy: Policy,
    keys: u32,
    /// Hits, misses, evictions and failures.
    counts: [u64; 4],
}

impl Model {
    fn bytes(&self, which: impl Fn(&Known) -> bool) -> usize {
        self.buffers
            .iter()
            .filter(|known| known.key.is_some() && which(known))
            .map(|known| known.pages.len())
            .sum()
    }

    fn acquire(&mut self, at: usize, mut refusals: usize) -> Option<u32> {
        let is_idle = |known: &Known| known.leases == 0 && known.pinning != Pinning::Persistent;
        let (need, limit) = (self.buffers[at].pages.len(), self.policy.limit);
        self.counts[usize::from(self.buffers[at].key.is_none())] += 1;
        while self.buffers[at].key.is_none() {
            let mut wanted = (self.bytes(|_| true) + need).saturating_sub(limit);
            if wanted == 0 && refusals == 0 {
                (self.buffers[at].key, self.keys) = (Some(self.keys), self.keys + 1);
                break;
            } else if wanted == 0 {
                (wanted, refusals) = (need, refusals - 1);
            }
            if self.bytes(is_idle) == 0 || self.bytes(|known| !is_idle(known)) + need > limit {
                self.counts[3] += 1;
                return None;
            }
            while let Some(oldest) = self
                .buffers
                .iter_mut()
                .filter(|known| wanted > 0 && known.key.is_some() && is_idle(known))
                .min_by_key(|known| known.used_at)
            {
                (oldest.key, wanted) = (None, wanted.saturating_sub(oldest.pages.len()));
                self.counts[2] += 1;
            }
        }
        self.buffers[at].leases += 1;
        self.buffers[at].key
    }

    fn settle(&mut self, at: usize) {
        let known = &mut self.buffers[at];
        let stays = known.pinning == Pinning::Persistent
            || (known.pinning == Pinning::Cached && self.policy.keeps_idle);
        if known.leases == 0 && !(stays && known.region.is_some()) {
            known.key = None;
        }
    }
}

/// Buffers come and go in a few places, so that new ones keep getting the addresses of old ones.
#[test]
fn the_cache_does_what_a_plain_model_does_while_registration_fails_at_random() {
    const PLACE: usize = 50_000;
    let (memory, mut seen) = (vec![0; 8 * PLACE], [0; 4]);
    for seed in 0..300 {
        let (mut random, device, counters) =
            (fastrand::Rng::with_seed(seed), Fake::default(), Counters::new());
        let policy = Policy { limit: random.usize(..6 * PLACE), keeps_idle: random.u8(..5) > 0 };
        let mut cache = Cache::new(Box::new(device.clone()), policy, None, &counters);
        let mut model = Model { buffers: Vec::new(), policy, keys: 0, counts: [0; 4] };
        let (mut places, mut leases) = ([None; 8], Vec::<(usize, Lease)>::new());
        for step in 0..400 {
            let place = random.usize(..8);
            match (places[place], random.u8(..10)) {
                (None, _) => {
                    let start = place * PLACE + random.usize(..100);
                    let region = Region::of(&memory[start..][..random.usize(1..PLACE - 100)]);
                    let pinning = *[Pinning::Persistent, Pinning::Bypass]
                        .get(random.usize(..10))
                        .unwrap_or(&Pinning::Cached);
                    region.set_pinning(pinning);
                    places[place] = Some(model.buffers.len());
                    let pages = pages(&region.bytes);
                    model.buffers.push(Known {
                        region: Some(region),
                        pages,
                        pinning,
                        key: None,
                        leases: 0,
                        used_at: 0,
                    });
                }
                (Some(at), 0) => {
                    let bytes = model.buffers[at].region.take().unwrap().bytes.clone();
                    assert!(!cache.knows(&bytes), "seed {seed}");
                    cache.sweep();
                    model.settle(at);
                    places[place] = None;
                }
                (Some(at), 1..5) => {
                    let region = model.buffers[at].region.clone().unwrap();
                    let start = random.usize(region.bytes.clone());
                    let refusals = if random.u8(..4) == 0 { random.usize(1..4) } else { 0 };
                    device.0.lock().unwrap().refusals = refusals;
                    let lease = cache.acquire(
                        &(start..random.usize(start + 1..=region.bytes.end)),
                        Some(&region),
                    );
                    assert_eq!(
                        lease.as_ref().map(|lease| lease.key),
                        model.acquire(at, refusals),
                        "seed {seed}"
                    );
                    leases.extend(lease.map(|lease| (at, lease)));
                }
                _ if leases.is_empty() => {}
                _ => {
                    let (at, lease) = leases.swap_remove(random.usize(..leases.len()));
                    cache.release(lease);
                    (model.buffers[at].leases, model.buffers[at].used_at) =
                        (model.buffers[at].leases - 1, step);
                    model.settle(at);
                }
            }
            let mut expected = vec![None; model.keys as usize];
            for Known { key, pages, .. } in &model.buffers {
                key.iter().for_each(|&key| expected[key as usize] = Some(pages.clone()));
            }
            assert_eq!(device.0.lock().unwrap().live, expected, "seed {seed}, step {step}");
            let pinned = counters.get(Counter::PinnedBytes) as usize;
            assert!(pinned == model.bytes(|_| true) && pinned <= policy.limit);
        }
        use Counter::*;
        let counts =
            [RegistrationHits, RegistrationMisses, RegistrationEvictions, RegistrationFailures];
        assert_eq!(counts.map(|counter| counters.get(counter)), model.counts, "seed {seed}");
        seen = std::array::from_fn(|at| seen[at] + model.counts[at]);
    }
    assert!(seen.iter().all(|&count| count > 1000), "{seen:?}");
}

fn cache(pool: Option<Member>) -> (Cache, Counters) {
    let (policy, counters) = (Policy { limit: usize::MAX, keeps_idle: true }, Counters::new());
    (Cache::new(Box::new(Fake::default()), policy, pool, &counters), counters)
}

fn send(cache: &mut Cache, region: &Arc<Region>) -> Option<u32> {
    let lease = cache.acquire(&region.bytes, Some(region))?;
    let key = lease.key;
    cache.release(lease);
    Some(key)
}

#[test]
fn memory_at_the_address_of_a_freed_buffer_never_gets_its_registration() {
    let (memory, (mut cache, counters)) = (vec![0; 100_000], cache(None));
    let keys: Vec<_> = (0..50).filter_map(|_| send(&mut cache, &Region::of(&memory))).collect();
    assert_eq!(keys, Vec::from_iter(0..50));
    assert!(cache.acquire(&addresses(&memory), None).is_none());
    assert!(counters.get(Counter::PinnedBytes) < 400_000);
}

#[test]
fn a_member_in_need_gets_what_is_idle_and_never_what_is_in_use() {
    let (folder, memory) = (tempfile::tempdir().unwrap(), vec![0; 3 << 20]);
    let path = folder.path().join("pool");
    let member = || cache(Some(Member::join(path.to_str().unwrap(), 5 << 19).unwrap()));
    let ((mut first, counters), (mut second, _)) = (member(), member());
    let regions: Vec<_> = memory.chunks(1 << 20).map(Region::of).collect();
    let busy = first.acquire(&regions[0].bytes, Some(&regions[0])).unwrap();
    assert!(send(&mut first, &regions[1]).is_some() && send(&mut second, &regions[2]).is_none());
    first.evict_on_request();
    assert_eq!(counters.get(Counter::RegistrationEvictions), 1);
    let held = second.acquire(&regions[2].bytes, Some(&regions[2])).unwrap();
    assert_eq!(send(&mut first, &regions[1]), None);
    second.evict_on_request();
    assert_eq!(
        (send(&mut first, &regions[1]), send(&mut first, &regions[0])),
        (None, Some(busy.key))
    );
    drop((held, second));
    assert!(send(&mut first, &regions[1]).is_some());
}

/// The test starts its own program again, as a member that takes and frees the budget without end.
#[test]
fn a_member_that_is_killed_at_any_moment_holds_no_budget() {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};
    const NAME: &str =
        "memory::registration::tests::a_member_that_is_killed_at_any_moment_holds_no_budget";
    if let Ok(path) = std::env::var("POOL_TO_HOLD") {
        let (mut member, start) = (Member::join(&path, 100).unwrap(), std::time::Instant::now());
        member.reserve(60).unwrap();
        eprintln!("held");
        while start.elapsed().as_secs() < 60 {
            let _ = member.reserve(90).map_err(|lacking| member.ask(lacking));
            member.hold(60);
        }
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("pool");
    let member = Member::join(path.to_str().unwrap(), 100).unwrap();
    for _ in 0..20 {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", NAME, "--nocapture"]).env("POOL_TO_HOLD", &path);
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let said = BufReader::new(child.stderr.as_mut().unwrap()).lines().next();
        let while_alive = member.reserve(100);
        child.kill().and_then(|()| child.wait()).unwrap();
        assert!(said.unwrap().unwrap() == "held" && while_alive.is_err());
        assert_eq!(member.reserve(100), Ok(()));
        member.hold(0);
    }
}

#[test]
fn pages_that_a_device_may_only_read_are_never_given_it_to_write() {
    struct ReadOnly;
    impl Registrar for ReadOnly {
        fn register(&self, _: Range<usize>, _: Rights) -> io::Result<Box<dyn Pin>> {
            Ok(Box::new(ReadOnly))
        }
    }
    impl Pin for ReadOnly {
        fn keys(&self) -> [u32; 2] {
            [0; 2]
        }

        fn is_writable(&self) -> bool {
            false
        }
    }
    let (policy, counters) = (Policy { limit: 1 << 20, keeps_idle: true }, Counters::new());
    let mut cache = Cache::new(Box::new(ReadOnly), policy, None, &counters);
    assert!(cache.acquire_writable(4096..8192, None).is_none());
    assert_eq!(counters.get(Counter::PinnedBytes), 0);
    assert!(cache.acquire_any(4096..8192, None, true).is_some());
}
