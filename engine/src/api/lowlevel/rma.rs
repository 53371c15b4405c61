//! One-sided operations on memory that the engine does not own, with types that are known only at run
//! time. Offsets count bytes.

use std::ptr::NonNull;

use super::Type;
use crate::api::rma::{Access, Key, NO_SUCH_ATOMIC, Region, Remote, Window, running};
use crate::api::{Core, Group};
use crate::error::{Error, Result};
use crate::memory::{Erased, Exposed};
use crate::names::{Rank, Rights};
use crate::protocol::rma::{Action, Order};
use crate::reduction::{Change, Update};
use crate::wire::rma::RegionName;

/// [`Core::expose`] for borrowed memory.
///
/// # Safety
///
/// It may be read and written, and no reference to it is used, until [`Region::revoke`] has succeeded.
/// Failing that, the same holds for as long as the core and its local peers last.
pub unsafe fn expose(core: &mut Core, bytes: NonNull<[u8]>, rights: Rights) -> Result<Region<u8>> {
    // SAFETY: the caller vouches for that.
    Region::new(core, Exposed::of_vector(unsafe { Erased::borrowed(bytes) }), rights)
}

/// [`Group::window`] for a region with all rights.
///
/// # Safety
///
/// Its key has been given to nobody.
pub unsafe fn window(core: &mut Core, group: &Group, region: Region<u8>) -> Result<Window<u8>> {
    Window::new(core, group, Ok(region))
}

/// What [`access`] does.
#[derive(Clone, Copy)]
pub enum RemoteOperation {
    /// Writes the bytes.
    Put,
    /// Fills the bytes.
    Get,
    /// Changes a run of elements, with the bytes as their operands.
    Accumulate(Type, Change),
    /// Changes one element, given the operand and the expected value. Each of those, and the old value,
    /// lies at the front of its eight bytes. It takes no other bytes.
    Fetch(Type, Change, [[u8; 8]; 2]),
}

#[inline(always)]
fn order(
    core: &Core,
    remote: &Remote<u8>,
    offset: usize,
    operation: RemoteOperation,
) -> Result<Order> {
    let update = |of: Type, change| {
        Update::new(of.form.scalar, change)
            .filter(|it| it.width() == of.width())
            .ok_or(NO_SUCH_ATOMIC)
    };
    let action = match operation {
        RemoteOperation::Put => Action::Put,
        RemoteOperation::Get => Action::Get,
        RemoteOperation::Accumulate(of, change) => Action::Accumulate(update(of, change)?),
        RemoteOperation::Fetch(of, change, values) => {
            let [operand, expected] = values.map(u64::from_le_bytes);
            Action::Fetch { update: update(of, change)?, operand, expected }
        }
    };
    remote.order(core.worker_cell(), offset, action)
}

/// Does a one-sided operation, and returns an atomic's old value.
///
/// # Safety
///
/// `bytes` may be read, and for a get written, for the length of the call. An atomic has none.
#[inline(always)]
pub unsafe fn access(
    core: &mut Core,
    (remote, offset): (&Remote<u8>, usize),
    operation: RemoteOperation,
    bytes: NonNull<[u8]>,
) -> Result<[u8; 8]> {
    let order = order(core, remote, offset, operation)?;
    // SAFETY: the caller vouches for the bytes.
    unsafe { running::run(core.worker_cell(), core.waiting(), order, bytes) }.map(u64::to_le_bytes)
}

/// Starts one. An atomic's data is its old value.
///
/// # Safety
///
/// As for [`access`], until it has been waited for or cancelled, or else until the core has closed.
pub unsafe fn start_access(
    core: &mut Core,
    (remote, offset): (&Remote<u8>, usize),
    operation: RemoteOperation,
    bytes: NonNull<[u8]>,
) -> Access<[u8; 8]> {
    // SAFETY: the caller vouches for the bytes.
    unsafe {
        Access::start_on(
            core,
            order(core, remote, offset, operation),
            bytes,
            &mut Erased::default(),
        )
    }
}

/// [`start_access`] for a put or an accumulate that ends only once it has been done at its target.
///
/// # Safety
///
/// As for [`start_access`].
pub unsafe fn start_confirmed(
    core: &mut Core,
    (remote, offset): (&Remote<u8>, usize),
    operation: RemoteOperation,
    bytes: NonNull<[u8]>,
) -> Access<[u8; 8]> {
    let order =
        order(core, remote, offset, operation).map(|order| Order { is_confirmed: true, ..order });
    // SAFETY: the caller vouches for the bytes.
    unsafe { Access::start_on(core, order, bytes, &mut Erased::default()) }
}

/// Whether there is such an atomic.
pub fn has_atomic(of: Type, change: Change) -> bool {
    Update::new(of.form.scalar, change).is_some_and(|it| it.width() == of.width())
}

/// [`expose`] with a key of 64 bits, of which 40 are secret. It is for [`start_attach`].
///
/// # Safety
///
/// As for [`expose`].
pub unsafe fn expose_short(
    core: &mut Core,
    bytes: NonNull<[u8]>,
    rights: Rights,
) -> Result<(Region<u8>, u64)> {
    // SAFETY: the caller vouches for that.
    let memory = Exposed::of_vector(unsafe { Erased::borrowed(bytes) });
    let region = Region::with_secret(core, memory, rights, SHORT_SECRET)?;
    let RegionName { index, secret } = region.key().name();
    let high = u64::from(index).checked_mul(SHORT_SECRET + 1);
    Ok((region, high.ok_or(Error::invalid("too many regions are exposed"))? | secret))
}

const SHORT_SECRET: u64 = (1 << 40) - 1;

/// Starts to attach to a region from [`expose_short`]. It is of no use until [`is_attached`].
pub fn start_attach(core: &mut Core, owner: Rank, key: u64) -> Result<Remote<u8>> {
    let name = RegionName { index: (key / (SHORT_SECRET + 1)) as u32, secret: key & SHORT_SECRET };
    Remote::start(core, owner, Key::of(name))
}

/// Whether the owner has answered, or is gone. Operations on a region that it has refused fail.
pub fn is_attached(core: &Core, remote: &Remote<u8>) -> bool {
    remote.is_answered(core)
}
