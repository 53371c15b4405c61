//! The rings between the cores: jobs go to the core that owns their key, and outcomes come back.

use std::task::Waker;

use spinwire::Buffer;
use spinwire::handoff::{Receiver, RecvError, SendError, Sender, ring};
use spinwire::rpc::{Context, Deferred, Failure};

use crate::protocol::Method;
use crate::shard::{Outcome, Shard};

/// Jobs that one core may have waiting at another. Further ones are refused.
const DEPTH: usize = 1024;

pub struct Job {
    pub method: Method,
    pub request: Buffer,
    pub call: Deferred,
}

type Done = (Outcome, Deferred);

/// One core's way to another's shard.
pub struct Route {
    jobs: Sender<Job>,
    done: Receiver<Done>,
}

/// The other end of a route.
pub struct Inlet {
    jobs: Receiver<Job>,
    done: Sender<Done>,
    /// An outcome that found no room. No job is taken until it has gone.
    held: Option<Done>,
}

/// A core's ends. It has a route to every shard but its own.
#[derive(Default)]
pub struct Ends {
    pub routes: Vec<Option<Route>>,
    pub inlets: Vec<Inlet>,
}

pub fn mesh(cores: usize) -> spinwire::Result<Vec<Ends>> {
    let mut all: Vec<Ends> = std::iter::repeat_with(Ends::default).take(cores).collect();
    for (from, to) in (0..cores).flat_map(|from| (0..cores).map(move |to| (from, to))) {
        let mut route = None;
        if from != to {
            let ((ask, asked), (tell, told)) = (ring(DEPTH)?, ring(DEPTH)?);
            all[to].inlets.push(Inlet { jobs: asked, done: tell, held: None });
            route = Some(Route { jobs: ask, done: told });
        }
        all[from].routes.push(route);
    }
    Ok(all)
}

impl Ends {
    pub fn set_waker(&mut self, waker: &Waker) {
        self.routes.iter_mut().flatten().for_each(|route| route.done.set_waker(waker));
        for inlet in &mut self.inlets {
            inlet.jobs.set_waker(waker);
            inlet.done.set_waker(waker);
        }
    }
}

impl Route {
    pub fn forward(&mut self, job: Job, context: &mut Context<'_>) {
        if let Err(SendError::Full(job) | SendError::Closed(job)) = self.jobs.try_send(job) {
            context.refuse(job.call, Failure::Overloaded);
        }
    }

    /// Sends the outcomes that have come back to their callers.
    pub fn answer(&mut self, context: &mut Context<'_>) {
        while let Ok((outcome, call)) = self.done.try_recv() {
            outcome.send(call, context);
        }
    }
}

impl Inlet {
    /// Does the jobs that wait. False once the other core will send no more.
    pub fn work(&mut self, shard: &mut Shard) -> bool {
        loop {
            if let Some(Err(SendError::Full(done))) =
                self.held.take().map(|done| self.done.try_send(done))
            {
                self.held = Some(done);
                return true;
            }
            match self.jobs.try_recv() {
                Ok(job) => self.held = Some((shard.apply(job.method, job.request), job.call)),
                Err(error) => return error == RecvError::Empty,
            }
        }
    }
}
