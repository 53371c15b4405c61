//! Runs a plan, round by round.
//!
//! ```text
//!   short, with credit        otherwise
//!   Whole ───────▶            Offer ──────▶
//!                                   ◀────── Accept     once the receiver is in that round
//!                             Piece ... ──▶
//! ```

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::buffers::{Buffers, Span};
use super::channel::{Channel, push};
use super::plan::{Action, Plan, Step};
use super::unexpected::Unexpected;
use crate::counters::{Counter, Counters};
use crate::memory::copy;
use crate::names::{Peer, Rank};
use crate::transport::Transport;
use crate::transport::net::driver::BATCH;
use crate::wire::collective::{Cause, Opening, SIGNATURE, Signature, Stamp, Why};

/// How far a transfer has got.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Fresh,
    /// For the transfer to begin, or for the offer to be accepted.
    Waiting,
    /// The offer has yet to be accepted by this core.
    Owing,
    /// So many bytes have gone.
    Flowing(usize),
    Done,
}

/// Where a task stands after it has done what it can.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Standing {
    /// Only a frame can move it on.
    Listening,
    /// It has something to do as soon as there is room, or its own thread is back.
    Pushing,
    Finished,
}

/// What a task needs besides its memory.
pub(super) struct Around<'a> {
    pub peers: &'a mut Transport,
    pub channel: &'a mut Channel,
    pub stash: &'a mut Unexpected,
    pub counters: &'a Counters,
    pub may_run_custom: bool,
    /// Counts the steps that got further.
    pub work: usize,
}

/// One run of a plan.
#[derive(Default)]
pub(super) struct Task {
    pub plan: Plan,
    pub seq: u64,
    pub stamp: Stamp,
    /// How many checks for stalls this round has lasted.
    pub ticks: u32,
    /// A rank that made this call, but some earlier one differently. Its data is not taken.
    pub doubted: Option<Rank>,
    pub digest: u32,
    own: u32,
    round: Range<usize>,
    /// One for each step of the round.
    stages: Vec<Stage>,
    unfinished: usize,
}

impl Task {
    /// Makes contact with the plan's peers, and room for its widest round.
    pub fn connect(&mut self, peers: &mut Transport, channel: &mut Channel) {
        self.own = peers.table.rank(Peer::OWN).0;
        for step in self.plan.steps.iter_mut().filter(|step| step.is_transfer()) {
            step.peer = peers.reach(step.rank).unwrap_or(Peer::OWN);
            channel.open(step.peer);
        }
        let rounds = self.plan.steps.split_inclusive(|step| step.ends_round);
        self.stages.clear();
        self.stages.reserve(rounds.map(<[Step]>::len).max().unwrap_or(0));
    }

    /// The steps before `first` have been taken already.
    pub fn begin(&mut self, (seq, stamp, digest): (u64, Stamp, u32), first: usize) {
        (self.seq, self.stamp, self.digest) = (seq, stamp, digest);
        (self.round, self.unfinished, self.ticks, self.doubted) = (first..first, 0, 0, None);
        self.stages.clear();
    }

    pub fn advance(
        &mut self,
        around: &mut Around<'_>,
        buffers: &mut Buffers<'_>,
    ) -> Result<Standing, Cause> {
        loop {
            while self.unfinished == 0 {
                let at = self.round.end;
                let Some(step) = self.plan.steps.get(at) else { return Ok(Standing::Finished) };
                match step.action {
                    Action::Copy => copy_span(buffers, step.from, step.to),
                    Action::Combine { .. } if !around.may_run_custom => {
                        return Ok(Standing::Pushing);
                    }
                    Action::Combine { staged_is_higher } => {
                        self.combine(step, staged_is_higher, buffers)?
                    }
                    _ => {
                        self.open_round(at);
                        break;
                    }
                }
                self.round = at + 1..at + 1;
                self.stages.clear();
            }
            let mut standing = Standing::Listening;
            for at in 0..self.stages.len() {
                if !self.work(at, around, buffers)? {
                    standing = Standing::Pushing;
                }
            }
            if self.unfinished > 0 {
                return Ok(standing);
            }
        }
    }

    fn open_round(&mut self, first: usize) {
        let len = self.plan.steps[first..].iter().take_while(|step| !step.ends_round).count() + 1;
        (self.round, self.unfinished, self.ticks) = (first..first + len, len, 0);
        self.stages.clear();
        self.stages.resize(len, Stage::Fresh);
    }

    fn combine(
        &self,
        step: &Step,
        staged_is_higher: bool,
        buffers: &mut Buffers<'_>,
    ) -> Result<(), Cause> {
        let Some(custom) = &self.plan.custom else { return Ok(()) };
        let (scratch, staged) = buffers.scratch.split_at_mut(self.plan.staging);
        let mut rest = Buffers { input: buffers.input, output: buffers.output, scratch };
        let (own, out) = rest.both(step.from, step.to);
        catch_unwind(AssertUnwindSafe(|| {
            custom(out, own, &staged[..step.to.len], staged_is_higher)
        }))
        .map_err(|_| Cause::GaveUp { rank: self.own, why: Why::Panic })
    }

    fn step(&self, at: usize) -> &Step {
        &self.plan.steps[self.round.start + at]
    }

    fn set(&mut self, at: usize, stage: Stage) {
        let is_done = stage == Stage::Done || stage == Stage::Flowing(self.step(at).to.len);
        self.stages[at] = if is_done { Stage::Done } else { stage };
        self.unfinished -= usize::from(is_done);
    }

    /// Does what can be done for one transfer. False if more could be, given room.
    fn work(
        &mut self,
        at: usize,
        around: &mut Around<'_>,
        buffers: &mut Buffers<'_>,
    ) -> Result<bool, Cause> {
        let &Step { action, peer, from, .. } = self.step(at);
        match (action, self.stages[at]) {
            (Action::Send, Stage::Fresh) => {
                return Ok(self.start_sending(at, around, buffers.read(from)));
            }
            (Action::Send, Stage::Flowing(sent)) => {
                return Ok(self.send_pieces(at, sent, around, buffers.read(from)));
            }
            (_, Stage::Fresh) => {
                self.set(at, Stage::Waiting);
                if let Some((signature, opening)) =
                    around.stash.take(self.stamp, peer, around.channel)
                {
                    around.work += 1;
                    self.on_opening(at, signature.digest, opening, buffers)?;
                }
            }
            _ => {}
        }
        if self.stages[at] == Stage::Owing && push(around.peers, peer, self.stamp.accept(), &[]) {
            around.work += 1;
            self.set(at, Stage::Flowing(0));
        }
        Ok(self.stages[at] != Stage::Owing)
    }

    fn start_sending(&mut self, at: usize, around: &mut Around<'_>, bytes: &[u8]) -> bool {
        let (peer, len, mut front) = (self.step(at).peer, bytes.len(), [0; SIGNATURE]);
        Signature { call: self.plan.call, digest: self.digest }.write(&mut front);
        if around.channel.can_afford(peer, len) {
            if !push(around.peers, peer, self.stamp.whole(len), &[&front, bytes]) {
                return false;
            }
            around.channel.spend(peer, len);
            self.set(at, Stage::Done);
        } else {
            if !push(around.peers, peer, self.stamp.offer(), &[&front, &(len as u64).to_le_bytes()])
            {
                return false;
            }
            around.counters.bump(Counter::MessagesAnnounced);
            self.set(at, Stage::Waiting);
        }
        around.counters.bump(Counter::MessagesSent);
        around.work += 1;
        true
    }

    /// Packs at most a batch, so that a fast reader cannot keep the core here.
    fn send_pieces(
        &mut self,
        at: usize,
        mut sent: usize,
        around: &mut Around<'_>,
        bytes: &[u8],
    ) -> bool {
        let (peer, grain) = (self.step(at).peer, self.grain());
        for _ in 0..BATCH {
            let len = (around.peers.piece(peer) / grain * grain).min(bytes.len() - sent);
            if len == 0
                || !push(around.peers, peer, self.stamp.piece(len), &[&bytes[sent..sent + len]])
            {
                break;
            }
            sent += len;
            around.work += 1;
        }
        self.set(at, Stage::Flowing(sent));
        sent == bytes.len()
    }

    /// No piece cuts a value in two, so that each can be reduced where it arrives.
    fn grain(&self) -> usize {
        self.plan.kernel.map_or(1, |kernel| kernel.grain)
    }

    /// This round's transfer to or from `peer`, and its stage.
    fn find(&self, peer: Peer, is_send: bool) -> Option<(usize, Stage)> {
        let is_it = |step: &Step| step.peer == peer && (step.action == Action::Send) == is_send;
        let at = self.plan.steps[self.round.clone()].iter().position(is_it)?;
        Some((at, self.stages[at]))
    }

    /// The step that waits for a transfer from `peer` to begin.
    pub fn listening_to(&self, peer: Peer) -> Option<usize> {
        self.find(peer, false).filter(|&(_, stage)| stage == Stage::Waiting).map(|(at, _)| at)
    }

    /// The sender has made the same call.
    pub fn on_opening(
        &mut self,
        at: usize,
        digest: u32,
        opening: Opening<'_>,
        buffers: &mut Buffers<'_>,
    ) -> Result<(), Cause> {
        let step = self.step(at);
        let bytes = [opening.len(), step.to.len as u64];
        if digest != self.digest {
            self.doubted = Some(step.rank);
        } else if bytes[0] != bytes[1] {
            let (seq, ranks, call) = (self.seq, [step.rank.0, self.own], self.plan.call);
            return Err(Cause::Lengths { seq, ranks, call, bytes });
        } else if let Opening::Whole(bytes) = opening {
            take_in(&self.plan, step, 0, bytes, buffers);
            self.set(at, Stage::Done);
        } else {
            self.set(at, Stage::Owing);
        }
        Ok(())
    }

    /// False if nothing was offered.
    pub fn on_accept(&mut self, peer: Peer) -> bool {
        let found = self.find(peer, true).filter(|&(_, stage)| stage == Stage::Waiting);
        found.map(|(at, _)| self.set(at, Stage::Flowing(0))).is_some()
    }

    /// False if there is no place for it.
    pub fn on_piece(&mut self, peer: Peer, bytes: &[u8], buffers: &mut Buffers<'_>) -> bool {
        let Some((at, Stage::Flowing(offset))) = self.find(peer, false) else { return false };
        let (step, end) = (self.step(at), offset + bytes.len());
        let fits = end <= step.to.len && bytes.len().is_multiple_of(self.grain());
        if fits {
            take_in(&self.plan, step, offset, bytes, buffers);
            self.set(at, Stage::Flowing(end));
        }
        fits
    }

    /// The step from which the rest of the round only waits for transfers to begin, if all
    /// before it are done.
    pub fn listens_from(&self) -> Option<usize> {
        let first = self.stages.iter().position(|&stage| stage != Stage::Done)?;
        let listens =
            |at: usize| self.stages[at] == Stage::Waiting && self.step(at).action != Action::Send;
        (self.doubted.is_none() && (first..self.stages.len()).all(listens))
            .then_some(self.round.start + first)
    }

    pub fn is_between_rounds(&self) -> bool {
        self.unfinished == 0
    }

    /// The other ends of the transfers that have not ended.
    pub fn awaited(&self) -> impl Iterator<Item = Peer> {
        let steps = self.plan.steps[self.round.clone()].iter().zip(&self.stages);
        steps.filter(|&(_, &stage)| stage != Stage::Done).map(|(step, _)| step.peer)
    }
}

#[inline(always)]
pub(super) fn copy_span(buffers: &mut Buffers<'_>, from: Span, to: Span) {
    if let (Some(from), to) = buffers.both(from, to) {
        copy(to, from);
    }
}

/// Copies or reduces received bytes, straight from where the fabric put them.
#[inline(always)]
pub(super) fn take_in(
    plan: &Plan,
    step: &Step,
    offset: usize,
    bytes: &[u8],
    buffers: &mut Buffers<'_>,
) {
    let range = offset..offset + bytes.len();
    match plan.kernel {
        _ if bytes.is_empty() => {}
        Some(kernel) if step.action == Action::Absorb => {
            let (own, out) = buffers.both(step.from.part(range.clone()), step.to.part(range));
            kernel.apply(out, own, bytes);
        }
        _ => copy(buffers.write(step.to.part(range)), bytes),
    }
}
