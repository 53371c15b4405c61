//! Joining a job, and opening and closing its cores.

use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::{Mutex, PoisonError};

use spinwire::Seat;

use crate::arguments::{handle, needed, out};
use crate::config::spinwire_config;
use crate::core::spinwire_core;
use crate::error::spinwire_result::{self, SPINWIRE_ERR_ARGUMENT};
use crate::error::{Outcome, boundary};

/// A process's cores that have joined their job, and wait for threads.
pub struct spinwire_job(Mutex<Vec<Option<Seat>>>);

fn join(config: Option<&spinwire_config>) -> Outcome<Vec<Seat>> {
    config.map_or_else(|| spinwire_config::from_env()?.join(), spinwire_config::join)
}

/// Joins the job with one core, on this thread. With a NULL `config`, the environment decides.
///
/// The thread's affinity is left alone, unless the `pin` setting is on. A process may join any
/// number of jobs.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_open(
    config: Option<&spinwire_config>,
    core: Option<&mut MaybeUninit<*mut spinwire_core>>,
) -> spinwire_result {
    const SEVERAL: &str = "spinwire_open() opens one core, but SPINWIRE_CORES or --cores asks for \
                           more; a program uses spinwire_join() for several";
    boundary(|| {
        let core = out(core, "core")?;
        // Refusing any earlier would leave other processes waiting in their exchange.
        let seats: Result<[Seat; 1], _> = join(config)?.try_into();
        let [seat] = seats.map_err(|_| SPINWIRE_ERR_ARGUMENT.because(SEVERAL))?;
        *core = handle(spinwire_core::new(seat.open()?));
        Ok(())
    })
}

/// Joins the job with as many cores as the `cores` setting says, and gives that number. `config`
/// may be NULL. Until a core is opened, its peers wait for it.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_join(
    config: Option<&spinwire_config>,
    job: Option<&mut MaybeUninit<*mut spinwire_job>>,
    cores: Option<&mut MaybeUninit<u32>>,
) -> spinwire_result {
    boundary(|| {
        let (job, cores) = (out(job, "job"), out(cores, "cores"));
        let (job, cores, seats) = (job?, cores?, join(config)?);
        *cores = seats.len() as u32;
        *job = handle(spinwire_job(Mutex::new(seats.into_iter().map(Some).collect())));
        Ok(())
    })
}

/// Opens the process's core number `index` on this thread, which may be any. Cores open and close
/// independently of each other, and a thread may have several.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_job_open(
    job: Option<&spinwire_job>,
    index: u32,
    core: Option<&mut MaybeUninit<*mut spinwire_core>>,
) -> spinwire_result {
    boundary(|| {
        let core = out(core, "core")?;
        let mut seats = needed(job, "job")?.0.lock().unwrap_or_else(PoisonError::into_inner);
        let seat = seats.get_mut(index as usize).and_then(Option::take);
        drop(seats);
        let reason = "this process has no such core, or it has been opened already";
        *core =
            handle(spinwire_core::new(seat.ok_or(SPINWIRE_ERR_ARGUMENT.because(reason))?.open()?));
        Ok(())
    })
}

/// Frees it, unless it is NULL. Cores that are open go on, and the others count as lost.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_job_free(job: Option<Box<spinwire_job>>) {
    boundary(|| {
        drop(job);
        Ok(())
    });
}

/// Delivers what has been sent, tells the peers that the core has closed, and frees it with its
/// requests, groups and buffers. Receives are cancelled, and collectives are let finish. After the
/// core's time-out it gives up, and peers count it as lost, as they do if a process exits with a
/// core open.
///
/// The core is gone whatever this returns, except for SPINWIRE_ERR_WRONG_THREAD and
/// SPINWIRE_ERR_IN_CALLBACK. If its thread ends first, its peers wait for it for ever.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_close(core: Option<NonNull<spinwire_core>>) -> spinwire_result {
    boundary(|| {
        let pointer = needed(core, "core")?;
        // SAFETY: a handle is valid until it is freed below, and this is not used after that.
        let core = unsafe { pointer.as_ref() };
        let closed = core.take_state()?.close(core.timeout());
        core.callbacks.finish(core);
        // SAFETY: it came from `handle`. No operation on it is running, since its state could be
        // taken.
        drop(unsafe { Box::from_raw(pointer.as_ptr()) });
        closed
    })
}
