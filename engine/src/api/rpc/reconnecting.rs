//! A client's thread: its connections, and making calls again that never ran.

use std::cell::RefCell;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_channel::{mpsc, oneshot};
use futures_util::StreamExt;
use futures_util::future::{Either, select};
use futures_util::lock::Mutex;

use super::{Answer, Invocation};
use crate::api::asynchronous::AsyncCore;
use crate::api::core::Core;
use crate::bootstrap::service::{Shard, Unmet};
use crate::config::Config;
use crate::error::{Error, Failure, Result};
use crate::protocol::rpc::PeerId;

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Order {
    pub call: Invocation,
    pub deadline: Option<Instant>,
    pub retry_time: Duration,
    pub answered: oneshot::Sender<Answer>,
}

impl Order {
    pub fn fail(self, error: Error) {
        _ = self.answered.send(Answer::new(Err(error), self.call.memory, self.call.options.shared));
    }
}

/// Makes the calls that come, until every handle has gone.
pub(super) fn run(
    config: Config,
    (address, key): (String, String),
    orders: mpsc::UnboundedReceiver<Order>,
) {
    let core = match Core::open(config) {
        Ok(core) => AsyncCore::new(core),
        Err(error) => {
            return pollster::block_on(orders.for_each(async |order| order.fail(error.clone())));
        }
    };
    let service = Rc::new(Service {
        core: core.clone(),
        address,
        key,
        connections: RefCell::default(),
        attempt: Arc::default(),
    });
    core.block_on(orders.for_each_concurrent(None, async |order| {
        let Order { call, deadline, retry_time, mut answered } = order;
        let answer =
            match select(pin!(service.call(call, deadline, retry_time)), answered.cancellation())
                .await
            {
                Either::Left((answer, _)) => answer,
                Either::Right(_) => return,
            };
        _ = answered.send(answer);
    }));
    // This ends an attempt to connect.
    drop((service, core.into_core()));
}

/// Pauses that double, each shortened at random so that clients do not come back all at once.
#[derive(Default)]
struct BackOff(Duration);

impl BackOff {
    fn next(&mut self) -> Instant {
        self.0 = (2 * self.0).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        Instant::now() + self.0 * fastrand::u32(8..=16) / 16
    }
}

/// The attempts to connect, which all calls share.
#[derive(Default)]
struct Attempt {
    back_off: BackOff,
    /// How the last has failed, and when the next may be made.
    failure: Option<Unconnected>,
}

/// It is closed once it takes no more calls, and those that it has have ended.
struct Connection {
    core: AsyncCore,
    peer: PeerId,
    shard: Shard,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.core.on_drop(|core| core.disconnect(self.peer));
    }
}

/// Why there is no connection, and when to try again.
type Unconnected = (Unmet, Instant);

struct Service {
    core: AsyncCore,
    address: String,
    key: String,
    connections: RefCell<Vec<Rc<Connection>>>,
    attempt: Arc<Mutex<Attempt>>,
}

impl Service {
    async fn call(
        self: &Rc<Self>,
        call: Invocation,
        deadline: Option<Instant>,
        retry_time: Duration,
    ) -> Answer {
        let Invocation { mut memory, mut options } = call;
        let (mut back_off, mut failing_since, mut may_have_run) = (BackOff::default(), None, false);
        let error = loop {
            let connection = self.core.until(deadline, self.connection_for(options.shard_by)).await;
            let (error, again_at) = match connection {
                None => break Failure::TimedOut.error(false, None),
                Some(Err((Unmet { error, may_pass }, at))) => (error, may_pass.then_some(at)),
                Some(Ok(connection)) => {
                    let peer = connection.peer;
                    options.timeout =
                        deadline.map(|it| it.saturating_duration_since(Instant::now()));
                    let result;
                    (result, memory) =
                        self.core.call_raw(peer, Invocation { memory, options }).await;
                    let Err(error) = result else {
                        return Answer::new(result, memory, options.shared);
                    };
                    may_have_run |= matches!(error, Error::Call { may_have_run: true, .. });
                    let is_again =
                        self.may_pass(peer, &error) && (options.is_idempotent || !may_have_run);
                    (error, is_again.then(|| back_off.next()))
                }
            };
            let since = *failing_since.get_or_insert_with(Instant::now);
            let is_in_time =
                |&at: &Instant| at - since < retry_time && deadline.is_none_or(|it| at < it);
            match again_at.filter(is_in_time) {
                Some(at) => self.core.sleep_until(at).await,
                None => break error,
            }
        };
        let error = match error {
            Error::Call { failure, cause, .. } => failure.error(may_have_run, cause),
            other if may_have_run => {
                Failure::Disconnected.error(true, Some(other.to_string().into()))
            }
            other => other,
        };
        Answer::new(Err(error), memory, options.shared)
    }

    /// Whether a call that has failed so might succeed later.
    fn may_pass(&self, peer: PeerId, error: &Error) -> bool {
        match *error {
            Error::Call { failure: Failure::Disconnected, .. } => true,
            Error::Call { failure: Failure::Draining, .. } => {
                self.connections.borrow_mut().retain(|known| known.peer != peer);
                true
            }
            Error::Call { failure: Failure::Overloaded, may_have_run, .. } => !may_have_run,
            _ => false,
        }
    }

    /// A connection to the shard that owns `number`.
    async fn connection_for(
        self: &Rc<Self>,
        number: Option<u64>,
    ) -> Result<Rc<Connection>, Unconnected> {
        loop {
            if let Some(connection) = self.known(number) {
                return Ok(connection);
            }
            let mut attempt = self.attempt.clone().lock_owned().await;
            if self.known(number).is_some() {
                continue;
            } else if let Some(failure) = attempt.failure.clone().filter(|it| Instant::now() < it.1)
            {
                return Err(failure);
            }
            // It goes on if this call is given up, or none with a short time-out would ever be made.
            let (service, (done, ended)) = (self.clone(), oneshot::channel());
            self.core
                .spawn(async move { drop(done.send(service.connect(&mut attempt, number).await)) });
            if let Ok(outcome) = ended.await {
                return outcome;
            }
        }
    }

    fn known(&self, number: Option<u64>) -> Option<Rc<Connection>> {
        let mut connections = self.connections.borrow_mut();
        loop {
            let at = connections.iter().position(|it| number.is_none_or(|n| it.shard.owns(n)))?;
            match self.core.with(|core| core.fabric_of(connections[at].peer)) {
                Some(_) => return Some(connections[at].clone()),
                None => drop(connections.swap_remove(at)),
            }
        }
    }

    async fn connect(
        &self,
        attempt: &mut Attempt,
        number: Option<u64>,
    ) -> Result<Rc<Connection>, Unconnected> {
        match self.core.meet(&self.address, &self.key, number).await {
            Ok((peer, shard)) => {
                *attempt = Attempt::default();
                let connection = Rc::new(Connection { core: self.core.clone(), peer, shard });
                self.connections.borrow_mut().push(connection.clone());
                Ok(connection)
            }
            Err(unmet) => {
                let again_at = attempt.back_off.next();
                Err(attempt.failure.insert((unmet, again_at)).clone())
            }
        }
    }
}
