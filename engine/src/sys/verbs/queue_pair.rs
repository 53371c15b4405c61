//! A UD queue pair, with one completion queue for both directions.

use std::ffi::CStr;
use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use ffi::ibv_qp_attr_mask as Mask;
use ffi::ibv_qp_state::{IBV_QPS_ERR, IBV_QPS_INIT, IBV_QPS_RESET, IBV_QPS_RTR, IBV_QPS_RTS};
use ibverbs_sys as ffi;

use super::completion_queue::CompletionQueue;
use super::{Domain, checked, library, made};

/// Devices refuse an inline size that they lack, and do not say what they have.
const INLINE_SIZES: [u32; 5] = [220, 128, 64, 32, 0];
const INTEL: u32 = 0x8086;

/// What one queue holds.
#[derive(Clone, Copy)]
pub(crate) struct Capacity {
    pub requests: usize,
    /// The most in one request.
    pub pieces: usize,
}

pub(super) type Post<R> = unsafe extern "C" fn(*mut ffi::ibv_qp, *mut R, *mut *mut R) -> i32;

pub(crate) struct QueuePair {
    // The provider's functions, which the context has behind three more pointers.
    post_send: Post<ffi::ibv_send_wr>,
    post_recv: Post<ffi::ibv_recv_wr>,
    poll_cq: unsafe extern "C" fn(*mut ffi::ibv_cq, i32, *mut ffi::ibv_wc) -> i32,
    qp: NonNull<ffi::ibv_qp>,
    cq: NonNull<ffi::ibv_cq>,
    pub completions: Arc<CompletionQueue>,
    pub number: u32,
    /// The longest send that is copied into the work request.
    pub max_inline: usize,
    /// Intel's provider, in older releases, copies only the first piece of an inline send.
    gathers_inline: bool,
}

// SAFETY: a queue pair may move between threads, and `&mut self` keeps it to one at a time, which
// is all that a thread domain asks.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// Its completion queue has room for so many `others` from RC queue pairs.
    pub fn new(
        domain: &Arc<Domain>,
        [sends, receives]: [Capacity; 2],
        others: usize,
    ) -> io::Result<QueuePair> {
        let context = domain.device.context.as_ptr();
        // SAFETY: the context is open, and its table never changes.
        let ffi::ibv_context_ops {
            post_send: Some(post_send),
            post_recv: Some(post_recv),
            poll_cq: Some(poll_cq),
            ..
        } = (unsafe { (*context).ops })
        else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        // An overrun is fatal, so there is room for every work request to complete at once.
        let completions =
            CompletionQueue::new(domain, sends.requests + receives.requests + others)?;
        let (cq, pd) = (completions.cq, completions.domain_for_queue_pairs());
        let limits = domain.device.limits()?;
        if sends.pieces.max(receives.pieces) as i32 > limits.max_sge {
            let most = limits.max_sge;
            return Err(io::Error::other(format!("the device gathers only {most} pieces")));
        }
        let gathers_inline = limits.vendor_id != INTEL;
        let mut refusal = io::Error::other("no inline size was tried");
        for max_inline_data in INLINE_SIZES {
            let mut attributes = ffi::ibv_qp_init_attr {
                send_cq: cq.as_ptr(),
                recv_cq: cq.as_ptr(),
                qp_type: ffi::ibv_qp_type::IBV_QPT_UD,
                cap: ffi::ibv_qp_cap {
                    max_send_wr: sends.requests as u32,
                    max_recv_wr: receives.requests as u32,
                    max_send_sge: sends.pieces as u32,
                    max_recv_sge: receives.pieces as u32,
                    max_inline_data,
                },
                ..Default::default()
            };
            // SAFETY: the domain, the completion queue and the attributes are live.
            match made(unsafe { library::ibv_create_qp(pd.as_ptr(), &mut attributes) }) {
                Ok(qp) => {
                    // SAFETY: the queue pair has just been made.
                    let number = unsafe { (*qp.as_ptr()).qp_num };
                    let max_inline = attributes.cap.max_inline_data as usize;
                    return Ok(QueuePair {
                        post_send,
                        post_recv,
                        poll_cq,
                        qp,
                        cq,
                        completions,
                        number,
                        max_inline,
                        gathers_inline,
                    });
                }
                Err(error) => refusal = error,
            }
        }
        Err(refusal)
    }

    /// Whether a send of `len` bytes in so many pieces can be copied into its work request.
    #[inline]
    pub fn inlines(&self, len: usize, pieces: usize) -> bool {
        len <= self.max_inline && (self.gathers_inline || pieces == 1)
    }

    fn modify(&mut self, mut attributes: ffi::ibv_qp_attr, mask: Mask) -> io::Result<()> {
        let mask = (mask | Mask::IBV_QP_STATE).0 as i32;
        // SAFETY: the queue pair and the attributes are live.
        checked(unsafe { library::ibv_modify_qp(self.qp.as_ptr(), &mut attributes, mask) })
    }

    /// Takes a new or reset queue pair to where it sends and receives.
    pub fn start(&mut self, port_num: u8, pkey_index: u16, qkey: u32) -> io::Result<()> {
        let to = |qp_state| ffi::ibv_qp_attr {
            qp_state,
            port_num,
            pkey_index,
            qkey,
            ..Default::default()
        };
        self.modify(
            to(IBV_QPS_INIT),
            Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_QKEY,
        )?;
        self.modify(to(IBV_QPS_RTR), Mask(0))?;
        self.modify(to(IBV_QPS_RTS), Mask::IBV_QP_SQ_PSN)
    }

    /// Puts the queue pair in the error state, which flushes its work requests.
    pub fn fail(&mut self) -> io::Result<()> {
        self.modify(ffi::ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() }, Mask(0))
    }

    /// Drops every work request and completion, from any state. Afterwards the device touches none
    /// of their memory, and the queue pair can be started again.
    pub fn drain(&mut self, scratch: &mut [ffi::ibv_wc]) -> io::Result<()> {
        self.fail()?;
        while self.poll(scratch)? > 0 {}
        // Soft-RoCE may still be receiving a packet on another CPU, and a reset would then crash Linux 6.1.
        const SOFT_ROCE: u32 = 0xff_ffff;
        if self.completions.domain.device.limits().is_ok_and(|limits| limits.vendor_id == SOFT_ROCE)
        {
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
        self.modify(ffi::ibv_qp_attr { qp_state: IBV_QPS_RESET, ..Default::default() }, Mask(0))?;
        while self.poll(scratch)? > 0 {}
        Ok(())
    }

    /// Posts a chain of sends with one doorbell. After an error, some may have been posted.
    ///
    /// # Safety
    /// The chain and its pieces are valid. Each address handle, and the memory of each send that
    /// is not inline, stays valid until the send completes or the queue pair is reset or dropped.
    #[inline]
    pub unsafe fn post_sends(&mut self, chain: *mut ffi::ibv_send_wr) -> io::Result<()> {
        // SAFETY: the queue pair is live, and the caller answers for the chain.
        checked(unsafe { (self.post_send)(self.qp.as_ptr(), chain, &mut std::ptr::null_mut()) })
    }

    /// Posts a chain of receives. After an error, some may have been posted.
    ///
    /// # Safety
    /// The chain and its pieces are valid, and nothing else uses a receive's memory until it
    /// completes or the queue pair is reset or dropped.
    #[inline]
    pub unsafe fn post_receives(&mut self, chain: *mut ffi::ibv_recv_wr) -> io::Result<()> {
        // SAFETY: the queue pair is live, and the caller answers for the chain.
        checked(unsafe { (self.post_recv)(self.qp.as_ptr(), chain, &mut std::ptr::null_mut()) })
    }

    /// Fills the front of `into`, and returns how much of it.
    #[inline]
    pub fn poll(&mut self, into: &mut [ffi::ibv_wc]) -> io::Result<usize> {
        // SAFETY: the queue is live, and there is room for as many completions as are asked for.
        let count =
            unsafe { (self.poll_cq)(self.cq.as_ptr(), into.len() as i32, into.as_mut_ptr()) };
        let count = usize::try_from(count).ok().filter(|&count| count <= into.len());
        Ok(count.ok_or(io::ErrorKind::InvalidData)?)
    }

    pub fn describe_status(status: ffi::ibv_wc_status::Type) -> String {
        // SAFETY: the library returns a static C string for any value.
        unsafe { CStr::from_ptr(library::ibv_wc_status_str(status)) }.to_string_lossy().into_owned()
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: the queue pair is live, and every event about it has been acknowledged.
        unsafe { library::ibv_destroy_qp(self.qp.as_ptr()) };
    }
}
