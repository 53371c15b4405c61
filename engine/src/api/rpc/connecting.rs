//! Connecting to a service, and what a connection is like.

use std::task::Waker;
use std::time::Instant;

use futures_channel::oneshot;

use crate::api::core::Core;
use crate::bootstrap::service::{CurrentAddress, Meeting, Shard, Unmet};
use crate::error::{During, Error, Result};
use crate::names::FabricKind;
use crate::progress::engine::Engine;
use crate::protocol::rpc::{PeerId, Procedure};
use crate::sys::sandbox::{Need, require};
use crate::sys::thread::spawn_quiet;
use crate::transport::Contact;

/// Why the first call on a new connection has failed.
pub(in crate::api) fn unanswered(address: &str, error: Error) -> Error {
    let reason = match error {
        Error::Call { cause: Some(cause), .. } => cause,
        _ => "its core did not answer in time".into(),
    };
    Error::Connect { address: address.trim().into(), reason }
}

/// A thread has ended without a result.
pub(in crate::api) const PANICKED: Error = Error::invalid("a thread of the library has panicked");

impl Core {
    /// Connects to the service at `HOST:PORT`, through the best fabric that the two share.
    ///
    /// It tries once, and waits until the deadline, but no longer than the peer time-out at each
    /// of its two steps. A [`Client`](super::Client) tries again by itself.
    pub fn connect(&mut self, address: &str, key: &str) -> Result<PeerId> {
        self.connect_by(address, key, None).map(|(peer, _)| peer)
    }

    /// Like [`Core::connect`], to the [shard](Core::serve_shard) that owns `number`, such as the hash of a
    /// key. Each core of a service without shards is [`Shard::WHOLE`].
    pub fn connect_shard(
        &mut self,
        address: &str,
        key: &str,
        number: u64,
    ) -> Result<(PeerId, Shard)> {
        self.connect_by(address, key, Some(number))
    }

    fn connect_by(
        &mut self,
        address: &str,
        key: &str,
        number: Option<u64>,
    ) -> Result<(PeerId, Shard)> {
        let begin = self.meeting_step(address, key, number)?;
        let meeting = self.serving_meanwhile(begin)?;
        let own = self.address_for(&meeting)?;
        let (contact, shard) = self.serving_meanwhile(move || meeting.finish(&own))?;
        let peer = self.add_service(contact).map_err(|error| unanswered(address, error))?;
        let ping = |core: &mut Core| core.call(peer, Procedure::PING, &[], &mut Vec::new());
        let pinged =
            self.with_timeout(self.peer_timeout(), ping).inspect_err(|_| self.disconnect(peer));
        pinged.map(|()| (peer, shard)).map_err(|error| unanswered(address, error))
    }

    /// The first step of a meeting, for any thread to run.
    pub(in crate::api) fn meeting_step(
        &self,
        address: &str,
        key: &str,
        number: Option<u64>,
    ) -> Result<impl FnOnce() -> Result<Meeting, Unmet> + Send + use<>> {
        self.check_sandbox()?;
        let latest = Instant::now() + self.peer_timeout();
        let deadline = self.waiting().deadline.map_or(latest, |deadline| deadline.min(latest));
        let (address, key) = (address.to_owned(), key.to_owned());
        Ok(move || Meeting::begin(&address, &key, number, deadline))
    }

    /// Opens what fabrics the service needs. A local one needs no network, and a core without one polls
    /// faster.
    pub(in crate::api) fn address_for(&mut self, meeting: &Meeting) -> Result<CurrentAddress> {
        let own = self.address().clone();
        let (shared, as_it_is) = (own.choose(meeting.address()), CurrentAddress::new(own, &[]));
        match shared {
            Some(FabricKind::Shm) => Ok(as_it_is),
            _ => self.current_address().or_else(|error| shared.map(|_| as_it_is).ok_or(error)),
        }
    }

    pub(in crate::api) fn add_service(&mut self, contact: Contact) -> Result<PeerId> {
        self.enter(|worker| {
            let Engine { transport, protocols, .. } = &mut worker.engine;
            let peer = transport.connect(contact);
            protocols.calls.identify(peer, transport)
        })
    }

    /// Runs a step that blocks on a thread of its own, and wakes `waker` once its result is there.
    pub(in crate::api) fn on_another_thread<T: Send + 'static>(
        &self,
        step: impl FnOnce() -> T + Send + 'static,
        waker: Waker,
    ) -> Result<oneshot::Receiver<T>> {
        let (done, result) = oneshot::channel();
        let run = move || {
            _ = done.send(step());
            waker.wake();
        };
        spawn_quiet("spinwire-meet", self.cpus(), run).during("start a thread to connect")?;
        Ok(result)
    }

    /// Runs a step that blocks, and the handlers if there are any. The step keeps to the deadline.
    fn serving_meanwhile<T: Send + 'static>(
        &mut self,
        step: impl FnOnce() -> Result<T, Unmet> + Send + 'static,
    ) -> Result<T> {
        if self.enter_serving(|_, handlers| handlers.is_empty()) {
            return step().map_err(|unmet| unmet.error);
        }
        let mut result = self.on_another_thread(step, self.waker())?;
        let ready = |_: &mut Engine| result.try_recv().transpose();
        let ended = self.enter(|worker| self.waiting().until(worker, ready, |_| None))?;
        ended.or(Err(PANICKED))?.map_err(|unmet| unmet.error)
    }

    /// Opens the network fabrics, for peers outside the job.
    pub(super) fn current_address(&mut self) -> Result<CurrentAddress> {
        let address = self.open_networks()?;
        Ok(self.enter(|worker| CurrentAddress::new(address, worker.engine.transport.nets())))
    }

    /// Fails if a system call is refused that peers outside the job take.
    pub(super) fn check_sandbox(&self) -> Result<()> {
        let has_shm = self.address().on(FabricKind::Shm).is_ok();
        require(Need::Meeting).and(if has_shm { require(Need::LocalPeers) } else { Ok(()) })
    }

    /// Ends the connection to a service or a client, and with it the calls either way. It does
    /// nothing to a rank of the job.
    pub fn disconnect(&mut self, peer: PeerId) {
        self.enter(|worker| {
            worker.engine.schedule();
            if let Some(peer) = worker.engine.calls.resolve(peer) {
                worker.engine.transport.disconnect_peer(peer);
                worker.handle_events(None);
            }
        });
    }

    /// The fabric that carries calls to and from a peer. `None` once the connection has ended.
    pub fn fabric_of(&self, peer: PeerId) -> Option<FabricKind> {
        self.enter(|worker| {
            let (peer, peers) = (worker.engine.calls.resolve(peer)?, &worker.engine.transport);
            Some(peers.carrier(
                peers.table.route(peer).fabric()?,
                self.address(),
                peers.table.address(peer),
            ))
        })
    }

    /// Whether the datagrams to and from a peer are encrypted, as `SPINWIRE_ENCRYPT` at either end
    /// chooses. Never on shared memory, nor before the peer's first answer.
    pub fn is_encrypted(&self, peer: PeerId) -> bool {
        self.enter(|worker| {
            let peer = worker.engine.calls.resolve(peer);
            peer.and_then(|peer| worker.engine.transport.link_levels(peer))
                .is_some_and(|it| it.is_sealed)
        })
    }
}
