//! Every setting, defined once. The fields, the builder, the variables, the file's keys and the
//! table in `docs/settings.md` all come from here.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use super::value::{Secret, Size, Value};
use super::{Launcher, Nesting, Ports};

pub(super) struct Setting {
    pub variable: &'static str,
    /// Its name in a file, and as a method.
    pub key: &'static str,
    pub read: fn(&mut Config, &str) -> Result<(), String>,
    pub number: fn(&Config) -> Option<u64>,
    pub show: fn(&Config) -> String,
    pub default: &'static str,
    #[cfg(test)]
    pub meaning: &'static str,
}

macro_rules! settings {
    ($($(#[doc = $doc:literal])+ $variable:ident $key:ident $(($argument:ty))?: $kind:ty = $default:literal;)+) => {
        /// How a process joins its job and sets up its cores.
        ///
        /// Start from [`Config::from_env`], so that the program joins the job that launched it.
        /// [`Config::default`] ignores the environment, and describes a job of this process alone.
        /// Values are checked when the job is joined.
        ///
        /// ```
        /// # use std::time::Duration;
        /// let config = spinwire::Config::from_env()?.cores(2).peer_timeout(Duration::from_secs(3));
        /// # Ok::<(), spinwire::Error>(())
        /// ```
        #[derive(Clone, Debug)]
        #[must_use]
        pub struct Config {
            $(pub(crate) $key: $kind,)+
            pub(crate) launcher: Option<Launcher>,
            pub(crate) nesting: Nesting,
        }

        $(pub(crate) const $variable: &str = concat!("SPINWIRE_", stringify!($variable));)+

        pub(super) const SETTINGS: &[Setting] = &[$(Setting {
            variable: $variable,
            key: stringify!($key),
            read: |config, text| Value::read(text).map(|value| config.$key = value),
            number: |config| config.$key.number(),
            show: |config| config.$key.show(),
            default: $default,
            #[cfg(test)]
            meaning: concat!($($doc),+),
        }),+];

        impl Default for Config {
            fn default() -> Self {
                Config {
                    $($key: Value::read($default).expect("defaults are valid"),)+
                    launcher: None,
                    nesting: Nesting::default(),
                }
            }
        }

        impl Config {
            $(builder!($(#[doc = $doc])+ $variable $key $($argument)?);)+
        }
    };
}

/// A setting that only the C side reads has no method.
macro_rules! builder {
    ($(#[$doc:meta])+ $variable:ident $key:ident) => {};
    ($(#[$doc:meta])+ $variable:ident $key:ident $argument:ty) => {
        $(#[$doc])+
        #[doc = concat!("\n\nIts variable is `SPINWIRE_", stringify!($variable), "`.")]
        #[allow(clippy::useless_conversion, reason = "text arguments need it")]
        pub fn $key(mut self, $key: $argument) -> Self {
            self.$key = Value::given($key.into());
            self
        }
    };
}

settings! {
    /// This process's index in a job that is formed by hand, from 0.
    RANK rank(u32): Option<u32> = "";
    /// The number of processes in a job that is formed by hand.
    SIZE size(u32): Option<u32> = "";
    /// Where process 0 listens: `HOST:PORT`, or `@NAME` for a Unix socket that only this user
    /// can join by.
    ROOT root(impl Into<String>): String = "";
    /// The job's secret, any text. A job that is formed by hand needs it unless the root is on
    /// loopback and all its processes are one user's.
    KEY key(impl Into<String>): Secret = "";
    /// Whether datagrams are encrypted and authenticated. With `auto`, those of services on UDP and XDP
    /// are. `true` adds jobs and verbs, which then uses no RDMA. One end's wish is enough.
    ENCRYPT encrypt(impl Into<String>): String = "auto";
    /// The number of cores in this process.
    CORES cores(u32): u32 = "1";
    /// Whether a core pins its thread to a CPU. In the C library it does not, unless this is set.
    PIN pin(bool): bool = "true";
    /// What a waiting core does: `spin`, `yield` or `sleep`. With `auto`, it spins if it has a CPU
    /// to itself, yields if not, and sleeps under a CPU quota.
    IDLE idle(impl Into<String>): String = "auto";
    /// Whether each core has a thread that makes progress while it computes. Without it, a rank that
    /// computes for the peer time-out can be declared lost.
    PROGRESS_THREAD progress_thread(bool): bool = "true";
    /// The fabrics to use (`shm,verbs`) or to leave out (`^udp`). Each pair of ranks takes the best
    /// that it shares. `xdp` is used only if it is named, and includes `udp`.
    FABRIC fabric(impl Into<String>): String = "";
    /// The RDMA ports and network interfaces to choose from, as `mlx5_0`, `mlx5_0:1` or `eth0`: a
    /// list, or `^` and a list.
    DEVICE device(impl Into<String>): String = "";
    /// The range, such as `7400-7499`, from which UDP sockets and listeners with no port of their
    /// own take one. Without it, the kernel picks any.
    PORTS ports(RangeInclusive<u16>): Ports = "";
    /// The longest datagram to send, such as `4KiB`, if that is less than the path carries.
    MTU mtu(usize): Size = "";
    /// The silence after which a network peer is lost, at least `50ms`.
    PEER_TIMEOUT peer_timeout(Duration): Duration = "10s";
    /// How long to wait for the job's other processes.
    JOIN_TIMEOUT join_timeout(Duration): Duration = "60s";
    /// The most that a core holds of long requests, and the longest that it takes. Its long replies
    /// have about as much again. At least `64KiB`.
    CALL_MEMORY call_memory(usize): Size = "256MiB";
    /// Whether long messages between local peers take one copy, in place of two through a ring.
    SINGLE_COPY single_copy(bool): bool = "true";
    /// The most RC queue pairs that a core has for RDMA, up to 1024. With `0`, everything on verbs
    /// goes over its UD queue pair.
    RC_QUEUE_PAIRS rc_queue_pairs(u32): u32 = "32";
    /// The most of the program's memory that a core keeps registered with its RDMA device. Without
    /// it, that is 1 GiB, or less to fit `ulimit -l`. With `0`, everything is copied.
    REGISTRATION_LIMIT registration_limit(usize): Size = "";
    /// Whether memory stays registered between sends.
    REGISTRATION_CACHE registration_cache(bool): bool = "true";
    /// A name under which one user's cores on a host share a budget for registrations, and give up
    /// idle ones for each other.
    REGISTRATION_POOL registration_pool(impl Into<String>): String = "";
    /// The bytes that the pool's members may register between them, or `0` for no such limit.
    REGISTRATION_BUDGET registration_budget(usize): Size = "0";
    /// Whether a core prints its registration counters to standard error when it closes.
    REGISTRATION_SUMMARY registration_summary(bool): bool = "false";
    /// The service level on verbs, from 0 to 15.
    SERVICE_LEVEL service_level(u8): u8 = "0";
    /// A file of service levels for particular destinations.
    SERVICE_LEVEL_FILE service_level_file(impl Into<PathBuf>): PathBuf = "";
    /// The traffic class on RoCE and UDP, from 0 to 255: four times the DSCP. Without it, RoCE takes
    /// its port's own setting, and otherwise it is 0.
    TRAFFIC_CLASS traffic_class(u8): Option<u8> = "";
    /// Whether an RDMA device may reorder its accesses to memory, which is faster on some hosts. Memory
    /// that peers write is never affected.
    RELAXED_ORDERING relaxed_ordering(bool): bool = "true";
    /// The InfiniBand partition key, such as `0x8001`. Without it, the first of which the port is a full
    /// member is used.
    PARTITION_KEY partition_key(u16): Option<u16> = "";
    /// The GID to send from, as an address or an index. Without it, one is chosen for each peer.
    GID gid(impl Into<String>): String = "";
    /// Faults to inject into what a network fabric receives, as
    /// `loss=1%,duplicate=1%,reorder=5%,seed=7`.
    FAULTS faults(impl Into<String>): String = "";
    /// How much the `spinwire` command and the C library log: `off`, `error`, `warn`, `info`,
    /// `debug`, or `trace` for each datagram.
    LOG log(impl Into<String>): String = "warn";
    /// Whether `libspinwire_mpi` has MPI repeat each allreduce and broadcast, and compares the results.
    MPI_CHECK mpi_check: bool = "false";
    /// Whether `libspinwire_mpi` prints which calls it took, and their times, when MPI is finalised.
    MPI_SUMMARY mpi_summary: bool = "false";
    /// Tells `libspinwire_mpi` that a program with `MPI_THREAD_MULTIPLE` never has two threads in
    /// collectives or waits at once, which spares it a lock.
    MPI_SERIALIZED mpi_serialized: bool = "false";
    /// Tells `libspinwire_mpi` that the program gives no GPU memory to collectives.
    MPI_HOST_BUFFERS mpi_host_buffers: bool = "false";
    /// Whether `libspinwire_mpi` also takes calls for which MPI may have a faster network. Naming
    /// `udp` or `xdp` in `SPINWIRE_FABRIC` implies it.
    MPI_ANY_FABRIC mpi_any_fabric: bool = "false";
}
