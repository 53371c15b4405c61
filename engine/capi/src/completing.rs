//! Waiting for many requests: in a list, or through the completion queue.

use std::mem::MaybeUninit;

use spinwire::{Error, Waitable};

use crate::arguments::{array, out, results};
use crate::core::{Kept, enter, spinwire_core};
use crate::error::spinwire_result::{self, SPINWIRE_OK};
use crate::error::{Fault, Outcome};
use crate::messages::{Report, spinwire_status};
use crate::requests::{By, SPINWIRE_NO_WAIT, options, spinwire_flags, spinwire_request};

impl Kept {
    /// What a list of requests stands for, if none is stale. Those that are 0 are `None`.
    fn listed<'a>(
        &'a self,
        requests: &'a [spinwire_request],
    ) -> Outcome<impl Iterator<Item = Option<&'a dyn Waitable>> + Clone> {
        let listed = requests.iter().map(|&request| (request != 0).then(|| self.waitable(request)));
        listed.clone().flatten().try_for_each(|started| started.map(drop))?;
        Ok(listed.map(|started| started?.ok()))
    }
}

/// Waits until one of the requests has ended, and gives the lowest such index. It releases none.
/// Those that are 0 or idle are passed over.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_wait_any(
    core: Option<&spinwire_core>,
    requests: *const spinwire_request,
    count: usize,
    index: Option<&mut MaybeUninit<usize>>,
) -> spinwire_result {
    let index = out(index, "index");
    enter(core, |core, kept| {
        // SAFETY: it is the caller's array for the length of the call.
        let (index, requests) = (index?, unsafe { array(requests, count, "requests") }?);
        *index = core.wait_any_of(kept.listed(requests)?)?;
        Ok(())
    })
}

/// Does spinwire_wait() for each of the requests, and returns the first error. Those that are 0 are
/// passed over, and those that it releases become 0. Callbacks run meanwhile.
///
/// `statuses` and `outcomes` may be NULL. Otherwise they get one entry for each request, also after an
/// error. After SPINWIRE_ERR_TIMED_OUT, the requests with that outcome go on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_wait_all(
    core: Option<&spinwire_core>,
    requests: *mut spinwire_request,
    count: usize,
    statuses: *mut spinwire_status,
    outcomes: *mut spinwire_result,
) -> spinwire_result {
    enter(core, |core, kept| {
        // SAFETY: they are the caller's arrays for the length of the call.
        kept.listed(unsafe { array(requests, count, "requests") }?).map(drop)?;
        // SAFETY: as above.
        let (mut statuses, mut outcomes) =
            unsafe { (results(statuses, count), results(outcomes, count)) };
        let mut first: Outcome = Ok(());
        for at in 0..count {
            // SAFETY: the array has been checked, and the caller lets it be written.
            let request = unsafe { &mut *requests.add(at) };
            let report = Report::to(statuses.as_mut().map(|statuses| &mut statuses[at]));
            let waited = kept.waitable(*request).map(|mut started| core.wait_all([&mut started]));
            let outcome = match waited {
                _ if *request == 0 => Ok(()),
                Ok(Err(Error::TimedOut)) => Err(Error::TimedOut.into()),
                // Any other error comes again, and then ends the request.
                _ => kept.end(core, *request, By::Waiting, report),
            };
            if kept.waitable(*request).is_err() {
                *request = 0;
            }
            if let Some(outcomes) = &mut outcomes {
                outcomes[at].write(outcome.as_ref().map_or_else(Fault::result, |()| SPINWIRE_OK));
            }
            // A time-out matters most, since it leaves buffers in use.
            first = if matches!(outcome, Err(Fault::Engine(Error::TimedOut))) {
                outcome
            } else {
                first.and(outcome)
            };
        }
        first
    })
}

/// Polls once, writes to `indices` the index of each request that has ended, and gives their number.
/// It releases none. Those that are 0 or idle are passed over. `indices` has room for `count`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_test_some(
    core: Option<&spinwire_core>,
    requests: *const spinwire_request,
    count: usize,
    indices: *mut usize,
    ended: Option<&mut MaybeUninit<usize>>,
) -> spinwire_result {
    let ended = out(ended, "ended");
    enter(core, |core, kept| {
        // SAFETY: they are the caller's arrays for the length of the call.
        let (requests, indices) =
            unsafe { (array(requests, count, "requests")?, results(indices, count)) };
        let indices = indices.or((count == 0).then_some(&mut [])).ok_or(Fault::Null("indices"))?;
        let (ended, mut found) = (ended?, std::mem::take(&mut kept.indices));
        core.test_some(kept.listed(requests)?, &mut found)?;
        indices.iter_mut().zip(&found).for_each(|(place, &index)| _ = place.write(index));
        (*ended, kept.indices) = (found.len(), found);
        Ok(())
    })
}

/// Has `token` put in the core's completion queue when a running request ends, or now if it has
/// ended. That happens once, and in place of any earlier token for it. The token goes if its request
/// is waited for or cancelled first.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_set_token(
    core: Option<&spinwire_core>,
    request: spinwire_request,
    token: u64,
) -> spinwire_result {
    enter(core, |core, kept| Ok(core.set_token(kept.waitable(request)?, token)?))
}

/// Waits for a token in the completion queue, and takes it. Tokens come in the order in which their
/// requests ended, at a cost that does not grow with what is pending. spinwire_wait() for that request
/// then returns at once. Callbacks run meanwhile. It takes SPINWIRE_NO_WAIT.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_next_token(
    core: Option<&spinwire_core>,
    flags: spinwire_flags,
    token: Option<&mut MaybeUninit<u64>>,
) -> spinwire_result {
    let token = out(token, "token");
    enter(core, |core, _| {
        let token = token?;
        *token = match options(flags, [SPINWIRE_NO_WAIT])? {
            [true] => core.try_next_token().ok_or(Fault::Again)?,
            [false] => core.next_token()?,
        };
        Ok(())
    })
}
