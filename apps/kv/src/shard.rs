//! The keys that one core owns.

use std::collections::HashMap;

use spinwire::SharedBuffer;
use spinwire::rpc::{Bytes, Failure, Shard};

use crate::protocol::{MALFORMED, Method, NO_SUCH_KEY, OTHER_SHARD, shard_number, split};

/// A value stays in the request that brought it, and replies are sent from there.
pub struct Store {
    shard: Shard,
    values: HashMap<Box<[u8]>, SharedBuffer>,
}

impl Store {
    pub fn new(shard: Shard) -> Store {
        Store { shard, values: HashMap::new() }
    }

    pub fn apply(&mut self, method: Method, request: Bytes<'_>) -> Result<SharedBuffer, Failure> {
        let (key, _) = split(&request).ok_or(MALFORMED)?;
        match method {
            _ if !self.shard.owns(shard_number(&request)) => Err(OTHER_SHARD),
            Method::Get => self.values.get(key).cloned().ok_or(NO_SUCH_KEY),
            Method::Delete => {
                self.values.remove(key).map(|_| SharedBuffer::default()).ok_or(NO_SUCH_KEY)
            }
            Method::Put => {
                let key = Box::<[u8]>::from(key);
                let value = SharedBuffer::from(request.into_buffer()).slice(1 + key.len()..);
                self.values.insert(key, value.unwrap_or_default());
                Ok(SharedBuffer::default())
            }
        }
    }

    pub fn len(&self) -> usize {
        self.values.len()
    }
}
