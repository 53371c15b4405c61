//! What every core of a job knows of the others, and the choice of a fabric from it.

use std::collections::HashSet;
use std::hash::Hash;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::names::{FabricKind, Rank};
use crate::transport::net::driver::Driver;
use crate::wire::key::Key;

/// A core's address on a fabric, or why it has none.
pub(crate) type AddressOrReason = Result<TransportAddress, Arc<str>>;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct TransportAddress {
    /// The places that it can reach. Two cores can use a fabric if they have one in common. What
    /// follows a `#` is left out of messages.
    pub reach: Arc<[String]>,
    /// For the fabric to read.
    pub bytes: Box<[u8]>,
    /// Where a link can go when this does not answer, from rail 1 on.
    pub spares: Box<[SpareAddress]>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SpareAddress {
    pub is_udp: bool,
    pub max_datagram: u16,
    pub reach: Arc<[String]>,
    pub bytes: Box<[u8]>,
}

impl SpareAddress {
    pub fn of(driver: &dyn Driver) -> SpareAddress {
        let (properties, TransportAddress { reach, bytes, .. }) =
            (driver.properties(), TransportAddress::of(driver));
        let max_datagram = u16::try_from(properties.max_datagram).unwrap_or(u16::MAX);
        SpareAddress { is_udp: properties.kind == FabricKind::Udp, max_datagram, reach, bytes }
    }

    pub fn kind(&self) -> FabricKind {
        if self.is_udp { FabricKind::Udp } else { FabricKind::Verbs }
    }
}

impl TransportAddress {
    pub fn of(fabric: &dyn Driver) -> TransportAddress {
        TransportAddress::new(fabric.reach(), fabric.address())
    }

    pub fn new(reach: Vec<String>, bytes: impl Into<Box<[u8]>>) -> TransportAddress {
        TransportAddress { reach: reach.into(), bytes: bytes.into(), spares: Box::default() }
    }

    fn places(&self) -> String {
        self.reach
            .iter()
            .filter_map(|place| place.split('#').next())
            .collect::<Vec<_>>()
            .join(" and ")
    }
}

/// How to reach one core.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct WorkerAddress {
    pub host: Arc<str>,
    /// Its job has more cores than CPUs there.
    pub is_oversubscribed: bool,
    /// The credit that it gives each new peer, for each protocol that has eager frames.
    pub first_window: u32,
    /// In the order of [`FabricKind::ALL`].
    pub transport_addresses: [AddressOrReason; FabricKind::ALL.len()],
}

impl WorkerAddress {
    pub fn on(&self, fabric: FabricKind) -> &AddressOrReason {
        &self.transport_addresses[fabric as usize]
    }

    /// The fabric of highest priority that two cores share, which is the same seen from either.
    pub fn choose(&self, other: &WorkerAddress) -> Option<FabricKind> {
        let is_shared = |&fabric: &FabricKind| match (self.on(fabric), other.on(fabric)) {
            (Ok(ours), Ok(theirs)) => ours.reach.iter().any(|place| theirs.reach.contains(place)),
            _ => false,
        };
        FabricKind::ALL.into_iter().filter(is_shared).max_by_key(|fabric| fabric.priority())
    }

    /// Why this core shares no fabric with one outside its job.
    pub fn why_none(&self, service: &WorkerAddress) -> String {
        let reasons = FabricKind::ALL.map(|fabric| match (self.on(fabric), service.on(fabric)) {
            (Err(reason), _) => format!("{fabric}: here, {reason}"),
            (_, Err(reason)) => format!("{fabric}: there, {}", reason.escape_debug()),
            (Ok(ours), Ok(theirs)) => {
                format!(
                    "{fabric}: this end reaches {}, but that {}",
                    ours.places(),
                    theirs.places().escape_debug()
                )
            }
        });
        format!("there is no fabric in common ({})", reasons.join("; "))
    }

    fn fabric_names(&self) -> String {
        let open = FabricKind::ALL.into_iter().filter(|&fabric| self.on(fabric).is_ok());
        let names = open.map(FabricKind::name).collect::<Vec<_>>().join(", ");
        if names.is_empty() { "nothing".into() } else { names }
    }
}

pub(crate) struct AddressVector {
    /// By rank.
    pub workers: Vec<Arc<WorkerAddress>>,
    /// Seals handshakes. It differs between runs of a job, even with the same secret.
    pub key: Arc<Key>,
}

/// Replaces `value` by an equal one that was seen before, if there is one.
fn share<T: Eq + Hash + ?Sized>(seen: &mut HashSet<Arc<T>>, value: &mut Arc<T>) {
    match seen.get(value) {
        Some(known) => *value = known.clone(),
        None => _ = seen.insert(value.clone()),
    }
}

impl AddressVector {
    /// Most of what an address says, others say too, and that is kept once.
    pub fn new(mut workers: Vec<WorkerAddress>, key: Key) -> AddressVector {
        let (mut texts, mut reaches) = (HashSet::new(), HashSet::new());
        for WorkerAddress { host, transport_addresses, .. } in &mut workers {
            share(&mut texts, host);
            for address_or_reason in transport_addresses {
                match address_or_reason {
                    Ok(TransportAddress { reach, spares, .. }) => {
                        share(&mut reaches, reach);
                        spares.iter_mut().for_each(|spare| share(&mut reaches, &mut spare.reach));
                    }
                    Err(reason) => share(&mut texts, reason),
                }
            }
        }
        AddressVector { workers: workers.into_iter().map(Arc::new).collect(), key: key.into() }
    }

    pub fn size(&self) -> u32 {
        self.workers.len() as u32
    }

    pub fn worker(&self, rank: Rank) -> &WorkerAddress {
        &self.workers[rank.0 as usize]
    }

    pub fn choose(&self, own: Rank, other: Rank) -> Option<FabricKind> {
        self.worker(own).choose(self.worker(other))
    }

    /// Why two ranks do not share a fabric.
    pub fn why_not(&self, fabric: FabricKind, own: Rank, other: Rank) -> String {
        match (self.worker(own).on(fabric), self.worker(other).on(fabric)) {
            (Ok(_), Ok(_)) if fabric == FabricKind::Shm => {
                "the ranks differ in host, network namespace or user".into()
            }
            (Ok(ours), Ok(theirs)) => {
                format!(
                    "rank {own} reaches {}, but rank {other} {}",
                    ours.places(),
                    theirs.places()
                )
            }
            (Err(ours), Err(theirs)) if ours == theirs => format!("on both ranks, {ours}"),
            (Err(ours), Err(theirs)) => {
                format!("on rank {own}, {ours}, and on rank {other}, {theirs}")
            }
            (Err(reason), _) => format!("on rank {own}, {reason}"),
            (_, Err(reason)) => format!("on rank {other}, {reason}"),
        }
    }

    /// What each of two ranks offers, and why every fabric is ruled out.
    pub fn why_none(&self, own: Rank, other: Rank) -> String {
        let reasons =
            FabricKind::ALL.map(|fabric| format!("{fabric}: {}", self.why_not(fabric, own, other)));
        let (ours, theirs) = (self.worker(own).fabric_names(), self.worker(other).fabric_names());
        format!(
            "no fabric in common: rank {own} offers {ours}, and rank {other} offers {theirs} ({})",
            reasons.join("; ")
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For each fabric, the place that a worker address reaches, or after `!` why it has no
    /// address.
    fn address_vector(workers: &[[&str; 3]]) -> AddressVector {
        let address_or_reason = |text: &str| match text.strip_prefix('!') {
            Some(reason) => Err(reason.into()),
            None => Ok(TransportAddress::new(vec![text.into()], [])),
        };
        let worker_address = |transport_addresses: &[&str; 3]| WorkerAddress {
            host: "host".into(),
            is_oversubscribed: false,
            first_window: 0,
            transport_addresses: transport_addresses.map(address_or_reason),
        };
        AddressVector::new(workers.iter().map(worker_address).collect(), Key::new(b""))
    }

    #[test]
    fn both_ends_choose_the_best_fabric_that_they_share() {
        let address_vector = address_vector(&[
            ["a", "ib", "ip"],
            ["a", "ib", "ip"],
            ["b", "ib", "ip"],
            ["c", "roce", "ip"],
            ["d", "!none", "ip"],
        ]);
        let expected = [FabricKind::Shm, FabricKind::Verbs, FabricKind::Udp, FabricKind::Udp];
        for (rank, fabric) in (1..).map(Rank).zip(expected) {
            assert_eq!(
                [address_vector.choose(Rank(0), rank), address_vector.choose(rank, Rank(0))],
                [Some(fabric); 2]
            );
        }
    }

    #[test]
    fn fuzz_the_worker_address_of_a_client_or_service() {
        let workers = address_vector(&[["a", "!none", "ip#1"], ["b", "ib", "ip#1"]]).workers;
        let samples = Vec::from_iter(workers.iter().map(crate::wire::encode));
        crate::tests::fuzz::fuzz(&samples, 1.0, |bytes| {
            postcard::from_bytes(bytes).is_ok_and(|theirs: WorkerAddress| {
                assert!(!workers[0].why_none(&theirs).contains('\n'));
                assert_eq!(workers[0].choose(&theirs), theirs.choose(&workers[0]));
                workers[0].choose(&theirs).is_some()
            })
        });
    }

    #[test]
    fn with_none_in_common_every_fabric_and_reason_is_given() {
        let address_vector =
            address_vector(&[["a", "!there is no RDMA device", "IPv4"], ["b", "ib", "IPv6"]]);
        assert_eq!(address_vector.choose(Rank(0), Rank(1)), None);
        assert_eq!(
            address_vector.why_none(Rank(0), Rank(1)),
            "no fabric in common: rank 0 offers shm, udp, and rank 1 offers shm, verbs, udp (shm: the \
             ranks differ in host, network namespace or user; verbs: on rank 0, there is no RDMA \
             device; udp: rank 0 reaches IPv4, but rank 1 IPv6)"
        );
    }
}
