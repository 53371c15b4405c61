//! Under a filter that refuses one system call, a program works, or is told the call and the remedy.
//!
//! Each test starts this program again, for each call and each way to refuse it.

#![allow(unsafe_code)]

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use spinwire::datagram::{Endpoint, Options};
use spinwire::rpc::{Bytes, Call, Listener, Procedure};
use spinwire::{Buffer, Config, Core, Op, Rank, Result, Tag};

/// A system call, perhaps only with this first argument.
#[derive(Clone, Copy)]
struct Refused {
    name: &'static str,
    number: libc::c_long,
    argument: Option<i32>,
}

macro_rules! calls {
    ($($number:ident $(($family:ident))?)+) => {
        &[$(Refused {
            name: concat!(stringify!($number) $(, "(", stringify!($family), ")")?).split_at(4).1,
            number: libc::$number,
            argument: [$(Some(libc::$family),)? None][0],
        }),+]
    };
}

/// Every scene works without any one of these.
const OPTIONAL: &[Refused] = calls! {
    SYS_membarrier SYS_process_vm_readv SYS_process_vm_writev SYS_pidfd_open SYS_sched_getaffinity
    SYS_sched_setaffinity SYS_sched_yield SYS_mbind SYS_get_mempolicy SYS_set_mempolicy SYS_madvise
    SYS_fallocate SYS_getrandom SYS_getrusage SYS_prctl SYS_capget SYS_setpriority SYS_getpriority
    SYS_statx SYS_shutdown SYS_sched_setattr SYS_sched_getattr
};

/// Some scene may need these.
const NEEDED: &[Refused] = calls! {
    SYS_memfd_create SYS_ftruncate SYS_fcntl SYS_ioctl SYS_eventfd2 SYS_epoll_create1 SYS_epoll_ctl
    SYS_epoll_pwait SYS_timerfd_create SYS_timerfd_settime SYS_ppoll SYS_clock_nanosleep SYS_clone
    SYS_clone3 SYS_uname SYS_sysinfo SYS_prlimit64 SYS_socket SYS_socket(AF_UNIX) SYS_socket(AF_INET)
    SYS_socket(AF_INET6) SYS_socket(AF_NETLINK) SYS_bind SYS_listen SYS_accept4 SYS_connect
    SYS_getsockname SYS_getpeername SYS_getsockopt SYS_setsockopt SYS_sendto SYS_recvfrom SYS_sendmsg
    SYS_recvmsg SYS_sendmmsg SYS_recvmmsg SYS_getpid SYS_gettid SYS_geteuid
};

const LONG: usize = 256 << 10;
/// Nothing should take so long. It turns a hang into an error that names no call.
const TIMEOUT: Duration = Duration::from_secs(20);

/// It holds for this thread, and for all that it starts.
fn refuse(call: Refused, error: i32) {
    let step = |code: u32, k: u32, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let load = |offset: usize| step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset as u32, 0);
    let allow_unless = |value, distance| step(libc::BPF_JMP | libc::BPF_JEQ, value, distance);
    let mut steps = [
        load(std::mem::offset_of!(libc::seccomp_data, nr)),
        allow_unless(call.number as u32, 3),
        load(std::mem::offset_of!(libc::seccomp_data, args)),
        allow_unless(call.argument.unwrap_or(0) as u32, call.argument.is_some().into()),
        step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | error as u32, 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the kernel copies the program, which is live and has the length that it gives.
    let status = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) };
    assert_eq!(status, 0);
}

/// What each process does. They meet at the address.
type Scene = fn(u32, &str) -> Result<()>;

fn act(part: &str, scene: Scene) -> ! {
    let [call, error, process, address] = part.split(' ').collect::<Vec<_>>()[..] else { panic!() };
    let call = OPTIONAL.iter().chain(NEEDED).find(|known| known.name == call).unwrap();
    refuse(*call, error.parse().unwrap());
    let outcome = scene(process.parse().unwrap(), address);
    std::process::exit(outcome.inspect_err(|error| eprintln!("{error}")).map_or(1, |()| 0))
}

fn start(part: String) -> Child {
    let mut command = Command::new("timeout");
    command.arg("30").arg(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
    command.env("PART", part).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
}

/// Returns what went wrong, if anything did. As under a launcher, the first failure ends the job.
fn judge(mut running: Vec<Child>, call: Refused, is_optional: bool) -> Option<String> {
    while !running.is_empty() {
        let Some(ended) = running.iter_mut().position(|it| it.try_wait().unwrap().is_some()) else {
            std::thread::sleep(Duration::from_millis(1));
            continue;
        };
        let ended = running.swap_remove(ended).wait_with_output().unwrap();
        let said = String::from_utf8_lossy(&ended.stderr);
        // The process that hears of the other's failure may be the first to exit.
        let is_second_hand = said.contains("left: it hung up") && !running.is_empty();
        if !ended.status.success() && !is_second_hand {
            for mut other in running {
                let pid = rustix::process::Pid::from_child(&other);
                rustix::process::kill_process(pid, rustix::process::Signal::TERM).unwrap();
                other.wait().unwrap();
            }
            let is_named = said.split("a sandbox refuses ").nth(1).is_some_and(|rest| {
                rest.starts_with(call.name) && rest.contains("in the seccomp profile")
            });
            return (is_optional || ended.status.code() != Some(1) || !is_named)
                .then(|| format!("{}: {said}", ended.status));
        }
    }
    None
}

fn refuse_each_call(processes: u32, address: fn() -> String, scene: Scene) {
    if let Ok(part) = std::env::var("PART") {
        act(&part, scene);
    }
    let mut faults = Vec::new();
    for (calls, is_optional) in [(OPTIONAL, true), (NEEDED, false)] {
        for (call, error) in calls.iter().flat_map(|&it| [(it, libc::EPERM), (it, libc::ENOSYS)]) {
            let address = address();
            let start = |process| start(format!("{} {error} {process} {address}", call.name));
            let fault = judge((0..processes).map(start).collect(), call, is_optional);
            faults.extend(fault.map(|fault| format!("{} with error {error}: {fault}", call.name)));
        }
    }
    assert!(faults.is_empty(), "{}", faults.concat());
}

fn local_name() -> String {
    format!("@spinwire-test-{}", fastrand::u128(..))
}

fn any_port() -> String {
    "127.0.0.1:0".into()
}

fn free_port() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

fn job(config: Config, process: u32, root: &str) -> Result<()> {
    let mut core = Core::open(config.rank(process).size(2).root(root).join_timeout(TIMEOUT))?;
    core.with_timeout(TIMEOUT, |core| {
        for mut buffer in [core.alloc(LONG)?, Buffer::zeroed(LONG)?] {
            buffer.fill(process as u8 + 1);
            let sent = core.isend(Rank(1 - process), Tag(0), buffer);
            let (_, received) = core.recv_alloc(Rank(1 - process), Tag(0))?;
            assert!(received[..] == [2 - process as u8; LONG]);
            core.wait(sent).into_result()?;
        }
        let mut sum = [process + 1];
        core.allreduce(&mut sum, Op::Sum).map(|()| assert_eq!(sum, [3]))
    })?;
    core.close()
}

#[test]
fn a_job_on_shared_memory() {
    refuse_each_call(2, local_name, |process, root| job(Config::default(), process, root));
}

#[test]
fn a_job_that_sleeps_on_udp() {
    refuse_each_call(2, free_port, |process, root| {
        job(Config::default().fabric("udp").idle("sleep").key("key"), process, root)
    });
}

#[test]
fn a_service_and_its_client() {
    const ECHO: Procedure = Procedure::new(1, 1, 0);
    refuse_each_call(1, any_port, |_, address| {
        let (listener, config) = (Listener::bind(address, "key")?, Config::default());
        let mut service = Core::open(config.clone())?;
        service.register(ECHO, |request: Bytes, call: Call| call.reply(&request))?;
        service.serve(&listener)?;
        let mut client = Core::open(config)?;
        let peer = client.with_timeout(TIMEOUT, |it| it.connect(listener.address(), "key"))?;
        let call = client.start_call(peer, ECHO, vec![7; LONG].into());
        while !call.has_ended(&client) {
            service.poll();
            client.poll();
        }
        call.wait(&mut client).into_result().map(|reply| assert!(reply[..] == [7; LONG]))
    });
}

#[test]
fn a_dropped_buffers_memory_is_used_again_without_fallocate() {
    let sandboxed = std::thread::spawn(|| {
        refuse(calls!(SYS_fallocate)[0], libc::EPERM);
        let mut core = Core::open(Config::default().pin(false)).unwrap();
        let mut first = core.alloc(LONG).unwrap();
        first.fill(1);
        let address = first.as_ptr();
        drop(first);
        let second = core.alloc(LONG).unwrap();
        assert!(second.as_ptr() == address && second[..] == [0; LONG]);
    });
    sandboxed.join().unwrap();
}

#[test]
fn raw_endpoints() {
    refuse_each_call(1, any_port, |_, address| {
        let options = Options::default().bind(address.parse().unwrap());
        let open = || Endpoint::open(&Config::default().fabric("udp"), options.clone());
        let (mut sender, mut receiver) = (open()?, open()?);
        let (destination, inbox) = (sender.insert(receiver.address())?, receiver.alloc(1500)?);
        receiver.receive(inbox, 7).unwrap();
        sender.inject(destination, b"hello", 0).unwrap();
        let got = std::iter::repeat_with(|| receiver.poll()).flatten().next().unwrap();
        assert_eq!(&got.buffers[0][..got.len], b"hello");
        Ok(())
    });
}
