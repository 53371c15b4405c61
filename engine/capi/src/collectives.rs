//! Each collective, as what it is and how many elements its two buffers hold.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use spinwire::Rank;

use crate::core::spinwire_core;
use crate::elements::{SPINWIRE_U8, spinwire_op, spinwire_type};
use crate::error::spinwire_result;
use crate::groups::spinwire_group;
use crate::launch::{Buffers, collective, reduction, total};
use crate::requests::spinwire_request;

/// No member gets past it until all have reached it.
///
/// For this and every collective below: all members make a group's collectives in the same order.
/// With a NULL `request` the operation blocks. Otherwise it starts the collective, whose buffers
/// are the library's until the request is released. Counts are in elements, and `n` is the group's
/// size. A buffer that a member does not need may be NULL. If `input` is `output`, the operation is
/// in place; otherwise they must not overlap. A collective that fails, even for a bad argument,
/// revokes its group.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_barrier(
    core: Option<&spinwire_core>,
    group: spinwire_group,
    request: Option<&mut MaybeUninit<spinwire_request>>,
) -> spinwire_result {
    // SAFETY: these are the caller's buffers.
    let buffers = unsafe { Buffers::new(std::ptr::null(), std::ptr::null_mut(), SPINWIRE_U8) };
    collective(core, group, buffers, request, |on| {
        Ok((spinwire::lowlevel::barrier(on.group), [0, 0]))
    })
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
    // SAFETY: these are the caller's buffers.
    let buffers = unsafe { Buffers::new(data, data, r#type) };
    collective(core, group, buffers, request, |on| {
        Ok((on.group.broadcast(Rank(root)), [count, count]))
    })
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
    // SAFETY: these are the caller's buffers.
    let buffers = unsafe { Buffers::new(input, output, r#type) };
    collective(core, group, buffers, request, |on| {
        Ok((reduction!(on, op, allreduce()), [count, count]))
    })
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
    // SAFETY: these are the caller's buffers.
    let buffers = unsafe { Buffers::new(input, output, r#type) };
    collective(core, group, buffers, request, |on| {
        Ok((reduction!(on, op, reduce(Rank(root))), [count, on.at(root, count)]))
    })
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
    // SAFETY: these are the caller's buffers.
    let buffers = unsafe { Buffers::new(input, output, r#type) };
    collective(core, group, buffers, request, |on| Ok((reduction!(on, op, scan()), [count, count])))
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
    // SAFETY: these are the caller's buffers.
    let buffers = unsafe { Buffers::new(input, output, r#type) };
    collective(core, group, buffers, request, |on| {
        let written = if on.group.index() == 0 { 0 } else { count };
        Ok((reduction!(on, op, exclusive_scan()), [count, written]))
    })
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
    // SAFETY: these are the caller's buffers.
    let buffers = unsafe { Buffers::new(input, output, r#type) };
    collective(core, group, buffers, request, |on| {
        Ok((on.group.gather(Rank(root)), [count, on.at(root, on.all(count))]))
    })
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
    // SAFETY: these are the caller's buffers.
    let buffers = unsafe { Buffers::new(input, output, r#type) };
    collective(core, group, buffers, request, |on| {
        // SAFETY: the caller gives a count for each member.
        let counts = unsafe { on.counts_at(root, counts) }?;
        Ok((on.group.gatherv(Rank(root), counts), [count, total(counts)]))
    })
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
    // SAFETY: these are the caller's buffers.
    let buffers = unsafe { Buffers::new(input, output, r#type) };
    collective(core, group, buffers, request, |on| {
        Ok((on.group.scatter(Rank(root)), [on.at(root, on.all(count)), count]))
    })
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
    // SAFETY: these are the caller's buffers.
    let buffers = unsafe { Buffers::new(input, output, r#type) };
    collective(core, group, buffers, request, |on| {
        // SAFETY: the caller gives a count for each member.
        let counts = unsafe { on.counts_at(root, counts) }?;
        Ok((on.group.scatterv(Rank(root), counts), [total(counts), count]))
    })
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
    // SAFETY: these are the caller's buffers.
    let buffers = unsafe { Buffers::new(input, output, r#type) };
    collective(core, group, buffers, request, |on| {
        Ok((on.group.allgather(), [count, on.all(count)]))
    })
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
    // SAFETY: these are the caller's buffers.
    let buffers = unsafe { Buffers::new(input, output, r#type) };
    collective(core, group, buffers, request, |on| {
        // SAFETY: the caller gives a count for each member.
        let counts = unsafe { on.counts(counts, "counts") }?;
        Ok((on.group.allgatherv(counts), [counts[on.group.index()], total(counts)]))
    })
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
    // SAFETY: these are the caller's buffers.
    let buffers = unsafe { Buffers::new(input, output, r#type) };
    collective(core, group, buffers, request, |on| Ok((on.group.alltoall(), [on.all(count); 2])))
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
    // SAFETY: these are the caller's buffers.
    let buffers = unsafe { Buffers::new(input, output, r#type) };
    collective(core, group, buffers, request, |on| {
        // SAFETY: the caller gives a count for each member.
        let (sent, received) =
            unsafe { (on.counts(sent, "sent")?, on.counts(received, "received")?) };
        Ok((on.group.alltoallv(sent, received), [total(sent), total(received)]))
    })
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
    // SAFETY: these are the caller's buffers.
    let buffers = unsafe { Buffers::new(input, output, r#type) };
    collective(core, group, buffers, request, |on| {
        Ok((reduction!(on, op, reduce_scatter()), [on.all(count), count]))
    })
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
    // SAFETY: these are the caller's buffers.
    let buffers = unsafe { Buffers::new(input, output, r#type) };
    collective(core, group, buffers, request, |on| {
        // SAFETY: the caller gives a count for each member.
        let counts = unsafe { on.counts(counts, "counts") }?;
        Ok((reduction!(on, op, reduce_scatterv(counts)), [total(counts), counts[on.group.index()]]))
    })
}
