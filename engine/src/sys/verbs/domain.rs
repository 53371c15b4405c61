//! A protection domain, and the registrations and address handles in it.

use std::io;
use std::mem::offset_of;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use ffi::ibv_access_flags as Access;
use ibverbs_sys as ffi;

use super::{Device, library, made};
use crate::names::Rights;
use crate::sys::mapping::Mapping;

pub(crate) struct Domain {
    pub(super) pd: NonNull<ffi::ibv_pd>,
    pub device: Device,
    /// Whether the device may reorder its accesses to memory that no peer writes.
    is_relaxed: bool,
}

// SAFETY: libibverbs allows a protection domain to be used from any thread, and several at once.
unsafe impl Send for Domain {}
// SAFETY: as above.
unsafe impl Sync for Domain {}

impl Domain {
    pub fn new(device: Device, is_relaxed: bool) -> io::Result<Arc<Domain>> {
        // SAFETY: the context is open.
        let pd = made(unsafe { library::ibv_alloc_pd(device.context.as_ptr()) })?;
        Ok(Arc::new(Domain { pd, device, is_relaxed }))
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: the domain is live, and all that was made in it held this value alive.
        unsafe { library::ibv_dealloc_pd(self.pd.as_ptr()) };
    }
}

/// Pins pages for the device.
pub(crate) struct Registration {
    mr: NonNull<ffi::ibv_mr>,
    pub key: u32,
    pub remote_key: u32,
    pub is_writable: bool,
    /// A forked child shares the device's context, and must not end what is its parent's.
    process: u32,
    _domain: Arc<Domain>,
}

// SAFETY: a memory region belongs to no thread.
unsafe impl Send for Registration {}

impl Registration {
    /// One that no peer can reach.
    pub fn new(domain: &Arc<Domain>, memory: &Mapping) -> io::Result<Registration> {
        memory.keep_from_children()?;
        let start = memory.address(0, memory.len());
        Registration::at(domain, start, memory.len(), Access::IBV_ACCESS_LOCAL_WRITE)
    }

    /// Pages that may be written are pinned as such, since the first write to one that is only
    /// pinned to be read may give the program a copy. Remote atomics are never allowed.
    pub fn of(
        domain: &Arc<Domain>,
        bytes: Range<usize>,
        rights: Rights,
    ) -> io::Result<Registration> {
        let flag = |right, flag| if rights.contains(right) { flag } else { Access(0) };
        let remote = flag(Rights::READ, Access::IBV_ACCESS_REMOTE_READ)
            | flag(Rights::WRITE, Access::IBV_ACCESS_REMOTE_WRITE);
        let start = std::ptr::with_exposed_provenance_mut(bytes.start);
        let with = |access| Registration::at(domain, start, bytes.len(), access);
        match with(remote | Access::IBV_ACCESS_LOCAL_WRITE) {
            Err(error)
                if error.raw_os_error() == Some(libc::EFAULT)
                    && !rights.contains(Rights::WRITE) =>
            {
                with(remote)
            }
            other => other,
        }
    }

    fn at(
        domain: &Arc<Domain>,
        start: *mut u8,
        len: usize,
        access: Access,
    ) -> io::Result<Registration> {
        // A completion stays behind all earlier writes. But a peer's put has none here, and the program may
        // be watching its memory for it.
        let is_relaxed = domain.is_relaxed && access.0 & Access::IBV_ACCESS_REMOTE_WRITE.0 == 0;
        let flags = access.0 | if is_relaxed { Access::IBV_ACCESS_RELAXED_ORDERING.0 } else { 0 };
        let (pd, address) = (domain.pd.as_ptr(), start.addr() as u64);
        // SAFETY: the domain is live, and the kernel checks the range. Registering touches no byte. This
        // form of the call drops a flag that the kernel or the device lacks.
        let mr = made(unsafe { library::ibv_reg_mr_iova2(pd, start.cast(), len, address, flags) })?;
        // SAFETY: the region has just been made.
        let &ffi::ibv_mr { lkey: key, rkey: remote_key, .. } = unsafe { mr.as_ref() };
        Ok(Registration {
            mr,
            key,
            remote_key,
            is_writable: access.0 & Access::IBV_ACCESS_LOCAL_WRITE.0 != 0,
            process: std::process::id(),
            _domain: domain.clone(),
        })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            // SAFETY: the region is live, and is freed once.
            unsafe { library::ibv_dereg_mr(self.mr.as_ptr()) };
        }
    }
}

pub(crate) struct AddressHandle {
    ah: NonNull<ffi::ibv_ah>,
    _domain: Arc<Domain>,
}

// SAFETY: an address handle belongs to no thread.
unsafe impl Send for AddressHandle {}

impl AddressHandle {
    /// On RoCE this looks up a neighbour, which can block for seconds.
    pub fn new(domain: &Arc<Domain>, mut attributes: ffi::ibv_ah_attr) -> io::Result<Self> {
        // SAFETY: the domain and the attributes are live.
        let ah = made(unsafe { library::ibv_create_ah(domain.pd.as_ptr(), &mut attributes) })?;
        Ok(AddressHandle { ah, _domain: domain.clone() })
    }

    pub fn as_ptr(&self) -> *mut ffi::ibv_ah {
        self.ah.as_ptr()
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and is freed once.
        unsafe { library::ibv_destroy_ah(self.ah.as_ptr()) };
    }
}

/// The end of `struct verbs_context`, which the bindings lack. The library adds members only at
/// the front, and `size` says how many are there.
#[repr(C)]
struct ExtendedContext {
    alloc_parent_domain: Option<
        unsafe extern "C" fn(
            *mut ffi::ibv_context,
            *mut ffi::ibv_parent_domain_init_attr,
        ) -> *mut ffi::ibv_pd,
    >,
    dealloc_td: Option<DeallocTd>,
    alloc_td: Option<
        unsafe extern "C" fn(*mut ffi::ibv_context, *mut ffi::ibv_td_init_attr) -> *mut ffi::ibv_td,
    >,
    /// From `modify_cq` to `close_xrcd`.
    _others: [usize; 21],
    _placeholder: u64,
    size: usize,
    context: ffi::ibv_context,
}

type DeallocTd = unsafe extern "C" fn(*mut ffi::ibv_td) -> i32;

/// The promise that only one thread at a time posts to a core's queue pairs. Without it, mlx5 takes
/// a lock for every post.
pub(super) struct ThreadDomain {
    /// Stands in for the protection domain when the queue pair is made.
    pub parent: NonNull<ffi::ibv_pd>,
    td: NonNull<ffi::ibv_td>,
    dealloc_td: DeallocTd,
    _domain: Arc<Domain>,
}

impl ThreadDomain {
    /// `None` where the provider has no such thing.
    pub fn new(domain: &Arc<Domain>) -> Option<ThreadDomain> {
        let context = domain.device.context.as_ptr();
        // SAFETY: the context is open. An `abi_compat` of all ones says that it is the last member
        // of a `verbs_context`, whose `size` precedes it and says whether the others exist.
        let (alloc_td, dealloc_td, alloc_parent) = unsafe {
            let offset = offset_of!(ExtendedContext, context);
            let extended = context.wrapping_byte_sub(offset).cast::<ExtendedContext>();
            let is_extended = (*context).abi_compat.addr() == usize::MAX;
            if !is_extended || (*extended).size < size_of::<ExtendedContext>() {
                return None;
            }
            ((*extended).alloc_td?, (*extended).dealloc_td?, (*extended).alloc_parent_domain?)
        };
        let refused =
            |error| tracing::debug!("{} has no thread domains: {error}", domain.device.name);
        // SAFETY: these are the provider's own functions, given its context and live attributes.
        // The thread domain is freed here only if nothing was made from it.
        unsafe {
            let td = made(alloc_td(context, &mut Default::default())).map_err(refused).ok()?;
            let (pd, td_ptr) = (domain.pd.as_ptr(), td.as_ptr());
            let mut both =
                ffi::ibv_parent_domain_init_attr { pd, td: td_ptr, ..Default::default() };
            let Ok(parent) = made(alloc_parent(context, &mut both)).map_err(refused) else {
                dealloc_td(td_ptr);
                return None;
            };
            Some(ThreadDomain { parent, td, dealloc_td, _domain: domain.clone() })
        }
    }
}

impl Drop for ThreadDomain {
    fn drop(&mut self) {
        // SAFETY: both are live, and the queue pairs that were made from them have been destroyed.
        unsafe {
            library::ibv_dealloc_pd(self.parent.as_ptr());
            (self.dealloc_td)(self.td.as_ptr());
        }
    }
}
