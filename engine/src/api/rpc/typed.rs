//! Requests and replies of the program's own types, through `serde`.

use std::fmt;
use std::marker::PhantomData;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Invocation;
use crate::api::core::Core;
use crate::error::{Error, Result};
use crate::protocol::rpc::{Bytes, Call, Failure, PeerId, Procedure};
use crate::wire::frame::EAGER_MAX;

/// A procedure whose request is a `Q`, and whose reply is an `R`.
///
/// They travel in the format of the `postcard` crate, which has no field
/// names. So give a method a new version whenever its types change. Long byte strings are faster as
/// [bulk](super::Context::read_bulk).
///
/// ```
/// use spinwire::rpc::{Failure, Method, Procedure};
/// use spinwire::{Config, Rank};
///
/// const DIVIDE: Method<(u32, u32), u32> = Method::new(Procedure::new(1, 1, 0));
/// spinwire::run(Config::default().cores(2), |core| {
///     core.register_typed(DIVIDE, |(a, b), _| a.checked_div(b).ok_or(Failure::Code(1)))?;
///     let other = core.peer(Rank(1 - core.rank().0))?;
///     assert_eq!(core.call_typed(other, DIVIDE, &(42, 6))?, 7);
///     core.barrier()
/// })?;
/// # Ok::<(), spinwire::Error>(())
/// ```
pub struct Method<Q, R>(Procedure, PhantomData<fn(Q) -> R>);

impl<Q, R> Method<Q, R> {
    /// Gives a procedure its types.
    pub const fn new(procedure: Procedure) -> Self {
        Method(procedure, PhantomData)
    }

    /// The procedure.
    pub const fn procedure(self) -> Procedure {
        self.0
    }

    /// A call with this request, to which bulk or options may be added.
    pub fn invocation(self, request: &Q) -> Result<Invocation>
    where
        Q: Serialize,
    {
        Ok(Invocation::new(self.0, encode_request(request)?))
    }

    /// Reads the reply of such a call.
    pub fn decode(self, reply: &[u8]) -> Result<R>
    where
        R: DeserializeOwned,
    {
        decode(reply).map_err(|failure| failure.error(true, None))
    }
}

impl<Q, R> Clone for Method<Q, R> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<Q, R> Copy for Method<Q, R> {}

impl<Q, R> fmt::Debug for Method<Q, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

fn encode_request(request: &impl Serialize) -> Result<Vec<u8>> {
    let unfit =
        |error| Error::invalid_with("the request cannot be serialised", format_args!("{error}"));
    postcard::to_stdvec(request).map_err(unfit)
}

pub(in crate::api) fn encode(
    reply: &impl Serialize,
    mut room: Vec<u8>,
) -> Result<Vec<u8>, Failure> {
    room.clear();
    postcard::to_extend(reply, room).or(Err(Failure::Malformed))
}

/// Bytes that are left over show another type as surely as those that are missing.
pub(in crate::api) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Failure> {
    match postcard::take_from_bytes(bytes) {
        Ok((value, [])) => Ok(value),
        _ => Err(Failure::Malformed),
    }
}

impl Core {
    /// [`Core::call`] with types.
    pub fn call_typed<Q: Serialize, R: DeserializeOwned>(
        &mut self,
        peer: PeerId,
        method: Method<Q, R>,
        request: &Q,
    ) -> Result<R> {
        let mut reply = Vec::new();
        self.call(peer, method.0, &encode_request(request)?, &mut reply)?;
        method.decode(&reply)
    }

    /// [`Core::register`] with types. What `handler` returns is the answer. A request that is no `Q` is
    /// refused with [`Failure::Malformed`].
    pub fn register_typed<Q: DeserializeOwned, R: Serialize>(
        &mut self,
        method: Method<Q, R>,
        mut handler: impl FnMut(Q, &mut Call<'_>) -> Result<R, Failure> + 'static,
    ) -> Result<()> {
        let mut room = Vec::new();
        self.register(method.0, move |request: Bytes, mut call: Call| {
            let Ok(request) = decode(&request) else { return call.refuse(Failure::Malformed) };
            match handler(request, &mut call).and_then(|it| encode(&it, std::mem::take(&mut room)))
            {
                Ok(reply) if reply.len() > EAGER_MAX => call.reply_buffer(reply.into()),
                Ok(reply) => {
                    call.reply(&reply);
                    room = reply;
                }
                Err(failure) => call.fail(failure),
            }
        })
    }
}
