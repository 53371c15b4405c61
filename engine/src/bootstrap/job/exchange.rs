//! The rounds by which a job is formed, for a program's own use.

use std::fmt;
use std::time::Duration;

use super::Rounds;
use crate::config::{Config, MAX_TIMEOUT};
use crate::error::{Error, Result};

/// Leaves room for what a request adds.
const MAX_BYTES: usize = super::session::MAX_REQUEST - 1024;

/// A job's processes, connected through one of them and by no fabric. It is slow, and works where
/// the fabrics do not: for a program that tests them, say.
///
/// ```
/// let mut exchange = spinwire::Exchange::open(&spinwire::Config::from_env()?)?;
/// let all = exchange.allgather(b"hello", std::time::Duration::from_secs(10))?;
/// assert_eq!(all[exchange.process() as usize], b"hello");
/// # Ok::<(), spinwire::Error>(())
/// ```
pub struct Exchange(Rounds<'static>);

impl Exchange {
    /// Meets the other processes as [`join`](crate::join) would. To have cores as well, give
    /// [`join_by`](crate::join_by) an allgather that uses this.
    pub fn open(config: &Config) -> Result<Exchange> {
        config.parse()?;
        let mut rounds = Rounds::open(config)?;
        rounds.round(&()).map(|_| Exchange(rounds))
    }

    /// This process's index.
    pub fn process(&self) -> u32 {
        self.0.process
    }

    /// The number of processes.
    pub fn processes(&self) -> u32 {
        self.0.processes
    }

    /// Every process's bytes, in order. Each gives up to 1,000 KiB. If one has gone, or does not
    /// call this within `timeout`, it fails on all, and the exchange is of no more use.
    pub fn allgather(&mut self, own: &[u8], timeout: Duration) -> Result<Vec<Vec<u8>>> {
        self.round(own, timeout, true)
    }

    /// Like [`Exchange::allgather`], but only process 0 gets the bytes. It still returns on none
    /// before all have called it.
    pub fn gather(&mut self, own: &[u8], timeout: Duration) -> Result<Vec<Vec<u8>>> {
        self.round(own, timeout, false)
    }

    fn round(&mut self, own: &[u8], timeout: Duration, spreads: bool) -> Result<Vec<Vec<u8>>> {
        if own.len() > MAX_BYTES {
            return Err(Error::invalid("an exchange takes up to 1,000 KiB"));
        }
        self.0.timeout = timeout.min(MAX_TIMEOUT);
        self.0.round_to("hear from all of the job's processes", &own.to_vec(), spreads)
    }
}

impl fmt::Debug for Exchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exchange").field("process", &self.process()).finish_non_exhaustive()
    }
}
