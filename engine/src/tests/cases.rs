//! Random collectives, each with the result that a plain sequential loop gives.

use std::any::Any;

use zerocopy::IntoBytes;

use crate::protocol::collective::{Irregular, Kind, Order};
use crate::reduction::{Form, Method};
use crate::{Collective, CustomOp, Element, Group, Located, Op, Operator, Rank, bf16, f16};

/// Those that carry data, and the barrier.
const KINDS: [Kind; 11] = [
    Kind::Barrier,
    Kind::Broadcast,
    Kind::Reduce,
    Kind::Allreduce,
    Kind::Gather,
    Kind::Scatter,
    Kind::Allgather,
    Kind::Alltoall,
    Kind::ReduceScatter,
    Kind::Scan,
    Kind::ExclusiveScan,
];

/// One rank's side of a case.
pub(super) struct Part<T> {
    /// `None` in place.
    pub input: Option<Vec<T>>,
    pub output: Vec<T>,
    expected: Vec<T>,
    counts: [Vec<usize>; 2],
    /// Those of the input, and of the output.
    displacements: [Option<Vec<usize>>; 2],
}

impl<T: Element> Part<T> {
    /// Perhaps moves its blocks apart and out of order, and makes its output longer than is needed.
    fn scramble(
        mut self,
        (kind, varies): (Kind, bool),
        is_root: bool,
        filler: T,
        random: &mut fastrand::Rng,
    ) -> Self {
        use Kind::*;
        let is_in_place = self.input.is_none();
        let has_blocks = [
            matches!((kind, is_root, is_in_place), (Scatter, true, _) | (Alltoall, _, false)),
            matches!(
                (kind, is_root, is_in_place),
                (Gather, true, _) | (Allgather, ..) | (Alltoall, _, false)
            ),
        ];
        for side in (0..2).filter(|&side| varies && has_blocks[side]) {
            if random.bool() {
                continue;
            }
            let counts = &self.counts[if kind == Alltoall { side } else { 0 }];
            let (mut order, mut starts, mut end) =
                (Vec::from_iter(0..counts.len()), counts.clone(), 0);
            random.shuffle(&mut order);
            for block in order {
                starts[block] = end + random.usize(..3);
                end = starts[block] + counts[block];
            }
            let spread = |packed: &mut Vec<T>| {
                let mut rest = std::mem::replace(packed, vec![filler; end]).into_iter();
                for (&start, &count) in starts.iter().zip(counts) {
                    packed[start..start + count].fill_with(|| rest.next().unwrap());
                }
            };
            match self.input.as_mut().filter(|_| side == 0) {
                Some(input) => spread(input),
                None => [&mut self.output, &mut self.expected].into_iter().for_each(spread),
            }
            self.displacements[side] = Some(starts);
        }
        let gives_count =
            !is_root && (kind == Broadcast || (kind == Scatter && self.counts[0].is_empty()));
        let spare = if is_in_place || gives_count { 0 } else { random.usize(..3) };
        for output in [&mut self.output, &mut self.expected] {
            output.extend(std::iter::repeat_n(filler, spare));
        }
        self
    }
}

pub(super) struct Case<T> {
    pub kind: Kind,
    root: usize,
    varies: bool,
    op: Result<Op, CustomOp<T>>,
    pub parts: Vec<Part<T>>,
}

/// Something to do with a case of any type.
pub(super) trait Visitor {
    fn visit<T: Element + Any>(&mut self, case: Case<T>);
}

/// Makes a case for `size` ranks, with buffers of up to about `most` elements.
pub(super) fn random(
    random: &mut fastrand::Rng,
    size: usize,
    most: usize,
    visitor: &mut impl Visitor,
) {
    let shape = (size, most);
    // Floats are small whole numbers, so that the order of operands does not matter.
    let small = |random: &mut fastrand::Rng| f32::from(random.i8(-3..4) | 1);
    match random.u8(..9) {
        0 => visitor.visit(Case::new(random, shape, |r| r.u8(..), Ok(Op::BitXor), |a, b| a ^ b)),
        1 => visitor.visit(Case::new(random, shape, |r| r.i32(..), Ok(Op::Min), i32::min)),
        2 => visitor.visit(Case::new(
            random,
            shape,
            |r| r.u128(..) | 1,
            Ok(Op::Product),
            u128::wrapping_mul,
        )),
        3 => visitor.visit(Case::new(
            random,
            shape,
            |r| f64::from(small(r)),
            Ok(Op::Sum),
            |a, b| a + b,
        )),
        4 => visitor.visit(Case::new(
            random,
            shape,
            |r| f16::from_f32(small(r)),
            Ok(Op::Sum),
            |a, b| a + b,
        )),
        5 => visitor.visit(Case::new(
            random,
            shape,
            |r| [bf16::from_f32(r.f32()); 3],
            Ok(Op::Max),
            |a, b| [a[0].max(b[0]); 3],
        )),
        6 => {
            let value = |r: &mut fastrand::Rng| Located::new(r.i16(..).rem_euclid(9), r.u64(..99));
            let best =
                |a, b| std::cmp::min_by_key(a, b, |one: &Located<i16>| (-one.value(), one.index()));
            visitor.visit(Case::new(random, shape, value, Ok(Op::Max), best));
        }
        _ => {
            // The composition of affine maps does not commute.
            let then = |f: [u32; 2], g: [u32; 2]| {
                [g[0].wrapping_mul(f[0]), g[0].wrapping_mul(f[1]).wrapping_add(g[1])]
            };
            let value = |r: &mut fastrand::Rng| [r.u32(..) | 1, r.u32(..)];
            visitor.visit(Case::new(random, shape, value, Err(CustomOp::new("then", then)), then));
        }
    }
}

impl<T: Element> Case<T> {
    fn new(
        random: &mut fastrand::Rng,
        (size, most): (usize, usize),
        value: impl Fn(&mut fastrand::Rng) -> T,
        op: Result<Op, CustomOp<T>>,
        combine: impl Fn(T, T) -> T,
    ) -> Case<T> {
        use Kind::*;
        let (kind, root) = (KINDS[random.usize(..KINDS.len())], random.usize(..size));
        let has_blocks = matches!(kind, Gather | Scatter | Allgather | Alltoall | ReduceScatter);
        let varies = has_blocks && random.bool();
        let most = if has_blocks { most / size + 1 } else { most };
        let most =
            if kind == Barrier { 0 } else { [0, 1, most / 30 + 2, most, most][random.usize(..5)] };
        let equal = random.usize(most / 2..=most);
        let mut count =
            || if varies { random.usize(..=most) * random.usize(..4).min(1) } else { equal };
        let shares: Vec<usize> = (0..size).map(|_| count()).collect();
        let mut row = |_| {
            if kind == Alltoall { (0..size).map(|_| count()).collect() } else { shares.clone() }
        };
        let counts: Vec<Vec<usize>> = (0..size).map(&mut row).collect();

        let mut values = |len| (0..len).map(|_| value(random)).collect::<Vec<T>>();
        let len = |rank: usize| match kind {
            Gather | Allgather => shares[rank],
            Scatter | Alltoall | ReduceScatter => counts[rank].iter().sum(),
            _ => equal,
        };
        let inputs: Vec<Vec<T>> = (0..size).map(|rank| values(len(rank))).collect();
        let range = |from: usize, to: usize| {
            let start = counts[from][..to].iter().sum();
            start..start + counts[from][to]
        };
        let fold = |ranks: usize| {
            let pair =
                |a: Vec<T>, b: Vec<T>| a.into_iter().zip(b).map(|(a, b)| combine(a, b)).collect();
            inputs[..ranks].iter().cloned().reduce(pair)
        };
        let all = matches!(kind, Reduce | Allreduce | ReduceScatter).then(|| fold(size)).flatten();
        // `None` if the rank gets nothing.
        let result = |rank: usize| match kind {
            Reduce | Gather if rank != root => None,
            Broadcast => Some(inputs[root].clone()),
            Gather | Allgather => Some(inputs.concat()),
            Scatter => Some(inputs[root][range(root, rank)].to_vec()),
            Alltoall => {
                Some((0..size).flat_map(|from| inputs[from][range(from, rank)].to_vec()).collect())
            }
            ReduceScatter => all.as_ref().map(|all| all[range(0, rank)].to_vec()),
            Scan => fold(rank + 1),
            ExclusiveScan => fold(rank),
            _ => all.clone(),
        };

        let mut coin = fastrand::Rng::with_seed(equal as u64 + root as u64);
        let part = |rank: usize| {
            let (input, result) = (inputs[rank].clone(), result(rank));
            let junk = values(result.as_ref().map_or(input.len(), Vec::len));
            let mut counts = [counts[rank].clone(), counts.iter().map(|row| row[rank]).collect()];
            if matches!(kind, Gather | Scatter) && rank != root && (!varies || coin.bool()) {
                counts[0].clear();
            }
            if kind != Barrier && (coin.bool() || (kind == Alltoall && input.len() != junk.len())) {
                let expected = result.unwrap_or(junk.clone());
                return Part {
                    input: Some(input),
                    output: junk,
                    expected,
                    counts,
                    displacements: [None, None],
                };
            }
            let with_own = |mut whole: Vec<T>, own: &[T]| {
                whole[range(0, rank)].copy_from_slice(own);
                whole
            };
            let (output, expected) = match (kind, result) {
                (_, None) => (input.clone(), input),
                (Scatter, _) if rank == root => (input.clone(), input),
                (Scatter, Some(result)) => (junk, result),
                (Gather | Allgather, Some(result)) => (with_own(junk, &input), result),
                (ReduceScatter, Some(result)) => (input.clone(), with_own(input, &result)),
                (_, Some(result)) => (input, result),
            };
            Part { input: None, output, expected, counts, displacements: [None, None] }
        };
        let (parts, filler) = (Vec::from_iter((0..size).map(part)), value(random));
        let scramble = |(rank, part): (usize, Part<T>)| {
            part.scramble((kind, varies), rank == root, filler, random)
        };
        Case {
            kind,
            root,
            varies,
            op,
            parts: parts.into_iter().enumerate().map(scramble).collect(),
        }
    }

    #[track_caller]
    pub fn check(&self, rank: usize, output: &[u8]) {
        let (Case { kind, root, varies, .. }, part) = (self, &self.parts[rank]);
        assert!(
            output == part.expected.as_bytes(),
            "{kind:?} of {} {}, at rank {rank} of {}, root {root}, varies: {varies}, in place: {}",
            part.output.len(),
            std::any::type_name::<T>(),
            self.parts.len(),
            part.input.is_none(),
        );
    }

    /// For the step functions.
    pub fn order(&self, rank: usize, members: &[Rank]) -> Order<'_> {
        use Kind::*;
        let [first, second] = &self.parts[rank].counts;
        let method = match (self.kind, &self.op) {
            (Barrier | Broadcast | Gather | Scatter | Allgather | Alltoall, _) => Method::None,
            (_, Ok(op)) => method::<T>(*op),
            (_, Err(custom)) => method(custom),
        };
        let has_root = matches!(self.kind, Broadcast | Reduce | Gather | Scatter);
        let root = members[self.root].0 * u32::from(has_root);
        let displacements = self.parts[rank].displacements.each_ref().map(Option::as_deref);
        let irregular =
            Irregular { counts: Some([first, second]), displacements, ..Irregular::default() };
        Order {
            root,
            method,
            irregular: self.varies.then_some(irregular),
            ..Order::new(self.kind, Form::of::<T>())
        }
    }

    /// Through the public API. `None` for a barrier.
    pub fn describe<'a>(&'a self, group: &'a Group) -> Option<Collective<'a, T>> {
        let collective = match &self.op {
            Ok(op) => self.describe_with(group, *op),
            Err(custom) => self.describe_with(group, custom),
        }?;
        let [input, output] = &self.parts[group.index()].displacements;
        let collective = input.as_ref().map_or(collective, |at| collective.input_displacements(at));
        Some(output.as_ref().map_or(collective, |at| collective.output_displacements(at)))
    }

    fn describe_with<'a>(
        &'a self,
        group: &'a Group,
        op: impl Operator<'a, T>,
    ) -> Option<Collective<'a, T>> {
        let ([counts, received], root) =
            (&self.parts[group.index()].counts, group.members()[self.root]);
        Some(match (self.kind, self.varies) {
            (Kind::Broadcast, _) => group.broadcast(root),
            (Kind::Reduce, _) => group.reduce(op, root),
            (Kind::Allreduce, _) => group.allreduce(op),
            (Kind::Gather, false) => group.gather(root),
            (Kind::Gather, true) => group.gatherv(root, counts),
            (Kind::Scatter, false) => group.scatter(root),
            (Kind::Scatter, true) => group.scatterv(root, counts),
            (Kind::Allgather, false) => group.allgather(),
            (Kind::Allgather, true) => group.allgatherv(counts),
            (Kind::Alltoall, false) => group.alltoall(),
            (Kind::Alltoall, true) => group.alltoallv(counts, received),
            (Kind::ReduceScatter, false) => group.reduce_scatter(op),
            (Kind::ReduceScatter, true) => group.reduce_scatterv(op, counts),
            (Kind::Scan, _) => group.scan(op),
            (Kind::ExclusiveScan, _) => group.exclusive_scan(op),
            _ => return None,
        })
    }
}

pub(super) fn method<'a, T>(op: impl Operator<'a, T>) -> Method<'a> {
    op.method()
}
