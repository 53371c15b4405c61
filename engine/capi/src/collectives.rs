//! A function for each collective.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use spinwire::lowlevel;

use crate::arguments::{array, needed, results};
use crate::core::{enter, spinwire_core};
use crate::describing::*;
use crate::elements::{SPINWIRE_U8, element, spinwire_op, spinwire_type};
use crate::error::spinwire_result::{self, SPINWIRE_ERR_NO_MEMORY, SPINWIRE_OK};
use crate::error::{Fault, Outcome};
use crate::groups::spinwire_group;
use crate::launch::collective;
use crate::requests::spinwire_request;

const COUNTS: Names = ["counts"; 2];

/// No member gets past it until all have reached it.
///
/// For this and every collective below: all members make a group's collectives in the same order.
/// With a NULL `request` the operation blocks. Otherwise it starts the collective, whose buffers
/// are the library's until the request is released. Counts are in elements, and `n` is the group's
/// size. A buffer that a member does not need may be NULL. If `input` is `output`, the operation is
/// in place; otherwise they must not overlap. A collective that fails, even for a bad argument,
/// revokes its group. spinwire_launch() prepares one, and takes displacements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_barrier(
    core: Option<&spinwire_core>,
    group: spinwire_group,
    request: Option<&mut MaybeUninit<spinwire_request>>,
) -> spinwire_result {
    let arguments = spinwire_collective::on(std::ptr::null(), std::ptr::null_mut(), SPINWIRE_U8);
    // SAFETY: these are the caller's buffers.
    unsafe { collective::<SPINWIRE_BARRIER>((core, group), (Some(&arguments), COUNTS), 0, request) }
}

/// Replaces `data` on every member with that of `root`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_broadcast(
    core: Option<&spinwire_core>,
    group: spinwire_group,
    data: *mut c_void,
    count: usize,
    r#type: spinwire_type,
    root: u32,
    request: Option<&mut MaybeUninit<spinwire_request>>,
) -> spinwire_result {
    let arguments =
        spinwire_collective { count, root, ..spinwire_collective::on(data, data, r#type) };
    // SAFETY: these are the caller's buffers.
    unsafe {
        collective::<SPINWIRE_BROADCAST>((core, group), (Some(&arguments), COUNTS), 0, request)
    }
}

/// Every output becomes all inputs, combined element by element, with the same bits on each.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_allreduce(
    core: Option<&spinwire_core>,
    group: spinwire_group,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    r#type: spinwire_type,
    op: spinwire_op,
    request: Option<&mut MaybeUninit<spinwire_request>>,
) -> spinwire_result {
    let arguments =
        spinwire_collective { count, op, ..spinwire_collective::on(input, output, r#type) };
    // SAFETY: these are the caller's buffers.
    unsafe {
        collective::<SPINWIRE_ALLREDUCE>((core, group), (Some(&arguments), COUNTS), 0, request)
    }
}

/// Like spinwire_allreduce(), for the root's output alone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_reduce(
    core: Option<&spinwire_core>,
    group: spinwire_group,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    r#type: spinwire_type,
    op: spinwire_op,
    root: u32,
    request: Option<&mut MaybeUninit<spinwire_request>>,
) -> spinwire_result {
    let arguments =
        spinwire_collective { count, op, root, ..spinwire_collective::on(input, output, r#type) };
    // SAFETY: these are the caller's buffers.
    unsafe { collective::<SPINWIRE_REDUCE>((core, group), (Some(&arguments), COUNTS), 0, request) }
}

/// Member i's output becomes the inputs of members 0 to i, combined.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_scan(
    core: Option<&spinwire_core>,
    group: spinwire_group,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    r#type: spinwire_type,
    op: spinwire_op,
    request: Option<&mut MaybeUninit<spinwire_request>>,
) -> spinwire_result {
    let arguments =
        spinwire_collective { count, op, ..spinwire_collective::on(input, output, r#type) };
    // SAFETY: these are the caller's buffers.
    unsafe { collective::<SPINWIRE_SCAN>((core, group), (Some(&arguments), COUNTS), 0, request) }
}

/// Like spinwire_scan(), without the member's own input. Member 0's output is left alone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_exclusive_scan(
    core: Option<&spinwire_core>,
    group: spinwire_group,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    r#type: spinwire_type,
    op: spinwire_op,
    request: Option<&mut MaybeUninit<spinwire_request>>,
) -> spinwire_result {
    let arguments =
        spinwire_collective { count, op, ..spinwire_collective::on(input, output, r#type) };
    // SAFETY: these are the caller's buffers.
    unsafe {
        collective::<SPINWIRE_EXCLUSIVE_SCAN>((core, group), (Some(&arguments), COUNTS), 0, request)
    }
}

/// The root's output, of `n` blocks of `count`, gets each member's input. In place, the root has
/// its own block filled in.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_gather(
    core: Option<&spinwire_core>,
    group: spinwire_group,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    r#type: spinwire_type,
    root: u32,
    request: Option<&mut MaybeUninit<spinwire_request>>,
) -> spinwire_result {
    let arguments =
        spinwire_collective { count, root, ..spinwire_collective::on(input, output, r#type) };
    // SAFETY: these are the caller's buffers.
    unsafe { collective::<SPINWIRE_GATHER>((core, group), (Some(&arguments), COUNTS), 0, request) }
}

/// spinwire_gather() with `n` counts, which only the root needs. Here and in every such collective,
/// blocks follow each other without gaps.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_gatherv(
    core: Option<&spinwire_core>,
    group: spinwire_group,
    input: *const c_void,
    count: usize,
    output: *mut c_void,
    counts: *const usize,
    r#type: spinwire_type,
    root: u32,
    request: Option<&mut MaybeUninit<spinwire_request>>,
) -> spinwire_result {
    let arguments = spinwire_collective {
        count,
        output_counts: counts,
        root,
        ..spinwire_collective::on(input, output, r#type)
    };
    // SAFETY: these are the caller's buffers.
    unsafe { collective::<SPINWIRE_GATHERV>((core, group), (Some(&arguments), COUNTS), 0, request) }
}

/// Each member's output becomes its one of the `n` blocks of `count` in the root's input. In place,
/// the root's stay as they are.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_scatter(
    core: Option<&spinwire_core>,
    group: spinwire_group,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    r#type: spinwire_type,
    root: u32,
    request: Option<&mut MaybeUninit<spinwire_request>>,
) -> spinwire_result {
    let arguments =
        spinwire_collective { count, root, ..spinwire_collective::on(input, output, r#type) };
    // SAFETY: these are the caller's buffers.
    unsafe { collective::<SPINWIRE_SCATTER>((core, group), (Some(&arguments), COUNTS), 0, request) }
}

/// spinwire_scatter() with `n` counts, which only the root needs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_scatterv(
    core: Option<&spinwire_core>,
    group: spinwire_group,
    input: *const c_void,
    counts: *const usize,
    output: *mut c_void,
    count: usize,
    r#type: spinwire_type,
    root: u32,
    request: Option<&mut MaybeUninit<spinwire_request>>,
) -> spinwire_result {
    let arguments = spinwire_collective {
        input_counts: counts,
        count,
        root,
        ..spinwire_collective::on(input, output, r#type)
    };
    // SAFETY: these are the caller's buffers.
    unsafe {
        collective::<SPINWIRE_SCATTERV>((core, group), (Some(&arguments), COUNTS), 0, request)
    }
}

/// Every output, of `n` blocks of `count`, gets each member's input. In place, a member has its own
/// block filled in.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_allgather(
    core: Option<&spinwire_core>,
    group: spinwire_group,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    r#type: spinwire_type,
    request: Option<&mut MaybeUninit<spinwire_request>>,
) -> spinwire_result {
    let arguments = spinwire_collective { count, ..spinwire_collective::on(input, output, r#type) };
    // SAFETY: these are the caller's buffers.
    unsafe {
        collective::<SPINWIRE_ALLGATHER>((core, group), (Some(&arguments), COUNTS), 0, request)
    }
}

/// spinwire_allgather() with `n` counts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_allgatherv(
    core: Option<&spinwire_core>,
    group: spinwire_group,
    input: *const c_void,
    output: *mut c_void,
    counts: *const usize,
    r#type: spinwire_type,
    request: Option<&mut MaybeUninit<spinwire_request>>,
) -> spinwire_result {
    let arguments = spinwire_collective {
        output_counts: counts,
        ..spinwire_collective::on(input, output, r#type)
    };
    // SAFETY: these are the caller's buffers.
    unsafe {
        collective::<SPINWIRE_ALLGATHERV>((core, group), (Some(&arguments), COUNTS), 0, request)
    }
}

/// Both buffers have `n` blocks of `count`. Member i's block j becomes member j's block i.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_alltoall(
    core: Option<&spinwire_core>,
    group: spinwire_group,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    r#type: spinwire_type,
    request: Option<&mut MaybeUninit<spinwire_request>>,
) -> spinwire_result {
    let arguments = spinwire_collective { count, ..spinwire_collective::on(input, output, r#type) };
    // SAFETY: these are the caller's buffers.
    unsafe {
        collective::<SPINWIRE_ALLTOALL>((core, group), (Some(&arguments), COUNTS), 0, request)
    }
}

/// spinwire_alltoall() with the `n` counts that this member sends, and the `n` that it receives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_alltoallv(
    core: Option<&spinwire_core>,
    group: spinwire_group,
    input: *const c_void,
    sent: *const usize,
    output: *mut c_void,
    received: *const usize,
    r#type: spinwire_type,
    request: Option<&mut MaybeUninit<spinwire_request>>,
) -> spinwire_result {
    let arguments = spinwire_collective {
        input_counts: sent,
        output_counts: received,
        ..spinwire_collective::on(input, output, r#type)
    };
    // SAFETY: these are the caller's buffers.
    unsafe {
        collective::<SPINWIRE_ALLTOALLV>(
            (core, group),
            (Some(&arguments), ["sent", "received"]),
            0,
            request,
        )
    }
}

/// A blocking spinwire_alltoallv() that exchanges the counts itself, and writes them to `received`.
///
/// `*output` is NULL or from malloc(), with room for `*capacity` elements. If that is too little, it is
/// enlarged with realloc(), and both are updated. It stays the program's to free, also after an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_alltoallv_into(
    core: Option<&spinwire_core>,
    group: spinwire_group,
    input: *const c_void,
    sent: *const usize,
    output: Option<&mut *mut c_void>,
    capacity: Option<&mut usize>,
    received: *mut usize,
    r#type: spinwire_type,
) -> spinwire_result {
    let mut room = std::ptr::null_mut();
    let counted = enter(core, |core, kept| {
        let group = kept.groups.get(group)?;
        let count = || -> Outcome {
            let (output, capacity, width) = (
                needed(output, "output")?,
                needed(capacity, "capacity")?,
                element(r#type)?.width(),
            );
            // SAFETY: the caller gives a count for each member, and room for as many.
            let (sent, received) =
                unsafe { (array(sent, group.size(), "sent")?, results(received, group.size())) };
            let received = received.ok_or(Fault::Null("received"))?;
            kept.indices.clear();
            kept.indices.resize(group.size(), 0);
            group.alltoall().run(core, sent, &mut kept.indices)?;
            received
                .iter_mut()
                .zip(&kept.indices)
                .for_each(|(place, &count)| _ = place.write(count));
            let total = kept.indices.iter().fold(0, |sum: usize, &count| sum.saturating_add(count));
            if total > *capacity || (total > 0 && output.is_null()) {
                // SAFETY: it is NULL or from `malloc`.
                let larger = unsafe { libc::realloc(*output, total.saturating_mul(width)) };
                if larger.is_null() {
                    return Err(SPINWIRE_ERR_NO_MEMORY.because("there is no memory for the output"));
                }
                (*output, *capacity) = (larger, total);
            }
            room = *output;
            Ok(())
        };
        // The other members must not wait for this one.
        count().inspect_err(|_| lowlevel::refuse(group, core))
    });
    if counted != SPINWIRE_OK {
        return counted;
    }
    // SAFETY: these are the caller's buffers, and the output has room for the counts.
    unsafe { spinwire_alltoallv(core, group, input, sent, room, received, r#type, None) }
}

/// Inputs have `n` blocks of `count`. Member i's output becomes everyone's block i, combined. In
/// place, the result replaces block i.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_reduce_scatter(
    core: Option<&spinwire_core>,
    group: spinwire_group,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    r#type: spinwire_type,
    op: spinwire_op,
    request: Option<&mut MaybeUninit<spinwire_request>>,
) -> spinwire_result {
    let arguments =
        spinwire_collective { count, op, ..spinwire_collective::on(input, output, r#type) };
    // SAFETY: these are the caller's buffers.
    unsafe {
        collective::<SPINWIRE_REDUCE_SCATTER>((core, group), (Some(&arguments), COUNTS), 0, request)
    }
}

/// spinwire_reduce_scatter() with `n` counts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_reduce_scatterv(
    core: Option<&spinwire_core>,
    group: spinwire_group,
    input: *const c_void,
    output: *mut c_void,
    counts: *const usize,
    r#type: spinwire_type,
    op: spinwire_op,
    request: Option<&mut MaybeUninit<spinwire_request>>,
) -> spinwire_result {
    let arguments = spinwire_collective {
        input_counts: counts,
        op,
        ..spinwire_collective::on(input, output, r#type)
    };
    // SAFETY: these are the caller's buffers.
    unsafe {
        collective::<SPINWIRE_REDUCE_SCATTERV>(
            (core, group),
            (Some(&arguments), COUNTS),
            0,
            request,
        )
    }
}
