//! The cause of a revocation, in the program's terms.

use crate::error::Error;
use crate::names::{Peer, Rank};
use crate::transport::{PeerTable, Route};
use crate::wire::collective::{Cause, CollectiveArgs, Why};

impl Cause {
    /// Two ranks made different collectives. If one of them was ending the group, it has simply
    /// left.
    pub(super) fn of_args(seq: u64, ranks: [Rank; 2], args: [CollectiveArgs; 2]) -> Cause {
        match args[0].closer().or(args[1].closer()) {
            Some(rank) => Cause::Left { rank },
            None => Cause::Args { seq, ranks: ranks.map(|rank| rank.0), args },
        }
    }

    /// A peer has gone.
    pub(super) fn of_departure(peer: Peer, table: &PeerTable) -> Cause {
        let (rank, witness) = (table.rank(peer).0, table.job.own.0);
        match table.error(peer) {
            Error::PeerLeft { .. } => Cause::Left { rank },
            _ => Cause::Lost { rank, witness },
        }
    }

    pub(super) fn is_mismatch(self) -> bool {
        matches!(self, Cause::Args { .. } | Cause::Lengths { .. } | Cause::Past { .. })
    }

    pub(super) fn error(self, table: &PeerTable) -> Error {
        let is_lost = matches!(self, Cause::Lost { .. });
        let revoked = |rank, reason: String| Error::Revoked {
            rank: Rank(rank),
            is_lost,
            reason: reason.into(),
        };
        let mismatch = |ranks: [u32; 2], calls: String| Error::Mismatch {
            ranks: ranks.map(Rank),
            calls: calls.into(),
        };
        match self {
            Cause::Lost { rank, witness } => revoked(rank, loss(Rank(rank), witness, table)),
            Cause::Left { rank } => {
                revoked(rank, format!("rank {rank} closed, or dropped the group, before this call"))
            }
            Cause::GaveUp { rank, why } => revoked(rank, format!("rank {rank} {}", why.describe())),
            Cause::Args { seq, ranks: ranks @ [a, b], args } => {
                let ([first, second], number) =
                    (args.map(CollectiveArgs::describe), seq.saturating_add(1));
                mismatch(
                    ranks,
                    format!(
                        "as collective {number}, rank {a} called {first}, but rank {b} called {second}"
                    ),
                )
            }
            Cause::Lengths { seq, ranks: ranks @ [a, b], args, bytes } => {
                let [sent, expected] = bytes.map(|bytes| bytes / u64::from(args.width.max(1)));
                let (args, number) = (args.describe(), seq.saturating_add(1));
                mismatch(
                    ranks,
                    format!(
                        "as collective {number}, rank {a} called {args} with a count of {sent} for rank {b}, \
                     but rank {b} called {args} with a count of {expected} from rank {a}"
                    ),
                )
            }
            Cause::Past { seq, ranks: ranks @ [a, b] } => mismatch(
                ranks,
                format!(
                    "ranks {a} and {b} made different calls, no later than collective {}",
                    seq.saturating_add(1)
                ),
            ),
        }
    }
}

/// In this core's own words, if it has seen the loss itself.
fn loss(rank: Rank, witness: u32, table: &PeerTable) -> String {
    match table.job.find(rank).filter(|&peer| table.route(peer) == Route::Gone) {
        Some(peer) => table.error(peer).to_string(),
        None => {
            let host =
                table.job.addresses.workers.get(rank.0 as usize).map_or("", |worker| &worker.host);
            format!("rank {rank} on {host} is lost, as rank {witness} found")
        }
    }
}

impl Why {
    fn describe(self) -> &'static str {
        match self {
            Why::Asked => "revoked it",
            Why::Deadline => "gave up on a collective at its deadline",
            Why::Argument => "called a collective with an invalid argument",
            Why::Memory => "had no memory for a collective",
            Why::Panic => "panicked within a collective",
            Why::Shrink => "began to shrink it",
            Why::Scope => "gave up on a collective that it had started in a scope",
        }
    }
}
