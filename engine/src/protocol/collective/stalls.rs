//! The slow path: what is done about a call that has stood still.
//!
//! Ranks that disagree may send each other nothing at all. So a stalled call tells those it waits
//! for what it is, and they compare that with their own, or answer that the group is revoked.

use arrayvec::ArrayVec;

use super::board::Board;
use super::inbox::News;
use super::notify;
use super::task::Task;
use crate::counters::{Counter, Counters};
use crate::names::Peer;
use crate::time::{MILLISECOND, Nanos};
use crate::transfer::Channel;
use crate::wire::collective::{Cause, Notice};

/// The time between two checks. The rest count in these.
pub(super) const TICK: Nanos = 20 * MILLISECOND;
/// A call asks from its second tick on, at intervals that double up to this.
const LONGEST_INTERVAL: u32 = 32;
/// A peer that left may have had a reason, whose notice is given this long to arrive.
const GRACE: u32 = 5;
/// Whoever sees an earlier mismatch itself can show both calls, and is given this long for that.
const DOUBT: u32 = 100;

/// Later calls of a group wait for earlier ones, so only so many of each are checked.
const OLDEST: usize = 16;

pub(super) fn check(
    board: &mut Board,
    channel: &mut Channel<'_>,
    news: &mut Vec<(Peer, u64, News)>,
) {
    if board.running == 0 {
        return;
    }
    for (_, group) in &board.groups.slots {
        let oldest: ArrayVec<_, OLDEST> =
            board.tasks.running.iter(&group.running).take(OLDEST).copied().collect();
        for id in oldest {
            check_task(&mut board.tasks[id].task, channel, &board.counters, news);
        }
    }
}

fn check_task(
    task: &mut Task,
    channel: &mut Channel<'_>,
    counters: &Counters,
    news: &mut Vec<(Peer, u64, News)>,
) {
    task.ticks += 1;
    let (seq, stamp, ticks) = (task.seq, task.envelope.stamp, task.ticks);
    let mut revoke =
        |cause| news.push((Peer::OWN, stamp.group, News::Revoked { from: seq, cause }));
    if let Some(other) = task.doubted.filter(|_| ticks >= DOUBT) {
        revoke(Cause::Past { seq, ranks: [channel.peers.table.job.own.0, other.0] });
    }
    let is_due = ticks > 1 && (ticks.is_power_of_two() || ticks.is_multiple_of(LONGEST_INTERVAL));
    for peer in task.awaited() {
        if channel.peers.table.is_gone(peer) {
            (ticks >= GRACE).then(|| revoke(Cause::of_departure(peer, &channel.peers.table)));
        } else if is_due && channel.transfers.queued_bytes_for(peer) == 0 {
            notify(channel, peer, stamp, Notice::Query(task.plan.call.call));
            counters.bump(Counter::CollectiveQueries);
        }
    }
}
