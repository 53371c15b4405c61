//! What goes by RDMA. These need a device with RC queue pairs.

use super::calls::{ECHO, ask, echo};
use super::one_sided::swap_regions;
use super::*;
use crate::Op;
use crate::rma::{Key, Rights};
use crate::rpc::{Bytes, Call, Listener, PeerEvent, Procedure};

over! { [storm, softroce]:
    long_messages_collectives_calls_puts_and_gets_are_counted,
    a_pool_of_two_serves_eight_peers,
}
over! { [softroce]:
    a_queue_pair_that_fails_in_mid_transfer_loses_nothing,
    a_service_starts_all_rdma_and_reaches_its_clients_regions,
}

fn moved(core: &Core) -> u64 {
    core.counters().get(Counter::RdmaBytes)
}

/// Both ranks of a pair send at once.
fn exchange(core: &mut Core, seed: u64, len: usize) -> Result<()> {
    let send = core.isend(other(core), Tag(0), Buffer::from(pattern(seed, len)));
    expect(core, other(core), 0, seed, len)?;
    core.wait(send).result.map(drop)
}

/// Exchanges until both directions have gone by RDMA.
fn connect(core: &mut Core) -> Result<()> {
    loop {
        let before = moved(core);
        exchange(core, 0, 70_000)?;
        let mut least = [moved(core) - before];
        core.allreduce(&mut least, Op::Min)?;
        if least == [140_000] {
            return Ok(());
        }
    }
}

fn long_messages_collectives_calls_puts_and_gets_are_counted(over: Over) {
    const LEN: usize = 256 << 10;
    over.job(2, |core| {
        core.register(ECHO, echo)?;
        connect(core)?;
        let counts = [Counter::RcConnections, Counter::RcFailures, Counter::AccessesServed];
        let [connections, failures, _] = counts.map(|it| core.counters().get(it));
        let region = core.expose(vec![0_u8; LEN], Rights::ALL)?;
        let ((_region, remote), peer) = (swap_regions(core, region)?, core.peer(other(core))?);
        let mut counted = |what: &str, work: &mut dyn FnMut(&mut Core) -> Result<()>| {
            let before = moved(core);
            meet(core).and_then(|()| work(core)).and_then(|()| meet(core))?;
            assert!(moved(core) - before >= LEN as u64 - 1, "{what}");
            meet(core)
        };
        counted("a blocking send", &mut |core| match is_first(core) {
            true => core.send(Rank(1), Tag(0), &pattern(1, LEN)),
            false => expect(core, Rank(0), 0, 1, LEN),
        })?;
        counted("an allreduce", &mut |core| {
            let mut values = Vec::from_iter(0..LEN as u64 / 4);
            core.allreduce(&mut values, Op::Sum)?;
            assert!(values.into_iter().eq((0..LEN as u64 / 4).map(|it| 2 * it)));
            Ok(())
        })?;
        counted("a call", &mut |core| {
            assert!(ask(core, peer, ECHO, &pattern(2, LEN))? == pattern(2, LEN));
            core.send(other(core), Tag(5), &[])?;
            while core.try_probe(other(core), Tag(5))?.is_none() {
                core.idle()?;
            }
            core.recv(other(core), Tag(5), &mut []).map(drop)
        })?;
        counted("a put", &mut |core| {
            remote.put(core, 0, &pattern(3, LEN)).and(remote.flush(core))
        })?;
        counted("a get", &mut |core| {
            assert!(remote.iget(core, 0, vec![0; LEN]).wait(core)? == pattern(3, LEN));
            Ok(())
        })?;
        assert_eq!(counts.map(|it| core.counters().get(it)), [connections, failures, 0]);
        meet(core)
    });
}

fn a_pool_of_two_serves_eight_peers(over: Over) {
    let job = over.try_job(Config::default().cores(9).rc_queue_pairs(2), |core, _| {
        let mut enough = [0];
        for round in 0.. {
            let peers = Vec::from_iter(if is_first(core) { 1..9 } else { 0..1 }.map(Rank));
            let send = |&to: &Rank| core.isend(to, Tag(0), Buffer::from(pattern(round, 70_000)));
            let sends = Vec::from_iter(peers.iter().map(send));
            peers.iter().try_for_each(|&from| expect(core, from, 0, round, 70_000))?;
            sends.into_iter().try_for_each(|send| core.wait(send).result.map(drop))?;
            assert!(core.counters().get(Counter::RcQueuePairs) <= 2);
            enough[0] = u8::from(moved(core) >= 4 * 70_000);
            core.broadcast(&mut enough, Rank(0))?;
            if enough == [1] {
                break;
            }
        }
        Ok(())
    });
    job.unwrap();
}

#[cfg(feature = "verbs")]
fn a_queue_pair_that_fails_in_mid_transfer_loses_nothing(over: Over) {
    const LEN: usize = 3 << 20;
    let job = over.try_job(Config::default().cores(2), |core, mischief| {
        connect(core)?;
        if is_first(core) {
            core.send(Rank(1), Tag(1), &pattern(1, LEN))?;
        } else {
            // Pieces are read through the staging area, which takes many polls.
            let (before, pieces) =
                (moved(core), vec![Buffer::zeroed(9)?, Buffer::zeroed(LEN - 9)?]);
            let receive = core.irecv(Rank(0), Tag(1), pieces);
            while moved(core) == before {
                core.poll();
            }
            let fallbacks = core.counters().get(Counter::RdmaFallbacks);
            mischief.inject_rc_failure();
            let pieces = core.wait(receive).into_result()?.1;
            assert!([&*pieces[0], &*pieces[1]].concat() == pattern(1, LEN));
            assert_eq!(core.counters().get(Counter::RdmaFallbacks), fallbacks + 1);
        }
        connect(core)
    });
    job.unwrap();
}

#[cfg(feature = "verbs")]
fn a_service_starts_all_rdma_and_reaches_its_clients_regions(over: Over) {
    const OFFER: Procedure = Procedure::new(7, 1, 1);
    let open =
        move || Core::open(Config::default().fabric(over.fabric().name()).pin(false)).unwrap();
    let listener = Listener::bind("127.0.0.1:0", "key").unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let (mut core, (offer, offers), (tell, events)) = (open(), channel(), channel());
            core.register(ECHO, echo).unwrap();
            core.register(OFFER, move |key: Bytes, call: Call| {
                offer.send((call.peer(), Key::from_bytes(&key).unwrap(), call.defer().0)).unwrap()
            })
            .unwrap();
            core.on_peer(move |event, _| tell.send(event).unwrap());
            core.serve(&listener).unwrap();
            while !matches!(events.try_recv(), Ok(PeerEvent::Left { .. })) {
                core.idle().unwrap();
                let Ok((client, key, call)) = offers.try_recv() else { continue };
                let (remote, before) = (core.attach::<u8>(client, key).unwrap(), moved(&core));
                assert!(
                    remote.iget(&mut core, 0, vec![0; LARGE]).wait(&mut core).unwrap()
                        == pattern(2, LARGE)
                );
                remote.put(&mut core, 0, &pattern(3, LARGE)).and(remote.flush(&mut core)).unwrap();
                assert_eq!(moved(&core) - before, 2 * LARGE as u64);
                let own = core.expose(pattern(4, LARGE), Rights::READ).unwrap();
                core.with_context(|context| context.reply(call, &own.key().to_bytes()));
                std::mem::forget(own);
            }
        });
        let mut core = open();
        let service = core.connect(listener.address(), "key").unwrap();
        loop {
            let before = moved(&core);
            assert!(
                ask(&mut core, service, ECHO, &pattern(1, LARGE)).unwrap() == pattern(1, LARGE)
            );
            if moved(&core) - before >= 2 * LARGE as u64 - 1 {
                break;
            }
        }
        let region = core.expose(pattern(2, LARGE), Rights::READ | Rights::WRITE).unwrap();
        let key = ask(&mut core, service, OFFER, &region.key().to_bytes()).unwrap();
        assert!(region.into_vec(&mut core).unwrap() == pattern(3, LARGE));
        let remote = core.attach::<u8>(service, Key::from_bytes(&key).unwrap()).unwrap();
        let before = moved(&core);
        assert!(
            remote.iget(&mut core, 0, vec![0; LARGE]).wait(&mut core).unwrap() == pattern(4, LARGE)
        );
        assert_eq!(moved(&core), before);
    });
}
