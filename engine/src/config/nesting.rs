//! Telling a place in a job that this process was given from one that it has inherited.
//!
//! A program that a rank starts has the rank's variables, and a library cannot safely change them.
//! So a process that joins a job marks each set of launcher's variables that it has. The mark is an
//! abstract Unix socket, named after the process and the values, and ends with the process.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::{Mutex, PoisonError};

use rustix::io::Errno;

use super::{Config, Environment, RANK, ROOT, SIZE, number};
use crate::error::{Error, Result};
use crate::sys::unix;
use crate::wire::key::Key;

const PMI_FD: &str = "PMI_FD";
/// The variables by which each launcher gives a place. The first is always among them.
const LAUNCHERS: [&[&str]; 6] = [
    &[RANK, SIZE, ROOT],
    &[PMI_FD, "PMI_RANK", "PMI_SIZE"],
    &["PMI_PORT", "PMI_ID"],
    &["PMIX_NAMESPACE", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
    &["WORLD_SIZE", "RANK", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", ROOT],
    &[
        "SLURM_STEP_NODELIST",
        "SLURM_JOB_ID",
        "SLURM_STEP_ID",
        "SLURM_PROCID",
        "SLURM_STEP_NUM_TASKS",
        ROOT,
    ],
];
/// Bounds the walk, since ids may be given out again during it.
const MAX_ANCESTORS: usize = 64;

/// What this process has in common with the one that started it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Nesting {
    /// Of every place in its variables.
    digests: Vec<u64>,
    /// Where it has no place but inherited ones, a variable of one and the process that has that.
    inherited: Option<(&'static str, i32)>,
    /// The rank, size and root as they were read. A program that changes them means another place.
    as_read: (Option<u32>, Option<u32>, String),
}

/// One launcher's variables, as this process has them.
struct Assignment {
    variables: &'static [&'static str],
    values: u64,
    /// Two PMI launchers may set the same values, but never give the same socket.
    values_and_socket: Option<u64>,
}

impl Assignment {
    fn read(variables: &'static [&'static str], environment: &Environment) -> Option<Assignment> {
        let value = |name| environment.get(name).ok().flatten();
        let first = value(variables[0])?;
        let values = Vec::from_iter(variables.iter().map(|&name| (name, value(name))));
        let socket = || {
            let socket = unix::inherited_socket(number(first).ok()?.try_into().ok()?).ok()?;
            Some(digest(&(&values, rustix::fs::fstat(socket).ok()?.st_ino)))
        };
        let values_and_socket = (variables[0] == PMI_FD).then(socket).flatten();
        Some(Assignment { variables, values: digest(&values), values_and_socket })
    }

    /// A parent may have closed PMI's socket for its child, and then the values decide.
    fn is_marked_by(&self, process: i32) -> bool {
        let name = mark(process, self.values_and_socket.unwrap_or(self.values));
        // Nobody accepts, so the queue fills in the end.
        matches!(unix::connect(&name), Ok(_) | Err(Errno::AGAIN))
    }
}

impl Nesting {
    /// Also gives the variables to go by. If a rank has started another launcher, those are
    /// without the ones that were inherited.
    pub(super) fn examine(environment: &Environment) -> (Nesting, Environment) {
        let places =
            Vec::from_iter(LAUNCHERS.iter().filter_map(|it| Assignment::read(it, environment)));
        let digests =
            places.iter().flat_map(|it| it.values_and_socket.into_iter().chain([it.values]));
        let mut nesting = Nesting { digests: digests.collect(), ..Nesting::default() };
        let ancestors = if places.is_empty() { Vec::new() } else { ancestors() };
        let with_owner = |place: &Assignment| {
            let owner = ancestors.iter().find(|&&process| place.is_marked_by(process))?;
            Some((place.variables, *owner))
        };
        let inherited = Vec::from_iter(places.iter().filter_map(with_owner));
        let mut environment = environment.clone();
        if inherited.len() == places.len() {
            nesting.inherited = inherited.first().map(|&(variables, owner)| (variables[0], owner));
        } else {
            // The root is no launcher's own, and goes only with the rank that was set beside it.
            let own = |&(variables, _): &(&'static [&'static str], _)| {
                variables.iter().filter(move |&&name| name != ROOT || variables[0] == RANK)
            };
            inherited.iter().flat_map(own).for_each(|name| environment.remove(name));
        }
        (nesting, environment)
    }

    /// Notes what the variables have made of `config`.
    pub(super) fn of(self, config: &Config) -> Nesting {
        Nesting { as_read: (config.rank, config.size, config.root.clone()), ..self }
    }

    /// Marks the places as this process's, for the programs that it starts.
    pub fn mark(&self) {
        static MARKS: Mutex<BTreeMap<String, OwnedFd>> = Mutex::new(BTreeMap::new());
        for &digest in &self.digests {
            let name = mark(std::process::id() as i32, digest);
            // It fails if an earlier join has made the mark, and is no reason not to join.
            if let Ok(socket) = unix::listen(&name) {
                MARKS.lock().unwrap_or_else(PoisonError::into_inner).insert(name, socket);
            }
        }
    }
}

impl Config {
    /// Fails if this process would take the place in a job that the one that started it has.
    ///
    /// It does not run alone instead. Every rank may have started such a child, to form one job.
    pub(crate) fn check_not_inherited(&self) -> Result<()> {
        let is_as_read = self.nesting.as_read == (self.rank, self.size, self.root.clone());
        let is_alone = self.size.map_or(self.launcher.is_none(), |size| size == 1);
        let Some((variable, owner)) = self.nesting.inherited.filter(|_| is_as_read && !is_alone)
        else {
            return Ok(());
        };
        let problem = format_args!(
            "is inherited from a parent (pid {owner}), which has already joined the job in this \
             place; for a job of one process, set {RANK}=0 and {SIZE}=1, or start this program \
             with a launcher of its own"
        );
        Err(Error::setting(variable, problem))
    }
}

fn digest(value: &impl serde::Serialize) -> u64 {
    let digest = Key::new(b"place").digest(&crate::wire::encode(value));
    u64::from_le_bytes(std::array::from_fn(|at| digest[at]))
}

fn mark(process: i32, digest: u64) -> String {
    format!("spinwire/joined/{process}/{digest:x}")
}

/// With the leaders of this process's group and session, which a launcher's tasks usually are. That
/// finds the rank even if the shell between the two has ended.
fn ancestors() -> Vec<i32> {
    crate::sys::stdio::reserve();
    let parent_group_session = |process: &dyn std::fmt::Display| -> Option<[i32; 3]> {
        let stat = std::fs::read(format!("/proc/{process}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let mut ids = stat.rsplit_once(')')?.1.split_whitespace().skip(1).flat_map(str::parse);
        Some([ids.next()?, ids.next()?, ids.next()?])
    };
    let [_, group, session] = parent_group_session(&"self").unwrap_or_default();
    let parent = std::os::unix::process::parent_id() as i32;
    let parents = std::iter::successors(Some(parent), |it| Some(parent_group_session(it)?[0]));
    let all = parents.take(MAX_ANCESTORS).chain([group, session]);
    all.filter(|&process| process > 0 && process != std::process::id() as i32).collect()
}
