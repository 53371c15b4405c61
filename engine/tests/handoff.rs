//! Hand-off rings, between threads and to sleeping cores.

use std::sync::Arc;
use std::time::Duration;

use spinwire::handoff::{RecvError, SendError, ring};
use spinwire::{Config, Core, Counter};

#[test]
fn a_full_ring_pushes_back_and_a_closed_one_is_drained_first() {
    let (mut sender, mut receiver) = ring(3).unwrap();
    assert_eq!(receiver.try_recv(), Err(RecvError::Empty));
    let mut values = 0..5;
    assert_eq!((sender.try_send_batch(&mut values), values.next()), (Ok(3), Some(3)));
    assert_eq!(
        (sender.try_send(9), sender.try_send_batch(&mut values)),
        (Err(SendError::Full(9)), Err(SendError::Full(())))
    );
    drop(sender);
    let mut got = Vec::new();
    assert_eq!((receiver.try_recv_batch(&mut got, 2), receiver.recv()), (Ok(2), Some(2)));
    assert_eq!(
        (got, receiver.try_recv(), receiver.recv()),
        (vec![0, 1], Err(RecvError::Closed), None)
    );
    assert!(ring::<u8>(0).is_err() && ring::<u64>(usize::MAX).is_err());
}

#[test]
fn a_value_that_nobody_will_receive_comes_back_or_is_dropped() {
    let ((mut sender, receiver), value) = (ring(1).unwrap(), Arc::new(()));
    sender.send(value.clone()).unwrap();
    let leaving = std::thread::spawn(|| {
        std::thread::sleep(Duration::from_millis(20));
        drop(receiver);
    });
    assert!(sender.send(value.clone()).is_err() && sender.is_closed());
    leaving.join().unwrap();
    drop(sender);
    assert_eq!(Arc::strong_count(&value), 1);
}

/// Gaps on either side of the moment at which the other end falls asleep.
fn dawdle(random: &mut fastrand::Rng) {
    let (start, gap) =
        (std::time::Instant::now(), Duration::from_micros(random.u64(..3) * random.u64(..60)));
    while start.elapsed() < gap {}
}

#[test]
fn a_sleeping_core_and_a_sleeping_thread_lose_no_wake_up() {
    const COUNT: u32 = 20_000;
    let ((mut jobs, mut inbox), (mut outbox, mut results)) = (ring(2).unwrap(), ring(1).unwrap());
    let worker = std::thread::spawn(move || {
        let mut random = fastrand::Rng::with_seed(1);
        while let Some(job) = inbox.recv() {
            dawdle(&mut random);
            outbox.send(job).unwrap();
        }
    });
    // No timer comes to its rescue.
    let config =
        Config::default().pin(false).idle("sleep").peer_timeout(Duration::from_secs(100_000));
    let mut core = Core::open(config).unwrap();
    jobs.set_waker(&core.waker());
    results.set_waker(&core.waker());
    let (mut sent, mut received) = (0, 0);
    core.with_timeout(Duration::from_secs(100), |core| {
        while received < COUNT {
            while sent < COUNT && jobs.try_send(sent).is_ok() {
                sent += 1;
            }
            match results.try_recv() {
                Ok(result) => assert_eq!(result, std::mem::replace(&mut received, result + 1)),
                Err(_) => core.idle().unwrap(),
            }
        }
    });
    assert!(core.counters().get(Counter::Sleeps) > 0);
    drop(jobs);
    worker.join().unwrap();
}

#[test]
fn values_are_dropped_with_their_receiver_while_the_sender_lives() {
    for _ in 0..2000 {
        let ((mut sender, receiver), token) =
            (spinwire::handoff::ring(64).unwrap(), std::sync::Arc::new(()));
        let worker = std::thread::spawn(|| drop(receiver));
        while sender.send(token.clone()).is_ok() {}
        worker.join().unwrap();
        assert_eq!(std::sync::Arc::strong_count(&token), 1);
    }
}
