//! Contents that differ for every message and every offset, so that a wrong, stale, misplaced or
//! reordered byte shows.

use spinwire::Rank;

use crate::Error;

/// Writes all of a buffer, as a program does before it sends.
pub(crate) fn write<T: Copy + From<u8>>(buffer: &mut [T]) {
    std::hint::black_box(buffer).fill(std::hint::black_box(T::from(1)));
}

/// Reads every cache line of a buffer, as a program does after it has received.
pub(crate) fn read<T: Copy>(buffer: &[T]) {
    buffer
        .iter()
        .step_by(64 / size_of::<T>())
        .for_each(|&element| _ = std::hint::black_box(element));
}

/// The messages that one rank sends to another.
pub(crate) struct Stream {
    sender: Rank,
    messages: u64,
}

impl Stream {
    pub fn new(sender: Rank) -> Stream {
        Stream { sender, messages: 0 }
    }

    /// The words of the next message. Even its first byte differs from that of the 255 before.
    fn next_words(&mut self) -> impl Iterator<Item = [u8; 8]> + use<> {
        self.messages += 1;
        let seed =
            (self.messages + (u64::from(self.sender.0) << 40)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (0_u64..)
            .map(move |at| seed.wrapping_add(at.wrapping_mul(0xd1b5_4a32_d192_ed03)).to_le_bytes())
    }

    pub fn fill(&mut self, message: &mut [u8]) {
        let mut words = self.next_words();
        let (whole, rest) = message.as_chunks_mut::<8>();
        whole.iter_mut().zip(&mut words).for_each(|(chunk, word)| *chunk = word);
        rest.iter_mut().zip(words.flatten()).for_each(|(byte, expected)| *byte = expected);
    }

    /// Checks that `len` bytes arrived in `buffer`, fill it, and are the next message.
    pub fn check(&mut self, buffer: &[u8], len: usize) -> Result<(), Error> {
        let mut words = self.next_words();
        let (whole, rest) = buffer.as_chunks::<8>();
        let wrong = whole.iter().zip(&mut words).position(|(chunk, word)| *chunk != word);
        let wrong = wrong.or_else(|| {
            (!words.flatten().take(rest.len()).eq(rest.iter().copied())).then_some(whole.len())
        });
        let problem = match wrong {
            _ if len != buffer.len() => format!("has {len} bytes"),
            Some(word) => format!("differs in the word at byte {}", word * 8),
            None => return Ok(()),
        };
        let (number, sender, size) = (self.messages, self.sender, buffer.len());
        Err(Error::Difference(format!(
            "message {number} from rank {sender}, of {size} bytes, {problem}"
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(number: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        Stream { sender: Rank(1), messages: number }.fill(&mut bytes);
        bytes
    }

    #[test]
    fn any_wrong_byte_order_or_length_is_found() {
        for len in [1, 7, 8, 9, 100] {
            let check = |bytes: &[u8], len| Stream::new(Rank(1)).check(bytes, len);
            assert!(check(&message(0, len), len).is_ok());
            assert!(check(&message(1, len), len).is_err());
            assert!(check(&message(0, len), len - 1).is_err());
            for at in 0..len {
                let mut bytes = message(0, len);
                bytes[at] ^= 0x10;
                assert!(check(&bytes, len).is_err(), "byte {at} of {len}");
            }
        }
    }
}
