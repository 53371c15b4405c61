//! Runs a plan, round by round.
//!
//! As far as there is credit, a transfer of up to 8 KiB is one eager frame, and one of up to 64 KiB may be
//! several. The rest is a rendezvous, whose RTS is accepted once its receiver is in that round.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::buffers::{Area, Buffers, Span};
use super::plan::{Action, Plan, Step};
use super::unexpected::Unexpected;
use crate::counters::{Counter, Counters};
use crate::memory::{Memory, Node, Reserve, Reserved, copy};
use crate::names::{Peer, Rank};
use crate::transfer::{Channel, Expulsion, Mode, Owner, Protocol, Reduction, Sink, Source, Start};
use crate::transport::{Peers, Urgency};
use crate::wire::collective::{Cause, Envelope, Portion, Stamp, Why};
use crate::wire::frame::EAGER_MAX;
use crate::wire::transfer::{Rts, TransferId};

/// How far a transfer has got.
#[derive(Clone, Copy, PartialEq, Eq)]
enum StepStage {
    Fresh,
    /// A send that waits its turn.
    Queued(Node),
    /// A receive that waits for its transfer to begin, or to go on after a piece.
    Listening,
    Moving(TransferId),
    /// It cannot finish, and the task waits to learn why.
    Stopped,
    Done,
}

/// Where a task stands after it has done what it can.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TaskStatus {
    /// Only a frame or the transfer layer can move it on.
    Waiting,
    /// It has an operation of the program's to apply, once its own thread is back.
    Deferred,
    Finished,
}

/// What a task needs besides its memory.
pub(super) struct Context<'a, 'b> {
    pub channel: &'a mut Channel<'b>,
    pub unexpected: &'a mut Unexpected,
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
    pub envelope: Envelope,
    /// How many checks for stalls this round has lasted.
    pub ticks: u32,
    /// A rank that made this collective, but some earlier one differently. Its data is not taken.
    pub mismatched_rank: Option<Rank>,
    /// Its place among the tasks, which is the high half of its tokens. The low half is a step's
    /// place in its round.
    pub index: u32,
    /// How many transfers have some of its memory. It does not end before they have.
    pub lent: u32,
    own: u32,
    round: Range<usize>,
    /// One for each step of the round.
    stages: Vec<StepStage>,
    /// The same, for the bytes at its front that have gone in eager pieces.
    moved: Vec<usize>,
    unfinished: usize,
}

impl Task {
    /// The most transfers that it has had room for at once.
    pub fn width(&self) -> usize {
        self.stages.capacity()
    }

    /// Makes contact with the plan's peers, and room for its widest round.
    pub fn connect(&mut self, channel: &mut Channel<'_>) -> Reserved {
        self.own = channel.peers.table.job.own.0;
        for step in self.plan.steps.iter_mut().filter(|step| step.is_transfer()) {
            step.peer = channel.peers.reach(step.rank).unwrap_or(Peer::OWN);
            channel.open(step.peer);
        }
        let rounds = self.plan.steps.split_inclusive(|step| step.ends_round);
        let widest = rounds.map(<[Step]>::len).max().unwrap_or(0);
        self.stages.clear();
        self.moved.reserve_total(widest)?;
        self.stages.reserve_total(widest)
    }

    /// The steps before `first` have been taken already.
    pub fn begin(&mut self, (seq, stamp, digest): (u64, Stamp, u32), first: usize) {
        (self.seq, self.envelope) = (seq, Envelope { stamp, args: self.plan.args, digest });
        self.skip_to(first);
    }

    pub fn skip_to(&mut self, step: usize) {
        (self.round, self.unfinished, self.ticks, self.mismatched_rank) = (step..step, 0, 0, None);
        self.stages.clear();
    }

    pub fn advance(
        &mut self,
        context: &mut Context<'_, '_>,
        buffers: &mut Buffers<'_>,
    ) -> Result<TaskStatus, Cause> {
        while self.unfinished == 0 {
            let at = self.round.end;
            let Some(step) = self.plan.steps.get(at) else { return Ok(TaskStatus::Finished) };
            // Peers wait for the last round's frames and FINs, so those leave before a long step of this core's own.
            let is_long = step.from.len.min(step.to.len) > EAGER_MAX;
            if is_long && !step.is_transfer() && !self.stages.is_empty() {
                context.channel.flush_control();
            }
            match step.action {
                Action::Copy => copy_span(buffers, step.from, step.to),
                Action::Pack(_) | Action::Unpack(_) => copy_strided(&self.plan, step, buffers),
                Action::Combine { .. } if !context.may_run_custom => {
                    return Ok(TaskStatus::Deferred);
                }
                Action::Combine { staged_is_higher } => {
                    self.combine(step, staged_is_higher, buffers)?
                }
                _ => {
                    self.open_round(at, context, buffers)?;
                    continue;
                }
            }
            self.round = at + 1..at + 1;
            self.stages.clear();
        }
        Ok(TaskStatus::Waiting)
    }

    /// Starts each transfer of the round that begins with step `first`.
    fn open_round(
        &mut self,
        first: usize,
        context: &mut Context<'_, '_>,
        buffers: &mut Buffers<'_>,
    ) -> Result<(), Cause> {
        let len = self.plan.steps[first..].iter().take_while(|step| !step.ends_round).count() + 1;
        (self.round, self.unfinished, self.ticks) = (first..first + len, len, 0);
        self.stages.clear();
        self.stages.resize(len, StepStage::Fresh);
        self.moved.clear();
        self.moved.resize(len, 0);
        context.work += 1;
        let Context { channel, unexpected, counters, .. } = context;
        for at in 0..len {
            let &Step { action, peer, to, .. } = self.step(at);
            if action != Action::Send {
                self.stages[at] = StepStage::Listening;
                while self.stages[at] == StepStage::Listening
                    && let Some(early) = unexpected.find(self.envelope.stamp, peer)
                {
                    let (signature, portion) = unexpected.take(early, channel);
                    self.on_portion(at, signature.digest, portion, channel, buffers)?;
                }
            } else if !(channel.lets_pass(peer, Protocol::Collective, to.len.min(EAGER_MAX))
                && self.send(at, channel, counters, buffers))
            {
                self.stages[at] = StepStage::Queued(channel.enqueue(
                    peer,
                    Protocol::Collective,
                    self.owner(at).token,
                ));
            }
        }
        Ok(())
    }

    fn combine(
        &self,
        step: &Step,
        staged_is_higher: bool,
        buffers: &mut Buffers<'_>,
    ) -> Result<(), Cause> {
        let Some(custom) = &self.plan.custom else { return Ok(()) };
        let staging = Span { area: Area::Scratch, start: self.plan.staging, len: step.to.len };
        let (staged, own, out) = buffers.three(staging, step.from, step.to);
        catch_unwind(AssertUnwindSafe(|| custom(out, own, staged, staged_is_higher)))
            .map_err(|_| Cause::GaveUp { rank: self.own, why: Why::Panic })
    }

    fn step(&self, at: usize) -> &Step {
        &self.plan.steps[self.round.start + at]
    }

    /// What is left of a step after its eager pieces.
    fn rest(&self, at: usize) -> Step {
        let step = *self.step(at);
        let rest = |span: Span| span.part(self.moved[at].min(span.len)..span.len);
        Step { from: rest(step.from), to: rest(step.to), ..step }
    }

    /// No frame cuts a value of so many bytes in two.
    fn grain(&self) -> usize {
        self.plan.kernel.map_or(1, |kernel| kernel.grain)
    }

    fn owner(&self, at: usize) -> Owner {
        Owner { protocol: Protocol::Collective, token: u64::from(self.index) << 32 | at as u64 }
    }

    fn set(&mut self, at: usize, stage: StepStage) {
        self.stages[at] = stage;
        self.unfinished -= usize::from(stage == StepStage::Done);
        self.lent += u32::from(matches!(stage, StepStage::Moving(_)));
    }

    /// Sends eager frames, an RTS or both. False if there is no room for the last of them.
    fn send(
        &mut self,
        at: usize,
        channel: &mut Channel<'_>,
        counters: &Counters,
        buffers: &mut Buffers<'_>,
    ) -> bool {
        let (&Step { peer, from, .. }, envelope) = (self.step(at), self.envelope);
        if channel.has_credit(peer, Protocol::Collective, from.len) {
            debug_assert_eq!(
                self.moved[at], 0,
                "only what is too long for one frame goes in pieces"
            );
            if !channel.peers.send_frame(peer, &envelope.eager(buffers.read(from)), Urgency::Later)
            {
                return false;
            }
            channel.spend(peer, Protocol::Collective, from.len);
            self.set(at, StepStage::Done);
        } else if !self.send_long(at, channel, buffers) {
            return false;
        }
        counters.bump(Counter::MessagesSent);
        true
    }

    /// Sends as much as can go in eager pieces, and an RTS for any rest.
    fn send_long(
        &mut self,
        at: usize,
        channel: &mut Channel<'_>,
        buffers: &mut Buffers<'_>,
    ) -> bool {
        let (peer, envelope) = (self.step(at).peer, self.envelope);
        loop {
            let rest = self.rest(at).from;
            // SAFETY: `lent` keeps the task from ending while a transfer has this. A send only
            // reads, and nothing else in its round writes the span.
            let memory = &mut Memory::One(unsafe { buffers.lend(rest) });
            let (owner, grain) = (self.owner(at), self.grain());
            let source = Source { owner, memory, len: rest.len, mode: Mode::Buffered, grain };
            let sent =
                channel.send_eager_pieces(peer, &source, |bytes, rest| envelope.piece(bytes, rest));
            self.moved[at] += sent;
            let stage = if sent == 0 {
                let send_rts = |peers: &mut Peers, rts| {
                    let frame = &mut Default::default();
                    peers.send_frame(peer, &envelope.rts(rts, frame), Urgency::Later)
                };
                let Some(send) = channel.start_rendezvous(peer, source, send_rts) else {
                    return false;
                };
                StepStage::Moving(send)
            } else if sent == rest.len {
                StepStage::Done
            } else {
                continue;
            };
            self.set(at, stage);
            return true;
        }
    }

    /// Starts a queued send whose turn has come.
    pub fn resume(
        &mut self,
        at: usize,
        channel: &mut Channel<'_>,
        counters: &Counters,
        buffers: &mut Buffers<'_>,
    ) -> Start {
        let &Step { peer, from, .. } = self.step(at);
        if channel.peers.table.is_gone(peer) {
            self.set(at, StepStage::Stopped);
        } else if !self.send(at, channel, counters, buffers) {
            return Start::NoRoom;
        }
        Start::Sent(from.len.min(EAGER_MAX))
    }

    /// The step that waits for a transfer from `peer` to begin or go on.
    pub fn listening_to(&self, peer: Peer) -> Option<usize> {
        let mut steps = self.plan.steps[self.round.clone()].iter().zip(&self.stages);
        steps.position(|(step, &stage)| step.peer == peer && stage == StepStage::Listening)
    }

    /// The sender has made the same collective.
    pub fn on_portion(
        &mut self,
        at: usize,
        digest: u32,
        portion: Portion<'_>,
        channel: &mut Channel<'_>,
        buffers: &mut Buffers<'_>,
    ) -> Result<(), Cause> {
        let step = self.rest(at);
        let (sent, expected) = (portion.len().saturating_add(self.moved[at]), self.step(at).to.len);
        let cuts_a_value = matches!(portion, Portion::Eager { bytes, more: 1.. } if !bytes.len().is_multiple_of(self.grain()));
        match portion {
            _ if digest != self.envelope.digest => self.mismatched_rank = Some(step.rank),
            _ if sent != expected && Some(sent) != self.plan.shorter => {
                let (seq, ranks, args) = (self.seq, [step.rank.0, self.own], self.plan.args.full);
                return Err(Cause::Lengths {
                    seq,
                    ranks,
                    args,
                    bytes: [sent, expected].map(|len| len as u64),
                });
            }
            _ if cuts_a_value => channel.expel(step.peer, Expulsion::Malformed),
            Portion::Eager { bytes, more } => {
                let front = |span: Span| span.part(0..bytes.len().min(span.len));
                let piece = Step { from: front(step.from), to: front(step.to), ..step };
                take_in(&self.plan, &piece, bytes, buffers);
                self.moved[at] += bytes.len();
                if more == 0 {
                    self.set(at, StepStage::Done);
                }
            }
            Portion::Rts(_) if channel.peers.table.is_gone(step.peer) => {
                self.set(at, StepStage::Stopped)
            }
            Portion::Rts(rts) => self.accept(at, rts, channel, buffers),
        }
        Ok(())
    }

    fn accept(
        &mut self,
        at: usize,
        rts: Rts,
        channel: &mut Channel<'_>,
        buffers: &mut Buffers<'_>,
    ) {
        let Step { action, peer, from, to, .. } = self.rest(at);
        // SAFETY: `lent` keeps the task from ending. `to` is never in the input, `from` is apart
        // from it and only read, and nothing else in the round writes the one or touches the other.
        let (target, operand) =
            unsafe { (buffers.lend(to), (from != to).then(|| buffers.lend(from))) };
        let reduction = self
            .plan
            .kernel
            .filter(|_| action == Action::Absorb)
            .map(|kernel| Reduction { kernel, operand });
        let sink = Sink::streamed(self.owner(at), Memory::One(target), reduction);
        self.set(at, StepStage::Moving(channel.accept(peer, rts, sink)));
    }

    pub fn on_transfer_ended(&mut self, at: usize, is_whole: bool) {
        self.lent -= 1;
        self.set(at, if is_whole { StepStage::Done } else { StepStage::Stopped });
    }

    /// Gives up the round's transfers. Those that have its memory end soon after.
    pub fn cancel(&mut self, channel: &mut Channel<'_>) {
        for (step, stage) in self.plan.steps[self.round.clone()].iter().zip(&mut self.stages) {
            match std::mem::replace(stage, StepStage::Stopped) {
                StepStage::Queued(node) => channel.dequeue(step.peer, Protocol::Collective, node),
                // The revocation tells the other end.
                StepStage::Moving(send) if step.action == Action::Send => {
                    channel.abandon_send(send)
                }
                StepStage::Moving(receive) => channel.cancel_receive(receive, None),
                _ => {}
            }
        }
    }

    /// The step from which the rest of the round only waits for transfers to begin, if all
    /// before it are done.
    pub fn listens_from(&self) -> Option<usize> {
        let first = self.stages.iter().position(|&stage| stage != StepStage::Done)?;
        let mut rest = self.stages.iter().zip(&self.moved).skip(first);
        let listens = rest.all(|(&stage, &moved)| stage == StepStage::Listening && moved == 0);
        (self.mismatched_rank.is_none() && listens).then_some(self.round.start + first)
    }

    pub fn is_between_rounds(&self) -> bool {
        self.unfinished == 0
    }

    /// The other ends of the transfers that have not ended.
    pub fn awaited(&self) -> impl Iterator<Item = Peer> {
        let steps = self.plan.steps[self.round.clone()].iter().zip(&self.stages);
        steps.filter(|&(_, &stage)| stage != StepStage::Done).map(|(step, _)| step.peer)
    }
}

#[inline(always)]
pub(super) fn copy_span(buffers: &mut Buffers<'_>, from: Span, to: Span) {
    if let (Some(from), to) = buffers.both(from, to) {
        copy(to, from);
    }
}

#[inline(never)]
pub(super) fn copy_strided(plan: &Plan, step: &Step, buffers: &mut Buffers<'_>) {
    match step.action {
        Action::Pack(at) => buffers.pack(step.from, &plan.layouts[usize::from(at)], step.to),
        Action::Unpack(at) => buffers.unpack(step.from, &plan.layouts[usize::from(at)], step.to),
        _ => {}
    }
}

/// Copies or reduces an eager frame's bytes, straight from where the transport put them.
#[inline(always)]
pub(super) fn take_in(plan: &Plan, step: &Step, bytes: &[u8], buffers: &mut Buffers<'_>) {
    match plan.kernel {
        _ if bytes.is_empty() => {}
        Some(kernel) if step.action == Action::Absorb => {
            let (own, out) = buffers.both(step.from, step.to);
            kernel.apply(out, own, bytes);
        }
        _ => copy(buffers.write(step.to.part(0..bytes.len())), bytes),
    }
}
