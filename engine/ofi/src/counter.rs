//! Counters of completions and of errors. Reading one makes progress.

use std::ffi::{c_int, c_void};

use crate::abi::*;
use crate::cq::check_wait_object;
use crate::domain::{Domain, Object};
use crate::error::{boundary, require, unsupported};

table!(OBJECT = { close: close, bind: unsupported, control: unsupported, ops_open: unsupported });
table!(COUNTER = {
    read: read::<SUCCESSES>,
    readerr: read::<ERRORS>,
    add: add::<SUCCESSES>,
    set: set::<SUCCESSES>,
    wait: wait,
    adderr: add::<ERRORS>,
    seterr: set::<ERRORS>,
});

pub const SUCCESSES: usize = 0;
pub const ERRORS: usize = 1;

pub type Counter = [u64; 2];
type Cntr = Object<fid_cntr>;

pub extern "C" fn open(
    domain: &Domain,
    attributes: &fi_cntr_attr,
    made: &mut *mut Cntr,
    context: *mut c_void,
) -> isize {
    boundary(|| {
        check_wait_object(attributes.wait_obj)?;
        require(attributes.events == 0, libc::ENOSYS)?;
        let index = domain.with(|state| state.counters.insert([0; 2]));
        let fid = fid { fclass: FI_CLASS_CNTR, context, ops: OBJECT.slot() };
        *made = Object::new(fid_cntr { fid, ops: COUNTER.slot() }, domain, index);
        Ok(())
    })
}

unsafe extern "C" fn close(counter: *mut Cntr) -> isize {
    // SAFETY: the program closes it once.
    unsafe {
        Object::close(counter, |state, index| {
            require(!state.endpoint.counters.contains(&Some(index)), libc::EBUSY)
                .map(|()| _ = state.counters.remove(index))
        })
    }
}

extern "C" fn read<const WHICH: usize>(counter: &Cntr) -> u64 {
    let mut value = 0;
    boundary(|| {
        counter.domain().with(|state| {
            state.progress();
            value = state.counters[counter.index][WHICH];
        });
        Ok(())
    });
    value
}

fn change(counter: &Cntr, which: usize, new: impl FnOnce(u64) -> u64) -> isize {
    boundary(|| {
        counter.domain().with(|state| {
            let value = &mut state.counters[counter.index][which];
            *value = new(*value);
        });
        Ok(())
    })
}

extern "C" fn add<const WHICH: usize>(counter: &Cntr, more: u64) -> isize {
    change(counter, WHICH, |old| old.wrapping_add(more))
}

extern "C" fn set<const WHICH: usize>(counter: &Cntr, value: u64) -> isize {
    change(counter, WHICH, |_| value)
}

extern "C" fn wait(counter: &Cntr, threshold: u64, milliseconds: c_int) -> isize {
    boundary(|| {
        let errors_before = counter.domain().with(|state| state.counters[counter.index][ERRORS]);
        let outcome = counter.domain().wait(milliseconds, |state| {
            state.progress();
            match state.counters[counter.index] {
                [successes, _] if successes >= threshold => Some(Ok(())),
                [_, errors] => (errors != errors_before).then_some(Err(FI_EAVAIL)),
            }
        });
        outcome.unwrap_or(Err(libc::ETIMEDOUT))
    })
}
