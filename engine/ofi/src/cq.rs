//! Completion queues. They grow as needed, and reading one makes progress.

use std::collections::VecDeque;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::null_mut;

use spinwire::Rank;

use crate::abi::*;
use crate::domain::{Domain, Object, State};
use crate::error::{Outcome, boundary, counting, require, unsupported};
use crate::info::MAX_ERR_DATA;
use crate::local::copy_text;

table!(OBJECT = { close: close, bind: unsupported, control: unsupported, ops_open: unsupported });
table!(QUEUE = {
    read: read,
    readfrom: read_from,
    readerr: read_error,
    sread: await_entries,
    sreadfrom: await_entries_from,
    signal: signal,
    strerror: strerror,
});

/// The words in an entry of each format. Each is the start of the tagged one.
const WORDS: [usize; 5] = [1, 1, 3, 5, 6];
/// From this version of the API on, an error entry is followed by its source's address.
const HAS_SOURCE: u32 = 1 << 16 | 20;
/// From this one on, it has `err_data_size`.
const HAS_SIZE: u32 = 1 << 16 | 5;
/// A queue that has entries still has the core polled once in so many reads.
const POLL_EVERY: u32 = 16;

type Cq = Object<fid_cq>;

#[derive(Clone, Copy)]
pub struct Entry {
    pub entry: fi_cq_tagged_entry,
    pub source: Option<Rank>,
}

pub struct Failure {
    pub entry: Entry,
    pub number: c_int,
    /// The bytes that did not fit.
    pub overflow: usize,
    pub text: String,
}

pub struct Queue {
    pub entries: VecDeque<Entry>,
    /// Each with the number of entries that have ever been written before it.
    failures: VecDeque<(u64, Failure)>,
    entries_read: u64,
    words: usize,
    reads: u32,
    is_signalled: bool,
    /// That of the last failure that was read.
    text: CString,
}

impl Queue {
    pub fn push_failure(&mut self, failure: Failure) {
        self.failures.push_back((self.entries_read + self.entries.len() as u64, failure));
    }
}

pub fn check_wait_object(kind: c_int) -> Outcome {
    require([FI_WAIT_NONE, FI_WAIT_UNSPEC, FI_WAIT_YIELD].contains(&kind), libc::ENOSYS)
}

pub extern "C" fn open(
    domain: &Domain,
    attributes: &mut fi_cq_attr,
    made: &mut *mut Cq,
    context: *mut c_void,
) -> isize {
    boundary(|| {
        check_wait_object(attributes.wait_obj)?;
        require((0..=FI_CQ_FORMAT_TAGGED).contains(&attributes.format), libc::EINVAL)?;
        attributes.format = attributes.format.max(1);
        let queue = Queue {
            entries: VecDeque::with_capacity(attributes.size.clamp(1024, 1 << 16)),
            failures: VecDeque::new(),
            entries_read: 0,
            words: WORDS[attributes.format as usize],
            reads: 0,
            is_signalled: false,
            text: CString::default(),
        };
        let index = domain.with(|state| state.queues.insert(queue));
        let fid = fid { fclass: FI_CLASS_CQ, context, ops: OBJECT.slot() };
        *made = Object::new(fid_cq { fid, ops: QUEUE.slot() }, domain, index);
        Ok(())
    })
}

unsafe extern "C" fn close(cq: *mut Cq) -> isize {
    // SAFETY: the program closes it once.
    unsafe {
        Object::close(cq, |state, index| {
            let is_bound = state.endpoint.queues.iter().flatten().any(|bound| bound.index == index);
            require(!is_bound, libc::EBUSY).map(|()| drop(state.queues.remove(index)))
        })
    }
}

impl State {
    fn address_of(&self, source: Option<Rank>) -> u64 {
        source
            .and_then(|rank| self.vectors[self.endpoint.vector?].number(rank))
            .unwrap_or(FI_ADDR_NOTAVAIL)
    }

    /// # Safety
    ///
    /// `entries` has room for `most` in the queue's format, and `sources` too unless it is null.
    #[inline(always)]
    unsafe fn read(
        &mut self,
        index: usize,
        entries: *mut u64,
        most: usize,
        sources: *mut u64,
    ) -> Outcome<usize> {
        let queue = &mut self.queues[index];
        queue.reads = queue.reads.wrapping_add(1);
        if queue.entries.is_empty() || queue.reads.is_multiple_of(POLL_EVERY) {
            self.progress();
        }
        let queue = &mut self.queues[index];
        // Entries and errors come in the order in which they were written.
        let before_error =
            queue.failures.front().map(|(place, _)| place.saturating_sub(queue.entries_read));
        let (words, count) = match before_error.map_or(queue.entries.len(), |count| count as usize)
        {
            0 => return Err(if before_error.is_some() { FI_EAVAIL } else { libc::EAGAIN }),
            ready => (queue.words, ready.min(most)),
        };
        queue.entries_read += count as u64;
        for at in 0..count {
            let Some(Entry { entry, source }) = self.queues[index].entries.pop_front() else {
                break;
            };
            // SAFETY: the caller vouches for the room.
            unsafe {
                match words {
                    6 => entries.add(6 * at).cast::<fi_cq_tagged_entry>().write(entry),
                    _ => entries.add(words * at).copy_from((&raw const entry).cast(), words),
                }
                (!sources.is_null()).then(|| sources.add(at).write(self.address_of(source)));
            }
        }
        Ok(count)
    }
}

unsafe extern "C" fn read(cq: &Cq, entries: *mut u64, most: usize) -> isize {
    counting(|| {
        // SAFETY: the program vouches for the room.
        cq.domain().with(|state| unsafe { state.read(cq.index, entries, most, null_mut()) })
    })
}

unsafe extern "C" fn read_from(
    cq: &Cq,
    entries: *mut u64,
    most: usize,
    sources: *mut u64,
) -> isize {
    // SAFETY: the program vouches for the room.
    counting(|| cq.domain().with(|state| unsafe { state.read(cq.index, entries, most, sources) }))
}

unsafe extern "C" fn await_entries(
    cq: &Cq,
    entries: *mut u64,
    most: usize,
    condition: *const c_void,
    milliseconds: c_int,
) -> isize {
    // SAFETY: the program vouches for the room.
    unsafe { await_entries_from(cq, entries, most, null_mut(), condition, milliseconds) }
}

unsafe extern "C" fn await_entries_from(
    cq: &Cq,
    entries: *mut u64,
    most: usize,
    sources: *mut u64,
    _condition: *const c_void,
    milliseconds: c_int,
) -> isize {
    let ready = |state: &mut State| {
        // SAFETY: the program vouches for the room.
        let read = unsafe { state.read(cq.index, entries, most, sources) };
        (read != Err(libc::EAGAIN) || std::mem::take(&mut state.queues[cq.index].is_signalled))
            .then_some(read)
    };
    counting(|| cq.domain().wait(milliseconds, ready).unwrap_or(Err(libc::EAGAIN)))
}

extern "C" fn signal(cq: &Cq) -> isize {
    boundary(|| {
        cq.domain().with(|state| state.queues[cq.index].is_signalled = true);
        Ok(())
    })
}

unsafe extern "C" fn read_error(cq: &Cq, out: *mut fi_cq_err_entry, _flags: u64) -> isize {
    let version = cq.domain().api_version;
    let take = |state: &mut State| {
        let (_, Failure { entry, number, overflow, text }) =
            state.queues[cq.index].failures.pop_front().ok_or(libc::EAGAIN)?;
        let source = state.address_of(entry.source);
        let kept = &mut state.queues[cq.index].text;
        *kept = CString::new(Vec::from_iter(
            text.bytes().filter(|&byte| byte != 0).take(MAX_ERR_DATA - 1),
        ))
        .unwrap_or_default();
        // SAFETY: the program's entry is as long as its version of the API says, and `err_data` as its size.
        unsafe {
            out.cast::<fi_cq_tagged_entry>().write(entry.entry);
            ((*out).olen, (*out).err, (*out).prov_errno) = (overflow, number, number);
            if version >= HAS_SIZE && (*out).err_data_size > 0 && !(*out).err_data.is_null() {
                (*out).err_data_size =
                    copy_text(kept.as_bytes(), (*out).err_data.cast(), (*out).err_data_size);
            } else {
                // Programs use one entry again and again, so a size here would make this their buffer.
                (*out).err_data = kept.as_ptr().cast_mut().cast();
            }
            (version >= HAS_SOURCE).then(|| out.add(1).cast::<u64>().write(source));
        }
        Ok(1)
    };
    counting(|| cq.domain().with(take))
}

unsafe extern "C" fn strerror(
    _: &Cq,
    number: c_int,
    data: *const c_char,
    text: *mut c_char,
    room: usize,
) -> *const c_char {
    // SAFETY: `data` is null or from an error entry, and the program vouches for the room.
    unsafe {
        let whole = if data.is_null() { libc::strerror(number) } else { data };
        if text.is_null() || copy_text(CStr::from_ptr(whole).to_bytes(), text, room) == 0 {
            whole
        } else {
            text
        }
    }
}
