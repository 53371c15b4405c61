//! How separate programs on a host tell each other which CPUs they have taken.
//!
//! A claim is a shared POSIX lock on one byte for each CPU. The files are those of the process's
//! user and network namespaces, which need no set-up, leave nothing behind, and are the same for
//! every user and container that shares either. The kernel ends a lock with its process, and gives it
//! to no child. Where the files cannot be opened, only this process's own claims are known.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::Duration;

use rustix::fs::{Mode, OFlags};

use crate::sys::locks::{is_locked_by_another, lock_shared, unlock};

const FILES: [&str; 2] = ["/proc/self/ns/user", "/proc/self/ns/net"];
/// The byte of CPU 0, far from any that another use of these files would lock.
const FIRST_BYTE: usize = u32::from_be_bytes(*b"spin") as usize;
/// How often two processes may both step back from one CPU before it is passed over.
const ROUNDS: usize = 8;
/// How many milliseconds the table is waited for.
const TABLE_TIMEOUT: usize = 200;

/// This process's claims. Its own locks do not keep it out, and closing any descriptor of a file ends
/// them all, so its cores share one table.
struct Table {
    process: u32,
    /// Open while there are claims.
    files: Vec<OwnedFd>,
    /// How many claims there are on each CPU.
    held: BTreeMap<u32, usize>,
}

static TABLE: Mutex<Table> =
    Mutex::new(Table { process: 0, files: Vec::new(), held: BTreeMap::new() });

/// The table, with its files open.
struct Claims(MutexGuard<'static, Table>);

impl Claims {
    /// `None` in a child that was forked while another thread had the table.
    fn open() -> Option<Claims> {
        let mut table = (0..TABLE_TIMEOUT).find_map(|_| match TABLE.try_lock() {
            Ok(table) => Some(table),
            Err(TryLockError::Poisoned(table)) => Some(table.into_inner()),
            Err(TryLockError::WouldBlock) => {
                std::thread::sleep(Duration::from_millis(1));
                None
            }
        })?;
        if std::mem::replace(&mut table.process, std::process::id()) != table.process {
            // A forked child may have closed these, and used their numbers again.
            std::mem::forget(std::mem::take(&mut table.files));
            table.held.clear();
        }
        if table.files.is_empty() {
            crate::sys::stdio::reserve();
            let open =
                |path| rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok();
            table.files = FILES.into_iter().filter_map(open).collect();
        }
        Some(Claims(table))
    }

    fn is_taken(&self, cpu: u32) -> bool {
        self.0.held.contains_key(&cpu)
            || self.0.files.iter().any(|file| is_locked_by_another(file, byte(cpu)))
    }

    fn lock(&self, cpu: u32) {
        self.0.files.iter().for_each(|file| lock_shared(file, byte(cpu)));
    }

    fn unlock(&self, cpu: u32) {
        self.0.files.iter().for_each(|file| unlock(file, byte(cpu)));
    }

    fn record(&mut self, cpu: u32) -> CpuClaim {
        *self.0.held.entry(cpu).or_default() += 1;
        CpuClaim { cpu, process: self.0.process }
    }
}

impl Drop for Claims {
    fn drop(&mut self) {
        if self.0.held.is_empty() {
            self.0.files.clear();
        }
    }
}

fn byte(cpu: u32) -> usize {
    FIRST_BYTE + cpu as usize
}

/// Those of `cpus` that are claimed now.
pub(crate) fn taken(cpus: &[u32]) -> Vec<u32> {
    let Some(claims) = Claims::open() else { return Vec::new() };
    cpus.iter().copied().filter(|&cpu| claims.is_taken(cpu)).collect()
}

/// It ends when dropped.
#[derive(Debug)]
pub(crate) struct CpuClaim {
    cpu: u32,
    process: u32,
}

impl CpuClaim {
    /// `None` if the CPU is taken. A process locks before it looks, so two that race never both
    /// pass. If both step back, the later of them finds the CPU free again.
    pub fn if_free(cpu: u32) -> Option<CpuClaim> {
        let mut claims = Claims::open()?;
        for _ in 0..ROUNDS {
            if claims.is_taken(cpu) {
                break;
            }
            claims.lock(cpu);
            if !claims.is_taken(cpu) {
                return Some(claims.record(cpu));
            }
            claims.unlock(cpu);
        }
        None
    }

    /// For a core that has nowhere else to go.
    pub fn even_if_taken(cpu: u32) -> Option<CpuClaim> {
        let mut claims = Claims::open()?;
        claims.lock(cpu);
        Some(claims.record(cpu))
    }
}

impl Drop for CpuClaim {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            return;
        }
        let mut claims = Claims(TABLE.lock().unwrap_or_else(PoisonError::into_inner));
        match claims.0.held.remove(&self.cpu) {
            Some(count @ 2..) => _ = claims.0.held.insert(self.cpu, count - 1),
            _ => claims.unlock(self.cpu),
        }
    }
}
