//! The RC queue pairs. A thread of their own makes and connects them, since each of those steps is
//! a command to the card's firmware, and may wait for a neighbour's address.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use ffi::ibv_wr_opcode::{IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE};
use ibverbs_sys as ffi;
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use super::Verbs;
use super::queues::{CONNECTED, Queues};
use crate::sys::thread::spawn_quiet;
use crate::sys::verbs::{ConnectedQueuePair, Connection, QueuePair};
use crate::transport::net::driver::{
    Direction, OpenParameters, Path, QueuePairEvent, QueuePairId, RC_DEPTH, RcQueuePairs, Work,
};
use crate::wire::transfer::QueuePairAddress;

/// Queue pair numbers and packet sequence numbers have 24 bits.
const NUMBER: u32 = (1 << 24) - 1;

/// What one end tells the other.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Terms {
    number: U32,
    /// It is random, so that no packet of an earlier queue pair with that number is in sequence.
    sequence: U32,
    /// The reads that it serves at once.
    reads: u8,
    mtu: u8,
    /// The indices of its own GID and of the other end's, on the route that its datagrams take.
    gids: [u8; 2],
    reserved: [u8; 4],
}

impl Terms {
    fn to_address(self) -> QueuePairAddress {
        let words: [[u8; 8]; 2] = transmute!(self);
        QueuePairAddress(words.map(u64::from_le_bytes))
    }

    fn of(address: QueuePairAddress) -> Terms {
        transmute!(address.0.map(u64::to_le_bytes))
    }
}

struct Entry {
    id: QueuePairId,
    path: Path,
    terms: Terms,
    /// `None` while the thread has it.
    queue_pair: Option<ConnectedQueuePair>,
    is_created: bool,
}

/// A queue pair comes back even from a step that has failed. Destroying it cleans the completion
/// queue, which under `MLX5_SINGLE_THREADED` only the core's thread may touch.
type Done = io::Result<(ConnectedQueuePair, io::Result<()>)>;
type Step = Box<dyn FnOnce() -> Done + Send>;
type Order = (QueuePairId, Step);
type Outcome = (QueuePairId, Done);

pub(super) struct Connected {
    entries: Vec<Option<Entry>>,
    events: VecDeque<(QueuePairId, QueuePairEvent)>,
    /// The reads that the device can have outstanding on one queue pair, and can serve on one.
    reads: [u8; 2],
    /// It is started with the first queue pair, and ends by itself once this is dropped.
    thread: Option<(Sender<Order>, Receiver<Outcome>)>,
    steps: usize,
    cpus: Arc<[u32]>,
}

impl Connected {
    pub fn new(queues: &Queues, parameters: &OpenParameters<'_>) -> Connected {
        let (limits, size) = (queues.domain.device.limits(), parameters.rc_queue_pairs);
        let reads = limits.map_or([0; 2], |it| [it.max_qp_init_rd_atom, it.max_qp_rd_atom]);
        // mlx5 keeps the logarithm of each.
        let fit = |most: i32| most.min(RC_DEPTH as i32).checked_ilog2().map_or(0, |log| 1 << log);
        Connected {
            entries: std::iter::repeat_with(|| None).take(size).collect(),
            events: VecDeque::with_capacity(size * RC_DEPTH),
            reads: reads.map(fit),
            thread: None,
            steps: 0,
            cpus: parameters.cpus.clone(),
        }
    }

    pub fn is_possible(&self) -> bool {
        !self.reads.contains(&0)
    }

    pub fn is_held_up(&self) -> bool {
        self.steps > 0 || !self.events.is_empty()
    }

    fn entry(&mut self, id: QueuePairId) -> Option<&mut Entry> {
        self.entries.get_mut(usize::from(id.slot))?.as_mut().filter(|entry| entry.id == id)
    }

    fn fail(&mut self, id: QueuePairId, why: impl ToString) {
        if self.entry(id).is_some() {
            self.events.push_back((id, QueuePairEvent::Failed(why.to_string())));
        }
    }

    /// Reports as failed the queue pairs whose numbers pass the test.
    #[cold]
    pub fn fail_where(&mut self, test: impl Fn(u32) -> bool, why: &str) {
        for entry in self.entries.iter().flatten().filter(|entry| test(entry.terms.number.get())) {
            self.events.push_back((entry.id, QueuePairEvent::Failed(why.into())));
        }
    }

    /// Takes any completion that the UD queue pair has no use for.
    #[inline(never)]
    pub fn on_completion(&mut self, completion: &ffi::ibv_wc) {
        let work = completion.wr_id();
        let id = QueuePairId { slot: (work >> 32) as u16, serial: work as u32 };
        match completion.error() {
            _ if work & CONNECTED == 0 || self.entry(id).is_none() => {}
            None => self.events.push_back((id, QueuePairEvent::Completed)),
            Some((status, _)) => self.fail(id, QueuePair::describe_status(status)),
        }
    }

    #[cold]
    fn run(&mut self, id: QueuePairId, step: Step) {
        if self.thread.is_none() {
            let ((steps, given), (report, outcomes)) = (channel::<Order>(), channel());
            let work =
                move || _ = given.iter().try_for_each(|(id, step)| report.send((id, step())));
            match spawn_quiet("spinwire-rc", self.cpus.clone(), work) {
                Ok(_) => self.thread = Some((steps, outcomes)),
                Err(error) => return self.fail(id, format_args!("cannot start a thread: {error}")),
            }
        }
        match self.thread.as_ref().is_some_and(|(steps, _)| steps.send((id, step)).is_ok()) {
            true => self.steps += 1,
            false => self.fail(id, "the thread that connects has ended"),
        }
    }

    /// Takes in what the thread has done. A queue pair that is wanted no more is dropped.
    #[cold]
    fn collect(&mut self) {
        while let Some(Ok((id, outcome))) = self.thread.as_ref().map(|thread| thread.1.try_recv()) {
            self.steps -= 1;
            let outcome = outcome.and_then(|(queue_pair, step)| step.map(|()| queue_pair));
            match (self.entry(id), outcome) {
                (None, _) => {}
                (_, Err(error)) => self.fail(id, error),
                (Some(entry), Ok(queue_pair)) => {
                    entry.terms.number = entry.queue_pair.insert(queue_pair).number.into();
                    let event = match std::mem::replace(&mut entry.is_created, true) {
                        false => QueuePairEvent::Created(entry.terms.to_address()),
                        true => QueuePairEvent::Connected,
                    };
                    self.events.push_back((id, event));
                }
            }
        }
    }
}

impl RcQueuePairs for Verbs {
    fn create(&mut self, id: QueuePairId, path: Path, allows_access: bool) {
        let Verbs { connected, queues, .. } = self;
        let route = queues.paths.routes(path).map(|(route, _)| [route.from.index, route.to.index]);
        let terms = Terms {
            number: 0.into(),
            sequence: (u32::from_ne_bytes(crate::sys::random().unwrap_or_default()) & NUMBER)
                .into(),
            reads: connected.reads[1],
            mtu: (queues.max_datagram.max(256).ilog2() - 7) as u8,
            gids: route.unwrap_or_default(),
            reserved: [0; 4],
        };
        connected.entries[usize::from(id.slot)] =
            Some(Entry { id, path, terms, queue_pair: None, is_created: false });
        let completions = queues.queue_pair.completions.clone();
        let port = (queues.paths.own.port, queues.partition_index);
        let create = move || {
            let mut queue_pair = ConnectedQueuePair::new(&completions, RC_DEPTH)?;
            let step = queue_pair.initialise(port, allows_access);
            Ok((queue_pair, step))
        };
        connected.run(id, Box::new(create));
    }

    fn connect(&mut self, id: QueuePairId, theirs: QueuePairAddress) {
        let (Verbs { connected, queues, .. }, theirs) = (self, Terms::of(theirs));
        let most_reads = connected.reads[0];
        let Some(Entry { path, terms: own, queue_pair, .. }) = connected.entry(id) else { return };
        let Some((mut queue_pair, (route, routes))) =
            queue_pair.take().zip(queues.paths.routes(*path))
        else {
            return connected.fail(id, "there is no route to its peer");
        };
        // Unlike datagrams, both directions must use the same two GIDs. What one end has announced prevails,
        // even if its datagrams have taken another route since.
        let yields =
            (theirs.sequence.get(), theirs.number.get()) < (own.sequence.get(), own.number.get());
        let gids = if yields { [theirs.gids[1], theirs.gids[0]] } else { own.gids };
        let route = routes.iter().find(|it| [it.from.index, it.to.index] == gids).unwrap_or(&route);
        let connection = Connection {
            route: route.attributes(),
            mtu: own.mtu.min(theirs.mtu).max(1).into(),
            number: theirs.number.get() & NUMBER,
            sequence: [own.sequence.get(), theirs.sequence.get() & NUMBER],
            reads: [most_reads.min(theirs.reads.max(1)), own.reads],
        };
        let connect = move || {
            let step = queue_pair.connect(&connection);
            Ok((queue_pair, step))
        };
        connected.run(id, Box::new(connect));
    }

    fn destroy(&mut self, id: QueuePairId) {
        self.connected.entries[usize::from(id.slot)] = None;
        self.connected.events.retain(|event| event.0 != id);
    }

    unsafe fn post(&mut self, id: QueuePairId, Work { direction, local, remote, len }: Work) {
        let Some(queue_pair) = self.connected.entry(id).and_then(|it| it.queue_pair.as_mut())
        else {
            return;
        };
        let opcode =
            if direction == Direction::Read { IBV_WR_RDMA_READ } else { IBV_WR_RDMA_WRITE };
        let piece = ffi::ibv_sge { addr: local.address, length: len as u32, lkey: local.key };
        let work = CONNECTED | u64::from(id.slot) << 32 | u64::from(id.serial);
        // SAFETY: the caller answers for the memory, and `&mut self` has all the core's queue pairs
        // that are ever posted to.
        let posted = unsafe { queue_pair.post(work, opcode, piece, (remote.address, remote.key)) };
        if let Err(error) = posted {
            // No later request may complete in this one's place.
            self.connected.entry(id).into_iter().for_each(|entry| entry.queue_pair = None);
            self.connected.fail(id, format_args!("cannot post: {error}"));
        }
    }

    fn next_event(&mut self) -> Option<(QueuePairId, QueuePairEvent)> {
        if self.connected.steps > 0 {
            self.connected.collect();
        }
        self.connected.events.pop_front()
    }

    fn is_busy(&self) -> bool {
        self.connected.is_held_up()
    }

    #[cfg(test)]
    fn inject_failure(&mut self) {
        let entries = self.connected.entries.iter_mut().flatten();
        entries.filter_map(|entry| entry.queue_pair.as_mut()).for_each(|it| it.fail().unwrap());
    }
}
