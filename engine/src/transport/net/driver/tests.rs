//! The real drivers by themselves, each sending to its own address.

use std::time::{Duration, Instant};

use super::*;
use crate::config::Config;
use crate::counters::Counter;

fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Runs `open` with the first RDMA port, if there is one.
fn with_parameters<T>(counters: &Counters, open: impl FnOnce(&OpenParameters<'_>) -> T) -> T {
    let settings = Config::default().parse().unwrap();
    let ports = rdma_ports(&settings.steering).unwrap_or_default();
    let port = ports.iter().find(|port| port.problem.is_none());
    open(&OpenParameters {
        rc_queue_pairs: 0,
        role: Role::PLAIN,
        port: port.map(|port| (port.device.as_str(), port.port)).ok_or_else(|| "no port".into()),
        devices: &settings.devices,
        steering: &settings.steering,
        max_datagram: 1024,
        node: None,
        is_one_stack: true,
        wants_xdp: false,
        cores: 1,
        job_id: 2,
        cpus: &crate::sys::cpu::allowed().unwrap().into(),
        counters,
    })
}

fn until(mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < Duration::from_secs(30), "it never happens");
    }
}

/// There are more of them than either queue holds.
fn lone_sends_of_every_length_arrive_and_free_their_blocks(kind: FabricKind) {
    let counters = Counters::new();
    let mut driver = with_parameters(&counters, |it| open(kind, it)).unwrap().unwrap();
    let (path, mut batch) = (driver.open_path(&driver.address()).unwrap(), Batch::new());
    let lens = 0..=driver.properties().max_datagram - HEADER;
    for len in lens.clone() {
        let datagram = pattern(len as u64, HEADER + len);
        let (block, header, body) = driver.pool().take_with_header(len).unwrap();
        header.copy_from_slice(&datagram[..HEADER]);
        body.copy_from_slice(&datagram[HEADER..]);
        until(|| driver.send(path, &block));
        driver.pool().release(block);
        batch.clear();
        until(|| driver.poll(&mut batch) > 0 && !batch.is_empty());
        let received = *batch.pop().unwrap();
        // SAFETY: the driver has not been polled since.
        assert!(unsafe { received.bytes() } == datagram && batch.is_empty(), "{len}");
        received.origin.into_iter().for_each(|origin| driver.on_received(path, origin, true));
    }
    batch.clear();
    until(|| driver.poll(&mut batch) == 0 && driver.pool().available() == driver.pool().capacity());
    let counts = [Counter::DatagramsSent, Counter::Doorbells, Counter::DatagramsReceived];
    assert_eq!(counts.map(|counter| counters.get(counter)), [lens.count() as u64; 3]);
    assert_eq!(counters.get(Counter::BadCompletions), 0);
}

#[test]
fn udp() {
    lone_sends_of_every_length_arrive_and_free_their_blocks(FabricKind::Udp);
}

#[cfg(feature = "verbs")]
#[test]
#[ignore = "needs verbs"]
fn verbs() {
    lone_sends_of_every_length_arrive_and_free_their_blocks(FabricKind::Verbs);
}

#[cfg(feature = "verbs")]
#[test]
#[ignore = "needs verbs"]
fn verbs_fails_a_raw_send_at_a_reset_and_posts_the_receive_again() {
    use raw::{Buffers, Destination, Fault, Requests};

    let (counters, config, mut requests) = (Counters::new(), Config::default(), Requests::new(0));
    let open = |it: &OpenParameters<'_>| verbs::raw::open(it.port.clone()?, it, &config);
    let mut driver = with_parameters(&counters, open).unwrap();
    driver.insert(&driver.facts().address.0).unwrap();
    let buffers = |seed| Buffers::from(crate::Buffer::from(pattern(seed, 900)));
    let (slot, receive) = requests.receives.start(buffers(0), 0);
    driver.admit(slot, &mut receive.buffers, true).unwrap();
    driver.ring_doorbell(&mut requests);
    driver.inject_failure();
    let mut done = Vec::new();
    for (context, ended) in [(1, 1), (2, 3)] {
        let (slot, send) = requests.sends.start(buffers(context), context);
        (send.peer, send.len) = (Some(Destination { index: 0, endpoint: 0 }), 900);
        driver.admit(slot, &mut send.buffers, false).unwrap();
        driver.ring_doorbell(&mut requests);
        until(|| {
            driver.poll(&mut requests);
            done.extend(requests.next_completion());
            done.len() == ended
        });
    }
    done.sort_by_key(|done| done.context);
    assert!(done.iter().map(|done| done.result).eq([Ok(()), Err(Fault::Unsent), Ok(())]));
    assert!(*done[0].buffers[0] == pattern(2, 900));
    assert_eq!(counters.get(Counter::QueuePairResets), 1);
}
