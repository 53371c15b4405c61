//! The handshake between one who goes to sleep and those who bring work.
//!
//! The sleeper says so, fences, and looks for work once more. The other side publishes its work,
//! fences, and looks whether anyone sleeps. So at least one of them sees the other.

use std::sync::atomic::Ordering::Relaxed;

use super::sync::Word;

/// To be followed by a last look for work.
#[inline]
pub(crate) fn mark_asleep<W: Word>(is_asleep: &W) {
    is_asleep.set(1, Relaxed);
    W::fence();
}

/// To follow the publishing of work. Returns whether the caller must wake the sleeper.
#[inline]
pub(crate) fn needs_wakeup<W: Word>(is_asleep: &W) -> bool {
    W::fence();
    is_asleep.get(Relaxed) != 0 && is_asleep.take() != 0
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::Ordering::{Acquire, Release};

    use loom::sync::atomic::AtomicU64;

    use super::*;

    #[test]
    fn loom_no_work_is_slept_through() {
        loom::model(|| {
            let shared = Arc::new([(); 3].map(|()| AtomicU64::new(0)));
            let bring = |work: usize| {
                let shared = shared.clone();
                loom::thread::spawn(move || {
                    shared[work].set(1, Release);
                    needs_wakeup(&shared[0])
                })
            };
            let others = [1, 2].map(bring);
            mark_asleep(&shared[0]);
            let has_seen_all = shared[1..].iter().all(|work| work.get(Acquire) == 1);
            let wakes = others.map(|other| other.join().unwrap());
            assert!(has_seen_all || wakes.contains(&true));
            assert_ne!(wakes, [true; 2]);
        });
    }
}
