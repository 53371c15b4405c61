//! What algorithms write their steps with.

use std::ops::Range;

use super::team::Team;
use super::{Action, Step, Tuning};
use crate::memory::{Reserve, Reserved, Runs};
use crate::names::{Peer, Rank};
use crate::protocol::collective::buffers::{Area, Span};

/// A buffer that is cut into one block for each member of a team.
#[derive(Clone, Copy)]
pub(super) struct Blocks<'a> {
    /// The length of the blocks before each, and for the team's size that of all.
    pub edge: &'a dyn Fn(usize) -> usize,
    /// The offset of each, unless they follow each other without gaps.
    pub start: Option<&'a dyn Fn(usize) -> usize>,
}

impl Blocks<'_> {
    pub fn len(self, members: Range<usize>) -> usize {
        (self.edge)(members.end) - (self.edge)(members.start)
    }

    /// The blocks of these members, in a buffer that holds all without gaps.
    pub fn run(self, whole: Span, members: Range<usize>) -> Span {
        debug_assert!(self.start.is_none());
        whole.part((self.edge)(members.start)..(self.edge)(members.end))
    }

    pub fn one(self, whole: Span, member: usize) -> Span {
        let start = self.start.unwrap_or(self.edge)(member);
        whole.part(start..start + self.len(member..member + 1))
    }
}

pub(super) struct Builder<'a> {
    steps: &'a mut Vec<Step>,
    layouts: &'a mut Vec<Runs>,
    pub tuning: Tuning,
    /// The bytes in an element, which is never cut in two.
    pub unit: usize,
    /// The operation is the program's own, and so must be applied in the order of ranks.
    pub is_custom: bool,
    scratch: usize,
    staging: usize,
    /// Where the open round starts.
    round: usize,
    /// The one receive may bring so many bytes instead.
    pub shorter: Option<usize>,
    /// Once this is an error, steps are left out.
    pub room: Reserved,
}

impl<'a> Builder<'a> {
    pub fn new(
        (steps, layouts): (&'a mut Vec<Step>, &'a mut Vec<Runs>),
        tuning: Tuning,
        unit: usize,
        is_custom: bool,
    ) -> Self {
        steps.clear();
        layouts.clear();
        let (scratch, staging, round, shorter) = Default::default();
        Builder {
            steps,
            layouts,
            tuning,
            unit,
            is_custom,
            scratch,
            staging,
            round,
            shorter,
            room: Ok(()),
        }
    }

    pub fn scratch(&mut self, len: usize) -> Span {
        let start = self.scratch;
        // On a cache line of its own. A size that overflows fails later, for lack of memory.
        self.scratch = start.saturating_add(len).saturating_add(63) & !63;
        Span { area: Area::Scratch, start, len }
    }

    /// The edges that cut `len` bytes into `parts` as even as elements allow.
    pub fn even(&self, len: usize, parts: usize) -> impl Fn(usize) -> usize + use<> {
        let (unit, elements) = (self.unit, len / self.unit);
        move |part| (elements / parts * part + part.min(elements % parts)) * unit
    }

    fn push(&mut self, action: Action, rank: Rank, from: Span, to: Span) {
        let step = Step { action, ends_round: false, rank, peer: Peer::OWN, from, to };
        debug_assert!(from.len == to.len || matches!(action, Action::Pack(_) | Action::Unpack(_)));
        debug_assert!(action == Action::Send || to.area != Area::Input);
        debug_assert!(from == to || !from.overlaps(to));
        debug_assert!(self.steps[self.round..].iter().all(|other| are_independent(&step, other)));
        self.room = self.room.and_then(|()| self.steps.reserve_total(self.steps.len() + 1));
        self.steps.extend(self.room.is_ok().then_some(step));
    }

    pub fn send(&mut self, team: Team<'_>, to: usize, span: Span) {
        self.push(Action::Send, team.rank(to), span, span);
    }

    pub fn receive(&mut self, team: Team<'_>, from: usize, span: Span) {
        self.push(Action::Receive, team.rank(from), span, span);
    }

    /// Combines `own` with what `from` sends into `into`, and ends the round. The member with the
    /// lower number gives the first operand.
    pub fn absorb(&mut self, team: Team<'_>, from: usize, own: Span, into: Span) {
        if into.len == 0 {
            self.receive(team, from, Span::EMPTY);
        } else if self.is_custom {
            // The progress thread may be the one that receives, and it must not run the operation.
            self.staging = self.staging.max(into.len);
            self.receive(team, from, Span { start: STAGING, area: Area::Scratch, len: into.len });
            self.wait();
            self.push(Action::Combine { staged_is_higher: from > team.me }, Rank(0), own, into);
        } else {
            self.push(Action::Absorb, team.rank(from), own, into);
        }
        self.wait();
    }

    /// Takes place between two rounds.
    pub fn copy(&mut self, from: Span, to: Span) {
        self.wait();
        if from != to && from.len > 0 {
            self.push(Action::Copy, Rank(0), from, to);
            self.wait();
        }
    }

    /// Like [`Builder::copy`], from runs that begin and end with `from`.
    pub fn pack(&mut self, from: Span, runs: Runs, to: Span) {
        self.copy_strided(Action::Pack, runs, from, to);
    }

    /// Like [`Builder::copy`], to runs that begin and end with `to`.
    pub fn unpack(&mut self, from: Span, runs: Runs, to: Span) {
        self.copy_strided(Action::Unpack, runs, from, to);
    }

    fn copy_strided(&mut self, action: fn(u8) -> Action, runs: Runs, from: Span, to: Span) {
        if runs.is_contiguous() {
            return self.copy(from, to);
        }
        self.wait();
        self.push(action(self.layouts.len() as u8), Rank(0), from, to);
        self.layouts.push(runs);
        self.wait();
    }

    /// Ends the round.
    pub fn wait(&mut self) {
        if let Some(last) = self.steps.last_mut() {
            last.ends_round = true;
        }
        self.round = self.steps.len();
    }

    /// Returns where the staging area starts, and the length of the scratch with it.
    pub fn finish(mut self) -> (usize, usize) {
        self.wait();
        for step in self.steps.iter_mut().filter(|step| step.to.start == STAGING) {
            (step.from.start, step.to.start) = (self.scratch, self.scratch);
        }
        (self.scratch, self.scratch.saturating_add(self.staging))
    }
}

/// Stands for the start of the staging area, until the rest of the scratch has been laid out.
const STAGING: usize = isize::MAX as usize;

/// Whether two transfers may share a round.
fn are_independent(a: &Step, b: &Step) -> bool {
    let sends = |step: &Step| step.action == Action::Send;
    let harms = |a: &Step, b: &Step| !sends(a) && (a.to.overlaps(b.from) || a.to.overlaps(b.to));
    (a.rank != b.rank || sends(a) != sends(b)) && !harms(a, b) && !harms(b, a)
}
