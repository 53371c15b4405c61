//! Telling apart InfiniBand fabrics that look alike, by sending from one of this host's ports to another.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ibverbs_sys as ffi;

use super::address::PortAddress;
use super::memory::GRH;
use super::ports;
use super::queues::piece;
use crate::config::Steering;
use crate::sys::mapping::Mapping;
use crate::sys::verbs::{AddressHandle, Capacity, Domain, QueuePair, Registration};
use crate::transport::net::driver::PortInfo;

/// A datagram crosses a fabric in microseconds, and its completion is there even if this thread was not.
const ATTEMPTS: usize = 4;
const WAIT: Duration = Duration::from_millis(2);

/// A queue pair that receives one datagram at a time.
struct Tester {
    // It comes first, so that the device lets go of the rest before that ends.
    queue_pair: QueuePair,
    handles: Vec<AddressHandle>,
    registration: Registration,
    memory: Mapping,
    domain: Arc<Domain>,
    address: PortAddress,
}

impl Tester {
    /// It can send to so many `others`.
    fn open(info: &PortInfo, steering: &Steering, q_key: u32, others: usize) -> io::Result<Tester> {
        let (device, port) = ports::open(&info.device, info.port, steering)?;
        let (domain, memory) = (Domain::new(device, false)?, Mapping::private(GRH, None)?);
        let registration = Registration::new(&domain, &memory)?;
        let capacities =
            [others * ATTEMPTS + 1, 1].map(|requests| Capacity { requests, pieces: 1 });
        let mut queue_pair = QueuePair::new(&domain, capacities, 0)?;
        queue_pair.start(info.port, port.partition_index, q_key)?;
        let (handles, address) = (Vec::new(), port.address);
        let mut tester = Tester { queue_pair, handles, registration, memory, domain, address };
        tester.post_receive().map(|()| tester)
    }

    fn post_receive(&mut self) -> io::Result<()> {
        let room = std::ptr::slice_from_raw_parts(self.memory.address(0, GRH), GRH);
        let mut room = piece(room, self.registration.key);
        let mut receive = ffi::ibv_recv_wr { sg_list: &mut room, num_sge: 1, ..Default::default() };
        // SAFETY: the memory is registered and outlives the queue pair, and nothing reads it.
        unsafe { self.queue_pair.post_receives(&mut receive) }
    }

    /// Sends an empty datagram, unless there is no route.
    fn send_to(&mut self, other: &Tester, steering: &Steering, q_key: u32) -> io::Result<()> {
        let Ok(routes) = self.address.routes_to(&other.address, steering) else { return Ok(()) };
        let handle = AddressHandle::new(&self.domain, routes[0].attributes())?;
        let mut send =
            ffi::ibv_send_wr { opcode: ffi::ibv_wr_opcode::IBV_WR_SEND, ..Default::default() };
        send.wr.ud.ah = handle.as_ptr();
        (send.wr.ud.remote_qpn, send.wr.ud.remote_qkey) = (other.queue_pair.number, q_key);
        self.handles.push(handle);
        // SAFETY: it has no bytes, and its handle outlives the queue pair.
        unsafe { self.queue_pair.post_sends(&mut send) }
    }

    fn has_received_from(&mut self, other: &Tester) -> io::Result<bool> {
        let mut completion = [ffi::ibv_wc::default()];
        if self.queue_pair.poll(&mut completion)? == 0 || completion[0].error().is_some() {
            return Ok(false);
        }
        self.post_receive()?;
        Ok(Some(completion[0].slid) == other.address.lid)
    }

    /// The first of `others` that it reaches.
    fn reaches(
        &mut self,
        others: &mut [(usize, Tester)],
        steering: &Steering,
        q_key: u32,
    ) -> io::Result<Option<usize>> {
        for _ in 0..if others.is_empty() { 0 } else { ATTEMPTS } {
            others.iter().try_for_each(|(_, other)| self.send_to(other, steering, q_key))?;
            let (start, mut is_last) = (Instant::now(), false);
            while !is_last {
                is_last = start.elapsed() >= WAIT;
                for (fabric, other) in &mut *others {
                    if other.has_received_from(self)? {
                        return Ok(Some(*fabric));
                    }
                }
            }
        }
        Ok(None)
    }
}

/// Of usable ports with one name for their subnet, those that cannot reach the first get a number after it. A
/// port that cannot be tried counts as a fabric of its own, so no job spreads over it and another.
pub(crate) fn tell_apart(ports: &mut [PortInfo], steering: &Steering) {
    let mut usable = Vec::from_iter(
        ports.iter_mut().filter(|port| port.problem.is_none() && port.lid.is_some()),
    );
    usable.sort_by(|a, b| a.subnets.cmp(&b.subnets));
    for alike in usable.chunk_by_mut(|a, b| a.subnets == b.subnets).filter(|alike| alike.len() > 1)
    {
        // On another fabric the same LID is another host's, whose queue pairs drop this Q_Key.
        let (q_key, mut firsts, mut fabrics) = (fastrand::u32(..) >> 1, Vec::new(), 0);
        for port in alike {
            let tried = Tester::open(port, steering, q_key, firsts.len())
                .and_then(|mut tester| Ok((tester.reaches(&mut firsts, steering, q_key)?, tester)))
                .inspect_err(|error| tracing::debug!("cannot try {}: {error}", port.name()));
            let fabric = match tried {
                Ok((Some(fabric), _)) => fabric,
                new => {
                    fabrics += 1;
                    firsts.extend(new.ok().map(|(_, tester)| (fabrics, tester)));
                    fabrics
                }
            };
            if fabric > 1 {
                port.subnets.iter_mut().for_each(|name| *name += &format!(" (fabric {fabric})"));
            }
        }
    }
}
