//! A network in memory that misbehaves by seed, in virtual time or in real time.
//!
//! Like a device, it may read a datagram's body long after it was staged, so a block that is
//! reused too early delivers the wrong bytes.

mod rdma;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use super::{BATCH, Batch, Driver, MAX_HEADER, Path, Properties, RcQueuePairs};
use crate::counters::{Counter, Counters};
use crate::memory::registration::Registrar;
use crate::memory::{Block, BlockRef, Pool};
use crate::names::FabricKind;
use crate::time::{MICROSECOND, Nanos, Time, nanos};

/// Chances are per datagram.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Faults {
    pub latency: Nanos,
    /// How long a port is busy with a datagram at the least, and with each 1000 bytes of one.
    pub pace: [Nanos; 2],
    pub loss: f64,
    /// The chance that everything is lost from now for up to 50 latencies.
    pub burst: f64,
    pub duplicate: f64,
    /// The chance of taking up to 20 latencies.
    pub reorder: f64,
    /// The chance of waiting in the send queue, unread, for up to 50 latencies.
    pub late_read: f64,
    pub send_queue: usize,
    /// Datagrams that arrive between two polls beyond this many are lost.
    pub receive_ring: usize,
    /// Links start at this size, and must try out longer ones.
    pub safe_datagram: usize,
    /// The chance that an RDMA work request, or a step in connecting, fails its queue pair.
    pub rdma_failure: f64,
}

impl Faults {
    pub const NONE: Faults = Faults {
        latency: 5 * MICROSECOND,
        pace: [0; 2],
        loss: 0.0,
        burst: 0.0,
        duplicate: 0.0,
        reorder: 0.0,
        late_read: 0.0,
        send_queue: 256,
        receive_ring: 512,
        safe_datagram: usize::MAX,
        rdma_failure: 0.0,
    };

    pub fn random(random: &mut fastrand::Rng) -> Faults {
        let mut chance = |most: f64| if random.u8(..3) == 0 { 0.0 } else { random.f64() * most };
        let (loss, burst, duplicate) = (chance(0.2), chance(0.005), chance(0.2));
        let (reorder, late_read) = (chance(0.3), chance(0.2));
        Faults {
            latency: random.u64(1..100) * MICROSECOND,
            pace: [0; 2],
            loss,
            burst,
            duplicate,
            reorder,
            late_read,
            send_queue: 1 << random.u8(1..9),
            receive_ring: 1 << random.u8(2..10),
            safe_datagram: if random.bool() { 548 } else { usize::MAX },
            rdma_failure: loss / 4.0,
        }
    }
}

/// Given the sending port, the receiving port and the datagram, says whether to drop it.
pub(crate) type Filter = Box<dyn FnMut(u32, u32, &[u8]) -> bool + Send>;

/// By time of arrival, and then in the order sent.
type Inbox = BinaryHeap<Reverse<(Time, u64, Vec<u8>)>>;

pub(crate) struct Wire {
    pub faults: Faults,
    pub filter: Option<Filter>,
    /// The ports that neither send nor receive, and say so when they are asked.
    pub down: Vec<u32>,
    /// The datagrams that have found a receive ring full.
    pub overflows: u64,
    /// Virtual time, unless `origin` is set.
    pub now: Time,
    origin: Option<Instant>,
    random: fastrand::Rng,
    inboxes: Vec<Inbox>,
    /// For each port, when its oldest staged datagram will be read.
    next_reads: Vec<Time>,
    /// For each port, until when it is busy sending and receiving.
    busy_until: Vec<[Time; 2]>,
    carried: u64,
    burst_until: Time,
    pub cards: rdma::Cards,
}

impl Wire {
    fn now(&self) -> Time {
        self.origin.map_or(self.now, |origin| Time(nanos(origin.elapsed())))
    }

    fn happens(&mut self, chance: f64) -> bool {
        self.random.f64() < chance
    }

    fn carry(&mut self, from: u32, to: u32, datagram: Vec<u8>) {
        if self.happens(self.faults.burst) {
            self.burst_until = self.now() + self.random.u64(1..50 * self.faults.latency);
        }
        let in_burst = self.now() < self.burst_until;
        let filtered = self.filter.as_mut().is_some_and(|drops| drops(from, to, &datagram));
        let is_down = self.down.contains(&from) || self.down.contains(&to);
        if in_burst || filtered || is_down || self.happens(self.faults.loss) {
            return;
        }
        let ([least, rate], mut start) = (self.faults.pace, self.now());
        for (way, port) in [from, to].into_iter().enumerate() {
            let busy_until = &mut self.busy_until[port as usize][way];
            start = start.max(*busy_until);
            *busy_until = start + least.max(rate * datagram.len() as u64 / 1000);
        }
        let through = self.busy_until[to as usize][1];
        if self.happens(self.faults.duplicate) {
            self.deliver(through, to, datagram.clone());
        }
        self.deliver(through, to, datagram);
    }

    pub fn inject(&mut self, to: u32, datagram: Vec<u8>) {
        self.deliver(self.now(), to, datagram);
    }

    fn deliver(&mut self, sent: Time, to: u32, datagram: Vec<u8>) {
        let Faults { latency, reorder, .. } = self.faults;
        let detour = if self.happens(reorder) { self.random.u64(..20 * latency) } else { 0 };
        let arrival = sent + latency + detour;
        self.carried += 1;
        self.inboxes[to as usize].push(Reverse((arrival, self.carried, datagram)));
    }

    pub fn ports(&self) -> usize {
        self.inboxes.len()
    }

    /// When a poll of `port` will next find something.
    pub fn next_event(&self, port: usize) -> Time {
        let arrival = self.inboxes[port].peek().map_or(Time::NEVER, |first| first.0.0);
        arrival.min(self.next_reads[port]).min(self.cards.next_event(port as u32))
    }
}

#[derive(Clone)]
pub(crate) struct Switch(Arc<Mutex<Wire>>);

impl Switch {
    pub fn new(seed: u64, faults: Faults, origin: Option<Instant>) -> Switch {
        Switch(Arc::new(Mutex::new(Wire {
            faults,
            filter: None,
            down: Vec::new(),
            overflows: 0,
            now: Time::default(),
            origin,
            random: fastrand::Rng::with_seed(seed),
            inboxes: Vec::new(),
            next_reads: Vec::new(),
            busy_until: Vec::new(),
            carried: 0,
            burst_until: Time::default(),
            cards: rdma::Cards::default(),
        })))
    }

    pub fn wire(&self) -> MutexGuard<'_, Wire> {
        self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    /// Ports are numbered in the order they are plugged in.
    pub fn plug(&self, mtu: usize, blocks: usize, counters: &Counters) -> Box<dyn Driver> {
        let mut wire = self.wire();
        wire.inboxes.push(Inbox::new());
        wire.next_reads.push(Time::NEVER);
        wire.busy_until.push([Time::default(); 2]);
        Box::new(Port {
            switch: self.clone(),
            number: wire.inboxes.len() as u32 - 1,
            mtu,
            pool: Pool::new(blocks, mtu, None).unwrap(),
            staged: Vec::new(),
            has_batch: false,
            ring: VecDeque::new(),
            lent: Vec::new(),
            counters: counters.clone(),
        })
    }
}

struct Staged {
    to: u32,
    header: Vec<u8>,
    body: Option<BlockRef>,
    read_at: Time,
}

struct Port {
    switch: Switch,
    number: u32,
    mtu: usize,
    pool: Pool,
    staged: Vec<Staged>,
    has_batch: bool,
    ring: VecDeque<Vec<u8>>,
    lent: Vec<Vec<u8>>,
    counters: Counters,
}

impl Port {
    fn read_what_is_due(&mut self) {
        let mut wire = self.switch.wire();
        let now = wire.now();
        for Staged { to, mut header, body, .. } in self.staged.extract_if(.., |s| s.read_at <= now)
        {
            if let Some(block_ref) = body {
                header.extend_from_slice(self.pool.lent_bytes(&block_ref));
                header.extend_from_slice(self.pool.zero_copy_bytes_of(&block_ref));
                self.pool.release_ref(block_ref);
            }
            wire.carry(self.number, to, header);
        }
        let next = self.staged.iter().map(|staged| staged.read_at).min();
        wire.next_reads[self.number as usize] = next.unwrap_or(Time::NEVER);
    }
}

impl Driver for Port {
    fn properties(&self) -> Properties {
        Properties {
            kind: FabricKind::Verbs,
            is_xdp: false,
            max_datagram: self.mtu,
            safe_datagram: self.mtu.min(self.switch.wire().faults.safe_datagram),
            polls_the_kernel: false,
            sends_by_the_kernel: false,
            sends_from_any_memory: false,
        }
    }

    fn address(&self) -> Vec<u8> {
        self.number.to_le_bytes().into()
    }

    fn reach(&self) -> Vec<String> {
        vec!["simulation".into()]
    }

    fn open_path(&mut self, address: &[u8]) -> Result<Path, String> {
        Ok(Path(u32::from_le_bytes(address.try_into().unwrap())))
    }

    fn describe(&self, path: Path) -> String {
        format!("from port {} to port {}", self.number, path.0)
    }

    fn registrar(&self) -> Option<Box<dyn Registrar>> {
        Some(Box::new(rdma::Domain { switch: self.switch.clone(), port: self.number }))
    }

    fn rc_queue_pairs(&mut self) -> Option<&mut dyn RcQueuePairs> {
        Some(self)
    }

    fn receive_capacity(&mut self, _: usize, _: usize) -> usize {
        self.switch.wire().faults.receive_ring
    }

    fn is_down(&self) -> bool {
        self.switch.wire().down.contains(&self.number)
    }

    fn pool(&mut self) -> &mut Pool {
        &mut self.pool
    }

    fn stage(&mut self, path: Path, header: &[u8], body: Option<&Block>) -> bool {
        assert!(header.len() <= MAX_HEADER);
        assert!(header.len() + body.map_or(0, |block| self.pool.len(block)) <= self.mtu);
        let mut wire = self.switch.wire();
        let Faults { send_queue, late_read, latency, .. } = wire.faults;
        if self.staged.len() >= send_queue {
            self.counters.bump(Counter::SendQueueFull);
            return false;
        }
        let wait = if wire.happens(late_read) { wire.random.u64(..50 * latency) } else { 0 };
        let (body, read_at) = (body.map(|block| self.pool.add_ref(block)), wire.now() + wait);
        self.staged.push(Staged { to: path.0, header: header.into(), body, read_at });
        self.counters.bump(Counter::DatagramsSent);
        self.has_batch = true;
        true
    }

    fn ring_doorbell(&mut self) {
        if std::mem::take(&mut self.has_batch) {
            self.counters.bump(Counter::Doorbells);
            self.read_what_is_due();
        }
    }

    fn poll(&mut self, batch: &mut Batch) -> usize {
        self.read_what_is_due();
        let mut wire = self.switch.wire();
        let (now, room) = (wire.now(), wire.faults.receive_ring);
        let Wire { inboxes, overflows, .. } = &mut *wire;
        let inbox = &mut inboxes[self.number as usize];
        while inbox.peek().is_some_and(|first| first.0.0 <= now) {
            let Reverse((.., datagram)) = inbox.pop().unwrap();
            *overflows += u64::from(self.ring.len() >= room);
            if self.ring.len() < room && datagram.len() <= self.mtu {
                self.ring.push_back(datagram);
            }
        }
        drop(wire);
        let count = self.ring.len().min(BATCH);
        self.lent = self.ring.drain(..count).collect();
        for datagram in &self.lent {
            self.counters.bump(Counter::DatagramsReceived);
            // SAFETY: it stays in `lent` until the next poll.
            unsafe { batch.push(datagram, None) };
        }
        count
    }
}
