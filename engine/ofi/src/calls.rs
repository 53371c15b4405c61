//! libfabric's forms of sending, receiving, reading and writing, each reduced to one description.
#![allow(clippy::too_many_arguments, reason = "libfabric says so")]

use std::ffi::c_void;

use spinwire::lowlevel::RemoteOperation::{self, Get, Put};

use crate::abi::*;
use crate::access::Transfer;
use crate::endpoint::{Ep, RECEIVE, TRANSMIT};
use crate::error::{boundary, require};
use crate::local::{Pieces, slice};
use crate::receiving::Receive;
use crate::sending::Send;

type Pointer = *mut c_void;

/// How a call that sends gives its context and its flags.
#[derive(Clone, Copy)]
pub enum Form {
    /// It has the endpoint's flags.
    Plain(Pointer),
    Message(Pointer, u64),
    Inject,
}

impl Form {
    #[inline(always)]
    pub fn resolve(self, defaults: u64) -> (Option<Pointer>, u64) {
        match self {
            Form::Plain(context) => (Some(context), defaults),
            Form::Message(context, flags) => (Some(context), flags),
            Form::Inject => (None, FI_INJECT),
        }
    }
}

/// A call's buffers.
#[derive(Clone, Copy)]
enum Buffers {
    One(Pointer, usize),
    List(*const iovec, usize),
}

use Buffers::{List, One};
use Form::{Inject, Message, Plain};

impl Buffers {
    #[inline(always)]
    fn with(self, body: impl FnOnce(Pieces<'_>) -> crate::error::Outcome) -> crate::error::Outcome {
        let one;
        let pieces = match self {
            One(iov_base, iov_len) => {
                one = [iovec { iov_base, iov_len }];
                &one
            }
            // SAFETY: only the functions below make one, from what the program vouches for.
            List(pieces, count) => unsafe { slice(pieces, count) },
        };
        // SAFETY: the same.
        body(unsafe { Pieces::new(pieces) }?)
    }
}

pub fn data_in(flags: u64, data: u64) -> Option<u64> {
    (flags & FI_REMOTE_CQ_DATA != 0).then_some(data)
}

#[inline(always)]
fn send(
    ep: &Ep,
    buffers: Buffers,
    (to, tag): (u64, Option<u64>),
    data: Option<u64>,
    form: Form,
) -> isize {
    ep.transfer(|state| {
        let (context, flags) = form.resolve(state.endpoint.flags[TRANSMIT]);
        buffers.with(|pieces| state.send(Send { pieces, to, tag, data, context, flags }))
    })
}

#[inline(always)]
fn receive(
    ep: &Ep,
    buffers: Buffers,
    (from, tag): (u64, Option<(u64, u64)>),
    context: Pointer,
    flags: Option<u64>,
) -> isize {
    ep.transfer(|state| {
        // An endpoint's `FI_MULTI_RECV` is for its untagged receives.
        let flags = flags.unwrap_or(
            state.endpoint.flags[RECEIVE] & if tag.is_some() { !FI_MULTI_RECV } else { !0 },
        );
        buffers.with(|pieces| state.receive(Receive { pieces, from, tag, context, flags }))
    })
}

fn access(
    ep: &Ep,
    operation: RemoteOperation,
    buffers: Buffers,
    [to, offset, key]: [u64; 3],
    data: Option<u64>,
    form: Form,
) -> isize {
    ep.transfer(|state| {
        let (context, flags) = form.resolve(state.endpoint.flags[TRANSMIT]);
        buffers.with(|pieces| {
            state.access(Transfer { operation, pieces, to, offset, key, data, context, flags })
        })
    })
}

/// # Safety
///
/// The message is valid.
unsafe fn access_message(
    ep: &Ep,
    operation: RemoteOperation,
    it: &fi_msg_rma,
    flags: u64,
) -> isize {
    // SAFETY: the caller vouches for that.
    let &[fi_rma_iov { addr, len, key }] = (unsafe { slice(it.rma_iov, it.rma_iov_count) }) else {
        return boundary(|| Err(libc::EINVAL));
    };
    let buffers = List(it.msg_iov, it.iov_count);
    match boundary(|| buffers.with(|pieces| require(pieces.len() <= len, libc::EINVAL))) {
        0 => access(
            ep,
            operation,
            buffers,
            [it.addr, addr, key],
            data_in(flags, it.data),
            Message(it.context, flags),
        ),
        error => error,
    }
}

table!(pub MESSAGES = {
    recv: fi_recv,
    recvv: fi_recvv,
    recvmsg: fi_recvmsg,
    send: fi_send,
    sendv: fi_sendv,
    sendmsg: fi_sendmsg,
    inject: fi_inject,
    senddata: fi_senddata,
    injectdata: fi_injectdata,
});

unsafe extern "C" fn fi_recv(
    ep: &Ep,
    buf: Pointer,
    len: usize,
    _desc: Pointer,
    from: u64,
    context: Pointer,
) -> isize {
    receive(ep, One(buf, len), (from, None), context, None)
}

unsafe extern "C" fn fi_recvv(
    ep: &Ep,
    iov: *const iovec,
    _desc: Pointer,
    count: usize,
    from: u64,
    context: Pointer,
) -> isize {
    receive(ep, List(iov, count), (from, None), context, None)
}

unsafe extern "C" fn fi_recvmsg(ep: &Ep, it: &fi_msg, flags: u64) -> isize {
    receive(ep, List(it.msg_iov, it.iov_count), (it.addr, None), it.context, Some(flags))
}

unsafe extern "C" fn fi_send(
    ep: &Ep,
    buf: Pointer,
    len: usize,
    _desc: Pointer,
    to: u64,
    context: Pointer,
) -> isize {
    send(ep, One(buf, len), (to, None), None, Plain(context))
}

unsafe extern "C" fn fi_sendv(
    ep: &Ep,
    iov: *const iovec,
    _desc: Pointer,
    count: usize,
    to: u64,
    context: Pointer,
) -> isize {
    send(ep, List(iov, count), (to, None), None, Plain(context))
}

unsafe extern "C" fn fi_sendmsg(ep: &Ep, it: &fi_msg, flags: u64) -> isize {
    send(
        ep,
        List(it.msg_iov, it.iov_count),
        (it.addr, None),
        data_in(flags, it.data),
        Message(it.context, flags),
    )
}

unsafe extern "C" fn fi_inject(ep: &Ep, buf: Pointer, len: usize, to: u64) -> isize {
    send(ep, One(buf, len), (to, None), None, Inject)
}

unsafe extern "C" fn fi_senddata(
    ep: &Ep,
    buf: Pointer,
    len: usize,
    _desc: Pointer,
    data: u64,
    to: u64,
    context: Pointer,
) -> isize {
    send(ep, One(buf, len), (to, None), Some(data), Plain(context))
}

unsafe extern "C" fn fi_injectdata(ep: &Ep, buf: Pointer, len: usize, data: u64, to: u64) -> isize {
    send(ep, One(buf, len), (to, None), Some(data), Inject)
}

table!(pub TAGGED = {
    recv: fi_trecv,
    recvv: fi_trecvv,
    recvmsg: fi_trecvmsg,
    send: fi_tsend,
    sendv: fi_tsendv,
    sendmsg: fi_tsendmsg,
    inject: fi_tinject,
    senddata: fi_tsenddata,
    injectdata: fi_tinjectdata,
});

unsafe extern "C" fn fi_trecv(
    ep: &Ep,
    buf: Pointer,
    len: usize,
    _desc: Pointer,
    from: u64,
    tag: u64,
    ignore: u64,
    context: Pointer,
) -> isize {
    receive(ep, One(buf, len), (from, Some((tag, ignore))), context, None)
}

unsafe extern "C" fn fi_trecvv(
    ep: &Ep,
    iov: *const iovec,
    _desc: Pointer,
    count: usize,
    from: u64,
    tag: u64,
    ignore: u64,
    context: Pointer,
) -> isize {
    receive(ep, List(iov, count), (from, Some((tag, ignore))), context, None)
}

unsafe extern "C" fn fi_trecvmsg(ep: &Ep, it: &fi_msg_tagged, flags: u64) -> isize {
    receive(
        ep,
        List(it.msg_iov, it.iov_count),
        (it.addr, Some((it.tag, it.ignore))),
        it.context,
        Some(flags),
    )
}

unsafe extern "C" fn fi_tsend(
    ep: &Ep,
    buf: Pointer,
    len: usize,
    _desc: Pointer,
    to: u64,
    tag: u64,
    context: Pointer,
) -> isize {
    send(ep, One(buf, len), (to, Some(tag)), None, Plain(context))
}

unsafe extern "C" fn fi_tsendv(
    ep: &Ep,
    iov: *const iovec,
    _desc: Pointer,
    count: usize,
    to: u64,
    tag: u64,
    context: Pointer,
) -> isize {
    send(ep, List(iov, count), (to, Some(tag)), None, Plain(context))
}

unsafe extern "C" fn fi_tsendmsg(ep: &Ep, it: &fi_msg_tagged, flags: u64) -> isize {
    send(
        ep,
        List(it.msg_iov, it.iov_count),
        (it.addr, Some(it.tag)),
        data_in(flags, it.data),
        Message(it.context, flags),
    )
}

unsafe extern "C" fn fi_tinject(ep: &Ep, buf: Pointer, len: usize, to: u64, tag: u64) -> isize {
    send(ep, One(buf, len), (to, Some(tag)), None, Inject)
}

unsafe extern "C" fn fi_tsenddata(
    ep: &Ep,
    buf: Pointer,
    len: usize,
    _desc: Pointer,
    data: u64,
    to: u64,
    tag: u64,
    context: Pointer,
) -> isize {
    send(ep, One(buf, len), (to, Some(tag)), Some(data), Plain(context))
}

unsafe extern "C" fn fi_tinjectdata(
    ep: &Ep,
    buf: Pointer,
    len: usize,
    data: u64,
    to: u64,
    tag: u64,
) -> isize {
    send(ep, One(buf, len), (to, Some(tag)), Some(data), Inject)
}

table!(pub RMA = {
    read: fi_read,
    readv: fi_readv,
    readmsg: fi_readmsg,
    write: fi_write,
    writev: fi_writev,
    writemsg: fi_writemsg,
    inject: fi_inject_write,
    writedata: fi_writedata,
    injectdata: fi_inject_writedata,
});

unsafe extern "C" fn fi_read(
    ep: &Ep,
    buf: Pointer,
    len: usize,
    _desc: Pointer,
    to: u64,
    at: u64,
    key: u64,
    context: Pointer,
) -> isize {
    access(ep, Get, One(buf, len), [to, at, key], None, Plain(context))
}

unsafe extern "C" fn fi_readv(
    ep: &Ep,
    iov: *const iovec,
    _desc: Pointer,
    count: usize,
    to: u64,
    at: u64,
    key: u64,
    context: Pointer,
) -> isize {
    access(ep, Get, List(iov, count), [to, at, key], None, Plain(context))
}

unsafe extern "C" fn fi_readmsg(ep: &Ep, it: &fi_msg_rma, flags: u64) -> isize {
    // SAFETY: the program vouches for it.
    unsafe { access_message(ep, Get, it, flags) }
}

unsafe extern "C" fn fi_write(
    ep: &Ep,
    buf: Pointer,
    len: usize,
    _desc: Pointer,
    to: u64,
    at: u64,
    key: u64,
    context: Pointer,
) -> isize {
    access(ep, Put, One(buf, len), [to, at, key], None, Plain(context))
}

unsafe extern "C" fn fi_writev(
    ep: &Ep,
    iov: *const iovec,
    _desc: Pointer,
    count: usize,
    to: u64,
    at: u64,
    key: u64,
    context: Pointer,
) -> isize {
    access(ep, Put, List(iov, count), [to, at, key], None, Plain(context))
}

unsafe extern "C" fn fi_writemsg(ep: &Ep, it: &fi_msg_rma, flags: u64) -> isize {
    // SAFETY: the program vouches for it.
    unsafe { access_message(ep, Put, it, flags) }
}

unsafe extern "C" fn fi_inject_write(
    ep: &Ep,
    buf: Pointer,
    len: usize,
    to: u64,
    at: u64,
    key: u64,
) -> isize {
    access(ep, Put, One(buf, len), [to, at, key], None, Inject)
}

unsafe extern "C" fn fi_writedata(
    ep: &Ep,
    buf: Pointer,
    len: usize,
    _desc: Pointer,
    data: u64,
    to: u64,
    at: u64,
    key: u64,
    context: Pointer,
) -> isize {
    access(ep, Put, One(buf, len), [to, at, key], Some(data), Plain(context))
}

unsafe extern "C" fn fi_inject_writedata(
    ep: &Ep,
    buf: Pointer,
    len: usize,
    data: u64,
    to: u64,
    at: u64,
    key: u64,
) -> isize {
    access(ep, Put, One(buf, len), [to, at, key], Some(data), Inject)
}
