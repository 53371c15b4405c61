//! The built-in operations as atomic updates of memory, by the processor's own instructions.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, AtomicUsize};

use half::{bf16, f16};
use zerocopy::transmute;

use super::arithmetic::Scalar;
use super::element::Element;
use super::operator::Op;
use crate::sys::float::in_default_mode;

/// What one-sided atomics work on: an integer or a float of up to 64 bits.
pub trait Atomic: Element {}

/// What an atomic makes of a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Change {
    /// Combines it with the operand.
    Apply(Op),
    /// Replaces it with the operand.
    Swap,
    /// The same, if it has the expected bits.
    CompareSwap,
    /// Leaves it as it is.
    Load,
}

const OTHERS: [Change; 3] = [Change::Swap, Change::CompareSwap, Change::Load];

/// A change to values of one type, which has that operation.
#[derive(Clone, Copy)]
pub(crate) struct Update {
    scalar: u8,
    change: Change,
}

/// A value's bytes at the front of a word's.
#[inline(always)]
pub(crate) fn bits_of(bytes: &[u8]) -> u64 {
    let mut word = [0; 8];
    word[..bytes.len()].copy_from_slice(bytes);
    u64::from_le_bytes(word)
}

#[inline(always)]
pub(crate) fn from_bits<T: zerocopy::FromBytes>(bits: u64) -> T {
    T::read_from_prefix(&bits.to_le_bytes()).map_or_else(|_| T::new_zeroed(), |read| read.0)
}

macro_rules! atomics {
    ($($atomic:ty: $($integer:ty),+ $(; $($float:ty),+)?)|+) => {
        $($(impl Atomic for $integer {})+ $($(impl Atomic for $float {})+)?)+

        impl Update {
            /// `None` unless the type with this code is [`Atomic`], and has the operation.
            #[inline(always)]
            pub fn new(scalar: u8, change: Change) -> Option<Update> {
                let supports: fn(Op) -> bool = match scalar {
                    $($(<$integer>::CODE => <$integer>::supports,)+ $($(<$float>::CODE => <$float>::supports,)+)?)+
                    _ => return None,
                };
                let is_supported = !matches!(change, Change::Apply(op) if !supports(op));
                is_supported.then_some(Update { scalar, change })
            }

            /// The bytes in a value, which is also its alignment.
            #[inline(always)]
            pub fn width(self) -> usize {
                match self.scalar {
                    $($(<$integer>::CODE)|+ $($(| <$float>::CODE)+)? => size_of::<$atomic>(),)+
                    _ => 1,
                }
            }

            /// Changes one value, and returns what it was. All three are as from [`bits_of`].
            ///
            /// # Safety
            ///
            /// `place` is aligned and may be written, and no reference to it exists.
            #[inline(always)]
            #[allow(clippy::useless_transmute, reason = "it is for every type")]
            pub unsafe fn apply(self, place: *mut u8, operand: u64, expected: u64) -> u64 {
                match self.scalar {
                    $(
                        $(<$integer>::CODE => atomics!(@apply $atomic, $integer, true, self, place, operand, expected),)+
                        $($(<$float>::CODE => atomics!(@apply $atomic, $float, false, self, place, operand, expected),)+)?
                    )+
                    _ => 0,
                }
            }
        }
    };
    (@apply $atomic:ty, $type:ty, $is_integer:literal, $update:ident, $place:ident, $operand:ident, $expected:ident) => {{
        // SAFETY: the caller vouches for the place.
        let (word, operand) = (unsafe { <$atomic>::from_ptr($place.cast()) }, from_bits($operand));
        let old = match $update.change {
            Change::Load => word.load(SeqCst),
            Change::Swap => word.swap(operand, SeqCst),
            Change::CompareSwap => {
                word.compare_exchange(from_bits($expected), operand, SeqCst, SeqCst).unwrap_or_else(|old| old)
            }
            Change::Apply(Op::Sum) if $is_integer => word.fetch_add(operand, SeqCst),
            Change::Apply(op) => in_default_mode(|| {
                let combine = |old| Some(transmute!(<$type>::combine(op, transmute!(old), from_bits($operand))));
                word.fetch_update(SeqCst, SeqCst, combine).unwrap_or_else(|old| old)
            }),
        };
        bits_of(&old.to_ne_bytes())
    }};
}

atomics!(
    AtomicU8: u8, i8
    | AtomicU16: u16, i16; f16, bf16
    | AtomicU32: u32, i32; f32
    | AtomicU64: u64, i64; f64
    | AtomicUsize: usize, isize
);

impl Update {
    #[inline(always)]
    pub fn of<T: Atomic>(change: Change) -> Option<Update> {
        Update::new(T::Scalar::CODE, change)
    }

    pub fn encode(self) -> u16 {
        let change = match self.change {
            Change::Apply(op) => op as usize,
            other => Op::ALL.len() + OTHERS.iter().take_while(|&&it| it != other).count(),
        };
        u16::from_le_bytes([self.scalar, change as u8])
    }

    pub fn decode(code: u16) -> Option<Update> {
        let [scalar, change] = code.to_le_bytes();
        let mut all = Op::ALL.into_iter().map(Change::Apply).chain(OTHERS);
        Update::new(scalar, all.nth(change.into())?)
    }

    /// Changes a run of values, each by itself and with its own operand.
    ///
    /// # Safety
    ///
    /// As for [`Update::apply`], for as many bytes as there are in `operands`.
    #[inline(never)]
    pub unsafe fn apply_all(self, place: *mut u8, operands: &[u8]) {
        for (at, operand) in operands.chunks_exact(self.width()).enumerate() {
            // SAFETY: the caller vouches for that.
            unsafe { self.apply(place.add(at * operand.len()), bits_of(operand), 0) };
        }
    }
}
