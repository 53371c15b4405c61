//! Requests that were dropped inside one of their core's calls, as by a handler.

use std::sync::{Arc, Mutex, PoisonError};

use crate::progress::thread::Signals;
use crate::wire::frame::RequestId;

/// The lock is taken only along with rare events.
pub(crate) struct Strays {
    requests: Mutex<Vec<RequestId>>,
    signals: Arc<Signals>,
}

impl Strays {
    pub fn new(signals: Arc<Signals>) -> Arc<Strays> {
        Arc::new(Strays { requests: Mutex::default(), signals })
    }

    /// The next turn gives it up before it takes any message.
    pub fn add(&self, id: RequestId) {
        self.requests.lock().unwrap_or_else(PoisonError::into_inner).push(id);
        self.signals.call_attention();
    }

    pub fn take(&self) -> Vec<RequestId> {
        std::mem::take(&mut self.requests.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
