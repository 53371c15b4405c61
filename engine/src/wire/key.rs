//! Proof that bytes come from a holder of the job's secret.

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

pub(super) const SEAL: usize = 32;

#[derive(Clone)]
pub(crate) struct Key(Hmac<Sha256>);

impl Key {
    pub fn new(secret: &[u8]) -> Key {
        Key(Hmac::new_from_slice(secret).expect("HMAC takes a key of any length"))
    }

    /// Bytes that only a holder of this key can work out.
    pub fn digest(&self, purpose: &[u8]) -> [u8; SEAL] {
        self.0.clone().chain_update(purpose).finalize().into_bytes().into()
    }

    /// A key for one purpose, whose seals mean nothing elsewhere.
    pub fn derive(&self, purpose: &[u8]) -> Key {
        Key::new(&self.digest(purpose))
    }

    /// `bytes`, followed by their HMAC.
    pub fn seal(&self, bytes: &[u8]) -> Vec<u8> {
        [bytes, &self.digest(bytes)].concat()
    }

    /// What was sealed, if it was sealed with this key.
    pub fn open<'a>(&self, sealed: &'a [u8]) -> Option<&'a [u8]> {
        let (bytes, seal) = sealed.split_last_chunk::<SEAL>()?;
        self.0.clone().chain_update(bytes).verify_slice(seal).is_ok().then_some(bytes)
    }
}
