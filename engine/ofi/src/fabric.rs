//! The fabric, and its event queues. Nothing here connects or completes later, so those stay empty.

use std::ffi::{c_char, c_int, c_void};
use std::time::Duration;

use crate::abi::*;
use crate::error::{boundary, unsupported};

table!(OBJECT = { close: close::<fid_fabric>, bind: unsupported, control: unsupported, ops_open: unsupported });
table!(FABRIC = {
    domain: crate::domain::open,
    passive_ep: unsupported,
    eq_open: open_event_queue,
    wait_open: unsupported,
    trywait: unsupported,
});
table!(QUEUE_OBJECT = { close: close::<fid_eq>, bind: unsupported, control: unsupported, ops_open: unsupported });
table!(QUEUE = { read: no_event, readerr: no_event, write: unsupported, sread: await_event, strerror: strerror });

pub unsafe extern "C" fn open(
    _: *mut fi_fabric_attr,
    made: *mut *mut fid_fabric,
    context: *mut c_void,
) -> isize {
    let fid = fid { fclass: FI_CLASS_FABRIC, context, ops: OBJECT.slot() };
    // SAFETY: that is the program's place for it. libfabric fills in the version.
    unsafe {
        made.write(Box::into_raw(Box::new(fid_fabric { fid, ops: FABRIC.slot(), api_version: 0 })))
    };
    0
}

unsafe extern "C" fn close<T>(object: *mut T) -> isize {
    // SAFETY: it is a box from here, which is closed once.
    drop(unsafe { Box::from_raw(object) });
    0
}

unsafe extern "C" fn open_event_queue(
    _: *mut fid_fabric,
    _: *mut c_void,
    made: *mut *mut fid_eq,
    context: *mut c_void,
) -> isize {
    let fid = fid { fclass: FI_CLASS_EQ, context, ops: QUEUE_OBJECT.slot() };
    // SAFETY: that is the program's place for it.
    unsafe { made.write(Box::into_raw(Box::new(fid_eq { fid, ops: QUEUE.slot() }))) };
    0
}

extern "C" fn no_event() -> isize {
    boundary(|| Err(libc::EAGAIN))
}

extern "C" fn await_event(
    _: *mut fid_eq,
    _: *mut u32,
    _: *mut c_void,
    _: usize,
    milliseconds: c_int,
) -> isize {
    boundary(|| {
        // With no time-out it could never end.
        std::thread::sleep(Duration::from_millis(milliseconds.try_into().or(Err(libc::EINVAL))?));
        Err(libc::EAGAIN)
    })
}

extern "C" fn strerror() -> *const c_char {
    c"no error".as_ptr()
}
