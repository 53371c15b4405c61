//! Recognising a task of a launcher that offers no way to meet the other tasks.
//!
//! Each would otherwise run as a job of its own, and its collectives would give wrong results. Only
//! variables that a launcher sets for its tasks count, and none that a batch script has too.

use super::pals;
use crate::config::{Environment, RANK, ROOT, SIZE, number};
use crate::error::Error;

/// A variable that shows one of several tasks once it reaches some value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Evidence {
    launcher: &'static str,
    variable: &'static str,
    least: u32,
}

const fn size(launcher: &'static str, variable: &'static str) -> Evidence {
    Evidence { launcher, variable, least: 2 }
}

const fn rank(launcher: &'static str, variable: &'static str) -> Evidence {
    Evidence { launcher, variable, least: 1 }
}

/// These start their own daemons through those below, and a task inherits the daemon's variables.
const INNER: &[Evidence] = &[
    size("Open MPI", "OMPI_COMM_WORLD_SIZE"),
    rank("Open MPI", "OMPI_COMM_WORLD_RANK"),
    size("MVAPICH", "MV2_COMM_WORLD_SIZE"),
    size("Flux", "FLUX_JOB_SIZE"),
    rank("Flux", "FLUX_TASK_RANK"),
    size("a PMI launcher", "PMI_SIZE"),
    rank("a PMI launcher", "PMI_RANK"),
    rank("a PMI launcher", "PMI_ID"),
    size("Hydra", "MPI_LOCALNRANKS"),
    rank("a PMIx launcher", "PMIX_RANK"),
];

/// ALPS and `blaunch` do not tell a task the job's size.
const OUTER: &[Evidence] = &[
    size("PALS", "PALS_LOCAL_SIZE"),
    rank("PALS", "PALS_RANKID"),
    size("PALS", pals::FILE),
    rank("ALPS", "ALPS_APP_PE"),
    size("LSF's jsrun", "JSM_NAMESPACE_SIZE"),
    rank("LSF's jsrun", "JSM_NAMESPACE_RANK"),
    // It counts from 1.
    Evidence { launcher: "LSF's blaunch", variable: "LSF_PM_TASKID", least: 2 },
    size("Slurm", "SLURM_STEP_NUM_TASKS"),
    rank("Slurm", "SLURM_PROCID"),
];

impl Evidence {
    /// What shows that this process is one of several tasks, if anything does.
    pub(super) fn find(environment: &Environment) -> Option<Evidence> {
        let value = |it: &Evidence| {
            let text = environment.get(it.variable).ok()??;
            if it.variable == pals::FILE { pals::tasks(text) } else { number(text).ok() }
        };
        let has_inner = INNER.iter().any(|it| value(it).is_some());
        let innermost = if has_inner { INNER } else { OUTER };
        innermost.iter().copied().find(|it| value(it) >= Some(it.least))
    }

    pub fn error(&self) -> Error {
        let problem = format_args!(
            "shows that {} started this process as one of several tasks, but it offers no way to \
             join them; turn on its PMI-1 or PMIx support, or set {RANK}, {SIZE} and {ROOT} in \
             each task; for a job of one process, set {RANK}=0 and {SIZE}=1",
            self.launcher
        );
        Error::setting(self.variable, problem)
    }
}
