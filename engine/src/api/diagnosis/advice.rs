//! What is wrong with a machine, and how to mend it.

use serde::Serialize;

use super::Diagnosis;
use crate::sys::udp::WANTED_BUFFER;
use crate::transport::net::driver::{PortInfo, locked_bytes_for};

#[derive(Debug, Serialize)]
pub(super) struct Problem {
    pub problem: String,
    pub remedy: String,
}

fn problem(problem: String, remedy: impl Into<String>) -> Option<Problem> {
    Some(Problem { problem, remedy: remedy.into() })
}

/// `kernel_ports` are those that the kernel calls active.
pub(super) fn problems(diagnosis: &Diagnosis, kernel_ports: &[String]) -> Vec<Problem> {
    let is_listed = |name: &&String| diagnosis.ports.iter().any(|port| port.name() == **name);
    let unseen = kernel_ports.iter().filter(|name| !is_listed(name)).filter_map(|name| {
        let remedy = match cfg!(feature = "verbs") {
            true => {
                "install its provider (ibverbs-providers); in a container, pass in /dev/infiniband"
            }
            false => "build spinwire with its `verbs` feature",
        };
        problem(format!("{name} is active, but spinwire cannot see it and would use UDP"), remedy)
    });
    let others = [
        fabrics(diagnosis),
        memlock(diagnosis),
        cpus(diagnosis),
        quota(diagnosis),
        udp_buffer(diagnosis),
        single_copy(diagnosis),
        xdp(diagnosis),
    ];
    diagnosis
        .ports
        .iter()
        .filter_map(port)
        .chain(unseen)
        .chain(others.into_iter().flatten())
        .collect()
}

fn port(port: &PortInfo) -> Option<Problem> {
    let fault = port.problem.as_deref().filter(|fault| !fault.starts_with("is left out"))?;
    let remedy = match (port.state, port.link_layer) {
        _ if fault.contains("EFA") || fault.contains("iWARP") => {
            "nothing is needed, since UDP is used instead"
        }
        ("unknown", _) => "check that you may read and write /dev/infiniband/uverbs*",
        ("initializing", _) => "start a subnet manager (opensm) on its network",
        ("down", "Ethernet") => {
            "check the cable, and bring its interface up with `ip link set NAME up`"
        }
        ("down", _) => {
            "check the cable and the switch port, or ignore this if it is meant to be unused"
        }
        _ if port.gids.is_empty() => "give its interface an IP address",
        _ => "change the setting, or use another port",
    };
    problem(format!("{} {fault}", port.name()), remedy)
}

fn fabrics(diagnosis: &Diagnosis) -> Option<Problem> {
    let remedy = "allow more in SPINWIRE_FABRIC and SPINWIRE_DEVICE, or unset them";
    problem("no fabric is usable".into(), remedy)
        .filter(|_| diagnosis.fabrics.iter().all(|fabric| !fabric.usable))
}

fn memlock(diagnosis: &Diagnosis) -> Option<Problem> {
    let limit = diagnosis.limits.as_ref()?.locked_bytes?;
    let mtu =
        diagnosis.ports.iter().filter(|port| port.problem.is_none()).map(|port| port.mtu).max()?;
    let [least, best] = locked_bytes_for(mtu as usize).map(|bytes| bytes * diagnosis.cores.len());
    let effect = match limit {
        _ if limit >= best => return None,
        _ if limit >= least => {
            format!("so queues are shorter than with {} KiB", best.div_ceil(1024))
        }
        _ => format!("but verbs needs at least {} KiB", least.div_ceil(1024)),
    };
    let remedy = "raise memlock in /etc/security/limits.conf, with LimitMEMLOCK=infinity for a service \
                  such as slurmd, or with --ulimit memlock=-1 for a container";
    problem(format!("`ulimit -l` is {} KiB, {effect}", limit >> 10), remedy)
}

fn cpus(diagnosis: &Diagnosis) -> Option<Problem> {
    let (cores, cpus) = (diagnosis.cores.len(), diagnosis.allowed_cpus.len());
    let remedy =
        "use fewer cores, or ask the launcher for more CPUs (srun -c, mpirun --bind-to none)";
    problem(format!("{cores} cores share {cpus} CPUs, so they yield instead of spinning"), remedy)
        .filter(|_| cores > cpus)
}

fn quota(diagnosis: &Diagnosis) -> Option<Problem> {
    let cores = diagnosis.cores.len();
    let quota = diagnosis.limits.as_ref()?.cpu_quota.filter(|&quota| quota < cores as f64)?;
    let remedy =
        "raise the quota (docker --cpus, a pod's CPU limit), or limit CPUs by a cpuset instead";
    problem(
        format!(
            "the CPU quota is {quota} for {cores} cores, so when all are busy they will be paused for many milliseconds at a time"
        ),
        remedy,
    )
}

fn xdp(diagnosis: &Diagnosis) -> Option<Problem> {
    let row = diagnosis
        .fabrics
        .iter()
        .find(|row| row.name == "xdp" && !row.usable && diagnosis.wants_xdp)?;
    let remedy = match row.reason.contains("CAP_") {
        true => {
            "run as root, or `setcap cap_net_raw,cap_net_admin,cap_bpf,cap_perfmon+ep PROGRAM`; several processes on one interface need cap_sys_admin too"
        }
        false => "name udp in its place, or another interface in SPINWIRE_DEVICE",
    };
    problem(format!("cannot use xdp: {}", row.reason), remedy)
}

fn single_copy(diagnosis: &Diagnosis) -> Option<Problem> {
    let obstacle = diagnosis.limits.as_ref()?.single_copy_obstacle.as_ref()?;
    let remedy = match obstacle.rsplit(' ').next() {
        Some("1") => "start the job with `spinwire run`, or sysctl -w kernel.yama.ptrace_scope=0",
        Some("2" | "3") => "use buffers from Core::alloc, which do not need it",
        _ => "allow it in the container (--cap-add SYS_PTRACE), or use buffers from Core::alloc",
    };
    problem(format!("long messages on this host take two copies, since {obstacle}"), remedy)
}

/// It matters only where UDP would carry the traffic.
fn udp_buffer(diagnosis: &Diagnosis) -> Option<Problem> {
    let bytes =
        diagnosis.limits.as_ref()?.udp_buffer_bytes.filter(|&bytes| bytes < WANTED_BUFFER)?;
    let uses_udp = diagnosis.cores.iter().any(|core| core.device.is_none())
        && diagnosis.fabrics.iter().any(|f| f.name == "udp" && f.usable);
    let remedy =
        format!("sysctl -w net.core.rmem_max={WANTED_BUFFER} net.core.wmem_max={WANTED_BUFFER}");
    problem(
        format!(
            "sockets hold only {} KiB, which limits UDP's bandwidth between hosts",
            bytes >> 10
        ),
        remedy,
    )
    .filter(|_| uses_udp)
}

#[cfg(test)]
mod tests {
    use super::super::limits::Limits;
    use super::*;
    use crate::Config;
    use crate::bootstrap::survey::Survey;

    fn advice(states: &[&'static str], limits: Limits, kernel_ports: &[String]) -> Vec<String> {
        let port = |(port, &state): (u8, &&'static str)| {
            let problem = (state != "active").then(|| format!("is {state}"));
            PortInfo {
                device: "mlx5_0".into(),
                port,
                state,
                mtu: 4096,
                problem,
                ..PortInfo::default()
            }
        };
        let ports = (1..).zip(states).map(port).collect();
        let survey =
            Survey { machine: Default::default(), cpus: vec![0, 1], ports, no_verbs: None };
        let config = Config::default().cores(2);
        let diagnosis =
            Diagnosis::new(&config, &config.parse().unwrap(), survey, None, Some(limits));
        problems(&diagnosis, kernel_ports)
            .into_iter()
            .map(|p| format!("{}: {}", p.problem, p.remedy))
            .collect()
    }

    #[test]
    fn a_sound_machine_has_no_problems() {
        let limits =
            Limits { cpu_quota: Some(2.0), udp_buffer_bytes: Some(1), ..Limits::default() };
        assert_eq!(advice(&["active"], limits, &["mlx5_0:1".into()]), [""; 0]);
    }

    #[test]
    fn each_fault_comes_with_its_remedy() {
        let single_copy_obstacle = Some("Yama's ptrace_scope is 1".into());
        let limits = Limits { cpu_quota: Some(0.5), single_copy_obstacle, ..Limits::default() };
        let found = advice(&["down", "initializing"], limits, &["efa_0:1".into()]);
        let expected = [
            "mlx5_0:1 is down: check the cable",
            "mlx5_0:2 is initializing: start a subnet manager",
            "efa_0:1 is active, but spinwire cannot see it",
            "the CPU quota is 0.5 for 2 cores",
            "long messages on this host take two copies, since Yama's ptrace_scope is 1: start the",
        ];
        assert!(
            found.len() == 5 && found.iter().zip(expected).all(|(f, e)| f.starts_with(e)),
            "{found:#?}"
        );
    }

    #[test]
    #[cfg(feature = "verbs")]
    fn a_low_memlock_limit_says_how_much_is_needed() {
        let found =
            advice(&["active"], Limits { locked_bytes: Some(64 << 10), ..Limits::default() }, &[]);
        assert!(
            found[0].starts_with(
                "`ulimit -l` is 64 KiB, but verbs needs at least 1584 KiB: raise memlock"
            ),
            "{found:?}"
        );
    }
}
