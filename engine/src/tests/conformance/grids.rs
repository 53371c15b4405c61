//! Cartesian groups, and exchanges with neighbours.

use super::*;
use crate::{Cartesian, Op};

over! { [shm, storm, udp, verbs]:
    ghost_cells_get_their_neighbours_edges,
    each_neighbour_gets_its_block,
    a_grid_has_rows_and_columns,
    a_halo_fails_everywhere_when_a_member_does,
}
over! { [shm]: members_that_disagree_on_a_grid_or_a_halo_are_told }

/// Exchanges a random halo of a global array, whose cells are numbered.
fn exchange_random<const N: usize>(
    core: &mut Core,
    random: &mut fastrand::Rng,
    most: usize,
) -> Result<()> {
    let axes = random.usize(1..=N);
    let periodic = [(); N].map(|()| random.bool());
    let grid = core.world().cartesian(core, &[0; N][..axes], &periodic[..axes])?;
    let (widths, has_corners) = ([(); N].map(|()| random.usize(..3)), random.bool());
    let parts = |axis: usize| grid.shape().get(axis).copied().unwrap_or(1);
    let global: [usize; N] = std::array::from_fn(|axis| 2 * parts(axis) + random.usize(..=most));
    let own: [_; N] = std::array::from_fn(|axis| grid.share(axis, global[axis]));
    let shape: [usize; N] = std::array::from_fn(|axis| own[axis].len() + 2 * widths[axis]);

    // The number of the cell that an element stands for, and along how many axes it is a ghost.
    let locate = |mut element: usize| {
        let (mut number, mut outside) = (Some(0), 0);
        for axis in (0..N).rev() {
            let at = (own[axis].start + element % shape[axis]) as isize - widths[axis] as isize;
            let wraps = axis < axes && periodic[axis];
            let at_global = if wraps { at.rem_euclid(global[axis] as isize) } else { at };
            let is_cell = (0..global[axis] as isize).contains(&at_global);
            number =
                number.filter(|_| is_cell).map(|number| number * global[axis] + at_global as usize);
            outside +=
                usize::from(!(own[axis].start as isize..own[axis].end as isize).contains(&at));
            element /= shape[axis];
        }
        (number, outside)
    };
    let array = |reach: usize, step: usize| -> Vec<usize> {
        let value = |(number, outside): (Option<usize>, _)| number.filter(|_| outside <= reach);
        (0..shape.iter().product())
            .map(|at| value(locate(at)).map_or(usize::MAX, |it| it + step))
            .collect()
    };
    let mut halo = match has_corners {
        true => grid.halo_with_corners(core, shape, widths),
        false => grid.halo(core, shape, widths),
    }?;
    let inside = std::array::from_fn(|axis| widths[axis]..shape[axis] - widths[axis]);
    assert_eq!(halo.interior(), inside);
    for step in 0..2 {
        let mut cells = array(0, step);
        // Members need not use the same form.
        if (step + grid.index()).is_multiple_of(2) {
            halo.run(core, &mut cells)?;
        } else {
            let interior = Vec::from_iter(cells.iter().copied().filter(|&cell| cell != usize::MAX));
            core.scope(|scope| {
                assert!(scope.exchange(&mut halo, &mut cells)?.rows().flatten().eq(&interior));
                Ok(())
            })?;
        }
        let expected = array(if has_corners { N } else { 1 }, step);
        assert!(cells == expected, "{grid:?}, {halo:?}, {periodic:?}, corners: {has_corners}");
    }
    Ok(())
}

fn ghost_cells_get_their_neighbours_edges(over: Over) {
    // Emulated guests are a hundred times slower.
    let rounds = if matches!(over, Over::Shm | Over::Udp) { 12 } else { 2 };
    for size in [1, 2, 6] {
        over.job(size, move |core| {
            let random = &mut fastrand::Rng::with_seed(size.into());
            for _ in 0..rounds {
                exchange_random::<1>(core, random, 9)?;
                exchange_random::<2>(core, random, 9)?;
                exchange_random::<4>(core, random, 1)?;
            }
            // Faces that are too long for one frame.
            (0..rounds / 2).try_for_each(|_| exchange_random::<3>(core, random, 50))
        });
    }
}

fn each_neighbour_gets_its_block(over: Over) {
    for (size, periodic) in [(1, true), (2, true), (6, true), (6, false)] {
        over.job(size, move |core| {
            let grid = core.world().cartesian(core, &[0, 0], &[periodic; 2])?;
            let neighbours = [grid.neighbours(0), grid.neighbours(1)].concat();
            let own = [0, 1, 2, 3].map(|block| 10 * grid.index() + block);
            let expected =
                [0, 1, 2, 3].map(|block| neighbours[block].map(|from| 10 * from + (block ^ 1)));

            let mut exchange = grid.neighbour_alltoall().prepare(core, own.to_vec(), vec![99; 5]);
            for _ in 0..2 {
                exchange.start(core)?;
                assert_eq!(
                    exchange.wait(core)?,
                    [&expected.map(|it| it.unwrap_or(99))[..], &[99]].concat()
                );
            }
            let mut both = own;
            grid.neighbour_alltoall().run_in_place(core, &mut both)?;
            assert_eq!(both, [0, 1, 2, 3].map(|block| expected[block].unwrap_or(own[block])));

            // Only the second block along each axis has anything, and those arrive in reverse.
            let mut two = [99; 2];
            let upwards = grid.neighbour_alltoallv(&[0, 1, 0, 1], &[1, 0, 1, 0]);
            upwards
                .input_displacements(&[0, 1, 2, 3])
                .output_displacements(&[1, 9, 0, 9])
                .run(core, &own, &mut two)?;
            assert_eq!(two, [2, 0].map(|block| expected[block].unwrap_or(99)));
            Ok(())
        });
    }
}

fn a_grid_has_rows_and_columns(over: Over) {
    over.job(6, |core| {
        let grid = core.world().cartesian(core, &[2, 0], &[false, true])?.dup(core)?;
        let (row, column) = (grid.index() / 3, grid.index() % 3);
        assert_eq!((grid.shape(), grid.coordinates()), (&[2, 3][..], &[row, column][..]));
        assert_eq!([4, 6].map(|index| grid.coordinates_of(index)), [Some(vec![1, 1]), None]);
        assert_eq!(
            [&[1, -1][..], &[2, 0], &[0]].map(|at| grid.index_at(at)),
            [Some(5), None, None]
        );
        assert_eq!(
            (grid.share(1, 8), grid.shift(2, 1)),
            ([0..3, 3..6, 6..8][column].clone(), None)
        );
        for (axis, sum, index, next) in [
            (0, 2 * column + 3, row, (row == 0).then_some(1)),
            (1, 9 * row + 3, column, Some((column + 1) % 3)),
        ] {
            let (line, mut total) = (grid.along(core, &[axis])?, [grid.index()]);
            line.allreduce(Op::Sum).run_in_place(core, &mut total)?;
            assert_eq!((total, line.index(), line.shift(0, 1)), ([sum], index, next));
        }
        Ok(())
    });
}

fn a_halo_fails_everywhere_when_a_member_does(over: Over) {
    let job = over.try_job(Config::default().cores(4), |core, _| {
        let line = core.world().cartesian(core, &[0], &[false])?;
        let (mut halo, mut cells) = (line.halo(core, [3], [1])?, [0; 3]);
        if line.index() == 3 {
            return (0..3).try_for_each(|_| halo.run(core, &mut cells)).and(Err(Error::Cancelled));
        }
        // Rank 0 is no neighbour of the one that fails.
        let error = std::iter::repeat_with(|| halo.run(core, &mut cells)).find_map(Result::err);
        assert!(
            matches!(error, Some(Error::Revoked { rank: Rank(3), is_lost: true, .. })),
            "{error:?}"
        );
        assert_eq!(line.shrink(core).unwrap().size(), 3);
        Ok(())
    });
    assert_eq!(job, Err(Error::Cancelled));
}

fn members_that_disagree_on_a_grid_or_a_halo_are_told(over: Over) {
    type Mistake = fn(&mut Core, &Cartesian, usize) -> Result<()>;
    // With the words that the first member sees.
    const MISTAKES: [(Mistake, &str); 8] = [
        (
            |core, on, me| {
                on.halo(core, [6, 4 + 4 * me], [2 - me, 0])?.run(core, &mut vec![0; 24 + 24 * me])
            },
            "widths with checksum",
        ),
        (
            |core, on, me| on.cartesian(core, &[0], &[me == 0]).map(drop),
            "called cartesian(a grid with checksum",
        ),
        (
            |core, on, me| on.cartesian(core, &[3 - me], &[false]).map(drop),
            "the shape is [3], and the group has 2 members",
        ),
        (|core, on, me| on.along(core, &[2 - me]).map(drop), "it is [2], and the grid has 2 axes"),
        (
            |core, on, me| on.halo(core, [3, 3 + me], [1, 0])?.run(core, &mut vec![0; 9 + 3 * me]),
            "with a count of 4",
        ),
        (
            |core, on, me| on.halo(core, [2 + me, 3], [1, 1])?.run(core, &mut [0; 9]),
            "axis 0 has 2 cells, but needs 3",
        ),
        (
            |core, on, me| on.halo(core, [3, 3], [1, 1])?.run(core, &mut vec![0; 8 + me]),
            "has 8 elements, but its shape is [3, 3]",
        ),
        (
            |core, on, me| {
                [Cartesian::halo, Cartesian::halo_with_corners][me](on, core, [3, 3], [1, 1])?
                    .run(core, &mut [0; 9])
            },
            "halo_with_corners(i32, ",
        ),
    ];
    over.job(2, |core| {
        for (mistake, words) in MISTAKES {
            let grid = core.world().cartesian(core, &[2, 1], &[false; 2])?;
            meet(core)?;
            let error = mistake(core, &grid, grid.index()).unwrap_err().to_string();
            assert!(!is_first(core) || error.contains(words), "{error}");
        }
        Ok(())
    });
}
