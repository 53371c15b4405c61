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
use crate::transport::net::driver::raw::{DEPTH, Fault, Origin, Outgoing, Queues};
use crate::transport::net::driver::{OpenParameters, Path};

/// Enough to fill both queues.
const BUFFERS: usize = 2 * DEPTH;

/// The owner of a buffer that is a frame.
struct Tenant {
    _memory: Arc<Mapping>,
    is_let: Arc<AtomicBool>,
}

impl Drop for Tenant {
    fn drop(&mut self) {
        self.is_let.store(false, Ordering::Release);
    }
}

pub(crate) struct Frames {
    xdp: Xdp,
    memory: Arc<Mapping>,
    /// By frame: whether a buffer has it. `None` if it is the socket's or the kernel's.
    lets: Vec<Option<Arc<AtomicBool>>>,
    /// Frames that were in the ring when it got stuck.
    stranded: Vec<Buffer>,
}

/// Where in `memory` the one buffer starts, if that is a frame of it.
fn start_of(buffers: &[Buffer], memory: &Mapping) -> Option<usize> {
    let [buffer] = buffers else { return None };
    let start = buffer.as_ptr().addr().wrapping_sub(memory.address(0, 0).addr());
    (buffer.is_owned_by::<Tenant>() && start < memory.len()).then_some(start)
}

impl Frames {
    pub fn open(
        chosen: (&Interface, Link),
        bound: SocketAddrV4,
        wishes: &OpenParameters<'_>,
    ) -> Result<Option<Frames>, String> {
        Ok(Xdp::open(chosen, bound, BUFFERS, wishes)?.map(|xdp| {
            let memory = xdp.socket.memory().clone();
            let lets = (0..memory.len() / xdp.socket.frame_len)
                .rev()
                .map(|after| (after < BUFFERS).then(Arc::default))
                .collect();
            Frames { xdp, memory, lets, stranded: Vec::new() }
        }))
    }

    pub fn max_payload(&self) -> usize {
        self.xdp.max_datagram
    }

    /// Its payload is where that of a received packet will be.
    pub fn alloc(&mut self, len: usize, prefix: usize) -> Option<Buffer> {
        let (frame_len, front) = (self.xdp.socket.frame_len, HEADROOM + HEADERS - prefix);
        let take = |(frame, is_let): (usize, &Option<Arc<AtomicBool>>)| {
            Some((
                frame,
                is_let.as_ref().filter(|is_let| !is_let.swap(true, Ordering::Acquire))?.clone(),
            ))
        };
        let (frame, is_let) =
            (len <= frame_len - front).then(|| self.lets.iter().enumerate().find_map(take))??;
        let tenant = Tenant { _memory: self.memory.clone(), is_let };
        // SAFETY: the bytes are within a frame that nobody had, and the tenant keeps it mapped.
        let mut buffer =
            unsafe { Buffer::within(tenant, self.memory.whole(), frame * frame_len + front, len) };
        buffer.fill(0);
        Some(buffer)
    }

    /// False if there is no room for now. `None` if it must go through the kernel.
    pub fn stage(&mut self, to: SocketAddr, send: &mut Outgoing, prefix: usize) -> Option<bool> {
        let (SocketAddr::V4(to), Xdp { socket, templates, now, is_stuck: false, .. }) =
            (to, &mut self.xdp)
        else {
            return None;
        };
        let (template, len) =
            (templates.template(Path(send.to.index), to, *now)?, HEADERS + send.len);
        let given = send.buffers.as_deref().filter(|_| send.copy.is_none());
        let is_staged = if let Some(start) =
            given.and_then(|buffers| start_of(buffers, &self.memory))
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
                send.pieces(prefix).fold(HEADERS, |at, (_, piece)| {
                    packet[at..][..piece.len()].copy_from_slice(piece);
                    at + piece.len()
                });
                template.finish(packet);
                headers.copy_from_slice(&packet[..HEADERS]);
            });
            send.buffers.iter_mut().for_each(|buffers| buffers.scatter(&headers[..prefix]));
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
        queues: &mut Queues,
        most: usize,
        through: impl FnOnce(&mut Queues) -> usize,
    ) {
        let Frames { xdp, memory, lets, stranded } = self;
        // It goes first, or a busy ring would leave it no receive.
        xdp.now = xdp.clock.now();
        xdp.sparingly(|| through(queues));
        let (frame_len, most) = (xdp.socket.frame_len, most.min(queues.receives.len()));
        xdp.send_leftovers();
        xdp.socket.reap();
        for frame in xdp.socket.returned.drain(..) {
            let is_it = |send: &&mut Outgoing| {
                let start = send.buffers.as_deref().and_then(|buffers| start_of(buffers, memory));
                start.is_some_and(|start| start / frame_len == frame as usize / frame_len)
            };
            queues
                .sends
                .iter_mut()
                .find(is_it)
                .into_iter()
                .for_each(|send| send.result = Some(Ok(())));
        }
        // The kernel may yet read those frames, so their sends end with copies in their place.
        for send in queues.sends.iter_mut().take(if xdp.is_stuck { queues.sends_posted } else { 0 })
        {
            if let (None, Some([frame])) = (send.result, send.buffers.as_deref_mut()) {
                stranded.push(std::mem::replace(frame, frame.to_vec().into()));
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
            let (buffers, front) = (&mut queues.receives[0].0, HEADERS - queues.prefix);
            let fits = |_: &usize| start % frame_len + front + buffers[0].len() <= frame_len;
            let old = start_of(buffers, memory).filter(fits).map(|old| old / frame_len);
            if let Some(old) = old {
                lets.swap(old, start / frame_len);
                // SAFETY: the bytes are within the packet's frame, which is now the buffer's.
                unsafe { buffers[0].move_to(memory.whole(), start + front) };
            } else {
                buffers.scatter(&packet[front..HEADERS + payload.len()]);
            }
            queues.end_receive(payload.len(), Some(Origin::Ip(from.into())));
            old.map(|old| (old * frame_len) as u64)
        };
        // SAFETY: a frame is returned only once its buffer has moved to another.
        unsafe { xdp.socket.exchange(most, deliver) };
    }
}
