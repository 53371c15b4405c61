//! Contexts, ignore masks, immediate data and claims.

use super::*;
use crate::lowlevel::{self, Claim, Filter, Found, Header};

over! { [shm, storm, udp, verbs]:
    immediate_data_arrives_beside_every_kind_of_message,
    contexts_and_masks_select,
    a_claimed_message_goes_to_its_claim_alone,
    a_claim_that_is_dropped_frees_its_message,
}

over! { [shm]: a_claim_does_not_hide_that_its_sender_is_stalled }

fn send(
    core: &mut Core,
    (context, tag): (u32, u64),
    data: Option<u64>,
    len: usize,
) -> crate::Request {
    let header = Header { to: other(core), context, tag: Tag(tag), data };
    lowlevel::isend(core, header, pattern(tag, len).into())
}

fn filter(context: u32, tag: u64, ignore: u64) -> Filter {
    Filter { from: Source::Any, context, tag: Tag(tag), ignore }
}

fn claim(core: &mut Core, filter: Filter) -> Result<(Found, Claim)> {
    loop {
        if let Some(claimed) = lowlevel::claim(core, filter)? {
            return Ok(claimed);
        }
        core.poll();
    }
}

/// Checks a receive against `pattern(tag, len)`, and returns its immediate data.
#[track_caller]
fn finish(core: &mut Core, receive: crate::Request, tag: u64, len: usize) -> Result<Option<u64>> {
    core.wait_any_of([Some(&receive)])?;
    let data = lowlevel::data(core, &receive);
    let (status, buffer) = core.wait(receive).into_result()?;
    assert_eq!((status.tag, status.len), (Tag(tag), len));
    assert!(buffer[..len] == pattern(tag, len));
    Ok(data)
}

fn immediate_data_arrives_beside_every_kind_of_message(over: Over) {
    over.job(2, |core| {
        for (len, is_expected) in [0, 8, 990, EAGER, EAGER + 1, LARGE]
            .into_iter()
            .flat_map(|len| [(len, true), (len, false)])
        {
            for (to, data) in [
                (other(core), Some(u64::MAX - len as u64)),
                (other(core), None),
                (core.rank(), Some(0)),
            ] {
                let post =
                    |core: &mut Core| lowlevel::irecv(core, filter(1, 5, 0), vec![0; len].into());
                let posted = is_expected.then(|| post(core));
                meet(core)?;
                let header = Header { to, context: 1, tag: Tag(5), data };
                let sent = lowlevel::isend(core, header, Buffer::from(pattern(5, len)));
                meet(core)?;
                let receive = posted.unwrap_or_else(|| post(core));
                assert_eq!(finish(core, receive, 5, len)?, data);
                core.wait(sent).result?;
            }
        }
        Ok(())
    });
}

fn contexts_and_masks_select(over: Over) {
    over.job(2, |core| {
        let labels = [(9, 0x110), (0, 0x120), (9, 0x220), (9, 0x130), (u32::MAX, 0x110)];
        let sends = labels.map(|label| send(core, label, None, 40));
        meet(core)?;
        assert_eq!(lowlevel::peek(core, filter(8, 0, u64::MAX))?, None);
        for (wanted, tag) in [
            (filter(9, 0xf20, 0xf00), 0x220),
            (filter(u32::MAX, 0, u64::MAX), 0x110),
            (filter(9, 0x1ff, 0xff), 0x110),
            (filter(9, 0x1ff, 0xff), 0x130),
        ] {
            assert_eq!(lowlevel::peek(core, wanted)?.map(|found| found.status.tag), Some(Tag(tag)));
            let receive = lowlevel::irecv(core, wanted, Buffer::zeroed(40)?);
            finish(core, receive, tag, 40)?;
        }
        assert_eq!(core.recv_alloc(Source::Any, Tags::Any)?.0.tag, Tag(0x120));
        sends.into_iter().try_for_each(|send| core.wait(send).result.map(drop))
    });
}

fn a_claimed_message_goes_to_its_claim_alone(over: Over) {
    over.job(2, |core| {
        for len in [8, LARGE] {
            let sends =
                [(1, len), (2, len + 1)].map(|(data, len)| send(core, (3, 7), Some(data), len));
            let (found, claimed) = claim(core, filter(3, 7, 0))?;
            assert_eq!(
                (found.status.rank, found.status.len, found.data),
                (other(core), len, Some(1))
            );
            let second = lowlevel::irecv(core, filter(3, 7, 0), Buffer::zeroed(len + 1)?);
            assert_eq!(finish(core, second, 7, len + 1)?, Some(2));
            let first = lowlevel::irecv_claimed(core, claimed, Buffer::zeroed(len)?);
            assert_eq!(finish(core, first, 7, len)?, Some(1));
            sends.into_iter().try_for_each(|send| core.wait(send).result.map(drop))?;
        }
        let own = send(core, (3, 8), None, 8);
        let (claimed, mut stranger) =
            (claim(core, filter(3, 8, 0))?.1, Core::open(Config::default().pin(false))?);
        let misplaced = lowlevel::irecv_claimed(&mut stranger, claimed, Buffer::zeroed(8)?);
        assert!(matches!(stranger.wait(misplaced).result, Err(Error::InvalidArgument { .. })));
        core.wait(own).result.and_then(|_| meet(core))
    });
}

fn a_claim_that_is_dropped_frees_its_message(over: Over) {
    over.job(2, |core| {
        if is_first(core) {
            // Together they need more than the credit, which has to come back.
            for _ in 0..200 {
                let sent = send(core, (3, 0), None, EAGER);
                core.wait(sent).result?;
                meet(core)?;
            }
            assert_eq!(core.counters().get(Counter::CreditShortfalls), 0);
            let long = send(core, (3, 0), None, LARGE);
            assert!(matches!(core.wait(long).result, Err(Error::Aborted { .. })));
        } else {
            for _ in 0..200 {
                drop(claim(core, filter(3, 0, 0))?);
                meet(core)?;
            }
            drop(claim(core, filter(3, 0, 0))?);
        }
        meet(core)
    });
}

fn a_claim_does_not_hide_that_its_sender_is_stalled(over: Over) {
    over.job(2, |core| {
        if is_first(core) {
            let bytes = crate::SharedBuffer::from(vec![0; LARGE]);
            let sends = Vec::from_iter(
                (0..=16_384).map(|tag| core.isend(Rank(1), Tag(tag), bytes.clone())),
            );
            core.barrier()?;
            sends.into_iter().rev().for_each(|send| _ = core.cancel(send));
        } else {
            let _claimed = claim(core, filter(0, 0, 0))?;
            assert_eq!(
                core.recv(Rank(0), Tag(16_384), &mut []),
                Err(Error::Stalled { rank: Rank(0) })
            );
            core.barrier()?;
        }
        core.barrier()
    });
}
