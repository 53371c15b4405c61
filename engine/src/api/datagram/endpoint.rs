//! The endpoint: checking what the program asks for, and queueing it for the driver.

use std::collections::HashMap;
use std::fmt;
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
    Address, Buffers, Completion, Destination, Facts, Fault, MAX_INJECT, MAX_PARTS, Raw, Refused,
    Report, Requests,
};
use crate::transport::net::driver::{self, OpenParameters};

/// A queue of sends and one of receives, each of 256.
pub struct Endpoint {
    // The driver comes first, so that it lets go of the buffers before they are dropped.
    driver: Box<dyn Raw>,
    requests: Requests,
    facts: Facts,
    table: HashMap<Address, Destination>,
    /// The longest payload, by destination.
    limits: Vec<usize>,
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
        let driver = open_driver(config, &options, &counters)?;
        let facts = driver.facts();
        Ok(Endpoint {
            driver,
            requests: Requests::new(if options.has_prefix { facts.header } else { 0 }),
            facts,
            table: HashMap::new(),
            limits: Vec::new(),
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
        self.requests.prefix
    }

    /// The longest payload that this end carries. The way to a destination may take less.
    pub fn max_payload(&self) -> usize {
        self.facts.max_payload
    }

    /// The longest payload for a destination. `None` if that is another endpoint's.
    #[inline]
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
        let (limit, origins) = self.driver.insert(&address.0).map_err(unreachable)?;
        let destination = Destination { index: self.limits.len() as u32, endpoint: self.number };
        self.limits.push(limit);
        self.requests.add_sources(origins, destination);
        self.table.insert(address.clone(), destination);
        Ok(destination)
    }

    /// A buffer of `len` zeroes, prefix included, of the kind that this fabric is fastest with.
    ///
    /// On XDP, up to 512 of them are frames, which alone need no copy. A receive hands such a one
    /// back at another address, and what follows the payload is then left from earlier packets.
    pub fn alloc(&mut self, len: usize) -> Result<Buffer> {
        self.driver.alloc(len, self.requests.prefix).map_or_else(|| Buffer::zeroed(len), Ok)
    }

    /// How many more sends and injects fit. A send holds its place until it has been polled, or has
    /// left if it gives no completion.
    #[inline]
    pub fn send_room(&self) -> usize {
        self.requests.sends.room()
    }

    /// How many more receives fit. One holds its place until it has been polled.
    #[inline]
    pub fn receive_room(&self) -> usize {
        self.requests.receives.room()
    }

    /// Sends the first `len` bytes of the buffers, after any prefix.
    #[inline]
    pub fn send(
        &mut self,
        to: Destination,
        buffers: impl Into<Buffers>,
        len: usize,
        work: impl Into<Work>,
    ) -> Result<(), Refused> {
        let (buffers, work) = (buffers.into(), work.into());
        let checked =
            self.check_send(to, len, usize::MAX).and_then(|()| self.check_buffers(&buffers, len));
        if let Err(fault) = checked {
            return Err(Refused { fault, buffers });
        }
        let is_reported = work.is_reported.unwrap_or(!self.is_quiet);
        let report = if is_reported { Report::Always } else { Report::OnFailure };
        let (slot, send) = self.requests.sends.start(buffers, work.context);
        (send.peer, send.len, send.report) = (Some(to), len, report);
        if !send.is_short()
            && let Err(fault) = self.driver.admit(slot, &mut send.buffers, false)
        {
            return Err(Refused { fault, buffers: self.requests.sends.withdraw() });
        }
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
        let prefix = self.requests.prefix;
        let len = bytes.len().checked_sub(prefix).ok_or(Fault::TooShort)?;
        self.check_send(to, len, MAX_INJECT)?;
        self.check_driver()?;
        let mut buffers = self.requests.inject_buffers.pop().ok_or(Fault::Full)?;
        buffers[0][prefix..bytes.len()].copy_from_slice(&bytes[prefix..]);
        let (_, send) = self.requests.sends.start(buffers, 0);
        (send.peer, send.len, send.report) = (Some(to), len, Report::Never);
        self.ring_unless(work.into().more_follows);
        Ok(())
    }

    /// Posts buffers for one datagram from anyone. Receives are used in the order they were posted,
    /// and a datagram that finds none may be lost.
    #[inline]
    pub fn receive(
        &mut self,
        buffers: impl Into<Buffers>,
        work: impl Into<Work>,
    ) -> Result<(), Refused> {
        let (buffers, work) = (buffers.into(), work.into());
        let checked = if self.receive_room() == 0 {
            Err(Fault::Full)
        } else {
            self.check_buffers(&buffers, 0)
        };
        if let Err(fault) = checked {
            return Err(Refused { fault, buffers });
        }
        let (slot, receive) = self.requests.receives.start(buffers, work.context);
        if let Err(fault) = self.driver.admit(slot, &mut receive.buffers, true) {
            return Err(Refused { fault, buffers: self.requests.receives.withdraw() });
        }
        self.ring_unless(work.more_follows);
        Ok(())
    }

    /// Rings any doorbell that was put off, and returns the next completion if there is one.
    #[inline]
    pub fn poll(&mut self) -> Option<Completion> {
        self.ring_unless(false);
        if !self.requests.has_completions() {
            self.driver.poll(&mut self.requests);
        }
        self.requests.next_completion()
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
        let prefix = self.requests.prefix;
        if buffers.len() > MAX_PARTS {
            Err(Fault::TooManyParts)
        } else if buffers.first().map_or(0, |first| first.len()) < prefix
            || buffers.total() < prefix + len
        {
            Err(Fault::TooShort)
        } else {
            self.check_driver()
        }
    }

    #[inline]
    fn check_driver(&self) -> Result<(), Fault> {
        if self.requests.is_broken { Err(Fault::Broken) } else { Ok(()) }
    }

    #[inline]
    fn ring_unless(&mut self, more_follows: bool) {
        let Requests { sends, receives, .. } = &self.requests;
        if !more_follows && (sends.has_unposted() || receives.has_unposted()) {
            self.driver.ring_doorbell(&mut self.requests);
        }
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").field("fabric", &self.facts.kind).finish_non_exhaustive()
    }
}

/// It takes the port that a lone core would, with the CPUs that this thread has.
fn open_driver(config: &Config, options: &Options, counters: &Counters) -> Result<Box<dyn Raw>> {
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
    let parameters = OpenParameters {
        rc_queue_pairs: 0,
        role: driver::Role::PLAIN,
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
    let bind = options.bind;
    let allows = |kind: FabricKind| settings.fabrics.allows(&[kind.name()]);
    let opened = match &parameters.port {
        #[cfg(feature = "verbs")]
        Ok(port) if !(allows(FabricKind::Udp) && (parameters.wants_xdp || bind.is_some())) => {
            driver::verbs::raw::open(*port, &parameters, &config)
        }
        _ if allows(FabricKind::Udp) => {
            crate::sys::sandbox::require(crate::sys::sandbox::Need::Udp)?;
            driver::udp::raw::open(bind, &parameters)
        }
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
