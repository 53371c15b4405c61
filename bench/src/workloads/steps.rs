//! One iteration of each benchmark, from either end.

use spinwire::{Buffer, Core, Rank, Request};

use super::bulk::Bulk;
use super::calls::vector;
use super::contents::{self, Stream};
use crate::measuring::clock;
use crate::measuring::timing::Phase;
use crate::plan::{Buffers, Plan, Test};
use crate::{Error, tags};

/// The buffers of one direction. They go to requests and come back, so that no iteration allocates.
struct Window {
    buffers: Vec<Buffer>,
    requests: Vec<Request>,
}

/// One end of a pair, at one message size.
pub(crate) struct Steps {
    test: Test,
    is_batched: bool,
    pub is_leader: bool,
    pub partner: Rank,
    outgoing: Window,
    incoming: Window,
    /// The nanoseconds of computing within an exchange, and what has been spent on that so far.
    pub computing: [u64; 2],
    pub bulk: Option<Bulk>,
    /// What this rank sends and what it receives, when validating.
    streams: Option<(Stream, Stream)>,
    /// With this, a difference is only noted there, so that the other end is not left waiting.
    pub first_difference: Option<Option<String>>,
}

impl Steps {
    /// The leader takes the times, and sends if only one end does.
    pub fn new(
        core: &mut Core,
        plan: &Plan,
        (partner, is_leader): (Rank, bool),
        size: usize,
    ) -> Result<Steps, Error> {
        let is_one_way = plan.test.has_window() && plan.test != Test::Bibandwidth;
        let mut window = |is_outgoing| {
            let count = if plan.test.has_window() { plan.window } else { 1 };
            let count = if is_one_way && is_outgoing != is_leader { 0 } else { count };
            let buffers =
                (0..count).map(|_| buffer(core, plan.buffers, size)).collect::<Result<_, _>>()?;
            Ok::<_, Error>(Window { buffers, requests: Vec::with_capacity(count) })
        };
        Ok(Steps {
            test: plan.test,
            is_batched: plan.batch,
            is_leader,
            partner,
            outgoing: window(true)?,
            incoming: window(false)?,
            computing: [0; 2],
            bulk: plan
                .bulk
                .map(|size| Bulk::start(core, plan, (partner, is_leader), size))
                .transpose()?,
            streams: plan.validate.then(|| (Stream::new(core.rank()), Stream::new(partner))),
            first_difference: None,
        })
    }

    #[inline]
    pub fn step(&mut self, core: &mut Core, phase: Phase) -> Result<(), Error> {
        match (phase, self.test, self.is_leader) {
            (Phase::Write, ..) => self.write(core)?,
            (Phase::Read, ..) => self.incoming.buffers.iter().for_each(|it| contents::read(it)),
            (_, Test::Latency, true) => self.send(core).and_then(|()| self.receive(core))?,
            (_, Test::Latency, false) => self.receive(core).and_then(|()| self.send(core))?,
            (_, Test::Bibandwidth | Test::Overlap, _) => self.exchange(core)?,
            (_, _, true) => {
                self.start_sends(core);
                self.finish_sends(core)?;
                core.recv(self.partner, tags::REPLY, &mut [0])?;
            }
            (_, _, false) => {
                self.start_receives(core);
                self.finish_receives(core)?;
                core.send(self.partner, tags::REPLY, &[0])?;
            }
        }
        self.bulk.as_mut().map_or(Ok(()), |bulk| bulk.keep_going(core))
    }

    /// The leader's clock starts only when the other end has done its touching too.
    fn write(&mut self, core: &mut Core) -> Result<(), Error> {
        self.outgoing.buffers.iter_mut().for_each(|it| contents::write(it));
        // In an exchange, the follower must not send before the leader is ready either.
        let is_exchange = matches!(self.test, Test::Bibandwidth | Test::Overlap);
        if !self.is_leader || is_exchange {
            core.send(self.partner, tags::REPLY, &[])?;
        }
        if self.is_leader || is_exchange {
            core.recv(self.partner, tags::REPLY, &mut [])?;
        }
        Ok(())
    }

    fn exchange(&mut self, core: &mut Core) -> Result<(), Error> {
        self.start_receives(core);
        self.start_sends(core);
        if let [length @ (1..), spent] = &mut self.computing {
            let start = clock::now();
            *spent += std::iter::repeat_with(|| clock::now() - start)
                .find(|it| it >= length)
                .unwrap_or(0);
        }
        self.finish_sends(core)?;
        self.finish_receives(core)
    }

    #[inline]
    fn send(&mut self, core: &mut Core) -> Result<(), Error> {
        if let Some((sent, _)) = &mut self.streams {
            sent.fill(&mut self.outgoing.buffers[0]);
        }
        Ok(core.send(self.partner, tags::DATA, &self.outgoing.buffers[0])?)
    }

    #[inline]
    fn receive(&mut self, core: &mut Core) -> Result<(), Error> {
        let status = core.recv(self.partner, tags::DATA, &mut self.incoming.buffers[0])?;
        let Some((_, received)) = &mut self.streams else { return Ok(()) };
        note(received.check(&self.incoming.buffers[0], status.len), &mut self.first_difference)
    }

    fn start_each_send(&mut self, core: &mut Core) {
        for mut buffer in self.outgoing.buffers.drain(..) {
            if let Some((sent, _)) = &mut self.streams {
                sent.fill(&mut buffer);
            }
            self.outgoing.requests.push(core.isend(self.partner, tags::DATA, buffer));
        }
    }

    fn start_sends(&mut self, core: &mut Core) {
        match self.is_batched {
            true => core.batch(|core| self.start_each_send(core)),
            false => self.start_each_send(core),
        }
    }

    fn finish_sends(&mut self, core: &mut Core) -> Result<(), Error> {
        for request in self.outgoing.requests.drain(..) {
            self.outgoing.buffers.push(core.wait(request).into_result()?.1);
        }
        Ok(())
    }

    fn start_receives(&mut self, core: &mut Core) {
        for buffer in self.incoming.buffers.drain(..) {
            self.incoming.requests.push(core.irecv(self.partner, tags::DATA, buffer));
        }
    }

    fn finish_receives(&mut self, core: &mut Core) -> Result<(), Error> {
        for request in self.incoming.requests.drain(..) {
            let (status, buffer) = core.wait(request).into_result()?;
            if let Some((_, received)) = &mut self.streams {
                note(received.check(&buffer, status.len), &mut self.first_difference)?;
            }
            self.incoming.buffers.push(buffer);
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
