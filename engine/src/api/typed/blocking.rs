//! Blocking sends and receives of typed messages.

use super::data::{Data, DataMut};
use crate::api::blocking;
use crate::api::core::Core;
use crate::api::group::Group;
use crate::error::Result;
use crate::memory::Place;
use crate::names::{Member, Rank, Source, Status, Tag, Tags};
use crate::progress::messages::Labels;
use crate::protocol::tagged::SendOptions;
use crate::wire::tagged::Label;

impl Group {
    /// Sends a message to a member, and returns when `data` may be used again, as [`Core::send`] does.
    ///
    /// ```
    /// use spinwire::{Config, Source, Tag};
    ///
    /// spinwire::run(Config::default().cores(2), |core| {
    ///     let (world, mut values) = (core.world(), [0.0; 8]);
    ///     if world.index() == 0 {
    ///         return world.send(core, 1, Tag(7), &[0.5, 1.5, 2.5]);
    ///     }
    ///     let status = world.recv(core, Source::Any, Tag(7), &mut values)?;
    ///     assert_eq!((status.index, &values[..status.count]), (0, &[0.5, 1.5, 2.5][..]));
    ///     Ok(())
    /// })?;
    /// # Ok::<(), spinwire::Error>(())
    /// ```
    #[inline]
    #[doc(alias = "MPI_Send")]
    pub fn send(
        &self,
        core: &mut Core,
        to: impl Into<Member>,
        tag: Tag,
        data: &(impl Data + ?Sized),
    ) -> Result<()> {
        let (Some(to), label) = self.destination(core.worker_cell(), to.into(), tag)? else {
            return Ok(());
        };
        if try_send(core, (to, label), data) {
            Ok(())
        } else {
            send(core, (to, label), data, false)
        }
    }

    /// A synchronous send, which returns only once a receive has matched it, however short it is.
    #[doc(alias = "MPI_Ssend")]
    pub fn ssend(
        &self,
        core: &mut Core,
        to: impl Into<Member>,
        tag: Tag,
        data: &(impl Data + ?Sized),
    ) -> Result<()> {
        let (to, label) = self.destination(core.worker_cell(), to.into(), tag)?;
        to.map_or(Ok(()), |to| send(core, (to, label), data, true))
    }

    /// Waits for the oldest message that fits `from` and `tags`, and writes it to the start of `buffer`.
    ///
    /// A message that is longer gives [`Error::Truncated`](crate::Error::Truncated), and one that ends
    /// within an element [`Error::PartialElement`](crate::Error::PartialElement). Nothing else shows
    /// that the sender has used another type.
    #[inline]
    #[doc(alias = "MPI_Recv")]
    pub fn recv(
        &self,
        core: &mut Core,
        from: impl Into<Member>,
        tags: impl Into<Tags>,
        buffer: &mut (impl DataMut + ?Sized),
    ) -> Result<Status> {
        let (from, labels) = self.wanted(core.worker_cell(), from.into(), tags.into())?;
        let Some(from) = from else { return Ok(self.no_message(labels)) };
        // SAFETY: the buffer is borrowed for this call.
        self.typed(unsafe { receive(core, (from, labels), &buffer.place_mut()) }?, buffer.width())
    }

    /// Sends one message and receives another, and returns the status of that. Members that do this
    /// with each other never deadlock, whatever the lengths.
    #[doc(alias = "MPI_Sendrecv")]
    pub fn sendrecv(
        &self,
        core: &mut Core,
        (to, tag, data): (impl Into<Member>, Tag, &(impl Data + ?Sized)),
        (from, tags, buffer): (impl Into<Member>, impl Into<Tags>, &mut (impl DataMut + ?Sized)),
    ) -> Result<Status> {
        let (to, from, tags) = (to.into(), from.into(), tags.into());
        self.wanted(core.worker_cell(), from, tags)?;
        let (rank, label) = self.destination(core.worker_cell(), to, tag)?;
        if rank.is_none_or(|rank| try_send(core, (rank, label), data)) {
            return self.recv(core, from, tags, buffer);
        }
        core.scope(|scope| {
            let receive = scope.irecv(self, from, tags, buffer)?;
            let send = scope.isend(self, to, tag, data)?;
            // Neither is cancelled because the other has failed, since it may be another peer's.
            let (received, sent) = (scope.wait(receive), scope.wait(send));
            received.and_then(|(status, _)| sent.map(|_| status))
        })
    }
}

/// The fast path, which does nothing if it fails.
#[inline(always)]
fn try_send(core: &Core, to: (Rank, Label), data: &(impl Data + ?Sized)) -> bool {
    #[inline(never)]
    fn try_bytes(core: &Core, (to, label): (Rank, Label), bytes: &[u8]) -> bool {
        core.enter(|worker| blocking::try_send(worker, to, label, bytes))
    }
    // SAFETY: `data` is borrowed for this call.
    matches!(data.place(), Place::Whole(bytes) if try_bytes(core, to, unsafe { bytes.as_ref() }))
}

fn send(
    core: &Core,
    to: (Rank, Label),
    data: &(impl Data + ?Sized),
    is_synchronous: bool,
) -> Result<()> {
    let layouts = &core.worker_cell().layouts;
    // SAFETY: `data` is borrowed for this call, and the send has done with it when that ends.
    let memory = unsafe { layouts.borrow_mut().borrow(data.place(), false) }?;
    let options = SendOptions { data: None, is_synchronous };
    let (sent, memory) =
        core.enter(|worker| blocking::send(worker, core.waiting(), to, memory, options));
    layouts.borrow_mut().recycle(memory);
    sent
}

/// # Safety
///
/// The place is the caller's alone to write, for this call.
#[inline(never)]
unsafe fn receive(core: &Core, wanted: (Source, Labels), place: &Place) -> Result<Status> {
    if let &Place::Whole(mut bytes) = place
        && let Some(status) = core.enter(
            #[inline(always)]
            |worker| {
                // SAFETY: the caller vouches for that.
                blocking::try_receive(worker, core.waiting(), wanted, unsafe { bytes.as_mut() })
            },
        )
    {
        return Ok(status);
    }
    let layouts = &core.worker_cell().layouts;
    // SAFETY: the caller vouches for that, and the receive has done with it when this ends.
    let memory = unsafe { layouts.borrow_mut().borrow(*place, true) }?;
    let (received, memory) =
        core.enter(|worker| blocking::receive(worker, core.waiting(), wanted, memory));
    layouts.borrow_mut().recycle(memory);
    received
}
