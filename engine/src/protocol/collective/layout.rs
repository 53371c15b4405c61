//! A group's members, and which of them share a host.

use std::collections::HashMap;

use crate::names::{FabricKind, Rank};
use crate::transport::AddressVector;

pub(crate) struct Layout {
    /// Each member's rank in the job.
    pub ranks: Vec<Rank>,
    /// The members, by rank.
    by_rank: Vec<u32>,
    /// Each member's host, and its place among that host's members. Both count in member order.
    seats: Vec<(u32, u32)>,
    /// The members, host by host.
    by_host: Vec<u32>,
    /// Where each host starts in `by_host`, and where the last one ends.
    starts: Vec<usize>,
    /// Whether each host's members are consecutive.
    pub(super) is_ordered: bool,
    /// Whether each host has as many members as any other.
    pub(super) is_even: bool,
    /// Whether any member shares its CPU.
    pub(super) is_oversubscribed: bool,
}

impl Layout {
    pub fn of_job(addresses: &AddressVector) -> Layout {
        Layout::new((0..addresses.size()).map(Rank).collect(), addresses)
    }

    /// Containers with one host name count as hosts of their own, unless they share memory.
    pub fn new(ranks: Vec<Rank>, addresses: &AddressVector) -> Layout {
        let (mut numbers, mut hosts) = (HashMap::new(), Vec::<Vec<u32>>::new());
        let mut seats = Vec::with_capacity(ranks.len());
        for (member, &rank) in (0..).zip(&ranks) {
            let worker = addresses.worker(rank);
            let memory = worker.on(FabricKind::Shm).as_ref().ok().map(|address| &address.reach);
            let host = *numbers.entry((&worker.host, memory)).or_insert(hosts.len());
            hosts.resize_with(numbers.len(), Vec::new);
            seats.push((host as u32, hosts[host].len() as u32));
            hosts[host].push(member);
        }
        let mut starts = vec![0];
        hosts.iter().for_each(|host| starts.push(starts[starts.len() - 1] + host.len()));
        let by_host = hosts.concat();
        let is_even = hosts.iter().all(|host| host.len() == hosts[0].len());
        let is_oversubscribed = ranks.iter().any(|&rank| addresses.worker(rank).is_oversubscribed);
        let mut by_rank = Vec::from_iter(0..ranks.len() as u32);
        by_rank.sort_unstable_by_key(|&member| ranks[member as usize]);
        Layout {
            ranks,
            by_rank,
            seats,
            is_ordered: by_host.is_sorted(),
            by_host,
            starts,
            is_even,
            is_oversubscribed,
        }
    }

    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    /// The member that has this rank in the job.
    #[inline]
    pub fn find(&self, rank: Rank) -> Option<usize> {
        if self.ranks.get(rank.0 as usize) == Some(&rank) {
            return Some(rank.0 as usize);
        }
        let at = self.by_rank.binary_search_by_key(&rank, |&member| self.ranks[member as usize]);
        at.ok().map(|at| self.by_rank[at] as usize)
    }

    pub(super) fn hosts(&self) -> usize {
        self.starts.len() - 1
    }

    /// The member's host, and its place there.
    pub(super) fn seat(&self, member: usize) -> (usize, usize) {
        let (host, place) = self.seats[member];
        (host as usize, place as usize)
    }

    /// The number of members on the hosts before this one.
    pub(super) fn start(&self, host: usize) -> usize {
        self.starts[host]
    }

    pub(super) fn member(&self, host: usize, place: usize) -> usize {
        self.by_host[self.starts[host] + place] as usize
    }
}
