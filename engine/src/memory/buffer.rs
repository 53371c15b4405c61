//! The memory of non-blocking calls.

use std::fmt;
use std::ops::{Deref, DerefMut};

use crate::error::{Error, Result};

/// Bytes that a non-blocking call takes, and hands back when its request ends.
///
/// It is used like a slice. One that is made from a `Vec<u8>` gives it back without copying.
///
/// ```
/// let mut buffer = spinwire::Buffer::from(vec![1, 2, 3]);
/// buffer[0] = 7;
/// assert_eq!(buffer.into_vec(), [7, 2, 3]);
/// ```
#[derive(Default)]
pub struct Buffer(Vec<u8>);

impl Buffer {
    /// A buffer of `len` zeroes.
    pub fn zeroed(len: usize) -> Result<Buffer> {
        let zeroes = <u8 as zerocopy::FromZeros>::new_vec_zeroed(len);
        zeroes.map(Buffer).map_err(|_| Error::OutOfMemory { bytes: len })
    }

    /// The same bytes as a vector.
    pub fn into_vec(self) -> Vec<u8> {
        self.0
    }
}

impl From<Vec<u8>> for Buffer {
    fn from(bytes: Vec<u8>) -> Self {
        Buffer(bytes)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl AsRef<[u8]> for Buffer {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    #[inline]
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len())
    }
}
