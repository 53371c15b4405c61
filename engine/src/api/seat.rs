//! Joining a job, and a core between that and its thread.

use std::{fmt, io};

use super::core::Core;
use crate::bootstrap::job::Carrier;
use crate::bootstrap::joined::Joined;
use crate::bootstrap::setup;
use crate::config::Config;
use crate::error::Result;
use crate::names::Rank;
use crate::transport::net::driver;

/// Joins the job, for a program that has its own threads. Returns this process's cores in order of
/// rank, each to be sent to a thread and opened there.
///
/// ```
/// use spinwire::{Config, Rank};
///
/// let seats = spinwire::join(Config::default().cores(2))?;
/// let threads: Vec<_> = seats
///     .into_iter()
///     .map(|seat| std::thread::spawn(|| seat.open().map(|core| core.rank())))
///     .collect();
/// assert_eq!(threads.into_iter().last().unwrap().join().unwrap()?, Rank(1));
/// # Ok::<(), spinwire::Error>(())
/// ```
pub fn join(config: Config) -> Result<Vec<Seat>> {
    setup::join_with(&config, &driver::open).map(seats)
}

/// Like [`join`], for a program whose processes can already talk to each other. No launcher and no
/// listening socket is used.
///
/// This is `process` of `processes`. `allgather(own, all)` must fill `all` with every process's
/// `own`, in order; they have one length. Every process calls it as often as the others, also if
/// its settings are wrong. What it carries includes the job's secret, unless the `key` setting adds
/// to that.
///
/// ```
/// let seats = spinwire::join_by(spinwire::Config::default(), 0, 1, |own, all| {
///     all.copy_from_slice(own);
///     Ok(())
/// })?;
/// assert_eq!(seats[0].rank(), spinwire::Rank(0));
/// # Ok::<(), spinwire::Error>(())
/// ```
pub fn join_by(
    config: Config,
    process: u32,
    processes: u32,
    mut allgather: impl FnMut(&[u8], &mut [u8]) -> io::Result<()>,
) -> Result<Vec<Seat>> {
    let carrier = Carrier::new(process, processes, &mut allgather)?;
    setup::join_by(&config, carrier).map(seats)
}

pub(crate) fn seats(joined: Vec<Joined>) -> Vec<Seat> {
    joined.into_iter().map(Seat).collect()
}

/// A core that has joined its job and waits for a thread. Until then, it is a busy peer.
pub struct Seat(Joined);

impl Seat {
    /// The rank that the core has.
    pub fn rank(&self) -> Rank {
        self.0.identity.rank
    }

    /// Opens the core on this thread, and pins the thread until the core is dropped.
    pub fn open(self) -> Result<Core> {
        Core::take(self.0)
    }
}

impl fmt::Debug for Seat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Seat").field("rank", &self.rank()).finish_non_exhaustive()
    }
}
