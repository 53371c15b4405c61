//! Accepting a cluster: how its hosts differ, and how every pair of them does.
//!
//! The processes agree on each step through the job's [`Exchange`], so that a fabric which is dead
//! between some of them stops nobody else.

mod differences;
mod hosts;
mod matrix;
mod report;
mod trial;
mod verdict;

use std::time::Duration;

pub use differences::{Differences, differences};
use hosts::{Host, PATIENCE, gather};
pub use report::Acceptance;
use spinwire::datagram::{Endpoint, Options};
use spinwire::{Config, Core, Exchange, FabricKind, Rank};
use trial::Half;
pub use verdict::Thresholds;

use crate::Error;
use crate::plan::Plan;

const CLOSING: Duration = Duration::from_secs(1);

/// Measures every pair of hosts. Every process of the job calls this, and process 0 gets the
/// report.
pub fn accept(plan: &Plan, thresholds: Thresholds) -> Result<Option<Acceptance>, Error> {
    let mut exchange = Exchange::open(&plan.config)?;
    let own = exchange.process();
    let hosts = hosts::each_once(Host::gather(&mut exchange, &plan.config)?);
    if hosts.len() < 2 {
        return Err(Error::Unsuitable(
            "pairs needs at least 2 hosts or processes; the job has 1".into(),
        ));
    } else if own == 0 {
        plan.progress.show();
    }
    let fabric = choose_fabric(&hosts);
    let config = plan.config.clone().fabric(fabric.name()).cores(1);
    let here = hosts.iter().find(|host| host.rank == own);
    let problem = here.and_then(|host| obstacle(host, fabric, &config));
    let problems = gather(&mut exchange, &problem, PATIENCE)?;
    let members: Vec<_> = hosts
        .iter()
        .map(|host| host.rank)
        .filter(|&rank| problems[rank as usize].is_none())
        .collect();

    let mut core = join(&mut exchange, config, &members)?;
    let (rounds, mut halves, mut cut_short) =
        (members.len().next_multiple_of(2).saturating_sub(1), Vec::new(), None);
    for round in 0..rounds {
        plan.progress.begin(format!("round {} of {rounds}", round + 1), (round, rounds), None);
        let half = core.as_mut().and_then(|core| {
            let partner = partner(core.rank().0 as usize, members.len(), round)?;
            Some(([own, members[partner]], trial::run(core, plan, fabric, Rank(partner as u32))))
        });
        match gather::<Option<([u32; 2], Half)>>(
            &mut exchange,
            &half,
            trial::limit(plan) + PATIENCE,
        ) {
            Ok(all) => halves.extend(all.into_iter().flatten().filter(|_| own == 0)),
            Err(error) => {
                cut_short = Some(error.to_string());
                break;
            }
        }
    }
    // What could not be delivered is in the report.
    core.map(|core| core.close_within(CLOSING));
    let findings = verdict::judge(&hosts, &problems, halves, thresholds);
    Ok((own == 0).then(|| Acceptance::new(plan, fabric, &hosts, findings, cut_short)))
}

/// The best that the settings allow and any host has. A host without it is a bad one.
fn choose_fabric(hosts: &[Host]) -> FabricKind {
    let is_one_host = hosts.iter().all(|host| host.identity == hosts[0].identity);
    let all = [FabricKind::Shm, FabricKind::Verbs, FabricKind::Xdp, FabricKind::Udp];
    let mut fit = all.into_iter().skip(usize::from(!is_one_host));
    let usable = fit.clone().find(|&fabric| hosts.iter().any(|host| host.can_use(fabric).is_ok()));
    usable.or_else(|| fit.find(|&fabric| hosts[0].is_allowed(fabric))).unwrap_or(FabricKind::Shm)
}

/// Opening it alone spares the others a job that this host would fail.
fn obstacle(host: &Host, fabric: FabricKind, config: &Config) -> Option<String> {
    let open = || match fabric {
        FabricKind::Shm => Ok(()),
        _ => {
            Endpoint::open(config, Options::default()).map(drop).map_err(|error| error.to_string())
        }
    };
    host.can_use(fabric)
        .and_then(|()| open())
        .err()
        .map(|why| format!("it cannot use {fabric}: {why}"))
}

/// Forms a job of the members. The other processes only keep the exchange going.
fn join(exchange: &mut Exchange, config: Config, members: &[u32]) -> Result<Option<Core>, Error> {
    let index = members.iter().position(|&member| member == exchange.process());
    let seats = index.map(|index| {
        spinwire::join_by(config, index as u32, members.len() as u32, |own, all| {
            let everyone = exchange.allgather(own, PATIENCE).map_err(std::io::Error::other)?;
            let given: Vec<_> =
                members.iter().flat_map(|&member| &everyone[member as usize]).copied().collect();
            if given.len() != all.len() {
                return Err(std::io::Error::other("a host has given up"));
            }
            all.copy_from_slice(&given);
            Ok(())
        })
    });
    while exchange.allgather(&[], PATIENCE)?.iter().any(|bytes| !bytes.is_empty()) {}
    Ok(seats.transpose()?.into_iter().flatten().next().map(|seat| seat.open()).transpose()?)
}

/// A round robin, in which all meet once. With an odd number, one sits out in each round.
fn partner(own: usize, members: usize, round: usize) -> Option<usize> {
    let last = members.next_multiple_of(2) - 1;
    let other = match own {
        _ if own == last => round,
        _ if own == round => last,
        _ => (2 * round + last - own) % last,
    };
    (other < members).then_some(other)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pair_meets_once_and_nobody_twice_in_a_round() {
        for members in 2..40_usize {
            let mut met = std::collections::BTreeSet::new();
            for (round, own) in (0..members.next_multiple_of(2) - 1)
                .flat_map(|it| (0..members).map(move |own| (it, own)))
            {
                if let Some(other) = partner(own, members, round) {
                    assert!(
                        other != own
                            && partner(other, members, round) == Some(own)
                            && met.insert((own, other))
                    );
                }
            }
            assert_eq!(met.len(), members * (members - 1));
        }
    }
}
