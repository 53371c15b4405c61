//! Any collective as a struct: what it is, and how many elements its two buffers hold.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use spinwire::{Collective, CustomOp, Group, Rank, lowlevel};

use crate::arguments::array;
use crate::core::spinwire_core;
use crate::elements::{SPINWIRE_U8, built_in, spinwire_op, spinwire_type};
use crate::error::Outcome;
use crate::error::spinwire_result::{self, SPINWIRE_ERR_ARGUMENT};
use crate::groups::{Groups, spinwire_group};
use crate::handles::Handles;
use crate::launch::collective;
use crate::requests::{spinwire_flags, spinwire_request};

/// Which collective a spinwire_collective is.
pub type spinwire_kind = u32;

/// As spinwire_barrier().
pub const SPINWIRE_BARRIER: spinwire_kind = 1;
/// As spinwire_broadcast().
pub const SPINWIRE_BROADCAST: spinwire_kind = 2;
/// As spinwire_allreduce().
pub const SPINWIRE_ALLREDUCE: spinwire_kind = 3;
/// As spinwire_reduce().
pub const SPINWIRE_REDUCE: spinwire_kind = 4;
/// As spinwire_scan().
pub const SPINWIRE_SCAN: spinwire_kind = 5;
/// As spinwire_exclusive_scan().
pub const SPINWIRE_EXCLUSIVE_SCAN: spinwire_kind = 6;
/// As spinwire_gather().
pub const SPINWIRE_GATHER: spinwire_kind = 7;
/// As spinwire_gatherv().
pub const SPINWIRE_GATHERV: spinwire_kind = 8;
/// As spinwire_scatter().
pub const SPINWIRE_SCATTER: spinwire_kind = 9;
/// As spinwire_scatterv().
pub const SPINWIRE_SCATTERV: spinwire_kind = 10;
/// As spinwire_allgather().
pub const SPINWIRE_ALLGATHER: spinwire_kind = 11;
/// As spinwire_allgatherv().
pub const SPINWIRE_ALLGATHERV: spinwire_kind = 12;
/// As spinwire_alltoall().
pub const SPINWIRE_ALLTOALL: spinwire_kind = 13;
/// As spinwire_alltoallv().
pub const SPINWIRE_ALLTOALLV: spinwire_kind = 14;
/// As spinwire_reduce_scatter().
pub const SPINWIRE_REDUCE_SCATTER: spinwire_kind = 15;
/// As spinwire_reduce_scatterv().
pub const SPINWIRE_REDUCE_SCATTERV: spinwire_kind = 16;
/// On a grid, both buffers have two blocks of `count` for each axis: for the lower neighbour, and for
/// the upper. Each member sends its blocks, and gets those for it. One for no neighbour is left alone.
pub const SPINWIRE_NEIGHBOUR_ALLTOALL: spinwire_kind = 17;
/// The same, with both lists of counts.
pub const SPINWIRE_NEIGHBOUR_ALLTOALLV: spinwire_kind = 18;

/// The arguments of any collective, for spinwire_launch(). Start from all zeroes, and set those that the
/// function of the same name has.
#[repr(C)]
#[derive(Default)]
pub struct spinwire_collective {
    /// SPINWIRE_ALLREDUCE or the like.
    pub kind: spinwire_kind,
    /// The root's rank in the job.
    pub root: u32,
    /// A broadcast has its data as both input and output.
    pub input: *const c_void,
    /// If it is `input`, the collective is in place.
    pub output: *mut c_void,
    /// The elements in a vector or a block.
    pub count: usize,
    /// That of the elements.
    pub r#type: spinwire_type,
    /// What a reduction combines them with.
    pub op: spinwire_op,
    /// The elements in each block of the input: for scatterv, alltoallv and reduce_scatterv.
    pub input_counts: *const usize,
    /// The same for the output: for gatherv, allgatherv and alltoallv.
    pub output_counts: *const usize,
    /// The element at which each of those blocks of the input starts, except for reduce_scatterv. With
    /// NULL, they follow each other without gaps.
    pub input_displacements: *const usize,
    /// The same for the output. Its blocks must not overlap, and what lies between them is left alone.
    pub output_displacements: *const usize,
    /// Zeroes, for later releases.
    pub reserved: [u64; 4],
}

/// In place of a kind that is known when the library is compiled: that in the struct.
const AS_GIVEN: spinwire_kind = 0;

/// A collective, and the elements in its input and in its output.
pub(crate) type Described<'a> = (Collective<'a, u8>, [usize; 2]);
/// What the caller knows the counts of the input and of the output as.
pub(crate) type Names = [&'static str; 2];

/// The blocks of one buffer.
#[derive(Clone, Copy)]
struct Blocks<'a> {
    counts: &'a [usize],
    displacements: Option<&'a [usize]>,
}

impl<'a> Blocks<'a> {
    /// # Safety
    ///
    /// Each list is NULL, or has `len` entries during `'a`.
    unsafe fn new(lists: [*const usize; 2], len: usize, name: &'static str) -> Outcome<Blocks<'a>> {
        // SAFETY: the caller vouches for that.
        let [counts, displacements] = lists.map(|list| unsafe { array(list, len, name) });
        Ok(Blocks {
            counts: counts?,
            displacements: displacements.ok().filter(|_| !lists[1].is_null()),
        })
    }

    /// The elements up to the end of the last.
    fn end(self) -> usize {
        let Some(starts) = self.displacements else {
            return self.counts.iter().fold(0, |sum, &count| sum.saturating_add(count));
        };
        let blocks = self.counts.iter().zip(starts).filter(|(count, _)| **count > 0);
        blocks.map(|(&count, start)| start.saturating_add(count)).max().unwrap_or(0)
    }

    fn of_input(self, collective: Collective<'a, u8>) -> Collective<'a, u8> {
        self.displacements.map_or(collective, |starts| collective.input_displacements(starts))
    }

    fn of_output(self, collective: Collective<'a, u8>) -> Collective<'a, u8> {
        self.displacements.map_or(collective, |starts| collective.output_displacements(starts))
    }
}

impl spinwire_collective {
    #[inline(always)]
    pub(crate) fn on(input: *const c_void, output: *mut c_void, r#type: spinwire_type) -> Self {
        spinwire_collective { input, output, r#type, ..Default::default() }
    }

    /// # Safety
    ///
    /// Each list that the collective needs is NULL, or has an entry for each block during `'a`.
    #[inline(always)]
    pub(crate) unsafe fn describe<'a, const KIND: spinwire_kind>(
        &self,
        (groups, handle, group): (&'a Groups, spinwire_group, &'a Group),
        ops: &'a Handles<CustomOp<u8>>,
        names: Names,
    ) -> Outcome<Described<'a>> {
        let (&spinwire_collective { count, op, .. }, root) = (self, Rank(self.root));
        let (size, me) = (group.size(), group.index());
        let at_root = |count| if group.members()[me] == root { count } else { 0 };
        let all = count.saturating_mul(size);
        // SAFETY: the caller vouches for that.
        let sent = |len| unsafe {
            Blocks::new([self.input_counts, self.input_displacements], len, names[0])
        };
        // SAFETY: as above.
        let received = |len| unsafe {
            Blocks::new([self.output_counts, self.output_displacements], len, names[1])
        };
        macro_rules! reduction {
            ($method:ident($($argument:expr)?)) => {
                match built_in(op) {
                    Some(op) => group.$method(op, $($argument)?),
                    None => group.$method(custom_op(ops, op)?, $($argument)?),
                }
            };
        }
        let kind = if KIND == AS_GIVEN { self.check_unused().map(|()| self.kind)? } else { KIND };
        Ok(match kind {
            SPINWIRE_BARRIER => (lowlevel::barrier(group), [0, 0]),
            SPINWIRE_BROADCAST => (group.broadcast(root), [at_root(count), count]),
            SPINWIRE_ALLREDUCE => (reduction!(allreduce()), [count, count]),
            SPINWIRE_REDUCE => (reduction!(reduce(root)), [count, at_root(count)]),
            SPINWIRE_SCAN => (reduction!(scan()), [count, count]),
            SPINWIRE_EXCLUSIVE_SCAN => {
                (reduction!(exclusive_scan()), [count, if me == 0 { 0 } else { count }])
            }
            SPINWIRE_GATHER => (group.gather(root), [count, at_root(all)]),
            SPINWIRE_SCATTER => (group.scatter(root), [at_root(all), count]),
            SPINWIRE_ALLGATHER => (group.allgather(), [count, all]),
            SPINWIRE_ALLTOALL => (group.alltoall(), [all, all]),
            SPINWIRE_REDUCE_SCATTER => (reduction!(reduce_scatter()), [all, count]),
            SPINWIRE_GATHERV => {
                let to = received(at_root(size))?;
                (to.of_output(group.gatherv(root, to.counts)), [count, to.end()])
            }
            SPINWIRE_SCATTERV => {
                let from = sent(at_root(size))?;
                (from.of_input(group.scatterv(root, from.counts)), [from.end(), count])
            }
            SPINWIRE_ALLGATHERV => {
                let to = received(size)?;
                (to.of_output(group.allgatherv(to.counts)), [to.counts[me], to.end()])
            }
            SPINWIRE_REDUCE_SCATTERV => {
                let from = sent(size)?;
                (reduction!(reduce_scatterv(from.counts)), [from.end(), from.counts[me]])
            }
            SPINWIRE_ALLTOALLV => {
                let (from, to) = (sent(size)?, received(size)?);
                (
                    from.of_input(to.of_output(group.alltoallv(from.counts, to.counts))),
                    [from.end(), to.end()],
                )
            }
            SPINWIRE_NEIGHBOUR_ALLTOALL => {
                let grid = groups.grid(handle)?;
                (grid.neighbour_alltoall(), [count.saturating_mul(2 * grid.shape().len()); 2])
            }
            SPINWIRE_NEIGHBOUR_ALLTOALLV => {
                let grid = groups.grid(handle)?;
                let (from, to) = (sent(2 * grid.shape().len())?, received(2 * grid.shape().len())?);
                (
                    from.of_input(to.of_output(grid.neighbour_alltoallv(from.counts, to.counts))),
                    [from.end(), to.end()],
                )
            }
            _ => {
                return Err(
                    SPINWIRE_ERR_ARGUMENT.because("the collective's `kind` is none that is known")
                );
            }
        })
    }

    /// A list that the collective does not take would be passed over without a word.
    fn check_unused(&self) -> Outcome {
        let takes = match self.kind {
            SPINWIRE_GATHERV | SPINWIRE_ALLGATHERV => [false, false, true, true],
            SPINWIRE_SCATTERV => [true, true, false, false],
            SPINWIRE_REDUCE_SCATTERV => [true, false, false, false],
            SPINWIRE_ALLTOALLV | SPINWIRE_NEIGHBOUR_ALLTOALLV => [true; 4],
            _ => [false; 4],
        };
        let lists = [
            self.input_counts,
            self.input_displacements,
            self.output_counts,
            self.output_displacements,
        ];
        if self.reserved != [0; 4]
            || lists.iter().zip(takes).any(|(list, takes)| !takes && !list.is_null())
        {
            let reason = "the collective has counts or displacements that its kind does not take, or was not zeroed";
            return Err(SPINWIRE_ERR_ARGUMENT.because(reason));
        }
        Ok(())
    }
}

fn custom_op(ops: &Handles<CustomOp<u8>>, op: spinwire_op) -> Outcome<&CustomOp<u8>> {
    let reason = "the op is neither built in nor this core's; it comes after the type";
    ops.get(op).map_err(|_| SPINWIRE_ERR_ARGUMENT.because(reason))
}

/// Runs or starts any collective, by the rules at spinwire_barrier(). Beyond what the other functions
/// do, it takes displacements, exchanges with neighbours, and SPINWIRE_PREPARE. The struct and its lists
/// need not stay once this has returned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_launch(
    core: Option<&spinwire_core>,
    group: spinwire_group,
    collective: Option<&spinwire_collective>,
    flags: spinwire_flags,
    request: Option<&mut MaybeUninit<spinwire_request>>,
) -> spinwire_result {
    let barrier =
        spinwire_collective { kind: SPINWIRE_BARRIER, r#type: SPINWIRE_U8, ..Default::default() };
    let arguments = collective.map(|it| if it.kind == SPINWIRE_BARRIER { &barrier } else { it });
    // SAFETY: these are the caller's buffers and lists.
    unsafe {
        self::collective::<AS_GIVEN>(
            (core, group),
            (arguments, ["input_counts", "output_counts"]),
            flags,
            request,
        )
    }
}
