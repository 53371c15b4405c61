//! Typed messages within a group.

use std::mem::MaybeUninit;

use spinwire::lowlevel::{self, BorrowedMessage, Untyped};
use spinwire::{Claim, Core, Error, Group, Member, Tag, Tags};

use crate::arguments::out;
use crate::core::{Kept, enter, spinwire_core};
use crate::data::spinwire_data;
use crate::elements::{element, spinwire_type};
use crate::error::spinwire_result;
use crate::error::{Fault, Outcome};
use crate::groups::{SPINWIRE_NOBODY, spinwire_group};
use crate::messages::{Report, SPINWIRE_ANY_RANK, one_tag, spinwire_status, tags};
use crate::requests::{
    By, SPINWIRE_NO_WAIT, SPINWIRE_PREPARE, SPINWIRE_SYNCHRONOUS, Started, options, spinwire_flags,
    spinwire_request,
};

/// A message that spinwire_group_probe() has kept from every other receive.
pub type spinwire_claim = u64;

#[inline]
fn member(index: u32) -> Member {
    match index {
        SPINWIRE_ANY_RANK => Member::Any,
        SPINWIRE_NOBODY => Member::Nobody,
        _ => Member::Index(index as usize),
    }
}

#[inline]
fn masked(tag: u64, ignore: u64) -> Tags {
    match tags(tag) {
        Tags::Only(_) => Tags::Masked { tag: Tag(tag), ignore },
        any => any,
    }
}

impl Kept {
    /// Runs a blocking operation.
    ///
    /// # Safety
    ///
    /// As for [`Kept::open`].
    #[inline(always)]
    unsafe fn with(
        &mut self,
        (data, name): (&spinwire_data, &'static str),
        operation: impl FnOnce(&mut Kept, Untyped) -> Outcome,
    ) -> Outcome {
        // SAFETY: the caller vouches for that, and the list outlives the operation.
        let (data, list) = unsafe { self.open(data, name) }?;
        let outcome = operation(self, data);
        self.recycle(list);
        outcome
    }

    /// Keeps what `make` gives as a request, and starts it unless it `is_prepared`.
    ///
    /// # Safety
    ///
    /// As for [`Kept::open`].
    unsafe fn post(
        &mut self,
        (core, group): (&mut Core, spinwire_group),
        (data, name): (&spinwire_data, &'static str),
        is_prepared: bool,
        make: impl FnOnce(&Core, &Group, Untyped) -> spinwire::Result<BorrowedMessage>,
    ) -> Outcome<spinwire_request> {
        // SAFETY: the caller vouches for that, and the request keeps the list.
        let (data, list) = unsafe { self.open(data, name) }?;
        let mut message = make(core, self.groups.get(group)?, data)?;
        self.requests.add(|_| {
            if !is_prepared {
                message.start(core)?;
            }
            Ok(Started::Message { message, list, is_prepared })
        })
    }

    /// # Safety
    ///
    /// As for [`Kept::open`].
    unsafe fn receive_claimed(
        &mut self,
        core: &mut Core,
        claim: spinwire_claim,
        buffer: &spinwire_data,
    ) -> Outcome<spinwire_request> {
        // SAFETY: the caller vouches for that, and the request keeps the list.
        let (buffer, list) = unsafe { self.open(buffer, "buffer") }?;
        self.requests.add(|_| {
            let message = BorrowedMessage::claimed(core, self.claims.take(claim)?, buffer)?;
            Ok(Started::Message { message, list, is_prepared: false })
        })
    }
}

/// Sends a message to the member at index `to`, and returns when its elements may be used again, as
/// spinwire_send() does. It takes SPINWIRE_SYNCHRONOUS.
///
/// For this and the functions below: a message fits only receives in its own group, and those of
/// SPINWIRE_WORLD are the same as spinwire_send()'s. To or from SPINWIRE_NOBODY, an operation succeeds
/// at once and does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_group_send(
    core: Option<&spinwire_core>,
    group: spinwire_group,
    to: u32,
    tag: u64,
    data: spinwire_data,
    flags: spinwire_flags,
) -> spinwire_result {
    enter(core, |core, kept| {
        let ([is_synchronous], tag) = (options(flags, [SPINWIRE_SYNCHRONOUS])?, one_tag(tag)?);
        let send = |kept: &mut Kept, data| match is_synchronous {
            true => Ok(kept.groups.get(group)?.ssend(core, member(to), tag, &data)?),
            false => Ok(kept.groups.get(group)?.send(core, member(to), tag, &data)?),
        };
        // SAFETY: it is the caller's memory for the length of the call.
        unsafe { kept.with((&data, "data"), send) }
    })
}

/// Waits for the oldest message from the member at index `from`, or SPINWIRE_ANY_RANK, whose tag agrees
/// with `tag` in the bits that are not set in `ignore`. One that ends within an element gives
/// SPINWIRE_ERR_PARTIAL_ELEMENT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_group_recv(
    core: Option<&spinwire_core>,
    group: spinwire_group,
    from: u32,
    tag: u64,
    ignore: u64,
    buffer: spinwire_data,
    status: Option<&mut MaybeUninit<spinwire_status>>,
) -> spinwire_result {
    let report = Report::to(status);
    enter(core, |core, kept| {
        let receive = |kept: &mut Kept, mut buffer| {
            report.of(kept.groups.get(group)?.recv(
                core,
                member(from),
                masked(tag, ignore),
                &mut buffer,
            ))
        };
        // SAFETY: it is the caller's memory for the length of the call.
        unsafe { kept.with((&buffer, "buffer"), receive) }
    })
}

/// Sends one message and receives another, whose status it gives. Members that do this with each other
/// never deadlock, whatever the lengths.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_group_sendrecv(
    core: Option<&spinwire_core>,
    group: spinwire_group,
    to: u32,
    send_tag: u64,
    data: spinwire_data,
    from: u32,
    receive_tag: u64,
    buffer: spinwire_data,
    status: Option<&mut MaybeUninit<spinwire_status>>,
) -> spinwire_result {
    let report = Report::to(status);
    enter(core, |core, kept| {
        let both = |kept: &mut Kept, data, mut buffer| {
            let (send, receive) = (
                (member(to), one_tag(send_tag)?, &data),
                (member(from), tags(receive_tag), &mut buffer),
            );
            report.of(kept.groups.get(group)?.sendrecv(core, send, receive))
        };
        // SAFETY: both are the caller's memory for the length of the call.
        unsafe {
            kept.with((&data, "data"), |kept, data| {
                kept.with((&buffer, "buffer"), |kept, buffer| both(kept, data, buffer))
            })
        }
    })
}

/// Starts a spinwire_group_send(), as spinwire_isend() does. It takes SPINWIRE_SYNCHRONOUS and
/// SPINWIRE_PREPARE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_group_isend(
    core: Option<&spinwire_core>,
    group: spinwire_group,
    to: u32,
    tag: u64,
    data: spinwire_data,
    flags: spinwire_flags,
    request: Option<&mut MaybeUninit<spinwire_request>>,
) -> spinwire_result {
    let request = out(request, "request");
    enter(core, |core, kept| {
        let (request, to) = (request?, (member(to), one_tag(tag)?));
        let [is_prepared, is_synchronous] =
            options(flags, [SPINWIRE_PREPARE, SPINWIRE_SYNCHRONOUS])?;
        let make = |core: &Core, group: &Group, data| {
            BorrowedMessage::send(core, group, to, data, is_synchronous)
        };
        // SAFETY: the caller keeps it while the request runs, and a send only reads it.
        *request = unsafe { kept.post((core, group), (&data, "data"), is_prepared, make) }?;
        Ok(())
    })
}

/// Starts a spinwire_group_recv(), as spinwire_irecv() does. It takes SPINWIRE_PREPARE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_group_irecv(
    core: Option<&spinwire_core>,
    group: spinwire_group,
    from: u32,
    tag: u64,
    ignore: u64,
    buffer: spinwire_data,
    flags: spinwire_flags,
    request: Option<&mut MaybeUninit<spinwire_request>>,
) -> spinwire_result {
    let request = out(request, "request");
    enter(core, |core, kept| {
        let (request, [is_prepared]) = (request?, options(flags, [SPINWIRE_PREPARE])?);
        let from = (member(from), masked(tag, ignore));
        let make = |core: &Core, group: &Group, buffer| {
            BorrowedMessage::receive(core, group, from, buffer)
        };
        // SAFETY: the caller leaves it alone while the request runs, which a wait or a cancel ends, as
        // closing does too.
        *request = unsafe { kept.post((core, group), (&buffer, "buffer"), is_prepared, make) }?;
        Ok(())
    })
}

/// Waits for a message that fits, and describes it without receiving it. Its count is in elements of
/// `type`. It takes SPINWIRE_NO_WAIT.
///
/// Unless `claim` is NULL, this is a matched probe: the message is kept for spinwire_recv_claimed(), and
/// to its sender it is matched.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_group_probe(
    core: Option<&spinwire_core>,
    group: spinwire_group,
    from: u32,
    tag: u64,
    ignore: u64,
    r#type: spinwire_type,
    flags: spinwire_flags,
    status: Option<&mut MaybeUninit<spinwire_status>>,
    claim: Option<&mut MaybeUninit<spinwire_claim>>,
) -> spinwire_result {
    let (report, claim) = (Report::to(status), out(claim, "claim").ok());
    enter(core, |core, Kept { groups, claims, .. }| {
        let (group, element) = (groups.get(group)?, element(r#type)?);
        let ([no_wait], wanted) =
            (options(flags, [SPINWIRE_NO_WAIT])?, (member(from), masked(tag, ignore)));
        let Some(claim) = claim else {
            return report.of(lowlevel::probe_as(core, group, wanted, element, !no_wait)
                .transpose()
                .ok_or(Fault::Again)?);
        };
        *claim = claims.add(|_| {
            let found = lowlevel::claim_as(core, group, wanted, element, !no_wait)
                .transpose()
                .ok_or(Fault::Again)?;
            report.of(found.as_ref().map(Claim::status).map_err(Error::clone))?;
            Ok(found?)
        })?;
        Ok(())
    })
}

/// Receives a claimed message, as spinwire_group_recv() does, and releases the claim.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_recv_claimed(
    core: Option<&spinwire_core>,
    claim: spinwire_claim,
    buffer: spinwire_data,
    status: Option<&mut MaybeUninit<spinwire_status>>,
) -> spinwire_result {
    let report = Report::to(status);
    enter(core, |core, kept| {
        // SAFETY: it is the caller's memory for the length of the call, within which the request ends.
        let request = unsafe { kept.receive_claimed(core, claim, &buffer) }?;
        kept.end(core, request, By::Waiting, report)
    })
}

/// Starts a spinwire_recv_claimed().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_irecv_claimed(
    core: Option<&spinwire_core>,
    claim: spinwire_claim,
    buffer: spinwire_data,
    request: Option<&mut MaybeUninit<spinwire_request>>,
) -> spinwire_result {
    let request = out(request, "request");
    enter(core, |core, kept| {
        let request = request?;
        // SAFETY: the caller leaves it alone until the request is released.
        *request = unsafe { kept.receive_claimed(core, claim, &buffer) }?;
        Ok(())
    })
}

/// Drops a claimed message. A sender that still has its bytes gets SPINWIRE_ERR_ABORTED.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_claim_free(
    core: Option<&spinwire_core>,
    claim: spinwire_claim,
) -> spinwire_result {
    enter(core, |_, kept| kept.claims.take(claim).map(drop))
}
