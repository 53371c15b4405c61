//! Puts, gets and atomics from the lower rank of each pair on a region of the higher.
//!
//! The target only waits for a message. When validating, it is asked to fill or check its own memory
//! around each put or get.

use spinwire::rma::{Key, Remote, Rights};
use spinwire::{Core, Rank, Tags};

use super::contents::{self, Stream};
use super::pair::partner;
use super::steps::buffer;
use crate::measuring::timing::{Phase, Timing, measure, measure_phases};
use crate::plan::{Buffers, Plan, Test};
use crate::{Error, tags};

/// The caller gets a timing for each size.
pub(crate) fn take_part(core: &mut Core, plan: &Plan) -> Result<Vec<Timing>, Error> {
    let Some(partner) = partner(core) else { return Ok(Vec::new()) };
    let each = |size| match core.rank() < partner {
        true => Some(call(core, plan, partner, size)),
        false => serve(core, plan, partner, size).err().map(Err),
    };
    plan.sizes_in_turn().filter_map(each).collect()
}

fn call(core: &mut Core, plan: &Plan, target: Rank, size: usize) -> Result<Timing, Error> {
    let key = Key::from_bytes(&core.recv_alloc(target, tags::DATA)?.1)?;
    let (remote, mut bytes): (Remote<u8>, _) =
        (core.attach(target, key)?, buffer(core, plan.buffers, size)?);
    let (mut stream, mut additions) = (Stream::new(core.rank()), 0);
    let ask = |core: &mut Core| {
        core.send(target, tags::DATA, &[])?;
        core.recv(target, tags::REPLY, &mut []).map(drop)
    };
    let timing = match (plan.test, plan.validate) {
        (Test::Put, false) => measure_phases(plan, |phase| {
            match phase {
                Phase::Write => contents::write(&mut bytes),
                Phase::Timed => remote.put(core, 0, &bytes).and_then(|()| remote.flush(core))?,
                Phase::Read => {}
            }
            Ok(())
        }),
        (Test::Put, true) => measure(plan, || {
            stream.fill(&mut bytes);
            remote.put(core, 0, &bytes)?;
            remote.flush(core)?;
            Ok(ask(core)?)
        }),
        (Test::Get, false) => measure_phases(plan, |phase| {
            match phase {
                Phase::Write => {}
                Phase::Timed => remote.get(core, 0, &mut bytes)?,
                Phase::Read => contents::read(&bytes),
            }
            Ok(())
        }),
        (Test::Get, true) => measure(plan, || {
            ask(core)?;
            remote.get(core, 0, &mut bytes)?;
            stream.check(&bytes, size)
        }),
        _ => measure(plan, || {
            let old = remote.cast::<u64>().fetch_add(core, 0, 1)?;
            additions += 1;
            match old + 1 == additions {
                true => Ok(()),
                false => Err(Error::Difference(format!("addition {additions} found {old}"))),
            }
        }),
    }?;
    core.send(target, tags::COUNT, &[])?;
    Ok(timing)
}

fn serve(core: &mut Core, plan: &Plan, caller: Rank, size: usize) -> Result<(), Error> {
    let mut region = core.alloc_region::<u8>(size, Rights::ALL)?;
    let (mut bytes, mut stream) = (buffer(core, Buffers::Heap, size)?, Stream::new(caller));
    // Its pages are faulted in before the clock starts.
    bytes.fill(0);
    region.write(0, &bytes)?;
    core.send(caller, tags::DATA, &region.key().to_bytes())?;
    while core.recv(caller, Tags::Any, &mut [])?.tag == tags::DATA {
        if plan.test == Test::Put {
            region.read(0, &mut bytes)?;
            stream.check(&bytes, size)?;
        } else {
            stream.fill(&mut bytes);
            region.write(0, &bytes)?;
        }
        core.send(caller, tags::REPLY, &[])?;
    }
    Ok(region.revoke(core).map(drop)?)
}
