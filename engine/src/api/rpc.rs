//! Calls and replies, between ranks and with peers outside the job.
//!
//! A call runs at most once. It is never sent again, since the link beneath repairs loss, and its
//! failure says whether it may have run.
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

pub use crate::api::{Answer, Pending};
pub use crate::bootstrap::service::Listener;
pub use crate::protocol::rpc::{
    Bytes, Call, CallId, Context, Deferred, Failure, Handler, Head, PeerEvent, PeerId, Procedure,
    Started,
};
