//! Which algorithm a team uses, by its size and the message's length.
//!
//! A choice may depend only on what every rank has agreed on, so that all make the same.

use super::builder::{Blocks, Builder};
use super::team::Team;
use super::{bruck, direct, doubling, halving, ring, tree};
use crate::protocol::collective::buffers::Span;

/// The switch-over points, in bytes. They decide the order of operands and what crosses the wire,
/// so they are part of the protocol. `docs/performance.md` says how they were measured.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tuning {
    /// The radix of a tree.
    pub radix: usize,
    /// A longer vector is reduced through a binary tree, since a parent takes one child at a time.
    pub wide_reduction: usize,
    /// A longer vector is allreduced in parts: across hosts, and within one, where a round costs less.
    pub short_allreduce: usize,
    pub short_local_allreduce: usize,
    /// A longer one is broadcast or reduced in parts: by up to [`FEW`] members, and by more.
    pub short_rooted_for_few: usize,
    pub short_rooted: usize,
    /// Longer blocks go round a ring.
    pub ring_allreduce: usize,
    pub ring_allgather: usize,
    /// The same, for each member of the team.
    pub ring_reduce_scatter: usize,
    /// In a team of more members than this, short blocks are bundled and passed on.
    pub many: usize,
    /// Longer blocks of a gather, scatter or alltoall go directly even then.
    pub short_block: usize,
    /// The pieces of a pipeline.
    pub segment: usize,
}

/// So few have a tree of two levels at most.
const FEW: usize = 8;

impl Tuning {
    pub const MEASURED: Tuning = Tuning {
        radix: 4,
        wide_reduction: 8 << 10,
        short_allreduce: 16 << 10,
        short_local_allreduce: 8 << 10,
        short_rooted_for_few: 64 << 10,
        short_rooted: 8 << 10,
        ring_allreduce: 32 << 10,
        ring_allgather: 128 << 10,
        ring_reduce_scatter: 128,
        many: 32,
        short_block: 256,
        segment: 64 << 10,
    };
}

/// Whether a broadcast or a reduction is best sent whole, through a tree.
fn suits_a_tree(b: &Builder<'_>, team: Team<'_>, len: usize) -> bool {
    let Tuning { short_rooted_for_few, short_rooted, .. } = b.tuning;
    team.size <= 2 || len <= if team.size <= FEW { short_rooted_for_few } else { short_rooted }
}

/// Whether equal blocks of this length are best bundled, in logarithmically many rounds.
pub(super) fn suits_bundles(b: &Builder<'_>, team: Team<'_>, block: usize) -> bool {
    team.size > b.tuning.many && block <= b.tuning.short_block
}

/// Whether a chain is kept full for most of the time.
fn suits_a_chain(b: &Builder<'_>, team: Team<'_>, len: usize) -> bool {
    len / team.size / 2 >= b.tuning.segment
}

pub(super) fn broadcast(b: &mut Builder<'_>, team: Team<'_>, root: usize, data: Span) {
    if suits_a_tree(b, team, data.len) {
        tree::broadcast(b, team, root, data);
    } else if suits_a_chain(b, team, data.len) {
        ring::broadcast(b, team, root, data);
    } else {
        let blocks = Blocks { edge: &b.even(data.len, team.size), start: None };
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
    if suits_a_tree(b, team, own.len) {
        tree::reduce(b, team, root, own, work);
    } else {
        halving::reduce(b, team, root, own, work);
    }
}

pub(super) fn allreduce(b: &mut Builder<'_>, team: Team<'_>, own: Span, result: Span) {
    if own.len <= b.tuning.short_allreduce {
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
    if team.size.is_power_of_two() || b.is_custom || own.len / team.size <= b.tuning.ring_allreduce
    {
        return halving::allreduce(b, team, (own, result), between);
    }
    let blocks = Blocks { edge: &b.even(own.len, team.size), start: None };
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
    let is_long = whole.len / team.size / team.size > b.tuning.ring_reduce_scatter;
    if team.size <= 2 || (is_long && !b.is_custom) {
        return ring::reduce_scatter(b, team, blocks, whole, result);
    }
    let sum = (team.me == 0).then(|| b.scratch(whole.len));
    reduce(b, team, 0, whole, sum);
    tree::scatter(b, (team, 0), blocks, (result, sum));
}

/// Each member's block is in its place already.
pub(super) fn allgather(b: &mut Builder<'_>, team: Team<'_>, blocks: Blocks<'_>, whole: Span) {
    // Up to three members, a ring has no more rounds, and it needs no copy.
    let algorithm =
        match team.size <= 3 || blocks.len(0..team.size) / team.size > b.tuning.ring_allgather {
            true => ring::allgather,
            false => bruck::allgather,
        };
    algorithm(b, team, blocks, whole);
}

/// The blocks are equal.
pub(super) fn alltoall(b: &mut Builder<'_>, team: Team<'_>, input: Span, output: Span) {
    let len = input.len / team.size;
    if suits_bundles(b, team, len) {
        bruck::alltoall(b, team, input, output);
    } else {
        let blocks = Blocks { edge: &|member| member * len, start: None };
        direct::alltoall(b, team, (blocks, input), (blocks, output));
    }
}

pub(super) fn scan(b: &mut Builder<'_>, team: Team<'_>, own: Span, result: Span) {
    // The bytes on the critical path: doubling sends the whole vector in each round, and a chain sends it
    // once, with a segment's delay at each member between its ends.
    let doubled = own.len.saturating_mul(team.size.next_power_of_two().ilog2() as usize);
    let delay = b.tuning.segment.saturating_mul(team.size.saturating_sub(2));
    let is_long = own.len > b.tuning.segment && own.len.saturating_add(delay) <= doubled;
    let algorithm = if is_long { ring::scan } else { doubling::scan };
    algorithm(b, team, own, result);
}
