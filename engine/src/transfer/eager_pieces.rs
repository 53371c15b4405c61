//! Sending bytes in several eager frames. Each has credit, so the sender waits for no CTS.

use super::method::{Method, OPTIMISTIC, choose};
use super::{Channel, Source, cost};
use crate::memory::Cursor;
use crate::names::Peer;
use crate::transport::piece_len;
use crate::wire::frame::Outgoing;

impl Channel<'_> {
    /// Sends what would follow an RTS as copied, optimistic data, if all of it has credit, and as far as
    /// there is room. Returns how many bytes that was.
    ///
    /// `frame` makes the protocol's frame for a piece, given the bytes from there to the end.
    pub fn send_eager_pieces(
        &mut self,
        peer: Peer,
        source: &Source<'_>,
        frame: impl Fn(&[u8], usize) -> Outgoing<'_>,
    ) -> usize {
        let &Source { owner, len, mode, grain, .. } = source;
        if !OPTIMISTIC.contains(&len) {
            return 0;
        }
        let lane = self.transfers.scheduler.lanes.entry(peer);
        let choice = choose(self.peers, (peer, lane), (source.memory, len), mode, grain);
        let is_copied = choice.is_optimistic && choice.method == Method::Copied;
        let Some(bytes) = source.memory.contiguous().filter(|_| is_copied) else { return 0 };
        let (mut rest, prefix) = (&bytes[..len], frame(&[], len).prefix().len());
        // No piece costs more beyond its bytes than one byte does, and the first is the shortest but for the last.
        let pieces = len.div_ceil(self.peers.piece(peer, prefix).max(1)) + 1;
        if !self.can_spend(peer, owner.protocol, len + pieces * cost(1) as usize) {
            return 0;
        }
        while !rest.is_empty()
            && let Some(piece) = piece_len(self.peers.piece(peer, prefix), grain, rest.len())
            && self.can_spend(peer, owner.protocol, piece)
        {
            let (frame, mut cursor) = (frame(&rest[..piece], rest.len()), Cursor::default());
            let fill = |out: &mut [u8]| cursor.gather(&[frame.prefix(), frame.payload], out);
            if !self.peers.pack_with(peer, frame.head, fill) {
                break;
            }
            self.spend(peer, owner.protocol, piece);
            rest = &rest[piece..];
        }
        len - rest.len()
    }
}
