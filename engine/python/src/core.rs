//! Opening and closing a core.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use spinwire::{Config, Rank, Seat, lowlevel};

use crate::error::{OrRaise, closed, invalid};
use crate::group::Group;
use crate::memory::Memory;
use crate::serving::{self, Incoming};
use crate::sharing::{Shared, State, lock};
use crate::waiting::{SIGNALS_EVERY, duration};

/// This process's index, the number of processes, and a function from its bytes to those of all.
type Exchange = (u32, u32, Py<PyAny>);

#[pyclass(frozen)]
pub struct Core {
    shared: Arc<Shared>,
    #[pyo3(get)]
    rank: u32,
    #[pyo3(get)]
    size: u32,
}

/// The environment's settings over the defaults, and the program's over both.
pub fn configure(
    py: Python<'_>,
    [defaults, given]: [HashMap<String, String>; 2],
) -> PyResult<Config> {
    let set = |mut config, settings: HashMap<String, String>| {
        settings
            .iter()
            .try_for_each(|(name, value)| lowlevel::set(&mut config, name, value))
            .map(|()| config)
    };
    let config =
        set(Config::default().pin(false), defaults).and_then(Config::with_env).or_raise(py)?;
    let config = set(config, given).or_raise(py)?;
    spinwire_cli::start_log(&config);
    Ok(config)
}

/// An exception of the exchange's own goes into `raised`.
fn join(
    config: Config,
    exchange: Option<Exchange>,
    raised: &mut Option<PyErr>,
) -> spinwire::Result<Vec<Seat>> {
    let Some((process, processes, allgather)) = exchange else { return spinwire::join(config) };
    spinwire::join_by(config.alone(), process, processes, |own, all| {
        let exchange = |py: Python<'_>| {
            let bytes: Vec<u8> = allgather.call1(py, (PyBytes::new(py, own),))?.extract(py)?;
            let whole = (bytes.len() == all.len()).then(|| all.copy_from_slice(&bytes));
            whole.ok_or_else(|| {
                invalid(py, "the exchange has given another length than it was asked for")
            })
        };
        let exchanged = Python::try_attach(exchange).ok_or(io::ErrorKind::Interrupted)?;
        exchanged.map_err(|error| *raised = Some(error)).or(Err(io::ErrorKind::Other.into()))
    })
}

#[pymethods]
impl Core {
    /// Another thread joins, so that a signal can end the wait.
    #[new]
    fn new(
        py: Python<'_>,
        settings: [HashMap<String, String>; 2],
        alone: bool,
        exchange: Option<Exchange>,
    ) -> PyResult<Core> {
        let config = configure(py, settings)?;
        let config = if alone { config.alone().cores(1).pin(false) } else { config };
        if lowlevel::number(&config, "cores") != Ok(1) {
            return Err(invalid(py, "a Python process has one core; start more processes"));
        }
        let (sender, joined) = mpsc::channel();
        std::thread::Builder::new().name("spinwire-join".into()).spawn(move || {
            let mut raised = None;
            _ = sender.send((join(config, exchange, &mut raised), raised));
        })?;
        let joined = Mutex::new(joined);
        let seat = loop {
            match py.detach(|| lock(&joined).recv_timeout(SIGNALS_EVERY)) {
                Ok((_, Some(raised))) => return Err(raised),
                Ok((seats, None)) => break seats.or_raise(py)?.pop(),
                Err(mpsc::RecvTimeoutError::Timeout) => py.check_signals()?,
                Err(mpsc::RecvTimeoutError::Disconnected) => break None,
            }
        };
        let core = seat
            .ok_or_else(|| closed(py, "the thread that was joining has failed"))?
            .open()
            .or_raise(py)?;
        Ok(Core { rank: core.rank().0, size: core.size(), shared: Shared::new(core).into() })
    }

    fn world(&self, py: Python<'_>) -> PyResult<Group> {
        self.shared
            .enter(py, |State { core, groups, .. }| Group::new(&self.shared, groups, core.world()))
    }

    fn set_timeout(&self, py: Python<'_>, seconds: Option<f64>) -> PyResult<()> {
        let timeout = duration(py, seconds)?;
        let nanos = timeout.and_then(|it| it.as_nanos().try_into().ok());
        self.shared.timeout.store(nanos.unwrap_or(u64::MAX), Relaxed);
        Ok(())
    }

    fn fabric_to(&self, py: Python<'_>, rank: u32) -> PyResult<Option<String>> {
        self.shared.enter(py, |state| state.core.fabric_to(Rank(rank)).map(|it| it.to_string()))
    }

    fn counters(&self, py: Python<'_>) -> PyResult<HashMap<&'static str, u64>> {
        self.shared.enter(py, |state| {
            state.core.counters().iter().map(|(it, value)| (it.name(), value)).collect()
        })
    }

    fn close(&self, py: Python<'_>, timeout: f64) -> PyResult<()> {
        self.shared.close(py, duration(py, Some(timeout))?.unwrap_or(Duration::MAX)).or_raise(py)
    }

    /// Returns the address with its port, and the descriptor to sleep on.
    fn serve(
        &self,
        py: Python<'_>,
        address: &str,
        key: &str,
        settings: [HashMap<String, String>; 2],
    ) -> PyResult<(String, i32)> {
        let config = configure(py, settings)?;
        let served = self.shared.enter(py, |State { core, serving, .. }| {
            Ok((serving.listen(core, (address, key), &config)?, core.descriptor()?.as_raw_fd()))
        });
        served?.or_raise(py)
    }

    fn register(&self, py: Python<'_>, procedure: serving::Name) -> PyResult<()> {
        self.shared
            .enter(py, |State { core, serving, .. }| serving.register(core, procedure))?
            .or_raise(py)
    }

    /// The calls that have come, and whether the program may now sleep.
    fn take_calls(&self, py: Python<'_>) -> PyResult<(Vec<Incoming>, bool)> {
        self.shared.enter(py, |State { core, serving, .. }| serving.take_calls(core))?.or_raise(py)
    }

    fn reply(&self, call: usize, data: &Bound<'_, PyAny>) -> PyResult<()> {
        let bytes = Memory::of(data, false)?.to_vec()?;
        self.shared
            .enter(data.py(), |State { core, serving, .. }| serving.answer(core, call, Ok(bytes)))
    }

    /// Without a code, the handler has raised some other exception.
    fn fail(&self, py: Python<'_>, call: usize, code: Option<u64>) -> PyResult<()> {
        self.shared.enter(py, |State { core, serving, .. }| serving.answer(core, call, Err(code)))
    }

    /// Refuses further calls, and tells whether all earlier ones have been answered.
    fn drain(&self, py: Python<'_>) -> PyResult<bool> {
        self.shared.enter(py, |State { core, .. }| {
            core.drain();
            core.is_drained()
        })
    }
}
