//! A domain's one endpoint: what it is bound to, its options, and its name.

use std::ffi::{c_int, c_void};

use slab::Slab;
use spinwire::{Rank, lowlevel};

use crate::abi::*;
use crate::access::Attachments;
use crate::domain::{Domain, Object, State};
use crate::error::{Outcome, boundary, logged, require, unsupported};
use crate::info::{RECEIVE_FLAGS, SEND_FLAGS, or_zeroes};
use crate::local::copy_out;
use crate::operations::Operation;
use crate::receiving::Receives;
use crate::{atomics, calls};

table!(OBJECT = { close: close, bind: bind, control: control, ops_open: unsupported });
table!(ENDPOINT = {
    cancel: cancel,
    getopt: get_option,
    setopt: set_option,
    tx_ctx: unsupported,
    rx_ctx: unsupported,
    rx_size_left: unsupported,
    tx_size_left: unsupported,
});
table!(CONNECTIONS = {
    setname: unsupported,
    getname: name,
    getpeer: unsupported,
    connect: unsupported,
    listen: unsupported,
    accept: unsupported,
    reject: unsupported,
    shutdown: unsupported,
    join: unsupported,
});
// libfabric calls these without looking at the table's size.
static COLLECTIVES: Table<16> = Table::new([Slot(unsupported as _); 16]);

pub type Ep = Object<fid_ep>;

/// Indices for what an endpoint has one of for each direction.
pub const TRANSMIT: usize = 0;
pub const RECEIVE: usize = 1;
/// What each of its counters counts.
pub const COUNTED: [u64; 4] = [FI_SEND, FI_RECV, FI_READ, FI_WRITE];

#[derive(Clone, Copy)]
pub struct BoundQueue {
    pub index: usize,
    /// A success gets an entry only if its operation has `FI_COMPLETION`.
    pub is_selective: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Unused,
    Open,
    Enabled,
    /// Another endpoint would have the same name, and get this one's messages.
    Closed,
}

#[derive(Default)]
pub struct Endpoint {
    phase: Phase,
    pub caps: u64,
    /// The flags of the calls that have none.
    pub flags: [u64; 2],
    pub vector: Option<usize>,
    pub queues: [Option<BoundQueue>; 2],
    pub counters: [Option<usize>; COUNTED.len()],
    pub operations: Slab<Operation>,
    /// The bytes of injected operations that have had to be copied, and have not ended.
    pub copied: usize,
    pub receives: Receives,
    pub attachments: Attachments,
}

impl Endpoint {
    pub fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Enabled)
    }
}

impl State {
    #[inline(always)]
    pub fn rank(&self, address: u64) -> Outcome<Rank> {
        self.vectors[self.endpoint.vector.ok_or(FI_ENOAV)?].rank(address)
    }
}

impl Ep {
    /// Runs the body of a call that starts a transfer.
    #[inline(always)]
    pub fn transfer(&self, body: impl FnOnce(&mut State) -> Outcome) -> isize {
        boundary(|| {
            self.domain().with(|state| {
                require(state.endpoint.phase == Phase::Enabled, FI_EOPBADSTATE)?;
                body(state)
            })
        })
    }

    fn control(&self, body: impl FnOnce(&mut State) -> Outcome) -> isize {
        boundary(|| self.domain().with(body))
    }
}

pub unsafe extern "C" fn open(
    domain: &Domain,
    info: &fi_info,
    made: &mut *mut Ep,
    context: *mut c_void,
) -> isize {
    boundary(|| {
        // SAFETY: the program's attributes are null or valid.
        let (tx, rx, ep) =
            unsafe { (or_zeroes(info.tx_attr), or_zeroes(info.rx_attr), or_zeroes(info.ep_attr)) };
        require([0, FI_EP_RDM].contains(&ep.r#type), libc::EINVAL)?;
        require(tx.op_flags & !SEND_FLAGS == 0 && rx.op_flags & !RECEIVE_FLAGS == 0, FI_EBADFLAGS)?;
        domain.with(|State { endpoint, .. }| {
            require(endpoint.phase == Phase::Unused, libc::ENOSPC)?;
            (endpoint.phase, endpoint.caps, endpoint.flags) =
                (Phase::Open, info.caps, [tx.op_flags, rx.op_flags]);
            Ok::<_, c_int>(())
        })?;
        let fid = fid_ep {
            fid: fid { fclass: FI_CLASS_EP, context, ops: OBJECT.slot() },
            ops: ENDPOINT.slot(),
            cm: CONNECTIONS.slot(),
            msg: calls::MESSAGES.slot(),
            rma: calls::RMA.slot(),
            tagged: calls::TAGGED.slot(),
            atomic: atomics::ATOMICS.slot(),
            collective: COLLECTIVES.slot(),
        };
        *made = Object::new(fid, domain, 0);
        Ok(())
    })
}

unsafe extern "C" fn close(ep: *mut Ep) -> isize {
    // SAFETY: the program closes it once.
    unsafe {
        Object::close(ep, |state, _| {
            state.discard_operations();
            state.endpoint = Endpoint { phase: Phase::Closed, ..Endpoint::default() };
            Ok(())
        })
    }
}

unsafe extern "C" fn bind(ep: &Ep, other: *const fid, flags: u64) -> isize {
    ep.control(|State { endpoint, .. }| {
        require(endpoint.phase == Phase::Open, FI_EOPBADSTATE)?;
        // SAFETY: it is an open object.
        let class = unsafe { (*other).fclass };
        match class {
            FI_CLASS_EQ => return Ok(()),
            FI_CLASS_AV | FI_CLASS_CQ | FI_CLASS_CNTR => {}
            _ => return Err(libc::EINVAL),
        }
        // SAFETY: the objects of those three classes are laid out alike.
        let other = unsafe { &*other.cast::<Object<fid_av>>() };
        require(std::ptr::eq(other.domain(), ep.domain()), FI_EDOMAIN)?;
        let index = other.index;
        match class {
            FI_CLASS_AV => endpoint.vector = Some(index),
            FI_CLASS_CQ => {
                require(flags & !(FI_SEND | FI_RECV | FI_SELECTIVE_COMPLETION) == 0, FI_EBADFLAGS)?;
                let bound =
                    BoundQueue { index, is_selective: flags & FI_SELECTIVE_COMPLETION != 0 };
                let ways = endpoint.queues.iter_mut().zip([FI_SEND, FI_RECV]);
                ways.filter(|(_, way)| flags & way != 0)
                    .for_each(|(place, _)| *place = Some(bound));
            }
            _ => {
                require(flags & !COUNTED.iter().sum::<u64>() == 0, FI_EBADFLAGS)?;
                let kinds = endpoint.counters.iter_mut().zip(COUNTED);
                kinds
                    .filter(|(_, kind)| flags & kind != 0)
                    .for_each(|(place, _)| *place = Some(index));
            }
        }
        Ok(())
    })
}

extern "C" fn control(ep: &Ep, command: c_int, flags: Option<&mut u64>) -> isize {
    ep.control(|state| match (command, flags) {
        (FI_ENABLE, _) if state.endpoint.phase == Phase::Enabled => Ok(()),
        (FI_ENABLE, _) => {
            state.endpoint.vector.ok_or(FI_ENOAV)?;
            state.endpoint.phase = Phase::Enabled;
            if state.endpoint.caps & (FI_RMA | FI_ATOMIC) != 0 {
                state.expect_notice()
            } else {
                Ok(())
            }
        }
        (FI_GETOPSFLAG | FI_SETOPSFLAG, Some(flags)) => {
            let (way, allowed) = match *flags & (FI_SEND | FI_RECV) {
                FI_SEND => (TRANSMIT, SEND_FLAGS | FI_SEND),
                FI_RECV => (RECEIVE, RECEIVE_FLAGS | FI_RECV),
                _ => return Err(libc::EINVAL),
            };
            if command == FI_GETOPSFLAG {
                *flags = state.endpoint.flags[way];
                return Ok(());
            }
            require(*flags & !allowed == 0, FI_EBADFLAGS)
                .map(|()| state.endpoint.flags[way] = *flags & !(FI_SEND | FI_RECV))
        }
        _ => Err(libc::ENOSYS),
    })
}

extern "C" fn cancel(ep: &Ep, context: *mut c_void) -> isize {
    ep.control(|state| {
        state.cancel(context);
        Ok(())
    })
}

unsafe extern "C" fn get_option(
    ep: &Ep,
    level: c_int,
    name: c_int,
    value: *mut u8,
    len: &mut usize,
) -> isize {
    ep.control(|state| {
        require((level, name) == (0, FI_OPT_MIN_MULTI_RECV), libc::ENOPROTOOPT)?;
        let room = *len;
        // SAFETY: the program has room for `len` bytes.
        unsafe { copy_out(&state.endpoint.receives.least_room.to_ne_bytes(), value, len) };
        require(room >= *len, FI_ETOOSMALL)
    })
}

unsafe extern "C" fn set_option(
    ep: &Ep,
    level: c_int,
    name: c_int,
    value: *const usize,
    len: usize,
) -> isize {
    ep.control(|state| {
        require((level, name) == (0, FI_OPT_MIN_MULTI_RECV), libc::ENOPROTOOPT)?;
        require(len == size_of::<usize>(), libc::EINVAL)?;
        // SAFETY: the program gives `len` bytes.
        state.endpoint.receives.least_room = unsafe { value.read_unaligned() };
        Ok(())
    })
}

unsafe extern "C" fn name(ep: &Ep, address: *mut u8, len: &mut usize) -> isize {
    ep.control(|state| {
        let room = *len;
        // SAFETY: the program has room for `len` bytes.
        unsafe { copy_out(&lowlevel::short_address(&state.core).map_err(logged)?, address, len) };
        require(room >= *len, FI_ETOOSMALL)
    })
}
