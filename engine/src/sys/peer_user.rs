//! Which user is at the other end of a connection within this host.
//!
//! TCP has no `SO_PEERCRED`, so the peer's socket is looked up by its addresses: through
//! `sock_diag`, or in `/proc` where the kernel or a sandbox does not offer that.

use std::fs::read_to_string;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, SocketAddrAny};

/// From `linux/sock_diag.h` and `net/tcp_states.h`.
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const TCP_ESTABLISHED: u8 = 1;
/// Where `struct inet_diag_msg` has these fields.
const DIAG_STATE: usize = 1;
const DIAG_UID: usize = 64;
const DIAG_INODE: usize = 68;
/// The default of `kernel.overflowuid`.
const NOBODY: u32 = 65534;

/// A TCP socket, by its own address and its peer's.
#[derive(Clone, Copy)]
struct Ends {
    local: SocketAddr,
    remote: SocketAddr,
}

/// What the kernel says of a TCP socket.
struct Entry {
    state: u8,
    uid: u32,
    inode: u64,
}

impl Entry {
    /// A socket that is closed or not yet accepted has no inode, and may show as root's.
    fn owner(&self) -> Option<u32> {
        (self.state == TCP_ESTABLISHED && self.inode != 0).then_some(self.uid)
    }
}

/// Whether the other end is this user's. A TCP peer must have accepted, and not have closed.
pub(crate) fn is_same_user(socket: &OwnedFd) -> io::Result<bool> {
    let user = match net::sockopt::socket_domain(socket)? {
        AddressFamily::UNIX => super::unix::peer(socket)?.uid,
        _ => {
            let peer = Ends::of_peer(socket)?;
            let entry = peer.ask_sock_diag().or_else(|_| peer.search_proc())?;
            entry.owner().ok_or(io::ErrorKind::NotConnected)?
        }
    };
    if user != rustix::process::geteuid().as_raw() {
        Ok(false)
    } else if stands_for_unmapped_users(user) {
        Err(io::Error::other("in this user namespace, other users have this user's id"))
    } else {
        Ok(true)
    }
}

/// In a user namespace, all users without a mapping show as the overflow id.
fn stands_for_unmapped_users(user: u32) -> bool {
    super::stdio::reserve();
    let overflow = read_to_string("/proc/sys/kernel/overflowuid").ok();
    let maps_all = |map: String| map.split_whitespace().nth(2) == Some(&u32::MAX.to_string());
    user == overflow.and_then(|id| id.trim().parse().ok()).unwrap_or(NOBODY)
        && !read_to_string("/proc/self/uid_map").is_ok_and(maps_all)
}

impl Ends {
    fn of_peer(socket: &OwnedFd) -> io::Result<Ends> {
        let canonical = |address: SocketAddrAny| {
            SocketAddr::try_from(address).map(|it| (it.ip().to_canonical(), it.port()).into())
        };
        let local = canonical(net::getpeername(socket)?.ok_or(io::ErrorKind::NotConnected)?)?;
        Ok(Ends { local, remote: canonical(net::getsockname(socket)?)? })
    }

    fn ask_sock_diag(self) -> io::Result<Entry> {
        let padded = |address: SocketAddr| match address.ip() {
            IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
            IpAddr::V6(ip) => ip.octets(),
        };
        let family = if self.local.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
        let (any_state, any_interface, any_cookie) = ([0xff; 4], [0; 4], [0xff; 8]);
        let inet_diag_req_v2 = [
            &[family as u8, libc::IPPROTO_TCP as u8, 0, 0][..],
            &any_state,
            &self.local.port().to_be_bytes(),
            &self.remote.port().to_be_bytes(),
            &padded(self.local),
            &padded(self.remote),
            &any_interface,
            &any_cookie,
        ];
        let protocol = Some(net::netlink::SOCK_DIAG);
        let answer =
            super::netlink::request(protocol, SOCK_DIAG_BY_FAMILY, &inet_diag_req_v2.concat())?;
        let word = |at: usize| Some(u32::from_ne_bytes(*answer.get(at..)?.first_chunk()?));
        let (uid, inode) =
            word(DIAG_UID).zip(word(DIAG_INODE)).ok_or(io::ErrorKind::InvalidData)?;
        Ok(Entry { state: answer[DIAG_STATE], uid, inode: inode.into() })
    }

    fn search_proc(self) -> io::Result<Entry> {
        let read = |line: &str| {
            let fields: Vec<_> = line.split_whitespace().collect();
            let &[_, local, remote, state, _, _, _, uid, _, inode] = fields.first_chunk()?;
            (proc_address(local)? == self.local && proc_address(remote)? == self.remote)
                .then_some(())?;
            let state = u8::from_str_radix(state, 16).ok()?;
            Some(Entry { state, uid: uid.parse().ok()?, inode: inode.parse().ok()? })
        };
        let search = |name| {
            read_to_string(format!("/proc/thread-self/net/{name}")).ok()?.lines().find_map(read)
        };
        search("tcp")
            .or_else(|| search("tcp6"))
            .ok_or_else(|| io::Error::other("neither sock_diag nor /proc/net/tcp shows its socket"))
    }
}

/// Such as `0100007F:1F40`: the address as 32-bit words in the host's byte order, and the port.
fn proc_address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let word = |at| u32::from_str_radix(words.get(at..at + 8)?, 16).ok().map(u32::to_ne_bytes);
    let bytes = (0..words.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let v4 = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
    let ip = v4.or_else(|_| <[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok()?;
    Some((ip.to_canonical(), u16::from_str_radix(port, 16).ok()?).into())
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn both_lookups_find_the_owner_of_an_open_socket_and_none_of_a_closed_one() {
        let user = rustix::process::geteuid().as_raw();
        for (listen, call) in
            [("127.0.0.1", "127.0.0.1"), ("::1", "::1"), ("127.0.0.1", "::ffff:127.0.0.1")]
        {
            let listener = TcpListener::bind((listen, 0)).unwrap();
            let caller = TcpStream::connect((call, listener.local_addr().unwrap().port())).unwrap();
            let (caller, accepted) = (OwnedFd::from(caller), listener.accept().unwrap().0.into());
            assert!(is_same_user(&caller).unwrap() && is_same_user(&accepted).unwrap());
            let peer = Ends::of_peer(&accepted).unwrap();
            let owners = || [peer.ask_sock_diag(), peer.search_proc()].map(|it| it.ok()?.owner());
            assert_eq!(owners(), [Some(user); 2], "{call}");
            // A child that another test is starting may hold a copy.
            net::shutdown(&caller, net::Shutdown::Both).unwrap();
            drop(caller);
            assert_eq!(owners(), [None; 2], "{call}");
            assert!(is_same_user(&accepted).is_err());
        }
    }
}
