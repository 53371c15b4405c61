//! A wrapper that loses, repeats and reorders what any network fabric receives.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use super::{Fabric, Path, Receiver};
use crate::config::FaultRates;
use crate::counters::{Counter, Counters};
use crate::memory::{Block, Pool};
use crate::names::FabricKind;

/// Decides what becomes of each datagram, and of the fabric.
pub(crate) trait Saboteur: Send {
    /// How many times the next datagram arrives, and whether it is first held back.
    fn fate(&mut self) -> (usize, bool);

    /// Whether a datagram that is about to be sent is lost instead.
    fn swallows(&mut self) -> bool {
        false
    }

    /// Makes up datagrams that arrive just before a true one.
    fn forge(&mut self, _datagram: &[u8], _deliver: impl FnMut(&[u8])) {}

    fn before_poll(&mut self, _: &mut dyn Fabric) {}
}

/// The faults that `SPINWIRE_FAULTS` asks for.
pub(crate) struct Chance {
    rates: FaultRates,
    random: fastrand::Rng,
    counters: Counters,
}

impl Chance {
    /// Each `stream` has its own sequence of faults.
    pub fn new(rates: FaultRates, stream: u32, counters: &Counters) -> Chance {
        let random = fastrand::Rng::with_seed(rates.seed ^ u64::from(stream) << 32);
        Chance { rates, random, counters: counters.clone() }
    }
}

impl Saboteur for Chance {
    fn fate(&mut self) -> (usize, bool) {
        let FaultRates { loss, duplicate, reorder, .. } = self.rates;
        let [is_lost, is_repeated, is_late] =
            [loss, duplicate, reorder].map(|chance| self.random.f64() < chance);
        if is_lost || is_repeated || is_late {
            self.counters.bump(Counter::FaultsInjected);
        }
        if is_lost { (0, false) } else { (1 + usize::from(is_repeated), is_late) }
    }
}

/// Polls for which a datagram is held back if no other comes to overtake it.
const HOLD: u32 = 32;

pub(crate) struct Faulty<S> {
    inner: Box<dyn Fabric>,
    saboteur: S,
    held: Vec<u8>,
    held_from: Option<SocketAddr>,
    /// Zero if nothing is held.
    polls_left: u32,
}

impl<S: Saboteur + 'static> Faulty<S> {
    pub fn around(inner: Box<dyn Fabric>, saboteur: S) -> Box<dyn Fabric> {
        let held = Vec::with_capacity(inner.max_datagram());
        Box::new(Faulty { inner, saboteur, held, held_from: None, polls_left: 0 })
    }
}

impl<S: Saboteur> Fabric for Faulty<S> {
    fn poll(&mut self, deliver: &mut Receiver<'_>) -> usize {
        let Faulty { inner, saboteur, held, held_from, polls_left } = self;
        saboteur.before_poll(&mut **inner);
        let count = inner.poll(&mut |datagram, origin, pool| {
            saboteur.forge(datagram, |forgery| deliver(forgery, origin, pool));
            let (copies, is_late) = saboteur.fate();
            if is_late && *polls_left == 0 {
                held.clear();
                held.extend_from_slice(datagram);
                (*held_from, *polls_left) = (origin, HOLD);
                return;
            }
            (0..copies).for_each(|_| deliver(datagram, origin, pool));
            if copies > 0 && std::mem::take(polls_left) > 0 {
                deliver(held, *held_from, pool);
            }
        });
        let is_due = *polls_left == 1;
        if is_due {
            deliver(held, *held_from, inner.pool());
        }
        *polls_left = polls_left.saturating_sub(1);
        count + usize::from(is_due)
    }

    fn stage(&mut self, path: Path, header: &[u8], body: Option<&Block>) -> bool {
        self.saboteur.swallows() || self.inner.stage(path, header, body)
    }

    fn kind(&self) -> FabricKind {
        self.inner.kind()
    }

    fn address(&self) -> Vec<u8> {
        self.inner.address()
    }

    fn reach(&self) -> Vec<String> {
        self.inner.reach()
    }

    fn face_outward(&mut self) -> std::io::Result<bool> {
        self.inner.face_outward()
    }

    fn takes_any_tail(&self) -> bool {
        self.inner.takes_any_tail()
    }

    fn registrar(&self) -> Option<Box<dyn crate::pinning::Registrar>> {
        self.inner.registrar()
    }

    fn discard_sends(&mut self) {
        self.inner.discard_sends();
    }

    fn is_xdp(&self) -> bool {
        self.inner.is_xdp()
    }

    fn is_held_up(&self) -> bool {
        self.inner.is_held_up()
    }

    fn max_datagram(&self) -> usize {
        self.inner.max_datagram()
    }

    fn safe_datagram(&self) -> usize {
        self.inner.safe_datagram()
    }

    fn path_limit(&self, path: Path) -> Option<usize> {
        self.inner.path_limit(path)
    }

    fn open_path(&mut self, address: &[u8]) -> Result<Path, String> {
        self.inner.open_path(address)
    }

    fn close_path(&mut self, path: Path) {
        self.inner.close_path(path);
    }

    fn on_heard(&mut self, path: Path, origin: SocketAddr, proves: bool) {
        self.inner.on_heard(path, origin, proves);
    }

    fn describe(&self, path: Path) -> String {
        self.inner.describe(path)
    }

    fn pool(&mut self) -> &mut Pool {
        self.inner.pool()
    }

    fn ring_doorbell(&mut self) {
        self.inner.ring_doorbell();
    }

    fn polls_the_kernel(&self) -> bool {
        self.inner.polls_the_kernel()
    }

    fn events(&self) -> Option<BorrowedFd<'_>> {
        self.inner.events()
    }

    fn arrivals(&self) -> Vec<BorrowedFd<'_>> {
        self.inner.arrivals()
    }

    fn arm(&mut self) -> bool {
        self.polls_left == 0 && self.inner.arm()
    }

    fn attend(&mut self) {
        self.inner.attend();
    }
}
