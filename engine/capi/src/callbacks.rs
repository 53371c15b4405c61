//! What a core's callbacks can reach while the core itself is in the middle of a call.

use std::cell::{Cell, RefCell};
use std::ptr::NonNull;

use spinwire::lowlevel::Standing;
use spinwire::rpc::Context;

use crate::arguments::needed;
use crate::bulk::Part;
use crate::calling::{Outgoing, Spare};
use crate::core::spinwire_core;
use crate::error::{Outcome, boundary, spinwire_result};
use crate::handles::Handles;
use crate::serving::Incoming;

pub(crate) struct Callbacks {
    /// That of the callback which is running, unless a call of its is using it.
    context: Cell<Option<NonNull<Context<'static>>>>,
    /// Never borrowed while a callback starts.
    pub calls: RefCell<Calls>,
}

pub(crate) struct Calls {
    pub incoming: Handles<Incoming>,
    pub outgoing: Handles<Outgoing>,
    pub parts: Handles<Part>,
    pub spare: Spare,
    /// What the engine runs when an outgoing call has ended.
    pub deliverer: Option<Standing>,
}

impl Callbacks {
    pub fn new() -> Callbacks {
        let calls = Calls {
            incoming: Handles::new("the call has been answered, or did not come to this core"),
            outgoing: Handles::new("the call has ended, or is not this core's"),
            parts: Handles::new("the part has ended"),
            spare: Spare::default(),
            deliverer: None,
        };
        Callbacks { context: Cell::new(None), calls: RefCell::new(calls) }
    }

    /// Lends `context` to the calls that `callback` makes. That is C, and does not unwind.
    #[inline]
    pub fn run(&self, context: &mut Context<'_>, callback: impl FnOnce()) {
        self.context.set(Some(NonNull::from(context).cast()));
        callback();
        self.context.set(None);
    }

    /// Ends the calls that a closed core has left over.
    pub fn finish(&self, core: &spinwire_core) {
        let left = self.calls.borrow_mut().outgoing.take_all();
        left.into_iter().for_each(|outgoing| outgoing.abandon(core));
        let left = self.calls.borrow_mut().parts.take_all();
        left.into_iter().for_each(|part| part.abandon(core));
    }
}

/// The body of a function that works also in a callback.
#[inline]
pub(crate) fn enter_context(
    core: Option<&spinwire_core>,
    call: impl FnOnce(Link, &mut Context<'_>, &mut Calls) -> Outcome,
) -> spinwire_result {
    boundary(|| {
        let core = needed(core, "core")?;
        core.check_thread()?;
        let Callbacks { context, calls } = &core.callbacks;
        let call =
            |context: &mut Context<'_>| call(Link::to(core), context, &mut calls.borrow_mut());
        let Some(mut lent) = context.take() else { return core.state()?.core.with_context(call) };
        // SAFETY: `run` is lending it further up this thread's stack, and it has been taken from
        // anyone else. `call` cannot keep it, or know its lifetime.
        let outcome = call(unsafe { lent.as_mut() });
        context.set(Some(lent));
        outcome
    })
}

/// How a closure that the engine keeps finds the handle of its core.
#[derive(Clone, Copy)]
pub(crate) struct Link(NonNull<spinwire_core>);

impl Link {
    pub fn to(core: &spinwire_core) -> Link {
        Link(core.into())
    }

    /// # Safety
    ///
    /// Only in a closure that this core runs. The handle owns the core, and so outlives that.
    #[inline]
    pub unsafe fn get<'a>(self) -> &'a spinwire_core {
        // SAFETY: the caller vouches for that.
        unsafe { self.0.as_ref() }
    }
}
