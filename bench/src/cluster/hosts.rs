//! What the processes of a job tell each other of their hosts.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use spinwire::{Config, Diagnosis, Exchange, FabricKind};

use crate::Error;
use crate::measuring::system::{Machine, identity};

/// For a step that takes no time to speak of.
pub(super) const GRACE: Duration = Duration::from_secs(60);

pub(super) fn allgather<T: Serialize + DeserializeOwned>(
    exchange: &mut Exchange,
    own: &T,
) -> Result<Vec<T>, Error> {
    read_all(&exchange.allgather(&serde_json::to_vec(own)?, GRACE)?)
}

pub(super) fn read_all<T: DeserializeOwned>(all: &[Vec<u8>]) -> Result<Vec<T>, Error> {
    Ok(all.iter().map(|bytes| serde_json::from_slice(bytes)).collect::<Result<_, _>>()?)
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Host {
    /// The index of its first process.
    pub rank: u32,
    pub machine: Machine,
    pub identity: [String; 2],
    pub address: Option<String>,
    /// Each fabric's name, and why it cannot be used.
    fabrics: Vec<(String, Option<String>)>,
    /// What all hosts should have alike, by name.
    pub facts: Vec<(String, String)>,
    pub usable_ports: usize,
    /// Why it has no diagnosis.
    pub trouble: Option<String>,
}

fn items<'a>(value: &'a Value, list: &str) -> impl Iterator<Item = &'a Value> {
    value[list].as_array().into_iter().flatten()
}

fn words(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(list) => Vec::from_iter(list.iter().map(words)).join(" + "),
        Value::Null => "unknown".into(),
        other => other.to_string(),
    }
}

impl Host {
    /// One for each process.
    pub fn gather(exchange: &mut Exchange, config: &Config) -> Result<Vec<Host>, Error> {
        let found = match Diagnosis::of_this_host(config) {
            Ok(diagnosis) => Host::from(&serde_json::to_value(diagnosis)?),
            Err(error) => Host { trouble: Some(error.to_string()), ..Host::default() },
        };
        let own = Host {
            rank: exchange.process(),
            machine: Machine::here(),
            identity: identity(),
            ..found
        };
        allgather(exchange, &own)
    }

    /// Names of devices may differ between hosts, so facts are of the usable ports in their order,
    /// and of the best interface.
    fn from(diagnosis: &Value) -> Host {
        let is_outward =
            |it: &&Value| it["is_up"] == true && it["is_allowed"] == true && it["name"] != "lo";
        let interface = items(diagnosis, "interfaces").find(is_outward).unwrap_or(&Value::Null);
        let ports =
            Vec::from_iter(items(diagnosis, "ports").filter(|port| port["problem"].is_null()));
        let mut facts = vec![("usable RDMA ports".into(), ports.len().to_string())];
        for (name, field) in [
            ("RDMA MTU", "mtu"),
            ("RDMA rate", "rate"),
            ("firmware", "firmware"),
            ("GID types", "gid_types"),
        ] {
            let values = Vec::from_iter(ports.iter().map(|port| words(&port[field])));
            facts.extend((!values.is_empty()).then(|| (name.into(), values.join(", "))));
        }
        for (name, field) in [("interface MTU", "mtu"), ("interface rate in Mbit/s", "mbit_per_s")]
        {
            facts.push((name.into(), words(&interface[field])));
        }
        let fabric =
            |it: &Value| (words(&it["name"]), (it["usable"] != true).then(|| words(&it["reason"])));
        Host {
            address: interface["address"].as_str().map(Into::into),
            fabrics: items(diagnosis, "fabrics").map(fabric).collect(),
            facts,
            usable_ports: ports.len(),
            ..Host::default()
        }
    }

    pub fn can_use(&self, fabric: FabricKind) -> Result<(), String> {
        match self.fabrics.iter().find(|(name, _)| name == fabric.name()) {
            Some((_, problem)) => problem.clone().map_or(Ok(()), Err),
            None => Err(self.trouble.clone().unwrap_or_default()),
        }
    }

    /// Hosts may share a name, but not a rank.
    pub fn label(&self) -> String {
        let address =
            self.address.as_ref().map(|address| format!(", {address}")).unwrap_or_default();
        format!("{} (rank {}{address})", self.machine.host, self.rank)
    }
}

/// The first process of each host. If there is only one host, each process stands for one.
pub(super) fn each_once(mut processes: Vec<Host>) -> Vec<Host> {
    if processes.iter().any(|process| process.identity != processes[0].identity) {
        let mut seen = BTreeSet::new();
        processes.retain(|process| seen.insert(process.identity.clone()));
    }
    processes
}
