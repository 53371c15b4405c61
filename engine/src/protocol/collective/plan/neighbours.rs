//! Exchanges with the neighbours in a grid, in one round.
//!
//! On a short periodic axis, one member is the neighbour in several directions. All that goes to it
//! is then one transfer, in the order of the sender's directions.

use std::ops::Range;

use super::builder::Builder;
use super::cut::Cut;
use super::direct::{check_own, set_aside};
use super::team::Team;
use crate::error::Result;
use crate::memory::Runs;
use crate::protocol::collective::args::HaloShape;
use crate::protocol::collective::buffers::Span;
use crate::protocol::collective::grid::Grid;

/// What is sent to a member, or received from it.
#[derive(Clone, Copy)]
struct Part {
    member: usize,
    /// From the first run to the last.
    span: Span,
    runs: Runs,
}

/// The part for each of the sender's directions, if it has a neighbour there.
#[derive(Clone, Copy)]
struct Parts<'a> {
    directions: usize,
    at: &'a dyn Fn(usize) -> Option<Part>,
}

impl Parts<'_> {
    fn all(self) -> impl Iterator<Item = Part> + Clone {
        (0..self.directions).filter_map(self.at)
    }

    fn of(self, member: usize) -> impl Iterator<Item = Part> {
        self.all().filter(move |part| part.member == member)
    }

    /// Each member once.
    fn members(self) -> impl Iterator<Item = usize> {
        let members = self.all().map(|part| part.member);
        let is_first = move |&(at, member): &(usize, usize)| {
            self.all().take(at).all(|earlier| earlier.member != member)
        };
        members.enumerate().filter(is_first).map(|(_, member)| member)
    }

    fn len(self, member: usize) -> usize {
        self.of(member).fold(0, |sum, part| sum.saturating_add(part.runs.len()))
    }

    /// The span of a transfer that needs no packing.
    fn direct(self, member: usize, me: usize) -> Option<Span> {
        let mut parts = self.of(member);
        let only = parts.next().filter(|_| parts.next().is_none())?;
        (only.runs.is_contiguous() && member != me).then_some(only.span)
    }

    /// Each member, with the span of its transfer and whether that is in the scratch from `spare`.
    fn transfers(self, me: usize, mut spare: Span) -> impl Iterator<Item = (usize, Span, bool)> {
        self.members().map(move |member| match self.direct(member, me) {
            Some(span) => (member, span, false),
            None => (member, take(&mut spare, self.len(member)), true),
        })
    }

    fn scratch(self, b: &mut Builder<'_>, me: usize) -> Span {
        let packed = self.members().filter(|&member| self.direct(member, me).is_none());
        b.scratch(packed.fold(0, |sum, member| sum.saturating_add(self.len(member))))
    }
}

/// Takes the first `len` bytes off a span.
fn take(span: &mut Span, len: usize) -> Span {
    let first = span.part(0..len);
    *span = span.part(len..span.len);
    first
}

fn exchange(b: &mut Builder<'_>, team: Team<'_>, [sent, received]: [Parts<'_>; 2]) -> Result<()> {
    let me = team.me;
    let mut own = sent.of(me).zip(received.of(me));
    own.try_for_each(|(sent, received)| check_own(b, [sent.runs.len(), received.runs.len()]))?;
    let (outgoing, incoming) = (sent.scratch(b, me), received.scratch(b, me));
    let mut from_itself = Span::EMPTY;
    for (member, mut span, _) in sent.transfers(me, outgoing).filter(|transfer| transfer.2) {
        from_itself = if member == me { span } else { from_itself };
        sent.of(member).for_each(|it| b.pack(it.span, it.runs, take(&mut span, it.runs.len())));
    }
    let is_other = |transfer: &(usize, Span, bool)| transfer.0 != me;
    sent.transfers(me, outgoing).filter(is_other).for_each(|(to, span, _)| b.send(team, to, span));
    for (from, span, _) in received.transfers(me, incoming).filter(is_other) {
        b.receive(team, from, span);
    }
    for (member, span, _) in received.transfers(me, incoming).filter(|transfer| transfer.2) {
        let mut span = if member == me { from_itself } else { span };
        received
            .of(member)
            .for_each(|it| b.unpack(take(&mut span, it.runs.len()), it.runs, it.span));
    }
    Ok(())
}

/// Each buffer has a block for the lower and then the upper neighbour along each axis.
pub(super) fn alltoall(
    b: &mut Builder<'_>,
    team: Team<'_>,
    grid: &Grid,
    [sent, received]: [&Cut<'_>; 2],
) -> Result<()> {
    let input = set_aside(b, sent.whole, received.whole);
    let part = |cut: &Cut<'_>, whole, block: usize| {
        let member = grid.shift(team.me, block / 2, [-1, 1][block % 2])?;
        let span = cut.with_blocks(|blocks| blocks.one(whole, block));
        Some(Part { member, span, runs: Runs::whole(span.len) })
    };
    let directions = 2 * grid.shape.len();
    let sent = Parts { directions, at: &|direction| part(sent, input, direction) };
    let received =
        Parts { directions, at: &|direction| part(received, received.whole, direction ^ 1) };
    exchange(b, team, [sent, received])
}

/// Sends the edges of the interior of `array`, and receives its ghost layers.
pub(super) fn halo(
    b: &mut Builder<'_>,
    team: Team<'_>,
    grid: &Grid,
    &HaloShape { shape, widths, has_corners }: &HaloShape,
    array: Span,
) -> Result<()> {
    let (axes, unit) = (grid.shape.len(), b.unit);
    // A direction has a digit for each axis, from a step down to a step up. The edge on a side is one
    // width in from the end of the axis, and the ghost layer none.
    let part = |direction: usize, sign: isize, depth: usize| {
        let step = |axis: usize| match axis < axes {
            true => sign * ((direction / 3_usize.pow(axis as u32) % 3) as isize - 1),
            false => 0,
        };
        let crossed = (0..axes).filter(|&axis| step(axis) != 0).count();
        let member =
            grid.offset(team.me, step).filter(|_| crossed == 1 || (crossed > 1 && has_corners))?;
        let range = |axis: usize| -> Range<usize> {
            let (extent, width) = (shape[axis], widths[axis]);
            match step(axis) {
                0 => width..extent - width,
                1.. => extent - (depth + 1) * width..extent - depth * width,
                _ => depth * width..(depth + 1) * width,
            }
        };
        let (start, runs) = Runs::of_part(unit, &shape, &std::array::from_fn(range));
        Some(Part { member, span: array.part(start..start + runs.extent()), runs })
    };
    let directions = 3_usize.pow(axes as u32);
    let lists = [(1, 1), (-1, 0)].map(|(sign, depth)| {
        Vec::from_iter((0..directions).filter_map(|direction| part(direction, sign, depth)))
    });
    let [sent, received] = lists.each_ref().map(|list| |at: usize| list.get(at).copied());
    exchange(b, team, [Parts { directions, at: &sent }, Parts { directions, at: &received }])
}
