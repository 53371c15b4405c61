//! The exchange of an array's ghost cells with all neighbours in a grid.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::rc::Rc;

use zerocopy::IntoBytes;

use super::cartesian::Cartesian;
use super::collecting;
use super::core::Core;
use super::planned::Planned;
use super::worker_cell::WorkerCell;
use crate::error::{Error, Result};
use crate::memory::MAX_AXES;
use crate::protocol::collective::{HaloShape, Irregular, Kind, Lengths, Order};
use crate::reduction::{Form, Plain};

/// A prepared exchange of ghost cells, for any array of one shape. [`Cartesian::halo`] makes it.
///
/// The array has `N` axes, of which the last varies fastest. Along each, some layers at both ends are
/// *ghost cells*, and the rest is the *interior*. A run sends the interior's outer layers to the
/// neighbours, and writes theirs to the ghost cells. Those with no neighbour are left alone, so they
/// can hold boundary values.
///
/// A run is a collective of the grid, and allocates nothing. [`Halo::run`] blocks, and
/// [`Scope::exchange`](crate::Scope::exchange) lets the program work on the interior meanwhile.
///
/// ```
/// use spinwire::Config;
///
/// spinwire::run(Config::default().cores(3), |core| {
///     let ring = core.world().cartesian(core, &[0], &[true])?;
///     let (mut halo, own) = (ring.halo(core, [4], [1])?, ring.index());
///     let mut cells = [9, own, own, 9];
///     halo.run(core, &mut cells)?;
///     assert_eq!(cells, [(own + 2) % 3, own, own, (own + 1) % 3]);
///     Ok::<_, spinwire::Error>(())
/// })?;
/// # Ok::<(), spinwire::Error>(())
/// ```
pub struct Halo<T, const N: usize> {
    pub(super) planned: Planned,
    pub(super) shape: [usize; N],
    widths: [usize; N],
    element: PhantomData<fn(T) -> T>,
}

impl Cartesian {
    /// Prepares the exchange of ghost cells with the two neighbours along each axis. That involves
    /// no other rank, but an error revokes the group.
    ///
    /// `shape` is that of this member's array, with `widths` layers of ghost cells at both ends of
    /// each axis. It has the grid's axes, and may have further ones, up to four in all. Ghost cells
    /// on the array's edges and corners are left alone.
    pub fn halo<T: Plain, const N: usize>(
        &self,
        core: &mut Core,
        shape: [usize; N],
        widths: [usize; N],
    ) -> Result<Halo<T, N>> {
        let planned = plan(self, core, Form::of_plain::<T>(), [&shape, &widths], false)?.0;
        Ok(Halo { planned, shape, widths, element: PhantomData })
    }

    /// Like [`Cartesian::halo`], with the diagonal neighbours too, as a stencil of 9 or 27 points
    /// needs.
    pub fn halo_with_corners<T: Plain, const N: usize>(
        &self,
        core: &mut Core,
        shape: [usize; N],
        widths: [usize; N],
    ) -> Result<Halo<T, N>> {
        let planned = plan(self, core, Form::of_plain::<T>(), [&shape, &widths], true)?.0;
        Ok(Halo { planned, shape, widths, element: PhantomData })
    }
}

/// Also returns the bytes in the array.
pub(super) fn plan(
    grid: &Cartesian,
    core: &Core,
    form: Form,
    [shape, widths]: [&[usize]; 2],
    has_corners: bool,
) -> Result<(Planned, usize)> {
    let planned = check(grid, form, [shape, widths]).and_then(|len| {
        let pad =
            |list: &[usize], rest| std::array::from_fn(|axis| *list.get(axis).unwrap_or(&rest));
        let halo = HaloShape { shape: pad(shape, 1), widths: pad(widths, 0), has_corners };
        let irregular =
            Some(Irregular { grid: Some(&grid.grid), halo: Some(&halo), ..Irregular::default() });
        let order = Order { irregular, ..Order::new(Kind::Halo, form) };
        let face = |axis: usize| len / shape[axis].max(1) * widths[axis];
        let shared = (0..shape.len()).filter(|&axis| grid.neighbours(axis) != [None; 2]);
        let planned =
            Planned::new(core.worker_cell(), grid, &order, Lengths { input: None, output: len })
                .moving(shared.map(face).max().unwrap_or(0).saturating_mul(2));
        planned.task.clone().map(|_| (planned, len))
    });
    planned.inspect_err(|error| grid.refuse(core.worker_cell(), error))
}

/// Returns the bytes in the array.
fn check(grid: &Cartesian, form: Form, [shape, widths]: [&[usize]; 2]) -> Result<usize> {
    let axes = grid.shape().len();
    if !(axes..=MAX_AXES).contains(&shape.len()) || widths.len() != shape.len() {
        return Err(Error::invalid_with(
            "an array with a halo has at least its grid's axes, and at most 4",
            format_args!("its shape is {shape:?}, and the grid has {axes} axes"),
        ));
    }
    for (axis, (&extent, &width)) in shape.iter().zip(widths).enumerate() {
        let needed = width.saturating_mul(if grid.neighbours(axis) == [None; 2] { 2 } else { 3 });
        if extent < needed {
            return Err(Error::invalid_with(
                "an array is too small for its ghost cells and the layers that it sends",
                format_args!(
                    "axis {axis} has {extent} cells, but needs {needed} for a width of {width}"
                ),
            ));
        }
    }
    let len = shape.iter().try_fold(form.width, |len, &extent| len.checked_mul(extent));
    len.filter(|&len| len <= isize::MAX as usize).ok_or_else(|| {
        Error::invalid_with("an array is too large", format_args!("its shape is {shape:?}"))
    })
}

impl<T: Plain, const N: usize> Halo<T, N> {
    /// Fills the ghost cells of `array`, and returns once that may be changed again.
    ///
    /// If this fails, or a deadline passes, the group is revoked, and the ghost cells are undefined.
    pub fn run(&mut self, core: &mut Core, array: &mut [T]) -> Result<()> {
        let (array, task) = (self.fit(core.worker_cell(), array)?, self.planned.task.clone()?);
        core.enter(|worker| {
            collecting::run_task(worker, core.waiting(), task, &[], array.as_mut_bytes())
        })
    }

    /// The indices of the interior along each axis.
    pub fn interior(&self) -> [Range<usize>; N] {
        std::array::from_fn(|axis| self.widths[axis]..self.shape[axis] - self.widths[axis])
    }

    /// Checks a run's arguments.
    pub(super) fn fit<'a>(&self, cell: &Rc<WorkerCell>, array: &'a mut [T]) -> Result<&'a mut [T]> {
        let (shape, len) = (self.shape, array.len());
        self.planned.group.id_in(cell)?;
        if len == shape.iter().product::<usize>() {
            return Ok(array);
        }
        let details = format!("the array of a halo has {len} elements, but its shape is {shape:?}");
        let error = Error::invalid_with("a buffer has the wrong length", details);
        self.planned.group.refuse(cell, &error);
        Err(error)
    }
}

impl<T, const N: usize> fmt::Debug for Halo<T, N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut halo = f.debug_struct("Halo");
        halo.field("shape", &self.shape).field("widths", &self.widths).finish_non_exhaustive()
    }
}
