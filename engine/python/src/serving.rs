//! The calls to a service, on their way to Python's handlers and back.

use std::cell::RefCell;
use std::rc::Rc;

use slab::Slab;
use spinwire::rpc::{Bytes, Call, Deferred, Failure, Listener, Procedure};
use spinwire::{Config, Core, Result};

/// A procedure's class, version and method.
pub type Name = (u32, u16, u16);
/// The number by which a call is answered, its procedure, and its request.
pub type Incoming = (usize, Name, Vec<u8>);

#[derive(Default)]
struct Calls {
    unanswered: Slab<Deferred>,
    new: Vec<Incoming>,
}

#[derive(Default)]
pub struct Serving {
    listener: Option<Listener>,
    calls: Rc<RefCell<Calls>>,
}

impl Serving {
    pub fn listen(
        &mut self,
        core: &mut Core,
        (address, key): (&str, &str),
        config: &Config,
    ) -> Result<String> {
        let listener = self.listener.insert(Listener::bind_with(address, key, config)?);
        core.serve(listener).map(|()| listener.address().into())
    }

    pub fn register(&self, core: &mut Core, name: Name) -> Result<()> {
        let calls = self.calls.clone();
        core.register(
            Procedure::new(name.0, name.1, name.2),
            move |request: Bytes<'_>, call: Call<'_>| {
                let Calls { unanswered, new } = &mut *calls.borrow_mut();
                new.push((
                    unanswered.insert(call.defer().0),
                    name,
                    request.into_buffer().into_vec(),
                ));
            },
        )
    }

    pub fn take_calls(&self, core: &mut Core) -> Result<(Vec<Incoming>, bool)> {
        core.poll();
        let may_sleep = core.arm()?;
        Ok((std::mem::take(&mut self.calls.borrow_mut().new), may_sleep))
    }

    pub fn answer(
        &self,
        core: &mut Core,
        call: usize,
        reply: std::result::Result<Vec<u8>, Option<u64>>,
    ) {
        let Some(call) = self.calls.borrow_mut().unanswered.try_remove(call) else { return };
        core.with_context(|context| match reply {
            Ok(bytes) => context.reply_buffer(call, bytes.into()),
            Err(code) => context.fail(call, code.map_or(Failure::Panicked, Failure::Code)),
        });
    }
}
