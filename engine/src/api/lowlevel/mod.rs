//! The low-level interface, on which bindings and other communication libraries are built.
//!
//! | For | Use |
//! |---|---|
//! | A core outside any job, whose peers are added by address | [`open`], [`address`], [`short_address`], [`add_peer`] |
//! | Contexts without a group, and immediate data | [`isend`], [`irecv`], [`data`] |
//! | A matched probe in those | [`peek`], [`claim`], [`irecv_claimed`] |
//! | Memory that the engine does not own | [`borrow`], [`Untyped`], [`BorrowedMessage`], [`BorrowedOperation`] |
//! | Types and operations that are known only at run time | [`Type`], [`custom_op`] |
//! | One-sided operations on either of those | [`expose`], [`window`], [`access`], [`start_access`] |
//! | One completion queue for everything | [`Core::set_token`], [`Core::next_token`] |
//!
//! It follows the engine closely, and may change in any release. Depend on an exact version.
//!
//! ```
//! use spinwire::lowlevel::{self, Filter, Header};
//! use spinwire::{Buffer, Config, Source, Tag};
//!
//! let [mut a, mut b] = [lowlevel::open(Config::default())?, lowlevel::open(Config::default())?];
//! let to = lowlevel::add_peer(&mut a, &lowlevel::address(&b)?)?;
//! let header = Header { to, context: 7, tag: Tag(0x1234), data: Some(99) };
//! let send = lowlevel::isend(&mut a, header, Buffer::from(b"hello".to_vec()));
//!
//! let filter = Filter { from: Source::Any, context: 7, tag: Tag(0x1200), ignore: 0xff };
//! let receive = lowlevel::irecv(&mut b, filter, Buffer::zeroed(8)?);
//! while !b.test(&receive) {}
//! assert_eq!(lowlevel::data(&b, &receive), Some(99));
//! assert_eq!(b.wait(receive).result?.tag, Tag(0x1234));
//! a.wait(send).result?;
//! # Ok::<(), spinwire::Error>(())
//! ```

mod calls;
#[allow(unsafe_code)]
mod collectives;
#[allow(unsafe_code)]
mod messages;
mod peers;
#[allow(unsafe_code)]
mod prepared;
#[allow(unsafe_code)]
mod rma;

pub use calls::{
    Standing, call, call_error, hold_handlers, peer_from_bits, peer_to_bits, release_handlers,
};
pub use collectives::{Type, barrier, custom_op, labelled_group, refuse};
pub use messages::{
    BACKGROUND, Claim, Filter, Found, Header, borrow, cancel_unmatched, claim, data, ended_token,
    iping, irecv, irecv_claimed, isend, issend, peek, poll_often, try_send,
};
pub use peers::{add_peer, address, open, short_address};
pub use prepared::{
    BorrowedMessage, BorrowedOperation, claim_as, is_running, probe_as, test, wait_any_unless,
};
pub use rma::{
    RemoteOperation, access, expose, expose_short, has_atomic, is_attached, start_access,
    start_attach, start_confirmed, window,
};

pub use super::batch::{begin_batch, end_batch};
use super::core::Core;
pub use super::typed::Untyped;
use crate::config::Config;
use crate::counters::Counter;
use crate::error::Result;
pub use crate::reduction::Change;

/// Changes the setting that has this name in a file, or as a variable.
pub fn set(config: &mut Config, name: &str, value: &str) -> Result<()> {
    config.set(name, value)
}

/// A setting's value as a number: a switch as 0 or 1, and a time in nanoseconds.
pub fn number(config: &Config, name: &str) -> Result<u64> {
    config.number(name)
}

/// Lets a core outlive the thread that opened it, for another to take over.
///
/// Nothing in the engine is tied to a thread then. But a core shares plain reference counts with its
/// requests, groups and calls, and may hold handlers that are not `Send`. So only a binding that
/// owns all of those can move them, together.
pub fn untie(core: &Core) {
    core.enter(|worker| worker.thread = None);
}

/// Checks that so many bytes could be allocated now, with some to spare. A binding does that before
/// a large allocation that would abort the process if it failed.
pub fn room_for(bytes: usize) -> Result<()> {
    Ok(crate::memory::room_if_large(bytes)?)
}

/// The name of every counter.
pub fn counter_names() -> impl Iterator<Item = &'static str> {
    Counter::ALL.iter().map(|counter| counter.name())
}

/// Undoes [`Core::while_waiting`].
pub fn remove_hook(core: &mut Core) {
    drop(core.enter(|worker| worker.hook.take()));
}
