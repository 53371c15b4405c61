//! Non-blocking Unix packet sockets, in the abstract namespace, that carry descriptors.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const MAX_FILES: usize = 4;
const MAX_PACKET: usize = 256;

pub(crate) struct Packet {
    pub bytes: Vec<u8>,
    pub files: Vec<OwnedFd>,
    /// This process had no room for all its descriptors.
    pub lacks_files: bool,
}

fn socket() -> Result<OwnedFd> {
    super::stdio::reserve();
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
}

pub(crate) fn listen(name: &str) -> Result<OwnedFd> {
    let socket = socket()?;
    net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
    // The kernel lowers this to its own limit.
    net::listen(&socket, i32::MAX)?;
    Ok(socket)
}

pub(crate) fn connect(name: &str) -> Result<OwnedFd> {
    let socket = socket()?;
    net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
    same_user(socket)
}

pub(crate) fn accept(listener: &OwnedFd) -> Result<OwnedFd> {
    super::stdio::reserve();
    same_user(net::accept_with(listener, FLAGS)?)
}

/// Abstract sockets have no permissions of their own.
pub(crate) fn same_user(socket: OwnedFd) -> Result<OwnedFd> {
    if peer(&socket)?.uid == rustix::process::geteuid().as_raw() {
        Ok(socket)
    } else {
        Err(Errno::ACCESS)
    }
}

/// Asked of libc, because rustix cannot express the process id 0 that comes with the answer when
/// the peer is in another PID namespace.
pub(crate) fn peer(socket: &OwnedFd) -> Result<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let (socket, out) = (socket.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: `out` points to `len` writable bytes, and any bytes are a valid `ucred`.
    match unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, out, &mut len) } {
        0 => Ok(peer),
        _ => Err(Errno::ACCESS),
    }
}

/// A copy of a socket that the parent process left open under this number.
pub(crate) fn inherited_socket(number: i32) -> std::io::Result<OwnedFd> {
    // SAFETY: copying harms no descriptor, and fails if there is none with this number.
    let copy = unsafe { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, libc::STDERR_FILENO + 1) };
    if copy < 0 {
        return Err(std::io::Error::last_os_error());
    }
    // SAFETY: the copy has just been made, and nothing else owns it.
    let copy = unsafe { OwnedFd::from_raw_fd(copy) };
    net::sockopt::socket_type(&copy)?;
    Ok(copy)
}

pub(crate) fn send(socket: &OwnedFd, bytes: &[u8], files: &[BorrowedFd<'_>]) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !control.push(SendAncillaryMessage::ScmRights(files)) {
        return Err(Errno::INVAL);
    }
    net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL).map(drop)
}

/// The next packet, or `None` once the other end has hung up.
pub(crate) fn receive(socket: &OwnedFd) -> Result<Option<Packet>> {
    let mut bytes = [0; MAX_PACKET];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let parts = &mut [IoSliceMut::new(&mut bytes)];
    super::stdio::reserve();
    let received = net::recvmsg(socket, parts, &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let mut files = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(more) = message {
            files.extend(more);
        }
    }
    let lacks_files = received.flags.contains(ReturnFlags::CTRUNC);
    Ok((received.bytes > 0).then(|| Packet {
        bytes: bytes[..received.bytes].to_vec(),
        files,
        lacks_files,
    }))
}
