//! Sharing the memory for calls among the callers.
//!
//! A call that has no room waits, and a long request's bytes stay at its caller meanwhile. Callers take
//! turns. Nothing is refused after its handler has run, so replies are bounded by not starting calls.

use std::collections::{HashMap, VecDeque};

use super::names::Procedure;
use super::server::CallId;
use crate::memory::{Node, Nodes, Queue, Reserve, Reserved};
use crate::names::{Peer, PerPeer};

/// What a call waits to do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Need {
    /// To have its handler started, which may give a long reply.
    Start(Procedure),
    /// To have so many bytes received.
    Receive(usize),
}

const START: usize = 0;
const RECEIVE: usize = 1;

impl Need {
    fn queue(self) -> usize {
        if let Need::Start(_) = self { START } else { RECEIVE }
    }
}

/// The bytes that a call holds, or that many do.
#[derive(Clone, Copy, Default)]
pub(super) struct Held {
    /// A long request, until its call ends, and the same until it has arrived.
    pub request: usize,
    pub arriving: usize,
    pub reply: usize,
}

/// It outlasts its peer, whose one-way calls may do so too.
#[derive(Default)]
struct Account {
    held: Held,
    waiting: [Queue; 2],
    has_turn: [bool; 2],
}

pub(super) struct Admission {
    memory: usize,
    held: Held,
    accounts: PerPeer<Account>,
    waiting: Nodes<(CallId, Need)>,
    /// The callers that may have calls waiting, the next first.
    turns: [VecDeque<Peer>; 2],
    /// Each procedure's last reply that took memory.
    reply_lens: HashMap<Procedure, usize>,
    /// [`Admission::next`] may have something.
    pub is_due: bool,
    /// Checks since the memory for requests last changed hands.
    stalled_checks: u32,
}

impl Admission {
    pub fn new(memory: usize) -> Admission {
        let (held, accounts, waiting, turns, reply_lens) = Default::default();
        Admission {
            memory,
            held,
            accounts,
            waiting,
            turns,
            reply_lens,
            is_due: false,
            stalled_checks: 0,
        }
    }

    /// Makes room for so many calls to wait.
    pub fn reserve(&mut self, total: usize) -> Reserved {
        self.turns.iter_mut().try_for_each(|turns| turns.reserve_total(total))?;
        self.waiting.reserve_total(total)
    }

    /// Whether any call may start at once.
    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.held.reply < self.memory / 2 && self.turns[START].is_empty()
    }

    /// Whether a call may start without a turn. A caller's calls stay in order.
    pub fn lets_start(&mut self, peer: Peer, procedure: Procedure) -> bool {
        self.accounts.entry(peer).waiting[START].is_empty()
            && (self.turns[START].is_empty()
                || !self.has_long_replies(procedure)
                || self.held.reply < self.memory / 2)
            && self.has_share(peer, Need::Start(procedure))
    }

    /// No caller takes more than a part of the memory while it has some, so one that stops reading or
    /// sending leaves room for the others.
    fn has_share(&self, peer: Peer, need: Need) -> bool {
        let own = self.accounts[peer].held;
        match need {
            Need::Receive(len) => own.arriving == 0 || own.arriving + len <= self.memory / 4,
            Need::Start(procedure) => {
                self.held.reply < if own.reply == 0 { self.memory } else { self.memory / 2 }
                    || !self.has_long_replies(procedure)
            }
        }
    }

    /// Changes what a call holds.
    pub fn hold(&mut self, peer: Peer, held: &mut Held, new: Held) {
        let old = std::mem::replace(held, new);
        for sum in [&mut self.held, &mut self.accounts.entry(peer).held] {
            sum.request = sum.request + new.request - old.request;
            sum.arriving = sum.arriving + new.arriving - old.arriving;
            sum.reply = sum.reply + new.reply - old.reply;
        }
        if old.request + old.reply > 0 {
            self.is_due = self.turns.iter().any(|turns| !turns.is_empty());
        }
        if old.request != new.request {
            self.stalled_checks = 0;
        }
    }

    fn has_long_replies(&self, procedure: Procedure) -> bool {
        self.reply_lens.get(&procedure).is_some_and(|&len| len > 0)
    }

    pub fn note_long_reply(&mut self, procedure: Procedure, len: usize) {
        self.reply_lens.insert(procedure, len);
    }

    /// What a call counts for while it is queued for its task, and when that starts. A procedure's first
    /// takes all the memory, so it starts alone.
    pub fn expected_reply(&mut self, procedure: Procedure, is_queued: bool) -> usize {
        let len = self.reply_lens.entry(procedure).or_insert(usize::MAX);
        if !is_queued && *len == usize::MAX {
            *len = 0;
        }
        if is_queued { self.memory.min(*len) } else { 0 }
    }

    pub fn enqueue(&mut self, call: CallId, need: Need) -> Node {
        let (peer, queue) = (call.peer.peer(), need.queue());
        let account = self.accounts.entry(peer);
        if !std::mem::replace(&mut account.has_turn[queue], true) {
            self.turns[queue].push_back(peer);
        }
        self.is_due = true;
        self.waiting.push(&mut account.waiting[queue], (call, need))
    }

    pub fn dequeue(&mut self, node: Node) {
        let (call, need) = self.waiting[node];
        self.waiting.remove(&mut self.accounts[call.peer.peer()].waiting[need.queue()], node);
        self.is_due = true;
    }

    /// The call whose turn it is, if that has room. It is still in its queue.
    pub fn next(&mut self) -> Option<CallId> {
        for queue in [START, RECEIVE] {
            for _ in 0..self.turns[queue].len() {
                let peer = self.turns[queue][0];
                let first = self.waiting.front(&self.accounts[peer].waiting[queue]);
                let Some((_, &(call, need))) = first else {
                    self.accounts[peer].has_turn[queue] = false;
                    self.turns[queue].pop_front();
                    continue;
                };
                let has_share = self.has_share(peer, need);
                // It keeps its turn, or shorter requests could keep it out for ever.
                if has_share
                    && matches!(need, Need::Receive(len) if len > self.memory - self.held.request)
                {
                    break;
                }
                self.turns[queue].rotate_left(1);
                if has_share {
                    return Some(call);
                }
            }
        }
        self.is_due = false;
        None
    }

    /// Counts a check. After `most` in which the program has kept all its requests, this returns those that
    /// wait, since it may be keeping them until one of these has come.
    pub fn check(&mut self, most: u32) -> Vec<CallId> {
        let is_stalled = !self.turns[RECEIVE].is_empty() && !self.is_due && self.held.arriving == 0;
        self.stalled_checks = if is_stalled { self.stalled_checks + 1 } else { 0 };
        let stuck = self.turns[RECEIVE].iter().filter(|_| self.stalled_checks >= most);
        let waiting =
            stuck.flat_map(|&peer| self.waiting.iter(&self.accounts[peer].waiting[RECEIVE]));
        waiting.map(|waiting| waiting.0).collect()
    }
}
