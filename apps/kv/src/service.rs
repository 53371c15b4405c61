//! The service: each core takes a share of the clients, and owns a share of the keys.

use std::cell::RefCell;
use std::io::Write;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::Waker;
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use spinwire::rpc::{Bytes, Call, Listener, PeerEvent};
use spinwire::{Config, Core, Counter, Seat};

use crate::Error;
use crate::mesh::{Ends, Job, mesh};
use crate::protocol::Method;
use crate::shard::{Shard, owner};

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
    let seats = spinwire::join(config)?;
    let cores = mesh(seats.len())?;
    writeln!(std::io::stdout(), "serving at {} (cores: {})", listener.address(), cores.len())?;
    std::thread::scope(|scope| {
        let (listener, stop) = (&listener, &*stop);
        let start = |(seat, ends): (Seat, Ends)| {
            // Without one core, some keys are out of reach.
            scope.spawn(move || {
                serve(seat, ends, listener, stop, is_verbose).inspect_err(|_| stop.give())
            })
        };
        let threads: Vec<_> = seats.into_iter().zip(cores).map(start).collect();
        threads.into_iter().try_for_each(|thread| thread.join().map_err(|_| "a core panicked")?)
    })
}

/// What a core's loop shares with its handlers.
struct State {
    shard: Shard,
    ends: Ends,
}

impl State {
    fn take(&mut self, method: Method, request: Bytes<'_>, call: Call<'_>) {
        let (owner, (call, mut context)) = (owner(&request, self.ends.routes.len()), call.defer());
        let request = request.into_buffer();
        match &mut self.ends.routes[owner] {
            Some(route) => route.forward(Job { method, request, call }, &mut context),
            None => self.shard.apply(method, request).send(call, &mut context),
        }
    }

    fn tend_rings(&mut self, core: &mut Core) {
        let State { shard, ends: Ends { routes, inlets } } = self;
        inlets.retain_mut(|inlet| inlet.work(shard));
        core.with_context(|context| {
            routes.iter_mut().flatten().for_each(|route| route.answer(context))
        });
    }
}

fn serve(
    seat: Seat,
    mut ends: Ends,
    listener: &Listener,
    stop: &Stop,
    is_verbose: bool,
) -> Result<(), Error> {
    let mut core = seat.open()?;
    let rank = core.rank();
    ends.set_waker(&core.waker());
    stop.wakers.lock().unwrap_or_else(PoisonError::into_inner).push(core.waker());
    let state = Rc::new(RefCell::new(State { shard: Shard::default(), ends }));
    for method in Method::ALL {
        let state = state.clone();
        let handler =
            move |request: Bytes, call: Call| state.borrow_mut().take(method, request, call);
        core.register(method.procedure(), handler)?;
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
    core.serve(listener)?;

    let work_until = |core: &mut Core, is_done: &dyn Fn(&Core) -> bool| loop {
        state.borrow_mut().tend_rings(core);
        if is_done(core) {
            return Ok(());
        }
        core.idle()?;
    };
    work_until(&mut core, &|_| stop.is_given.load(SeqCst))?;
    core.drain();
    let deadline = Instant::now() + GRACE;
    let drained = core.with_deadline(deadline, |core| work_until(core, &Core::is_drained));
    // The others may still need this shard. Each closes its routes when it no longer does.
    state.borrow_mut().ends.routes.clear();
    work_until(&mut core, &|_| state.borrow().ends.inlets.is_empty())?;
    let (keys, calls) = (state.borrow().shard.len(), core.counters().get(Counter::CallsServed));
    let _ = writeln!(std::io::stdout(), "core {rank}: {calls} calls served, {keys} keys held");
    core.close_within(deadline.saturating_duration_since(Instant::now()))?;
    drained.map_err(|_: spinwire::Error| {
        "some calls had not ended when the time for draining ran out".into()
    })
}
