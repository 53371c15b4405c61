//! Version 1 of the process management interface: lines of `name=value` words over a socket.
//!
//! Each command is one write, and the next waits for its answer, since launchers read no more than
//! one at a time. Process 0's text goes by put, barrier and get. Launchers spread that along a
//! tree, while each use of the name service would go to the launcher's one process.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::retry_on_intr;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::root_info::KeyValueStore;
use crate::bootstrap::job::socket::wait;
use crate::config::MAX_RANKS;
use crate::config::RootAddress;

/// Leaves room for the rest of a put in a line of 1,024 bytes, the most that some launchers read.
const MAX_VALUE: usize = 640;
const MAX_LINE: u64 = 8192;

type Answer = HashMap<String, String>;

/// A Unix or a TCP socket. Other programs share its options and flags, so those are left alone.
struct Connection {
    socket: OwnedFd,
    deadline: Instant,
}

impl Read for Connection {
    fn read(&mut self, bytes: &mut [u8]) -> std::io::Result<usize> {
        loop {
            match recv(&self.socket, &mut *bytes, RecvFlags::DONTWAIT) {
                Err(rustix::io::Errno::AGAIN) if Instant::now() < self.deadline => {
                    wait([&self.socket], PollFlags::IN, self.deadline)?;
                }
                outcome => return Ok(outcome?.0),
            }
        }
    }
}

pub(super) struct Pmi {
    connection: BufReader<Connection>,
    place: (u32, u32),
    room: usize,
    store: String,
    timeout: Duration,
    deadline: Instant,
    /// A command has had no answer, so no other may follow.
    is_stuck: bool,
}

impl Pmi {
    pub fn open(socket: i32, place: (u32, u32), timeout: Duration) -> Result<Pmi, String> {
        let inherited = crate::sys::unix::inherited_socket(socket);
        let socket = inherited.map_err(|error| {
            format!("PMI_FD is {socket}, which is no open socket: {error}; has a parent closed it?")
        })?;
        Pmi::over(socket, place, timeout).map_err(|problem| {
            format!("{problem}; PMI_FD serves one program, so has another one used it?")
        })
    }

    /// Connects to the launcher's `HOST:PORT`, as the process that it knows by `id`.
    pub fn connect(address: &str, id: u32, timeout: Duration) -> Result<Pmi, String> {
        let launcher =
            RootAddress::read(address, 1).map_err(|problem| format!("PMI_PORT: {problem}"))?;
        let socket = launcher
            .connect(timeout)
            .map(|stream| stream.socket)
            .map_err(|error| format!("PMI_PORT is {launcher}, which cannot be reached: {error}"))?;
        Pmi::introduce(socket, id, timeout)
    }

    /// The answer to `initack` is followed by three lines, which set the size, the rank and a debug
    /// level.
    fn introduce(socket: OwnedFd, id: u32, timeout: Duration) -> Result<Pmi, String> {
        let mut pmi = Pmi::new(socket, (0, 1), timeout);
        pmi.required_field(&format!("initack pmiid={id}"), "cmd")?;
        let mut settings = Answer::new();
        for _ in 0..3 {
            settings.extend(pmi.exchange("initack", None)?.unwrap_or_default());
        }
        match ["rank", "size"].map(|name| settings.get(name)?.parse().ok()) {
            [Some(rank), Some(size @ ..=MAX_RANKS)] if rank < size => pmi.place = (rank, size),
            _ => return Err("its answer to PMI's initack has no valid rank and size".into()),
        }
        pmi.init()
    }

    fn over(socket: OwnedFd, place: (u32, u32), timeout: Duration) -> Result<Pmi, String> {
        Pmi::new(socket, place, timeout).init()
    }

    fn new(socket: OwnedFd, place: (u32, u32), timeout: Duration) -> Pmi {
        let deadline = Instant::now() + timeout;
        let connection = BufReader::new(Connection { socket, deadline });
        Pmi { connection, place, room: 0, store: String::new(), timeout, deadline, is_stuck: false }
    }

    fn init(mut self) -> Result<Pmi, String> {
        self.required_field("init pmi_version=1 pmi_subversion=1", "cmd")?;
        let longest: usize = self.required_field("get_maxes", "vallen_max")?.parse().unwrap_or(0);
        // The limit counts a closing NUL.
        self.room = longest.saturating_sub(1).min(MAX_VALUE);
        self.store = self.required_field("get_my_kvsname", "kvsname")?;
        Ok(self)
    }

    /// The answer, or `None` if it is a refusal.
    fn ask(&mut self, command: &str) -> Result<Option<Answer>, String> {
        let name = command.split(' ').next().unwrap_or_default();
        self.exchange(name, Some(&format!("cmd={command}\n")))
    }

    /// Sends the request, if there is one, and reads a line of the answer to the command `name`.
    fn exchange(&mut self, name: &str, request: Option<&str>) -> Result<Option<Answer>, String> {
        self.connection.get_mut().deadline =
            self.deadline.max(Instant::now() + Duration::from_secs(1));
        let mut line = String::new();
        self.is_stuck = true;
        let mut exchange = || {
            let socket = &self.connection.get_ref().socket;
            if let Some(request) = request {
                // A C program does not ignore SIGPIPE. So short a line is never sent in part.
                retry_on_intr(|| send(socket, request.as_bytes(), SendFlags::NOSIGNAL))?;
            }
            self.connection.by_ref().take(MAX_LINE).read_line(&mut line)
        };
        match exchange() {
            Ok(_) if line.ends_with('\n') => self.is_stuck = false,
            Ok(len) if len as u64 == MAX_LINE => {
                return Err(format!("its answer to PMI's {name} has no end"));
            }
            Ok(_) => return Err(format!("it hung up at PMI's {name}")),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                // If this hung up, Hydra would kill the process before it could report the cause.
                std::mem::forget(self.connection.get_ref().socket.try_clone());
                let timeout = self.timeout;
                return Err(match name {
                    "barrier_in" => {
                        format!("a process did not arrive within {timeout:?} at PMI's barrier")
                    }
                    _ => format!("PMI's {name} had no answer within {timeout:?}"),
                });
            }
            Err(error) => return Err(format!("PMI's {name} failed: {error}")),
        }
        let words = line.split_whitespace().filter_map(|word| word.split_once('='));
        let answer: Answer = words.map(|(name, value)| (name.into(), value.into())).collect();
        if !answer.contains_key("cmd") {
            self.is_stuck = true;
            return Err(format!("its answer to PMI's {name} is not in version 1 of PMI"));
        }
        let is = |name, good| answer.get(name).is_none_or(|value| value == good);
        Ok((is("rc", "0") && is("info", "ok")).then_some(answer))
    }

    /// One field of an answer that must not be a refusal.
    fn required_field(&mut self, command: &str, field: &str) -> Result<String, String> {
        let value = self.ask(command)?.and_then(|mut answer| answer.remove(field));
        value.ok_or_else(|| {
            format!("it refused PMI's {}", command.split(' ').next().unwrap_or_default())
        })
    }
}

impl KeyValueStore for Pmi {
    fn place(&self) -> (u32, u32) {
        self.place
    }

    fn room(&self) -> usize {
        self.room
    }

    fn share(&mut self, text: Option<&str>) -> Result<String, String> {
        let store = self.store.clone();
        if let Some(text) = text {
            self.required_field(&format!("put kvsname={store} key=spinwire value={text}"), "cmd")?;
        }
        self.required_field("barrier_in", "cmd")?;
        let answer = self.ask(&format!("get kvsname={store} key=spinwire"))?;
        let value = answer.and_then(|mut answer| answer.remove("value"));
        value.ok_or_else(|| "process 0 has posted no address; is it a spinwire program?".into())
    }
}

impl Drop for Pmi {
    /// A launcher takes an exit without this for a crash.
    fn drop(&mut self) {
        if !self.is_stuck {
            let _ = self.ask("finalize");
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn the_text_goes_by_put_barrier_and_get_one_command_at_a_time() {
        let (ours, mut launcher) = UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        let process = std::thread::spawn(|| {
            let mut pmi = Pmi::over(ours.into(), (0, 2), Duration::from_secs(60))?;
            Ok::<_, String>((pmi.room(), pmi.share(Some("text"))?))
        });
        for (command, answer) in [
            ("init pmi_version=1 pmi_subversion=1", "response_to_init rc=0"),
            ("get_maxes", "maxes kvsname_max=256 keylen_max=64 vallen_max=100"),
            ("get_my_kvsname", "my_kvsname kvsname=kvs"),
            ("put kvsname=kvs key=spinwire value=text", "put_result rc=0"),
            ("barrier_in", "barrier_out"),
            ("get kvsname=kvs key=spinwire", "get_result rc=0 value=text"),
            ("finalize", "finalize_ack"),
        ] {
            let mut heard = [0; 200];
            let len = launcher.read(&mut heard).unwrap();
            assert_eq!(String::from_utf8_lossy(&heard[..len]), format!("cmd={command}\n"));
            launcher.write_all(format!("cmd={answer}\n").as_bytes()).unwrap();
        }
        assert_eq!(process.join().unwrap(), Ok((99, "text".into())));
    }

    #[test]
    fn a_place_that_comes_through_the_port_is_checked() {
        let place = |size: &str, rank: &str| {
            let (ours, mut launcher) = UnixStream::pair().unwrap();
            let answers = format!(
                "cmd=initack\ncmd=set size={size}\ncmd=set rank={rank}\ncmd=set debug=0\n\
                 cmd=response_to_init rc=0\ncmd=maxes vallen_max=100\ncmd=my_kvsname kvsname=kvs\n"
            );
            launcher.write_all(answers.as_bytes()).unwrap();
            launcher.shutdown(std::net::Shutdown::Write).unwrap();
            Pmi::introduce(ours.into(), 7, Duration::ZERO).map(|pmi| pmi.place())
        };
        assert_eq!(place("3", "2"), Ok((2, 3)));
        for (size, rank) in [("3", "3"), ("0", "0"), ("3", "-1"), ("4000000000", "1"), ("", "")] {
            assert!(place(size, rank).unwrap_err().contains("no valid rank and size"));
        }
    }

    #[test]
    fn fuzz_a_launchers_answers() {
        let start =
            "cmd=response_to_init rc=0\ncmd=maxes vallen_max=100\ncmd=my_kvsname kvsname=kvs\n";
        let samples = [
            "cmd=barrier_out\ncmd=get_result rc=0 value=text\n",
            "cmd=barrier_out rc=0\ncmd=get_result rc=0 msg=success value=text\n",
        ];
        let read = |answers: &[u8]| {
            let (ours, mut launcher) = UnixStream::pair().unwrap();
            launcher.write_all(answers).unwrap();
            launcher.shutdown(std::net::Shutdown::Write).unwrap();
            Pmi::over(ours.into(), (1, 2), Duration::ZERO).and_then(|mut pmi| pmi.share(None))
        };
        let cut_short = read([start, samples[0].trim_end_matches("xt\n")].concat().as_bytes());
        assert_eq!(cut_short.unwrap_err(), "it hung up at PMI's get");
        let samples = samples.map(|rest| [start, rest].concat());
        crate::tests::fuzz::fuzz(&samples, 0.2, |answers| read(answers).is_ok());
    }
}
