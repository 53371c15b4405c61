//! A core that has joined its job, and what it is apart from its worker.

use std::sync::Arc;
use std::time::Duration;

use super::site::{Opening, Site};
use crate::counters::Counters;
use crate::error::{During, Result};
use crate::names::{FabricKind, Rank};
use crate::progress::sleeping::WaitSet;
use crate::progress::thread::{Owner, ProgressThread, Signals};
use crate::progress::waiting::Idling;
use crate::progress::worker::Worker;
use crate::protocol::collective::Layout;
use crate::topology::CorePlacement;
use crate::transport::net::driver;
use crate::transport::{AddressVector, WorkerAddress};

pub(crate) struct Joined {
    pub thread: ProgressThread,
    pub owner: Owner<Worker>,
    pub identity: Identity,
}

/// What a core is, apart from its engine.
pub(crate) struct Identity {
    pub rank: Rank,
    pub cpu: Option<u32>,
    pub idling: Idling,
    pub wait_set: Option<Arc<WaitSet>>,
    pub peer_timeout: Duration,
    pub addresses: Arc<AddressVector>,
    pub world: Arc<Layout>,
    pub counters: Counters,
    pub site: Arc<Site>,
    pub place: CorePlacement,
    /// With the fabrics that it has open now.
    pub address: WorkerAddress,
}

impl Identity {
    /// Opens the network fabrics that are allowed and not open yet. Opening can take long, so the
    /// progress thread has the engine meanwhile.
    pub fn open_networks(&mut self, owner: &mut Owner<Worker>, signals: &Signals) -> Result<()> {
        let (rank, place, address, counters) =
            (self.rank, self.place.clone(), self.address.clone(), self.counters.clone());
        let mut opening = Opening { rank, place, address, local: None, nets: Vec::new(), counters };
        for net in owner.enter().engine.transport.nets() {
            if net.listen_externally().during("listen beyond this host")? {
                self.address.transport_addresses[net.properties.kind as usize] = Ok(net.address());
                self.wait_set
                    .iter()
                    .try_for_each(|wait_set| wait_set.add(net))
                    .during("watch for events")?;
            }
        }
        for kind in FabricKind::ALL.into_iter().filter(|&kind| kind != FabricKind::Shm) {
            let is_open = owner
                .enter()
                .engine
                .transport
                .nets()
                .iter()
                .any(|network| network.properties.kind == kind);
            if is_open || !self.site.settings.fabrics.allows(&[kind.name()]) {
                continue;
            }
            self.address.transport_addresses[kind as usize] =
                self.site.open_network(kind, &mut opening, &driver::open, false)?;
            if let Some(mut network) = opening.nets.pop() {
                network.listen_externally().during("listen beyond this host")?;
                let watched = network.events().try_for_each(|event| signals.watch(event));
                watched
                    .and_then(|()| {
                        self.wait_set.iter().try_for_each(|wait_set| wait_set.add(&network))
                    })
                    .during("watch for events")?;
                owner.enter().engine.transport.nets().push(network);
            }
        }
        Ok(())
    }
}
