//! What the kernel counts beside a benchmark, and what machine it runs on.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

fn read(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).trim_end().to_owned()
}

/// What follows the colon on the line that starts with `name`.
fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| Some(line.strip_prefix(name)?.split_once(':')?.1.trim()))
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Machine {
    pub host: String,
    pub cpu: String,
    pub cpus: usize,
    pub kernel: String,
}

impl Machine {
    pub fn here() -> Machine {
        let cpus = read("/proc/cpuinfo");
        Machine {
            host: read("/proc/sys/kernel/hostname"),
            cpu: field(&cpus, "model name").unwrap_or(std::env::consts::ARCH).into(),
            cpus: cpus.lines().filter(|line| line.starts_with("processor")).count(),
            kernel: read("/proc/sys/kernel/osrelease"),
        }
    }
}

/// The same for processes that share CPUs, and for those that share network interfaces too.
pub(crate) fn identity() -> [String; 2] {
    let machine = read("/proc/sys/kernel/random/boot_id");
    let stack = std::fs::read_link("/proc/thread-self/ns/net").unwrap_or_default();
    [machine.clone(), format!("{machine} {}", stack.display())]
}

/// Counts of the calling thread, of its CPU if it is pinned, and of its host.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Noise {
    pub voluntary_switches: u64,
    pub involuntary_switches: u64,
    pub interrupts: Option<u64>,
    pub nic_errors: BTreeMap<String, u64>,
}

impl Noise {
    pub fn so_far(cpu: Option<u32>) -> Noise {
        let status = read("/proc/thread-self/status");
        let count = |name| field(&status, name).and_then(|count| count.parse().ok()).unwrap_or(0);
        let mut nic_errors = interface_errors(&read("/proc/thread-self/net/dev"));
        nic_errors.extend(udp_errors(&read("/proc/thread-self/net/snmp")));
        nic_errors.extend(rdma_errors());
        Noise {
            voluntary_switches: count("voluntary_ctxt_switches"),
            involuntary_switches: count("nonvoluntary_ctxt_switches"),
            interrupts: cpu.and_then(|cpu| interrupts(&read("/proc/interrupts"), cpu)),
            nic_errors,
        }
    }

    pub fn add(&mut self, other: Noise) {
        self.voluntary_switches += other.voluntary_switches;
        self.involuntary_switches += other.involuntary_switches;
        self.interrupts = self.interrupts.zip(other.interrupts).map(|(one, other)| one + other);
        other
            .nic_errors
            .into_iter()
            .for_each(|(name, count)| *self.nic_errors.entry(name).or_default() += count);
    }

    /// Of the errors, only those that have moved are kept.
    pub fn since(mut self, before: &Noise) -> Noise {
        self.nic_errors.retain(|name, count| {
            *count = count.saturating_sub(before.nic_errors.get(name).copied().unwrap_or(0));
            *count > 0
        });
        Noise {
            voluntary_switches: self.voluntary_switches - before.voluntary_switches,
            involuntary_switches: self.involuntary_switches - before.involuntary_switches,
            interrupts: self
                .interrupts
                .zip(before.interrupts)
                .map(|(now, then)| now.saturating_sub(then)),
            ..self
        }
    }
}

/// The nanoseconds for which this thread has been ready and has not run: those that the kernel gave to other
/// threads, and those that a hypervisor took from its CPU.
pub(crate) fn time_kept_waiting(cpu: Option<u32>) -> u64 {
    const NANOS_IN_A_TICK: u64 = 10_000_000;
    let column = |line: &str, at| line.split_whitespace().nth(at)?.parse::<u64>().ok();
    let stolen = cpu.and_then(|cpu| {
        let name = format!("cpu{cpu} ");
        column(read("/proc/stat").lines().find(|line| line.starts_with(&name))?, 8)
    });
    column(&read("/proc/thread-self/schedstat"), 1).unwrap_or(0)
        + stolen.unwrap_or(0) * NANOS_IN_A_TICK
}

fn interrupts(table: &str, cpu: u32) -> Option<u64> {
    let (mut lines, name) = (table.lines(), format!("CPU{cpu}"));
    let column = lines.next()?.split_whitespace().position(|title| title == name)?;
    Some(
        lines.filter_map(|line| line.split_whitespace().nth(1 + column)?.parse::<u64>().ok()).sum(),
    )
}

fn interface_errors(table: &str) -> BTreeMap<String, u64> {
    const COLUMNS: [(usize, &str); 7] = [
        (2, "rx_errors"),
        (3, "rx_dropped"),
        (4, "rx_fifo_errors"),
        (5, "rx_frame_errors"),
        (10, "tx_errors"),
        (11, "tx_dropped"),
        (14, "tx_carrier_errors"),
    ];
    let rows = table.lines().filter_map(|line| line.rsplit_once(':'));
    rows.flat_map(|(interface, counts)| {
        COLUMNS.into_iter().filter_map(move |(column, name)| {
            let count = counts.split_whitespace().nth(column)?.parse().ok()?;
            Some((format!("{} {name}", interface.trim()), count))
        })
    })
    .collect()
}

fn udp_errors(table: &str) -> impl Iterator<Item = (String, u64)> {
    let mut rows = table.lines().filter_map(|line| line.strip_prefix("Udp:"));
    let [names, counts] = [(); 2].map(|()| rows.next().unwrap_or_default().split_whitespace());
    let errors = names.zip(counts).filter(|(name, _)| name.ends_with("Errors"));
    errors.filter_map(|(name, count)| Some((format!("UDP {name}"), count.parse().ok()?)))
}

/// Drivers name their counters freely, so those of trouble are known by these words.
fn rdma_errors() -> Vec<(String, u64)> {
    const TROUBLE: [&str; 8] =
        ["err", "discard", "drop", "out_of", "link_downed", "VL15", "xmit_wait", "cnp"];
    let entries = |folder: PathBuf| std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut errors = Vec::new();
    for device in entries("/sys/class/infiniband".into()) {
        for port in entries(device.path().join("ports")) {
            for file in
                ["counters", "hw_counters"].into_iter().flat_map(|it| entries(port.path().join(it)))
            {
                let [device, port, name] =
                    [&device, &port, &file].map(|it| it.file_name().display().to_string());
                if TROUBLE.iter().any(|word| name.contains(word)) {
                    errors.extend(
                        read(file.path())
                            .parse()
                            .map(|count| (format!("{device}:{port} {name}"), count)),
                    );
                }
            }
        }
    }
    errors
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_tables_are_read_by_column() {
        let table = "      CPU0  CPU2\n  1:    5     7   IO-APIC 1-edge\nLOC:  100   200   Local timer\nERR:    3";
        assert_eq!([2, 1].map(|cpu| interrupts(table, cpu)), [Some(207), None]);
        let errors =
            interface_errors("Inter-| Receive\n  eth0:900 9 1 2 0 0 0 0 800 8 3 4 0 0 5 0");
        assert_eq!(["rx_dropped", "tx_errors"].map(|name| errors[&format!("eth0 {name}")]), [2, 3]);
        let udp =
            udp_errors("Udp: InDatagrams RcvbufErrors\nUdp: 50 6\nUdpLite: InErrors\nUdpLite: 1");
        assert_eq!(Vec::from_iter(udp), [("UDP RcvbufErrors".into(), 6)]);
    }
}
