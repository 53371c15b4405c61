//! Where settings come from as text: a TOML file, the environment, which wins, and C programs.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Read;

use super::settings::{Config, MPI_ANY_FABRIC, SETTINGS, Setting};
use super::value::{nearest, unknown};
use crate::error::{Error, Result};
use crate::names::FabricKind;

/// A table of service levels for thousands of ports fits.
const MAX_FILE: u64 = 64 << 20;

const PREFIX: &str = "SPINWIRE_";
const CONFIG: &str = "SPINWIRE_CONFIG";

/// The process's variables.
#[derive(Clone)]
pub(crate) struct Environment(BTreeMap<String, OsString>);

impl Environment {
    pub fn new<T: Into<OsString>>(variables: impl IntoIterator<Item = (T, T)>) -> Environment {
        let named = |(name, value): (T, T)| Some((name.into().into_string().ok()?, value.into()));
        Environment(variables.into_iter().filter_map(named).collect())
    }

    /// A variable without the spaces around it, unless that leaves nothing.
    pub fn get(&self, name: &'static str) -> Result<Option<&str>> {
        let Some(value) = self.0.get(name) else { return Ok(None) };
        let text = value.to_str().ok_or_else(|| Error::setting(name, "is not valid UTF-8"))?;
        Ok(Some(text.trim()).filter(|text| !text.is_empty()))
    }

    pub(super) fn remove(&mut self, name: &str) {
        self.0.remove(name);
    }

    pub(super) fn apply(&self, config: &mut Config) -> Result<()> {
        self.look_for_slips()?;
        if let Some(path) = self.get(CONFIG)? {
            apply_file(config, path)?;
        }
        for setting in SETTINGS {
            if let Some(text) = self.get(setting.variable)? {
                (setting.read)(config, text)
                    .map_err(|problem| Error::setting(setting.variable, problem))?;
            }
        }
        Ok(())
    }

    /// A name that is close to a setting's is a mistake. Any other may be the program's own.
    fn look_for_slips(&self) -> Result<()> {
        let valid = || SETTINGS.iter().map(|setting| setting.variable).chain([CONFIG]);
        for name in self.0.keys().filter(|&name| !valid().any(|variable| variable == name)) {
            let upper = name.to_uppercase();
            let Some(rest) = upper.strip_prefix(PREFIX) else { continue };
            let meant = nearest(rest, valid().map(|variable| &variable[PREFIX.len()..]));
            match valid().find(|variable| Some(&variable[PREFIX.len()..]) == meant) {
                // Short names are one letter from too many others to be sure.
                Some(meant)
                    if upper == meant
                        || (rest.len() > 4 && strsim::damerau_levenshtein(&upper, meant) <= 2) =>
                {
                    return Err(Error::setting(
                        meant,
                        format!("{name:?} is set, which looks like a slip for it"),
                    ));
                }
                Some(meant) => tracing::warn!(
                    "{name:?} is not a setting, and is ignored (did you mean {meant}?)"
                ),
                None => tracing::warn!("{name:?} is not a setting, and is ignored"),
            }
        }
        Ok(())
    }
}

impl Config {
    /// An empty value stands for the default.
    pub(crate) fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let setting = find(name).map_err(|problem| Error::setting("name", problem))?;
        let text = Some(value.trim()).filter(|text| !text.is_empty()).unwrap_or(setting.default);
        (setting.read)(self, text).map_err(|problem| Error::setting(setting.variable, problem))
    }

    pub(crate) fn number(&self, name: &str) -> Result<u64> {
        let setting = find(name).map_err(|problem| Error::setting("name", problem))?;
        let asks_for_udp =
            || self.fabric_selection().is_ok_and(|it| it.asks_for(FabricKind::Udp.name()));
        if setting.variable == MPI_ANY_FABRIC && asks_for_udp() {
            return Ok(1);
        }
        (setting.number)(self).ok_or_else(|| Error::setting(setting.variable, "holds no number"))
    }
}

/// The setting with this name, with or without the prefix.
fn find(name: &str) -> Result<&'static Setting, String> {
    let tidy = name.trim().to_lowercase().replace('-', "_");
    let key = tidy.strip_prefix("spinwire_").unwrap_or(&tidy);
    let setting = SETTINGS.iter().find(|setting| setting.key == key);
    setting.ok_or_else(|| unknown("setting", key, SETTINGS.iter().map(|setting| setting.key)))
}

/// The text of a file that a person wrote, without a byte order mark.
pub(crate) fn read_text(path: impl AsRef<std::path::Path>) -> Result<String, String> {
    let path = path.as_ref();
    let mut bytes = Vec::new();
    crate::sys::stdio::reserve();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot read {path:?}: {error}"))?;
    if bytes.len() as u64 > MAX_FILE {
        return Err(format!("{path:?} is longer than the limit of {} MiB", MAX_FILE >> 20));
    }
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text =
        text.ok_or_else(|| format!("{path:?} is not UTF-8 text; save it in that encoding"))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

fn apply_file(config: &mut Config, path: &str) -> Result<()> {
    let text = read_text(path).map_err(|problem| Error::setting(CONFIG, problem))?;
    apply_toml(config, &text)
        .and_then(|()| config.parse().map(drop).map_err(|error| error.to_string()))
        .map_err(|problem| Error::setting(CONFIG, format!("in {path:?}, {problem}")))
}

fn apply_toml(config: &mut Config, text: &str) -> Result<(), String> {
    // The parser's own display would quote the line, which may hold the key.
    let table: toml::Table = text.parse().map_err(|error: toml::de::Error| {
        let before = text.bytes().take(error.span().map_or(0, |span| span.start));
        let line = 1 + before.filter(|&byte| byte == b'\n').count();
        format!(
            "line {line}: {}; write `name = value`, with quotes round text and times",
            error.message()
        )
    })?;
    let mut seen = Vec::new();
    for (name, value) in &table {
        let setting = find(name)?;
        if seen.contains(&setting.key) {
            return Err(format!("{} is set twice", setting.key));
        }
        seen.push(setting.key);
        let leaves_out =
            |item: &toml::Value| item.as_str().is_some_and(|item| item.trim().starts_with('^'));
        if value
            .as_array()
            .is_some_and(|list| list.iter().any(leaves_out) && !list.iter().all(leaves_out))
        {
            return Err(format!("{} mixes names to use with names to leave out", setting.key));
        }
        let text = as_text(value)
            .ok_or_else(|| format!("{} must be text, a number or a list", setting.key))?;
        if !text.trim().is_empty() {
            (setting.read)(config, text.trim())
                .map_err(|problem| format!("{}: {problem}", setting.key))?;
        }
    }
    Ok(())
}

/// What a variable with the same meaning would hold.
fn as_text(value: &toml::Value) -> Option<String> {
    match value {
        toml::Value::String(text) => Some(text.clone()),
        toml::Value::Integer(number) => Some(number.to_string()),
        toml::Value::Float(number) => Some(number.to_string()),
        toml::Value::Boolean(switch) => Some(switch.to_string()),
        toml::Value::Array(list) => {
            Some(list.iter().map(as_text).collect::<Option<Vec<_>>>()?.join(","))
        }
        toml::Value::Datetime(_) | toml::Value::Table(_) => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_every_setting_and_a_file_of_them() {
        use crate::tests::fuzz::fuzz_text;
        let file = "cores = 2\npin = false\npeer_timeout = \"1.5s\"\nfabric = [\"shm\", \"udp\"]\n";
        fuzz_text(&[file], 0.5, |text| {
            let mut config = Config::default();
            apply_toml(&mut config, text).is_ok() && config.check().is_ok()
        });
        let values = [
            "2",
            "0x8001",
            "4KiB",
            "1.5s",
            "off",
            "^shm,udp",
            "loss=1%,seed=7",
            "fe80::1",
            "sleep",
        ];
        fuzz_text(&values, 0.2, |text| {
            // The one that names a file would open whatever the text names.
            let settings = SETTINGS.iter().filter(|setting| !setting.key.ends_with("_file"));
            let takes = |setting: &&Setting| {
                let mut config = Config::default();
                let is_read = config.set(setting.key, text).is_ok();
                is_read && config.check().is_ok() && !config.changes().is_empty()
            };
            // Three take any text.
            settings.filter(takes).count() > 3
        });
    }

    #[test]
    fn an_endless_file_is_refused() {
        assert_eq!(
            read_text("/dev/zero").unwrap_err(),
            "\"/dev/zero\" is longer than the limit of 64 MiB"
        );
    }
}
