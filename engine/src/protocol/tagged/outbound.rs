//! Sending: eagerly against credit, or by rendezvous.
//!
//! Each peer has a lane of three queues, served in this order: control frames, sends that have
//! not started, and the data of matched ones. So a large message holds up nothing behind it.

use super::ahead;
use super::data::Lent;
use super::gathers::Gathers;
use super::limits::{Limits, cost};
use super::matching::Envelope;
use super::pace::Pace;
use super::pushes::Pushes;
use super::requests::{Failure, Outcome, Request, Requests, State, Transfer, Way};
use crate::counters::{Counter, Counters};
use crate::memory::{Nodes, Queue, Store};
use crate::names::{Peer, PerPeer};
use crate::time::Time;
use crate::transport::net::driver::BATCH;
use crate::transport::{Route, Transport};
use crate::wire::frame::{Control, EAGER_MAX, Head, Place, RequestId};

#[derive(Default)]
struct Lane {
    controls: Queue,
    /// These two may hold ids of requests that have ended, which are skipped.
    queued: Queue,
    sending: Queue,
    spent: u64,
    /// The peer's last limit. Until there is one, the first window counts.
    limit: u64,
    announced: u32,
    pace: Pace,
    /// Data frames so far, in either direction.
    moved: u64,
    /// The first queued send has neither credit nor an announcement, and the peer has been told.
    is_stalled: bool,
    is_busy: bool,
}

impl Lane {
    #[inline]
    fn limit(&self, limits: &Limits) -> u64 {
        self.limit.max(limits.first_window)
    }

    #[inline]
    fn can_afford(&self, len: usize, limits: &Limits) -> bool {
        len <= EAGER_MAX && self.spent + cost(len) <= self.limit(limits)
    }

    fn has_work(&self) -> bool {
        !(self.controls.is_empty()
            && self.sending.is_empty()
            && (self.queued.is_empty() || self.is_stalled))
    }
}

pub(super) struct Outbound {
    lanes: PerPeer<Lane>,
    /// The lanes that have work.
    busy: Vec<Peer>,
    controls: Nodes<Control>,
    ids: Nodes<RequestId>,
    copies: Store,
    pub pushes: Pushes,
    pub gathers: Gathers,
    copied: u64,
    unfinished: usize,
    /// Some lane waited for credit at the last packing, and only time may end that.
    pub is_pacing: bool,
    /// Peers for which a detached send failed, until the runtime takes note.
    pub undelivered: Vec<Peer>,
    limits: Limits,
    counters: Counters,
}

impl Outbound {
    pub fn new(limits: Limits, counters: Counters) -> Outbound {
        Outbound {
            lanes: PerPeer::default(),
            busy: Vec::with_capacity(limits.reserve),
            controls: Nodes::new(limits.reserve),
            ids: Nodes::new(limits.reserve),
            copies: Store::new(limits.allowance),
            pushes: Pushes::default(),
            gathers: Gathers::new(limits.reserve, counters.clone()),
            copied: 0,
            unfinished: 0,
            is_pacing: false,
            undelivered: Vec::new(),
            limits,
            counters,
        }
    }

    /// Sends a whole message now if it is small, nothing is ahead of it, and there is credit and
    /// room. That needs no request.
    #[inline(always)]
    pub fn try_eager(&mut self, to: Envelope, push: impl FnOnce(Head) -> bool) -> bool {
        let lane = self.lanes.entry(to.peer);
        let sent = lane.queued.is_empty()
            && lane.can_afford(to.len, &self.limits)
            && push(Head::eager(to.label, to.len));
        if sent {
            lane.spent += cost(to.len);
            self.counters.bump(Counter::MessagesSent);
        }
        sent
    }

    pub fn queue(&mut self, requests: &mut Requests, slot: usize, to: Envelope) {
        requests[slot].state = State::Queued(to);
        self.unfinished += 1;
        self.ids.push(&mut self.lanes.entry(to.peer).queued, requests.id(slot));
        self.wake(to.peer);
    }

    pub fn control(&mut self, peer: Peer, control: Control) {
        self.controls.push(&mut self.lanes.entry(peer).controls, control);
        self.wake(peer);
    }

    fn wake(&mut self, peer: Peer) {
        if !std::mem::replace(&mut self.lanes.entry(peer).is_busy, true) {
            self.busy.push(peer);
        }
    }

    /// Looks at a stalled lane again, since what it waits for may have changed.
    fn retry(&mut self, peer: Peer) {
        if std::mem::take(&mut self.lanes.entry(peer).is_stalled) {
            self.wake(peer);
        }
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.busy.is_empty()
    }

    pub fn is_flushed(&self) -> bool {
        self.unfinished == 0
    }

    /// Packs what the fabrics have room for, and returns the number of frames.
    pub fn pack(
        &mut self,
        now: Time,
        peers: &mut Transport,
        requests: &mut Requests,
        lent: &Lent<'_, '_>,
    ) -> usize {
        let (mut frames, mut kept) = (0, 0);
        self.is_pacing = false;
        for at in 0..self.busy.len() {
            let peer = self.busy[at];
            frames += self.pack_controls(peer, peers);
            // An announcement must not overtake the withdrawal that made room for it.
            if self.lanes[peer].controls.is_empty() {
                frames += self.pack_queued(now, peer, peers, requests, lent);
                frames += self.pack_data(now, peer, peers, requests, lent);
            }
            let lane = &mut self.lanes[peer];
            lane.is_busy = lane.has_work();
            self.busy[kept] = peer;
            kept += usize::from(lane.is_busy);
        }
        self.busy.truncate(kept);
        // When the fabric is short of room, another peer goes first next time.
        if kept > 1 {
            self.busy.rotate_left(1);
        }
        frames
    }

    fn pack_controls(&mut self, peer: Peer, peers: &mut Transport) -> usize {
        let (queue, mut frames) = (&mut self.lanes[peer].controls, 0);
        while self.controls.front(queue).is_some_and(|control| push_control(peers, peer, control)) {
            self.controls.pop(queue);
            frames += 1;
        }
        frames
    }

    fn pack_queued(
        &mut self,
        now: Time,
        peer: Peer,
        peers: &mut Transport,
        requests: &mut Requests,
        lent: &Lent<'_, '_>,
    ) -> usize {
        let mut frames = 0;
        while let Some(send) = self.ids.front(&self.lanes[peer].queued) {
            if let Some(slot) = requests.find(send)
                && let State::Queued(to) = requests[slot].state
            {
                if !self.start(now, slot, to, peers, requests, lent) {
                    break;
                }
                self.counters.bump(Counter::MessagesSent);
                frames += 1;
            }
            self.ids.pop(&mut self.lanes[peer].queued);
        }
        frames
    }

    /// Sends or announces a queued message. False if it has to wait.
    fn start(
        &mut self,
        now: Time,
        slot: usize,
        to: Envelope,
        peers: &mut Transport,
        requests: &mut Requests,
        lent: &Lent<'_, '_>,
    ) -> bool {
        let Envelope { peer, label, len } = to;
        let lane = &mut self.lanes[peer];
        if lane.can_afford(len, &self.limits) {
            let data = &mut requests[slot].data;
            if !peers.push(peer, Head::eager(label, len), |out| data.read(lent, &self.copies, out))
            {
                return false;
            }
            lane.spent += cost(len);
            self.finish(requests, slot, Ok(to));
        } else if lane.announced < self.limits.announcements {
            if len <= EAGER_MAX && lane.pace.waits_for_credit(now) {
                self.is_pacing = true;
                return false;
            }
            let (send, request) = (requests.id(slot), &mut requests[slot]);
            let is_near = peers.table.route(peer) == Route::Shm;
            let local = peers.local.as_mut().filter(|_| is_near);
            let ticket = local.and_then(|local| self.pushes.open(local, peer, &request.data, lent));
            if !push_control(
                peers,
                peer,
                Control::Announce { label, send, len: len as u64, ticket },
            ) {
                ticket.map(|ticket| self.pushes.close(ticket));
                return false;
            }
            request.way = match (ticket, request.data.source(lent)) {
                (Some(ticket), _) => Way::Slot(ticket),
                // Behind other announcements, the receiver is likely to lag, and latency is lost.
                (None, Some(bytes)) if is_near && lane.announced == 0 => {
                    Way::Ahead(ahead::send(peers, peer, &request.data, bytes))
                }
                _ => Way::Undecided,
            };
            request.state = State::Announced(to);
            lane.announced += 1;
            self.counters.bump(Counter::MessagesAnnounced);
            if len <= EAGER_MAX {
                self.counters.bump(Counter::CreditShortfalls);
            }
        } else {
            lane.pace.on_blocked();
            let notice = Control::Stalled { limit: lane.limit(&self.limits) };
            if !lane.is_stalled && push_control(peers, peer, notice) {
                lane.is_stalled = true;
                self.counters.bump(Counter::SendStalls);
            }
            return false;
        }
        true
    }

    /// Packs at most a batch, so that a fast reader cannot keep the core here.
    fn pack_data(
        &mut self,
        now: Time,
        peer: Peer,
        peers: &mut Transport,
        requests: &mut Requests,
        lent: &Lent<'_, '_>,
    ) -> usize {
        let (mut frames, first) = (0, self.ids.front(&self.lanes[peer].sending));
        while frames < BATCH
            && let Some(send) = self.ids.front(&self.lanes[peer].sending)
        {
            if let Some(request) = requests.find(send).map(|slot| &mut requests[slot])
                && let State::Sending(mut transfer) = request.state
            {
                if let Way::Slot(ticket) = request.way {
                    let both = peers.local.as_ref().zip(request.data.source(lent));
                    let push = |(local, bytes): (_, &[u8])| {
                        self.pushes.push(
                            ticket,
                            (local, peer),
                            &bytes[..transfer.left],
                            &self.counters,
                        )
                    };
                    if both.is_some_and(push) {
                        frames = BATCH;
                        break;
                    }
                } else {
                    let Some(len) = self.pack_piece(now, peers, (send, request), transfer, lent)
                    else {
                        break;
                    };
                    frames += 1;
                    transfer.left -= len;
                    if transfer.left > 0 {
                        request.state = State::Sending(transfer);
                        continue;
                    }
                    request.state = State::Confirming(transfer.envelope);
                }
            }
            self.ids.pop(&mut self.lanes[peer].sending);
        }
        // Messages take turns, so that a huge one holds up no other.
        let lane = &mut self.lanes[peer];
        if let Some(send) =
            self.ids.front(&lane.sending).filter(|&front| frames > 0 && Some(front) == first)
        {
            self.ids.pop(&mut lane.sending);
            self.ids.push(&mut lane.sending, send);
        }
        lane.moved += frames as u64;
        frames
    }

    /// Returns how many bytes the frame took, if there was room for one. Even no bytes take a
    /// frame, which tells the receiver that the send still stands.
    fn pack_piece(
        &mut self,
        now: Time,
        peers: &mut Transport,
        (send, request): (RequestId, &mut Request),
        transfer: Transfer,
        lent: &Lent<'_, '_>,
    ) -> Option<usize> {
        let peer = transfer.envelope.peer;
        let len = transfer.left.min(Some(peers.piece(peer)).filter(|&piece| piece > 0)?);
        if request.way == Way::Undecided {
            let begin = |network| {
                self.gathers.begin(now, network, (send, &mut *request), transfer.left, lent)
            };
            request.way = peers.network(peer).and_then(begin).unwrap_or(Way::Frames);
        }
        let head = Head::data(transfer.other, len);
        let gathered = match request.way {
            Way::Gather(entry) => {
                self.gathers.pack(entry, (peers, peer), head, request.data.source(lent))
            }
            _ => None,
        };
        let copy = || peers.push(peer, head, |out| request.data.read(lent, &self.copies, out));
        gathered.unwrap_or_else(copy).then_some(len)
    }

    /// Starts to take a send's memory back from a neighbour or a device. Returns whether the
    /// neighbour has all of it.
    pub fn withhold(&mut self, request: &mut Request, is_delivered: bool) -> bool {
        match std::mem::replace(&mut request.way, Way::Frames) {
            Way::Slot(ticket) => return self.pushes.close(ticket),
            Way::Gather(entry) => self.gathers.end(entry, is_delivered),
            Way::Undecided | Way::Frames | Way::Ahead(_) => {}
        }
        false
    }

    pub fn moved(&self, peer: Peer) -> u64 {
        self.lanes.get(peer).map_or(0, |lane| lane.moved)
    }

    pub fn on_data_received(&mut self, peer: Peer) {
        self.lanes.entry(peer).moved += 1;
    }

    pub fn on_credit(&mut self, peer: Peer, limit: u64) {
        let lane = self.lanes.entry(peer);
        lane.limit = limit;
        lane.pace.on_credit();
        self.retry(peer);
    }

    /// With a target, the receiver copies the bytes itself. It may still ask for them after that.
    /// False if the peer asks for more than there is.
    pub fn on_reply(
        &mut self,
        requests: &mut Requests,
        peer: Peer,
        (send, receive): (RequestId, RequestId),
        (len, target, takes_ahead): (u64, Option<Place>, bool),
    ) -> bool {
        let found = requests
            .find_for(peer, send)
            .map(|slot| (slot, requests[slot].state, requests[slot].way));
        let (slot, envelope, way) = match found {
            Some((slot, State::Announced(envelope), way)) => (slot, envelope, way),
            Some((slot, State::Sending(transfer), way @ Way::Slot(_))) => {
                (slot, transfer.envelope, way)
            }
            _ => {
                // The reply crossed a withdrawal.
                self.control(peer, Control::Abort { receive });
                return true;
            }
        };
        let Some(mut left) = usize::try_from(len).ok().filter(|&len| len <= envelope.len) else {
            return false;
        };
        let request = &mut requests[slot];
        match (way, target) {
            (Way::Slot(ticket), Some(target)) => self.pushes.aim(ticket, target),
            (Way::Slot(_), None) => _ = self.withhold(request, false),
            (_, Some(_)) => return false,
            (Way::Ahead(sent), None) if takes_ahead => {
                let Some(rest) = left.checked_sub(sent as usize) else { return false };
                request.data.skip(sent as usize);
                left = rest;
            }
            (_, None) => {}
        }
        self.lanes[peer].announced -= u32::from(matches!(request.state, State::Announced(_)));
        self.lanes[peer].pace.on_reply();
        self.retry(peer);
        request.state = State::Sending(Transfer { envelope, other: receive, left });
        self.ids.push(&mut self.lanes[peer].sending, send);
        self.wake(peer);
        true
    }

    /// Ends a send that has not ended, and tells the receiver if it knows of it.
    pub fn cancel(&mut self, requests: &mut Requests, slot: usize) {
        match requests[slot].state {
            State::Announced(Envelope { peer, label, .. }) => {
                self.control(peer, Control::Withdraw { label, send: requests.id(slot) });
            }
            State::Sending(transfer) => {
                self.control(transfer.envelope.peer, Control::Abort { receive: transfer.other });
            }
            _ => {}
        }
        self.finish(requests, slot, Err(Failure::Cancelled));
    }

    /// Ends a send that has not ended.
    pub fn finish(&mut self, requests: &mut Requests, slot: usize, mut outcome: Outcome) {
        let request = &mut requests[slot];
        if self.withhold(request, outcome.is_ok())
            && let State::Announced(envelope) | State::Sending(Transfer { envelope, .. }) =
                request.state
        {
            outcome = Ok(envelope);
        }
        let state = std::mem::replace(&mut request.state, State::Done(outcome));
        let Some(peer) = state.peer() else { return };
        self.unfinished -= 1;
        self.lanes[peer].announced -= u32::from(matches!(state, State::Announced(_)));
        self.retry(peer);
        if request.data.free_copy(&mut self.copies) {
            self.copied -= cost(request.data.len);
        }
        if request.is_detached {
            if !request.is_exposed {
                requests.remove(slot);
            }
            if outcome.is_err() && !self.undelivered.contains(&peer) {
                self.undelivered.push(peer);
            }
        }
    }

    /// Lets a small blocking send return, if it would otherwise wait for a match and the
    /// allowance lasts, by copying its bytes.
    pub fn try_copy_aside(
        &mut self,
        requests: &mut Requests,
        slot: usize,
        parts: &[&[u8]],
    ) -> bool {
        let request = &mut requests[slot];
        let len = request.data.len;
        let lane = match request.state {
            _ if len > EAGER_MAX => return false,
            State::Announced(to) => &mut self.lanes[to.peer],
            State::Queued(to) if self.lanes[to.peer].is_stalled => &mut self.lanes[to.peer],
            _ => return false,
        };
        if self.copied + cost(len) > self.limits.allowance {
            lane.pace.on_blocked();
            return false;
        }
        self.copied += cost(len);
        request.data.copy_aside(parts, &mut self.copies);
        request.is_detached = true;
        true
    }

    /// Drops what waits for a peer that has gone, once its sends have been finished.
    pub fn on_departure(&mut self, peer: Peer) {
        let lane = self.lanes.entry(peer);
        self.controls.clear(&mut lane.controls);
        self.ids.clear(&mut lane.queued);
        self.ids.clear(&mut lane.sending);
    }
}

fn push_control(peers: &mut Transport, peer: Peer, control: Control) -> bool {
    let (head, body) = control.encode();
    // A control frame is far shorter than any datagram, so its body is written in one piece.
    peers.push(peer, head, |out| out.copy_from_slice(&body))
}
