//! The endpoint: checking what the program asks for, and queueing it for the fabric.

use std::collections::HashMap;
use std::fmt;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::options::{Options, Work};
use crate::bootstrap::survey::Survey;
use crate::config::{Config, FABRIC};
use crate::counters::Counters;
use crate::error::{Error, Result};
use crate::memory::Buffer;
use crate::names::FabricKind;
use crate::topology::{place, shared_subnet};
use crate::transport::net::driver::raw::{
    Address, Buffers, Completion, DEPTH, Destination, Facts, Fault, MAX_INJECT, MAX_PARTS,
    Outgoing, Queues, Raw, Refused,
};
use crate::transport::net::driver::{self, OpenParameters};

/// A queue of sends and one of receives, each of 256.
pub struct Endpoint {
    // The fabric comes first, so that it lets go of the buffers before they are dropped.
    fabric: Box<dyn Raw>,
    queues: Queues,
    facts: Facts,
    table: HashMap<Address, Destination>,
    /// The longest payload, by destination.
    limits: Vec<usize>,
    /// Receives that have not been polled.
    receives: usize,
    number: u32,
    is_quiet: bool,
    counters: Counters,
}

impl Endpoint {
    /// Opens one on XDP if the `fabric` setting names that, else on verbs if it is allowed and has
    /// a port, else on UDP. It joins no job, and pins no thread.
    pub fn open(config: &Config, options: Options) -> Result<Endpoint> {
        static NUMBERS: AtomicU32 = AtomicU32::new(0);
        let counters = Counters::new();
        let fabric = open_fabric(config, &options, &counters)?;
        let facts = fabric.facts();
        Ok(Endpoint {
            fabric,
            queues: Queues::new(if options.has_prefix { facts.header } else { 0 }),
            facts,
            table: HashMap::new(),
            limits: Vec::new(),
            receives: 0,
            number: NUMBERS.fetch_add(1, Relaxed),
            is_quiet: options.is_quiet,
            counters,
        })
    }

    /// What a peer gives to [`Endpoint::insert`].
    pub fn address(&self) -> &Address {
        &self.facts.address
    }

    /// The fabric that it is on.
    pub fn fabric(&self) -> FabricKind {
        self.facts.kind
    }

    /// In prefix mode, the bytes in front of each payload: 42 on XDP for the Ethernet, IPv4 and UDP
    /// headers, 40 on verbs for the GRH, and none on UDP. Otherwise 0.
    pub fn prefix(&self) -> usize {
        self.queues.prefix
    }

    /// The longest payload that this end carries. The way to a destination may take less.
    pub fn max_payload(&self) -> usize {
        self.facts.max_payload
    }

    /// The longest payload for a destination. `None` if that is another endpoint's.
    pub fn max_payload_to(&self, to: Destination) -> Option<usize> {
        self.limits.get(to.index as usize).copied().filter(|_| to.endpoint == self.number)
    }

    /// Its counters. Clone them to read from another thread.
    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    /// Finds the way to a peer, once, which on verbs may block for up to 5 s. Completions name the
    /// peer by the same destination.
    pub fn insert(&mut self, address: &Address) -> Result<Destination> {
        if let Some(&known) = self.table.get(address) {
            return Ok(known);
        }
        let unreachable = |reason: String| Error::Connect {
            address: address.to_string().into(),
            reason: reason.into(),
        };
        let (limit, origins) = self.fabric.insert(&address.0).map_err(unreachable)?;
        let destination = Destination { index: self.limits.len() as u32, endpoint: self.number };
        self.limits.push(limit);
        self.queues.sources.extend(origins.into_iter().map(|origin| (origin, destination)));
        self.table.insert(address.clone(), destination);
        Ok(destination)
    }

    /// A buffer of `len` zeroes, prefix included, of the kind that this fabric is fastest with.
    ///
    /// On XDP, up to 512 of them are frames, which alone need no copy. A receive hands such a one
    /// back at another address, and what follows the payload is then left from earlier packets.
    pub fn alloc(&mut self, len: usize) -> Result<Buffer> {
        self.fabric.alloc(len, self.queues.prefix).map_or_else(|| Buffer::zeroed(len), Ok)
    }

    /// How many more sends and injects fit. A send holds its place until it has been polled, or has
    /// left if it gives no completion.
    #[inline]
    pub fn send_room(&self) -> usize {
        DEPTH
            - (self.queues.sends.len() + self.queues.receives.len() + self.queues.done.len()
                - self.receives)
    }

    /// How many more receives fit. One holds its place until it has been polled.
    #[inline]
    pub fn receive_room(&self) -> usize {
        DEPTH - self.receives
    }

    /// Sends the first `len` bytes of the buffers, after any prefix.
    pub fn send(
        &mut self,
        to: Destination,
        buffers: impl Into<Buffers>,
        len: usize,
        work: impl Into<Work>,
    ) -> Result<(), Refused> {
        let (mut buffers, work, is_short) = (buffers.into(), work.into(), len <= MAX_INJECT);
        let checked =
            self.check_send(to, len, usize::MAX).and_then(|()| self.check_buffers(&buffers, len));
        if let Err(fault) = checked
            .and_then(|()| self.fabric.admit(if is_short { &mut [] } else { &mut buffers }, false))
        {
            return Err(Refused { fault, buffers });
        }
        let copy = is_short.then(|| {
            let mut copy = arrayvec::ArrayVec::new();
            buffers
                .pieces(self.queues.prefix, len)
                .for_each(|(_, piece)| _ = copy.try_extend_from_slice(piece));
            copy
        });
        let (context, is_reported) = (work.context, work.is_reported.unwrap_or(!self.is_quiet));
        self.queues.sends.push_back(Outgoing {
            to,
            len,
            copy,
            buffers: Some(buffers),
            context,
            is_reported,
            result: None,
        });
        self.ring_unless(work.more_follows);
        Ok(())
    }

    /// Sends a copy of up to [`MAX_INJECT`] bytes, after any prefix, and gives no completion.
    pub fn inject(
        &mut self,
        to: Destination,
        bytes: &[u8],
        work: impl Into<Work>,
    ) -> Result<(), Fault> {
        let payload = bytes.get(self.queues.prefix..).ok_or(Fault::TooShort)?;
        self.check_send(to, payload.len(), MAX_INJECT)?;
        self.fabric.admit(&mut [], false)?;
        let (len, copy) = (payload.len(), payload.try_into().ok());
        self.queues.sends.push_back(Outgoing {
            to,
            len,
            copy,
            buffers: None,
            context: 0,
            is_reported: false,
            result: None,
        });
        self.ring_unless(work.into().more_follows);
        Ok(())
    }

    /// Posts buffers for one datagram from anyone. Receives are used in the order they were posted,
    /// and a datagram that finds none may be lost.
    pub fn receive(
        &mut self,
        buffers: impl Into<Buffers>,
        work: impl Into<Work>,
    ) -> Result<(), Refused> {
        let (mut buffers, work) = (buffers.into(), work.into());
        let checked = if self.receive_room() == 0 {
            Err(Fault::Full)
        } else {
            self.check_buffers(&buffers, 0)
        };
        if let Err(fault) = checked.and_then(|()| self.fabric.admit(&mut buffers, true)) {
            return Err(Refused { fault, buffers });
        }
        self.queues.receives.push_back((buffers, work.context));
        self.receives += 1;
        self.ring_unless(work.more_follows);
        Ok(())
    }

    /// Rings any doorbell that was put off, and returns the next completion if there is one.
    pub fn poll(&mut self) -> Option<Completion> {
        self.ring_unless(false);
        if self.queues.done.is_empty() {
            self.fabric.poll(&mut self.queues);
            self.queues.retire_sends();
        }
        self.queues.done.pop_front().inspect(|done| self.receives -= usize::from(done.is_receive))
    }

    #[inline]
    fn check_send(&self, to: Destination, len: usize, most: usize) -> Result<(), Fault> {
        let most = most.min(self.max_payload_to(to).ok_or(Fault::ForeignDestination)?);
        match self.send_room() {
            _ if len > most => Err(Fault::Oversized { most }),
            0 => Err(Fault::Full),
            _ => Ok(()),
        }
    }

    #[inline]
    fn check_buffers(&self, buffers: &Buffers, len: usize) -> Result<(), Fault> {
        let prefix = self.queues.prefix;
        if buffers.len() > MAX_PARTS {
            Err(Fault::TooManyParts)
        } else if buffers.first().map_or(0, |first| first.len()) < prefix
            || buffers.total() < prefix + len
        {
            Err(Fault::TooShort)
        } else {
            Ok(())
        }
    }

    #[inline]
    fn ring_unless(&mut self, more_follows: bool) {
        let Queues { sends, receives, sends_posted, receives_posted, .. } = &self.queues;
        if !more_follows && (*sends_posted < sends.len() || *receives_posted < receives.len()) {
            self.fabric.ring_doorbell(&mut self.queues);
            self.queues.retire_sends();
        }
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").field("fabric", &self.facts.kind).finish_non_exhaustive()
    }
}

/// It takes the port that a lone core would, with the CPUs that this thread has.
fn open_fabric(config: &Config, options: &Options, counters: &Counters) -> Result<Box<dyn Raw>> {
    let (config, settings) = (config.clone().cores(1), config.parse()?);
    let survey = Survey::of_this_host(&settings)?;
    survey.check_devices(
        &settings,
        crate::sys::interfaces::interfaces().into_iter().map(|interface| interface.name),
    )?;
    let demand = survey.demand(&config);
    let place =
        place(&survey.machine, &[&demand], 0, shared_subnet([("", &demand)]).as_deref()).pop();
    let port = place.as_ref().and_then(|place| place.port.as_ref());
    let wishes = OpenParameters {
        port: port
            .map(|port| (port.device.as_str(), port.number))
            .ok_or_else(|| survey.why_no_port()),
        devices: &settings.devices,
        steering: &settings.steering,
        max_datagram: config.mtu.0.unwrap_or(usize::MAX),
        node: None,
        is_one_stack: false,
        wants_xdp: settings.fabrics.asks_for(FabricKind::Xdp.name()),
        cores: 1,
        job_id: u32::from_ne_bytes(crate::sys::random()?),
        cpus: &survey.cpus.as_slice().into(),
        counters,
    };
    let bind = match options.bind {
        Some(SocketAddr::V6(_)) => {
            return Err(Error::InvalidArgument { reason: "only an IPv4 address can be bound" });
        }
        Some(SocketAddr::V4(address)) => Some(address),
        None => None,
    };
    let allows = |kind: FabricKind| settings.fabrics.allows(&[kind.name()]);
    let opened = match &wishes.port {
        #[cfg(feature = "verbs")]
        Ok(port) if !(allows(FabricKind::Udp) && (wishes.wants_xdp || bind.is_some())) => {
            driver::verbs::raw::open(*port, &wishes, |registrar| {
                crate::memory::registration::cache_for(&config, registrar, counters)
            })
        }
        _ if allows(FabricKind::Udp) => driver::udp::raw::open(bind, &wishes),
        Err(reason) if allows(FabricKind::Verbs) => Err(format!("cannot use verbs: {reason}")),
        _ => {
            return Err(Error::setting(
                FABRIC,
                "must allow verbs, udp or xdp for a datagram endpoint",
            ));
        }
    };
    opened.map_err(Error::setup)
}
