//! Serving calls.

use std::sync::Arc;

use crate::api::core::Core;
use crate::bootstrap::service::{Acceptor, Listener, Shard};
use crate::error::{Error, Result};
use crate::progress::engine::Engine;
use crate::protocol::rpc::{Context, Handler, PeerEvent, Procedure};

impl Core {
    /// Has `handler` serve a procedure on this core, in place of any earlier one.
    ///
    /// Handlers, and all other callbacks, run on this thread whenever the core polls or waits: in
    /// [`Core::idle`], a receive or a collective alike. Requests that come at other times wait.
    pub fn register(&mut self, procedure: Procedure, handler: impl Handler) -> Result<()> {
        if procedure == Procedure::PING {
            return Err(Error::invalid("every core answers Procedure::PING by itself"));
        }
        self.enter_serving(|_, handlers| handlers.set(procedure, Some(Box::new(handler))));
        Ok(())
    }

    /// Runs `body`, in which no handler or other callback runs. Requests wait meanwhile, so a call to this
    /// core from a rank that `body` waits for never ends.
    ///
    /// ```
    /// use spinwire::{Config, Core};
    /// use std::{cell::RefCell, rc::Rc};
    ///
    /// let (mut core, totals) = (Core::open(Config::default())?, Rc::new(RefCell::new([1, 2])));
    /// // A handler that shares `totals` would find it borrowed.
    /// core.without_handlers(|core| core.allreduce(&mut *totals.borrow_mut(), spinwire::Op::Sum))?;
    /// # Ok::<(), spinwire::Error>(())
    /// ```
    pub fn without_handlers<T>(&mut self, body: impl FnOnce(&mut Core) -> T) -> T {
        struct Release<'a>(&'a mut Core);
        impl Drop for Release<'_> {
            fn drop(&mut self) {
                self.0.holds = self.0.holds.saturating_sub(1);
            }
        }
        self.holds += 1;
        body(Release(self).0)
    }

    /// Stops serving a procedure.
    pub fn unregister(&mut self, procedure: Procedure) {
        self.enter_serving(|_, handlers| handlers.set(procedure, None));
    }

    /// Has `listener` told of each peer that joins or leaves from now on, in place of any earlier.
    pub fn on_peer(&mut self, listener: impl FnMut(PeerEvent, &mut Context<'_>) + 'static) {
        self.enter_serving(|worker, handlers| {
            handlers.listener = Some(Box::new(listener));
            worker.engine.calls.record_events();
        });
    }

    /// Runs `calls` with the context that handlers have, say to answer a deferred call.
    pub fn with_context<T>(&mut self, calls: impl FnOnce(&mut Context<'_>) -> T) -> T {
        self.enter_serving(|worker, handlers| {
            let (channel, protocols) = worker.engine.split();
            let value = calls(&mut handlers.context(&mut protocols.calls, channel));
            worker.push_out();
            value
        })
    }

    /// Takes a share of the listener's clients, until this core drains or closes. It opens every
    /// fabric that the settings allow.
    pub fn serve(&mut self, listener: &Listener) -> Result<()> {
        self.accept_from(listener, None)
    }

    /// Like [`Core::serve`], as one of several cores that each own a share of the keys. A client that
    /// [chooses by a number](Core::connect_shard) comes to the shard that [owns](Shard::owns) that. Clients are
    /// kept waiting until every shard serves.
    pub fn serve_shard(&mut self, listener: &Listener, shard: Shard) -> Result<()> {
        self.accept_from(listener, Some(shard))
    }

    fn accept_from(&mut self, listener: &Listener, shard: Option<Shard>) -> Result<()> {
        self.check_sandbox()?;
        let address = self.current_address()?;
        let queue = self.enter(|worker| worker.engine.transport.table.accept_queue());
        let acceptor = Arc::new(Acceptor { address, queue, clients: Arc::new(()), shard });
        listener.add(&acceptor).map(|()| self.acceptors().push(acceptor))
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
}
