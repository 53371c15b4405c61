//! Seeing the start of a long request, and choosing where the rest goes.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use spinwire::Buffer;
use spinwire::lowlevel::peer_to_bits;
use spinwire::rpc::{Failure, Head};

use crate::arguments::Arg;
use crate::calling::{spinwire_peer, spinwire_procedure};
use crate::core::spinwire_core;
use crate::error::spinwire_result;
use crate::serving::{register, spinwire_handler};

/// Sees the first `head_len` bytes of a request of `len`, which is more than 8 KiB, before the rest is
/// sent. It runs where a handler could, and must not block.
///
/// It returns SPINWIRE_OK to take the request. If it sets `*buffer` to room for `len` bytes, the
/// request is received there, and that is the program's again when the handler starts.
/// SPINWIRE_ERR_OVERLOADED and SPINWIRE_ERR_TOO_LARGE refuse it with that error. Any other number
/// gives the caller SPINWIRE_ERR_HANDLER, with that number as its code.
pub type spinwire_admit = Option<
    extern "C" fn(
        arg: *mut c_void,
        peer: spinwire_peer,
        head: *const c_void,
        head_len: usize,
        len: usize,
        buffer: &mut *mut c_void,
    ) -> i32,
>;

/// Takes back a buffer from a spinwire_admit, whose call has ended before its handler could run. It
/// may run on any thread, and must neither block nor use the library.
pub type spinwire_give_back = Option<extern "C" fn(arg: *mut c_void, buffer: *mut c_void)>;

/// spinwire_register(), for a procedure whose long requests `admit` sees first. `give_back` may be
/// NULL. All three callbacks get `arg`.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_register_admitting(
    core: Option<&spinwire_core>,
    procedure: spinwire_procedure,
    handler: spinwire_handler,
    admit: spinwire_admit,
    give_back: spinwire_give_back,
    arg: *mut c_void,
) -> spinwire_result {
    register(core, procedure, (handler, arg), Some(Admission { admit, give_back }))
}

#[derive(Clone, Copy)]
pub(crate) struct Admission {
    admit: spinwire_admit,
    give_back: spinwire_give_back,
}

impl Admission {
    pub fn ask(self, arg: *mut c_void, head: &Head<'_>) -> Result<Buffer, Failure> {
        use spinwire_result::{SPINWIRE_ERR_OVERLOADED, SPINWIRE_ERR_TOO_LARGE};
        let Some(admit) = self.admit else { return Ok(Buffer::default()) };
        let (peer, mut start) = (peer_to_bits(head.peer), std::ptr::null_mut());
        match admit(arg, peer, head.bytes.as_ptr().cast(), head.bytes.len(), head.len, &mut start) {
            0 => Ok(NonNull::new(start).map_or_else(Buffer::default, |start| {
                let bytes = NonNull::slice_from_raw_parts(start.cast(), head.len);
                Buffer::adopt(Lent { bytes, give_back: self.give_back, arg: Arg::new(arg) })
            })),
            code if code == SPINWIRE_ERR_OVERLOADED as i32 => Err(Failure::Overloaded),
            code if code == SPINWIRE_ERR_TOO_LARGE as i32 => Err(Failure::TooLarge),
            code => Err(Failure::Code(code as u64)),
        }
    }
}

/// A buffer of the program's, which dropping gives back.
pub(crate) struct Lent {
    bytes: NonNull<[u8]>,
    give_back: spinwire_give_back,
    arg: Arg,
}

// SAFETY: the bytes are the library's alone, and the header says that any thread may give them back.
unsafe impl Send for Lent {}

impl Lent {
    /// Gives a request's bytes to `handler`, for good if they are lent.
    pub fn hand_over(buffer: Buffer, handler: impl FnOnce(*const u8, usize)) {
        match buffer.into_owner::<Lent>().map(ManuallyDrop::new) {
            Ok(lent) => handler(lent.bytes.cast().as_ptr(), lent.bytes.len()),
            Err(buffer) => handler(buffer.as_ptr(), buffer.len()),
        }
    }
}

impl AsMut<[u8]> for Lent {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: the program has given that much room, until its handler starts or this is dropped.
        unsafe { self.bytes.as_mut() }
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        self.give_back
            .into_iter()
            .for_each(|give_back| give_back(self.arg.get(), self.bytes.cast().as_ptr()));
    }
}
