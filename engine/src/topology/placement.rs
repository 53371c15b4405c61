//! Which CPU and port each core gets, as a pure function that every process on a host works out
//! alike.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Machine;
use super::claims::CpuClaim;

/// Distances on the firmware's scale, for where it gives none. A port of unknown place may be
/// near, so it comes before one that is known to be on another socket.
const LOCAL: u64 = 10;
const UNKNOWN: u64 = 15;
const REMOTE: u64 = 20;

/// An RDMA port.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Port {
    pub device: String,
    pub number: u8,
    /// The NUMA nodes next to it. None if that is not known.
    pub nodes: Vec<u32>,
    pub megabits: u32,
    pub subnets: Vec<String>,
    /// Why it cannot be used, as words to follow its name.
    pub problem: Option<String>,
}

impl Port {
    pub fn name(&self) -> String {
        format!("{}:{}", self.device, self.number)
    }

    fn distance(&self, machine: &Machine, from: Option<u32>) -> u64 {
        let between = |from, to| match from == to {
            true => LOCAL,
            false => {
                machine.distances.get(&(from, to)).map_or(REMOTE, |&known| known.max(LOCAL + 1))
            }
        };
        from.and_then(|from| self.nodes.iter().map(|&to| between(from, to)).min())
            .unwrap_or(UNKNOWN)
    }
}

/// What a process has and wants.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Demand {
    /// Its mask, which is not empty.
    pub cpus: Vec<u32>,
    /// Those of them that other jobs have claimed.
    pub taken: Vec<u32>,
    /// The NUMA nodes of its CPUs.
    pub nodes: BTreeSet<u32>,
    pub cores: u32,
    pub ports: Vec<Port>,
}

impl Demand {
    fn usable(&self) -> impl Iterator<Item = &Port> + Clone {
        self.ports.iter().filter(|port| port.problem.is_none())
    }

    /// The fastest usable ports on `subnet`, or of all if none is on it.
    fn candidates(&self, subnet: Option<&str>) -> Vec<&Port> {
        let rank = |port: &Port| (is_on(port, subnet), port.megabits);
        let best = self.usable().map(rank).max();
        self.usable().filter(|port| Some(rank(port)) == best).collect()
    }

    /// The best usable port besides `port`. One on another device also survives that device's failure.
    fn spare_for(
        &self,
        port: &Port,
        subnet: Option<&str>,
        distance: impl Fn(&Port) -> u64,
    ) -> Option<&Port> {
        self.usable().filter(|other| other.name() != port.name()).min_by_key(|other| {
            (
                !is_on(other, subnet),
                other.device == port.device,
                Reverse(other.megabits),
                distance(other),
            )
        })
    }
}

fn is_on(port: &Port, subnet: Option<&str>) -> bool {
    port.subnets.iter().any(|own| Some(own.as_str()) == subnet)
}

/// A CPU quota that is less than the CPUs which could be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Quota {
    /// The job's own cores would use it up by spinning.
    Tight,
    /// It takes other threads as well.
    Loose,
}

impl Quota {
    /// What a quota in `thousandths` of a CPU means to so many cores, with a mask of so many CPUs.
    pub fn of(thousandths: u64, cores: usize, cpus: usize) -> Option<Quota> {
        match (thousandths / 1000) as usize {
            whole if whole < cores => Some(Quota::Tight),
            whole if whole < cpus => Some(Quota::Loose),
            _ => None,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct CorePlacement {
    /// `None` if there are too few free CPUs for it to have its own.
    pub cpu: Option<u32>,
    /// Keeps other jobs off that CPU.
    pub claim: Option<Arc<CpuClaim>>,
    /// The job by itself has more cores than CPUs there. This shapes its collectives, so other jobs
    /// have no bearing on it.
    pub is_oversubscribed: bool,
    /// Only if its idling is left to `auto`.
    pub quota: Option<Quota>,
    pub node: Option<u32>,
    pub port: Option<Port>,
    /// Where its links go if that fails.
    pub spare_port: Option<Port>,
    pub reason: String,
}

/// The subnet on which the most hosts have a usable port. Of those it is the one whose slowest host is
/// fastest, and then the one with the most ports near the processes. A core has one port and must reach
/// every other, so a job keeps to one subnet. `None` if no two hosts share any, as on a routed network.
pub(crate) fn shared_subnet<'a>(
    processes: impl IntoIterator<Item = (&'a str, &'a Demand)>,
) -> Option<String> {
    let (mut hosts, mut members) =
        (BTreeSet::new(), BTreeMap::<&str, (BTreeMap<&str, u32>, usize, usize)>::new());
    for (host, demand) in processes {
        hosts.insert(host);
        for port in demand.usable() {
            for subnet in &port.subnets {
                let (rates, near, ports) = members.entry(subnet).or_default();
                let rate = rates.entry(host).or_default();
                *rate = port.megabits.max(*rate);
                *near += usize::from(port.nodes.iter().any(|node| demand.nodes.contains(node)));
                *ports += 1;
            }
        }
    }
    let (subnet, (on_it, ..)) = members.iter().min_by_key(|(_, (rates, near, ports))| {
        Reverse((rates.len(), rates.values().min().copied(), *near, *ports))
    })?;
    (on_it.len() > 1 || hosts.len() == 1).then(|| subnet.to_string())
}

/// How many cores have each CPU, physical core and port so far.
#[derive(Default)]
struct Load {
    cpus: HashMap<u32, u32>,
    cores: HashMap<u32, u32>,
    ports: HashMap<String, u32>,
}

/// The places for the cores of `processes[own]`, all of which are on `machine`.
pub(crate) fn place(
    machine: &Machine,
    processes: &[&Demand],
    own: usize,
    subnet: Option<&str>,
) -> Vec<CorePlacement> {
    place_all(machine, processes, own, subnet).0
}

/// The same, and the CPUs that go to any of the processes.
pub(super) fn place_all(
    machine: &Machine,
    processes: &[&Demand],
    own: usize,
    subnet: Option<&str>,
) -> (Vec<CorePlacement>, BTreeSet<u32>) {
    let (process, taken) = (processes[own], processes.iter().flat_map(|it| &it.taken).copied());
    let taken: BTreeSet<_> = taken.collect();
    let (mut places, mut load) = assign(machine, processes, own, subnet, &BTreeSet::new());
    // Cores that share go unpinned, and so may turn up on any CPU of the mask.
    let is_oversubscribed = process.cpus.iter().any(|cpu| load.cpus.get(cpu) > Some(&1));
    if !taken.is_empty() {
        (places, load) = assign(machine, processes, own, subnet, &taken);
    }
    for place in &mut places {
        let is_shared = |cpu| taken.contains(&cpu) || load.cpus[&cpu] > 1;
        place.is_oversubscribed = is_oversubscribed;
        if is_oversubscribed {
            (place.cpu, place.node) = (None, None);
            place.reason = "unpinned and yielding, since there are more cores than CPUs".into();
        } else if place.cpu.is_some_and(is_shared) && process.cpus.len() == 1 {
            place.reason = "its only CPU, which another job has too".into();
        } else if place.cpu.is_some_and(is_shared) {
            (place.cpu, place.node) = (None, None);
            place.reason = "unpinned, since other jobs have claimed the other CPUs".into();
        }
        place.reason =
            format!("{}; {}", place.reason, explain_port(machine, place, process, subnet));
    }
    (places, load.cpus.into_keys().collect())
}

/// Processes with the least choice go first. A core takes a free CPU, on a free physical core if it
/// can, and of those the nearest to a port. It then takes the nearest port, and of those the least
/// used.
fn assign(
    machine: &Machine,
    processes: &[&Demand],
    own: usize,
    subnet: Option<&str>,
    taken: &BTreeSet<u32>,
) -> (Vec<CorePlacement>, Load) {
    let mut order: Vec<_> = processes.iter().enumerate().collect();
    order.sort_by_key(|(_, process)| process.cpus.len());
    let (mut load, mut places) = (Load::default(), Vec::new());
    taken.iter().for_each(|&cpu| *load.cores.entry(machine.cpu(cpu).core).or_default() += 1);
    for (index, process) in order {
        let ports = process.candidates(subnet);
        let nearest =
            |cpu| ports.iter().map(|port| port.distance(machine, machine.cpu(cpu).node)).min();
        for _ in 0..process.cores {
            let cost = |&&cpu: &&u32| {
                let siblings = load.cores.get(&machine.cpu(cpu).core);
                (load.cpus.get(&cpu), taken.contains(&cpu), siblings, nearest(cpu))
            };
            let Some(&id) = process.cpus.iter().min_by_key(cost) else { continue };
            let cpu = machine.cpu(id);
            let cost = |port: &&&Port| {
                (port.distance(machine, cpu.node), load.ports.get(&port.name()).copied())
            };
            let port = ports.iter().min_by_key(cost).copied();
            if index == own {
                let is_sibling = load.cores.contains_key(&cpu.core);
                let reason = if is_sibling {
                    "a hyperthread, since no physical core is free"
                } else {
                    "a free physical core"
                };
                places.push(CorePlacement {
                    cpu: Some(id),
                    claim: None,
                    is_oversubscribed: false,
                    quota: None,
                    node: cpu.node,
                    port: port.cloned(),
                    spare_port: port
                        .and_then(|port| {
                            process.spare_for(port, subnet, |it| it.distance(machine, cpu.node))
                        })
                        .cloned(),
                    reason: reason.into(),
                });
            }
            *load.cpus.entry(id).or_default() += 1;
            *load.cores.entry(cpu.core).or_default() += 1;
            port.into_iter().for_each(|port| *load.ports.entry(port.name()).or_default() += 1);
        }
    }
    (places, load)
}

fn explain_port(
    machine: &Machine,
    place: &CorePlacement,
    process: &Demand,
    subnet: Option<&str>,
) -> String {
    let Some(port) = &place.port else {
        return if process.ports.is_empty() { "no RDMA port" } else { "no usable RDMA port" }
            .into();
    };
    let (candidates, distance) = (process.candidates(subnet), port.distance(machine, place.node));
    let mut reason = match (&port.nodes[..], place.node) {
        ([], _) => format!("the NUMA node of {} is unknown", port.name()),
        (_, Some(_)) if distance == LOCAL => format!("{} is on the same NUMA node", port.name()),
        ([node, ..], Some(_)) => format!("{} on NUMA node {node} is the nearest port", port.name()),
        ([node, ..], None) => format!("{} is on NUMA node {node}", port.name()),
    };
    let equals =
        candidates.iter().filter(|other| other.distance(machine, place.node) == distance).count();
    if equals > 1 {
        reason += &format!(", and the least used of {equals} equals");
    }
    let is_alike = |other: &Port| is_on(other, subnet) == is_on(port, subnet);
    if process.usable().any(|other| is_alike(other) && other.megabits < port.megabits) {
        reason += "; slower ports are passed over";
    }
    if let Some(subnet) = subnet.filter(|_| !process.usable().all(is_alike)) {
        reason += &format!("; ports outside the job's subnet, {subnet}, are passed over");
    }
    reason
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topology::Cpu;

    /// `nodes` of two physical cores each. CPU `n + 2 * nodes` is the hyperthread of CPU `n`.
    fn machine(nodes: u32) -> Machine {
        let cpu = |id| (id, Cpu { core: id % (2 * nodes), node: Some(id % (2 * nodes) / 2) });
        Machine { cpus: (0..4 * nodes).map(cpu).collect(), ..Machine::default() }
    }

    fn port(device: &str, nodes: &[u32], subnet: &str) -> Port {
        Port {
            device: device.into(),
            number: 1,
            nodes: nodes.into(),
            megabits: 25_000,
            subnets: vec![subnet.into()],
            problem: None,
        }
    }

    fn demand(cpus: impl IntoIterator<Item = u32>, cores: u32, ports: &[Port]) -> Demand {
        Demand {
            cpus: cpus.into_iter().collect(),
            taken: Vec::new(),
            nodes: BTreeSet::new(),
            cores,
            ports: ports.into(),
        }
    }

    /// Each core as its CPU and device, with `-` for none, and processes apart by `|`.
    fn plan(machine: &Machine, processes: &[&Demand], subnet: Option<&str>) -> String {
        let show = |place: CorePlacement| {
            let cpu = place.cpu.map_or("-".into(), |cpu| cpu.to_string());
            cpu + &place.port.map_or(String::new(), |port| port.device)
        };
        let process = |own| {
            place(machine, processes, own, subnet)
                .into_iter()
                .map(show)
                .collect::<Vec<_>>()
                .join(" ")
        };
        (0..processes.len()).map(process).collect::<Vec<_>>().join(" | ")
    }

    #[test]
    fn physical_cores_come_first_and_of_those_the_ones_near_a_device() {
        let all = demand(0..8, 8, &[port("a", &[1], "")]);
        assert_eq!(plan(&machine(2), &[&all], None), "2a 3a 0a 1a 6a 7a 4a 5a");
        let reasons: Vec<_> =
            place(&machine(2), &[&all], 0, None).into_iter().map(|p| p.reason).collect();
        assert_eq!(reasons[0], "a free physical core; a:1 is on the same NUMA node");
        assert_eq!(
            reasons[7],
            "a hyperthread, since no physical core is free; a:1 on NUMA node 1 is the nearest port"
        );
    }

    #[test]
    fn processes_that_share_a_sparse_mask_get_different_cpus_inside_it() {
        let (two, one) = (demand([1, 5, 6, 40], 2, &[]), demand([1, 5, 6, 40], 1, &[]));
        assert_eq!(plan(&machine(2), &[&two, &one, &one], None), "1 6 | 40 | 5");
    }

    #[test]
    fn a_process_with_one_cpu_keeps_it() {
        assert_eq!(
            plan(&machine(1), &[&demand(0..2, 1, &[]), &demand([0], 1, &[])], None),
            "1 | 0"
        );
    }

    #[test]
    fn only_processes_on_crowded_cpus_go_unpinned() {
        let processes = [&demand(0..2, 2, &[]), &demand(0..2, 1, &[]), &demand([7], 1, &[])];
        assert_eq!(plan(&machine(2), &processes, None), "- - | - | 7");
    }

    #[test]
    fn cpus_that_any_process_saw_claimed_are_avoided_and_their_hyperthreads_come_last() {
        let (saw, late) = (Demand { taken: vec![0], ..demand(0..8, 2, &[]) }, demand(0..8, 2, &[]));
        assert_eq!(plan(&machine(2), &[&late, &saw], None), "1 2 | 3 4");
    }

    #[test]
    fn only_cores_that_find_no_free_cpu_go_unpinned_and_the_job_is_not_oversubscribed() {
        let process = Demand { taken: vec![0], ..demand(0..2, 1, &[]) };
        assert_eq!(plan(&machine(1), &[&process; 2], None), "1 | -");
        assert!(!place(&machine(1), &[&process; 2], 1, None)[0].is_oversubscribed);
        let confined = Demand { taken: vec![0], ..demand([0], 1, &[]) };
        assert_eq!(plan(&machine(1), &[&confined], None), "0");
    }

    #[test]
    fn a_quota_counts_only_if_it_is_less_than_the_cpus() {
        let quotas = [500, 1999, 2000, 7999, 8000].map(|quota| Quota::of(quota, 2, 8));
        let (tight, loose) = (Some(Quota::Tight), Some(Quota::Loose));
        assert_eq!(quotas, [tight, tight, loose, loose, None]);
    }

    #[test]
    fn a_dead_port_draws_neither_cores_nor_cpus() {
        let dead = Port { problem: Some("is down".into()), ..port("dead", &[0], "") };
        assert_eq!(
            plan(&machine(2), &[&demand(0..8, 3, &[dead.clone(), port("b", &[1], "")])], None),
            "2b 3b 0b"
        );
        assert_eq!(plan(&machine(2), &[&demand(0..8, 1, &[dead])], None), "0");
    }

    #[test]
    fn a_port_of_unknown_place_ranks_between_a_near_one_and_a_far_one() {
        let process = demand(0..8, 4, &[port("u", &[], ""), port("b", &[1], "")]);
        assert_eq!(plan(&machine(2), &[&process], None), "2b 3b 0u 1u");
        assert!(
            place(&machine(2), &[&process], 0, None)[3]
                .reason
                .ends_with("the NUMA node of u:1 is unknown")
        );
    }

    #[test]
    fn equal_ports_are_shared_out_across_processes() {
        let process = demand(0..4, 1, &[port("a", &[0], ""), port("b", &[0], "")]);
        assert_eq!(plan(&machine(1), &[&process; 4], None), "0a | 1b | 2a | 3b");
    }

    #[test]
    fn of_far_ports_the_firmwares_nearest_is_taken() {
        let mut machine = machine(3);
        machine.distances.extend([((0, 1), 32), ((0, 2), 21)]);
        assert_eq!(
            plan(&machine, &[&demand([0], 1, &[port("b", &[1], ""), port("c", &[2], "")])], None),
            "0c"
        );
    }

    #[test]
    fn of_two_shared_rails_the_one_near_the_job_is_taken() {
        let rails = [port("a", &[0], "A"), port("b", &[1], "B")];
        let confined = Demand { nodes: [1].into(), ..demand(2..4, 1, &rails) };
        assert_eq!(
            shared_subnet([("here", &confined), ("there", &confined)]).as_deref(),
            Some("B")
        );
    }

    #[test]
    fn a_faster_port_beats_a_nearer_one_on_any_subnet() {
        for subnet in ["A", "B"] {
            let fast = Port { megabits: 200_000, ..port("fast", &[1], subnet) };
            let process =
                Demand { nodes: [0].into(), ..demand(0..2, 2, &[port("slow", &[0], "A"), fast]) };
            let shared = shared_subnet([("here", &process), ("there", &process)]);
            assert_eq!(plan(&machine(2), &[&process], shared.as_deref()), "0fast 1fast");
            assert_eq!(plan(&machine(2), &[&process], None), "0fast 1fast");
        }
    }

    #[test]
    fn a_subnet_that_the_peers_share_beats_a_nearer_port() {
        let here = demand([0], 1, &[port("storage", &[0], "A"), port("mpi", &[1], "B")]);
        let there = demand([0], 1, &[port("only", &[0], "B")]);
        let subnet = shared_subnet([("here", &here), ("here", &here), ("there", &there)]);
        assert_eq!(subnet.as_deref(), Some("B"));
        assert_eq!(plan(&machine(2), &[&here], subnet.as_deref()), "0mpi");
        let routed = demand([0], 1, &[port("only", &[0], "C")]);
        assert_eq!(shared_subnet([("here", &here), ("there", &routed)]), None);
    }
}
