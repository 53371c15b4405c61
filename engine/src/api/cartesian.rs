//! Groups whose members are the points of a grid.

use std::fmt;
use std::ops::{Deref, Range};
use std::rc::Rc;

use super::collective::Collective;
use super::core::Core;
use super::forming;
use super::group::Group;
use crate::error::{Error, Result};
use crate::protocol::collective::{Grid, Kind, fingerprint};
use crate::reduction::Plain;

/// A group whose members are the points of a grid, in the order of their indices. The last axis
/// varies fastest. It has all the methods of a [`Group`] too.
///
/// ```
/// use spinwire::{Config, Tag};
///
/// spinwire::run(Config::default().cores(4), |core| {
///     let grid = core.world().cartesian(core, &[0, 0], &[false, true])?;
///     assert_eq!(grid.shape(), [2, 2]);
///     // The first axis is not periodic, so the top row has nobody above it.
///     let ([above, below], mut heard) = (grid.neighbours(0), [9_usize]);
///     grid.sendrecv(core, (below, Tag(0), &[grid.index()]), (above, Tag(0), &mut heard))?;
///     assert_eq!(heard[0], [9, 9, 0, 1][grid.index()]);
///     Ok::<_, spinwire::Error>(())
/// })?;
/// # Ok::<(), spinwire::Error>(())
/// ```
#[derive(Clone)]
pub struct Cartesian {
    group: Group,
    pub(super) grid: Rc<Grid>,
    coordinates: Rc<[usize]>,
}

impl Group {
    /// A blocking collective that makes a new group of the same members, as a grid with up to 16
    /// axes. Along a `periodic` axis, the last point and the first are neighbours.
    ///
    /// The extents in `shape` multiply to the group's size. Each that is 0 is chosen, so that those
    /// are as even as can be and the largest comes first.
    #[doc(alias = "MPI_Cart_create", alias = "MPI_Dims_create")]
    pub fn cartesian(
        &self,
        core: &mut Core,
        shape: &[usize],
        periodic: &[bool],
    ) -> Result<Cartesian> {
        let grid = Grid::new(self.size(), shape, periodic);
        let grid = grid.inspect_err(|error| self.refuse(core.worker_cell(), error))?;
        let axes = grid.shape.iter().zip(&grid.periodic);
        let checksum =
            fingerprint(axes.map(|(&extent, &wraps)| 2 * extent as u64 + u64::from(wraps)));
        Ok(Cartesian::new(forming::copy(core, self, Kind::Cartesian, checksum)?, grid))
    }
}

impl Cartesian {
    fn new(group: Group, grid: Grid) -> Cartesian {
        let coordinates =
            (0..grid.shape.len()).map(|axis| grid.coordinate(group.index(), axis)).collect();
        Cartesian { group, grid: Rc::new(grid), coordinates }
    }

    /// [`Group::dup`], which keeps the grid.
    pub fn dup(&self, core: &mut Core) -> Result<Cartesian> {
        Ok(Cartesian { group: self.group.dup(core)?, ..self.clone() })
    }

    /// The number of members along each axis.
    pub fn shape(&self) -> &[usize] {
        &self.grid.shape
    }

    /// This core's place along each axis.
    pub fn coordinates(&self) -> &[usize] {
        &self.coordinates
    }

    /// The place of the member at `index`. `None` if there is no such member.
    #[doc(alias = "MPI_Cart_coords")]
    pub fn coordinates_of(&self, index: usize) -> Option<Vec<usize>> {
        let coordinate = |axis| self.grid.coordinate(index, axis);
        (index < self.size()).then(|| (0..self.shape().len()).map(coordinate).collect())
    }

    /// The index of the member at a place, which wraps round along a periodic axis. `None` if there
    /// is no such place.
    #[doc(alias = "MPI_Cart_rank")]
    pub fn index_at(&self, coordinates: &[isize]) -> Option<usize> {
        (coordinates.len() == self.shape().len())
            .then(|| self.grid.offset(0, |axis| coordinates[axis]))?
    }

    /// The index of the member that is so many steps from this core along an axis. `None` beyond
    /// the grid's edge, and along an axis that it does not have.
    #[doc(alias = "MPI_Cart_shift")]
    pub fn shift(&self, axis: usize, steps: isize) -> Option<usize> {
        self.grid.shift(self.index(), axis, steps).filter(|_| axis < self.shape().len())
    }

    /// The members one step down and one step up an axis. A message to or from `None` does nothing.
    pub fn neighbours(&self, axis: usize) -> [Option<usize>; 2] {
        [-1, 1].map(|steps| self.shift(axis, steps))
    }

    /// This core's part of `len` points, which are shared out along an axis as evenly as can be.
    /// Along an axis that the grid does not have, that is all of them.
    pub fn share(&self, axis: usize, len: usize) -> Range<usize> {
        let (Some(&at), Some(&parts)) = (self.coordinates.get(axis), self.shape().get(axis)) else {
            return 0..len;
        };
        let edge = |part: usize| len / parts * part + part.min(len % parts);
        edge(at)..edge(at + 1)
    }

    /// A blocking collective that gives the grid of the members that differ from this core only
    /// along these axes, such as its row. The axes are listed in rising order.
    #[doc(alias = "MPI_Cart_sub")]
    pub fn along(&self, core: &mut Core, axes: &[usize]) -> Result<Cartesian> {
        let Grid { shape, periodic } = &*self.grid;
        if !axes.is_sorted_by(|a, b| a < b) || axes.last().is_none_or(|&last| last >= shape.len()) {
            let error = Error::invalid_with(
                "the list must hold some of the grid's axes, in rising order",
                format_args!("it is {axes:?}, and the grid has {} axes", shape.len()),
            );
            self.refuse(core.worker_cell(), &error);
            return Err(error);
        }
        let back = |axis| if axes.contains(&axis) { -(self.coordinates[axis] as isize) } else { 0 };
        let first = self.grid.offset(self.index(), back).unwrap_or_default();
        let (shape, periodic): (Vec<_>, Vec<_>) =
            axes.iter().map(|&axis| (shape[axis], periodic[axis])).unzip();
        // Members that have listed other axes disagree on the grid, or on the size of the group.
        self.split(core, first as u64, 0)?.cartesian(core, &shape, &periodic)
    }

    /// Each member sends a block to each of its neighbours, and gets one from each. Both buffers
    /// have two blocks for each axis, in the order of [`Cartesian::neighbours`]. A block for no
    /// neighbour is left alone.
    ///
    /// For the ghost cells of an array, [`Cartesian::halo`] needs no such buffers.
    #[doc(alias = "MPI_Neighbor_alltoall", alias = "neighbor_alltoall")]
    pub fn neighbour_alltoall<T: Plain>(&self) -> Collective<'_, T> {
        Collective::new(self, Kind::Neighbours).irregular(|it| it.grid = Some(&self.grid))
    }

    /// [`Cartesian::neighbour_alltoall`] with a count for each block. It takes displacements too.
    #[doc(alias = "MPI_Neighbor_alltoallv")]
    pub fn neighbour_alltoallv<'a, T: Plain>(
        &'a self,
        sent: &'a [usize],
        received: &'a [usize],
    ) -> Collective<'a, T> {
        self.neighbour_alltoall().counts(sent, received)
    }
}

impl Deref for Cartesian {
    type Target = Group;

    #[inline]
    fn deref(&self) -> &Group {
        &self.group
    }
}

impl fmt::Debug for Cartesian {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut grid = f.debug_struct("Cartesian");
        grid.field("shape", &self.shape())
            .field("coordinates", &self.coordinates())
            .finish_non_exhaustive()
    }
}
