//! Carrying a datagram that was packed before its path narrowed.
//!
//! Its place in the order is fixed, so it is cut as it is, after any sealing, and joined again before
//! anything else reads it. Each link has one datagram in hand in each direction.

use zerocopy::{FromZeros, IntoBytes};

use super::Seal;
use crate::memory::{Block, Pool};
use crate::transport::net::driver::{Driver, Path};
use crate::wire::datagram::{DATA, FRAGMENT, HEADER, Header, LinkId};

/// No sender cuts a datagram into more.
const MOST_FRAGMENTS: usize = 64;

#[derive(Default)]
pub(super) struct Fragments {
    /// The datagram that is being cut, with its packet number, and how much of it has left.
    outgoing: Vec<u8>,
    number: u64,
    sent: usize,
    /// The one that is being joined, with its packet number, and where its fragments start and end.
    incoming: Vec<u8>,
    incoming_number: u64,
    arrived: Vec<(usize, usize)>,
}

impl Fragments {
    /// Takes the next datagram to cut, once the last has left.
    pub fn start(
        &mut self,
        (number, header): (u64, &Header),
        (pool, body): (&Pool, &Block),
        seal: Option<&mut Seal>,
    ) {
        (self.number, self.sent) = (number, 0);
        self.outgoing.clear();
        for bytes in [header.as_bytes(), pool.bytes(body), pool.zero_copy_bytes(body)] {
            self.outgoing.extend_from_slice(bytes);
        }
        seal.into_iter().for_each(|seal| seal.seal_whole(number, &mut self.outgoing));
    }

    /// Stages what is left, in datagrams of at most `size` bytes. False if the fabric refused some.
    pub fn flush(
        &mut self,
        (driver, path): (&mut dyn Driver, Path),
        to: LinkId,
        size: usize,
    ) -> bool {
        for piece in self.outgoing[self.sent..].chunks(size - HEADER) {
            let Some(block) = driver.pool().take() else { return false };
            driver.pool().extend(&block, piece.len()).copy_from_slice(piece);
            let header = Header {
                flags: FRAGMENT,
                seq: (self.sent as u16).into(),
                ack: (self.outgoing.len() as u16).into(),
                address: to.address(self.number, piece.len()),
                ..Header::new_zeroed()
            };
            let is_staged = driver.stage(path, header.as_bytes(), Some(&block));
            driver.pool().release(block);
            if !is_staged {
                return false;
            }
            self.sent += piece.len();
        }
        true
    }

    /// Takes a fragment, and returns its datagram once that is whole. That is data of at most `longest` bytes.
    pub fn join(
        &mut self,
        (header, body): (&Header, &[u8]),
        number: u64,
        longest: usize,
    ) -> Option<Vec<u8>> {
        let (start, len) = (usize::from(header.seq.get()), usize::from(header.ack.get()));
        let end = start + body.len();
        (start < end && end <= len && len <= longest).then_some(())?;
        if (number, len) != (self.incoming_number, self.incoming.len()) {
            self.incoming_number = number;
            self.incoming.resize(len, 0);
            self.arrived.clear();
        }
        let is_new = self.arrived.iter().all(|&known| end <= known.0 || known.1 <= start);
        (is_new && self.arrived.len() < MOST_FRAGMENTS).then_some(())?;
        self.incoming[start..end].copy_from_slice(body);
        self.arrived.push((start, end));
        let is_whole = self.arrived.iter().map(|(start, end)| end - start).sum::<usize>() == len;
        is_whole.then(|| std::mem::take(&mut self.incoming)).filter(|whole| whole[0] >= DATA)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fragments_join_in_any_order_and_overlaps_and_strays_are_dropped() {
        let mut fragments = Fragments::default();
        let mut join = |number, (start, len): (u16, u16), body: &[u8]| {
            let header = Header { seq: start.into(), ack: len.into(), ..Header::new_zeroed() };
            fragments.join((&header, body), number, 4)
        };
        assert_eq!(join(1, (0, 4), &[DATA, 9]), None);
        for (place, body) in [
            ((2, 4), [2, 3]),
            ((2, 4), [9, 9]),
            ((1, 4), [9, 9]),
            ((3, 4), [9, 9]),
            ((0, 5), [9, 9]),
        ] {
            assert_eq!(join(2, place, &body), None);
        }
        assert_eq!(join(2, (0, 4), &[DATA, 1]), Some(vec![DATA, 1, 2, 3]));
        assert_eq!(join(3, (0, 1), &[FRAGMENT]), None);
    }
}
