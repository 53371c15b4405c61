//! Which algorithm a team uses, by its size and the message's length.
//!
//! A choice may depend only on what every rank has agreed on, so that all make the same.

use super::builder::{Blocks, Builder};
use super::team::Team;
use super::{bruck, direct, doubling, halving, ring, tree};
use crate::collective::buffers::Span;

/// The switch-over points, in bytes. They decide the order of operands and what crosses the wire,
/// so they are part of the protocol. `docs/performance.md` says how they were measured.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tuning {
    /// The radix of a tree, and the longest message for which it is more than 2.
    pub radix: usize,
    pub wide_tree: usize,
    /// Longer vectors are reduced in parts.
    pub short_reduction: usize,
    /// Longer messages are broadcast in parts.
    pub short_broadcast: usize,
    /// Longer blocks go round a ring.
    pub short_block: usize,
    /// Longer blocks are gathered and scattered directly.
    pub short_gather: usize,
    /// Longer blocks of an alltoall go directly.
    pub short_alltoall: usize,
    /// The pieces of a pipeline.
    pub segment: usize,
}

impl Tuning {
    pub const MEASURED: Tuning = Tuning {
        radix: 4,
        wide_tree: 8 << 10,
        short_reduction: 8 << 10,
        short_broadcast: 64 << 10,
        short_block: 32 << 10,
        short_gather: 2 << 10,
        short_alltoall: 256,
        segment: 128 << 10,
    };
}

fn suits_a_ring(b: &Builder<'_>, team: Team<'_>, len: usize) -> bool {
    len / team.size > b.tuning.short_block
}

/// Whether a chain is kept full for most of the time.
fn suits_a_chain(b: &Builder<'_>, team: Team<'_>, len: usize) -> bool {
    len / team.size >= b.tuning.segment
}

pub(super) fn broadcast(b: &mut Builder<'_>, team: Team<'_>, root: usize, data: Span) {
    if team.size <= 2 || data.len <= b.tuning.short_broadcast {
        tree::broadcast(b, team, root, data);
    } else if suits_a_chain(b, team, data.len) {
        ring::broadcast(b, team, root, data);
    } else {
        let blocks = Blocks { edge: &b.even(data.len, team.size) };
        tree::scatter(b, (team, root), blocks, (blocks.one(data, team.me), Some(data)));
        allgather(b, team, blocks, data);
    }
}

/// `work` is where the root gets the result. Others use it if they have one.
pub(super) fn reduce(
    b: &mut Builder<'_>,
    team: Team<'_>,
    root: usize,
    own: Span,
    work: Option<Span>,
) {
    if team.size <= 3 || own.len <= b.tuning.short_broadcast {
        tree::reduce(b, team, root, own, work);
    } else {
        halving::reduce(b, team, root, own, work);
    }
}

pub(super) fn allreduce(b: &mut Builder<'_>, team: Team<'_>, own: Span, result: Span) {
    if own.len <= b.tuning.short_reduction {
        doubling::allreduce(b, team, own, result);
    } else {
        allreduce_in_parts(b, team, (own, result), |_, _| {});
    }
}

/// A reduce-scatter and then an allgather. `between` may reduce each member's part further.
pub(super) fn allreduce_in_parts(
    b: &mut Builder<'_>,
    team: Team<'_>,
    (own, result): (Span, Span),
    between: impl FnOnce(&mut Builder<'_>, Span),
) {
    // Halving has fewer rounds, and moves no more than a ring if it need not fold the team.
    if team.size.is_power_of_two() || b.is_custom || !suits_a_ring(b, team, own.len) {
        return halving::allreduce(b, team, (own, result), between);
    }
    let blocks = Blocks { edge: &b.even(own.len, team.size) };
    ring::reduce_scatter(b, team, blocks, own, blocks.one(result, team.me));
    between(b, blocks.one(result, team.me));
    ring::allgather(b, team, blocks, result);
}

pub(super) fn reduce_scatter(
    b: &mut Builder<'_>,
    team: Team<'_>,
    blocks: Blocks<'_>,
    whole: Span,
    result: Span,
) {
    if team.size <= 2 || (!b.is_custom && suits_a_ring(b, team, whole.len)) {
        return ring::reduce_scatter(b, team, blocks, whole, result);
    }
    let sum = (team.me == 0).then(|| b.scratch(whole.len));
    reduce(b, team, 0, whole, sum);
    tree::scatter(b, (team, 0), blocks, (result, sum));
}

/// Each member's block is in its place already.
pub(super) fn allgather(b: &mut Builder<'_>, team: Team<'_>, blocks: Blocks<'_>, whole: Span) {
    // Up to three members, a ring has no more rounds, and it needs no copy.
    let algorithm = match team.size <= 3 || suits_a_ring(b, team, whole.len) {
        true => ring::allgather,
        false => bruck::allgather,
    };
    algorithm(b, team, blocks, whole);
}

/// Whether equal blocks are better gathered or scattered through a tree.
pub(super) fn suits_a_tree(b: &Builder<'_>, block: usize) -> bool {
    block <= b.tuning.short_gather
}

/// The blocks are equal.
pub(super) fn alltoall(b: &mut Builder<'_>, team: Team<'_>, input: Span, output: Span) {
    let len = input.len / team.size;
    if len <= b.tuning.short_alltoall && team.size > 2 * direct::AT_ONCE {
        bruck::alltoall(b, team, input, output);
    } else {
        let blocks = Blocks { edge: &|member| member * len };
        direct::alltoall(b, team, (blocks, input), (blocks, output));
    }
}

pub(super) fn scan(b: &mut Builder<'_>, team: Team<'_>, own: Span, result: Span) {
    let algorithm = if suits_a_chain(b, team, own.len) { ring::scan } else { doubling::scan };
    algorithm(b, team, own, result);
}
