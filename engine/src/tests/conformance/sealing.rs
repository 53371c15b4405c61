//! Sealed links, as someone sees them who can read and change the network.

use super::calls::{ECHO, ask, echo};
use super::lossy::Weather;
use super::services::bind;
use super::*;
use crate::wire::handshake::Handshake;
use crate::{Op, lowlevel};

over! { [loopback]:
    a_services_datagrams_show_no_payload_and_changed_or_replayed_ones_are_dropped,
    one_ends_wish_seals_a_service,
}
over! { [storm, udp, verbs]: a_job_is_sealed_on_request_and_uses_no_rdma }

const SECRET: &[u8] = b"the secret plans";

fn shows_payload(datagrams: &[Vec<u8>]) -> bool {
    datagrams.iter().any(|datagram| datagram.windows(SECRET.len()).any(|bytes| bytes == SECRET))
}

fn a_services_datagrams_show_no_payload_and_changed_or_replayed_ones_are_dropped(over: Over) {
    for (encrypt, is_sealed) in [("auto", true), ("false", false)] {
        // The job is only a means to start two cores whose datagrams can be seen.
        let (listener, ended) = (bind("127.0.0.1:0"), std::sync::Barrier::new(2));
        let (done, tampering) = (
            std::sync::atomic::AtomicBool::new(false),
            Weather { has_alterations: true, ..Weather::FAIR },
        );
        let capturing = Weather { has_forgeries: true, ..Weather::FAIR };
        let program = move |core: &mut Core, mischief: &Mischief| {
            use std::sync::atomic::Ordering::SeqCst;
            mischief.set_weather(
                if is_sealed { tampering } else { capturing },
                core.rank().0,
                Vec::new(),
            );
            if is_first(core) {
                core.register(ECHO, echo).and_then(|()| core.serve(&listener))?;
                while !done.load(SeqCst) {
                    core.idle()?;
                }
            } else {
                let peer = core.connect(listener.address(), "key")?;
                assert_eq!(core.is_encrypted(peer), is_sealed);
                for count in [1, 400, 20_000].repeat(10) {
                    assert!(ask(core, peer, ECHO, &SECRET.repeat(count))? == SECRET.repeat(count));
                }
                done.store(true, SeqCst);
            }
            ended.wait();
            let mut seen = mischief.set_weather(Weather::FAIR, 0, Vec::new());
            assert_eq!(shows_payload(&seen), !is_sealed);
            if is_sealed {
                // Each was altered once, and but for the last replayed once. A poll may have been cut short.
                seen.retain(|datagram| !Handshake::is_one(datagram));
                let [rejected, replays] = [Counter::Rejected, Counter::Replays]
                    .map(|it| core.counters().get(it) as usize);
                assert!(
                    seen.len() > 300
                        && replays + 20 > seen.len()
                        && rejected - replays + 20 > seen.len(),
                    "{rejected}, {replays} of {}",
                    seen.len()
                );
                let mut nonces = Vec::from_iter(seen.iter().map(|datagram| &datagram[8..14]));
                nonces.sort_unstable();
                assert!(nonces.windows(2).all(|pair| pair[0] != pair[1]));
            }
            Ok(())
        };
        over.try_job(Config::default().cores(2).encrypt(encrypt), program).unwrap();
    }
}

fn one_ends_wish_seals_a_service(over: Over) {
    let open = |encrypt| {
        Core::open(Config::default().fabric(over.fabric().name()).pin(false).encrypt(encrypt))
    };
    for ends in [["auto", "false"], ["false", "auto"], ["off", "TRUE"]] {
        let (listener, mut service) = (bind("127.0.0.1:0"), open(ends[0]).unwrap());
        service.serve(&listener).unwrap();
        let mut client = open(ends[1]).unwrap();
        let peer = client.connect(listener.address(), "key").unwrap();
        assert!(client.is_encrypted(peer), "{ends:?}");
    }
    assert!(open("ture").unwrap_err().to_string().contains("did you mean true?"));
}

fn a_job_is_sealed_on_request_and_uses_no_rdma(over: Over) {
    let program = |core: &mut Core, mischief: &Mischief| {
        mischief.set_weather(Weather { has_forgeries: true, ..Weather::FAIR }, 1, Vec::new());
        for count in [1, 400, 20_000, 20_000] {
            let (own, peer) = (SECRET.repeat(count), other(core));
            let send = core.isend(peer, Tag(0), Buffer::from(own.clone()));
            assert!(*core.recv_alloc(peer, Tag(0))?.1 == own);
            core.wait(send).result?;
            core.allreduce(&mut own.clone(), Op::Max)?;
        }
        assert!(!shows_payload(&mischief.set_weather(Weather::FAIR, 0, Vec::new())));
        assert_eq!(core.counters().get(Counter::RcConnections), 0);
        Ok(())
    };
    over.try_job(Config::default().cores(2).encrypt("true"), program).unwrap();
}

#[test]
fn cores_outside_a_job_are_sealed_whichever_has_added_the_other() {
    for both_add in [false, true] {
        let open = |encrypt| {
            lowlevel::open(Config::default().fabric("udp").pin(false).encrypt(encrypt)).unwrap()
        };
        let [mut a, mut b] = [open("true"), open("auto")];
        let to_b = lowlevel::add_peer(&mut a, &lowlevel::address(&b).unwrap()).unwrap();
        both_add.then(|| lowlevel::add_peer(&mut b, &lowlevel::address(&a).unwrap()).unwrap());
        a.send(to_b, Tag(0), SECRET).unwrap();
        let (status, message) = b.recv_alloc(Source::Any, Tag(0)).unwrap();
        b.send(status.rank, Tag(0), &message).unwrap();
        assert_eq!(&*a.recv_alloc(to_b, Tag(0)).unwrap().1, SECRET);
        let peer = b.peer(status.rank).unwrap();
        assert!(b.is_encrypted(peer));
    }
}
