//! What all collectives have in common: checking their buffers, and running or starting them.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use spinwire::lowlevel;
use spinwire::{Collective, CustomOp, Group};

use crate::arguments::{array, out, span};
use crate::core::{Kept, enter, spinwire_core};
use crate::elements::{element, spinwire_op, spinwire_type};
use crate::error::Outcome;
use crate::error::spinwire_result::{self, SPINWIRE_ERR_ARGUMENT};
use crate::groups::spinwire_group;
use crate::handles::Handles;
use crate::requests::{Started, spinwire_request};

/// A collective, and the elements in its input and in its output.
type Described<'a> = (Collective<'a, u8>, [usize; 2]);
/// The input, unless the collective is in place, and the output.
type Spans = (Option<NonNull<[u8]>>, NonNull<[u8]>);

#[derive(Clone, Copy)]
pub(crate) struct Buffers {
    input: *const u8,
    output: *const u8,
    element: spinwire_type,
}

impl Buffers {
    /// # Safety
    ///
    /// They hold as many elements as the collective that they go with says, and are the library's
    /// until that has ended.
    #[inline]
    pub unsafe fn new(
        input: *const c_void,
        output: *mut c_void,
        element: spinwire_type,
    ) -> Buffers {
        Buffers { input: input.cast(), output: output.cast(), element }
    }

    #[inline(always)]
    fn check(self, (collective, counts): Described<'_>) -> Outcome<(Collective<'_, u8>, Spans)> {
        let element = element(self.element)?;
        let [read, written] = counts.map(|count| count.saturating_mul(element.width()));
        let spans = if self.input == self.output {
            (None, span(self.output, read.max(written), "output")?)
        } else {
            let spans = (span(self.input, read, "input")?, span(self.output, written, "output")?);
            let (input, output) = (self.input.addr(), self.output.addr());
            if input.abs_diff(output) < if input < output { read } else { written }
                && read.min(written) > 0
            {
                let reason = "`input` and `output` overlap; in place, they are the same pointer";
                return Err(SPINWIRE_ERR_ARGUMENT.because(reason));
            }
            (Some(spans.0), spans.1)
        };
        Ok((element.apply_to(collective), spans))
    }
}

/// What a collective is described on.
#[derive(Clone, Copy)]
pub(crate) struct CollectiveScope<'a> {
    pub group: &'a Group,
    ops: &'a Handles<CustomOp<u8>>,
}

impl<'a> CollectiveScope<'a> {
    pub fn custom_op(self, op: spinwire_op) -> Outcome<&'a CustomOp<u8>> {
        let reason = "the op is neither built in nor this core's; it comes after the type";
        self.ops.get(op).map_err(|_| SPINWIRE_ERR_ARGUMENT.because(reason))
    }

    /// The elements in a block for each member.
    #[inline]
    pub fn all(self, count: usize) -> usize {
        count.saturating_mul(self.group.size())
    }

    /// `count` at the root, and 0 elsewhere.
    #[inline]
    pub fn at(self, root: u32, count: usize) -> usize {
        if self.group.members()[self.group.index()].0 == root { count } else { 0 }
    }

    /// # Safety
    ///
    /// `counts` is NULL, or has one for each member for the length of the call.
    pub unsafe fn counts(self, counts: *const usize, name: &'static str) -> Outcome<&'a [usize]> {
        // SAFETY: the caller vouches for that.
        unsafe { array(counts, self.group.size(), name) }
    }

    /// # Safety
    ///
    /// At the root, as for [`CollectiveScope::counts`].
    pub unsafe fn counts_at(self, root: u32, counts: *const usize) -> Outcome<&'a [usize]> {
        // SAFETY: the caller vouches for that.
        unsafe { array(counts, self.at(root, self.group.size()), "counts") }
    }
}

pub(crate) fn total(counts: &[usize]) -> usize {
    counts.iter().fold(0, |sum, &count| sum.saturating_add(count))
}

/// Calls a group's method with whichever kind of operator `op` is.
macro_rules! reduction {
    ($on:ident, $op:ident, $method:ident($($argument:expr)?)) => {
        match $crate::elements::built_in($op) {
            Some(op) => $on.group.$method(op, $($argument)?),
            None => $on.group.$method($on.custom_op($op)?, $($argument)?),
        }
    };
}
pub(crate) use reduction;

/// The body of every collective.
#[inline(always)]
pub(crate) fn collective(
    core: Option<&spinwire_core>,
    group: spinwire_group,
    buffers: Buffers,
    request: Option<&mut MaybeUninit<spinwire_request>>,
    describe: impl FnOnce(CollectiveScope<'_>) -> Outcome<Described<'_>>,
) -> spinwire_result {
    let request = out(request, "request").ok();
    enter(core, |core, Kept { requests, groups, ops, .. }| {
        let group = groups.get(group)?;
        let checked = describe(CollectiveScope { group, ops }).and_then(|it| buffers.check(it));
        // The other members must not wait for this one.
        let checked = checked.inspect_err(|_| lowlevel::refuse(group, core))?;
        launch(core, requests, checked, request)
    })
}

#[inline(never)]
fn launch(
    core: &mut spinwire::Core,
    requests: &mut Handles<Started>,
    (collective, (input, mut output)): (Collective<'_, u8>, Spans),
    request: Option<&mut spinwire_request>,
) -> Outcome {
    if let Some(request) = request {
        *request = requests.add(|_| {
            // SAFETY: they do not overlap, and the request is released only once it has ended or
            // by closing.
            Ok(Started::Collective(unsafe { lowlevel::start(collective, core, input, output) }?))
        })?;
        return Ok(());
    }
    // SAFETY: they are the caller's for the length of the call, and do not overlap.
    let (input, output) = unsafe { (input.map(|input| input.as_ref()), output.as_mut()) };
    Ok(match input {
        Some(input) => collective.run(core, input, output),
        None => collective.run_in_place(core, output),
    }?)
}
