//! The `spinwire` command as a program of its own.

use std::process::ExitCode;

fn main() -> ExitCode {
    let mut words = std::env::args_os();
    let name = words.next();
    let program = std::env::current_exe().ok().map(Into::into).or(name);
    spinwire_cli::main(Vec::from_iter(program), words.collect()).into()
}
