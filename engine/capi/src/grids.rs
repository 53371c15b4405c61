//! Groups whose members are the points of a grid.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use spinwire::lowlevel::{self, BorrowedOperation};

use crate::arguments::{array, needed, out, results};
use crate::core::{Kept, enter, spinwire_core};
use crate::elements::{element, spinwire_type};
use crate::error::Outcome;
use crate::error::spinwire_result::{self, SPINWIRE_ERR_ARGUMENT};
use crate::groups::{Groups, Held, form_together, or_nobody, spinwire_group};
use crate::launch::{Form, keep};
use crate::requests::{SPINWIRE_CORNERS, spinwire_flags, spinwire_request};

/// A blocking collective that makes a new group of the same members, as a grid with up to 16 axes. The
/// last varies fastest. Along a `periodic` axis, the last point and the first are neighbours. NULL
/// stands for none.
///
/// The extents in `shape` multiply to the group's size. Each that is 0 is chosen, so that those are as
/// even as can be and the largest comes first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_grid_new(
    core: Option<&spinwire_core>,
    parent: spinwire_group,
    axes: usize,
    shape: *const usize,
    periodic: *const bool,
    grid: Option<&mut MaybeUninit<spinwire_group>>,
) -> spinwire_result {
    // SAFETY: they are the caller's arrays for the length of the call.
    let check = |_: &Groups| unsafe {
        let none = &[false; 16][..axes.min(16)];
        Ok((
            array(shape, axes, "shape")?,
            if periodic.is_null() { none } else { array(periodic, axes, "periodic")? },
        ))
    };
    form_together(core, parent, grid, check, |core, parent, (shape, periodic)| {
        parent.cartesian(core, shape, periodic).map(Held::Grid).map(Some)
    })
}

/// A blocking collective that gives the grid of the members that differ from this core only along the
/// `count` listed axes, such as its row. They are in rising order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_grid_along(
    core: Option<&spinwire_core>,
    parent: spinwire_group,
    axes: *const usize,
    count: usize,
    grid: Option<&mut MaybeUninit<spinwire_group>>,
) -> spinwire_result {
    let check = |groups: &Groups| {
        // SAFETY: it is the caller's array for the length of the call.
        Ok((groups.grid(parent)?.clone(), unsafe { array(axes, count, "axes") }?))
    };
    form_together(core, parent, grid, check, |core, _, (parent, axes)| {
        parent.along(core, axes).map(Held::Grid).map(Some)
    })
}

/// # Safety
///
/// `to` is NULL, or has room for all of `from`.
unsafe fn write_all(to: *mut usize, from: &[usize]) {
    // SAFETY: the caller vouches for that.
    let places = unsafe { results(to, from.len()) }.into_iter().flatten();
    places.zip(from).for_each(|(place, &value)| _ = place.write(value));
}

/// Gives the number of members along each axis, and the coordinates of this core. Either may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_grid_shape(
    core: Option<&spinwire_core>,
    grid: spinwire_group,
    shape: *mut usize,
    coordinates: *mut usize,
) -> spinwire_result {
    enter(core, |_, kept| {
        let grid = kept.groups.grid(grid)?;
        for (to, from) in [(shape, grid.shape()), (coordinates, grid.coordinates())] {
            // SAFETY: the caller gives room for each axis.
            unsafe { write_all(to, from) };
        }
        Ok(())
    })
}

/// Gives the coordinates of the member at `index`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_grid_coordinates(
    core: Option<&spinwire_core>,
    grid: spinwire_group,
    index: u32,
    coordinates: *mut usize,
) -> spinwire_result {
    enter(core, |_, kept| {
        let found = kept.groups.grid(grid)?.coordinates_of(index as usize);
        let found = found.ok_or(SPINWIRE_ERR_ARGUMENT.because("the group has no such member"))?;
        // SAFETY: the caller gives room for each axis.
        unsafe { write_all(needed(NonNull::new(coordinates), "coordinates")?.as_ptr(), &found) };
        Ok(())
    })
}

/// Gives the index of the member at `coordinates`, which wrap round along a periodic axis, or else
/// SPINWIRE_NOBODY.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_grid_index_at(
    core: Option<&spinwire_core>,
    grid: spinwire_group,
    coordinates: *const isize,
    index: Option<&mut MaybeUninit<u32>>,
) -> spinwire_result {
    let index = out(index, "index");
    enter(core, |_, kept| {
        let grid = kept.groups.grid(grid)?;
        // SAFETY: the caller gives one for each axis.
        *index? = or_nobody(
            grid.index_at(unsafe { array(coordinates, grid.shape().len(), "coordinates") }?),
        );
        Ok(())
    })
}

/// Gives the index of the member that is so many steps from this core along an axis, or else
/// SPINWIRE_NOBODY.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_grid_shift(
    core: Option<&spinwire_core>,
    grid: spinwire_group,
    axis: usize,
    steps: isize,
    index: Option<&mut MaybeUninit<u32>>,
) -> spinwire_result {
    let index = out(index, "index");
    enter(core, |_, kept| {
        *index? = or_nobody(kept.groups.grid(grid)?.shift(axis, steps));
        Ok(())
    })
}

/// A collective that exchanges the ghost cells of `array` with the neighbours in a grid. It takes
/// SPINWIRE_CORNERS and SPINWIRE_PREPARE, and with a NULL `request` it blocks. Unless it is prepared, it
/// is planned anew each time, which allocates.
///
/// The array has the grid's axes, and may have further ones, up to four in all. Along each it has `shape`
/// elements, of which `widths` at both ends are ghost cells. The outer layers of the rest go to the
/// neighbours, and ghost cells with no neighbour are left alone. While it runs, the program may read all
/// but the ghost cells.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_halo(
    core: Option<&spinwire_core>,
    grid: spinwire_group,
    array: *mut c_void,
    axes: usize,
    shape: *const usize,
    widths: *const usize,
    r#type: spinwire_type,
    flags: spinwire_flags,
    request: Option<&mut MaybeUninit<spinwire_request>>,
) -> spinwire_result {
    let request = out(request, "request").ok();
    enter(core, |core, Kept { groups, requests, .. }| {
        let prepare = || -> Outcome<_> {
            let form = Form::new(flags & !SPINWIRE_CORNERS, request)?;
            let start = (needed(NonNull::new(array), "array")?.cast(), element(r#type)?);
            // SAFETY: the two lists are the caller's for the length of the call, and the array is the
            // library's while the request runs.
            let operation = unsafe {
                let lists =
                    [self::array(shape, axes, "shape")?, self::array(widths, axes, "widths")?];
                BorrowedOperation::halo(
                    core,
                    groups.grid(grid)?,
                    start,
                    lists,
                    flags & SPINWIRE_CORNERS != 0,
                )
            }?;
            Ok((form, operation))
        };
        let group = groups.get(grid)?;
        match prepare().inspect_err(|_| lowlevel::refuse(group, core))? {
            (Form::Blocking, mut operation) => Ok(operation.run(core)?),
            (Form::Request(request, is_prepared), operation) => {
                keep(core, requests, operation, (request, is_prepared))
            }
        }
    })
}
