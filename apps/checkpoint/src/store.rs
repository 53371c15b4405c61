//! The checkpoints that one core owns.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use spinwire::asynchronous::Incoming;
use spinwire::rpc::{Failure, Shard};
use spinwire::{Buffer, SharedBuffer};

use crate::protocol::{FULL, NO_SUCH_NAME, OTHER_SHARD};

/// What a checkpoint counts for besides its bytes and its name, which bounds their number too.
const OVERHEAD: usize = 256;

pub struct Store {
    shard: Shard,
    free: Rc<Cell<usize>>,
    checkpoints: RefCell<HashMap<String, Rc<Checkpoint>>>,
}

struct Checkpoint {
    bytes: SharedBuffer,
    _room: Room,
}

/// A part of the capacity, until it is dropped.
struct Room {
    len: usize,
    free: Rc<Cell<usize>>,
}

impl Drop for Room {
    fn drop(&mut self) {
        self.free.set(self.free.get() + self.len);
    }
}

impl Store {
    pub fn new(shard: Shard, capacity: usize) -> Store {
        Store { shard, free: Rc::new(capacity.into()), checkpoints: RefCell::default() }
    }

    /// An earlier checkpoint of that name stays until this one is whole.
    pub async fn save(&self, name: String, call: &mut Incoming) -> Result<(), Failure> {
        self.check_shard(&name)?;
        let len = call.bulk().ok_or(Failure::OutOfBounds)?.len;
        let room = self.take_room(len.saturating_add(name.len() + OVERHEAD)).ok_or(FULL)?;
        let bytes = call.read(0, Buffer::zeroed(len).or(Err(FULL))?).await?.into();
        self.checkpoints.borrow_mut().insert(name, Rc::new(Checkpoint { bytes, _room: room }));
        Ok(())
    }

    pub async fn length(&self, name: String, _: &mut Incoming) -> Result<usize, Failure> {
        Ok(self.find(&name)?.bytes.len())
    }

    pub async fn restore(&self, name: String, call: &mut Incoming) -> Result<usize, Failure> {
        let checkpoint = self.find(&name)?;
        Ok(call.write(0, checkpoint.bytes.clone()).await?.len())
    }

    /// The number of checkpoints, and the capacity that is left.
    pub fn usage(&self) -> (usize, usize) {
        (self.checkpoints.borrow().len(), self.free.get())
    }

    fn take_room(&self, len: usize) -> Option<Room> {
        self.free.set(self.free.get().checked_sub(len)?);
        Some(Room { len, free: self.free.clone() })
    }

    fn check_shard(&self, name: &str) -> Result<(), Failure> {
        self.shard.owns(Shard::hash(name.as_bytes())).then_some(()).ok_or(OTHER_SHARD)
    }

    fn find(&self, name: &str) -> Result<Rc<Checkpoint>, Failure> {
        self.check_shard(name)?;
        self.checkpoints.borrow().get(name).cloned().ok_or(NO_SUCH_NAME)
    }
}
