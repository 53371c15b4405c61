//! Launchers that start a job's processes on many hosts, and what each tells them.
//!
//! All that is wanted of a launcher is a process's place and the way to process 0. The exchange
//! itself is the same under each.

mod key_file;
mod pmi;
#[allow(unsafe_code)]
mod pmix;
mod root_info;

use std::time::Duration;

use super::{Credentials, Meeting, RootEndpoint};
use crate::config::RootAddress;
use crate::config::{Config, Launcher, PORTS};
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
            Launcher::Plain { process, processes, root, name } => {
                let user = rustix::process::geteuid().as_raw();
                let roots = match root {
                    _ if !config.root.trim().is_empty() => vec![RootAddress::parse(&config.root)?],
                    Some((host, port)) => (0..PORTS)
                        .map(|n| RootAddress::Tcp { host: host.clone(), port: port + n })
                        .collect(),
                    None => vec![RootAddress::Local(format!("spinwire/{user}/{name}"))],
                };
                let secret = match config.key.0.as_str() {
                    "" if matches!(roots[0], RootAddress::Local(_)) => String::new(),
                    "" => key_file::read_or_make()?,
                    given => given.to_owned(),
                };
                let secret = Credentials::new(secret.as_bytes()).derive(name.as_bytes());
                Ok(Meeting {
                    process: *process,
                    processes: *processes,
                    root_endpoint: RootEndpoint::at(roots, *process)?,
                    secret,
                    _kvs: None,
                })
            }
        }
    }
}
