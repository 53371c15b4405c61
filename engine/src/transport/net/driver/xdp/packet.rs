//! Ethernet, IPv4 and UDP headers: writing them from a template, and checking them.
//!
//! ```text
//! 0    6      12     14   16    20      22    23      24    26     30   34     36     38    40    42
//! | to | from | type | 45 | len | flags | TTL | proto | sum | from | to | port | port | len | sum |
//! ```

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};

use crate::sys::netlink::Mac;

pub(crate) const HEADERS: usize = 42;
pub(super) const IP: usize = 14;
const UDP: usize = 34;
/// The type, and IPv4 without options.
const PLAIN_IPV4: [u8; 3] = [0x08, 0x00, 0x45];
const PROTOCOL: u8 = 17;

/// The ones' complement sum of 16-bit words, as RFC 1071 has it. Any byte order gives the same
/// bytes.
#[inline]
fn sum(parts: [&[u8]; 3]) -> u16 {
    let mut total = 0_u64;
    for part in parts {
        let (words, rest) = part.as_chunks::<4>();
        let mut last = [0; 4];
        last.iter_mut().zip(rest).for_each(|(to, from)| *to = *from);
        total += words.iter().map(|word| u64::from(u32::from_ne_bytes(*word))).sum::<u64>();
        total += u64::from(u32::from_ne_bytes(last));
    }
    (0..4).fold(total, |total, _| (total & 0xffff) + (total >> 16)) as u16
}

/// The sum of the pseudo-header, and of `datagram`.
#[inline]
fn udp_sum(packet: &[u8], datagram: &[u8]) -> u16 {
    sum([&packet[26..UDP], &[0, PROTOCOL, packet[38], packet[39]], datagram])
}

/// The headers for one destination, without lengths and checksums.
#[derive(Clone, Copy)]
pub(super) struct Template([u8; HEADERS]);

impl Template {
    pub fn new(from: (Mac, SocketAddrV4), to: (Mac, SocketAddrV4), traffic_class: u8) -> Template {
        const NEVER_CUT: u8 = 0x40;
        const HOPS: u8 = 64;
        let parts: [&[u8]; 8] = [
            &to.0,
            &from.0,
            &PLAIN_IPV4,
            &[traffic_class, 0, 0, 0, 0, NEVER_CUT, 0, HOPS, PROTOCOL, 0, 0],
            &from.1.ip().octets(),
            &to.1.ip().octets(),
            &from.1.port().to_be_bytes(),
            &to.1.port().to_be_bytes(),
        ];
        let mut headers = [0; HEADERS];
        headers.iter_mut().zip(parts.into_iter().flatten()).for_each(|(to, from)| *to = *from);
        Template(headers)
    }

    /// All but UDP's checksum, for a packet of `len` bytes.
    #[inline]
    fn with_len(&self, len: usize) -> [u8; HEADERS] {
        let mut headers = self.0;
        headers[16..18].copy_from_slice(&((len - IP) as u16).to_be_bytes());
        headers[38..40].copy_from_slice(&((len - UDP) as u16).to_be_bytes());
        let ip = !sum([&headers[IP..UDP], &[], &[]]);
        headers[24..26].copy_from_slice(&ip.to_ne_bytes());
        headers
    }

    /// Writes the headers of a packet whose payload is in place.
    #[inline]
    pub fn finish(&self, packet: &mut [u8]) {
        let headers = self.with_len(packet.len());
        packet[..HEADERS].copy_from_slice(&headers);
        let udp = !udp_sum(packet, &packet[UDP..]);
        // Zero would say that there is none.
        packet[40..42].copy_from_slice(&if udp == 0 { u16::MAX } else { udp }.to_ne_bytes());
    }
}

/// Stands in for the headers that the kernel has taken off a payload of `len` bytes. It has no
/// Ethernet addresses and no UDP checksum, and is all zeroes for IPv6.
pub(crate) fn headers_of(from: Option<SocketAddr>, to: SocketAddr, len: usize) -> [u8; HEADERS] {
    let (Some(SocketAddr::V4(from)), SocketAddr::V4(to)) = (from, to) else { return [0; HEADERS] };
    Template::new(([0; 6], from), ([0; 6], to), 0).with_len(HEADERS + len)
}

/// The payload and its sender, if the packet is whole and sound. A virtual link passes on what its
/// kernel left for a card to finish, so with `is_virtual` the sum of the pseudo-header will do.
#[inline]
pub(super) fn parse(packet: &[u8], is_virtual: bool) -> Option<(&[u8], SocketAddrV4)> {
    let headers = packet.first_chunk::<HEADERS>()?;
    let field = |at: usize| u16::from_be_bytes([headers[at], headers[at + 1]]);
    // Ethernet pads short frames.
    let datagram = packet.get(UDP..IP + usize::from(field(16)))?.get(..usize::from(field(38)))?;
    let is_plain =
        headers[12..15] == PLAIN_IPV4 && field(20) & 0x3fff == 0 && headers[23] == PROTOCOL;
    let is_sound = sum([&headers[IP..UDP], &[], &[]]) == u16::MAX
        && (field(40) == 0
            || (is_virtual && udp_sum(headers, &[]).to_ne_bytes() == headers[40..])
            || udp_sum(headers, datagram) == u16::MAX);
    let from = SocketAddrV4::new(
        Ipv4Addr::new(headers[26], headers[27], headers[28], headers[29]),
        field(UDP),
    );
    datagram.get(HEADERS - UDP..).filter(|_| is_plain && is_sound).map(|payload| (payload, from))
}

#[cfg(test)]
mod tests {
    use super::*;

    const FROM: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(10, 1, 0, 1), 7000);

    fn packet(payload: &[u8]) -> Vec<u8> {
        let mut packet = [&[0xaa; HEADERS], payload].concat();
        Template::new(([1; 6], FROM), ([2; 6], "10.1.0.2:9".parse().unwrap()), 0)
            .finish(&mut packet);
        packet
    }

    /// Word by word, as the RFC describes it.
    fn plain_sum(bytes: &[u8]) -> u32 {
        let words = bytes
            .chunks(2)
            .map(|pair| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0)));
        words.fold(0, |total, word| (total + word) % 0x10000 + (total + word) / 0x10000)
    }

    #[test]
    fn packets_of_any_length_have_right_sums_and_read_back_with_padding() {
        let mut random = fastrand::Rng::with_seed(1);
        for len in (0..70).chain([1471, 1472, 3798]) {
            let payload: Vec<_> = (0..len).map(|_| random.u8(..)).collect();
            let mut packet = packet(&payload);
            let covered = [&packet[26..34], &[0, 17], &packet[38..40], &packet[34..]].concat();
            assert_eq!([plain_sum(&packet[14..34]), plain_sum(&covered)], [0xffff; 2]);
            packet.resize(packet.len().max(60), 9);
            assert_eq!(parse(&packet, false), Some((&payload[..], FROM)));
        }
    }

    #[test]
    fn any_flipped_bit_or_missing_byte_is_refused() {
        let whole = packet(b"some payload!");
        for bit in 8 * 12..8 * whole.len() {
            let mut packet = whole.clone();
            packet[bit / 8] ^= 1 << (bit % 8);
            assert!(parse(&packet, true).is_none(), "bit {bit}");
            assert!(parse(&whole[..bit / 8], true).is_none());
        }
    }

    #[test]
    fn an_unfinished_sum_passes_only_on_a_virtual_link() {
        let mut packet = packet(b"payload");
        let unfinished = udp_sum(&packet, &[]);
        packet[40..42].copy_from_slice(&unfinished.to_ne_bytes());
        assert!(parse(&packet, true).is_some() && parse(&packet, false).is_none());
    }

    #[test]
    fn fuzz_packets() {
        let samples = [packet(b""), packet(b"some payload!")];
        crate::tests::fuzz::fuzz(&samples, 1.0, |packet| parse(packet, true).is_some());
    }
}
