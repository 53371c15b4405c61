//! Algorithms for long messages in which a member talks only to its two neighbours, and every byte
//! crosses each link once.

use std::ops::Range;

use super::builder::{Blocks, Builder};
use super::team::Team;
use crate::protocol::collective::buffers::Span;

/// Each member's block is in its place already.
pub(super) fn allgather(b: &mut Builder<'_>, team: Team<'_>, blocks: Blocks<'_>, whole: Span) {
    for round in 1..team.size {
        b.send(team, team.after(1), blocks.one(whole, team.before(round - 1)));
        b.receive(team, team.before(1), blocks.one(whole, team.before(round)));
        b.wait();
    }
}

/// A block starts just after its owner and goes all the way round. Beyond two members, that needs
/// an operation that commutes.
pub(super) fn reduce_scatter(
    b: &mut Builder<'_>,
    team: Team<'_>,
    blocks: Blocks<'_>,
    whole: Span,
    result: Span,
) {
    let longest = (0..team.size).map(|member| blocks.len(member..member + 1)).max().unwrap_or(0);
    let (mut spares, mut partial) = ([None; 2], blocks.one(whole, team.before(1)));
    for round in 2..=team.size {
        let own = blocks.one(whole, team.before(round));
        let into = match round == team.size {
            true => result,
            false => spares[round % 2].get_or_insert_with(|| b.scratch(longest)).part(0..own.len),
        };
        b.send(team, team.after(1), partial);
        b.absorb(team, team.before(1), own, into);
        partial = into;
    }
    b.copy(partial, result);
}

/// Calls `round` with the segment to pass on, if there is one, and the next to take in.
fn pipeline(
    b: &mut Builder<'_>,
    len: usize,
    mut round: impl FnMut(&mut Builder<'_>, Option<Range<usize>>, Option<Range<usize>>),
) {
    let segments = len.div_ceil(b.tuning.segment).max(1);
    let edge = b.even(len, segments);
    let segment = |at: usize| (at < segments).then(|| edge(at)..edge(at + 1));
    for at in 0..=segments {
        round(b, at.checked_sub(1).and_then(segment), segment(at));
        b.wait();
    }
}

/// Segments follow each other down a chain that starts at the root.
pub(super) fn broadcast(b: &mut Builder<'_>, team: Team<'_>, root: usize, data: Span) {
    pipeline(b, data.len, |b, onward, next| {
        if let Some(segment) = onward.filter(|_| team.after(1) != root) {
            b.send(team, team.after(1), data.part(segment));
        }
        if let Some(segment) = next.filter(|_| team.me != root) {
            b.receive(team, team.before(1), data.part(segment));
        }
    });
}

pub(super) fn scan(b: &mut Builder<'_>, team: Team<'_>, own: Span, result: Span) {
    let prefix = if team.me == 0 { own } else { result };
    pipeline(b, own.len, |b, onward, next| {
        if let Some(segment) = onward.filter(|_| team.after(1) != 0) {
            b.send(team, team.after(1), prefix.part(segment));
        }
        if let Some(segment) = next.filter(|_| team.me != 0) {
            b.absorb(team, team.before(1), own.part(segment.clone()), result.part(segment));
        }
    });
    b.copy(prefix, result);
}
