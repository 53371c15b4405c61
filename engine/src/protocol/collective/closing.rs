//! What becomes of groups and their collectives when a core closes or fails.

use super::{Collectives, GroupId};
use crate::error::Error;
use crate::names::Peer;
use crate::transfer::Channel;
use crate::transport::PeerTable;
use crate::wire::collective::Cause;

impl Collectives {
    /// This core is about to count as lost, which is all that the others need to hear.
    pub fn fail(&mut self, channel: &mut Channel<'_>) {
        let rank = channel.peers.table.job.own.0;
        for slot in self.runtime.groups.those(|_| true) {
            self.runtime.revoke_here(slot, 0, Cause::Lost { rank, witness: rank }, channel);
            let revocation = &mut self.runtime.groups.slots[slot].revocation;
            revocation.iter_mut().for_each(|revocation| revocation.is_spread = true);
        }
    }

    /// Releases every group. Those that are revoked say so once more, to any new contacts.
    pub fn close(&mut self, channel: &mut Channel<'_>) {
        for slot in self.runtime.groups.those(|group| group.seat.is_some()) {
            let group = &mut self.runtime.groups.slots[slot];
            let id = group.id;
            if let Some(known) = group.revocation.as_mut().filter(|known| known.is_reported) {
                known.is_spread = false;
                self.runtime.spread(slot, channel);
            }
            self.release(GroupId { slot, id }, channel);
        }
    }

    pub fn is_finished(&self) -> bool {
        self.runtime.running == 0
    }

    /// A mismatch in a collective of this core's that the program has not been told of.
    pub fn unreported(&self, table: &PeerTable) -> Option<Error> {
        self.runtime
            .groups
            .slots
            .iter()
            .find_map(|(_, group)| group.unreported())
            .map(|cause| cause.error(table))
    }

    /// A peer that one of the program's collectives is still waiting for.
    pub fn unfinished(&self) -> Option<Peer> {
        let tasks = self.runtime.running(usize::MAX).map(|id| &self.runtime.tasks[id].task);
        tasks
            .filter(|task| task.plan.args.full.closer().is_none())
            .find_map(|task| task.awaited().next())
    }
}
