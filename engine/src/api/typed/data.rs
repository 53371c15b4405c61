//! What a typed message is sent from, and received into.

use std::ptr::NonNull;

use zerocopy::IntoBytes;

use super::strided::{Strided, StridedMut};
use crate::error::{Error, Result};
use crate::memory::{Buffer, MAX_AXES, Place, Runs};
use crate::reduction::Plain;

/// What a typed message is sent from: a slice, an array or a vector of [`Plain`] elements, a
/// [`Strided`] view, a [`Buffer`], or a reference to one of those. For one value, use `&[value]`.
///
/// A message is its elements in order, so the two ends need not have the same layout.
#[diagnostic::on_unimplemented(
    note = "send a slice, an array, a vector or a strided view of `Plain` elements; for one value, `&[value]`"
)]
pub trait Data: Sealed {
    /// What it holds.
    type Element: Plain;

    /// The bytes in an element.
    #[doc(hidden)]
    #[inline(always)]
    fn width(&self) -> usize {
        width_of::<Self::Element>()
    }

    /// The bytes may be read for as long as this is borrowed.
    #[doc(hidden)]
    fn place(&self) -> Place;
}

/// What a typed message is received into: any [`Data`] that may be written.
pub trait DataMut: Data + SealedMut {
    /// The bytes may be written for as long as this is borrowed.
    #[doc(hidden)]
    fn place_mut(&mut self) -> Place;
}

/// [`Data`] that only refers to its elements, as a [`Scope`](crate::Scope) needs: a reference, or a
/// strided view.
#[diagnostic::on_unimplemented(note = "a scope borrows its buffers: pass `&data` or `&mut data`")]
pub trait Borrowed: Data + SealedBorrowed {}

/// Public only in name, as are the next two, so that those traits cannot be implemented elsewhere.
pub trait Sealed {}
pub trait SealedMut {}
pub trait SealedBorrowed {}

#[inline(always)]
pub(super) const fn width_of<T>() -> usize {
    const { assert!(size_of::<T>() > 0, "an element must have at least one byte") };
    size_of::<T>()
}

macro_rules! contiguous {
    ($([$($parameters:tt)*] $type:ty: $element:ty;)+) => {$(
        impl<$($parameters)*> Sealed for $type {}
        impl<$($parameters)*> SealedMut for $type {}

        impl<$($parameters)*> Data for $type {
            type Element = $element;

            #[inline(always)]
            fn place(&self) -> Place {
                Place::Whole(self[..].as_bytes().into())
            }
        }

        impl<$($parameters)*> DataMut for $type {
            #[inline(always)]
            fn place_mut(&mut self) -> Place {
                Place::Whole(self[..].as_mut_bytes().into())
            }
        }
    )+};
}

contiguous! {
    [T: Plain] [T]: T;
    [T: Plain, const N: usize] [T; N]: T;
    [T: Plain] Vec<T>: T;
    [T: Plain] Box<[T]>: T;
    [] Buffer: u8;
}

macro_rules! references {
    ($($type:ty),+) => {$(
        impl<D: Data + ?Sized> Sealed for $type {}
        impl<D: Data + ?Sized> SealedBorrowed for $type {}
        impl<D: Data + ?Sized> Borrowed for $type {}

        impl<D: Data + ?Sized> Data for $type {
            type Element = D::Element;

            #[inline(always)]
            fn width(&self) -> usize {
                D::width(self)
            }

            #[inline(always)]
            fn place(&self) -> Place {
                D::place(self)
            }
        }
    )+};
}

references!(&D, &mut D);

impl<D: DataMut + ?Sized> SealedMut for &mut D {}

impl<D: DataMut + ?Sized> DataMut for &mut D {
    #[inline(always)]
    fn place_mut(&mut self) -> Place {
        D::place_mut(self)
    }
}

macro_rules! views {
    ($($view:ident),+) => {$(
        impl<T: Plain, const N: usize> Sealed for $view<'_, T, N> {}
        impl<T: Plain, const N: usize> SealedBorrowed for $view<'_, T, N> {}
        impl<T: Plain, const N: usize> Borrowed for $view<'_, T, N> {}

        impl<T: Plain, const N: usize> Data for $view<'_, T, N> {
            type Element = T;

            #[inline]
            fn place(&self) -> Place {
                self.0.place()
            }
        }
    )+};
}

views!(Strided, StridedMut);

impl<T: Plain, const N: usize> SealedMut for StridedMut<'_, T, N> {}

impl<T: Plain, const N: usize> DataMut for StridedMut<'_, T, N> {
    #[inline]
    fn place_mut(&mut self) -> Place {
        self.0.place()
    }
}

/// [`Data`] whose type and layout are known only at run time.
#[derive(Clone, Copy)]
pub struct Untyped {
    place: Place,
    width: usize,
}

impl Untyped {
    /// Elements of `width` bytes in one piece.
    ///
    /// # Safety
    ///
    /// The bytes stay for as long as this, its copies and any request on it. Nothing else writes them
    /// during an operation on it. If that is a receive, they may be written, and nothing else reads them.
    #[inline]
    pub unsafe fn whole(bytes: NonNull<[u8]>, width: usize) -> Untyped {
        Untyped { place: Place::Whole(bytes), width: width.max(1) }
    }

    /// The same in a list of pieces.
    ///
    /// # Safety
    ///
    /// As for [`Untyped::whole`], of the list and each piece. Those of a receive do not overlap.
    pub unsafe fn list(pieces: NonNull<[NonNull<[u8]>]>, width: usize) -> Untyped {
        Untyped { place: Place::List(pieces), width: width.max(1) }
    }

    /// The same in an array of up to four axes, each with its extent and its stride in elements. The
    /// last stride is 1, and each other one clears the axes after it.
    ///
    /// # Safety
    ///
    /// As for [`Untyped::whole`], of those elements.
    pub unsafe fn strided(
        start: NonNull<u8>,
        width: usize,
        extents: &[usize],
        strides: &[usize],
    ) -> Result<Untyped> {
        let clears = |inner: usize, (&extent, &stride): (&usize, &usize)| match extent {
            0 | 1 => Some(inner),
            _ => (extent - 1).checked_mul(stride)?.checked_add(inner).filter(|_| stride >= inner),
        };
        let span = extents.iter().zip(strides).rev().try_fold(1, clears);
        let fits = span
            .and_then(|span| span.checked_mul(width))
            .is_some_and(|len| len <= isize::MAX as usize);
        if extents.len() > MAX_AXES
            || extents.len() != strides.len()
            || strides.last() != Some(&1)
            || !fits
        {
            return Err(Error::invalid_with(
                "a strided layout has 1 to 4 axes, and must not overlap itself",
                format_args!("its extents are {extents:?}, and its strides {strides:?}"),
            ));
        }
        let width = width.max(1);
        Ok(Untyped { place: Place::of_runs(start, Runs::of(width, extents, strides)), width })
    }
}

impl Sealed for Untyped {}
impl SealedMut for Untyped {}

impl Data for Untyped {
    type Element = u8;

    #[inline(always)]
    fn width(&self) -> usize {
        self.width
    }

    #[inline(always)]
    fn place(&self) -> Place {
        self.place
    }
}

impl DataMut for Untyped {
    #[inline(always)]
    fn place_mut(&mut self) -> Place {
        self.place
    }
}

impl std::fmt::Debug for Untyped {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Untyped").field("width", &self.width).finish_non_exhaustive()
    }
}
