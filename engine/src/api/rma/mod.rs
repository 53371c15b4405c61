//! One-sided operations: reading and writing another core's memory without a call on its part.
//!
//! A core exposes a [`Region`], and sends its [`Key`] to whoever is to use it. They attach to it, and
//! get a [`Remote`], which has `put`, `get` and the atomics. A [`Window`] does all that for a group.
//!
//! ```
//! use spinwire::Config;
//!
//! let tickets = spinwire::run(Config::default().cores(3), |core| {
//!     let mut window = core.world().alloc_window::<u64>(core, 4)?;
//!     let ticket = window.at(0)?.fetch_add(core, 0, 1)?;
//!     window.at(0)?.put(core, 1 + ticket as usize, &[10 * ticket])?;
//!     window.with_local(core, |own| own.to_vec())
//! })?;
//! assert_eq!(tickets[0], [3, 0, 10, 20]);
//! # Ok::<(), spinwire::Error>(())
//! ```
//!
//! A put or an accumulate is sure to have been done only after a flush. Puts and gets that have no flush
//! between them may be done in any order. One core's atomics and accumulates on a region stay in order.

mod access;
mod region;
mod remote;
pub(super) mod running;
mod window;

pub use access::Access;
pub use region::{Key, Region};
pub(super) use remote::NO_SUCH_ATOMIC;
pub use remote::{Owner, Remote};
pub use window::Window;

pub use crate::error::AccessFault;
pub use crate::names::Rights;
pub use crate::reduction::Atomic;
