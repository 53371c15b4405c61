//! Cores that sleep, by themselves or in the program's own loop.

use rustix::event::{PollFd, PollFlags};

use super::*;
use crate::Op;

over! { [shm, udp, verbs]:
    all_that_waits_for_room_or_a_deadline_goes_on_while_asleep,
    the_descriptor_fits_a_loop_of_the_programs_own,
}
over! { [shm, slow_udp, verbs]:
    messages_at_random_gaps_lose_no_wake_up,
}
over! { [udp, verbs]: a_sleeping_core_sends_again_what_was_lost }
over! { [loopback]: a_closing_core_wakes_only_to_repeat_its_close }

/// No check on peers comes to the rescue of a lost wake-up.
fn sleepy(cores: u32) -> Config {
    Config::default().cores(cores).idle("sleep").peer_timeout(Duration::from_secs(100_000))
}

fn messages_at_random_gaps_lose_no_wake_up(over: Over) {
    let count = if matches!(over, Over::Shm | Over::Udp | Over::Xdp) { 50_000 } else { 2000 };
    let program = move |core: &mut Core, _: &Mischief| {
        let mut random = fastrand::Rng::with_seed(core.rank().0.into());
        for number in 0..2 * count {
            if number % 2 == u64::from(core.rank().0) {
                // Around the moment at which the other falls asleep.
                let (start, gap) = (Instant::now(), Duration::from_nanos(random.u64(..60_000)));
                while start.elapsed() < gap {}
                core.send(other(core), Tag(number), &[])?;
            } else {
                core.recv(other(core), Tag(number), &mut [])?;
            }
        }
        assert!(core.counters().get(Counter::Sleeps) > count / 100);
        Ok(())
    };
    over.try_job(sleepy(2), program).unwrap();
}

fn all_that_waits_for_room_or_a_deadline_goes_on_while_asleep(over: Over) {
    let program = |core: &mut Core, _: &Mischief| {
        let late = core.with_timeout(A_WHILE, |core| core.recv(Source::Any, Tag(1), &mut []));
        assert_eq!(late, Err(Error::TimedOut));
        // More rings than are always polled, and more bytes than fit in one.
        for len in [1, LARGE] {
            std::thread::sleep(Duration::from_millis(5) * core.rank().0);
            let (mut blocks, mut sum) = (vec![core.rank().0; 6], vec![1_u32; len]);
            core.world().alltoall().run_in_place(core, &mut blocks)?;
            core.allreduce(&mut sum, Op::Sum)?;
            assert!(blocks == [0, 1, 2, 3, 4, 5] && sum == vec![6; len]);
        }
        core.send(other(core), Tag(2), &[])?;
        core.flush()?;
        core.barrier()
    };
    over.try_job(sleepy(6), program).unwrap();
}

fn the_descriptor_fits_a_loop_of_the_programs_own(over: Over) {
    let program = |core: &mut Core, _: &Mischief| {
        for (tag, gap) in (0..).map(Tag).zip([0, 1, 30, 0, 10, 20]) {
            if is_first(core) {
                std::thread::sleep(Duration::from_millis(gap));
                core.send(Rank(1), tag, &[1; 20_000])?;
                continue;
            }
            let request = core.irecv_alloc(Rank(0), tag);
            while !core.test(&request) {
                if core.arm()? {
                    // The progress thread may get there first.
                    std::thread::sleep(Duration::from_millis(25) * (tag.0 as u32 % 2));
                    let _ = rustix::event::poll(
                        &mut [PollFd::new(&core.descriptor()?, PollFlags::IN)],
                        None,
                    );
                }
            }
            assert_eq!(core.wait(request).result?.len, 20_000);
        }
        Ok(())
    };
    over.try_job(sleepy(2), program).unwrap();
}

fn a_sleeping_core_sends_again_what_was_lost(over: Over) {
    let program = |core: &mut Core, mischief: &Mischief| {
        meet(core)?;
        mischief.drop_next(if is_first(core) { 5 } else { 0 });
        meet(core)?;
        meet(core)?;
        assert!(mischief.has_dropped_all());
        Ok(())
    };
    over.try_job(sleepy(2), program).unwrap();
}

fn a_closing_core_wakes_only_to_repeat_its_close(over: Over) {
    let job = over.with_seats(sleepy(2).pin(false), |mut seats, _| {
        let (mut core, mut other) = (seats.remove(0).open()?, seats.remove(0).open()?);
        core.ping(Rank(1))?;
        other.ping(Rank(0))?;
        other.flush()?;
        let counters = core.counters().clone();
        core.ping(Rank(1))?;
        other.crash();
        let before = counters.get(Counter::Sleeps);
        core.close()?;
        assert!((1..100).contains(&(counters.get(Counter::Sleeps) - before)));
        Ok(())
    });
    job.unwrap();
}

#[test]
fn a_callback_that_is_due_keeps_the_program_from_sleeping() {
    let mut core = Core::open(sleepy(1)).unwrap();
    let gone = crate::rpc::PeerId { slot: 9, serial: 0 };
    while !core.arm().unwrap() {}
    core.with_context(|context| {
        context.call(gone, crate::rpc::Procedure::PING, Buffer::default(), None, |_, _| {})
    });
    assert_eq!([core.arm(), core.arm()], [Ok(false), Ok(false)]);
}

#[test]
fn a_core_that_never_sleeps_has_no_descriptor() {
    let mut core = Core::open(Config::default().pin(false)).unwrap();
    assert!(
        core.descriptor().unwrap_err().to_string().starts_with("SPINWIRE_IDLE: must be `sleep`")
    );
    assert!(core.arm().is_err());
}
