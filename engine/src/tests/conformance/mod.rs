//! One suite, through the public API and with real threads, over every fabric.
//!
//! The `verbs` tests need an RDMA device, so they are ignored by default. `scripts/test` runs them
//! in a Soft-RoCE guest. Each `udp` test also runs on AF_XDP, within `scripts/veth`.

mod abandonment;
mod admission;
mod alone;
mod asynchronous;
mod bulk;
mod calls;
mod clients;
mod collectives;
mod completions;
mod failures;
mod grids;
mod groups;
#[allow(unsafe_code)]
mod long;
mod lossy;
mod matching;
mod messages;
mod one_sided;
mod optimistic;
mod progress;
mod rdma;
mod scopes;
mod sealing;
mod services;
mod serving;
mod sharing;
mod sleeping;
mod standalone;
mod typed;
mod weather;
mod xdp;

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::pattern;
use crate::api::threads::run_seats;
use crate::bootstrap::setup::join_with;
use crate::transport::net::driver::Faulty;
use crate::transport::net::driver::simulated::{Faults, Switch};
use crate::{
    Buffer, Config, Core, Counter, Error, FabricKind, Rank, Result, Seat, Source, Tag, Tags,
};
use lossy::Mischief;

const EAGER: usize = crate::wire::frame::EAGER_MAX;
const LARGE: usize = 300_000;
/// No test depends on what happens within this time.
const A_WHILE: Duration = Duration::from_millis(60);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Over {
    Shm,
    /// The simulated network in real time, with every fault.
    Storm,
    Udp,
    /// Even and odd ranks are in two network namespaces.
    Xdp,
    /// The same with `SPINWIRE_FAULTS`.
    FaultyXdp,
    /// The same, but odd ranks use the kernel's UDP.
    XdpAndUdp,
    #[cfg(feature = "verbs")]
    Verbs,
}

impl Over {
    fn fabric(self) -> FabricKind {
        match self {
            Over::Shm => FabricKind::Shm,
            Over::Udp | Over::Xdp | Over::FaultyXdp | Over::XdpAndUdp => FabricKind::Udp,
            _ => FabricKind::Verbs,
        }
    }

    /// What a rank of a pair says that it uses.
    fn carrier(self, core: &Core) -> FabricKind {
        match self {
            Over::Xdp | Over::FaultyXdp => FabricKind::Xdp,
            Over::XdpAndUdp if is_first(core) => FabricKind::Xdp,
            _ => self.fabric(),
        }
    }

    /// Runs `program` on each rank of a job, and wants it to succeed.
    fn job(self, ranks: u32, program: impl Fn(&mut Core) -> Result<()> + Send + Sync + 'static) {
        self.try_job(Config::default().cores(ranks), move |core, _| program(core)).unwrap();
    }

    /// Each rank also gets the means to make its own network fabric misbehave.
    fn try_job(
        self,
        config: Config,
        program: impl Fn(&mut Core, &Mischief) -> Result<()> + Send + Sync + 'static,
    ) -> Result<()> {
        self.with_seats(config, move |seats, mischief| {
            run_seats(seats, |core| program(core, &mischief[core.rank().0 as usize])).map(drop)
        })
    }

    /// Joins a job, and fails if `test` does not end.
    fn with_seats(
        self,
        config: Config,
        test: impl FnOnce(Vec<Seat>, &[Arc<Mischief>]) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        // Spinning cores of several jobs would only take each other's CPUs.
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let _guard = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
        let (done, ended) = channel();
        let job = std::thread::spawn(move || {
            let mischief: Vec<_> =
                (0..config.cores).map(|_| Arc::new(Mischief::default())).collect();
            let faults = Faults {
                loss: 0.02,
                duplicate: 0.02,
                reorder: 0.05,
                late_read: 0.01,
                ..Faults::NONE
            };
            let (switch, opened) =
                (Switch::new(1, faults, Some(Instant::now())), Mutex::new(mischief.iter()));
            let mut config = config.fabric(self.fabric().name());
            if self == Over::FaultyXdp {
                config = config.faults("loss=2%,duplicate=2%,reorder=5%");
            }
            let seats = join_with(&config, &|kind, parameters| {
                if parameters.role == crate::transport::net::driver::Role::Spare {
                    return Ok(Err("its faults are to be felt".into()));
                }
                let fabric = match self {
                    Over::Storm => switch.plug(1024, 512, parameters.counters),
                    Over::Xdp | Over::FaultyXdp | Over::XdpAndUdp => {
                        let is_odd = (mischief.len() - opened.lock().unwrap().len()) % 2 == 1;
                        xdp::open(is_odd, !(is_odd && self == Over::XdpAndUdp), parameters)??
                    }
                    _ => crate::transport::net::driver::open(kind, parameters)??,
                };
                Ok(Ok(Faulty::around(fabric, opened.lock().unwrap().next().unwrap().clone())))
            });
            done.send(test(crate::api::seat::seats(seats.unwrap()), &mischief)).unwrap();
        });
        match ended.recv_timeout(Duration::from_secs(120)) {
            Ok(result) => result,
            Err(RecvTimeoutError::Timeout) => panic!("the job hangs"),
            Err(RecvTimeoutError::Disconnected) => {
                std::panic::resume_unwind(job.join().unwrap_err())
            }
        }
    }
}

/// A type of the program's own.
#[derive(
    Clone, Copy, Debug, PartialEq, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable,
)]
#[repr(C)]
struct Particle {
    position: [f64; 2],
    id: u64,
}

impl Particle {
    fn new(id: u64) -> Particle {
        Particle { position: [id as f64, -0.5], id }
    }
}

fn is_first(core: &Core) -> bool {
    core.rank() == Rank(0)
}

/// The other rank of a pair.
fn other(core: &Core) -> Rank {
    Rank(core.rank().0 ^ 1)
}

/// Returns when both ranks of a pair have got here, and have had all that was sent before.
fn meet(core: &mut Core) -> Result<()> {
    const MEET: Tag = Tag(0xfeed);
    core.send(other(core), MEET, &[])?;
    core.recv(other(core), MEET, &mut []).map(drop)
}

/// Receives a message, and checks it against `pattern(seed, len)`.
#[track_caller]
fn expect(core: &mut Core, from: Rank, tag: u64, seed: u64, len: usize) -> Result<()> {
    let mut buffer = vec![0; len];
    let status = core.recv(from, Tag(tag), &mut buffer)?;
    assert_eq!((status.rank, status.tag, status.len), (from, Tag(tag), len));
    assert!(buffer == pattern(seed, len), "a message of {len} bytes differs");
    Ok(())
}

/// Makes a test of each function for each fabric that is named.
macro_rules! over {
    ($fabrics:tt: $($test:ident),+ $(,)?) => {
        $(mod $test { super::over!(@each $test $fabrics); })+
    };
    (@each $test:ident [$($fabric:ident),+]) => { $(super::over!(@one $test $fabric);)+ };
    (@one $test:ident shm) => { super::over!(@test $test shm Shm); };
    (@one $test:ident storm) => { super::over!(@test $test storm Storm); };
    (@one $test:ident loopback) => { super::over!(@test $test udp Udp); };
    (@one $test:ident plain_xdp) => { super::over!(@test $test xdp Xdp "needs veth"); };
    (@one $test:ident lone_xdp) => { super::over!(@test $test xdp Xdp "needs own veth"); };
    (@one $test:ident xdp) => {
        super::over!(@one $test plain_xdp);
        super::over!(@test $test xdp_with_faults FaultyXdp "needs veth");
        super::over!(@test $test xdp_and_udp XdpAndUdp "needs veth; slow");
    };
    (@one $test:ident udp) => { super::over!(@each $test [loopback, xdp]); };
    (@one $test:ident slow_udp) => {
        super::over!(@test $test udp Udp "slow");
        super::over!(@test $test xdp Xdp "needs veth; slow");
        super::over!(@test $test xdp_with_faults FaultyXdp "needs veth; slow");
        super::over!(@test $test xdp_and_udp XdpAndUdp "needs veth; slow");
    };
    (@one $test:ident verbs) => { super::over!(@verbs $test "needs verbs"); };
    (@one $test:ident slow_verbs) => { super::over!(@verbs $test "needs verbs; slow in a guest"); };
    // The model NIC has no RC queue pairs.
    (@one $test:ident softroce) => { super::over!(@verbs $test "needs Soft-RoCE"); };
    (@verbs $test:ident $marks:literal) => {
        #[cfg(feature = "verbs")]
        super::over!(@test $test verbs Verbs $marks);
    };
    (@test $test:ident $name:ident $over:ident $($marks:literal)?) => {
        #[test]
        $(#[ignore = $marks])?
        fn $name() { super::$test(super::Over::$over) }
    };
}
use over;
