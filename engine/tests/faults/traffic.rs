//! Checked traffic of every kind, and a soak of it.

use std::time::{Duration, Instant};

use spinwire::rpc::{Bytes, Call, Procedure};
use spinwire::{Buffer, Core, Op, Rank, Result, Tag, Tags};

use crate::job::{Job, TIME_LIMIT, as_rank, report, resident};

crate::on! { [shm, udp, xdp, verbs]: a_soak_keeps_every_byte_and_does_not_grow }
crate::on! { [udp]: an_encrypted_soak_does_the_same }

/// Every message, call, put and collective of a round is shorter than 2 to this power.
const MOST_BITS: u32 = 20;

pub const ECHO: Procedure = Procedure::new(1, 1, 0);

pub fn serve_echo(core: &mut Core) -> Result<()> {
    core.register(ECHO, |request: Bytes, call: Call| call.reply(&request))
}

pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Rounds of messages, a call, one-sided operations and a collective, until any rank `has_had_enough`. No byte is the
/// same for another `job`. Returns the number of rounds.
pub fn mix(core: &mut Core, job: u64, mut has_had_enough: impl FnMut() -> bool) -> Result<u64> {
    serve_echo(core)?;
    let world = core.world();
    let mut cells = world.window(core, vec![0_u8; 1 << MOST_BITS])?;
    let mut counter = world.alloc_window::<u64>(core, 1)?;
    let (rank, size, mut random) = (core.rank().0, core.size(), fastrand::Rng::with_seed(job));
    for round in 1.. {
        let step = random.u32(1..size);
        let (to, from) = (Rank((rank + step) % size), Rank((rank + size - step) % size));
        let mut draw = || {
            let bits = random.u32(..MOST_BITS);
            (random.u64(..), random.usize(..1 << bits))
        };
        let (messages, call, put, sum) = ([(); 4].map(|()| draw()), draw(), draw(), draw());
        for (seed, len) in messages {
            drop(core.isend(to, Tag(seed), Buffer::from(pattern(seed ^ u64::from(rank), len))));
        }
        for (seed, len) in messages {
            let (status, bytes) = core.recv_alloc(from, Tags::Any)?;
            assert!(status.tag == Tag(seed) && *bytes == pattern(seed ^ u64::from(from.0), len));
        }
        let (peer, request, mut reply) = (core.peer(to)?, pattern(call.0, call.1), Vec::new());
        core.call(peer, ECHO, &request, &mut reply)?;
        assert!(reply == request);
        let (remote, mut got) = (cells.at(to.0 as usize)?, vec![0; put.1]);
        let written = pattern(put.0 ^ u64::from(rank), put.1);
        // In each round, each rank is the target of one other.
        assert_eq!(counter.at(to.0 as usize)?.fetch_add(core, 0, 1)?, round - 1);
        remote.put_notify(core, 0, &written, Tag(0))?;
        core.recv_alloc(from, Tag(0))?;
        // SAFETY: the notification says that the put has ended, and the next follows the allreduce.
        #[allow(unsafe_code)]
        let own = unsafe { &cells.as_ptr().as_ref()[..put.1] };
        assert!(own == pattern(put.0 ^ u64::from(from.0), put.1));
        // A get by RDMA would overtake a put that went in frames while the RC connection was being made.
        remote.flush(core)?;
        remote.get(core, 0, &mut got)?;
        assert!(got == written);
        let mut sums = vec![sum.0 >> 8; 1 + sum.1 / 8];
        sums[0] = has_had_enough().into();
        core.allreduce(&mut sums, Op::Sum)?;
        assert!(sums[1..].iter().all(|&total| total == (sum.0 >> 8) * u64::from(size)));
        if sums[0] > 0 {
            return cells.fence(core).and_then(|()| counter.fence(core)).map(|()| round);
        }
    }
    unreachable!()
}

fn a_soak_keeps_every_byte_and_does_not_grow(fabric: &str) {
    soak(fabric, Job::new(fabric, 3, ""));
}

fn an_encrypted_soak_does_the_same(fabric: &str) {
    soak(&format!("encrypted {fabric}"), Job::new(fabric, 3, "").with("ENCRYPT", true));
}

fn soak(name: &str, job: Job) {
    let seconds = std::env::var("SOAK_SECONDS").map_or(1, |seconds| seconds.parse().unwrap());
    let length = Duration::from_secs(seconds);
    as_rank(|core, _| {
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let (start, mut early) = (Instant::now(), None);
        let rounds = mix(core, 1, || {
            if start.elapsed() > length / 4 {
                early.get_or_insert_with(|| (resident(), descriptors()));
            }
            start.elapsed() > length
        })?;
        let late = (resident(), descriptors());
        let early = early.unwrap_or(late);
        report(&format!(
            "soak: {rounds} rounds; KiB and descriptors went from {early:?} to {late:?}"
        ));
        // Pools and rings are still being touched for the first time.
        assert!(late.0 < early.0 + (24 << 10) && (seconds < 60 || late.1 == early.1));
        core.barrier()
    });
    let job = job.with("FAULTS", "loss=1%,duplicate=1%,reorder=1%");
    let log = job.start().finish_within(3, length + TIME_LIMIT);
    log.lines()
        .filter(|line| line.contains("soak") || line.contains("does not answer"))
        .for_each(|line| println!("{name} {line}"));
}
