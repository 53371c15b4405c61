//! Serving calls, and connecting to those who do.

use std::sync::Arc;
use std::time::Instant;

use super::core::Core;
use crate::bootstrap::service::{Acceptor, CurrentAddress, Listener, introduce};
use crate::error::{Error, Result};
use crate::names::FabricKind;
use crate::progress::engine::Engine;
use crate::protocol::rpc::{Context, Handler, PeerEvent, PeerId, Procedure};
use crate::sys::sandbox::{Need, require};

impl Core {
    /// Has `handler` serve a procedure on this core, in place of any earlier one.
    ///
    /// Handlers, and all other callbacks, run only within [`Core::poll`], [`Core::idle`], the
    /// calls that test by polling, and waits for calls. Requests that come at other times wait.
    pub fn register(&mut self, procedure: Procedure, handler: impl Handler) -> Result<()> {
        if procedure == Procedure::PING {
            return Err(Error::invalid("every core answers Procedure::PING by itself"));
        }
        self.enter_serving(|_, _, handlers| handlers.set(procedure, Some(Box::new(handler))));
        Ok(())
    }

    /// Stops serving a procedure.
    pub fn unregister(&mut self, procedure: Procedure) {
        self.enter_serving(|_, _, handlers| handlers.set(procedure, None));
    }

    /// Has `listener` told of each peer that joins or leaves from now on, in place of any earlier.
    pub fn on_peer(&mut self, listener: impl FnMut(PeerEvent, &mut Context<'_>) + 'static) {
        self.enter_serving(|worker, _, handlers| {
            handlers.listener = Some(Box::new(listener));
            worker.engine.calls.record_events();
        });
    }

    /// Runs `calls` with the context that handlers have, say to answer a deferred call.
    pub fn with_context<T>(&mut self, calls: impl FnOnce(&mut Context<'_>) -> T) -> T {
        self.enter_serving(|worker, _, handlers| {
            let (channel, protocols) = worker.engine.split();
            let value = calls(&mut handlers.context(&mut protocols.calls, channel));
            worker.push_out();
            value
        })
    }

    /// Takes a share of the listener's clients, until this core drains or closes. It opens every
    /// fabric that the settings allow.
    pub fn serve(&mut self, listener: &Listener) -> Result<()> {
        self.check_sandbox()?;
        let address = self.current_address()?;
        let queue = self.enter(|worker| worker.engine.transport.table.accept_queue());
        let acceptor = Arc::new(Acceptor { address, queue, clients: Arc::new(()) });
        listener.add(&acceptor);
        self.acceptors().push(acceptor);
        Ok(())
    }

    /// Opens the network fabrics, for peers outside the job.
    fn current_address(&mut self) -> Result<CurrentAddress> {
        let address = self.open_networks()?;
        Ok(self.enter(|worker| CurrentAddress::new(address, worker.engine.transport.nets())))
    }

    /// Takes no more clients, and refuses new calls as never run. Those that have arrived go on.
    pub fn drain(&mut self) {
        self.acceptors().clear();
        self.enter(|worker| worker.engine.calls.drain());
    }

    /// Whether the core is draining, and every call that has arrived has been answered.
    pub fn is_drained(&self) -> bool {
        self.enter(|worker| {
            let Engine { transport, transfers, protocols, .. } = &worker.engine;
            protocols.calls.is_draining()
                && protocols.calls.is_drained()
                && transfers.is_drained(transport)
        })
    }

    /// Connects to the service at `HOST:PORT`, through the best fabric that the two share.
    ///
    /// It tries once, and waits until the deadline, but no longer than the peer time-out at each
    /// of its two steps.
    pub fn connect(&mut self, address: &str, key: &str) -> Result<PeerId> {
        self.check_sandbox()?;
        let latest = Instant::now() + self.peer_timeout();
        let deadline = self.waiting().deadline.map_or(latest, |deadline| deadline.min(latest));
        let mut trouble = None;
        let contact = introduce(address, key, deadline, |theirs| {
            // A local peer needs no network, and a core without one polls faster.
            let own = self.address().clone();
            match own.choose(theirs) {
                Some(FabricKind::Shm) => own,
                _ => self
                    .current_address()
                    .map_err(|error| trouble = Some(error))
                    .map_or(own, |it| it.get()),
            }
        });
        let contact = contact.map_err(|error| trouble.unwrap_or(error))?;
        let peer = self.enter(|worker| {
            let Engine { transport, protocols, .. } = &mut worker.engine;
            let peer = transport.connect(contact);
            protocols.calls.identify(peer, transport)
        });
        let connect_to = |peer| {
            self.call(peer, Procedure::PING, &[], &mut Vec::new())
                .map(|()| peer)
                .inspect_err(|_| self.disconnect(peer))
        };
        peer.and_then(connect_to).map_err(|error| {
            let reason = match error {
                Error::Call { cause: Some(cause), .. } => cause,
                _ => "its core did not answer in time".into(),
            };
            Error::Connect { address: address.trim().into(), reason }
        })
    }

    /// Fails if a system call is refused that peers outside the job take.
    fn check_sandbox(&self) -> Result<()> {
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
}
