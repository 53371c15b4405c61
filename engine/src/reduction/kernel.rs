//! A loop for each type and operation, compiled for each instruction set and chosen at run time.

use super::arithmetic::{Scalar, sweep};
use super::operator::Op;
use crate::sys::float::in_default_mode;

type Sweep = unsafe fn(&mut [u8], Option<&[u8]>, &[u8]);

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub(super) struct Level(Set);

#[derive(Clone, Copy, Debug)]
enum Set {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Level {
    /// The widest comes last.
    pub fn available() -> impl Iterator<Item = Level> {
        let sets = [
            (Set::Portable, true),
            #[cfg(target_arch = "x86_64")]
            (Set::Avx2, is_x86_feature_detected!("avx2")),
            #[cfg(target_arch = "x86_64")]
            (
                Set::Avx512,
                is_x86_feature_detected!("avx512f")
                    && is_x86_feature_detected!("avx512bw")
                    && is_x86_feature_detected!("avx512dq")
                    && is_x86_feature_detected!("avx512vl"),
            ),
        ];
        sets.into_iter().filter_map(|(set, is_there)| is_there.then_some(Level(set)))
    }

    fn sweep<T: Scalar, const OP: usize>(self) -> Sweep {
        match self.0 {
            Set::Portable => portable::<T, OP>,
            #[cfg(target_arch = "x86_64")]
            Set::Avx2 => avx2::<T, OP>,
            #[cfg(target_arch = "x86_64")]
            Set::Avx512 => avx512::<T, OP>,
        }
    }
}

fn portable<T: Scalar, const OP: usize>(out: &mut [u8], own: Option<&[u8]>, other: &[u8]) {
    sweep(out, own, other, |a, b| T::combine(Op::ALL[OP], a, b));
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn avx2<T: Scalar, const OP: usize>(out: &mut [u8], own: Option<&[u8]>, other: &[u8]) {
    sweep(out, own, other, |a, b| T::combine(Op::ALL[OP], a, b));
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
fn avx512<T: Scalar, const OP: usize>(out: &mut [u8], own: Option<&[u8]>, other: &[u8]) {
    sweep(out, own, other, |a, b| T::combine(Op::ALL[OP], a, b));
}

/// `pub` only to appear in a sealed trait.
#[derive(Clone, Copy)]
pub struct Kernel {
    sweep: Sweep,
    /// It works on whole multiples of so many bytes.
    pub(crate) grain: usize,
}

impl Kernel {
    /// `None` if the type has no such operation.
    pub(crate) fn best<T: Scalar>(op: Op) -> Option<Kernel> {
        Kernel::at::<T>(Level::available().last()?, op)
    }

    pub(super) fn at<T: Scalar>(level: Level, op: Op) -> Option<Kernel> {
        let sweep = match op {
            Op::Sum => level.sweep::<T, { Op::Sum as usize }>(),
            Op::Product => level.sweep::<T, { Op::Product as usize }>(),
            Op::Min => level.sweep::<T, { Op::Min as usize }>(),
            Op::Max => level.sweep::<T, { Op::Max as usize }>(),
            Op::BitAnd => level.sweep::<T, { Op::BitAnd as usize }>(),
            Op::BitOr => level.sweep::<T, { Op::BitOr as usize }>(),
            Op::BitXor => level.sweep::<T, { Op::BitXor as usize }>(),
        };
        T::supports(op).then_some(Kernel { sweep, grain: size_of::<T>() })
    }

    /// As [`sweep`]. The bits do not depend on the thread's floating-point mode, and nothing traps.
    #[inline]
    pub(crate) fn apply(self, out: &mut [u8], own: Option<&[u8]>, other: &[u8]) {
        // SAFETY: the function is safe but for the instructions that it uses, and a `Level` is
        // made only for those that the processor has.
        in_default_mode(|| unsafe { (self.sweep)(out, own, other) })
    }
}
