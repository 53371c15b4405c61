//! The libfabric provider `spinwire`: a thin layer over [`spinwire::lowlevel`].
//!
//! A domain is a core outside any job, and has one endpoint. Matching, credit, rendezvous and repair are
//! the engine's. This keeps only which completion each request is to become.
//!
//! | Modules | Their job |
//! |---|---|
//! | `abi`, `info` | libfabric's types, and what the provider offers |
//! | `fabric`, `domain`, `av`, `cq`, `counter`, `mr`, `endpoint` | Its objects |
//! | `calls`, `atomics` | Its many forms of each transfer, reduced to one |
//! | `sending`, `receiving`, `access` | Starting those on the core |
//! | `operations` | Ending them |
//!
//! Every `extern "C"` function trusts its arguments as libfabric's manual allows: objects are open ones of
//! this provider's, and pointers lead to as much as their counts say.
#![allow(unsafe_code)]

mod abi;
mod access;
mod atomics;
mod av;
mod calls;
mod counter;
mod cq;
mod domain;
mod endpoint;
mod error;
mod fabric;
mod info;
mod local;
mod mr;
mod operations;
mod receiving;
mod sending;

use std::sync::OnceLock;

use abi::{Slot, fi_info, fi_provider};

/// The functions of the libfabric that has loaded the provider. MPIs bring their own, so none is linked.
struct Host {
    version: u32,
    dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
}

static HOST: OnceLock<Host> = OnceLock::new();

fn find_host() -> Option<Host> {
    // SAFETY: the names end in zeroes, and the functions have these types in every version.
    unsafe {
        let library = libc::dlopen(c"libfabric.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let find = |name: &std::ffi::CStr| libc::dlsym(library, name.as_ptr());
        let version: Option<extern "C" fn() -> u32> = std::mem::transmute(find(c"fi_version"));
        let dupinfo: Option<unsafe extern "C" fn(*const fi_info) -> *mut fi_info> =
            std::mem::transmute(find(c"fi_dupinfo"));
        Some(Host { version: version?(), dupinfo: dupinfo? })
    }
}

/// What libfabric calls once it has loaded the provider.
#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut fi_provider {
    let Some(host) = find_host() else { return std::ptr::null_mut() };
    // libfabric writes to it, and keeps it for as long as it is loaded.
    Box::into_raw(Box::new(fi_provider {
        version: info::PROVIDER_VERSION,
        // It passes over a provider whose version is below the one that a program asks for.
        fi_version: HOST.get_or_init(|| host).version,
        context: [0; 4],
        name: info::NAME.as_ptr(),
        getinfo: Slot(info::getinfo as _),
        fabric: Slot(fabric::open as _),
        cleanup: Slot(std::ptr::null()),
    }))
}
