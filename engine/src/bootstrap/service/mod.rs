//! How a client and a service meet at the service's address, before their cores exchange
//! handshakes.
//!
//! ```text
//! service ── "spinwire", version, nonce ──▶ client
//!         ◀─ "spinwire", version, nonce ──
//!         ◀─ sealed nothing ──────────────   proves the key; without one, each end checks the other's user
//!         ── sealed worker address ───────▶   or an empty message: the seal was wrong
//!         ◀─ sealed worker address, name ─
//!         ── sealed name ─────────────────▶
//! ```

mod acceptor;
mod client;
mod current_address;

pub(crate) use acceptor::Acceptor;
pub use acceptor::Listener;
pub(crate) use client::introduce;
pub(crate) use current_address::CurrentAddress;

use crate::bootstrap::job::Credentials;
use crate::bootstrap::job::session::Nonce;
use crate::config::RootAddress;
use crate::error::{Error, Result};
use crate::wire::key::Key;

/// The most that is read of a worker address.
const MAX_WORKER_ADDRESS: usize = 64 << 10;

/// The address, and the secret for meetings there.
fn parse(address: &str, key: &str, least_port: u16) -> Result<(RootAddress, Credentials)> {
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

/// Seals the handshakes of one connection.
fn link_key(secret: &Credentials, service: &Nonce, client: &Nonce) -> Key {
    secret.key.derive(&[&b"link"[..], service, client].concat())
}
