//! What all collectives have in common: checking their buffers, and running or starting them.

use std::mem::MaybeUninit;
use std::ptr::NonNull;

use spinwire::lowlevel::{self, BorrowedOperation};
use spinwire::{Collective, Core};

use crate::arguments::{out, span};
use crate::core::{Kept, enter, spinwire_core};
use crate::describing::{Described, Names, spinwire_collective, spinwire_kind};
use crate::elements::element;
use crate::error::spinwire_result::{self, SPINWIRE_ERR_ARGUMENT};
use crate::error::{Fault, Outcome};
use crate::groups::spinwire_group;
use crate::handles::Handles;
use crate::requests::{SPINWIRE_PREPARE, Started, options, spinwire_flags, spinwire_request};

/// The input, unless the collective is in place, and the output.
type Spans = (Option<NonNull<[u8]>>, NonNull<[u8]>);

/// How a collective is made to happen.
pub(crate) enum Form<'a> {
    Blocking,
    /// Where its number goes, and whether it is only prepared.
    Request(&'a mut spinwire_request, bool),
}

impl<'a> Form<'a> {
    #[inline(always)]
    pub fn new(
        flags: spinwire_flags,
        request: Option<&'a mut spinwire_request>,
    ) -> Outcome<Form<'a>> {
        match (request, options(flags, [SPINWIRE_PREPARE])?) {
            (Some(request), [is_prepared]) => Ok(Form::Request(request, is_prepared)),
            (None, [false]) => Ok(Form::Blocking),
            (None, [true]) => Err(Fault::Null("request")),
        }
    }
}

impl spinwire_collective {
    #[inline(always)]
    fn check<'a>(
        &self,
        (collective, counts): Described<'a>,
    ) -> Outcome<(Collective<'a, u8>, Spans)> {
        let element = element(self.r#type)?;
        let (input, output) = (self.input.cast::<u8>(), self.output.cast::<u8>().cast_const());
        let [read, written] = counts.map(|count| count.saturating_mul(element.width()));
        let spans = if input == output {
            (None, span(output, read.max(written), "output")?)
        } else {
            let spans = (span(input, read, "input")?, span(output, written, "output")?);
            let (input, output) = (input.addr(), output.addr());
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

/// The body of every collective.
///
/// # Safety
///
/// The buffers hold as many elements as the collective says, and are the library's while it runs. Its
/// lists have an entry for each block.
#[inline(always)]
pub(crate) unsafe fn collective<const KIND: spinwire_kind>(
    (core, group): (Option<&spinwire_core>, spinwire_group),
    (arguments, names): (Option<&spinwire_collective>, Names),
    flags: spinwire_flags,
    request: Option<&mut MaybeUninit<spinwire_request>>,
) -> spinwire_result {
    let request = out(request, "request").ok();
    enter(
        core,
        #[inline(always)]
        |core, Kept { requests, groups, ops, .. }| {
            let members = groups.get(group)?;
            let checked = arguments.ok_or(Fault::Null("collective")).and_then(
                #[inline(always)]
                |arguments| {
                    // SAFETY: the caller vouches for the lists.
                    let described = unsafe {
                        arguments.describe::<KIND>((groups, group, members), ops, names)
                    }?;
                    Ok((arguments.check(described)?, Form::new(flags, request)?))
                },
            );
            // The other members must not wait for this one.
            let (checked, form) = checked.inspect_err(|_| lowlevel::refuse(members, core))?;
            // SAFETY: the caller vouches for the buffers.
            unsafe { launch(core, requests, checked, form) }
        },
    )
}

/// # Safety
///
/// The spans do not overlap, and are the library's while the collective runs.
#[inline(never)]
unsafe fn launch(
    core: &mut Core,
    requests: &mut Handles<Started>,
    (collective, (input, mut output)): (Collective<'_, u8>, Spans),
    form: Form<'_>,
) -> Outcome {
    if let Form::Request(request, is_prepared) = form {
        // SAFETY: the caller vouches for that, and a running request is released only by closing.
        let operation = unsafe { BorrowedOperation::new(core, collective, input, output) }?;
        return keep(core, requests, operation, (request, is_prepared));
    }
    // SAFETY: the caller vouches for that.
    let (input, output) = unsafe { (input.map(|input| input.as_ref()), output.as_mut()) };
    Ok(match input {
        Some(input) => collective.run(core, input, output),
        None => collective.run_in_place(core, output),
    }?)
}

/// Makes an operation a request, and starts it unless it is only prepared.
pub(crate) fn keep(
    core: &mut Core,
    requests: &mut Handles<Started>,
    mut operation: BorrowedOperation,
    (request, is_prepared): (&mut spinwire_request, bool),
) -> Outcome {
    *request = requests.add(|_| {
        if !is_prepared {
            operation.start(core)?;
        }
        Ok(Started::Collective { operation, is_prepared })
    })?;
    Ok(())
}
