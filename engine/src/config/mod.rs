//! Settings, from the program, the environment or a file.

mod faults;
mod launcher;
mod nesting;
mod ports;
mod root;
mod selection;
mod settings;
mod sources;
mod steering;
#[cfg(test)]
mod tests;
mod value;

use std::fmt;
use std::time::Duration;

pub(crate) use faults::FaultRates;
pub(crate) use launcher::{Launcher, Plain, ROOT_PORTS, Remote};
pub(crate) use nesting::Nesting;
pub(crate) use ports::Ports;
pub(crate) use root::RootAddress;
pub(crate) use selection::Selection;
pub use settings::Config;
pub(crate) use settings::*;
pub(crate) use sources::{Environment, read_text};
pub(crate) use steering::Steering;
#[cfg(feature = "verbs")]
pub(crate) use steering::{End, GidChoice};
pub(crate) use value::{nearest, number};

use crate::error::{Error, Result};
use crate::names::FabricKind;
use crate::wire::datagram::MIN_DATAGRAM;

/// As many CPUs as an affinity mask can name.
const MAX_CORES: u32 = 1024;
/// A link id has 24 bits for the peer.
pub(crate) const MAX_RANKS: u32 = 1 << 24;
/// A busy peer answers through its progress thread, which may take 14 ms to step in, and longer to get a CPU.
const MIN_PEER_TIMEOUT: Duration = Duration::from_millis(50);
/// Keeps every deadline far inside what the clock can express.
pub(crate) const MAX_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);
const LOG_LEVELS: [&str; 6] = ["off", "error", "warn", "info", "debug", "trace"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Idle {
    Auto,
    Spin,
    Yield,
    Sleep,
}

impl Idle {
    fn parse(text: &str) -> Result<Idle> {
        let all = [
            ("auto", Idle::Auto),
            ("spin", Idle::Spin),
            ("yield", Idle::Yield),
            ("sleep", Idle::Sleep),
        ];
        let found = all.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
        let unknown =
            || Error::setting(IDLE, value::unknown("policy", text, all.map(|(name, _)| name)));
        found.map(|&(_, idle)| idle).ok_or_else(unknown)
    }
}

/// Which connections a core wants to be sealed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Encrypt {
    Auto,
    Always,
    Never,
}

impl Encrypt {
    fn parse(text: &str) -> Result<Encrypt> {
        let unknown = || value::unknown("choice", text, ["auto", "true", "false"]);
        match <bool as value::Value>::read(text.trim()) {
            Ok(is_on) => Ok(if is_on { Encrypt::Always } else { Encrypt::Never }),
            Err(_) if text.trim().eq_ignore_ascii_case("auto") => Ok(Encrypt::Auto),
            Err(_) => Err(Error::setting(ENCRYPT, unknown())),
        }
    }
}

/// What the settings that are kept as text say.
pub(crate) struct Parsed {
    pub encrypt: Encrypt,
    pub idle: Idle,
    pub fabrics: Selection,
    pub devices: Selection,
    pub faults: Option<FaultRates>,
    pub steering: Steering,
}

impl Config {
    /// Reads the file that `SPINWIRE_CONFIG` names, and then the `SPINWIRE_` variables. Without a
    /// rank among them, it looks for the marks of `mpirun`, `mpiexec`, `srun` and `torchrun`.
    pub fn from_env() -> Result<Config> {
        Config::default().with_env()
    }

    /// Like [`Config::from_env`], but what has been set so far stands in for the defaults.
    pub fn with_env(self) -> Result<Config> {
        self.with_variables(&Environment::new(std::env::vars_os()))
    }

    /// Makes this process a job of its own, whatever started it: a client, say.
    pub fn alone(self) -> Config {
        Config { rank: None, size: None, launcher: None, nesting: Nesting::default(), ..self }
    }

    /// The value of the `key` setting, for a program that uses it for a service too.
    pub fn secret(&self) -> &str {
        &self.key.0
    }

    /// Reads the settings, and looks for no launcher.
    pub(crate) fn settings_from_env() -> Result<Config> {
        Config::default().with_settings(&Environment::new(std::env::vars_os()))
    }

    fn with_variables(self, environment: &Environment) -> Result<Config> {
        let (nesting, environment) = Nesting::examine(environment);
        let mut config = self.with_settings(&environment)?;
        if config.rank.is_none() {
            config.launcher = Launcher::detect(&environment)?;
        }
        config.nesting = nesting.of(&config);
        Ok(config)
    }

    fn with_settings(mut self, environment: &Environment) -> Result<Config> {
        environment.apply(&mut self)?;
        self.parse()?;
        Ok(self)
    }

    /// Whether this process has a place in a job that was started for it, by hand or by a launcher.
    pub fn is_in_job(&self) -> bool {
        self.rank.is_some() || self.launcher.is_some()
    }

    /// The value of the `log` setting. The library itself logs through the `tracing` crate, to
    /// whatever subscriber the program has set.
    pub fn log_level(&self) -> &str {
        LOG_LEVELS
            .iter()
            .find(|level| level.eq_ignore_ascii_case(self.log.trim()))
            .unwrap_or(&"warn")
    }

    /// The variable and the value of each setting that is not at its default, except for the key.
    #[doc(hidden)]
    pub fn changes(&self) -> Vec<(&'static str, String)> {
        let default = Config::default();
        let changed = SETTINGS.iter().filter(|it| (it.show)(self) != (it.show)(&default));
        changed.map(|setting| (setting.variable, (setting.show)(self))).collect()
    }

    /// Finds the first setting that cannot be used, without joining anything.
    pub fn check(&self) -> Result<()> {
        self.check_place()?;
        self.parse().map(drop)
    }

    /// Apart from the rest, since a program may add to what the environment says of its place.
    pub(crate) fn check_place(&self) -> Result<()> {
        match (self.rank, self.size) {
            (None, None) => Ok(()),
            (Some(_), None) => Err(Error::setting(SIZE, format!("is needed with {RANK}"))),
            (None, Some(_)) => Err(Error::setting(RANK, format!("is needed with {SIZE}"))),
            (Some(rank), Some(size)) => {
                within(SIZE, size, 1, MAX_RANKS)?;
                within(RANK, rank, 0, size - 1)?;
                if size > 1 && self.root.trim().is_empty() {
                    let problem =
                        "is needed in a job of several processes: HOST:PORT on process 0's host";
                    return Err(Error::setting(ROOT, problem));
                }
                if size > 1 { self.root_by_hand().map(drop) } else { Ok(()) }
            }
        }
    }

    pub(crate) fn parse(&self) -> Result<Parsed> {
        within(CORES, self.cores, 1, MAX_CORES)?;
        within(PEER_TIMEOUT, self.peer_timeout, MIN_PEER_TIMEOUT, MAX_TIMEOUT)?;
        within(JOIN_TIMEOUT, self.join_timeout, Duration::from_millis(1), MAX_TIMEOUT)?;
        within(MTU, self.mtu.0.unwrap_or(MIN_DATAGRAM), MIN_DATAGRAM, usize::MAX)?;
        within(CALL_MEMORY, self.call_memory.0.unwrap_or(0), 64 << 10, isize::MAX as usize / 2)?;
        within(RC_QUEUE_PAIRS, self.rc_queue_pairs, 0, 1024)?;
        within(SERVICE_LEVEL, self.service_level, 0, steering::MAX_SERVICE_LEVEL)?;
        within(PARTITION_KEY, self.partition_key.unwrap_or(1), 1, u16::MAX)?;
        self.ports.check().map_err(|problem| Error::setting(PORTS, problem))?;
        if self.registration_budget.0 > Some(0) && self.registration_pool.trim().is_empty() {
            return Err(Error::setting(
                REGISTRATION_POOL,
                format!("is needed with {REGISTRATION_BUDGET}"),
            ));
        }
        if !self.log_level().eq_ignore_ascii_case(self.log.trim()) {
            return Err(Error::setting(LOG, value::unknown("level", &self.log, LOG_LEVELS)));
        }
        Ok(Parsed {
            encrypt: Encrypt::parse(&self.encrypt)?,
            idle: Idle::parse(&self.idle)?,
            fabrics: self.fabric_selection()?,
            devices: Selection::parse(DEVICE, &self.device)?,
            faults: FaultRates::parse(&self.faults)
                .map_err(|problem| Error::setting(FAULTS, problem))?,
            steering: Steering::new(self)?,
        })
    }

    fn fabric_selection(&self) -> Result<Selection> {
        let mut selection = Selection::parse(FABRIC, &self.fabric)?;
        let (valid, xdp) = (FabricKind::ALL.map(FabricKind::name), FabricKind::Xdp.name());
        if let Some(name) = selection.names().find(|name| !valid.contains(name) && *name != xdp) {
            return Err(Error::setting(
                FABRIC,
                value::unknown("fabric", name, valid.into_iter().chain([xdp])),
            ));
        }
        if selection.asks_for(xdp) {
            selection.add(FabricKind::Udp.name());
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
