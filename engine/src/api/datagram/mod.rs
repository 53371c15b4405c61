//! Unreliable datagrams, straight on a fabric's queues: verbs, UDP or AF_XDP.
//!
//! An endpoint is in no job, adds no header of its own, and makes progress only when it is called.
//!
//! ```
//! use spinwire::Config;
//! use spinwire::datagram::{Endpoint, Options};
//!
//! let options = Options::default().bind("127.0.0.1:0".parse()?);
//! let open = || Endpoint::open(&Config::default().fabric("udp"), options.clone());
//! let (mut sender, mut receiver) = (open()?, open()?);
//! let destination = sender.insert(receiver.address())?;
//!
//! let inbox = receiver.alloc(1500)?;
//! receiver.receive(inbox, 7)?;
//! sender.inject(destination, b"hello", 0)?;
//! let got = std::iter::repeat_with(|| receiver.poll()).flatten().next().unwrap();
//! assert_eq!((got.context, &got.buffers[0][..got.len]), (7, &b"hello"[..]));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod endpoint;
mod options;

pub use crate::transport::net::driver::raw::{
    Address, Buffers, Completion, Destination, Fault, MAX_INJECT, MAX_PARTS, Refused,
};
pub use endpoint::Endpoint;
pub use options::{Options, Work};
