//! Plans: a collective as the list of steps that one rank takes.
//!
//! Each algorithm is a plain function that writes steps, and knows nothing of how or when they
//! run. Blocking, non-blocking and prepared collectives all run the same list.
//!
//! Steps come in rounds. The transfers of a round go on at once, and the next round starts when
//! all have ended. A round has at most one transfer to and one from each peer, and what one of them
//! writes no other touches. So the result cannot depend on the order in which bytes arrive.

mod arguments;
mod bruck;
mod builder;
mod choice;
mod cut;
mod direct;
mod doubling;
mod halving;
mod hierarchy;
mod neighbours;
mod ring;
mod team;
mod tree;

pub(crate) use choice::Tuning;

use super::args::{Lengths, Order};
use super::buffers::Span;
use super::layout::Layout;
use crate::error::{Error, Result};
use crate::memory::Runs;
use crate::names::{Peer, Rank};
use crate::reduction::{Custom, Kernel, Method};
use crate::wire::collective::PackedArgs;
use builder::Builder;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    /// Send `from`.
    Send,
    /// Receive into `to`.
    Receive,
    /// Combine `from` with what is received, as it arrives, into `to`.
    Absorb,
    /// Copy `from` to `to`.
    Copy,
    /// The same, where `from` has the gaps of the plan's layout with this number.
    Pack(u8),
    /// The same, where `to` has those.
    Unpack(u8),
    /// Combine `from` with the staging area into `to`, by the custom operation.
    Combine { staged_is_higher: bool },
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Step {
    pub action: Action,
    pub ends_round: bool,
    /// The other end of a transfer, and this core's number for it once there has been contact.
    pub rank: Rank,
    pub peer: Peer,
    /// They have one length, apart from any gaps.
    pub from: Span,
    pub to: Span,
}

impl Step {
    #[inline]
    pub fn is_transfer(&self) -> bool {
        matches!(self.action, Action::Send | Action::Receive | Action::Absorb)
    }
}

#[derive(Default)]
pub(super) struct Plan {
    pub args: PackedArgs,
    pub steps: Vec<Step>,
    /// There are at most two for each of a halo's 80 directions.
    pub layouts: Vec<Runs>,
    /// The one receive may bring so many bytes, in place of what it has room for.
    pub shorter: Option<usize>,
    /// At most one of these is set.
    pub kernel: Option<Kernel>,
    pub custom: Option<Custom>,
    /// The scratch that it needs, and where the staging area starts in that.
    pub scratch: usize,
    pub staging: usize,
    /// Room to work out where blocks with their own counts lie, kept so as not to allocate again.
    offsets: [Vec<usize>; 2],
}

/// The member of a group that a plan is for.
#[derive(Clone, Copy)]
pub(super) struct Member<'a> {
    pub layout: &'a Layout,
    pub me: usize,
    pub tuning: &'a Tuning,
}

impl Plan {
    /// Replaces the steps.
    pub fn make(&mut self, member: Member<'_>, order: &Order<'_>, lengths: Lengths) -> Result<()> {
        (self.kernel, self.custom) = match order.method {
            Method::None => (None, None),
            Method::Custom(custom, _) => (None, Some(custom.clone())),
            Method::Builtin(op, kernel) => {
                let reason = "the operation does not suit the type: bitwise operations need \
                              integers, `Located` values have only Min and Max, and structs \
                              need an operation of the program's own";
                (Some(kernel(op).ok_or(Error::invalid(reason))?), None)
            }
        };
        let radix =
            if member.layout.is_oversubscribed { tree::MAX_RADIX } else { member.tuning.radix };
        let tuning = Tuning { radix, ..*member.tuning };
        let mut builder = Builder::new(
            (&mut self.steps, &mut self.layouts),
            tuning,
            order.form.width,
            self.custom.is_some(),
        );
        self.args =
            arguments::plan(&mut builder, member, order, lengths, &mut self.offsets)?.into();
        builder.room?;
        self.shorter = builder.shorter;
        (self.staging, self.scratch) = builder.finish();
        Ok(())
    }
}
