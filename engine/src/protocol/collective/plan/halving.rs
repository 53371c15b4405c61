//! Reductions of long vectors by recursive halving (Rabenseifner).
//!
//! In each round, partners split what they are responsible for, and each combines one half. The
//! nearest partner comes first, which keeps operands in order. Retracing the rounds then collects
//! the parts.

use std::ops::Range;

use super::builder::Builder;
use super::doubling::Folded;
use super::team::Team;
use crate::protocol::collective::buffers::Span;

/// The bytes that `number` keeps and gives away in the round at `distance`.
fn halves(b: &Builder<'_>, len: usize, number: usize, distance: usize) -> [Range<usize>; 2] {
    let split = |[range, _]: [Range<usize>; 2], bit: u32| {
        let middle = range.start + range.len() / b.unit / 2 * b.unit;
        let (low, high) = (range.start..middle, middle..range.end);
        if number >> bit & 1 == 0 { [low, high] } else { [high, low] }
    };
    (0..=distance.ilog2()).fold([0..len, 0..0], split)
}

/// Returns the part of `work` that holds a finished part of the result.
fn halve(b: &mut Builder<'_>, folded: Folded<'_>, mut own: Span, work: Span) -> Span {
    let (team, mut finished) = (folded.team, work);
    if let Some(mate) = folded.mate() {
        b.absorb(team, mate, own, work);
        own = work;
    }
    for (partner, distance) in folded.partners() {
        let [kept, given] = halves(b, work.len, folded.number(team.me), distance);
        finished = work.part(kept.clone());
        b.send(team, partner, own.part(given));
        b.absorb(team, partner, own.part(kept), finished);
        own = work;
    }
    b.copy(own, work);
    finished
}

/// `between` may go on to reduce each member's finished part further, in place.
pub(super) fn allreduce(
    b: &mut Builder<'_>,
    team: Team<'_>,
    (own, result): (Span, Span),
    between: impl FnOnce(&mut Builder<'_>, Span),
) {
    let folded = Folded::new(team, 0);
    if let Some(mate) = folded.stand_in() {
        b.send(team, mate, own);
        b.wait();
        b.receive(team, mate, result);
        return b.wait();
    }
    let finished = halve(b, folded, own, result);
    between(b, finished);
    for (partner, distance) in folded.partners().rev() {
        let [kept, given] = halves(b, result.len, folded.number(team.me), distance);
        b.send(team, partner, result.part(kept));
        b.receive(team, partner, result.part(given));
        b.wait();
    }
    folded.mate().into_iter().for_each(|mate| b.send(team, mate, result));
    b.wait();
}

/// `work` is where the root gets the result. Others use it if they have one.
pub(super) fn reduce(
    b: &mut Builder<'_>,
    team: Team<'_>,
    root: usize,
    own: Span,
    work: Option<Span>,
) {
    let folded = Folded::new(team, root);
    if let Some(mate) = folded.stand_in() {
        b.send(team, mate, own);
        return b.wait();
    }
    let work = work.unwrap_or_else(|| b.scratch(own.len));
    halve(b, folded, own, work);
    let number = folded.number(team.me);
    for (partner, distance) in folded.partners().rev() {
        let [kept, given] = halves(b, work.len, number, distance);
        if (number ^ folded.number(root)) & distance != 0 {
            b.send(team, partner, work.part(kept));
            return b.wait();
        }
        b.receive(team, partner, work.part(given));
        b.wait();
    }
}
