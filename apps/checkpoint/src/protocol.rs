//! What a client and the server say to each other. Each request is a checkpoint's name, whose hash
//! chooses the shard. The bytes move as bulk.

use spinwire::rpc::{Failure, Method, Procedure};

const fn procedure(method: u16) -> Procedure {
    Procedure::new(u32::from_be_bytes(*b"ckpt"), 1, method)
}

/// Stores the bulk, in place of any checkpoint of that name.
pub const SAVE: Method<String, ()> = Method::new(procedure(0));
/// Gives a checkpoint's length.
pub const LENGTH: Method<String, usize> = Method::new(procedure(1));
/// Writes a checkpoint to the start of the bulk, and gives its length.
pub const RESTORE: Method<String, usize> = Method::new(procedure(2));

pub const NO_SUCH_NAME: Failure = Failure::Code(1);
pub const FULL: Failure = Failure::Code(2);
pub const OTHER_SHARD: Failure = Failure::Code(3);
