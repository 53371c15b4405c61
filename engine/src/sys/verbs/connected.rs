//! An RC queue pair that only reads and writes. It takes no sends, and so needs no receives.

use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use ffi::ibv_access_flags as Access;
use ffi::ibv_qp_attr_mask as Mask;
use ffi::ibv_qp_state::{IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};
use ibverbs_sys as ffi;

use super::queue_pair::Post;
use super::{CompletionQueue, checked, library, made};

/// 4.096 µs × 2^14 is 67 ms. With these retries, a queue pair fails after about half a second of
/// silence, or up to four times that as the card chooses. UD then takes over.
const ACK_TIMEOUT: u8 = 14;
/// Soft-RoCE takes 7, the most, to mean for ever.
const RETRIES: u8 = 6;
/// It must be given, although no send is ever made that could find a receiver not ready.
const RNR_TIMER: u8 = 12;

/// The other end of a connection, and what the two have in common.
pub(crate) struct Connection {
    pub route: ffi::ibv_ah_attr,
    pub mtu: ffi::ibv_mtu,
    pub number: u32,
    /// The first packet sequence numbers: this end's, and the other's.
    pub sequence: [u32; 2],
    /// The reads that this end may have outstanding, and those that it serves at once.
    pub reads: [u8; 2],
}

pub(crate) struct ConnectedQueuePair {
    qp: NonNull<ffi::ibv_qp>,
    post_send: Post<ffi::ibv_send_wr>,
    pub number: u32,
    /// A forked child shares the device's context, and must not end what is its parent's.
    process: u32,
    _completions: Arc<CompletionQueue>,
}

// SAFETY: a queue pair may move between threads, and `&mut self` keeps it to one at a time.
unsafe impl Send for ConnectedQueuePair {}

impl ConnectedQueuePair {
    /// One with room for `depth` work requests.
    pub fn new(completions: &Arc<CompletionQueue>, depth: usize) -> io::Result<ConnectedQueuePair> {
        let (cq, pd) = (completions.cq.as_ptr(), completions.domain_for_queue_pairs());
        // SAFETY: the context is open, and its table never changes.
        let post_send = unsafe { completions.domain.device.context.as_ref() }.ops.post_send;
        let post_send = post_send.ok_or(io::ErrorKind::Unsupported)?;
        let mut attributes = ffi::ibv_qp_init_attr {
            send_cq: cq,
            recv_cq: cq,
            qp_type: ffi::ibv_qp_type::IBV_QPT_RC,
            // Some providers refuse a receive queue with no room.
            cap: ffi::ibv_qp_cap {
                max_send_wr: depth as u32,
                max_recv_wr: 1,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            ..Default::default()
        };
        // SAFETY: the domain, the completion queue and the attributes are live.
        let qp = made(unsafe { library::ibv_create_qp(pd.as_ptr(), &mut attributes) })?;
        Ok(ConnectedQueuePair {
            qp,
            post_send,
            // SAFETY: the queue pair has just been made.
            number: unsafe { qp.as_ref() }.qp_num,
            process: std::process::id(),
            _completions: completions.clone(),
        })
    }

    /// Gives it a port and a partition. Unless it `allows_access`, its peer can use no key.
    pub fn initialise(
        &mut self,
        (port_num, pkey_index): (u8, u16),
        allows_access: bool,
    ) -> io::Result<()> {
        let remote = Access::IBV_ACCESS_REMOTE_READ | Access::IBV_ACCESS_REMOTE_WRITE;
        let init = ffi::ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            port_num,
            pkey_index,
            qp_access_flags: if allows_access { remote.0 } else { 0 },
            ..Default::default()
        };
        let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        self.modify(init, mask)
    }

    fn modify(&mut self, mut attributes: ffi::ibv_qp_attr, mask: Mask) -> io::Result<()> {
        let mask = (mask | Mask::IBV_QP_STATE).0 as i32;
        // SAFETY: the queue pair and the attributes are live.
        checked(unsafe { library::ibv_modify_qp(self.qp.as_ptr(), &mut attributes, mask) })
    }

    /// On RoCE this looks up a neighbour, which can block for seconds.
    pub fn connect(&mut self, to: &Connection) -> io::Result<()> {
        let attributes = |qp_state| ffi::ibv_qp_attr {
            qp_state,
            ah_attr: to.route,
            path_mtu: to.mtu,
            dest_qp_num: to.number,
            sq_psn: to.sequence[0],
            rq_psn: to.sequence[1],
            max_rd_atomic: to.reads[0],
            max_dest_rd_atomic: to.reads[1],
            min_rnr_timer: RNR_TIMER,
            timeout: ACK_TIMEOUT,
            retry_cnt: RETRIES,
            rnr_retry: 0,
            ..Default::default()
        };
        let to_receive = Mask::IBV_QP_AV
            | Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_DEST_QPN
            | Mask::IBV_QP_RQ_PSN
            | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | Mask::IBV_QP_MIN_RNR_TIMER;
        let to_send = Mask::IBV_QP_SQ_PSN
            | Mask::IBV_QP_MAX_QP_RD_ATOMIC
            | Mask::IBV_QP_TIMEOUT
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_RNR_RETRY;
        self.modify(attributes(IBV_QPS_RTR), to_receive)?;
        self.modify(attributes(IBV_QPS_RTS), to_send)
    }

    /// Posts a signalled read or write between `local`, which is not empty, and a peer's address and key.
    ///
    /// # Safety
    /// `local` stays registered and valid until the request completes or this is dropped. Nothing else
    /// uses what a read writes. No other thread posts to this core's queue pairs meanwhile.
    pub unsafe fn post(
        &mut self,
        wr_id: u64,
        opcode: ffi::ibv_wr_opcode::Type,
        mut local: ffi::ibv_sge,
        remote: (u64, u32),
    ) -> io::Result<()> {
        let mut request = ffi::ibv_send_wr {
            wr_id,
            opcode,
            sg_list: &raw mut local,
            num_sge: 1,
            send_flags: ffi::ibv_send_flags::IBV_SEND_SIGNALED.0,
            ..Default::default()
        };
        (request.wr.rdma.remote_addr, request.wr.rdma.rkey) = remote;
        // SAFETY: the queue pair and the request are live, and the caller answers for the memory.
        checked(unsafe {
            (self.post_send)(self.qp.as_ptr(), &mut request, &mut std::ptr::null_mut())
        })
    }

    /// Puts the queue pair in the error state, which flushes its work requests.
    #[cfg(test)]
    pub fn fail(&mut self) -> io::Result<()> {
        let qp_state = ffi::ibv_qp_state::IBV_QPS_ERR;
        self.modify(ffi::ibv_qp_attr { qp_state, ..Default::default() }, Mask(0))
    }
}

impl Drop for ConnectedQueuePair {
    /// Once this has returned, the device touches no memory for the queue pair or for its peer.
    fn drop(&mut self) {
        if self.process == std::process::id() {
            // SAFETY: the queue pair is live, and every event about it has been acknowledged.
            unsafe { library::ibv_destroy_qp(self.qp.as_ptr()) };
        }
    }
}
