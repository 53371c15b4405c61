//! The hosts of a job that are not like the rest.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;
use spinwire::{Config, Exchange};

use super::hosts::Host;
use crate::Error;
use crate::report::text::plain;

/// How the hosts of a job differ. It displays as text.
#[derive(Debug, Serialize)]
pub struct Differences {
    hosts: usize,
    differences: Vec<Difference>,
}

#[derive(Debug, Serialize)]
struct Difference {
    fact: String,
    /// What most hosts have. In a tie, that of the first.
    usual: String,
    others: Vec<Other>,
}

#[derive(Debug, Serialize)]
struct Other {
    rank: u32,
    host: String,
    value: String,
    #[serde(skip)]
    label: String,
}

/// Every process of the job calls this, and process 0 gets the answer. It opens no fabric.
pub fn differences(config: &Config) -> Result<Option<Differences>, Error> {
    let mut exchange = Exchange::open(config)?;
    let (mut hosts, mut seen) = (Host::gather(&mut exchange, config)?, BTreeSet::new());
    hosts.retain(|host| seen.insert(host.identity.clone()));
    Ok((exchange.process() == 0).then(|| Differences::among(&hosts)))
}

impl Differences {
    fn among(hosts: &[Host]) -> Differences {
        let mut facts = BTreeMap::<&str, Vec<(&Host, &str)>>::new();
        for host in hosts {
            let own = host.facts.iter().map(|(fact, value)| (fact.as_str(), value.as_str()));
            for (fact, value) in own.chain([("errors", host.trouble.as_deref().unwrap_or("none"))])
            {
                facts.entry(fact).or_default().push((host, value));
            }
        }
        let difference = |(fact, values): (&str, Vec<(&Host, &str)>)| {
            let mut counts = BTreeMap::<&str, usize>::new();
            values.iter().for_each(|(_, value)| *counts.entry(value).or_default() += 1);
            let (_, usual) = *values.iter().min_by_key(|(_, value)| Reverse(counts[value]))?;
            let other = |&(host, value): &(&Host, &str)| Other {
                rank: host.rank,
                host: host.machine.host.clone(),
                value: value.into(),
                label: host.label(),
            };
            let others = Vec::from_iter(values.iter().filter(|it| it.1 != usual).map(other));
            (!others.is_empty()).then(|| Difference {
                fact: fact.into(),
                usual: usual.into(),
                others,
            })
        };
        Differences {
            hosts: hosts.len(),
            differences: facts.into_iter().filter_map(difference).collect(),
        }
    }
}

impl fmt::Display for Differences {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Hosts that differ, of the job's {}", self.hosts)?;
        if self.differences.is_empty() {
            writeln!(f, "  none, in MTU, rate, firmware or GID type")?;
        }
        for Difference { fact, usual, others } in &self.differences {
            writeln!(f, "  {}: {}, but", plain(fact), plain(usual))?;
            others.iter().try_for_each(|it| {
                writeln!(f, "    {} on {}", plain(&it.value), plain(&it.label))
            })?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_odd_hosts_are_listed_even_if_the_first_is_one() {
        let host = |(rank, firmware): (u32, &str)| {
            let mut host = Host::default();
            (host.rank, host.machine.host) = (rank, format!("n{rank}"));
            host.facts =
                vec![("firmware".into(), firmware.into()), ("RDMA MTU".into(), "4096".into())];
            host
        };
        let hosts = Vec::from_iter((0..).zip(["20.1", "22.3", "22.3", "\x1b[2J"]).map(host));
        let expected = "Hosts that differ, of the job's 4\n  firmware: 22.3, but\n    20.1 on n0 (rank 0)\n    \\u{1b}[2J on n3 (rank 3)\n";
        assert_eq!(Differences::among(&hosts).to_string(), expected);
    }
}
