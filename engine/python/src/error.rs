//! The engine's errors as the exceptions of `spinwire.errors`.

use pyo3::call::PyCallArgs;
use pyo3::prelude::*;
use spinwire::Error;
use spinwire::rpc::Failure;

fn exception<'py>(py: Python<'py>, class: &str, arguments: impl PyCallArgs<'py>) -> PyErr {
    let made = py.import("spinwire.errors").and_then(|it| it.call_method1(class, arguments));
    made.map_or_else(|error| error, PyErr::from_value)
}

pub fn invalid(py: Python<'_>, reason: impl Into<String>) -> PyErr {
    exception(py, "InvalidArgumentError", (reason.into(),))
}

pub fn closed(py: Python<'_>, reason: &str) -> PyErr {
    exception(py, "ClosedError", (reason,))
}

pub fn raised(py: Python<'_>, error: Error) -> PyErr {
    let text = error.to_string();
    let class = match error {
        Error::Call { failure, may_have_run, .. } => {
            let code = if let Failure::Code(code) = failure { Some(code) } else { None };
            return exception(py, "CallError", (text, code, may_have_run));
        }
        Error::PeerLost { rank, .. }
        | Error::PeerLeft { rank, .. }
        | Error::Unreachable { rank, .. }
        | Error::Undelivered { rank, .. }
        | Error::Aborted { rank, .. }
        | Error::Stalled { rank, .. } => return exception(py, "PeerError", (text, rank.0)),
        Error::Revoked { rank, .. } => return exception(py, "RevokedError", (text, rank.0)),
        Error::InvalidArgument { .. } | Error::InvalidRank { .. } => "InvalidArgumentError",
        Error::Truncated { .. } | Error::PartialElement { .. } | Error::Mismatch { .. } => {
            "MismatchError"
        }
        Error::TimedOut | Error::Abandoned { .. } => "TimedOutError",
        Error::Setting { .. } | Error::Setup { .. } | Error::Connect { .. } => "SetupError",
        _ => "Error",
    };
    exception(py, class, (text,))
}

pub trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for spinwire::Result<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| raised(py, error))
    }
}
