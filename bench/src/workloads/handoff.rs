//! A value to the next core of the process, and back. Even ranks lead.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use spinwire::handoff::{Receiver, RecvError, Sender, ring};
use spinwire::{Core, Rank};

use crate::measuring::pulse;
use crate::measuring::timing::{Timing, measure};
use crate::plan::Plan;
use crate::{Error, tags};

/// A waiting core polls after so many looks, which yields if it shares its CPU.
const LOOKS: u32 = 1024;

type Ends = (Sender<u64>, Receiver<u64>);

/// Where each leader leaves its follower's ends.
static COUNTER: Mutex<BTreeMap<Rank, Ends>> = Mutex::new(BTreeMap::new());

pub(crate) fn partner(core: &Core) -> Option<Rank> {
    Some(Rank(core.rank().0 ^ 1)).filter(|partner| partner.0 < core.size())
}

pub(crate) fn take_part(core: &mut Core, plan: &Plan) -> Result<Vec<Timing>, Error> {
    let counter = || COUNTER.lock().unwrap_or_else(PoisonError::into_inner);
    let (own, Some(partner)) = (core.rank(), partner(core)) else { return Ok(Vec::new()) };
    if own > partner {
        core.recv(partner, tags::COUNT, &mut [])?;
        let (mut sender, mut receiver) = counter().remove(&own).ok_or_else(|| {
            let advice = "start the job with an even number of --cores";
            Error::Unsuitable(format!("ranks {partner} and {own} are not in one process; {advice}"))
        })?;
        core.send(partner, tags::COUNT, &[])?;
        while next(core, &mut receiver).is_some_and(|value| sender.try_send(value).is_ok()) {
            pulse::beat();
        }
        return Ok(Vec::new());
    }
    let ((mut sender, out), (back, mut receiver), mut value) = (ring(64)?, ring(64)?, 0_u64);
    counter().insert(partner, (back, out));
    core.send(partner, tags::COUNT, &[])?;
    core.recv(partner, tags::COUNT, &mut [])?;
    let mut step = || {
        value += 1;
        match sender.try_send(value).ok().and_then(|()| next(core, &mut receiver)) {
            Some(echo) if echo == value => Ok(()),
            echo => Err(Error::Difference(format!("{value} came back as {echo:?}"))),
        }
    };
    plan.sizes_in_turn().map(|_| measure(plan, &mut step)).collect()
}

#[inline]
fn next(core: &mut Core, receiver: &mut Receiver<u64>) -> Option<u64> {
    loop {
        for _ in 0..LOOKS {
            match receiver.try_recv() {
                Err(RecvError::Empty) => {}
                other => return other.ok(),
            }
        }
        core.poll();
        pulse::beat();
    }
}
