//! The keys that one core owns.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hasher};
use std::sync::Arc;

use spinwire::Buffer;
use spinwire::rpc::{Context, Deferred, Failure};

use crate::protocol::{MALFORMED, Method, NO_SUCH_KEY, split};

/// The request that stored a value, kept whole so that the value is never moved.
type Entry = Arc<Buffer>;

/// What a request came to. It may visit another core.
pub struct Outcome(Result<Option<Entry>, Failure>);

impl Outcome {
    pub fn send(self, call: Deferred, context: &mut Context<'_>) {
        match self.0 {
            Ok(entry) => {
                let value = entry.as_ref().and_then(|entry| split(entry)).unwrap_or_default().1;
                context.reply(call, value);
            }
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

#[derive(Default)]
pub struct Shard(HashMap<Box<[u8]>, Entry>);

impl Shard {
    pub fn apply(&mut self, method: Method, request: Buffer) -> Outcome {
        let Some((key, _)) = split(&request) else { return Outcome(Err(MALFORMED)) };
        Outcome(match method {
            Method::Get => self.0.get(key).cloned().map(Some).ok_or(NO_SUCH_KEY),
            Method::Delete => self.0.remove(key).map(|_| None).ok_or(NO_SUCH_KEY),
            Method::Put => {
                self.0.insert(key.into(), Arc::new(request));
                Ok(None)
            }
        })
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }
}
