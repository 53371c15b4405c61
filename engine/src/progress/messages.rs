//! Tagged messages in the program's terms: ranks, tags, statuses and errors.

use super::engine::Engine;
use crate::error::{Error, Result};
use crate::memory::Node;
use crate::names::{Peer, Rank, Source, Status, Tag, Tags};
use crate::protocol::MAX_REQUESTS;
use crate::protocol::tagged::{Envelope, Failure, Outcome, Pattern};
use crate::transport::Route;
use crate::wire::tagged::Label;

/// The context of the program's own messages.
const USER: u32 = 0;

/// The label that a receive accepts, and the bits of its tag that need not agree.
#[derive(Clone, Copy)]
pub(crate) struct Labels {
    pub label: Label,
    pub ignore: u64,
}

impl From<Tags> for Labels {
    #[inline(always)]
    fn from(tags: Tags) -> Labels {
        match tags {
            Tags::Any => Labels { label: Tag(0).into(), ignore: u64::MAX },
            Tags::Only(tag) => Labels { label: tag.into(), ignore: 0 },
        }
    }
}

impl From<Tag> for Label {
    #[inline(always)]
    fn from(Tag(tag): Tag) -> Label {
        Label { context: USER, tag }
    }
}

impl Engine {
    /// Where a send goes, if there has been contact with that rank.
    #[inline(always)]
    pub fn known_destination(&self, to: Rank, tag: Tag) -> Option<(Peer, Label)> {
        Some((self.transport.table.job.find(to)?, tag.into()))
    }

    /// The same, and makes contact if need be.
    pub fn destination(
        &mut self,
        to: Rank,
        label: impl Into<Label>,
    ) -> Result<(Peer, Label), Failure> {
        Ok((self.reach(to)?, label.into()))
    }

    /// What a receive accepts, if that takes no first contact.
    #[inline(always)]
    pub fn known_pattern(&self, source: Source, tags: Tags) -> Option<Pattern> {
        let source = match source {
            Source::Any => None,
            Source::Rank(rank) => Some(self.transport.table.job.find(rank)?),
        };
        let Labels { label, ignore } = tags.into();
        Some(Pattern::new(source, label, ignore))
    }

    /// The same, and makes contact if need be.
    pub fn pattern(
        &mut self,
        source: Source,
        labels: impl Into<Labels>,
    ) -> Result<Pattern, Failure> {
        let source = match source {
            Source::Any => None,
            Source::Rank(rank) => Some(self.reach(rank)?),
        };
        let Labels { label, ignore } = labels.into();
        Ok(Pattern::new(source, label, ignore))
    }

    fn reach(&mut self, rank: Rank) -> Result<Peer, Failure> {
        self.transport.try_reach(rank).ok_or(Failure::NoSuchRank(rank))
    }

    pub fn probe(&mut self, pattern: &Pattern) -> Option<Result<Status>> {
        Some(self.find(pattern)?.map(|found| self.describe(self.messages.describe(found).0)))
    }

    /// The oldest waiting message that fits, if there is one.
    pub fn find(&mut self, pattern: &Pattern) -> Option<Result<Node>> {
        let found = self.messages.probe(pattern);
        if found.is_none() && !self.probed.contains(&pattern.source()) {
            self.probed.push(pattern.source());
        }
        Some(found?.map_err(|failure| self.error(failure)))
    }

    /// Puts an outcome in the program's terms.
    #[inline]
    pub fn status(&self, outcome: Outcome) -> Result<Status> {
        outcome.map(|envelope| self.describe(envelope)).map_err(|failure| self.error(failure))
    }

    #[inline]
    pub fn describe(&self, Envelope { peer, label, len }: Envelope) -> Status {
        Status { rank: self.transport.table.rank(peer), tag: Tag(label.tag), len }
    }

    #[cold]
    pub fn error(&self, failure: Failure) -> Error {
        let table = &self.transport.table;
        match failure {
            Failure::Truncated { envelope: Envelope { peer, label, len }, capacity } => {
                Error::Truncated { rank: table.rank(peer), tag: Tag(label.tag), len, capacity }
            }
            Failure::Cancelled => Error::Cancelled,
            Failure::Aborted(peer) => Error::Aborted { rank: table.rank(peer) },
            Failure::Gone(peer) => table.error(peer),
            Failure::OutOfMemory(bytes) | Failure::NoRoom(_, bytes) => Error::OutOfMemory { bytes },
            Failure::NoSuchRank(rank) => table.job.no_such_rank(rank),
            Failure::TooMany(_) => Error::TooManyRequests { limit: MAX_REQUESTS },
            Failure::ForeignClaim => {
                Error::InvalidArgument { reason: "the claim belongs to another core" }
            }
            Failure::ListTooLong => {
                Error::InvalidArgument { reason: "the list is too long to measure" }
            }
        }
    }

    /// Why no new message can come from `source` for as long as this core only waits.
    pub fn no_sender_error(&self, source: Option<Peer>) -> Option<Error> {
        let table = &self.transport.table;
        let stalled = |peer| {
            self.messages
                .is_stalled(&self.transfers, peer)
                .then(|| Error::Stalled { rank: table.rank(peer) })
        };
        match source {
            Some(Peer::OWN) => Some(Error::NoSender),
            Some(peer) => stalled(peer),
            None if table.job.knows_everyone() && table.departures.is_empty() => {
                table.present().try_fold(Error::NoSender, |_, peer| stalled(peer))
            }
            None => None,
        }
    }

    /// Reports, once, sends that failed after their operations had returned.
    pub fn take_undelivered(&mut self) -> Result<()> {
        match self.messages.refused.take() {
            Some(failure @ (Failure::TooMany(Some(peer)) | Failure::NoRoom(Some(peer), _))) => {
                let reason = self.error(failure).to_string().into();
                return Err(Error::Undelivered { rank: self.transport.table.rank(peer), reason });
            }
            Some(failure) => return Err(self.error(failure)),
            None => {}
        }
        let table = &mut self.transport.table;
        std::mem::take(&mut self.protocols.messages.undelivered)
            .into_iter()
            .for_each(|peer| table.note_undelivered(peer));
        let Some(peer) = table.undelivered.take() else { return self.calls.take_failure() };
        let reason = match table.route(peer) {
            Route::Gone => table.error(peer).to_string().into(),
            _ => "it turned them away, by closing or by cancelling a receive".into(),
        };
        Err(Error::Undelivered { rank: table.rank(peer), reason })
    }
}
