//! One-sided operations under every fault, failing queue pairs included.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ptr::NonNull;

use super::*;
use crate::error::{AccessFault, Error};
use crate::memory::{Buffer, Erased, Exposed};
use crate::names::Rights;
use crate::protocol::rma::{Action, AttachmentId, Bytes, OperationId, Order, Target};
use crate::reduction::{Change, Op, Update};
use crate::tests::pattern;
use crate::transfer::Channel;
use crate::wire::rma::RegionName;

/// Rank 0's region has a counter, and then so many bytes for each other rank.
const PART: usize = 400_000;
const CALLERS: usize = 2;

struct Scene {
    world: World,
    memory: Arc<Exposed>,
    name: RegionName,
    attachments: [AttachmentId; CALLERS],
}

/// An operation, with the vector that it borrows.
struct Running {
    caller: usize,
    id: OperationId,
    bytes: Vec<u8>,
}

impl World {
    fn rma<T>(&mut self, at: usize, work: impl FnOnce(&mut Rma, &mut Channel<'_>) -> T) -> T {
        let (mut channel, protocols) = self.nodes[at].engine.split();
        work(&mut protocols.rma, &mut channel)
    }
}

impl Scene {
    fn new(seed: u64, random: &mut fastrand::Rng) -> Scene {
        let device =
            if seed.is_multiple_of(4) { Device::without_rc(seed) } else { Device::with_rc(2) };
        Scene::of(World::with_devices(seed, Faults::random(random), CALLERS + 1, device))
    }

    fn of(mut world: World) -> Scene {
        let words = vec![0_u64; 1 + CALLERS * PART / 8];
        let memory = Arc::new(Exposed::of_vector(Erased::new(words)));
        let (name, shape) =
            world.rma(0, |rma, _| rma.expose(memory.clone(), Rights::ALL, u64::MAX)).unwrap();
        let attachments = std::array::from_fn(|caller| {
            world.rma(caller + 1, |rma, _| rma.attach(Target::Rank(Rank(0)), name, shape)).unwrap()
        });
        Scene { world, memory, name, attachments }
    }

    fn start(
        &mut self,
        caller: usize,
        offset: usize,
        action: Action,
        mut bytes: Vec<u8>,
    ) -> Running {
        let order =
            Order { attachment: self.attachments[caller], offset, action, is_confirmed: false };
        // SAFETY: each test collects an operation before it uses or drops the vector.
        let buffer = unsafe { Buffer::borrowed(NonNull::from(&mut bytes[..])) };
        let mut own = Bytes { buffer, owner: Erased::default() };
        let id = self.world.rma(caller + 1, |rma, channel| rma.start(channel, order, &mut own));
        Running { caller, id: id.unwrap(), bytes }
    }

    fn finish(&mut self, Running { caller, id, bytes }: Running) -> (Result<u64>, Vec<u8>) {
        self.world.run_until(|world| world.rma(caller + 1, |rma, _| rma.has_ended(id)));
        (
            self.world.rma(caller + 1, |rma, channel| rma.collect(channel, id, Error::Cancelled)).0,
            bytes,
        )
    }

    fn flush(&mut self, caller: usize) -> Result<()> {
        let (attachment, mut outcome) = (self.attachments[caller], None);
        self.world.run_until(|world| {
            outcome = world.rma(caller + 1, |rma, channel| rma.flush(channel, attachment));
            outcome.is_some()
        });
        outcome.unwrap()
    }

    fn contents(&self) -> Vec<u8> {
        // SAFETY: the simulation has one thread, and stands still.
        unsafe { self.memory.bytes.as_ref() }.to_vec()
    }
}

/// An offset in a caller's part, and a length.
fn stretch(caller: usize, random: &mut fastrand::Rng) -> (usize, usize) {
    let most = [9, 9, 100, 20_000, PART][random.usize(..5)];
    let len = random.usize(..=most);
    (8 + caller * PART + random.usize(..=PART - len), len)
}

#[test]
fn each_is_done_exactly_once_and_is_there_after_a_flush() {
    let expected = [Counter::RdmaBytes, Counter::RdmaFallbacks, Counter::AccessesServed];
    let seen = expected.map(|_| Cell::new(0));
    for_each_seed(40, |seed| {
        let random = &mut fastrand::Rng::with_seed(seed);
        let mut scene = Scene::new(seed, random);
        let (mut model, mut additions) = (scene.contents(), Vec::new());
        let update = Update::of::<u64>(Change::Apply(Op::Sum)).unwrap();
        for round in 0..20 {
            let puts = [0, 1].map(|caller| {
                let add = Action::Fetch { update, operand: 1, expected: 0 };
                (0..random.u8(..100))
                    .for_each(|_| additions.push(scene.start(caller, 0, add, Vec::new())));
                let (offset, len) = stretch(caller, random);
                model[offset..offset + len].copy_from_slice(&pattern(round, len));
                scene.start(caller, offset, Action::Put, pattern(round, len))
            });
            for put in puts {
                let (outcome, mut bytes) = scene.finish(put);
                std::hint::black_box(&mut bytes).fill(0xdd);
                outcome.unwrap();
            }
            (0..CALLERS).for_each(|caller| scene.flush(caller).unwrap());
            assert!(scene.contents()[8..] == model[8..]);
            let (offset, len) = stretch(random.usize(..CALLERS), random);
            let get = scene.start(random.usize(..CALLERS), offset, Action::Get, vec![0; len]);
            assert!(scene.finish(get) == (Ok(0), model[offset..offset + len].to_vec()));
            scene.world.idle_for(random.u64(..100 * MILLISECOND));
        }
        let mut olds = Vec::from_iter(additions.into_iter().map(|it| scene.finish(it).0.unwrap()));
        olds.sort();
        assert!(olds.iter().copied().eq(0..olds.len() as u64));
        assert_eq!(scene.contents()[..8], (olds.len() as u64).to_le_bytes());
        scene.world.close();
        seen.iter().zip(expected).for_each(|(sum, it)| sum.set(sum.get() + scene.world.count(it)));
    });
    if std::env::var("SIMULATION_SEED").is_err() {
        assert!(seen.iter().all(|sum| sum.get() > 0), "a way was never taken: {seen:?}");
    }
}

#[test]
fn a_region_that_is_revoked_under_traffic_never_changes_again() {
    for_each_seed(60, |seed| {
        let random = &mut fastrand::Rng::with_seed(seed);
        let mut scene = Scene::new(seed, random);
        let (name, revoked_at) = (scene.name, random.u64(1..15));
        let (mut running, mut frozen) = (Vec::new(), None);
        for round in 0..20 {
            for caller in 0..CALLERS {
                let (offset, len) = stretch(caller, random);
                let action = if random.bool() { Action::Put } else { Action::Get };
                running.push(scene.start(caller, offset, action, pattern(round, len)));
            }
            if random.u8(..8) == 0 {
                let Running { caller, id, .. } = running[running.len() - 1];
                _ = scene
                    .world
                    .rma(caller + 1, |rma, channel| rma.collect(channel, id, Error::Cancelled));
            }
            scene.world.idle_for(random.u64(..MILLISECOND));
            if round == revoked_at {
                scene.world.rma(0, |rma, channel| rma.revoke(channel, name));
            }
            if frozen.is_none() && scene.world.rma(0, |rma, _| rma.has_released(name)) {
                frozen = Some(scene.contents());
            }
        }
        scene.world.run_until(|world| world.rma(0, |rma, _| rma.has_released(name)));
        let frozen = frozen.unwrap_or_else(|| scene.contents());
        let is_refused =
            |error: &Error| matches!(error, Error::Access { fault: AccessFault::UnknownKey, .. });
        for operation in running {
            let error = scene.finish(operation).0.err();
            assert!(error.iter().all(|it| is_refused(it) || *it == Error::Cancelled), "{error:?}");
        }
        for caller in 0..CALLERS {
            assert!(scene.flush(caller).err().iter().all(is_refused));
            let get = scene.start(caller, 0, Action::Get, vec![0]);
            assert!(is_refused(&scene.finish(get).0.unwrap_err()));
        }
        assert_eq!(scene.world.switch.wire().cards.exposed(0, Rights::WRITE), 0);
        assert!(scene.contents() == frozen && Arc::strong_count(&scene.memory) == 1);
        scene.world.close();
    });
}

#[test]
fn a_target_evicts_a_callers_connection_only_when_that_is_idle() {
    let mut scene = Scene::of(World::with_devices(0, Faults::NONE, 3, Device::with_rc(1)));
    for is_busy in [true, false] {
        for _ in 0..40 {
            if is_busy {
                let put = scene.start(0, 8, Action::Put, vec![1; 100]);
                scene.finish(put).0.and_then(|_| scene.flush(0)).unwrap();
            }
            scene.world.idle_for(100 * MILLISECOND);
            if scene.world.at(1, Counter::RdmaBytes) > 0 {
                scene.world.connect(0, 2);
            }
        }
        assert_eq!(scene.world.count(Counter::RcEvictions), u64::from(!is_busy));
        assert_eq!(scene.world.at(2, Counter::RdmaBytes) > 0, !is_busy);
    }
}
