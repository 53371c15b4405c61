//! How far a run has got, for another thread to show.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

const WIDTH: usize = 16;

#[derive(Debug)]
struct Step {
    what: String,
    /// Its index, and the number of steps.
    place: (usize, usize),
    began: Instant,
    expected: Option<Duration>,
}

/// Clones share it. It is written only between measurements.
#[derive(Clone, Debug, Default)]
pub struct Progress(Arc<(AtomicBool, Mutex<Option<Step>>)>);

impl Progress {
    /// This is the process that reports.
    pub(crate) fn show(&self) {
        self.0.0.store(true, Relaxed);
    }

    pub(crate) fn begin(&self, what: String, place: (usize, usize), expected: Option<Duration>) {
        let step = Step { what, place, began: Instant::now(), expected };
        *self.0.1.lock().unwrap_or_else(PoisonError::into_inner) = Some(step);
    }

    /// A short line with a bar, if this process has anything to show.
    pub fn line(&self) -> Option<String> {
        let step = self.0.1.lock().unwrap_or_else(PoisonError::into_inner);
        let Step { what, place: (index, steps), began, expected } =
            step.as_ref().filter(|_| self.0.0.load(Relaxed))?;
        let within = expected.map_or(0.0, |time| began.elapsed().div_duration_f64(time).min(1.0));
        let done = (*index as f64 + within) / *steps as f64;
        let bar = "#".repeat((done * WIDTH as f64) as usize);
        Some(format!("[{bar:<WIDTH$}] {:3.0}% {what}", 100.0 * done))
    }
}
