//! Calls and replies, between ranks and with peers outside the job.
//!
//! A call runs at most once. It is never sent again, since the link beneath repairs loss, and its
//! failure says whether it may have run.
//!
//! A [`Core`](crate::Core) calls and serves on its own thread. A [`Client`] is shared by threads and
//! tasks, and reconnects by itself. [`Method`] gives a procedure types, and
//! [`asynchronous`](crate::asynchronous) has futures and async handlers.
//!
//! ```
//! use spinwire::rpc::{Bytes, Call, Listener, Procedure};
//! use spinwire::{Config, Core};
//!
//! const ECHO: Procedure = Procedure::new(1, 1, 0);
//!
//! let listener = Listener::bind("127.0.0.1:0", "secret")?;
//! let mut service = Core::open(Config::default().pin(false))?;
//! service.register(ECHO, |request: Bytes, call: Call| call.reply(&request))?;
//! service.serve(&listener)?;
//!
//! let address = listener.address().to_owned();
//! let client = std::thread::spawn(move || {
//!     let mut core = Core::open(Config::default().pin(false))?;
//!     let (service, mut reply) = (core.connect(&address, "secret")?, Vec::new());
//!     core.call(service, ECHO, b"hello", &mut reply).map(|()| reply)
//! });
//! while !client.is_finished() {
//!     service.idle()?;
//! }
//! assert_eq!(client.join().unwrap()?, b"hello");
//! # Ok::<(), spinwire::Error>(())
//! ```

mod bulk;
#[allow(unsafe_code)]
mod calling;
mod client;
pub(super) mod connecting;
pub(super) mod invocation;
mod reconnecting;
mod serving;
pub(super) mod typed;

pub use calling::{BulkSlice, Pending};
pub use client::{Client, ClientCall};
pub use invocation::{Answer, Invocation};
pub use typed::Method;

pub use crate::bootstrap::service::{Listener, Shard};
pub use crate::protocol::rpc::{
    Bulk, Bytes, Call, CallId, Context, Deferred, Failure, Handler, Head, PeerEvent, PeerId,
    Procedure, Started,
};
