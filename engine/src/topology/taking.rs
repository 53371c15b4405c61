//! From a job's plan to claimed CPUs, while other jobs may be claiming theirs.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Machine;
use super::claims::{CpuClaim, taken};
use super::placement::{CorePlacement, Demand, place, place_all};

/// Like [`place`], and claims each CPU. A core whose CPU another job has taken since the first round
/// moves to one that is outside the plan, so no other process of its job need hear of that.
///
/// A process that `pins` no thread claims a CPU only if it can run on no other.
pub(crate) fn take_places(
    machine: &Machine,
    processes: &[&Demand],
    own: usize,
    subnet: Option<&str>,
    pins: bool,
) -> Vec<CorePlacement> {
    let (mut places, mut planned) = place_all(machine, processes, own, subnet);
    for core in places.iter_mut().filter(|core| !core.is_oversubscribed) {
        if let [only] = processes[own].cpus[..] {
            core.claim = CpuClaim::even_if_taken(only).map(Arc::new);
        } else if pins {
            core.claim = core.cpu.and_then(CpuClaim::if_free).map(Arc::new);
            if core.claim.is_none() {
                move_aside(core, machine, processes[own], subnet, &mut planned);
            }
        }
    }
    places
}

/// Each try adds a CPU to `avoided`, until none is left and the core goes unpinned.
fn move_aside(
    core: &mut CorePlacement,
    machine: &Machine,
    process: &Demand,
    subnet: Option<&str>,
    avoided: &mut BTreeSet<u32>,
) {
    // One that was left without a CPU keeps its share of the ports, unless it finds one now.
    let had_none = core.cpu.is_none();
    loop {
        avoided.extend(taken(&process.cpus));
        let alone =
            Demand { cores: 1, taken: avoided.iter().copied().collect(), ..process.clone() };
        let Some(mut other) = place(machine, &[&alone], 0, subnet).pop() else { return };
        avoided.extend(other.cpu);
        other.claim = other.cpu.and_then(CpuClaim::if_free).map(Arc::new);
        if other.cpu.is_none() && had_none {
            return;
        } else if other.cpu.is_none() || other.claim.is_some() {
            return *core = other;
        }
    }
}
