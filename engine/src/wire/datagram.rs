//! The link's datagrams.
//!
//! ```text
//! 0       1           2      4     6     8         16
//! | flags | ack delay | echo | seq | ack | address | frames, or a bitmap
//! ```
//!
//! `address` is the [`LinkId`] that the addressee chose, XORed with the packet number and the
//! body's length. The addressee recovers the number, and takes the datagram only if that is near
//! the last. So one field shows a datagram to be forged, stale, cut short or padded.
//!
//! On a sealed link the body is encrypted, and is followed by a tag that covers the header too.

use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::time::{MICROSECOND, Nanos};

/// Sequenced, and followed by frames. It is combined with flags.
pub(crate) const DATA: u8 = 128;
/// Not sequenced, with a [`Grant`] in place of `seq`. It is combined with flags. If they have [`GAPS`], a
/// bitmap follows: bit `i`, counted from the low bit of byte 0, says that datagram `ack + i` has arrived.
pub(crate) const ACK: u8 = 64;
/// Not sequenced, and padded to a length that the path may not carry. 1 and 2 are handshakes.
pub(crate) const MTU_PROBE: u8 = 3;
/// Not sequenced. A probe of `seq` bytes has arrived.
pub(crate) const MTU_ACK: u8 = 4;
/// The rest of the header is that of a data datagram for which there was no link.
pub(crate) const RESET: u8 = 5;
/// The bytes from `seq` on of a data datagram of `ack` bytes, under that one's packet number.
pub(crate) const FRAGMENT: u8 = 6;

/// The sender is waiting for the acknowledgement: do not delay it.
pub(crate) const ACK_NOW: u8 = 1;
/// Datagrams beyond `ack` have arrived, so `ack` alone does not tell what is missing.
pub(crate) const GAPS: u8 = 2;
/// The last frame goes on in the next datagram.
pub(crate) const CONTINUES: u8 = 4;
/// The sender's last datagram.
pub(crate) const CLOSE: u8 = 8;
/// With [`CLOSE`]: the sender's program failed.
pub(crate) const FAILED: u8 = 16;
/// A datagram has arrived twice since the last acknowledgement.
pub(crate) const REPEATED: u8 = 32;

/// The most datagrams that may be unacknowledged on one link. Their bitmap fits a safe datagram.
pub(crate) const WINDOW: usize = 4095;
/// The most on a path whose round trip is short.
pub(crate) const SHORT_WINDOW: usize = 256;
/// As many as a new link may send. They hold the longest eager message at an MTU of 1024, with room
/// to spare.
pub(crate) const FIRST_WINDOW: usize = 16;
/// The smallest MTU of InfiniBand.
pub(crate) const MIN_DATAGRAM: usize = 256;
/// What every IPv4 host must take in one piece, less the headers.
pub(crate) const SAFE_DATAGRAM: usize = 548;
pub(crate) const TAG: usize = 16;
pub(crate) const HEADER: usize = size_of::<Header>();

pub(crate) const LONGEST_BITMAP: usize = WINDOW.div_ceil(8);

/// The datagrams that a sender may have in flight: 12 bits for now, and above those the logarithm of what it
/// may have after a pause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grant(pub u16);

impl Grant {
    /// What holds until the first acknowledgement.
    pub const FIRST: Grant = Grant((FIRST_WINDOW.ilog2() as u16) << 12 | FIRST_WINDOW as u16);
    /// With one, each datagram would wait for a round trip.
    const LEAST: usize = 2;

    pub fn new(now: usize, after_pause: usize) -> Grant {
        let after_pause = after_pause.clamp(FIRST_WINDOW, SHORT_WINDOW).ilog2() as u16;
        Grant(after_pause << 12 | now.clamp(Grant::LEAST, WINDOW) as u16)
    }

    pub fn now(self) -> usize {
        (usize::from(self.0) & WINDOW).max(Grant::LEAST)
    }

    pub fn after_pause(self) -> usize {
        (1 << (self.0 >> 12)).max(FIRST_WINDOW)
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(crate) struct Header {
    /// The kind, and the flags that go with it.
    pub flags: u8,
    /// For how long the datagram named by `echo` waited here.
    pub ack_delay: AckDelay,
    /// The low bits of the packet number of the data that arrived last.
    pub echo: U16,
    pub seq: U16,
    /// Every datagram before this one has arrived.
    pub ack: U16,
    pub address: U64,
}

impl Header {
    /// Splits a datagram into its header and its body.
    #[inline(always)]
    pub fn parse(datagram: &[u8]) -> Option<(&Header, &[u8])> {
        let (header, body) = Header::ref_from_prefix(datagram).ok()?;
        let is_sound = match header.flags {
            DATA.. | MTU_PROBE | MTU_ACK => true,
            ACK..DATA if header.has(GAPS) => (1..=LONGEST_BITMAP).contains(&body.len()),
            ACK..DATA => body.is_empty(),
            _ => false,
        };
        is_sound.then_some((header, body))
    }

    #[inline(always)]
    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }
}

/// Microseconds up to 127, and then steps of 32 µs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(transparent)]
pub(crate) struct AckDelay(u8);

impl AckDelay {
    /// It was not measured, or is too long to say.
    pub const UNKNOWN: AckDelay = AckDelay(u8::MAX);

    #[inline]
    pub fn new(delay: Nanos) -> AckDelay {
        let micros = delay / MICROSECOND;
        AckDelay(micros.min(124 + micros / 32).min(u8::MAX.into()) as u8)
    }

    #[inline]
    pub fn get(self) -> Option<Nanos> {
        let micros = Nanos::from(self.0).max(32 * Nanos::from(self.0.saturating_sub(124)));
        (self != AckDelay::UNKNOWN).then_some(micros * MICROSECOND)
    }
}

/// What one end calls a link: 24 bits by which it finds the link, below 40 random ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LinkId(pub u64);

impl LinkId {
    pub const INDEX_MASK: u64 = (1 << 24) - 1;
    /// How far a packet number may lie behind the greatest so far, and ahead of it. A datagram from
    /// further back could bear a `seq` that has come round again.
    const BEHIND: u64 = 1 << 14;
    const AHEAD: u64 = 1 << 17;

    /// The `address` of a datagram to this end.
    #[inline(always)]
    pub fn address(self, packet_number: u64, body_len: usize) -> U64 {
        (self.0 ^ packet_number << 24 ^ (body_len as u64) << 48).into()
    }

    /// The packet number of a datagram that this end has received, if it is near `greatest`.
    #[inline(always)]
    pub fn packet_number(self, header: &Header, body_len: usize, greatest: u64) -> Option<u64> {
        let least = greatest - LinkId::BEHIND;
        let shifted = header.address.get() ^ self.address(0, body_len).get();
        let ahead = shifted.wrapping_sub(least << 24).rotate_right(24);
        (ahead < LinkId::BEHIND + LinkId::AHEAD).then(|| least + ahead)
    }

    /// The number of the first datagram to this end. It comes from those random bits that the
    /// range of packet numbers spares a forger from guessing.
    pub fn first_seq(self) -> Seq {
        Seq((self.0 >> 24) as u16)
    }
}

/// The place of a datagram in its link's order. It wraps around.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Seq(pub u16);

impl Seq {
    #[inline(always)]
    pub fn plus(self, count: usize) -> Seq {
        Seq(self.0.wrapping_add(count as u16))
    }

    /// Whether both ends time this datagram even when they spare the clock. That is one in 15, an odd
    /// period, so that replies of two or four datagrams do not keep missing it.
    #[inline(always)]
    pub fn is_sampled(self) -> bool {
        self.0.is_multiple_of(15)
    }

    /// How far this lies after `base`, or `None` if it lies before.
    #[inline(always)]
    pub fn after(self, base: Seq) -> Option<usize> {
        usize::try_from(self.0.wrapping_sub(base.0) as i16).ok()
    }
}

/// The packet number before a link's first. Its low bits soon wrap, so that is never a rare path.
pub(crate) const PACKET_NUMBER_BASE: u64 = (1 << 16) - 30;

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    #[test]
    fn fuzz_headers() {
        let samples = [(DATA, 40), (ACK, 0), (ACK | GAPS, 32), (MTU_PROBE, 9), (MTU_ACK, 0)]
            .map(|(flags, len)| [vec![flags], vec![0; HEADER - 1 + len]].concat());
        crate::tests::fuzz::fuzz(&samples, 1.0, |datagram| Header::parse(datagram).is_some());
    }

    #[test]
    fn a_packet_number_is_recovered_only_near_the_last_and_at_its_length() {
        let id = LinkId(0x1234_5678_9abc_def0);
        for greatest in [PACKET_NUMBER_BASE, 1 << 24, (1 << 40) - 1, 1 << 50] {
            let read = |number, len| {
                let header = Header { address: id.address(number, 100), ..Header::new_zeroed() };
                id.packet_number(&header, len, greatest)
            };
            for near in [greatest - LinkId::BEHIND, greatest + 1, greatest + LinkId::AHEAD - 1] {
                assert_eq!([100, 99, 116].map(|len| read(near, len)), [Some(near), None, None]);
            }
            for far in [greatest - LinkId::BEHIND - 1, greatest + LinkId::AHEAD] {
                assert_eq!(read(far, 100), None);
            }
        }
    }

    #[test]
    fn an_ack_delay_is_never_overstated() {
        for micros in 0..5000 {
            let said = AckDelay::new(micros * MICROSECOND).get().map(|said| said / MICROSECOND);
            let slack = if micros < 128 { 0 } else { 31 };
            assert!(said.map_or(micros > 4000, |said| micros - said <= slack), "{micros}");
        }
    }
}
