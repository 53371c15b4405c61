//! A client whose calls end in an event loop: a descriptor becomes readable when some have.

use std::collections::HashMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rustix::event::{EventfdFlags, eventfd};
use spinwire::rpc::{self, ClientCall, Invocation, Procedure};

use crate::core::configure;
use crate::error::{OrRaise, closed, invalid, raised};
use crate::memory::Memory;
use crate::serving::Name;
use crate::sharing::lock;
use crate::waiting::duration;

struct Woken {
    numbers: Mutex<Vec<u64>>,
    descriptor: OwnedFd,
}

struct CallWaker(Arc<Woken>, u64);

impl Wake for CallWaker {
    fn wake(self: Arc<Self>) {
        lock(&self.0.numbers).push(self.1);
        _ = rustix::io::write(&self.0.descriptor, &1_u64.to_ne_bytes());
    }
}

#[pyclass(frozen)]
pub struct Client {
    open: Mutex<Option<(HashMap<u64, ClientCall>, rpc::Client)>>,
    woken: Arc<Woken>,
}

#[pymethods]
impl Client {
    #[new]
    fn new(
        py: Python<'_>,
        address: &str,
        key: &str,
        retry_time: f64,
        settings: [HashMap<String, String>; 2],
    ) -> PyResult<Client> {
        let retry_time =
            duration(py, Some(retry_time))?.ok_or_else(|| invalid(py, "retry_time is too long"))?;
        let client = rpc::Client::new(configure(py, settings)?, address, key).or_raise(py)?;
        let descriptor = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(std::io::Error::from)?;
        let woken = Woken { numbers: Mutex::default(), descriptor }.into();
        Ok(Client { open: Some((HashMap::new(), client.retry_time(retry_time))).into(), woken })
    }

    fn fileno(&self) -> i32 {
        self.woken.descriptor.as_raw_fd()
    }

    fn start(
        &self,
        number: u64,
        name: Name,
        data: &Bound<'_, PyAny>,
        timeout: Option<f64>,
        idempotent: bool,
    ) -> PyResult<()> {
        let call = Invocation::new(
            Procedure::new(name.0, name.1, name.2),
            Memory::of(data, false)?.to_vec()?,
        );
        let call = duration(data.py(), timeout)?.into_iter().fold(call, Invocation::timeout);
        let call = if idempotent { call.idempotent() } else { call };
        let started = lock(&self.open)
            .as_mut()
            .map(|(calls, client)| calls.insert(number, client.invoke(call)));
        started.ok_or_else(|| closed(data.py(), "the client is closed"))?;
        Arc::new(CallWaker(self.woken.clone(), number)).wake();
        Ok(())
    }

    /// The calls that have ended, each with its reply or its exception.
    fn take_ended<'py>(&self, py: Python<'py>) -> Vec<(u64, Bound<'py, PyAny>)> {
        _ = rustix::io::read(&self.woken.descriptor, &mut [0; 8]);
        let numbers = std::mem::take(&mut *lock(&self.woken.numbers));
        let poll = |number| {
            let mut open = lock(&self.open);
            let (calls, waker) = (
                &mut open.as_mut()?.0,
                Waker::from(Arc::new(CallWaker(self.woken.clone(), number))),
            );
            let Poll::Ready(answer) =
                Pin::new(calls.get_mut(&number)?).poll(&mut Context::from_waker(&waker))
            else {
                return None;
            };
            calls.remove(&number).map(|_| (number, answer.into_result()))
        };
        let convert = |(number, result): (u64, spinwire::Result<spinwire::Buffer>)| match result {
            Ok(reply) => (number, PyBytes::new(py, &reply).into_any()),
            Err(error) => (number, raised(py, error).into_value(py).into_bound(py).into_any()),
        };
        numbers.into_iter().filter_map(poll).map(convert).collect()
    }

    fn cancel(&self, number: u64) {
        lock(&self.open).as_mut().map(|(calls, _)| calls.remove(&number));
    }

    fn close(&self, py: Python<'_>) {
        let open = lock(&self.open).take();
        py.detach(|| drop(open));
    }
}
