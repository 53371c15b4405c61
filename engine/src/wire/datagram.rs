//! The link's datagrams.
//!
//! ```text
//! 0      1       2           4        6      8         16    20    24
//! | kind | flags | ack delay | serial | echo | link id | seq | ack | frames, or a bitmap
//! ```

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// Sequenced, and followed by frames.
pub(crate) const DATA: u8 = 3;
/// Not sequenced. Followed by a [`Bitmap`] if the flags have [`GAPS`].
pub(crate) const ACK: u8 = 4;
/// Not sequenced, and padded to a length that the path may not carry.
pub(crate) const MTU_PROBE: u8 = 5;
/// Not sequenced. A trial of `seq` bytes has arrived.
pub(crate) const MTU_ACK: u8 = 6;

/// The sender is waiting for the acknowledgement: do not delay it.
pub(crate) const ACK_NOW: u8 = 1;
/// Datagrams beyond `ack` have arrived, so `ack` alone does not tell what is missing.
pub(crate) const GAPS: u8 = 2;
/// The last frame goes on in the next datagram.
pub(crate) const CONTINUES: u8 = 4;
/// The sender's last datagram.
pub(crate) const GOODBYE: u8 = 8;
/// With [`GOODBYE`]: the sender's program failed.
pub(crate) const FAILED: u8 = 16;
/// A datagram has arrived twice since the last acknowledgement.
pub(crate) const REPEATED: u8 = 32;

/// The most datagrams that may be unacknowledged on one link: as many as a [`Bitmap`] covers.
pub(crate) const WINDOW: usize = 256;
/// The smallest MTU of InfiniBand.
pub(crate) const MIN_DATAGRAM: usize = 256;
pub(crate) const HEADER: usize = size_of::<Header>();

/// Bit `i`, counted from the low bit of byte 0, says that datagram `ack + i` has arrived.
pub(crate) type Bitmap = [u8; WINDOW / 8];

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(crate) struct Header {
    pub kind: u8,
    pub flags: u8,
    /// Microseconds for which the datagram named by `echo` waited here. All ones: too long to say.
    pub ack_delay: U16,
    /// Counts transmissions, so a datagram that is sent again has a new one.
    pub serial: U16,
    /// The serial of the datagram that arrived last.
    pub echo: U16,
    /// The id that the addressee chose for this link, [`stamped`] with the body's length.
    pub link_id: U64,
    pub seq: U32,
    /// Every datagram before this one has arrived.
    pub ack: U32,
}

impl Header {
    /// Splits a datagram into its header and its body.
    #[inline]
    pub fn parse(datagram: &[u8]) -> Option<(&Header, &[u8])> {
        let (header, body) = Header::ref_from_prefix(datagram).ok()?;
        let bitmap = if header.has(GAPS) { size_of::<Bitmap>() } else { 0 };
        (matches!(header.kind, DATA | MTU_PROBE | MTU_ACK)
            || (header.kind == ACK && body.len() == bitmap))
            .then_some((header, body))
    }

    #[inline]
    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }
}

/// A datagram that was cut short or padded on its way then bears a wrong id, and is dropped.
#[inline]
pub(crate) fn stamped(link_id: u64, body_len: usize) -> U64 {
    (link_id ^ (body_len as u64) << 48).into()
}

/// The place of a datagram in its link's order. It wraps around.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Seq(pub u32);

impl Seq {
    /// Every link starts just below the wrap, so that wrapping is never a rare path.
    pub const FIRST: Seq = Seq(u32::MAX - 20);

    pub fn plus(self, count: usize) -> Seq {
        Seq(self.0.wrapping_add(count as u32))
    }

    /// How far this lies after `base`, or `None` if it lies before.
    pub fn after(self, base: Seq) -> Option<usize> {
        usize::try_from(self.0.wrapping_sub(base.0) as i32).ok()
    }
}

/// The serial before a link's first, just below the wrap for the same reason as [`Seq::FIRST`].
pub(crate) const SERIAL_BASE: u16 = u16::MAX - 30;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_headers() {
        let samples =
            [(DATA, 0, 40), (ACK, 0, 0), (ACK, GAPS, 32), (MTU_PROBE, 0, 9), (MTU_ACK, 0, 0)]
                .map(|(kind, flags, len)| [vec![kind, flags], vec![0; HEADER - 2 + len]].concat());
        crate::tests::fuzz::fuzz(&samples, 1.0, |datagram| Header::parse(datagram).is_some());
    }
}
