//! What the program gives an endpoint, and gets back.

use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::ops::{Deref, DerefMut};
use std::str::FromStr;

use crate::config::RootAddress;
use crate::error::Error;
use crate::memory::Buffer;

/// Where an endpoint is. Its text can be passed to a peer in any way, and parsed there. On UDP and
/// XDP that is `IP:PORT`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address(pub(crate) RawAddress);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum RawAddress {
    Ip(SocketAddr),
    Verbs(Vec<u8>),
}

impl Address {
    /// `None` on verbs.
    pub fn socket(&self) -> Option<SocketAddr> {
        if let RawAddress::Ip(address) = self.0 { Some(address) } else { None }
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Address {
        Address(RawAddress::Ip(plain(address)))
    }
}

/// With IPv4 in its own form.
#[inline]
pub(crate) fn plain(address: SocketAddr) -> SocketAddr {
    let ip = address.ip().to_canonical();
    if ip.is_ipv4() { SocketAddr::new(ip, address.port()) } else { address }
}

/// Such as `[fe80::1%eth0]:7000`. The resolver asks no server about an IP address.
fn with_named_scope(text: &str) -> Option<SocketAddr> {
    let address = RootAddress::read(text, 0).ok().filter(|it| it.ip().is_some())?;
    let RootAddress::Tcp { host, port } = address else { return None };
    crate::sys::stdio::reserve();
    host.contains('%').then(|| (host, port).to_socket_addrs().ok()?.next())?
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            RawAddress::Ip(address) => address.fmt(f),
            RawAddress::Verbs(bytes) => {
                f.write_str("verbs:")?;
                bytes.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
            }
        }
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Address, Error> {
        let trimmed = text.trim_start_matches('\u{feff}').trim();
        let tidy = trimmed.to_lowercase();
        let byte = |at| u8::from_str_radix(tidy.get(at..at + 2)?, 16).ok();
        let address = match tidy.starts_with("verbs:") {
            true => (6..tidy.len())
                .step_by(2)
                .map(byte)
                .collect::<Option<_>>()
                .map(RawAddress::Verbs)
                .map(Address),
            false => tidy.parse().ok().or_else(|| with_named_scope(trimmed)).map(Address::from),
        };
        address.ok_or_else(|| {
            Error::setting(
                "address",
                format!("{text:?} is neither IP:PORT nor what an endpoint on verbs gave"),
            )
        })
    }
}

/// An entry in one endpoint's table of addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Destination {
    pub(crate) index: u32,
    pub(crate) endpoint: u32,
}

/// The memory of a send or a receive: one [`Buffer`], or a `Vec` of them.
#[derive(Debug)]
pub struct Buffers(Shape);

#[derive(Debug)]
enum Shape {
    One(Buffer),
    List(Vec<Buffer>),
}

impl Buffers {
    /// The buffers as they were given, or a list of the one.
    pub fn into_list(self) -> Vec<Buffer> {
        match self.0 {
            Shape::One(buffer) => vec![buffer],
            Shape::List(buffers) => buffers,
        }
    }

    /// The one buffer, or else all of them again.
    pub fn into_one(self) -> Result<Buffer, Buffers> {
        match self.0 {
            Shape::One(buffer) => Ok(buffer),
            Shape::List(mut buffers) if buffers.len() == 1 => Ok(buffers.remove(0)),
            list => Err(Buffers(list)),
        }
    }

    #[inline(always)]
    pub(crate) fn total(&self) -> usize {
        match &self.0 {
            Shape::One(buffer) => buffer.len(),
            Shape::List(list) => list.iter().fold(0, |sum, it| sum.saturating_add(it.len())),
        }
    }

    /// The pieces of `len` bytes from `skip` on, none of them empty, each with its buffer's number.
    pub(crate) fn pieces(
        &self,
        mut skip: usize,
        mut len: usize,
    ) -> impl Iterator<Item = (usize, &[u8])> {
        self.iter().enumerate().filter_map(move |(number, buffer)| {
            let rest = &buffer[std::mem::take(&mut skip)..];
            let piece = &rest[..len.min(rest.len())];
            len -= piece.len();
            (!piece.is_empty()).then_some((number, piece))
        })
    }

    /// Fills `into` with the bytes from `skip` on.
    pub(crate) fn gather(&self, skip: usize, into: &mut [u8]) {
        self.pieces(skip, into.len()).fold(0, |at, (_, piece)| {
            into[at..][..piece.len()].copy_from_slice(piece);
            at + piece.len()
        });
    }

    /// Writes as much of `bytes` as fits.
    pub(crate) fn scatter(&mut self, mut bytes: &[u8]) {
        for buffer in self.iter_mut() {
            let (piece, rest) = bytes.split_at(bytes.len().min(buffer.len()));
            buffer[..piece.len()].copy_from_slice(piece);
            bytes = rest;
        }
    }
}

impl From<Buffer> for Buffers {
    #[inline]
    fn from(buffer: Buffer) -> Buffers {
        Buffers(Shape::One(buffer))
    }
}

impl From<Vec<Buffer>> for Buffers {
    #[inline]
    fn from(buffers: Vec<Buffer>) -> Buffers {
        Buffers(Shape::List(buffers))
    }
}

impl Deref for Buffers {
    type Target = [Buffer];

    #[inline]
    fn deref(&self) -> &[Buffer] {
        match &self.0 {
            Shape::One(buffer) => std::slice::from_ref(buffer),
            Shape::List(buffers) => buffers,
        }
    }
}

impl DerefMut for Buffers {
    #[inline]
    fn deref_mut(&mut self) -> &mut [Buffer] {
        match &mut self.0 {
            Shape::One(buffer) => std::slice::from_mut(buffer),
            Shape::List(buffers) => buffers,
        }
    }
}

/// What is wrong with a send or a receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// Poll, and try again.
    #[error("the queue is full")]
    Full,
    /// The payload is longer than the path to its destination, or an inject, takes.
    #[error("the payload is longer than the {most} bytes that fit")]
    #[non_exhaustive]
    Oversized {
        /// What would fit.
        most: usize,
    },
    /// The list has more than [`MAX_PARTS`](crate::datagram::MAX_PARTS) buffers.
    #[error("the list has more than 8 buffers")]
    TooManyParts,
    /// The first buffer is shorter than the prefix, or all of them than the payload.
    #[error("the buffers are shorter than the prefix and the payload")]
    TooShort,
    /// The destination is another endpoint's.
    #[error("the destination is another endpoint's")]
    ForeignDestination,
    /// The RDMA device could not be given the buffers.
    #[error(
        "a buffer cannot be registered; see `ulimit -l` and SPINWIRE_REGISTRATION_LIMIT, and before Linux 5.12 use `alloc`"
    )]
    Unregistered,
    /// The datagram was longer than the buffers, which have its beginning.
    #[error("the datagram is longer than the buffers")]
    Truncated,
    /// The kernel or the device failed to send it.
    #[error("it could not be sent")]
    Unsent,
    /// The RDMA device has failed, and cannot be reset for now. It keeps the buffers that it has.
    #[error("the device has failed")]
    Broken,
}

/// A send or a receive that was not taken.
#[derive(Debug, thiserror::Error)]
#[error("{fault}")]
#[non_exhaustive]
pub struct Refused {
    /// Why.
    pub fault: Fault,
    /// As they were given.
    pub buffers: Buffers,
}

/// A send or a receive that has ended.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The number that it was started with.
    pub context: u64,
    /// False for a send.
    pub is_receive: bool,
    /// A send that succeeds has left, and may still be lost.
    pub result: Result<(), Fault>,
    /// The whole payload's length, without the prefix.
    pub len: usize,
    /// Who sent it, if they are in the table. For a send, whom it went to.
    pub peer: Option<Destination>,
    /// Who sent it, on UDP and XDP, whether they are in the table or not.
    pub from: Option<SocketAddr>,
    /// The buffers, at their full lengths.
    pub buffers: Buffers,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_addresses_and_print_them_again() {
        crate::tests::fuzz::fuzz_text(
            &["10.0.0.1:7", "[fd00::1]:7", "verbs:00ff17"],
            1.0,
            |text| {
                let print = |address: Address| assert_eq!(address.to_string().parse(), Ok(address));
                text.parse().map(print).is_ok()
            },
        );
    }

    #[test]
    fn buffers_come_back_as_one_or_as_a_list() {
        let buffers =
            |count| Buffers::from(Vec::from_iter((0..count).map(|at| Buffer::from(vec![at]))));
        assert_eq!(*buffers(1).into_one().unwrap(), [0]);
        assert_eq!(*buffers(2).into_one().unwrap_err().into_list()[1], [1]);
    }
}
