//! The drivers that stand by for a network's own: another RDMA port, and UDP.
//!
//! A spare that carries no link is not polled. Its descriptors are watched instead, as those of rare
//! events are, so it costs the loop one test.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::Timespec;
use rustix::event::epoll::{self, Event, EventData, EventFlags};

use super::driver::{BATCH, Batch, Driver, Path, Properties};
use crate::memory::{Block, Pool};
use crate::wire::handshake::Rail;

/// A core that is behind with its own ring answers on a spare only once in so many polls, which are
/// enough to go round any ring. Its peers would otherwise take that ring for dead.
const MOST_SKIPPED: u32 = 128;

struct Spare {
    driver: Box<dyn Driver>,
    /// The links that send by it.
    links: usize,
    is_polled: bool,
}

#[derive(Default)]
pub(super) struct Spares {
    /// From rail 1 on.
    all: Vec<Spare>,
    /// Has each descriptor for arrivals once, from when its spare was last armed.
    epoll: Option<OwnedFd>,
    /// Whether any of them is.
    pub is_polled: bool,
    skipped: u32,
}

impl Spares {
    pub fn add(&mut self, driver: Box<dyn Driver>) -> io::Result<()> {
        let epoll = match &mut self.epoll {
            Some(epoll) => epoll,
            none => none.insert(epoll::create(epoll::CreateFlags::CLOEXEC)?),
        };
        let number = EventData::new_u64(self.all.len() as u64);
        for (descriptor, flags) in (driver.events().into_iter().map(|it| (it, EventFlags::IN)))
            .chain(driver.arrivals().into_iter().map(|it| (it, EventFlags::ONESHOT)))
        {
            epoll::add(&*epoll, descriptor, number, flags)?;
        }
        self.all.push(Spare { driver, links: 0, is_polled: true });
        self.is_polled = true;
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn drivers(&self) -> impl Iterator<Item = &dyn Driver> {
        self.all.iter().map(|spare| &*spare.driver)
    }

    /// The driver of a rail that this core has. `own` is the network's.
    pub fn driver<'a>(&'a mut self, rail: Rail, own: &'a mut dyn Driver) -> &'a mut dyn Driver {
        match rail.spare() {
            Some(spare) => &mut *self.all[spare].driver,
            None => own,
        }
    }

    /// Runs `send` with a driver that takes the blocks of `own`, and sends on `rail`. With none, all is lost.
    pub fn send_on<T>(
        &mut self,
        rail: Option<Rail>,
        own: &mut dyn Driver,
        send: impl FnOnce(&mut dyn Driver) -> T,
    ) -> T {
        let Some(rail) = rail else { return send(&mut Copying { own, spare: None }) };
        let Some(spare) = rail.spare().map(|spare| &mut self.all[spare]) else { return send(own) };
        (spare.is_polled, self.is_polled) = (true, true);
        let outcome = send(&mut Copying { own, spare: Some(&mut *spare.driver) });
        spare.driver.ring_doorbell();
        outcome
    }

    /// Counts a link that has moved from one rail to another.
    pub fn count_move(&mut self, from: Rail, to: Rail) {
        from.spare().into_iter().for_each(|spare| self.all[spare].links -= 1);
        if let Some(spare) = to.spare().map(|spare| &mut self.all[spare]) {
            (spare.links, spare.is_polled, self.is_polled) = (spare.links + 1, true, true);
        }
    }

    /// Adds their datagrams to a batch for which the network's own driver has had `taken` completions.
    #[cold]
    pub fn poll(&mut self, batch: &mut Batch, taken: usize) -> usize {
        let is_behind = taken >= batch.most.min(BATCH) && self.skipped < MOST_SKIPPED;
        self.skipped = if is_behind { self.skipped + 1 } else { 0 };
        let mut completions = 0;
        for (number, spare) in self.all.iter_mut().enumerate() {
            if !spare.is_polled || (is_behind && spare.links == 0) {
                continue;
            }
            let mut found = spare.driver.poll(batch);
            if found == 0
                && spare.links == 0
                && !spare.driver.is_held_up()
                && spare.arm(self.epoll.as_ref(), number)
            {
                found = spare.driver.poll(batch);
                spare.is_polled = found > 0;
            }
            completions += found;
        }
        self.is_polled = self.all.iter().any(|spare| spare.is_polled);
        completions
    }

    /// Becomes readable when [`Spares::handle_events`] has work.
    pub fn events(&self) -> Option<BorrowedFd<'_>> {
        self.epoll.as_ref().map(AsFd::as_fd)
    }

    pub fn handle_events(&mut self) {
        let Some(epoll) = &self.epoll else { return };
        let mut ready = [Event { flags: EventFlags::empty(), data: EventData::new_u64(0) }; 8];
        let count = epoll::wait(epoll, &mut ready[..], Some(&Timespec::default())).unwrap_or(0);
        for &Event { data, .. } in &ready[..count] {
            let spare = &mut self.all[data.u64() as usize];
            spare.driver.handle_events();
            (spare.is_polled, self.is_polled) = (true, true);
        }
    }

    /// See [`Driver::arm`].
    pub fn arm(&mut self) -> bool {
        let mut polled = self.all.iter_mut().enumerate().filter(|(_, spare)| spare.is_polled);
        polled.all(|(number, spare)| spare.arm(self.epoll.as_ref(), number))
    }

    pub fn is_held_up(&self) -> bool {
        self.is_polled && self.drivers().any(Driver::is_held_up)
    }
}

impl Spare {
    fn arm(&mut self, epoll: Option<&OwnedFd>, number: usize) -> bool {
        let (number, once) =
            (EventData::new_u64(number as u64), EventFlags::IN | EventFlags::ONESHOT);
        let watch =
            |arrivals| epoll.is_some_and(|it| epoll::modify(it, arrivals, number, once).is_ok());
        self.driver.arm() && self.driver.arrivals().into_iter().all(watch)
    }
}

/// A link keeps its datagrams in the blocks of its network's own driver. A spare sends copies.
struct Copying<'a> {
    own: &'a mut dyn Driver,
    spare: Option<&'a mut dyn Driver>,
}

impl Driver for Copying<'_> {
    fn pool(&mut self) -> &mut Pool {
        self.own.pool()
    }

    fn stage(&mut self, path: Path, header: &[u8], body: Option<&Block>) -> bool {
        let Copying { own, spare: Some(spare) } = self else { return true };
        let Some(body) = body else { return spare.stage(path, header, None) };
        let Some(copy) = spare.pool().take() else { return false };
        let pool = own.pool();
        for bytes in [pool.bytes(body), pool.zero_copy_bytes(body)] {
            spare.pool().extend(&copy, bytes.len()).copy_from_slice(bytes);
        }
        let is_staged = spare.stage(path, header, Some(&copy));
        spare.pool().release(copy);
        is_staged
    }

    fn ring_doorbell(&mut self) {
        self.spare.iter_mut().for_each(|spare| spare.ring_doorbell());
    }

    fn path_limit(&self, path: Path) -> Option<usize> {
        self.spare.as_ref()?.path_limit(path)
    }

    // A link asks for none of the rest.

    fn properties(&self) -> Properties {
        self.own.properties()
    }

    fn address(&self) -> Vec<u8> {
        self.own.address()
    }

    fn reach(&self) -> Vec<String> {
        self.own.reach()
    }

    fn open_path(&mut self, address: &[u8]) -> Result<Path, String> {
        self.own.open_path(address)
    }

    fn describe(&self, path: Path) -> String {
        self.own.describe(path)
    }

    fn receive_capacity(&mut self, len: usize, wanted: usize) -> usize {
        self.own.receive_capacity(len, wanted)
    }

    fn poll(&mut self, batch: &mut Batch) -> usize {
        self.own.poll(batch)
    }
}
