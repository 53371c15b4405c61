//! The choices for an endpoint, and for each send and receive.

use std::net::SocketAddr;

/// How an endpoint is opened, beyond what its [`Config`](crate::Config) says.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    pub(super) bind: Option<SocketAddr>,
    pub(super) has_prefix: bool,
    pub(super) is_quiet: bool,
}

impl Options {
    /// On UDP and XDP, binds this address, where port 0 takes a free one. Without it, that is a
    /// free port on every address of both families. With it, UDP is preferred to verbs.
    pub fn bind(self, address: SocketAddr) -> Options {
        Options { bind: Some(address), ..self }
    }

    /// In prefix mode, the first buffer of each send and receive, and the bytes of an inject, start
    /// with [room for the header](super::Endpoint::prefix). It is off by default.
    pub fn prefix(self, has_prefix: bool) -> Options {
        Options { has_prefix, ..self }
    }

    /// Whether a send gives a completion unless it says otherwise. By default it does.
    pub fn completions(self, are_wanted: bool) -> Options {
        Options { is_quiet: !are_wanted, ..self }
    }
}

/// The context and flags of one send or receive. A plain number is a context with no flags.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Work {
    pub(super) context: u64,
    pub(super) more_follows: bool,
    pub(super) is_reported: Option<bool>,
}

impl Work {
    /// Its completion carries `context`.
    pub fn new(context: u64) -> Work {
        Work { context, ..Work::default() }
    }

    /// Puts off the doorbell until a send or receive without this, or the next poll.
    pub fn more(self, more_follows: bool) -> Work {
        Work { more_follows, ..self }
    }

    /// Whether this send gives a completion. Without one, its buffers are dropped once they have
    /// been sent. A receive always gives one, and so does a send that fails.
    pub fn completion(self, is_wanted: bool) -> Work {
        Work { is_reported: Some(is_wanted), ..self }
    }
}

impl From<u64> for Work {
    #[inline]
    fn from(context: u64) -> Work {
        Work::new(context)
    }
}
