//! How a client and a service meet at the service's address, before their cores exchange
//! handshakes.
//!
//! ```text
//! service ── "spinwire", version, nonce ──▶ client
//!         ◀─ "spinwire", version, nonce ──
//!         ◀─ sealed choice of shard ──────   proves the key; without one, each end checks the other's user
//!         ── sealed welcome ──────────────▶   or an empty message: the seal was wrong
//!         ◀─ sealed introduction ─────────
//!         ── sealed name ─────────────────▶
//! ```
//!
//! The welcome and the introduction each have a worker address and a new X25519 key. So the
//! connection's key is secret from others who have the service's, and from those who learn it later.

mod acceptor;
mod client;
mod current_address;

pub(crate) use acceptor::Acceptor;
pub use acceptor::Listener;
pub(crate) use client::{Meeting, Unmet};
pub(crate) use current_address::CurrentAddress;

use std::io;

use ring::agreement::{EphemeralPrivateKey, UnparsedPublicKey, X25519, agree_ephemeral};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::bootstrap::job::Credentials;
use crate::config::RootAddress;
use crate::error::{Error, Result};
use crate::transport::WorkerAddress;
use crate::wire::key::Key;

/// The most that is read of a worker address.
const MAX_WORKER_ADDRESS: usize = 64 << 10;

/// One of the cores among which a service divides its keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    /// Its number, from 0.
    pub index: u32,
    /// How many there are.
    pub count: u32,
}

impl Shard {
    /// What any core of a service without shards is.
    pub const WHOLE: Shard = Shard { index: 0, count: 1 };

    /// A number for a key that is the same in every release and on every host: the first 8 bytes of its
    /// SHA-256, little-endian.
    pub fn hash(key: &[u8]) -> u64 {
        u64::from_le_bytes(Sha256::digest(key).as_chunks().0[0])
    }

    /// Whether a client that chooses by this number, such as the hash of a key, comes here.
    pub fn owns(self, number: u64) -> bool {
        number.checked_rem(self.count.into()) == Some(self.index.into())
    }
}

/// The core that a client is sent to.
#[derive(Serialize, Deserialize)]
struct Welcome {
    address: WorkerAddress,
    shard: Shard,
    public_key: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
struct Introduction {
    address: WorkerAddress,
    name: u32,
    public_key: Vec<u8>,
}

/// The address, and the secret for meetings there.
pub(crate) fn parse(
    address: &str,
    key: &str,
    least_port: u16,
) -> Result<(RootAddress, Credentials)> {
    let place = RootAddress::read(address, least_port)
        .map_err(|problem| Error::setting("address", problem))?;
    if key.is_empty() && !place.is_loopback() {
        return Err(Error::setting(
            "key",
            format_args!("a service at {place} needs a key, since that is no loopback address"),
        ));
    }
    Ok((place, Credentials::new(key.as_bytes()).derive(b"service")))
}

/// One end's part of a connection's key.
struct KeyShare(EphemeralPrivateKey);

impl KeyShare {
    /// A new one, with its public key.
    fn new() -> io::Result<(KeyShare, Vec<u8>)> {
        let none = |_| io::Error::other("the kernel gives no random numbers");
        let own = EphemeralPrivateKey::generate(&X25519, &ring::rand::SystemRandom::new())
            .map_err(none)?;
        let public = own.compute_public_key().map_err(none)?.as_ref().to_vec();
        Ok((KeyShare(own), public))
    }

    /// The key of the connection's handshakes and datagrams.
    fn agree(self, theirs: &[u8], secret: &Credentials) -> io::Result<Key> {
        let derive = |shared: &[u8]| secret.key.derive(&[b"link", shared].concat());
        let agreed = agree_ephemeral(self.0, &UnparsedPublicKey::new(&X25519, theirs), derive);
        agreed.map_err(|_| io::Error::other("its public key is malformed"))
    }
}
