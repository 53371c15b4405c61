//! The target's side: the regions that this core has exposed, and the requests that it serves.
//!
//! A peer that has been given a place is a *holder*, and reaches the memory without a word. So a region
//! keeps its memory, once it is revoked, until every holder has detached or gone.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::Arc;

use slab::Slab;

use super::Action;
use crate::error::{AccessFault, Error, Result};
use crate::memory::{Exposed, Reserve};
use crate::names::{Peer, PerPeer, Rights};
use crate::reduction::Update;
use crate::transfer::{Channel, RegionKey};
use crate::transport::{Departure, Urgency};
use crate::wire::frame::EAGER_MAX;
use crate::wire::rma::{Body, Control, DirectAddress, RegionName, Request, Shape};
use crate::wire::transfer::RemoteAddress;

struct Region {
    secret: u64,
    memory: Arc<Exposed>,
    shape: Shape,
    key: Option<RegionKey>,
    /// By peer and attachment.
    holders: BTreeMap<(u32, u32), DirectAddress>,
    is_revoked: bool,
}

impl Region {
    fn local_holders(&self) -> impl Iterator<Item = Peer> {
        let local =
            self.holders.iter().filter(|(_, place)| matches!(place, DirectAddress::Local(_)));
        local.map(|(holder, _)| Peer(holder.0))
    }
}

#[derive(Default)]
pub(super) struct Regions {
    table: Slab<Region>,
    /// For each peer, why the first put or accumulate since its last flush was refused.
    refusals: PerPeer<Option<AccessFault>>,
    /// What a reply is copied into, since no slice may be made of exposed memory.
    reply: Vec<u8>,
}

impl Drop for Regions {
    /// Memory that a local peer may still be using is never freed.
    fn drop(&mut self) {
        let held = self.table.drain().filter(|region| region.local_holders().next().is_some());
        held.for_each(|region| std::mem::forget(region.memory));
    }
}

impl Regions {
    pub fn expose(
        &mut self,
        memory: Arc<Exposed>,
        rights: Rights,
        secret_bits: u64,
    ) -> Result<(RegionName, Shape)> {
        let secret = u64::from_ne_bytes(crate::sys::random()?) & secret_bits;
        let index = u32::try_from(self.table.vacant_key())
            .map_err(|_| Error::TooManyRequests { limit: u32::MAX as usize })?;
        self.table.reserve_total(self.table.len() + 1)?;
        self.reply.resize(EAGER_MAX, 0);
        let shape =
            Shape { len: memory.bytes.len(), rights, skew: memory.bytes.addr().get() as u8 };
        let holders = BTreeMap::new();
        self.table.insert(Region { secret, memory, shape, key: None, holders, is_revoked: false });
        Ok((RegionName { index, secret }, shape))
    }

    fn find(&mut self, name: RegionName) -> Option<&mut Region> {
        self.table.get_mut(name.index as usize).filter(|region| region.secret == name.secret)
    }

    pub fn has(&mut self, name: RegionName) -> bool {
        self.find(name).is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    pub fn names(&self) -> Vec<RegionName> {
        let name = |(index, region): (usize, &Region)| RegionName {
            index: index as u32,
            secret: region.secret,
        };
        self.table.iter().map(name).collect()
    }

    pub fn local_holders(&self) -> impl Iterator<Item = Peer> {
        self.table.iter().flat_map(|(_, region)| region.local_holders())
    }

    /// The holders of regions that have been revoked.
    pub fn awaited(&self) -> impl Iterator<Item = Peer> {
        let revoked = self.table.iter().filter(|(_, region)| region.is_revoked);
        revoked.flat_map(|(_, region)| region.holders.keys().map(|holder| Peer(holder.0)))
    }

    /// The answer to a peer that attaches.
    pub fn grant(
        &mut self,
        channel: &mut Channel<'_>,
        name: RegionName,
        (peer, number): (Peer, u32),
    ) -> Control {
        let Some(region) = self.find(name).filter(|region| !region.is_revoked) else {
            return Control::Deny;
        };
        let start = region.memory.bytes.as_ptr().expose_provenance();
        let local = match peer {
            Peer::OWN => Some(RemoteAddress { address: start as u64, in_heap: 0 }),
            _ => channel.peers.address_for(peer, start),
        };
        let place = local.map(DirectAddress::Local).or_else(|| {
            let whole = (start..start + region.shape.len, region.shape.rights);
            channel.region_address(peer, whole, &mut region.key).map(DirectAddress::Rdma)
        });
        region.holders.extend(place.map(|place| ((peer.0, number), place)));
        Control::Grant(region.shape, place)
    }

    /// Refuses all requests from now on, and returns the holders, who must be told.
    pub fn revoke(&mut self, channel: &mut Channel<'_>, name: RegionName) -> Vec<(Peer, u32)> {
        let Some(region) = self.find(name).filter(|region| !region.is_revoked) else {
            return Vec::new();
        };
        region.is_revoked = true;
        let holders = region.holders.keys().map(|&(peer, number)| (Peer(peer), number)).collect();
        self.try_remove(channel, name);
        holders
    }

    pub fn on_detach(
        &mut self,
        channel: &mut Channel<'_>,
        name: RegionName,
        (peer, number): (Peer, u32),
    ) {
        self.find(name).and_then(|region| region.holders.remove(&(peer.0, number)));
        self.try_remove(channel, name);
    }

    fn try_remove(&mut self, channel: &mut Channel<'_>, name: RegionName) {
        if self.find(name).is_some_and(|region| region.is_revoked && region.holders.is_empty()) {
            let mut region = self.table.remove(name.index as usize);
            region.key.take().into_iter().for_each(|key| channel.invalidate(key));
        }
    }

    pub fn on_departures(&mut self, channel: &mut Channel<'_>, departures: &[Departure]) {
        for &Departure { peer, may_be_running, .. } in departures {
            self.refusals.get_mut(peer).and_then(Option::take);
            for (_, region) in &mut self.table {
                while let Some((&holder, _)) =
                    region.holders.range((peer.0, 0)..=(peer.0, u32::MAX)).next()
                {
                    region.holders.remove(&holder);
                    std::mem::forget(may_be_running.then(|| region.memory.clone()));
                }
            }
        }
        self.names().into_iter().for_each(|name| self.try_remove(channel, name));
    }

    /// Does what a peer asks. `None` if that makes no sense.
    pub fn serve(
        &mut self,
        channel: &mut Channel<'_>,
        peer: Peer,
        (name, offset): (RegionName, u64),
        request: Request<'_>,
    ) -> Option<()> {
        let (action, bytes, id) = match request {
            Request::Put(bytes) => (Action::Put, NonNull::from(bytes), None),
            Request::Accumulate { update, bytes } => {
                (Action::Accumulate(Update::decode(update)?), bytes.into(), None)
            }
            Request::Get { id, len } => {
                (Action::Get, self.reply.get_mut(..len).unwrap_or_default().into(), Some(id))
            }
            Request::Fetch { id, update, operand, expected } => {
                let update = Update::decode(update)?;
                (Action::Fetch { update, operand, expected }, NonNull::from(&[][..]), Some(id))
            }
        };
        let offset = usize::try_from(offset).unwrap_or(usize::MAX);
        let region = self.find(name).filter(|region| !region.is_revoked);
        let outcome = region.ok_or(AccessFault::UnknownKey).and_then(|region| {
            action.check(region.shape, offset, bytes.len())?;
            // SAFETY: it has been checked, and the region keeps its memory. Only a get writes `bytes`,
            // which are then this table's own.
            Ok(unsafe {
                action.perform(region.memory.bytes.cast::<u8>().as_ptr().add(offset), bytes)
            })
        });
        let old = outcome.unwrap_or_default().to_le_bytes();
        let answer = match (id, outcome, action) {
            (None, outcome, _) => {
                outcome.err().map(|fault| self.refusals.entry(peer).get_or_insert(fault));
                return Some(());
            }
            (Some(id), Err(fault), _) => Body::Refusal(id, fault),
            (Some(id), Ok(_), Action::Get) => Body::Reply(id, &self.reply[..bytes.len()]),
            (Some(id), Ok(_), _) => Body::Reply(id, &old),
        };
        channel.reply(peer, &answer.encode(), Urgency::Later);
        Some(())
    }

    pub fn on_flush(&mut self, channel: &mut Channel<'_>, peer: Peer, id: u64) {
        // What has been put is then seen by those that reach the memory in other ways.
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        let refusal = self.refusals.get_mut(peer).and_then(Option::take);
        let answer = refusal.map_or(Body::Reply(id, &[]), |fault| Body::Refusal(id, fault));
        channel.reply(peer, &answer.encode(), Urgency::Later);
    }
}
