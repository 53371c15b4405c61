//! Long messages that keep flowing from a pair's leader, beside the short ones that are timed.

use std::collections::VecDeque;
use std::time::Instant;

use spinwire::{Buffer, Core, Rank, Request};

use super::steps::buffer;
use crate::plan::Plan;
use crate::{Error, tags};

/// One moves while the other is started anew.
const IN_FLIGHT: usize = 2;

pub(crate) struct Bulk {
    partner: Rank,
    is_sender: bool,
    size: usize,
    requests: VecDeque<Request>,
    ended: u64,
    start: Instant,
}

impl Bulk {
    pub fn start(
        core: &mut Core,
        plan: &Plan,
        (partner, is_sender): (Rank, bool),
        size: usize,
    ) -> Result<Bulk, Error> {
        let buffers = (0..IN_FLIGHT)
            .map(|_| buffer(core, plan.buffers, size))
            .collect::<Result<Vec<_>, _>>()?;
        let mut bulk = Bulk {
            partner,
            is_sender,
            size,
            requests: VecDeque::new(),
            ended: 0,
            start: Instant::now(),
        };
        buffers.into_iter().for_each(|buffer| bulk.start_one(core, buffer));
        Ok(bulk)
    }

    fn start_one(&mut self, core: &mut Core, buffer: Buffer) {
        self.requests.push_back(match self.is_sender {
            true => core.isend(self.partner, tags::BULK, buffer),
            false => core.irecv(self.partner, tags::BULK, buffer),
        });
    }

    fn restart_oldest(&mut self, core: &mut Core) -> Result<(), Error> {
        let Some(oldest) = self.requests.pop_front() else { return Ok(()) };
        let buffer = core.wait(oldest).into_result()?.1;
        self.ended += 1;
        self.start_one(core, buffer);
        Ok(())
    }

    #[inline(never)]
    pub fn keep_going(&mut self, core: &mut Core) -> Result<(), Error> {
        if core.test(&self.requests[0]) { self.restart_oldest(core) } else { Ok(()) }
    }

    /// Lets all that has been sent arrive, and returns the speed in MB/s.
    pub fn finish(mut self, core: &mut Core) -> Result<f64, Error> {
        let mut total = (self.ended + IN_FLIGHT as u64).to_le_bytes();
        if self.is_sender {
            core.send(self.partner, tags::COUNT, &total)?;
            self.requests.drain(..).try_for_each(|request| core.wait(request).result.map(drop))?;
        } else {
            core.recv(self.partner, tags::COUNT, &mut total)?;
            (self.ended..u64::from_le_bytes(total)).try_for_each(|_| self.restart_oldest(core))?;
            self.requests.drain(..).for_each(|request| drop(core.cancel(request)));
        }
        // The next size's messages must not find these receives.
        core.send(self.partner, tags::COUNT, &[])?;
        core.recv(self.partner, tags::COUNT, &mut [])?;
        Ok(u64::from_le_bytes(total) as f64 * self.size as f64
            / self.start.elapsed().as_secs_f64()
            / 1e6)
    }
}
