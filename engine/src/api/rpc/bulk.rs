//! Reading and writing the memory that a caller has offered.

use crate::api::request::{Payload, PayloadMut, Private};
use crate::error::Result;
use crate::memory::Memory;
use crate::protocol::rpc::{Context, Deferred};

impl Context<'_> {
    /// Fills `into` from the call's [bulk](super::Call::bulk), from byte `offset` on. `then` runs where a
    /// handler could, and gets the call and the buffer back, to read on or to answer.
    ///
    /// The bytes stay with the caller until they are asked for, and `SPINWIRE_CALL_MEMORY` does not apply.
    /// Its engine serves them, also while its program computes.
    ///
    /// ```
    /// use spinwire::rpc::{BulkSlice, Bytes, Call, Failure, Procedure};
    /// use spinwire::{Buffer, Config, Rank};
    ///
    /// const LAST_THREE: Procedure = Procedure::new(1, 1, 0);
    /// spinwire::run(Config::default().cores(2), |core| {
    ///     core.register(LAST_THREE, |_: Bytes, call: Call| {
    ///         let offset = call.bulk().map_or(0, |bulk| bulk.len.saturating_sub(3));
    ///         let (call, mut context) = call.defer();
    ///         context.read_bulk(call, offset, Buffer::from(vec![0; 3]), |call, read, part, context| {
    ///             match read {
    ///                 Ok(()) => context.reply(call, &part),
    ///                 Err(_) => context.fail(call, Failure::OutOfBounds),
    ///             }
    ///         });
    ///     })?;
    ///     let (other, mut reply) = (core.peer(Rank(1 - core.rank().0))?, Vec::new());
    ///     core.call_with_bulk(other, LAST_THREE, b"", BulkSlice::Readable(b"hello"), &mut reply)?;
    ///     assert_eq!(reply, b"llo");
    ///     core.barrier()
    /// })?;
    /// # Ok::<(), spinwire::Error>(())
    /// ```
    pub fn read_bulk<B: PayloadMut + 'static>(
        &mut self,
        call: Deferred,
        offset: usize,
        into: B,
        then: impl FnOnce(Deferred, Result<()>, B, &mut Context<'_>) + 'static,
    ) {
        self.move_payload(call, (offset, false), into, then);
    }

    /// Writes `from` to the call's bulk, from byte `offset` on. It is there once `then` runs without an
    /// error. Otherwise it is like [`Context::read_bulk`].
    pub fn write_bulk<B: Payload + 'static>(
        &mut self,
        call: Deferred,
        offset: usize,
        from: B,
        then: impl FnOnce(Deferred, Result<()>, B, &mut Context<'_>) + 'static,
    ) {
        self.move_payload(call, (offset, true), from, then);
    }

    fn move_payload<B: Payload + 'static>(
        &mut self,
        call: Deferred,
        part: (usize, bool),
        payload: B,
        then: impl FnOnce(Deferred, Result<()>, B, &mut Context<'_>) + 'static,
    ) {
        let then = move |call, result, mut memory: Memory, context: &mut Context<'_>| {
            then(call, result, B::take_from(&mut memory), context)
        };
        self.move_part(call, part, payload.into_memory(Private(())), then);
    }
}
