//! A region on each member of a group.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use spinwire::rma::{Region, Rights, Window};
use spinwire::{Core, lowlevel};

use crate::arguments::{out, span};
use crate::core::{Kept, enter, spinwire_core};
use crate::error::spinwire_result::{self, SPINWIRE_ERR_STALE};
use crate::error::{Fault, Outcome};
use crate::groups::spinwire_group;
use crate::regions::{HeldRemote, OneSided, spinwire_remote};

/// A region with all rights on each member of a group, and every member's access to all of them. They
/// may differ in length. No lock or epoch has to be opened first.
pub type spinwire_window = u64;

pub(crate) struct HeldWindow {
    /// Once freeing has begun, only the region is left.
    window: Option<Window<u8>>,
    region: Option<Region<u8>>,
    /// By member. Each is 0 until it is asked for.
    remotes: Vec<spinwire_remote>,
}

const FREEING: Fault = SPINWIRE_ERR_STALE.because("the window is being freed");

impl HeldWindow {
    #[inline(always)]
    pub fn window(&self) -> Outcome<&Window<u8>> {
        self.window.as_ref().ok_or(FREEING)
    }
}

/// The body of a function that makes a window.
fn form(
    core: Option<&spinwire_core>,
    group: spinwire_group,
    window: Option<&mut MaybeUninit<spinwire_window>>,
    make: impl FnOnce(&mut Core) -> Outcome<Region<u8>>,
) -> spinwire_result {
    let window = out(window, "window");
    enter(core, |core, Kept { groups, one_sided, .. }| {
        let group = groups.get(group)?;
        let checked = window.and_then(|window| Ok((window, make(core)?)));
        let (window, region) = checked.inspect_err(|_| lowlevel::refuse(group, core))?;
        *window = one_sided.windows.add(|_| {
            // SAFETY: the region has just been made.
            let window = Some(unsafe { lowlevel::window(core, group, region) }?);
            Ok(HeldWindow { window, region: None, remotes: vec![0; group.size()] })
        })?;
        Ok(())
    })
}

/// A blocking collective that makes a window, with memory as from spinwire_region_alloc().
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_window_alloc(
    core: Option<&spinwire_core>,
    group: spinwire_group,
    len: usize,
    memory: Option<&mut MaybeUninit<*mut c_void>>,
    window: Option<&mut MaybeUninit<spinwire_window>>,
) -> spinwire_result {
    let memory = out(memory, "memory");
    form(core, group, window, |core| {
        let (memory, region) = (memory?, core.alloc_region::<u8>(len, Rights::ALL)?);
        *memory = region.as_ptr().as_ptr().cast();
        Ok(region)
    })
}

/// The same with the program's own memory, as for spinwire_expose(). After an error, other members may
/// reach that until the core has closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_window_new(
    core: Option<&spinwire_core>,
    group: spinwire_group,
    memory: *mut c_void,
    len: usize,
    window: Option<&mut MaybeUninit<spinwire_window>>,
) -> spinwire_result {
    form(core, group, window, |core| {
        // SAFETY: the caller keeps the memory until the window has been freed.
        Ok(unsafe { lowlevel::expose(core, span(memory.cast(), len, "memory")?, Rights::ALL) }?)
    })
}

/// Gives the region of the member at `index`, which may be this one. It lasts as long as the window.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_window_at(
    core: Option<&spinwire_core>,
    window: spinwire_window,
    index: u32,
    remote: Option<&mut MaybeUninit<spinwire_remote>>,
) -> spinwire_result {
    let (remote, index) = (out(remote, "remote"), index as usize);
    enter(core, |_, Kept { one_sided: OneSided { windows, remotes, .. }, .. }| {
        let (remote, held) = (remote?, windows.get_mut(window)?);
        held.window()?.at(index)?;
        if held.remotes[index] == 0 {
            held.remotes[index] = remotes.add(|_| Ok(HeldRemote::Member(window, index)))?;
        }
        *remote = held.remotes[index];
        Ok(())
    })
}

/// A blocking collective. Once it returns, every member's earlier operations have been done. If it
/// fails, so does every later use of the window.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_window_fence(
    core: Option<&spinwire_core>,
    window: spinwire_window,
) -> spinwire_result {
    enter(core, |core, kept| {
        Ok(kept.one_sided.windows.get_mut(window)?.window.as_mut().ok_or(FREEING)?.fence(core)?)
    })
}

/// A fence, and then spinwire_region_revoke() for this member's region. After an error the memory may
/// still be in use, and the window is not released. Call this again, which skips the fence.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_window_free(
    core: Option<&spinwire_core>,
    window: spinwire_window,
) -> spinwire_result {
    enter(core, |core, Kept { one_sided: OneSided { windows, remotes, .. }, .. }| {
        let held = windows.get_mut(window)?;
        if let Some(mut window) = held.window.take() {
            let fenced = window.fence(core);
            held.remotes.drain(..).for_each(|remote| _ = remotes.take(remote));
            held.region = Some(window.into_region());
            fenced?;
        }
        held.region.as_mut().map(|region| region.revoke(core)).transpose()?;
        windows.take(window).map(drop)
    })
}
