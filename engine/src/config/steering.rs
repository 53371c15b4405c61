//! The settings that steer datagrams through a network.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};

use super::Ports;
use super::settings::{Config, GID, SERVICE_LEVEL_FILE};
use super::sources::read_text;
use super::value::number;
use crate::error::{Error, Result};

pub(super) const MAX_SERVICE_LEVEL: u8 = 15;

/// A port, as a file of service levels names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum End {
    Lid(u16),
    Gid(Ipv6Addr),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GidChoice {
    Index(u32),
    Address(Ipv6Addr),
}

#[derive(Clone, Debug, Default)]
#[cfg_attr(not(feature = "verbs"), allow(dead_code, reason = "it is checked all the same"))]
pub(crate) struct Steering {
    pub ports: Ports,
    pub traffic_class: Option<u8>,
    pub is_relaxed: bool,
    pub partition_key: Option<u16>,
    pub gid: Option<GidChoice>,
    service_level: u8,
    /// By source, if the line has one, and destination.
    service_levels: HashMap<(Option<End>, End), u8>,
}

impl Steering {
    /// The numbers in `config` are known to be in range.
    pub(super) fn new(config: &Config) -> Result<Steering> {
        let gid = match config.gid.trim() {
            "" => None,
            text => Some(gid_choice(text).map_err(|problem| Error::setting(GID, problem))?),
        };
        let service_levels = match &config.service_level_file {
            path if path.as_os_str().is_empty() => Ok(HashMap::new()),
            path => read_text(path).and_then(|text| {
                service_levels(&text).map_err(|problem| format!("in {path:?}, {problem}"))
            }),
        };
        Ok(Steering {
            ports: config.ports.clone(),
            traffic_class: config.traffic_class,
            is_relaxed: config.relaxed_ordering,
            partition_key: config.partition_key,
            gid,
            service_level: config.service_level,
            service_levels: service_levels
                .map_err(|problem| Error::setting(SERVICE_LEVEL_FILE, problem))?,
        })
    }

    /// The level between two ports that go by these names. A line with a source comes first.
    #[cfg(any(test, feature = "verbs"))]
    pub fn service_level(&self, from: &[End], to: &[End]) -> u8 {
        let sources = from.iter().copied().map(Some).chain([None]);
        let mut pairs = sources.flat_map(|from| to.iter().map(move |&to| (from, to)));
        pairs.find_map(|pair| self.service_levels.get(&pair).copied()).unwrap_or(self.service_level)
    }
}

fn address(text: &str) -> Option<Ipv6Addr> {
    match text.parse().ok()? {
        IpAddr::V4(ip) => Some(ip.to_ipv6_mapped()),
        IpAddr::V6(ip) => Some(ip),
    }
}

fn gid_choice(text: &str) -> Result<GidChoice, String> {
    let choice = address(text).map(GidChoice::Address).or(number(text).ok().map(GidChoice::Index));
    choice.ok_or_else(|| format!("{text:?} is neither an index nor an address"))
}

fn end(text: &str) -> Result<End, String> {
    let lid = number(text).ok().and_then(|lid| lid.try_into().ok()).map(End::Lid);
    lid.or(address(text).map(End::Gid))
        .ok_or_else(|| format!("{text:?} is neither a LID nor a GID"))
}

fn service_levels(text: &str) -> Result<HashMap<(Option<End>, End), u8>, String> {
    let mut levels = HashMap::new();
    for (line, text) in (1..).zip(text.lines()) {
        let text = text.split('#').next().unwrap_or_default();
        let words: Vec<_> =
            text.split(|c: char| c == ',' || c.is_whitespace()).filter(|w| !w.is_empty()).collect();
        let mut add = |from: Option<&str>, to, level| {
            let level =
                number(level).ok().filter(|&level| level <= MAX_SERVICE_LEVEL.into()).ok_or_else(
                    || format!("{level:?} is not a service level from 0 to {MAX_SERVICE_LEVEL}"),
                )? as u8;
            match levels.insert((from.map(end).transpose()?, end(to)?), level) {
                Some(earlier) if earlier != level => {
                    Err(format!("an earlier line gives level {earlier}"))
                }
                _ => Ok(()),
            }
        };
        let added = match words[..] {
            [] => Ok(()),
            [to, level] => add(None, to, level),
            [from, to, level] => add(Some(from), to, level),
            _ => Err("write `[SOURCE] DESTINATION LEVEL`".into()),
        };
        added.map_err(|problem| format!("line {line}: {problem}"))?;
    }
    Ok(levels)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_with_a_source_beats_one_without_and_that_the_default() {
        let text = "# torus\n0x10 3\n 7, 16 ,5 # from here\n\n10.0.0.2\t2\n";
        let steering = Steering {
            service_level: 1,
            service_levels: service_levels(text).unwrap(),
            ..Steering::default()
        };
        let level = |from, to| steering.service_level(&[End::Lid(from)], &[to]);
        assert_eq!(
            [level(7, End::Lid(16)), level(8, End::Lid(16)), level(7, End::Lid(17))],
            [5, 3, 1]
        );
        assert_eq!(level(7, End::Gid("::ffff:10.0.0.2".parse().unwrap())), 2);
    }

    #[test]
    fn a_bad_line_is_named() {
        for (text, expected) in [
            ("1 2\n3 16", "line 2: \"16\" is not a service level from 0 to 15"),
            ("node1 2", "line 1: \"node1\" is neither a LID nor a GID"),
            ("1 2\n0x1 3", "line 2: an earlier line gives level 2"),
            ("5", "line 1: write `[SOURCE] DESTINATION LEVEL`"),
        ] {
            assert_eq!(service_levels(text).unwrap_err(), expected);
        }
    }

    #[test]
    fn fuzz_service_levels() {
        let samples = ["# note\n7 3\n5 0x7 2\nfe80::1 10.0.0.1 15\n"];
        crate::tests::fuzz::fuzz_text(&samples, 1.0, |text| service_levels(text).is_ok());
    }
}
