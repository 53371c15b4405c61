//! Conversions between `f32` and the 16-bit floats, written without branches so that a loop over
//! them is vectorised. Those of `half` are not, and make a reduction several times slower.
//!
//! Narrowing rounds to nearest, with ties to even. The only NaN that it is given is the quiet one.

use half::{bf16, f16};

/// The bits by which an `f32`'s fraction is longer than an `f16`'s.
const EXTRA: u32 = 13;
/// The difference of the two exponent biases, as the bits of an `f32`.
const REBIAS: u32 = (127 - 15) << 23;
/// 2⁻¹⁴ is the least normal `f16`, and 2¹⁶ is beyond the greatest.
const LEAST_NORMAL: u32 = (127 - 14) << 23;
const TOO_LARGE: u32 = (127 + 16) << 23;

pub(super) trait Short: Copy {
    fn widen(self) -> f32;
    fn narrow(value: f32) -> Self;
}

/// Drops the low `bits`.
#[inline(always)]
fn round(value: u32, bits: u32) -> u32 {
    value.wrapping_add((1 << (bits - 1)) - 1 + (value >> bits & 1)) >> bits
}

impl Short for bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn narrow(value: f32) -> bf16 {
        bf16::from_bits(round(value.to_bits(), 16) as u16)
    }
}

impl Short for f16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        let bits = u32::from(self.to_bits());
        let normal = ((bits & 0x7fff) << EXTRA) + REBIAS;
        // A subnormal counts in steps of 2⁻²⁴.
        let subnormal = ((bits & 0x3ff) as i32 as f32 / (1 << 24) as f32).to_bits();
        let finite = if normal < LEAST_NORMAL { subnormal } else { normal };
        let size = if normal < TOO_LARGE { finite } else { normal + REBIAS };
        f32::from_bits(size | (bits & 0x8000) << 16)
    }

    #[inline(always)]
    fn narrow(value: f32) -> f16 {
        let size = value.abs().to_bits();
        // Next to one half, an `f32` counts in those same steps, so the addition does the rounding.
        let subnormal = (value.abs() + 0.5).to_bits().wrapping_sub(0.5_f32.to_bits());
        let normal = round(size.wrapping_sub(REBIAS), EXTRA);
        let finite = if size < LEAST_NORMAL { subnormal } else { normal };
        let beyond = if value.is_nan() { f16::NAN } else { f16::INFINITY };
        let size = if size < TOO_LARGE { finite } else { beyond.to_bits().into() };
        f16::from_bits((size | value.to_bits() >> 16 & 0x8000) as u16)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn they_agree_with_those_of_half_at_every_value_and_around_every_tie() {
        let canonical = |value: f32| if value.is_nan() { f32::NAN } else { value }.to_bits();
        for bits in 0..=u16::MAX {
            let (a, b) = (f16::from_bits(bits), bf16::from_bits(bits));
            assert_eq!(
                [a.widen(), b.widen()].map(canonical),
                [a.to_f32(), b.to_f32()].map(canonical)
            );
        }
        for bits in (0..1_u32 << 20).flat_map(|high| [0, 1, 0xfff].map(|low| high << 12 | low)) {
            let value = f32::from_bits(canonical(f32::from_bits(bits)));
            assert_eq!(f16::narrow(value).to_bits(), f16::from_f32(value).to_bits(), "{value:e}");
            assert_eq!(bf16::narrow(value).to_bits(), bf16::from_f32(value).to_bits(), "{value:e}");
        }
    }
}
