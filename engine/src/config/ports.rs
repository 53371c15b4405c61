//! The ports that sockets take when nobody names one.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::ops::RangeInclusive;

use super::PORTS;
use super::value::Value;

/// A range of ports, or without one, any that the kernel picks.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Ports(Option<RangeInclusive<u16>>);

impl Ports {
    pub(super) fn check(&self) -> Result<(), String> {
        match &self.0 {
            Some(range) if range.is_empty() || *range.start() == 0 => {
                Err(format!("is {}, but must run upwards from 1 or more", self.show()))
            }
            _ => Ok(()),
        }
    }

    pub fn range(&self) -> Option<RangeInclusive<u16>> {
        self.0.clone()
    }

    /// Each port of the range once, in an order that `seed` decides.
    pub fn starting_at(&self, seed: usize) -> Option<impl Iterator<Item = u16> + use<>> {
        let range = self.0.clone()?;
        let len = range.len();
        Some(range.cycle().skip(seed % len.max(1)).take(len))
    }

    /// Calls `bind` with `port`, or if that is 0, with ports of the range until one is free.
    ///
    /// It starts at random, as the kernel does, so that a new socket seldom gets the datagrams that
    /// were meant for one that has just closed.
    pub fn bind<T>(&self, port: u16, bind: impl FnMut(u16) -> io::Result<T>) -> io::Result<T> {
        self.bind_for(false, port, bind)
    }

    /// The same, but for AF_XDP it starts at the first, since each port goes with a queue.
    pub fn bind_for<T>(
        &self,
        is_xdp: bool,
        port: u16,
        mut bind: impl FnMut(u16) -> io::Result<T>,
    ) -> io::Result<T> {
        let start = if is_xdp { 0 } else { RandomState::new().hash_one(()) as usize };
        let Some(ports) = self.starting_at(start).filter(|_| port == 0) else {
            return bind(port);
        };
        for port in ports {
            match bind(port) {
                Err(error) if error.kind() == ErrorKind::AddrInUse => {}
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    let problem = format!("port {port} of {PORTS} is not allowed: {error}");
                    return Err(io::Error::new(error.kind(), problem));
                }
                outcome => return outcome,
            }
        }
        let problem = format!("every port is taken in {PORTS}={}", self.show());
        Err(io::Error::new(ErrorKind::AddrInUse, problem))
    }
}

impl Value for Ports {
    type Given = RangeInclusive<u16>;

    fn given(range: RangeInclusive<u16>) -> Ports {
        Ports(Some(range))
    }

    /// Firewalls write a range with `-` or `:`, and word processors with a dash.
    fn read(text: &str) -> Result<Ports, String> {
        if text.is_empty() {
            return Ok(Ports(None));
        }
        let ends = ["-", ":", "\u{2013}", ".."].into_iter().find_map(|mark| text.split_once(mark));
        let (first, last) = ends.unwrap_or((text, text));
        match (first.trim().parse(), last.trim().parse()) {
            (Ok(first), Ok(last)) => Ok(Ports(Some(first..=last))),
            _ => Err(format!("{text:?} is not a range of ports up to 65535, such as 7400-7499")),
        }
    }

    fn number(&self) -> Option<u64> {
        None
    }

    fn show(&self) -> String {
        self.0.as_ref().map(|it| format!("{}-{}", it.start(), it.end())).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_one_free_port_is_found_and_a_full_range_is_named() {
        let ports = Ports::given(65530..=65535);
        let only = |free| {
            move |port| if port == free { Ok(port) } else { Err(ErrorKind::AddrInUse.into()) }
        };
        for free in 65530..=65535 {
            assert_eq!(ports.bind(0, only(free)).unwrap(), free);
        }
        assert_eq!(ports.bind(80, only(80)).unwrap(), 80);
        assert_eq!(Ports::default().bind(0, only(0)).unwrap(), 0);
        let message = ports.bind(0, only(80)).unwrap_err().to_string();
        assert_eq!(message, "every port is taken in SPINWIRE_PORTS=65530-65535");
    }
}
