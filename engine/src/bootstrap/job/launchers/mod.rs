//! Launchers that start a job's processes on many hosts, and what each tells them.
//!
//! All that is wanted of a launcher is a process's place and the way to the root. The exchange
//! itself is the same under each.

mod key_file;
mod plain;
mod pmi;
#[allow(unsafe_code)]
mod pmix;
mod root_info;

use std::time::Duration;

use super::Meeting;
use crate::config::{Config, Launcher};
use crate::error::Result;
pub(super) use root_info::KeyValueStore;
use root_info::meet_through_kvs;

impl Launcher {
    pub(super) fn meet(&self, config: &Config) -> Result<Meeting> {
        crate::sys::stdio::reserve();
        let timeout: Duration = config.join_timeout;
        match self {
            Launcher::Pmi { socket, process, processes } => meet_through_kvs(config, || {
                pmi::Pmi::open(*socket, (*process, *processes), timeout)
            }),
            Launcher::PmiPort { address, id } => {
                meet_through_kvs(config, || pmi::Pmi::connect(address, *id, timeout))
            }
            Launcher::Unsupported(evidence) => Err(evidence.error()),
            Launcher::Pmix => meet_through_kvs(config, || pmix::Pmix::open(timeout)),
            Launcher::Plain(plain) => plain.meet(config),
        }
    }
}
