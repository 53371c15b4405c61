//! A non-blocking UDP socket that sends and receives in batches, with segmentation offload.

use std::cell::Cell;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::ops::Range;
use std::os::fd::AsRawFd;

use arrayvec::ArrayVec;
use libc::c_int;
use rustix::net::sockopt::{self, Ipv4PathMtuDiscovery, Ipv6PathMtuDiscovery};
use rustix::net::{AddressFamily, SendFlags, SocketAddrAny, SocketFlags, SocketType};

use super::mapping::Mapping;

/// The most messages in one system call, and the most segments in one message on older kernels.
pub(crate) const MAX_MESSAGES: usize = 64;
/// The most parts of all the messages in one system call.
pub(crate) const MAX_PARTS: usize = 2 * MAX_MESSAGES;
/// Up to this length, joining a datagram's parts for `sendto` is quicker than listing them.
const JOINED: usize = 1024;
/// The kernel hands over up to 64 KiB of coalesced datagrams at once.
const SLOT: usize = 64 << 10;
const SLOTS: usize = 16;
/// Room for several full windows. The kernel lowers it to `net.core.rmem_max`.
pub(crate) const WANTED_BUFFER: usize = 4 << 20;
pub(crate) const EVERYWHERE: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);

/// One datagram, or with a `segment` size a GSO batch of them for the kernel to cut.
pub(crate) struct Outgoing<P> {
    pub to: SocketAddr,
    pub parts: P,
    pub segment: Option<u16>,
}

/// A control message with one integer, laid out as the `CMSG_` macros would.
#[repr(C)]
struct Control<T> {
    header: libc::cmsghdr,
    value: T,
}

pub(crate) struct Socket {
    socket: UdpSocket,
    /// It takes IPv6, and IPv4 in mapped form.
    pub is_dual: bool,
    pub can_segment: bool,
    /// Whether its error queue may have something. `None` if it keeps none.
    has_errors: Cell<Option<bool>>,
}

impl Socket {
    /// Readable when a datagram waits.
    pub fn arrivals(&self) -> std::os::fd::BorrowedFd<'_> {
        std::os::fd::AsFd::as_fd(&self.socket)
    }

    /// Binds a port, or with 0 a free one. `[::]` is every address, in both families.
    pub fn open(place: SocketAddr, traffic_class: u8) -> io::Result<Socket> {
        Socket::at(place, traffic_class, false)
    }

    /// For a program's own datagrams, which are to come one at a time.
    pub fn plain(place: SocketAddr, traffic_class: u8) -> io::Result<Socket> {
        let socket = Socket::open(place, traffic_class)?;
        socket.set_option(libc::SOL_UDP, libc::UDP_GRO, 0);
        Ok(socket)
    }

    /// The next datagram's whole length, and its sender.
    pub fn receive_into(
        &self,
        parts: &mut [IoSliceMut<'_>],
    ) -> Option<(usize, Option<SocketAddr>)> {
        let no_control = &mut rustix::net::RecvAncillaryBuffer::default();
        let received =
            rustix::net::recvmsg(&self.socket, parts, no_control, rustix::net::RecvFlags::TRUNC)
                .ok()?;
        Some((received.bytes, received.address.and_then(|from| from.try_into().ok())))
    }

    /// Replaces a socket on loopback by one on every address, with the same port.
    pub fn widen(&mut self) -> io::Result<()> {
        let (port, traffic_class) = (self.port()?, sockopt::ip_tos(&self.socket)?);
        sockopt::set_socket_reuseaddr(&self.socket, true)?;
        // The port may be another program's in IPv6.
        let wide = Socket::at((EVERYWHERE, port).into(), traffic_class, true)
            .or_else(|_| Socket::at((Ipv4Addr::UNSPECIFIED, port).into(), traffic_class, true));
        sockopt::set_socket_reuseaddr(&self.socket, false)?;
        wide.map(|wide| *self = wide)
    }

    fn at(mut address: SocketAddr, traffic_class: u8, replaces: bool) -> io::Result<Socket> {
        super::stdio::reserve();
        let make = |family| {
            rustix::net::socket_with(
                family,
                SocketType::DGRAM,
                SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
                None,
            )
        };
        let socket = match address.is_ipv6().then(|| make(AddressFamily::INET6)) {
            Some(Err(_)) if address.ip() == EVERYWHERE => {
                address.set_ip(Ipv4Addr::UNSPECIFIED.into());
                make(AddressFamily::INET)?
            }
            Some(socket) => socket?,
            None => make(AddressFamily::INET)?,
        };
        let is_dual = address.is_ipv6();
        // "Probe" forbids fragments, and leaves finding the path's size to the link.
        if is_dual {
            sockopt::set_ipv6_v6only(&socket, false)?;
            sockopt::set_ipv6_mtu_discover(&socket, Ipv6PathMtuDiscovery::PROBE)?;
            sockopt::set_ipv6_tclass(&socket, traffic_class.into())?;
        }
        sockopt::set_ip_mtu_discover(&socket, Ipv4PathMtuDiscovery::PROBE)?;
        sockopt::set_ip_tos(&socket, traffic_class)?;
        sockopt::set_socket_recv_buffer_size(&socket, WANTED_BUFFER)?;
        sockopt::set_socket_send_buffer_size(&socket, WANTED_BUFFER)?;
        sockopt::set_socket_reuseaddr(&socket, replaces)?;
        rustix::net::bind(&socket, &address)?;
        sockopt::set_socket_reuseaddr(&socket, false)?;
        let mut socket =
            Socket { socket: socket.into(), is_dual, can_segment: false, has_errors: None.into() };
        // Kernels before 5.0 lack one or both, and then work without.
        socket.can_segment = socket.set_option(libc::SOL_UDP, libc::UDP_SEGMENT, 0);
        socket.set_option(libc::SOL_UDP, libc::UDP_GRO, 1);
        Ok(socket)
    }

    /// The bytes that the kernel lets wait, as it counts them.
    pub fn receive_buffer(&self) -> io::Result<usize> {
        Ok(sockopt::socket_recv_buffer_size(&self.socket)?)
    }

    fn set_option(&self, level: c_int, name: c_int, value: c_int) -> bool {
        let (socket, len) = (self.socket.as_raw_fd(), size_of::<c_int>() as libc::socklen_t);
        // SAFETY: the pointer is to a live integer of the length that is given.
        unsafe { libc::setsockopt(socket, level, name, (&raw const value).cast(), len) == 0 }
    }

    /// Has the kernel keep what ICMP says about datagrams that were sent, for [`Socket::next_error`].
    pub fn report_errors(&self) {
        self.set_option(libc::SOL_IP, libc::IP_RECVERR, 1);
        self.set_option(libc::SOL_IPV6, libc::IPV6_RECVERR, 1);
        self.has_errors.set(Some(true));
    }

    #[inline]
    pub fn has_errors(&self) -> bool {
        self.has_errors.get() == Some(true)
    }

    /// Notes that a system call has failed, and tells whether that may have been an earlier datagram's
    /// error. The next call after one fails with it.
    #[inline]
    fn on_error(&self, error: &io::Error) -> bool {
        let may_be_queued =
            self.has_errors.get().is_some() && error.kind() != io::ErrorKind::WouldBlock;
        if may_be_queued {
            self.has_errors.set(Some(true));
        }
        may_be_queued
    }

    #[inline(always)]
    fn retrying<T>(&self, mut send: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        send().or_else(|error| if self.on_error(&error) { send() } else { Err(error) })
    }

    /// The next error, or 0 if that came without enough of its datagram to fill `start`.
    pub fn next_error(&self, start: &mut [u8]) -> Option<c_int> {
        // SAFETY: these are C structs of integers and pointers, for which zero is valid.
        let (mut control, mut message): (Control<libc::sock_extended_err>, libc::msghdr) =
            unsafe { std::mem::zeroed() };
        let mut piece = libc::iovec { iov_base: start.as_mut_ptr().cast(), iov_len: start.len() };
        (message.msg_iov, message.msg_iovlen) = (&raw mut piece, 1);
        (message.msg_control, message.msg_controllen) =
            ((&raw mut control).cast(), size_of_val(&control) as _);
        // SAFETY: the message points to live memory of the lengths that it gives.
        let len =
            unsafe { libc::recvmsg(self.socket.as_raw_fd(), &mut message, libc::MSG_ERRQUEUE) };
        self.has_errors.set(Some(len >= 0));
        let is_whole = usize::try_from(len).ok()? >= start.len();
        Some(if is_whole { control.value.ee_errno as c_int } else { 0 })
    }

    pub fn port(&self) -> io::Result<u16> {
        Ok(self.socket.local_addr()?.port())
    }

    /// The address in the form that this socket sends to.
    #[inline]
    fn target(&self, to: SocketAddr) -> SocketAddrAny {
        match to {
            SocketAddr::V4(v4) if self.is_dual => {
                SocketAddr::new(v4.ip().to_ipv6_mapped().into(), v4.port()).into()
            }
            _ => to.into(),
        }
    }

    /// Sends one datagram with the quickest system call for its length.
    #[inline]
    pub fn send_one(&self, parts: &[IoSlice<'_>], to: SocketAddr) -> io::Result<()> {
        let (mut whole, to, flags) =
            (ArrayVec::<u8, JOINED>::new(), self.target(to), SendFlags::empty());
        let is_joined = parts.iter().all(|part| whole.try_extend_from_slice(part).is_ok());
        let send = || match is_joined {
            true => rustix::net::sendto(&self.socket, &whole, flags, &to),
            false => {
                rustix::net::sendmsg_addr(&self.socket, &to, parts, &mut Default::default(), flags)
            }
        };
        self.retrying(|| Ok(send()?)).map(drop)
    }

    /// Sends from 1 to [`MAX_MESSAGES`] with one system call, and returns how many have left. An
    /// error is about the first.
    pub fn send<'a>(
        &self,
        messages: impl Iterator<Item = Outgoing<impl Iterator<Item = &'a [u8]>>>,
    ) -> io::Result<usize> {
        let (mut parts, mut listed) =
            (ArrayVec::<_, MAX_PARTS>::new(), ArrayVec::<_, MAX_MESSAGES>::new());
        for Outgoing { to, parts: own, segment } in messages {
            let start = parts.len();
            parts.extend(own.map(IoSlice::new));
            listed.push(Outgoing { to, parts: start..parts.len(), segment });
        }
        match listed[..] {
            [Outgoing { to, segment: None, .. }] => self.send_one(&parts, to).map(|()| 1),
            _ => self.retrying(|| self.send_many(&listed, &parts)),
        }
    }

    fn send_many(
        &self,
        messages: &[Outgoing<Range<usize>>],
        parts: &[IoSlice<'_>],
    ) -> io::Result<usize> {
        let mut controls = ArrayVec::<(Control<u16>, SocketAddrAny), MAX_MESSAGES>::new();
        let mut headers = ArrayVec::<libc::mmsghdr, MAX_MESSAGES>::new();
        for message in messages {
            // SAFETY: these are C structs of integers and pointers, for which zero is valid.
            let (mut control, mut header): (Control<u16>, libc::mmsghdr) =
                unsafe { std::mem::zeroed() };
            (control.header.cmsg_level, control.header.cmsg_type) =
                (libc::SOL_UDP, libc::UDP_SEGMENT);
            control.header.cmsg_len = (size_of::<libc::cmsghdr>() + size_of::<u16>()) as _;
            control.value = message.segment.unwrap_or(0);
            controls.push((control, self.target(message.to)));
            header.msg_hdr.msg_iov = parts[message.parts.clone()].as_ptr().cast_mut().cast();
            header.msg_hdr.msg_iovlen = message.parts.len() as _;
            headers.push(header);
        }
        for (header, (control, to)) in headers.iter_mut().zip(&mut controls) {
            header.msg_hdr.msg_name = to.as_ptr().cast_mut().cast();
            header.msg_hdr.msg_namelen = to.addr_len();
            if control.value > 0 {
                header.msg_hdr.msg_control = std::ptr::from_mut(control).cast();
                header.msg_hdr.msg_controllen = size_of::<Control<u16>>() as _;
            }
        }
        // SAFETY: each header points to an address, slices (laid out as `iovec`s) and a control
        // message that all outlive the system call, and the kernel writes only the headers'
        // lengths.
        let sent = unsafe {
            libc::sendmmsg(self.socket.as_raw_fd(), headers.as_mut_ptr(), headers.len() as _, 0)
        };
        let sent = usize::try_from(sent).map_err(|_| io::Error::last_os_error())?;
        // The kernel drops the error of any but the first message.
        if sent < headers.len() {
            self.has_errors.set(self.has_errors.get().and(Some(true)));
        }
        Ok(sent.max(1))
    }

    /// Passes on the datagrams of one message, or with `many` of a batch. Returns how many.
    pub fn receive(
        &self,
        inbox: &mut Inbox,
        many: bool,
        mut deliver: impl FnMut(&[u8], Option<SocketAddr>),
    ) -> usize {
        let count = if many { SLOTS } else { 1 };
        let mut slots =
            ArrayVec::<(libc::iovec, Control<c_int>, MaybeUninit<libc::sockaddr_in6>), SLOTS>::new(
            );
        let mut headers = ArrayVec::<libc::mmsghdr, SLOTS>::new();
        for slot in 0..count {
            let piece =
                libc::iovec { iov_base: inbox.0.address(slot * SLOT, SLOT).cast(), iov_len: SLOT };
            // SAFETY: it is a C struct of integers, for which zero is valid.
            slots.push((piece, unsafe { std::mem::zeroed() }, MaybeUninit::uninit()));
        }
        for (piece, control, name) in &mut slots {
            // SAFETY: it is a C struct of integers and pointers, for which zero is valid.
            let mut header: libc::mmsghdr = unsafe { std::mem::zeroed() };
            let message = &mut header.msg_hdr;
            (message.msg_iov, message.msg_iovlen) = (piece, 1);
            (message.msg_name, message.msg_namelen) =
                (name.as_mut_ptr().cast(), size_of_val(name) as _);
            message.msg_controllen = size_of_val(control) as _;
            message.msg_control = std::ptr::from_mut(control).cast();
            headers.push(header);
        }
        let (socket, no_timeout) = (self.socket.as_raw_fd(), std::ptr::null_mut());
        // SAFETY: each header points to live memory of the lengths that it gives, and nothing else
        // uses the inbox while it is borrowed here.
        let received = unsafe {
            if many {
                libc::recvmmsg(socket, headers.as_mut_ptr(), count as _, 0, no_timeout)
            } else {
                // The C library's wrapper would also make this a point of thread cancellation.
                let len = libc::syscall(libc::SYS_recvmsg, socket, &raw mut headers[0].msg_hdr, 0);
                headers[0].msg_len = len as _;
                if len >= 0 { 1 } else { -1 }
            }
        };
        if received < 0 && self.has_errors.get().is_some() {
            self.on_error(&io::Error::last_os_error());
        }
        let mut datagrams = 0;
        for (slot, header) in headers.iter().enumerate().take(received.max(0) as usize) {
            let (_, control, name) = &slots[slot];
            let bytes = inbox.0.bytes(slot * SLOT, SLOT.min(header.msg_len as usize));
            let is_gro_batch = (control.header.cmsg_level, control.header.cmsg_type)
                == (libc::SOL_UDP, libc::UDP_GRO);
            let segment = if is_gro_batch { control.value as usize } else { SLOT };
            // SAFETY: the kernel has written an IPv4 or IPv6 address of this length.
            let from =
                unsafe { SocketAddrAny::read(name.as_ptr().cast(), header.msg_hdr.msg_namelen) };
            let from = SocketAddr::try_from(from).ok();
            for datagram in bytes.chunks(segment.max(1)) {
                deliver(datagram, from);
                datagrams += 1;
            }
        }
        datagrams
    }
}

/// The memory that a socket receives into.
pub(crate) struct Inbox(Mapping);

impl Inbox {
    pub fn new(node: Option<u32>) -> io::Result<Inbox> {
        Mapping::private(SLOTS * SLOT, node).map(Inbox)
    }
}

/// The address that this host would send from, and the longest datagram that its first hop takes.
/// It sends nothing.
pub(crate) fn route_to(to: SocketAddr) -> io::Result<(IpAddr, usize)> {
    let any: IpAddr =
        if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    super::stdio::reserve();
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(to)?;
    let (mtu, headers) = if to.is_ipv4() {
        (sockopt::ip_mtu(&socket)?, 28)
    } else {
        (sockopt::ipv6_mtu(&socket)?, 48)
    };
    Ok((socket.local_addr()?.ip(), (mtu as usize).saturating_sub(headers)))
}
