//! Futures for messages, collectives, calls and connecting, and async handlers.
//!
//! An [`AsyncCore`] is a core that the tasks of one thread share. Something has to drive it:
//! [`AsyncCore::block_on`], or with the `tokio` feature `AsyncCore::run_until` and `AsyncCore::drive`.
//! To call a service from a multi-threaded runtime, use [`Client`](crate::rpc::Client).
//!
//! ```
//! use spinwire::asynchronous::AsyncCore;
//! use spinwire::rpc::{Listener, Procedure};
//! use spinwire::{Config, Core};
//!
//! const SHOUT: Procedure = Procedure::new(1, 1, 0);
//! let listener = Listener::bind("127.0.0.1:0", "secret")?;
//! let service = AsyncCore::new(Core::open(Config::default().pin(false))?);
//! service.register(SHOUT, async |request, _| Ok(request.to_ascii_uppercase()))?;
//! service.with(|core| core.serve(&listener))?;
//!
//! let client = spinwire::rpc::Client::new(Config::default(), listener.address(), "secret")?;
//! let answer = service.block_on(client.call(SHOUT, b"hello".to_vec()));
//! assert_eq!(&*answer.into_result()?, b"HELLO");
//! # Ok::<(), spinwire::Error>(())
//! ```

mod driving;
mod handlers;
mod operations;
#[cfg(feature = "tokio")]
#[allow(unsafe_code)]
mod with_tokio;

pub use driving::AsyncCore;
pub use handlers::{Incoming, Reply};
