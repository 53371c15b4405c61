//! The bytes that cores exchange. Every number is little-endian; `docs/protocol.md` gives the
//! rules that go with the formats.

pub(crate) mod collective;
pub(crate) mod datagram;
pub(crate) mod frame;
pub(crate) mod handshake;
pub(crate) mod key;
pub(crate) mod rma;
pub(crate) mod rpc;
pub(crate) mod tagged;
pub(crate) mod transfer;

/// The version of everything in this module, of the shared-memory ring and of the job exchange.
pub(crate) const VERSION: u16 = 6;

/// The postcard form of a value that is exchanged during set-up.
pub(crate) fn encode(value: &impl serde::Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("set-up messages hold only types that postcard can write")
}

pub(crate) fn version_mismatch(theirs: u16) -> String {
    format!(
        "it speaks version {theirs} of the wire protocol, and this process version {VERSION}; \
         build both with the same release of spinwire"
    )
}

/// Why a core has closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CloseReason {
    /// In good order.
    Closed = 1,
    /// After a panic or an error in the program. Peers count it as lost.
    Failed = 2,
}
