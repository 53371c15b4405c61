//! Algorithms in which the distance to the partner doubles with each round.

use super::builder::Builder;
use super::team::Team;
use crate::protocol::collective::buffers::Span;

/// The dissemination barrier.
pub(super) fn barrier(b: &mut Builder<'_>, team: Team<'_>) {
    for distance in team.distances() {
        b.send(team, team.after(distance), Span::EMPTY);
        b.receive(team, team.before(distance), Span::EMPTY);
        b.wait();
    }
}

/// A team cut down to a power of two: of its first few pairs of neighbours, one stands for both.
#[derive(Clone, Copy)]
pub(super) struct Folded<'a> {
    pub team: Team<'a>,
    pub size: usize,
    /// This member is never left out.
    keeper: usize,
}

impl<'a> Folded<'a> {
    pub fn new(team: Team<'a>, keeper: usize) -> Self {
        Folded { team, size: 1 << team.size.ilog2(), keeper }
    }

    fn pairs(&self) -> usize {
        self.team.size - self.size
    }

    pub fn number(&self, member: usize) -> usize {
        if member < 2 * self.pairs() { member / 2 } else { member - self.pairs() }
    }

    pub fn member(&self, number: usize) -> usize {
        match number < self.pairs() {
            true => 2 * number + usize::from(self.keeper == 2 * number + 1),
            false => number + self.pairs(),
        }
    }

    /// The other of this member's pair, if it is in one.
    pub fn mate(&self) -> Option<usize> {
        (self.team.me < 2 * self.pairs()).then_some(self.team.me ^ 1)
    }

    /// The mate that stands for this member, if it is left out.
    pub fn stand_in(&self) -> Option<usize> {
        self.mate().filter(|&mate| self.member(self.number(mate)) == mate)
    }

    /// The partner at each doubling of the distance, with that distance.
    pub fn partners(self) -> impl DoubleEndedIterator<Item = (usize, usize)> {
        let own = self.number(self.team.me);
        (0..self.size.ilog2()).map(move |bit| (self.member(own ^ 1 << bit), 1 << bit))
    }
}

/// A partial result that is being sent cannot be overwritten, so it moves between two places.
struct Partial {
    at: Span,
    result: Span,
    spare: Option<Span>,
    /// The combinations still to come.
    left: usize,
}

impl Partial {
    fn absorb(&mut self, b: &mut Builder<'_>, team: Team<'_>, from: usize) {
        // From elsewhere, it goes to whichever place makes it end in `result`.
        let to_result =
            self.at != self.result && (Some(self.at) == self.spare || self.left % 2 == 1);
        let into = match to_result {
            true => self.result,
            false => *self.spare.get_or_insert_with(|| b.scratch(self.result.len)),
        };
        b.absorb(team, from, self.at, into);
        (self.at, self.left) = (into, self.left - 1);
    }
}

/// Recursive doubling. Partners combine the same two operands, so all get the same bits.
pub(super) fn allreduce(b: &mut Builder<'_>, team: Team<'_>, own: Span, result: Span) {
    let folded = Folded::new(team, 0);
    if let Some(mate) = folded.stand_in() {
        b.send(team, mate, own);
        b.wait();
        b.receive(team, mate, result);
        return b.wait();
    }
    let left = folded.partners().count() + usize::from(folded.mate().is_some());
    let mut partial = Partial { at: own, result, spare: None, left };
    folded.mate().into_iter().for_each(|mate| partial.absorb(b, team, mate));
    for (partner, _) in folded.partners() {
        b.send(team, partner, partial.at);
        partial.absorb(b, team, partner);
    }
    folded.mate().into_iter().for_each(|mate| b.send(team, mate, partial.at));
    b.copy(partial.at, result);
}

/// After each round, a member has combined twice as many of those before it.
pub(super) fn scan(b: &mut Builder<'_>, team: Team<'_>, own: Span, result: Span) {
    let left = team.distances().filter(|&distance| distance <= team.me).count();
    let mut partial = Partial { at: own, result, spare: None, left };
    for distance in team.distances() {
        if team.me + distance < team.size {
            b.send(team, team.me + distance, partial.at);
        }
        if distance <= team.me {
            partial.absorb(b, team, team.me - distance);
        }
    }
    b.copy(partial.at, result);
}
