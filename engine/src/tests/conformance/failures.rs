//! Peers that close, fail or give up.

use super::*;

over! { [shm, storm, udp, verbs]:
    what_arrived_stays_receivable_after_its_sender_has_closed,
    a_failed_rank_is_lost_and_the_others_go_on,
    a_rank_that_fails_before_any_contact_is_lost_too,
    unmatched_rts_of_a_lost_rank_fail_any_source_only_once,
    a_wait_for_any_source_ends_when_nobody_is_left,
    sends_that_nobody_receives_do_not_keep_two_cores_from_closing,
    closing_in_time_reports_what_was_not_delivered,
    a_send_cancelled_midway_aborts_its_receive,
    a_receive_cancelled_midway_aborts_its_send,
}
over! { [storm, udp, verbs]: a_peer_that_falls_silent_is_lost }

const LEFT: Error = Error::PeerLeft { rank: Rank(0) };

fn what_arrived_stays_receivable_after_its_sender_has_closed(over: Over) {
    over.job(2, |core| {
        if is_first(core) {
            return (0..100).try_for_each(|n| core.send(Rank(1), Tag(1), &pattern(n, 1000)));
        }
        assert_eq!(core.recv(Rank(0), Tag(2), &mut []), Err(LEFT));
        (0..100).try_for_each(|n| expect(core, Rank(0), 1, n, 1000))?;
        assert_eq!(core.probe(Rank(0), Tags::Any), Err(LEFT));
        assert_eq!(core.send(Rank(0), Tag(1), &[]), Err(LEFT));
        assert_eq!(core.ping(Rank(0)), Err(LEFT));
        Ok(())
    });
}

fn a_failed_rank_is_lost_and_the_others_go_on(over: Over) {
    let job = over.try_job(Config::default().cores(3), |core, _| {
        if core.rank() == Rank(2) {
            (0..2).try_for_each(|rank| core.recv(Rank(rank), Tag(0), &mut []).map(drop))?;
            core.send(Rank(0), Tag(1), &pattern(1, 10))?;
            return Err(Error::Cancelled);
        }
        let is_loss = |error: Error| matches!(error, Error::PeerLost { rank: Rank(2), .. });
        core.send(Rank(2), Tag(0), &[]).unwrap();
        assert!(is_loss(core.recv(Rank(2), Tag(2), &mut []).unwrap_err()));
        assert!(is_loss(core.recv(Source::Any, Tag(2), &mut []).unwrap_err()));
        assert!(is_loss(core.send(Rank(2), Tag(2), &[]).unwrap_err()));
        meet(core).unwrap();
        core.send(other(core), Tag(2), &[]).unwrap();
        assert_eq!(core.recv(Source::Any, Tag(2), &mut []).unwrap().rank, other(core));
        if is_first(core) {
            expect(core, Rank(2), 1, 1, 10).unwrap();
        }
        Ok(())
    });
    assert_eq!(job, Err(Error::Cancelled));
}

fn a_rank_that_fails_before_any_contact_is_lost_too(over: Over) {
    let job = over.try_job(Config::default().cores(3), |core, _| match core.rank().0 {
        0 => {
            let error = core.recv(Source::Any, Tag(0), &mut []).unwrap_err();
            assert!(matches!(error, Error::PeerLost { rank: Rank(2), .. }), "{error}");
            core.send(Rank(1), Tag(0), &[])
        }
        1 => core.recv(Rank(0), Tag(0), &mut []).map(drop),
        _ => Err(Error::Cancelled),
    });
    assert_eq!(job, Err(Error::Cancelled));
}

fn unmatched_rts_of_a_lost_rank_fail_any_source_only_once(over: Over) {
    let config = Config::default().cores(2).pin(false).peer_timeout(Duration::from_secs(1));
    let job = over.with_seats(config, |mut seats, _| {
        let (mut receiver, mut sender) =
            (seats.pop().unwrap().open()?, seats.pop().unwrap().open()?);
        (0..5).for_each(|tag| drop(sender.isend(Rank(1), Tag(tag), Buffer::from(vec![0; LARGE]))));
        receiver.probe(Rank(0), Tag(4))?;
        sender.crash();
        let mut receive = |from: Source| receiver.recv(from, Tags::Any, &mut []).unwrap_err();
        assert!(matches!(receive(Rank(0).into()), Error::PeerLost { .. }));
        assert!(matches!(receive(Source::Any), Error::PeerLost { .. }));
        assert_eq!(receive(Source::Any), Error::NoSender);
        Ok(())
    });
    job.unwrap();
}

fn a_wait_for_any_source_ends_when_nobody_is_left(over: Over) {
    let config = Config::default().cores(3).peer_timeout(Duration::from_secs(1));
    let job = over.try_job(config, |core, _| match core.rank().0 {
        0 => {
            expect(core, Rank(1), 0, 0, 1)?;
            assert_eq!(core.recv(Source::Any, Tags::Any, &mut []), Err(Error::NoSender));
            Ok(())
        }
        1 => core.send(Rank(0), Tag(0), &pattern(0, 1)),
        _ => Ok(()),
    });
    job.unwrap();
}

fn sends_that_nobody_receives_do_not_keep_two_cores_from_closing(over: Over) {
    let job = over.try_job(Config::default().cores(2), |core, _| {
        drop(core.isend(other(core), Tag(1), Buffer::zeroed(LARGE)?));
        meet(core)
    });
    assert!(matches!(job, Err(Error::Undelivered { .. })), "{job:?}");
}

fn closing_in_time_reports_what_was_not_delivered(over: Over) {
    let job = over.with_seats(Config::default().cores(2).pin(false), |seats, _| {
        let mut cores = seats.into_iter().map(|seat| seat.open()).collect::<Result<Vec<_>>>()?;
        let (mut receiver, mut sender) = (cores.pop().unwrap(), cores.pop().unwrap());
        drop(sender.isend(Rank(1), Tag(1), Buffer::zeroed(LARGE)?));
        receiver.probe(Rank(0), Tag(1))?;
        assert_eq!(sender.with_timeout(A_WHILE, Core::flush), Err(Error::TimedOut));
        let message = sender.close_within(A_WHILE).unwrap_err().to_string();
        assert_eq!(message, "messages to rank 1 were not delivered: the time for closing ran out");
        assert!(matches!(receiver.recv_alloc(Rank(0), Tag(2)), Err(Error::PeerLost { .. })));
        receiver.close()
    });
    job.unwrap();
}

/// Starts a long message between two cores of one thread, and cancels it at one end once it flows.
fn cancel_midway(over: Over, canceller: usize) {
    let job = over.with_seats(Config::default().cores(2).pin(false), move |seats, _| {
        let mut cores = seats.into_iter().map(|seat| seat.open()).collect::<Result<Vec<_>>>()?;
        let send = cores[0].isend(Rank(1), Tag(1), Buffer::zeroed(1 << 30)?);
        cores[1].probe(Rank(0), Tag(1))?;
        let mut requests = vec![send, cores[1].irecv(Rank(0), Tag(1), Buffer::zeroed(1 << 30)?)];
        (0..20).for_each(|pass| _ = cores[pass % 2].poll());
        assert_eq!(
            cores[canceller].cancel(requests.remove(canceller)).result,
            Err(Error::Cancelled)
        );
        let aborted = cores[1 - canceller].wait(requests.remove(0));
        assert_eq!(aborted.result, Err(Error::Aborted { rank: Rank(canceller as u32) }));
        assert_eq!(aborted.buffer.len(), 1 << 30);
        cores[0].send(Rank(1), Tag(1), &pattern(1, 10))?;
        expect(&mut cores[1], Rank(0), 1, 1, 10)?;
        cores.into_iter().try_for_each(Core::close)
    });
    job.unwrap();
}

fn a_send_cancelled_midway_aborts_its_receive(over: Over) {
    cancel_midway(over, 0);
}

fn a_receive_cancelled_midway_aborts_its_send(over: Over) {
    cancel_midway(over, 1);
}

fn a_peer_that_falls_silent_is_lost(over: Over) {
    let config = Config::default().cores(2).peer_timeout(Duration::from_secs(1));
    let job = over.try_job(config, move |core, mischief| {
        meet(core)?;
        if is_first(core) {
            core.flush()?;
            mischief.drop_next(u32::MAX);
        }
        let message = core.recv(other(core), Tag(1), &mut []).unwrap_err().to_string();
        assert!(
            message.contains("is lost: no answer for 1s (") && message.contains(" to "),
            "{message}"
        );
        assert!(
            over == Over::Storm
                || over.fabric() == FabricKind::Udp
                || message.matches("GID").count() == 2,
            "{message}"
        );
        // Its last message may have been acknowledged just before the silence, or not.
        let _ = core.flush();
        Ok(())
    });
    job.unwrap();
}
