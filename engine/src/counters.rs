//! Named counts of what a core has done, readable from any thread.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crossbeam_utils::CachePadded;

macro_rules! counters {
    ($($(#[$doc:meta])+ $variant:ident = $name:literal,)+) => {
        /// Something that a core counts.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Counter {
            $($(#[$doc])+ $variant,)+
        }

        impl Counter {
            pub(crate) const ALL: &[Counter] = &[$(Counter::$variant),+];

            /// The name that reports use, such as `messages_sent`.
            pub fn name(self) -> &'static str {
                match self {
                    $(Counter::$variant => $name,)+
                }
            }
        }
    };
}

counters! {
    /// Messages sent eagerly or announced, those within collectives included.
    MessagesSent = "messages_sent",
    /// Messages that arrived, eagerly or as an announcement.
    MessagesReceived = "messages_received",
    /// Messages that arrived before their receive was posted.
    MessagesUnexpected = "messages_unexpected",
    /// Messages sent by rendezvous.
    MessagesAnnounced = "messages_announced",
    /// Small messages that went by rendezvous because credit had run out.
    CreditShortfalls = "credit_shortfalls",
    /// Times that sends began to wait because a peer held too many announcements.
    SendStalls = "send_stalls",
    /// Long messages that were received from a neighbour in one copy.
    SingleCopies = "single_copies",
    /// Those that were offered for that, and came through the ring after all.
    SingleCopyFallbacks = "single_copy_fallbacks",
    /// Bytes that this core wrote straight into its neighbours' buffers.
    BytesPushed = "bytes_pushed",
    /// Bytes that an RDMA device was given where they lay, without a copy.
    BytesGathered = "bytes_gathered",
    /// Times that memory was found to be registered already.
    RegistrationHits = "registration_hits",
    /// Times that it had to be registered.
    RegistrationMisses = "registration_misses",
    /// Those of them that failed, so that the bytes were copied.
    RegistrationFailures = "registration_failures",
    /// Idle registrations that were given up to make room.
    RegistrationEvictions = "registration_evictions",
    /// The bytes of the program's memory that are registered now. This one also goes down.
    PinnedBytes = "pinned_bytes",
    /// Collectives that this core started.
    Collectives = "collectives",
    /// Times that a stalled collective asked a peer which call it had made.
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
    /// Of those received, likewise.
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
    /// Datagrams and greetings dropped as malformed, foreign or out of date.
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
    /// Times that the core slept in one of its own calls.
    Sleeps = "sleeps",
    /// Turns of the loop that the housekeeper took while the core was in user code.
    HousekeepingTurns = "housekeeping_turns",
}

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
pub struct Counters(Arc<CachePadded<[AtomicU64; Counter::ALL.len()]>>);

impl Counters {
    pub(crate) fn new() -> Self {
        Counters(Arc::new(CachePadded::new(std::array::from_fn(|_| AtomicU64::new(0)))))
    }

    /// The count so far.
    pub fn get(&self, counter: Counter) -> u64 {
        self.0[counter as usize].load(Relaxed)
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
        self.0[counter as usize].store(count, Relaxed);
    }
}

impl fmt::Debug for Counters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter().map(|(counter, count)| (counter.name(), count))).finish()
    }
}
