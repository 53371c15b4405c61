//! Jobs that end under heavy loss, or all at once.

use std::process::Command;
use std::time::{Duration, Instant};

use spinwire::{Rank, Tag};

use crate::job::{Job, TIME_LIMIT, as_rank, say_ready};
use crate::traffic::{mix, pattern};

crate::on! { [udp, xdp, verbs]: short_jobs_end_with_every_message_whatever_is_lost }
crate::on! { [shm, udp, xdp, softroce]: killed_jobs_leave_nothing_and_another_job_never_notices }

fn short_jobs_end_with_every_message_whatever_is_lost(fabric: &str) {
    const AT_ONCE: u64 = 4;
    as_rank(|core, seed| {
        let seed: u64 = seed.parse().unwrap();
        for len in [8, 3000, 20_000].into_iter().take(1 + seed as usize % 3) {
            match core.rank() {
                Rank(0) => core.send(Rank(1), Tag(0), &pattern(seed, len))?,
                _ => assert!(*core.recv_alloc(Rank(0), Tag(0))?.1 == pattern(seed, len)),
            }
        }
        Ok(())
    });
    let start =
        |seed| Job::new(fabric, 2, seed).with("FAULTS", format!("loss=25%,seed={seed}")).start();
    for first in (0..crate::size(fabric, [2000, 16, 4])).step_by(AT_ONCE as usize) {
        let jobs: Vec<_> = (first..first + AT_ONCE).map(start).collect();
        jobs.into_iter().for_each(|job| _ = job.finish());
    }
}

fn leftovers(fabric: &str) -> Vec<String> {
    let line = match fabric {
        "xdp" => "{ ip -n a link; ip -n b link; } | grep xdp",
        "verbs" => "rdma resource show qp | grep 'type UD'",
        _ => ":",
    };
    let files = "ls -d /dev/shm/*spinwire* /dev/hugepages/*spinwire* /tmp/spinwire*";
    let found = Command::new("sh").args(["-c", &format!("{line}; {files}")]).output().unwrap();
    String::from_utf8_lossy(&found.stdout).lines().map(Into::into).collect()
}

fn killed_jobs_leave_nothing_and_another_job_never_notices(fabric: &str) {
    as_rank(|core, part| {
        let (job, end) = part.split_once(' ').unwrap();
        say_ready();
        mix(core, job.parse().unwrap(), || std::fs::exists(end).unwrap()).map(drop)
    });
    let (before, folder) = (leftovers(fabric), tempfile::tempdir().unwrap());
    let end = folder.path().join("end");
    let start = |job: u64| Job::new(fabric, 2, format!("{job} {}", end.display())).start();
    let (began, mut bystander) = (Instant::now(), start(0));
    bystander.await_ready();
    // About half die before they have joined.
    let (start_up, mut random) = (began.elapsed(), fastrand::Rng::with_seed(1));
    for job in 1..=crate::size(fabric, [100, 12, 3]) {
        let _job = start(job);
        std::thread::sleep(start_up.mul_f64(3.0 * random.f64()));
    }
    std::fs::write(&end, "").unwrap();
    bystander.finish();
    let began = Instant::now();
    while let Some(left) = leftovers(fabric).into_iter().find(|left| !before.contains(left)) {
        assert!(began.elapsed() < TIME_LIMIT, "this is left: {left}");
        std::thread::sleep(Duration::from_millis(50));
    }
}
