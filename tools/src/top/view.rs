//! One core between two looks at it, as JSON and as a row.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::time::Duration;

use serde::Serialize;
use spinwire::monitor::{OpenCall, Snapshot, State};
use spinwire_bench::text::{Table, count, or_dash, plain, time};

/// A core that waits, and for which none of these has moved, is stalled.
const PROGRESS: [&str; 5] =
    ["messages_sent", "messages_received", "collectives", "calls_made", "calls_served"];
const RATES: [&str; 5] =
    ["bytes_sent", "bytes_received", "datagrams_sent", "datagrams_received", "retransmits"];
/// A call that has been open for so long is remarked on, even if its core is busy with others.
const LONG_CALL: Duration = Duration::from_secs(1);

#[derive(Serialize)]
pub struct View {
    pid: u32,
    program: String,
    rank: u32,
    size: u32,
    cpu: Option<u32>,
    state: &'static str,
    waits_for: Option<String>,
    awaited_rank: Option<u32>,
    /// For as long as it has been watched.
    stalled_s: Option<f64>,
    oldest_call: Option<OldestCall>,
    per_second: BTreeMap<&'static str, f64>,
    counters: BTreeMap<String, u64>,
}

#[derive(Serialize)]
struct OldestCall {
    peer: String,
    class: u32,
    version: u16,
    method: u16,
    /// At least.
    age_s: f64,
    #[serde(skip)]
    words: String,
}

impl OldestCall {
    fn new(call: &OpenCall) -> OldestCall {
        OldestCall {
            peer: call.peer.clone(),
            class: call.procedure.class(),
            version: call.procedure.version(),
            method: call.procedure.method(),
            age_s: call.age.as_secs_f64(),
            words: call.to_string(),
        }
    }
}

impl View {
    /// `before` is the same core `elapsed` earlier, unless it is new.
    pub fn new(core: &Snapshot, program: String, before: Option<&View>, elapsed: Duration) -> View {
        let rate = |name| {
            let more = core.get(name)?.checked_sub(*before?.counters.get(name)?)?;
            Some((name, more as f64 / elapsed.as_secs_f64()))
        };
        let per_second = BTreeMap::from_iter(PROGRESS.into_iter().chain(RATES).filter_map(rate));
        let (waits_for, is_busy) =
            (core.waits_for(), PROGRESS.iter().any(|name| per_second.get(name) != Some(&0.0)));
        let still = before
            .filter(|before| !is_busy && waits_for.is_some() && before.waits_for == waits_for);
        let state = match core.state {
            State::Silent => "silent",
            _ if is_busy && before.is_some() => "busy",
            State::Away => "computing",
            _ if still.is_some() => "stalled",
            _ if waits_for.is_some() => "waiting",
            _ => "idle",
        };
        View {
            pid: core.process,
            program,
            rank: core.rank.0,
            size: core.size,
            cpu: core.cpu,
            state,
            awaited_rank: core.awaited_rank().map(|rank| rank.0),
            stalled_s: still
                .filter(|_| state == "stalled")
                .map(|it| it.stalled_s.unwrap_or(0.0) + elapsed.as_secs_f64()),
            waits_for,
            oldest_call: core.oldest_call.as_ref().map(OldestCall::new),
            per_second,
            counters: core.counters().map(|(name, value)| (name.into(), value)).collect(),
        }
    }

    pub fn key(&self) -> (u32, u32) {
        (self.pid, self.rank)
    }

    fn get(&self, name: &str) -> u64 {
        self.counters.get(name).copied().unwrap_or(0)
    }

    fn who(&self) -> [String; 2] {
        [self.pid.to_string(), format!("{}/{}", self.rank, self.size)]
    }

    fn rate(&self, names: &[&str]) -> String {
        or_dash(names.iter().map(|name| self.per_second.get(name)).sum::<Option<f64>>().map(count))
    }

    fn traffic(&self) -> Vec<String> {
        let rates = [
            &["messages_sent"][..],
            &["messages_received"],
            &["collectives"],
            &["calls_made", "calls_served"],
        ];
        let what = [self.program.clone(), self.state.into()];
        self.who().into_iter().chain(what).chain(rates.map(|names| self.rate(names))).collect()
    }

    fn network(&self) -> Vec<String> {
        let trip = |name| {
            or_dash(Some(self.get(name)).filter(|&nanos| nanos > 0).map(|nanos| time(nanos as f64)))
        };
        let share = |part: u64, whole: u64| {
            or_dash((whole > 0).then(|| format!("{:.0}%", 100.0 * part as f64 / whole as f64)))
        };
        let hits = self.get("registration_hits");
        let bytes = |name| {
            let unit = |rate: f64| {
                if rate < 1e6 {
                    format!("{:.1} kB", rate / 1e3)
                } else {
                    format!("{:.0} MB", rate / 1e6)
                }
            };
            or_dash(self.per_second.get(name).copied().map(unit))
        };
        let cells = [
            bytes("bytes_sent"),
            bytes("bytes_received"),
            self.rate(&["retransmits"]),
            trip("round_trip_ns"),
            trip("longest_round_trip_ns"),
            share(self.get("pool_blocks_used"), self.get("pool_blocks")),
            format!("{:.1} MiB", self.get("pinned_bytes") as f64 / f64::from(1 << 20)),
            share(hits, hits.saturating_add(self.get("registration_misses"))),
        ];
        self.who().into_iter().chain(cells).collect()
    }

    fn queues(&self) -> Vec<String> {
        let depths = [
            "peers",
            "open_sends",
            "open_receives",
            "waiting_messages",
            "open_calls",
            "unanswered_calls",
            "unacknowledged_datagrams",
        ];
        self.who().into_iter().chain(depths.map(|name| self.get(name).to_string())).collect()
    }

    fn remark(&self) -> Option<String> {
        let who = format!("rank {} ({} {})", self.rank, plain(&self.program), self.pid);
        match (self.state, self.stalled_s) {
            ("silent", _) => {
                Some(format!("{who} does not answer: it is stopped, or stuck in a handler"))
            }
            (_, Some(seconds)) => Some(format!(
                "{who} has waited {seconds:.1} s or more for\n  {}",
                self.waits_for.as_ref()?
            )),
            _ => {
                let call =
                    self.oldest_call.as_ref().filter(|it| it.age_s >= LONG_CALL.as_secs_f64())?;
                Some(format!("{who} has waited {:.1} s or more for\n  {}", call.age_s, call.words))
            }
        }
    }
}

/// It suits 90 columns. The stalls come first, since a screen may not hold it all.
pub fn as_text(cores: &[View]) -> String {
    let table = |titles: &[&'static str], row: fn(&View) -> Vec<String>| {
        Table::new(&[&["pid", "rank"], titles].concat(), cores.iter().map(row))
    };
    let traffic =
        table(&["<program", "<state", "sent/s", "recv/s", "coll/s", "calls/s"], View::traffic);
    let network = table(
        &["out/s", "in/s", "resent/s", "RTT", "max RTT", "pool", "pinned", "cache hits"],
        View::network,
    );
    let queues = table(
        &["peers", "sends", "receives", "unexpected", "calls", "unanswered", "unacked"],
        View::queues,
    );
    let mut text = String::new();
    cores.iter().filter_map(View::remark).for_each(|remark| _ = writeln!(text, "{remark}"));
    let gap = if text.is_empty() { "" } else { "\n" };
    format!("{text}{gap}Traffic\n{traffic}\nBytes, network and memory\n{network}\nQueues\n{queues}")
}
