//! Why a call to a procedure failed.

/// Why a call failed. [`Error::Call`](crate::Error::Call) also says whether it may have run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    /// Nothing is registered under that class.
    #[error("the peer has no such class of service")]
    UnknownClass,
    /// The class is there, in other versions.
    #[error("the peer has no such version of the service")]
    UnknownVersion,
    /// The version is there, with other methods.
    #[error("the service has no such method")]
    UnknownMethod,
    /// The request or the reply is longer than its receiver ever takes.
    #[error("it is too large for its receiver; see SPINWIRE_CALL_MEMORY")]
    TooLarge,
    /// The receiver is at a limit, or its handler has said that it has no room.
    #[error("the receiver has no room for it now")]
    Overloaded,
    /// The service takes no more calls, since it is about to close.
    #[error("the service is draining")]
    Draining,
    /// The service gave up on a long request or reply midway.
    #[error("the service aborted it")]
    Aborted,
    /// The handler panicked.
    #[error("its handler panicked")]
    Panicked,
    /// The handler dropped the call without answering it.
    #[error("its handler gave no answer")]
    Unanswered,
    /// The handler failed it with this code of its own.
    #[error("its handler failed it with code {0}")]
    Code(u64),
    /// Its deadline passed.
    #[error("the deadline passed")]
    TimedOut,
    /// The caller cancelled it.
    #[error("it was cancelled")]
    Cancelled,
    /// The connection has ended. A service that is there again needs a new one.
    #[error("the connection has ended")]
    Disconnected,
    /// A typed request or reply could not be read as its type.
    #[error("the request or the reply is not of the type that its receiver expects")]
    Malformed,
    /// A handler asked for bytes that its call's bulk does not have, or may not be used for.
    #[error("the call has no bulk with those bytes, or not for that direction")]
    OutOfBounds,
    /// A peer of a later release gave a reason that this one does not know.
    #[error("the peer gave a reason that this release does not know")]
    Other,
}
