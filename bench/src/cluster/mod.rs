//! Accepting a cluster: how its hosts differ, and how every pair of them does.
//!
//! The processes agree on each step through the job's [`Exchange`], so that a fabric which is dead
//! between some of them stops nobody else.

mod analysis;
mod differences;
mod hosts;
mod matrix;
mod pair_test;
mod report;

use std::time::Duration;

pub use analysis::Thresholds;
pub use differences::{Differences, differences};
use hosts::{GRACE, Host, allgather, read_all};
use pair_test::Half;
pub use report::Acceptance;
use spinwire::datagram::{Endpoint, Options};
use spinwire::{Config, Core, Exchange, FabricKind, Rank};

use crate::Error;
use crate::plan::Plan;

const CLOSING: Duration = Duration::from_secs(1);

/// Measures every pair of hosts. Every process of the job calls this, and process 0 gets the
/// report.
/// `is_ready` runs there first, and may call it all off.
pub fn accept(
    plan: &Plan,
    thresholds: Thresholds,
    is_ready: impl FnOnce() -> Result<(), Error>,
) -> Result<Option<Acceptance>, Error> {
    let mut exchange = Exchange::open(&plan.config)?;
    let own = exchange.process();
    let hosts = hosts::each_once(Host::gather(&mut exchange, &plan.config)?);
    if hosts.len() < 2 {
        return Err(Error::Unsuitable(
            "pairs needs at least 2 hosts or processes; the job has 1".into(),
        ));
    } else if own == 0 {
        is_ready()?;
        plan.progress.show();
    }
    let fabric = choose_fabric(&hosts, &plan.config);
    let config = plan.config.clone().fabric(fabric.name()).cores(1);
    let here = hosts.iter().find(|host| host.rank == own);
    let problem = here.and_then(|host| obstacle(host, fabric, &config));
    let problems = allgather(&mut exchange, &problem)?;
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
            Some((
                [own, members[partner]],
                pair_test::run(core, plan, fabric, Rank(partner as u32)),
            ))
        });
        match exchange.gather(&serde_json::to_vec(&half)?, pair_test::limit(plan) + GRACE) {
            Ok(all) => {
                halves.extend(read_all::<Option<([u32; 2], Half)>>(&all)?.into_iter().flatten())
            }
            Err(error) => {
                cut_short = Some(error.to_string());
                break;
            }
        }
    }
    // What could not be delivered is in the report.
    core.map(|core| core.close_within(CLOSING));
    let findings = analysis::judge(&hosts, &problems, halves, thresholds);
    Ok((own == 0).then(|| Acceptance::new(plan, fabric, &hosts, findings, cut_short)))
}

/// The best that any host has and the settings allow. A host without it is a bad one. If none has
/// any, it is the best of those that were named.
fn choose_fabric(hosts: &[Host], config: &Config) -> FabricKind {
    let is_one_host = hosts.iter().all(|host| host.identity == hosts[0].identity);
    let all = [FabricKind::Shm, FabricKind::Verbs, FabricKind::Xdp, FabricKind::Udp];
    let fit = all.into_iter().skip(usize::from(!is_one_host));
    let usable = fit.clone().find(|&fabric| hosts.iter().any(|host| host.can_use(fabric).is_ok()));
    let list =
        config.changes().into_iter().find(|it| it.0 == "SPINWIRE_FABRIC").unwrap_or_default().1;
    let is_named =
        |fabric: &FabricKind| !list.contains('^') && list.to_lowercase().contains(fabric.name());
    // UDP comes with XDP, and must not stand in for it.
    let xdp = Some(FabricKind::Xdp).filter(|it| {
        is_named(it) && usable == Some(FabricKind::Udp) && !is_named(&FabricKind::Udp)
    });
    xdp.or(usable).or_else(|| all.into_iter().find(is_named)).unwrap_or(FabricKind::Udp)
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
            let everyone = exchange.allgather(own, GRACE).map_err(std::io::Error::other)?;
            let given: Vec<_> =
                members.iter().flat_map(|&member| &everyone[member as usize]).copied().collect();
            if given.len() != all.len() {
                return Err(std::io::Error::other("a host has given up"));
            }
            all.copy_from_slice(&given);
            Ok(())
        })
    });
    while exchange.allgather(&[], GRACE)?.iter().any(|bytes| !bytes.is_empty()) {}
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
