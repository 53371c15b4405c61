//! Which CPU each core gets, as a pure function that every process on a host works out alike.

use std::collections::HashMap;

/// A process's mask, which is not empty, and the number of its cores.
pub(crate) struct Demand<'a> {
    pub cpus: &'a [u32],
    pub cores: u32,
}

/// The CPUs for the cores of `processes[own]`, or `None` if they cannot each have their own.
///
/// Processes with the least choice go first, and each core takes the least loaded CPU that it may.
pub(crate) fn place(processes: &[Demand<'_>], own: usize) -> Option<Vec<u32>> {
    let mut order: Vec<_> = processes.iter().enumerate().collect();
    order.sort_by_key(|(_, process)| process.cpus.len());
    let (mut load, mut chosen) = (HashMap::<u32, u32>::new(), Vec::new());
    for (index, process) in order {
        for _ in 0..process.cores {
            let cpu = *process.cpus.iter().min_by_key(|cpu| load.get(cpu))?;
            *load.entry(cpu).or_default() += 1;
            chosen.extend((index == own).then_some(cpu));
        }
    }
    // Cores that share go unpinned, and so may turn up on any CPU of the mask.
    let is_crowded = processes[own].cpus.iter().any(|cpu| load.get(cpu) > Some(&1));
    (!is_crowded).then_some(chosen)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(processes: &[(&[u32], u32)]) -> Vec<Option<Vec<u32>>> {
        let demands: Vec<_> =
            processes.iter().map(|&(cpus, cores)| Demand { cpus, cores }).collect();
        (0..demands.len()).map(|own| place(&demands, own)).collect()
    }

    #[test]
    fn processes_that_share_a_sparse_mask_get_different_cpus_inside_it() {
        let mask = &[2, 5, 9, 40][..];
        assert_eq!(plan(&[(mask, 2), (mask, 1)]), [Some(vec![2, 5]), Some(vec![9])]);
    }

    #[test]
    fn a_process_with_one_cpu_keeps_it() {
        assert_eq!(plan(&[(&[0, 1], 1), (&[0], 1)]), [Some(vec![1]), Some(vec![0])]);
    }

    #[test]
    fn only_processes_on_crowded_cpus_go_unpinned() {
        assert_eq!(plan(&[(&[0, 1], 2), (&[0, 1], 1), (&[7], 1)]), [None, None, Some(vec![7])]);
    }
}
