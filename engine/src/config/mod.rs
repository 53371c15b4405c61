//! Settings, from the environment or from the program.

mod selection;

use std::env::VarError;
use std::fmt;
use std::time::Duration;

pub(crate) use selection::Selection;

use crate::error::{Error, Result};
use crate::names::FabricKind;

const CORES: &str = "SPINWIRE_CORES";
pub(crate) const DEVICE: &str = "SPINWIRE_DEVICE";
pub(crate) const FABRIC: &str = "SPINWIRE_FABRIC";
const JOIN_TIMEOUT: &str = "SPINWIRE_JOIN_TIMEOUT";
pub(crate) const KEY: &str = "SPINWIRE_KEY";
const PEER_TIMEOUT: &str = "SPINWIRE_PEER_TIMEOUT";
const PIN: &str = "SPINWIRE_PIN";
const RANK: &str = "SPINWIRE_RANK";
pub(crate) const ROOT: &str = "SPINWIRE_ROOT";
const SIZE: &str = "SPINWIRE_SIZE";

/// As many CPUs as an affinity mask can name.
const MAX_CORES: u32 = 1024;
/// A connection id has 24 bits for the peer.
pub(crate) const MAX_RANKS: u32 = 1 << 24;
/// A busy peer answers through its housekeeper, which needs several ticks to be sure to run.
const MIN_PEER_TIMEOUT: Duration = Duration::from_millis(50);
/// Keeps every deadline far inside what the clock can express.
const MAX_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

/// How a process joins its job and sets up its cores.
///
/// Start from [`Config::from_env`], so that the program joins the job that launched it.
/// [`Config::default`] ignores the environment, and describes a job of this process alone.
/// Values are checked when the job is joined.
///
/// ```
/// # use std::time::Duration;
/// let config = spinwire::Config::from_env()?.cores(2).peer_timeout(Duration::from_secs(3));
/// # Ok::<(), spinwire::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    pub(crate) cores: u32,
    pub(crate) pin: bool,
    pub(crate) peer_timeout: Duration,
    pub(crate) join_timeout: Duration,
    pub(crate) fabrics: String,
    pub(crate) devices: String,
    pub(crate) process: u32,
    pub(crate) processes: u32,
    pub(crate) root: String,
    pub(crate) key: Secret,
}

/// Bytes that stay out of debug output.
#[derive(Clone, Default)]
pub(crate) struct Secret(pub Vec<u8>);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

impl Default for Config {
    fn default() -> Self {
        Config {
            cores: 1,
            pin: true,
            peer_timeout: Duration::from_secs(10),
            join_timeout: Duration::from_secs(60),
            fabrics: String::new(),
            devices: String::new(),
            process: 0,
            processes: 1,
            root: String::new(),
            key: Secret::default(),
        }
    }
}

impl Config {
    /// Reads the `SPINWIRE_` variables. One that is unset or empty keeps its default.
    pub fn from_env() -> Result<Config> {
        Config::from_lookup(|name| std::env::var(name))
    }

    fn from_lookup(lookup: impl Fn(&str) -> Result<String, VarError>) -> Result<Config> {
        let text = |name: &'static str| match lookup(name) {
            Ok(value) => Ok(Some(value.trim().to_owned()).filter(|value| !value.is_empty())),
            Err(VarError::NotPresent) => Ok(None),
            Err(VarError::NotUnicode(_)) => Err(Error::setting(name, "is not valid UTF-8")),
        };
        let (process, processes) = match (text(RANK)?, text(SIZE)?) {
            (Some(rank), Some(size)) => (number(RANK, &rank)?, number(SIZE, &size)?),
            (None, None) => (0, 1),
            (Some(_), None) => return Err(Error::setting(SIZE, format!("is needed with {RANK}"))),
            (None, Some(_)) => return Err(Error::setting(RANK, format!("is needed with {SIZE}"))),
        };
        let default = Config::default();
        let timeout = |name, default| text(name)?.map_or(Ok(default), |t| duration(name, &t));
        let config = Config {
            cores: text(CORES)?.map_or(Ok(default.cores), |text| number(CORES, &text))?,
            pin: text(PIN)?.map_or(Ok(default.pin), |text| switch(PIN, &text))?,
            peer_timeout: timeout(PEER_TIMEOUT, default.peer_timeout)?,
            join_timeout: timeout(JOIN_TIMEOUT, default.join_timeout)?,
            fabrics: text(FABRIC)?.unwrap_or_default(),
            devices: text(DEVICE)?.unwrap_or_default(),
            process,
            processes,
            root: text(ROOT)?.unwrap_or_default(),
            key: Secret(text(KEY)?.unwrap_or_default().into_bytes()),
        };
        config.check()?;
        Ok(config)
    }

    /// The number of cores in this process (`SPINWIRE_CORES`). The default is 1.
    pub fn cores(mut self, cores: u32) -> Self {
        self.cores = cores;
        self
    }

    /// Whether a core pins its thread to a CPU (`SPINWIRE_PIN`). The default is true.
    pub fn pin(mut self, pin: bool) -> Self {
        self.pin = pin;
        self
    }

    /// The fabrics to use, as `"shm,verbs"`, or to leave out, as `"^shm"` (`SPINWIRE_FABRIC`).
    pub fn fabric(mut self, list: impl Into<String>) -> Self {
        self.fabrics = list.into();
        self
    }

    /// The RDMA ports to choose from, as `"mlx5_0"`, `"mlx5_0:1"` or an interface name: a list,
    /// or `^` and a list (`SPINWIRE_DEVICE`).
    pub fn device(mut self, list: impl Into<String>) -> Self {
        self.devices = list.into();
        self
    }

    /// The silence after which a network peer is lost (`SPINWIRE_PEER_TIMEOUT`). The default is
    /// 10 s.
    pub fn peer_timeout(mut self, timeout: Duration) -> Self {
        self.peer_timeout = timeout;
        self
    }

    /// How long to wait for the job's other processes (`SPINWIRE_JOIN_TIMEOUT`). The default is
    /// 60 s.
    pub fn join_timeout(mut self, timeout: Duration) -> Self {
        self.join_timeout = timeout;
        self
    }

    /// Makes this process number `process` of `processes`, which meet at `root`, a `HOST:PORT` on
    /// process 0's host (`SPINWIRE_RANK`, `SPINWIRE_SIZE` and `SPINWIRE_ROOT`).
    pub fn job(mut self, process: u32, processes: u32, root: impl Into<String>) -> Self {
        (self.process, self.processes, self.root) = (process, processes, root.into());
        self
    }

    /// The job's secret, needed unless the root is on loopback (`SPINWIRE_KEY`).
    pub fn key(mut self, key: impl Into<Vec<u8>>) -> Self {
        self.key = Secret(key.into());
        self
    }

    /// Finds the first setting that cannot be used, without joining anything.
    pub fn check(&self) -> Result<()> {
        within(CORES, self.cores, 1, MAX_CORES)?;
        within(SIZE, self.processes, 1, MAX_RANKS)?;
        within(RANK, self.process, 0, self.processes - 1)?;
        within(PEER_TIMEOUT, self.peer_timeout, MIN_PEER_TIMEOUT, MAX_TIMEOUT)?;
        within(JOIN_TIMEOUT, self.join_timeout, Duration::from_millis(1), MAX_TIMEOUT)?;
        if self.processes > 1 && self.root.trim().is_empty() {
            let problem = "is needed in a job of several processes: HOST:PORT on process 0's host";
            return Err(Error::setting(ROOT, problem));
        }
        Selection::parse(DEVICE, &self.devices)?;
        self.fabric_selection().map(drop)
    }

    pub(crate) fn fabric_selection(&self) -> Result<Selection> {
        let selection = Selection::parse(FABRIC, &self.fabrics)?;
        let valid = FabricKind::ALL.map(FabricKind::name);
        if let Some(unknown) = selection.names().find(|name| !valid.contains(name)) {
            let problem = format!("{unknown:?} is not a fabric; choose from {}", valid.join(", "));
            return Err(Error::setting(FABRIC, problem));
        }
        if !valid.iter().any(|name| selection.allows(&[name])) {
            return Err(Error::setting(FABRIC, "leaves out every fabric"));
        }
        Ok(selection)
    }
}

fn within<T: PartialOrd + fmt::Debug>(name: &'static str, value: T, min: T, max: T) -> Result<()> {
    if value < min {
        Err(Error::setting(name, format!("is {value:?}, but must be at least {min:?}")))
    } else if value > max {
        Err(Error::setting(name, format!("is {value:?}, but must be at most {max:?}")))
    } else {
        Ok(())
    }
}

fn number(name: &'static str, text: &str) -> Result<u32> {
    text.parse()
        .map_err(|_| Error::setting(name, format!("{text:?} is not a whole number from 0 up")))
}

fn switch(name: &'static str, text: &str) -> Result<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err(Error::setting(name, format!("{text:?} is neither true nor false"))),
    }
}

fn duration(name: &'static str, text: &str) -> Result<Duration> {
    humantime::parse_duration(&text.to_lowercase()).map_err(|_| {
        Error::setting(name, format!("{text:?} is not a time with a unit, such as 500ms or 10s"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &[(&str, &str)]) -> Result<Config> {
        Config::from_lookup(|name| {
            let found = variables.iter().find(|(known, _)| *known == name);
            found.map(|(_, value)| value.to_string()).ok_or(VarError::NotPresent)
        })
    }

    #[test]
    fn untidy_values_mean_the_same_as_clean_ones() {
        let config = read(&[
            (CORES, " 2\r"),
            (PIN, "Off"),
            (PEER_TIMEOUT, "500 MS"),
            (JOIN_TIMEOUT, "1.5s"),
            (FABRIC, " SHM , Verbs,"),
            (RANK, ""),
        ])
        .unwrap();
        assert_eq!((config.cores, config.pin), (2, false));
        assert_eq!(config.peer_timeout, Duration::from_millis(500));
        assert_eq!(config.join_timeout, Duration::from_millis(1500));
        let fabrics = config.fabric_selection().unwrap();
        assert_eq!(fabrics.names().collect::<Vec<_>>(), ["shm", "verbs"]);
    }

    #[test]
    fn a_bad_value_names_its_variable_and_the_cause() {
        let cases: &[(&[(&str, &str)], &str)] = &[
            (&[(CORES, "0")], "SPINWIRE_CORES: is 0, but must be at least 1"),
            (&[(CORES, "-1")], "SPINWIRE_CORES: \"-1\" is not a whole number"),
            (&[(PEER_TIMEOUT, "10")], "SPINWIRE_PEER_TIMEOUT: \"10\" is not a time with a unit"),
            (&[(PEER_TIMEOUT, "1ms")], "SPINWIRE_PEER_TIMEOUT: is 1ms, but must be at least 50ms"),
            (&[(JOIN_TIMEOUT, "99999years")], "SPINWIRE_JOIN_TIMEOUT: is"),
            (
                &[(FABRIC, "tcp")],
                "SPINWIRE_FABRIC: \"tcp\" is not a fabric; choose from shm, verbs",
            ),
            (&[(FABRIC, "^shm,verbs")], "SPINWIRE_FABRIC: leaves out every fabric"),
            (&[(FABRIC, "shm,^verbs")], "SPINWIRE_FABRIC: \"shm,^verbs\" mixes"),
            (&[(RANK, "1")], "SPINWIRE_SIZE: is needed with SPINWIRE_RANK"),
            (&[(RANK, "2"), (SIZE, "2")], "SPINWIRE_RANK: is 2, but must be at most 1"),
            (&[(RANK, "0"), (SIZE, "2")], "SPINWIRE_ROOT: is needed"),
        ];
        for (variables, expected) in cases {
            let message = read(variables).unwrap_err().to_string();
            assert!(message.starts_with(expected), "{message}");
        }
    }

    #[test]
    fn the_key_stays_out_of_debug_output() {
        let shown = format!("{:?}", Config::default().key([211, 212]));
        assert!(shown.contains("key: <hidden>") && !shown.contains("211"), "{shown}");
    }
}
