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

struct TreePosition {
    parent: Option<usize>,
    subtree: Range<usize>,
    /// Each with its subtree, which adjoins this member and the children before it.
    children: ArrayVec<(usize, Range<usize>), 96>,
}

fn position(team: Team<'_>, root: usize, radix: usize) -> TreePosition {
    let radix = radix.clamp(2, MAX_RADIX);
    let run =
        |member: usize, len: usize| member / len * len..team.size.min((member / len + 1) * len);
    let head = |run: &Range<usize>| if run.contains(&root) { root } else { run.start };
    let mut position =
        TreePosition { parent: None, subtree: run(team.me, 1), children: ArrayVec::new() };
    let mut len = 1;
    while len < team.size {
        let wider = run(team.me, len * radix);
        if head(&wider) != team.me {
            position.parent = Some(head(&wider));
            break;
        }
        let below = (wider.start..position.subtree.start).step_by(len).rev();
        let above = (position.subtree.end..wider.end).step_by(len);
        position.children.extend(below.chain(above).map(|child| (child, run(child, len))));
        (position.subtree, len) = (wider, len * radix);
    }
    position
}

pub(super) fn broadcast(b: &mut Builder<'_>, team: Team<'_>, root: usize, data: Span) {
    let position = position(team, root, b.tuning.radix);
    if let Some(parent) = position.parent {
        b.receive(team, parent, data);
        b.wait();
    }
    position.children.iter().rev().for_each(|&(child, _)| b.send(team, child, data));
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
    let position =
        position(team, root, if own.len <= b.tuning.wide_reduction { b.tuning.radix } else { 2 });
    for &(child, _) in &position.children {
        let into = *work.get_or_insert_with(|| b.scratch(own.len));
        b.absorb(team, child, own, into);
        own = into;
    }
    match (position.parent, work) {
        (Some(parent), _) => b.send(team, parent, own),
        (None, Some(result)) => b.copy(own, result),
        (None, None) => {}
    }
    b.wait();
}

/// Where a member keeps the blocks of its subtree: in `whole` if it has that.
fn holder<'a>(
    b: &mut Builder<'_>,
    position: &TreePosition,
    blocks: Blocks<'a>,
    (own, whole): (Span, Option<Span>),
) -> impl Fn(Range<usize>) -> Span + use<'a> {
    let held = match whole {
        Some(whole) => blocks.run(whole, position.subtree.clone()),
        None if position.children.is_empty() => own,
        None => b.scratch(blocks.len(position.subtree.clone())),
    };
    let first = position.subtree.start;
    move |members| held.part(blocks.len(first..members.start)..blocks.len(first..members.end))
}

/// The root has `whole`.
pub(super) fn gather(
    b: &mut Builder<'_>,
    (team, root): (Team<'_>, usize),
    blocks: Blocks<'_>,
    (own, whole): (Span, Option<Span>),
) {
    let position = position(team, root, b.tuning.radix);
    let held = holder(b, &position, blocks, (own, whole));
    b.copy(own, held(team.me..team.me + 1));
    position
        .children
        .into_iter()
        .for_each(|(child, subtree)| b.receive(team, child, held(subtree)));
    b.wait();
    position
        .parent
        .into_iter()
        .for_each(|parent| b.send(team, parent, held(position.subtree.clone())));
    b.wait();
}

/// The root has `whole`, and others may.
pub(super) fn scatter(
    b: &mut Builder<'_>,
    (team, root): (Team<'_>, usize),
    blocks: Blocks<'_>,
    (own, whole): (Span, Option<Span>),
) {
    let position = position(team, root, b.tuning.radix);
    let held = holder(b, &position, blocks, (own, whole));
    position
        .parent
        .into_iter()
        .for_each(|parent| b.receive(team, parent, held(position.subtree.clone())));
    b.wait();
    position
        .children
        .into_iter()
        .rev()
        .for_each(|(child, subtree)| b.send(team, child, held(subtree)));
    b.copy(held(team.me..team.me + 1), own);
}
