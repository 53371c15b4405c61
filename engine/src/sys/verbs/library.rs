//! libibverbs' functions, which are looked up at run time so that a program starts without the library.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use ffi::{ibv_ah, ibv_comp_channel, ibv_context, ibv_cq, ibv_device, ibv_mr, ibv_pd, ibv_qp};
use ibverbs_sys as ffi;
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

static FUNCTIONS: OnceLock<Result<Functions, String>> = OnceLock::new();

/// The address of a function in the first library that has it, which may be a preloaded one. Null if none has.
pub(super) fn find(name: &CStr) -> *mut c_void {
    // SAFETY: the name is a C string.
    unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }
}

/// Loads the library for good, or says why it cannot be used.
pub(super) fn load() -> Result<(), &'static str> {
    let load = || {
        // SAFETY: its initialisers have no preconditions.
        let opened = unsafe { Library::open(Some("libibverbs.so.1"), RTLD_NOW | RTLD_GLOBAL) };
        let opened = opened.map(Library::into_raw);
        Functions::find().map_err(|name| match opened {
            Ok(_) => format!("libibverbs has no {name}; install a later rdma-core"),
            Err(_) => "libibverbs.so.1 cannot be loaded; install rdma-core".into(),
        })
    };
    FUNCTIONS.get_or_init(load).as_ref().map(drop).map_err(String::as_str)
}

fn functions() -> &'static Functions {
    let loaded = FUNCTIONS.get().and_then(|functions| functions.as_ref().ok());
    loaded.expect("every object comes from a list of devices, for which the library was loaded")
}

macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)+) => {
        struct Functions {
            $($name: unsafe extern "C" fn($($type),*) $(-> $result)?,)+
        }

        impl Functions {
            /// The error is the name of one that is missing.
            #[allow(clippy::missing_transmute_annotations, reason = "the field gives the type")]
            fn find() -> Result<Functions, &'static str> {
                Ok(Functions {$($name: {
                    let name = CStr::from_bytes_until_nul(concat!(stringify!($name), "\0").as_bytes());
                    let address = name.ok().map(find).filter(|address| !address.is_null());
                    // SAFETY: the function of this name has this signature, as is checked below.
                    unsafe { std::mem::transmute(address.ok_or(stringify!($name))?) }
                },)+})
            }
        }

        // This is never called, and so links nothing.
        const _: fn() -> Functions = || Functions { $($name: ffi::$name,)+ };

        $(pub(super) unsafe fn $name($($argument: $type),*) $(-> $result)? {
            // SAFETY: the caller keeps to the function's contract.
            unsafe { (functions().$name)($($argument),*) }
        })+
    };
}

functions! {
    ibv_fork_init() -> c_int;
    ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list(list: *mut *mut ibv_device);
    ibv_get_device_name(device: *mut ibv_device) -> *const c_char;
    ibv_open_device(device: *mut ibv_device) -> *mut ibv_context;
    ibv_close_device(context: *mut ibv_context) -> c_int;
    ibv_query_device(context: *mut ibv_context, limits: *mut ffi::ibv_device_attr) -> c_int;
    ibv_query_port(context: *mut ibv_context, port: u8, state: *mut ffi::_compat_ibv_port_attr) -> c_int;
    ibv_query_pkey(context: *mut ibv_context, port: u8, index: c_int, key: *mut u16) -> c_int;
    _ibv_query_gid_table(
        context: *mut ibv_context, entries: *mut ffi::ibv_gid_entry, room: usize, flags: u32, size: usize
    ) -> isize;
    ibv_get_async_event(context: *mut ibv_context, event: *mut ffi::ibv_async_event) -> c_int;
    ibv_ack_async_event(event: *mut ffi::ibv_async_event);
    ibv_event_type_str(kind: ffi::ibv_event_type) -> *const c_char;
    ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int;
    ibv_reg_mr_iova2(pd: *mut ibv_pd, start: *mut c_void, len: usize, address: u64, access: c_uint) -> *mut ibv_mr;
    ibv_dereg_mr(mr: *mut ibv_mr) -> c_int;
    ibv_create_ah(pd: *mut ibv_pd, attributes: *mut ffi::ibv_ah_attr) -> *mut ibv_ah;
    ibv_destroy_ah(ah: *mut ibv_ah) -> c_int;
    ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int;
    ibv_create_cq(
        context: *mut ibv_context, depth: c_int, user: *mut c_void, channel: *mut ibv_comp_channel, vector: c_int
    ) -> *mut ibv_cq;
    ibv_destroy_cq(cq: *mut ibv_cq) -> c_int;
    ibv_get_cq_event(channel: *mut ibv_comp_channel, cq: *mut *mut ibv_cq, user: *mut *mut c_void) -> c_int;
    ibv_ack_cq_events(cq: *mut ibv_cq, count: c_uint);
    ibv_create_qp(pd: *mut ibv_pd, attributes: *mut ffi::ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(qp: *mut ibv_qp, attributes: *mut ffi::ibv_qp_attr, mask: c_int) -> c_int;
    ibv_destroy_qp(qp: *mut ibv_qp) -> c_int;
    ibv_wc_status_str(status: ffi::ibv_wc_status::Type) -> *const c_char;
}
