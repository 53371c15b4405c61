//! The host's own noise: a pinned thread reads the clock again and again, and does nothing else.
//!
//! That is a second thread on the core's CPU. The core sleeps meanwhile, so that its progress
//! thread, which would be noise too, sleeps as well.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use spinwire::Core;

use crate::Error;
use crate::measuring::clock;
use crate::measuring::recorder::Recorder;
use crate::measuring::system::Noise;
use crate::measuring::timing::Timing;
use crate::plan::{Length, Plan};

pub(crate) fn take_part(core: &mut Core, plan: &Plan) -> Result<(Vec<Timing>, Noise), Error> {
    let (cpu, waker, is_done) = (core.cpu(), core.waker(), AtomicBool::new(false));
    core.barrier()?;
    std::thread::scope(|scope| {
        let spinner = scope.spawn(|| {
            // The core takes a moment to fall asleep.
            std::thread::sleep(Duration::from_millis(20));
            let before = Noise::so_far(cpu);
            let timings = plan.sizes_in_turn().map(|_| spin(plan)).collect();
            let noise = Noise::so_far(cpu).since(&before);
            is_done.store(true, Ordering::Release);
            waker.wake();
            (timings, noise)
        });
        while !is_done.load(Ordering::Acquire) {
            core.idle()?;
        }
        Ok(spinner.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

fn spin(plan: &Plan) -> Timing {
    let mut recorder = Recorder::start(plan);
    let (most, longest) = match plan.length {
        Length::Iterations(total) => (total, u64::MAX),
        Length::Time(total) => (u64::MAX, total.as_nanos().try_into().unwrap_or(u64::MAX)),
    };
    let start = clock::now();
    let (mut last, mut iterations) = (start, 0);
    while iterations == 0 || (iterations < most && last - start < longest) {
        let now = clock::now();
        recorder.record(now - std::mem::replace(&mut last, now), now);
        iterations += 1;
    }
    let elapsed = Duration::from_nanos(last - start);
    Timing { iterations, elapsed, samples: recorder.finish(), ..Timing::default() }
}
