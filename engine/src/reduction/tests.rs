use half::{bf16, f16};
use zerocopy::IntoBytes;

use super::arithmetic::Scalar;
use super::kernel::Level;
use super::*;

/// Random bytes, with many that make zeroes, infinities, NaNs and ties.
fn bytes(random: &mut fastrand::Rng, len: usize) -> Vec<u8> {
    let byte = |_| [random.u8(..), 0, 0, 0x7f, 0x80, 0xff][random.usize(..6)];
    (0..len).map(byte).collect()
}

/// Checks every kernel of a type against `expected`, which is `None` for a missing operation.
fn check<T: Scalar>(expected: impl Fn(Op, T, T) -> Option<T>) {
    let (size, mut random) = (size_of::<T>(), fastrand::Rng::with_seed(T::CODE.into()));
    for (level, op) in Level::available().flat_map(|level| Op::ALL.map(|op| (level, op))) {
        let kernel = Kernel::at::<T>(level, op);
        assert_eq!(kernel.is_some(), expected(op, T::new_zeroed(), T::new_zeroed()).is_some());
        let Some(kernel) = kernel else { continue };
        for count in [0, 1, 3, 16, 67, 700] {
            // One byte in, so that nothing is aligned.
            let [a, b] = [(); 2].map(|()| bytes(&mut random, count * size + 1));
            let (a, b) = (&a[1..], &b[1..]);
            let pair = |(a, b)| {
                expected(op, T::read_from_bytes(a).unwrap(), T::read_from_bytes(b).unwrap())
            };
            let wanted: Vec<T> = a.chunks(size).zip(b.chunks(size)).filter_map(pair).collect();
            let (mut apart, mut swapped) = (vec![0; a.len()], b.to_vec());
            kernel.apply(&mut apart, Some(a), b);
            kernel.apply(&mut swapped, None, a);
            let name = type_name(Form { scalar: T::CODE, width: size });
            assert!(apart == wanted.as_bytes(), "{op:?} of {count} {name} with {level:?}");
            assert!(swapped == apart, "{op:?} of {name} does not commute with {level:?}");
        }
    }
}

#[test]
fn integers_wrap_with_every_instruction_set() {
    macro_rules! check {
        ($($type:ty),+) => {$(
            check::<$type>(|op, a, b| Some(match op {
                Op::Sum => a.overflowing_add(b).0,
                Op::Product => a.overflowing_mul(b).0,
                Op::Min => if a < b { a } else { b },
                Op::Max => if a < b { b } else { a },
                Op::BitAnd => a & b,
                Op::BitOr => a | b,
                Op::BitXor => a ^ b,
            }));
        )+};
    }
    check!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize);
}

/// In f64, which is wide enough to round correctly to each shorter type afterwards.
fn float(op: Op, a: f64, b: f64) -> Option<f64> {
    let value = match op {
        Op::Sum => a + b,
        Op::Product => a * b,
        Op::Min => std::cmp::min_by(a, b, f64::total_cmp),
        Op::Max => std::cmp::max_by(a, b, f64::total_cmp),
        _ => return None,
    };
    Some(if a.is_nan() || b.is_nan() || value.is_nan() { f64::NAN } else { value })
}

#[test]
fn floats_have_the_same_bits_with_every_instruction_set() {
    check::<f64>(float);
    check::<f32>(|op, a, b| float(op, a.into(), b.into()).map(|value| value as f32));
    check::<f16>(|op, a, b| float(op, a.into(), b.into()).map(|v| f16::from_f32(v as f32)));
    check::<bf16>(|op, a, b| float(op, a.into(), b.into()).map(|v| bf16::from_f32(v as f32)));
}

#[test]
fn a_tie_goes_to_the_lowest_location() {
    check::<Located<i8>>(|op, a, b| match op {
        Op::Min => Some(std::cmp::min_by_key(a, b, |one| (one.value(), one.index()))),
        Op::Max => Some(std::cmp::min_by_key(a, b, |one| (!one.value(), one.index()))),
        _ => None,
    });
    let least =
        |a, b| Located::combine(Op::Min, Located::<f32>::new(a, 1), Located::new(b, 2)).index();
    assert_eq!([least(1.0, 1.0), least(0.0, -0.0), least(-9.0, f32::NAN)], [1, 2, 2]);
    assert_eq!(least(-f32::NAN, f32::NAN), 1);
}

#[test]
fn types_are_named_as_programs_write_them() {
    let forms = [Form::of::<bf16>(), Form::of::<[[u16; 2]; 3]>(), Form::of::<Located<f32>>()];
    assert_eq!(forms.map(type_name), ["bf16", "[u16; 6]", "Located<f32>"]);
}
