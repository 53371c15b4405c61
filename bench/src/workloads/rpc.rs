//! Echo calls from the leader of each pair: one after another, or as they fall due.

use std::cell::Cell;
use std::rc::Rc;

use spinwire::rpc::{Bytes, Call, PeerEvent, PeerId, Pending, Procedure};
use spinwire::{Buffer, Core};

use super::contents::{self, Stream};
use super::open_loop::{self, RoundTrips, most_open};
use super::pair;
use super::steps::buffer;
use crate::Error;
use crate::measuring::pulse;
use crate::measuring::timing::{Phase, Timing, measure_phases};
use crate::plan::Plan;

const ECHO: Procedure = Procedure::new(1, 1, 0);
const STOP: Procedure = Procedure::new(1, 1, 1);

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
    let mut caller = Caller { peer, streams, spare: Vec::new(), size: 0 };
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
    let mut size = usize::MAX;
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
    /// The buffers of an open loop, and their size.
    spare: Vec<Buffer>,
    size: usize,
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
        measure_phases(plan, |phase| {
            match phase {
                Phase::Write => contents::write(&mut request),
                Phase::Read => contents::read(&reply),
                Phase::Timed => {
                    self.fill(&mut request);
                    core.call(self.peer, ECHO, &request, &mut reply)?;
                    self.check(&reply, size)?;
                }
            }
            Ok(())
        })
    }

    fn in_open_loop(
        &mut self,
        core: &mut Core,
        plan: &Plan,
        size: usize,
        rate: f64,
    ) -> Result<Timing, Error> {
        self.spare.clear();
        self.spare = (0..most_open(size))
            .map(|_| buffer(core, plan.buffers, size))
            .collect::<Result<_, _>>()?;
        self.size = size;
        open_loop::measure(core, plan, self, rate)
    }
}

impl RoundTrips for Caller {
    type Open = Pending;

    fn start(&mut self, core: &mut Core) -> Option<Pending> {
        let mut request = self.spare.pop()?;
        self.fill(&mut request);
        Some(core.start_call(self.peer, ECHO, request))
    }

    fn has_ended(call: &Pending, core: &mut Core) -> bool {
        call.has_ended(core)
    }

    fn finish(&mut self, core: &mut Core, call: Pending) -> Result<(), Error> {
        let reply = call.wait(core).into_result()?;
        self.check(&reply, self.size).map(|()| self.spare.push(reply))
    }
}
