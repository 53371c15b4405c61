//! Everything that can go wrong, as one type.

mod access;
mod failure;

use std::fmt::Display;
use std::sync::Arc;

pub use self::access::AccessFault;
pub use self::failure::Failure;
use crate::names::{Rank, Tag};

/// The result of an operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation or a request failed. The core stays usable after any of these. Its layout in
/// memory is not promised.
///
/// ```
/// use spinwire::{Config, Core, Error, Tag};
///
/// let mut core = Core::open(Config::default())?;
/// core.send(core.rank(), Tag(0), b"hello")?;
/// let received = core.recv(core.rank(), Tag(0), &mut [0; 2]);
/// assert!(matches!(received, Err(Error::Truncated { len: 5, .. })));
/// # Ok::<(), spinwire::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
// With a tag of one byte, every result is copied in odd pieces, for which the processor stalls.
#[repr(u64)]
pub enum Error {
    /// The rank is not in the job.
    #[error("there is no rank {rank}: the job's ranks are 0 to {}", size - 1)]
    #[non_exhaustive]
    InvalidRank {
        /// The rank that was asked for.
        rank: Rank,
        /// The number of ranks.
        size: u32,
    },

    /// An argument makes no sense.
    #[error("invalid argument: {reason}{}", details.as_ref().map_or(String::new(), |it| format!(": {it}")))]
    #[non_exhaustive]
    InvalidArgument {
        /// What is wrong with it.
        reason: &'static str,
        /// The buffer or the list, and the numbers that do not fit.
        details: Option<Arc<str>>,
    },

    /// The message was longer than the buffer, which now holds its beginning. The rest is
    /// dropped, and later messages are not affected.
    #[error(
        "the message from rank {rank} with tag {tag} has {len} bytes, but the buffer holds {capacity}"
    )]
    #[non_exhaustive]
    Truncated {
        /// The sender.
        rank: Rank,
        /// The message's tag.
        tag: Tag,
        /// The message's true length.
        len: usize,
        /// The buffer's length.
        capacity: usize,
    },

    /// A typed message's length is no whole number of elements, so its sender has used another
    /// type. A receive into a buffer has taken it. A probe, a claim or `recv_alloc` leaves it.
    #[error(
        "the message from rank {rank} with tag {tag} has {len} bytes, \
         which is no whole number of elements of {width} bytes"
    )]
    #[non_exhaustive]
    PartialElement {
        /// The sender.
        rank: Rank,
        /// The message's tag.
        tag: Tag,
        /// The message's length in bytes.
        len: usize,
        /// The bytes in one of the receiver's elements.
        width: usize,
    },

    /// The deadline passed first.
    #[error("the deadline passed")]
    TimedOut,

    /// The deadline passed, and a message that had been matched then stood still for so long that
    /// it was given up. It is lost, and the other end gets [`Error::Aborted`].
    #[error("the deadline passed, and a message to or from rank {rank} was given up midway")]
    #[non_exhaustive]
    Abandoned {
        /// The other end.
        rank: Rank,
    },

    /// A started send was cancelled, or its deadline passed, after all its bytes had left, and for a
    /// second the peer did not say whether it had taken them. It gets all of the message or none.
    #[error(
        "a send to rank {rank} was given up after its bytes had left, and may still be received"
    )]
    #[non_exhaustive]
    InDoubt {
        /// The receiver.
        rank: Rank,
    },

    /// The request was cancelled before it finished.
    #[error("the request was cancelled")]
    Cancelled,

    /// The other end gave up on this message after it had been matched.
    #[error("rank {rank} gave up on the message midway")]
    #[non_exhaustive]
    Aborted {
        /// The other end.
        rank: Rank,
    },

    /// The peer closed its core in good order.
    #[error("rank {rank} has closed")]
    #[non_exhaustive]
    PeerLeft {
        /// The peer.
        rank: Rank,
    },

    /// The peer crashed, failed or fell silent. It stays lost.
    #[error("rank {rank} on {host} is lost: {reason}")]
    #[non_exhaustive]
    PeerLost {
        /// The peer.
        rank: Rank,
        /// The name of its host.
        host: Arc<str>,
        /// How the loss showed.
        reason: Arc<str>,
    },

    /// Contact with the peer was never made.
    #[error("rank {rank} on {host} was never reached: {reason}")]
    #[non_exhaustive]
    Unreachable {
        /// The peer.
        rank: Rank,
        /// The name of its host.
        host: Arc<str>,
        /// What was tried.
        reason: Arc<str>,
    },

    /// The operation would wait for ever: no core that could send the message is left.
    #[error("no matching message has arrived, and no other core that could send one is left")]
    NoSender,

    /// The operation would wait for ever: the sender holds back further messages until this core
    /// receives some of its earlier ones.
    #[error(
        "rank {rank} can send no more until some of its earlier messages are received; \
         receive those first, or use any tag"
    )]
    #[non_exhaustive]
    Stalled {
        /// The sender.
        rank: Rank,
    },

    /// A send that had already returned is not known to have arrived.
    #[error("messages to rank {rank} were not delivered: {reason}")]
    #[non_exhaustive]
    Undelivered {
        /// The lowest rank that this happened to.
        rank: Rank,
        /// What became of it.
        reason: Arc<str>,
    },

    /// Two ranks of a group disagree on a collective. The group is
    /// revoked.
    #[error("the ranks of a group disagree: {calls}")]
    #[non_exhaustive]
    Mismatch {
        /// The two ranks.
        ranks: [Rank; 2],
        /// What each of them called.
        calls: Arc<str>,
    },

    /// A member of the group died, left or gave up, so none of the group's collectives can finish
    /// any more. [`Group::shrink`](crate::Group::shrink) makes a new group of those that remain.
    #[error("the group is revoked: {reason}")]
    #[non_exhaustive]
    Revoked {
        /// That member.
        rank: Rank,
        /// Whether it died or cannot be reached, as opposed to having left or given up.
        is_lost: bool,
        /// What became of it.
        reason: Arc<str>,
    },

    /// A call has failed.
    #[error(
        "the call failed, and {}: {}",
        if *may_have_run { "may have run" } else { "never ran" },
        cause.as_ref().map_or_else(|| failure.to_string(), ToString::to_string)
    )]
    #[non_exhaustive]
    Call {
        /// Why.
        failure: Failure,
        /// If not, its handler was never started, and it is safe to make the call again.
        may_have_run: bool,
        /// What became of the peer, if its connection has ended.
        cause: Option<Arc<str>>,
    },

    /// A one-sided operation has failed.
    #[error("{operation} failed: {fault}{}", details.as_ref().map_or(String::new(), |it| format!(": {it}")))]
    #[non_exhaustive]
    Access {
        /// Why.
        fault: AccessFault,
        /// What it was, and at whom.
        operation: Arc<str>,
        /// The numbers that do not fit, or what became of the peer.
        details: Option<Arc<str>>,
    },

    /// No connection to a service was made.
    #[error("cannot connect to {address}: {reason}")]
    #[non_exhaustive]
    Connect {
        /// The service's address.
        address: Arc<str>,
        /// What went wrong.
        reason: Arc<str>,
    },

    /// There was no memory for a message, or for one more request.
    #[error(
        "cannot allocate {}; raise `ulimit -v`, or have less in flight",
        if *bytes == 0 { "memory".into() } else { format!("{bytes} bytes") }
    )]
    #[non_exhaustive]
    OutOfMemory {
        /// How much was needed, or 0 if even a little was too much.
        bytes: usize,
    },

    /// The core holds as many requests, or as many calls, as it may, so this one was not started.
    #[error("a core can hold {limit} requests; wait for some before starting more")]
    #[non_exhaustive]
    TooManyRequests {
        /// How many that is. A send that was dropped counts until it has ended.
        limit: usize,
    },

    /// A setting has a value that cannot be used.
    #[error("{name}: {problem}")]
    #[non_exhaustive]
    Setting {
        /// The setting's environment variable, or `address` or `key` for those of a service.
        name: &'static str,
        /// What is wrong, and what would be right.
        problem: Arc<str>,
    },

    /// The job could not be formed, or a fabric could not be opened.
    #[error("{reason}")]
    #[non_exhaustive]
    Setup {
        /// What failed, and what to do about it.
        reason: Arc<str>,
    },
}

/// The same words, since that is how an error which leaves `main` is printed.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        Display::fmt(self, f)
    }
}

impl Error {
    pub(crate) const fn invalid(reason: &'static str) -> Error {
        Error::InvalidArgument { reason, details: None }
    }

    #[cold]
    pub(crate) fn invalid_with(reason: &'static str, details: impl Display) -> Error {
        Error::InvalidArgument { reason, details: Some(details.to_string().into()) }
    }

    pub(crate) fn setting(name: &'static str, problem: impl Display) -> Error {
        Error::Setting { name, problem: problem.to_string().into() }
    }

    pub(crate) fn setup(reason: impl Display) -> Error {
        let reason = crate::sys::sandbox::explain(reason.to_string());
        // Any step of the set-up may be the one that runs out of descriptors or of address space.
        let lacks_advice =
            |(error, _): &(&str, _)| reason.contains(error) && !reason.contains("`ulimit -");
        let reason =
            match [("(os error 24)", 'n'), ("(os error 12)", 'v')].into_iter().find(lacks_advice) {
                Some((_, limit)) => format!("{reason}; raise `ulimit -{limit}`"),
                None => reason,
            };
        Error::Setup { reason: reason.into() }
    }
}

/// Turns a failure of the system during set-up into an [`Error`] that says what was being done.
pub(crate) trait During<T> {
    fn during(self, action: impl Display) -> Result<T>;
}

impl<T, E: Display> During<T> for Result<T, E> {
    fn during(self, action: impl Display) -> Result<T> {
        self.map_err(|cause| Error::setup(format_args!("cannot {action}: {cause}")))
    }
}
