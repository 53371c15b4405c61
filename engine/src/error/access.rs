//! Why a one-sided operation failed.

/// Why a one-sided operation failed. All but the last two are found before a byte is touched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AccessFault {
    /// It does not lie within the region.
    #[error("it is out of the region's bounds")]
    OutOfBounds,
    /// An atomic's address is no multiple of its size.
    #[error("it is misaligned")]
    Misaligned,
    /// The region was exposed without the right that it needs.
    #[error("the region does not allow it")]
    NotAllowed,
    /// The key is wrong or another core's, or its region has been revoked. A long operation that was
    /// under way during the revoke may have been done in part.
    #[error("the key is wrong, or its region has been revoked")]
    UnknownKey,
    /// The connection to a service or a client has ended.
    #[error("the connection has ended")]
    Disconnected,
}
