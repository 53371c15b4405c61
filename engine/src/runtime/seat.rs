//! A core between joining and its thread, and what it is apart from its engine.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::core::Core;
use super::driver::Driver;
use super::site::{Opening, Site};
use super::sleeping::Bed;
use super::waiting::Idling;
use crate::collective::Layout;
use crate::connect::{Address, Card, Directory, Network};
use crate::counters::Counters;
use crate::error::{During, Result};
use crate::fabric;
use crate::housekeeping::{Housekeeper, Owner, Watch};
use crate::names::{FabricKind, Rank};
use crate::topology::Place;

/// A core that has joined its job and waits for a thread. Until then, it is a busy peer.
pub struct Seat {
    pub(super) housekeeper: Housekeeper,
    pub(super) owner: Owner<Driver>,
    pub(super) identity: Identity,
}

/// What a core is, apart from its engine.
pub(super) struct Identity {
    pub rank: Rank,
    pub cpu: Option<u32>,
    pub idling: Idling,
    pub bed: Option<Arc<Bed>>,
    pub peer_timeout: Duration,
    pub directory: Arc<Directory>,
    pub world: Arc<Layout>,
    pub counters: Counters,
    pub site: Arc<Site>,
    pub place: Place,
    /// With the fabrics that it has open now.
    pub card: Card,
}

impl Identity {
    /// Opens the network fabrics that are allowed and not open yet. Opening can take long, so the
    /// housekeeper has the engine meanwhile.
    pub fn open_networks(&mut self, owner: &mut Owner<Driver>, watch: &Watch) -> Result<()> {
        let (rank, place, card, counters) =
            (self.rank, self.place.clone(), self.card.clone(), self.counters.clone());
        let mut opening =
            Opening { rank, place, card, local: None, networks: Vec::new(), counters };
        for Network { fabric, kind, .. } in &mut owner.enter().engine.peers.networks {
            if fabric.face_outward().during("listen beyond this host")? {
                self.card.offers[*kind as usize] = Ok(Address::of(&**fabric));
                self.bed
                    .iter()
                    .try_for_each(|bed| bed.add(&**fabric))
                    .during("watch for events")?;
            }
        }
        for kind in FabricKind::ALL.into_iter().filter(|&kind| kind != FabricKind::Shm) {
            let is_open =
                owner.enter().engine.peers.networks.iter().any(|network| network.kind == kind);
            if is_open || !self.site.settings.fabrics.allows(&[kind.name()]) {
                continue;
            }
            self.card.offers[kind as usize] =
                self.site.open_network(kind, &mut opening, &fabric::open, false)?;
            if let Some(network) = opening.networks.pop() {
                let watched =
                    network.fabric.events().into_iter().try_for_each(|event| watch.add(event));
                watched
                    .and_then(|()| self.bed.iter().try_for_each(|bed| bed.add(&*network.fabric)))
                    .during("watch for events")?;
                owner.enter().engine.peers.networks.push(network);
            }
        }
        Ok(())
    }
}

impl Seat {
    /// The rank that the core has.
    pub fn rank(&self) -> Rank {
        self.identity.rank
    }

    /// Opens the core on this thread, and pins the thread until the core is dropped.
    pub fn open(self) -> Result<Core> {
        Core::take(self)
    }
}

impl fmt::Debug for Seat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Seat").field("rank", &self.rank()).finish_non_exhaustive()
    }
}
