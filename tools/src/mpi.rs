//! `spinwire mpi`: runs an MPI launcher with the provider and the layer, and says whether they were used.

use std::ffi::{OsStr, OsString};
use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::{Failure, say, streams};

/// What each process prints when `FI_SPINWIRE_ANNOUNCE` is set.
const ANNOUNCEMENTS: [&[u8]; 2] =
    [b"spinwire: the provider is in use", b"spinwire: the layer is in use"];
/// In the layer's file, before the name and the version of its MPI.
const MARK: &[u8] = b"libspinwire_mpi is built for ";

/// What makes each MPI use the provider, also within a host. Each ignores the others'.
const PROVIDER_SETTINGS: [(&str, &str); 9] = [
    ("FI_PROVIDER", "spinwire"),
    ("OMPI_MCA_pml", "cm"),
    ("OMPI_MCA_mtl", "ofi"),
    ("OMPI_MCA_mtl_ofi_provider_include", "spinwire"),
    // Its other component for windows would bring up UCX.
    ("OMPI_MCA_osc", "^ucx"),
    ("MPIR_CVAR_CH4_NETMOD", "ofi"),
    ("MPIR_CVAR_NOLOCAL", "1"),
    ("I_MPI_FABRICS", "ofi"),
    ("I_MPI_OFI_PROVIDER", "spinwire"),
];

#[derive(clap::Args)]
pub struct Arguments {
    /// Leave messages to the MPI's own transport
    #[arg(long)]
    no_provider: bool,
    /// Leave collectives to the MPI's own algorithms
    #[arg(long)]
    no_layer: bool,
    /// The launcher and its arguments, such as `mpirun -n 4 ./program`
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// Puts a path at the front of a variable's list.
fn prepended(name: &str, path: &Path) -> OsString {
    let rest = std::env::var_os(name).filter(|rest| !rest.is_empty());
    [Some(path.as_os_str()), rest.as_deref()]
        .into_iter()
        .flatten()
        .collect::<Vec<_>>()
        .join(OsStr::new(":"))
}

fn find(bytes: &[u8], part: &[u8]) -> Option<usize> {
    bytes.windows(part.len()).position(|window| window == part)
}

/// What a launcher of an MPI's own says of its version. Nothing else is asked, since it might be the program.
fn version_of(launcher: &OsStr) -> Option<String> {
    let name = Path::new(launcher).file_name()?.to_str()?;
    ["mpirun", "mpiexec", "orterun"].iter().any(|known| name.starts_with(known)).then_some(())?;
    let output = Command::new(launcher).arg("--version").stdin(Stdio::null()).output().ok()?;
    Some(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Whether a launcher that says this of its version is that of an MPI such as `MPICH 4.0.2`.
fn is_same_mpi(built_for: &str, said: &str) -> bool {
    // The layer does not know the names of other MPIs.
    let Some((name, number)) = built_for.rsplit_once(' ') else { return true };
    let launchers = [("Intel", "Intel MPI"), ("Open", "Open MPI"), ("HYDRA", "MPICH")];
    let launcher = launchers.into_iter().find(|(word, _)| said.contains(word));
    // Intel's launcher leaves out a last 0.
    let is_number = |word: &str| word == number || Some(word) == number.strip_suffix(".0");
    launcher.is_none_or(|(_, mpi)| mpi == name && said.split_whitespace().any(is_number))
}

/// The layer, or why it cannot be used with an MPI of this version.
fn layer_for(libraries: &Path, version: Option<&str>) -> Result<PathBuf, String> {
    let path = libraries.join("libspinwire_mpi.so");
    let bytes =
        std::fs::read(&path).map_err(|_| "it is not installed; see scripts/install --mpicc")?;
    let mark =
        find(&bytes, MARK).and_then(|at| bytes[at + MARK.len()..].split(|&byte| byte == 0).next());
    let built_for = String::from_utf8_lossy(mark.unwrap_or_default());
    match version.is_none_or(|version| is_same_mpi(&built_for, version)) {
        _ if path.as_os_str().as_encoded_bytes().iter().any(|byte| b" :".contains(byte)) => {
            Err("LD_PRELOAD cannot take its path, which has a space or a colon".into())
        }
        true => Ok(path),
        false => Err(format!("it was built for {built_for}; see scripts/install --mpicc")),
    }
}

/// Passes the launcher's standard error on as it comes, and counts and drops the announcements in it.
fn relay(mut from: impl Read) -> [usize; 2] {
    let (mut counts, mut chunk) = ([0; 2], vec![0; 1 << 16]);
    while let Ok(len @ 1..) = from.read(&mut chunk) {
        for line in chunk[..len].split_inclusive(|&byte| byte == b'\n') {
            match ANNOUNCEMENTS.iter().position(|text| find(line, text).is_some()) {
                Some(which) => counts[which] += 1,
                None => _ = streams::Stderr.write_all(line),
            }
        }
    }
    counts
}

pub fn run(Arguments { no_provider, no_layer, command }: &Arguments) -> Result<(), Failure> {
    let failed = |what: &str, error| Failure::Failed(format!("cannot {what}: {error}"));
    let own = std::env::current_exe().map_err(|error| failed("find this program", error))?;
    let libraries = own.ancestors().nth(2).unwrap_or(&own).join("lib");
    let (launcher, providers) = (&command[0], libraries.join("libfabric"));
    let version = version_of(launcher);
    let layer = if *no_layer {
        Err("--no-layer".into())
    } else {
        layer_for(&libraries, version.as_deref())
    };

    let mut settings = vec![("FI_SPINWIRE_ANNOUNCE", OsString::from("1"))];
    if !no_provider {
        if !providers.join("libspinwire-fi.so").exists() {
            let place = providers.display();
            return Err(Failure::Failed(format!(
                "there is no provider in {place}; run the command that scripts/install installs"
            )));
        }
        settings.push(("FI_PROVIDER_PATH", prepended("FI_PROVIDER_PATH", &providers)));
        // Intel MPI crashes on a provider that chooses keys and takes offsets, so its windows go by messages.
        let is_intel = version.as_ref().map(|version| version.contains("Intel"));
        if is_intel.unwrap_or_else(|| std::env::var_os("I_MPI_ROOT").is_some()) {
            settings.push(("MPIR_CVAR_CH4_OFI_ENABLE_RMA", "0".into()));
        }
        settings.extend(PROVIDER_SETTINGS.map(|(name, value)| (name, value.into())));
    }
    settings.extend(layer.iter().map(|layer| ("LD_PRELOAD", prepended("LD_PRELOAD", layer))));
    let mut started = Command::new(launcher);
    if version.is_some_and(|version| version.contains("Open")) {
        // Open MPI passes only its own variables to other hosts.
        let ours = std::env::vars_os()
            .map(|(name, _)| name)
            .filter(|name| name.as_encoded_bytes().starts_with(b"SPINWIRE_"));
        let names = settings.iter().map(|(name, _)| OsString::from(name)).chain(ours);
        started.args(names.flat_map(|name| ["-x".into(), name]));
    }
    let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM, SIGHUP])
        .map_err(|error| failed("handle signals", error))?;
    let mut child = (started.args(&command[1..]).envs(settings).stderr(Stdio::piped()).spawn())
        .map_err(|error| failed(&format!("start {launcher:?}"), error))?;
    let launcher = Pid::from_child(&child);
    // A terminal's Ctrl-C reaches the launcher by itself, and a second one would make that give up.
    std::thread::spawn(move || {
        signals
            .forever()
            .filter(|&it| it != SIGINT)
            .for_each(|_| _ = kill_process(launcher, Signal::TERM))
    });
    let [with_provider, with_layer] = child.stderr.take().map(relay).unwrap_or_default();
    let status = child.wait().map_err(|error| failed("wait for the launcher", error))?;

    let no_provider = if *no_provider {
        "--no-provider"
    } else if !status.success() {
        "no message went through it before the job failed"
    } else {
        "no message went through it; does this MPI have libfabric?"
    };
    let no_layer = layer.err().unwrap_or("no job of several ranks started it".into());
    let [provider, layer] =
        [(with_provider, no_provider), (with_layer, &no_layer)].map(|(count, why)| match count {
            0 => format!("was not used ({why})"),
            1 => "was used by 1 process".into(),
            _ => format!("was used by {count} processes"),
        });
    say(format_args!("the provider {provider}, and the layer {layer}"));
    match status.code().or(status.signal().map(|signal| 128 + signal)) {
        Some(0) => Ok(()),
        code => Err(Failure::Status(code.unwrap_or(1) as u8)),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_layer_fits_only_the_mpi_and_the_version_that_it_was_built_for() {
        let said = [
            "mpirun (Open MPI) 5.0.11",
            "HYDRA build details:\n Version: 5.0.1",
            "Intel(R) MPI Version 2021.17 Build 5",
        ];
        for (own, built_for) in [
            "Open MPI 5.0.11",
            "MPICH 5.0.1",
            "Intel MPI 2021.17.0",
            "Open MPI 5.0.1",
            "MPICH 5.0.0",
        ]
        .iter()
        .enumerate()
        {
            assert_eq!(
                said.map(|said| super::is_same_mpi(built_for, said)),
                [0, 1, 2].map(|at| at == own)
            );
        }
    }
}
