//! Ranks that are killed, fall silent, or only seem to.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use spinwire::{Buffer, Core, Counter, Error, Op, Rank, Result, Source, Tag};

use crate::job::{Job, as_rank, say_ready, short_timeout};
use crate::traffic::{ECHO, mix, pattern, serve_echo};

crate::on! { [shm, udp, slow_xdp, softroce]:
    what_depends_on_a_dead_rank_fails_by_its_name_and_the_rest_go_on,
    nobody_is_lost_for_computing_or_for_a_stop_of_the_whole_job,
}

const VICTIM: Rank = Rank(2);
const LONG: usize = 300_000;

/// What ranks 0 and 1 do with the victim, again and again.
fn depend(core: &mut Core, activity: &str) -> Result<()> {
    match activity {
        "send" => core.send(VICTIM, Tag(0), &[1; 100]),
        "receive" => core.recv_alloc(VICTIM, Tag(0)).map(|(_, bytes)| assert!(*bytes == [1; 100])),
        "rendezvous" => {
            let send = core.isend(VICTIM, Tag(0), Buffer::from(pattern(1, LONG)));
            let receive = core.irecv(VICTIM, Tag(0), Buffer::zeroed(LONG)?);
            let (sent, received) = (core.wait(send), core.wait(receive));
            assert!(*sent.buffer == pattern(1, LONG) && received.buffer.len() == LONG);
            sent.result.and(received.result).map(|_| assert!(*received.buffer == *sent.buffer))
        }
        "call" => {
            let (peer, mut reply) = (core.peer(VICTIM)?, Vec::new());
            core.call(peer, ECHO, b"hello", &mut reply).map(|()| assert_eq!(reply, b"hello"))
        }
        _ => core.allreduce(&mut [1_u64; 2000], Op::Sum),
    }
}

fn oblige(core: &mut Core, activity: &str) -> Result<()> {
    match activity {
        "receive" => (0..2).try_for_each(|rank| core.send(Rank(rank), Tag(0), &[1; 100])),
        "call" => core.idle().map(drop),
        "collective" => depend(core, activity),
        _ => match core.recv_alloc(Source::Any, Tag(0))? {
            (status, bytes) if activity == "rendezvous" => core.send(status.rank, Tag(0), &bytes),
            _ => Ok(()),
        },
    }
}

fn repeat(mut work: impl FnMut() -> Result<()>) -> Result<Infallible> {
    loop {
        work()?;
    }
}

fn survive(core: &mut Core, activity: &str) -> Result<()> {
    core.ping(VICTIM)?;
    depend(core, activity)?;
    say_ready();
    let Err(error) = repeat(|| depend(core, activity));
    let is_loss = matches!(
        error,
        Error::PeerLost { rank: VICTIM, .. }
            | Error::Revoked { rank: VICTIM, is_lost: true, .. }
            | Error::Call { failure: spinwire::rpc::Failure::Disconnected, .. }
    );
    assert!(is_loss && error.to_string().contains("rank 2"), "{error}");
    let other = Rank(1 - core.rank().0);
    for len in [8, LONG] {
        let send = core.isend(other, Tag(1), Buffer::from(pattern(2, len)));
        assert!(*core.recv_alloc(other, Tag(1))?.1 == pattern(2, len));
        core.wait(send).result?;
    }
    // This core may so far only have heard of the loss from the other.
    while core.ping(VICTIM).is_ok() {}
    while let Err(error) = core.flush() {
        assert!(matches!(error, Error::Undelivered { rank: VICTIM, .. }), "{error}");
    }
    core.update_levels();
    let open = [Counter::OpenSends, Counter::OpenReceives, Counter::OpenCalls];
    assert_eq!(open.map(|level| core.counters().get(level)), [0; 3]);
    // A device is asked for a completion only now and then, and keeps its blocks until that.
    assert!(core.counters().get(Counter::PoolBlocksUsed) <= 64);
    Ok(())
}

fn what_depends_on_a_dead_rank_fails_by_its_name_and_the_rest_go_on(fabric: &str) {
    as_rank(|core, activity| {
        serve_echo(core)?;
        core.barrier()?;
        if core.rank() != VICTIM {
            return survive(core, activity);
        }
        say_ready();
        repeat(|| oblige(core, activity)).map(drop)
    });
    let mut random = fastrand::Rng::with_seed(1);
    for (at, activity) in ["send", "receive", "rendezvous", "call", "collective"].iter().enumerate()
    {
        // To a network, a stopped process is a silent host. A local peer is known to be alive.
        let signals = match fabric {
            "shm" => &[Signal::KILL][..],
            _ if crate::is_full() => &[Signal::KILL, Signal::STOP],
            _ if at == 1 => &[Signal::STOP],
            _ => &[Signal::KILL],
        };
        for &signal in signals {
            let mut job = Job::new(fabric, 3, activity).with_short_timeout().start();
            job.await_ready();
            std::thread::sleep(Duration::from_micros(random.u64(..20_000)));
            job.signal(2, signal);
            // The rest is for the survivors' own talk, on a busy or emulated machine.
            job.finish_within(2, 10 * short_timeout(fabric));
        }
    }
}

fn nobody_is_lost_for_computing_or_for_a_stop_of_the_whole_job(fabric: &str) {
    let pause = 3 * short_timeout(fabric);
    as_rank(|core, _| {
        core.barrier()?;
        if core.rank() == Rank(0) {
            core.send(Rank(1), Tag(0), &pattern(0, LONG))?;
        } else {
            std::thread::sleep(pause);
            assert!(*core.recv_alloc(Rank(0), Tag(0))?.1 == pattern(0, LONG));
        }
        say_ready();
        let start = Instant::now();
        mix(core, 0, || start.elapsed() > pause + Duration::from_millis(300)).map(drop)
    });
    let mut job = Job::new(fabric, 2, "").with_short_timeout().start();
    job.await_ready();
    std::thread::sleep(Duration::from_millis(50));
    (0..2).for_each(|rank| job.signal(rank, Signal::STOP));
    std::thread::sleep(pause);
    (0..2).for_each(|rank| job.signal(rank, Signal::CONT));
    job.finish();
}
