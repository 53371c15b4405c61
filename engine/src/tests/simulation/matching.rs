//! Matching, against two plain lists.

use super::*;
use crate::progress::messages::Labels;
use crate::protocol::tagged::SendOptions;
use crate::wire::tagged::{JOB, Label};

/// More masks than get an index of their own.
const MASKS: [u64; 11] = [0, u64::MAX, 1, 2, 4, 3, 5, 6, 1 << 63, 1 << 63 | 1, !1];

#[derive(Clone, Copy)]
struct Wanted {
    source: Option<usize>,
    labels: Labels,
}

impl Wanted {
    fn fits(&self, (from, label): (usize, Label)) -> bool {
        let Labels { label: wanted, ignore } = self.labels;
        self.source.is_none_or(|source| source == from)
            && (wanted.context, wanted.tag | ignore) == (label.context, label.tag | ignore)
    }
}

fn data_of(label: Label, number: u64) -> Option<u64> {
    (number % 2 == 1 && label.group() == JOB).then_some(number)
}

impl World {
    /// Sends `number` to rank 0, and sometimes as immediate data too.
    fn send_number(&mut self, from: usize, label: Label, number: u64) {
        let engine = &mut self.nodes[from].engine;
        let to = engine.destination(Rank(0), label);
        let (channel, Protocols { messages, .. }) = &mut engine.split();
        let (id, memory) = messages.occupy(Style::Started);
        *memory = Memory::One(number.to_le_bytes().to_vec().into());
        messages.start_send(
            channel,
            id,
            to,
            SendOptions { data: data_of(label, number), is_synchronous: false },
        );
        messages.detach(channel, id);
        self.idle_for(20 * MICROSECOND);
    }

    /// Starts a receive at rank 0, or claims a message if there is one.
    fn take(&mut self, Wanted { source, labels }: Wanted, claims: bool) -> Option<RequestId> {
        let engine = &mut self.nodes[0].engine;
        let source = source.map_or(Source::Any, |rank| Rank(rank as u32).into());
        let pattern = engine.pattern(source, labels).unwrap();
        let (channel, Protocols { messages, .. }) = &mut engine.split();
        if claims {
            let found = messages.probe(&pattern)?.unwrap();
            return Some(messages.claim(channel.transfers, found).unwrap());
        }
        let (id, memory) = messages.occupy(Style::Started);
        *memory = Memory::Vector(Vec::new());
        messages.start_receive(channel, id, Ok(pattern));
        Some(id)
    }
}

#[test]
fn matching_agrees_with_a_search_of_plain_lists() {
    for_each_seed(30, |seed| {
        let random = &mut fastrand::Rng::with_seed(seed);
        let mut world = World::warm(3);
        let (mut posted, mut waiting, mut claimed) =
            (Vec::<(Wanted, _)>::new(), Vec::new(), Vec::new());
        let groups =
            world.nodes.iter_mut().map(|node| node.engine.collectives.expect_labelled(&[], 0));
        let group = groups.flatten().collect::<Vec<_>>()[0].context();
        // The last has the low half of the group's id.
        let contexts = [JOB, JOB, JOB, 1, group, group, group & u64::from(u32::MAX)];
        let masks = &MASKS[..[2, 4, MASKS.len()][seed as usize % 3]];
        // In a long run, more receives are posted than stand in the queue before the index.
        let period = if seed % 5 == 0 { 3000 } else { 200 };
        for number in 0..600_u64.max(period) {
            let tag = [0, 1, 6, 1 << 63, u64::MAX][random.usize(..5)];
            let (from, label) = (
                random.usize(..3),
                Label { context: contexts[random.usize(..contexts.len())], tag },
            );
            let matched = if random.u8(..10) == 0 && !posted.is_empty() {
                let (_, id) = posted.remove(random.usize(..posted.len()));
                assert!(world.collect(0, id).0.is_err());
                None
            } else if random.u8(..10) == 0 && !claimed.is_empty() {
                let (id, (label, number)) = claimed.remove(random.usize(..claimed.len()));
                let (channel, protocols) = &mut world.nodes[0].engine.split();
                protocols.messages.receive_claimed(
                    channel,
                    (id, Style::Started),
                    Memory::One(vec![0; 8].into()),
                );
                assert_eq!(protocols.messages.data(id), data_of(label, number));
                let (outcome, mut memory) = protocols.messages.collect(channel, id);
                assert!(outcome.is_ok() && *memory.take_buffer() == u64::to_le_bytes(number));
                None
            } else if random.u64(..period) < number % period {
                world.send_number(from, label, number);
                let found = posted.iter().position(|(wanted, _)| wanted.fits((from, label)));
                waiting.extend(found.is_none().then_some(((from, label), number)));
                found.map(|at| (posted.remove(at).1, (label, number)))
            } else {
                let labels = Labels { label, ignore: masks[random.usize(..masks.len())] };
                let (wanted, claims) =
                    (Wanted { source: random.bool().then_some(from), labels }, random.u8(..5) == 0);
                let found = waiting.iter().position(|&(envelope, _)| wanted.fits(envelope));
                let (id, found) = (
                    world.take(wanted, claims),
                    found.map(|at| waiting.remove(at)).map(|((_, label), number)| (label, number)),
                );
                assert_eq!(id.is_some(), found.is_some() || !claims);
                posted.extend(id.filter(|_| found.is_none()).map(|id| (wanted, id)));
                claimed.extend(id.zip(found).filter(|_| claims));
                id.zip(found).filter(|_| !claims)
            };
            if let Some((id, (label, number))) = matched {
                assert_eq!(world.nodes[0].engine.messages.data(id), data_of(label, number));
                assert_eq!(world.collect(0, id).1, number.to_le_bytes());
            }
            assert!(posted.iter().all(|&(_, id)| !world.is_done(0, id)));
        }
    });
}
