//! The program's handlers and callbacks, and running them. They stay with the core, which lends
//! them to the loop, so the progress thread never has them.

use std::panic::{AssertUnwindSafe, catch_unwind};

use slab::Slab;

use super::Calls;
use super::Failure;
use super::admission::Need;
use super::caller::CompletionTarget;
use super::handler::{Bytes, Call, Callback, Context, Handler, Head, Request};
use super::names::{PeerEvent, Procedure};
use super::server::{Asked, CallId, ServerStage, answer};
use crate::counters::Counter;
use crate::memory::Memory;
use crate::time::Time;
use crate::transfer::Channel;
use crate::transport::Urgency;
use crate::wire::frame::EAGER_MAX;
use crate::wire::rpc::Body;

type Listener = Box<dyn FnMut(PeerEvent, &mut Context<'_>)>;

#[derive(Default)]
pub(crate) struct Handlers {
    /// In order of procedure.
    table: Vec<(Procedure, Box<dyn Handler>)>,
    callbacks: Slab<Callback>,
    pub listener: Option<Listener>,
}

fn find(
    table: &mut [(Procedure, Box<dyn Handler>)],
    procedure: Procedure,
) -> Result<&mut dyn Handler, Failure> {
    let Ok(at) = table.binary_search_by_key(&procedure, |known| known.0) else {
        let has_any =
            |bits: u32| table.iter().any(|known| known.0.0 >> bits == procedure.0 >> bits);
        return Err(match (has_any(32), has_any(16)) {
            (false, _) => Failure::UnknownClass,
            (true, false) => Failure::UnknownVersion,
            (true, true) => Failure::UnknownMethod,
        });
    };
    Ok(&mut *table[at].1)
}

/// The panic has been reported by its hook.
#[inline(always)]
fn guarded<T>(code: impl FnOnce() -> T) -> Result<T, Failure> {
    catch_unwind(AssertUnwindSafe(code)).map_err(|_| Failure::Panicked)
}

impl Handlers {
    /// Replaces any that the procedure has. `None` leaves it without.
    pub fn set(&mut self, procedure: Procedure, handler: Option<Box<dyn Handler>>) {
        self.table.retain(|known| known.0 != procedure);
        self.table.extend(handler.map(|handler| (procedure, handler)));
        self.table.sort_by_key(|known| known.0);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    /// What it packs waits for a flush.
    pub fn context<'a>(&'a mut self, calls: &'a mut Calls, channel: Channel<'a>) -> Context<'a> {
        Context { calls, callbacks: &mut self.callbacks, channel, urgency: Urgency::Later }
    }

    /// Runs a request. With `is_open`, the server has a record of it.
    #[inline(always)]
    pub(super) fn run(
        &mut self,
        (calls, mut channel, urgency): (&mut Calls, Channel<'_>, Urgency),
        (call, is_open): (CallId, bool),
        asked: Asked,
        request: Request<'_>,
    ) {
        let mut is_settled = false;
        let outcome = find(&mut self.table, asked.procedure).map(|handler| {
            calls.server.counters.bump(Counter::CallsServed);
            let context = Context {
                calls: &mut *calls,
                callbacks: &mut self.callbacks,
                channel: channel.reborrow(),
                urgency,
            };
            let call = Call { context, call, asked, is_open, is_settled: &mut is_settled };
            guarded(|| handler.handle(Bytes(request), call))
        });
        if !(is_settled && outcome == Ok(Ok(()))) {
            conclude(calls, channel, call, (is_settled, asked.is_one_way), outcome);
        }
    }

    /// Runs all that has been waiting for the program, and returns how much that was.
    #[inline(never)]
    pub(super) fn catch_up(&mut self, calls: &mut Calls, channel: &mut Channel<'_>) -> usize {
        let mut count = 0;
        while let Some(event) = calls.lanes.events.as_mut().and_then(|events| events.pop_front()) {
            let context = &mut Context {
                calls,
                callbacks: &mut self.callbacks,
                channel: channel.reborrow(),
                urgency: Urgency::Later,
            };
            let _ = guarded(|| self.listener.as_mut().map(|listener| listener(event, context)));
            count += 1;
        }
        while let Some(call) = calls.server.next_in_backlog() {
            match self.need_of(calls, call) {
                Some(need) => calls.server.enqueue(call, need),
                None => self.take_up(calls, channel, call),
            }
            count += 1;
        }
        while let Some(call) = calls.server.next_admitted() {
            self.take_up(calls, channel, call);
            count += 1;
        }
        // One that fails at once and starts another must not keep the core here.
        for _ in 0..calls.caller.ended.len() {
            let ended = calls.caller.ended.pop_front().map(|id| calls.caller.collect(id));
            if let Some((CompletionTarget::Callback(number), outcome, memory)) = ended {
                let callback = self.callbacks.remove(number);
                let _ = guarded(|| {
                    callback.run(outcome, memory, &mut self.context(calls, channel.reborrow()))
                });
                count += 1;
            }
        }
        count
    }

    /// What a call has to wait its turn for. One that will be refused waits for nothing.
    fn need_of(&mut self, calls: &mut Calls, call: CallId) -> Option<Need> {
        let (served, peer) = (calls.server.open.get(&call)?, call.peer.peer());
        let procedure = served.asked.procedure;
        find(&mut self.table, procedure).ok()?;
        match served.stage {
            ServerStage::RtsReceived(rts) => Some(Need::Receive(rts.len)),
            _ => (!calls.server.admission.lets_start(peer, procedure))
                .then_some(Need::Start(procedure)),
        }
    }

    fn take_up(&mut self, calls: &mut Calls, channel: &mut Channel<'_>, call: CallId) {
        let Some(served) = calls.server.open.get_mut(&call) else { return };
        let asked = served.asked;
        if asked.deadline != Time::NEVER && channel.peers.now() >= asked.deadline {
            calls.server.counters.bump(Counter::CallsExpired);
            return calls.server.fail(&mut calls.lanes, channel, call, Failure::TimedOut);
        }
        let (mut bytes, given) = match std::mem::take(&mut served.memory) {
            Memory::One(buffer) => (Vec::new(), Some(buffer)),
            other => (other.into_vector(), None),
        };
        if let ServerStage::RtsReceived(rts) = served.stage {
            let head = Head { bytes: &bytes, len: rts.len, peer: call.peer, call };
            match self.admit(calls, asked.procedure, &head) {
                Ok(memory) => calls.server.accept(channel, call, rts, memory),
                Err(failure) => calls.server.fail(&mut calls.lanes, channel, call, failure),
            }
        } else {
            served.stage = ServerStage::Running;
            let request = match given {
                Some(buffer) => Request::Given(buffer),
                None if bytes.len() > EAGER_MAX => Request::Long(&mut bytes),
                None => Request::Short(&bytes),
            };
            self.run((calls, channel.reborrow(), Urgency::Later), (call, true), asked, request);
        }
        calls.server.spare.put(bytes);
    }

    /// The memory that a handler gives for a long request.
    fn admit(
        &mut self,
        calls: &mut Calls,
        procedure: Procedure,
        head: &Head<'_>,
    ) -> Result<Memory, Failure> {
        let handler = find(&mut self.table, procedure)?;
        match guarded(|| handler.admit(head))??.try_into_vec() {
            Ok(room) => {
                let mut room =
                    if room.capacity() > 0 { room } else { calls.server.spare.long(head.len) };
                room.clear();
                let mut room = Memory::Vector(room);
                room.prepare(head.len).map(|()| room).ok_or(Failure::Overloaded)
            }
            Err(room) if room.len() < head.len => Err(Failure::TooLarge),
            Err(mut room) => {
                room.truncate(head.len);
                Ok(Memory::One(room))
            }
        }
    }
}

/// Ends a call whose handler was missing, panicked or did not answer.
#[cold]
fn conclude(
    calls: &mut Calls,
    mut channel: Channel<'_>,
    call: CallId,
    (is_settled, is_one_way): (bool, bool),
    outcome: Result<Result<(), Failure>, Failure>,
) {
    let (Calls { server, lanes, .. }, channel) = (calls, &mut channel);
    if is_settled {
        // What it deferred has gone with its stack.
        if server.is_running(call) {
            server.fail(lanes, channel, call, Failure::Panicked);
        }
        return;
    }
    server.close(channel, call);
    match outcome {
        Err(unknown) => server.refuse(lanes, channel, call, unknown, false),
        Ok(Ok(())) if is_one_way => answer(lanes, channel, call, Body::Reply(&[]), Urgency::Later),
        Ok(ran) => {
            server.refuse(lanes, channel, call, ran.err().unwrap_or(Failure::Unanswered), true)
        }
    }
}
