//! A vector of any plain type, held as bytes. Unlike a `Box<dyn _>`, it takes no allocation.

use std::any::TypeId;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use zerocopy::{FromBytes, IntoBytes};

pub(crate) struct Erased {
    start: *mut u8,
    bytes: usize,
    len: usize,
    capacity: usize,
    element: TypeId,
    free: fn(&mut Erased),
}

// SAFETY: it owns its memory as the vector did, and `new` takes only elements that are `Send`.
unsafe impl Send for Erased {}

impl Erased {
    pub fn new<T: FromBytes + IntoBytes + Send + 'static>(vector: Vec<T>) -> Erased {
        let mut vector = ManuallyDrop::new(vector);
        Erased {
            bytes: size_of_val(vector.as_slice()),
            len: vector.len(),
            capacity: vector.capacity(),
            start: vector.as_mut_ptr().cast(),
            element: TypeId::of::<T>(),
            free: |erased| drop(erased.take::<T>()),
        }
    }

    /// Bytes that something else keeps, and that no type takes back.
    ///
    /// # Safety
    ///
    /// As for [`Buffer::borrowed`](super::Buffer::borrowed).
    pub unsafe fn borrowed(bytes: NonNull<[u8]>) -> Erased {
        let (start, element) = (bytes.cast().as_ptr(), TypeId::of::<Erased>());
        Erased { start, bytes: bytes.len(), len: 0, capacity: 0, element, free: |_| {} }
    }

    /// Gives the vector back, and keeps an empty one. `None` if its type is another.
    pub fn take<T: FromBytes + IntoBytes + Send + 'static>(&mut self) -> Option<Vec<T>> {
        (self.element == TypeId::of::<T>()).then(|| {
            let old = ManuallyDrop::new(std::mem::replace(self, Erased::new(Vec::<T>::new())));
            // SAFETY: these are the parts of a `Vec<T>`, and `old` is never used or dropped again.
            // Whatever bytes were written meanwhile are valid, since `T` is `FromBytes`.
            unsafe { Vec::from_raw_parts(old.start.cast(), old.len, old.capacity) }
        })
    }

    /// The vector or the lender keeps these bytes. They have no padding as their type is
    /// `IntoBytes`, and a vector's may be given any values as it is `FromBytes`.
    pub fn bytes(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.start, self.bytes)
    }
}

impl Default for Erased {
    fn default() -> Erased {
        Erased::new(Vec::<u8>::new())
    }
}

impl Drop for Erased {
    fn drop(&mut self) {
        (self.free)(self);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vector_comes_back_only_as_its_own_type() {
        let mut erased = Erased::new(vec![1_u32, 2]);
        // SAFETY: the vector keeps its bytes, and nothing else uses them.
        (unsafe { &mut *erased.bytes() })[4..].copy_from_slice(&7_u32.to_ne_bytes());
        assert_eq!(erased.take::<i32>(), None);
        assert_eq!(erased.take::<u32>(), Some(vec![1, 7]));
        assert!(erased.bytes().is_empty());
    }
}
