//! Checks a collective's arguments against each other, and hands its buffers to an algorithm.

use super::builder::Builder;
use super::cut::{Cut, Side};
use super::{Member, choice, direct, doubling, hierarchy, neighbours, tree};
use crate::error::{Error, Result};
use crate::names::Rank;
use crate::protocol::collective::args::{Irregular, Kind, Lengths, Order, fingerprint};
use crate::protocol::collective::buffers::{Area, Span};
use crate::reduction::Method;
use crate::wire::collective::CollectiveArgs;

/// A collective's buffers, and its root's number in the group.
#[derive(Clone, Copy)]
struct Sides<'a> {
    order: &'a Order<'a>,
    input: Side<'a>,
    output: Side<'a>,
    is_in_place: bool,
    root: usize,
}

/// Writes the steps, and returns the collective's signature.
pub(super) fn plan(
    b: &mut Builder<'_>,
    member: Member<'_>,
    order: &Order<'_>,
    lengths: Lengths,
    offsets: &mut [Vec<usize>; 2],
) -> Result<CollectiveArgs> {
    let width = u16::try_from(b.unit).ok().filter(|&width| width > 0);
    let width = width
        .ok_or(Error::invalid("an element must have at least one byte, and less than 64 KiB"))?;
    let (sides, mut shape) = (Sides::new(member, order, lengths)?, order.shape());
    let bytes = match (order.kind, order.irregular.unwrap_or_default()) {
        // Members are drawn into it by its frames, so it must spread from any one of them.
        (Kind::Close, _) => {
            doubling::barrier(b, member.everyone());
            0
        }
        (
            Kind::Barrier
            | Kind::Subgroup
            | Kind::Dup
            | Kind::Cartesian
            | Kind::Window
            | Kind::Fence
            | Kind::WithLocal,
            _,
        ) => {
            hierarchy::barrier(b, member);
            0
        }
        (Kind::Gather | Kind::Scatter, _) => rooted_blocks(b, member, sides, &mut offsets[0])?,
        (Kind::Allgather | Kind::Split | Kind::ReduceScatter, Irregular { counts, .. }) => {
            if let Some([counts, _]) = counts {
                shape |= u64::from(fingerprint(counts.iter().map(|&count| count as u64)));
            }
            shared_blocks(b, member, sides, &mut offsets[0])?
        }
        (Kind::Alltoall, _) => alltoall(b, member, sides, offsets)?,
        (_, Irregular { grid: Some(grid), halo: Some(halo), .. }) => {
            neighbours::halo(b, member.everyone(), grid, halo, sides.output.span)?;
            // The members' arrays differ, so this stands in the place of a count. It fits the short form.
            let widths = fingerprint(halo.widths.iter().map(|&width| width as u64)) as usize % 2048;
            (2 * widths + usize::from(halo.has_corners)) * b.unit
        }
        (_, Irregular { grid: Some(grid), counts, .. }) => {
            let [sent, received] = sides.cut_both(2 * grid.shape.len(), offsets)?;
            neighbours::alltoall(b, member.everyone(), grid, [&sent, &received])?;
            if counts.is_none() { sent.block(0).len } else { 0 }
        }
        _ => vectors(b, member, sides)?,
    };
    let name = if let Method::Custom(_, name) = order.method { name } else { 0 };
    Ok(CollectiveArgs { count: (bytes / b.unit) as u64, shape, width, name })
}

impl<'a> Sides<'a> {
    fn new(member: Member<'_>, order: &'a Order<'a>, lengths: Lengths) -> Result<Sides<'a>> {
        use Kind::*;
        let [in_input, in_output] = order.displacements();
        let may_be_displaced = match order.kind {
            _ if order.counts().is_none() => [false, false],
            Gather | Allgather => [false, true],
            Scatter => [true, false],
            Alltoall | Neighbours => [true, true],
            _ => [false, false],
        };
        if (in_input.is_some() && !may_be_displaced[0])
            || (in_output.is_some() && !may_be_displaced[1])
        {
            return Err(Error::invalid(
                "displacements are for the output of gatherv and allgatherv, the input of scatterv, \
                 and both of alltoallv",
            ));
        }
        let side = |area, len, name, displacements| Side {
            span: Span { area, start: 0, len },
            name,
            displacements,
            order,
        };
        let [input, output] = match lengths.input {
            Some(len) => [
                side(Area::Input, len, "input", in_input),
                side(Area::Output, lengths.output, "output", in_output),
            ],
            None => {
                [in_input, in_output].map(|at| side(Area::Output, lengths.output, "buffer", at))
            }
        };
        let has_root = matches!(order.kind, Broadcast | Reduce | Gather | Scatter);
        let root = if has_root { member.layout.find(Rank(order.root)) } else { Some(0) };
        let reason = "the root is not a member of the group; it goes by its rank in the job";
        let root = root.ok_or(Error::invalid(reason))?;
        Ok(Sides { order, input, output, is_in_place: lengths.input.is_none(), root })
    }

    /// Whether every rank's block is in the output, and this rank's alone in the input.
    fn gathers(self) -> bool {
        !matches!(self.order.kind, Kind::Scatter | Kind::ReduceScatter)
    }

    /// The buffer with a block for each member, and the one with this member's alone. In place, that
    /// is where its block lies among the others.
    fn cut_whole(self, member: Member<'_>, offsets: &'a mut Vec<usize>) -> Result<(Cut<'a>, Span)> {
        let (size, gathers) = (member.layout.size(), self.gathers());
        let (whole, own) =
            if gathers { (self.output, self.input) } else { (self.input, self.output) };
        let cut = match self.order.counts() {
            Some([counts, _]) => whole.by_counts((size, counts), gathers, offsets)?,
            None if gathers && !self.is_in_place => whole.repeat(size, own.span.len)?,
            None => whole.divide(size)?,
        };
        let place = cut.block(member.me);
        let reason = "for this member's own block";
        Ok((cut, if self.is_in_place { place } else { own.fit(place.len, reason)? }))
    }

    /// The input and the output, which each have so many blocks.
    fn cut_both(
        self,
        blocks: usize,
        [first, second]: &'a mut [Vec<usize>; 2],
    ) -> Result<[Cut<'a>; 2]> {
        let Some([sent, received]) = self.order.counts() else {
            let sent = self.input.divide(blocks)?;
            let received = self.output.repeat(blocks, sent.block(0).len)?;
            return Ok([sent, received]);
        };
        Ok([
            self.input.by_counts((blocks, sent), false, first)?,
            self.output.by_counts((blocks, received), true, second)?,
        ])
    }
}

/// The collectives whose input and output have one length. Returns that.
fn vectors(b: &mut Builder<'_>, member: Member<'_>, sides: Sides<'_>) -> Result<usize> {
    let (kind, input, root) = (sides.order.kind, sides.input.span, sides.root);
    let has_both = match kind {
        Kind::Broadcast | Kind::Reduce => member.me == root,
        Kind::ExclusiveScan => member.me > 0,
        _ => true,
    };
    let output = match has_both {
        true => sides.output.fit(input.len, "as many as the input has")?,
        false => sides.output.span,
    };
    match kind {
        Kind::Broadcast => {
            b.copy(if has_both { input } else { output }, output);
            hierarchy::broadcast(b, member, root, output);
            return Ok(output.len);
        }
        Kind::Reduce => hierarchy::reduce(b, member, root, input, has_both.then_some(output)),
        Kind::Scan => choice::scan(b, member.everyone(), input, output),
        Kind::ExclusiveScan => hierarchy::exclusive_scan(b, member, input, output),
        _ => hierarchy::allreduce(b, member, input, output),
    }
    Ok(input.len)
}

/// Gather and scatter. Returns the length of a block, if they are equal.
fn rooted_blocks(
    b: &mut Builder<'_>,
    member: Member<'_>,
    sides: Sides<'_>,
    offsets: &mut Vec<usize>,
) -> Result<usize> {
    let (team, root, counts) = (member.everyone(), sides.root, sides.order.counts());
    let (cut, own) = match (team.me == root, sides.gathers()) {
        (true, _) => sides.cut_whole(member, offsets)?,
        (false, true) => (Cut::equal(sides.input.span.len), sides.input.span),
        (false, false) => {
            // The counts matter only at the root, so the length of the output stays right too.
            let count = counts.and_then(|[counts, _]| counts.get(team.me));
            let len = count.and_then(|count| count.checked_mul(b.unit));
            b.shorter = len.filter(|&len| len < sides.output.span.len);
            (Cut::equal(sides.output.span.len), sides.output.span)
        }
    };
    let algorithm =
        match (sides.gathers(), counts.is_none() && choice::suits_bundles(b, team, own.len)) {
            (true, true) => tree::gather,
            (true, false) => direct::gather,
            (false, true) => tree::scatter,
            (false, false) => direct::scatter,
        };
    let whole = (team.me == root).then_some(cut.whole);
    cut.with_blocks(|blocks| algorithm(b, (team, root), blocks, (own, whole)));
    Ok(if counts.is_none() { own.len } else { 0 })
}

/// Allgather and reduce-scatter. Returns the length of a block if they are equal, and else of all.
fn shared_blocks(
    b: &mut Builder<'_>,
    member: Member<'_>,
    sides: Sides<'_>,
    offsets: &mut Vec<usize>,
) -> Result<usize> {
    let (team, (cut, own)) = (member.everyone(), sides.cut_whole(member, offsets)?);
    Ok(cut.with_blocks(|blocks| {
        if sides.gathers() {
            b.copy(own, blocks.one(cut.whole, team.me));
            choice::allgather(b, team, blocks, cut.whole);
        } else {
            hierarchy::reduce_scatter(b, member, blocks, cut.whole, own);
        }
        if sides.order.counts().is_none() { own.len } else { blocks.len(0..team.size) }
    }))
}

/// Returns the length of a block, if they are equal.
fn alltoall(
    b: &mut Builder<'_>,
    member: Member<'_>,
    sides: Sides<'_>,
    offsets: &mut [Vec<usize>; 2],
) -> Result<usize> {
    let team = member.everyone();
    let [sent, received] = sides.cut_both(team.size, offsets)?;
    if sides.order.counts().is_none() {
        choice::alltoall(b, team, sent.whole, received.whole);
        return Ok(sent.block(0).len);
    }
    direct::check_own(b, [&sent, &received].map(|cut| cut.block(team.me).len))?;
    sent.with_blocks(|from| {
        received
            .with_blocks(|to| direct::alltoall(b, team, (from, sent.whole), (to, received.whole)))
    });
    Ok(0)
}
