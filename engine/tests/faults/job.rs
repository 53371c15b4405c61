//! A job whose ranks are this test again, each in a process of its own.

use std::io::{BufRead, BufReader, Read, Seek};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use spinwire::{Config, Core, Result};

/// Whatever takes longer hangs.
pub const TIME_LIMIT: Duration = Duration::from_secs(90);

/// In a rank's process, runs `program` with the job's `PART` and exits. In the test's, does nothing.
pub fn as_rank(program: impl FnOnce(&mut Core, &str) -> Result<()>) {
    let Ok(part) = std::env::var("PART") else { return };
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let mut core = Core::open(Config::from_env().unwrap().pin(false)).unwrap();
    program(&mut core, &part).unwrap();
    core.close().unwrap();
    std::process::exit(0);
}

/// Tells the test that this rank has got to where it should be.
pub fn say_ready() {
    println!("\nready");
}

/// Logs a line in one write, so that those of several ranks do not mingle.
pub fn report(line: &str) {
    std::io::Write::write_all(&mut std::io::stderr(), format!("{line}\n").as_bytes()).unwrap();
}

/// Short, but well above the pauses of a loaded or emulated machine.
pub fn short_timeout(fabric: &str) -> Duration {
    Duration::from_secs(if fabric == "verbs" { 2 } else { 1 })
}

/// In KiB.
pub fn resident() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

/// Its processes are killed when it is dropped.
pub struct Job {
    fabric: String,
    test: String,
    size: usize,
    environment: Vec<(String, String)>,
    ranks: Vec<Child>,
    ready: (Sender<()>, Receiver<()>),
    log: std::fs::File,
}

impl Job {
    pub fn new(fabric: &str, size: usize, part: impl ToString) -> Job {
        static PORT: AtomicU16 = AtomicU16::new(7000);
        let root = match fabric {
            "xdp" => format!("10.1.0.1:{}", PORT.fetch_add(1, Relaxed)),
            _ => format!("@spinwire-test-{}", fastrand::u128(..)),
        };
        let job = Job {
            fabric: fabric.into(),
            test: std::thread::current().name().unwrap().into(),
            size,
            environment: vec![("PART".into(), part.to_string())],
            ranks: Vec::new(),
            ready: channel(),
            log: tempfile::tempfile().unwrap(),
        };
        job.with("FABRIC", fabric).with("SIZE", size).with("ROOT", root).with("KEY", "test")
    }

    pub fn with(mut self, setting: &str, value: impl ToString) -> Job {
        self.environment.push((format!("SPINWIRE_{setting}"), value.to_string()));
        self
    }

    pub fn with_short_timeout(self) -> Job {
        let timeout = short_timeout(&self.fabric);
        self.with("PEER_TIMEOUT", format!("{timeout:?}"))
    }

    /// Starts the next rank, after a line of shell. On XDP, rank 0 has a host to itself.
    pub fn start_one(&mut self, before: &str) {
        let rank = self.ranks.len();
        let mut words = Vec::new();
        if self.fabric == "xdp" {
            words.extend(["ip", "netns", "exec", if rank == 0 { "a" } else { "b" }]);
        }
        let (script, program) =
            (format!("{before}; exec \"$@\""), std::env::current_exe().unwrap());
        if !before.is_empty() {
            words.extend(["sh", "-c", &script, "-"]);
        }
        words.extend([program.to_str().unwrap(), "--exact", &self.test]);
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).args(["--include-ignored", "--nocapture"]);
        command.envs(self.environment.clone()).env("SPINWIRE_RANK", rank.to_string());
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(self.log.try_clone().unwrap());
        let mut child = command.spawn().unwrap();
        let (lines, ready) = (BufReader::new(child.stdout.take().unwrap()), self.ready.0.clone());
        std::thread::spawn(move || {
            let said = lines.lines().map_while(Result::ok).filter(|line| line == "ready");
            said.for_each(|_| _ = ready.send(()));
        });
        self.ranks.push(child);
    }

    pub fn start(mut self) -> Job {
        (self.ranks.len()..self.size).for_each(|_| self.start_one(""));
        self
    }

    /// Until every rank has said so.
    #[track_caller]
    pub fn await_ready(&mut self) {
        for _ in 0..self.size {
            assert!(self.ready.1.recv_timeout(TIME_LIMIT).is_ok(), "not ready: {}", self.log());
        }
    }

    pub fn signal(&self, rank: usize, signal: Signal) {
        kill_process(Pid::from_child(&self.ranks[rank]), signal).unwrap();
    }

    /// Waits for the first `ranks` to succeed, and returns what the job has logged.
    #[track_caller]
    pub fn finish_within(mut self, ranks: usize, limit: Duration) -> String {
        let start = Instant::now();
        for rank in 0..ranks {
            while self.ranks[rank].try_wait().unwrap().is_none() {
                assert!(start.elapsed() < limit, "rank {rank} hangs: {}", self.log());
                std::thread::sleep(Duration::from_millis(5));
            }
            let status = self.ranks[rank].wait().unwrap();
            assert!(status.success(), "rank {rank}, {status}: {}", self.log());
        }
        self.log()
    }

    #[track_caller]
    pub fn finish(self) -> String {
        let ranks = self.size;
        self.finish_within(ranks, TIME_LIMIT)
    }

    fn log(&mut self) -> String {
        let mut text = String::new();
        self.log.rewind().and_then(|()| self.log.read_to_string(&mut text)).unwrap();
        text
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.ranks.iter_mut().for_each(|rank| _ = rank.kill());
        self.ranks.iter_mut().for_each(|rank| _ = rank.wait());
    }
}
