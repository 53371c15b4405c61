//! Bruck's algorithms, which move short blocks in logarithmically many rounds for any team size.
//! Both work on a copy that is rotated to start at the member's own block.

use super::builder::{Blocks, Builder};
use super::team::Team;
use crate::protocol::collective::buffers::Span;

/// Each member's block is in its place already.
pub(super) fn allgather(b: &mut Builder<'_>, team: Team<'_>, blocks: Blocks<'_>, whole: Span) {
    let (Team { me, size, .. }, rotated) = (team, b.scratch(blocks.len(0..team.size)));
    let edge = |count: usize| {
        blocks.len(me..size.min(me + count)) + blocks.len(0..(me + count).saturating_sub(size))
    };
    b.copy(blocks.one(whole, me), rotated.part(0..edge(1)));
    for distance in team.distances() {
        let count = distance.min(size - distance);
        b.send(team, team.before(distance), rotated.part(0..edge(count)));
        b.receive(team, team.after(distance), rotated.part(edge(distance)..edge(distance + count)));
        b.wait();
    }
    if blocks.start.is_some() {
        for distance in 1..size {
            let block = rotated.part(edge(distance)..edge(distance + 1));
            b.copy(block, blocks.one(whole, team.after(distance)));
        }
    } else {
        b.copy(rotated.part(edge(1)..edge(size - me)), blocks.run(whole, me + 1..size));
        b.copy(rotated.part(edge(size - me)..rotated.len), blocks.run(whole, 0..me));
    }
}

/// A block travels in those rounds whose bits make up its distance.
pub(super) fn alltoall(b: &mut Builder<'_>, team: Team<'_>, input: Span, output: Span) {
    let (Team { me, size, .. }, len) = (team, input.len / team.size);
    let run = |span: Span, start: usize, end: usize| span.part(start * len..end * len);
    let rotated = b.scratch(input.len);
    let [outgoing, incoming] = [(); 2].map(|()| b.scratch(size.div_ceil(2) * len));
    b.copy(run(input, me, size), run(rotated, 0, size - me));
    b.copy(run(input, 0, me), run(rotated, size - me, size));
    for distance in team.distances() {
        // Each run of travelling blocks, and its place among them all.
        let runs = (distance..size).step_by(2 * distance).map(|start| {
            let (packed, count) = ((start - distance) / 2, distance.min(size - start));
            (run(rotated, start, start + count), packed * len..(packed + count) * len)
        });
        runs.clone().for_each(|(blocks, packed)| b.copy(blocks, outgoing.part(packed)));
        let all = 0..runs.clone().map(|(blocks, _)| blocks.len).sum();
        b.send(team, team.after(distance), outgoing.part(all.clone()));
        b.receive(team, team.before(distance), incoming.part(all));
        runs.for_each(|(blocks, packed)| b.copy(incoming.part(packed), blocks));
    }
    for distance in 0..size {
        let from = team.before(distance);
        b.copy(run(rotated, distance, distance + 1), run(output, from, from + 1));
    }
}
