//! The program's memory as an operation borrows it, whatever its type and layout.

use std::ptr::NonNull;

use super::pieces::Slices;
use super::{Buffer, Memory, NoMemory, Reserve, Runs, room_for};

/// Layouts are small allocations. Room for them is checked once for so many.
const CHECK_EVERY: usize = 1024;

/// It is `pub` only to appear in a sealed trait.
#[derive(Clone, Copy)]
pub enum Place {
    /// One piece.
    Whole(NonNull<[u8]>),
    /// Runs with gaps.
    Strided(StridedBytes),
    /// A gather or scatter list.
    List(NonNull<[NonNull<[u8]>]>),
}

impl Place {
    pub(crate) fn of_runs(start: NonNull<u8>, runs: Runs) -> Place {
        match runs.is_contiguous() {
            true => Place::Whole(NonNull::slice_from_raw_parts(start, runs.len())),
            false => Place::Strided(StridedBytes { start, runs, is_writable: false }),
        }
    }
}

/// Runs of the program's. They are touched only through a [`Memory`], whose maker vouches for them.
#[derive(Clone, Copy)]
pub struct StridedBytes {
    start: NonNull<u8>,
    runs: Runs,
    is_writable: bool,
}

// SAFETY: it stands for a `&[u8]` or a `&mut [u8]` with gaps.
unsafe impl Send for StridedBytes {}

impl StridedBytes {
    pub(super) fn len(&self) -> usize {
        self.runs.len()
    }

    pub(super) fn read(&self, skip: usize, out: &mut [u8]) {
        // SAFETY: the runs are borrowed, so nothing else can have them to write.
        unsafe { self.runs.pack(self.start.as_ptr(), skip, out) }
    }

    pub(super) fn write(&mut self, skip: usize, bytes: &[u8]) {
        if self.is_writable {
            // SAFETY: the runs are borrowed exclusively.
            unsafe { self.runs.unpack(self.start.as_ptr(), skip, bytes) }
        }
    }

    pub(super) fn for_each_run(&self, mut take: impl FnMut(&[u8])) {
        self.runs.for_each(|run| {
            // SAFETY: it is one of the runs, which are borrowed.
            take(unsafe {
                std::slice::from_raw_parts(self.start.as_ptr().add(run.start), run.len())
            })
        });
    }
}

/// Boxes for the layouts of requests, which would otherwise make every request larger. They are
/// used again, so steady traffic allocates nothing.
#[derive(Default)]
pub(crate) struct Layouts {
    #[allow(clippy::vec_box, reason = "the boxes are what is kept")]
    spare: Vec<Box<StridedBytes>>,
    made: usize,
}

impl Layouts {
    /// # Safety
    ///
    /// The bytes, and any list of them, stay for as long as the memory is used, and nothing else
    /// writes them. It goes to a receive only if it `is_writable`, and then nothing else reads them.
    #[inline]
    pub unsafe fn borrow(&mut self, place: Place, is_writable: bool) -> Result<Memory, NoMemory> {
        Ok(match place {
            // SAFETY: the caller has promised what a borrowed buffer needs.
            Place::Whole(bytes) => Memory::One(unsafe { Buffer::borrowed(bytes) }),
            Place::Strided(bytes) => {
                Memory::Strided(self.boxed(StridedBytes { is_writable, ..bytes })?)
            }
            Place::List(list) => Memory::Slices(Slices { list, is_writable }),
        })
    }

    fn boxed(&mut self, bytes: StridedBytes) -> Result<Box<StridedBytes>, NoMemory> {
        if let Some(mut spare) = self.spare.pop() {
            *spare = bytes;
            return Ok(spare);
        }
        if self.spare.capacity() == 0 || (self.made + 1).is_multiple_of(CHECK_EVERY) {
            self.spare.reserve_total(CHECK_EVERY)?;
            room_for(0)?;
        }
        self.made += 1;
        Ok(Box::new(bytes))
    }

    /// Takes back what [`Layouts::borrow`] gave.
    #[inline]
    pub fn recycle(&mut self, memory: Memory) {
        if let Memory::Strided(spare) = memory
            && self.spare.reserve_total(self.spare.len() + 1).is_ok()
        {
            self.spare.push(spare);
        }
    }
}
