//! Solves Laplace's equation on a square grid by Jacobi's method.
//!
//! Each rank has a block of the grid. A step takes one halo exchange, which the work on the block's
//! inner cells overlaps, and one allreduce. `solver.rs` has all of the communication.

#![forbid(unsafe_code)]

mod block;
mod solver;

use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, ValueEnum};
use spinwire::{Config, Core, Rank};

/// A distributed Jacobi solver. Start it with `spinwire run -n N -- spinwire-stencil`.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// Cells along each side of the grid
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    size: u32,
    /// Steps to take
    #[arg(long, value_name = "N", default_value_t = 1000)]
    steps: u64,
    /// How to print the result
    #[arg(long, value_enum, default_value_t = Format::Text, ignore_case = true)]
    format: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
}

type Error = Box<dyn std::error::Error + Send + Sync>;

/// Rank 0 prints the result.
fn take_part(core: &mut Core, &Arguments { size, steps, format }: &Arguments) -> Result<(), Error> {
    // Every block needs a cell. With no more members than a side has cells, any grid of them will do.
    let takes_part = core.rank().0 < size;
    let group = core.world().split(core, takes_part.into(), 0)?;
    let solution =
        takes_part.then(|| solver::solve(core, &group, size as usize, steps)).transpose()?;
    if let Some(solver::Solution { checksum, residual, time }) =
        solution.filter(|_| core.rank() == Rank(0))
    {
        let (ranks, step_ns) = (core.size(), time.as_nanos() as f64 / steps.max(1) as f64);
        let report = match format {
            Format::Text => format!(
                "{size} x {size} cells, {ranks} ranks, {steps} steps of {:.2} us\n\
                 residual {residual:.6e}, checksum {checksum}",
                step_ns / 1e3
            ),
            Format::Json => serde_json::json!({
                "size": size, "ranks": ranks, "steps": steps,
                "step_ns": step_ns, "residual": residual, "checksum": checksum,
            })
            .to_string(),
        };
        writeln!(std::io::stdout(), "{report}")?;
    }
    Ok(())
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let config = Config::from_env().map_err(Error::from);
    match config.and_then(|config| spinwire::run(config, |core| take_part(core, &arguments))) {
        Ok(_) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("spinwire-stencil: {error}");
            let is_setting = matches!(error.downcast_ref(), Some(spinwire::Error::Setting { .. }));
            ExitCode::from(if is_setting { 2 } else { 1 })
        }
    }
}
