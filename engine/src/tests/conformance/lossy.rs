//! The means with which a test makes a network fabric misbehave at a chosen moment.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use crate::transport::net::driver::{Driver, FaultInjector};

/// What happens to the datagrams that come to a core.
#[derive(Clone, Copy)]
pub struct Weather {
    /// The share that is lost, so many in a row.
    pub loss: (f64, u32),
    /// The chance of arriving twice, and that of arriving late.
    pub disorder: f64,
    /// A poll finds no more than this, and the rest are lost.
    pub ring: u32,
    /// Whether each comes behind a truncated copy, a padded one, noise and a replay.
    pub has_forgeries: bool,
    /// Whether each comes behind a copy with a bit changed, and the one before it again.
    pub has_alterations: bool,
}

impl Weather {
    pub const FAIR: Weather = Weather {
        loss: (0.0, 1),
        disorder: 0.0,
        ring: u32::MAX,
        has_forgeries: false,
        has_alterations: false,
    };
    pub const CUT: Weather = Weather { ring: 0, ..Weather::FAIR };
}

struct Sky {
    weather: Weather,
    random: fastrand::Rng,
    in_this_poll: u32,
    burst_left: u32,
    /// What is replayed.
    seen: Vec<Vec<u8>>,
}

#[derive(Default)]
pub struct Mischief {
    drops: AtomicU32,
    inject_failure: AtomicBool,
    inject_rc_failure: AtomicBool,
    sky: Mutex<Option<Sky>>,
}

impl Mischief {
    /// Loses the next `count` datagrams that this core sends.
    pub fn drop_next(&self, count: u32) {
        self.drops.store(count, SeqCst);
    }

    pub fn has_dropped_all(&self) -> bool {
        self.drops.load(SeqCst) == 0
    }

    /// `seen` is replayed along with what comes from now on. Returns what was kept so far.
    pub fn set_weather(&self, weather: Weather, seed: u32, seen: Vec<Vec<u8>>) -> Vec<Vec<u8>> {
        let random = fastrand::Rng::with_seed(seed.into());
        let sky = Sky { weather, random, in_this_poll: 0, burst_left: 0, seen };
        self.sky.lock().unwrap().replace(sky).map_or(Vec::new(), |sky| sky.seen)
    }

    /// Makes the queue pair fail at the next poll.
    #[cfg(feature = "verbs")]
    pub fn inject_failure(&self) {
        self.inject_failure.store(true, SeqCst);
    }

    /// The same for every RC queue pair.
    #[cfg(feature = "verbs")]
    pub fn inject_rc_failure(&self) {
        self.inject_rc_failure.store(true, SeqCst);
    }
}

impl FaultInjector for Arc<Mischief> {
    fn fate(&mut self) -> (usize, bool) {
        let Some(sky) = &mut *self.sky.lock().unwrap() else { return (1, false) };
        let Weather { loss: (share, burst), disorder, ring, .. } = sky.weather;
        sky.in_this_poll += 1;
        if sky.burst_left == 0 && sky.random.f64() < share / (1.0 - share) / f64::from(burst) {
            sky.burst_left = burst;
        }
        let is_lost = sky.burst_left > 0 || sky.in_this_poll > ring;
        sky.burst_left = sky.burst_left.saturating_sub(1);
        let [is_repeated, is_late] = [(); 2].map(|()| sky.random.f64() < disorder);
        if is_lost { (0, false) } else { (1 + usize::from(is_repeated), is_late) }
    }

    fn forge(&mut self, datagram: &[u8], mut deliver: impl FnMut(&[u8])) {
        let mut sky = self.sky.lock().unwrap();
        let Some(Sky { random, seen, weather, .. }) = sky.as_mut() else { return };
        if weather.has_alterations {
            let mut altered = datagram.to_vec();
            altered[random.usize(..datagram.len())] ^= 1 << random.u8(..8);
            deliver(&altered);
            seen.last().into_iter().for_each(|last| deliver(last));
            seen.push(datagram.into());
        }
        if !weather.has_forgeries {
            return;
        }
        deliver(&datagram[..random.usize(..datagram.len())]);
        deliver(&[datagram, &[0; 16]].concat());
        deliver(&crate::tests::pattern(random.u64(..), random.usize(..200)));
        if let Some(old) = random.choice(&*seen) {
            deliver(old);
        }
        seen.push(datagram.into());
    }

    fn swallows(&mut self) -> bool {
        self.drops.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok()
    }

    fn before_poll(&mut self, fabric: &mut dyn Driver) {
        self.sky.lock().unwrap().iter_mut().for_each(|sky| sky.in_this_poll = 0);
        if self.inject_failure.swap(false, SeqCst) {
            fabric.inject_failure();
        }
        if self.inject_rc_failure.swap(false, SeqCst) {
            fabric.rc_queue_pairs().unwrap().inject_failure();
        }
    }
}
