//! Every rank sends windows to rank 0 at once, and times its own.

use std::collections::VecDeque;

use spinwire::{Core, Rank, Source, Tags};

use super::contents::Stream;
use super::steps::{Steps, buffer};
use crate::measuring::pulse;
use crate::measuring::timing::{Phase, Timing, measure};
use crate::plan::Plan;
use crate::{Error, tags};

pub(crate) const TARGET: Rank = Rank(0);
/// Enough for several windows at a time, unless they are long.
const RECEIVES: usize = 1024;
const RECEIVE_BYTES: usize = 256 << 20;

pub(crate) fn take_part(core: &mut Core, plan: &Plan) -> Result<Vec<Timing>, Error> {
    let mut timings = Vec::new();
    for size in plan.sizes_in_turn() {
        if core.rank() == TARGET {
            receive(core, plan, size)?;
        } else {
            let mut steps = Steps::new(core, plan, (TARGET, true), size)?;
            core.barrier()?;
            timings.push(measure(plan, || steps.step(core, Phase::Timed))?);
            core.send(TARGET, tags::COUNT, &[])?;
        }
        // Its receives take any message until it has cancelled them.
        core.barrier()?;
    }
    Ok(timings)
}

/// Receives are matched in the order of their posting, so each sender's messages stay in theirs.
fn receive(core: &mut Core, plan: &Plan, size: usize) -> Result<(), Error> {
    let mut senders: Vec<_> = (0..core.size()).map(|rank| (0, Stream::new(Rank(rank)))).collect();
    let count =
        (plan.window * (senders.len() - 1)).min(RECEIVES).min(RECEIVE_BYTES / size.max(1)).max(2);
    let mut receives = VecDeque::with_capacity(count);
    for _ in 0..count {
        let buffer = buffer(core, plan.buffers, size)?;
        receives.push_back(core.irecv(Source::Any, Tags::Any, buffer));
    }
    core.barrier()?;
    let mut sending = senders.len() - 1;
    while sending > 0
        && let Some(receive) = receives.pop_front()
    {
        let (status, buffer) = core.wait(receive).into_result()?;
        let (received, stream) = &mut senders[status.rank.0 as usize];
        if status.tag == tags::COUNT {
            sending -= 1;
        } else {
            if plan.validate {
                stream.check(&buffer, status.len)?;
            }
            *received += 1;
            if *received % plan.window == 0 {
                core.send(status.rank, tags::REPLY, &[0])?;
                pulse::beat();
            }
        }
        receives.push_back(core.irecv(Source::Any, Tags::Any, buffer));
    }
    Ok(())
}
