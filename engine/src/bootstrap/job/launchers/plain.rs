//! Meeting under a launcher that carries no data, at an address that follows from its variables.

use super::key_file;
use crate::bootstrap::job::member::Roots;
use crate::bootstrap::job::{Credentials, Meeting, RootEndpoint};
use crate::config::{Config, Plain, Ports, ROOT_PORTS, Remote, RootAddress};
use crate::error::Result;

impl Plain {
    pub(super) fn meet(&self, config: &Config) -> Result<Meeting> {
        let Plain { process, processes, remote, name } = self;
        let given = Some(config.root.trim()).filter(|root| !root.is_empty());
        let given = given.map(RootAddress::parse).transpose()?;
        let is_local = match &given {
            Some(root) => matches!(root, RootAddress::Local(_)),
            None => remote.is_none(),
        };
        let secret = match config.key.0.as_str() {
            "" if !is_local => key_file::read_or_make()?,
            key => key.to_owned(),
        };
        let root_endpoint = match (given, remote) {
            (Some(root), _) => RootEndpoint::at(vec![root], *process)?,
            (None, Some(remote)) => remote.endpoint(*process, &config.ports)?,
            (None, None) => {
                let user = rustix::process::geteuid().as_raw();
                let root = RootAddress::Local(format!("spinwire/{user}/{name}"));
                RootEndpoint::at(vec![root], *process)?
            }
        };
        let secret = Credentials::new(secret.as_bytes()).derive(name.as_bytes());
        Ok(Meeting { process: *process, processes: *processes, root_endpoint, secret, _kvs: None })
    }
}

impl Remote {
    fn endpoint(&self, process: u32, ports: &Ports) -> Result<RootEndpoint> {
        let ports: Vec<_> = match ports.starting_at(self.port.into()) {
            Some(range) => range.take(ROOT_PORTS.into()).collect(),
            None => (0..ROOT_PORTS).map(|nth| self.port + nth).collect(),
        };
        let on = |host| Vec::from_iter(ports.iter().map(|&port| RootAddress::tcp(host, port)));
        if self.is_root.unwrap_or(process == 0) {
            return RootEndpoint::host(&on(if self.listens_everywhere {
                "::"
            } else {
                &self.host
            }));
        }
        let mut roots = Roots::of_process_0(on(&self.host));
        if self.is_root.is_some() {
            roots.name = format!("the first task on {}", self.host.escape_debug());
        }
        Ok(RootEndpoint::External(roots))
    }
}
