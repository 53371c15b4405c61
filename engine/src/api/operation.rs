//! Collectives that do not block, as the program holds them.

use std::fmt;

use super::completing::{self, At, Named, Sealed};
use super::core::Core;
use super::group::Group;
use super::planned::{Planned, Run};
use crate::error::Result;
use crate::memory::Erased;
use crate::protocol::collective::{Lengths, Order};
use crate::reduction::Plain;

/// A collective that owns its vectors, and can be started any number of times.
///
/// It runs from a start until a [`wait`](Operation::wait) has seen it end. Meanwhile the engine has
/// the vectors, and they look empty. It goes on while the core's thread does other things, except
/// for the steps that apply a [`CustomOp`](crate::CustomOp). Dropping it lets it finish. Until
/// then, it keeps this rank in its group.
///
/// ```
/// use spinwire::{Config, Op};
///
/// spinwire::run(Config::default().cores(2), |core| {
///     let mut sum = core.world().allreduce(Op::Sum).prepare(core, vec![0.0], vec![0.0]);
///     for step in [1.0, 2.0] {
///         sum.input_mut()[0] = step;
///         sum.start(core)?;
///         assert_eq!(sum.wait(core)?, [2.0 * step]);
///     }
///     Ok::<_, spinwire::Error>(())
/// })?;
/// # Ok::<(), spinwire::Error>(())
/// ```
#[must_use = "an operation holds its vectors and its result"]
pub struct Operation<T> {
    run: Run,
    /// `None` if it is in place.
    input: Option<Vec<T>>,
    output: Vec<T>,
}

impl<T: Plain> Operation<T> {
    pub(super) fn prepare(
        core: &mut Core,
        group: &Group,
        order: &Order<'_>,
        input: Option<Vec<T>>,
        output: Vec<T>,
    ) -> Self {
        let lengths =
            Lengths { input: input.as_deref().map(size_of_val), output: size_of_val(&*output) };
        Operation {
            run: Run::new(Planned::new(core.worker_cell(), group, order, lengths)),
            input,
            output,
        }
    }

    pub(super) fn started(mut self, core: &mut Core) -> Self {
        if let Err(error) = self.start(core) {
            self.run.defer(error);
        }
        self
    }

    /// Makes this the group's next collective, and returns at once.
    ///
    /// It fails if the operation is running, or if its arguments were invalid, which revokes the
    /// group. Any other error comes from [`Operation::wait`].
    pub fn start(&mut self, core: &mut Core) -> Result<()> {
        self.run.start(core, || {
            let input = self.input.as_mut().map(std::mem::take).unwrap_or_default();
            [input, std::mem::take(&mut self.output)].map(Erased::new)
        })
    }

    /// Whether [`Operation::wait`] would return at once. If not, this polls once and looks again.
    pub fn test(&self, core: &mut Core) -> bool {
        completing::test(core, self)
    }

    /// Waits for the run to end, and returns the output. After that it gives the same answer until
    /// the next start.
    ///
    /// If a deadline passes first, the operation goes on, and can be waited for again. To end it
    /// instead, [revoke](Group::revoke) the group.
    pub fn wait(&mut self, core: &mut Core) -> Result<&mut [T]> {
        self.run.wait(core, |[input, output]| {
            self.input.iter_mut().for_each(|vector| *vector = input.take().unwrap_or_default());
            self.output = output.take().unwrap_or_default();
        })?;
        Ok(&mut self.output)
    }

    /// The input of the next run. In place, that is the output of the last.
    pub fn input_mut(&mut self) -> &mut [T] {
        self.input.as_mut().unwrap_or(&mut self.output)
    }

    /// The output of the last run.
    pub fn output(&self) -> &[T] {
        &self.output
    }

    /// The input and the output. In place, the first is empty.
    pub fn into_vectors(self) -> (Vec<T>, Vec<T>) {
        (self.input.unwrap_or_default(), self.output)
    }
}

impl<T: Plain> Sealed for Operation<T> {
    #[inline]
    fn named(&self, at: At<'_>) -> Named {
        self.run.named(at)
    }

    fn conclude(&mut self, core: &mut Core) -> Result<()> {
        self.wait(core).map(drop)
    }
}

impl<T> fmt::Debug for Operation<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation")
            .field("is_running", &self.run.is_running())
            .finish_non_exhaustive()
    }
}
