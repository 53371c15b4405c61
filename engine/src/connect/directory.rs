//! What every core of a job knows of the others, and the choice of a fabric from it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::names::{FabricKind, Rank};
use crate::wire::key::Key;

/// A core's address on a fabric, or why it has none.
pub(crate) type Offer<T> = Result<T, String>;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ShmAddress {
    /// Equal for cores that can share memory.
    pub neighbourhood: String,
    pub socket: String,
}

/// How to reach one core.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Card {
    pub host: Arc<str>,
    pub shm: Offer<ShmAddress>,
    pub verbs: Offer<Vec<u8>>,
}

pub(crate) struct Directory {
    /// By rank.
    pub cards: Vec<Card>,
    /// Seals greetings. It differs between runs of a job, even with the same secret.
    pub key: Key,
}

impl Directory {
    pub fn size(&self) -> u32 {
        self.cards.len() as u32
    }

    pub fn card(&self, rank: Rank) -> &Card {
        &self.cards[rank.0 as usize]
    }

    /// The best fabric that two ranks share, which is the same seen from either. Otherwise, why
    /// each was ruled out.
    pub fn choose(&self, own: Rank, other: Rank) -> Result<FabricKind, String> {
        let (ours, theirs) = (self.card(own), self.card(other));
        let shm = match both((own, &ours.shm), (other, &theirs.shm)) {
            Ok((a, b)) if a.neighbourhood == b.neighbourhood => return Ok(FabricKind::Shm),
            Ok(_) => "the ranks differ in host, network namespace or user".to_owned(),
            Err(reason) => reason,
        };
        match both((own, &ours.verbs), (other, &theirs.verbs)) {
            Ok(_) => Ok(FabricKind::Verbs),
            Err(verbs) => Err(format!("no fabric in common (shm: {shm}; verbs: {verbs})")),
        }
    }
}

fn both<'a, T>(a: (Rank, &'a Offer<T>), b: (Rank, &'a Offer<T>)) -> Result<(&'a T, &'a T), String> {
    match (a.1, b.1) {
        (Ok(ours), Ok(theirs)) => Ok((ours, theirs)),
        (Err(ours), Err(theirs)) if ours == theirs => Err(format!("on both ranks, {ours}")),
        (Err(reason), _) => Err(format!("on rank {}, {reason}", a.0)),
        (_, Err(reason)) => Err(format!("on rank {}, {reason}", b.0)),
    }
}
