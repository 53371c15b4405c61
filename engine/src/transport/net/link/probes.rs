//! Sending and taking the datagrams by which a link's [`MtuSearch`](super::mtu::MtuSearch) learns.

use zerocopy::{FromZeros, IntoBytes};

use super::{Link, stage};
use crate::memory::{Block, Pool};
use crate::time::Time;
use crate::transport::net::driver::{Driver, Path};
use crate::wire::datagram::{Header, MTU_ACK, MTU_PROBE, SAFE_DATAGRAM, Seq};

impl Link {
    #[cold]
    pub(super) fn on_mtu_datagram(&mut self, header: &Header, body_len: usize, pool: &Pool) {
        let size = header.seq.get().into();
        match header.flags {
            _ if header.ack != self.own_id.first_seq().0 => {}
            MTU_PROBE => self.mtu.owed = self.mtu.owed.max(self.overhead() + body_len),
            _ if size == self.overhead()
                && self.stuck(pool).is_some_and(|stuck| self.mtu.on_short_answer(stuck)) =>
            {
                tracing::info!("a path has stopped carrying long datagrams");
                self.sender.queue.max_body = SAFE_DATAGRAM - self.overhead();
            }
            _ if self.mtu.on_answer(size) => {
                tracing::debug!("a path carries datagrams of {size} bytes");
                self.sender.queue.max_body = size - self.overhead();
            }
            _ => {}
        }
    }

    /// A datagram that may be vanishing because it is too long, or its fragments are.
    fn stuck(&self, pool: &Pool) -> Option<Seq> {
        let seq = self.sender.stuck()?;
        let body = self.sender.transmissions_of(seq, pool)?.1.min(self.sender.queue.max_body);
        (body + self.overhead() > SAFE_DATAGRAM).then_some(seq)
    }

    /// Stages an MTU probe, or the answer to one. One that the fabric refuses is as good as lost.
    #[cold]
    fn send_sized(
        &mut self,
        way: (&mut dyn Driver, Path),
        flags: u8,
        size: usize,
        padding: Option<&Block>,
    ) {
        let number = self.sender.take_number();
        let header = Header {
            flags,
            address: self.peer_id.address(number, padding.map_or(0, |_| size - self.overhead())),
            seq: (size as u16).into(),
            ack: self.peer_id.first_seq().0.into(),
            ..Header::new_zeroed()
        };
        stage(&mut self.seal, way, (number, header.as_bytes()), padding);
    }

    /// Answers the peer's MTU probe, and makes our own.
    #[cold]
    pub(super) fn try_sizes(&mut self, now: Time, driver: &mut dyn Driver, path: Path) {
        let (overhead, owed) = (self.overhead(), std::mem::take(&mut self.mtu.owed));
        if owed > 0 {
            self.send_sized((driver, path), MTU_ACK, owed, None);
        }
        if let Some(size) = self.mtu.due(now, || driver.path_limit(path))
            && let Some(padding) = driver.pool().take()
        {
            driver.pool().extend(&padding, size - overhead).fill(0);
            // It goes alone, since a virtual link lets a GSO batch through whatever its MTU.
            driver.ring_doorbell();
            self.send_sized((driver, path), MTU_PROBE, size, Some(&padding));
            driver.ring_doorbell();
            driver.pool().release(padding);
        }
    }

    /// Asks whether short datagrams still cross, after a long one has vanished again.
    #[cold]
    pub(super) fn try_short(&mut self, driver: &mut dyn Driver, path: Path) {
        if self.stuck(driver.pool()).is_some() {
            // It goes alone, or it would share the fate of a GSO batch.
            driver.ring_doorbell();
            self.send_sized((driver, path), MTU_PROBE, self.overhead(), None);
        }
    }
}
