//! Memory registration. Only what peers may reach needs any, and they address it by offset.

use std::ffi::c_void;
use std::ptr::null_mut;

use spinwire::lowlevel;
use spinwire::rma::Rights;

use crate::abi::*;
use crate::domain::{Domain, Object};
use crate::error::{boundary, logged, require, unsupported};
use crate::local::{Pieces, slice};

table!(OBJECT = { close: close, bind: unsupported, control: unsupported, ops_open: unsupported });
table!(pub REGISTRATION = { reg: register, regv: register_pieces, regattr: register_attributes });

/// From this version of the API on, the attributes say what kind of memory it is.
const HAS_INTERFACE: u32 = 1 << 16 | 10;

type Mr = Object<fid_mr>;

#[allow(clippy::too_many_arguments, reason = "libfabric says so")]
unsafe extern "C" fn register(
    domain: &Domain,
    start: *mut c_void,
    len: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    made: &mut *mut Mr,
    context: *mut c_void,
) -> isize {
    let piece = iovec { iov_base: start, iov_len: len };
    // SAFETY: the program vouches for the memory.
    unsafe { register_pieces(domain, &piece, 1, access, offset, key, flags, made, context) }
}

#[allow(clippy::too_many_arguments, reason = "libfabric says so")]
unsafe extern "C" fn register_pieces(
    domain: &Domain,
    pieces: *const iovec,
    count: usize,
    access: u64,
    offset: u64,
    _wanted_key: u64,
    flags: u64,
    made: &mut *mut Mr,
    context: *mut c_void,
) -> isize {
    boundary(|| {
        require(flags == 0, FI_EBADFLAGS)?;
        // SAFETY: the program keeps the memory until it has closed the registration.
        let bytes = unsafe { Pieces::new(slice(pieces, count)) }?
            .whole()
            .filter(|_| offset == 0)
            .ok_or(libc::EINVAL)?;
        let rights = match (access & FI_REMOTE_READ != 0, access & FI_REMOTE_WRITE != 0) {
            (false, false) => None,
            (true, false) => Some(Rights::READ),
            (false, true) => Some(Rights::WRITE | Rights::ATOMIC),
            (true, true) => Some(Rights::READ | Rights::WRITE | Rights::ATOMIC),
        };
        let (index, key) = domain.with(|state| {
            // SAFETY: as above, and closing revokes it.
            let exposed = rights
                .map(|rights| unsafe { lowlevel::expose_short(&mut state.core, bytes, rights) });
            let (region, key) = exposed.transpose().map_err(logged)?.unzip();
            Ok::<_, i32>((state.regions.insert(region), key.unwrap_or(0)))
        })?;
        let fid = fid { fclass: FI_CLASS_MR, context, ops: OBJECT.slot() };
        *made = Object::new(fid_mr { fid, mem_desc: null_mut(), key }, domain, index);
        Ok(())
    })
}

unsafe extern "C" fn register_attributes(
    domain: &Domain,
    attributes: *const fi_mr_attr,
    flags: u64,
    made: &mut *mut Mr,
) -> isize {
    // SAFETY: they are as long as the program's version of the API says, and it vouches for the memory.
    unsafe {
        if domain.api_version >= HAS_INTERFACE && (*attributes).iface != 0 {
            return unsupported();
        }
        let (pieces, count, context) =
            ((*attributes).mr_iov, (*attributes).iov_count, (*attributes).context);
        register_pieces(
            domain,
            pieces,
            count,
            (*attributes).access,
            (*attributes).offset,
            0,
            flags,
            made,
            context,
        )
    }
}

/// It waits until no peer can reach the memory.
unsafe extern "C" fn close(mr: *mut Mr) -> isize {
    // SAFETY: the program closes it once.
    unsafe {
        Object::close(mr, |state, index| {
            if let Some(region) = &mut state.regions[index] {
                region.revoke(&mut state.core).map_err(logged)?;
            }
            state.regions.remove(index);
            Ok(())
        })
    }
}
