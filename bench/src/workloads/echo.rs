//! Messages from the leader of each pair as they fall due, which its partner sends back.

use spinwire::{Buffer, Core, Rank, Request, Tags};

use super::contents::Stream;
use super::open_loop::{self, RoundTrips, most_open};
use super::pair;
use super::steps::buffer;
use crate::measuring::pulse;
use crate::measuring::timing::Timing;
use crate::plan::Plan;
use crate::{Error, tags};

struct Sender {
    partner: Rank,
    /// For a message and its echo.
    spare: Vec<[Buffer; 2]>,
    streams: Option<(Stream, Stream)>,
}

impl RoundTrips for Sender {
    type Open = [Request; 2];

    fn start(&mut self, core: &mut Core) -> Option<[Request; 2]> {
        let [mut message, echo] = self.spare.pop()?;
        self.streams.iter_mut().for_each(|(sent, _)| sent.fill(&mut message));
        Some([
            core.isend(self.partner, tags::DATA, message),
            core.irecv(self.partner, tags::DATA, echo),
        ])
    }

    fn has_ended([_, receive]: &[Request; 2], core: &mut Core) -> bool {
        core.test(receive)
    }

    fn finish(&mut self, core: &mut Core, [send, receive]: [Request; 2]) -> Result<(), Error> {
        let (status, echo) = core.wait(receive).into_result()?;
        self.streams.iter_mut().try_for_each(|(_, echoed)| echoed.check(&echo, status.len))?;
        self.spare.push([core.wait(send).into_result()?.1, echo]);
        Ok(())
    }
}

pub(crate) fn take_part(core: &mut Core, plan: &Plan) -> Result<Vec<Timing>, Error> {
    let (Some(partner), Some(rate), own) = (pair::partner(core), plan.rate, core.rank()) else {
        return Ok(Vec::new());
    };
    let mut timings = Vec::new();
    for size in plan.sizes_in_turn() {
        let mut make = || buffer(core, plan.buffers, size);
        if own > partner {
            let mut message = make()?;
            core.send(partner, tags::COUNT, &[])?;
            while core.recv(partner, Tags::Any, &mut message)?.tag == tags::DATA {
                core.send(partner, tags::DATA, &message)?;
                pulse::beat();
            }
            continue;
        }
        let spare =
            (0..most_open(size)).map(|_| Ok([make()?, make()?])).collect::<Result<_, Error>>()?;
        let streams = plan.validate.then(|| (Stream::new(own), Stream::new(own)));
        core.recv(partner, tags::COUNT, &mut [])?;
        timings.push(open_loop::measure(
            core,
            plan,
            &mut Sender { partner, spare, streams },
            rate,
        )?);
        core.send(partner, tags::COUNT, &[])?;
    }
    Ok(timings)
}
