//! Calls for a binding that keeps its own callbacks.

use std::time::Duration;

use crate::api::core::Core;
use crate::error::Error;
use crate::memory::Buffer;
pub use crate::protocol::rpc::Standing;
use crate::protocol::rpc::{self, Callback, Context, Failure, PeerId, Procedure};

/// [`Context::call`] without its allocation: `then` gets `number` with the reply.
pub fn call(
    context: &mut Context<'_>,
    target: (PeerId, Procedure),
    request: Buffer,
    timeout: Option<Duration>,
    (then, number): (Standing, u64),
) -> rpc::Started {
    context.start(target, request, timeout, Callback::Standing(then, number))
}

/// Begins what [`Core::without_handlers`] does for a scope.
pub fn hold_handlers(core: &mut Core) {
    core.holds = core.holds.saturating_add(1);
}

/// Ends that. False if they are not being held.
pub fn release_handlers(core: &mut Core) -> bool {
    core.holds.checked_sub(1).map(|holds| core.holds = holds).is_some()
}

/// The error of a call that has failed outside the engine.
pub fn call_error(failure: Failure, may_have_run: bool) -> Error {
    failure.error(may_have_run, None)
}

/// A peer's slot has as many bits as a rank. The rest last for 10^12 connections.
const SLOT_BITS: u32 = 24;

/// A peer as a number, which is never 0.
#[inline]
pub fn peer_to_bits(peer: PeerId) -> u64 {
    peer.serial << SLOT_BITS | u64::from(peer.slot)
}

/// A number that stands for no peer gives one whose connection has ended.
#[inline]
pub fn peer_from_bits(bits: u64) -> PeerId {
    PeerId { slot: (bits % (1 << SLOT_BITS)) as u32, serial: bits >> SLOT_BITS }
}
