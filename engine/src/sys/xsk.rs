//! An AF_XDP socket: its frames, and the four rings by which they pass to the kernel and back.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::io::Errno;
use rustix::net::xdp::{
    SocketAddrXdp, SocketAddrXdpFlags, XdpOptionsFlags, XdpRingOffset, XdpUmemReg, XdpUmemRegFlags,
};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

use super::mapping::Mapping;

/// What the kernel keeps free in front of a packet that it receives.
pub(crate) const HEADROOM: usize = 256;
const RECEIVES: u32 = 512;
const SENDS: u32 = 256;

/// A ring whose entries are `WORDS` words, with the position of this end.
struct Ring<const WORDS: usize> {
    memory: Mapping,
    offsets: XdpRingOffset,
    size: u32,
    own: u32,
}

impl<const WORDS: usize> Ring<WORDS> {
    fn map(socket: &OwnedFd, which: u64, offsets: XdpRingOffset, size: u32) -> io::Result<Self> {
        let len = offsets.desc as usize + 8 * WORDS * size as usize;
        Ok(Ring { memory: Mapping::of_device(socket, which, len)?, offsets, size, own: 0 })
    }

    #[inline]
    fn counter(&self, offset: u64) -> &AtomicU32 {
        // SAFETY: the word is mapped while `self` lives, the kernel aligns it, and both sides reach
        // it only atomically.
        unsafe { AtomicU32::from_ptr(self.memory.address(offset as usize, 4).cast()) }
    }

    /// The offset of this end's next entry, which it then passes.
    #[inline]
    fn step(&mut self) -> usize {
        let at = (self.own & (self.size - 1)) as usize;
        self.own = self.own.wrapping_add(1);
        self.offsets.desc as usize + 8 * WORDS * at
    }

    /// The ring has room for every frame that may be in it.
    #[inline]
    fn push(&mut self, entry: [u64; WORDS]) {
        let at = self.step();
        (at..)
            .step_by(8)
            .zip(entry)
            .for_each(|(at, word)| self.memory.word(at).store(word, Relaxed));
    }

    #[inline]
    fn publish(&self) {
        self.counter(self.offsets.producer).store(self.own, Release);
    }

    #[inline]
    fn pop(&mut self) -> Option<[u64; WORDS]> {
        (self.counter(self.offsets.producer).load(Acquire) != self.own).then_some(())?;
        let at = self.step();
        let entry = std::array::from_fn(|word| self.memory.word(at + 8 * word).load(Relaxed));
        self.counter(self.offsets.consumer).store(self.own, Release);
        Some(entry)
    }

    /// How many entries the kernel has yet to take.
    #[inline]
    fn untaken(&self) -> u32 {
        self.own.wrapping_sub(self.counter(self.offsets.consumer).load(Acquire))
    }

    #[inline]
    fn needs_waking(&self) -> bool {
        let is_set = |flags| self.counter(flags).load(Relaxed) & libc::XDP_RING_NEED_WAKEUP != 0;
        self.offsets.flags.is_none_or(is_set)
    }
}

pub(crate) struct Socket {
    socket: OwnedFd,
    fill: Ring<1>,
    received: Ring<2>,
    sending: Ring<2>,
    sent: Ring<1>,
    frames: Mapping,
    frame_len: usize,
    /// Frames to send from.
    free: Vec<u64>,
    pub is_zero_copy: bool,
}

pub(crate) fn bare_socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None)?)
}

impl Socket {
    /// `frame_len` is 2 or 4 KiB.
    pub fn new(frame_len: usize, node: Option<u32>) -> io::Result<Socket> {
        let (socket, len) = (bare_socket()?, (RECEIVES + SENDS) as usize * frame_len);
        let frames = Mapping::private(len, node)?;
        frames.keep_from_children()?;
        let memory = XdpUmemReg {
            addr: frames.address(0, len).expose_provenance() as u64,
            len: len as u64,
            chunk_size: frame_len as u32,
            headroom: 0,
            flags: XdpUmemRegFlags::empty(),
            tx_metadata_len: 0,
        };
        sockopt::set_xdp_umem_reg(&socket, memory)?;
        sockopt::set_xdp_umem_fill_ring_size(&socket, RECEIVES)?;
        sockopt::set_xdp_rx_ring_size(&socket, RECEIVES)?;
        sockopt::set_xdp_tx_ring_size(&socket, SENDS)?;
        sockopt::set_xdp_umem_completion_ring_size(&socket, SENDS)?;
        let offsets = sockopt::xdp_mmap_offsets(&socket)?;
        let frame = |number: u32| u64::from(number) * frame_len as u64;
        let mut fill =
            Ring::map(&socket, net::xdp::XDP_UMEM_PGOFF_FILL_RING, offsets.fr, RECEIVES)?;
        (0..RECEIVES).for_each(|number| fill.push([frame(number)]));
        fill.publish();
        Ok(Socket {
            fill,
            received: Ring::map(&socket, net::xdp::XDP_PGOFF_RX_RING, offsets.rx, RECEIVES)?,
            sending: Ring::map(&socket, net::xdp::XDP_PGOFF_TX_RING, offsets.tx, SENDS)?,
            sent: Ring::map(&socket, net::xdp::XDP_UMEM_PGOFF_COMPLETION_RING, offsets.cr, SENDS)?,
            free: (RECEIVES..RECEIVES + SENDS).map(frame).collect(),
            socket,
            frames,
            frame_len,
            is_zero_copy: false,
        })
    }

    /// The kernel chooses zero-copy mode if the driver has it and `may_share` allows it.
    pub fn bind(&mut self, interface: u32, queue: u32, may_share: bool) -> Result<(), Errno> {
        let mut flags = SocketAddrXdpFlags::XDP_USE_NEED_WAKEUP;
        flags.set(SocketAddrXdpFlags::XDP_COPY, !may_share);
        net::bind(&self.socket, &SocketAddrXdp::new(flags, interface, queue))?;
        self.is_zero_copy =
            sockopt::xdp_options(&self.socket)?.contains(XdpOptionsFlags::XDP_OPTIONS_ZEROCOPY);
        Ok(())
    }

    /// Readable when a packet waits.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// Adds a packet of `len` bytes, which `fill` writes. False if no frame is free.
    #[inline]
    pub fn stage(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        assert!(len <= self.frame_len);
        while let Some([frame]) = self.sent.pop() {
            self.free.push(frame);
        }
        let Some(frame) = self.free.pop() else { return false };
        fill(self.frames.bytes_mut(frame as usize, len));
        self.sending.push([frame, zerocopy::transmute!([len as u32, 0])]);
        true
    }

    /// Whether there are packets that the kernel has not taken.
    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.sending.untaken() > 0
    }

    /// Has the kernel send. In copy mode one call takes only a batch, so this goes on while it does.
    #[inline]
    pub fn send(&mut self) {
        self.sending.publish();
        let mut before = u32::MAX;
        while (1..before).contains(&self.sending.untaken())
            && (!self.is_zero_copy || self.sending.needs_waking())
        {
            before = self.sending.untaken();
            // What was not taken stays in the ring, and what the device dropped is lost.
            let _ = net::send(&self.socket, &[], SendFlags::DONTWAIT);
        }
    }

    /// Lends up to `most` packets, gives their frames back to the kernel, and returns their number.
    #[inline]
    pub fn receive(&mut self, most: usize, mut deliver: impl FnMut(&[u8])) -> usize {
        let mut count = 0;
        while count < most
            && let Some([start, rest]) = self.received.pop()
        {
            let [len, _options]: [u32; 2] = zerocopy::transmute!(rest);
            deliver(self.frames.bytes(start as usize, len as usize));
            self.fill.push([start & !(self.frame_len as u64 - 1)]);
            count += 1;
        }
        if count > 0 {
            self.fill.publish();
        }
        if self.is_zero_copy && self.fill.needs_waking() {
            let _ = net::recv(&self.socket, &mut [0; 0], RecvFlags::DONTWAIT);
        }
        count
    }
}
