//! Collectives over a whole group. Across hosts they work within each host first or last, so that
//! the network carries a host's data once.

use super::builder::{Blocks, Builder};
use super::{Member, choice, doubling, tree};
use crate::protocol::collective::buffers::Span;

/// A custom operation keeps its order only if each host's members are consecutive.
fn is_layered(b: &Builder<'_>, Member { layout, .. }: Member<'_>) -> bool {
    (2..layout.size()).contains(&layout.hosts()) && (layout.is_ordered || !b.is_custom)
}

/// Ranks that share CPUs pay for each wait with a context switch. Going up a wide tree and down
/// again, most of them wait once, and not in every round.
fn prefers_wide_tree(b: &Builder<'_>, Member { layout, .. }: Member<'_>, len: usize) -> bool {
    layout.is_oversubscribed
        && layout.hosts() == 1
        && layout.size() > 2
        && len <= b.tuning.short_local_allreduce
}

pub(super) fn barrier(b: &mut Builder<'_>, member: Member<'_>) {
    if !is_layered(b, member) && !prefers_wide_tree(b, member, 0) {
        return doubling::barrier(b, member.everyone());
    }
    tree::reduce(b, member.host(), 0, Span::EMPTY, Some(Span::EMPTY));
    member.leaders(0).into_iter().for_each(|leaders| doubling::barrier(b, leaders));
    tree::broadcast(b, member.host(), 0, Span::EMPTY);
}

pub(super) fn broadcast(b: &mut Builder<'_>, member: Member<'_>, root: usize, data: Span) {
    if !is_layered(b, member) {
        return choice::broadcast(b, member.everyone(), root, data);
    }
    if let Some(leaders) = member.leaders(root) {
        choice::broadcast(b, leaders, member.layout.seat(root).0, data);
    }
    choice::broadcast(b, member.host(), member.leader(root), data);
}

/// The root has `result`.
pub(super) fn reduce(
    b: &mut Builder<'_>,
    member: Member<'_>,
    root: usize,
    own: Span,
    result: Option<Span>,
) {
    if !is_layered(b, member) {
        return choice::reduce(b, member.everyone(), root, own, result);
    }
    let leading =
        member.leaders(root).map(|team| (team, result.unwrap_or_else(|| b.scratch(own.len))));
    choice::reduce(b, member.host(), member.leader(root), own, leading.map(|(_, sum)| sum));
    if let Some((leaders, sum)) = leading {
        choice::reduce(b, leaders, member.layout.seat(root).0, sum, Some(sum));
    }
}

pub(super) fn allreduce(b: &mut Builder<'_>, member: Member<'_>, own: Span, result: Span) {
    let (host, is_long_locally) = (member.host(), own.len > b.tuning.short_local_allreduce);
    if member.layout.hosts() == 1 && is_long_locally {
        choice::allreduce_in_parts(b, member.everyone(), (own, result), |_, _| {});
    } else if !is_layered(b, member) && !prefers_wide_tree(b, member, own.len) {
        choice::allreduce(b, member.everyone(), own, result);
    } else if member.layout.is_even && is_long_locally {
        // Each member carries its part across the network, through its own queue pair.
        choice::allreduce_in_parts(b, host, (own, result), |b, part| {
            choice::allreduce(b, member.counterparts(), part, part);
        });
    } else {
        choice::reduce(b, host, 0, own, Some(result));
        member.leaders(0).into_iter().for_each(|team| choice::allreduce(b, team, result, result));
        choice::broadcast(b, host, 0, result);
    }
}

pub(super) fn reduce_scatter(
    b: &mut Builder<'_>,
    member: Member<'_>,
    blocks: Blocks<'_>,
    whole: Span,
    result: Span,
) {
    let layout = member.layout;
    if !is_layered(b, member) {
        return choice::reduce_scatter(b, member.everyone(), blocks, whole, result);
    }
    if !layout.is_ordered {
        let sum = (member.me == 0).then(|| b.scratch(whole.len));
        reduce(b, member, 0, whole, sum);
        return tree::scatter(b, (member.everyone(), 0), blocks, (result, sum));
    }
    let leading = member.leaders(0).map(|leaders| (leaders, b.scratch(whole.len)));
    choice::reduce(b, member.host(), 0, whole, leading.map(|(_, sum)| sum));
    let shares = Blocks { edge: &|host| (blocks.edge)(layout.start(host)), start: None };
    let share = leading.map(|(leaders, sum)| {
        choice::reduce_scatter(b, leaders, shares, sum, shares.one(sum, leaders.me));
        shares.one(sum, leaders.me)
    });
    let first = member.me - member.host().me;
    let within = Blocks { edge: &|place| blocks.len(first..first + place), start: None };
    tree::scatter(b, (member.host(), 0), within, (result, share));
}

/// Each member hands its vector to the next, and all but the first then scan what they got.
pub(super) fn exclusive_scan(b: &mut Builder<'_>, member: Member<'_>, own: Span, result: Span) {
    let team = member.everyone();
    if team.after(1) != 0 {
        b.send(team, team.after(1), own);
    }
    if team.me > 0 {
        let shifted = if own == result { b.scratch(own.len) } else { result };
        b.receive(team, team.before(1), shifted);
        b.wait();
        choice::scan(b, member.everyone_from(1), shifted, result);
    }
}
