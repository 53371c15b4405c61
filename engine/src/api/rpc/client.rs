//! A client that threads and tasks share.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use futures_channel::{mpsc, oneshot};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::connecting::PANICKED;
use super::reconnecting::{self, Order};
use super::{Answer, Invocation, Method};
use crate::config::Config;
use crate::error::{During, Result};
use crate::memory::Buffer;
use crate::protocol::rpc::Procedure;
use crate::sys::{cpu, thread::spawn_quiet};

const RETRY_TIME: Duration = Duration::from_secs(60);

/// A handle to one service, for any thread and any executor. Its clones share one connection, or one to
/// each shard.
///
/// It connects at its first call, and again whenever the connection is lost, with pauses that grow from
/// 10 ms to a second. It makes a call again only if that never ran, or is
/// [idempotent](Invocation::idempotent). A thread of its own has the core, which adds some microseconds
/// to each call. Dropping the last handle or call closes that core, and blocks until it is closed.
///
/// ```
/// use spinwire::rpc::{Bytes, Call, Client, Listener, Procedure};
/// use spinwire::{Config, Core};
///
/// const ECHO: Procedure = Procedure::new(1, 1, 0);
/// let listener = Listener::bind("127.0.0.1:0", "secret")?;
/// let mut service = Core::open(Config::default().pin(false))?;
/// service.register(ECHO, |request: Bytes, call: Call| call.reply(&request))?;
/// service.serve(&listener)?;
///
/// let client = Client::new(Config::default(), listener.address(), "secret")?;
/// let callers = [1, 2].map(|byte| {
///     let client = client.clone();
///     std::thread::spawn(move || client.call(ECHO, vec![byte]).wait().into_result())
/// });
/// while !callers.iter().all(|caller| caller.is_finished()) {
///     service.idle()?;
/// }
/// assert_eq!(callers.map(|caller| caller.join().unwrap().unwrap()[0]), [1, 2]);
/// # Ok::<(), spinwire::Error>(())
/// ```
#[derive(Clone)]
pub struct Client {
    thread: Arc<ClientThread>,
    timeout: Option<Duration>,
    retry_time: Duration,
}

struct ClientThread {
    orders: mpsc::UnboundedSender<Order>,
    thread: Option<JoinHandle<()>>,
    process: u32,
}

impl Client {
    /// For the service at `HOST:PORT`. This checks the settings, and does not block. The core is in no
    /// job, is not pinned, and sleeps when it is idle, whatever `config` says.
    pub fn new(config: Config, address: &str, key: &str) -> Result<Client> {
        let config = config.alone().cores(1).pin(false).idle("sleep");
        config.parse()?;
        crate::bootstrap::service::parse(address, key, 1)?;
        let ((orders, taken), service) = (mpsc::unbounded(), (address.to_owned(), key.to_owned()));
        let cpus = cpu::allowed().during("find the CPUs")?.into();
        let thread =
            spawn_quiet("spinwire-client", cpus, move || reconnecting::run(config, service, taken));
        let thread = Some(thread.during("start a thread for a client")?);
        let thread = Arc::new(ClientThread { orders, thread, process: std::process::id() });
        Ok(Client { thread, timeout: None, retry_time: RETRY_TIME })
    }

    /// Gives each call through this handle a deadline, which its handler is told. Without one, a call
    /// waits for as long as its service lives.
    pub fn timeout(self, timeout: Duration) -> Client {
        Client { timeout: Some(timeout), ..self }
    }

    /// For how long a call through this handle is tried again, from its first failure on. That is 60 s
    /// unless this is set. With zero, none is. While the client pauses after failing to connect, calls
    /// fail with that error.
    pub fn retry_time(self, retry_time: Duration) -> Client {
        Client { retry_time, ..self }
    }

    /// Starts a call. Await it, or [wait](ClientCall::wait) for it.
    pub fn call(&self, procedure: Procedure, request: impl Into<Buffer>) -> ClientCall {
        self.invoke(Invocation::new(procedure, request))
    }

    /// [`Client::call`] with more ways to give the request, the reply and bulk.
    pub fn invoke(&self, call: Invocation) -> ClientCall {
        let timeout = [self.timeout, call.options.timeout].into_iter().flatten().min();
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let (answered, answer) = oneshot::channel();
        let order = Order { call, deadline, retry_time: self.retry_time, answered };
        if self.thread.process == std::process::id() {
            _ = self.thread.orders.unbounded_send(order);
        } else {
            order.fail(crate::Error::invalid("a forked child cannot use its parent's client"));
        }
        ClientCall { answer, _thread: self.thread.clone() }
    }

    /// [`Client::call`] with types.
    pub async fn call_typed<Q: Serialize, R: DeserializeOwned>(
        &self,
        method: Method<Q, R>,
        request: &Q,
    ) -> Result<R> {
        method.decode(&self.invoke(method.invocation(request)?).await.into_result()?)
    }
}

impl Drop for ClientThread {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        // A forked child has no such thread.
        if self.process != std::process::id() {
            return std::mem::forget(thread);
        }
        self.orders.close_channel();
        if thread.thread().id() != std::thread::current().id() {
            _ = thread.join();
        }
    }
}

/// A call of a [`Client`]'s, which goes on whether it is polled or not. Dropping it cancels the call.
#[must_use = "dropping it cancels the call"]
pub struct ClientCall {
    answer: oneshot::Receiver<Answer>,
    // After the answer, so that the call is cancelled before the thread is waited for.
    _thread: Arc<ClientThread>,
}

impl ClientCall {
    /// Blocks this thread until the call has ended.
    pub fn wait(self) -> Answer {
        pollster::block_on(self)
    }
}

impl Future for ClientCall {
    type Output = Answer;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Answer> {
        let lost = |_| Answer::new(Err(PANICKED), Default::default(), Default::default());
        Pin::new(&mut self.answer).poll(context).map(|answer| answer.unwrap_or_else(lost))
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("timeout", &self.timeout).finish_non_exhaustive()
    }
}

impl fmt::Debug for ClientCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientCall").finish_non_exhaustive()
    }
}
