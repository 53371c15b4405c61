//! The time for each message when many receives are posted, or many messages wait. Each has its own
//! tag, and the last is matched first.

use std::time::{Duration, Instant};

use spinwire::{Buffer, Config, Core, Rank, Result, Tag};

const GO: Tag = Tag(u64::MAX);
const MESSAGES: u64 = 2_000_000;

pub fn posted(config: Config, count: u64) -> Result<()> {
    time(config, count, |core, buffers| {
        if core.rank() == Rank(1) {
            core.recv(Rank(0), GO, &mut [])?;
            return (0..count).rev().try_for_each(|tag| core.send(Rank(0), Tag(tag), &[0; 8]));
        }
        let post = |(buffer, tag)| core.irecv(Rank(1), Tag(tag), buffer);
        let requests = Vec::from_iter(buffers.drain(..).zip(0..).map(post));
        core.send(Rank(1), GO, &[])?;
        for request in requests {
            buffers.push(core.wait(request).into_result()?.1);
        }
        Ok(())
    })
}

pub fn queued(config: Config, count: u64) -> Result<()> {
    time(config, count, |core, _| {
        if core.rank() == Rank(1) {
            (0..count).try_for_each(|tag| core.send(Rank(0), Tag(tag), &[0; 8]))?;
            return core.recv(Rank(0), GO, &mut []).map(drop);
        }
        (0..count).rev().try_for_each(|tag| core.recv(Rank(1), Tag(tag), &mut [0; 8]).map(drop))?;
        core.send(Rank(1), GO, &[])
    })
}

/// The sender is never behind, as the receiver starts late.
pub fn flood(config: Config, count: u64) -> Result<()> {
    let each = |core: &mut Core| {
        core.barrier()?;
        if core.rank() == Rank(1) {
            return (0..count).try_for_each(|_| core.send(Rank(0), Tag(0), &[0; 8]));
        }
        let start = Instant::now() + Duration::from_millis(200);
        while Instant::now() < start {
            core.poll();
        }
        (0..count).try_for_each(|_| core.recv(Rank(1), Tag(0), &mut [0; 8]).map(drop))?;
        println!("{:.1}", start.elapsed().as_nanos() as f64 / count as f64);
        Ok(())
    };
    spinwire::run(config.cores(2), each).map(drop)
}

/// Prints the ns for each message.
fn time(
    config: Config,
    count: u64,
    round: impl Fn(&mut Core, &mut Vec<Buffer>) -> Result<()> + Sync,
) -> Result<()> {
    let each = |core: &mut Core| {
        let mut buffers = (0..count).map(|_| Buffer::zeroed(8)).collect::<Result<_>>()?;
        round(core, &mut buffers)?;
        let (rounds, start) = (MESSAGES.div_ceil(count.max(1)), Instant::now());
        (0..rounds).try_for_each(|_| round(core, &mut buffers))?;
        if core.rank() == Rank(0) {
            println!("{:.1}", start.elapsed().as_nanos() as f64 / (rounds * count) as f64);
        }
        Ok(())
    };
    spinwire::run(config.cores(2), each).map(drop)
}
