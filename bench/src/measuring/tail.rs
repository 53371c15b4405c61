//! Why the slowest samples were slow.
//!
//! Rank 0 picks them, and tells everyone when they were. Each rank that had a part in one looks up
//! what it did then.

use std::cmp::Reverse;

use serde::Serialize;
use spinwire::{Core, Located, Op, Rank};

use super::largest::Span;
use super::pulse::Log;
use super::recorder::{EPISODES, tail_len};
use crate::Error;
use crate::plan::{Plan, Test};
use crate::share::Share;

/// Stands for the peer of a collective.
const EVERYONE: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Cause {
    /// A rank did not poll.
    Stall,
    Retransmits,
    Unexplained,
}

/// A slow sample, and what happened during it. Times are on rank 0's clock.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slow {
    pub span: Span,
    pub rank: u32,
    /// In a collective, the rank with the longest gap if there was one.
    pub peer: Option<u32>,
    /// By all that had a part in it.
    pub retransmits: u64,
    pub own_gap: u64,
    pub peer_gap: u64,
    /// If not, it is only the worst of its episode.
    pub is_in_tail: bool,
}

impl Slow {
    /// A stall makes the other end send again too, so it comes first. It counts if it covers half
    /// of what the sample took beyond `usual`.
    pub fn cause(&self, usual: u64) -> Cause {
        let (excess, gap) = (self.span.len.saturating_sub(usual), self.own_gap.max(self.peer_gap));
        // In a sample that is hardly slow, a gap may be no more than the iteration's own work.
        if self.stands_out(usual) && 2 * gap >= excess {
            Cause::Stall
        } else if self.retransmits > 0 {
            Cause::Retransmits
        } else {
            Cause::Unexplained
        }
    }

    pub fn stands_out(&self, usual: u64) -> bool {
        self.span.len >= 2 * usual
    }

    /// Whose the longer gap was.
    pub fn staller(&self) -> u32 {
        self.peer.filter(|_| self.peer_gap > self.own_gap).unwrap_or(self.rank)
    }
}

/// For each size, its tail and the worst of its episodes: the size's index, and a sample's length, end, rank and
/// peer, and whether it is in the tail.
fn pick(plan: &Plan, shares: &[Share]) -> Vec<[u64; 6]> {
    let mut picked = Vec::new();
    for size in 0..plan.each_size().len() {
        let (mut count, mut all) = (0, [Vec::new(), Vec::new()]);
        for (rank, share) in (0..).zip(shares) {
            let Some(timing) = share.timings.get(size) else { continue };
            let alone = if matches!(plan.test, Test::Collective(_)) { EVERYONE } else { rank };
            let peer = share.peer.map_or(alone, u64::from);
            count += timing.samples.count();
            for (all, spans) in
                all.iter_mut().zip([&timing.samples.slowest, &timing.samples.episodes])
            {
                all.extend(spans.iter().map(|it| [size as u64, it.len, it.end, rank, peer, 1]));
            }
        }
        all.iter_mut().for_each(|all| all.sort_unstable_by_key(|&sample| Reverse(sample)));
        let [mut tail, episodes] = all;
        tail.truncate(tail_len(count).min(plan.slowest_kept()));
        let beyond = episodes.into_iter().filter(|it| tail.last().is_none_or(|last| it < last));
        let beyond =
            Vec::from_iter(beyond.take(EPISODES).map(|[a, b, c, d, e, _]| [a, b, c, d, e, 0]));
        picked.extend(tail.into_iter().chain(beyond));
    }
    picked
}

/// Every rank calls this. Rank 0 has the shares, and gets the tail of each size, the slowest first.
pub(crate) fn explain(
    core: &mut Core,
    plan: &Plan,
    shares: &[Share],
    log: &Log,
) -> Result<Vec<Vec<Slow>>, Error> {
    let mut picked = pick(plan, shares);
    let mut count = [picked.len()];
    core.broadcast(&mut count, Rank(0))?;
    picked.resize(count[0], [0; 6]);
    core.broadcast(&mut picked, Rank(0))?;

    let own = u64::from(core.rank().0);
    let (mut retransmits, mut gaps) = (Vec::new(), Vec::new());
    for &[_, len, end, rank, peer, _] in &picked {
        let (span, is_peer) = (Span { len, end }, rank != own && [own, EVERYONE].contains(&peer));
        let gap =
            |applies: bool| Located::new(if applies { log.longest_gap(span) } else { 0 }, own);
        retransmits.push(if rank == own || is_peer { log.retransmits(span) } else { 0 });
        gaps.push([gap(rank == own), gap(is_peer)]);
    }
    core.allreduce(&mut retransmits, Op::Sum)?;
    core.allreduce(&mut gaps, Op::Max)?;

    let mut tails = vec![Vec::new(); plan.each_size().len()];
    for (([size, len, end, rank, peer, is_in_tail], retransmits), [own, other]) in
        picked.into_iter().zip(retransmits).zip(gaps)
    {
        let peer = match peer {
            EVERYONE => (other.value() > 0).then_some(other.index()),
            _ => (peer != rank).then_some(peer),
        };
        tails[size as usize].push(Slow {
            span: Span { len, end },
            rank: rank as u32,
            peer: peer.map(|peer| peer as u32),
            retransmits,
            own_gap: own.value(),
            peer_gap: other.value(),
            is_in_tail: is_in_tail == 1,
        });
    }
    Ok(tails)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_is_the_cause_only_if_it_covers_the_delay() {
        let cause = |len, peer_gap, retransmits| {
            let span = Span { len, end: len };
            Slow {
                span,
                rank: 0,
                peer: Some(1),
                retransmits,
                own_gap: 0,
                peer_gap,
                is_in_tail: true,
            }
            .cause(10)
        };
        assert_eq!(cause(1010, 600, 7), Cause::Stall);
        assert_eq!(cause(1010, 400, 1), Cause::Retransmits);
        assert_eq!(cause(1010, 400, 0), Cause::Unexplained);
        assert_eq!(cause(12, 12, 0), Cause::Unexplained);
    }
}
