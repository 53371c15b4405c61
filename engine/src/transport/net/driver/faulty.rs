//! A wrapper that loses, repeats and reorders what any network fabric receives.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use arrayvec::ArrayVec;

use super::{BATCH, Batch, Driver, Path, Properties};
use crate::config::FaultRates;
use crate::counters::{Counter, Counters};
use crate::memory::{Block, Pool};

/// Decides what becomes of each datagram, and of the fabric.
pub(crate) trait FaultInjector: Send {
    /// How many times the next datagram arrives, and whether it is first held back.
    fn fate(&mut self) -> (usize, bool);

    /// Whether a datagram that is about to be sent is lost instead.
    fn swallows(&mut self) -> bool {
        false
    }

    /// Makes up datagrams that arrive just before a true one.
    fn forge(&mut self, _datagram: &[u8], _deliver: impl FnMut(&[u8])) {}

    fn before_poll(&mut self, _: &mut dyn Driver) {}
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

impl FaultInjector for Chance {
    fn fate(&mut self) -> (usize, bool) {
        let FaultRates { loss, duplicate, reorder, .. } = self.rates;
        let [is_lost, is_repeated, is_late] = crate::sys::float::in_default_mode(|| {
            [loss, duplicate, reorder].map(|chance| self.random.f64() < chance)
        });
        if is_lost || is_repeated || is_late {
            self.counters.bump(Counter::FaultsInjected);
        }
        if is_lost { (0, false) } else { (1 + usize::from(is_repeated), is_late) }
    }
}

/// Polls for which a datagram is held back if no other comes to overtake it.
const HOLD: u32 = 32;

pub(crate) struct Faulty<S> {
    inner: Box<dyn Driver>,
    injector: S,
    /// What the inner driver has received.
    batch: Batch,
    held: Vec<u8>,
    held_from: Option<SocketAddr>,
    /// Zero if nothing is held.
    polls_left: u32,
    /// Held and forged datagrams that the last poll has passed on, and spare buffers.
    lent: Vec<Vec<u8>>,
    spare: Vec<Vec<u8>>,
}

impl<S: FaultInjector + 'static> Faulty<S> {
    pub fn around(inner: Box<dyn Driver>, injector: S) -> Box<dyn Driver> {
        let buffer = || Vec::with_capacity(inner.properties().max_datagram);
        let (held, spare) = (buffer(), std::iter::repeat_with(buffer).take(BATCH).collect());
        let (batch, lent) = (Batch::new(), Vec::with_capacity(BATCH));
        Box::new(Faulty {
            inner,
            injector,
            batch,
            held,
            held_from: None,
            polls_left: 0,
            lent,
            spare,
        })
    }
}

impl<S: FaultInjector> Driver for Faulty<S> {
    fn poll(&mut self, out: &mut Batch) -> usize {
        let Faulty { inner, injector, batch, held, held_from, polls_left, lent, spare } = self;
        spare.append(lent);
        let mut pass_on_copy = |out: &mut Batch, bytes: &[u8], origin| {
            let mut copy = spare.pop().unwrap_or_default();
            bytes.clone_into(&mut copy);
            // SAFETY: the vector's bytes stay in `lent`, untouched, until the next poll.
            unsafe { out.push(&copy, origin) };
            lent.push(copy);
        };
        injector.before_poll(&mut **inner);
        batch.clear();
        let count = inner.poll(batch);
        while let Some(received) = batch.pop() {
            // SAFETY: the inner driver is polled, or discards its sends, only when this one is.
            let (datagram, origin) = (unsafe { received.bytes() }, received.origin);
            injector.forge(datagram, |forgery| pass_on_copy(out, forgery, origin));
            let (copies, is_late) = injector.fate();
            if is_late && *polls_left == 0 {
                datagram.clone_into(held);
                (*held_from, *polls_left) = (origin, HOLD);
                continue;
            }
            // SAFETY: as above.
            (0..copies).for_each(|_| unsafe { out.push(datagram, origin) });
            if copies > 0 && std::mem::take(polls_left) > 0 {
                pass_on_copy(out, held, *held_from);
            }
        }
        let is_due = *polls_left == 1;
        if is_due {
            pass_on_copy(out, held, *held_from);
        }
        *polls_left = polls_left.saturating_sub(1);
        count + usize::from(is_due)
    }

    fn send(&mut self, path: Path, block: &Block) -> bool {
        self.injector.swallows() || self.inner.send(path, block)
    }

    fn stage(&mut self, path: Path, header: &[u8], body: Option<&Block>) -> bool {
        self.injector.swallows() || self.inner.stage(path, header, body)
    }

    fn properties(&self) -> Properties {
        self.inner.properties()
    }

    fn address(&self) -> Vec<u8> {
        self.inner.address()
    }

    fn reach(&self) -> Vec<String> {
        self.inner.reach()
    }

    fn address_source(&self) -> Option<super::AddressSource> {
        self.inner.address_source()
    }

    fn listen_externally(&mut self) -> std::io::Result<bool> {
        self.inner.listen_externally()
    }

    fn registrar(&self) -> Option<Box<dyn crate::memory::registration::Registrar>> {
        self.inner.registrar()
    }

    fn rc_queue_pairs(&mut self) -> Option<&mut dyn super::RcQueuePairs> {
        self.inner.rc_queue_pairs()
    }

    fn discard_sends(&mut self) {
        self.inner.discard_sends();
    }

    fn is_held_up(&self) -> bool {
        self.inner.is_held_up()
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

    fn on_received(&mut self, path: Path, origin: SocketAddr, proves: bool) {
        self.inner.on_received(path, origin, proves);
    }

    fn answer_stranger(&mut self, origin: SocketAddr, datagram: &[u8]) {
        self.inner.answer_stranger(origin, datagram);
    }

    fn describe(&self, path: Path) -> String {
        self.inner.describe(path)
    }

    fn receive_capacity(&mut self, len: usize, wanted: usize) -> usize {
        self.inner.receive_capacity(len, wanted)
    }

    fn doubt(&mut self, path: Path) {
        self.inner.doubt(path);
    }

    fn doubt_sends(&mut self) {
        self.inner.doubt_sends();
    }

    fn is_down(&self) -> bool {
        self.inner.is_down()
    }

    fn pool(&mut self) -> &mut Pool {
        self.inner.pool()
    }

    fn ring_doorbell(&mut self) {
        self.inner.ring_doorbell();
    }

    fn events(&self) -> Option<BorrowedFd<'_>> {
        self.inner.events()
    }

    fn arrivals(&self) -> ArrayVec<BorrowedFd<'_>, 2> {
        self.inner.arrivals()
    }

    fn arm(&mut self) -> bool {
        self.polls_left == 0 && self.inner.arm()
    }

    fn handle_events(&mut self) {
        self.inner.handle_events();
    }
}
