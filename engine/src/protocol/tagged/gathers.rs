//! Long sends that an RDMA device or the kernel reads where they lie.
//!
//! Such a request is exposed until it has ended and no transmission of it is in the device's queue.

use std::ops::Range;

use slab::Slab;

use super::data::{Lent, Memory};
use super::requests::{Request, Requests, Way};
use crate::counters::{Counter, Counters};
use crate::memory::registration::{Cache, Lease, Race};
use crate::memory::{Tail, addresses};
use crate::names::{FabricKind, Peer};
use crate::time::{MILLISECOND, Nanos, Time};
use crate::transport::{Net, Transport};
use crate::wire::frame::{Head, RequestId};

/// A shorter message is copied in less time than its tails and its registration are looked after.
const SHORTEST: usize = 32 << 10;
/// A device that has not read a datagram by then has its queue emptied.
const PATIENCE: Nanos = 1000 * MILLISECOND;

enum Reading {
    /// The fabric takes any memory.
    InPlace,
    Registered(Lease),
    /// It is here only to be timed.
    Copied,
}

/// A borrowed slice's part in the [`Race`].
struct Heat {
    len: usize,
    was_to_register: bool,
    start: Time,
}

struct Gather {
    send: RequestId,
    fabric: FabricKind,
    reading: Reading,
    sent: usize,
    heat: Option<Heat>,
}

pub(super) struct Gathers {
    all: Slab<Gather>,
    /// Those that have ended, each with when that was first seen.
    ending: Vec<(u32, Option<Time>)>,
    race: Race,
    counters: Counters,
}

impl Gathers {
    pub fn new(reserve: usize, counters: Counters) -> Gathers {
        let (all, ending) = (Slab::with_capacity(reserve), Vec::with_capacity(reserve));
        Gathers { all, ending, race: Race::default(), counters }
    }

    /// Chooses the way for the first `len` bytes of a send that has been matched.
    pub fn begin(
        &mut self,
        now: Time,
        network: &mut Net,
        (send, request): (RequestId, &mut Request),
        len: usize,
        lent: &Lent<'_, '_>,
    ) -> Option<Way> {
        let bytes = request.data.source(lent).filter(|_| len >= SHORTEST)?;
        let (reading, heat) = if network.fabric.properties().sends_from_any_memory {
            (Reading::InPlace, None)
        } else {
            let cache = network.cache.as_mut().filter(|cache| cache.may_pin(bytes))?;
            self.pin(now, cache, addresses(&bytes[..len]), &mut request.data.memory)?
        };
        request.is_exposed = !matches!(reading, Reading::Copied);
        let gather = Gather { send, fabric: network.kind, reading, sent: 0, heat };
        Some(Way::Gather(self.all.insert(gather) as u32))
    }

    /// `None` if the bytes are copied, and not timed.
    fn pin(
        &mut self,
        now: Time,
        cache: &mut Cache,
        bytes: Range<usize>,
        memory: &mut Memory,
    ) -> Option<(Reading, Option<Heat>)> {
        let region = match memory {
            _ if cache.knows(&bytes) => None,
            Memory::One(buffer) if !buffer.is_borrowed() => Some(buffer.region()),
            _ => {
                let (len, was_to_register) = (bytes.len(), self.race.choose(bytes.len())?);
                let lease = was_to_register.then(|| cache.acquire_borrowed(bytes)).flatten();
                let heat = Heat { len, was_to_register, start: now };
                return Some((lease.map_or(Reading::Copied, Reading::Registered), Some(heat)));
            }
        };
        Some((Reading::Registered(cache.acquire(&bytes, region)?), None))
    }

    /// Packs a frame with the next bytes of `source`. `None` if they are to be copied.
    pub fn pack(
        &mut self,
        entry: u32,
        (peers, peer): (&mut Transport, Peer),
        head: Head,
        source: Option<&[u8]>,
    ) -> Option<bool> {
        let gather = &mut self.all[entry as usize];
        let key = match &gather.reading {
            Reading::InPlace => 0,
            Reading::Registered(lease) => lease.key,
            Reading::Copied => return None,
        };
        let bytes = &source?[gather.sent..][..head.body_len()];
        // SAFETY: the request is exposed until `advance` has recalled this entry. Until then it
        // keeps its buffer, and a blocking call does not return. The pool goes before the requests
        // do.
        let tail = unsafe { Tail::new(bytes, key, entry) };
        let is_packed =
            peers.network(peer).is_some_and(|network| network.push_tail(peer, head, tail));
        if is_packed {
            gather.sent += bytes.len();
            self.counters.add(Counter::BytesGathered, bytes.len() as u64);
        }
        Some(is_packed)
    }

    pub fn end(&mut self, entry: u32, is_delivered: bool) {
        self.all[entry as usize].heat.take_if(|_| !is_delivered);
        self.ending.push((entry, None));
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.ending.is_empty()
    }

    /// Lets go of the memory of those that have ended, and returns their number.
    #[inline(never)]
    pub fn advance(&mut self, now: Time, peers: &mut Transport, requests: &mut Requests) -> usize {
        let before = self.ending.len();
        self.ending.retain_mut(|(entry, since)| {
            let kind = self.all[*entry as usize].fabric;
            let network = peers.networks.iter_mut().find(|network| network.kind == kind);
            // A network stays for as long as its core.
            let Some(Net { fabric, cache, .. }) = network else { return true };
            if !fabric.pool().recall(*entry, false) {
                if now.since(*since.get_or_insert(now)) < PATIENCE {
                    return true;
                }
                fabric.discard_sends();
                fabric.pool().recall(*entry, true);
            }
            let Gather { send, reading, heat, .. } = self.all.remove(*entry as usize);
            if let Some(Heat { len, was_to_register, start }) = heat {
                self.race.record(len, was_to_register, now.since(start));
            }
            let was_exposed = !matches!(reading, Reading::Copied);
            if let (Reading::Registered(lease), Some(cache)) = (reading, cache) {
                cache.release(lease);
            }
            if was_exposed {
                requests.find(send).into_iter().for_each(|slot| requests.cover(slot));
            }
            false
        });
        before - self.ending.len()
    }
}
