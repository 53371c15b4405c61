//! Starting a send, tagged or not.

use std::ffi::c_void;
use std::sync::Once;

use spinwire::lowlevel::{self, Header};
use spinwire::{Buffer, Tag};

use crate::abi::*;
use crate::domain::State;
use crate::error::{Outcome, require};
use crate::info::{INJECT_SIZE, SEND_FLAGS};
use crate::local::Pieces;
use crate::operations::{Operation, Report, Stage, TAGGED, UNTAGGED};

/// Injected operations that have to wait are copied, up to so many bytes. Each counts for a little more.
const MOST_COPIED: usize = 128 << 20;
const COPY_OVERHEAD: usize = 256;

pub struct Send<'a> {
    pub pieces: Pieces<'a>,
    pub to: u64,
    /// There is none for `FI_MSG`.
    pub tag: Option<u64>,
    pub data: Option<u64>,
    /// There is none for an inject call.
    pub context: Option<*mut c_void>,
    pub flags: u64,
}

impl State {
    #[inline(always)]
    pub fn send(&mut self, Send { pieces, to, tag, data, context, flags }: Send<'_>) -> Outcome {
        require(flags & !(SEND_FLAGS | FI_MORE | FI_REMOTE_CQ_DATA) == 0, FI_EBADFLAGS)?;
        require(flags & FI_INJECT == 0 || pieces.len() <= INJECT_SIZE, libc::EMSGSIZE)?;
        let (kind, engine_context) =
            if tag.is_some() { (FI_TAGGED, TAGGED) } else { (FI_MSG, UNTAGGED) };
        let header = Header {
            to: self.rank(to)?,
            context: engine_context,
            tag: Tag(tag.unwrap_or(0)),
            data,
        };
        let report = self.report(context, flags, FI_SEND | kind);
        // Only a program that will hear of the completion can tell how far the message had got.
        let is_observed =
            report.has_entry || (context.is_some() && self.endpoint.counters[0].is_some());
        let level = if is_observed {
            flags & (FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE)
        } else {
            0
        };
        if level & FI_MATCH_COMPLETE == 0
            && let Some(bytes) = pieces.whole()
            // SAFETY: `Pieces::new` was promised that they may be read.
            && lowlevel::try_send(&mut self.core, header, unsafe { bytes.as_ref() })
        {
            match level {
                0 => self.succeed(report.entry(), report.has_entry),
                _ => self.confirm(report, header.to),
            }
            return Ok(());
        }
        self.start_send((header, pieces), report, level | flags & FI_INJECT)
    }

    #[inline(never)]
    fn start_send(
        &mut self,
        (header, pieces): (Header, Pieces<'_>),
        report: Report,
        flags: u64,
    ) -> Outcome {
        announce();
        let copied =
            (flags & FI_INJECT != 0).then(|| self.room_to_copy(pieces.len())).transpose()?;
        let buffer = match pieces.whole().filter(|_| copied.is_none()) {
            // SAFETY: `Pieces::new` was promised that they stay. The request is waited for or cancelled
            // before its completion, and before its endpoint has closed.
            Some(bytes) => unsafe { lowlevel::borrow(bytes) },
            None => Buffer::from(pieces.gather()?),
        };
        // A long message ends only once it has been received.
        let needs_round_trip = flags & (FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE) != 0
            && pieces.len() <= INJECT_SIZE;
        let stage = match flags & FI_MATCH_COMPLETE {
            0 => Stage::Send(
                lowlevel::isend(&mut self.core, header, buffer),
                needs_round_trip.then_some(header.to),
            ),
            _ => Stage::Send(lowlevel::issend(&mut self.core, header, buffer), None),
        };
        self.track(Operation { report, stage, copied })
    }

    /// What a copy of `len` bytes counts for.
    pub fn room_to_copy(&mut self, len: usize) -> Outcome<usize> {
        if self.endpoint.copied >= MOST_COPIED {
            self.progress();
            return Err(libc::EAGAIN);
        }
        Ok(len + COPY_OVERHEAD)
    }
}

/// Tells `spinwire mpi` that the provider is in use. A peer's first message always comes this way.
fn announce() {
    static ANNOUNCED: Once = Once::new();
    ANNOUNCED.call_once(|| {
        if std::env::var_os("FI_SPINWIRE_ANNOUNCE").is_some() {
            let _ = std::io::Write::write_all(
                &mut std::io::stderr(),
                b"spinwire: the provider is in use\n",
            );
        }
    });
}
