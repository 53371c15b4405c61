//! One iteration of each benchmark, from either end.

use spinwire::{Buffer, Core, Rank, Request};

use super::calls::vector;
use super::contents::Stream;
use crate::plan::{Buffers, Plan, Test, WINDOW};
use crate::{Error, tags};

/// One end of a pair, at one message size.
pub(crate) struct Steps {
    test: Test,
    is_batched: bool,
    partner: Rank,
    buffers: Vec<Buffer>,
    /// Emptied and filled again by each window, so that none allocates.
    requests: Vec<Request>,
    /// What this rank sends and what it receives, when validating.
    streams: Option<(Stream, Stream)>,
    /// With this, a difference is only noted there, so that the other end is not left waiting.
    pub first_difference: Option<Option<String>>,
}

impl Steps {
    pub fn new(
        core: &mut Core,
        plan: &Plan,
        (own, partner): (Rank, Rank),
        size: usize,
    ) -> Result<Steps, Error> {
        let count = if plan.test == Test::Latency { 2 } else { WINDOW };
        let buffers =
            (0..count).map(|_| buffer(core, plan.buffers, size)).collect::<Result<_, _>>()?;
        let streams = plan.validate.then(|| (Stream::new(own), Stream::new(partner)));
        Ok(Steps {
            test: plan.test,
            is_batched: plan.batch,
            partner,
            buffers,
            requests: Vec::with_capacity(WINDOW),
            streams,
            first_difference: None,
        })
    }

    /// The timing end's iteration. It calls `lap` once its messages have left, so that reading
    /// the clock overlaps with their flight.
    #[inline]
    pub fn lead(&mut self, core: &mut Core, lap: impl FnOnce()) -> Result<(), Error> {
        if self.test == Test::Latency {
            self.send(core)?;
            lap();
            self.receive(core)
        } else {
            self.send_window(core)?;
            lap();
            Ok(core.recv(self.partner, tags::REPLY, &mut [0]).map(drop)?)
        }
    }

    #[inline]
    pub fn follow(&mut self, core: &mut Core) -> Result<(), Error> {
        if self.test == Test::Latency {
            self.receive(core)?;
            self.send(core)
        } else {
            self.receive_window(core)?;
            Ok(core.send(self.partner, tags::REPLY, &[0])?)
        }
    }

    #[inline]
    fn send(&mut self, core: &mut Core) -> Result<(), Error> {
        if let Some((sent, _)) = &mut self.streams {
            sent.fill(&mut self.buffers[0]);
        }
        Ok(core.send(self.partner, tags::DATA, &self.buffers[0])?)
    }

    #[inline]
    fn receive(&mut self, core: &mut Core) -> Result<(), Error> {
        let status = core.recv(self.partner, tags::DATA, &mut self.buffers[1])?;
        let Some((_, received)) = &mut self.streams else { return Ok(()) };
        note(received.check(&self.buffers[1], status.len), &mut self.first_difference)
    }

    fn start_window(&mut self, core: &mut Core) {
        for mut buffer in self.buffers.drain(..) {
            if let Some((sent, _)) = &mut self.streams {
                sent.fill(&mut buffer);
            }
            self.requests.push(core.isend(self.partner, tags::DATA, buffer));
        }
    }

    fn send_window(&mut self, core: &mut Core) -> Result<(), Error> {
        match self.is_batched {
            true => core.batch(|core| self.start_window(core)),
            false => self.start_window(core),
        }
        for request in self.requests.drain(..) {
            self.buffers.push(core.wait(request).into_result()?.1);
        }
        Ok(())
    }

    fn receive_window(&mut self, core: &mut Core) -> Result<(), Error> {
        for buffer in self.buffers.drain(..) {
            self.requests.push(core.irecv(self.partner, tags::DATA, buffer));
        }
        for request in self.requests.drain(..) {
            let (status, buffer) = core.wait(request).into_result()?;
            if let Some((_, received)) = &mut self.streams {
                note(received.check(&buffer, status.len), &mut self.first_difference)?;
            }
            self.buffers.push(buffer);
        }
        Ok(())
    }
}

fn note(checked: Result<(), Error>, first: &mut Option<Option<String>>) -> Result<(), Error> {
    match (checked, first) {
        (Err(difference), Some(first)) => _ = first.get_or_insert(difference.to_string()),
        (checked, _) => checked?,
    }
    Ok(())
}

/// Written all over, so that its pages are real ones and are faulted in before the clock starts.
pub(crate) fn buffer(core: &mut Core, from: Buffers, size: usize) -> Result<Buffer, Error> {
    let mut buffer = match from {
        Buffers::Engine => core.alloc(size)?,
        Buffers::Heap if size < PAGE => vector::<u8>(size)?.into(),
        Buffers::Heap => Buffer::adopt(Aligned(vector(size.saturating_add(PAGE))?)),
    };
    buffer.fill(1);
    Ok(buffer)
}

const PAGE: usize = 4096;

/// Bytes that start on a page, as in OSU's benchmarks, within a vector that is one page longer.
/// Where `malloc` happens to put two buffers can change the time of a copy severalfold.
struct Aligned(Vec<u8>);

impl AsMut<[u8]> for Aligned {
    fn as_mut(&mut self) -> &mut [u8] {
        let (start, len) = (self.0.as_ptr().addr().wrapping_neg() % PAGE, self.0.len() - PAGE);
        &mut self.0[start..start + len]
    }
}
