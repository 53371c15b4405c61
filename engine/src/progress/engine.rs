//! All that a core does, as a step function. It has no clock and never blocks, so the core, its
//! housekeeper and the simulator can each drive it.

use crate::error::{Error, Result};
use crate::names::{Peer, Rank, Source, Status, Tag, Tags};
use crate::protocol::collective::Collectives;
use crate::protocol::rpc::Calls;
use crate::protocol::tagged::{Envelope, Failure, Lent, MAX_REQUESTS, Messages, Outcome, Pattern};
use crate::time::{Nanos, Time};
use crate::transport::{Flow, Route, Transport};
use crate::wire::frame::{Label, Other, RequestId};

/// The context of the program's own messages.
const USER: u32 = 0;
/// How often, in each peer time-out, the peers that this core waits for are asked after.
const CHECKS: Nanos = 8;

pub(crate) struct Engine {
    /// First, so that the device is done with the requests' memory before that is freed.
    pub peers: Transport,
    pub messages: Messages,
    pub collectives: Collectives,
    pub calls: Calls,
    check_every: Nanos,
    next_check: Time,
    /// The sources of probes that found nothing since the last check. `None` is any source.
    pub(crate) probed: Vec<Option<Peer>>,
    /// How many strangers the next check may contact in search of a possible sender.
    search: usize,
}

#[inline(always)]
fn label(tag: Tag) -> Label {
    Label { context: USER, tag: tag.0 }
}

#[inline(always)]
fn pattern(source: Option<Peer>, tags: Tags) -> Pattern {
    let tag = match tags {
        Tags::Any => None,
        Tags::Only(tag) => Some(tag.0),
    };
    Pattern::new(USER, source, tag)
}

impl Engine {
    pub fn new(
        peers: Transport,
        messages: Messages,
        collectives: Collectives,
        calls: Calls,
        peer_timeout: Nanos,
    ) -> Engine {
        let check_every = peer_timeout / CHECKS;
        let probed = Vec::with_capacity(peers.table.directory.cards.len() + 1);
        Engine {
            peers,
            messages,
            collectives,
            calls,
            check_every,
            next_check: Time(check_every),
            probed,
            search: 0,
        }
    }

    /// One turn of the loop. Returns how much there was to do.
    #[inline]
    pub fn turn(&mut self, now: Time, attend: bool, lent: &mut Lent<'_, '_>) -> usize {
        // Take a batch from each fabric, match what is in it, and run the links' timers.
        let deliver = &mut |peer, record: &[u8]| {
            self.messages.on_record(peer, record, lent, |other, lent| match other {
                Other::Collective(raw) => self.collectives.on_frame(peer, raw, lent),
                Other::Call(raw) => {
                    self.calls.on_frame(peer, raw, lent.handlers(), None).map(|()| Flow::More)
                }
            })
        };
        let received = self.peers.poll(now, attend, deliver);
        if now >= self.next_check {
            self.check_on_peers(now);
        }
        // Fail what depended on peers that have gone, and pack the next steps of collectives,
        // replies and waiting sends.
        let departures = self.peers.table.departures.len();
        let packed = self.collectives.advance(now, &mut self.peers, lent)
            + self.messages.advance(now, &mut self.peers, lent)
            + self.calls.advance(now, &mut self.peers, lent.handlers());
        // Send it all, with acknowledgements and repairs, behind one doorbell.
        self.peers.transmit(|| now);
        self.peers.retire_guests();
        received + departures + packed
    }

    /// A receive sends nothing, so without this it would never notice that its sender has died.
    #[cold]
    fn check_on_peers(&mut self, now: Time) {
        self.next_check = now + self.check_every;
        let mut awaits_any = false;
        for awaited in self.messages.awaited().chain(self.probed.drain(..)) {
            match awaited {
                Some(peer) => self.peers.await_news(peer),
                None => awaits_any = true,
            }
        }
        self.collectives
            .awaited()
            .chain(self.calls.awaited())
            .for_each(|peer| self.peers.await_news(peer));
        self.peers.check_on_awaited(awaits_any);
        self.calls.check();
        // One live peer shows that a wait for any source is not hopeless. Without one, look ever
        // wider, starting once the wait has lasted a whole period.
        if awaits_any && self.peers.table.present().next().is_none() {
            self.peers.contact_strangers(self.search);
            self.search = self.search.saturating_mul(2).max(1);
        } else {
            self.search = 0;
        }
    }

    /// Packs a small message for a peer that there has been contact with, if nothing is in the way.
    /// Otherwise it does nothing.
    #[inline(always)]
    pub fn try_send(&mut self, to: Rank, tag: Tag, bytes: &[u8]) -> Option<Peer> {
        let peer = self.peers.table.find(to)?;
        let to = Envelope { peer, label: label(tag), len: bytes.len() };
        self.messages.try_send_slice(&mut self.peers, to, bytes, true).then_some(peer)
    }

    /// The same for the one buffer of a new request, which has then ended.
    #[inline(always)]
    pub fn try_send_held(
        &mut self,
        id: RequestId,
        to: Rank,
        tag: Tag,
        at_once: bool,
    ) -> Option<Peer> {
        let peer = self.peers.table.find(to)?;
        let sent = self.messages.try_send_held(
            id,
            (peer, label(tag)),
            #[inline(always)]
            |head, bytes| self.peers.push_slice(peer, head, bytes, at_once),
        );
        sent.then_some(peer)
    }

    /// The same for a few bytes that join others on their way to a neighbour. It is short enough to
    /// be inlined into the program.
    #[inline(always)]
    pub fn try_pack_tiny(&mut self, id: RequestId, to: Rank, tag: Tag) -> Option<()> {
        let (peer, local) = (self.peers.table.find(to)?, self.peers.local.as_mut()?);
        let push = |head, bytes: &[u8]| local.outlets.push_tiny(peer, head, bytes);
        self.messages.try_send_held(id, (peer, label(tag)), push).then_some(())
    }

    /// Posts the one buffer of a new request, if nothing is in the way and no first contact is
    /// needed. Otherwise it does nothing.
    #[inline(always)]
    pub fn try_post_held(&mut self, id: RequestId, source: Source, tags: Tags) -> Option<()> {
        let source = match source {
            Source::Any => None,
            Source::Rank(rank) => Some(self.peers.table.find(rank)?),
        };
        self.messages.try_post_held(id, pattern(source, tags)).then_some(())
    }

    #[inline(always)]
    fn reach(&mut self, rank: Rank) -> Result<Peer, Failure> {
        self.peers.try_reach(rank).ok_or(Failure::NoSuchRank(rank))
    }

    #[inline]
    pub fn envelope(&mut self, to: Rank, tag: Tag, len: Option<usize>) -> Outcome {
        let len = len.ok_or(Failure::ListTooLong)?;
        Ok(Envelope { peer: self.reach(to)?, label: label(tag), len })
    }

    #[inline(always)]
    pub fn pattern(&mut self, source: Source, tags: Tags) -> Result<Pattern, Failure> {
        let source = match source {
            Source::Any => None,
            Source::Rank(rank) => Some(self.reach(rank)?),
        };
        Ok(pattern(source, tags))
    }

    pub fn probe(&mut self, pattern: &Pattern) -> Option<Result<Status>> {
        let found = self.messages.probe(pattern);
        if found.is_none() && !self.probed.contains(&pattern.source()) {
            self.probed.push(pattern.source());
        }
        found.map(|outcome| self.status(outcome))
    }

    /// Puts an outcome in the program's terms.
    #[inline]
    pub fn status(&self, outcome: Outcome) -> Result<Status> {
        outcome.map(|envelope| self.describe(envelope)).map_err(|failure| self.error(failure))
    }

    #[inline]
    pub fn describe(&self, Envelope { peer, label, len }: Envelope) -> Status {
        Status { rank: self.peers.table.rank(peer), tag: Tag(label.tag), len }
    }

    #[cold]
    pub fn error(&self, failure: Failure) -> Error {
        let table = &self.peers.table;
        match failure {
            Failure::Truncated { envelope: Envelope { peer, label, len }, capacity } => {
                Error::Truncated { rank: table.rank(peer), tag: Tag(label.tag), len, capacity }
            }
            Failure::Cancelled => Error::Cancelled,
            Failure::Aborted(peer) => Error::Aborted { rank: table.rank(peer) },
            Failure::Gone(peer) => table.error(peer),
            Failure::OutOfMemory(bytes) => Error::OutOfMemory { bytes },
            Failure::NoSuchRank(rank) => table.no_such_rank(rank),
            Failure::TooMany(_) => Error::TooManyRequests { limit: MAX_REQUESTS },
            Failure::ListTooLong => {
                Error::InvalidArgument { reason: "the list is too long to measure" }
            }
        }
    }

    /// Why no new message can come from `source` for as long as this core only waits.
    pub fn hopeless(&self, source: Option<Peer>) -> Option<Error> {
        let table = &self.peers.table;
        let stalled = |peer| {
            self.messages.is_stalled(peer).then(|| Error::Stalled { rank: table.rank(peer) })
        };
        match source {
            Some(Peer::OWN) => Some(Error::NoSender),
            Some(peer) => stalled(peer),
            None if table.knows_everyone() && table.departures.is_empty() => {
                table.present().try_fold(Error::NoSender, |_, peer| stalled(peer))
            }
            None => None,
        }
    }

    /// A peer that a flush is waiting for.
    pub fn unflushed(&self) -> Option<Peer> {
        self.messages.unflushed().or_else(|| self.peers.undelivered())
    }

    /// Whether every send has ended and every message has been acknowledged.
    pub fn is_flushed(&self) -> bool {
        self.messages.is_flushed() && self.calls.is_flushed() && self.peers.undelivered().is_none()
    }

    /// Whether every frame that could be packed has been.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.messages.is_idle() && self.collectives.is_idle() && self.calls.is_idle()
    }

    /// Whether no peer needs anything more from this core.
    pub fn is_drained(&self) -> bool {
        self.is_flushed()
            && self.messages.is_idle()
            && self.collectives.is_finished()
            && self.calls.is_drained()
            && self.peers.is_idle()
    }

    /// Reports, once, sends that failed after their calls had returned.
    pub fn take_undelivered(&mut self) -> Result<()> {
        if let Some(peer) = self.messages.refused.take() {
            let reason = self.error(Failure::TooMany(None)).to_string().into();
            return Err(Error::Undelivered { rank: self.peers.table.rank(peer), reason });
        }
        let table = &mut self.peers.table;
        self.messages.take_undelivered().into_iter().for_each(|peer| table.note_undelivered(peer));
        let Some(peer) = table.undelivered.take() else { return self.calls.take_failure() };
        let reason = match table.route(peer) {
            Route::Gone => table.error(peer).to_string().into(),
            _ => "it turned them away, by closing or by cancelling a receive".into(),
        };
        Err(Error::Undelivered { rank: table.rank(peer), reason })
    }

    /// Whether something waits for room, which wakes no sleeper.
    pub fn is_held_up(&self) -> bool {
        !self.is_idle() || self.peers.is_held_up()
    }

    /// No timer runs out before this.
    pub fn next_timer(&self) -> Time {
        self.peers.networks.iter().map(|network| network.next_timer()).fold(
            self.next_check.min(self.collectives.next_timer()).min(self.calls.next_timer()),
            Time::min,
        )
    }
}
