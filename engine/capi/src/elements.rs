//! The types that collectives carry, and the operations that combine them.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use spinwire::lowlevel::{self, Type};
use spinwire::{Located, Op, bf16, f16};

use crate::arguments::{Arg, needed, out, text};
use crate::core::{enter, spinwire_core};
use crate::error::Outcome;
use crate::error::spinwire_result::{self, SPINWIRE_ERR_ARGUMENT};

/// What a collective's buffers hold: SPINWIRE_I8 or the like, or SPINWIRE_BYTES(size).
pub type spinwire_type = u64;

/// The type of int8_t.
pub const SPINWIRE_I8: spinwire_type = 1;
/// The type of int16_t.
pub const SPINWIRE_I16: spinwire_type = 2;
/// The type of int32_t.
pub const SPINWIRE_I32: spinwire_type = 3;
/// The type of int64_t.
pub const SPINWIRE_I64: spinwire_type = 4;
/// The type of uint8_t.
pub const SPINWIRE_U8: spinwire_type = 5;
/// The type of uint16_t.
pub const SPINWIRE_U16: spinwire_type = 6;
/// The type of uint32_t.
pub const SPINWIRE_U32: spinwire_type = 7;
/// The type of uint64_t.
pub const SPINWIRE_U64: spinwire_type = 8;
/// The type of an IEEE float of 16 bits.
pub const SPINWIRE_F16: spinwire_type = 9;
/// The type of a bfloat16.
pub const SPINWIRE_BF16: spinwire_type = 10;
/// The type of float.
pub const SPINWIRE_F32: spinwire_type = 11;
/// The type of double.
pub const SPINWIRE_F64: spinwire_type = 12;
/// The type of spinwire_located_i64.
pub const SPINWIRE_LOCATED_I64: spinwire_type = 13;
/// The type of spinwire_located_f64.
pub const SPINWIRE_LOCATED_F64: spinwire_type = 14;
/// For SPINWIRE_BYTES().
pub const SPINWIRE_OPAQUE: spinwire_type = 256;

/// How elements are combined: SPINWIRE_SUM or the like, or one from spinwire_op_new().
pub type spinwire_op = u64;

/// a + b. Integers wrap.
pub const SPINWIRE_SUM: spinwire_op = 101;
/// a * b. Integers wrap.
pub const SPINWIRE_PRODUCT: spinwire_op = 102;
/// The least. Among floats, a NaN on either side gives NaN.
pub const SPINWIRE_MIN: spinwire_op = 103;
/// The greatest. Among floats, a NaN on either side gives NaN.
pub const SPINWIRE_MAX: spinwire_op = 104;
/// a & b
pub const SPINWIRE_BIT_AND: spinwire_op = 105;
/// a | b
pub const SPINWIRE_BIT_OR: spinwire_op = 106;
/// a ^ b
pub const SPINWIRE_BIT_XOR: spinwire_op = 107;

/// SPINWIRE_MIN and SPINWIRE_MAX give the best value, with the lowest index that has it.
#[repr(C)]
#[allow(dead_code, reason = "it is for the header")]
pub struct spinwire_located_i64 {
    /// The value.
    pub value: i64,
    /// Where it came from, such as a rank.
    pub index: u64,
}

/// SPINWIRE_MIN and SPINWIRE_MAX give the best value, with the lowest index that has it.
#[repr(C)]
#[allow(dead_code, reason = "it is for the header")]
pub struct spinwire_located_f64 {
    /// The value.
    pub value: f64,
    /// Where it came from, such as a rank.
    pub index: u64,
}

#[inline]
pub(crate) fn element(code: spinwire_type) -> Outcome<Type> {
    Ok(match code {
        SPINWIRE_I8 => Type::of::<i8>(),
        SPINWIRE_I16 => Type::of::<i16>(),
        SPINWIRE_I32 => Type::of::<i32>(),
        SPINWIRE_I64 => Type::of::<i64>(),
        SPINWIRE_U8 => Type::of::<u8>(),
        SPINWIRE_U16 => Type::of::<u16>(),
        SPINWIRE_U32 => Type::of::<u32>(),
        SPINWIRE_U64 => Type::of::<u64>(),
        SPINWIRE_F16 => Type::of::<f16>(),
        SPINWIRE_BF16 => Type::of::<bf16>(),
        SPINWIRE_F32 => Type::of::<f32>(),
        SPINWIRE_F64 => Type::of::<f64>(),
        SPINWIRE_LOCATED_I64 => Type::of::<Located<i64>>(),
        SPINWIRE_LOCATED_F64 => Type::of::<Located<f64>>(),
        _ => match code.checked_sub(SPINWIRE_OPAQUE).map(u16::try_from) {
            Some(Ok(size @ 1..)) => Type::opaque(size.into()),
            _ => {
                let reason = "the type is neither built in nor SPINWIRE_BYTES() of 1 to 65,535";
                return Err(SPINWIRE_ERR_ARGUMENT.because(reason));
            }
        },
    })
}

#[inline]
pub(crate) fn built_in(op: spinwire_op) -> Option<Op> {
    match op {
        SPINWIRE_SUM => Some(Op::Sum),
        SPINWIRE_PRODUCT => Some(Op::Product),
        SPINWIRE_MIN => Some(Op::Min),
        SPINWIRE_MAX => Some(Op::Max),
        SPINWIRE_BIT_AND => Some(Op::BitAnd),
        SPINWIRE_BIT_OR => Some(Op::BitOr),
        SPINWIRE_BIT_XOR => Some(Op::BitXor),
        _ => None,
    }
}

/// Combines the elements in `len` bytes of `lower` with those of `higher`, one by one, into `out`,
/// which may be either of them. `lower` comes from lower members. It runs on the core's thread.
/// The pointers are aligned as the program's buffers and malloc() are.
pub type spinwire_combine = Option<
    extern "C" fn(
        arg: *mut c_void,
        lower: *const c_void,
        higher: *const c_void,
        out: *mut c_void,
        len: usize,
    ),
>;

/// Makes an op that lasts as long as the core. It must be associative, and need not commute.
/// Members whose ops have different names get SPINWIRE_ERR_MISMATCH.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_op_new(
    core: Option<&spinwire_core>,
    name: *const c_char,
    combine: spinwire_combine,
    arg: *mut c_void,
    op: Option<&mut MaybeUninit<spinwire_op>>,
) -> spinwire_result {
    let op = out(op, "op");
    enter(core, |_, kept| {
        // SAFETY: it is a C string.
        let (op, name) = (op?, unsafe { text(name, "name") }?);
        let (combine, arg) = (needed(combine, "combine")?, Arg::new(arg));
        let custom = lowlevel::custom_op(name, move |out, own, other, other_is_higher| {
            let (len, out, other) = (out.len(), out.as_mut_ptr(), other.as_ptr());
            let own = own.map_or(out.cast_const(), <[u8]>::as_ptr);
            let (lower, higher) = if other_is_higher { (own, other) } else { (other, own) };
            combine(arg.get(), lower.cast(), higher.cast(), out.cast(), len);
        });
        *op = kept.ops.add(|_| Ok(custom))?;
        Ok(())
    })
}
