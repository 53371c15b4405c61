//! Two cores on one thread, so that neither spins while it waits and instructions can be counted.

use spinwire::{Buffer, Config, Core, Request, Result, Tag};

const DATA: Tag = Tag(0);

/// Each round is a window of 8-byte messages in each direction. A window of 1 uses blocking calls.
pub fn run(config: Config, window: u64, rounds: u64) -> Result<()> {
    let seats = spinwire::join(config.cores(2).pin(false).idle("spin"))?;
    let mut cores = seats.into_iter().map(|seat| seat.open()).collect::<Result<Vec<_>>>()?;
    let [one, other] = &mut cores[..] else { return Ok(()) };
    let mut buffers = (0..2 * window).map(|_| Buffer::zeroed(8)).collect::<Result<_>>()?;
    let mut requests = [Vec::new(), Vec::new()];
    // The handshake needs progress at both ends.
    let hello = one.isend(other.rank(), DATA, Buffer::default());
    while other.try_probe(one.rank(), DATA)?.is_none() {
        one.poll();
    }
    one.wait(hello).result?;
    other.recv(one.rank(), DATA, &mut [])?;
    counted(rounds, || {
        pass(one, other, &mut buffers, &mut requests)?;
        pass(other, one, &mut buffers, &mut requests)
    })
}

/// Callgrind finds it by its name.
#[inline(never)]
fn counted(rounds: u64, mut round: impl FnMut() -> Result<()>) -> Result<()> {
    (0..rounds).try_for_each(|_| round())
}

fn pass(
    from: &mut Core,
    to: &mut Core,
    buffers: &mut Vec<Buffer>,
    [sends, receives]: &mut [Vec<Request>; 2],
) -> Result<()> {
    let (window, source, target) = (buffers.len() / 2, from.rank(), to.rank());
    if let [out, inbox] = &mut buffers[..] {
        from.send(target, DATA, out)?;
        return to.recv(source, DATA, inbox).map(drop);
    }
    receives.extend(buffers.drain(window..).map(|buffer| to.irecv(source, DATA, buffer)));
    sends.extend(buffers.drain(..).map(|buffer| from.isend(target, DATA, buffer)));
    for (core, requests) in [(from, sends), (to, receives)] {
        for request in requests.drain(..) {
            buffers.push(core.wait(request).into_result()?.1);
        }
    }
    Ok(())
}
