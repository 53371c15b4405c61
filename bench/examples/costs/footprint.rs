//! The memory of a whole process.

use std::alloc::System;

use cap::Cap;
use spinwire::{Buffer, Config, Core, Op, Rank, Result, Tag};

const DATA: Tag = Tag(0);

#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);

/// Code, libraries and the rings that local peers have made count too. `None` without `/proc`.
fn resident_bytes() -> Option<u64> {
    let summary = std::fs::read_to_string("/proc/self/smaps_rollup").ok()?;
    let line = summary.lines().find_map(|line| line.strip_prefix("Rss:"))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

fn time_on_cpu() -> Option<u64> {
    std::fs::read_to_string("/proc/thread-self/schedstat").ok()?.split(' ').next()?.parse().ok()
}

fn shown(figure: Option<u64>) -> String {
    figure.map_or("unknown".into(), |figure| figure.to_string())
}

/// Prints what rank 0 of two has resident, after enough traffic to go round every ring and pool.
pub fn resident(config: Config) -> Result<()> {
    let each = |core: &mut Core| {
        let other = Rank(core.rank().0 ^ 1);
        for size in [8, 4 << 10, 16 << 10] {
            let mut buffers = (0..32).map(|_| Buffer::zeroed(size)).collect::<Result<Vec<_>>>()?;
            for _ in 0..100 {
                let start = |(at, buffer)| match at % 2 {
                    0 => core.isend(other, DATA, buffer),
                    _ => core.irecv(other, DATA, buffer),
                };
                for request in Vec::from_iter(buffers.drain(..).enumerate().map(start)) {
                    buffers.push(core.wait(request).into_result()?.1);
                }
                core.allreduce(&mut [1.0; 1024], Op::Max)?;
            }
        }
        if core.rank() == Rank(0) {
            println!("{}", shown(resident_bytes()));
        }
        Ok(())
    };
    spinwire::run(config, each).map(drop)
}

/// The last rank, alone in its process, exchanges a message with every other. It then prints the
/// bytes that it has on the heap, those that are resident, and the ns on the CPU for each peer.
pub fn peers(config: Config) -> Result<()> {
    let each = |core: &mut Core| {
        let last = Rank(core.size() - 1);
        if core.rank() != last {
            core.recv(last, DATA, &mut [0; 8])?;
            core.send(last, DATA, &[0; 8])?;
            return core.recv(last, DATA, &mut []).map(drop);
        }
        let start = time_on_cpu();
        for rank in (0..last.0).map(Rank) {
            core.send(rank, DATA, &[0; 8])?;
            core.recv(rank, DATA, &mut [0; 8])?;
        }
        core.flush()?;
        let each =
            time_on_cpu().zip(start).map(|(end, start)| (end - start) / u64::from(last.0.max(1)));
        println!("{} {} {}", HEAP.allocated(), shown(resident_bytes()), shown(each));
        (0..last.0).try_for_each(|rank| core.send(Rank(rank), DATA, &[]))
    };
    spinwire::run(config, each).map(drop)
}
