//! Blocks that go straight to their owners: those that are long, or whose counts only the two ends
//! know. An empty block is sent like any other, so that its count is checked too.

use std::ops::Range;

use super::builder::{Blocks, Builder};
use super::team::Team;
use crate::error::{Error, Result};
use crate::protocol::collective::buffers::Span;

/// How many peers a member deals with in one round, which bounds what converges on it.
const AT_ONCE: usize = 8;

/// The distances to all others, a round at a time.
fn rounds(team: Team<'_>) -> impl Iterator<Item = Range<usize>> {
    (1..team.size).step_by(AT_ONCE).map(move |first| first..team.size.min(first + AT_ONCE))
}

/// The root has `whole`.
pub(super) fn gather(
    b: &mut Builder<'_>,
    (team, root): (Team<'_>, usize),
    blocks: Blocks<'_>,
    (own, whole): (Span, Option<Span>),
) {
    let Some(whole) = whole else { return b.send(team, root, own) };
    for round in rounds(team) {
        round
            .map(|d| team.after(d))
            .for_each(|from| b.receive(team, from, blocks.one(whole, from)));
        b.wait();
    }
    b.copy(own, blocks.one(whole, root));
}

/// The root has `whole`.
pub(super) fn scatter(
    b: &mut Builder<'_>,
    (team, root): (Team<'_>, usize),
    blocks: Blocks<'_>,
    (own, whole): (Span, Option<Span>),
) {
    let Some(whole) = whole else { return b.receive(team, root, own) };
    for round in rounds(team) {
        round.map(|d| team.after(d)).for_each(|to| b.send(team, to, blocks.one(whole, to)));
        b.wait();
    }
    b.copy(blocks.one(whole, root), own);
}

/// The bytes that a member sends to itself, and those that it receives from itself.
pub(super) fn check_own(b: &Builder<'_>, lengths: [usize; 2]) -> Result<()> {
    let [sent, received] = lengths.map(|len| len / b.unit);
    if sent == received {
        return Ok(());
    }
    Err(Error::invalid_with(
        "a rank must send itself as much as it receives from itself",
        format_args!("its input has {sent} elements for it, and its output {received} from it"),
    ))
}

/// The input, or in place a copy of it.
pub(super) fn set_aside(b: &mut Builder<'_>, input: Span, output: Span) -> Span {
    if input.area != output.area {
        return input;
    }
    let copy = b.scratch(input.len);
    b.copy(input, copy);
    copy
}

pub(super) fn alltoall(
    b: &mut Builder<'_>,
    team: Team<'_>,
    (sent, input): (Blocks<'_>, Span),
    (received, output): (Blocks<'_>, Span),
) {
    let input = set_aside(b, input, output);
    for round in rounds(team) {
        round.clone().map(|d| team.after(d)).for_each(|to| b.send(team, to, sent.one(input, to)));
        for from in round.map(|distance| team.before(distance)) {
            b.receive(team, from, received.one(output, from));
        }
        b.wait();
    }
    b.copy(sent.one(input, team.me), received.one(output, team.me));
}
