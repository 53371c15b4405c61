//! Solves Poisson's equation on a square grid by conjugate gradients, checks the answer against a
//! known solution, and reports where the time went.
//!
//! Each rank has a slab of rows. An iteration takes one halo exchange and two dot products.

mod clock;
mod slab;
mod solver;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;
use spinwire::{Config, Core, Rank};

use clock::Clock;
use slab::Slab;

/// A distributed conjugate-gradient solver. Start it with `spinwire run -n N -- spinwire-cg`.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// Points along each side of the grid
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    grid: u32,
    /// Stop when the residual is this fraction of the first
    #[arg(long, value_name = "X", default_value = "1e-10", value_parser = parse_tolerance)]
    tolerance: f64,
    /// Give up after so many iterations [default: 10 for each point along a side]
    #[arg(long, value_name = "N")]
    max_iterations: Option<u64>,
}

fn parse_tolerance(text: &str) -> Result<f64, &'static str> {
    let tolerance = text.trim().parse().ok().filter(|number| (1e-15..1.0).contains(number));
    tolerance.ok_or("give a number from 1e-15 to below 1, such as 1e-8")
}

type Error = Box<dyn std::error::Error + Send + Sync>;

/// Returns whether the answer is right. Rank 0 prints the report.
fn take_part(core: &mut Core, arguments: &Arguments) -> Result<bool, Error> {
    let (side, ranks) = (arguments.grid as usize, core.size());
    let slab = Slab::new(side, core.world().index(), ranks as usize);
    let most = arguments.max_iterations.unwrap_or(10 * side as u64);
    let mut clock = Clock::new();
    let solution = solver::solve(core, &slab, (arguments.tolerance, most), &mut clock)?;
    let check = solver::check(core, &slab, &solution, arguments.tolerance)?;
    let times = clock.table(core)?;

    let is_right = solution.residual <= arguments.tolerance && check.error <= check.allowed;
    if core.rank() == Rank(0) {
        let (iterations, residual) = (solution.iterations, solution.residual);
        let (worst, at) = (check.worst.value(), check.worst.index() as usize);
        let report = format!(
            "{side} x {side} grid, {ranks} ranks: {iterations} iterations, relative residual {residual:.2e}\n\
             error {:.2e}, where {:.2e} is allowed; largest at a point {worst:.2e}, in row {}, column {}\n\
             the answer is {}\n\n{times}",
            check.error,
            check.allowed,
            at / side,
            at % side,
            if is_right {
                "right"
            } else {
                "WRONG: the solver has not converged to the known solution"
            },
        );
        std::io::stdout().write_all(report.as_bytes())?;
    }
    // A launcher ends the job when one rank fails, so none leaves before the report is out.
    core.barrier()?;
    Ok(is_right)
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let config = Config::from_env().map_err(Error::from);
    match config.and_then(|config| spinwire::run(config, |core| take_part(core, &arguments))) {
        Ok(verdicts) if verdicts.contains(&false) => ExitCode::FAILURE,
        Ok(_) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("spinwire-cg: {error}");
            let is_setting = matches!(error.downcast_ref(), Some(spinwire::Error::Setting { .. }));
            ExitCode::from(if is_setting { 2 } else { 1 })
        }
    }
}
