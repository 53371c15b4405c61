//! Networks that overflow, lose in bursts, are cut, or carry forgeries.

use super::lossy::Weather;
use super::*;

over! { [shm, loopback, plain_xdp, slow_verbs]:
    seven_senders_all_get_through_a_tiny_ring,
}
over! { [loopback, plain_xdp, verbs]:
    a_peer_that_is_never_heard_is_never_reached_with_both_ends,
    forgeries_and_another_jobs_datagrams_are_counted_and_dropped,
    a_close_is_repeated_for_as_long_as_the_peer_asks,
}
over! { [loopback, plain_xdp, slow_verbs]:
    bursts_of_loss_and_a_cut_of_two_seconds_change_no_message,
}

fn seven_senders_all_get_through_a_tiny_ring(over: Over) {
    const PIECES: u64 = 16;
    const LEN: usize = (4 << 20) / PIECES as usize;
    let job = over.try_job(Config::default().cores(8), move |core, mischief| {
        let (rank, weather) =
            (core.rank().0, Weather { loss: (0.02, 1), ring: 8, ..Weather::FAIR });
        mischief.set_weather(weather, rank, Vec::new());
        if rank > 0 {
            let bytes = pattern(rank.into(), LEN);
            (0..PIECES).try_for_each(|tag| core.send(Rank(0), Tag(tag), &bytes))?;
            core.flush()?;
        } else {
            let all = (0..PIECES).flat_map(|tag| (1..8).map(move |from| (Rank(from), Tag(tag))));
            let receives: Vec<_> = all.map(|(from, tag)| core.irecv_alloc(from, tag)).collect();
            let expected: Vec<_> = (0..8).map(|from| pattern(from, LEN)).collect();
            for receive in receives {
                let (status, bytes) = core.wait(receive).into_result()?;
                assert!(*bytes == expected[status.rank.0 as usize]);
            }
        }
        let mut counts =
            [Counter::PeersLost, Counter::Retransmits].map(|it| core.counters().get(it));
        core.allreduce(&mut counts, crate::Op::Sum)?;
        assert_eq!((counts[0], counts[1] > 0), (0, !matches!(over, Over::Shm)));
        Ok(())
    });
    job.unwrap();
}

/// Both ranks of a pair send these, each with its number as its tag, and check the other's.
fn exchange(core: &mut Core, numbers: std::ops::Range<u64>) -> Result<()> {
    let len = |number| [8, 900, 5000, 30_000][number as usize % 4];
    for number in numbers.clone() {
        drop(core.isend(other(core), Tag(number), Buffer::from(pattern(number, len(number)))));
    }
    for number in numbers {
        let (status, bytes) = core.recv_alloc(other(core), Tags::Any)?;
        assert!(status.tag == Tag(number) && *bytes == pattern(number, len(number)));
    }
    core.flush()
}

fn bursts_of_loss_and_a_cut_of_two_seconds_change_no_message(over: Over) {
    let job = over.try_job(Config::default().cores(2), |core, mischief| {
        let (rank, storm) =
            (core.rank().0, Weather { loss: (0.1, 20), disorder: 0.05, ..Weather::FAIR });
        mischief.set_weather(storm, rank, Vec::new());
        exchange(core, 0..200)?;
        mischief.set_weather(Weather::CUT, rank, Vec::new());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(Duration::from_secs(2));
                mischief.set_weather(storm, rank + 2, Vec::new());
            });
            exchange(core, 200..400)
        })?;
        assert!(core.counters().get(Counter::Retransmits) > 0);
        mischief.set_weather(Weather::FAIR, rank, Vec::new());
        exchange(core, 400..440)
    });
    job.unwrap();
}

fn a_close_is_repeated_for_as_long_as_the_peer_asks(over: Over) {
    let job = over.try_job(Config::default().cores(2), |core, mischief| {
        meet(core)?;
        core.flush()?;
        if is_first(core) {
            core.recv(Rank(1), Tag(0), &mut [])?;
            core.send(Rank(1), Tag(1), &[])?;
            return core.flush();
        }
        core.send(Rank(0), Tag(0), &[])?;
        // The last acknowledgement, and more than a second of close messages.
        mischief.drop_next(100);
        core.recv(Rank(0), Tag(1), &mut []).map(drop)
    });
    job.unwrap();
}

fn a_peer_that_is_never_heard_is_never_reached_with_both_ends(over: Over) {
    let config = Config::default().cores(2).pin(false).peer_timeout(Duration::from_millis(500));
    let job = over.with_seats(config, move |mut seats, mischief| {
        mischief[1].drop_next(u32::MAX);
        let error = seats.remove(0).open()?.recv(Rank(1), Tag(0), &mut []).unwrap_err();
        assert!(matches!(error, Error::Unreachable { rank: Rank(1), .. }), "{error}");
        let ends = match over {
            Over::Udp => "UDP from 127.0.0.1 to 127.0.0.1:",
            Over::Xdp => " to 10.1.0.2:",
            _ => ":1, ",
        };
        let message = error.to_string();
        assert!(message.contains("was never reached") && message.contains(ends), "{message}");
        Ok(())
    });
    job.unwrap();
}

fn forgeries_and_another_jobs_datagrams_are_counted_and_dropped(over: Over) {
    const FORGERIES: Weather = Weather { has_forgeries: true, ..Weather::FAIR };
    let of_the_last_job = Arc::new(Mutex::new([Vec::new(), Vec::new()]));
    for _ in 0..2 {
        let kept = of_the_last_job.clone();
        let job = over.with_seats(Config::default().cores(2), move |seats, mischief| {
            let mut kept = kept.lock().unwrap();
            (0..2).for_each(|at| _ = mischief[at].set_weather(FORGERIES, 0, kept[at].clone()));
            run_seats(seats, |core| {
                exchange(core, 0..100)?;
                let [rejected, duplicates] =
                    [Counter::Rejected, Counter::Duplicates].map(|it| core.counters().get(it));
                assert!(rejected > 300 && duplicates > 0, "{rejected}, {duplicates}");
                Ok::<_, Error>(())
            })?;
            *kept = [0, 1].map(|at| mischief[at].set_weather(Weather::FAIR, 0, Vec::new()));
            Ok(())
        });
        job.unwrap();
    }
}
