//! Finding out which system calls a sandbox refuses, so that an error can name them.
//!
//! A filter answers before the kernel looks at the arguments. So a call is tried with arguments on
//! which it does nothing, and counts as refused if it fails in a way that those cannot explain.
//!
//! Calls that the library can do without are not here.

use std::io;

use libc::c_long;

use crate::error::{Error, Result};

/// What a call is needed for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    /// Anything. The kernel itself never fails most of these, so their callers expect no error.
    Process,
    /// A progress thread.
    Core,
    Sleep,
    /// A TCP or Unix stream, at a job's root or a service.
    Meeting,
    Shm,
    /// Shared memory with at least one other core.
    LocalPeers,
    Udp,
}

#[derive(Clone, Copy)]
enum Argument {
    Number(c_long),
    /// The address of some zeroed bytes, which may be written.
    Zeroes,
}

use Argument::{Number, Zeroes};

/// No descriptor, no clock, and no valid set of flags.
const BAD: Argument = Number(-1);

struct Probe {
    name: &'static str,
    number: c_long,
    /// The rest are 0.
    arguments: &'static [Argument],
    needs: &'static [Need],
}

macro_rules! probes {
    ($($(#[$only:meta])? $number:ident($($argument:expr),*) for $($need:ident)|+;)+) => {
        &[$($(#[$only])? Probe {
            name: stringify!($number).split_at("SYS_".len()).1,
            number: libc::$number,
            arguments: &[$($argument),*],
            needs: &[$(Need::$need),+],
        }),+]
    };
}

const PROBES: &[Probe] = probes! {
    SYS_getpid() for Process;
    SYS_gettid() for Process;
    SYS_geteuid() for Process;
    SYS_uname(Zeroes) for Process;
    SYS_sysinfo(Zeroes) for Process;
    SYS_prlimit64() for Process;
    SYS_clock_nanosleep(Number(libc::CLOCK_MONOTONIC as _), Number(libc::TIMER_ABSTIME as _), Zeroes)
        for Process;
    SYS_ppoll(Zeroes, Number(0), Zeroes) for Process;
    SYS_eventfd2(Number(0), BAD) for Core;
    SYS_epoll_create1(BAD) for Core;
    SYS_epoll_ctl(BAD, Number(libc::EPOLL_CTL_ADD as _), BAD, Zeroes) for Core;
    SYS_epoll_pwait(BAD, Zeroes, Number(1)) for Core;
    SYS_timerfd_create(Number(libc::CLOCK_MONOTONIC as _), BAD) for Sleep;
    SYS_timerfd_settime(BAD, Number(0), Zeroes) for Sleep;
    SYS_memfd_create(Zeroes, BAD) for Shm;
    SYS_ftruncate(BAD) for Shm;
    SYS_fcntl(BAD, Number(libc::F_GET_SEALS as _)) for Shm;
    #[cfg(target_arch = "x86_64")]
    SYS_poll(Zeroes) for Meeting;
    SYS_ioctl(BAD, Number(libc::FIONBIO as _), Zeroes) for Meeting;
    SYS_bind(BAD, Zeroes) for Meeting | Shm | Udp;
    SYS_listen(BAD) for Meeting | Shm;
    SYS_accept4(BAD) for Meeting | LocalPeers;
    SYS_connect(BAD, Zeroes) for Meeting | LocalPeers | Udp;
    SYS_getsockname(BAD, Zeroes, Zeroes) for Meeting | Udp;
    SYS_getsockopt(BAD, Number(libc::SOL_SOCKET as _), Number(libc::SO_TYPE as _), Zeroes, Zeroes)
        for Meeting | LocalPeers | Udp;
    SYS_setsockopt(BAD, Number(libc::SOL_SOCKET as _), Number(libc::SO_REUSEADDR as _), Zeroes)
        for Meeting | Udp;
    SYS_sendto(BAD, Zeroes) for Meeting | Udp;
    SYS_recvfrom(BAD, Zeroes) for Meeting;
    SYS_sendmsg(BAD, Zeroes) for LocalPeers | Udp;
    SYS_recvmsg(BAD, Zeroes) for LocalPeers | Udp;
    SYS_sendmmsg(BAD, Zeroes) for Udp;
    SYS_recvmmsg(BAD, Zeroes) for Udp;
};

/// Filters often allow `socket` for some families alone. No socket has this type.
const fn socket(name: &'static str, arguments: &'static [Argument]) -> Probe {
    Probe { name, number: libc::SYS_socket, arguments, needs: &[] }
}

const SOCKETS: &[Probe] = &[
    socket("socket(AF_UNIX)", &[Number(libc::AF_UNIX as _), BAD]),
    socket("socket(AF_INET)", &[Number(libc::AF_INET as _), BAD]),
    socket("socket(AF_INET6)", &[Number(libc::AF_INET6 as _), BAD]),
    socket("socket(AF_NETLINK)", &[Number(libc::AF_NETLINK as _), BAD]),
];

/// What filters answer with.
const REFUSALS: [i32; 4] = [libc::EPERM, libc::ENOSYS, libc::EACCES, libc::EAFNOSUPPORT];
const REMEDY: &str = "in the seccomp profile of the container or service";

impl Probe {
    fn is_refused(&self) -> bool {
        // The longest struct is that of `uname`.
        let mut zeroes = [0_u64; 64];
        let address = zeroes.as_mut_ptr().expose_provenance() as c_long;
        let [a, b, c, d, e, f] = std::array::from_fn(|index| match self.arguments.get(index) {
            Some(Number(number)) => *number,
            Some(Zeroes) => address,
            None => 0,
        });
        // SAFETY: with the arguments above, a call fails, or at most writes one struct to `zeroes`.
        let status = unsafe { libc::syscall(self.number, a, b, c, d, e, f) };
        status == -1 && is_refusal(&io::Error::last_os_error())
    }
}

fn is_refusal(error: &io::Error) -> bool {
    error.raw_os_error().is_some_and(|code| REFUSALS.contains(&code))
}

/// Names those that are refused, and the remedy.
fn refusal<'a>(probes: impl Iterator<Item = &'a Probe>) -> Option<String> {
    let refused: Vec<_> = probes.filter(|probe| probe.is_refused()).map(|it| it.name).collect();
    let them = if refused.len() == 1 { "it" } else { "them" };
    (!refused.is_empty())
        .then(|| format!("a sandbox refuses {}; allow {them} {REMEDY}", refused.join(", ")))
}

/// Fails early, where a refusal would otherwise show late, or only as silence.
pub(crate) fn require(need: Need) -> Result<()> {
    let otherwise = match need {
        Need::Shm | Need::LocalPeers => ", or set SPINWIRE_FABRIC=^shm",
        Need::Sleep => ", or set SPINWIRE_IDLE=yield",
        _ => "",
    };
    refusal(PROBES.iter().filter(|probe| probe.needs.contains(&need)))
        .map_or(Ok(()), |refusal| Err(Error::setup(refusal + otherwise)))
}

/// Adds what is refused to the text of a failure, if that has an error which a filter could have
/// given.
pub(crate) fn explain(failure: String) -> String {
    let is_suspect = !failure.contains(REMEDY)
        && REFUSALS.iter().any(|code| failure.contains(&format!("(os error {code})")));
    match is_suspect.then(|| refusal(PROBES.iter().chain(SOCKETS))).flatten() {
        Some(refusal) => format!("{failure}; {refusal}"),
        None => failure,
    }
}

/// For a failure that only these calls can have caused.
pub(crate) fn blame(calls: &str, error: io::Error) -> io::Error {
    match is_refusal(&error) {
        true => io::Error::other(format!("{error}; a sandbox refuses {calls}; allow it {REMEDY}")),
        false => error,
    }
}
