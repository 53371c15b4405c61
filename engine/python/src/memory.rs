//! A Python object's bytes, which stay where they are for as long as this holds them.

use std::ffi::CStr;
use std::ptr::NonNull;

use pyo3::exceptions::{PyMemoryError, PyTypeError};
use pyo3::ffi;
use pyo3::prelude::*;

use crate::dlpack;
use crate::element::Element;
use crate::error::invalid;

pub struct Layout {
    pub start: *mut u8,
    pub len: usize,
    pub element: Element,
    pub is_contiguous: bool,
    pub is_writable: bool,
}

/// In a box, since an exporter may point into it.
struct View(Box<ffi::Py_buffer>);

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: it has been filled, and is released once.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&mut *self.0) });
    }
}

#[allow(dead_code, reason = "they are only held")]
enum Owner {
    View(View),
    Capsule(Py<PyAny>),
    Copy(Vec<u8>),
}

/// Dropping it may run any Python code, so that is never done under a core's lock.
pub struct Memory {
    bytes: NonNull<[u8]>,
    pub element: Element,
    _owner: Owner,
}

// SAFETY: the bytes belong to no thread, and their owner is let go of only through the interpreter.
unsafe impl Send for Memory {}

fn view_of(object: &Bound<'_, PyAny>) -> PyResult<(Layout, Owner)> {
    let mut view = Box::new(ffi::Py_buffer::new());
    // SAFETY: the object is live. A view that has been filled has a format that is null or a C string.
    let (view, format, is_contiguous) = unsafe {
        if ffi::PyObject_GetBuffer(object.as_ptr(), &mut *view, ffi::PyBUF_RECORDS_RO) != 0 {
            return Err(PyErr::fetch(object.py()));
        }
        let format = if view.format.is_null() { c"B" } else { CStr::from_ptr(view.format) };
        let is_contiguous = ffi::PyBuffer_IsContiguous(&*view, b'C' as _) != 0;
        (View(view), format.to_bytes(), is_contiguous)
    };
    let element = Element::of_format(format, view.0.itemsize as usize)
        .ok_or_else(|| invalid(object.py(), "the array holds Python objects; pickle them first"))?;
    let ffi::Py_buffer { buf, len, readonly, .. } = *view.0;
    let layout = Layout {
        start: buf.cast(),
        len: len as usize,
        element,
        is_contiguous,
        is_writable: readonly == 0,
    };
    Ok((layout, Owner::View(view)))
}

impl Memory {
    pub fn of(object: &Bound<'_, PyAny>, is_written: bool) -> PyResult<Memory> {
        // SAFETY: the object is live.
        let (layout, owner) = if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } != 0 {
            view_of(object)?
        } else if let Some(capsule) = dlpack::capsule_of(object)? {
            (dlpack::layout_of(&capsule)?, Owner::Capsule(capsule.unbind()))
        } else {
            let name = object.get_type().name()?;
            return Err(PyTypeError::new_err(format!(
                "expected an array, a tensor or another buffer, not {name}"
            )));
        };
        let problem = match NonNull::new(layout.start).or((layout.len == 0).then(NonNull::dangling))
        {
            _ if !layout.is_contiguous => {
                "the array is not contiguous in C's order; give a copy that is"
            }
            _ if is_written && !layout.is_writable => {
                "the array is read-only, and would be written"
            }
            None => "the array has no memory",
            Some(start) => {
                let bytes = NonNull::slice_from_raw_parts(start, layout.len);
                return Ok(Memory { bytes, element: layout.element, _owner: owner });
            }
        };
        Err(invalid(object.py(), problem))
    }

    pub fn bytes(&self) -> NonNull<[u8]> {
        self.bytes
    }

    pub fn to_vec(&self) -> PyResult<Vec<u8>> {
        let mut copy = Vec::new();
        copy.try_reserve_exact(self.bytes.len()).map_err(|_| PyMemoryError::new_err(()))?;
        // SAFETY: the owner keeps the bytes. A thread that writes them meanwhile is the program's mistake.
        copy.extend_from_slice(unsafe { self.bytes.as_ref() });
        Ok(copy)
    }

    /// This, or a copy if it shares any byte with `other`.
    pub fn apart_from(self, other: &Memory) -> PyResult<Memory> {
        let range = |it: &Memory| it.bytes.addr().get()..it.bytes.addr().get() + it.bytes.len();
        if range(&self).start >= range(other).end || range(other).start >= range(&self).end {
            return Ok(self);
        }
        self.copied()
    }

    pub fn copied(self) -> PyResult<Memory> {
        let mut copy = self.to_vec()?;
        Ok(Memory {
            bytes: NonNull::from(&mut copy[..]),
            element: self.element,
            _owner: Owner::Copy(copy),
        })
    }
}
