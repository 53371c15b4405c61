//! The unexpected queue: transfers that began before this core had reached their round.

use slab::Slab;

use super::args::mix;
use crate::memory::{Chains, Cursor, Reserve, Reserved, Store, Stored};
use crate::names::Peer;
use crate::transfer::Channel;
use crate::transfer::{Protocol, cost};
use crate::wire::collective::{Envelope, Portion, Signature, Stamp};
use crate::wire::transfer::{OPTIMISTIC_MAX, Rts};

struct Early {
    stamp: Stamp,
    peer: Peer,
    signature: Signature,
    body: Kept,
}

/// A [`Portion`] whose bytes are in the store.
enum Kept {
    Eager { bytes: Stored, more: usize },
    Rts(Rts),
}

pub(super) struct Unexpected {
    entries: Slab<Early>,
    /// By stamp and peer, and by stamp alone.
    by_peer: Chains,
    by_stamp: Chains,
    pub store: Store,
    /// A kernel needs its operand in one piece.
    joined: Vec<u8>,
}

#[inline]
fn hash(stamp: Stamp, peer: Option<Peer>) -> u32 {
    let peer = peer.map_or(0, |peer| u64::from(peer.0));
    mix(stamp.group, u64::from(stamp.seq) | peer << 32) as u32
}

impl Unexpected {
    pub fn new() -> Unexpected {
        let (entries, by_peer, by_stamp, store) = Default::default();
        Unexpected { entries, by_peer, by_stamp, store, joined: Vec::with_capacity(OPTIMISTIC_MAX) }
    }

    #[inline]
    pub fn reserve(&mut self, total: usize) -> Reserved {
        self.entries.reserve_total(total)?;
        self.by_peer.reserve_total(total)?;
        self.by_stamp.reserve_total(total)
    }

    pub fn put(
        &mut self,
        stamp: Stamp,
        peer: Peer,
        signature: Signature,
        portion: Portion<'_>,
    ) -> Reserved {
        self.reserve(self.entries.len() + 1)?;
        let mut cursor = Cursor::default();
        let body = match portion {
            Portion::Eager { bytes, more } => {
                self.store.make_room(bytes.len())?;
                let bytes = self.store.put(bytes.len(), |out| cursor.gather(&[bytes], out));
                Kept::Eager { bytes, more }
            }
            Portion::Rts(rts) => Kept::Rts(rts),
        };
        let entry = self.entries.insert(Early { stamp, peer, signature, body });
        self.by_peer.push(entry, hash(stamp, Some(peer)));
        self.by_stamp.push(entry, hash(stamp, None));
        Ok(())
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Whether all that has come for a collective has the signature of this rank's own.
    #[inline]
    pub fn agrees_with(&self, envelope: &Envelope) -> bool {
        let own = Signature { args: envelope.args.full, digest: envelope.digest };
        self.is_empty() || self.senders(envelope.stamp).all(|(_, theirs)| theirs == own)
    }

    /// Who has sent something for this collective, and with what signature.
    pub fn senders(&self, stamp: Stamp) -> impl Iterator<Item = (Peer, Signature)> {
        let entries = self.by_stamp.candidates(hash(stamp, None)).map(|entry| &self.entries[entry]);
        entries.filter(move |early| early.stamp == stamp).map(|early| (early.peer, early.signature))
    }

    /// The oldest entry from `peer` for this collective.
    #[inline(always)]
    pub fn find(&self, stamp: Stamp, peer: Peer) -> Option<usize> {
        if self.is_empty() {
            return None;
        }
        let is_it =
            |&entry: &usize| (self.entries[entry].stamp, self.entries[entry].peer) == (stamp, peer);
        self.by_peer.candidates(hash(stamp, Some(peer))).find(is_it)
    }

    /// Takes an entry if it is a whole transfer of `len` bytes in one eager frame.
    #[inline(never)]
    pub fn take_eager(
        &mut self,
        entry: usize,
        len: usize,
        channel: &mut Channel<'_>,
    ) -> Option<&[u8]> {
        matches!(&self.entries[entry].body, Kept::Eager { bytes, more: 0 } if bytes.len() == len)
            .then_some(())?;
        self.take(entry, channel);
        Some(&self.joined)
    }

    pub fn take(&mut self, entry: usize, channel: &mut Channel<'_>) -> (Signature, Portion<'_>) {
        self.by_peer.remove(entry);
        self.by_stamp.remove(entry);
        let Early { peer, signature, body, .. } = self.entries.remove(entry);
        match body {
            Kept::Eager { bytes: stored, more } => {
                channel.free(peer, Protocol::Collective, cost(stored.len()));
                self.joined.clear();
                self.store.drain(stored, |piece| self.joined.extend_from_slice(piece));
                (signature, Portion::Eager { bytes: &self.joined, more })
            }
            Kept::Rts(rts) => (signature, Portion::Rts(rts)),
        }
    }

    /// Drops what belongs to calls that will never take it.
    pub fn purge(&mut self, channel: &mut Channel<'_>, is_void: impl Fn(Stamp) -> bool) {
        if !self.is_empty() {
            let void = self.entries.iter().filter(|(_, early)| is_void(early.stamp));
            for entry in void.map(|(entry, _)| entry).collect::<Vec<_>>() {
                self.take(entry, channel);
            }
        }
    }
}
