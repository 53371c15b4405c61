//! Looking at a typed message before it is received.

use std::fmt;
use std::marker::PhantomData;
use std::rc::Rc;

use super::data::{DataMut, width_of};
use super::request::{Ends, GroupRequest};
use crate::api::core::Core;
use crate::api::group::Group;
use crate::api::request::{Handle, Request};
use crate::api::worker_cell::WorkerCell;
use crate::api::{blocking, nonblocking};
use crate::error::{Error, Result};
use crate::memory::{Memory, Node, room_if_large};
use crate::names::{Member, Status, Tags};
use crate::progress::engine::Engine;
use crate::protocol::tagged::Style;
use crate::reduction::Plain;

/// A message of `T` that [`Group::claim`] has taken out of matching, so that only this can receive it.
///
/// To its sender it is matched. Dropping it drops the message, and a sender that still has the bytes
/// gets [`Error::Aborted`].
#[must_use = "dropping it drops the message"]
#[doc(alias = "MPI_Message")]
pub struct Claim<T> {
    request: GroupRequest,
    status: Status,
    element: PhantomData<fn() -> T>,
}

/// A message that has just been found, or `None` for that from nobody.
pub(in crate::api) type Found<'a> = Option<(&'a mut Engine, Node)>;

impl Group {
    /// Waits for a message that fits, and describes it without receiving it. Its count is in elements
    /// of `T`, as in `group.probe::<f64>(core, from, tags)`.
    #[doc(alias = "MPI_Probe")]
    pub fn probe<T: Plain>(
        &self,
        core: &mut Core,
        from: impl Into<Member>,
        tags: impl Into<Tags>,
    ) -> Result<Status> {
        self.find(core, (from.into(), tags.into()), width_of::<T>(), |_, status| Ok(status))
    }

    /// Like [`Group::probe`], but polls once and does not wait.
    #[doc(alias = "MPI_Iprobe")]
    pub fn try_probe<T: Plain>(
        &self,
        core: &mut Core,
        from: impl Into<Member>,
        tags: impl Into<Tags>,
    ) -> Result<Option<Status>> {
        self.look(core, (from.into(), tags.into()), (width_of::<T>(), false), |_, status| {
            Ok(status)
        })
    }

    /// A matched probe: waits for a message that fits, and keeps it from every other receive.
    ///
    /// ```
    /// use spinwire::{Config, Core, Source, Tag, Tags};
    ///
    /// let mut core = Core::open(Config::default())?;
    /// let world = core.world();
    /// world.send(&mut core, 0, Tag(4), &[1_u32, 2, 3])?;
    /// let claim = world.claim(&mut core, Source::Any, Tags::Any)?;
    /// let mut values = vec![0_u32; claim.status().count];
    /// claim.recv(&mut core, &mut values)?;
    /// assert_eq!(values, [1, 2, 3]);
    /// # Ok::<(), spinwire::Error>(())
    /// ```
    #[doc(alias = "MPI_Mprobe", alias = "mprobe")]
    pub fn claim<T: Plain>(
        &self,
        core: &mut Core,
        from: impl Into<Member>,
        tags: impl Into<Tags>,
    ) -> Result<Claim<T>> {
        let cell = core.worker_cell();
        self.find(core, (from.into(), tags.into()), width_of::<T>(), |found, status| {
            self.take(cell, found, status)
        })
    }

    /// Like [`Group::claim`], but polls once and does not wait.
    #[doc(alias = "MPI_Improbe")]
    pub fn try_claim<T: Plain>(
        &self,
        core: &mut Core,
        from: impl Into<Member>,
        tags: impl Into<Tags>,
    ) -> Result<Option<Claim<T>>> {
        let cell = &core.worker_cell().clone();
        self.look(core, (from.into(), tags.into()), (width_of::<T>(), false), |found, status| {
            self.take(cell, found, status)
        })
    }

    /// Like [`Group::recv`], into a vector that is allocated at the message's length.
    pub fn recv_alloc<T: Plain>(
        &self,
        core: &mut Core,
        from: impl Into<Member>,
        tags: impl Into<Tags>,
    ) -> Result<(Status, Vec<T>)> {
        let cell = core.worker_cell();
        // If there is no memory, the message stays.
        let (mut vector, claim) =
            self.find(core, (from.into(), tags.into()), width_of::<T>(), |found, status| {
                room_if_large(status.len)?;
                let vector = T::new_vec_zeroed(status.count)
                    .map_err(|_| Error::OutOfMemory { bytes: status.len })?;
                Ok((vector, self.take(cell, found, status)?))
            })?;
        Ok((claim.recv(core, &mut vector)?, vector))
    }

    /// Waits for a message of whole elements, and shows it to `take`.
    fn find<R>(
        &self,
        core: &Core,
        (from, tags): (Member, Tags),
        width: usize,
        take: impl FnOnce(Found<'_>, Status) -> Result<R>,
    ) -> Result<R> {
        let (from, labels) = self.wanted(core.worker_cell(), from, tags)?;
        let Some(from) = from else { return take(None, self.no_message(labels)) };
        core.enter(|worker| {
            blocking::find(worker, core.waiting(), (from, labels), self.show(width, take))
        })
    }

    /// The same, but unless it `waits` it only polls once.
    pub(in crate::api) fn look<R>(
        &self,
        core: &mut Core,
        (from, tags): (Member, Tags),
        (width, waits): (usize, bool),
        take: impl FnOnce(Found<'_>, Status) -> Result<R>,
    ) -> Result<Option<R>> {
        let (source, labels) = self.wanted(core.worker_cell(), from, tags)?;
        let Some(source) = source.filter(|_| !waits) else {
            return self.find(core, (from, tags), width, take).map(Some);
        };
        core.poll();
        core.enter(|worker| blocking::try_find(worker, (source, labels), self.show(width, take)))
    }

    fn show<R>(
        &self,
        width: usize,
        take: impl FnOnce(Found<'_>, Status) -> Result<R>,
    ) -> impl FnOnce(&mut Engine, Node) -> Result<R> {
        move |engine, node| {
            let status = self.typed(engine.status_of(node), width)?;
            take(Some((engine, node)), status)
        }
    }

    pub(in crate::api) fn take<T>(
        &self,
        cell: &Rc<WorkerCell>,
        found: Found<'_>,
        status: Status,
    ) -> Result<Claim<T>> {
        let width = width_of::<T>();
        let request = match found {
            Some((engine, node)) => {
                let request = Request(Handle::new(engine.claim(node)?, cell), PhantomData);
                GroupRequest { request, group: self.clone(), width }
            }
            None => {
                let ends = Ends::of_receive(cell, self, Member::Nobody, status.tag.into())?;
                GroupRequest::start((cell, self), ends, (Memory::Empty, width), Style::Started)
            }
        };
        Ok(Claim { request, status, element: PhantomData })
    }
}

impl<T: Plain> Claim<T> {
    /// Describes the message.
    pub fn status(&self) -> Status {
        self.status
    }

    /// Receives the message, as [`Group::recv`] does.
    #[doc(alias = "MPI_Mrecv")]
    pub fn recv(
        self,
        core: &mut Core,
        buffer: &mut (impl DataMut<Element = T> + ?Sized),
    ) -> Result<Status> {
        core.scope(|scope| {
            let receive = scope.irecv_claimed(self, buffer)?;
            scope.wait(receive).map(|(status, _)| status)
        })
    }

    /// Starts its receive.
    pub(in crate::api) fn start(
        self,
        cell: &Rc<WorkerCell>,
        (memory, width): (Memory, usize),
        style: Style,
    ) -> Result<GroupRequest> {
        let id = self
            .request
            .request
            .0
            .id_at(cell)
            .ok_or(Error::invalid("the claim belongs to another core"))?;
        cell.enter(|worker| nonblocking::receive_claimed(worker, (id, style), memory));
        Ok(GroupRequest { width, ..self.request })
    }
}

impl<T> fmt::Debug for Claim<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Claim").field("status", &self.status).finish_non_exhaustive()
    }
}
