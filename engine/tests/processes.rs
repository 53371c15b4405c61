//! Long messages with another process that is stopped, killed, forks, or shares a pool.
//!
//! Each test starts this program again, with only itself to run, as the other process.

#![allow(unsafe_code)]

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use spinwire::{Buffer, Config, Core, Counter, Error, Rank, Tag};

const LEN: usize = 16 << 20;

/// It is killed when dropped.
struct Other(Child);

impl Other {
    fn start(name: &str) -> Other {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([
            "--exact",
            std::thread::current().name().unwrap(),
            "--include-ignored",
            "--nocapture",
        ]);
        let command = command.env("OTHER", name).stdin(Stdio::piped()).stdout(Stdio::null());
        Other(command.stderr(Stdio::piped()).spawn().unwrap())
    }

    fn signal(&self, signal: i32) {
        // SAFETY: it is a child that has not been waited for.
        assert_eq!(unsafe { libc::kill(self.0.id() as _, signal) }, 0);
    }
}

impl Drop for Other {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn fresh_name() -> String {
    format!("spinwire-test-{}", fastrand::u128(..))
}

fn open(name: &str, rank: u32) -> Core {
    Core::open(Config::default().root(format!("@{name}")).rank(rank).size(2).pin(false)).unwrap()
}

fn buffers(core: &mut Core) -> [Buffer; 2] {
    [core.alloc(LEN).unwrap(), Buffer::zeroed(LEN).unwrap()]
}

/// This process is rank 0. The other sends ones, from both kinds of buffer, until it is killed.
fn with_a_sender() -> Option<(Core, Other)> {
    let Ok(name) = std::env::var("OTHER") else {
        let name = fresh_name();
        let other = Other::start(&name);
        return Some((open(&name, 0), other));
    };
    let mut core = open(&name, 1);
    let mut buffers = buffers(&mut core);
    buffers.iter_mut().for_each(|buffer| buffer.fill(1));
    for buffer in buffers.iter().cycle() {
        match core.send(Rank(0), Tag(0), buffer) {
            Ok(()) | Err(Error::Aborted { .. }) => {}
            Err(_) => break,
        }
    }
    None
}

fn is_all(bytes: &[u8], value: u8) -> bool {
    bytes.chunks(4096).all(|page| *page == [value; 4096][..page.len()])
}

#[test]
fn a_sender_that_is_stopped_while_it_writes_keeps_the_buffer_and_no_other() {
    let Some((mut core, other)) = with_a_sender() else { return };
    let start = Instant::now();
    loop {
        assert!(start.elapsed() < Duration::from_secs(100), "it was never stopped in a write");
        let mut buffer = core.alloc(LEN).unwrap();
        core.recv(Rank(1), Tag(0), &mut buffer).unwrap();
        core.probe(Rank(1), Tag(0)).unwrap();
        let receive = core.irecv(Rank(1), Tag(0), buffer);
        std::thread::sleep(Duration::from_micros(fastrand::u64(..400)));
        other.signal(libc::SIGSTOP);
        std::thread::sleep(Duration::from_millis(2));
        let mut ended = core.cancel(receive);
        ended.buffer.fill(2);
        other.signal(libc::SIGCONT);
        core.ping(Rank(1)).unwrap();
        assert!(is_all(&ended.buffer, 2));
        let is_kept = matches!(ended.result, Err(Error::Abandoned { .. }));
        assert_eq!(ended.buffer.len(), if is_kept { 0 } else { LEN });
        if is_kept {
            break;
        }
    }
    assert!(is_all(&core.recv_alloc(Rank(1), Tag(0)).unwrap().1, 1));
}

#[test]
fn a_sender_that_is_killed_at_any_moment_ends_the_receive_with_no_wrong_byte() {
    for round in 0..12 {
        let Some((mut core, other)) = with_a_sender() else { return };
        let buffer = &mut buffers(&mut core)[round % 2];
        core.recv(Rank(1), Tag(0), buffer).unwrap();
        let killer = std::thread::spawn(move || {
            std::thread::sleep(Duration::from_micros(
                fastrand::Rng::with_seed(round as u64).u64(..20_000),
            ));
            drop(other);
        });
        let error = loop {
            buffer.chunks_mut(4096).for_each(|page| page[0] = 0);
            match core.recv(Rank(1), Tag(0), buffer) {
                Ok(_) => assert!(is_all(buffer, 1)),
                Err(error) => break error,
            }
        };
        assert!(matches!(error, Error::PeerLost { .. }), "{error}");
        killer.join().unwrap();
    }
}

fn forks_and_spawns_leave_transfers_intact(fabric: &str, len: usize, rounds: u8) {
    let program = |core: &mut Core| {
        let mut buffers = vec![core.alloc(len)?, Buffer::zeroed(len)?];
        let other = Rank(core.rank().0 ^ 1);
        for round in 1..=rounds {
            let start = |core: &mut Core, (tag, mut buffer): (u64, Buffer)| match other.0 {
                0 => core.irecv(other, Tag(tag), buffer),
                _ => {
                    buffer.fill(round);
                    core.isend(other, Tag(tag), buffer)
                }
            };
            let requests: Vec<_> = (0..).zip(buffers).map(|both| start(core, both)).collect();
            let spare = core.alloc(50_000).map(|mut spare| (spare.fill(round), spare).1)?;
            (0..3).for_each(|_| _ = core.poll());
            // Now and then the progress thread has the engine.
            std::thread::sleep(Duration::from_millis(if round % 3 == 0 { 14 } else { 0 }));
            // SAFETY: the child only frees memory, which glibc allows after a fork, and exits.
            let child = unsafe { libc::fork() };
            if child == 0 {
                // SAFETY: it only starts a timer, which ends a child that hangs.
                unsafe { libc::alarm(20) };
                drop((requests, spare));
                // SAFETY: it ends the process, and runs nothing of the parent's.
                unsafe { libc::_exit(0) };
            }
            assert!(round % 4 > 0 || Command::new("true").status().unwrap().success());
            let ended = requests.into_iter().map(|request| Ok(core.wait(request).into_result()?.1));
            buffers = ended.collect::<Result<_, Error>>()?;
            let mut status = -1;
            // SAFETY: `status` is live.
            assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
            assert!(buffers.iter().chain([&spare]).all(|buffer| is_all(buffer, round)));
        }
        core.barrier()?;
        Ok::<_, Error>(
            core.counters().get(Counter::SingleCopies)
                + core.counters().get(Counter::RegistrationHits),
        )
    };
    let direct = spinwire::run(Config::default().cores(2).fabric(fabric), program).unwrap();
    assert!(direct.iter().sum::<u64>() >= rounds.into());
}

#[test]
fn forks_on_shm() {
    forks_and_spawns_leave_transfers_intact("shm", 4 << 20, 60);
}

#[test]
#[ignore = "needs verbs"]
fn forks_on_verbs() {
    forks_and_spawns_leave_transfers_intact("verbs", 200_000, 6);
}

/// Rank 0 gets a way to send one buffer again, which returns the core's pinned bytes.
fn in_pool(name: &str, test: impl Fn(&mut Core, &mut dyn FnMut(&mut Core) -> u64) + Sync) {
    let config = Config::default().cores(2).fabric("verbs").idle("sleep").registration_pool(name);
    let program = |core: &mut Core| {
        if core.rank() == Rank(1) {
            while let Ok((_, bytes)) = core.recv_alloc(Rank(0), Tag(0)) {
                assert!(is_all(&bytes, 1));
            }
            return Ok::<_, Error>(());
        }
        let mut buffer = Buffer::from(vec![1; 300_000]);
        test(core, &mut |core| {
            let send = core.isend(Rank(1), Tag(0), std::mem::take(&mut buffer));
            buffer = core.wait(send).into_result().unwrap().1;
            core.counters().get(Counter::PinnedBytes)
        });
        Ok(())
    };
    spinwire::run(config.registration_budget(500_000), program).unwrap();
}

#[test]
#[ignore = "needs verbs"]
fn on_verbs_a_process_in_need_evicts_the_idle_registration_of_another() {
    if let Ok(name) = std::env::var("OTHER") {
        return in_pool(&name, |core, send| {
            eprintln!("{}", send(core) > 0);
            // Its program does nothing meanwhile.
            let _ = std::io::stdin().read(&mut [0]);
            let counts = [Counter::RegistrationEvictions, Counter::PinnedBytes];
            eprintln!("{:?}", counts.map(|counter| core.counters().get(counter)));
        });
    }
    let name = fresh_name();
    let mut other = Other::start(&name);
    let mut said = BufReader::new(other.0.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(said.next().unwrap(), "true");
    in_pool(&name, |core, send| {
        assert_eq!((send(core), core.counters().get(Counter::RegistrationFailures)), (0, 1));
        // The other's progress thread answers when it next wakes.
        let start = std::time::Instant::now();
        while send(core) == 0 {
            assert!(start.elapsed().as_secs() < 30, "nothing was evicted");
        }
    });
    other.0.stdin = None;
    assert_eq!(said.next().unwrap(), "[1, 0]");
}

#[test]
fn a_process_is_watched_by_more_local_peers_than_one_descriptor_can_wake() {
    const LOCAL_PEERS: u32 = 260;
    let mut limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    limit.current = limit.maximum;
    rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();
    if let Ok(name) = std::env::var("OTHER") {
        let config = Config::default().root(format!("@{name}")).rank(1).size(2).pin(false);
        let wait = |core: &mut Core| core.recv(Rank(0), Tag(0), &mut []);
        spinwire::run(config.cores(LOCAL_PEERS).idle("sleep"), wait).unwrap();
        return;
    }
    let name = fresh_name();
    let _other = Other::start(&name);
    let mut core = open(&name, 0);
    for rank in (1..=LOCAL_PEERS).map(Rank) {
        core.ping(rank).unwrap();
    }
}
