//! The transfers that have been started, and the completions that they become.

use std::ffi::c_void;
use std::ptr::null_mut;

use spinwire::lowlevel::{self, Header};
use spinwire::rma::Access;
use spinwire::{Error, Rank, Request, Result, Waitable};

use crate::abi::*;
use crate::access::AfterAccess;
use crate::counter::{ERRORS, SUCCESSES};
use crate::cq::{Entry, Failure};
use crate::domain::State;
use crate::endpoint::{COUNTED, RECEIVE, TRANSMIT};
use crate::error::{Outcome, logged, number_of};
use crate::receiving::Sink;

/// The engine's contexts: for `FI_TAGGED`, for `FI_MSG`, and for the remote CQ data of a write.
pub const TAGGED: u32 = 0;
pub const UNTAGGED: u32 = 1;
pub const NOTICES: u32 = lowlevel::BACKGROUND;

/// What the program is to be told of a transfer.
#[derive(Clone, Copy)]
pub struct Report {
    pub context: *mut c_void,
    /// Those of its entry.
    pub flags: u64,
    /// Whether a success gets an entry. A failure always does.
    pub has_entry: bool,
}

impl Report {
    #[inline(always)]
    pub fn entry(self) -> Entry {
        let entry = fi_cq_tagged_entry {
            op_context: self.context,
            flags: self.flags,
            len: 0,
            buf: null_mut(),
            data: 0,
            tag: 0,
        };
        Entry { entry, source: None }
    }
}

pub enum Stage {
    /// If there is a rank, the send is to be followed by a round trip to it.
    Send(Request, Option<Rank>),
    Receive(Request, Sink),
    Access(Access<[u8; 8]>, AfterAccess),
}

pub struct Operation {
    pub report: Report,
    pub stage: Stage,
    /// The bytes that were copied for it, if it was injected.
    pub copied: Option<usize>,
}

#[inline(always)]
fn direction(flags: u64) -> usize {
    if flags & (FI_SEND | FI_READ | FI_WRITE) != 0 { TRANSMIT } else { RECEIVE }
}

impl State {
    /// `flags` are the call's, and `kind` the entry's. An inject call has no context, and no entry.
    #[inline(always)]
    pub fn report(&self, context: Option<*mut c_void>, flags: u64, kind: u64) -> Report {
        let is_wanted = self.endpoint.queues[direction(kind)]
            .is_some_and(|it| !it.is_selective || flags & FI_COMPLETION != 0);
        Report {
            context: context.unwrap_or(null_mut()),
            flags: kind,
            has_entry: is_wanted && context.is_some(),
        }
    }

    /// Keeps an operation until the core says that it has ended.
    #[inline(always)]
    pub fn track(&mut self, operation: Operation) -> Outcome {
        let token = self.endpoint.operations.vacant_key() as u64;
        let started: &dyn Waitable = match &operation.stage {
            Stage::Send(request, _) | Stage::Receive(request, _) => request,
            Stage::Access(access, _) => access,
        };
        if let Err(error) = self.core.set_token(started, token) {
            self.discard(operation);
            return Err(logged(error));
        }
        self.endpoint.copied += operation.copied.unwrap_or(0);
        self.endpoint.operations.insert(operation);
        Ok(())
    }

    /// Polls the core once, and completes all that has ended.
    #[inline]
    pub fn progress(&mut self) {
        if !self.endpoint.is_open() {
            lowlevel::poll_often(&mut self.core, false);
            return;
        }
        let mut next = lowlevel::ended_token(&mut self.core);
        let expects = self.endpoint.receives.is_expecting();
        if next.is_none() && lowlevel::poll_often(&mut self.core, expects) {
            next = lowlevel::ended_token(&mut self.core);
        }
        loop {
            while let Some(token) = next {
                let operation = self.endpoint.operations.remove(token as usize);
                self.end(operation);
                next = lowlevel::ended_token(&mut self.core);
            }
            if !self.endpoint.receives.has_queued() || !self.fill_queued() {
                return;
            }
            next = lowlevel::ended_token(&mut self.core);
        }
    }

    #[inline]
    fn end(&mut self, Operation { report, stage, copied }: Operation) {
        self.endpoint.copied -= copied.unwrap_or(0);
        match stage {
            Stage::Receive(request, sink) => self.end_receive(report, request, sink),
            Stage::Send(request, confirming) => {
                match (self.core.wait(request).result, confirming) {
                    (Ok(_), Some(rank)) => self.confirm(report, rank),
                    (result, _) => self.conclude(report, result.map(drop)),
                }
            }
            Stage::Access(access, after) => self.end_access(report, access, after),
        }
    }

    /// Completes a send once its receiver is known to have it.
    pub fn confirm(&mut self, report: Report, rank: Rank) {
        let stage = Stage::Send(lowlevel::iping(&mut self.core, rank), None);
        self.follow_with(report, stage);
    }

    /// Completes a write once this notice of it has been sent.
    pub fn notify(&mut self, report: Report, notice: Header) {
        let stage = Stage::Send(lowlevel::isend(&mut self.core, notice, Default::default()), None);
        self.follow_with(report, stage);
    }

    pub fn follow_with(&mut self, report: Report, stage: Stage) {
        if let Err(number) = self.track(Operation { report, stage, copied: None }) {
            self.fail(Failure {
                entry: report.entry(),
                number,
                overflow: 0,
                text: "out of memory".into(),
            });
        }
    }

    #[inline(always)]
    pub fn conclude(&mut self, report: Report, result: Result<()>) {
        match result {
            Ok(()) => self.succeed(report.entry(), report.has_entry),
            Err(error) => self.fail_with(report.entry(), error),
        }
    }

    #[inline(always)]
    pub fn succeed(&mut self, entry: Entry, has_entry: bool) {
        self.count(entry.entry.flags, SUCCESSES);
        if has_entry {
            self.write(entry);
        }
    }

    #[inline(always)]
    pub fn write(&mut self, entry: Entry) {
        if let Some(bound) = self.endpoint.queues[direction(entry.entry.flags)] {
            self.queues[bound.index].entries.push_back(entry);
        }
    }

    #[inline(always)]
    fn count(&mut self, flags: u64, which: usize) {
        for (counter, kind) in self.endpoint.counters.iter().zip(COUNTED) {
            if let Some(counter) = counter.filter(|_| flags & kind != 0) {
                self.counters[counter][which] = self.counters[counter][which].wrapping_add(1);
            }
        }
    }

    #[cold]
    pub fn fail_with(&mut self, entry: Entry, error: Error) {
        let overflow =
            if let Error::Truncated { len, capacity, .. } = error { len - capacity } else { 0 };
        let (number, text) = (number_of(&error), error.to_string());
        if !matches!(error, Error::Truncated { .. } | Error::Cancelled) {
            tracing::warn!("{text}");
        }
        self.fail(Failure { entry, number, overflow, text });
    }

    pub fn fail(&mut self, failure: Failure) {
        self.count(failure.entry.entry.flags, ERRORS);
        self.write_failure(failure);
    }

    pub fn write_failure(&mut self, failure: Failure) {
        if let Some(bound) = self.endpoint.queues[direction(failure.entry.entry.flags)] {
            self.queues[bound.index].push_failure(failure);
        }
    }

    /// Takes the program's memory back from every operation, with no completion.
    pub fn discard_operations(&mut self) {
        std::mem::take(&mut self.endpoint.operations)
            .into_iter()
            .for_each(|(_, it)| self.discard(it));
    }

    /// What was injected goes on, since the program counts it as sent.
    fn discard(&mut self, operation: Operation) {
        match (operation.stage, operation.copied) {
            (Stage::Send(..), Some(_)) => {}
            (Stage::Send(request, _), None) => drop(self.core.cancel(request)),
            (Stage::Receive(request, _sink), _) => drop(self.core.cancel(request)),
            (Stage::Access(mut access, _after), copied) => {
                if copied.is_some() {
                    let _ = access.wait(&mut self.core);
                }
                let _ = access.cancel(&mut self.core);
            }
        }
    }
}
