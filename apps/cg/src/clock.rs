//! Where the time goes.

use std::time::Instant;

use spinwire::{Core, Op, Result};

#[derive(Clone, Copy)]
pub enum Part {
    Stencil,
    Vectors,
    Halo,
    Allreduce,
}

/// In the order of [`Part`]. The last two include waiting for slower ranks.
const NAMES: [&str; 4] = ["stencil", "vector work", "halo exchange", "allreduce"];

pub struct Clock {
    last: Instant,
    seconds: [f64; NAMES.len()],
}

impl Clock {
    pub fn new() -> Clock {
        Clock { last: Instant::now(), seconds: [0.0; NAMES.len()] }
    }

    pub fn restart(&mut self) {
        *self = Clock::new();
    }

    /// Puts the time since the last call down to `part`.
    pub fn charge(&mut self, part: Part) {
        let before = std::mem::replace(&mut self.last, Instant::now());
        self.seconds[part as usize] += (self.last - before).as_secs_f64();
    }

    /// A collective that sums up all ranks' clocks.
    pub fn table(&self, core: &mut Core) -> Result<String> {
        let (mut least, mut sum, mut most) = (self.seconds, self.seconds, self.seconds);
        core.allreduce(&mut least, Op::Min)?;
        core.allreduce(&mut sum, Op::Sum)?;
        core.allreduce(&mut most, Op::Max)?;
        let all = sum.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        let line = |(part, name): (usize, &&str)| {
            let mean = sum[part] / f64::from(core.size());
            let [least, mean, most] = [least[part], mean, most[part]].map(|seconds| seconds * 1e3);
            format!(
                "{name:<14}{least:>10.3}{mean:>10.3}{most:>10.3}{:>7.1}%\n",
                100.0 * sum[part] / all
            )
        };
        let titles = format!(
            "{:<14}{:>10}{:>10}{:>10}{:>8}\n",
            "ms on a rank", "least", "mean", "most", "share"
        );
        Ok(NAMES.iter().enumerate().map(line).fold(titles, |table, line| table + &line))
    }
}
