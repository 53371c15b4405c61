//! A page that stands alone. All that goes into it as text is escaped here.

use std::fmt::{self, Display, Write};

use super::Setting;
use super::text::{Table, plain};

/// Displays as text, between tags or in a quoted attribute.
pub(crate) struct Text<T>(pub T);

impl<T: Display> Display for Text<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        plain(&self.0.to_string()).chars().try_for_each(|c| match c {
            '<' | '>' | '&' | '"' | '\'' => write!(f, "&#{};", u32::from(c)),
            _ => f.write_char(c),
        })
    }
}

pub(crate) struct Page(String);

impl Page {
    pub fn new(title: &str) -> Page {
        let (title, style) = (Text(title), include_str!("style.css"));
        Page(format!(
            r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>spinwire: {title}</title>
<style>
{style}</style>
<h1>{title}</h1>
"#
        ))
    }

    /// For markup of this crate's own making.
    pub fn raw(&mut self, markup: impl Display) {
        let _ = writeln!(self.0, "{markup}");
    }

    /// `tag` may have attributes after a space.
    pub fn element(&mut self, tag: &'static str, text: impl Display) {
        let name = tag.split(' ').next().unwrap_or(tag);
        self.raw(format_args!("<{tag}>{}</{name}>", Text(text)));
    }

    pub fn table(&mut self, table: &Table) {
        let class = |title: &str| if title.starts_with('<') { r#" class="words""# } else { "" };
        self.raw(r#"<div class="scroll"><table><tr>"#);
        for title in &table.titles {
            self.raw(format_args!("<th{}>{}", class(title), Text(title.trim_start_matches('<'))));
        }
        for row in &table.rows {
            self.0 += "<tr>";
            for (cell, title) in row.iter().zip(&table.titles) {
                let _ = write!(self.0, "<td{}>{}", class(title), Text(cell));
            }
            self.0 += "\n";
        }
        self.raw("</table></div>");
    }

    /// Ends it with the machines and the settings.
    pub fn finish(mut self, setting: &Setting) -> String {
        self.element("h2", "Machines and settings");
        let machines = setting.machines.iter().map(|it| {
            vec![it.host.clone(), it.cpu.clone(), it.cpus.to_string(), it.kernel.clone()]
        });
        self.table(&Table::new(&["<host", "<processor", "CPUs", "<kernel"], machines));
        let facts = [
            ("command", &*setting.command),
            ("date", &setting.date),
            ("spinwire", setting.version),
        ];
        let facts =
            facts.into_iter().chain(setting.settings.iter().map(|(name, value)| (*name, &**value)));
        self.table(&Table::new(
            &["<setting", "<value"],
            facts.map(|(name, value)| vec![name.into(), value.into()]),
        ));
        self.element(r#"p class="note""#, "Settings that are not listed were at their defaults.");
        self.0 + "</html>\n"
    }
}
