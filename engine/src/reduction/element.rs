//! The types that messages and collectives carry.

use std::any::type_name as name_of;
use std::fmt;

use half::{bf16, f16};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::arithmetic::{LOCATED, Scalar};

/// Plain data, which typed messages and collectives carry as it lies in memory: every [`Element`],
/// and any type with these derives from `zerocopy` 0.8. They refuse a struct with padding.
///
/// ```
/// use zerocopy::{FromBytes, Immutable, IntoBytes};
///
/// #[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
/// #[repr(C)]
/// struct Particle {
///     position: [f64; 3],
///     id: u64,
/// }
///
/// let mut core = spinwire::Core::open(spinwire::Config::default())?;
/// let (root, mut particles) = (core.rank(), [Particle { position: [0.5; 3], id: 7 }]);
/// core.broadcast(&mut particles, root)?;
/// # Ok::<(), spinwire::Error>(())
/// ```
#[diagnostic::on_unimplemented(
    note = "derive `Clone`, `Copy`, and zerocopy's `FromBytes`, `IntoBytes` and `Immutable`"
)]
pub trait Plain: Copy + FromBytes + IntoBytes + Immutable + Send + 'static {}

impl<T: Copy + FromBytes + IntoBytes + Immutable + Send + 'static> Plain for T {}

/// What a built-in operation reduces: an integer of any width, `f32`, `f64`, [`f16`](crate::f16) or
/// [`bf16`](crate::bf16), one of those with its location ([`Located`]), or an array of elements.
///
/// An [`Op`](crate::Op) works on each number of an array, and a [`CustomOp`](crate::CustomOp) on
/// the array as a whole. Of its supertraits, only `Copy`, `Send` and `'static` are promised.
pub trait Element: Sealed {}

/// Public only in name, so that [`Element`] can grow and cannot be implemented elsewhere.
pub trait Sealed: Copy + FromBytes + IntoBytes + Immutable + Send + 'static {
    #[doc(hidden)]
    type Scalar: Scalar;
}

macro_rules! numbers {
    ($($type:ident),+) => {
        $(
            impl Element for $type {}
            impl Sealed for $type {
                type Scalar = $type;
            }

            impl Element for Located<$type> {}
            impl Sealed for Located<$type> {
                type Scalar = Located<$type>;
            }
        )+

        /// The code of the number that a type with this name is, or is an array of. Optimised, it
        /// is a constant.
        #[inline(always)]
        fn code_of(name: &str) -> Option<u8> {
            let mut name = name.as_bytes();
            while let [b'[', rest @ ..] = name {
                name = rest;
            }
            $(
                if begins_with::<$type>(name) {
                    return Some(<$type as Scalar>::CODE);
                } else if begins_with::<Located<$type>>(name) {
                    return Some(<Located<$type>>::CODE);
                }
            )+
            None
        }

        /// The name and size of the number that has this code.
        fn number(code: u8) -> (&'static str, usize) {
            match code {
                $(<$type as Scalar>::CODE => (stringify!($type), size_of::<$type>()),)+
                _ => ("an unknown type", 1),
            }
        }
    };
}

#[inline(always)]
fn begins_with<T>(name: &[u8]) -> bool {
    matches!(name.strip_prefix(name_of::<T>().as_bytes()), Some([] | [b';', ..]))
}

numbers!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize, f32, f64, f16, bf16);

impl<T: Element, const N: usize> Element for [T; N] {}
impl<T: Element, const N: usize> Sealed for [T; N] {
    type Scalar = T::Scalar;
}

/// A value and where it came from, such as a rank or an index.
///
/// [`Op::Min`](crate::Op::Min) and [`Op::Max`](crate::Op::Max) give the best value, with the lowest
/// index that has it.
///
/// ```
/// use spinwire::{Config, Located, Op};
///
/// let warmest = spinwire::run(Config::default().cores(3), |core| {
///     let rank = core.rank().0;
///     let mut best = [Located::new([18.5, 21.0, 19.5][rank as usize], rank.into())];
///     core.allreduce(&mut best, Op::Max).map(|()| best[0])
/// })?;
/// assert_eq!(warmest, [Located::new(21.0, 1); 3]);
/// # Ok::<(), spinwire::Error>(())
/// ```
#[derive(Clone, Copy, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Located<T: Copy> {
    value: T,
    index: u64,
}

impl<T: Copy> Located<T> {
    /// Puts a value and its location together.
    #[inline]
    pub fn new(value: T, index: u64) -> Located<T> {
        Located { value, index }
    }

    /// The value.
    #[inline]
    pub fn value(self) -> T {
        self.value
    }

    /// Its location.
    #[inline]
    pub fn index(self) -> u64 {
        self.index
    }
}

impl<T: Copy + fmt::Debug> fmt::Debug for Located<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} at {}", self.value(), self.index())
    }
}

/// An element's type, as the wire has it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Form {
    pub scalar: u8,
    /// The bytes in an element.
    pub width: usize,
}

impl Form {
    #[inline]
    pub const fn of<T: Element>() -> Form {
        Form { scalar: T::Scalar::CODE, width: size_of::<T>() }
    }

    /// The same for an [`Element`], and so many bytes for a struct. A generic function can tell the
    /// two apart only by their names. This only serves to notice that ranks disagree.
    #[inline(always)]
    pub fn of_plain<T: Plain>() -> Form {
        Form { scalar: code_of(name_of::<T>()).unwrap_or(u8::CODE), width: size_of::<T>() }
    }
}

/// The type as a program would write it. Nested arrays come out flat.
pub(crate) fn type_name(Form { scalar, width }: Form) -> String {
    let (name, size) = match number(scalar & !LOCATED) {
        (name, size) if scalar & LOCATED != 0 => {
            (format!("Located<{name}>"), size + size_of::<u64>())
        }
        (name, size) => (name.to_owned(), size),
    };
    if width == size { name } else { format!("[{name}; {}]", width / size) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_element_has_the_same_form_as_plain_data() {
        fn name<T: Element>() -> String {
            assert!(Form::of::<T>() == Form::of_plain::<T>());
            type_name(Form::of_plain::<T>())
        }
        assert_eq!([name::<i8>(), name::<i128>(), name::<bf16>()], ["i8", "i128", "bf16"]);
        assert_eq!(name::<[[f32; 2]; 3]>(), "[f32; 6]");
        assert_eq!(name::<[Located<f16>; 2]>(), "[Located<f16>; 2]");
        assert_eq!(type_name(Form::of_plain::<std::num::Wrapping<u32>>()), "[u8; 4]");
    }
}
