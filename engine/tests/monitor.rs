//! Watching cores. A monitor sees every core of its process, so these take turns.

use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError};

use spinwire::monitor::{Monitor, Snapshot, State, prometheus};
use spinwire::{Buffer, Config, Core, Counter, Op, Rank, Source, Tag, Tags};

fn alone() -> impl Drop {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner)
}

fn look() -> Vec<Snapshot> {
    Monitor::of_process(std::process::id()).unwrap().look()
}

#[test]
fn levels_are_worked_out_when_they_are_asked_for() {
    let (_alone, mut core) = (alone(), Core::open(Config::default()).unwrap());
    let receives = [1, 2].map(|tag| core.irecv_alloc(Source::Any, Tag(tag)));
    core.send(Rank(0), Tag(3), b"early").unwrap();
    assert_eq!(core.counters().get(Counter::OpenReceives), 0);
    core.update_levels();
    assert_eq!(
        [Counter::OpenReceives, Counter::WaitingMessages].map(|it| core.counters().get(it)),
        [2, 1]
    );

    let [first, _second] = receives;
    drop(first);
    let cores = look();
    assert_eq!((cores[0].state, cores[0].get("open_receives")), (State::Away, Some(1)));
    assert_eq!(cores[0].waits_for().unwrap(), "a message with tag 2 from any rank");
    assert!(cores[0].counters().map(|it| it.0).eq(core.counters().iter().map(|it| it.0.name())));
    let _kept = core.counters().clone();
    drop(core);
    assert!(look().is_empty());
}

#[test]
fn a_blocked_core_names_what_it_blocks_on_and_not_what_it_has_posted() {
    let _alone = alone();
    let waits = [
        "a message with tag 5 from rank 0",
        "rank 0 to receive a message with tag 6",
        "rank 0 in collective 1, allreduce(2 f32, Max)",
    ];
    for (idle, fabric) in [("yield", "shm"), ("sleep", "udp")] {
        spinwire::run(Config::default().cores(2).idle(idle).fabric(fabric), |core| {
            let (_posted, is_first) =
                (core.irecv(Source::Any, Tag(9), Buffer::default()), core.rank() == Rank(0));
            let seen = |wait: &str| {
                let is_it = |cores: &Vec<Snapshot>| cores[1].waits_for().as_deref() == Some(wait);
                assert!(
                    !is_first || std::iter::repeat_with(look).take(50).any(|it| is_it(&it)),
                    "{wait}"
                );
            };
            seen(waits[0]);
            if is_first {
                core.send(Rank(1), Tag(5), b"")?
            } else {
                _ = core.recv(Rank(0), Tag(5), &mut [])?
            }
            seen(waits[1]);
            if is_first {
                _ = core.recv_alloc(Rank(1), Tags::Any)?
            } else {
                core.send(Rank(0), Tag(6), &[0; 99_000])?
            }
            seen(waits[2]);
            core.allreduce(&mut [0_f32; 2], Op::Max)
        })
        .unwrap();
    }
}

#[test]
fn prometheus_gets_each_family_once_and_no_series_twice() {
    let (_alone, _cores) =
        (alone(), [(); 2].map(|()| Core::open(Config::default().pin(false)).unwrap()));
    let (text, pid) = (prometheus(&look()), std::process::id());
    let family = format!(
        "# TYPE spinwire_retransmits_total counter\nspinwire_retransmits_total{{pid=\"{pid}\",rank=\"0\"}} 0\n\
         spinwire_retransmits_total{{pid=\"{pid}\",rank=\"0\",job_index=\"1\"}} 0\n"
    );
    assert!(
        text.contains(&family) && text.contains("# TYPE spinwire_round_trip_seconds gauge\n"),
        "{text}"
    );
}

#[test]
fn a_core_is_not_taken_for_its_watchers_and_is_gone_once_it_is_killed() {
    if std::env::var_os("BE_WATCHED").is_some() {
        let _core = Core::open(Config::default().pin(false)).unwrap();
        _ = std::io::stdin().read_line(&mut String::new());
        return;
    }
    let (_alone, mut command) = (alone(), Command::new(std::env::current_exe().unwrap()));
    command
        .arg("once_it_is_killed")
        .env("BE_WATCHED", "1")
        .stdin(Stdio::piped())
        .stdout(Stdio::null());
    let mut child = command.spawn().unwrap();
    let find = || Monitor::of_process(child.id()).ok().filter(|monitor| monitor.look().len() == 1);
    let monitor = std::iter::repeat_with(find).take(1_000_000).flatten().next().unwrap();
    assert!(look().is_empty());
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(monitor.look().is_empty());
}

#[test]
fn a_monitor_keeps_its_cores_when_another_in_the_process_is_dropped() {
    let _alone = alone();
    // The first monitor's descriptor gets a lower number than the core's.
    let gaps = [(); 8].map(|()| std::fs::File::open("/dev/null").unwrap());
    let _core = Core::open(Config::default()).unwrap();
    drop(gaps);
    let [first, second] = [(); 2].map(|()| Monitor::of_process(std::process::id()).unwrap());
    drop(first);
    assert_eq!(second.look().len(), 1);
}
