//! Separate programs on one host: the CPUs that they claim, and how `auto` idles among them.
//!
//! Each test starts this program again in namespaces of its own, where no other test's claims show.
//! That process starts it once more for each other program.

#![allow(unsafe_code)]

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};
use spinwire::rpc::{Bytes, Call, Listener, Procedure};
use spinwire::{Config, Core, Counter, Error, Rank, Source, Tag};

/// Runs the calling test again, in `role`.
fn this_test(wrapper: &str, role: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-ec", &format!("{wrapper} \"$@\""), "sh"]).arg(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap(), "--ignored", "--nocapture"]);
    command.env("ROLE", role).stdout(Stdio::null());
    command
}

/// Runs `test` with two CPUs that nobody has claimed, and `other` in each [`Program`].
fn isolated(test: impl FnOnce([u32; 2]), other: impl FnOnce(&str)) {
    match std::env::var("ROLE").as_deref() {
        Ok("test") => {
            let mask = sched_getaffinity(None).unwrap();
            let mut cpus = (0..).filter(|&cpu| mask.is_set(cpu as usize));
            let cpus = [(); 2].map(|()| cpus.next().unwrap());
            confine(&cpus);
            test(cpus);
        }
        Ok(role) => other(role),
        Err(_) => {
            let wrapper = "exec timeout -s KILL 120 unshare --map-root-user --net --mount";
            assert!(this_test(wrapper, "test").status().unwrap().success());
        }
    }
}

fn confine(cpus: &[u32]) {
    let mut mask = CpuSet::new();
    cpus.iter().for_each(|&cpu| mask.set(cpu as usize));
    sched_setaffinity(None, &mask).unwrap();
}

/// It is killed when dropped.
struct Program {
    child: Child,
    input: ChildStdin,
}

impl Program {
    fn start(wrapper: &str, role: &str) -> Program {
        let mut command = this_test(&format!("exec {wrapper}"), role);
        let mut child = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        Program { input: child.stdin.take().unwrap(), child }
    }

    fn go(&mut self) {
        self.input.write_all(b"\n").unwrap();
    }

    fn line(&mut self) -> String {
        let output = BufReader::with_capacity(1, self.child.stderr.as_mut().unwrap());
        output.lines().next().unwrap().unwrap()
    }

    /// Has it open a core, in place of any earlier one.
    fn open(&mut self) -> Option<u32> {
        self.go();
        self.cpu()
    }

    fn cpu(&mut self) -> Option<u32> {
        Some(self.line()).filter(|line| line != "-").map(|line| line.parse().unwrap())
    }

    fn kill(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        self.kill();
    }
}

/// For each line of input, opens a core and says its CPU. A role that is a number is a rank of two.
fn open_cores(role: &str) {
    let mut core = None;
    for _ in std::io::stdin().lines() {
        drop(core.take());
        let config = match role.parse() {
            Ok(rank) => Config::default().root("@job").size(2).rank(rank),
            Err(_) => Config::default(),
        };
        let cpu = core.insert(Core::open(config).unwrap()).cpu();
        // SAFETY: the child only sleeps, and ends without running anything of its parent's.
        if role == "forking" && unsafe { libc::fork() } == 0 {
            std::thread::sleep(Duration::from_secs(30));
            // SAFETY: as above.
            unsafe { libc::_exit(0) };
        }
        eprintln!("{}", cpu.map_or("-".into(), |cpu| cpu.to_string()));
    }
}

fn next_cpu() -> Option<u32> {
    Core::open(Config::default()).unwrap().cpu()
}

#[test]
#[ignore = "needs namespaces, two CPUs"]
fn cores_get_their_own_cpus_inside_the_mask_and_give_them_back() {
    let test = |cpus: [u32; 2]| {
        let mask = || sched_getaffinity(None).unwrap();
        let before = mask();
        let pinned = spinwire::run(Config::default().cores(2), |core| {
            let cpu = core.cpu().unwrap();
            assert!(mask().is_set(cpu as usize) && mask().count() == 1);
            Ok::<_, Error>(cpu)
        });
        assert_eq!(pinned.unwrap(), cpus);
        let core = Core::open(Config::default()).unwrap();
        assert_eq!(mask().count(), 1);
        drop(core);
        assert!(mask() == before);
    };
    isolated(test, |_| {});
}

#[test]
#[ignore = "needs namespaces, two CPUs"]
fn programs_take_different_cpus_until_none_is_left_also_across_containers() {
    let test = |cpus: [u32; 2]| {
        for wrapper in ["", "unshare --net", "unshare --user"] {
            let mut programs = [Program::start(wrapper, "alone"), Program::start("", "alone")];
            assert_eq!(programs.each_mut().map(Program::open), cpus.map(Some), "{wrapper}");
            assert_eq!(next_cpu(), None);
        }
    };
    isolated(test, open_cores);
}

#[test]
#[ignore = "needs namespaces, two CPUs"]
fn a_claim_ends_with_its_core_or_its_process_although_a_forked_child_lives_on() {
    let test = |cpus: [u32; 2]| {
        let first = spinwire::join(Config::default()).unwrap();
        assert_eq!(next_cpu(), Some(cpus[1]));
        let mut program = Program::start("", "forking");
        assert_eq!(program.open(), Some(cpus[1]));
        assert_eq!(next_cpu(), None);
        program.kill();
        assert_eq!(next_cpu(), Some(cpus[1]));
        drop(first);
        assert_eq!(Program::start("", "alone").open(), Some(cpus[0]));
    };
    isolated(test, open_cores);
}

#[test]
#[ignore = "needs namespaces, two CPUs"]
fn programs_that_start_at_once_never_take_the_same_cpu() {
    let test = |cpus: [u32; 2]| {
        for _ in 0..20 {
            let mut programs = [(); 3].map(|()| Program::start("", "alone"));
            programs.iter_mut().for_each(Program::go);
            let mut taken = programs.each_mut().map(Program::cpu);
            taken.sort();
            assert_eq!(taken, [None, Some(cpus[0]), Some(cpus[1])]);
        }
    };
    isolated(test, open_cores);
}

#[test]
#[ignore = "needs namespaces, two CPUs"]
fn a_jobs_processes_agree_on_who_gets_the_last_cpu() {
    let test = |cpus: [u32; 2]| {
        let _first = spinwire::join(Config::default()).unwrap();
        let mut job = ["0", "1"].map(|rank| Program::start("", rank));
        job.iter_mut().for_each(Program::go);
        assert_eq!(job.each_mut().map(Program::cpu), [Some(cpus[1]), None]);
    };
    isolated(test, open_cores);
}

#[test]
#[ignore = "needs namespaces, two CPUs"]
fn a_core_whose_cpu_is_claimed_while_its_job_forms_takes_another() {
    let test = |cpus: [u32; 2]| {
        let mut rival = None;
        let seats = spinwire::join_by(Config::default(), 0, 1, |own, all| {
            rival.get_or_insert_with(|| spinwire::join(Config::default()).unwrap());
            all.copy_from_slice(own);
            Ok(())
        });
        assert_eq!(seats.unwrap().remove(0).open().unwrap().cpu(), Some(cpus[1]));
    };
    isolated(test, open_cores);
}

#[test]
#[ignore = "needs namespaces, two CPUs"]
fn a_program_with_one_cpu_keeps_it_and_its_claim_outlasts_the_first() {
    let test = |cpus: [u32; 2]| {
        let first = spinwire::join(Config::default()).unwrap();
        let mut confined = Program::start(&format!("taskset -c {}", cpus[0]), "alone");
        assert_eq!(confined.open(), Some(cpus[0]));
        drop(first);
        assert_eq!(next_cpu(), Some(cpus[1]));
    };
    isolated(test, open_cores);
}

/// A round trip in which either end spun until its first offer would take twice this.
#[test]
#[ignore = "needs namespaces, two CPUs"]
fn a_service_and_a_client_on_one_cpu_stop_spinning() {
    const NO_SPIN: Duration = Duration::from_micros(100);
    const ECHO: Procedure = Procedure::new(1, 1, 0);
    let test = |cpus: [u32; 2]| {
        confine(&cpus[..1]);
        let mut service = Program::start("", "service");
        let mut core = Core::open(Config::default()).unwrap();
        let peer = core.connect(&service.line(), "").unwrap();
        let used = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
        let (mut calls_without_spin, end) = (0, Instant::now() + Duration::from_secs(60));
        while calls_without_spin < 1000 {
            let before = used();
            core.call(peer, ECHO, &[], &mut Vec::new()).unwrap();
            calls_without_spin = if used() - before < NO_SPIN { calls_without_spin + 1 } else { 0 };
            assert!(Instant::now() < end);
        }
    };
    isolated(test, |_| {
        let listener = Listener::bind("@service", "").unwrap();
        let mut core = Core::open(Config::default()).unwrap();
        core.register(ECHO, |request: Bytes, call: Call| call.reply(&request)).unwrap();
        core.serve(&listener).unwrap();
        eprintln!("{}", listener.address());
        while core.idle().is_ok() {}
    });
}

/// The quota is a file of the test's, over the kernel's.
#[test]
#[ignore = "needs namespaces, two CPUs"]
fn under_a_quota_waits_sleep_and_are_woken_and_idle_still_returns_by_itself() {
    let sleeps = |quota: &str, idle: &str| {
        let script =
            format!("mount -t tmpfs none /sys/fs/cgroup; echo {quota} >/sys/fs/cgroup/cpu.max");
        assert!(Command::new("sh").args(["-ec", &script]).status().unwrap().success());
        let sleeps = spinwire::run(Config::default().cores(2).idle(idle), |core| {
            assert!(core.descriptor().is_err());
            if core.rank() == Rank(0) {
                core.recv(Source::Any, Tag(0), &mut [])?;
            } else {
                let end = Instant::now() + Duration::from_millis(200);
                while Instant::now() < end {
                    core.idle()?;
                }
                core.send(Rank(0), Tag(0), &[])?;
            }
            let has_slept = core.counters().get(Counter::Sleeps) > 0;
            core.barrier().map(|()| has_slept)
        });
        Result::<_, Error>::unwrap(sleeps)
    };
    let test = |_| {
        assert_eq!(sleeps("150000 100000", "auto"), [true; 2]);
        assert_eq!(sleeps("200000 100000", "auto"), [false; 2]);
        assert_eq!(sleeps("150000 100000", "spin"), [false; 2]);
    };
    isolated(test, |_| {});
}
