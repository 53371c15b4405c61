//! `fi_getinfo`: what the provider offers, and whether that fits a program's hints.

use std::ffi::{CStr, c_char};

use crate::HOST;
use crate::abi::*;
use crate::error::boundary;

pub const NAME: &CStr = c"spinwire";
pub const PROVIDER_VERSION: u32 = 1;
pub const ADDRESS: usize = 64;
/// The engine's longest eager message.
pub const INJECT_SIZE: usize = 8192;
pub const IOV_LIMIT: usize = 4;
/// The engine's limit on requests.
const QUEUE_SIZE: usize = 1 << 20;
pub const MAX_ERR_DATA: usize = 1024;

const PRIMARY: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC;
const MESSAGE_WAYS: u64 = FI_SEND | FI_RECV;
const ACCESS_WAYS: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
const REACH: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
const ONLY_RECEIVING: u64 =
    FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE | FI_DIRECTED_RECV | FI_MULTI_RECV | FI_SOURCE;
const ONLY_SENDING: u64 = FI_SEND | FI_READ | FI_WRITE;
const CAPS: u64 = PRIMARY | REACH | ONLY_RECEIVING | ONLY_SENDING | FI_REMOTE_CQ_DATA;
/// Atomics are in order on each region, and so wherever they can overlap.
const ORDER: u64 = FI_ORDER_SAS
    | FI_ORDER_ATOMIC_RAR
    | FI_ORDER_ATOMIC_RAW
    | FI_ORDER_ATOMIC_WAR
    | FI_ORDER_ATOMIC_WAW;
const MR_MODE: i32 = FI_MR_PROV_KEY | FI_MR_ALLOCATED;
pub const SEND_FLAGS: u64 = FI_COMPLETION
    | FI_INJECT
    | FI_INJECT_COMPLETE
    | FI_TRANSMIT_COMPLETE
    | FI_DELIVERY_COMPLETE
    | FI_MATCH_COMPLETE;
pub const RECEIVE_FLAGS: u64 = FI_COMPLETION | FI_MULTI_RECV;

/// The variables by which a user chooses a provider. Without being named, this one must not take over an MPI.
const NAMING: [&str; 5] = [
    "FI_PROVIDER",
    "I_MPI_OFI_PROVIDER",
    "OMPI_MCA_mtl_ofi_provider_include",
    "OMPI_MCA_btl_ofi_provider_include",
    "OMPI_MCA_opal_common_ofi_provider_include",
];

fn names_it(list: &str) -> bool {
    !list.starts_with('^')
        && list.split([',', ';']).any(|name| name.trim().eq_ignore_ascii_case("spinwire"))
}

/// A program's hints, with zeroes for whatever it has left out.
struct Hints {
    info: fi_info,
    tx: fi_tx_attr,
    rx: fi_rx_attr,
    ep: fi_ep_attr,
    domain: fi_domain_attr,
    /// Of the provider, the fabric and the domain.
    names: [Option<String>; 3],
}

/// # Safety
///
/// It is null or valid, and zeroes are a `T`.
pub unsafe fn or_zeroes<T: Copy>(given: *const T) -> T {
    // SAFETY: the caller vouches for both.
    unsafe { given.as_ref().copied().unwrap_or(std::mem::zeroed()) }
}

impl Hints {
    /// # Safety
    ///
    /// They are null or valid.
    unsafe fn read(hints: *const fi_info) -> Hints {
        // SAFETY: then so is all that they point to, which holds only numbers and pointers.
        unsafe {
            let info = or_zeroes(hints);
            let (fabric, mut domain) = (or_zeroes(info.fabric_attr), or_zeroes(info.domain_attr));
            if info.domain_attr.is_null() {
                domain.mr_mode = MR_MODE;
            }
            let text = |name: *mut c_char| {
                (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy().into_owned())
            };
            let names = [fabric.prov_name, fabric.name, domain.name].map(text);
            Hints {
                info,
                tx: or_zeroes(info.tx_attr),
                rx: or_zeroes(info.rx_attr),
                ep: or_zeroes(info.ep_attr),
                domain,
                names,
            }
        }
    }

    fn is_named(&self) -> bool {
        let variables = NAMING.into_iter().filter_map(|name| std::env::var(name).ok());
        variables.chain(self.names[0].clone()).any(|list| names_it(&list))
    }

    fn caps(&self) -> u64 {
        let mut caps = self.info.caps | self.tx.caps | self.rx.caps;
        if caps & PRIMARY == 0 {
            let has_keys = self.domain.mr_mode & MR_MODE == MR_MODE;
            caps |=
                if has_keys { PRIMARY } else { FI_MSG | FI_TAGGED } | FI_DIRECTED_RECV | FI_SOURCE;
        }
        for (kinds, ways) in [(FI_MSG | FI_TAGGED, MESSAGE_WAYS), (FI_RMA | FI_ATOMIC, ACCESS_WAYS)]
        {
            if caps & kinds != 0 && caps & ways == 0 {
                caps |= ways;
            }
        }
        caps | REACH | FI_REMOTE_CQ_DATA | if caps & FI_MSG != 0 { FI_MULTI_RECV } else { 0 }
    }

    /// The first thing that is asked for and not offered.
    fn misfit(&self) -> Option<&'static str> {
        let Hints { info, tx, rx, ep, domain, names } = self;
        let has_access = self.caps() & (FI_RMA | FI_ATOMIC) != 0;
        let needs = [
            (self.caps() & !CAPS == 0 && domain.caps & !REACH == 0, "capabilities"),
            ([0, FI_EP_RDM].contains(&ep.r#type) && ep.protocol == 0, "endpoint type"),
            (
                info.addr_format == 0 && info.src_addr.is_null() && info.dest_addr.is_null(),
                "address format",
            ),
            (names[1..].iter().flatten().all(|name| names_it(name)), "fabric or domain"),
            (
                (tx.msg_order | rx.msg_order) & !ORDER == 0 && tx.comp_order | rx.comp_order == 0,
                "order",
            ),
            (
                tx.op_flags & !SEND_FLAGS == 0 && rx.op_flags & !RECEIVE_FLAGS == 0,
                "operation flags",
            ),
            (tx.inject_size <= INJECT_SIZE && tx.size.max(rx.size) <= QUEUE_SIZE, "sizes"),
            (
                tx.iov_limit.max(rx.iov_limit) <= IOV_LIMIT
                    && tx.rma_iov_limit.max(domain.mr_iov_limit) <= 1,
                "iov limits",
            ),
            (ep.tx_ctx_cnt.max(ep.rx_ctx_cnt).max(domain.ep_cnt) <= 1, "number of contexts"),
            (domain.max_ep_stx_ctx | domain.max_ep_srx_ctx == 0, "shared contexts"),
            (ep.auth_key_size | domain.auth_key_size == 0, "authorisation keys"),
            (
                domain.cq_data_size <= 8 && (!has_access || [0, 8].contains(&domain.mr_key_size)),
                "size of data or keys",
            ),
            (!has_access || domain.mr_mode & MR_MODE == MR_MODE, "registration mode"),
            (domain.data_progress != FI_PROGRESS_AUTO, "automatic progress"),
        ];
        needs.into_iter().find(|(fits, _)| !fits).map(|(_, what)| what)
    }

    /// # Safety
    ///
    /// `info` is fresh from `fi_dupinfo`.
    unsafe fn answer(&self, info: &mut fi_info) {
        // SAFETY: that has allocated each of these, and `fi_freeinfo` frees the names.
        let (tx, rx, ep, domain, fabric, name) = unsafe {
            let name = || libc::strdup(NAME.as_ptr());
            (
                &mut *info.tx_attr,
                &mut *info.rx_attr,
                &mut *info.ep_attr,
                &mut *info.domain_attr,
                &mut *info.fabric_attr,
                name,
            )
        };
        let or = |wanted, otherwise| if wanted == 0 { otherwise } else { wanted };
        info.caps = self.caps();
        (tx.caps, tx.op_flags, tx.msg_order) =
            (info.caps & !ONLY_RECEIVING, self.tx.op_flags, ORDER);
        (tx.inject_size, tx.size, tx.iov_limit, tx.rma_iov_limit) =
            (INJECT_SIZE, QUEUE_SIZE, IOV_LIMIT, 1);
        (rx.caps, rx.op_flags, rx.msg_order) = (info.caps & !ONLY_SENDING, self.rx.op_flags, ORDER);
        (rx.size, rx.iov_limit) = (QUEUE_SIZE, IOV_LIMIT);
        (ep.r#type, ep.max_msg_size, ep.tx_ctx_cnt, ep.rx_ctx_cnt) =
            (FI_EP_RDM, isize::MAX as usize, 1, 1);
        [ep.max_order_raw_size, ep.max_order_war_size, ep.max_order_waw_size] =
            [ep.max_msg_size; 3];
        // Any of the 64 bits can be ignored by itself.
        ep.mem_tag_format = if self.ep.mem_tag_format == 0 {
            0xaaaa_aaaa_aaaa_aaaa
        } else {
            self.ep.mem_tag_format
        };
        (domain.name, domain.caps, domain.resource_mgmt) = (name(), REACH, FI_RM_ENABLED);
        domain.threading = or(self.domain.threading, FI_THREAD_SAFE);
        (domain.control_progress, domain.data_progress) =
            (or(self.domain.control_progress, FI_PROGRESS_AUTO), FI_PROGRESS_MANUAL);
        domain.av_type = or(self.domain.av_type, FI_AV_TABLE);
        domain.mr_mode = if info.caps & (FI_RMA | FI_ATOMIC) != 0 { MR_MODE } else { 0 };
        (domain.mr_key_size, domain.cq_data_size, domain.max_err_data) = (8, 8, MAX_ERR_DATA);
        [domain.ep_cnt, domain.tx_ctx_cnt, domain.rx_ctx_cnt, domain.mr_iov_limit] = [1; 4];
        [domain.max_ep_tx_ctx, domain.max_ep_rx_ctx] = [1; 2];
        (domain.cq_cnt, domain.cntr_cnt, domain.mr_cnt) = (2, 4, 1 << 24);
        (fabric.name, fabric.prov_version) = (name(), PROVIDER_VERSION);
    }
}

pub unsafe extern "C" fn getinfo(
    _version: u32,
    node: *const c_char,
    service: *const c_char,
    _flags: u64,
    hints: *const fi_info,
    found: *mut *mut fi_info,
) -> isize {
    boundary(|| {
        // SAFETY: libfabric passes the program's hints on.
        let hints = unsafe { Hints::read(hints) };
        // An address holds a secret, so no host's name can stand for one.
        if !hints.is_named() || !node.is_null() || !service.is_null() {
            return Err(libc::ENODATA);
        }
        crate::domain::start_log();
        if let Some(what) = hints.misfit() {
            tracing::info!(
                "fi_getinfo: the provider does not offer the {what} that the program asks for"
            );
            return Err(libc::ENODATA);
        }
        // SAFETY: with null, it allocates an empty one. `found` is libfabric's place for that.
        unsafe {
            let info = (HOST.get().ok_or(libc::ENODATA)?.dupinfo)(std::ptr::null());
            hints.answer(info.as_mut().ok_or(libc::ENOMEM)?);
            found.write(info);
        }
        Ok(())
    })
}
