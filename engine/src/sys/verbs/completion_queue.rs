//! A core's one completion queue, which all its queue pairs share.

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use ibverbs_sys as ffi;

use super::domain::ThreadDomain;
use super::{Domain, checked, library, made};

/// Where an armed completion queue reports its next completion.
struct Channel(NonNull<ffi::ibv_comp_channel>);

impl Channel {
    fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel is live, and keeps the descriptor open until it is destroyed.
        unsafe { BorrowedFd::borrow_raw(self.0.as_ref().fd) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: the channel is live, and the queue that used it has been destroyed.
        unsafe { library::ibv_destroy_comp_channel(self.0.as_ptr()) };
    }
}

pub(crate) struct CompletionQueue {
    pub(super) cq: NonNull<ffi::ibv_cq>,
    channel: Channel,
    thread_domain: Option<ThreadDomain>,
    pub(super) domain: Arc<Domain>,
}

// SAFETY: libibverbs allows these objects to be used from any thread. The queue is in no thread
// domain, so it has a lock of its own.
unsafe impl Send for CompletionQueue {}
// SAFETY: as above.
unsafe impl Sync for CompletionQueue {}

impl CompletionQueue {
    pub(super) fn new(domain: &Arc<Domain>, entries: usize) -> io::Result<Arc<CompletionQueue>> {
        let (context, none) = (domain.device.context.as_ptr(), std::ptr::null_mut());
        crate::sys::stdio::reserve();
        // SAFETY: the context is open.
        let channel = Channel(made(unsafe { library::ibv_create_comp_channel(context) })?);
        rustix::io::ioctl_fionbio(channel.descriptor(), true)?;
        // SAFETY: the context and the channel are live, and the queue needs no user pointer.
        let cq = made(unsafe {
            library::ibv_create_cq(context, entries as i32, none, channel.0.as_ptr(), 0)
        })?;
        let thread_domain = ThreadDomain::new(domain);
        Ok(Arc::new(CompletionQueue { cq, channel, thread_domain, domain: domain.clone() }))
    }

    pub(super) fn domain_for_queue_pairs(&self) -> NonNull<ffi::ibv_pd> {
        self.thread_domain.as_ref().map_or(self.domain.pd, |within| within.parent)
    }

    /// Readable once something has completed after [`CompletionQueue::arm`].
    pub fn arrivals(&self) -> BorrowedFd<'_> {
        self.channel.descriptor()
    }

    /// What has completed before this is not reported, so a poll must follow.
    pub fn arm(&self) -> io::Result<()> {
        let context = self.domain.device.context.as_ptr();
        // SAFETY: the context is open while `self` lives.
        let notify = unsafe { (*context).ops.req_notify_cq }.ok_or(io::ErrorKind::Unsupported)?;
        let (mut cq, mut user) = (self.cq.as_ptr(), std::ptr::null_mut());
        // SAFETY: the channel and its one queue are live, the channel does not block, and each
        // event that is taken is acknowledged once.
        unsafe {
            while library::ibv_get_cq_event(self.channel.0.as_ptr(), &mut cq, &mut user) == 0 {
                library::ibv_ack_cq_events(cq, 1);
            }
            checked(notify(self.cq.as_ptr(), 0))
        }
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: the queue is live, the queue pairs that used it held this value alive, and every
        // event that was taken from its channel has been acknowledged.
        unsafe { library::ibv_destroy_cq(self.cq.as_ptr()) };
    }
}
