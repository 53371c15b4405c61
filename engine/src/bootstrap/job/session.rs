//! What a process and the root say to each other. The key itself never crosses the wire.
//!
//! ```text
//! root   ── "spinwire", version, nonce ──▶   the root speaks first
//!        ◀─ "spinwire", version, nonce ──    member
//!        ◀─ sealed JoinRequest ───────────   once for each round
//!        ── sealed JoinResult ───────────▶   or an empty message: the seal was wrong
//! ```

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::sys::cpu;
use crate::sys::thread::spawn_quiet;
use crate::wire::key::Key;
use crate::wire::{VERSION, encode, version_mismatch};

const MAGIC: &[u8; 8] = b"spinwire";
/// The most that is read from someone who has not shown the key.
pub(crate) const MAX_OPENING: usize = 256;
pub(super) const MAX_REQUEST: usize = 1 << 20;
const MAX_UNPACKED: usize = u32::MAX as usize;

pub(crate) type Nonce = [u8; 16];

#[derive(Serialize, Deserialize)]
pub(super) struct JoinRequest {
    pub process: u32,
    pub processes: u32,
    pub contribution: Vec<u8>,
}

/// The job's id and every process's contribution, packed, or why the job cannot be formed.
pub(super) type JoinResult = Result<(Nonce, Vec<u8>), String>;

/// The root sends everything to everyone, and processes say much the same, so it is compressed.
///
/// The compressor takes 64 KiB of stack, which may be more than the program's thread has.
pub(super) fn pack(contributions: &[Vec<u8>]) -> Result<Vec<u8>, String> {
    let (bytes, (packed, result)) = (encode(&contributions), std::sync::mpsc::channel());
    let compress = move || _ = packed.send(miniz_oxide::deflate::compress_to_vec(&bytes, 6));
    let thread = spawn_quiet("spinwire-pack", cpu::allowed().unwrap_or_default().into(), compress);
    _ = thread.map_err(|error| format!("the root cannot start a thread: {error}"))?.join();
    result.recv().map_err(|error| error.to_string())
}

pub(super) fn unpack(packed: &[u8]) -> Option<Vec<Vec<u8>>> {
    let bytes = miniz_oxide::inflate::decompress_to_vec_with_limit(packed, MAX_UNPACKED).ok()?;
    postcard::from_bytes(&bytes).ok()
}

pub(crate) fn opening(nonce: &Nonce) -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes(), nonce].concat()
}

pub(crate) fn read_opening(message: &[u8]) -> Result<Nonce, String> {
    let stranger = || "it does not speak spinwire's protocol".to_owned();
    let rest = message.strip_prefix(MAGIC).ok_or_else(stranger)?;
    match rest.split_first_chunk().map(|(version, nonce)| (u16::from_le_bytes(*version), nonce)) {
        Some((VERSION, nonce)) => nonce.try_into().map_err(|_| stranger()),
        Some((other, _)) => Err(version_mismatch(other)),
        None => Err(stranger()),
    }
}

/// Seals the messages of one connection, each with a key that is good for it alone.
pub(crate) struct Session {
    key: Key,
    messages: u32,
}

impl Session {
    pub fn new(secret: &Key, root: &Nonce, member: &Nonce) -> Session {
        Session { key: secret.derive(&[&b"session"[..], root, member].concat()), messages: 0 }
    }

    /// The two sides take turns, so one count serves both directions.
    fn next_key(&mut self) -> Key {
        self.messages += 1;
        self.key.derive(&self.messages.to_le_bytes())
    }

    pub fn seal(&mut self, value: &impl Serialize) -> Vec<u8> {
        self.next_key().seal(&encode(value))
    }

    pub fn open<T: DeserializeOwned>(&mut self, sealed: &[u8]) -> Option<T> {
        postcard::from_bytes(self.next_key().open(sealed)?).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_version_is_named() {
        let mut message = opening(&[7; 16]);
        assert_eq!(read_opening(&message), Ok([7; 16]));
        message[8] = 1;
        assert!(read_opening(&message).unwrap_err().starts_with("it speaks version 1 of the wire"));
    }

    #[test]
    fn fuzz_the_handshake() {
        use crate::tests::fuzz::fuzz;
        fuzz(&[opening(&[7; 16])], 1.0, |message| read_opening(message).is_ok());
        fuzz(&[pack(&[vec![1; 300], vec![], vec![2, 3]]).unwrap()], 0.2, |packed| {
            unpack(packed).is_some()
        });
        let session = || Session::new(&Key::new(b"fuzz"), &[1; 16], &[2; 16]);
        let request = encode(&JoinRequest { process: 1, processes: 2, contribution: vec![3; 20] });
        fuzz(&[request], 0.1, |bytes| {
            let sealed = session().next_key().seal(bytes);
            let _ = session().open::<JoinResult>(&sealed);
            session().open::<JoinRequest>(&sealed).is_some()
        });
    }
}
