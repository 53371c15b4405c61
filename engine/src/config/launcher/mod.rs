//! Which launcher started this process, by the variables that it has set.

mod pals;
mod unsupported;

use self::unsupported::Evidence;
use super::{Environment, MAX_RANKS, RootAddress, number};
use crate::error::{Error, Result};

/// The root takes the first free one of this many ports, and the others try each.
pub(crate) const ROOT_PORTS: u16 = 4;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Launcher {
    /// MPICH's `mpiexec`, and `srun --mpi=pmi2`.
    Pmi { socket: i32, process: u32, processes: u32 },
    /// `mpiexec -pmi-port`, which tells a process its place once that has connected.
    PmiPort { address: String, id: u32 },
    /// Open MPI's `mpirun`, and `srun --mpi=pmix`.
    Pmix,
    /// Plain `srun` and `torchrun`, which carry no data between processes.
    Plain(Plain),
    /// One that cannot be joined. That is an error only on joining, since the program may yet
    /// choose to be alone, or bring its own exchange.
    Unsupported(Evidence),
}

/// What goes into `remote` and `name` must be the same on every host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Plain {
    pub process: u32,
    pub processes: u32,
    /// `None` if all are on one host.
    pub remote: Option<Remote>,
    /// Tells this job from others of the same user.
    pub name: String,
}

/// Where the processes of several hosts meet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Remote {
    pub host: String,
    /// The first to try.
    pub port: u16,
    /// Whether this process is the one that listens there, if that need not be process 0.
    pub is_root: Option<bool>,
    /// Whether the root listens on every interface. Other hosts may know it by another address.
    pub listens_everywhere: bool,
}

impl Launcher {
    /// Launchers run inside each other, so the one that is usually innermost is looked for first.
    /// A job of one process, such as a shell under `srun`, is no job.
    pub fn detect(environment: &Environment) -> Result<Option<Launcher>> {
        type Look = fn(&Marks<'_>) -> Result<Option<Launcher>>;
        // Job scripts set torch's variables by hand too, so only its own id puts it ahead.
        let order: [Look; 4] = match environment.get("TORCHELASTIC_RUN_ID")? {
            Some(_) => [torchrun, pmi, pmix, srun],
            None => [pmi, pmix, torchrun, srun],
        };
        let is_alone = |found: &Result<Launcher>| {
            matches!(
                found,
                Ok(Launcher::Pmi { processes: 1, .. }
                    | Launcher::Plain(Plain { processes: 1, .. }))
            )
        };
        let mut found = order.iter().filter_map(|look| look(&Marks(environment)).transpose());
        let joinable = found.find(|found| !is_alone(found)).transpose()?;
        Ok(joinable.or_else(|| Evidence::find(environment).map(Launcher::Unsupported)))
    }
}

/// The variables that launchers set.
struct Marks<'a>(&'a Environment);

impl Marks<'_> {
    fn whole(&self, name: &'static str) -> Result<Option<u32>> {
        self.0
            .get(name)?
            .map(|text| number(text).map_err(|problem| Error::setting(name, problem)))
            .transpose()
    }

    fn place(&self, rank: &'static str, size: &'static str) -> Result<(u32, u32)> {
        match (self.whole(rank)?, self.whole(size)?) {
            (Some(process), Some(processes @ ..=MAX_RANKS)) if process < processes => {
                Ok((process, processes))
            }
            _ => Err(Error::setting(rank, format!("must be set, and less than {size}"))),
        }
    }
}

fn torchrun(marks: &Marks<'_>) -> Result<Option<Launcher>> {
    let [host, port, rank, size] =
        ["MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE"].map(|name| marks.0.get(name));
    let (Ok(Some(host)), Ok(Some(port)), Ok(Some(_)), Ok(Some(_))) = (host, port, rank, size)
    else {
        return Ok(None);
    };
    let (process, processes) = marks.place("RANK", "WORLD_SIZE")?;
    let taken: u16 = port
        .parse()
        .map_err(|_| Error::setting("MASTER_PORT", format!("{port:?} is not a port")))?;
    let port = if taken > u16::MAX - ROOT_PORTS { taken - ROOT_PORTS } else { taken + 1 };
    // MASTER_ADDR is typed for each host, and is often `localhost` on the first. Only where the
    // variables were set by hand does that show a job on one host.
    let local = marks.whole("LOCAL_WORLD_SIZE")?;
    let listens_everywhere = local.is_some() || !RootAddress::tcp(host, port).is_loopback();
    let remote = Remote { host: host.into(), port, is_root: None, listens_everywhere };
    // Not TORCHELASTIC_RESTART_COUNT, in which each host counts its own failures.
    let name = format!("torchrun/{taken}");
    let remote = (local != Some(processes)).then_some(remote);
    Ok(Some(Launcher::Plain(Plain { process, processes, remote, name })))
}

fn pmi(marks: &Marks<'_>) -> Result<Option<Launcher>> {
    let Some(socket) = marks.whole("PMI_FD")? else { return pmi_port(marks) };
    let (process, processes) = marks.place("PMI_RANK", "PMI_SIZE")?;
    Ok(Some(Launcher::Pmi { socket: socket as i32, process, processes }))
}

fn pmi_port(marks: &Marks<'_>) -> Result<Option<Launcher>> {
    let Some(address) = marks.0.get("PMI_PORT")? else { return Ok(None) };
    let is_alone = marks.whole("PMI_SIZE")? == Some(1);
    let id = marks.whole("PMI_ID")?.filter(|_| !is_alone);
    Ok(id.map(|id| Launcher::PmiPort { address: address.into(), id }))
}

fn pmix(marks: &Marks<'_>) -> Result<Option<Launcher>> {
    let Some(namespace) = marks.0.get("PMIX_NAMESPACE")? else { return Ok(None) };
    // Another launcher may have been started from a step of one task.
    let is_slurms = namespace.starts_with("slurm.pmix.");
    let size = if is_slurms { "SLURM_STEP_NUM_TASKS" } else { "OMPI_COMM_WORLD_SIZE" };
    Ok((marks.whole(size)? != Some(1)).then_some(Launcher::Pmix))
}

fn srun(marks: &Marks<'_>) -> Result<Option<Launcher>> {
    // MPI launchers start their own daemons with `srun`, and the program inherits that step.
    let is_under_mpi = marks
        .0
        .get("PMI_FD")?
        .or(marks.0.get("PMI_PORT")?)
        .or(marks.0.get("PMIX_NAMESPACE")?)
        .is_some();
    let Some(hosts) = marks.0.get("SLURM_STEP_NODELIST")?.filter(|_| !is_under_mpi) else {
        return Ok(None);
    };
    let (process, processes) = marks.place("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")?;
    let (job, step) =
        (marks.whole("SLURM_JOB_ID")?.unwrap_or(0), marks.whole("SLURM_STEP_ID")?.unwrap_or(0));
    // Below the ports that Linux gives out by itself.
    let port = 20_000 + (job.wrapping_mul(16).wrapping_add(step) % 3000) as u16 * ROOT_PORTS;
    // Task 0 may be on any host of the list, but each host has a first task.
    let host = first_host(hosts);
    let is_first_here = marks.whole("SLURM_LOCALID")?.unwrap_or(0) == 0;
    let is_root = marks.0.get("SLURMD_NODENAME")?.map(|own| own == host && is_first_here);
    let remote = Remote { host, port, is_root, listens_everywhere: true };
    let remote = (marks.whole("SLURM_STEP_NUM_NODES")? != Some(1)).then_some(remote);
    let name = format!("srun/{job}/{step}");
    Ok(Some(Launcher::Plain(Plain { process, processes, remote, name })))
}

/// The first name in a Slurm host list, such as `n07` in `n[07-09,12],m1`.
fn first_host(list: &str) -> String {
    let (mut host, mut in_brackets, mut is_first) = (String::new(), false, true);
    for c in list.chars() {
        match c {
            '[' | ']' => (in_brackets, is_first) = (c == '[', true),
            ',' | '-' if in_brackets => is_first = false,
            ',' => break,
            _ => host.extend(is_first.then_some(c)),
        }
    }
    host
}

#[cfg(test)]
mod tests {
    use super::*;

    fn detect(variables: &str) -> Result<Option<Launcher>> {
        Launcher::detect(&Environment::new(
            variables.split_whitespace().map(|pair| pair.split_once('=').unwrap()),
        ))
    }

    const SRUN: &str = "SLURM_JOB_ID=5 SLURM_STEP_ID=1 SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 \
                        SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=gpu-a[07-08]";

    #[test]
    fn the_first_host_of_a_slurm_list_is_found() {
        for (list, first) in [
            ("n1", "n1"),
            ("a-1,b", "a-1"),
            ("n[07-09,12],m1", "n07"),
            ("r[2,3]n[10-11]-ib", "r2n10-ib"),
        ] {
            assert_eq!(first_host(list), first);
        }
    }

    #[test]
    fn the_innermost_launcher_counts() {
        let plain = |process, processes, (host, port): (&str, u16), name: &str| {
            let remote =
                Remote { host: host.into(), port, is_root: None, listens_everywhere: true };
            let (remote, name) = (Some(remote), name.into());
            Ok(Some(Launcher::Plain(Plain { process, processes, remote, name })))
        };
        assert_eq!(detect(SRUN), plain(3, 4, ("gpu-a07", 20_324), "srun/5/1"));
        assert_eq!(detect(&format!("{SRUN} PMIX_NAMESPACE=x")), Ok(Some(Launcher::Pmix)));
        let pmi = detect(&format!("{SRUN} PMI_FD=9 PMI_RANK=1 PMI_SIZE=2"));
        assert_eq!(pmi, Ok(Some(Launcher::Pmi { socket: 9, process: 1, processes: 2 })));
        let torchrun =
            detect(&format!("{SRUN} RANK=7 WORLD_SIZE=8 MASTER_ADDR=head MASTER_PORT=29500"));
        let inherited = "RANK=0 WORLD_SIZE=1 MASTER_ADDR=head MASTER_PORT=29500";
        assert_eq!(detect(&format!("{inherited} PMI_FD=9 PMI_RANK=1 PMI_SIZE=2")), pmi);
        assert_eq!(detect(&format!("{inherited} {SRUN}")), detect(SRUN));
        assert_eq!(torchrun, plain(7, 8, ("head", 29_501), "torchrun/29500"));
        let shell = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_STEP_NODELIST=n1 PMIX_NAMESPACE";
        assert_eq!(detect(&format!("{shell}=prterun-n1-77@1")), Ok(Some(Launcher::Pmix)));
        assert_eq!(detect(&format!("{shell}=slurm.pmix.5.0")), Ok(None));
    }

    #[test]
    fn under_srun_the_root_is_the_first_task_of_the_first_host() {
        for (host, task, expected) in [("07", 0, true), ("07", 1, false), ("08", 0, false)] {
            let found = detect(&format!("{SRUN} SLURMD_NODENAME=gpu-a{host} SLURM_LOCALID={task}"));
            let Ok(Some(Launcher::Plain(plain))) = found else { panic!("{found:?}") };
            assert_eq!(plain.remote.unwrap().is_root, Some(expected));
        }
    }

    #[test]
    fn the_first_task_under_pals_learns_of_the_others_from_a_file() {
        let is_one_of_several = |version: i32, tasks: i32| {
            let file = tempfile::NamedTempFile::new().unwrap();
            let header = [&version.to_ne_bytes()[..], &[0; 76], &tasks.to_ne_bytes(), &[0; 60]];
            std::fs::write(&file, header.concat()).unwrap();
            let task = "PALS_RANKID=0 PALS_LOCAL_SIZE=1 PALS_APINFO";
            detect(&format!("{task}={}", file.path().display())).unwrap().is_some()
        };
        assert!(is_one_of_several(1, 2) && is_one_of_several(5, 64));
        assert!(!is_one_of_several(5, 1) && !is_one_of_several(99, 2));
    }

    #[test]
    fn a_batch_script_or_a_lone_task_is_in_no_job() {
        assert_eq!(detect("SLURM_JOB_ID=5 SLURM_PROCID=0 SLURM_NTASKS=4 RANK=captain"), Ok(None));
        assert_eq!(
            detect("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_STEP_NODELIST=n1"),
            Ok(None)
        );
        let message = detect("PMI_FD=9 PMI_RANK=2 PMI_SIZE=2").unwrap_err().to_string();
        assert_eq!(message, "PMI_RANK: must be set, and less than PMI_SIZE");
    }

    #[test]
    fn pmi_is_reached_by_its_port_if_there_is_no_descriptor() {
        let port = Ok(Some(Launcher::PmiPort { address: "n1:4000".into(), id: 1 }));
        assert_eq!(detect("PMI_PORT=n1:4000 PMI_ID=1"), port);
        assert_eq!(detect(&format!("{SRUN} PMI_PORT=n1:4000 PMI_ID=1")), port);
    }

    #[test]
    fn one_of_several_tasks_is_never_a_job_of_its_own() {
        for variables in [
            "PMI_SIZE=2 PMI_RANK=0",
            "PMI_ID=1",
            "OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=0",
            "PALS_LOCAL_SIZE=2 PALS_RANKID=0",
            "PALS_RANKID=1 PALS_LOCAL_SIZE=1",
            "SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=0",
            "FLUX_JOB_SIZE=2 FLUX_TASK_RANK=0",
            "FLUX_JOB_SIZE=2 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_STEP_NODELIST=n1",
            "JSM_NAMESPACE_SIZE=2 JSM_NAMESPACE_RANK=0",
            "LSF_PM_TASKID=2",
        ] {
            let Ok(Some(Launcher::Unsupported(evidence))) = detect(variables) else {
                panic!("{variables} went unnoticed");
            };
            let first = variables.split('=').next().unwrap();
            assert!(evidence.error().to_string().starts_with(first), "{variables}");
        }
    }

    #[test]
    fn an_allocation_or_a_launchers_daemon_is_not_one_of_several_tasks() {
        for variables in [
            "LSB_JOBID=7 LSB_DJOB_NUMPROC=8 LSB_MAX_NUM_PROCESSORS=8",
            "SLURM_JOB_ID=5 SLURM_NTASKS=8 SLURM_NPROCS=8 SLURM_JOB_NUM_NODES=2 SLURM_PROCID=0",
            "FLUX_URI=local:///run/flux PBS_NP=8",
            "FLUX_JOB_SIZE=1 FLUX_TASK_RANK=0",
            "PALS_RANKID=0 PALS_LOCAL_SIZE=1",
            "OMPI_COMM_WORLD_SIZE=1 PMIX_NAMESPACE=x PMIX_RANK=0 LSF_PM_TASKID=2",
            &format!("{SRUN} PMI_FD=9 PMI_RANK=0 PMI_SIZE=1"),
        ] {
            assert_eq!(detect(variables), Ok(None), "{variables}");
        }
    }

    #[test]
    fn fuzz_what_launchers_set() {
        let samples = [
            "PMI_FD=5 PMI_RANK=1 PMI_SIZE=2",
            "PMI_PORT=node1:4000 PMI_ID=1",
            "FLUX_JOB_SIZE=2 PALS_RANKID=1",
            "PMIX_NAMESPACE=x OMPI_COMM_WORLD_SIZE=2",
            "MASTER_ADDR=node1 MASTER_PORT=29500 RANK=1 WORLD_SIZE=2 TORCHELASTIC_RESTART_COUNT=1",
            "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=2 \
         SLURM_STEP_NODELIST=rack[1-2]n[01-03,07],other",
        ];
        crate::tests::fuzz::fuzz_text(&samples, 1.0, |text| {
            let variables = text.split(' ').filter_map(|word| word.split_once('='));
            matches!(Launcher::detect(&Environment::new(variables)), Ok(Some(_)))
        });
    }
}
