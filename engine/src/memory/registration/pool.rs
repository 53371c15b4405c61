//! Named pools: the cores of one user on a host that share a budget for registrations.
//!
//! ```text
//! 0      8           64
//! | asks | shortfall | the bytes that each member holds, a word each
//! ```
//!
//! Each member writes only its own word, and nobody ever waits, so a member may be killed at any
//! moment. Its process has a POSIX lock on the byte with its number. The kernel ends that with the
//! process and gives it to no child, and whoever gets the lock clears the word.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Mutex, PoisonError};

use rustix::fs::{FallocateFlags, Mode, OFlags};

use crate::sys::locks::{try_lock, unlock};
use crate::sys::mapping::Mapping;
use crate::wire::key::Key;

const ASKS: usize = 0;
const SHORTFALL: usize = 8;
const HELD: usize = 64;
const MEMBERS: usize = 2040;
const LEN: usize = HELD + 8 * MEMBERS;

/// A process never closes this, since closing any descriptor of a file ends all its locks on it.
struct BudgetFile {
    file: OwnedFd,
    words: Mapping,
    /// The members in this process, which its own locks do not keep out.
    own: Mutex<BTreeSet<usize>>,
}

impl BudgetFile {
    fn open(path: &str) -> io::Result<&'static BudgetFile> {
        static ALL: Mutex<BTreeMap<(u32, String), &BudgetFile>> = Mutex::new(BTreeMap::new());
        let (mut all, name) =
            (ALL.lock().unwrap_or_else(PoisonError::into_inner), (std::process::id(), path.into()));
        if let Some(budget_file) = all.get(&name) {
            return Ok(budget_file);
        }
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        crate::sys::stdio::reserve();
        let file = rustix::fs::open(path, flags, Mode::RUSR | Mode::WUSR)?;
        let stat = rustix::fs::fstat(&file)?;
        if stat.st_uid != rustix::process::geteuid().as_raw() || stat.st_mode & 0o077 != 0 {
            return Err(io::Error::other("it is not this user's alone"));
        }
        crate::sys::check_file_len(LEN)?;
        rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, LEN as u64)?;
        let budget_file =
            BudgetFile { words: Mapping::trusted(&file, LEN)?, file, own: Mutex::default() };
        Ok(all.entry(name).or_insert(Box::leak(Box::new(budget_file))))
    }

    fn held(&self, member: usize) -> &AtomicU64 {
        self.words.word(HELD + 8 * member)
    }

    fn total(&self) -> usize {
        (0..MEMBERS)
            .fold(0, |sum, member| sum.saturating_add(self.held(member).load(SeqCst) as usize))
    }

    fn clear_the_dead(&self) {
        let own = self.own.lock().unwrap_or_else(PoisonError::into_inner);
        for member in (0..MEMBERS).filter(|member| !own.contains(member)) {
            if self.held(member).load(Relaxed) != 0 && try_lock(&self.file, member) {
                self.held(member).store(0, SeqCst);
                unlock(&self.file, member);
            }
        }
    }
}

pub(crate) struct Member {
    budget_file: &'static BudgetFile,
    number: usize,
    budget: usize,
    asks_seen: u64,
}

impl Member {
    /// Where the pool of this name is kept. Any text makes a plain file name.
    pub fn path(name: &str) -> String {
        let digest = Key::new(b"pool 1").digest(name.trim().to_lowercase().as_bytes());
        let digest: String = digest[..8].iter().map(|byte| format!("{byte:02x}")).collect();
        format!("/dev/shm/spinwire-pool-{}-{digest}", rustix::process::geteuid().as_raw())
    }

    /// A budget of 0 is none.
    pub fn join(path: &str, budget: usize) -> io::Result<Member> {
        let budget_file = BudgetFile::open(path)?;
        let mut own = budget_file.own.lock().unwrap_or_else(PoisonError::into_inner);
        let number = (0..MEMBERS)
            .find(|number| !own.contains(number) && try_lock(&budget_file.file, *number));
        let number = number.ok_or_else(|| io::Error::other("it is full, or cannot be locked"))?;
        own.insert(number);
        budget_file.held(number).store(0, SeqCst);
        let budget = if budget == 0 { usize::MAX } else { budget };
        Ok(Member {
            budget_file,
            number,
            budget,
            asks_seen: budget_file.words.word(ASKS).load(Relaxed),
        })
    }

    pub fn budget(&self) -> usize {
        self.budget
    }

    pub fn hold(&self, bytes: usize) {
        self.budget_file.held(self.number).store(bytes as u64, SeqCst);
    }

    /// Raises this member's share to `bytes`, or fails with what is lacking. It says so before it
    /// looks, so two that race may both fail, but never both pass.
    pub fn reserve(&self, bytes: usize) -> Result<(), usize> {
        let before = self.budget_file.held(self.number).swap(bytes as u64, SeqCst);
        if self.budget_file.total() <= self.budget {
            return Ok(());
        }
        self.budget_file.clear_the_dead();
        match self.budget_file.total().saturating_sub(self.budget) {
            0 => Ok(()),
            lacking => {
                self.hold(before as usize);
                Err(lacking)
            }
        }
    }

    /// Asks the others to free so many bytes between them.
    pub fn ask(&mut self, bytes: usize) {
        self.budget_file.words.word(SHORTFALL).store(bytes as u64, SeqCst);
        self.asks_seen = self.budget_file.words.word(ASKS).fetch_add(1, SeqCst).wrapping_add(1);
    }

    /// What is still wanted, once for each time that somebody has asked.
    #[inline]
    pub fn news(&mut self) -> Option<usize> {
        let asks = self.budget_file.words.word(ASKS).load(SeqCst);
        let is_new = std::mem::replace(&mut self.asks_seen, asks) != asks;
        is_new.then(|| self.budget_file.words.word(SHORTFALL).load(SeqCst) as usize)
    }

    pub fn answer(&self, freed: usize) {
        let less = |wanted: u64| Some(wanted.saturating_sub(freed as u64));
        let _ = self.budget_file.words.word(SHORTFALL).fetch_update(SeqCst, SeqCst, less);
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let mut own = self.budget_file.own.lock().unwrap_or_else(PoisonError::into_inner);
        self.hold(0);
        unlock(&self.budget_file.file, self.number);
        own.remove(&self.number);
    }
}
