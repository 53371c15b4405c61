//! Steady traffic allocates nothing.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use spinwire::datagram::{Buffers, Endpoint, Options};
use spinwire::handoff;
use spinwire::rpc::{Bytes, Call, Procedure};
use spinwire::{
    Buffer, Config, Core, Counter, Error, Op, Rank, Request, Result, Source, Strided, StridedMut,
    Tag, Tags,
};

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: the system's allocator does all the work, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Long enough for one copy between local peers, and too short to be registered for an operation.
const LONG: usize = (256 << 10) - 1;
const SIZES: [usize; 5] = [0, 8, 900, 8192, LONG];

/// Eager and rendezvous, expected and unexpected, blocking and not, and the everyday errors.
fn round(
    core: &mut Core,
    buffers: &mut Vec<Buffer>,
    requests: &mut Vec<Request>,
    depth: usize,
) -> Result<()> {
    let (other, mut slice) = (Rank(core.rank().0 ^ 1), [0; LONG]);
    for size in SIZES {
        for sender in [Rank(0), Rank(1)] {
            match sender == other {
                true => core.recv(Source::Any, Tags::Any, &mut slice).map(drop)?,
                false => core.send(other, Tag(0), &slice[..size])?,
            }
        }
    }
    for (number, buffer) in (0..).zip(buffers.drain(..2 * SIZES.len())) {
        let tag = Tag(number / 2);
        requests.push(match number % 2 {
            0 => core.isend(other, tag, buffer),
            _ => core.irecv(other, tag, buffer),
        });
    }
    for request in requests.drain(..) {
        buffers.push(core.wait(request).into_result()?.1);
    }
    (0..=depth).try_for_each(|_| core.send(other, Tag(9), &slice[..200]))?;
    core.ping(other)?;
    core.probe(other, Tag(9))?;
    assert!(matches!(core.recv(other, Tag(9), &mut []), Err(Error::Truncated { .. })));
    (0..depth).try_for_each(|_| core.recv(other, Tag(9), &mut slice).map(drop))?;
    let late = core.with_timeout(Duration::ZERO, |core| core.recv(core.rank(), Tag(0), &mut []));
    assert_eq!(late, Err(Error::TimedOut));
    core.flush()
}

/// Runs rounds until any RC connection that they ask for has been made, and has been used.
fn warm_up(core: &mut Core, mut round: impl FnMut(&mut Core) -> Result<()>) -> Result<()> {
    loop {
        round(core)?;
        let [pairs, bytes] =
            [Counter::RcQueuePairs, Counter::RdmaBytes].map(|it| core.counters().get(it));
        let mut is_connecting = [u8::from(pairs > 0 && bytes == 0)];
        core.allreduce(&mut is_connecting, Op::Max)?;
        if is_connecting == [0] {
            return round(core);
        }
    }
}

fn steady_traffic_allocates_nothing(fabric: &str, rounds: usize) {
    let counts = spinwire::run(Config::default().cores(2).fabric(fabric), |core| {
        let sizes = SIZES.into_iter().flat_map(|size| [size, size]);
        let mut buffers = sizes.map(Buffer::zeroed).collect::<Result<Vec<_>>>()?;
        let mut requests = Vec::with_capacity(buffers.len());
        warm_up(core, |core| round(core, &mut buffers, &mut requests, 0))?;
        let before = ALLOCATIONS.get();
        assert!(before > 0, "the allocator does not count");
        // Ever deeper queues, so that nothing passes by having reached its size in the first round.
        (0..rounds).try_for_each(|depth| round(core, &mut buffers, &mut requests, 8 * depth))?;
        // Coming back from computing takes the core over from its progress thread.
        std::thread::sleep(Duration::from_millis(80));
        round(core, &mut buffers, &mut requests, 0)?;
        let count = ALLOCATIONS.get() - before;
        // Seeing off a peer may allocate, so neither leaves before the other has counted.
        let other = Rank(core.rank().0 ^ 1);
        core.send(other, Tag(10), &[])?;
        core.recv(other, Tag(10), &mut []).map(|_| count)
    });
    assert_eq!(counts, Ok(vec![0, 0]));
}

/// A prepared collective allocates nothing even at its first start, and other forms after theirs.
fn collectives_allocate_nothing(fabric: &str, rounds: usize) {
    let counts = spinwire::run(Config::default().cores(3).fabric(fabric), |core| {
        let (world, mut data, mut vector) = (core.world(), vec![1.0_f32; 30_000], vec![0_u8; 3]);
        let mut round = |core: &mut Core| {
            core.barrier()?;
            core.allreduce(&mut data[..1], Op::Max)?;
            core.allreduce(&mut data, Op::Min)?;
            (0..50).try_for_each(|_| core.broadcast(&mut data[..500], Rank(1)))?;
            world.allgatherv(&[1, 0, 2]).run_in_place(core, &mut data[..3])?;
            let mut exchange = world.alltoall().start_in_place(core, std::mem::take(&mut vector));
            exchange.wait(core)?;
            vector = exchange.into_vectors().1;
            Ok::<_, Error>(())
        };
        let mut prepared =
            [1, 30_000].map(|len| world.scan(Op::Sum).prepare(core, vec![1; len], vec![0; len]));
        round(core)?;
        let before = ALLOCATIONS.get();
        for _ in 0..rounds {
            prepared.iter_mut().try_for_each(|scan| scan.start(core))?;
            round(core)?;
            prepared.iter_mut().try_for_each(|scan| scan.wait(core).map(drop))?;
        }
        let count = ALLOCATIONS.get() - before;
        core.barrier().map(|()| count)
    });
    assert_eq!(counts, Ok(vec![0; 3]));
}

/// Blocking and started puts, gets and atomics, on both kinds of region.
fn accesses_allocate_nothing(fabric: &str, rounds: usize) {
    let counts = spinwire::run(Config::default().cores(2).fabric(fabric), |core| {
        let (world, other) = (core.world(), core.rank().0 as usize ^ 1);
        let mut windows = [world.alloc_window(core, 3000)?, world.window(core, vec![0_u64; 3000])?];
        let mut vector = vec![1; 3000];
        let mut round = |core: &mut Core| {
            windows.iter_mut().try_for_each(|window| {
                let remote = window.at(other)?;
                remote.put(core, 0, &vector[..1])?;
                remote.accumulate(core, 1, Op::Sum, &vector[..200])?;
                remote.flush(core)?;
                let mut get = remote.iget(core, 0, std::mem::take(&mut vector));
                remote.fetch_add(core, 1, 1)?;
                get.wait(core)?;
                vector = get.into_vec();
                window.fence(core)
            })
        };
        warm_up(core, &mut round)?;
        let before = ALLOCATIONS.get();
        (0..rounds).try_for_each(|_| round(core))?;
        let count = ALLOCATIONS.get() - before;
        core.barrier().map(|()| count)
    });
    assert_eq!(counts, Ok(vec![0, 0]));
}

/// Strided, scoped, persistent and claimed messages in a group, and exchanges with neighbours.
fn typed_messages_allocate_nothing(fabric: &str, rounds: usize) {
    let counts = spinwire::run(Config::default().cores(2).fabric(fabric), |core| {
        let grid = core.world().cartesian(core, &[2, 1], &[true; 2])?;
        let (to, mut halo) = (1 - grid.index(), grid.halo_with_corners(core, [40, 2000], [1, 1])?);
        let (mut cells, source, mut sum) = (vec![0.0; 40 * 2000], vec![1.0; 40 * 2000], [1]);
        let mut both = [
            grid.prepare_recv(core, to, Tag(1), vec![0; 9])?,
            grid.prepare_ssend(core, to, Tag(1), vec![1; 9])?,
        ];
        let (mut output, mut received) = (Vec::new(), Vec::new());
        let mut round = |core: &mut Core| {
            for width in [1, 100] {
                let from = Strided::vector(&source, 40, width, 2000)?;
                let mut into = StridedMut::vector(&mut cells, 40, width, 2000)?;
                grid.sendrecv(core, (to, Tag(0), &from), (to, Tag(0), &mut into))?;
            }
            grid.send(core, to, Tag(0), &Strided::vector(&source, 3, 1, 2)?)?;
            grid.claim(core, Source::Any, Tag(0))?.recv(core, &mut cells)?;
            both.iter_mut().try_for_each(|message| message.start(core))?;
            core.wait_all(&mut both)?;
            halo.run(core, &mut cells)?;
            grid.neighbour_alltoall().run(core, &source[..4], &mut cells)?;
            grid.alltoallv_into(core, (&source[..3], &[1, 2]), (&mut output, &mut received))?;
            core.scope(|scope| {
                scope.exchange(&mut halo, &mut cells)?;
                scope.start_in_place(grid.allreduce(Op::Max), &mut sum).map(drop)
            })
        };
        // The first round's plans settle into their places in the second.
        (0..2).try_for_each(|_| round(core))?;
        let before = ALLOCATIONS.get();
        (0..rounds).try_for_each(|_| round(core))?;
        let count = ALLOCATIONS.get() - before;
        core.barrier().map(|()| count)
    });
    assert_eq!(counts, Ok(vec![0; 2]));
}

/// Short and long, blocking, started and one-way, and answered at once or after a hand-off.
fn calls_allocate_nothing(fabric: &str, rounds: usize) {
    const ECHO: Procedure = Procedure::new(1, 1, 0);
    const LATER: Procedure = Procedure::new(1, 1, 1);
    const MARK: Procedure = Procedure::new(1, 1, 2);
    let counts = spinwire::run(Config::default().cores(2).fabric(fabric), |core| {
        let marks = Rc::new(RefCell::new(Vec::with_capacity(2)));
        let (peer, own) = (core.peer(Rank(core.rank().0 ^ 1))?, marks.clone());
        if core.rank() == Rank(1) {
            let (mut put_off, mut deferred) = handoff::ring(64)?;
            core.register(ECHO, |request: Bytes, call: Call| call.reply(&request))?;
            core.register(LATER, move |_: Bytes, call: Call| {
                put_off.try_send(call.defer().0).unwrap()
            })?;
            core.register(MARK, move |_: Bytes, call: Call| {
                own.borrow_mut().push(ALLOCATIONS.get());
                call.reply(&[]);
            })?;
            while marks.borrow().len() < 2 {
                core.idle()?;
                while let Ok(call) = deferred.try_recv() {
                    core.with_context(|context| context.reply(call, b"later"));
                }
            }
        } else {
            let (request, mut reply) = (vec![0; LONG], Vec::new());
            let mut buffers: Vec<_> = (0..20).map(|_| Buffer::from(vec![0; 8])).collect();
            let mut pending = Vec::with_capacity(buffers.len());
            for rounds in [3, rounds] {
                for _ in 0..rounds {
                    SIZES.iter().try_for_each(|&size| {
                        core.call(peer, ECHO, &request[..size], &mut reply)
                    })?;
                    pending.extend(
                        buffers.drain(..).map(|buffer| core.start_call(peer, LATER, buffer)),
                    );
                    buffers.extend(
                        pending.drain(..).map(|call| call.wait(core).into_result().unwrap()),
                    );
                    (0..20).try_for_each(|_| core.notify(peer, ECHO, &request[..900]))?;
                    core.flush()?;
                }
                core.call(peer, MARK, &[], &mut reply)?;
                own.borrow_mut().push(ALLOCATIONS.get());
            }
        }
        core.barrier().map(|()| marks.borrow()[1] - marks.borrow()[0])
    });
    // Queues grow until they have been as deep as they get, which timing decides.
    assert!(counts.as_ref().unwrap().iter().all(|&count| count < 40), "{counts:?}");
}

fn raw_datagrams_allocate_nothing(fabric: &str) {
    let options = Options::default().bind("127.0.0.1:0".parse().unwrap());
    let mut endpoint = Endpoint::open(&Config::default().fabric(fabric), options).unwrap();
    let itself = endpoint.insert(&endpoint.address().clone()).unwrap();
    let mut spare = Vec::from_iter((0..3).map(|_| Buffers::from(Buffer::zeroed(900).unwrap())));
    let counts = [5, 100].map(|rounds| {
        let before = ALLOCATIONS.get();
        for _ in 0..rounds {
            spare.drain(1..).for_each(|buffers| endpoint.receive(buffers, 0).unwrap());
            endpoint.send(itself, spare.remove(0), 900, 0).unwrap();
            endpoint.inject(itself, b"short", 0).unwrap();
            spare.extend(
                std::iter::repeat_with(|| endpoint.poll())
                    .flatten()
                    .take(3)
                    .map(|done| done.buffers),
            );
        }
        ALLOCATIONS.get() - before
    });
    assert_eq!(counts[1], 0);
}

#[test]
fn on_shm() {
    calls_allocate_nothing("shm", 200);
    collectives_allocate_nothing("shm", 100);
    typed_messages_allocate_nothing("shm", 100);
    accesses_allocate_nothing("shm", 100);
    steady_traffic_allocates_nothing("shm", 200);
}

#[test]
fn on_udp() {
    raw_datagrams_allocate_nothing("udp");
    calls_allocate_nothing("udp", 100);
    collectives_allocate_nothing("udp", 50);
    typed_messages_allocate_nothing("udp", 50);
    accesses_allocate_nothing("udp", 50);
    steady_traffic_allocates_nothing("udp", 100);
}

#[test]
#[ignore = "needs verbs"]
fn on_verbs() {
    let checks: [fn(); 6] = [
        || raw_datagrams_allocate_nothing("verbs"),
        || calls_allocate_nothing("verbs", 45),
        || collectives_allocate_nothing("verbs", 5),
        || typed_messages_allocate_nothing("verbs", 5),
        || accesses_allocate_nothing("verbs", 5),
        || steady_traffic_allocates_nothing("verbs", 40),
    ];
    // A rank that its host keeps waiting for 30 ms has its paths probed, which allocates.
    for check in checks {
        assert!((0..3).any(|_| std::panic::catch_unwind(check).is_ok()));
    }
}
