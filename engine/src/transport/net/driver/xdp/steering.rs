//! Getting a core's datagrams to its receive queue, which a card with several leaves to a hash.
//!
//! A rule would outlive a job that is killed, so none is installed. Instead, the core with the first port
//! of `SPINWIRE_PORTS` takes the first queue, and so on. One set of rules then serves every job.

use std::ops::RangeInclusive;
use std::sync::Once;

use crate::config::PORTS;

/// So many datagrams of peers that are reached by XDP are enough to judge by.
const SAMPLE: u32 = 1000;

pub(super) struct Steering {
    /// What mends it, until the sample has been judged. There is none with one queue.
    advice: Option<String>,
    /// The datagrams that have come past the kernel, and through it.
    counts: [u32; 2],
}

impl Steering {
    pub fn new(
        interface: &str,
        queues: u32,
        (port, queue): (u16, u32),
        ports: Option<RangeInclusive<u16>>,
    ) -> Steering {
        Steering {
            advice: (queues > 1).then(|| advice(interface, queues, (port, queue), ports)),
            counts: [0; 2],
        }
    }

    #[inline]
    pub fn count(&mut self, is_through_kernel: bool) {
        if self.advice.is_some() {
            self.counts[usize::from(is_through_kernel)] += 1;
            if self.counts[0] + self.counts[1] >= SAMPLE {
                self.judge();
            }
        }
    }

    #[cold]
    fn judge(&mut self) {
        static WARNED: Once = Once::new();
        let [past, through] = std::mem::take(&mut self.counts);
        if let Some(advice) = self.advice.take_if(|_| through > past) {
            WARNED.call_once(|| tracing::warn!("{advice}"));
        }
    }
}

/// The queue that goes with a port.
pub(super) fn queue_for(port: u16, ports: &Option<RangeInclusive<u16>>) -> Option<u32> {
    ports.as_ref().filter(|ports| ports.contains(&port)).map(|ports| (port - ports.start()).into())
}

fn advice(
    interface: &str,
    queues: u32,
    (port, queue): (u16, u32),
    ports: Option<RangeInclusive<u16>>,
) -> String {
    let quoted = format!("'{}'", interface.replace('\'', r"'\''"));
    let name = if interface.chars().all(|it| it.is_ascii_alphanumeric() || "._-".contains(it)) {
        interface
    } else {
        &quoted
    };
    let is_kept = queue_for(port, &ports) == Some(queue);
    let (first, count, setting) = match ports {
        Some(ports) if is_kept => (*ports.start(), queues.min(ports.len() as u32), String::new()),
        _ => (
            7400,
            queues,
            format!("set {PORTS}=7400-{} for this job alone, and ", 7400 + queues.max(100) - 1),
        ),
    };
    format!(
        "most datagrams for port {port} land on another queue of {name} than this core's, and so go through the \
         kernel; {setting}run as root: ethtool -K {name} ntuple on; for q in $(seq 0 {}); do ethtool -N {name} \
         flow-type udp4 dst-port $(({first} + q)) action $q; done",
        count - 1
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_is_for_the_ports_that_cores_take_and_quotes_an_odd_name() {
        let kept = advice("eth1", 8, (5002, 2), Some(5000..=5003));
        assert!(kept.ends_with(
            "kernel; run as root: ethtool -K eth1 ntuple on; for q in $(seq 0 3); do ethtool -N eth1 flow-type udp4 dst-port $((5000 + q)) action $q; done"
        ));
        let unset = advice("a;b", 8, (40_000, 0), None);
        assert!(
            unset.contains("set SPINWIRE_PORTS=7400-7499") && unset.contains("-K 'a;b' ntuple")
        );
    }
}
