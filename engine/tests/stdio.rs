//! No descriptor of the library's takes the number of a closed standard stream.
//!
//! Descriptors belong to the whole process, so this file has one test.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use spinwire::datagram::{Endpoint, Options};
use spinwire::monitor::Monitor;
use spinwire::rpc::Listener;
use spinwire::{Config, Core, Rank, Seat};

/// Runs `step` with 0, 1 and 2 closed. Afterwards each must still refuse reads and writes.
#[track_caller]
fn with_closed_streams<T>(step: impl FnOnce() -> spinwire::Result<T>) -> T {
    let saved: [OwnedFd; 3] =
        [std::io::stdin().as_fd(), std::io::stdout().as_fd(), std::io::stderr().as_fd()]
            .map(|stream| stream.try_clone_to_owned().unwrap());
    for number in 0..3 {
        // SAFETY: nothing owns the standard streams, and they are put back below.
        unsafe { libc::close(number) };
    }
    let outcome = step();
    let is_usable = |number: &i32| {
        // SAFETY: it only asks for flags, and fails if the descriptor is closed.
        let flags = unsafe { libc::fcntl(*number, libc::F_GETFL) };
        flags >= 0 && flags & libc::O_PATH == 0
    };
    let target = |number| std::fs::read_link(format!("/proc/self/fd/{number}"));
    let taken: Vec<_> = (0..3).filter(is_usable).map(target).collect();
    for (number, stream) in (0..).zip(&saved) {
        // SAFETY: if the test is to pass, this replaces nothing but a placeholder.
        unsafe { libc::dup2(stream.as_raw_fd(), number) };
    }
    assert!(taken.is_empty(), "{taken:?}");
    outcome.unwrap()
}

#[test]
fn streams_that_are_closed_before_any_step_stay_unusable() {
    for fabric in ["shm", "udp"] {
        let config = Config::default().fabric(fabric).pin(false).idle("sleep");
        let seats = with_closed_streams(|| spinwire::join(config.clone().cores(2)));
        let mut cores: Vec<Core> =
            with_closed_streams(|| seats.into_iter().map(Seat::open).collect());
        with_closed_streams(|| cores[0].ping(Rank(1)));
        let _buffer = with_closed_streams(|| cores[0].alloc(1 << 16));
        let _monitor = with_closed_streams(|| Monitor::of_process(std::process::id()));
        let listener = with_closed_streams(|| Listener::bind("127.0.0.1:0", ""));
        with_closed_streams(|| cores[1].serve(&listener));
        let mut client = with_closed_streams(|| Core::open(config.clone()));
        with_closed_streams(|| client.connect(listener.address(), ""));
    }
    let udp = Config::default().fabric("udp");
    with_closed_streams(|| Endpoint::open(&udp, Options::default()));
}
