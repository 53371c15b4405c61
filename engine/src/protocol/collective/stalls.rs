//! The slow path: what is done about a collective that has stood still.
//!
//! Ranks that disagree may send each other nothing at all. So a stalled collective tells those it
//! waits for what it is, and they compare that with their own, or answer that the group is revoked.

use arrayvec::ArrayVec;

use super::inbox::DeferredEvent;
use super::notify;
use super::runtime::GroupRuntime;
use super::task::Task;
use crate::counters::{Counter, Counters};
use crate::names::Peer;
use crate::time::{MILLISECOND, Nanos};
use crate::transfer::Channel;
use crate::wire::collective::{Cause, Notice};

/// The time between two checks. The rest count in these.
pub(super) const TICK: Nanos = 20 * MILLISECOND;
/// A collective asks from its second tick on, at intervals that double up to this.
const LONGEST_INTERVAL: u32 = 32;
/// A peer that left may have had a reason, whose notice is given this long to arrive.
const GRACE: u32 = 5;
/// Whoever sees an earlier mismatch itself can show both collectives, and is given this long for
/// that.
const MISMATCH_GRACE: u32 = 100;

/// Later collectives of a group wait for earlier ones, so only so many of each are checked.
const OLDEST: usize = 16;

pub(super) fn check(
    runtime: &mut GroupRuntime,
    channel: &mut Channel<'_>,
    deferred: &mut Vec<(Peer, u64, DeferredEvent)>,
) {
    if runtime.running == 0 {
        return;
    }
    for (_, group) in &runtime.groups.slots {
        let oldest: ArrayVec<_, OLDEST> =
            runtime.tasks.running.iter(&group.running).take(OLDEST).copied().collect();
        for id in oldest {
            check_task(&mut runtime.tasks[id].task, channel, &runtime.counters, deferred);
        }
    }
}

fn check_task(
    task: &mut Task,
    channel: &mut Channel<'_>,
    counters: &Counters,
    deferred: &mut Vec<(Peer, u64, DeferredEvent)>,
) {
    task.ticks += 1;
    let (seq, stamp, ticks) = (task.seq, task.envelope.stamp, task.ticks);
    let mut revoke = |cause| {
        deferred.push((Peer::OWN, stamp.group, DeferredEvent::Revoked { from: seq, cause }))
    };
    if let Some(other) = task.mismatched_rank.filter(|_| ticks >= MISMATCH_GRACE) {
        revoke(Cause::Past { seq, ranks: [channel.peers.table.job.own.0, other.0] });
    }
    let is_due = ticks > 1 && (ticks.is_power_of_two() || ticks.is_multiple_of(LONGEST_INTERVAL));
    for peer in task.awaited() {
        if channel.peers.table.is_gone(peer) {
            (ticks >= GRACE).then(|| revoke(Cause::of_departure(peer, &channel.peers.table)));
        } else if is_due && channel.transfers.queued_bytes_for(peer) == 0 {
            notify(channel, peer, stamp, Notice::Query(task.plan.args.full));
            counters.bump(Counter::CollectiveQueries);
        }
    }
}
