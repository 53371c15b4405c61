//! Buffers that the server uses again, so that steady calls allocate nothing.

use crate::wire::frame::EAGER_MAX;

/// For short requests that have to wait.
const SHORT: usize = 256;
/// For long requests and replies. Together they take at most a quarter of the memory for calls.
const LONG: usize = 8;

pub(super) struct Spare {
    short: Vec<Vec<u8>>,
    /// The one that has been idle longest comes first.
    long: Vec<Vec<u8>>,
    room: usize,
}

impl Spare {
    pub fn new(memory: usize) -> Spare {
        Spare { short: Vec::new(), long: Vec::new(), room: memory / 4 }
    }

    pub fn short(&mut self) -> Vec<u8> {
        self.short.pop().unwrap_or_default()
    }

    /// One that `len` bytes nearly fill, since a handler may keep it, or else one with no room.
    pub fn long(&mut self, len: usize) -> Vec<u8> {
        let fits = |bytes: &Vec<u8>| (len..=len + len / 4).contains(&bytes.capacity());
        self.long.iter().rposition(fits).map(|at| self.long.remove(at)).unwrap_or_default()
    }

    pub fn put(&mut self, mut bytes: Vec<u8>) {
        bytes.clear();
        match bytes.capacity() {
            0 => {}
            1..=EAGER_MAX => self.short.extend((self.short.len() < SHORT).then_some(bytes)),
            capacity if capacity <= self.room => {
                self.long.push(bytes);
                while self.long.len() > LONG
                    || self.long.iter().map(Vec::capacity).sum::<usize>() > self.room
                {
                    self.long.remove(0);
                }
            }
            _ => {}
        }
    }
}
