//! The latency between ranks 0 and 1, while both are connected to every other rank.

use std::time::Instant;

use spinwire::{Buffer, Config, Core, Rank, Result, Source, Tag};

const DATA: Tag = Tag(0);
const DONE: Tag = Tag(1);
const ROUNDS: u32 = 1_000_000;

/// Prints the one-way mean in ns, with so many receives posted at each end for other tags.
pub fn latency(config: Config, posted: u64) -> Result<()> {
    let each = |core: &mut Core| match core.rank().0 {
        0 | 1 => play(core, posted),
        _ => core.recv(Rank(0), DONE, &mut []).map(drop),
    };
    spinwire::run(config, each).map(drop)
}

fn play(core: &mut Core, posted: u64) -> Result<()> {
    let (other, mut others) = (Rank(core.rank().0 ^ 1), (2..core.size()).map(Rank));
    others.clone().try_for_each(|rank| core.ping(rank).map(drop))?;
    let post = |tag: u64| {
        let source = if tag.is_multiple_of(2) { Source::Any } else { other.into() };
        Ok(core.irecv(source, Tag(DONE.0 + 1 + tag), Buffer::zeroed(8)?))
    };
    let _receives = (0..posted).map(post).collect::<Result<Vec<_>>>()?;

    ping_pong(core, other, ROUNDS / 10)?;
    let start = Instant::now();
    ping_pong(core, other, ROUNDS)?;
    if core.rank() == Rank(0) {
        println!("{:.1}", start.elapsed().as_nanos() as f64 / f64::from(2 * ROUNDS));
        others.try_for_each(|rank| core.send(rank, DONE, &[]))?;
    }
    Ok(())
}

fn ping_pong(core: &mut Core, other: Rank, rounds: u32) -> Result<()> {
    let (leads, mut inbox) = (core.rank() < other, [0; 8]);
    for _ in 0..rounds {
        if leads {
            core.send(other, DATA, &[1; 8])?;
        }
        core.recv(other, DATA, &mut inbox)?;
        if !leads {
            core.send(other, DATA, &[1; 8])?;
        }
    }
    Ok(())
}
