//! Sends and receives that own a vector, and can be started many times.

use std::fmt;
use std::marker::PhantomData;

use zerocopy::{FromBytes, IntoBytes};

use super::data::width_of;
use super::request::{Ends, GroupRequest};
use crate::api::completing::{self, At, Named, Sealed};
use crate::api::core::Core;
use crate::api::group::Group;
use crate::error::{Error, Result};
use crate::memory::{Buffer, Memory};
use crate::names::{Member, Status, Tag, Tags};
use crate::progress::waiting::Wait;
use crate::protocol::tagged::Style;
use crate::reduction::Plain;

/// A send or a receive that owns its vector, and can be started any number of times. It is what MPI
/// calls a persistent request. To borrow memory instead, use a [`Scope`](crate::Scope).
///
/// It runs from a start until it has been waited for or cancelled. Meanwhile the engine has the
/// vector, and that looks empty. Making one allocates, and starting it does not. Dropping a running
/// send lets it go on, and dropping a receive cancels it.
///
/// ```
/// use spinwire::{Config, Tag};
///
/// spinwire::run(Config::default().cores(2), |core| {
///     let (world, other) = (core.world(), 1 - core.world().index());
///     let mut send = world.prepare_send(core, other, Tag(0), vec![0.0])?;
///     let mut receive = world.prepare_recv(core, other, Tag(0), vec![0.0])?;
///     for step in [1.0, 2.0] {
///         send.data_mut()[0] = step;
///         receive.start(core)?;
///         send.start(core)?;
///         core.wait_all([&mut receive, &mut send])?;
///         assert_eq!(receive.data(), [step]);
///     }
///     Ok::<_, spinwire::Error>(())
/// })?;
/// # Ok::<(), spinwire::Error>(())
/// ```
#[must_use = "a message holds its vector and its result"]
#[doc(alias = "persistent")]
pub struct Message<T> {
    group: Group,
    ends: Ends,
    /// It has adopted the vector, so that it is registered with a device only once.
    buffer: Buffer,
    /// A run has ended without giving the vector back.
    is_lost: bool,
    running: Option<GroupRequest>,
    /// How the last run ended.
    outcome: Result<Status>,
    element: PhantomData<T>,
}

struct Elements<T>(Vec<T>);

impl<T: Plain> AsMut<[u8]> for Elements<T> {
    fn as_mut(&mut self) -> &mut [u8] {
        self.0.as_mut_bytes()
    }
}

impl Group {
    /// Makes a send that can be started many times. Each start sends all of the vector as it is then.
    #[doc(alias = "MPI_Send_init")]
    pub fn prepare_send<T: Plain>(
        &self,
        core: &Core,
        to: impl Into<Member>,
        tag: Tag,
        data: Vec<T>,
    ) -> Result<Message<T>> {
        Ok(Message::new(
            self,
            Ends::of_send(core.worker_cell(), self, to.into(), tag, false)?,
            data,
        ))
    }

    /// Like [`Group::prepare_send`], for a [synchronous](Group::ssend) send.
    #[doc(alias = "MPI_Ssend_init")]
    pub fn prepare_ssend<T: Plain>(
        &self,
        core: &Core,
        to: impl Into<Member>,
        tag: Tag,
        data: Vec<T>,
    ) -> Result<Message<T>> {
        Ok(Message::new(self, Ends::of_send(core.worker_cell(), self, to.into(), tag, true)?, data))
    }

    /// Makes a receive that can be started many times. The vector keeps its length.
    #[doc(alias = "MPI_Recv_init")]
    pub fn prepare_recv<T: Plain>(
        &self,
        core: &Core,
        from: impl Into<Member>,
        tags: impl Into<Tags>,
        buffer: Vec<T>,
    ) -> Result<Message<T>> {
        Ok(Message::new(
            self,
            Ends::of_receive(core.worker_cell(), self, from.into(), tags.into())?,
            buffer,
        ))
    }

    /// [`Group::prepare_send`], and its first start.
    pub fn isend<T: Plain>(
        &self,
        core: &mut Core,
        to: impl Into<Member>,
        tag: Tag,
        data: Vec<T>,
    ) -> Result<Message<T>> {
        let mut send = self.prepare_send(core, to, tag, data)?;
        send.start(core).map(|()| send)
    }

    /// [`Group::prepare_recv`], and its first start.
    pub fn irecv<T: Plain>(
        &self,
        core: &mut Core,
        from: impl Into<Member>,
        tags: impl Into<Tags>,
        buffer: Vec<T>,
    ) -> Result<Message<T>> {
        let mut receive = self.prepare_recv(core, from, tags, buffer)?;
        receive.start(core).map(|()| receive)
    }
}

impl<T: Plain> Message<T> {
    fn new(group: &Group, ends: Ends, vector: Vec<T>) -> Message<T> {
        let (buffer, outcome) = (
            Buffer::adopt(Elements(vector)),
            Err(Error::invalid("the message has not been started")),
        );
        Message {
            group: group.clone(),
            ends,
            buffer,
            is_lost: false,
            running: None,
            outcome,
            element: PhantomData,
        }
    }

    /// Starts it, and returns at once. It fails if the message is running, or the core has no room
    /// for one more request. Any other error comes from [`Message::wait`].
    #[doc(alias = "MPI_Start")]
    pub fn start(&mut self, core: &mut Core) -> Result<()> {
        let cell = self.group.id_at(core).map(|_| core.worker_cell())?;
        if self.running.is_some() {
            return Err(Error::invalid("the message is running; wait for it first"));
        } else if self.is_lost {
            return Err(Error::invalid(
                "the message has lost its vector, to a peer that was stopped in a write",
            ));
        } else if !cell.enter(|worker| worker.engine.messages.has_slot()) {
            return Err(Error::OutOfMemory { bytes: 0 });
        }
        let memory = (Memory::One(self.buffer.take()), width_of::<T>());
        let request = self.running.insert(GroupRequest::start(
            (cell, &self.group),
            self.ends,
            memory,
            Style::Started,
        ));
        if request.is_refused(cell) { self.cancel(core).map(drop) } else { Ok(()) }
    }

    /// Whether [`Message::wait`] would return at once. If not, this polls once and looks again.
    pub fn test(&self, core: &mut Core) -> bool {
        completing::test(core, self)
    }

    /// Waits for the run to end, as [`Core::wait`] does. After that it gives the same answer until the
    /// next start.
    pub fn wait(&mut self, core: &mut Core) -> Result<Status> {
        self.end(core, Some(&core.waiting()))
    }

    /// Ends the run now, as [`Core::cancel`] does.
    pub fn cancel(&mut self, core: &mut Core) -> Result<Status> {
        self.end(core, None)
    }

    fn end(&mut self, core: &Core, wait: Option<&Wait>) -> Result<Status> {
        self.group.id_at(core)?;
        if let Some(request) = self.running.take() {
            // A panic within the wait must not leave an earlier run's outcome.
            (self.outcome, self.is_lost) = (Err(Error::Cancelled), true);
            let (outcome, mut memory) = request.end(core.worker_cell(), wait);
            self.is_lost = !matches!(memory, Memory::One(_));
            (self.outcome, self.buffer) = (outcome, memory.take_buffer());
        }
        self.outcome.clone()
    }

    /// The whole vector. A receive has written the first [`Status::count`] elements.
    pub fn data(&self) -> &[T] {
        <[T]>::ref_from_bytes(&self.buffer).unwrap_or_default()
    }

    /// The same, to be changed.
    pub fn data_mut(&mut self) -> &mut [T] {
        <[T]>::mut_from_bytes(&mut self.buffer).unwrap_or_default()
    }

    /// Gives the vector back.
    pub fn into_vec(self) -> Vec<T> {
        self.buffer.into_owner().map_or(Vec::new(), |Elements(vector)| vector)
    }
}

impl<T: Plain> Sealed for Message<T> {
    #[inline]
    fn named(&self, at: At<'_>) -> Named {
        self.running.named(at)
    }

    fn conclude(&mut self, core: &mut Core) -> Result<()> {
        self.wait(core).map(drop)
    }
}

impl<T> fmt::Debug for Message<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("is_running", &self.running.is_some())
            .finish_non_exhaustive()
    }
}
