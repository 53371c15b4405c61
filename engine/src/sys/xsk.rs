//! An AF_XDP socket: its frames, and the four rings by which they pass to the kernel and back.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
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
/// What one system call sends in copy mode.
const BUDGET: u32 = 32;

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
        let memory = Mapping::of_device(socket, which, len)?;
        memory.keep_from_children().map(|()| Ring { memory, offsets, size, own: 0 })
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
    frames: Arc<Mapping>,
    pub frame_len: usize,
    /// Frames to send from.
    free: Vec<u64>,
    /// Sends that the kernel has not finished with.
    flying: u32,
    /// Where the kernel stood in the ring of sends when it was last asked to go on.
    taken: u32,
    /// The frames of those that it has, if they are not the socket's own.
    pub returned: Vec<u64>,
    pub is_zero_copy: bool,
    /// The fill ring has frames that the kernel has not been shown.
    owes_frames: bool,
}

fn bare_socket() -> io::Result<OwnedFd> {
    super::limits::allow_locking();
    super::stdio::reserve();
    Ok(net::socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None)?)
}

impl Socket {
    /// `frame_len` is 2 or 4 KiB. The `spare` frames come last, and are the caller's.
    pub fn new(frame_len: usize, spare: usize, node: Option<u32>) -> io::Result<Socket> {
        // In zero-copy mode the card takes all of its queue's buffers from these, other traffic's
        // too. So they should outlast a full ring of this socket's, and the card's own ring.
        let fills = if super::lock_limit().is_none() { 8 * RECEIVES } else { 2 * RECEIVES };
        let (socket, len) = (bare_socket()?, ((SENDS + fills) as usize + spare) * frame_len);
        let frames = Mapping::for_device(len, node)?;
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
        sockopt::set_xdp_umem_fill_ring_size(&socket, fills)?;
        sockopt::set_xdp_rx_ring_size(&socket, RECEIVES)?;
        sockopt::set_xdp_tx_ring_size(&socket, SENDS)?;
        sockopt::set_xdp_umem_completion_ring_size(&socket, SENDS)?;
        let offsets = sockopt::xdp_mmap_offsets(&socket)?;
        let frame = |number: u32| u64::from(number) * frame_len as u64;
        let mut fill = Ring::map(&socket, net::xdp::XDP_UMEM_PGOFF_FILL_RING, offsets.fr, fills)?;
        (SENDS..SENDS + fills).for_each(|number| fill.push([frame(number)]));
        fill.publish();
        Ok(Socket {
            fill,
            received: Ring::map(&socket, net::xdp::XDP_PGOFF_RX_RING, offsets.rx, RECEIVES)?,
            sending: Ring::map(&socket, net::xdp::XDP_PGOFF_TX_RING, offsets.tx, SENDS)?,
            sent: Ring::map(&socket, net::xdp::XDP_UMEM_PGOFF_COMPLETION_RING, offsets.cr, SENDS)?,
            free: (0..SENDS).map(frame).collect(),
            socket,
            frames: frames.into(),
            flying: 0,
            taken: 0,
            returned: Vec::with_capacity(spare),
            frame_len,
            is_zero_copy: false,
            owes_frames: false,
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

    /// Whether `ulimit -l` has left it fewer frames than some cards take for themselves.
    pub fn is_short_of_frames(&self) -> bool {
        self.is_zero_copy && self.fill.size < 8 * RECEIVES
    }

    /// Readable when a packet waits.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    pub fn memory(&self) -> &Arc<Mapping> {
        &self.frames
    }

    /// Takes back the frames that have been sent, and tells whether there is room for a send.
    #[inline]
    pub fn reap(&mut self) -> bool {
        while let Some([start]) = self.sent.pop() {
            let frame = start & !(self.frame_len as u64 - 1);
            let is_own = frame < u64::from(SENDS) * self.frame_len as u64;
            if is_own { &mut self.free } else { &mut self.returned }.push(frame);
            self.flying -= 1;
        }
        self.flying < SENDS
    }

    /// Adds a packet of `len` bytes, which `fill` writes. False if there is no room.
    #[inline]
    pub fn stage(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        assert!(len <= self.frame_len);
        let Some(frame) = self.reap().then(|| self.free.pop()).flatten() else { return false };
        // SAFETY: a free frame is this socket's alone.
        unsafe { self.stage_in_place(frame as usize, len, fill) }
    }

    /// The same for a packet that is to be sent from where it lies.
    ///
    /// # Safety
    ///
    /// The range is within one frame. Nothing else uses that until it has been returned.
    #[inline]
    pub unsafe fn stage_in_place(
        &mut self,
        start: usize,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let has_room = self.reap();
        if has_room {
            // SAFETY: the range is mapped, and the caller has it alone.
            fill(unsafe { std::slice::from_raw_parts_mut(self.frames.address(start, len), len) });
            self.sending.push([start as u64, zerocopy::transmute!([len as u32, 0])]);
            self.flying += 1;
        }
        has_room
    }

    /// Whether there are packets that the kernel has not taken.
    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.sending.untaken() > 0
    }

    /// Has the kernel send, and tells whether it has taken any packet since this last ran. In
    /// zero-copy mode it takes them later, by itself.
    #[inline]
    pub fn send(&mut self) -> bool {
        self.sending.publish();
        let before = self.sending.untaken();
        let calls = if self.is_zero_copy {
            self.sending.needs_waking().into()
        } else {
            before.div_ceil(BUDGET)
        };
        // What was not taken stays in the ring, and what the device dropped is lost.
        (0..calls).for_each(|_| _ = net::send(&self.socket, &[], SendFlags::DONTWAIT));
        let taken = self.sending.own.wrapping_sub(self.sending.untaken());
        std::mem::replace(&mut self.taken, taken) != taken
    }

    /// Lends up to `most` packets, and returns their number. Their frames go back to the kernel in
    /// this next runs.
    #[inline]
    pub fn receive(&mut self, most: usize, mut deliver: impl FnMut(&[u8])) -> usize {
        self.refill();
        let lend = |packet: &[u8], _| {
            deliver(packet);
            None
        };
        // SAFETY: no frame is exchanged.
        unsafe { self.take(most, lend) }
    }

    /// The same, and `deliver` is told where each packet starts. It may keep that frame, and return
    /// another for the kernel to have.
    ///
    /// # Safety
    ///
    /// Nothing uses a frame after returning it.
    #[inline]
    pub unsafe fn exchange(
        &mut self,
        most: usize,
        deliver: impl FnMut(&[u8], usize) -> Option<u64>,
    ) -> usize {
        // SAFETY: the caller answers for the frames.
        let count = unsafe { self.take(most, deliver) };
        self.refill();
        count
    }

    /// [`Socket::exchange`], but the kernel gets no frame before the next [`Socket::refill`].
    ///
    /// # Safety
    ///
    /// As there.
    #[inline]
    unsafe fn take(
        &mut self,
        most: usize,
        mut deliver: impl FnMut(&[u8], usize) -> Option<u64>,
    ) -> usize {
        let mut count = 0;
        while count < most
            && let Some([start, rest]) = self.received.pop()
        {
            let [len, _options]: [u32; 2] = zerocopy::transmute!(rest);
            let other = deliver(self.frames.bytes(start as usize, len as usize), start as usize);
            self.fill.push([other.unwrap_or(start & !(self.frame_len as u64 - 1))]);
            count += 1;
        }
        self.owes_frames |= count > 0;
        count
    }

    #[inline]
    fn refill(&mut self) {
        if std::mem::take(&mut self.owes_frames) {
            self.fill.publish();
        }
        if self.is_zero_copy && self.fill.needs_waking() {
            let _ = net::recv(&self.socket, &mut [0; 0], RecvFlags::DONTWAIT);
        }
    }
}
