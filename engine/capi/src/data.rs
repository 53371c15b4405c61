//! What a typed message is sent from, or received into.

use std::ffi::c_void;
use std::ptr::NonNull;

use spinwire::lowlevel::{self, Untyped};

use crate::arguments::{TOO_LONG, array, needed, span};
use crate::core::Kept;
use crate::elements::{element, spinwire_type};
use crate::error::Outcome;
use crate::error::spinwire_result::SPINWIRE_ERR_ARGUMENT;

/// The most axes that an array may have.
pub const SPINWIRE_MAX_AXES: usize = 4;

/// The elements of a message, and where they lie. Only the four functions below fill one in. It owns
/// nothing, and a mistake in it is reported by the operation that gets it.
///
/// A message is its elements in order, so the two ends need not have the same layout.
#[repr(C)]
pub struct spinwire_data {
    start: *const c_void,
    element: spinwire_type,
    layout: u32,
    axes: u32,
    first: usize,
    extents: [usize; SPINWIRE_MAX_AXES],
    strides: [usize; SPINWIRE_MAX_AXES],
}

/// A piece of a gather or scatter list. It is laid out as a `struct iovec` is.
#[repr(C)]
pub struct spinwire_piece {
    /// Its first byte.
    pub start: *mut c_void,
    /// Its length in bytes.
    pub len: usize,
}

// The layouts. One that is all zeroes has none.
const CONTIGUOUS: u32 = 1;
const STRIDED: u32 = 2;
const LIST: u32 = 3;
const BAD_SUBARRAY: u32 = 4;

/// The pieces of a list, which stay where they are for as long as a request uses them.
pub(crate) type List = Vec<NonNull<[u8]>>;

impl spinwire_data {
    #[inline]
    fn new(
        layout: u32,
        start: *const c_void,
        count: usize,
        element: spinwire_type,
    ) -> spinwire_data {
        spinwire_data {
            start,
            element,
            layout,
            axes: 1,
            first: 0,
            extents: [count, 0, 0, 0],
            strides: [1, 0, 0, 0],
        }
    }
}

impl Kept {
    /// Checks it. The list must outlive every use of the first, and then goes to [`Kept::recycle`].
    ///
    /// # Safety
    ///
    /// The memory that it names is the library's for as long as an operation uses it.
    #[inline]
    pub unsafe fn open(
        &mut self,
        data: &spinwire_data,
        name: &'static str,
    ) -> Outcome<(Untyped, List)> {
        let &spinwire_data { start, layout, axes, first, extents, strides, .. } = data;
        if !(CONTIGUOUS..=LIST).contains(&layout) {
            return Err(SPINWIRE_ERR_ARGUMENT.because(match layout {
                BAD_SUBARRAY => "a subarray has 1 to 4 axes, and lies within its array",
                _ => "a spinwire_data comes from spinwire_contiguous() or its like",
            }));
        }
        let (width, mut list) = (element(data.element)?.width(), Vec::new());
        let (extents, strides) =
            (extents.get(..axes as usize).ok_or(TOO_LONG)?, &strides[..axes as usize]);
        // SAFETY: the caller vouches for the memory, and for keeping the list.
        let untyped = unsafe {
            match layout {
                LIST => {
                    let pieces = array(start.cast::<spinwire_piece>(), data.extents[0], name)?;
                    lowlevel::room_for(size_of_val(pieces))?;
                    list = self.spare_lists.pop().unwrap_or_default();
                    for piece in pieces {
                        list.push(span(piece.start.cast(), piece.len, "start")?);
                    }
                    Untyped::list(list.as_mut_slice().into(), width)
                }
                STRIDED if !extents.contains(&0) => {
                    let start = needed(NonNull::new(start.cast_mut()), name)?.cast::<u8>();
                    Untyped::strided(
                        start.add(first.checked_mul(width).ok_or(TOO_LONG)?),
                        width,
                        extents,
                        strides,
                    )?
                }
                STRIDED => Untyped::whole(span(start.cast(), 0, name)?, width),
                _ => Untyped::whole(
                    span(start.cast(), data.extents[0].saturating_mul(width), name)?,
                    width,
                ),
            }
        };
        Ok((untyped, list))
    }

    #[inline]
    pub fn recycle(&mut self, mut list: List) {
        if list.capacity() > 0 {
            list.clear();
            self.spare_lists.push(list);
        }
    }
}

/// `count` elements in a row. Any thread.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_contiguous(
    start: *const c_void,
    count: usize,
    r#type: spinwire_type,
) -> spinwire_data {
    spinwire_data::new(CONTIGUOUS, start, count, r#type)
}

/// So many `blocks` of `block` elements, which start `stride` elements apart and do not overlap. A
/// column of a matrix is spinwire_vector(&matrix[column], rows, 1, columns, type). Any thread.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_vector(
    start: *const c_void,
    blocks: usize,
    block: usize,
    stride: usize,
    r#type: spinwire_type,
) -> spinwire_data {
    let (extents, strides) = ([blocks, block, 0, 0], [stride, 1, 0, 0]);
    spinwire_data { axes: 2, extents, strides, ..spinwire_data::new(STRIDED, start, 0, r#type) }
}

/// A part of an array, such as a face. Along each of the `axes`, the array has `shape` elements, and
/// the part has `extents` from `starts` on. The last axis varies fastest. Any thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_subarray(
    array: *const c_void,
    axes: usize,
    shape: *const usize,
    starts: *const usize,
    extents: *const usize,
    r#type: spinwire_type,
) -> spinwire_data {
    let describe = || {
        (1..=SPINWIRE_MAX_AXES).contains(&axes).then_some(())?;
        // SAFETY: they are the caller's arrays for the length of the call.
        let [shape, starts, extents] =
            [shape, starts, extents].map(|list| unsafe { self::array(list, axes, "") }.ok());
        let (mut data, mut stride) = (spinwire_data::new(STRIDED, array, 0, r#type), 1_usize);
        for axis in (0..axes).rev() {
            let (whole, start, extent) = (shape?[axis], starts?[axis], extents?[axis]);
            start.checked_add(extent).filter(|&end| end <= whole)?;
            (data.extents[axis], data.strides[axis]) = (extent, stride);
            data.first = data.first.checked_add(start.checked_mul(stride)?)?;
            stride = stride.checked_mul(whole)?;
        }
        Some(spinwire_data { axes: axes as u32, ..data })
    };
    describe().unwrap_or(spinwire_data::new(BAD_SUBARRAY, array, 0, r#type))
}

/// The elements in `count` pieces, one after another. Those of a receive do not overlap. An operation
/// copies the list, so only the pieces have to stay. Any thread.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_list(
    pieces: *const spinwire_piece,
    count: usize,
    r#type: spinwire_type,
) -> spinwire_data {
    spinwire_data::new(LIST, pieces.cast(), count, r#type)
}
