//! The completion queue: the tokens of requests that have ended, whichever protocol they belong to.
//!
//! Only a request that the program has given a token is in here. Its protocol keeps its [`Node`], and
//! says when it has ended or has gone. Each step takes constant time.

use super::Owner;
use crate::memory::{NoMemory, Node, Nodes, Queue, Reserve, Reserved};

struct Entry {
    request: Owner,
    token: u64,
    has_ended: bool,
}

#[derive(Default)]
pub(crate) struct Completions {
    entries: Nodes<Entry>,
    pending: Queue,
    ended: Queue,
}

impl Completions {
    pub(super) fn reserve(&mut self, total: usize) -> Reserved {
        self.entries.reserve_total(total)
    }

    /// Adds a request, as one that has not ended.
    pub fn add(&mut self, request: Owner, token: u64) -> Result<Node, NoMemory> {
        self.reserve(self.entries.len() + 1)?;
        Ok(self.entries.push(&mut self.pending, Entry { request, token, has_ended: false }))
    }

    /// Notes that a request has ended, if it is in here.
    #[inline(always)]
    pub fn complete(&mut self, node: Option<Node>) {
        if let Some(node) = node {
            self.move_to_ended(node);
        }
    }

    #[inline(never)]
    fn move_to_ended(&mut self, node: Node) {
        if !std::mem::replace(&mut self.entries[node].has_ended, true) {
            self.entries.requeue(node, &mut self.pending, &mut self.ended);
        }
    }

    /// Takes out a request, if it is in here.
    pub fn remove(&mut self, node: &mut Option<Node>) {
        if let Some(node) = node.take() {
            let queue =
                if self.entries[node].has_ended { &mut self.ended } else { &mut self.pending };
            self.entries.remove(queue, node);
        }
    }

    /// The request that ended first, and its token.
    #[inline]
    pub fn first_ended(&self) -> Option<(Owner, u64)> {
        self.entries.front(&self.ended).map(|(_, entry)| (entry.request, entry.token))
    }

    /// The requests that have not ended.
    pub fn pending(&self) -> impl Iterator<Item = Owner> {
        self.entries.iter(&self.pending).map(|entry| entry.request)
    }

    pub fn token(&self, node: Node) -> u64 {
        self.entries[node].token
    }

    pub fn is_empty(&self) -> bool {
        self.entries.len() == 0
    }
}
