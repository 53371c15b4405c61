//! The fast path through a plan: one step after another, straight to and from the transport. What
//! a peer that runs ahead has sent already comes from the unexpected queue.
//!
//! It keeps no state. At the first thing out of the ordinary it stops, and a task takes over from
//! that step.

use super::buffers::Buffers;
use super::plan::{Action, Plan};
use super::runtime::GroupRuntime;
use super::task::{copy_span, copy_strided, take_in};
use super::tasks::{State, TaskId};
use super::unexpected::Unexpected;
use crate::counters::{Counter, Counters};
use crate::transfer::{Channel, Protocol, Transfers, cost};
use crate::transport::{Transport, Urgency};
use crate::wire::collective::Envelope;
use crate::wire::frame::Frame;

/// Makes a task its group's next collective, and returns whether that has finished already. A
/// blocking collective gives its input and output.
#[inline(always)]
pub(super) fn begin(
    runtime: &mut GroupRuntime,
    (transport, transfers): (&mut Transport, &mut Transfers),
    id: TaskId,
    slices: Option<(&[u8], &mut [u8])>,
    keep_polling: impl FnMut(u32) -> bool,
) -> bool {
    let GroupRuntime { groups, tasks, unexpected, counters, .. } = runtime;
    let (group, mut taken) = (&mut groups.slots[tasks[id].group], 0);
    let (task, mut buffers) = tasks.open_with(id, slices);
    let plan = &task.plan;
    let envelope =
        Envelope { stamp: group.stamp(group.next), args: plan.args, digest: group.digest };
    if group.revocation.is_none() && group.closing.is_none() && unexpected.agrees_with(&envelope) {
        let below = (&mut *transport, &mut *transfers, unexpected);
        taken = walk((plan, 0), &envelope, below, counters, &mut buffers, keep_polling);
        if taken == plan.steps.len() {
            group.note(plan.args.full);
            counters.bump(Counter::Collectives);
            return true;
        }
    }
    runtime.begin(id, taken, &mut Channel { transfers, peers: transport });
    false
}

/// Goes on with a task that only listens.
#[inline]
pub(super) fn resume(
    runtime: &mut GroupRuntime,
    (transport, transfers): (&mut Transport, &mut Transfers),
    id: TaskId,
    keep_polling: impl FnMut(u32) -> bool,
) {
    let GroupRuntime { tasks, unexpected, counters, .. } = &mut *runtime;
    if tasks[id].state != State::Running {
        return;
    }
    let (task, mut buffers) = tasks.open(id);
    let Some(first) = task.listens_from().filter(|_| unexpected.agrees_with(&task.envelope)) else {
        return;
    };
    let below = (&mut *transport, &mut *transfers, unexpected);
    let next =
        walk((&task.plan, first), &task.envelope, below, counters, &mut buffers, keep_polling);
    if next == task.plan.steps.len() {
        runtime.finish(id, &mut Channel { transfers, peers: transport });
    } else if next > first {
        task.skip_to(next);
        tasks.wake(id);
    }
}

/// Starts at step `first`, and returns the first that it did not take.
#[inline(always)]
fn walk(
    (plan, first): (&Plan, usize),
    envelope: &Envelope,
    (transport, transfers, unexpected): (&mut Transport, &mut Transfers, &mut Unexpected),
    counters: &Counters,
    buffers: &mut Buffers<'_>,
    mut keep_polling: impl FnMut(u32) -> bool,
) -> usize {
    for (at, step) in plan.steps.iter().enumerate().skip(first) {
        let (peer, len) = (step.peer, step.to.len);
        match step.action {
            Action::Send => {
                let is_sent = Channel { transfers, peers: transport }.send_eager(
                    peer,
                    Protocol::Collective,
                    len,
                    #[inline(always)]
                    |peers| {
                        peers.send_frame(
                            peer,
                            &envelope.eager(buffers.read(step.from)),
                            Urgency::Now,
                        )
                    },
                );
                if !is_sent {
                    return at;
                }
                counters.bump(Counter::MessagesSent);
            }
            Action::Receive | Action::Absorb => {
                if let Some(early) = unexpected.find(envelope.stamp, peer) {
                    let channel = &mut Channel { transfers, peers: transport };
                    let Some(bytes) = unexpected.take_eager(early, len, channel) else { return at };
                    take_in(plan, step, bytes, buffers);
                    continue;
                }
                let taken = transport.poll_one(
                    Some(peer),
                    &mut keep_polling,
                    #[inline(always)]
                    |_, from, record| {
                        let bytes = envelope
                            .payload_of(Frame::lone(record)?, len)
                            .filter(|_| from == peer)?;
                        take_in(plan, step, bytes, buffers);
                        Some(())
                    },
                );
                if taken.is_none() {
                    return at;
                }
                Channel { transfers, peers: transport }.free(peer, Protocol::Collective, cost(len));
                counters.bump(Counter::MessagesReceived);
            }
            Action::Copy => copy_span(buffers, step.from, step.to),
            Action::Pack(_) | Action::Unpack(_) => copy_strided(plan, step, buffers),
            Action::Combine { .. } => return at,
        }
    }
    plan.steps.len()
}
