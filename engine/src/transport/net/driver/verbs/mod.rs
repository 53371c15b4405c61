//! InfiniBand and RoCE: one UD queue pair, one completion queue and a pre-posted receive ring.

mod address;
#[allow(unsafe_code)]
mod batch;
mod ledger;
mod memory;
mod paths;
mod ports;
#[allow(unsafe_code)]
pub(crate) mod raw;

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ibverbs_sys as ffi;

use super::{BATCH, Batch, Driver, OpenParameters, Path, Properties};
use crate::counters::{Counter, Counters};
use crate::memory::registration::Registrar;
use crate::memory::{Block, Pool};
use crate::names::FabricKind;
use crate::sys::verbs::{Device, Domain, QueuePair};
use address::{Address, Gid};
use batch::Queues;
use ledger::Completed;
pub(crate) use memory::locked_bytes_for;
use memory::{GRH, Memory, SEND_SLOTS};
use paths::Paths;
use ports::Port;
pub(crate) use ports::survey;

/// A device that has gone, or cannot reset a queue pair, must not be asked again at every poll.
const RESET_EVERY: Duration = Duration::from_millis(250);

pub(crate) struct Verbs {
    queues: Queues,
    domain: Arc<Domain>,
    completions: Box<[ffi::ibv_wc; BATCH]>,
    /// The queue pair has failed, and the next poll resets it.
    is_broken: bool,
    /// Why the last reset failed, and when.
    failed_reset: Option<(io::Error, Instant)>,
    /// An event that no reset will mend.
    fatal_event: Option<String>,
    max_datagram: usize,
    counters: Counters,
}

pub(super) fn open(
    (name, number): (&str, u8),
    wishes: &OpenParameters<'_>,
) -> Result<Box<dyn Driver>, String> {
    let opened = ports::open(name, number, wishes.steering);
    let (device, port) = opened.map_err(|error| format!("cannot open {name}:{number}: {error}"))?;
    Ok(Box::new(Verbs::new(device, port, wishes)?))
}

impl Verbs {
    fn new(device: Device, port: Port, wishes: &OpenParameters<'_>) -> Result<Verbs, String> {
        let Port { address: port, partition_index, .. } = port;
        let (name, mtu) = (format!("{}:{}", port.device, port.port), port.mtu as usize);
        let on_port = |reason| format!("{name}: {reason}");
        let failed =
            |action| move |error| on_port(memory::explain(action, &error, mtu, wishes.cores));
        let domain = Domain::new(device).map_err(failed("make a protection domain"))?;
        let memory = Memory::new(&domain, mtu, wishes.cores, wishes.node).map_err(on_port)?;
        let queue_pair = QueuePair::new(&domain, [SEND_SLOTS as u32, 2], [memory.depth as u32, 1])
            .map_err(failed("make a queue pair"))?;
        tracing::info!(
            "queue pair {} on {port}: {} receives, {} bytes inline",
            queue_pair.number,
            memory.depth,
            queue_pair.max_inline
        );
        let paths = Paths::new(port, wishes.steering.clone(), domain.clone(), wishes.cpus.clone());
        let paths = paths.map_err(failed("start a thread"))?;
        let mut queues = Queues::new(queue_pair, paths, memory, partition_index, wishes.job_id);
        queues.start().map_err(failed("start the queue pair"))?;
        let completions = Box::new([ffi::ibv_wc::default(); BATCH]);
        Ok(Verbs {
            queues,
            domain,
            completions,
            is_broken: false,
            failed_reset: None,
            fatal_event: None,
            max_datagram: mtu.min(wishes.max_datagram),
            counters: wishes.counters.clone(),
        })
    }

    #[cold]
    fn on_failure(&mut self, cause: impl Display) {
        // A port that keeps failing must not flood the log.
        let resets = self.counters.get(Counter::QueuePairResets);
        if !std::mem::replace(&mut self.is_broken, true) && (resets + 1).is_power_of_two() {
            tracing::warn!("resetting the queue pair on {}: {cause}", self.queues.paths.own);
        }
    }

    /// Whatever was in the queues is lost, and the links send it again.
    #[cold]
    fn recover(&mut self) {
        self.counters.bump(Counter::QueuePairResets);
        self.is_broken = false;
        let failure = self.queues.restart(&mut self.completions[..]).err();
        if let Some(error) = &failure {
            self.on_failure(format_args!("the last reset failed: {error}"));
        }
        self.failed_reset = failure.map(|error| (error, Instant::now()));
    }

    /// What is wrong at this end, if anything.
    fn trouble(&self) -> Option<String> {
        let state = self.domain.device.port(self.queues.paths.own.port).map(|port| port.state);
        match (&self.fatal_event, state, &self.failed_reset) {
            (Some(event), ..) => Some(format!("this host's device has failed or gone: {event}")),
            (_, Err(error), _) => Some(format!("this host's device has failed or gone: {error}")),
            (.., Some((error, _))) => Some(format!("the queue pair cannot be reset: {error}")),
            (_, Ok(ffi::ibv_port_state::IBV_PORT_ACTIVE), _) => None,
            _ => Some("this host's port is down".into()),
        }
    }

    fn try_poll(&mut self, batch: &mut Batch) -> io::Result<usize> {
        // A few slots wait for an empty poll, so that an answer need not wait for them.
        if self.queues.ledger.free_receives() > self.queues.memory.depth / 16 {
            self.queues.refill()?;
        }
        let Queues { queue_pair, ledger, memory, .. } = &mut self.queues;
        let count = queue_pair.poll(&mut self.completions[..])?;
        for completion in &self.completions[..count] {
            let id = completion.wr_id();
            let completed = match completion.error() {
                Some((status, _)) if ledger.is_current(id) => {
                    return Err(io::Error::other(QueuePair::describe_status(status)));
                }
                Some(_) => Completed::Contradiction,
                None => {
                    let is_receive = completion.opcode() & ffi::ibv_wc_opcode::IBV_WC_RECV != 0;
                    ledger.complete(id, is_receive, &mut memory.pool)
                }
            };
            match completed {
                Completed::Receive(slot) => {
                    if let Some(len) =
                        completion.len().checked_sub(GRH).filter(|&len| len <= self.max_datagram)
                    {
                        self.counters.bump(Counter::DatagramsReceived);
                        let datagram = memory.slots.bytes(memory.datagram_offset(slot), len);
                        // SAFETY: the slot is posted again only by a later poll, or by a reset.
                        unsafe { batch.push(datagram, None) };
                    } else {
                        self.counters.bump(Counter::BadCompletions);
                    }
                    ledger.free_receive(slot);
                }
                Completed::Sends => {}
                Completed::Contradiction => self.counters.bump(Counter::BadCompletions),
            }
        }
        if count == 0 && ledger.free_receives() > 0 {
            self.queues.refill()?;
        }
        Ok(count)
    }
}

impl Driver for Verbs {
    fn properties(&self) -> Properties {
        Properties {
            kind: FabricKind::Verbs,
            is_xdp: false,
            max_datagram: self.max_datagram,
            safe_datagram: self.max_datagram,
            polls_the_kernel: false,
            sends_by_the_kernel: false,
            sends_from_any_memory: false,
        }
    }

    fn address(&self) -> Vec<u8> {
        let (port, queue_pair) = (self.queues.paths.own.clone(), self.queues.queue_pair.number);
        crate::wire::encode(&Address { port, queue_pair, q_key: self.queues.q_key })
    }

    fn reach(&self) -> Vec<String> {
        Vec::from_iter(self.queues.paths.own.gids.iter().map(Gid::reach).collect::<BTreeSet<_>>())
    }

    fn open_path(&mut self, address: &[u8]) -> Result<Path, String> {
        self.queues.paths.open(address)
    }

    fn close_path(&mut self, path: Path) {
        self.queues.paths.close(path);
    }

    fn describe(&self, path: Path) -> String {
        let trouble = self.trouble().map(|trouble| format!("; {trouble}"));
        self.queues.paths.describe(path) + &trouble.unwrap_or_default()
    }

    fn pool(&mut self) -> &mut Pool {
        &mut self.queues.memory.pool
    }

    fn registrar(&self) -> Option<Box<dyn Registrar>> {
        Some(Box::new(self.domain.clone()))
    }

    fn discard_sends(&mut self) {
        self.on_failure("sends have not completed for a second");
        self.recover();
    }

    fn stage(&mut self, path: Path, header: &[u8], body: Option<&Block>) -> bool {
        if self.queues.batch_is_full() {
            self.ring_doorbell();
        }
        !self.is_broken && self.queues.stage(path, header, body, &self.counters)
    }

    fn ring_doorbell(&mut self) {
        if let Err(error) = self.queues.post_batch(&self.counters) {
            self.on_failure(format_args!("cannot post sends: {error}"));
        }
    }

    fn poll(&mut self, batch: &mut Batch) -> usize {
        if self.is_broken {
            if self.failed_reset.as_ref().is_none_or(|(_, at)| at.elapsed() >= RESET_EVERY) {
                self.recover();
            }
            if self.is_broken {
                return 0;
            }
        }
        self.try_poll(batch).unwrap_or_else(|error| {
            self.on_failure(error);
            1
        })
    }

    fn events(&self) -> Option<BorrowedFd<'_>> {
        Some(self.domain.device.events())
    }

    fn arrivals(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.queues.queue_pair.arrivals()]
    }

    fn arm(&mut self) -> bool {
        // A reset that has failed is not worth spinning for.
        if self.is_broken {
            self.failed_reset.is_some()
        } else {
            self.queues.queue_pair.arm().is_ok()
        }
    }

    fn attend(&mut self) {
        while let Some((kind, text)) = self.domain.device.next_event() {
            let port = &self.queues.paths.own;
            match kind {
                ffi::IBV_EVENT_QP_FATAL
                | ffi::IBV_EVENT_QP_REQ_ERR
                | ffi::IBV_EVENT_QP_ACCESS_ERR => {
                    self.on_failure(text);
                }
                ffi::IBV_EVENT_CQ_ERR | ffi::IBV_EVENT_DEVICE_FATAL => {
                    tracing::warn!("{port}: {text}");
                    self.fatal_event = Some(text);
                }
                ffi::IBV_EVENT_PORT_ERR | ffi::IBV_EVENT_LID_CHANGE => {
                    tracing::warn!("{port}: {text}")
                }
                _ => tracing::debug!("{port}: {text}"),
            }
        }
    }

    #[cfg(test)]
    fn sabotage(&mut self) {
        self.queues.queue_pair.fail().unwrap();
    }
}
