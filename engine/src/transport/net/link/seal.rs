//! Sealing a link's datagrams with AEGIS-128L, and dropping those that are altered or replayed.
//!
//! Each direction has its own key, and the packet number is the nonce. A datagram that is sent again
//! has a new number, and is sealed again. AEGIS takes less than half of AES-GCM's time for a short datagram,
//! and one key is good for more of them than a link can send.

use aegis::aegis128l::{self, Aegis128L};
use arrayvec::ArrayVec;

use crate::memory::{Block, Pool, write_frame};
use crate::transport::net::driver::{Driver, MAX_HEADER, Path};
use crate::wire::datagram::{HEADER, LinkId, TAG};
use crate::wire::frame::Outgoing;
use crate::wire::key::Key;

/// A datagram that so many others have overtaken counts as replayed, and so as lost.
const REPLAY_WINDOW: u64 = 1024;

/// The key of one direction.
struct DirectionKey(aegis128l::Key);

impl DirectionKey {
    fn new(secret: &Key, [from, to]: [LinkId; 2]) -> DirectionKey {
        let digest =
            secret.digest(&[*b"datagram", from.0.to_le_bytes(), to.0.to_le_bytes()].concat());
        DirectionKey(std::array::from_fn(|at| digest[at]))
    }

    #[inline]
    fn for_packet(&self, number: u64) -> Aegis128L<TAG> {
        Aegis128L::new(&self.0, &u128::from(number).to_le_bytes())
    }
}

/// Why a datagram was not opened.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Unopened {
    /// It is not for this link.
    Foreign,
    Altered,
    Replayed,
}

pub(crate) struct Seal {
    sending: DirectionKey,
    receiving: DirectionKey,
    /// The greatest packet number that has been opened, and a bit for each within the window.
    greatest: u64,
    opened: [u64; (REPLAY_WINDOW / 64) as usize],
}

impl Seal {
    pub fn new([sending, receiving]: [&Key; 2], own: LinkId, peer: LinkId) -> Box<Seal> {
        let (sending, receiving) =
            (DirectionKey::new(sending, [own, peer]), DirectionKey::new(receiving, [peer, own]));
        Box::new(Seal { sending, receiving, greatest: 0, opened: Default::default() })
    }

    /// Encrypts a body, whose last bytes are the place for its tag.
    #[inline]
    fn seal(&mut self, number: u64, header: &[u8], body: &mut [u8]) -> Option<()> {
        let (body, tag) = body.split_last_chunk_mut()?;
        *tag = self.sending.for_packet(number).encrypt_in_place(body, header);
        Some(())
    }

    /// Seals a whole datagram where it lies.
    pub(super) fn seal_whole(&mut self, number: u64, datagram: &mut Vec<u8>) {
        datagram.extend([0; TAG]);
        let (header, body) = datagram.split_at_mut(HEADER);
        if self.seal(number, header, body).is_none() {
            datagram.clear();
        }
    }

    /// A block with the sealed datagram, for [`Driver::send`].
    fn copy(&mut self, pool: &mut Pool, number: u64, header: &[u8], body: &Block) -> Option<Block> {
        let (copy, front, body) = pool.take_copy(body, TAG)?;
        front.copy_from_slice(header);
        if self.seal(number, header, body).is_some() {
            return Some(copy);
        }
        pool.release(copy);
        None
    }

    /// [`Driver::send_frame`] for a sealed copy of the datagram.
    #[inline(never)]
    pub(super) fn send_frame(
        &mut self,
        (driver, path): (&mut dyn Driver, Path),
        (number, header): (u64, u128),
        frame: &Outgoing<'_>,
        holds_none: bool,
    ) -> Option<Block> {
        let pool = Some(driver.pool()).filter(|pool| pool.can_give(1, holds_none))?;
        let (block, _, body) = pool.take_with_header(frame.len())?;
        write_frame(body, frame);
        let is_sent = self.copy(pool, number, &header.to_ne_bytes(), &block).is_some_and(|copy| {
            let is_sent = driver.send(path, &copy);
            driver.pool().release(copy);
            is_sent
        });
        if is_sent {
            return Some(block);
        }
        driver.pool().release(block);
        None
    }

    /// [`Driver::stage`] for a sealed copy of the datagram.
    pub(super) fn stage(
        &mut self,
        (driver, path): (&mut dyn Driver, Path),
        number: u64,
        header: &[u8],
        body: Option<&Block>,
    ) -> bool {
        let Some(body) = body else {
            let mut whole =
                ArrayVec::<u8, MAX_HEADER>::from_iter(header.iter().copied().chain([0; TAG]));
            let (header, rest) = whole.split_at_mut(HEADER);
            return self.seal(number, header, rest).is_some() && driver.stage(path, &whole, None);
        };
        let copy = self.copy(driver.pool(), number, header, body).or_else(|| {
            // That frees the copies which are staged.
            driver.ring_doorbell();
            self.copy(driver.pool(), number, header, body)
        });
        copy.is_some_and(|copy| {
            let is_staged = driver.stage(path, header, Some(&copy));
            driver.pool().release(copy);
            is_staged
        })
    }

    /// Decrypts a datagram where it lies, and leaves its tag behind it.
    pub(super) fn open(&mut self, number: u64, datagram: &mut [u8]) -> Result<(), Unopened> {
        let (header, body) = datagram.split_at_mut(HEADER);
        let (body, tag) = body.split_last_chunk_mut().ok_or(Unopened::Altered)?;
        self.receiving
            .for_packet(number)
            .decrypt_in_place(body, tag, header)
            .or(Err(Unopened::Altered))?;
        let place = |number: u64| ((number % REPLAY_WINDOW / 64) as usize, 1 << (number % 64));
        for (word, bit) in (self.greatest + 1..=number).take(REPLAY_WINDOW as usize).map(place) {
            self.opened[word] &= !bit;
        }
        self.greatest = self.greatest.max(number);
        let (word, bit) = place(number);
        if self.greatest - number >= REPLAY_WINDOW || self.opened[word] & bit != 0 {
            return Err(Unopened::Replayed);
        }
        self.opened[word] |= bit;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ends() -> [Box<Seal>; 2] {
        let key = Key::new(b"connection");
        [[1, 2], [2, 1]].map(|[own, peer]| Seal::new([&key; 2], LinkId(own), LinkId(peer)))
    }

    fn sealed(end: &mut Seal, number: u64) -> Vec<u8> {
        let mut datagram = [&[7; HEADER][..], b"payload", &[0; TAG]].concat();
        let (header, body) = datagram.split_at_mut(HEADER);
        end.seal(number, header, body).map(|()| datagram.clone()).unwrap()
    }

    #[test]
    fn a_datagram_is_what_another_implementation_makes_of_the_protocol() {
        // From libaegis and Python's `hmac`.
        let expected = *b"\x11\xca\x5c\x91\x50\xe1\x3c\x53\x83\xb2\x6e\xa2\x0a\xe9\xbc\xd1\x3a\x55\x44\x9d\x4c\x6c\x38";
        assert_eq!(sealed(&mut ends()[0], 5)[HEADER..], expected);
    }

    #[test]
    fn a_changed_bit_another_number_or_the_other_direction_does_not_open() {
        let [mut a, mut b] = ends();
        let mut datagram = sealed(&mut a, 5);
        for bit in 0..8 * datagram.len() {
            let mut altered = datagram.clone();
            altered[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(b.open(5, &mut altered), Err(Unopened::Altered));
        }
        assert_eq!(b.open(6, &mut datagram.clone()), Err(Unopened::Altered));
        assert_eq!(b.open(5 + (1 << 32), &mut datagram.clone()), Err(Unopened::Altered));
        assert_eq!(a.open(5, &mut datagram.clone()), Err(Unopened::Altered));
        assert_eq!((b.open(5, &mut datagram), &datagram[HEADER..][..7]), (Ok(()), &b"payload"[..]));
    }

    #[test]
    fn each_number_opens_once_in_any_order() {
        let ([mut a, mut b], mut random) = (ends(), fastrand::Rng::with_seed(1));
        let (mut seen, mut greatest) = (std::collections::HashSet::new(), (1 << 32) - 20_000);
        for round in 0..4000 {
            let number =
                if round % 500 == 0 { greatest + 3000 } else { greatest + 60 - random.u64(..1200) };
            greatest = greatest.max(number);
            let is_new = greatest - number < REPLAY_WINDOW && seen.insert(number);
            let expected = if is_new { Ok(()) } else { Err(Unopened::Replayed) };
            assert_eq!(b.open(number, &mut sealed(&mut a, number)), expected);
        }
        assert!(greatest > 1 << 32);
    }
}
