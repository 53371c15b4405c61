//! The lists that a link needs only while it has work in hand.
//!
//! They pass from link to link, so a busy link allocates nothing and an idle one holds nothing.

use std::collections::VecDeque;

use super::Link;
use super::queue::Datagram;
use super::receiver::Early;
use super::ring::Ring;
use crate::wire::frame::MAX_FRAME;

/// Room for the longest frame, or for a jumbo datagram.
pub(crate) const MAX_RECORD: usize = MAX_FRAME + 1024;

pub(crate) struct Workspace {
    datagrams: Ring<Datagram>,
    early: VecDeque<Option<Early>>,
    partial: Vec<u8>,
}

impl Workspace {
    /// It grows if a link has more than `window` datagrams in hand.
    pub fn new(window: usize) -> Workspace {
        Workspace {
            // A close message may follow a full window.
            datagrams: Ring::with_capacity(window + 1),
            early: VecDeque::with_capacity(window),
            partial: Vec::with_capacity(MAX_RECORD),
        }
    }

    #[cold]
    fn small() -> Workspace {
        Workspace {
            datagrams: Ring::with_capacity(1),
            early: VecDeque::new(),
            partial: Vec::with_capacity(1),
        }
    }
}

impl Link {
    /// Takes a workspace, unless it has one. To be called before the link is given any work.
    #[inline(always)]
    pub fn ensure_workspace(&mut self, spare: &mut Vec<Workspace>) {
        if self.receiver.partial.capacity() == 0 {
            self.take_workspace(spare);
        }
    }

    #[inline(never)]
    fn take_workspace(&mut self, spare: &mut Vec<Workspace>) {
        if self.is_at_rest() {
            let Workspace { datagrams, early, partial } =
                spare.pop().unwrap_or_else(Workspace::small);
            self.sender.queue.datagrams = datagrams;
            (self.receiver.early, self.receiver.partial) = (early, partial);
        }
    }

    /// Gives the workspace back, if there is nothing in it.
    #[inline(never)]
    pub fn rest(&mut self, spare: &mut Vec<Workspace>) {
        if self.receiver.partial.capacity() > 0 && self.is_at_rest() {
            let mut datagrams = std::mem::take(&mut self.sender.queue.datagrams);
            datagrams.rewind();
            let early = std::mem::take(&mut self.receiver.early);
            spare.push(Workspace {
                datagrams,
                early,
                partial: std::mem::take(&mut self.receiver.partial),
            });
        }
    }

    #[inline]
    fn is_at_rest(&self) -> bool {
        self.is_idle() && self.receiver.is_clear()
    }
}
