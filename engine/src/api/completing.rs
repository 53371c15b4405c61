//! Waiting for messages, collectives and calls together: in a list, or through the completion queue.

use std::rc::Rc;

use super::core::Core;
use super::nonblocking::FOREIGN;
use super::request::Request;
use super::rpc::Pending;
use super::worker_cell::WorkerCell;
use crate::error::{Error, Result};
use crate::memory::Reserve;
use crate::progress::engine::Engine;
use crate::progress::request;
use crate::progress::waiting::Wait;
use crate::protocol::tagged::Awaits;

/// Something that can be started: a [`Request`], a [`Message`](crate::Message), an
/// [`Operation`](crate::Operation), a [`Scoped`](crate::Scoped) request, a [`Pending`] call, a one-sided
/// [`Access`](crate::rma::Access), or an `Option` of one. To list different kinds together, use `&dyn Waitable` or `&mut dyn Waitable`.
///
/// Waits for a list pass over what is *idle*: `None`, and a message or an operation that has not been
/// started since it was last waited for.
pub trait Waitable: Sealed {}

impl<T: Sealed + ?Sized> Waitable for T {}

/// A core.
#[derive(Clone, Copy)]
pub struct At<'a>(pub(super) &'a Rc<WorkerCell>);

/// The engine's name for something that has been started, or why it has none on that core. `None` if
/// it is idle.
pub struct Named(pub(super) Option<Result<request::Request>>);

/// Public only in name, so that [`Waitable`] cannot be implemented elsewhere.
pub trait Sealed {
    #[doc(hidden)]
    fn named(&self, at: At<'_>) -> Named;

    /// How it has ended. What can hold its own result takes that in, and is idle from then on.
    #[doc(hidden)]
    fn conclude(&mut self, core: &mut Core) -> Result<()> {
        let request = self.named(At(core.worker_cell())).0.transpose()?;
        request.map_or(Ok(()), |request| core.enter(|worker| worker.engine.outcome(request)))
    }
}

impl<B> Sealed for Request<B> {
    #[inline]
    fn named(&self, At(cell): At<'_>) -> Named {
        Named(Some(self.0.id_at(cell).map(request::Request::Message).ok_or(FOREIGN)))
    }
}

impl Sealed for Pending {
    #[inline]
    fn named(&self, At(cell): At<'_>) -> Named {
        Named(Some(self.id_at(cell).map(request::Request::Call)))
    }
}

impl<T: Sealed + ?Sized> Sealed for &T {
    #[inline]
    fn named(&self, at: At<'_>) -> Named {
        T::named(self, at)
    }
}

impl<T: Sealed + ?Sized> Sealed for &mut T {
    #[inline]
    fn named(&self, at: At<'_>) -> Named {
        T::named(self, at)
    }

    fn conclude(&mut self, core: &mut Core) -> Result<()> {
        T::conclude(self, core)
    }
}

impl<T: Sealed> Sealed for Option<T> {
    #[inline]
    fn named(&self, at: At<'_>) -> Named {
        self.as_ref().map_or(Named(None), |started| started.named(at))
    }

    fn conclude(&mut self, core: &mut Core) -> Result<()> {
        self.as_mut().map_or(Ok(()), |started| started.conclude(core))
    }
}

/// `None` if it is idle. What has no name counts as ended, so that waiting for it reports the mistake.
#[inline]
pub(super) fn awaits(
    engine: &Engine,
    cell: &Rc<WorkerCell>,
    started: &(impl Waitable + ?Sized),
) -> Option<Awaits> {
    Some(started.named(At(cell)).0?.map_or(Awaits::Nothing, |request| engine.awaits(request)))
}

/// Whether it has ended or is idle. If not, this polls once and looks again.
pub(super) fn test(core: &mut Core, started: &impl Waitable) -> bool {
    let has_ended = |core: &Core| {
        let awaits = core.enter(|worker| awaits(&worker.engine, core.worker_cell(), started));
        matches!(awaits, None | Some(Awaits::Nothing))
    };
    has_ended(core) || {
        core.poll();
        has_ended(core)
    }
}

/// Why none of the requests that await these things can ever end.
fn hopeless(
    engine: &Engine,
    wait: Wait,
    mut awaited: impl Iterator<Item = Awaits>,
) -> Option<Error> {
    awaited.try_fold(Error::NoSender, |_, awaits| wait.hopeless(engine, awaits))
}

impl Core {
    /// [`Core::wait_any`] for sends, receives, collectives and calls together.
    ///
    /// Each pass of the loop looks at the whole list. For many, use [`Core::next_token`].
    ///
    /// ```
    /// use spinwire::{Config, Core, Source, Tag, Waitable};
    ///
    /// let mut core = Core::open(Config::default())?;
    /// let receive = core.irecv_alloc(Source::Any, Tag(0));
    /// let barrier = core.world().barrier().start(&mut core);
    /// assert_eq!(core.wait_any_of([&receive as &dyn Waitable, &barrier])?, 1);
    /// # Ok::<(), spinwire::Error>(())
    /// ```
    #[doc(alias = "MPI_Waitany")]
    pub fn wait_any_of<W: Waitable>(
        &mut self,
        list: impl IntoIterator<Item = W, IntoIter: Clone>,
    ) -> Result<usize> {
        let (list, at) = (list.into_iter(), At(self.worker_cell()));
        let first = list.clone().find_map(|started| started.named(at).0);
        first.ok_or(Error::invalid("there are no requests to wait for")).map(drop)?;
        self.until_any(list, || false)
    }

    /// Waits for one of the list that is not idle. It ends as at a deadline once it `should_stop`.
    pub(super) fn until_any(
        &mut self,
        list: impl Iterator<Item: Waitable> + Clone,
        mut should_stop: impl FnMut() -> bool,
    ) -> Result<usize> {
        let (cell, wait) = (self.worker_cell(), self.waiting());
        self.enter(|worker| {
            let ready = |engine: &mut Engine| {
                list.clone().position(|it| awaits(engine, cell, &it) == Some(Awaits::Nothing))
            };
            let review = |engine: &mut Engine| {
                let mut awaited =
                    list.clone().filter_map(|it| awaits(engine, cell, &it)).peekable();
                let hopeless = awaited.peek().is_some().then(|| hopeless(engine, wait, awaited));
                (hopeless.flatten().or_else(|| wait.called_off(engine)))
                    .or_else(|| should_stop().then_some(Error::TimedOut))
            };
            let found = wait.until(worker, ready, review);
            worker.settle();
            found
        })
    }

    /// Waits until every send, receive, collective and call in the list has ended, and returns the
    /// first of their errors. It takes time in proportion to the list.
    ///
    /// A [`Message`](crate::Message) or an [`Operation`](crate::Operation) then has its vectors back.
    /// For any of them, its own `wait` returns at once with its result. If a deadline passes first,
    /// those that have not ended go on, and the error is [`Error::TimedOut`] unless there was an earlier.
    ///
    /// ```
    /// use spinwire::{Config, Core, Op, Tag, Waitable};
    ///
    /// let mut core = Core::open(Config::default())?;
    /// let world = core.world();
    /// let mut receive = world.irecv(&mut core, 0, Tag(0), vec![0.0; 2])?;
    /// let mut send = world.isend(&mut core, 0, Tag(0), vec![1.5, 2.5])?;
    /// let mut sum = world.allreduce(Op::Sum).start_in_place(&mut core, vec![3]);
    /// core.wait_all([&mut receive as &mut dyn Waitable, &mut send, &mut sum])?;
    /// assert_eq!((receive.data(), sum.output()), (&[1.5, 2.5][..], &[3][..]));
    /// # Ok::<(), spinwire::Error>(())
    /// ```
    #[doc(alias = "MPI_Waitall")]
    pub fn wait_all<'a, W: Waitable + ?Sized + 'a>(
        &mut self,
        list: impl IntoIterator<Item = &'a mut W>,
    ) -> Result<()> {
        let mut first = Ok(());
        for started in list {
            if started.named(At(self.worker_cell())).0.is_some() {
                let waited = self.until_any(std::iter::once(&*started), || false).map(drop);
                if let Err(Error::TimedOut | Error::Revoked { .. } | Error::Mismatch { .. }) =
                    waited
                {
                    return first.and(waited);
                }
                // Otherwise it has ended, or never can.
                first = first.and(waited).and(started.conclude(self));
            }
        }
        first
    }

    /// Polls once, and replaces the contents of `ended` with the index of each item in the list that
    /// has ended. Waiting for one of those returns at once.
    ///
    /// ```
    /// use spinwire::{Config, Core, Source, Tag};
    ///
    /// let mut core = Core::open(Config::default())?;
    /// let mut receives = [0, 1, 2].map(|tag| Some(core.irecv_alloc(Source::Any, Tag(tag))));
    /// core.send(core.rank(), Tag(2), b"hello")?;
    /// let mut ended = Vec::new();
    /// core.test_some(&receives, &mut ended)?;
    /// assert_eq!(ended, [2]);
    /// assert_eq!(&*core.wait(receives[2].take().unwrap()).buffer, b"hello");
    /// # Ok::<(), spinwire::Error>(())
    /// ```
    #[doc(alias = "MPI_Testsome")]
    pub fn test_some(
        &mut self,
        list: impl IntoIterator<Item: Waitable>,
        ended: &mut Vec<usize>,
    ) -> Result<()> {
        self.poll();
        ended.clear();
        for (index, started) in list.into_iter().enumerate() {
            let awaits = self.enter(|worker| awaits(&worker.engine, self.worker_cell(), &started));
            if awaits == Some(Awaits::Nothing) {
                ended.reserve_total(ended.len() + 1)?;
                ended.push(index);
            }
        }
        Ok(())
    }

    /// Has `token` put in this core's completion queue when the request, collective or call ends, or
    /// now if it has ended. That happens once, and in place of any earlier token for it.
    ///
    /// The token goes if its request is waited for, cancelled or dropped first. What is started many times
    /// needs a token for each run.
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
        let request = self.request_of(started)?;
        self.enter(|worker| worker.engine.set_token(request, token))
    }

    /// The token of something, which gets this one if it has none.
    pub(super) fn token_or(
        &mut self,
        started: &(impl Waitable + ?Sized),
        token: u64,
    ) -> Result<u64> {
        let request = self.request_of(started)?;
        self.enter(|worker| match worker.engine.token(request) {
            Some(token) => Ok(token),
            None => worker.engine.set_token(request, token).map(|()| token),
        })
    }

    fn request_of(
        &self,
        started: &(impl Waitable + ?Sized),
    ) -> Result<crate::progress::request::Request> {
        started.named(At(self.worker_cell())).0.ok_or(Error::invalid("it has not been started"))?
    }

    /// Waits for a token in the completion queue, and takes it. Tokens come in the order in which
    /// their requests ended, at a cost that does not grow with what is pending. Waiting for that
    /// request then returns at once, with its result.
    ///
    /// It fails if no request has a token, or none that has can ever end.
    pub fn next_token(&mut self) -> Result<u64> {
        let wait = self.waiting();
        self.enter(|worker| {
            let review = |engine: &mut Engine| {
                if engine.transfers.completions.is_empty() {
                    return Some(Error::invalid("no request has a token"));
                }
                let pending = engine.transfers.completions.pending();
                let awaited = pending.map(|request| engine.awaits(request.into()));
                hopeless(engine, wait, awaited).or_else(|| wait.called_off(engine))
            };
            // The next pass takes out the tokens of requests that handlers have dropped.
            let dropped = worker.dropped.clone();
            let ready = |engine: &mut Engine| (!dropped.has_any()).then(|| engine.next_token())?;
            let token = wait.until(worker, ready, review);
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
