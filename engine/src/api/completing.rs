//! Waiting for messages, collectives and calls together: in a list, or through the completion queue.

use std::rc::Rc;

use super::calling::Pending;
use super::core::Core;
use super::nonblocking::FOREIGN;
use super::operation::Operation;
use super::request::Request;
use super::worker_cell::WorkerCell;
use crate::error::{Error, Result};
use crate::progress::engine::Engine;
use crate::progress::request;
use crate::progress::waiting::Wait;
use crate::protocol::tagged::Awaits;

/// Something that has been started: a [`Request`], an [`Operation`] or a [`Pending`] call. To list
/// different kinds together, use `&dyn Waitable`.
pub trait Waitable: Sealed {}

impl<T: Sealed + ?Sized> Waitable for T {}

/// A core.
pub struct At<'a>(&'a Rc<WorkerCell>);

/// The engine's name for something that has been started, or why it has none on that core.
pub struct Named(Result<request::Request>);

/// Public only in name, so that [`Waitable`] cannot be implemented elsewhere.
pub trait Sealed {
    #[doc(hidden)]
    fn named(&self, at: At<'_>) -> Named;
}

impl<B> Sealed for Request<B> {
    #[inline]
    fn named(&self, At(cell): At<'_>) -> Named {
        Named(self.0.id_at(cell).map(request::Request::Message).ok_or(FOREIGN))
    }
}

impl<T> Sealed for Operation<T> {
    #[inline]
    fn named(&self, At(cell): At<'_>) -> Named {
        Named(self.running_at(cell).map(request::Request::Collective))
    }
}

impl Sealed for Pending {
    #[inline]
    fn named(&self, At(cell): At<'_>) -> Named {
        Named(self.id_at(cell).map(request::Request::Call))
    }
}

impl<T: Sealed + ?Sized> Sealed for &T {
    #[inline]
    fn named(&self, At(cell): At<'_>) -> Named {
        T::named(self, At(cell))
    }
}

/// What has no name counts as ended, so that waiting for it reports the mistake.
#[inline]
pub(super) fn awaits(engine: &Engine, cell: &Rc<WorkerCell>, started: &impl Waitable) -> Awaits {
    started.named(At(cell)).0.map_or(Awaits::Nothing, |request| engine.awaits(request))
}

/// Why none of the requests that await these things can ever end.
fn no_sender_error(
    engine: &Engine,
    wait: Wait,
    mut awaited: impl Iterator<Item = Awaits>,
) -> Option<Error> {
    let hopeless = |_, awaits| match awaits {
        Awaits::Message(source) => wait.no_sender_error(engine, source),
        _ => None,
    };
    awaited.try_fold(Error::NoSender, hopeless)
}

impl Core {
    /// [`Core::wait_any`] for sends, receives, collectives and calls together. Items that are `None`
    /// are passed over. Handlers run meanwhile if there is a call among them.
    ///
    /// Each pass of the loop looks at the whole list. For many, use [`Core::next_token`].
    ///
    /// ```
    /// use spinwire::{Config, Core, Source, Tag, Waitable};
    ///
    /// let mut core = Core::open(Config::default())?;
    /// let receive = core.irecv_alloc(Source::Any, Tag(0));
    /// let barrier = core.world().barrier().start(&mut core);
    /// let both: [&dyn Waitable; 2] = [&receive, &barrier];
    /// assert_eq!(core.wait_any_of(both.map(Some))?, 1);
    /// # Ok::<(), spinwire::Error>(())
    /// ```
    pub fn wait_any_of<W: Waitable>(
        &mut self,
        list: impl IntoIterator<Item = Option<W>, IntoIter: Clone>,
    ) -> Result<usize> {
        let (list, cell) = (list.into_iter(), self.worker_cell().clone());
        let listed = list.enumerate().filter_map(|(at, started)| Some((at, started?)));
        if listed.clone().next().is_none() {
            return Err(Error::InvalidArgument { reason: "there are no requests to wait for" });
        }
        let is_call =
            |(_, it): (_, W)| matches!(it.named(At(&cell)).0, Ok(request::Request::Call(_)));
        let serves = listed.clone().any(is_call);
        self.enter_serving(|worker, wait, handlers| {
            let ready = |engine: &mut Engine| {
                listed
                    .clone()
                    .find(|(_, it)| awaits(engine, &cell, it) == Awaits::Nothing)
                    .map(|it| it.0)
            };
            let review = |engine: &mut Engine| {
                let awaited = listed.clone().map(|(_, it)| awaits(engine, &cell, &it));
                no_sender_error(engine, wait, awaited).or_else(|| wait.called_off(engine))
            };
            let found = wait.until(worker, serves.then_some(handlers), ready, review);
            worker.settle();
            found
        })
    }

    /// Has `token` put in this core's completion queue when the request, collective or call ends, or
    /// now if it has ended. That happens once, and in place of any earlier token for it.
    ///
    /// The token goes if its request is waited for, cancelled or dropped first. A collective needs a
    /// token for each run.
    ///
    /// ```
    /// use spinwire::{Config, Core, Source, Tag};
    ///
    /// let mut core = Core::open(Config::default())?;
    /// let mut receives = Vec::new();
    /// for tag in 0..1000 {
    ///     let receive = core.irecv_alloc(Source::Any, Tag(tag));
    ///     core.set_token(&receive, tag)?;
    ///     receives.push(Some(receive));
    /// }
    /// core.send(core.rank(), Tag(617), b"hello")?;
    /// let ended = receives[core.next_token()? as usize].take().unwrap();
    /// assert_eq!(&*core.wait(ended).buffer, b"hello");
    /// # Ok::<(), spinwire::Error>(())
    /// ```
    pub fn set_token(&mut self, started: &(impl Waitable + ?Sized), token: u64) -> Result<()> {
        let request = started.named(At(self.worker_cell())).0?;
        self.enter(|worker| worker.engine.set_token(request, token))
    }

    /// Waits for a token in the completion queue, and takes it. Tokens come in the order in which
    /// their requests ended, at a cost that does not grow with what is pending. Waiting for that
    /// request then returns at once, with its result.
    ///
    /// Handlers run meanwhile. It fails if no request has a token, or none that has can ever end.
    pub fn next_token(&mut self) -> Result<u64> {
        self.enter_serving(|worker, wait, handlers| {
            let review = |engine: &mut Engine| {
                if engine.transfers.completions.is_empty() {
                    return Some(Error::InvalidArgument { reason: "no request has a token" });
                }
                let pending = engine.transfers.completions.pending();
                let awaited = pending.map(|request| engine.awaits(request.into()));
                no_sender_error(engine, wait, awaited).or_else(|| wait.called_off(engine))
            };
            // The next pass takes out the tokens of requests that handlers have dropped.
            let dropped = worker.dropped.clone();
            let ready = |engine: &mut Engine| (!dropped.has_any()).then(|| engine.next_token())?;
            let token = wait.until(worker, Some(handlers), ready, review);
            worker.settle();
            token
        })
    }

    /// Like [`Core::next_token`], but if there is none it polls once and does not wait.
    pub fn try_next_token(&mut self) -> Option<u64> {
        let next = |core: &Core| {
            core.enter(|worker| {
                worker.release_dropped();
                worker.engine.next_token()
            })
        };
        next(self).or_else(|| {
            self.poll();
            next(self)
        })
    }
}
