//! Exposing memory, and attaching to another core's.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use spinwire::rma::{Key, Owner, Region, Remote, Rights};
use spinwire::{Core, Rank, lowlevel};

use crate::arguments::{needed, out, span};
use crate::calling::spinwire_peer;
use crate::core::{enter, spinwire_core};
use crate::error::Outcome;
use crate::error::spinwire_result::{self, SPINWIRE_ERR_ARGUMENT};
use crate::handles::Handles;
use crate::windows::{HeldWindow, spinwire_window};

/// Memory that other cores may read and write with no call on this one's part, until
/// spinwire_region_revoke().
pub type spinwire_region = u64;

/// A region as another core reaches it. Offsets in it count bytes.
pub type spinwire_remote = u64;

/// What others may do to a region: one or more of the following, joined with `|`.
pub type spinwire_rights = u32;

/// To get from it.
pub const SPINWIRE_MAY_READ: spinwire_rights = 1;
/// To put into it.
pub const SPINWIRE_MAY_WRITE: spinwire_rights = 2;
/// To use atomics and spinwire_accumulate() on it.
pub const SPINWIRE_MAY_UPDATE: spinwire_rights = 4;

/// What another core attaches with. Send it as bytes. It is a secret, and gives the region's rights.
#[repr(C)]
#[derive(Default)]
pub struct spinwire_key {
    /// They mean nothing to the program.
    pub bytes: [u8; 16],
}

/// What a core's handles for one-sided operations stand for.
pub(crate) struct OneSided {
    regions: Handles<Region<u8>>,
    pub remotes: Handles<HeldRemote>,
    pub windows: Handles<HeldWindow>,
}

pub(crate) enum HeldRemote {
    Attached(Remote<u8>),
    Member(spinwire_window, usize),
}

impl OneSided {
    pub fn new() -> OneSided {
        OneSided {
            regions: Handles::new("the region has been revoked, or is not this core's"),
            remotes: Handles::new("the remote has been detached, or is not this core's"),
            windows: Handles::new("the window has been freed, or is not this core's"),
        }
    }

    #[inline(always)]
    pub fn remote(&self, remote: spinwire_remote) -> Outcome<&Remote<u8>> {
        match self.remotes.get(remote)? {
            HeldRemote::Attached(remote) => Ok(remote),
            HeldRemote::Member(window, index) => {
                Ok(self.windows.get(*window)?.window()?.at(*index)?)
            }
        }
    }
}

fn rights_of(bits: spinwire_rights) -> Outcome<Rights> {
    let each = [
        (SPINWIRE_MAY_READ, Rights::READ),
        (SPINWIRE_MAY_WRITE, Rights::WRITE),
        (SPINWIRE_MAY_UPDATE, Rights::ATOMIC),
    ];
    let given = each.into_iter().filter(|it| bits & it.0 != 0).map(|it| it.1).reduce(|a, b| a | b);
    let reason = "`rights` must be SPINWIRE_MAY_READ or the like, joined with `|`";
    given.filter(|_| bits < 2 * SPINWIRE_MAY_UPDATE).ok_or(SPINWIRE_ERR_ARGUMENT.because(reason))
}

/// The body of a function that makes a region.
fn keep(
    core: Option<&spinwire_core>,
    region: Option<&mut MaybeUninit<spinwire_region>>,
    key: Option<&mut MaybeUninit<spinwire_key>>,
    make: impl FnOnce(&mut Core) -> Outcome<Region<u8>>,
) -> spinwire_result {
    let (region, key) = (out(region, "region"), out(key, "key"));
    enter(core, |core, kept| {
        let (region, key) = (region?, key?);
        *region = kept
            .one_sided
            .regions
            .add(|_| make(core).inspect(|made| key.bytes = made.key().to_bytes()))?;
        Ok(())
    })
}

/// Exposes the program's own memory, which stays valid until the region is revoked or the core has
/// closed without an error. Local peers reach it through the kernel, so spinwire_region_alloc() is faster.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_expose(
    core: Option<&spinwire_core>,
    memory: *mut c_void,
    len: usize,
    rights: spinwire_rights,
    region: Option<&mut MaybeUninit<spinwire_region>>,
    key: Option<&mut MaybeUninit<spinwire_key>>,
) -> spinwire_result {
    keep(core, region, key, |core| {
        // SAFETY: the caller keeps the memory for that long.
        Ok(unsafe {
            lowlevel::expose(core, span(memory.cast(), len, "memory")?, rights_of(rights)?)
        }?)
    })
}

/// Exposes `len` bytes of zeroes, aligned as malloc()'s are, which local peers reach by loads and stores.
/// Revoking frees them. A forked child must not touch them.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_region_alloc(
    core: Option<&spinwire_core>,
    len: usize,
    rights: spinwire_rights,
    memory: Option<&mut MaybeUninit<*mut c_void>>,
    region: Option<&mut MaybeUninit<spinwire_region>>,
    key: Option<&mut MaybeUninit<spinwire_key>>,
) -> spinwire_result {
    let memory = out(memory, "memory");
    keep(core, region, key, |core| {
        let (memory, region) = (memory?, core.alloc_region::<u8>(len, rights_of(rights)?)?);
        *memory = region.as_ptr().as_ptr().cast();
        Ok(region)
    })
}

/// Takes a region back, and releases it. From the return on, nobody else can reach its memory, and
/// their operations give SPINWIRE_ERR_KEY. It waits to hear from the peers that have attached.
///
/// After an error the memory is still in use, and the region is not released. Call this again.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_region_revoke(
    core: Option<&spinwire_core>,
    region: spinwire_region,
) -> spinwire_result {
    enter(core, |core, kept| {
        kept.one_sided.regions.get_mut(region)?.revoke(core)?;
        kept.one_sided.regions.take(region).map(drop)
    })
}

fn attach(
    core: Option<&spinwire_core>,
    owner: Owner,
    key: Option<&spinwire_key>,
    remote: Option<&mut MaybeUninit<spinwire_remote>>,
) -> spinwire_result {
    let remote = out(remote, "remote");
    enter(core, |core, kept| {
        let (remote, key) = (remote?, Key::from_bytes(&needed(key, "key")?.bytes)?);
        *remote =
            kept.one_sided.remotes.add(|_| Ok(HeldRemote::Attached(core.attach(owner, key)?)))?;
        Ok(())
    })
}

/// Attaches to the region that `rank` has exposed under this key. That takes a round trip, so keep the
/// result. The rank may be this core's own.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_attach(
    core: Option<&spinwire_core>,
    rank: u32,
    key: Option<&spinwire_key>,
    remote: Option<&mut MaybeUninit<spinwire_remote>>,
) -> spinwire_result {
    attach(core, Rank(rank).into(), key, remote)
}

/// The same for a region of a service or a client.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_attach_peer(
    core: Option<&spinwire_core>,
    peer: spinwire_peer,
    key: Option<&spinwire_key>,
    remote: Option<&mut MaybeUninit<spinwire_remote>>,
) -> spinwire_result {
    attach(core, lowlevel::peer_from_bits(peer).into(), key, remote)
}

/// Gives the number of bytes in the region.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_remote_len(
    core: Option<&spinwire_core>,
    remote: spinwire_remote,
    len: Option<&mut MaybeUninit<usize>>,
) -> spinwire_result {
    let len = out(len, "len");
    enter(core, |_, kept| {
        *len? = kept.one_sided.remote(remote)?.len();
        Ok(())
    })
}

/// Releases a remote that is no window's. Its operations go on.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_detach(
    core: Option<&spinwire_core>,
    remote: spinwire_remote,
) -> spinwire_result {
    enter(core, |_, kept| match kept.one_sided.remotes.get(remote)? {
        HeldRemote::Attached(_) => kept.one_sided.remotes.take(remote).map(drop),
        HeldRemote::Member(..) => {
            Err(SPINWIRE_ERR_ARGUMENT.because("the remote is a window's, and is freed with that"))
        }
    })
}
