//! Manual pages and shell completions, from the definitions that parse the command line.

use std::io::{self, Write};
use std::path::Path;

use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;

use crate::{Arguments, Failure, print};

pub const MORE: &str = "\
Settings come from SPINWIRE_ variables, and from the TOML file that SPINWIRE_CONFIG names. They are \
listed in docs/settings.md, and docs/guide.md is the place to start. An installation has both in \
share/doc/spinwire.

The exit status is 0, 1 for a failure, or 2 for a wrong call or setting.";

pub fn print_completions(shell: Shell) -> Result<(), Failure> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "spinwire", &mut script);
    print(&String::from_utf8_lossy(&script))
}

pub fn write_pages(folder: &Path) -> Result<(), Failure> {
    let mut command = Arguments::command().disable_help_subcommand(true);
    command.build();
    std::fs::create_dir_all(folder)
        .and_then(|()| write_page(&command, folder))
        .map_err(|error| Failure::Failed(format!("cannot write the pages to {folder:?}: {error}")))
}

/// And those of its subcommands.
fn write_page(command: &Command, folder: &Path) -> io::Result<()> {
    let man = Man::new(command.clone()).source(concat!("spinwire ", env!("CARGO_PKG_VERSION")));
    let mut page = Vec::new();
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    // The generator's own synopsis leaves out the values of options.
    let usage = command.clone().render_usage().to_string().replace('-', "\\-");
    let usage = Vec::from_iter(usage.trim_start_matches("Usage:").lines().map(str::trim));
    writeln!(page, ".SH SYNOPSIS\n{}", usage.join("\n.br\n"))?;
    man.render_options_section(&mut page)?;
    if command.has_subcommands() {
        man.render_subcommands_section(&mut page)?;
    }
    writeln!(
        page,
        ".SH NOTES\n{MORE}\n.SH SEE ALSO\nspinwire(1), and for the C library spinwire.h"
    )?;
    std::fs::write(folder.join(man.get_filename()), page)?;
    command.get_subcommands().try_for_each(|command| write_page(command, folder))
}
