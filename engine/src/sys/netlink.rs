//! Asking the kernel about one interface, route or neighbour. Each call blocks.

use std::io;
use std::net::Ipv4Addr;

use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};

/// A message's header: length, type, flags, number and port.
const HEADER: usize = 16;
const IPV4: u8 = libc::AF_INET as u8;
const IFLA_XDP_PROG_ID: u16 = 4;
const IFLA_XDP_DRV_PROG_ID: u16 = 5;

pub(crate) type Mac = [u8; 6];

/// A list of attributes, each a length, a type and padded bytes.
#[derive(Clone, Copy)]
struct Attributes<'a>(&'a [u8]);

impl<'a> Attributes<'a> {
    fn get(self, wanted: u16) -> Option<&'a [u8]> {
        let mut rest = self.0;
        loop {
            let &[a, b, c, d] = rest.first_chunk()?;
            let len = usize::from(u16::from_ne_bytes([a, b]));
            let bytes = rest.get(4..len)?;
            if u16::from_ne_bytes([c, d]) & libc::NLA_TYPE_MASK as u16 == wanted {
                return Some(bytes);
            }
            rest = rest.get(len.next_multiple_of(4)..)?;
        }
    }

    fn fixed<const N: usize>(self, wanted: u16) -> Option<[u8; N]> {
        self.get(wanted)?.try_into().ok()
    }

    fn number(self, wanted: u16) -> Option<u32> {
        self.fixed(wanted).map(u32::from_ne_bytes)
    }

    fn within(self, wanted: u16) -> Attributes<'a> {
        Attributes(self.get(wanted).unwrap_or_default())
    }
}

/// Sends a request with one attribute. The answer starts with a struct like `fixed`, and `read` is
/// given that and the attributes after it.
fn ask<T>(
    kind: u16,
    fixed: &[u8],
    (name, value): (u16, &[u8]),
    read: impl FnOnce(&[u8], Attributes<'_>) -> Option<T>,
) -> io::Result<T> {
    let attribute = [&(4 + value.len() as u16).to_ne_bytes(), &name.to_ne_bytes(), value].concat();
    let body = request(None, kind, &[fixed, &attribute].concat())?;
    let parts = body.split_at_checked(fixed.len());
    parts
        .and_then(|(fixed, rest)| read(fixed, Attributes(rest)))
        .ok_or_else(|| io::ErrorKind::NotFound.into())
}

/// Sends one message, and returns the body of the answer. Without a `protocol`, it is routing's.
pub(super) fn request(protocol: Option<Protocol>, kind: u16, body: &[u8]) -> io::Result<Vec<u8>> {
    super::stdio::reserve();
    let socket =
        net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?;
    let len = HEADER + body.len().next_multiple_of(4);
    let mut message = [
        &(len as u32).to_ne_bytes()[..],
        &kind.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        body,
    ]
    .concat();
    message.resize(len, 0);
    net::send(&socket, &message, SendFlags::empty())?;
    // The kernel has answered by the time that the request has been sent.
    let mut answer = vec![0; 32 << 10];
    let len = net::recv(&socket, &mut answer[..], RecvFlags::DONTWAIT)?.0;
    let (header, body) =
        answer[..len].split_at_checked(HEADER).ok_or(io::ErrorKind::InvalidData)?;
    match body.first_chunk().filter(|_| header[4..6] == (libc::NLMSG_ERROR as u16).to_ne_bytes()) {
        Some(code) => Err(io::Error::from_raw_os_error(-i32::from_ne_bytes(*code))),
        None => Ok(body.to_vec()),
    }
}

/// An Ethernet interface.
#[derive(Clone)]
pub(crate) struct Link {
    pub index: u32,
    pub mac: Mac,
    pub mtu: usize,
    pub queues: u32,
    pub is_running: bool,
    /// Such as `veth`. Empty for a card.
    pub kind: String,
    /// The id of the XDP program that is attached.
    pub program: Option<u32>,
    /// Whether that runs in the driver.
    pub is_native: bool,
}

pub(crate) fn link(name: &str) -> io::Result<Link> {
    let name = [name.as_bytes(), &[0]].concat();
    ask(libc::RTM_GETLINK, &[0; 16], (libc::IFLA_IFNAME, &name), |fixed, all| {
        (fixed[2..4] == libc::ARPHRD_ETHER.to_ne_bytes()).then_some(())?;
        Some(Link {
            index: u32::from_ne_bytes(*fixed[4..].first_chunk()?),
            mac: all.fixed(libc::IFLA_ADDRESS)?,
            mtu: all.number(libc::IFLA_MTU)? as usize,
            queues: all.number(libc::IFLA_NUM_RX_QUEUES).unwrap_or(1),
            is_running: u32::from_ne_bytes(*fixed[8..].first_chunk()?) & libc::IFF_RUNNING as u32
                != 0,
            kind: String::from_utf8_lossy(
                all.within(libc::IFLA_LINKINFO).get(libc::IFLA_INFO_KIND).unwrap_or_default(),
            )
            .trim_end_matches('\0')
            .into(),
            program: all.within(libc::IFLA_XDP).number(IFLA_XDP_PROG_ID),
            is_native: all.within(libc::IFLA_XDP).get(IFLA_XDP_DRV_PROG_ID).is_some(),
        })
    })
}

/// Whether an interface is up and has a carrier. Linux marks it as running up to a second later.
pub(crate) fn has_carrier(name: &str) -> io::Result<bool> {
    const READY: u32 = (libc::IFF_UP | libc::IFF_LOWER_UP) as u32;
    let name = [name.as_bytes(), &[0]].concat();
    ask(libc::RTM_GETLINK, &[0; 16], (libc::IFLA_IFNAME, &name), |fixed, _| {
        let flags = u32::from_ne_bytes(*fixed[8..].first_chunk()?);
        Some(flags & (READY | libc::IFF_DORMANT as u32) == READY)
    })
}

/// The address to send from and the next hop, if the route to `to` leaves by this interface.
pub(crate) fn route(index: u32, to: Ipv4Addr) -> io::Result<(Ipv4Addr, Ipv4Addr)> {
    let fixed = [IPV4, 32, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    ask(libc::RTM_GETROUTE, &fixed, (libc::RTA_DST, &to.octets()), |fixed, all| {
        (fixed[7] == libc::RTN_UNICAST && all.number(libc::RTA_OIF)? == index).then_some(())?;
        let address = |name| all.fixed::<4>(name).map(Ipv4Addr::from);
        Some((address(libc::RTA_PREFSRC)?, address(libc::RTA_GATEWAY).unwrap_or(to)))
    })
}

/// The kernel gives an address only while it takes the entry for valid.
pub(crate) fn neighbour(index: u32, hop: Ipv4Addr) -> io::Result<Mac> {
    let fixed = [[IPV4, 0, 0, 0], index.to_ne_bytes(), [0; 4]].concat();
    ask(libc::RTM_GETNEIGH, &fixed, (libc::NDA_DST, &hop.octets()), |_, all| {
        all.fixed(libc::NDA_LLADDR)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_attributes() {
        let sample =
            [[12, 1], [8, 2], [7, 7]].map(|words| words.map(u16::to_ne_bytes).concat()).concat();
        crate::tests::fuzz::fuzz(&[sample], 1.0, |bytes| {
            Attributes(bytes).within(1).number(2).is_some()
        });
    }
}
