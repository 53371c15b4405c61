//! A core outside any job, whose peers are added by address.

use crate::api::Core;
use crate::bootstrap::standalone;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::names::Rank;
use crate::transport::SHORT_ADDRESS;

const IN_A_JOB: Error = Error::invalid("the core belongs to a job; open one with lowlevel::open");

/// Opens a core that joins no job, whatever launcher started the process. It pins no thread, and
/// listens on every fabric that the settings allow.
///
/// Its ranks are its own numbers for its peers: 0 for itself, and the next for each peer that is
/// [added](add_peer) or makes contact. Messages and calls go to those. Its [`Core::world`] and
/// [`Core::size`] have only itself.
pub fn open(config: Config) -> Result<Core> {
    if config.cores > 1 {
        return Err(Error::invalid("lowlevel::open opens one core"));
    }
    Core::take(standalone::open(config.pin(false))?)
}

/// What another core needs to reach one from [`open`]. It holds a secret, so only those who are given
/// it can make contact. No other core ever has the same, so one that restarts is another peer.
pub fn address(core: &Core) -> Result<Vec<u8>> {
    core.enter(|worker| {
        worker
            .engine
            .transport
            .table
            .job
            .added
            .as_ref()
            .map(|added| added.own_address())
            .ok_or(IN_A_JOB)
    })
}

/// An [`address`] that is always 64 bytes long. It has one GID and the first few IP addresses, which are enough
/// to make contact on most hosts. The handshake brings the rest. Both ends of a pair must use the same kind.
pub fn short_address(core: &Core) -> Result<[u8; SHORT_ADDRESS]> {
    core.enter(|worker| {
        worker
            .engine
            .transport
            .table
            .job
            .added
            .as_ref()
            .map(|added| added.short_address())
            .ok_or(IN_A_JOB)
    })
}

/// The rank of the core that has this [`address`] or [`short_address`], which is added if it is new. Contact is made on
/// first use, and the other core need not add this one.
pub fn add_peer(core: &mut Core, address: &[u8]) -> Result<Rank> {
    core.enter(|worker| {
        worker.engine.transport.table.job.added.as_mut().ok_or(IN_A_JOB)?.add(address)
    })
}
