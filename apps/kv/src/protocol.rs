//! What a client and the service say to each other.
//!
//! A request is the key's length in one byte, the key, and for a put the value. The reply to a get
//! is the value, and the others are empty.

use spinwire::rpc::{Failure, Procedure, Shard};

/// "kv" in ASCII.
const CLASS: u32 = 0x6b76;
const VERSION: u16 = 1;

pub const NO_SUCH_KEY: Failure = Failure::Code(1);
pub const MALFORMED: Failure = Failure::Code(2);
pub const OTHER_SHARD: Failure = Failure::Code(3);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Method {
    Get,
    Put,
    Delete,
}

impl Method {
    pub const ALL: [Method; 3] = [Method::Get, Method::Put, Method::Delete];

    pub fn procedure(self) -> Procedure {
        Procedure::new(CLASS, VERSION, self as u16)
    }
}

/// The start of a request, to which a value may be appended.
pub fn request(key: &[u8]) -> Result<Vec<u8>, String> {
    let too_long = |_| format!("a key has at most 255 bytes, and this has {}", key.len());
    Ok([&[u8::try_from(key.len()).map_err(too_long)?], key].concat())
}

/// The key and the value.
pub fn split(request: &[u8]) -> Option<(&[u8], &[u8])> {
    let (&len, rest) = request.split_first()?;
    rest.split_at_checked(len.into())
}

/// What a request's shard is chosen by.
pub fn shard_number(request: &[u8]) -> u64 {
    Shard::hash(split(request).unwrap_or_default().0)
}
