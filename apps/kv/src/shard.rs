//! The keys that one core owns.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hasher};

use spinwire::rpc::{Context, Deferred, Failure};
use spinwire::{Buffer, SharedBuffer};

use crate::protocol::{MALFORMED, Method, NO_SUCH_KEY, split};

/// What a request came to. It may visit another core.
pub struct Outcome(Result<SharedBuffer, Failure>);

impl Outcome {
    pub fn send(self, call: Deferred, context: &mut Context<'_>) {
        match self.0 {
            Ok(value) => context.reply_shared(call, value),
            Err(failure) => context.fail(call, failure),
        }
    }
}

/// Which of so many shards a request is for.
pub fn owner(request: &[u8], shards: usize) -> usize {
    let mut hasher = DefaultHasher::new();
    hasher.write(split(request).unwrap_or_default().0);
    (hasher.finish() % shards as u64) as usize
}

/// A value stays in the request that brought it, and replies are sent from there.
#[derive(Default)]
pub struct Shard(HashMap<Box<[u8]>, SharedBuffer>);

impl Shard {
    pub fn apply(&mut self, method: Method, request: Buffer) -> Outcome {
        let Some((key, _)) = split(&request) else { return Outcome(Err(MALFORMED)) };
        Outcome(match method {
            Method::Get => self.0.get(key).cloned().ok_or(NO_SUCH_KEY),
            Method::Delete => {
                self.0.remove(key).map(|_| SharedBuffer::default()).ok_or(NO_SUCH_KEY)
            }
            Method::Put => {
                let key = Box::<[u8]>::from(key);
                let value = SharedBuffer::from(request).slice(1 + key.len()..);
                self.0.insert(key, value.unwrap_or_default());
                Ok(SharedBuffer::default())
            }
        })
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }
}
