//! Reading a DLPack capsule. It is left unconsumed, so that it keeps its tensor until it is dropped.

use std::ffi::{CStr, c_void};

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCapsule};
use pyo3::{ffi, intern};

use crate::element::{Element, Family};
use crate::error::invalid;
use crate::memory::Layout;

/// Host memory: plain, and pinned for CUDA or ROCm.
const HOST_DEVICES: [i32; 3] = [1, 3, 11];
const IS_READ_ONLY: u64 = 1;
const IS_COPY: u64 = 2;

#[repr(C)]
struct Tensor {
    data: *mut u8,
    device: [i32; 2],
    axes: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    offset: u64,
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    manager: [*mut c_void; 2],
    flags: u64,
    tensor: Tensor,
}

/// The capsule of an object that is one, or can make one.
pub fn capsule_of<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    let py = object.py();
    if object.is_instance_of::<PyCapsule>() {
        return Ok(Some(object.clone()));
    }
    if !object.hasattr(intern!(py, "__dlpack__"))? {
        return Ok(None);
    }
    // A tensor's own capsule would keep the tensor, which may be given other memory meanwhile.
    let alias =
        object.getattr_opt(intern!(py, "detach"))?.map(|detach| detach.call0()).transpose()?;
    let export = alias.as_ref().unwrap_or(object).getattr(intern!(py, "__dlpack__"))?;
    match export.call((), Some(&[("max_version", (1, 0))].into_py_dict(py)?)) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => export.call0().map(Some),
        made => made.map(Some),
    }
}

pub fn layout_of(capsule: &Bound<'_, PyAny>) -> PyResult<Layout> {
    let (py, capsule) = (capsule.py(), capsule.as_ptr());
    // SAFETY: the object is live, and only a capsule of that name is asked for its pointer.
    let named = |name: &CStr| unsafe {
        (ffi::PyCapsule_IsValid(capsule, name.as_ptr()) != 0)
            .then(|| ffi::PyCapsule_GetPointer(capsule, name.as_ptr()))
    };
    // SAFETY: the name says what it points to, and each version 1 has this layout.
    let (tensor, flags) = unsafe {
        match (named(c"dltensor"), named(c"dltensor_versioned").map(|it| it.cast::<Versioned>())) {
            (Some(tensor), _) => (&*tensor.cast::<Tensor>(), 0),
            (_, Some(it)) if (*it).version[0] == 1 => (&(*it).tensor, (*it).flags),
            _ => return Err(invalid(py, "the capsule is no unused one of DLPack 0 or 1")),
        }
    };
    if !HOST_DEVICES.contains(&tensor.device[0]) {
        return Err(invalid(py, "the tensor is on a GPU or another device; copy it to the CPU"));
    } else if tensor.bits % 8 != 0 {
        return Err(invalid(py, "the tensor's elements are no whole bytes"));
    }
    let (mut count, mut is_contiguous) = (1, true);
    for axis in (0..tensor.axes.max(0) as usize).rev() {
        // SAFETY: there is an extent for each axis, and a stride unless those are null.
        let (extent, stride) = unsafe {
            (
                *tensor.shape.add(axis),
                if tensor.strides.is_null() { count } else { *tensor.strides.add(axis) },
            )
        };
        is_contiguous &= extent == 1 || stride == count;
        count = count.saturating_mul(extent);
    }
    let family = match (tensor.code, tensor.lanes) {
        (0, 1) => Family::Signed,
        (1, 1) => Family::Unsigned,
        (2, 1) => Family::Float,
        (4, 1) => Family::BrainFloat,
        (5, 1) => Family::Complex,
        (6, 1) => Family::Bool,
        _ => Family::Opaque,
    };
    let width = usize::from(tensor.bits / 8) * usize::from(tensor.lanes);
    Ok(Layout {
        start: tensor.data.wrapping_add(tensor.offset as usize),
        len: (count as usize).saturating_mul(width),
        element: Element { family, width: width.max(1) },
        is_contiguous: is_contiguous || count == 0,
        is_writable: flags & (IS_READ_ONLY | IS_COPY) == 0,
    })
}
