//! A raw endpoint on a UDP socket, with or without AF_XDP beside it.

use std::io::{ErrorKind, IoSliceMut};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};

use arrayvec::ArrayVec;

use super::MAX_DATAGRAM;
use crate::counters::{Counter, Counters};
use crate::memory::Buffer;
use crate::names::FabricKind;
use crate::sys::interfaces::{Interface, interfaces, is_link_local, loopback};
use crate::sys::udp::{self, EVERYWHERE, Outgoing, Socket, route_to};
use crate::transport::net::driver::raw::{
    Facts, Fault, MAX_PARTS, Origin, Raw, RawAddress, Request, Requests, plain,
};
use crate::transport::net::driver::xdp::{self, Frames, HEADERS};
use crate::transport::net::driver::{BATCH, OpenParameters};

/// The most sends in one system call, whose pieces are listed on the stack.
const SENDS: usize = udp::MAX_PARTS / MAX_PARTS;

struct RawUdp {
    socket: Socket,
    xdp: Option<Frames>,
    own: SocketAddr,
    /// It is bound to one IPv6 address.
    is_ipv6_only: bool,
    max_payload: usize,
    destinations: Vec<SocketAddr>,
    counters: Counters,
}

/// Without an address it binds any port, on every address.
pub(crate) fn open(
    bind: Option<SocketAddr>,
    parameters: &OpenParameters<'_>,
) -> Result<Box<dyn Raw>, String> {
    let (all, place) = (interfaces(), bind.map_or((EVERYWHERE, 0).into(), plain));
    let ip = Some(place.ip()).filter(|ip| !ip.is_unspecified());
    let fits = |i: &&Interface| {
        ip.map_or(i.is_outward() && parameters.devices.allows(&[&i.name]), |ip| i.address == ip)
    };
    let failed = |error| {
        format!(
            "cannot open a UDP socket{}: {error}",
            bind.map_or(String::new(), |at| format!(" at {at}"))
        )
    };
    let on_port = |port| {
        let mut place = place;
        place.set_port(port);
        place
    };
    let bind_port =
        |port| Socket::plain(on_port(port), parameters.steering.traffic_class.unwrap_or(0));
    let socket = parameters
        .steering
        .ports
        .bind_for(parameters.wants_xdp, place.port(), bind_port)
        .map_err(failed)?;
    let port = socket.port().map_err(failed)?;
    let usable =
        Vec::from_iter(all.iter().filter(|i| socket.is_dual || i.address.is_ipv4()).cloned());
    let likeliest = usable.iter().filter(fits).min_by_key(|i| i.address.is_ipv6());
    let (mut own, mut xdp) = (on_port(port), None);
    if ip.is_none() {
        own = (likeliest.map_or(loopback(&usable), |i| i.address), port).into();
    }
    if parameters.wants_xdp {
        let chosen =
            xdp::choose(all.iter().filter(fits)).map_err(|why| format!("cannot use xdp: {why}"))?;
        own = (chosen.0.address, port).into();
        let bound = if let SocketAddr::V4(at) = place { *at.ip() } else { Ipv4Addr::UNSPECIFIED };
        xdp = Frames::open(chosen, SocketAddrV4::new(bound, port), parameters)?;
    }
    let max_payload =
        xdp.as_ref().map_or(MAX_DATAGRAM, Frames::max_payload).min(parameters.max_datagram);
    let (destinations, counters) = (Vec::new(), parameters.counters.clone());
    let is_ipv6_only = ip.is_some_and(|ip| ip.is_ipv6());
    Ok(Box::new(RawUdp { socket, xdp, own, is_ipv6_only, max_payload, destinations, counters }))
}

/// An endpoint cannot know its peer's name for their link, so it gives its address with no scope.
fn with_scope(to: SocketAddr) -> Result<SocketAddr, String> {
    match to {
        SocketAddr::V6(mut to) if is_link_local((*to.ip()).into()) && to.scope_id() == 0 => {
            let mut links = interfaces();
            links.retain(|link| link.is_up && is_link_local(link.address));
            let link = links.first().filter(|first| links.iter().all(|it| it.index == first.index));
            let problem =
                "a link-local address needs this host's interface, as in [fe80::1%eth0]:7777";
            to.set_scope_id(link.ok_or(problem)?.index);
            Ok(to.into())
        }
        _ => Ok(to),
    }
}

impl RawUdp {
    /// Sends up to `most` with one system call, and gives each a result. False if the socket has no
    /// room.
    fn send(&self, requests: &mut Requests, most: usize) -> bool {
        let unposted = requests.sends.posted..requests.sends.started;
        let messages = unposted.clone().take(most).map(|number| {
            let send = requests.sends.get(number);
            let parts = send.buffers.pieces(requests.prefix, send.len).map(|(_, piece)| piece);
            Outgoing { to: self.destinations[send.to()], parts, segment: None }
        });
        let sent = self
            .socket
            .send(messages)
            .inspect_err(|error| tracing::debug!("cannot send a datagram: {error}"));
        self.counters.bump(Counter::Doorbells);
        if sent.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            self.counters.bump(Counter::SendQueueFull);
            return false;
        }
        let (count, result) = sent.map_or((1, Err(Fault::Unsent)), |count| (count, Ok(())));
        self.counters.add(Counter::DatagramsSent, if result.is_ok() { count as u64 } else { 0 });
        unposted
            .take(count)
            .for_each(|number| requests.sends.get_mut(number).1.result = Some(result));
        requests.sends.posted += count;
        true
    }
}

/// Receives one datagram straight into the oldest receive. False if there is none of either.
fn receive(socket: &Socket, own: SocketAddr, requests: &mut Requests, counters: &Counters) -> bool {
    let Some((_, Request { buffers, .. })) = requests.receives.oldest() else { return false };
    let mut skip = requests.prefix;
    let mut parts: ArrayVec<_, MAX_PARTS> = buffers
        .iter_mut()
        .map(|buffer| IoSliceMut::new(&mut buffer[std::mem::take(&mut skip)..]))
        .collect();
    let Some((len, from)) = socket.receive_into(&mut parts) else { return false };
    drop(parts);
    let from = from.map(plain);
    if requests.prefix > 0 {
        buffers[0][..HEADERS].copy_from_slice(&xdp::headers_of(from, own, len));
    }
    counters.bump(Counter::DatagramsReceived);
    requests.end_receive_from(len, from);
    true
}

impl Raw for RawUdp {
    fn facts(&self) -> Facts {
        let (kind, header) =
            if self.xdp.is_some() { (FabricKind::Xdp, HEADERS) } else { (FabricKind::Udp, 0) };
        Facts { kind, address: self.own.into(), header, max_payload: self.max_payload }
    }

    fn insert(&mut self, place: &RawAddress) -> Result<(usize, Vec<Origin>), String> {
        let &RawAddress::Ip(to) = place else {
            return Err("it is on verbs, and this endpoint on UDP".into());
        };
        let has_family = if to.is_ipv6() { self.socket.is_dual } else { !self.is_ipv6_only };
        if to.port() == 0 || !has_family {
            return Err("it needs a port, and an address of this endpoint's family".into());
        }
        let to = with_scope(to)?;
        let (_, most) = route_to(to).map_err(|error| error.to_string())?;
        self.destinations.push(to);
        Ok((most.min(self.max_payload), vec![Origin::ip(to)]))
    }

    fn alloc(&mut self, len: usize, prefix: usize) -> Option<Buffer> {
        self.xdp.as_mut()?.alloc(len, prefix)
    }

    fn ring_doorbell(&mut self, requests: &mut Requests) {
        requests.receives.posted = requests.receives.started;
        while requests.sends.has_unposted() {
            let (_, send) = requests.sends.get_mut(requests.sends.posted);
            let to = self.destinations[send.to()];
            let had_room = match self.xdp.as_mut().map(|xdp| xdp.stage(to, send, requests.prefix)) {
                None => self.send(requests, SENDS),
                Some(None) => self.send(requests, 1),
                Some(Some(is_staged)) => {
                    requests.sends.posted += usize::from(is_staged);
                    is_staged
                }
            };
            if !had_room {
                break;
            }
        }
        self.xdp.iter_mut().for_each(Frames::ring_doorbell);
        requests.end_finished_sends();
    }

    fn poll(&mut self, requests: &mut Requests) {
        let RawUdp { socket, own, counters, .. } = self;
        // A second system call would mostly find nothing, and hold up the first datagram.
        let through =
            |requests: &mut Requests| usize::from(receive(socket, *own, requests, counters));
        match &mut self.xdp {
            Some(xdp) => xdp.poll(requests, BATCH, through),
            None => _ = through(requests),
        }
        requests.end_finished_sends();
    }
}
