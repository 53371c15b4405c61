//! Named counts of what a core has done, readable from any thread.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;

use crate::sys::words::Words;

/// A new one goes at the end, since programs can see the numbers.
macro_rules! counters {
    ($($(#[doc = $doc:literal])+ $variant:ident = $name:literal $(as $level:ident)?,)+) => {
        /// Something that a core counts, or a [level](Counter::is_level) that goes up and down.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Counter {
            $($(#[doc = $doc])+ $variant,)+
        }

        impl Counter {
            pub(crate) const ALL: &[Counter] = &[$(Counter::$variant),+];

            /// The name that reports use, such as `messages_sent`.
            pub fn name(self) -> &'static str {
                match self {
                    $(Counter::$variant => $name,)+
                }
            }

            /// Whether it says how things stand, and so also goes down. Except for the pinned bytes
            /// and the RC queue pairs, a level is that at the last
            /// [`Core::update_levels`](crate::Core::update_levels), or
            /// the last look of a [`Monitor`](crate::monitor::Monitor).
            pub fn is_level(self) -> bool {
                match self {
                    $(Counter::$variant => stringify!($($level)?) == "level",)+
                }
            }

            pub(crate) fn meaning(self) -> &'static str {
                match self {
                    $(Counter::$variant => concat!($($doc),+).trim_start(),)+
                }
            }
        }
    };
}

counters! {
    /// Messages sent eagerly or by rendezvous, those within collectives included.
    MessagesSent = "messages_sent",
    /// Messages that arrived, eagerly or as an RTS.
    MessagesReceived = "messages_received",
    /// Messages that arrived before their receive was posted.
    MessagesUnexpected = "messages_unexpected",
    /// Messages sent by rendezvous.
    MessagesAnnounced = "messages_announced",
    /// Small tagged sends that had no credit when they started, and so were queued at the sender.
    CreditShortfalls = "credit_shortfalls",
    /// Times that tagged sends to a peer began to wait for credit, or behind too many unmatched
    /// RTS.
    SendStalls = "send_stalls",
    /// Long messages that were received from a local peer in one copy.
    SingleCopies = "single_copies",
    /// Long messages that were to take a single copy, and came through the ring after all.
    SingleCopyFallbacks = "single_copy_fallbacks",
    /// Bytes that this core wrote straight into its local peers' buffers.
    BytesPushed = "bytes_pushed",
    /// Bytes of zero-copy sends, which a network reads where they lie. The first few may share a datagram, and are copied.
    BytesGathered = "bytes_gathered",
    /// Times that memory was found to be registered already.
    RegistrationHits = "registration_hits",
    /// Times that memory had to be registered.
    RegistrationMisses = "registration_misses",
    /// Registrations that failed, so that the bytes were copied.
    RegistrationFailures = "registration_failures",
    /// Idle registrations that were given up to make room.
    RegistrationEvictions = "registration_evictions",
    /// Collectives that this core started.
    Collectives = "collectives",
    /// Times that a stalled collective asked a peer which collective it had started.
    CollectiveQueries = "collective_queries",
    /// Groups that were revoked.
    GroupsRevoked = "groups_revoked",
    /// Calls that this core made.
    CallsMade = "calls_made",
    /// Calls whose handlers this core started.
    CallsServed = "calls_served",
    /// Calls that this core ended without starting a handler.
    CallsRefused = "calls_refused",
    /// Answers that were dropped because their calls had been given up.
    LateReplies = "late_replies",
    /// Datagrams of every kind handed to a network fabric.
    DatagramsSent = "datagrams_sent",
    /// Datagrams of every kind taken from a network fabric.
    DatagramsReceived = "datagrams_received",
    /// Of the datagrams sent, those that went past the kernel by AF_XDP.
    XdpSent = "xdp_sent",
    /// Of the datagrams received, those that came past the kernel by AF_XDP.
    XdpReceived = "xdp_received",
    /// Batches of datagrams handed to a network fabric.
    Doorbells = "doorbells",
    /// Datagrams that carried an acknowledgement and nothing else.
    AcksSent = "acks_sent",
    /// Datagrams sent again, probes included.
    Retransmits = "retransmits",
    /// Times that an acknowledgement was overdue and the oldest datagram was sent again.
    Probes = "probes",
    /// Datagrams dropped because they had already arrived.
    Duplicates = "duplicates",
    /// Datagrams kept until an earlier one arrived.
    OutOfOrder = "out_of_order",
    /// Out-of-order datagrams dropped for lack of room.
    StashOverflows = "stash_overflows",
    /// Times that the fabric could take no more datagrams.
    SendQueueFull = "send_queue_full",
    /// Datagrams and handshakes dropped as malformed, foreign or out of date.
    Rejected = "rejected",
    /// Datagrams that `SPINWIRE_FAULTS` lost, repeated or held back.
    FaultsInjected = "faults_injected",
    /// Completions dropped because they contradicted their buffer's state.
    BadCompletions = "bad_completions",
    /// Times that the queue pair failed and was reset.
    QueuePairResets = "queue_pair_resets",
    /// Times that a shared-memory ring had no room.
    RingFull = "ring_full",
    /// Times that a quiet shared-memory ring left the polled set.
    RingsParked = "rings_parked",
    /// Peers that crashed, failed or fell silent.
    PeersLost = "peers_lost",
    /// Times that the core slept in one of its own operations.
    Sleeps = "sleeps",
    /// Passes of the loop that the progress thread made while the core was in user code.
    HousekeepingTurns = "housekeeping_turns",

    /// The bytes of the program's memory that are registered with an RDMA device.
    PinnedBytes = "pinned_bytes" as level,
    /// The ranks, services and clients that this core is in contact with.
    Peers = "peers" as level,
    /// The mean of the smoothed round-trip times to peers on a network, in nanoseconds.
    RoundTripNs = "round_trip_ns" as level,
    /// The longest smoothed round-trip time to a peer on a network, in nanoseconds.
    LongestRoundTripNs = "longest_round_trip_ns" as level,
    /// Sends that have not ended.
    OpenSends = "open_sends" as level,
    /// Receives that have not ended.
    OpenReceives = "open_receives" as level,
    /// Messages that wait for a receive.
    WaitingMessages = "waiting_messages" as level,
    /// Collectives that have not ended.
    OpenCollectives = "open_collectives" as level,
    /// Calls of this core's that have not ended.
    OpenCalls = "open_calls" as level,
    /// Calls of others that this core has not answered.
    UnansweredCalls = "unanswered_calls" as level,
    /// Datagrams that are packed or sent, and not acknowledged.
    UnacknowledgedDatagrams = "unacknowledged_datagrams" as level,
    /// The blocks in the pools that datagrams are sent from.
    PoolBlocks = "pool_blocks" as level,
    /// The blocks of those pools that are in use.
    PoolBlocksUsed = "pool_blocks_used" as level,

    /// Bytes that went by RDMA read or write. Both ends count those of a message, a collective or a
    /// call, and the caller those of a put or a get.
    RdmaBytes = "rdma_bytes",
    /// Transfers that began by RDMA, and were finished over UD.
    RdmaFallbacks = "rdma_fallbacks",
    /// RC queue pairs that were connected.
    RcConnections = "rc_connections",
    /// Idle RC queue pairs that were closed to make room for another.
    RcEvictions = "rc_evictions",
    /// RC queue pairs that failed, or could not be made.
    RcFailures = "rc_failures",
    /// The RC queue pairs that this core has.
    RcQueuePairs = "rc_queue_pairs" as level,
    /// One-sided operations, or pieces of them, that this core's engine did for a peer.
    AccessesServed = "accesses_served",
    /// Times that a link left a path that did not answer for a spare one.
    Failovers = "failovers",
    /// Times that a link went back to a better path.
    Failbacks = "failbacks",
    /// Calls that this core did not start because their deadline had passed.
    CallsExpired = "calls_expired",
    /// Bytes that this core has sent in messages, collectives and calls, with their frames' headers.
    BytesSent = "bytes_sent",
    /// Bytes that this core has received in messages, collectives and calls, with their frames'
    /// headers.
    BytesReceived = "bytes_received",
    /// Of the rejected datagrams, the sealed ones that had arrived before.
    Replays = "replays",
}

/// The words that come before the counters, which are the monitor's.
pub(crate) const FRONT: usize = 32;
pub(crate) const WORDS: usize = FRONT + Counter::ALL.len();

/// A live view of one core's counters. Clones share them, and any thread may read.
///
/// ```
/// use spinwire::{Config, Core, Counter, Tag};
///
/// let mut core = Core::open(Config::default())?;
/// core.send(core.rank(), Tag(0), b"hello")?;
/// let counters = core.counters().clone();
/// assert_eq!(std::thread::spawn(move || counters.get(Counter::MessagesSent)).join().unwrap(), 1);
/// # Ok::<(), spinwire::Error>(())
/// ```
#[derive(Clone)]
pub struct Counters(pub(crate) Words<WORDS>);

impl Counters {
    pub(crate) fn new() -> Self {
        Counters(Words::private())
    }

    /// The count so far.
    pub fn get(&self, counter: Counter) -> u64 {
        self.0[FRONT + counter as usize].load(Relaxed)
    }

    /// Every counter with its count.
    pub fn iter(&self) -> impl Iterator<Item = (Counter, u64)> + '_ {
        Counter::ALL.iter().map(|&counter| (counter, self.get(counter)))
    }

    /// Only the thread that holds the engine counts, so this needs no locked instruction.
    #[inline]
    pub(crate) fn bump(&self, counter: Counter) {
        self.add(counter, 1);
    }

    #[inline]
    pub(crate) fn add(&self, counter: Counter, more: u64) {
        self.set(counter, self.get(counter) + more);
    }

    #[inline]
    pub(crate) fn set(&self, counter: Counter, count: u64) {
        self.0[FRONT + counter as usize].store(count, Relaxed);
    }
}

impl fmt::Debug for Counters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter().map(|(counter, count)| (counter.name(), count))).finish()
    }
}
