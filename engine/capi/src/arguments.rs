//! Turning what C passes into what Rust takes, and back.

use std::ffi::{CStr, CString, c_char, c_void};
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use crate::error::spinwire_result::SPINWIRE_ERR_ARGUMENT;
use crate::error::{Fault, Outcome};

pub(crate) const TOO_LONG: Fault =
    SPINWIRE_ERR_ARGUMENT.because("a length is beyond any buffer's; was it negative?");

#[inline]
pub(crate) fn needed<T>(pointer: Option<T>, name: &'static str) -> Outcome<T> {
    pointer.ok_or(Fault::Null(name))
}

/// Where an operation writes a result, which is zero until it does.
#[inline]
pub(crate) fn out<'a, T: Default>(
    place: Option<&'a mut MaybeUninit<T>>,
    name: &'static str,
) -> Outcome<&'a mut T> {
    needed(place, name).map(|place| place.write(T::default()))
}

/// An array that has been checked as far as it can be.
#[inline]
pub(crate) fn span<T>(start: *const T, len: usize, name: &'static str) -> Outcome<NonNull<[T]>> {
    if len > isize::MAX as usize / size_of::<T>() {
        return Err(TOO_LONG);
    }
    let start = if len == 0 { Some(NonNull::dangling()) } else { NonNull::new(start.cast_mut()) };
    needed(start, name).map(|start| NonNull::slice_from_raw_parts(start, len))
}

/// # Safety
///
/// `start` is NULL, or has `len` elements that nothing changes during `'a`.
#[inline]
pub(crate) unsafe fn array<'a, T>(
    start: *const T,
    len: usize,
    name: &'static str,
) -> Outcome<&'a [T]> {
    // SAFETY: the caller vouches for that.
    span(start, len, name).map(|span| unsafe { span.as_ref() })
}

/// An array that results are written to, unless it is NULL.
///
/// # Safety
///
/// `start` is NULL, or has room for `len` elements that nothing else uses during `'a`.
pub(crate) unsafe fn results<'a, T>(start: *mut T, len: usize) -> Option<&'a mut [MaybeUninit<T>]> {
    // SAFETY: the caller vouches for that.
    NonNull::new(start)
        .map(|start| unsafe { std::slice::from_raw_parts_mut(start.as_ptr().cast(), len) })
}

/// # Safety
///
/// `start` is NULL, or a C string that nothing changes during `'a`.
pub(crate) unsafe fn text<'a>(start: *const c_char, name: &'static str) -> Outcome<&'a str> {
    if start.is_null() {
        return Err(Fault::Null(name));
    }
    // SAFETY: the caller vouches for that.
    let text = unsafe { CStr::from_ptr(start) }.to_str();
    text.map_err(|_| Fault::Own(SPINWIRE_ERR_ARGUMENT, format!("`{name}` is not UTF-8").into()))
}

/// One line, in which control characters are spelt out.
pub(crate) fn c_text(text: impl Display) -> CString {
    let mut line = String::new();
    for c in text.to_string().chars() {
        if c.is_control() { line.extend(c.escape_default()) } else { line.push(c) }
    }
    CString::new(line).unwrap_or_default()
}

/// What comes with a callback, and goes back to it.
#[derive(Clone, Copy)]
pub(crate) struct Arg(*mut c_void);

// SAFETY: nothing here follows the pointer, and the header says on which threads a callback runs.
unsafe impl Send for Arg {}
// SAFETY: as for `Send`.
unsafe impl Sync for Arg {}

impl Arg {
    pub fn new(arg: *mut c_void) -> Arg {
        Arg(arg)
    }

    /// A closure that calls this captures the whole `Arg`, and so is `Send`.
    pub fn get(self) -> *mut c_void {
        self.0
    }
}

/// Makes a handle, which `Option<Box<T>>` takes back.
pub(crate) fn handle<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}
