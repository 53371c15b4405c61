//! The service: each core is a shard, and owns a share of the keys.

use std::cell::RefCell;
use std::io::Write;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::Waker;
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use spinwire::rpc::{Bytes, Call, Listener, PeerEvent, Shard};
use spinwire::{Config, Core, Counter};

use crate::Error;
use crate::protocol::Method;
use crate::shard::Store;

/// How long clients have to take their replies, once the service has been told to stop.
const GRACE: Duration = Duration::from_secs(10);

/// The order to drain and close.
#[derive(Default)]
struct Stop {
    is_given: AtomicBool,
    wakers: Mutex<Vec<Waker>>,
}

impl Stop {
    fn give(&self) {
        self.is_given.store(true, SeqCst);
        self.wakers.lock().unwrap_or_else(PoisonError::into_inner).drain(..).for_each(Waker::wake);
    }
}

/// Serves until SIGINT or SIGTERM.
pub fn run(config: Config, address: &str, is_verbose: bool) -> Result<(), Error> {
    let (listener, stop) = (Listener::bind(address, config.secret())?, Arc::new(Stop::default()));
    let (mut signals, told) = (Signals::new([SIGINT, SIGTERM])?, stop.clone());
    std::thread::spawn(move || signals.forever().for_each(|_| told.give()));
    // Without one core, some keys are out of reach.
    spinwire::run(config, |core| {
        serve(core, &listener, &stop, is_verbose).inspect_err(|_| stop.give())
    })
    .map(drop)
}

fn serve(core: &mut Core, listener: &Listener, stop: &Stop, is_verbose: bool) -> Result<(), Error> {
    let (rank, shard) = (core.rank(), Shard { index: core.rank().0, count: core.size() });
    stop.wakers.lock().unwrap_or_else(PoisonError::into_inner).push(core.waker());
    let store = Rc::new(RefCell::new(Store::new(shard)));
    for method in Method::ALL {
        let store = store.clone();
        core.register(method.procedure(), move |request: Bytes, call: Call| {
            match store.borrow_mut().apply(method, request) {
                Ok(value) => call.reply_shared(value),
                Err(failure) => call.refuse(failure),
            }
        })?;
    }
    if is_verbose {
        core.on_peer(move |event, _| {
            let _ = match event {
                PeerEvent::Left { reason, .. } => {
                    writeln!(std::io::stdout(), "core {rank}: {reason}")
                }
                _ => writeln!(std::io::stdout(), "core {rank}: a client has connected"),
            };
        });
    }
    core.serve_shard(listener, shard)?;
    if shard.index == 0 {
        writeln!(std::io::stdout(), "serving at {} (cores: {})", listener.address(), shard.count)?;
    }

    while !stop.is_given.load(SeqCst) {
        core.idle()?;
    }
    core.drain();
    let drained = core.with_timeout(GRACE, |core| {
        while !core.is_drained() {
            core.idle()?;
        }
        Ok(())
    });
    let (keys, calls) = (store.borrow().len(), core.counters().get(Counter::CallsServed));
    let _ = writeln!(std::io::stdout(), "core {rank}: {calls} calls served, {keys} keys held");
    drained.map_err(|_: spinwire::Error| {
        "some calls had not ended when the time for draining ran out".into()
    })
}
