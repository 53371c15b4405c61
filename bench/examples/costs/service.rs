//! A service and its client, as two processes: long calls, and short ones beside those.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use spinwire::rpc::{Answer, Bytes, Call, Failure, Invocation, Listener, PeerId, Procedure};
use spinwire::{Buffer, Config, Core, Rank, Result, SharedBuffer, Tag};

const LEN: usize = 64 << 20;
const ECHO: Procedure = Procedure::new(1, 1, 0);
const KEY: &str = "a benchmark";
const TIME: Duration = Duration::from_secs(1);

/// The ways to move the bytes, by their number on the command line. The first is a tagged message.
const MESSAGE: u64 = 0;
const REQUEST: u64 = 1;
const REPLY: u64 = 2;
const READ: u64 = 3;
const WRITE: u64 = 4;
/// A request that the service keeps, so that each lands in new pages.
const KEPT: u64 = 5;

fn procedure(way: u64) -> Procedure {
    Procedure::new(1, 1, way as u16)
}

fn register(core: &mut Core) -> Result<()> {
    let (stored, mut kept) = (SharedBuffer::from(vec![1; LEN]), Buffer::default());
    let (written, (give_back, rooms)) = (stored.clone(), std::sync::mpsc::channel());
    (0..2).for_each(|_| _ = give_back.send(Buffer::from(vec![1; LEN])));
    core.register(ECHO, |request: Bytes, call: Call| call.reply(&request))?;
    core.register(procedure(REQUEST), |_: Bytes, call: Call| call.reply(&[]))?;
    core.register(procedure(KEPT), move |request: Bytes, call: Call| {
        call.reply(&[]);
        drop(std::mem::replace(&mut kept, request.into_buffer()));
    })?;
    core.register(procedure(REPLY), move |_: Bytes, call: Call| call.reply_shared(stored.clone()))?;
    core.register(procedure(READ), move |_: Bytes, call: Call| {
        let ((call, mut context), give_back) = (call.defer(), give_back.clone());
        context.read_bulk(
            call,
            0,
            rooms.try_recv().unwrap_or_default(),
            move |call, read, room: Buffer, context| {
                match read.is_ok() && room.len() == LEN {
                    true => context.reply(call, &[]),
                    false => context.fail(call, Failure::Aborted),
                }
                _ = give_back.send(room);
            },
        );
    })?;
    core.register(procedure(WRITE), move |_: Bytes, call: Call| {
        let (call, mut context) = call.defer();
        context.write_bulk(call, 0, written.clone(), |call, wrote, _, context| match wrote {
            Ok(()) => context.reply(call, &[]),
            Err(_) => context.fail(call, Failure::Aborted),
        });
    })
}

/// Rank 1 serves at an address, until rank 0 has done `work` with that.
fn with_service(config: Config, work: impl FnOnce(&mut Core, &str) -> Result<()>) -> Result<()> {
    let mut core = Core::open(config)?;
    if core.rank() == Rank(0) {
        let address = core.recv_alloc(Rank(1), Tag(0))?.1;
        return work(&mut core, &String::from_utf8_lossy(&address))
            .and_then(|()| core.send(Rank(1), Tag(0), &[]));
    }
    let listener = Listener::bind("127.0.0.1:0", KEY)?;
    register(&mut core).and_then(|()| core.serve(&listener))?;
    core.send(Rank(0), Tag(0), listener.address().as_bytes())?;
    let end = core.irecv_alloc(Rank(0), Tag(0));
    while !core.test(&end) {
        (0..1000).try_for_each(|_| core.idle())?;
    }
    Ok(())
}

fn invocation(way: u64, buffer: Buffer) -> Invocation {
    let short = || Invocation::new(procedure(way), Vec::new());
    match way {
        REPLY => short().reply_into(buffer),
        READ => short().readable(buffer),
        WRITE => short().writable(buffer),
        _ => Invocation::new(procedure(way), buffer).reply_into(Vec::new()),
    }
}

fn long_buffer(answer: Answer) -> Result<Buffer> {
    let Answer { result, buffer, request, bulk, .. } = answer;
    result.map(|()| {
        [buffer, request, bulk].into_iter().find(|it| it.len() == LEN).unwrap_or_default()
    })
}

/// The MB/s of rounds that each move the bytes once, after one that is not timed.
fn bandwidth(mut round: impl FnMut() -> Result<()>) -> Result<f64> {
    const ROUNDS: usize = 24;
    round()?;
    let start = Instant::now();
    (0..ROUNDS).try_for_each(|_| round())?;
    Ok((ROUNDS * LEN) as f64 / start.elapsed().as_secs_f64() / 1e6)
}

/// Prints the MB/s of one transfer at a time.
pub fn bulk(config: Config, way: u64) -> Result<()> {
    let mut buffer = Buffer::from(vec![1; LEN]);
    if way == MESSAGE {
        let mut core = Core::open(config)?;
        if core.rank() == Rank(1) {
            return bandwidth(|| core.recv(Rank(0), Tag(0), &mut buffer).map(drop)).map(drop);
        }
        return bandwidth(|| core.send(Rank(1), Tag(0), &buffer)).map(|it| println!("{it:.0}"));
    }
    with_service(config, |core, address| {
        let service = core.connect(address, KEY)?;
        let round = || {
            let call = invocation(way, std::mem::take(&mut buffer));
            long_buffer(core.invoke(service, call).wait(core)).map(|back| buffer = back)
        };
        bandwidth(round).map(|it| println!("{it:.0}"))
    })
}

/// Keeps `open` long calls going, and makes a 64-byte one every 50 µs if there is a peer for that. Returns
/// the median of those in nanoseconds, and the long ones' MB/s.
fn mix(
    core: &mut Core,
    (way, long, open): (u64, PeerId, usize),
    short: Option<PeerId>,
) -> Result<(u128, f64)> {
    let start = |core: &mut Core, buffer| core.invoke(long, invocation(way, buffer));
    let buffers = Vec::from_iter((0..open).map(|_| Buffer::from(vec![1; LEN])));
    let (began, mut times, mut reply, mut moved) = (Instant::now(), Vec::new(), Vec::new(), 0);
    let mut calls = VecDeque::from_iter(buffers.into_iter().map(|buffer| start(core, buffer)));
    while began.elapsed() < TIME || !calls.is_empty() {
        let called = Instant::now();
        if let Some(short) = short {
            core.call(short, ECHO, &[0; 64], &mut reply)?;
            times.push(called.elapsed().as_nanos());
        }
        while called.elapsed() < Duration::from_micros(50) {
            core.poll();
        }
        if calls.front().is_some_and(|call| call.has_ended(core))
            && let Some(call) = calls.pop_front()
        {
            let buffer = long_buffer(call.wait(core))?;
            calls.extend((began.elapsed() < TIME).then(|| start(core, buffer)));
            moved += LEN;
        }
    }
    times.sort_unstable();
    Ok((
        times.get(times.len() / 2).copied().unwrap_or(0),
        moved as f64 / began.elapsed().as_secs_f64() / 1e6,
    ))
}

/// Prints the median of a short call in nanoseconds beside long ones and alone, and the long ones' MB/s beside
/// it and alone. With two connections, each kind has its own.
pub fn beside(config: Config, way: u64, connections: u64) -> Result<()> {
    with_service(config, |core, address| {
        let long = core.connect(address, KEY)?;
        let short = if connections > 1 { core.connect(address, KEY)? } else { long };
        let (idle, _) = mix(core, (way, long, 0), Some(short))?;
        let (_, alone) = mix(core, (way, long, 2), None)?;
        let (loaded, shared) = mix(core, (way, long, 2), Some(short))?;
        println!("{loaded} {idle} {shared:.0} {alone:.0}");
        Ok(())
    })
}

/// Prints the mean of an 8-byte call in nanoseconds.
pub fn calls(config: Config) -> Result<()> {
    const ROUNDS: u32 = 100_000;
    with_service(config, |core, address| {
        let (service, mut reply) = (core.connect(address, KEY)?, Vec::new());
        let mut rounds =
            |count| (0..count).try_for_each(|_| core.call(service, ECHO, &[0; 8], &mut reply));
        rounds(ROUNDS / 10)?;
        let start = Instant::now();
        rounds(ROUNDS).map(|()| println!("{}", (start.elapsed() / ROUNDS).as_nanos()))
    })
}
