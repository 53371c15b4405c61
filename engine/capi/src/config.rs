//! Settings, and the program's own exchange of addresses.

use std::ffi::{c_char, c_int, c_void};
use std::io;
use std::mem::MaybeUninit;

use spinwire::{Config, Seat, lowlevel};

use crate::arguments::{Arg, handle, needed, out, text};
use crate::error::{Outcome, boundary, spinwire_result};
use crate::log;

/// This header's release, with three digits for each part: 1002003 is 1.2.3.
#[allow(dead_code, reason = "it is for the header")]
pub const SPINWIRE_RELEASE: u32 = 1000;

/// How a process joins its job and sets up its cores. One thread at a time may change it.
pub struct spinwire_config {
    pub(crate) settings: Config,
    exchange: Option<Exchange>,
}

/// Fills `all` with the `len` bytes at `own` of every process, in order, as MPI_Allgather does.
/// Returns 0, or anything else if it has failed.
pub type spinwire_exchange = Option<
    extern "C" fn(arg: *mut c_void, own: *const c_void, len: usize, all: *mut c_void) -> c_int,
>;

struct Exchange {
    process: u32,
    processes: u32,
    allgather: extern "C" fn(*mut c_void, *const c_void, usize, *mut c_void) -> c_int,
    arg: Arg,
}

impl spinwire_config {
    pub(crate) fn from_env() -> Outcome<spinwire_config> {
        log::start();
        Ok(spinwire_config { settings: Config::default().pin(false).with_env()?, exchange: None })
    }

    pub(crate) fn join(&self) -> Outcome<Vec<Seat>> {
        log::refuse_within_logger()?;
        log::set_level(self.settings.log_level());
        let settings = self.settings.clone();
        let Some(Exchange { process, processes, allgather, arg }) = self.exchange else {
            return Ok(spinwire::join(settings)?);
        };
        Ok(spinwire::join_by(settings, process, processes, |own, all| {
            match allgather(arg.get(), own.as_ptr().cast(), own.len(), all.as_mut_ptr().cast()) {
                0 => Ok(()),
                code => Err(io::Error::other(format!("its allgather returned {code}"))),
            }
        })?)
    }
}

/// The library's release, such as "1.2.3".
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Reads the file that SPINWIRE_CONFIG names and the SPINWIRE_ variables, and looks for the
/// launcher that started this process.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_config_new(
    config: Option<&mut MaybeUninit<*mut spinwire_config>>,
) -> spinwire_result {
    boundary(|| {
        let config = out(config, "config")?;
        *config = handle(spinwire_config::from_env()?);
        Ok(())
    })
}

/// Frees it, unless it is NULL. Cores that it has set up go on.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_config_free(config: Option<Box<spinwire_config>>) {
    drop(config);
}

/// Changes a setting, such as "peer_timeout" to "30s". Names and values are those of the variables,
/// with or without the prefix. Some values are found to be wrong only when the job is joined.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_config_set(
    config: Option<&mut spinwire_config>,
    name: *const c_char,
    value: *const c_char,
) -> spinwire_result {
    boundary(|| {
        // SAFETY: both are C strings.
        let (name, value) = unsafe { (text(name, "name")?, text(value, "value")?) };
        Ok(lowlevel::set(&mut needed(config, "config")?.settings, name, value)?)
    })
}

/// Reads a setting that is a number, a size in bytes, a time in nanoseconds, or a switch as 0 or 1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_config_get(
    config: Option<&spinwire_config>,
    name: *const c_char,
    value: Option<&mut MaybeUninit<u64>>,
) -> spinwire_result {
    boundary(|| {
        let value = out(value, "value")?;
        // SAFETY: it is a C string.
        let name = unsafe { text(name, "name") }?;
        *value = lowlevel::number(&needed(config, "config")?.settings, name)?;
        Ok(())
    })
}

/// Makes this process a job of its own, whatever started it: a client, say.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_config_alone(config: Option<&mut spinwire_config>) -> spinwire_result {
    boundary(|| {
        let config = needed(config, "config")?;
        *config = spinwire_config { settings: config.settings.clone().alone(), exchange: None };
        Ok(())
    })
}

/// Has the job formed through `allgather` and no launcher, with this as `process` of `processes`.
///
/// It is called while the job is joined, on that thread, and as often in every process, also if one
/// of them cannot join. What it carries includes the job's secret, unless the `key` setting adds to
/// that.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_config_exchange(
    config: Option<&mut spinwire_config>,
    process: u32,
    processes: u32,
    allgather: spinwire_exchange,
    arg: *mut c_void,
) -> spinwire_result {
    boundary(|| {
        let (allgather, arg) = (needed(allgather, "allgather")?, Arg::new(arg));
        needed(config, "config")?.exchange = Some(Exchange { process, processes, allgather, arg });
        Ok(())
    })
}
