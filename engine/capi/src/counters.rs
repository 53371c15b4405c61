//! A core's counters.

use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;
use std::sync::OnceLock;

use spinwire::monitor::{Monitor, prometheus};

use crate::arguments::{c_text, needed, out, text};
use crate::core::{enter, spinwire_core};
use crate::error::spinwire_result::{self, SPINWIRE_ERR_ARGUMENT};
use crate::error::{Fault, boundary};

/// Reads the counter with this name, such as "retransmits". Any thread. A level, such as
/// "open_receives", is that at the last spinwire_update_levels() or look of a monitor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_counter(
    core: Option<&spinwire_core>,
    name: *const c_char,
    value: Option<&mut MaybeUninit<u64>>,
) -> spinwire_result {
    boundary(|| {
        // SAFETY: it is a C string.
        let (value, name) = (out(value, "value")?, unsafe { text(name, "name") }?);
        let mut counts = needed(core, "core")?.counters.iter();
        let unknown =
            || Fault::Own(SPINWIRE_ERR_ARGUMENT, format!("there is no counter {name:?}").into());
        *value = counts.find(|(counter, _)| counter.name() == name).ok_or_else(unknown)?.1;
        Ok(())
    })
}

/// The name of each counter from 0 on, and then NULL. A later release may order them differently.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_counter_name(index: usize) -> *const c_char {
    static NAMES: OnceLock<Vec<CString>> = OnceLock::new();
    let names = NAMES.get_or_init(|| spinwire::lowlevel::counter_names().map(c_text).collect());
    names.get(index).map_or(std::ptr::null(), |name| name.as_ptr())
}

/// Brings the levels among this core's counters up to date.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_update_levels(core: Option<&spinwire_core>) -> spinwire_result {
    enter(core, |core, _| {
        core.update_levels();
        Ok(())
    })
}

/// Gives the counters of all this process's cores in Prometheus's text format, to be freed by
/// spinwire_text_free(). It takes some milliseconds, and up to a second if a core sleeps.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_prometheus(
    text: Option<&mut MaybeUninit<*mut c_char>>,
) -> spinwire_result {
    boundary(|| {
        let (text, cores) = (out(text, "text")?, Monitor::of_process(std::process::id())?.look());
        *text = CString::new(prometheus(&cores)).unwrap_or_default().into_raw();
        Ok(())
    })
}

/// Frees it, unless it is NULL. Its length must be as it was.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_text_free(text: *mut c_char) {
    // SAFETY: it came from `into_raw`, and has that length.
    drop((!text.is_null()).then(|| unsafe { CString::from_raw(text) }));
}
