//! Survivors agree on who has survived, while more may die.
//!
//! The lowest rank that is left leads. It waits until each member is present or has gone, proposes
//! those present, and declares that decided once all of them have accepted it or gone. If the
//! leader goes, the next takes over, and repeats the last proposal that it accepted. Had any been
//! decided, every survivor would have accepted that one, so all decisions are the same.
//!
//! This rests on lost ranks being really gone. Each rank believes only what it has seen itself, so
//! a network that falls in two gives a group on each side, and no hang.

use std::collections::BTreeMap;

use super::notify;
use crate::names::{Peer, Rank};
use crate::transfer::Channel;
use crate::transport::Route;
use crate::wire::collective::{Notice, Stamp, Vote};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Role {
    #[default]
    Undecided,
    Following(Rank),
    Gathering,
    Proposing,
}

/// One attempt. Votes may come before this core takes part.
#[derive(Default)]
struct AttemptState {
    /// In order of rank. Empty until this core takes part.
    members: Vec<Rank>,
    role: Role,
    /// The last of `Present`, `Absent` and `Accept` from each member.
    heard: BTreeMap<Rank, Vote>,
    /// Those who wait for an answer from this core.
    askers: Vec<Peer>,
    /// What each leader's next proposal leaves out.
    drafts: BTreeMap<Rank, Vec<Rank>>,
    /// The last proposal: its leader, and those that it leaves out, in order.
    accepted: Option<(Rank, Vec<Rank>)>,
    is_decided: bool,
    awaited: Vec<Peer>,
}

pub(crate) enum Decision {
    /// These members are left out.
    Without(Vec<Rank>),
    /// The others have decided without this core.
    Excluded,
}

/// The attempts to shrink one group.
pub(super) struct Agreement {
    stamp: Stamp,
    /// The number of those that have been decided.
    attempt: u32,
    current: AttemptState,
    /// Votes of those who have already started the next.
    later: Vec<(Peer, u32, Vote)>,
    /// The last, until it is collected.
    pub decision: Option<Decision>,
    is_released: bool,
}

impl Agreement {
    pub fn new(group: u64) -> Agreement {
        let (stamp, current) = (Stamp { group, seq: 0 }, AttemptState::default());
        Agreement {
            stamp,
            attempt: 0,
            current,
            later: Vec::new(),
            decision: None,
            is_released: false,
        }
    }

    pub fn is_in_progress(&self) -> bool {
        !self.current.members.is_empty()
    }

    /// The number of the attempt whose decision is to be collected next.
    pub fn current(&self) -> u32 {
        self.attempt - u32::from(self.decision.is_some())
    }

    /// Takes part, unless an earlier attempt has yet to be collected.
    pub fn join(&mut self, members: &[Rank]) {
        if !self.is_in_progress() && self.decision.is_none() {
            self.current.members = members.to_vec();
            self.current.members.sort_unstable();
        }
    }

    /// This core will take part in no further attempt.
    pub fn release(&mut self, channel: &mut Channel<'_>) {
        self.is_released = true;
        if !self.is_in_progress() {
            for peer in std::mem::take(&mut self.current).askers {
                self.send(channel, peer, Vote::Absent);
            }
        }
    }

    pub fn awaited(&self) -> impl Iterator<Item = Peer> {
        self.current.awaited.iter().copied()
    }

    fn send(&self, channel: &mut Channel<'_>, peer: Peer, vote: Vote) {
        notify(channel, peer, self.stamp, Notice::Shrink { attempt: self.attempt, vote });
    }

    pub fn on_vote(
        &mut self,
        (peer, from): (Peer, Rank),
        attempt: u32,
        vote: Vote,
        channel: &mut Channel<'_>,
    ) {
        let mut answer = |vote| notify(channel, peer, self.stamp, Notice::Shrink { attempt, vote });
        let wants_answer = matches!(vote, Vote::Invite | Vote::Present | Vote::Propose);
        if attempt < self.attempt || (self.is_released && !self.is_in_progress()) {
            if wants_answer {
                answer(if attempt < self.attempt { Vote::Decided } else { Vote::Absent });
            }
            return;
        }
        if attempt > self.attempt {
            return self.later.push((peer, attempt, vote));
        }
        let current = &mut self.current;
        current.askers.extend(wants_answer.then_some(peer));
        match vote {
            Vote::Invite => {}
            Vote::Present if current.heard.contains_key(&from) => {}
            Vote::Present | Vote::Absent | Vote::Accept => _ = current.heard.insert(from, vote),
            Vote::Exclude(rank) => current.drafts.entry(from).or_default().push(Rank(rank)),
            Vote::Propose => {
                let excluded = current.drafts.remove(&from).unwrap_or_default();
                // A dead leader's proposal may arrive after its successor's.
                if current.accepted.as_ref().is_none_or(|(leader, _)| *leader < from) {
                    current.accepted = Some((from, excluded));
                    answer(Vote::Accept);
                }
            }
            Vote::Decided => current.is_decided = true,
        }
    }

    /// To be called after any vote or departure.
    pub fn advance(&mut self, channel: &mut Channel<'_>) {
        if !self.is_in_progress() {
            return;
        }
        let own = channel.peers.table.job.own;
        if !self.current.is_decided {
            match self.current.leader(own, channel) {
                Some(leader) => return self.follow(leader, channel),
                None if self.lead(own, channel) => {}
                None => return,
            }
        }
        let mut current = std::mem::take(&mut self.current);
        if current.role == Role::Proposing {
            let included = current.included(own, channel);
            current.askers.extend(included.into_iter().map(|(_, peer)| peer));
        }
        current.askers.sort_unstable_by_key(|peer| peer.0);
        current.askers.dedup();
        current.askers.into_iter().for_each(|peer| self.send(channel, peer, Vote::Decided));
        self.decision = Some(match current.accepted {
            Some((_, excluded)) if !excluded.contains(&own) => Decision::Without(excluded),
            _ => Decision::Excluded,
        });
        self.attempt += 1;
        for (peer, attempt, vote) in std::mem::take(&mut self.later) {
            self.on_vote((peer, channel.peers.table.rank(peer)), attempt, vote, channel);
        }
    }

    fn follow(&mut self, (rank, peer): (Rank, Peer), channel: &mut Channel<'_>) {
        if std::mem::replace(&mut self.current.role, Role::Following(rank)) != Role::Following(rank)
        {
            self.send(channel, peer, Vote::Present);
        }
    }

    /// Returns whether the proposal is decided.
    fn lead(&mut self, own: Rank, channel: &mut Channel<'_>) -> bool {
        let others = self.current.included(own, channel);
        if !matches!(self.current.role, Role::Gathering | Role::Proposing) {
            self.current.role = Role::Gathering;
            others.iter().for_each(|&(_, peer)| self.send(channel, peer, Vote::Invite));
        }
        if self.current.role == Role::Gathering {
            let excluded = match self.current.accepted.take() {
                Some((_, excluded)) => excluded,
                None if self.current.has_from_all(&others, Vote::Present) => {
                    let is_out = |&rank: &Rank| {
                        rank != own && others.binary_search_by_key(&rank, |other| other.0).is_err()
                    };
                    self.current.members.iter().copied().filter(is_out).collect()
                }
                None => return false,
            };
            for &(_, peer) in &others {
                excluded.iter().for_each(|rank| self.send(channel, peer, Vote::Exclude(rank.0)));
                self.send(channel, peer, Vote::Propose);
            }
            (self.current.accepted, self.current.role) = (Some((own, excluded)), Role::Proposing);
        }
        self.current.has_from_all(&others, Vote::Accept)
    }
}

impl AttemptState {
    /// The member as a peer, unless it has gone or will not take part. This makes contact.
    fn live(&self, rank: Rank, channel: &mut Channel<'_>) -> Option<Peer> {
        let peer = channel.peers.reach(rank).ok()?;
        let is_there = channel.peers.table.route(peer) != Route::Gone;
        (is_there && self.heard.get(&rank) != Some(&Vote::Absent)).then_some(peer)
    }

    /// The first live member before `own`. For each that has gone, more of those after it are
    /// watched too, so that the death of a whole host does not cost a time-out for each rank.
    fn leader(&mut self, own: Rank, channel: &mut Channel<'_>) -> Option<(Rank, Peer)> {
        const WATCHED_FOR_EACH: usize = 128;
        let (mut candidates, mut wanted) = (Vec::new(), 1);
        for &rank in self.members.iter().take_while(|&&rank| rank != own) {
            match self.live(rank, channel) {
                Some(peer) => candidates.push((rank, peer)),
                None if candidates.is_empty() => wanted += WATCHED_FOR_EACH,
                None => {}
            }
            if candidates.len() == wanted {
                break;
            }
        }
        self.awaited = candidates.iter().map(|&(_, peer)| peer).collect();
        candidates.first().copied()
    }

    /// The other live members, less any that the last proposal leaves out.
    fn included(&self, own: Rank, channel: &mut Channel<'_>) -> Vec<(Rank, Peer)> {
        let excluded = self.accepted.as_ref().map_or(&[][..], |(_, excluded)| excluded);
        let others = self
            .members
            .iter()
            .filter(|&rank| *rank != own && excluded.binary_search(rank).is_err());
        others.filter_map(|&rank| Some((rank, self.live(rank, channel)?))).collect()
    }

    fn has_from_all(&mut self, others: &[(Rank, Peer)], vote: Vote) -> bool {
        let missing = others.iter().filter(|(rank, _)| self.heard.get(rank) != Some(&vote));
        self.awaited = missing.map(|&(_, peer)| peer).collect();
        self.awaited.is_empty()
    }
}
