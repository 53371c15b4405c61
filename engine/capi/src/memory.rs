//! Memory that is ready for long messages.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use spinwire::Pinning;

use crate::arguments::{array, out, span};
use crate::core::{enter, spinwire_core};
use crate::error::spinwire_result::{self, SPINWIRE_ERR_ARGUMENT};

/// How long memory stays registered with an RDMA device.
pub type spinwire_pinning = u32;

/// Until the room is needed.
pub const SPINWIRE_PIN_CACHED: spinwire_pinning = 0;
/// Until it is invalidated.
pub const SPINWIRE_PIN_PERSISTENT: spinwire_pinning = 1;
/// Only while it is being sent.
pub const SPINWIRE_PIN_BYPASS: spinwire_pinning = 2;

/// Gives `len` zeroes of the fastest kind for long messages: local peers copy them without the
/// kernel, and they are registered with the core's RDMA device. This takes system calls, so use
/// them again. They last until spinwire_free() or spinwire_close(), and a forked child must not
/// touch them.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_alloc(
    core: Option<&spinwire_core>,
    len: usize,
    memory: Option<&mut MaybeUninit<*mut c_void>>,
) -> spinwire_result {
    let memory = out(memory, "memory");
    enter(core, |core, kept| {
        // An allocator aligns for any type only what has room for any.
        let (memory, mut buffer) = (memory?, core.alloc(len.max(16))?);
        *memory = buffer.as_mut_ptr().cast();
        kept.buffers.insert(memory.addr(), buffer);
        Ok(())
    })
}

/// Frees what spinwire_alloc() gave, unless it is NULL. No request may be using it.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_free(
    core: Option<&spinwire_core>,
    memory: *mut c_void,
) -> spinwire_result {
    enter(core, |_, kept| match memory.is_null() || kept.buffers.remove(&memory.addr()).is_some() {
        true => Ok(()),
        false => Err(SPINWIRE_ERR_ARGUMENT
            .because("`memory` is not from this core's spinwire_alloc(), or has been freed")),
    })
}

/// Registers the program's own memory, so that long sends from it need no copy on verbs. That is
/// never needed, and where it cannot be done they are copied.
///
/// Until spinwire_invalidate_memory() or spinwire_close(), it must not be freed, unmapped, remapped
/// or discarded with madvise(). Otherwise a later send may carry what the old pages hold.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_register_memory(
    core: Option<&spinwire_core>,
    memory: *const c_void,
    len: usize,
    pinning: spinwire_pinning,
) -> spinwire_result {
    enter(core, |core, _| {
        let pinning = match pinning {
            SPINWIRE_PIN_CACHED => Pinning::Cached,
            SPINWIRE_PIN_PERSISTENT => Pinning::Persistent,
            SPINWIRE_PIN_BYPASS => Pinning::Bypass,
            _ => return Err(SPINWIRE_ERR_ARGUMENT.because("there is no such way of pinning")),
        };
        // SAFETY: the caller keeps those pages, as is asked above.
        unsafe { core.register_memory(array(memory.cast(), len, "memory")?, pinning) };
        Ok(())
    })
}

/// Ends each registration by spinwire_register_memory() that overlaps these addresses.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_invalidate_memory(
    core: Option<&spinwire_core>,
    memory: *const c_void,
    len: usize,
) -> spinwire_result {
    enter(core, |core, _| {
        span(memory.cast(), len, "memory").map(|bytes| core.invalidate_memory(bytes.as_ptr()))
    })
}
