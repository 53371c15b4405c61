//! Ping-pong between the raw endpoints of each pair. The cores only swap addresses, and say when to
//! stop.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::{Duration, Instant};

use spinwire::datagram::{Buffers, Completion, Destination, Endpoint, Options, Refused};
use spinwire::{Core, FabricKind, Rank};

use super::contents::Stream;
use super::pair;
use crate::measuring::pulse;
use crate::measuring::timing::{Timing, measure};
use crate::plan::Plan;
use crate::share::{Share, counts};
use crate::{Error, tags};

/// A waiting rank polls its core after so many looks, which yields if it shares its CPU.
const LOOKS: u32 = 256;
/// Each end keeps a ring of so many posted, and posts a buffer again after its next send has left.
const RECEIVES: usize = 64;
const RECEIVE_TIMEOUT: Duration = Duration::from_secs(10);

impl From<Refused> for Error {
    fn from(refused: Refused) -> Error {
        Error::Unsuitable(refused.to_string())
    }
}

pub(crate) fn take_part(core: &mut Core, plan: &Plan) -> Result<Share, Error> {
    let Some(partner) = pair::partner(core) else { return Ok(Share::default()) };
    let mut endpoint = Endpoint::open(&plan.config, Options::default())?;
    if (endpoint.fabric(), core.fabric_to(partner)) == (FabricKind::Udp, Some(FabricKind::Shm)) {
        let at = |ip: IpAddr| Endpoint::open(&plan.config, Options::default().bind((ip, 0).into()));
        endpoint = at(Ipv4Addr::LOCALHOST.into()).or_else(|_| at(Ipv6Addr::LOCALHOST.into()))?;
    }
    for _ in 0..RECEIVES {
        let inbox = endpoint.alloc(endpoint.max_payload())?;
        endpoint.receive(inbox, 0)?;
    }
    core.send(partner, tags::DATA, endpoint.address().to_string().as_bytes())?;
    let address = String::from_utf8_lossy(&core.recv_alloc(partner, tags::DATA)?.1).parse()?;
    let mut end = End { to: endpoint.insert(&address)?, endpoint, partner };
    let timings = if core.rank() < partner { end.lead(core, plan)? } else { end.follow(core)? };
    let counters = counts(end.endpoint.counters());
    Ok(Share {
        fabric: Some(end.endpoint.fabric().to_string()),
        counters,
        timings,
        ..Share::default()
    })
}

struct End {
    endpoint: Endpoint,
    to: Destination,
    partner: Rank,
}

impl End {
    /// The next completion, or `None` once the partner says stop.
    #[inline]
    fn next(&mut self, core: &mut Core) -> Result<Option<Completion>, Error> {
        let mut since = None;
        loop {
            if let Some(done) = (0..LOOKS).find_map(|_| self.endpoint.poll()) {
                return done
                    .result
                    .map(|()| Some(done))
                    .map_err(|fault| Error::Lost(fault.to_string()));
            } else if core.try_probe(self.partner, tags::COUNT)?.is_some() {
                return Ok(None);
            } else if since.get_or_insert_with(Instant::now).elapsed() > RECEIVE_TIMEOUT {
                return Err(Error::Lost(format!(
                    "nothing has come from rank {} for {RECEIVE_TIMEOUT:?}",
                    self.partner
                )));
            }
            pulse::beat();
        }
    }

    fn lead(&mut self, core: &mut Core, plan: &Plan) -> Result<Vec<Timing>, Error> {
        let (mut sent, mut echoed) = (Stream::new(core.rank()), Stream::new(core.rank()));
        let mut outbox = Some(Buffers::from(self.endpoint.alloc(self.endpoint.max_payload())?));
        let mut inbox = None;
        let mut step = |size: usize| {
            if let Some(mut buffers) = outbox.take() {
                buffers[0]
                    .get_mut(..size)
                    .filter(|_| plan.validate)
                    .into_iter()
                    .for_each(|bytes| sent.fill(bytes));
                self.endpoint.send(self.to, buffers, size, 0)?;
            }
            inbox.take().map_or(Ok(()), |buffers| self.endpoint.receive(buffers, 0))?;
            for _ in 0..2 {
                let Some(done) = self.next(core)? else { break };
                if !done.is_receive {
                    outbox = Some(done.buffers);
                    continue;
                } else if plan.validate {
                    echoed.check(&done.buffers[0][..size], done.len)?;
                }
                inbox = Some(done.buffers);
            }
            Ok(())
        };
        let timings = plan
            .sizes_in_turn()
            .map(|size| measure(plan, || step(size)))
            .collect::<Result<_, _>>()?;
        core.send(self.partner, tags::COUNT, &[])?;
        Ok(timings)
    }

    fn follow(&mut self, core: &mut Core) -> Result<Vec<Timing>, Error> {
        let mut size = usize::MAX;
        while let Some(done) = self.next(core)? {
            done.is_receive.then(|| pulse::follow_size(&mut size, done.len));
            match done.is_receive {
                true => self.endpoint.send(self.to, done.buffers, done.len, 0)?,
                false => self.endpoint.receive(done.buffers, 0)?,
            }
            pulse::beat();
        }
        Ok(Vec::new())
    }
}
