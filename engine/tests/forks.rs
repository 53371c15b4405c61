//! A forked child neither harms its parent's cores nor hides their end.

#![allow(unsafe_code)]

use std::io::{Read, pipe};
use std::time::Duration;

use spinwire::{Config, Error, Rank, Tag};

#[test]
fn a_child_neither_closes_its_parents_cores_nor_keeps_them_open() {
    let seats = spinwire::join(Config::default().cores(3).pin(false)).unwrap();
    let mut cores: Vec<_> = seats.into_iter().map(|seat| seat.open().unwrap()).collect();
    cores[0].ping(Rank(1)).unwrap();
    let ((mut dropped, tell_dropped), (mut released, release)) = (pipe().unwrap(), pipe().unwrap());
    // SAFETY: the child only frees memory, which glibc allows after a fork, uses pipes and exits.
    let child = unsafe { libc::fork() };
    if child == 0 {
        drop((cores, tell_dropped, release));
        let status = i32::from(released.read(&mut [0]).is_err());
        // SAFETY: it ends the process, and runs nothing of the parent's.
        unsafe { libc::_exit(status) };
    }
    drop(tell_dropped);
    assert_eq!(dropped.read(&mut [0]).unwrap(), 0);
    cores.pop().unwrap().close().unwrap();
    cores[0].with_timeout(Duration::from_secs(60), |core| {
        core.ping(Rank(1)).unwrap();
        assert!(matches!(core.recv(Rank(2), Tag(0), &mut []), Err(Error::Unreachable { .. })));
    });
    drop(release);
    let mut status = -1;
    // SAFETY: `status` is live.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
}
