//! A thread for each core of the process.

use std::sync::Mutex;

use super::core::Core;
use super::seat::Seat;
use super::seat::join;
use crate::config::Config;
use crate::error::{During, Error};
use crate::sys::thread::explain_failed_start;

/// Joins the job, runs `program` once on each of this process's cores, and closes them. Returns
/// what it returned, in order of rank.
///
/// Each core has a pinned thread. If `program` fails or panics on one, its peers count that core
/// as lost. When all have ended, the first panic is resumed, or the first error is returned.
pub fn run<T, E>(
    config: Config,
    program: impl Fn(&mut Core) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E>
where
    T: Send,
    E: From<Error> + Send,
{
    run_seats(join(config)?, program)
}

pub(crate) fn run_seats<T: Send, E: From<Error> + Send>(
    seats: Vec<Seat>,
    program: impl Fn(&mut Core) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    // The first error in time is the cause, and later ones are mostly its echoes.
    let first_error = Mutex::new(None);
    let note = |error: E| _ = first_error.lock().map(|mut first| _ = first.get_or_insert(error));
    let serve = |seat: Seat| {
        let mut core = seat.open().map_err(|error| note(error.into())).ok()?;
        let Ok(value) = program(&mut core).map_err(note) else {
            core.fail();
            return None;
        };
        core.close().map_err(|error| note(error.into())).ok().map(|()| value)
    };
    let ended: Vec<_> = std::thread::scope(|scope| {
        let start = |seat: Seat| {
            let thread = std::thread::Builder::new().name(format!("spinwire-{}", seat.rank()));
            let started = thread.spawn_scoped(scope, || serve(seat)).map_err(explain_failed_start);
            let started = started.during("start a core's thread");
            started.map_err(|error| note(error.into())).ok()
        };
        let threads: Vec<_> = seats.into_iter().filter_map(start).collect();
        threads.into_iter().map(|thread| thread.join()).collect()
    });
    let resume = |ended: std::thread::Result<_>| {
        ended.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    };
    let values = ended.into_iter().filter_map(resume).collect();
    first_error.into_inner().ok().flatten().map_or(Ok(values), Err)
}
