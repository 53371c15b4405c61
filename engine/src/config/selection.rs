//! Lists that pick names (`a,b`) or leave them out (`^a,b`).

use crate::error::{Error, Result};

#[derive(Clone, Debug)]
pub(crate) struct Selection {
    names: Vec<String>,
    excludes: bool,
}

impl Selection {
    /// Letter case and spaces do not matter. An empty list allows everything.
    pub fn parse(setting: &'static str, text: &str) -> Result<Selection> {
        let text = text.trim();
        let excludes = text.is_empty() || text.starts_with('^');
        if !excludes && text.contains('^') {
            let problem = format!("{text:?} mixes names to use with names to leave out");
            return Err(Error::setting(setting, problem));
        }
        let names = text
            .split(|c: char| c == ',' || c == '^' || c.is_whitespace())
            .filter(|name| !name.is_empty())
            .map(str::to_lowercase);
        Ok(Selection { names: names.collect(), excludes })
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.names.iter().map(String::as_str)
    }

    /// Whether a thing that goes by all of these names may be used.
    pub fn allows(&self, aliases: &[&str]) -> bool {
        let listed = |alias: &&str| self.names().any(|name| name.eq_ignore_ascii_case(alias));
        aliases.iter().any(listed) != self.excludes
    }

    /// Whether it is named among those to use, and not merely allowed.
    pub fn asks_for(&self, name: &str) -> bool {
        self.insists() && self.allows(&[name])
    }

    pub fn add(&mut self, name: &str) {
        self.names.push(name.into());
    }

    /// Whether the list names what to use, so that going without is a failure.
    pub fn insists(&self) -> bool {
        !self.excludes
    }
}
