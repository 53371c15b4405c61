//! The short way through a plan: one step after another, straight to and from neighbours' rings.
//!
//! It takes no turn and keeps no state. At the first thing out of the ordinary it stops, and a task
//! takes over from that step.

use super::buffers::Buffers;
use super::channel::Channel;
use super::plan::{Action, Plan};
use super::task::{copy_span, take_in};
use crate::connect::Local;
use crate::counters::{Counter, Counters};
use crate::memory::copy;
use crate::wire::collective::{SIGNATURE, Signature, Stamp};

/// Returns the number of steps taken. After each look at an empty ring, `is_patient` says whether
/// to look again.
#[inline(always)]
pub(super) fn sprint(
    plan: &Plan,
    (stamp, digest): (Stamp, u32),
    (local, channel, counters): (&mut Local, &mut Channel, &Counters),
    buffers: &mut Buffers<'_>,
    mut is_patient: impl FnMut() -> bool,
) -> usize {
    let signature = Signature { call: plan.call, digest };
    for (at, step) in plan.steps.iter().enumerate() {
        let (peer, len) = (step.peer, step.to.len);
        match step.action {
            Action::Send => {
                let bytes = buffers.read(step.from);
                let fill = |out: &mut [u8]| {
                    if let Some((front, payload)) = out.split_first_chunk_mut::<SIGNATURE>() {
                        if len > 0 {
                            copy(payload, bytes);
                        }
                        signature.write(front);
                    }
                };
                if !(channel.can_afford(peer, len)
                    && local.outlets.push(peer, stamp.whole(len), true, fill))
                {
                    return at;
                }
                channel.spend(peer, len);
                counters.bump(Counter::MessagesSent);
            }
            Action::Receive | Action::Absorb => {
                let take = |record: &[u8]| {
                    let bytes = stamp.find_whole(signature, len, record)?;
                    take_in(plan, step, 0, bytes, buffers);
                    Some(())
                };
                if local.inlets.snatch_from(peer, &mut is_patient, take).is_none() {
                    return at;
                }
                channel.free(peer, len);
                counters.bump(Counter::MessagesReceived);
            }
            Action::Copy => copy_span(buffers, step.from, step.to),
            Action::Combine { .. } => return at,
        }
    }
    plan.steps.len()
}
