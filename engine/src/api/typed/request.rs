//! The ends of a message within a group, and a send or receive that has been started there.

use std::rc::Rc;

use crate::api::completing::{At, Named, Sealed};
use crate::api::group::Group;
use crate::api::nonblocking;
use crate::api::request::{Completion, Request};
use crate::api::worker_cell::WorkerCell;
use crate::error::{Error, Result};
use crate::memory::Memory;
use crate::names::{Member, Rank, Source, Status, Tag, Tags};
use crate::progress::finishing::cancelling_on_unwind;
use crate::progress::messages::Labels;
use crate::progress::waiting::Wait;
use crate::progress::worker::Worker;
use crate::protocol::tagged::{Failure, RequestId, SendOptions, Style};
use crate::wire::tagged::Label;

/// A send or a receive without its memory, in the job's terms. The other end is `None` if it is nobody.
#[derive(Clone, Copy)]
pub(in crate::api) enum Ends {
    Send { to: Option<Rank>, label: Label, is_synchronous: bool },
    Receive { from: Option<Source>, labels: Labels },
}

impl Group {
    /// `None` stands for nobody.
    #[inline(always)]
    fn source(&self, member: Member) -> Result<Option<Source>> {
        let rank = match member {
            Member::Index(index) => self.members().get(index).copied(),
            Member::Rank(rank) => self.index_of(rank).map(|_| rank),
            Member::Any => return Ok(Some(Source::Any)),
            Member::Nobody => return Ok(None),
        };
        rank.map(|rank| Some(rank.into())).ok_or_else(|| self.no_such_member(member))
    }

    #[cold]
    fn no_such_member(&self, member: Member) -> Error {
        let details = match member {
            Member::Rank(rank) => format!("none is rank {rank} of the job"),
            Member::Index(index) => {
                format!("the index is {index}, and the last is {}", self.size() - 1)
            }
            Member::Any | Member::Nobody => "a send cannot go to any member".into(),
        };
        Error::invalid_with("the group has no such member", details)
    }

    #[inline(always)]
    pub(super) fn destination(
        &self,
        cell: &Rc<WorkerCell>,
        to: Member,
        Tag(tag): Tag,
    ) -> Result<(Option<Rank>, Label)> {
        let label = Label { context: self.id_in(cell)?.context(), tag };
        match self.source(to)? {
            Some(Source::Rank(rank)) => Ok((Some(rank), label)),
            Some(Source::Any) => Err(self.no_such_member(to)),
            None => Ok((None, label)),
        }
    }

    #[inline(always)]
    pub(super) fn wanted(
        &self,
        cell: &Rc<WorkerCell>,
        from: Member,
        tags: Tags,
    ) -> Result<(Option<Source>, Labels)> {
        Ok((self.source(from)?, Labels::new(self.id_in(cell)?.context(), tags)))
    }

    /// Puts a message of bytes in terms of this group, and of elements of this width.
    #[inline(always)]
    pub(super) fn typed(
        &self,
        Status { rank, tag, len, index, .. }: Status,
        width: usize,
    ) -> Result<Status> {
        if !len.is_multiple_of(width) {
            return Err(Error::PartialElement { rank, tag, len, width });
        }
        // Only a core outside any job hears from ranks that its world does not have.
        Ok(Status {
            rank,
            tag,
            len,
            count: len / width,
            index: self.index_of(rank).unwrap_or(index),
        })
    }

    /// The status of a message from nobody.
    pub(super) fn no_message(&self, labels: Labels) -> Status {
        let (index, tag) = (self.index(), Tag(labels.label.tag));
        Status { rank: self.members()[index], tag, len: 0, count: 0, index }
    }
}

impl Ends {
    #[inline]
    pub fn of_send(
        cell: &Rc<WorkerCell>,
        group: &Group,
        to: Member,
        tag: Tag,
        is_synchronous: bool,
    ) -> Result<Ends> {
        group.destination(cell, to, tag).map(|(to, label)| Ends::Send { to, label, is_synchronous })
    }

    #[inline]
    pub fn of_receive(
        cell: &Rc<WorkerCell>,
        group: &Group,
        from: Member,
        tags: Tags,
    ) -> Result<Ends> {
        group.wanted(cell, from, tags).map(|(from, labels)| Ends::Receive { from, labels })
    }

    pub fn is_receive(self) -> bool {
        matches!(self, Ends::Receive { .. })
    }

    #[inline(always)]
    fn begin(self, worker: &mut Worker, id: RequestId) {
        match self {
            Ends::Send { to: Some(to), label, is_synchronous: false } => {
                nonblocking::send_labelled(worker, id, to, label)
            }
            Ends::Send { to: Some(to), label, is_synchronous } => nonblocking::send_any(
                worker,
                id,
                (to, label),
                SendOptions { data: None, is_synchronous },
            ),
            Ends::Receive { from: Some(from), labels } => {
                nonblocking::receive(worker, id, from, labels)
            }
            Ends::Send { to: None, label, .. }
            | Ends::Receive { from: None, labels: Labels { label, .. } } => {
                worker.engine.messages.start_nothing(id, label)
            }
        }
    }
}

/// It keeps this core in its group. Dropping it is as for a [`Request`].
pub(in crate::api) struct GroupRequest {
    pub(super) request: Request<Memory>,
    pub(super) group: Group,
    /// The bytes in an element.
    pub(super) width: usize,
}

impl GroupRequest {
    #[inline(never)]
    pub fn start(
        (cell, group): (&Rc<WorkerCell>, &Group),
        ends: Ends,
        (memory, width): (Memory, usize),
        style: Style,
    ) -> GroupRequest {
        let unstarted = if ends.is_receive() {
            RequestId::UNSTARTED_RECEIVE
        } else {
            RequestId::UNSTARTED_SEND
        };
        // Until this returns, there is no handle that could end it.
        let begin = |worker: &mut Worker, id| {
            cancelling_on_unwind(worker, id, |worker| ends.begin(worker, id))
        };
        let request =
            nonblocking::start_in(style, cell, (memory, unstarted), |memory| memory, begin);
        GroupRequest { request, group: group.clone(), width }
    }

    pub fn group(&self) -> &Group {
        &self.group
    }

    /// Whether the core had no room for it, so that its peer may wait in vain.
    pub fn is_refused(&self, cell: &Rc<WorkerCell>) -> bool {
        let outcome = self
            .request
            .0
            .id_at(cell)
            .and_then(|id| cell.enter(|it| it.engine.messages.outcome(id)));
        matches!(outcome, Some(Err(Failure::TooMany(_) | Failure::NoRoom(..))))
    }

    /// Ends it after waiting for it, or with no `wait` by cancelling it. It is this core's. When this
    /// returns or unwinds, nothing uses memory that it has borrowed.
    #[inline(never)]
    pub fn end(self, cell: &Rc<WorkerCell>, wait: Option<&Wait>) -> (Result<Status>, Memory) {
        let Completion { result, buffer } = nonblocking::end(cell, || wait.copied(), self.request);
        (result.and_then(|status| self.group.typed(status, self.width)), buffer)
    }

    /// The same for borrowed memory.
    pub fn end_borrowed(self, cell: &Rc<WorkerCell>, wait: Option<&Wait>) -> Result<Status> {
        let (result, memory) = self.end(cell, wait);
        cell.layouts.borrow_mut().recycle(memory);
        result
    }
}

impl Sealed for GroupRequest {
    #[inline]
    fn named(&self, at: At<'_>) -> Named {
        self.request.named(at)
    }
}
