//! A collective as Python describes it.

use pyo3::prelude::*;
use spinwire::{Collective, Group, Op, Rank, lowlevel};

use crate::element::Element;
use crate::error::invalid;
use crate::memory::Memory;
use crate::requests::Buffers;

/// In the order of the constants in `spinwire/groups.py`.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Barrier,
    Broadcast,
    Reduce,
    Allreduce,
    Scan,
    ExclusiveScan,
    ReduceScatter,
    Gather,
    Scatter,
    Allgather,
    Alltoall,
}

const KINDS: [Kind; 11] = {
    use Kind::*;
    [
        Barrier,
        Broadcast,
        Reduce,
        Allreduce,
        Scan,
        ExclusiveScan,
        ReduceScatter,
        Gather,
        Scatter,
        Allgather,
        Alltoall,
    ]
};

pub const BROADCAST: usize = Kind::Broadcast as usize;

/// What is sent to each member and received from each. A collective with one list has it first.
pub type Counts = Option<(Vec<usize>, Vec<usize>)>;

#[derive(PartialEq)]
pub struct Description {
    /// The group's place in its table.
    pub group: usize,
    pub is_in_place: bool,
    kind: Kind,
    element: Element,
    op: Op,
    root: Rank,
    counts: Counts,
}

/// The input and the output, and whether the collective is in place. That is for one object as both.
/// A broadcast's root `keeps` its data, which may so be read-only.
pub fn buffers(
    input: &Bound<'_, PyAny>,
    output: &Bound<'_, PyAny>,
    keeps: bool,
) -> PyResult<(Buffers, bool)> {
    let memory = |it: &Bound<'_, PyAny>, is_written| {
        (!it.is_none()).then(|| Memory::of(it, is_written)).transpose()
    };
    if input.is(output) {
        let data = match memory(output, true) {
            Err(_) if keeps => Some(Memory::of(output, false)?.copied()?),
            data => data?,
        };
        return Ok(([None, data], true));
    }
    match (memory(input, false)?, memory(output, true)?) {
        (Some(from), Some(to)) if from.element != to.element => {
            Err(invalid(input.py(), "the input and the output have different types of element"))
        }
        (Some(from), Some(to)) => Ok(([Some(from.apart_from(&to)?), Some(to)], false)),
        (from, to) => Ok(([from, to], false)),
    }
}

impl Description {
    pub fn new(
        py: Python<'_>,
        (group, kind, op): (usize, usize, Option<&str>),
        (root, counts): (Rank, Counts),
        (buffers, is_in_place): (&Buffers, bool),
    ) -> PyResult<Description> {
        let element = buffers.iter().flatten().next().map_or(Element::BYTE, |it| it.element);
        let op =
            op.map_or(Ok(Op::Sum), |op| element.operation(op)).map_err(|why| invalid(py, why))?;
        let kind = *KINDS.get(kind).ok_or_else(|| invalid(py, "there is no such collective"))?;
        Ok(Description { group, is_in_place, kind, element, op, root, counts })
    }

    pub fn on<'a>(&'a self, group: &'a Group) -> Collective<'a, u8> {
        let Description { op, root, .. } = *self;
        self.element.to_type().apply_to(match (self.kind, &self.counts) {
            (Kind::Barrier, _) => return lowlevel::barrier(group),
            (Kind::Broadcast, _) => group.broadcast(root),
            (Kind::Reduce, _) => group.reduce(op, root),
            (Kind::Allreduce, _) => group.allreduce(op),
            (Kind::Scan, _) => group.scan(op),
            (Kind::ExclusiveScan, _) => group.exclusive_scan(op),
            (Kind::ReduceScatter, None) => group.reduce_scatter(op),
            (Kind::ReduceScatter, Some((counts, _))) => group.reduce_scatterv(op, counts),
            (Kind::Gather, None) => group.gather(root),
            (Kind::Gather, Some((counts, _))) => group.gatherv(root, counts),
            (Kind::Scatter, None) => group.scatter(root),
            (Kind::Scatter, Some((counts, _))) => group.scatterv(root, counts),
            (Kind::Allgather, None) => group.allgather(),
            (Kind::Allgather, Some((counts, _))) => group.allgatherv(counts),
            (Kind::Alltoall, None) => group.alltoall(),
            (Kind::Alltoall, Some((sent, received))) => group.alltoallv(sent, received),
        })
    }
}
