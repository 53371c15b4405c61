//! The short way through a plan: one step after another, straight to and from neighbours' rings.
//!
//! It takes no turn and keeps no state. At the first thing out of the ordinary it stops, and a task
//! takes over from that step.

use super::board::Board;
use super::buffers::Buffers;
use super::channel::Channel;
use super::plan::{Action, Plan};
use super::task::{copy_span, take_in};
use super::tasks::{State, TaskId};
use crate::counters::{Counter, Counters};
use crate::memory::copy;
use crate::protocol::tagged::Lent;
use crate::transport::{Shm, Transport};
use crate::wire::collective::{SIGNATURE, Signature, Stamp};

/// Makes a task its group's next call, and returns whether that has finished already.
#[inline(always)]
pub(super) fn begin(
    board: &mut Board,
    id: TaskId,
    lent: &mut Lent<'_, '_>,
    peers: &mut Transport,
    is_patient: impl FnMut() -> bool,
) -> bool {
    let Board { groups, tasks, channel, stash, counters, .. } = board;
    let (group, mut taken) = (&mut groups.slots[tasks[id].group], 0);
    let stamp = group.stamp(group.next);
    if let Some(local) = &mut peers.local
        && group.revocation.is_none()
        && group.closing.is_none()
        && !stash.holds(stamp)
        && let Some((task, mut buffers)) = tasks.open(id, lent)
    {
        let (plan, around) = (&task.plan, (local, channel, &*counters));
        taken = sprint((plan, 0), (stamp, group.digest), around, &mut buffers, is_patient);
        if taken == plan.steps.len() {
            group.note(plan.call);
            counters.bump(Counter::Collectives);
            return true;
        }
    }
    board.begin(id, taken, peers);
    false
}

/// Goes on with a task that only listens.
#[inline]
pub(super) fn resume(
    board: &mut Board,
    id: TaskId,
    peers: &mut Transport,
    is_patient: impl FnMut() -> bool,
) {
    let (Board { tasks, channel, stash, counters, .. }, lent) = (&mut *board, &mut Lent::Nothing);
    if let Some(local) = &mut peers.local
        && tasks[id].state == State::Running
        && let Some((task, mut buffers)) = tasks.open(id, lent)
        && let Some(first) = task.listens_from().filter(|_| !stash.holds(task.stamp))
    {
        let (call, around) = ((task.stamp, task.digest), (local, channel, &*counters));
        let next = sprint((&task.plan, first), call, around, &mut buffers, is_patient);
        if next == task.plan.steps.len() {
            board.finish(id, peers);
        } else if next > first {
            task.begin((task.seq, task.stamp, task.digest), next);
            tasks.wake(id);
        }
    }
}

/// Starts at step `first`, and returns the first that it did not take. After each look at an empty ring, `is_patient` says whether
/// to look again.
#[inline(always)]
fn sprint(
    (plan, first): (&Plan, usize),
    (stamp, digest): (Stamp, u32),
    (local, channel, counters): (&mut Shm, &mut Channel, &Counters),
    buffers: &mut Buffers<'_>,
    mut is_patient: impl FnMut() -> bool,
) -> usize {
    let signature = Signature { call: plan.call, digest };
    for (at, step) in plan.steps.iter().enumerate().skip(first) {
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
