//! Tagged messages in the program's terms: ranks, tags, statuses and errors.

use super::engine::Engine;
use crate::error::{Error, Result};
use crate::memory::Node;
use crate::names::{Peer, Rank, Source, Status, Tag, Tags};
use crate::protocol::MAX_REQUESTS;
use crate::protocol::tagged::{Envelope, Failure, Outcome, Pattern, RequestId, Senders};
use crate::transport::Route;
use crate::wire::tagged::{JOB, Label};

/// The label that a receive accepts, and the bits of its tag that need not agree.
#[derive(Clone, Copy)]
pub(crate) struct Labels {
    pub label: Label,
    pub ignore: u64,
}

impl Labels {
    #[inline(always)]
    pub fn new(context: u64, tags: Tags) -> Labels {
        let (Tag(tag), ignore) = match tags {
            Tags::Any => (Tag(0), u64::MAX),
            Tags::Only(tag) => (tag, 0),
            Tags::Masked { tag, ignore } => (tag, ignore),
        };
        Labels { label: Label { context, tag }, ignore }
    }
}

impl From<Tags> for Labels {
    #[inline(always)]
    fn from(tags: Tags) -> Labels {
        Labels::new(JOB, tags)
    }
}

impl From<Tag> for Label {
    #[inline(always)]
    fn from(Tag(tag): Tag) -> Label {
        Label { context: JOB, tag }
    }
}

impl Engine {
    /// Where a send goes, if there has been contact with that rank.
    #[inline(always)]
    pub fn known_destination(&self, to: Rank, label: Label) -> Option<(Peer, Label)> {
        Some((self.transport.table.job.find(to)?, label))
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
    pub fn known_pattern(&self, source: Source, labels: Labels) -> Option<Pattern> {
        let source = match source {
            Source::Any => None,
            Source::Rank(rank) => Some(self.transport.table.job.find(rank)?),
        };
        Some(Pattern::new(source, labels.label, labels.ignore))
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

    /// Describes a message that has just been found.
    pub fn status_of(&self, found: Node) -> Status {
        self.describe(self.messages.describe(found).0)
    }

    /// The oldest waiting message that fits, if there is one.
    pub fn find(&mut self, pattern: &Pattern) -> Option<Result<Node>> {
        let found = self.messages.probe(pattern);
        if found.is_none() && !self.probed.contains(&pattern.senders()) {
            self.probed.push(pattern.senders());
        }
        Some(found?.map_err(|failure| self.error(failure)))
    }

    /// Keeps a message that has just been found for the request that is returned.
    pub fn claim(&mut self, found: Node) -> Result<RequestId> {
        let id = self.protocols.messages.claim(&mut self.transfers, found);
        id.map_err(|failure| self.error(failure))
    }

    /// Puts an outcome in the program's terms.
    #[inline]
    pub fn status(&self, outcome: Outcome) -> Result<Status> {
        outcome.map(|envelope| self.describe(envelope)).map_err(|failure| self.error(failure))
    }

    #[inline]
    pub fn describe(&self, Envelope { peer, label, len }: Envelope) -> Status {
        Status::of_bytes(self.transport.table.rank(peer), Tag(label.tag), len)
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
            Failure::ForeignClaim => Error::invalid("the claim belongs to another core"),
            Failure::ListTooLong => Error::invalid("the list is too long to measure"),
        }
    }

    /// Why no new message can come from `senders` for as long as this core only waits.
    pub fn no_sender_error(&self, senders: Senders) -> Option<Error> {
        let table = &self.transport.table;
        let stalled = |peer| {
            self.messages
                .is_stalled(&self.transfers, peer)
                .then(|| Error::Stalled { rank: table.rank(peer) })
        };
        match senders {
            Senders::Only(Peer::OWN) => Some(Error::NoSender),
            Senders::Only(peer) => stalled(peer),
            Senders::AnyOf(_) if !table.departures.is_empty() => None,
            Senders::AnyOf(JOB) if !table.job.knows_everyone() => None,
            Senders::AnyOf(JOB) => {
                table.present().try_fold(Error::NoSender, |_, peer| stalled(peer))
            }
            Senders::AnyOf(group) => {
                let check = |error, &rank| match table.job.find(rank)? {
                    peer if peer == Peer::OWN || table.is_gone(peer) => Some(error),
                    peer => stalled(peer),
                };
                self.collectives.members(group).iter().try_fold(Error::NoSender, check)
            }
        }
    }

    /// Whether only this core itself is among them.
    pub fn is_only_own(&self, senders: Senders) -> bool {
        match senders {
            Senders::Only(peer) => peer == Peer::OWN,
            Senders::AnyOf(JOB) => self.transport.table.job.size() == 1,
            Senders::AnyOf(group) => self.collectives.members(group).len() == 1,
        }
    }

    /// Drops the unreceived messages of the groups that have just been released.
    pub fn forget_released_groups(&mut self) {
        let (mut channel, protocols) = self.split();
        for group in protocols.collectives.released.drain(..).filter(|&group| group != JOB) {
            protocols.messages.forget_group(&mut channel, group);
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
