//! The address of a core outside any job in 64 bytes, which is as much as some MPIs exchange.
//!
//! It has just enough to choose a fabric and send a hello. The handshake then brings the rest.
//!
//! ```text
//! 0         1        17      23     25      26
//! | version | secret | stack | user | flags | length | verbs | length | UDP | zeroes
//! ```

use super::address::{SpareAddress, TransportAddress, WorkerAddress};
use super::net::driver::{self, udp};
use crate::names::FabricKind;
use crate::sys;
use crate::wire::VERSION;
use crate::wire::datagram::MIN_DATAGRAM;
use crate::wire::key::Key;

pub(crate) const SHORT_ADDRESS: usize = 64;
/// In the first byte. A full address never has it.
const MARK: u8 = 0x80;
/// A flag. The two bits above it are the rail of a UDP spare, whose port then comes before UDP's part.
const HAS_SHM: u8 = 1;

/// What a core's secret decides, so that no address need say it.
pub(crate) struct Derived {
    pub socket: String,
    pub job_id: u32,
}

impl Derived {
    pub fn of(secret: &[u8; 16]) -> Derived {
        let key = Key::new(secret);
        let socket = format!(
            "spinwire-{:032x}",
            u128::from_le_bytes(key.digest(b"socket").as_chunks().0[0])
        );
        Derived { socket, job_id: u32::from_le_bytes(key.digest(b"job").as_chunks().0[0]) }
    }
}

/// Hashes of this network namespace, and of this user in it.
fn place() -> [u8; 8] {
    let hash = |name: String| Key::new(name.as_bytes()).digest(b"place");
    let ([a, b, c, d, e, f, ..], [g, h, ..]) =
        (hash(sys::network_stack()), hash(sys::shm_domain()));
    [a, b, c, d, e, f, g, h]
}

/// The version of the wire protocol, if it is a short address.
pub(super) fn version(address: &[u8]) -> Option<u16> {
    address
        .first()
        .filter(|&first| first & MARK != 0 && address.len() == SHORT_ADDRESS)
        .map(|first| (first & !MARK).into())
}

pub(super) fn shorten(secret: &[u8; 16], worker: &WorkerAddress) -> [u8; SHORT_ADDRESS] {
    let on = |fabric| worker.on(fabric).as_ref().ok();
    let verbs =
        on(FabricKind::Verbs).and_then(|it| driver::shorten_verbs(&it.bytes)).unwrap_or_default();
    let spares = on(FabricKind::Verbs).map_or(&[][..], |it| &it.spares);
    let spare = (1..)
        .zip(spares)
        .find_map(|(rail, it)| Some((rail, it.is_udp.then(|| udp::port_of(&it.bytes))??)));
    let flags = u8::from(on(FabricKind::Shm).is_some()) | spare.map_or(0, |(rail, _)| rail << 1);
    let mut bytes =
        [&[VERSION as u8 | MARK][..], secret, &place(), &[flags, verbs.len() as u8], &verbs]
            .concat();
    bytes.extend(spare.into_iter().flat_map(|(_, port)| port.to_le_bytes()));
    let room = SHORT_ADDRESS - 1 - bytes.len();
    let udp = on(FabricKind::Udp).and_then(|it| udp::shorten(&it.bytes, room)).unwrap_or_default();
    bytes.push(udp.len() as u8);
    bytes.extend(udp);
    std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0))
}

/// The secret, and the worker address as far as it is known. Its first window is taken to be that of `own`.
pub(super) fn expand(short: &[u8], own: &WorkerAddress) -> Option<([u8; 16], WorkerAddress)> {
    fn part(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
        bytes.split_first().and_then(|(&len, rest)| rest.split_at_checked(len.into()))
    }
    let (secret, rest) = short.get(1..)?.split_first_chunk()?;
    let (theirs, rest) = rest.split_first_chunk::<8>()?;
    let (&flags, rest) = rest.split_first()?;
    let (verbs, rest) = part(rest)?;
    let rail = usize::from(flags >> 1 & 3);
    let (spare_port, rest) = rest.split_at_checked(if rail > 0 { 2 } else { 0 })?;
    let (udp, _) = part(rest)?;

    let (Derived { socket, job_id }, here) = (Derived::of(secret), place());
    let is_here = theirs[..6] == here[..6];
    let stack = if is_here { sys::network_stack() } else { format!("{theirs:02x?}") };
    let domain = if *theirs == here { sys::shm_domain() } else { format!("{theirs:02x?}") };
    let on_udp = |port| {
        udp::expand(udp, &stack, port).map(|(reach, bytes)| TransportAddress::new(reach, bytes))
    };
    let mut on_verbs = driver::expand_verbs(verbs, job_id)
        .map(|(reach, bytes)| TransportAddress::new(reach, bytes));
    if let (Some(address), Ok(port)) = (&mut on_verbs, spare_port.try_into())
        && let Some(TransportAddress { reach, bytes, .. }) = on_udp(Some(u16::from_le_bytes(port)))
    {
        // A rail before it has no address yet, and so no path.
        let max_datagram = u16::MAX;
        let unknown = SpareAddress {
            is_udp: false,
            max_datagram: MIN_DATAGRAM as u16,
            reach: [].into(),
            bytes: [].into(),
        };
        let known = SpareAddress { is_udp: true, max_datagram, reach, bytes };
        address.spares = std::iter::repeat_n(unknown, rail - 1).chain([known]).collect();
    }
    let on_shm =
        (flags & HAS_SHM != 0).then(|| TransportAddress::new(vec![domain], socket.into_bytes()));
    let worker = WorkerAddress {
        host: if is_here { own.host.clone() } else { "a host that has not answered".into() },
        is_oversubscribed: false,
        first_window: own.first_window,
        transport_addresses: [on_shm, on_verbs, on_udp(None)]
            .map(|it| it.ok_or_else(|| "it is not open".into())),
    };
    Some((*secret, worker))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Config, lowlevel};

    #[test]
    fn fuzz_short_addresses() {
        let core = lowlevel::open(Config::default()).unwrap();
        let own = WorkerAddress {
            host: "host".into(),
            is_oversubscribed: false,
            first_window: 0,
            transport_addresses: FabricKind::ALL.map(|_| Err("none".into())),
        };
        let samples = [lowlevel::short_address(&core).unwrap().to_vec()];
        crate::tests::fuzz::fuzz(&samples, 0.1, |bytes| expand(bytes, &own).is_some());
    }
}
