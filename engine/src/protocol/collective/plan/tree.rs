//! K-nomial trees, for collectives with a root.
//!
//! Members are put into aligned runs of k, k², … The head of a run is the root if that lies in it,
//! and else its first member. So for any root, a subtree is a run of consecutive members, which
//! keeps operands in order and blocks in one piece.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::builder::{Blocks, Builder};
use super::team::Team;
use crate::protocol::collective::buffers::Span;

/// With at most 2²⁴ ranks, this bounds the children of a member at 15 on each of 6 levels.
pub(super) const MAX_RADIX: usize = 16;

struct Place {
    parent: Option<usize>,
    subtree: Range<usize>,
    /// Each with its subtree, which adjoins this member and the children before it.
    children: ArrayVec<(usize, Range<usize>), 96>,
}

fn place(team: Team<'_>, root: usize, radix: usize) -> Place {
    let radix = radix.clamp(2, MAX_RADIX);
    let run =
        |member: usize, len: usize| member / len * len..team.size.min((member / len + 1) * len);
    let head = |run: &Range<usize>| if run.contains(&root) { root } else { run.start };
    let mut place = Place { parent: None, subtree: run(team.me, 1), children: ArrayVec::new() };
    let mut len = 1;
    while len < team.size {
        let wider = run(team.me, len * radix);
        if head(&wider) != team.me {
            place.parent = Some(head(&wider));
            break;
        }
        let below = (wider.start..place.subtree.start).step_by(len).rev();
        let above = (place.subtree.end..wider.end).step_by(len);
        place.children.extend(below.chain(above).map(|child| (child, run(child, len))));
        (place.subtree, len) = (wider, len * radix);
    }
    place
}

pub(super) fn broadcast(b: &mut Builder<'_>, team: Team<'_>, root: usize, data: Span) {
    let place = place(team, root, b.tuning.radix);
    if let Some(parent) = place.parent {
        b.receive(team, parent, data);
        b.wait();
    }
    place.children.iter().rev().for_each(|&(child, _)| b.send(team, child, data));
    b.wait();
}

/// `work` is where the root gets the result. Others use it if they have one.
pub(super) fn reduce(
    b: &mut Builder<'_>,
    team: Team<'_>,
    root: usize,
    mut own: Span,
    mut work: Option<Span>,
) {
    let place =
        place(team, root, if own.len <= b.tuning.wide_reduction { b.tuning.radix } else { 2 });
    for &(child, _) in &place.children {
        let into = *work.get_or_insert_with(|| b.scratch(own.len));
        b.absorb(team, child, own, into);
        own = into;
    }
    match (place.parent, work) {
        (Some(parent), _) => b.send(team, parent, own),
        (None, Some(result)) => b.copy(own, result),
        (None, None) => {}
    }
    b.wait();
}

/// Where a member keeps the blocks of its subtree: in `whole` if it has that.
fn holder<'a>(
    b: &mut Builder<'_>,
    place: &Place,
    blocks: Blocks<'a>,
    (own, whole): (Span, Option<Span>),
) -> impl Fn(Range<usize>) -> Span + use<'a> {
    let held = match whole {
        Some(whole) => blocks.run(whole, place.subtree.clone()),
        None if place.children.is_empty() => own,
        None => b.scratch(blocks.len(place.subtree.clone())),
    };
    let first = place.subtree.start;
    move |members| held.part(blocks.len(first..members.start)..blocks.len(first..members.end))
}

/// The root has `whole`.
pub(super) fn gather(
    b: &mut Builder<'_>,
    (team, root): (Team<'_>, usize),
    blocks: Blocks<'_>,
    (own, whole): (Span, Option<Span>),
) {
    let place = place(team, root, b.tuning.radix);
    let held = holder(b, &place, blocks, (own, whole));
    b.copy(own, held(team.me..team.me + 1));
    place.children.into_iter().for_each(|(child, subtree)| b.receive(team, child, held(subtree)));
    b.wait();
    place.parent.into_iter().for_each(|parent| b.send(team, parent, held(place.subtree.clone())));
    b.wait();
}

/// The root has `whole`, and others may.
pub(super) fn scatter(
    b: &mut Builder<'_>,
    (team, root): (Team<'_>, usize),
    blocks: Blocks<'_>,
    (own, whole): (Span, Option<Span>),
) {
    let place = place(team, root, b.tuning.radix);
    let held = holder(b, &place, blocks, (own, whole));
    place
        .parent
        .into_iter()
        .for_each(|parent| b.receive(team, parent, held(place.subtree.clone())));
    b.wait();
    place
        .children
        .into_iter()
        .rev()
        .for_each(|(child, subtree)| b.send(team, child, held(subtree)));
    b.copy(held(team.me..team.me + 1), own);
}
