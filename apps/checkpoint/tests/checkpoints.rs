//! The server and its clients as a user runs them.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

fn command(fabric: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_spinwire-checkpoint"));
    command.args(arguments).env_clear().stdout(Stdio::piped()).stderr(Stdio::piped());
    command.envs([
        ("SPINWIRE_KEY", "k"),
        ("SPINWIRE_FABRIC", fabric),
        ("SPINWIRE_CALL_MEMORY", "64K"),
    ]);
    command
}

struct Server {
    child: Child,
    stdout: BufReader<ChildStdout>,
    address: String,
}

impl Server {
    fn start(fabric: &str, address: &str) -> Server {
        let arguments = ["serve", address, "--cores", "2", "--capacity", "100 MiB"];
        let mut child = command(fabric, &arguments).spawn().unwrap();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        let mut server = Server { child, stdout, address: String::new() };
        server.address = server.words()[2].clone();
        server
    }

    fn words(&mut self) -> Vec<String> {
        let mut line = String::new();
        self.stdout.read_line(&mut line).unwrap();
        line.split(' ').map(String::from).collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn client(fabric: &str, verb: &str, address: &str, files: &[PathBuf]) -> Child {
    command(fabric, &[verb, address]).args(files).spawn().unwrap()
}

/// What it has said, if it has failed.
fn outcome(child: Child) -> Result<(), String> {
    let output = child.wait_with_output().unwrap();
    output.status.success().then_some(()).ok_or(String::from_utf8_lossy(&output.stderr).into())
}

fn file(folder: &Path, len: usize) -> PathBuf {
    let (path, mut bytes) = (folder.join(format!("{len} bytes")), vec![0; len]);
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    std::fs::write(&path, bytes).map(|()| path).unwrap()
}

fn checkpoints_of_any_size_come_back_and_a_restart_is_waited_for(fabric: &str) {
    let [saved, restored] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let files = [0, 1, 8192, 8193, 300_000, 20 << 20].map(|len| file(saved.path(), len));
    let copies = files.clone().map(|file| restored.path().join(file.file_name().unwrap()));
    let address = Server::start(fabric, "127.0.0.1:0").address.clone();
    let saving = client(fabric, "save", &address, &files);
    let mut server = Server::start(fabric, &address);
    outcome(saving).unwrap();
    outcome(client(fabric, "restore", &address, &copies)).unwrap();
    for (file, copy) in files.iter().zip(&copies) {
        assert!(std::fs::read(file).unwrap() == std::fs::read(copy).unwrap(), "{copy:?}");
    }

    let too_long = [file(saved.path(), 51 << 20)];
    assert!(
        outcome(client(fabric, "save", &address, &too_long))
            .unwrap_err()
            .contains("see its --capacity")
    );
    assert!(
        outcome(client(fabric, "restore", &address, &too_long))
            .unwrap_err()
            .contains("no checkpoint of that name")
    );
    assert_eq!(too_long[0].metadata().unwrap().len(), 51 << 20);
    let twice = [files[1].clone(), copies[1].clone()];
    assert!(
        outcome(client(fabric, "save", &address, &twice)).unwrap_err().contains("the same name")
    );
    let stranger =
        command(fabric, &["save", &address]).env("SPINWIRE_KEY", "x").arg(&files[1]).spawn();
    assert!(outcome(stranger.unwrap()).unwrap_err().contains("it has another key"));

    kill_process(Pid::from_child(&server.child), Signal::TERM).unwrap();
    let counts = [server.words(), server.words()].map(|words| words[2].parse::<usize>().unwrap());
    assert!(counts[0] + counts[1] == files.len() && !counts.contains(&0), "{counts:?}");
    assert!(server.child.wait().unwrap().success());
}

#[test]
fn on_shm() {
    checkpoints_of_any_size_come_back_and_a_restart_is_waited_for("shm");
}

#[test]
fn on_udp() {
    checkpoints_of_any_size_come_back_and_a_restart_is_waited_for("udp");
}
