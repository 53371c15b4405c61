//! Passes a greeting round a ring of ranks.
//!
//! ```text
//! cargo build --release --workspace --examples --bins
//! target/release/spinwire run -n 2 --cores 2 -- target/release/examples/ring
//! ```

use spinwire::{Config, Error, Rank, Source, Tag};

fn main() -> Result<(), Error> {
    spinwire::run(Config::from_env()?, |core| {
        let next = Rank((core.rank().0 + 1) % core.size());
        core.send(next, Tag(7), b"hello")?;
        let mut inbox = [0; 64];
        let status = core.recv(Source::Any, Tag(7), &mut inbox)?;
        println!("rank {} got {} bytes from rank {}", core.rank(), status.len, status.rank);
        Ok::<_, Error>(())
    })?;
    Ok(())
}
