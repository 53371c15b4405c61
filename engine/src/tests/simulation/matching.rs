//! Matching, against two plain lists.

use super::*;

#[test]
fn matching_agrees_with_a_search_of_plain_lists() {
    for_each_seed(30, |seed| {
        let random = &mut fastrand::Rng::with_seed(seed);
        let mut world = World::warm(3);
        let fits = |(source, tags): (Option<usize>, Option<u64>), (from, tag): (usize, u64)| {
            source.is_none_or(|source| source == from) && tags.is_none_or(|only| only == tag)
        };
        let (mut posted, mut waiting) = (Vec::new(), Vec::new());
        // In a long tide, more receives are posted than stand in the queue before the index.
        let tide = if seed % 6 == 0 { 3000 } else { 200 };
        for number in 0..600_u64.max(tide) {
            let (from, tag) = (random.usize(..3), [0, 1, 1 << 63, u64::MAX][random.usize(..4)]);
            let matched = if random.u8(..10) == 0 && !posted.is_empty() {
                let (_, id) = posted.remove(random.usize(..posted.len()));
                assert!(world.collect(0, id).0.is_err());
                None
            } else if random.u64(..tide) < number % tide {
                world.send(from, 0, tag, number.to_le_bytes().into());
                world.idle_for(20 * MICROSECOND);
                let found = posted.iter().position(|&(pattern, _)| fits(pattern, (from, tag)));
                waiting.extend(found.is_none().then_some(((from, tag), number)));
                found.map(|at| (posted.remove(at).1, number))
            } else {
                let pattern = (random.bool().then_some(from), random.bool().then_some(tag));
                let id = world.receive(0, pattern.0, pattern.1);
                let found = waiting.iter().position(|&(envelope, _)| fits(pattern, envelope));
                posted.extend(found.is_none().then_some((pattern, id)));
                found.map(|at| (id, waiting.remove(at).1))
            };
            if let Some((id, number)) = matched {
                assert_eq!(world.collect(0, id).1, number.to_le_bytes());
            }
            assert!(posted.iter().all(|&(_, id)| !world.is_done(0, id)));
        }
    });
}
