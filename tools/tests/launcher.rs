//! `spinwire run`.

#[path = "support/roles.rs"]
mod roles;
mod support;

use std::io::{BufRead, PipeReader, PipeWriter, Read, Write};
use std::process::Command;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use support::{SPINWIRE, alone, finish, run, shell, start};

fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

fn signal(pid: &str, signal: Signal) {
    kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), signal).unwrap();
}

fn assert_ends(pid: &str) {
    let is_alive = || {
        std::fs::read_to_string(format!("/proc/{pid}/stat"))
            .is_ok_and(|stat| !stat.contains(") Z "))
    };
    let ended = (0..3000).any(|_| {
        std::thread::sleep(Duration::from_millis(10));
        !is_alive()
    });
    assert!(ended, "process {pid} is still there");
}

#[test]
fn each_process_gets_its_place_and_its_arguments_as_they_are() {
    let script = r#"echo "$SPINWIRE_RANK/$SPINWIRE_SIZE/$SPINWIRE_CORES $1 $(cat)"; echo err >&2"#;
    let ended = run(&format!("echo in | $S run -n 2 --cores 3 -- sh -c '{script}' sh '-n $x *'"));
    assert_eq!(sorted(&ended.stdout), ["0/2/3 -n $x * in", "1/2/3 -n $x * "]);
    assert_eq!((ended.status, ended.stderr.as_str()), (Some(0), "err\nerr\n"));
}

#[test]
fn lines_written_in_pieces_are_not_mixed() {
    let script =
        "for i in $(seq 500); do printf a$SPINWIRE_RANK; printf b; echo $SPINWIRE_RANK; done";
    let ended = run(&format!("$S run -n 4 -- sh -c '{script}'"));
    let mut lines = sorted(&ended.stdout);
    assert_eq!(lines.len(), 2000);
    lines.dedup();
    assert_eq!(lines, ["a0b0", "a1b1", "a2b2", "a3b3"]);
}

#[test]
fn a_last_line_without_an_end_is_passed_on() {
    assert_eq!(run("$S run -n 1 -- printf abc").stdout, "abc");
}

#[test]
fn a_failed_rank_is_named_and_the_rest_are_ended_with_their_children() {
    let _alone = alone();
    let script = r#"if [ $SPINWIRE_RANK = 1 ]; then echo one $$; exec sleep 200; fi
        trap "" TERM; sleep 200 & echo child $!; wait"#;
    let (launcher, _stdout, mut lines) = start(&format!("$S run -n 2 -- sh -c '{script}'"), 2);
    lines.sort();
    let (child, one) = (&lines[0]["child ".len()..], &lines[1]["one ".len()..]);
    signal(one, Signal::KILL);
    let ended = finish(launcher);
    let expected = format!(
        "spinwire: rank 1 (pid {one}) was killed by signal 9 (SIGKILL)\nspinwire: ending the other processes\n"
    );
    assert_eq!((ended.status, ended.stderr), (Some(1), expected));
    assert_ends(child);
}

#[test]
fn with_keep_going_the_rest_finish_and_the_status_still_shows_the_failure() {
    let script = "[ $SPINWIRE_RANK = 1 ] && exit 3; sleep 0.3; echo done";
    let ended = run(&format!("$S run -n 2 --cores 2 --keep-going -- sh -c '{script}'"));
    assert_eq!((ended.status, ended.stdout.as_str()), (Some(1), "done\n"));
    assert!(
        ended.stderr.starts_with("spinwire: process 1 (ranks 2 to 3, pid "),
        "{}",
        ended.stderr
    );
    assert!(ended.stderr.ends_with("exited with status 3\n"), "{}", ended.stderr);
}

#[test]
fn signals_reach_every_process() {
    let _alone = alone();
    let script = r#"trap "echo usr1" USR1; trap "echo term; exit" TERM; echo $PPID
        while :; do read -rt 0.05 <> <(:); done; true"#;
    let (launcher, mut stdout, pids) = start(&format!("$S run -n 2 -- bash -c '{script}'"), 2);
    signal(&pids[0], Signal::USR1);
    assert!((&mut stdout).lines().take(2).all(|line| line.unwrap() == "usr1"));
    signal(&pids[0], Signal::TERM);
    let mut rest = String::new();
    stdout.read_to_string(&mut rest).unwrap();
    assert_eq!(rest, "term\nterm\n");
    finish(launcher);
}

#[test]
fn a_killed_launcher_takes_the_job_and_its_children_with_it() {
    let _alone = alone();
    let (launcher, _stdout, lines) =
        start("$S run -n 1 -- sh -c 'echo $PPID; echo $$; sleep 200 & echo $!; wait'", 3);
    signal(&lines[0], Signal::KILL);
    assert_ends(&lines[1]);
    assert_ends(&lines[2]);
    finish(launcher);
}

#[test]
fn a_reader_that_stops_ends_the_job() {
    assert_eq!(run("$S run -n 2 -- yes | head -n 1").stdout, "y\n");
}

#[test]
fn a_wrong_call_has_status_2_and_names_the_cause() {
    for (line, cause) in [
        ("$S run -n 2 -- /no/such/program", "cannot start \"/no/such/program\""),
        ("$S run -n 0 -- true", "invalid value '0'"),
        ("$S run -n 2", "<PROGRAM>"),
        ("SPINWIRE_LOG=loud $S run -n 1 -- true", "SPINWIRE_LOG: \"loud\" is not a level"),
    ] {
        let ended = run(line);
        assert!(
            ended.status == Some(2) && ended.stderr.contains(cause),
            "{line}: {}",
            ended.stderr
        );
    }
}

#[test]
fn a_rank_learns_that_its_local_peer_was_killed() {
    let _alone = alone();
    let script =
        "[ $SPINWIRE_RANK = 1 ] && echo $$; exec $S bench latency --size 8 --duration 200s";
    let (launcher, _stdout, pid) =
        start(&format!("$S run -n 2 --keep-going -- sh -c '{script}'"), 1);
    // Its own doorbell and ring, and then its local peer's.
    let mappings = || std::fs::read_to_string(format!("/proc/{}/maps", pid[0])).unwrap();
    while mappings().matches("memfd:spinwire").count() < 4 {
        std::thread::sleep(Duration::from_millis(10));
    }
    signal(&pid[0], Signal::KILL);
    let stderr = finish(launcher).stderr;
    assert!(
        stderr.contains("spinwire: rank 1 on ") && stderr.contains("is lost: its process ended"),
        "{stderr}"
    );
}

#[test]
fn every_rank_of_a_collective_names_the_one_that_was_killed() {
    let _alone = alone();
    let script =
        "[ $SPINWIRE_RANK = 3 ] && echo $$; exec $S bench allreduce --size 8 --duration 200s";
    let (launcher, _stdout, pid) =
        start(&format!("$S run -n 6 --keep-going -- sh -c '{script}'"), 1);
    // Its bell, and three mappings each for the ranks on either side and for the root.
    let mappings = || std::fs::read_to_string(format!("/proc/{}/maps", pid[0])).unwrap();
    while mappings().matches("memfd:spinwire").count() < 10 {
        std::thread::sleep(Duration::from_millis(10));
    }
    // Every rank gets past the comparison of arguments, which is no collective.
    std::thread::sleep(Duration::from_millis(300));
    signal(&pid[0], Signal::KILL);
    let stderr = finish(launcher).stderr;
    assert_eq!(stderr.matches("the group is revoked: rank 3 on ").count(), 5, "{stderr}");
}

#[test]
fn one_of_several_tasks_that_cannot_meet_fails_unless_it_is_given_a_place() {
    let (task, bench) = ("FLUX_JOB_SIZE=2 FLUX_TASK_RANK=0", "$S bench jitter --duration 1ms");
    let ended = run(&format!("{task} {bench}"));
    let said = "FLUX_JOB_SIZE: shows that Flux started this process as one of several tasks";
    assert!(ended.status == Some(2) && ended.stderr.contains(said), "{}", ended.stderr);
    for place in ["SPINWIRE_RANK=0 SPINWIRE_SIZE=1", "$S run -n 2 --"] {
        let ended = run(&format!("{task} {place} {bench}"));
        assert_eq!(ended.status, Some(0), "{}", ended.stderr);
    }
}

/// A non-blocking pipe that is full of empty lines.
fn full_pipe() -> (PipeReader, PipeWriter) {
    let (reader, mut writer) = std::io::pipe().unwrap();
    rustix::io::ioctl_fionbio(&writer, true).unwrap();
    while writer.write(&[b'\n'; 4096]).is_ok() {}
    (reader, writer)
}

#[test]
fn a_non_blocking_pipe_for_both_streams_loses_and_mixes_no_line() {
    let (reader, writer) = full_pipe();
    let mut command = shell("$S run -n 2 -- sh -c 'seq 100000; seq 100000 >&2'");
    let mut launcher = command.stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
    drop(command);
    let mut counts = vec![0; 100_000];
    for number in std::io::read_to_string(reader).unwrap().split_whitespace() {
        counts[number.parse::<usize>().unwrap() - 1] += 1;
    }
    assert!(launcher.wait().unwrap().success() && counts.iter().all(|&count| count == 4));
}

#[test]
fn help_results_errors_and_the_log_wait_for_a_full_non_blocking_pipe() {
    for (arguments, status, expected) in [
        ("--help", 0, "The exit status is"),
        ("run", 2, "<PROGRAM>"),
        ("completions bash", 0, "complete -F"),
        ("ping node1", 2, "\"SPINWIRE_OWN\" is not a setting"),
    ] {
        let (reader, writer) = full_pipe();
        let mut command = Command::new(SPINWIRE);
        command.args(arguments.split(' ')).env("SPINWIRE_OWN", "1");
        let mut child = command.stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
        drop(command);
        // It has tried to write once it sleeps or has ended.
        let has_tried = |_| {
            std::thread::sleep(Duration::from_millis(10));
            let stat = std::fs::read_to_string(format!("/proc/{}/stat", child.id())).unwrap();
            stat.contains(") S ") || stat.contains(") Z ")
        };
        assert!((0..3000).any(has_tried));
        let text = std::io::read_to_string(reader).unwrap();
        assert!(text.contains(expected), "{arguments}: {}", text.trim());
        assert_eq!(child.wait().unwrap().code(), Some(status));
    }
}

#[test]
fn a_program_that_a_rank_starts_is_told_what_it_has_inherited_unless_it_has_a_place_of_its_own() {
    roles::play();
    let torch = "MASTER_ADDR=localhost MASTER_PORT=$((1 + $$ % 60000)) WORLD_SIZE=2 \
                 LOCAL_WORLD_SIZE=2 RANK";
    let srun = "SLURM_JOB_ID=$$ SLURM_STEP_NODELIST=n1 SLURM_STEP_NUM_NODES=1 \
                SLURM_STEP_NUM_TASKS=2 SLURM_PROCID";
    let pair = |variable: &str| format!("{variable}=0 $T & {variable}=1 $T; wait");
    let bench = "$S bench jitter --duration 1ms";
    let orphan =
        format!("sh -c \"(while kill -0 \\$\\$ 2>/dev/null; do sleep 0.01; done; {bench}) &\"");
    let nested = "$S run -n 3 -- $S bench barrier --iters 5";
    for (job, child, expected) in [
        ("$S run -n 2 -- $T", bench, "SPINWIRE_RANK: is inherited from a parent"),
        ("$S run -n 2 -- $T", &orphan, "SPINWIRE_RANK: is inherited from a parent"),
        (&pair(torch), bench, "WORLD_SIZE: is inherited from a parent"),
        (&pair(srun), bench, "SLURM_STEP_NODELIST: is inherited from a parent"),
        (&pair(srun), &format!("SPINWIRE_RANK=0 SPINWIRE_SIZE=1 {bench} && echo ran"), "\nran\n"),
        ("$S run -n 1 -- $T", &format!("{bench} && echo ran"), "\nran\n"),
        ("$S run -n 2 -- $T", nested, "3 ranks"),
    ] {
        let ended =
            run(&format!("{}export ROLE=parent CHILD='{child}'; {job}", roles::definition()));
        assert!(ended.stdout.contains(expected), "{job}: {}{}", ended.stdout, ended.stderr);
    }
}
