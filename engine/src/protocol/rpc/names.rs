//! What calls, their ends and their failures are called.

use std::fmt;
use std::sync::Arc;

use crate::error::{Error, Failure};
use crate::names::Peer;
use crate::wire::rpc::Body;

/// A peer that a core can call: a rank of its job, a service or a client.
///
/// It stands for one connection of one core. A peer that restarts or connects again gets another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerId {
    pub(crate) slot: u32,
    /// Never the same twice in a process.
    pub(crate) serial: u64,
}

impl PeerId {
    #[inline]
    pub(crate) fn peer(self) -> Peer {
        Peer(self.slot)
    }
}

/// What is called: a method of one version of a class of service. The numbers are the program's.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Procedure(pub(crate) u64);

impl Procedure {
    /// Every core answers this by itself, with no bytes, and it cannot be registered.
    pub const PING: Procedure = Procedure(u64::MAX);

    /// Puts the three numbers together.
    pub const fn new(class: u32, version: u16, method: u16) -> Procedure {
        Procedure((class as u64) << 32 | (version as u64) << 16 | method as u64)
    }

    /// The class of service.
    pub const fn class(self) -> u32 {
        (self.0 >> 32) as u32
    }

    /// The version of that class.
    pub const fn version(self) -> u16 {
        (self.0 >> 16) as u16
    }

    /// The method.
    pub const fn method(self) -> u16 {
        self.0 as u16
    }
}

impl fmt::Debug for Procedure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "class {}, version {}, method {}", self.class(), self.version(), self.method())
    }
}

/// A failure's place in this list is its number on the wire.
const FAILURES: [Failure; 16] = [
    Failure::Code(0),
    Failure::UnknownClass,
    Failure::UnknownVersion,
    Failure::UnknownMethod,
    Failure::TooLarge,
    Failure::Overloaded,
    Failure::Draining,
    Failure::Aborted,
    Failure::Panicked,
    Failure::Unanswered,
    Failure::TimedOut,
    Failure::Cancelled,
    Failure::Disconnected,
    Failure::Other,
    Failure::Malformed,
    Failure::OutOfBounds,
];
/// Added to that number if the handler was started.
const HAS_RUN: u32 = 1 << 31;
/// The code of an `Overloaded` that comes from the engine's limit, and not from a handler.
const AT_LIMIT: u64 = 1;

impl Failure {
    pub(super) fn answer(self, has_run: bool) -> Body<'static> {
        self.with_code(has_run, if let Failure::Code(code) = self { code } else { 0 })
    }

    /// The answer of an engine that is at its limit.
    pub(super) fn at_limit() -> Body<'static> {
        Failure::Overloaded.with_code(false, AT_LIMIT)
    }

    fn with_code(self, has_run: bool, code: u64) -> Body<'static> {
        let kind = FAILURES.iter().position(|&known| known == self).unwrap_or(0) as u32;
        Body::Failure { kind: kind | (HAS_RUN * u32::from(has_run)), code }
    }

    pub(super) fn decode(kind: u32, code: u64) -> Error {
        let at_limit = "the receiver has no room for it; raise SPINWIRE_CALL_MEMORY there";
        let known = *FAILURES.get((kind & !HAS_RUN) as usize).unwrap_or(&Failure::Other);
        let (failure, cause) = match known {
            Failure::Code(_) => (Failure::Code(code), None),
            Failure::Overloaded if code == AT_LIMIT => (known, Some(at_limit.into())),
            _ => (known, None),
        };
        failure.error(kind & HAS_RUN != 0, cause)
    }

    /// What a handler's own call came to says nothing of its caller's deadline or connection.
    pub(super) fn passed_on(self) -> Failure {
        match self {
            Failure::TimedOut | Failure::Cancelled | Failure::Disconnected => Failure::Unanswered,
            other => other,
        }
    }

    pub(crate) fn error(self, may_have_run: bool, cause: Option<Arc<str>>) -> Error {
        Error::Call { failure: self, may_have_run, cause }
    }
}

/// News of a peer, for [`Core::on_peer`](crate::Core::on_peer).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PeerEvent {
    /// A client has connected, this core has connected to a service, or a rank has had its first
    /// call from or to this core. It comes before any of the peer's requests.
    #[non_exhaustive]
    Joined {
        /// The peer.
        peer: PeerId,
    },
    /// The connection has ended, and its calls with it.
    #[non_exhaustive]
    Left {
        /// The peer.
        peer: PeerId,
        /// Whether it crashed or fell silent, as opposed to closing.
        is_lost: bool,
        /// Who it was, and what became of it.
        reason: Arc<str>,
    },
}
