//! A wrapper with which a test makes a network fabric misbehave at a chosen moment.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use crate::FabricKind;
use crate::fabric::{Fabric, Path};
use crate::memory::{Block, Pool};

#[derive(Default)]
pub struct Mischief {
    drops: AtomicU32,
    sabotage: AtomicBool,
}

impl Mischief {
    /// Loses the next `count` datagrams that this core sends.
    pub fn drop_next(&self, count: u32) {
        self.drops.store(count, SeqCst);
    }

    pub fn has_dropped_all(&self) -> bool {
        self.drops.load(SeqCst) == 0
    }

    /// Makes the queue pair fail at the next poll.
    #[cfg(feature = "verbs")]
    pub fn sabotage(&self) {
        self.sabotage.store(true, SeqCst);
    }
}

pub struct Lossy {
    inner: Box<dyn Fabric>,
    mischief: Arc<Mischief>,
}

impl Lossy {
    pub fn new(inner: Box<dyn Fabric>, mischief: Arc<Mischief>) -> Lossy {
        Lossy { inner, mischief }
    }
}

impl Fabric for Lossy {
    fn kind(&self) -> FabricKind {
        self.inner.kind()
    }

    fn address(&self) -> Vec<u8> {
        self.inner.address()
    }

    fn max_datagram(&self) -> usize {
        self.inner.max_datagram()
    }

    fn open_path(&mut self, address: &[u8]) -> Result<Path, String> {
        self.inner.open_path(address)
    }

    fn describe(&self, path: Path) -> String {
        self.inner.describe(path)
    }

    fn pool(&mut self) -> &mut Pool {
        self.inner.pool()
    }

    fn stage(&mut self, path: Path, header: &[u8], body: Option<&Block>) -> bool {
        let dropped = self.mischief.drops.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1));
        dropped.is_ok() || self.inner.stage(path, header, body)
    }

    fn ring_doorbell(&mut self) {
        self.inner.ring_doorbell();
    }

    fn poll(&mut self, deliver: &mut dyn FnMut(&[u8], &mut Pool)) -> usize {
        if self.mischief.sabotage.swap(false, SeqCst) {
            self.inner.sabotage();
        }
        self.inner.poll(deliver)
    }

    fn events(&self) -> Option<BorrowedFd<'_>> {
        self.inner.events()
    }

    fn attend(&mut self) {
        self.inner.attend();
    }
}
