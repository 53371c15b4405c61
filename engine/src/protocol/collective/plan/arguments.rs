//! Checks a collective's arguments against each other, and hands its buffers to an algorithm.

use super::builder::{Blocks, Builder};
use super::{Member, choice, direct, doubling, hierarchy, tree};
use crate::error::{Error, Result};
use crate::names::Rank;
use crate::protocol::collective::args::{Kind, Lengths, Order, fingerprint};
use crate::protocol::collective::buffers::{Area, Span};
use crate::reduction::Method;
use crate::wire::collective::CollectiveArgs;

fn require(holds: bool, reason: &'static str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::InvalidArgument { reason }) }
}

/// A collective's buffers, which in place are the same, and its root's number in the group.
#[derive(Clone, Copy)]
struct Spans {
    input: Span,
    output: Span,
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
    let width = u16::try_from(b.unit).unwrap_or(0);
    require(width > 0, "an element must have at least one byte, and less than 64 KiB")?;
    let output = Span { area: Area::Output, start: 0, len: lengths.output };
    let input = lengths.input.map_or(output, |len| Span { area: Area::Input, start: 0, len });
    let has_root =
        matches!(order.kind, Kind::Broadcast | Kind::Reduce | Kind::Gather | Kind::Scatter);
    let root = if has_root { member.layout.find(Rank(order.root)) } else { Some(0) };
    let reason = "the root is not a member of the group; it goes by its rank in the job";
    let spans = Spans { input, output, root: root.ok_or(Error::InvalidArgument { reason })? };
    let mut shape = order.shape();
    let bytes = match order.kind {
        // Members are drawn into it by its frames, so it must spread from any one of them.
        Kind::Close => {
            doubling::barrier(b, member.everyone());
            0
        }
        Kind::Barrier | Kind::Subgroup => {
            hierarchy::barrier(b, member);
            0
        }
        Kind::Gather | Kind::Scatter => rooted_blocks(b, member, order, spans, &mut offsets[0])?,
        Kind::Allgather | Kind::Split | Kind::ReduceScatter => {
            if let Some([counts, _]) = order.counts {
                shape |= u64::from(fingerprint(counts.iter().map(|&count| count as u64)));
            }
            shared_blocks(b, member, order, spans, &mut offsets[0])?
        }
        Kind::Alltoall => alltoall(b, member, order, spans, offsets)?,
        _ => vectors(b, member, order, spans)?,
    };
    let name = if let Method::Custom(_, name) = order.method { name } else { 0 };
    Ok(CollectiveArgs { count: (bytes / b.unit) as u64, shape, width, name })
}

/// The collectives whose input and output have one length. Returns that.
fn vectors(
    b: &mut Builder<'_>,
    member: Member<'_>,
    order: &Order<'_>,
    spans: Spans,
) -> Result<usize> {
    let Spans { input, output, root } = spans;
    let has_both = match order.kind {
        Kind::Broadcast | Kind::Reduce => member.me == root,
        Kind::ExclusiveScan => member.me > 0,
        _ => true,
    };
    require(!has_both || input.len == output.len, "the input and the output differ in length")?;
    match order.kind {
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

/// Where the blocks of a buffer lie.
enum Cut<'a> {
    Equal(usize),
    At(&'a [usize]),
}

impl<'a> Cut<'a> {
    fn new(
        (members, unit): (usize, usize),
        whole: Span,
        counts: Option<&[usize]>,
        offsets: &'a mut Vec<usize>,
    ) -> Result<Cut<'a>> {
        let Some(counts) = counts else {
            let reason =
                "the buffer with a block for each rank does not divide by the group's size";
            require((whole.len / unit).is_multiple_of(members), reason)?;
            return Ok(Cut::Equal(whole.len / members));
        };
        require(counts.len() == members, "there must be one count for each rank of the group")?;
        offsets.clear();
        offsets.push(0);
        for (at, count) in counts.iter().enumerate() {
            offsets.push(offsets[at].saturating_add(count.saturating_mul(unit)));
        }
        require(offsets[members] == whole.len, "the counts do not add up to the buffer's length")?;
        Ok(Cut::At(offsets))
    }

    fn edge(&self, member: usize) -> usize {
        match self {
            Cut::Equal(len) => member * len,
            Cut::At(offsets) => offsets[member],
        }
    }
}

impl Spans {
    /// The buffer with every rank's block, and that with this rank's alone.
    fn whole_and_own(self, kind: Kind) -> (Span, Span) {
        match kind {
            Kind::Scatter | Kind::ReduceScatter => (self.input, self.output),
            _ => (self.output, self.input),
        }
    }
}

/// In place, a rank's own block is where it lies among the others.
fn own_block(blocks: Blocks<'_>, me: usize, (whole, own): (Span, Span)) -> Result<Span> {
    let place = blocks.one(whole, me);
    let reason = "the buffer for this rank's block differs in length from its share of the other";
    require(own == whole || own.len == place.len, reason)?;
    Ok(if own == whole { place } else { own })
}

/// Gather and scatter. Returns the length of a block, if they are equal.
fn rooted_blocks(
    b: &mut Builder<'_>,
    member: Member<'_>,
    order: &Order<'_>,
    spans: Spans,
    offsets: &mut Vec<usize>,
) -> Result<usize> {
    let (team, root, (whole, mut own)) =
        (member.everyone(), spans.root, spans.whole_and_own(order.kind));
    let cut = match team.me == root {
        true => {
            Cut::new((team.size, b.unit), whole, order.counts.map(|[counts, _]| counts), offsets)?
        }
        false => Cut::Equal(own.len),
    };
    let blocks = Blocks { edge: &|member| cut.edge(member) };
    if team.me == root {
        own = own_block(blocks, root, (whole, own))?;
    }
    let algorithm =
        match (order.kind, order.counts.is_none() && choice::suits_bundles(b, team, own.len)) {
            (Kind::Gather, true) => tree::gather,
            (Kind::Gather, false) => direct::gather,
            (_, true) => tree::scatter,
            (_, false) => direct::scatter,
        };
    algorithm(b, (team, root), blocks, (own, (team.me == root).then_some(whole)));
    Ok(if order.counts.is_none() { own.len } else { 0 })
}

/// Allgather and reduce-scatter. Returns the length of a block if they are equal, and else of all.
fn shared_blocks(
    b: &mut Builder<'_>,
    member: Member<'_>,
    order: &Order<'_>,
    spans: Spans,
    offsets: &mut Vec<usize>,
) -> Result<usize> {
    let (team, (whole, own)) = (member.everyone(), spans.whole_and_own(order.kind));
    let cut =
        Cut::new((team.size, b.unit), whole, order.counts.map(|[counts, _]| counts), offsets)?;
    let blocks = Blocks { edge: &|member| cut.edge(member) };
    let own = own_block(blocks, team.me, (whole, own))?;
    if order.kind == Kind::ReduceScatter {
        hierarchy::reduce_scatter(b, member, blocks, whole, own);
    } else {
        b.copy(own, blocks.one(whole, team.me));
        choice::allgather(b, team, blocks, whole);
    }
    Ok(if order.counts.is_none() { own.len } else { whole.len })
}

/// Returns the length of a block, if they are equal.
fn alltoall(
    b: &mut Builder<'_>,
    member: Member<'_>,
    order: &Order<'_>,
    Spans { input, output, .. }: Spans,
    [first, second]: &mut [Vec<usize>; 2],
) -> Result<usize> {
    let team = member.everyone();
    let sent = Cut::new((team.size, b.unit), input, order.counts.map(|counts| counts[0]), first)?;
    let received =
        Cut::new((team.size, b.unit), output, order.counts.map(|counts| counts[1]), second)?;
    let (sent, received) =
        (Blocks { edge: &|at| sent.edge(at) }, Blocks { edge: &|at| received.edge(at) });
    let own = sent.one(input, team.me).len;
    let reason = "a rank must send itself as much as it receives from itself";
    require(own == received.one(output, team.me).len, reason)?;
    if order.counts.is_some() {
        direct::alltoall(b, team, (sent, input), (received, output));
        return Ok(0);
    }
    choice::alltoall(b, team, input, output);
    Ok(own)
}
