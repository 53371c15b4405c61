//! Receives: plain ones, peeks and claims, and buffers that take several messages.

use std::collections::{HashMap, VecDeque};
use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};

use slab::Slab;
use spinwire::lowlevel::{self, Claim, Filter, Found};
use spinwire::{Error, Request, Source, Status, Tag};

use crate::abi::*;
use crate::cq::{Entry, Failure};
use crate::domain::State;
use crate::error::{Outcome, require};
use crate::info::RECEIVE_FLAGS;
use crate::local::{Pieces, Scatter};
use crate::operations::{NOTICES, Operation, Report, Stage, TAGGED, UNTAGGED};

pub struct Receive<'a> {
    pub pieces: Pieces<'a>,
    pub from: u64,
    /// The tag and the bits to ignore. There is none for `FI_MSG`.
    pub tag: Option<(u64, u64)>,
    pub context: *mut c_void,
    pub flags: u64,
}

/// Where a receive's bytes go.
pub enum Sink {
    Whole,
    Pieces(Box<Scatter>),
    /// Into a multi-receive buffer, at this address.
    Shared(usize, *mut c_void),
    /// Nowhere: the message is discarded.
    Nothing,
    /// It has none, and stands for a write with remote CQ data.
    Notice,
}

struct SharedBuffer {
    report: Report,
    filter: Filter,
    /// What no message has taken yet.
    rest: NonNull<[u8]>,
    is_used: bool,
    /// The messages that are on their way into it.
    arriving: usize,
    is_full: bool,
}

enum Queued {
    Shared(usize),
    Plain(Report, Filter, NonNull<[u8]>, Sink),
}

#[derive(Default)]
pub struct Receives {
    /// `FI_OPT_MIN_MULTI_RECV`
    pub least_room: usize,
    /// The untagged receives from the first multi-receive buffer on. The engine sees only the first.
    queued: VecDeque<Queued>,
    shared: Slab<SharedBuffer>,
    /// By the program's context.
    claims: HashMap<*mut c_void, Claim>,
    /// So many more polls expect a message.
    expecting: u8,
}

impl Receives {
    /// The first few polls after a receive has been posted are most often an MPI's wait for it.
    #[inline(always)]
    pub fn is_expecting(&mut self) -> bool {
        self.expecting = self.expecting.saturating_sub(1);
        self.expecting > 0
    }

    #[inline(always)]
    pub fn has_queued(&self) -> bool {
        !self.queued.is_empty()
    }
}

#[inline(always)]
fn describe(report: Report, Status { rank, tag, len, .. }: Status, data: Option<u64>) -> Entry {
    let flags = report.flags | if data.is_some() { FI_REMOTE_CQ_DATA } else { 0 };
    let entry = fi_cq_tagged_entry {
        flags,
        len,
        data: data.unwrap_or(0),
        tag: tag.0,
        ..report.entry().entry
    };
    Entry { entry, source: Some(rank) }
}

impl State {
    #[inline(always)]
    pub fn receive(
        &mut self,
        Receive { pieces, from, tag, context, flags }: Receive<'_>,
    ) -> Outcome {
        let is_directed = self.endpoint.caps & FI_DIRECTED_RECV != 0 && from != FI_ADDR_UNSPEC;
        // A claim has its message already.
        let from = if is_directed && flags & (FI_CLAIM | FI_PEEK) != FI_CLAIM {
            Source::Rank(self.rank(from)?)
        } else {
            Source::Any
        };
        let (kind, engine_context) =
            if tag.is_some() { (FI_TAGGED, TAGGED) } else { (FI_MSG, UNTAGGED) };
        let (tag, ignore) = tag.unwrap_or_default();
        let filter = Filter { from, context: engine_context, tag: Tag(tag), ignore };
        let report = self.report(Some(context), flags, FI_RECV | kind);
        if flags & !(FI_COMPLETION | FI_MORE) != 0
            || (kind == FI_MSG && self.endpoint.receives.has_queued())
        {
            return self.receive_otherwise((report, filter), pieces, flags);
        }
        let (bytes, scatter) = pieces.sink()?;
        self.endpoint.receives.expecting = 5;
        self.post((report, filter), bytes, scatter.map_or(Sink::Whole, Sink::Pieces))
    }

    #[inline(always)]
    fn post(
        &mut self,
        (report, filter): (Report, Filter),
        bytes: NonNull<[u8]>,
        sink: Sink,
    ) -> Outcome {
        // SAFETY: they are the program's, as `Pieces::new` was promised, or the sink's. The request is waited
        // for or cancelled before its completion, before its endpoint has closed, and before its sink goes.
        let request = lowlevel::irecv(&mut self.core, filter, unsafe { lowlevel::borrow(bytes) });
        self.track(Operation { report, stage: Stage::Receive(request, sink), copied: None })
    }

    fn post_claimed(&mut self, claim: Claim, bytes: NonNull<[u8]>, sink: Sink) -> Stage {
        // SAFETY: as in `post`.
        Stage::Receive(
            lowlevel::irecv_claimed(&mut self.core, claim, unsafe { lowlevel::borrow(bytes) }),
            sink,
        )
    }

    #[inline(never)]
    fn receive_otherwise(
        &mut self,
        (report, filter): (Report, Filter),
        pieces: Pieces<'_>,
        flags: u64,
    ) -> Outcome {
        let is_tagged = filter.context == TAGGED;
        let probing = if is_tagged { FI_PEEK | FI_CLAIM | FI_DISCARD } else { 0 };
        require(flags & !(RECEIVE_FLAGS | FI_MORE | probing) == 0, FI_EBADFLAGS)?;
        if flags & FI_PEEK != 0 {
            return self.peek(Report { has_entry: true, ..report }, filter, flags);
        } else if flags & FI_MULTI_RECV != 0 {
            let rest = pieces.whole().filter(|_| !is_tagged).ok_or(libc::EINVAL)?;
            let receives = &mut self.endpoint.receives;
            let buffer =
                SharedBuffer { report, filter, rest, is_used: false, arriving: 0, is_full: false };
            receives.queued.push_back(Queued::Shared(receives.shared.insert(buffer)));
            return Ok(());
        }
        require(!is_tagged || flags & FI_CLAIM != 0, FI_EBADFLAGS)?;
        let (bytes, sink) = match flags & FI_DISCARD {
            0 => pieces
                .sink()
                .map(|(bytes, scatter)| (bytes, scatter.map_or(Sink::Whole, Sink::Pieces)))?,
            _ => (NonNull::from(&mut [][..]), Sink::Nothing),
        };
        if !is_tagged {
            self.endpoint.receives.queued.push_back(Queued::Plain(report, filter, bytes, sink));
            return Ok(());
        }
        let claim = self.endpoint.receives.claims.remove(&report.context).ok_or(libc::EINVAL)?;
        let stage = self.post_claimed(claim, bytes, sink);
        self.track(Operation { report, stage, copied: None })
    }

    fn peek(&mut self, report: Report, filter: Filter, flags: u64) -> Outcome {
        let look = |state: &mut State| match flags & (FI_CLAIM | FI_DISCARD) {
            0 => lowlevel::peek(&mut state.core, filter)
                .map(|found| found.map(|found| (found, None))),
            _ => lowlevel::claim(&mut state.core, filter)
                .map(|found| found.map(|(found, claim)| (found, Some(claim)))),
        };
        let mut found = look(self);
        if let Ok(None) = found {
            self.progress();
            found = look(self);
        }
        match found {
            Err(error) => self.fail_with(report.entry(), error),
            Ok(None) => self.write_failure(Failure {
                entry: report.entry(),
                number: libc::ENOMSG,
                overflow: 0,
                text: String::new(),
            }),
            // It is received into nothing, so that its sender sees a success.
            Ok(Some((_, Some(claim)))) if flags & FI_DISCARD != 0 => {
                let stage = self.post_claimed(claim, NonNull::from(&mut [][..]), Sink::Nothing);
                self.follow_with(report, stage);
            }
            Ok(Some((Found { status, data, .. }, claim))) => {
                self.endpoint.receives.claims.extend(claim.map(|claim| (report.context, claim)));
                self.write(describe(report, status, data));
            }
        }
        Ok(())
    }

    /// Gives waiting messages to the first multi-receive buffer, and the receives behind a full one to the
    /// engine. True if it has started any.
    #[inline(never)]
    pub fn fill_queued(&mut self) -> bool {
        let mut has_started = false;
        loop {
            match self.endpoint.receives.queued.pop_front() {
                None => return has_started,
                Some(Queued::Plain(report, filter, bytes, sink)) => {
                    if let Err(number) = self.post((report, filter), bytes, sink) {
                        self.fail(Failure {
                            entry: report.entry(),
                            number,
                            overflow: 0,
                            text: "out of memory".into(),
                        });
                    }
                    has_started = true;
                }
                Some(Queued::Shared(index)) => {
                    while self.fill(index) {
                        has_started = true;
                    }
                    if !self.endpoint.receives.shared[index].is_full {
                        self.endpoint.receives.queued.push_front(Queued::Shared(index));
                        return has_started;
                    }
                    self.release_if_done(index);
                }
            }
        }
    }

    /// Starts to receive the next message into a multi-receive buffer. False if there is none that fits.
    fn fill(&mut self, index: usize) -> bool {
        let SharedBuffer { report, filter, rest, is_used, is_full, .. } =
            self.endpoint.receives.shared[index];
        let next = if is_full { Ok(None) } else { lowlevel::peek(&mut self.core, filter) };
        let claimed = match next {
            Ok(None) => return false,
            // One that does not fit even a fresh buffer is truncated.
            Ok(Some(found)) if is_used && found.status.len > rest.len() => {
                self.endpoint.receives.shared[index].is_full = true;
                return false;
            }
            Ok(Some(_)) => lowlevel::claim(&mut self.core, filter),
            Err(error) => Err(error),
        };
        let buffer = &mut self.endpoint.receives.shared[index];
        let (found, claim) = match claimed {
            Ok(Some(claimed)) => claimed,
            Ok(None) => return false,
            Err(error) => {
                // Nothing more can come from a directed buffer's one sender.
                buffer.is_full = filter.from != Source::Any;
                self.fail_with(report.entry(), error);
                return false;
            }
        };
        let (start, len) = (rest.cast::<u8>(), found.status.len.min(rest.len()));
        // SAFETY: that is within the buffer.
        buffer.rest = NonNull::slice_from_raw_parts(unsafe { start.add(len) }, rest.len() - len);
        (buffer.is_used, buffer.arriving) = (true, buffer.arriving + 1);
        buffer.is_full = buffer.rest.len() < self.endpoint.receives.least_room.max(1);
        let sink = Sink::Shared(index, start.as_ptr().cast());
        let stage = self.post_claimed(claim, NonNull::slice_from_raw_parts(start, len), sink);
        self.follow_with(report, stage);
        true
    }

    /// Tells the program that a multi-receive buffer is its own again, after the last message in it.
    fn release_if_done(&mut self, index: usize) {
        if let SharedBuffer { report, is_full: true, arriving: 0, .. } =
            self.endpoint.receives.shared[index]
        {
            self.endpoint.receives.shared.remove(index);
            self.write(Report { flags: FI_MULTI_RECV, ..report }.entry());
        }
    }

    /// Posts the receive for the next write that has remote CQ data. Its tag is that write's length.
    pub fn expect_notice(&mut self) -> Outcome {
        let filter = Filter { from: Source::Any, context: NOTICES, tag: Tag(0), ignore: u64::MAX };
        let report =
            Report { context: null_mut(), flags: FI_RMA | FI_REMOTE_WRITE, has_entry: true };
        self.post((report, filter), NonNull::from(&mut [][..]), Sink::Notice)
    }

    #[inline(always)]
    pub fn end_receive(&mut self, report: Report, request: Request, sink: Sink) {
        let data = lowlevel::data(&self.core, &request);
        match (self.core.wait(request).result, sink) {
            (Ok(status), Sink::Whole) => {
                self.endpoint.receives.expecting = 0;
                self.succeed(describe(report, status, data), report.has_entry)
            }
            (result, sink) => self.end_otherwise(report, (result, data), sink),
        }
    }

    #[inline(never)]
    fn end_otherwise(
        &mut self,
        report: Report,
        (result, data): (spinwire::Result<Status>, Option<u64>),
        sink: Sink,
    ) {
        let mut entry = match result {
            Ok(status) => describe(report, status, data),
            Err(Error::Truncated { rank, tag, len, capacity, .. }) => {
                let flags = report.flags | if data.is_some() { FI_REMOTE_CQ_DATA } else { 0 };
                let len = if matches!(sink, Sink::Nothing) { len } else { capacity };
                let entry = fi_cq_tagged_entry {
                    flags,
                    len,
                    data: data.unwrap_or(0),
                    tag: tag.0,
                    ..report.entry().entry
                };
                Entry { entry, source: Some(rank) }
            }
            Err(_) => report.entry(),
        };
        match &sink {
            Sink::Pieces(scatter) => scatter.finish(entry.entry.len),
            Sink::Shared(_, start) => entry.entry.buf = *start,
            Sink::Notice => {
                (entry.entry.len, entry.entry.tag) = (entry.entry.tag as usize, 0);
                result.into_iter().for_each(|_| self.write(entry));
                // Without the memory for it, the log has said so.
                let _ = self.expect_notice();
                return;
            }
            Sink::Whole | Sink::Nothing => {}
        }
        match (result, &sink) {
            (Ok(_), _) | (Err(Error::Truncated { .. }), Sink::Nothing) => {
                self.succeed(entry, report.has_entry)
            }
            (Err(error), _) => self.fail_with(entry, error),
        }
        if let Sink::Shared(index, _) = sink {
            self.endpoint.receives.shared[index].arriving -= 1;
            self.release_if_done(index);
        }
    }

    /// Cancels a receive with this context that has no message yet. Anything else goes on.
    pub fn cancel(&mut self, context: *mut c_void) {
        let Receives { queued, shared, .. } = &mut self.endpoint.receives;
        let report_of = |queued: &Queued| match *queued {
            Queued::Shared(index) => shared[index].report,
            Queued::Plain(report, ..) => report,
        };
        if let Some(found) = queued
            .iter()
            .position(|it| report_of(it).context == context)
            .and_then(|at| queued.remove(at))
        {
            let mut report = report_of(&found);
            if let Queued::Shared(index) = found {
                shared[index].is_full = true;
                if shared[index].arriving == 0 {
                    shared.remove(index);
                    report.flags |= FI_MULTI_RECV;
                }
            }
            return self.fail_with(report.entry(), Error::Cancelled);
        }
        let is_it = |(_, operation): &(usize, &Operation)| match &operation.stage {
            Stage::Receive(_, Sink::Whole | Sink::Pieces(_)) => operation.report.context == context,
            _ => false,
        };
        if let Some(index) = self.endpoint.operations.iter().find(is_it).map(|(index, _)| index)
            && let Operation { report, stage: Stage::Receive(request, sink), .. } =
                self.endpoint.operations.remove(index)
        {
            let ended = lowlevel::cancel_unmatched(&mut self.core, request);
            match ended {
                Ok(()) => self.fail_with(report.entry(), Error::Cancelled),
                Err(request) => self.follow_with(report, Stage::Receive(request, sink)),
            }
        }
    }
}
