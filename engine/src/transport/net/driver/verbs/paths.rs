//! The paths to peers, and the cache of their address handles.
//!
//! Making a handle can block for seconds, so other threads do it. Cores behind one port
//! share a handle, and handles are kept until the core closes.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use slab::Slab;

use super::address::{Address, GidKind, PortAddress, Route};
use crate::config::Steering;
use crate::sys::thread::spawn_quiet;
use crate::sys::verbs::{AddressHandle, Domain};
use crate::transport::net::driver::Path;

/// How many of the best routes are tried.
const ATTEMPTS: usize = 4;

type Answer = (usize, io::Result<(Route, AddressHandle)>);

/// What a send names its destination by. It is valid for as long as the [`Paths`] that gave it.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub handle: *mut ibverbs_sys::ibv_ah,
    pub queue_pair: u32,
    pub q_key: u32,
}

// SAFETY: an address handle belongs to no thread.
unsafe impl Send for Target {}

/// A remote port.
struct Destination {
    port: PortAddress,
    routes: Vec<Route>,
    resolved: Option<(Route, AddressHandle)>,
    is_resolving: bool,
    last_error: Option<io::Error>,
}

pub(super) struct Paths {
    pub own: PortAddress,
    steering: Steering,
    /// Each path's destination, and its target, whose handle is null until it is known.
    paths: Slab<(usize, Target)>,
    destinations: Vec<Destination>,
    by_port: HashMap<Vec<u8>, usize>,
    questions: Sender<(usize, Vec<Route>)>,
    answers: Receiver<Answer>,
}

impl Paths {
    /// The threads end by themselves once this is dropped. Nothing waits for them, since they may be
    /// blocked.
    pub fn new(
        own: PortAddress,
        steering: Steering,
        domain: Arc<Domain>,
        cpus: Arc<[u32]>,
    ) -> io::Result<Paths> {
        let ((questions, asked), (answer, answers)) = (channel::<(usize, Vec<Route>)>(), channel());
        spawn_quiet("spinwire-paths", cpus.clone(), move || {
            for (destination, routes) in asked {
                // On RoCE a dead host takes seconds, for which no other must wait.
                let may_block = routes.iter().any(|route| route.from.kind != GidKind::Infiniband);
                let (domain, answer) = (domain.clone(), answer.clone());
                let work = move || drop(answer.send((destination, resolve(&domain, &routes))));
                if !may_block || spawn_quiet("spinwire-path", cpus.clone(), work.clone()).is_err() {
                    work();
                }
            }
        })?;
        let (paths, destinations, by_port) = Default::default();
        Ok(Paths { own, steering, paths, destinations, by_port, questions, answers })
    }

    pub fn open(&mut self, address: &[u8]) -> Result<Path, String> {
        let Address { port, queue_pair, q_key } = Address::decode(address)?;
        let identity = crate::wire::encode(&port);
        let destination = match self.by_port.get(&identity) {
            Some(&known) => known,
            None => {
                let routes = self.own.routes_to(&port, &self.steering)?;
                let (resolved, last_error) = (None, None);
                self.destinations.push(Destination {
                    port,
                    routes,
                    resolved,
                    is_resolving: false,
                    last_error,
                });
                *self.by_port.entry(identity).or_insert(self.destinations.len() - 1)
            }
        };
        let target = Target { handle: std::ptr::null_mut(), queue_pair, q_key };
        Ok(Path(self.paths.insert((destination, target)) as u32))
    }

    pub fn close(&mut self, path: Path) {
        self.paths.remove(path.0 as usize);
    }

    /// `None` while the handle is being made.
    #[inline(always)]
    pub fn target(&mut self, path: Path) -> Option<Target> {
        self.known_target(path).or_else(|| self.resolve_path(path))
    }

    /// `None` until [`Paths::target`] has given one.
    #[inline(always)]
    pub fn known_target(&self, path: Path) -> Option<Target> {
        self.paths.get(path.0 as usize).map(|path| path.1).filter(|to| !to.handle.is_null())
    }

    /// Takes in answers, and asks (again) for this path's handle if that is still needed.
    #[cold]
    fn resolve_path(&mut self, path: Path) -> Option<Target> {
        for (destination, answer) in self.answers.try_iter() {
            let destination = &mut self.destinations[destination];
            destination.is_resolving = false;
            match answer {
                Ok(resolved) => {
                    (destination.resolved, destination.last_error) = (Some(resolved), None)
                }
                Err(error) => destination.last_error = Some(error),
            }
        }
        let (wanted, target) = &mut self.paths[path.0 as usize];
        let destination = &mut self.destinations[*wanted];
        if destination.resolved.is_none() && !destination.is_resolving {
            destination.is_resolving =
                self.questions.send((*wanted, destination.routes.clone())).is_ok();
        }
        target.handle = destination.resolved.as_ref()?.1.as_ptr();
        Some(*target)
    }

    /// The route that a path has taken, or until then its best, and all that it could have.
    pub fn routes(&self, path: Path) -> Option<(Route, &[Route])> {
        let destination = &self.destinations[self.paths.get(path.0 as usize)?.0];
        let route = destination.resolved.as_ref().map(|(route, _)| route);
        Some((*route.or(destination.routes.first())?, &destination.routes))
    }

    pub fn describe(&self, path: Path) -> String {
        let destination = &self.destinations[self.paths[path.0 as usize].0];
        let route =
            destination.resolved.as_ref().map(|(route, _)| route).or(destination.routes.first());
        let from = self.own.describe_with(route.map(|route| &route.from));
        let to = destination.port.describe_with(route.map(|route| &route.to));
        match &destination.last_error {
            Some(error) => format!("from {from} to {to}; cannot make an address handle: {error}"),
            None => format!("from {from} to {to}"),
        }
    }
}

/// The first route that the kernel finds a way for, or the best one's error.
fn resolve(domain: &Arc<Domain>, routes: &[Route]) -> io::Result<(Route, AddressHandle)> {
    let mut first_error = None;
    for route in routes.iter().take(ATTEMPTS) {
        match AddressHandle::new(domain, route.attributes()) {
            Ok(handle) => return Ok((*route, handle)),
            Err(error) => _ = first_error.get_or_insert(error),
        }
    }
    // The core asks again at once, for as long as its peer's time-out lasts.
    std::thread::sleep(std::time::Duration::from_millis(10));
    Err(first_error.unwrap_or_else(|| io::ErrorKind::HostUnreachable.into()))
}
