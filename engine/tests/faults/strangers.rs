//! Nonsense at a job's own ports.

use std::io::Write;
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use spinwire::{Counter, Rank};

use crate::job::{Job, TIME_LIMIT, as_rank, resident};
use crate::traffic::{mix, pattern};

crate::on! { [udp, xdp]: noise_at_a_live_port_is_counted_and_dropped }

/// The port of this process's only bound UDP socket.
fn own_port() -> u16 {
    let descriptors = std::fs::read_dir("/proc/self/fd").unwrap();
    let own: Vec<_> = descriptors.flat_map(|entry| std::fs::read_link(entry?.path())).collect();
    let tables = ["udp", "udp6"].map(|name| std::fs::read_to_string(format!("/proc/net/{name}")));
    let port = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        own.contains(&format!("socket:[{}]", fields[9]).into()).then_some(())?;
        u16::from_str_radix(fields[1].split_once(':')?.1, 16).ok()
    };
    tables.iter().flatten().flat_map(|table| table.lines()).find_map(port).unwrap()
}

fn make_noise(to: (&str, u16), is_over: &AtomicBool) {
    let (socket, mut random) = (UdpSocket::bind("0.0.0.0:0").unwrap(), fastrand::Rng::with_seed(1));
    while !is_over.load(Relaxed) {
        for _ in 0..20 {
            let len = [0, 24, 56, random.usize(..100), random.usize(..12_000)][random.usize(..5)];
            let mut noise = pattern(random.u64(..), len);
            noise.iter_mut().take(1).for_each(|kind| *kind %= 8);
            // The port has closed if the other rank was first to end.
            let _ = socket.send_to(&noise, to);
        }
        std::thread::sleep(Duration::from_micros(200));
    }
}

fn noise_at_a_live_port_is_counted_and_dropped(fabric: &str) {
    let count = crate::size(fabric, [1_000_000, 5000, 0]);
    as_rank(|core, _| {
        let (mut port, is_over) = ([own_port()], AtomicBool::new(false));
        core.broadcast(&mut port, Rank(0))?;
        let (before, counters) = (resident(), core.counters().clone());
        std::thread::scope(|scope| {
            if core.rank() == Rank(1) {
                let host = if fabric == "xdp" { "10.1.0.1" } else { "127.0.0.1" };
                let is_over = &is_over;
                scope.spawn(move || make_noise((host, port[0]), is_over));
            }
            let mixed = mix(core, 0, || counters.get(Counter::Rejected) >= count);
            is_over.store(true, Relaxed);
            mixed.map(|_| assert!(resident() < before + (24 << 10)))
        })
    });
    let log = Job::new(fabric, 2, "").start().finish();
    assert!(log.lines().count() < 20, "{log}");
}

#[test]
fn nonsense_at_the_root_neither_stops_the_job_nor_floods_its_log() {
    as_rank(|core, _| core.barrier());
    let root = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let (mut job, start) = (Job::new("shm", 2, "").with("ROOT", root), Instant::now());
    job.start_one("ulimit -n 50");
    while TcpStream::connect(root).is_err() {
        assert!(start.elapsed() < TIME_LIMIT);
        std::thread::sleep(Duration::from_millis(5));
    }
    let (mut random, mut silent) = (fastrand::Rng::with_seed(1), Vec::new());
    for round in 0..600_u16 {
        let mut stranger = TcpStream::connect(root).unwrap();
        let framed = |message: &[u8]| [&(message.len() as u32).to_le_bytes(), message].concat();
        let opening =
            |version: u16| framed(&[&b"spinwire"[..], &version.to_le_bytes(), &[0; 16]].concat());
        let noise = pattern(random.u64(..), random.usize(..300));
        let _ = stranger.write_all(&match round % 6 {
            0 => b"GET / HTTP/1.1\r\n\r\n".into(),
            1 => noise,
            2 => framed(&noise),
            3 => opening(round),
            4 => [opening(1), framed(&noise)].concat(),
            _ => Vec::new(),
        });
        silent.push(stranger);
    }
    let log = job.start().finish();
    assert!(log.contains("refused a caller") && log.lines().count() < 25, "{log}");
}
