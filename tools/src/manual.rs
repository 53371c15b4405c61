//! Manual pages and shell completions, from the definitions that parse the command line.

use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;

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
    std::fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(Arguments::command(), folder))
        .map_err(|error| Failure::Failed(format!("cannot write the pages to {folder:?}: {error}")))
}
