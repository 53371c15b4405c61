//! Tagged messages of bytes, among all ranks.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use spinwire::lowlevel;
use spinwire::{Error, FabricKind, Rank, Source, Status, Tag, Tags};

use crate::arguments::{array, out, span};
use crate::core::{enter, spinwire_core};
use crate::error::spinwire_result::{self, SPINWIRE_ERR_ARGUMENT};
use crate::error::{Fault, Outcome};
use crate::requests::{Plain, spinwire_request};

/// As the source of a receive: any rank, this core included.
pub const SPINWIRE_ANY_RANK: u32 = u32::MAX;
/// As the tag of a receive: any. All other values are the program's.
pub const SPINWIRE_ANY_TAG: u64 = u64::MAX;

/// Describes a message. Wherever an operation fills one in, it may be given NULL.
#[repr(C)]
#[derive(Default)]
pub struct spinwire_status {
    /// Its tag.
    pub tag: u64,
    /// Its length in bytes. After SPINWIRE_ERR_TRUNCATED, that is more than was received.
    pub len: usize,
    /// The rank in the job of who sent it or, for a send, of who it went to.
    pub rank: u32,
    /// That rank's index in the message's group. It is 0 after an error.
    pub index: u32,
    /// Its length in elements. It is 0 after an error.
    pub count: usize,
}

/// Where a status is to go, if anywhere.
pub(crate) struct Report<'a>(Option<&'a mut spinwire_status>);

impl<'a> Report<'a> {
    #[inline]
    pub fn to(status: Option<&'a mut MaybeUninit<spinwire_status>>) -> Report<'a> {
        Report(out(status, "status").ok())
    }

    #[inline]
    pub fn of(self, result: spinwire::Result<Status>) -> Outcome {
        match (self.0, &result) {
            (Some(status), &Ok(Status { rank, tag, len, count, index, .. })) => {
                *status =
                    spinwire_status { tag: tag.0, len, rank: rank.0, index: index as u32, count }
            }
            (
                Some(status),
                &Err(
                    Error::Truncated { rank, tag, len, .. }
                    | Error::PartialElement { rank, tag, len, .. },
                ),
            ) => (status.tag, status.len, status.rank) = (tag.0, len, rank.0),
            _ => {}
        }
        Ok(result.map(drop)?)
    }

    /// For a reply, which has only a length.
    pub fn of_len(self, len: usize) {
        self.0.into_iter().for_each(|status| (status.len, status.count) = (len, len));
    }
}

#[inline]
fn source(from: u32) -> Source {
    if from == SPINWIRE_ANY_RANK { Source::Any } else { Rank(from).into() }
}

#[inline]
pub(crate) fn tags(tag: u64) -> Tags {
    if tag == SPINWIRE_ANY_TAG { Tags::Any } else { Tag(tag).into() }
}

#[inline]
pub(crate) fn one_tag(tag: u64) -> Outcome<Tag> {
    match tags(tag) {
        Tags::Only(tag) => Ok(tag),
        _ => Err(SPINWIRE_ERR_ARGUMENT.because("a send cannot have SPINWIRE_ANY_TAG")),
    }
}

/// Sends a message, and returns when `data` may be used again. Up to 8 KiB, that is without waiting
/// for a receive. Messages between two ranks arrive exactly once, and are matched in order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_send(
    core: Option<&spinwire_core>,
    to: u32,
    tag: u64,
    data: *const c_void,
    len: usize,
) -> spinwire_result {
    enter(core, |core, _| {
        // SAFETY: it is the caller's buffer for the length of the call.
        let data = unsafe { array(data.cast(), len, "data") }?;
        Ok(core.send(Rank(to), one_tag(tag)?, data)?)
    })
}

/// Waits for the oldest message that fits `from` and `tag`, and writes it to `buffer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_recv(
    core: Option<&spinwire_core>,
    from: u32,
    tag: u64,
    buffer: *mut c_void,
    capacity: usize,
    status: Option<&mut MaybeUninit<spinwire_status>>,
) -> spinwire_result {
    let report = Report::to(status);
    enter(core, |core, _| {
        // SAFETY: it is the caller's buffer for the length of the call, which only writes it.
        let buffer = unsafe { span(buffer.cast(), capacity, "buffer")?.as_mut() };
        report.of(core.recv(source(from), tags(tag), buffer))
    })
}

/// Waits for a message that fits, and describes it without receiving it.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_probe(
    core: Option<&spinwire_core>,
    from: u32,
    tag: u64,
    status: Option<&mut MaybeUninit<spinwire_status>>,
) -> spinwire_result {
    let report = Report::to(status);
    enter(core, |core, _| report.of(core.probe(source(from), tags(tag))))
}

/// Like spinwire_probe(), but polls once and then returns SPINWIRE_AGAIN if there is none.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_try_probe(
    core: Option<&spinwire_core>,
    from: u32,
    tag: u64,
    status: Option<&mut MaybeUninit<spinwire_status>>,
) -> spinwire_result {
    let report = Report::to(status);
    enter(core, |core, _| {
        let found = core.try_probe(source(from), tags(tag)).transpose();
        report.of(found.ok_or(Fault::Again)?)
    })
}

/// Starts a send. `data` must stay as it is until the request has been released.
///
/// It needs no further call to leave. The first eight to each peer since the last poll go at once.
/// Later short ones may be packed together, and arrive within about 200 microseconds. To pack them
/// all behind one doorbell, use spinwire_batch_begin().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_isend(
    core: Option<&spinwire_core>,
    to: u32,
    tag: u64,
    data: *const c_void,
    len: usize,
    request: Option<&mut MaybeUninit<spinwire_request>>,
) -> spinwire_result {
    let request = out(request, "request");
    enter(core, |core, kept| {
        let (request, tag) = (request?, one_tag(tag)?);
        // SAFETY: the caller keeps it until the request is released, and a send only reads it.
        let data = unsafe { lowlevel::borrow(span(data.cast(), len, "data")?) };
        *request = kept
            .plain
            .add(|_| Ok(Plain { request: core.isend(Rank(to), tag, data), is_receive: false }))?;
        Ok(())
    })
}

/// Starts a receive. `buffer` is the library's until the request has been released.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_irecv(
    core: Option<&spinwire_core>,
    from: u32,
    tag: u64,
    buffer: *mut c_void,
    capacity: usize,
    request: Option<&mut MaybeUninit<spinwire_request>>,
) -> spinwire_result {
    let request = out(request, "request");
    enter(core, |core, kept| {
        let request = request?;
        // SAFETY: the caller leaves it alone until the request is released, by a wait or by
        // cancelling, which closing does too.
        let buffer = unsafe { lowlevel::borrow(span(buffer.cast(), capacity, "buffer")?) };
        let start = |_| {
            Ok(Plain { request: core.irecv(source(from), tags(tag), buffer), is_receive: true })
        };
        *request = kept.plain.add(start)?;
        Ok(())
    })
}

/// Waits until every message and one-way call so far has reached its peer. Reports, once, those
/// that could not be delivered.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_flush(core: Option<&spinwire_core>) -> spinwire_result {
    enter(core, |core, _| Ok(core.flush()?))
}

/// Opens a batch scope. Until its end, sends and started calls are packed together, and leave behind
/// one doorbell. They leave earlier if they fill a batch, and at any operation that polls or waits.
/// Scopes may be nested.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_batch_begin(core: Option<&spinwire_core>) -> spinwire_result {
    enter(core, |core, _| {
        lowlevel::begin_batch(core);
        Ok(())
    })
}

/// Ends the innermost batch scope. It is an error if there is none.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_batch_end(core: Option<&spinwire_core>) -> spinwire_result {
    let unopened = SPINWIRE_ERR_ARGUMENT.because("no batch scope is open");
    enter(core, |core, _| if lowlevel::end_batch(core) { Ok(()) } else { Err(unopened) })
}

/// Names the fabric that carries messages to `rank`: "shm", "verbs", "udp", "xdp", or else "none".
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_fabric_to(
    core: Option<&spinwire_core>,
    rank: u32,
    name: Option<&mut MaybeUninit<*const c_char>>,
) -> spinwire_result {
    let name = out(name, "name");
    enter(core, |core, _| {
        let known = [c"shm", c"verbs", c"udp", c"xdp"];
        let own = core.fabric_to(Rank(rank)).map(FabricKind::name).unwrap_or_default();
        let found = known.into_iter().find(|known| known.to_bytes() == own.as_bytes());
        *name? = found.unwrap_or(c"none").as_ptr();
        Ok(())
    })
}
