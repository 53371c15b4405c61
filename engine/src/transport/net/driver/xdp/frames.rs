//! A raw endpoint's use of AF_XDP: buffers that are frames, which need no copy.
//!
//! Such a buffer is sent from where it lies, with the headers written in front of its payload. A
//! receive gives its frame to the kernel, and takes the one that the packet is in. Any other memory
//! is copied.

use std::net::{SocketAddr, SocketAddrV4};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Xdp;
use super::packet::{self, HEADERS};
use crate::counters::Counter;
use crate::memory::Buffer;
use crate::sys::interfaces::Interface;
use crate::sys::mapping::Mapping;
use crate::sys::netlink::Link;
use crate::sys::xsk::HEADROOM;
use crate::transport::net::driver::raw::{DEPTH, Fault, Request, Requests};
use crate::transport::net::driver::{OpenParameters, Path};

/// Enough to fill both queues.
const BUFFERS: usize = 2 * DEPTH;

/// The owner of a buffer that is a frame.
struct FrameOwner {
    _memory: Arc<Mapping>,
    is_taken: Arc<AtomicBool>,
}

impl Drop for FrameOwner {
    fn drop(&mut self) {
        self.is_taken.store(false, Ordering::Release);
    }
}

pub(crate) struct Frames {
    xdp: Xdp,
    memory: Arc<Mapping>,
    /// By frame: whether a buffer has it. `None` if it is the socket's or the kernel's.
    taken: Vec<Option<Arc<AtomicBool>>>,
    /// Frames that were in the ring when it got stuck.
    stuck: Vec<Buffer>,
}

/// Where in `memory` the one buffer starts, if that is a frame of it.
fn start_of(buffers: &[Buffer], memory: &Mapping) -> Option<usize> {
    let [buffer] = buffers else { return None };
    let start = buffer.as_ptr().addr().wrapping_sub(memory.address(0, 0).addr());
    (buffer.is_owned_by::<FrameOwner>() && start < memory.len()).then_some(start)
}

impl Frames {
    pub fn open(
        chosen: (&Interface, Link),
        bound: SocketAddrV4,
        parameters: &OpenParameters<'_>,
    ) -> Result<Option<Frames>, String> {
        Ok(Xdp::open(chosen, bound, BUFFERS, parameters)?.map(|xdp| {
            let memory = xdp.socket.memory().clone();
            let taken = (0..memory.len() / xdp.socket.frame_len)
                .rev()
                .map(|after| (after < BUFFERS).then(Arc::default))
                .collect();
            Frames { xdp, memory, taken, stuck: Vec::new() }
        }))
    }

    pub fn max_payload(&self) -> usize {
        self.xdp.max_datagram
    }

    /// Its payload is where that of a received packet will be.
    pub fn alloc(&mut self, len: usize, prefix: usize) -> Option<Buffer> {
        let (frame_len, front) = (self.xdp.socket.frame_len, HEADROOM + HEADERS - prefix);
        let take = |(frame, is_taken): (usize, &Option<Arc<AtomicBool>>)| {
            Some((
                frame,
                is_taken
                    .as_ref()
                    .filter(|is_taken| !is_taken.swap(true, Ordering::Acquire))?
                    .clone(),
            ))
        };
        let (frame, is_taken) =
            (len <= frame_len - front).then(|| self.taken.iter().enumerate().find_map(take))??;
        let owner = FrameOwner { _memory: self.memory.clone(), is_taken };
        // SAFETY: the bytes are within a frame that nobody had, and its owner keeps it mapped.
        let mut buffer =
            unsafe { Buffer::within(owner, self.memory.whole(), frame * frame_len + front, len) };
        buffer.fill(0);
        Some(buffer)
    }

    /// False if there is no room for now. `None` if it must go through the kernel.
    pub fn stage(&mut self, to: SocketAddr, send: &mut Request, prefix: usize) -> Option<bool> {
        let (SocketAddr::V4(to), Xdp { socket, templates, now, is_stuck: false, .. }) =
            (to, &mut self.xdp)
        else {
            return None;
        };
        let (template, len) =
            (templates.template(Path(send.to() as u32), to, *now)?, HEADERS + send.len);
        let is_staged = if let Some(start) =
            start_of(&send.buffers, &self.memory).filter(|_| !send.is_short())
        {
            // SAFETY: a frame has room for the headers in front of its payload, and the send keeps
            // the buffer until `poll` has seen the frame returned.
            unsafe {
                socket
                    .stage_in_place(start + prefix - HEADERS, len, |packet| template.finish(packet))
            }
        } else {
            let mut headers = [0; HEADERS];
            let is_staged = socket.stage(len, |packet| {
                send.buffers.gather(prefix, &mut packet[HEADERS..]);
                template.finish(packet);
                headers.copy_from_slice(&packet[..HEADERS]);
            });
            send.buffers.scatter(&headers[..prefix]);
            send.result = is_staged.then_some(Ok(()));
            is_staged
        };
        Some(self.xdp.note_staged(is_staged))
    }

    pub fn ring_doorbell(&mut self) {
        self.xdp.ring_doorbell();
        self.xdp.now = self.xdp.clock.now();
    }

    /// `through` receives from the kernel's socket.
    pub fn poll(
        &mut self,
        requests: &mut Requests,
        most: usize,
        through: impl FnOnce(&mut Requests) -> usize,
    ) {
        let Frames { xdp, memory, taken, stuck } = self;
        // It goes first, or a busy ring would leave it no receive.
        xdp.now = xdp.clock.now();
        xdp.sparingly(|| through(requests));
        let (frame_len, most) =
            (xdp.socket.frame_len, most.min(requests.receives.posted - requests.receives.ended));
        xdp.send_leftovers();
        xdp.socket.reap();
        let (posted, sends) = (requests.sends.ended..requests.sends.posted, &mut requests.sends);
        for frame in xdp.socket.returned.drain(..) {
            let is_it = |&number: &usize| {
                let start = start_of(&sends.get(number).buffers, memory);
                start.is_some_and(|start| start / frame_len == frame as usize / frame_len)
            };
            if let Some(number) = posted.clone().find(is_it) {
                sends.get_mut(number).1.result = Some(Ok(()));
            }
        }
        // The kernel may yet read those frames, so their sends end with copies in their place.
        for number in if xdp.is_stuck { posted } else { 0..0 } {
            let (_, send) = sends.get_mut(number);
            if let (None, [frame]) = (send.result, &mut *send.buffers) {
                stuck.push(std::mem::replace(frame, frame.to_vec().into()));
                send.result = Some(Err(Fault::Unsent));
            }
        }
        let deliver = |packet: &[u8], start: usize| {
            let Some((payload, from)) = packet::parse(packet, xdp.is_virtual) else {
                xdp.counters.bump(Counter::Rejected);
                return None;
            };
            [Counter::XdpReceived, Counter::DatagramsReceived]
                .into_iter()
                .for_each(|counter| xdp.counters.bump(counter));
            let front = HEADERS - requests.prefix;
            let (_, Request { buffers, .. }) = requests.receives.oldest()?;
            let fits = |_: &usize| start % frame_len + front + buffers[0].first_len() <= frame_len;
            let old = start_of(buffers, memory).filter(fits).map(|old| old / frame_len);
            if let Some(old) = old {
                taken.swap(old, start / frame_len);
                // SAFETY: the bytes are within the packet's frame, which is now the buffer's.
                unsafe { buffers[0].move_to(memory.whole(), start + front) };
            } else {
                buffers.scatter(&packet[front..HEADERS + payload.len()]);
            }
            requests.end_receive_from(payload.len(), Some(from.into()));
            old.map(|old| (old * frame_len) as u64)
        };
        // SAFETY: a frame is returned only once its buffer has moved to another.
        unsafe { xdp.socket.exchange(most, deliver) };
    }
}
