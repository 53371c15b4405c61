//! Starting and ending reads, writes and atomics. Each completes only once it is done at its target.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::c_void;
use std::ptr::NonNull;

use spinwire::lowlevel::{self, Header, RemoteOperation};
use spinwire::rma::{Access, Remote};
use spinwire::{Rank, Tag};

use crate::abi::*;
use crate::domain::State;
use crate::error::{Outcome, logged, require};
use crate::info::{INJECT_SIZE, SEND_FLAGS};
use crate::local::{Pieces, Scatter};
use crate::operations::{NOTICES, Operation, Report, Stage};

/// Beyond so many, those are let go of that no operation is using. Most are of regions that have closed.
const MOST_ATTACHMENTS: usize = 4096;

#[derive(Default)]
pub struct Attachments {
    /// Each with the number of its operations that have not ended.
    all: HashMap<(Rank, u64), (Remote<u8>, usize)>,
    kept_at_last_sweep: usize,
}

pub struct Transfer<'a> {
    pub operation: RemoteOperation,
    /// The bytes or the operands, or for a fetching atomic the place for the old value.
    pub pieces: Pieces<'a>,
    pub to: u64,
    pub offset: u64,
    pub key: u64,
    pub data: Option<u64>,
    /// There is none for an inject call.
    pub context: Option<*mut c_void>,
    pub flags: u64,
}

/// What is left to do when an access has ended.
pub struct AfterAccess {
    region: (Rank, u64),
    /// What it reads from, if that is a copy.
    _copy: Vec<u8>,
    scatter: Option<Box<Scatter>>,
    old_value: Option<NonNull<[u8]>>,
    notice: Option<Header>,
}

impl State {
    pub fn access(
        &mut self,
        Transfer { operation, pieces, to, offset, key, data, context, flags }: Transfer<'_>,
    ) -> Outcome {
        let kind = match operation {
            RemoteOperation::Put => FI_RMA | FI_WRITE,
            RemoteOperation::Get => FI_RMA | FI_READ,
            RemoteOperation::Accumulate(..) => FI_ATOMIC | FI_WRITE,
            RemoteOperation::Fetch(..) => FI_ATOMIC | FI_READ,
        };
        let is_injected = flags & FI_INJECT != 0 && kind & FI_WRITE != 0;
        require(flags & !(SEND_FLAGS | FI_MORE | FI_REMOTE_CQ_DATA) == 0, FI_EBADFLAGS)?;
        require(!is_injected || pieces.len() <= INJECT_SIZE, libc::EMSGSIZE)?;
        let region @ (rank, _) = (self.rank(to)?, key);
        let copied = is_injected.then(|| self.room_to_copy(pieces.len())).transpose()?;
        self.attach(region)?;

        let notice = data.filter(|_| kind != FI_RMA | FI_READ).map(|_| Header {
            to: rank,
            context: NOTICES,
            tag: Tag(pieces.len() as u64),
            data,
        });
        let mut after =
            AfterAccess { region, _copy: Vec::new(), scatter: None, old_value: None, notice };
        let bytes = match (operation, pieces.whole()) {
            (RemoteOperation::Fetch(..), whole) => {
                after.old_value = whole;
                NonNull::from(&mut [][..])
            }
            (RemoteOperation::Get, _) => {
                let (bytes, scatter) = pieces.sink()?;
                after.scatter = scatter;
                bytes
            }
            (_, Some(whole)) if !is_injected => whole,
            _ => {
                after._copy = pieces.gather()?;
                after._copy.as_slice().into()
            }
        };
        let report = self.report(context, flags, kind);
        let (remote, users) = self.endpoint.attachments.all.get_mut(&region).ok_or(libc::EAGAIN)?;
        *users += 1;
        let target = (&*remote, usize::try_from(offset).unwrap_or(usize::MAX));
        // SAFETY: they are the program's, as `Pieces::new` was promised, or `after` has them. The access is
        // waited for or cancelled before its completion, before its endpoint has closed, and before that goes.
        let access = unsafe { lowlevel::start_confirmed(&mut self.core, target, operation, bytes) };
        self.track(Operation { report, stage: Stage::Access(access, after), copied })
    }

    /// The first use of a key has to be tried again, once its owner has said what the region is.
    fn attach(&mut self, region @ (rank, key): (Rank, u64)) -> Outcome {
        let Attachments { all, kept_at_last_sweep } = &mut self.endpoint.attachments;
        if all.len() >= MOST_ATTACHMENTS + *kept_at_last_sweep && !all.contains_key(&region) {
            all.retain(|_, (_, users)| *users > 0);
            *kept_at_last_sweep = all.len();
        }
        let (remote, _) = match all.entry(region) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place
                .insert((lowlevel::start_attach(&mut self.core, rank, key).map_err(logged)?, 0)),
        };
        if lowlevel::is_attached(&self.core, remote) {
            return Ok(());
        }
        self.progress();
        Err(libc::EAGAIN)
    }

    pub fn end_access(&mut self, report: Report, mut access: Access<[u8; 8]>, after: AfterAccess) {
        self.endpoint.attachments.all.entry(after.region).and_modify(|(_, users)| *users -= 1);
        let result = access.wait(&mut self.core).map(|old| {
            after.scatter.iter().for_each(|scatter| scatter.finish(usize::MAX));
            if let (Some(place), [old]) = (after.old_value, old) {
                // SAFETY: `Pieces::new` was promised that it may be written, and it is one value long.
                unsafe {
                    place.cast::<u8>().as_ptr().copy_from(old.as_ptr(), place.len().min(old.len()))
                };
            }
        });
        match (result, after.notice) {
            (Ok(()), Some(notice)) => self.notify(report, notice),
            (result, _) => self.conclude(report, result),
        }
    }
}
