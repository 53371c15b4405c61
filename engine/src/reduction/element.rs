//! The types that a collective's buffers may hold.

use std::fmt;

use half::{bf16, f16};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::arithmetic::{LOCATED, Scalar};

/// What a collective's buffers hold: an integer of any width, `f32`, `f64`, [`f16`](crate::f16) or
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

        /// The name and size of the number that has this code.
        fn number(code: u8) -> (&'static str, usize) {
            match code {
                $(<$type as Scalar>::CODE => (stringify!($type), size_of::<$type>()),)+
                _ => ("an unknown type", 1),
            }
        }
    };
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
