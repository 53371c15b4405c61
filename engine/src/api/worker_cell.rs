//! A core's worker as its handles reach it, so that one can be dropped anywhere.

use std::cell::RefCell;
use std::ops::Deref;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use crate::memory::{DropQueue, Layouts};
use crate::progress::request::Dropped;
use crate::progress::thread::Owner;
use crate::progress::worker::Worker;

pub(super) struct WorkerCell {
    owner: RefCell<Owner<Worker>>,
    dropped: Arc<DropQueue<Dropped>>,
    pub layouts: RefCell<Layouts>,
}

impl WorkerCell {
    pub fn new(mut owner: Owner<Worker>) -> Rc<WorkerCell> {
        let dropped = owner.enter().dropped.clone();
        Rc::new(WorkerCell { owner: RefCell::new(owner), dropped, layouts: RefCell::default() })
    }

    #[inline(always)]
    pub fn enter<T>(&self, call: impl FnOnce(&mut Worker) -> T) -> T {
        call(&mut self.owner.borrow_mut().enter())
    }

    /// Releases what a handle stood for, unless its core has gone. Inside one of the core's own
    /// operations, as in a handler, that is deferred to the next progress.
    #[cold]
    pub fn release(worker_cell: &Weak<WorkerCell>, dropped: Dropped) {
        let Some(worker_cell) = worker_cell.upgrade() else { return };
        match worker_cell.try_borrow_mut() {
            Ok(mut owner) => owner
                .enter_to_drop()
                .into_iter()
                .for_each(|mut worker| worker.engine.release(dropped)),
            Err(_) => worker_cell.dropped.add(dropped),
        }
    }
}

impl Deref for WorkerCell {
    type Target = RefCell<Owner<Worker>>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.owner
    }
}
