//! What each built-in operation does to two values, and to two runs of them.

use half::{bf16, f16};
use zerocopy::{FromBytes, Immutable, IntoBytes, Unalign};

use super::element::Located;
use super::operator::Op;
use super::short::Short;

/// `pub` only to appear in a sealed trait.
pub trait Scalar: Copy + FromBytes + IntoBytes + Immutable + Send + 'static {
    /// Its number on the wire.
    const CODE: u8;

    fn supports(op: Op) -> bool;

    fn combine(op: Op, a: Self, b: Self) -> Self;
}

/// Writes to `out` the combination of `other` with `own` or, without that, with `out` itself. It is
/// inlined into a function for each operation and instruction set, to be vectorised.
///
/// The bytes need no alignment, so `other` can lie in a ring or a receive buffer.
#[inline(always)]
pub(super) fn sweep<T: Copy + FromBytes + IntoBytes + Immutable>(
    out: &mut [u8],
    own: Option<&[u8]>,
    other: &[u8],
    combine: impl Fn(T, T) -> T,
) {
    let values = |bytes| <[Unalign<T>]>::ref_from_bytes(bytes).unwrap_or_default();
    let out = <[Unalign<T>]>::mut_from_bytes(out).unwrap_or_default();
    match own {
        Some(own) => {
            for ((out, own), other) in out.iter_mut().zip(values(own)).zip(values(other)) {
                *out = Unalign::new(combine(own.get(), other.get()));
            }
        }
        None => {
            for (out, other) in out.iter_mut().zip(values(other)) {
                *out = Unalign::new(combine(out.get(), other.get()));
            }
        }
    }
}

macro_rules! integers {
    ($($code:literal: $type:ty),+) => {$(
        impl Scalar for $type {
            const CODE: u8 = $code;

            fn supports(_: Op) -> bool {
                true
            }

            #[inline(always)]
            fn combine(op: Op, a: Self, b: Self) -> Self {
                match op {
                    Op::Sum => a.wrapping_add(b),
                    Op::Product => a.wrapping_mul(b),
                    Op::Min => a.min(b),
                    Op::Max => a.max(b),
                    Op::BitAnd => a & b,
                    Op::BitOr => a | b,
                    Op::BitXor => a ^ b,
                }
            }
        }
    )+};
}

integers!(0: u8, 1: u16, 2: u32, 3: u64, 4: u128, 5: usize);
integers!(6: i8, 7: i16, 8: i32, 9: i64, 10: i128, 11: isize);

fn is_arithmetic(op: Op) -> bool {
    matches!(op, Op::Sum | Op::Product | Op::Min | Op::Max)
}

macro_rules! floats {
    ($($code:literal: $type:ty, $nan:literal);+) => {$(
        impl Scalar for $type {
            const CODE: u8 = $code;

            fn supports(op: Op) -> bool {
                is_arithmetic(op)
            }

            #[inline(always)]
            fn combine(op: Op, a: Self, b: Self) -> Self {
                // Each choice is made both ways round. The two differ only for 0 and -0, where the
                // sign bits settle it.
                let pick = |first: bool| if first { a.to_bits() } else { b.to_bits() };
                let value = match op {
                    Op::Sum => a + b,
                    Op::Product => a * b,
                    Op::Min => Self::from_bits(pick(a < b) | pick(a <= b)),
                    _ => Self::from_bits(pick(a > b) & pick(a >= b)),
                };
                let is_nan = match op {
                    Op::Sum | Op::Product => value.is_nan(),
                    _ => a.is_nan() | b.is_nan(),
                };
                // Which NaN an instruction yields depends on the order of its operands, and that
                // is the compiler's choice.
                Self::from_bits(if is_nan { $nan } else { value.to_bits() })
            }
        }
    )+};
}

floats!(12: f32, 0x7fc0_0000; 13: f64, 0x7ff8_0000_0000_0000);

// An f32 has over twice the digits of either short type, so a sum or product that is rounded to it
// first still comes out correctly rounded.
macro_rules! short_floats {
    ($($code:literal: $type:ty),+) => {$(
        impl Scalar for $type {
            const CODE: u8 = $code;

            fn supports(op: Op) -> bool {
                is_arithmetic(op)
            }

            #[inline(always)]
            fn combine(op: Op, a: Self, b: Self) -> Self {
                Self::narrow(f32::combine(op, a.widen(), b.widen()))
            }
        }
    )+};
}

short_floats!(14: f16, 15: bf16);

/// Added to the code of a value that has its location with it.
pub(super) const LOCATED: u8 = 0x80;

impl<T: Scalar> Scalar for Located<T> {
    const CODE: u8 = T::CODE | LOCATED;

    fn supports(op: Op) -> bool {
        matches!(op, Op::Min | Op::Max)
    }

    #[inline(always)]
    fn combine(op: Op, a: Self, b: Self) -> Self {
        let best = T::combine(op, a.value(), b.value());
        // A value is combined with itself to turn any NaN into the one that `best` would be.
        let index = |one: Self| {
            let has_it = T::combine(op, one.value(), one.value()).as_bytes() == best.as_bytes();
            if has_it { one.index() } else { u64::MAX }
        };
        Located::new(best, index(a).min(index(b)))
    }
}
