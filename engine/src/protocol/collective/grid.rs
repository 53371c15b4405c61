//! A group's members as the points of a grid. The last axis varies fastest.

use crate::error::{Error, Result};

/// The most axes that a grid may have.
const MAX_GRID_AXES: usize = 16;

pub(crate) struct Grid {
    pub shape: Vec<usize>,
    pub periodic: Vec<bool>,
}

impl Grid {
    /// A grid of `size` points. Each 0 in `shape` is chosen, so that those are as even as can be
    /// and the largest comes first.
    pub fn new(size: usize, shape: &[usize], periodic: &[bool]) -> Result<Grid> {
        if !(1..=MAX_GRID_AXES).contains(&shape.len()) || periodic.len() != shape.len() {
            return Err(Error::invalid_with(
                "a grid has 1 to 16 axes, each with an extent and whether it is periodic",
                format_args!(
                    "`shape` has {} entries, and `periodic` {}",
                    shape.len(),
                    periodic.len()
                ),
            ));
        }
        let given = shape.iter().fold(1, |all: usize, &extent| all.saturating_mul(extent.max(1)));
        let free = shape.iter().filter(|&&extent| extent == 0).count();
        let chosen = size.is_multiple_of(given).then(|| even_factors(size / given, free, size));
        let mut chosen = chosen.flatten().ok_or_else(|| {
            Error::invalid_with(
                "a grid has one point for each member",
                format_args!("the shape is {shape:?}, and the group has {size} members"),
            )
        })?;
        let extent = |&given| if given == 0 { chosen.pop().unwrap_or(1) } else { given };
        Ok(Grid { shape: shape.iter().map(extent).collect(), periodic: periodic.to_vec() })
    }

    pub fn coordinate(&self, member: usize, axis: usize) -> usize {
        member / self.shape[axis + 1..].iter().product::<usize>() % self.shape[axis]
    }

    /// The member that is so many steps away along each axis. `None` beyond an edge.
    pub fn offset(&self, member: usize, steps: impl Fn(usize) -> isize) -> Option<usize> {
        (0..self.shape.len()).try_fold(0, |found, axis| {
            let (extent, steps) = (self.shape[axis], steps(axis));
            let at = self.coordinate(member, axis);
            let at = match self.periodic[axis] {
                true => (at + steps.rem_euclid(extent as isize) as usize) % extent,
                false => at.checked_add_signed(steps).filter(|&at| at < extent)?,
            };
            Some(found * extent + at)
        })
    }

    /// [`Grid::offset`] along one axis.
    pub fn shift(&self, member: usize, axis: usize, steps: isize) -> Option<usize> {
        self.offset(member, |at| if at == axis { steps } else { 0 })
    }
}

/// So many factors of `number`, in rising order and none above `most`. The largest is as small as
/// can be, and then the next.
fn even_factors(number: usize, count: usize, most: usize) -> Option<Vec<usize>> {
    if count == 0 {
        return (number == 1).then(Vec::new);
    }
    let may_be_largest = |&factor: &usize| {
        number.is_multiple_of(factor) && factor.saturating_pow(count as u32) >= number
    };
    (1..=most.min(number)).filter(may_be_largest).find_map(|largest| {
        let mut factors = even_factors(number / largest, count - 1, largest)?;
        factors.push(largest);
        Some(factors)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn free_extents_are_as_even_as_can_be() {
        let shape = |size, shape: &[usize]| {
            Grid::new(size, shape, &vec![false; shape.len()]).map(|grid| grid.shape).ok()
        };
        assert_eq!(shape(6, &[0, 0]), Some(vec![3, 2]));
        assert_eq!(shape(7, &[0, 0]), Some(vec![7, 1]));
        assert_eq!(shape(72, &[0, 0]), Some(vec![9, 8]));
        assert_eq!(shape(360, &[0, 0, 0]), Some(vec![9, 8, 5]));
        assert_eq!(shape(24, &[0, 4, 0]), Some(vec![3, 4, 2]));
        assert_eq!(shape(1, &[0; 16]), Some(vec![1; 16]));
        for refused in [&[4, 0][..], &[3, 1], &[], &[0; 17], &[usize::MAX, 2]] {
            assert_eq!(shape(6, refused), None);
        }
    }

    #[test]
    fn only_a_periodic_axis_wraps_round() {
        let grid = Grid::new(6, &[2, 3], &[false, true]).unwrap();
        assert_eq!([-1, 1, isize::MAX].map(|steps| grid.shift(2, 0, steps)), [None, Some(5), None]);
        assert_eq!([-1, 1, isize::MIN].map(|steps| grid.shift(5, 1, steps)), [4, 3, 3].map(Some));
    }
}
