//! Sending a message of middling length to a neighbour without waiting for the reply.
//!
//! Its bytes follow the announcement at once. A receiver that has a receive posted takes them, and
//! any other passes over them and asks for them later as usual. Either way only a `Data` frame ends
//! the receive, so a send can be withdrawn for just as long as without this.

use super::data::Data;
use super::pushes::shortest;
use crate::names::Peer;
use crate::transport::Transport;
use crate::wire::frame::{EAGER_MAX, Head};

/// The reader copies one piece while the writer copies the next.
const PIECE: usize = 8 << 10;

/// Sends as many of `bytes` as the ring takes, if their length suits, and returns how many.
pub(super) fn send(peers: &mut Transport, neighbour: Peer, data: &Data, bytes: &[u8]) -> u32 {
    if !(EAGER_MAX + 1..shortest(data)).contains(&bytes.len()) {
        return 0;
    }
    // The announcement leaves by itself, so that the reply crosses meanwhile.
    peers.local.iter_mut().for_each(|local| local.outlets.flush());
    let fits = |piece: &&[u8]| peers.push_slice(neighbour, Head::ahead(piece.len()), piece, true);
    bytes.chunks(PIECE).take_while(fits).map(|piece| piece.len() as u32).sum()
}
