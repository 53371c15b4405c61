//! The slow path: what is done about a call that has stood still.
//!
//! Ranks that disagree may send each other nothing at all. So a stalled call tells those it waits
//! for what it is, and they compare that with their own, or answer that the group is revoked.

use super::board::Board;
use super::inbox::News;
use crate::counters::Counter;
use crate::names::Peer;
use crate::time::{MILLISECOND, Nanos};
use crate::transport::{PeerTable, Route};
use crate::wire::collective::{Cause, Notice};

/// The time between two checks. The rest count in these.
pub(super) const TICK: Nanos = 20 * MILLISECOND;
/// A call asks from its second tick on, at intervals that double up to this.
const LONGEST_INTERVAL: u32 = 32;
/// A peer that left may have had a reason, whose notice is given this long to arrive.
const GRACE: u32 = 5;
/// Whoever sees an earlier mismatch itself can show both calls, and is given this long for that.
const DOUBT: u32 = 100;

pub(super) fn check(board: &mut Board, table: &PeerTable, news: &mut Vec<(Peer, u64, News)>) {
    if board.running == 0 {
        return;
    }
    for id in board.groups.running() {
        let task = &mut board.tasks[id].task;
        task.ticks += 1;
        let (seq, stamp, ticks) = (task.seq, task.stamp, task.ticks);
        let mut revoke =
            |from, cause| news.push((Peer::OWN, stamp.group, News::Revoked { from, cause }));
        if let Some(other) = task.doubted.filter(|_| ticks >= DOUBT) {
            revoke(seq, Cause::Past { seq, ranks: [table.rank(Peer::OWN).0, other.0] });
        }
        let is_due =
            ticks > 1 && (ticks.is_power_of_two() || ticks.is_multiple_of(LONGEST_INTERVAL));
        for peer in task.awaited() {
            if table.route(peer) == Route::Gone {
                (ticks >= GRACE).then(|| revoke(seq, Cause::of_departure(peer, table)));
            } else if is_due && !board.channel.has_backlog(peer) {
                board.channel.notify(peer, stamp, Notice::Query(task.plan.call));
                board.counters.bump(Counter::CollectiveQueries);
            }
        }
    }
}
