//! The engine's log, as lines for standard error or for a callback.

use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::fmt::{self, Write as _};
use std::io::Write as _;
use std::sync::{Once, PoisonError, RwLock};

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use self::spinwire_level::*;
use crate::arguments::{Arg, c_text};
use crate::error::boundary;
use crate::error::spinwire_result::{self, SPINWIRE_ERR_IN_CALLBACK};

/// How much a line of the log matters.
#[repr(i32)]
pub enum spinwire_level {
    /// Something has failed.
    SPINWIRE_LOG_ERROR = 1,
    /// Something is not as it should be.
    SPINWIRE_LOG_WARN = 2,
    /// A core has joined, or the like.
    SPINWIRE_LOG_INFO = 3,
    /// Details of connections.
    SPINWIRE_LOG_DEBUG = 4,
    /// Each datagram.
    SPINWIRE_LOG_TRACE = 5,
}

/// Takes one line of the log, without a newline. Any thread may call it, and several at once.
pub type spinwire_logger =
    Option<extern "C" fn(arg: *mut c_void, level: spinwire_level, line: *const c_char)>;

static LOGGER: RwLock<Option<(spinwire_logger, Arg)>> = RwLock::new(None);
static LEVEL: RwLock<LevelFilter> = RwLock::new(LevelFilter::WARN);

thread_local! {
    static IS_LOGGING: Cell<bool> = const { Cell::new(false) };
}

/// Sends the process's log to `logger`, or with NULL to standard error as at first. Once this has
/// returned, the earlier one is no longer running.
///
/// The `log` setting of the last job that was joined says how much is logged. A logger must return
/// promptly, and should not use the library.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_set_logger(
    logger: spinwire_logger,
    arg: *mut c_void,
) -> spinwire_result {
    boundary(|| {
        refuse_within_logger()?;
        *LOGGER.write().unwrap_or_else(PoisonError::into_inner) = Some((logger, Arg::new(arg)));
        Ok(())
    })
}

/// For operations that would wait for the logger to return.
pub(crate) fn refuse_within_logger() -> crate::error::Outcome {
    match IS_LOGGING.get() {
        true => Err(SPINWIRE_ERR_IN_CALLBACK.because("a logger may not make this call")),
        false => Ok(()),
    }
}

/// A Rust program that holds this library may have a subscriber already, and keeps it.
pub(crate) fn start() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| _ = tracing::subscriber::set_global_default(Log));
}

pub(crate) fn set_level(name: &str) {
    *LEVEL.write().unwrap_or_else(PoisonError::into_inner) =
        name.parse().unwrap_or(LevelFilter::WARN);
    tracing::callsite::rebuild_interest_cache();
}

fn level() -> LevelFilter {
    *LEVEL.read().unwrap_or_else(PoisonError::into_inner)
}

/// The engine has events, and no spans.
struct Log;

impl Subscriber for Log {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() <= level()
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(level())
    }

    fn event(&self, event: &Event<'_>) {
        if IS_LOGGING.replace(true) {
            return;
        }
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            _ = match field.name() {
                "message" => write!(line, "{value:?}"),
                name => write!(line, " {name}={value:?}"),
            }
        });
        let (line, (level, word)) = (c_text(line), describe(*event.metadata().level()));
        match *LOGGER.read().unwrap_or_else(PoisonError::into_inner) {
            Some((Some(logger), arg)) => logger(arg.get(), level, line.as_ptr()),
            _ => {
                let line = format!("spinwire: {word}: {}\n", line.to_string_lossy());
                _ = std::io::stderr().write_all(line.as_bytes());
            }
        }
        IS_LOGGING.set(false);
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

fn describe(level: Level) -> (spinwire_level, &'static str) {
    match level {
        Level::ERROR => (SPINWIRE_LOG_ERROR, "error"),
        Level::WARN => (SPINWIRE_LOG_WARN, "warning"),
        Level::INFO => (SPINWIRE_LOG_INFO, "info"),
        Level::DEBUG => (SPINWIRE_LOG_DEBUG, "debug"),
        _ => (SPINWIRE_LOG_TRACE, "trace"),
    }
}
