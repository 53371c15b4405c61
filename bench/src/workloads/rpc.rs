//! Echo calls from the leader of each pair: one after another, or as they fall due.

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use spinwire::rpc::{Bytes, Call, PeerEvent, PeerId, Pending, Procedure};
use spinwire::{Buffer, Core};

use super::contents::Stream;
use super::pair;
use super::schedule::Schedule;
use super::steps::buffer;
use crate::Error;
use crate::measuring::recorder::Recorder;
use crate::measuring::timing::{Timing, measure};
use crate::measuring::{clock, pulse};
use crate::plan::Plan;

const ECHO: Procedure = Procedure::new(1, 1, 0);
const STOP: Procedure = Procedure::new(1, 1, 1);

/// The most calls, and bytes, that an open loop has under way. Later ones start late, and the
/// delay counts.
const OPEN_CALLS: usize = 128;
const OPEN_BYTES: usize = 64 << 20;

pub(crate) fn take_part(core: &mut Core, plan: &Plan) -> Result<Vec<Timing>, Error> {
    let Some(partner) = pair::partner(core) else {
        return Ok(core.barrier().map(|()| Vec::new())?);
    };
    let (own, peer) = (core.rank(), core.peer(partner)?);
    if own > partner {
        return serve(core, peer).map(|()| Vec::new());
    }
    // The partner has its handlers after this.
    core.barrier()?;
    let streams = plan.validate.then(|| (Stream::new(own), Stream::new(own)));
    let mut caller = Caller { peer, streams };
    let each = |size| match plan.rate {
        Some(rate) => caller.in_open_loop(core, plan, size, rate),
        None => caller.in_closed_loop(core, plan, size),
    };
    let timings = plan.sizes_in_turn().map(each).collect::<Result<_, _>>()?;
    core.call(peer, STOP, &[], &mut Vec::new())?;
    Ok(timings)
}

fn serve(core: &mut Core, caller: PeerId) -> Result<(), Error> {
    let is_over = Rc::new(Cell::new(false));
    let (is_stopped, has_left) = (is_over.clone(), is_over.clone());
    let mut size = 0;
    core.register(ECHO, move |request: Bytes, call: Call| {
        let len = request.len();
        match len {
            ..=8192 => call.reply(&request),
            _ => call.reply_buffer(request.into_buffer()),
        }
        pulse::follow_size(&mut size, len);
    })?;
    core.register(STOP, move |_: Bytes, call: Call| {
        is_stopped.set(true);
        call.reply(&[]);
    })?;
    core.on_peer(move |event, _| {
        if matches!(event, PeerEvent::Left { peer, .. } if peer == caller) {
            has_left.set(true);
        }
    });
    core.barrier()?;
    while !is_over.get() {
        core.idle()?;
        pulse::beat();
    }
    Ok(())
}

struct Caller {
    peer: PeerId,
    /// The requests, and the same again for the replies, when validating.
    streams: Option<(Stream, Stream)>,
}

impl Caller {
    #[inline]
    fn fill(&mut self, request: &mut [u8]) {
        self.streams.iter_mut().for_each(|(sent, _)| sent.fill(request));
    }

    #[inline]
    fn check(&mut self, reply: &[u8], size: usize) -> Result<(), Error> {
        match &mut self.streams {
            Some(_) if reply.len() != size => {
                Err(Error::Difference(format!("the echo of {size} bytes has {}", reply.len())))
            }
            Some((_, echoed)) => echoed.check(reply, size),
            None => Ok(()),
        }
    }

    fn in_closed_loop(
        &mut self,
        core: &mut Core,
        plan: &Plan,
        size: usize,
    ) -> Result<Timing, Error> {
        let (mut request, mut reply) = (buffer(core, plan.buffers, size)?, Vec::new());
        measure(plan, || {
            self.fill(&mut request);
            core.call(self.peer, ECHO, &request, &mut reply)?;
            self.check(&reply, size)
        })
    }

    fn in_open_loop(
        &mut self,
        core: &mut Core,
        plan: &Plan,
        size: usize,
        rate: f64,
    ) -> Result<Timing, Error> {
        let count = (OPEN_BYTES / size.max(1)).clamp(1, OPEN_CALLS);
        let mut spare =
            (0..count).map(|_| buffer(core, plan.buffers, size)).collect::<Result<_, _>>()?;
        let warmup = Schedule { rate, length: plan.warmup_length(), is_warmup: true };
        self.as_due(core, plan, (&mut spare, size), warmup)?;
        let run = Schedule { rate, length: plan.length, is_warmup: false };
        self.as_due(core, plan, (&mut spare, size), run)
    }

    fn as_due(
        &mut self,
        core: &mut Core,
        plan: &Plan,
        (spare, size): (&mut Vec<Buffer>, usize),
        schedule: Schedule,
    ) -> Result<Timing, Error> {
        let mut open = VecDeque::<(Pending, u64)>::with_capacity(spare.len());
        let (mut started, mut waited, mut recorder) =
            (0_u64, Duration::ZERO, Recorder::start(plan));
        let start = clock::now();
        loop {
            let (now, due) = (clock::now(), start.saturating_add(schedule.due(started)));
            pulse::beat_at(now);
            // The last call has its share of the time, as all others do.
            let elapsed = Duration::from_nanos(now.max(due) - start);
            let is_over = schedule.is_over(started, now - start)?;
            if is_over && open.is_empty() {
                let (waited, samples) = (Some(waited), recorder.finish());
                return Ok(Timing { iterations: started, elapsed, waited, samples });
            }
            if let Some(mut request) = spare.pop_if(|_| !is_over && due <= now) {
                self.fill(&mut request);
                open.push_back((core.start_call(self.peer, ECHO, request), due));
                started += 1;
            }
            core.poll();
            while open.front().is_some_and(|(call, _)| call.has_ended(core))
                && let Some((call, due)) = open.pop_front()
            {
                let (now, reply) = (clock::now(), call.wait(core).into_result()?);
                self.check(&reply, size)?;
                recorder.record(now - due, now);
                waited += Duration::from_nanos(now - due);
                spare.push(reply);
            }
        }
    }
}
