//! One call of each collective, and the result that it should have. Rank 0 is the root.

use std::fmt::Debug;

use spinwire::{Collective, Core, Element, Group, Op, Operation, Rank};

use super::contents;
use crate::Error;
use crate::measuring::timing::Phase;
use crate::plan::{Form, Kind, Plan};

/// What the buffers hold.
pub(crate) trait Sample: Element + PartialEq + Debug + From<u8> {
    fn from_hash(hash: u64) -> Self;
    fn total(values: impl Iterator<Item = Self>) -> Self;
}

impl Sample for u8 {
    fn from_hash(hash: u64) -> u8 {
        (hash >> 56) as u8
    }

    fn total(values: impl Iterator<Item = u8>) -> u8 {
        values.fold(0, u8::wrapping_add)
    }
}

impl Sample for f64 {
    /// Whole numbers so small that sums of them are exact in any order.
    fn from_hash(hash: u64) -> f64 {
        (hash >> 40) as f64
    }

    fn total(values: impl Iterator<Item = f64>) -> f64 {
        values.sum()
    }
}

/// One rank's side of a collective, at one size.
pub(crate) struct Calls<'a, T> {
    group: &'a Group,
    kind: Kind,
    /// `None` for the barrier.
    collective: Option<Collective<'a, T>>,
    form: Form,
    /// The elements in a block.
    count: usize,
    /// Without an input, the call is in place.
    input: Option<Vec<T>>,
    output: Vec<T>,
    prepared: Option<Operation<T>>,
    prepared_barrier: Option<Operation<u8>>,
    /// The calls so far, when validating.
    number: Option<u64>,
}

impl<'a, T: Sample> Calls<'a, T> {
    /// The counts are equal.
    pub fn new(
        core: &mut Core,
        plan: &Plan,
        (group, kind): (&'a Group, Kind),
        counts: &'a [usize],
    ) -> Result<Self, Error> {
        let (root, ranks) = (Rank(0), counts.len());
        let at_root = |blocks| if group.index() == 0 { blocks } else { 0 };
        let (collective, blocks) = match kind {
            Kind::Barrier => (None, [0, 0]),
            Kind::Broadcast => (Some(group.broadcast(root)), [0, 1]),
            Kind::Reduce => (Some(group.reduce(Op::Sum, root)), [1, at_root(1)]),
            Kind::Allreduce => (Some(group.allreduce(Op::Sum)), [1, 1]),
            Kind::Gather => (Some(group.gather(root)), [1, at_root(ranks)]),
            Kind::Gatherv => (Some(group.gatherv(root, counts)), [1, at_root(ranks)]),
            Kind::Scatter => (Some(group.scatter(root)), [at_root(ranks), 1]),
            Kind::Scatterv => (Some(group.scatterv(root, counts)), [at_root(ranks), 1]),
            Kind::Allgather => (Some(group.allgather()), [1, ranks]),
            Kind::Allgatherv => (Some(group.allgatherv(counts)), [1, ranks]),
            Kind::Alltoall => (Some(group.alltoall()), [ranks, ranks]),
            Kind::Alltoallv => (Some(group.alltoallv(counts, counts)), [ranks, ranks]),
            Kind::ReduceScatter => (Some(group.reduce_scatter(Op::Sum)), [ranks, 1]),
            Kind::ReduceScatterv => (Some(group.reduce_scatterv(Op::Sum, counts)), [ranks, 1]),
            Kind::Scan => (Some(group.scan(Op::Sum)), [1, 1]),
            Kind::ExclusiveScan => (Some(group.exclusive_scan(Op::Sum)), [1, 1]),
        };
        let [input, output] = blocks.map(|blocks| vector(counts[0].saturating_mul(blocks)));
        let mut calls = Calls {
            group,
            kind,
            collective,
            form: plan.form,
            count: counts[0],
            input: Some(input?).filter(|_| kind != Kind::Broadcast),
            output: output?,
            prepared: None,
            prepared_barrier: None,
            number: plan.validate.then_some(0),
        };
        if plan.form == Form::Prepared {
            calls.prepared = collective.map(|collective| calls.prepare(core, collective));
            calls.prepared_barrier = Some(group.barrier().prepare(core));
        }
        Ok(calls)
    }

    fn prepare(&mut self, core: &mut Core, collective: Collective<'_, T>) -> Operation<T> {
        let output = std::mem::take(&mut self.output);
        match &mut self.input {
            Some(input) => collective.prepare(core, std::mem::take(input), output),
            None => collective.prepare_in_place(core, output),
        }
    }

    fn input(&mut self) -> &mut [T] {
        match &mut self.prepared {
            Some(prepared) => prepared.input_mut(),
            None => self.input.as_mut().unwrap_or(&mut self.output),
        }
    }

    fn output(&self) -> &[T] {
        self.prepared.as_ref().map_or(&self.output, Operation::output)
    }

    #[inline]
    pub fn step(&mut self, core: &mut Core, phase: Phase) -> Result<(), Error> {
        match phase {
            Phase::Write => {
                contents::write(self.input());
                // No rank's time includes another's touching.
                core.barrier()?;
            }
            Phase::Timed => self.call(core)?,
            Phase::Read => contents::read(self.output()),
        }
        Ok(())
    }

    #[inline]
    fn call(&mut self, core: &mut Core) -> Result<(), Error> {
        let Some(number) = self.number else { return Ok(self.call_unchecked(core)?) };
        self.number = Some(number + 1);
        let own = self.group.index();
        self.input()
            .iter_mut()
            .enumerate()
            .for_each(|(at, element)| *element = value(number, own, at));
        self.call_unchecked(core)?;
        self.check(number, self.output())
    }

    #[inline]
    fn call_unchecked(&mut self, core: &mut Core) -> spinwire::Result<()> {
        let Some(collective) = self.collective else {
            return match (self.form, &mut self.prepared_barrier) {
                (Form::Blocking, _) => self.group.barrier().run(core),
                (_, Some(prepared)) => {
                    prepared.start(core).and_then(|()| prepared.wait(core).map(drop))
                }
                (_, None) => self.group.barrier().start(core).wait(core).map(drop),
            };
        };
        match (self.form, &mut self.prepared, &self.input) {
            (Form::Blocking, _, Some(input)) => collective.run(core, input, &mut self.output),
            (Form::Blocking, _, None) => collective.run_in_place(core, &mut self.output),
            (_, Some(prepared), _) => {
                prepared.start(core).and_then(|()| prepared.wait(core).map(drop))
            }
            (_, None, _) => {
                let mut operation = self.prepare(core, collective);
                operation.start(core)?;
                operation.wait(core)?;
                let (input, output) = operation.into_vectors();
                (self.input, self.output) = (self.input.is_some().then_some(input), output);
                Ok(())
            }
        }
    }

    fn check(&self, number: u64, output: &[T]) -> Result<(), Error> {
        use Kind::*;
        let (own, ranks, count) = (self.group.index(), self.group.size(), self.count);
        let sum =
            |ranks: usize, at: usize| T::total((0..ranks).map(|rank| value(number, rank, at)));
        let expected = |at: usize| match self.kind {
            Barrier | Broadcast => value(number, 0, at),
            Reduce | Allreduce => sum(ranks, at),
            Gather | Gatherv | Allgather | Allgatherv => value(number, at / count, at % count),
            Scatter | Scatterv => value(number, 0, own * count + at),
            Alltoall | Alltoallv => value(number, at / count, own * count + at % count),
            ReduceScatter | ReduceScatterv => sum(ranks, own * count + at),
            Scan => sum(own + 1, at),
            ExclusiveScan if own == 0 => T::from(1),
            ExclusiveScan => sum(own, at),
        };
        let Some(at) = (0..output.len()).find(|&at| output[at] != expected(at)) else {
            return Ok(());
        };
        let (got, wanted) = (output[at], expected(at));
        Err(Error::Difference(format!(
            "in call {number}, element {at} on rank {own} is {got:?}, and not {wanted:?}"
        )))
    }
}

/// Differs from call to call, from rank to rank and from place to place.
fn value<T: Sample>(number: u64, rank: usize, at: usize) -> T {
    let stir =
        |hash: u64, word: u64| (hash.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    T::from_hash([number, rank as u64, at as u64].into_iter().fold(1, stir))
}

/// Written all over, so that its pages are faulted in before the clock starts.
pub(super) fn vector<T: Clone + From<u8>>(len: usize) -> Result<Vec<T>, Error> {
    let mut vector = Vec::new();
    let bytes = len.saturating_mul(size_of::<T>());
    let too_large = |_| Error::Unsuitable(format!("cannot allocate a buffer of {bytes} bytes"));
    vector.try_reserve_exact(len).map_err(too_large)?;
    vector.resize(len, T::from(1));
    Ok(vector)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::Test;

    #[test]
    fn a_wrong_or_stale_result_is_found() {
        let mut core = Core::open(spinwire::Config::default()).unwrap();
        let (world, kind) = (core.world(), Kind::Allreduce);
        let plan = Plan { validate: true, ..Plan::new(Test::Collective(kind)) };
        let mut calls = Calls::<f64>::new(&mut core, &plan, (&world, kind), &[9]).unwrap();
        calls.call(&mut core).unwrap();
        assert!(calls.check(1, &calls.output).is_err());
        calls.output[8] += 1.0;
        assert!(
            calls.check(0, &calls.output).unwrap_err().to_string().contains("element 8 on rank 0")
        );
    }
}
