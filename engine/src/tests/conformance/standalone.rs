//! Cores outside any job, whose peers are added by address.

use super::*;
use crate::lowlevel::{self, add_peer, address};
use crate::rpc::{Bytes, Call, Procedure};

over! { [shm, loopback, verbs]:
    one_end_is_enough_to_make_contact,
    both_ends_may_add_each_other_at_once,
    a_core_that_restarts_is_another_peer,
}
over! { [shm, loopback]: an_address_without_its_secret_reaches_nobody }

fn config(over: Over) -> Config {
    Config::default().fabric(over.fabric().name())
}

/// One thread has them all, so each core's progress thread answers while another core waits.
fn open<const N: usize>(over: Over) -> [Core; N] {
    [(); N].map(|()| lowlevel::open(config(over)).unwrap())
}

/// Returns the receiver's rank for the sender.
#[track_caller]
fn pass(from: &mut Core, to: Rank, at: &mut Core, len: usize) -> Rank {
    let send = from.isend(to, Tag(1), Buffer::from(pattern(3, len)));
    let received =
        at.with_timeout(Duration::from_secs(60), |at| at.recv_alloc(Source::Any, Tag(1)));
    let (status, bytes) = received.unwrap();
    assert!(*bytes == pattern(3, len) && from.wait(send).result.is_ok());
    status.rank
}

fn one_end_is_enough_to_make_contact(over: Over) {
    let [mut hub, mut first, mut second] = open(over);
    let own = address(&hub).unwrap();
    assert_eq!((hub.cpu(), add_peer(&mut hub, &own)), (None, Ok(Rank(0))));
    for (expected, spoke) in [(Rank(1), &mut first), (Rank(2), &mut second)] {
        let to_hub = add_peer(spoke, &address(&hub).unwrap()).unwrap();
        assert_eq!(
            (pass(spoke, to_hub, &mut hub, 8), spoke.fabric_to(to_hub)),
            (expected, Some(over.fabric()))
        );
        assert_eq!(pass(&mut hub, expected, spoke, LARGE), to_hub);
        assert_eq!(add_peer(&mut hub, &address(spoke).unwrap()), Ok(expected));
    }
    const ECHO: Procedure = Procedure::new(1, 1, 0);
    hub.register(ECHO, |request: Bytes, call: Call| call.reply(&request)).unwrap();
    let peer = first.peer(Rank(1)).unwrap();
    let call = first.start_call(peer, ECHO, pattern(0, 9).into());
    while !call.has_ended(&first) {
        _ = (hub.poll(), first.poll());
    }
    assert_eq!(*call.wait(&mut first).into_result().unwrap(), pattern(0, 9));
    assert!(matches!(hub.send(Rank(3), Tag(0), b""), Err(Error::InvalidRank { size: 3, .. })));
    assert_eq!((hub.size(), hub.barrier()), (1, Ok(())));
    [first, second, hub].into_iter().try_for_each(Core::close).unwrap();
}

fn both_ends_may_add_each_other_at_once(over: Over) {
    let [mut a, mut b] = open(over);
    let to_b = add_peer(&mut a, &address(&b).unwrap()).unwrap();
    let to_a = add_peer(&mut b, &address(&a).unwrap()).unwrap();
    let crossing = b.isend(to_a, Tag(2), Buffer::from(pattern(4, LARGE)));
    assert_eq!(pass(&mut a, to_b, &mut b, LARGE), to_a);
    expect(&mut a, to_b, 2, 4, LARGE).unwrap();
    b.wait(crossing).result.unwrap();
}

fn a_core_that_restarts_is_another_peer(over: Over) {
    let [mut hub] = open(over);
    for expected in [Rank(1), Rank(2)] {
        let [mut spoke] = open(over);
        let to_spoke = add_peer(&mut hub, &address(&spoke).unwrap()).unwrap();
        assert_eq!((to_spoke, pass(&mut hub, to_spoke, &mut spoke, 8)), (expected, Rank(1)));
        spoke.close().unwrap();
        assert!(matches!(hub.recv(to_spoke, Tags::Any, &mut []), Err(Error::PeerLeft { .. })));
    }
}

fn an_address_without_its_secret_reaches_nobody(over: Over) {
    let [mut victim] = open(over);
    let mut guesser =
        lowlevel::open(config(over).peer_timeout(Duration::from_millis(300))).unwrap();
    let mut guess = address(&victim).unwrap();
    guess[5] ^= 1;
    let to = add_peer(&mut guesser, &guess).unwrap();
    assert!(matches!(guesser.ping(to), Err(Error::Unreachable { .. })));
    assert!(matches!(victim.send(Rank(1), Tag(0), b""), Err(Error::InvalidRank { size: 1, .. })));
}

#[test]
fn addresses_that_cannot_be_used_are_named() {
    let ([mut core], [on_udp]) = (open(Over::Shm), open(Over::Udp));
    let mut theirs = address(&on_udp).unwrap();
    for len in 0..theirs.len() {
        assert!(matches!(add_peer(&mut core, &theirs[..len]), Err(Error::InvalidArgument { .. })));
    }
    let apart = add_peer(&mut core, &theirs).unwrap();
    assert!(core.ping(apart).unwrap_err().to_string().contains("no fabric in common"));
    theirs[0] += 1;
    let error = add_peer(&mut core, &theirs).unwrap_err().to_string();
    assert!(error.contains(&format!("this process version {}", crate::wire::VERSION)), "{error}");
    let member = Core::open(Config::default().pin(false)).unwrap();
    assert!(matches!(address(&member), Err(Error::InvalidArgument { .. })));
}
