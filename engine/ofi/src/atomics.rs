//! libfabric's forms of atomics, and which of them there are.
//!
//! They take integers and floats of up to 64 bits. One that fetches or compares has one element.
#![allow(clippy::too_many_arguments, reason = "libfabric says so")]

use std::ffi::{c_int, c_void};

use spinwire::Op;
use spinwire::lowlevel::{self, Change, RemoteOperation, Type};

use crate::abi::*;
use crate::access::Transfer;
use crate::calls::Form::{self, Inject, Message, Plain};
use crate::calls::data_in;
use crate::endpoint::{Ep, TRANSMIT};
use crate::error::{Outcome, boundary, require};
use crate::info::IOV_LIMIT;
use crate::local::{Pieces, slice};

type Pointer = *mut c_void;

/// In the order of `enum fi_datatype`.
const TYPES: [Type; (FI_DOUBLE - FI_INT8 + 1) as usize] = [
    Type::of::<i8>(),
    Type::of::<u8>(),
    Type::of::<i16>(),
    Type::of::<u16>(),
    Type::of::<i32>(),
    Type::of::<u32>(),
    Type::of::<i64>(),
    Type::of::<u64>(),
    Type::of::<f32>(),
    Type::of::<f64>(),
];
/// The elements in one that does not fetch.
const MOST_ELEMENTS: usize = 1 << 24;

/// `class` is 0, `FI_FETCH_ATOMIC` or `FI_COMPARE_ATOMIC`.
fn translate(class: u64, datatype: c_int, op: c_int) -> Outcome<(Type, Change)> {
    let of = *TYPES.get(datatype as usize).ok_or(libc::EOPNOTSUPP)?;
    let change = match (class, op) {
        // The engine compares bits, which is not how floats compare.
        (FI_COMPARE_ATOMIC, FI_CSWAP) if datatype < FI_DOUBLE - 1 => Change::CompareSwap,
        (FI_COMPARE_ATOMIC, _) => return Err(libc::EOPNOTSUPP),
        (FI_FETCH_ATOMIC, FI_ATOMIC_READ) => Change::Load,
        (_, FI_ATOMIC_WRITE) => Change::Swap,
        (_, FI_MIN) => Change::Apply(Op::Min),
        (_, FI_MAX) => Change::Apply(Op::Max),
        (_, FI_SUM) => Change::Apply(Op::Sum),
        (_, FI_PROD) => Change::Apply(Op::Product),
        (_, FI_BOR) => Change::Apply(Op::BitOr),
        (_, FI_BAND) => Change::Apply(Op::BitAnd),
        (_, FI_BXOR) => Change::Apply(Op::BitXor),
        _ => return Err(libc::EOPNOTSUPP),
    };
    require(lowlevel::has_atomic(of, change), libc::EOPNOTSUPP).map(|()| (of, change))
}

fn most_elements(class: u64) -> usize {
    if class == 0 { MOST_ELEMENTS } else { 1 }
}

pub extern "C" fn query(
    _: Pointer,
    datatype: c_int,
    op: c_int,
    found: Option<&mut fi_atomic_attr>,
    class: u64,
) -> isize {
    boundary(|| {
        require([0, FI_FETCH_ATOMIC, FI_COMPARE_ATOMIC].contains(&class), libc::EOPNOTSUPP)?;
        let (of, _) = translate(class, datatype, op)?;
        found
            .into_iter()
            .for_each(|it| *it = fi_atomic_attr { count: most_elements(class), size: of.width() });
        Ok(())
    })
}

extern "C" fn valid<const CLASS: u64>(
    _: &Ep,
    datatype: c_int,
    op: c_int,
    count: &mut usize,
) -> isize {
    boundary(|| translate(CLASS, datatype, op).map(|_| *count = most_elements(CLASS)))
}

/// What any of the calls says. Only the functions below make one, from what the program vouches for.
struct Atomic<'a> {
    operands: &'a [fi_ioc],
    compare: Option<&'a [fi_ioc]>,
    result: Option<&'a [fi_ioc]>,
    /// The address, the offset and the key.
    target: [u64; 3],
    /// The datatype and the operation.
    what: [c_int; 2],
    data: Option<u64>,
    form: Form,
}

impl Atomic<'_> {
    fn start(self, ep: &Ep) -> isize {
        let Atomic {
            operands,
            compare,
            result,
            target: [to, offset, key],
            what: [datatype, op],
            data,
            form,
        } = self;
        ep.transfer(|state| {
            let class =
                compare.map(|_| FI_COMPARE_ATOMIC).or(result.map(|_| FI_FETCH_ATOMIC)).unwrap_or(0);
            let (of, change) = translate(class, datatype, op)?;
            let own = result.unwrap_or(operands);
            let count = own.iter().fold(0_usize, |sum, it| sum.saturating_add(it.count));
            require(
                own.len() <= IOV_LIMIT && (class == 0 || (own.len(), count) == (1, 1)),
                libc::EINVAL,
            )?;
            require(count <= MOST_ELEMENTS, libc::EMSGSIZE)?;
            let value = |list: &[fi_ioc]| {
                let (mut bytes, first) =
                    ([0; 8], list.first().filter(|it| it.count == 1 && !it.addr.is_null()));
                // SAFETY: it has one element.
                bytes[..of.width()].copy_from_slice(unsafe {
                    slice(first.ok_or(libc::EINVAL)?.addr.cast(), of.width())
                });
                Ok::<_, c_int>(bytes)
            };
            let operation = match (class, change) {
                (0, _) => RemoteOperation::Accumulate(of, change),
                (_, Change::Load) => RemoteOperation::Fetch(of, change, [[0; 8]; 2]),
                _ => RemoteOperation::Fetch(
                    of,
                    change,
                    [value(operands)?, compare.map_or(Ok([0; 8]), value)?],
                ),
            };
            let bytes: [_; IOV_LIMIT] = std::array::from_fn(|at| iovec {
                iov_base: own.get(at).map_or(std::ptr::null_mut(), |it| it.addr),
                iov_len: own.get(at).map_or(0, |it| it.count * of.width()),
            });
            // SAFETY: the program vouches for them.
            let pieces = unsafe { Pieces::new(&bytes[..own.len()]) }?;
            let (context, flags) = form.resolve(state.endpoint.flags[TRANSMIT]);
            state.access(Transfer { operation, pieces, to, offset, key, data, context, flags })
        })
    }
}

/// # Safety
///
/// The message is valid.
unsafe fn start_message(
    ep: &Ep,
    it: &fi_msg_atomic,
    [compare, result]: [Option<&[fi_ioc]>; 2],
    flags: u64,
) -> isize {
    // SAFETY: the caller vouches for that.
    let (operands, remote) =
        unsafe { (slice(it.msg_iov, it.iov_count), slice(it.rma_iov, it.rma_iov_count)) };
    let &[fi_rma_ioc { addr, key, .. }] = remote else { return boundary(|| Err(libc::EINVAL)) };
    let (target, what, form) =
        ([it.addr, addr, key], [it.datatype, it.op], Message(it.context, flags));
    Atomic { operands, compare, result, target, what, data: data_in(flags, it.data), form }
        .start(ep)
}

fn start(
    ep: &Ep,
    operands: &[fi_ioc],
    [compare, result]: [Option<&[fi_ioc]>; 2],
    target: [u64; 3],
    what: [c_int; 2],
    form: Form,
) -> isize {
    Atomic { operands, compare, result, target, what, data: None, form }.start(ep)
}

table!(pub ATOMICS = {
    write: fi_atomic,
    writev: fi_atomicv,
    writemsg: fi_atomicmsg,
    inject: fi_inject_atomic,
    readwrite: fi_fetch_atomic,
    readwritev: fi_fetch_atomicv,
    readwritemsg: fi_fetch_atomicmsg,
    compwrite: fi_compare_atomic,
    compwritev: fi_compare_atomicv,
    compwritemsg: fi_compare_atomicmsg,
    writevalid: valid::<0>,
    readwritevalid: valid::<FI_FETCH_ATOMIC>,
    compwritevalid: valid::<FI_COMPARE_ATOMIC>,
});

unsafe extern "C" fn fi_atomic(
    ep: &Ep,
    addr: Pointer,
    count: usize,
    _desc: Pointer,
    to: u64,
    at: u64,
    key: u64,
    datatype: c_int,
    op: c_int,
    context: Pointer,
) -> isize {
    start(
        ep,
        &[fi_ioc { addr, count }],
        [None, None],
        [to, at, key],
        [datatype, op],
        Plain(context),
    )
}

unsafe extern "C" fn fi_atomicv(
    ep: &Ep,
    iov: *const fi_ioc,
    _desc: Pointer,
    count: usize,
    to: u64,
    at: u64,
    key: u64,
    datatype: c_int,
    op: c_int,
    context: Pointer,
) -> isize {
    // SAFETY: the program vouches for its lists.
    unsafe {
        start(ep, slice(iov, count), [None, None], [to, at, key], [datatype, op], Plain(context))
    }
}

unsafe extern "C" fn fi_atomicmsg(ep: &Ep, it: &fi_msg_atomic, flags: u64) -> isize {
    // SAFETY: the program vouches for its lists.
    unsafe { start_message(ep, it, [None, None], flags) }
}

unsafe extern "C" fn fi_fetch_atomic(
    ep: &Ep,
    addr: Pointer,
    count: usize,
    _desc: Pointer,
    result: Pointer,
    _result_desc: Pointer,
    to: u64,
    at: u64,
    key: u64,
    datatype: c_int,
    op: c_int,
    context: Pointer,
) -> isize {
    start(
        ep,
        &[fi_ioc { addr, count }],
        [None, Some(&[fi_ioc { addr: result, count }])],
        [to, at, key],
        [datatype, op],
        Plain(context),
    )
}

unsafe extern "C" fn fi_fetch_atomicv(
    ep: &Ep,
    iov: *const fi_ioc,
    _desc: Pointer,
    count: usize,
    result: *const fi_ioc,
    _result_desc: Pointer,
    result_count: usize,
    to: u64,
    at: u64,
    key: u64,
    datatype: c_int,
    op: c_int,
    context: Pointer,
) -> isize {
    // SAFETY: the program vouches for its lists.
    unsafe {
        start(
            ep,
            slice(iov, count),
            [None, Some(slice(result, result_count))],
            [to, at, key],
            [datatype, op],
            Plain(context),
        )
    }
}

unsafe extern "C" fn fi_fetch_atomicmsg(
    ep: &Ep,
    it: &fi_msg_atomic,
    result: *const fi_ioc,
    _result_desc: Pointer,
    result_count: usize,
    flags: u64,
) -> isize {
    // SAFETY: the program vouches for its lists.
    unsafe { start_message(ep, it, [None, Some(slice(result, result_count))], flags) }
}

unsafe extern "C" fn fi_compare_atomic(
    ep: &Ep,
    addr: Pointer,
    count: usize,
    _desc: Pointer,
    compare: Pointer,
    _compare_desc: Pointer,
    result: Pointer,
    _result_desc: Pointer,
    to: u64,
    at: u64,
    key: u64,
    datatype: c_int,
    op: c_int,
    context: Pointer,
) -> isize {
    start(
        ep,
        &[fi_ioc { addr, count }],
        [Some(&[fi_ioc { addr: compare, count }]), Some(&[fi_ioc { addr: result, count }])],
        [to, at, key],
        [datatype, op],
        Plain(context),
    )
}

unsafe extern "C" fn fi_compare_atomicv(
    ep: &Ep,
    iov: *const fi_ioc,
    _desc: Pointer,
    count: usize,
    compare: *const fi_ioc,
    _compare_desc: Pointer,
    compare_count: usize,
    result: *const fi_ioc,
    _result_desc: Pointer,
    result_count: usize,
    to: u64,
    at: u64,
    key: u64,
    datatype: c_int,
    op: c_int,
    context: Pointer,
) -> isize {
    // SAFETY: the program vouches for its lists.
    unsafe {
        start(
            ep,
            slice(iov, count),
            [Some(slice(compare, compare_count)), Some(slice(result, result_count))],
            [to, at, key],
            [datatype, op],
            Plain(context),
        )
    }
}

unsafe extern "C" fn fi_compare_atomicmsg(
    ep: &Ep,
    it: &fi_msg_atomic,
    compare: *const fi_ioc,
    _compare_desc: Pointer,
    compare_count: usize,
    result: *const fi_ioc,
    _result_desc: Pointer,
    result_count: usize,
    flags: u64,
) -> isize {
    // SAFETY: the program vouches for its lists.
    unsafe {
        start_message(
            ep,
            it,
            [Some(slice(compare, compare_count)), Some(slice(result, result_count))],
            flags,
        )
    }
}

unsafe extern "C" fn fi_inject_atomic(
    ep: &Ep,
    addr: Pointer,
    count: usize,
    to: u64,
    at: u64,
    key: u64,
    datatype: c_int,
    op: c_int,
) -> isize {
    start(ep, &[fi_ioc { addr, count }], [None, None], [to, at, key], [datatype, op], Inject)
}
