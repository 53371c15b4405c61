//! The parts of libfabric's interface that the provider uses.
//!
//! Its structures grow at the end from version to version. Those that libfabric or the program allocates
//! are declared only as far as they are needed. A test checks all of this against the headers.
#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_void};

pub use libc::iovec;

/// The address of a function, or of a table of them.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Slot(pub *const ());

// SAFETY: nothing is written through it.
unsafe impl Sync for Slot {}

/// One of the `fi_ops` structures: its size, and then functions.
#[repr(C)]
pub struct Table<const N: usize>(usize, [Slot; N]);

impl<const N: usize> Table<N> {
    pub const fn new(functions: [Slot; N]) -> Self {
        Table(size_of::<Self>(), functions)
    }

    pub fn slot(&'static self) -> Slot {
        Slot(std::ptr::from_ref(self).cast())
    }
}

/// Makes a [`Table`] from the names of its fields, in their order, and their functions.
macro_rules! table {
    ($visibility:vis $name:ident = { $($field:ident: $function:expr),+ $(,)? }) => {
        $visibility static $name: $crate::abi::Table<{ [$(stringify!($field)),+].len() }> =
            $crate::abi::Table::new([$($crate::abi::Slot($function as _)),+]);
    };
}
pub(crate) use table;

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)+) => {
        $(pub const $name: $type = $value;)+

        #[cfg(test)]
        fn values() -> Vec<String> {
            vec![$(format!("{} == {}ull", stringify!($name), $name)),+]
        }
    };
}

macro_rules! structures {
    ($($name:ident { $($field:ident: $type:ty),+ })+) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type),+ }
        )+

        #[cfg(test)]
        fn layouts() -> Vec<String> {
            vec![$($(format!(
                "offsetof(struct {0}, {1}) == {2} && sizeof(((struct {0} *)0)->{1}) == {3}",
                stringify!($name),
                stringify!($field).trim_start_matches("r#"),
                std::mem::offset_of!($name, $field),
                size_of::<$type>(),
            )),+),+]
        }
    };
}

constants! {
    FI_MSG: u64 = 1 << 1;
    FI_RMA: u64 = 1 << 2;
    FI_TAGGED: u64 = 1 << 3;
    FI_ATOMIC: u64 = 1 << 4;
    FI_READ: u64 = 1 << 8;
    FI_WRITE: u64 = 1 << 9;
    FI_RECV: u64 = 1 << 10;
    FI_SEND: u64 = 1 << 11;
    FI_REMOTE_READ: u64 = 1 << 12;
    FI_REMOTE_WRITE: u64 = 1 << 13;
    FI_MULTI_RECV: u64 = 1 << 16;
    FI_REMOTE_CQ_DATA: u64 = 1 << 17;
    FI_MORE: u64 = 1 << 18;
    FI_PEEK: u64 = 1 << 19;
    FI_COMPLETION: u64 = 1 << 24;
    FI_INJECT: u64 = 1 << 25;
    FI_INJECT_COMPLETE: u64 = 1 << 26;
    FI_TRANSMIT_COMPLETE: u64 = 1 << 27;
    FI_DELIVERY_COMPLETE: u64 = 1 << 28;
    FI_MATCH_COMPLETE: u64 = 1 << 31;
    FI_LOCAL_COMM: u64 = 1 << 51;
    FI_REMOTE_COMM: u64 = 1 << 52;
    FI_SOURCE: u64 = 1 << 57;
    FI_DISCARD: u64 = 1 << 58;
    FI_SYNC_ERR: u64 = 1 << 58;
    FI_FETCH_ATOMIC: u64 = 1 << 58;
    FI_CLAIM: u64 = 1 << 59;
    FI_DIRECTED_RECV: u64 = 1 << 59;
    FI_SELECTIVE_COMPLETION: u64 = 1 << 59;
    FI_COMPARE_ATOMIC: u64 = 1 << 59;
    FI_ORDER_SAS: u64 = 1 << 8;
    FI_ORDER_ATOMIC_RAR: u64 = 1 << 36;
    FI_ORDER_ATOMIC_RAW: u64 = 1 << 37;
    FI_ORDER_ATOMIC_WAR: u64 = 1 << 38;
    FI_ORDER_ATOMIC_WAW: u64 = 1 << 39;
    FI_ADDR_UNSPEC: u64 = u64::MAX;
    FI_ADDR_NOTAVAIL: u64 = u64::MAX;
    FI_EP_RDM: c_int = 3;
    FI_THREAD_SAFE: c_int = 1;
    FI_THREAD_DOMAIN: c_int = 3;
    FI_PROGRESS_AUTO: c_int = 1;
    FI_PROGRESS_MANUAL: c_int = 2;
    FI_RM_ENABLED: c_int = 2;
    FI_AV_TABLE: c_int = 2;
    FI_MR_PROV_KEY: c_int = 1 << 6;
    FI_MR_ALLOCATED: c_int = 1 << 5;
    FI_CQ_FORMAT_TAGGED: c_int = 4;
    FI_WAIT_NONE: c_int = 0;
    FI_WAIT_UNSPEC: c_int = 1;
    FI_WAIT_YIELD: c_int = 5;
    FI_GETOPSFLAG: c_int = 2;
    FI_SETOPSFLAG: c_int = 3;
    FI_ENABLE: c_int = 6;
    FI_OPT_MIN_MULTI_RECV: c_int = 0;
    FI_MIN: c_int = 0;
    FI_MAX: c_int = 1;
    FI_SUM: c_int = 2;
    FI_PROD: c_int = 3;
    FI_BOR: c_int = 6;
    FI_BAND: c_int = 7;
    FI_BXOR: c_int = 9;
    FI_ATOMIC_READ: c_int = 10;
    FI_ATOMIC_WRITE: c_int = 11;
    FI_CSWAP: c_int = 12;
    FI_INT8: c_int = 0;
    FI_DOUBLE: c_int = 9;
    FI_EOTHER: c_int = 256;
    FI_ETOOSMALL: c_int = 257;
    FI_EOPBADSTATE: c_int = 258;
    FI_EAVAIL: c_int = 259;
    FI_EBADFLAGS: c_int = 260;
    FI_EDOMAIN: c_int = 262;
    FI_ETRUNC: c_int = 265;
    FI_ENOKEY: c_int = 266;
    FI_ENOAV: c_int = 267;
    FI_CLASS_FABRIC: usize = 1;
    FI_CLASS_DOMAIN: usize = 2;
    FI_CLASS_EP: usize = 3;
    FI_CLASS_AV: usize = 11;
    FI_CLASS_MR: usize = 12;
    FI_CLASS_EQ: usize = 13;
    FI_CLASS_CQ: usize = 14;
    FI_CLASS_CNTR: usize = 15;
}

structures! {
    fid { fclass: usize, context: *mut c_void, ops: Slot }
    fi_provider {
        version: u32, fi_version: u32, context: [usize; 4], name: *const c_char, getinfo: Slot,
        fabric: Slot, cleanup: Slot
    }
    fid_fabric { fid: fid, ops: Slot, api_version: u32 }
    fid_domain { fid: fid, ops: Slot, mr: Slot }
    fid_av { fid: fid, ops: Slot }
    fid_cq { fid: fid, ops: Slot }
    fid_cntr { fid: fid, ops: Slot }
    fid_eq { fid: fid, ops: Slot }
    fid_mr { fid: fid, mem_desc: *mut c_void, key: u64 }
    fid_ep {
        fid: fid, ops: Slot, cm: Slot, msg: Slot, rma: Slot, tagged: Slot, atomic: Slot,
        collective: Slot
    }
    fi_info {
        next: *mut fi_info, caps: u64, mode: u64, addr_format: u32, src_addrlen: usize,
        dest_addrlen: usize, src_addr: *mut c_void, dest_addr: *mut c_void, handle: *mut fid,
        tx_attr: *mut fi_tx_attr, rx_attr: *mut fi_rx_attr, ep_attr: *mut fi_ep_attr,
        domain_attr: *mut fi_domain_attr, fabric_attr: *mut fi_fabric_attr
    }
    fi_tx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64, inject_size: usize,
        size: usize, iov_limit: usize, rma_iov_limit: usize
    }
    fi_rx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64,
        total_buffered_recv: usize, size: usize, iov_limit: usize
    }
    fi_ep_attr {
        r#type: c_int, protocol: u32, protocol_version: u32, max_msg_size: usize,
        msg_prefix_size: usize, max_order_raw_size: usize, max_order_war_size: usize,
        max_order_waw_size: usize, mem_tag_format: u64, tx_ctx_cnt: usize, rx_ctx_cnt: usize,
        auth_key_size: usize
    }
    fi_domain_attr {
        domain: *mut c_void, name: *mut c_char, threading: c_int, control_progress: c_int,
        data_progress: c_int, resource_mgmt: c_int, av_type: c_int, mr_mode: c_int,
        mr_key_size: usize, cq_data_size: usize, cq_cnt: usize, ep_cnt: usize, tx_ctx_cnt: usize,
        rx_ctx_cnt: usize, max_ep_tx_ctx: usize, max_ep_rx_ctx: usize, max_ep_stx_ctx: usize,
        max_ep_srx_ctx: usize, cntr_cnt: usize, mr_iov_limit: usize, caps: u64, mode: u64,
        auth_key: *mut u8, auth_key_size: usize, max_err_data: usize, mr_cnt: usize
    }
    fi_fabric_attr {
        fabric: *mut c_void, name: *mut c_char, prov_name: *mut c_char, prov_version: u32
    }
    fi_av_attr {
        r#type: c_int, rx_ctx_bits: c_int, count: usize, ep_per_node: usize, name: *const c_char,
        map_addr: *mut c_void, flags: u64
    }
    fi_cq_attr { size: usize, flags: u64, format: c_int, wait_obj: c_int }
    fi_cntr_attr { events: c_int, wait_obj: c_int }
    fi_mr_attr {
        mr_iov: *const iovec, iov_count: usize, access: u64, offset: u64, requested_key: u64,
        context: *mut c_void, auth_key_size: usize, auth_key: *mut u8, iface: c_int
    }
    fi_cq_tagged_entry {
        op_context: *mut c_void, flags: u64, len: usize, buf: *mut c_void, data: u64, tag: u64
    }
    fi_cq_err_entry {
        op_context: *mut c_void, flags: u64, len: usize, buf: *mut c_void, data: u64, tag: u64,
        olen: usize, err: c_int, prov_errno: c_int, err_data: *mut c_void, err_data_size: usize
    }
    fi_msg {
        msg_iov: *const iovec, desc: *mut c_void, iov_count: usize, addr: u64, context: *mut c_void,
        data: u64
    }
    fi_msg_tagged {
        msg_iov: *const iovec, desc: *mut c_void, iov_count: usize, addr: u64, tag: u64, ignore: u64,
        context: *mut c_void, data: u64
    }
    fi_rma_iov { addr: u64, len: usize, key: u64 }
    fi_msg_rma {
        msg_iov: *const iovec, desc: *mut c_void, iov_count: usize, addr: u64,
        rma_iov: *const fi_rma_iov, rma_iov_count: usize, context: *mut c_void, data: u64
    }
    fi_ioc { addr: *mut c_void, count: usize }
    fi_rma_ioc { addr: u64, count: usize, key: u64 }
    fi_msg_atomic {
        msg_iov: *const fi_ioc, desc: *mut c_void, iov_count: usize, addr: u64,
        rma_iov: *const fi_rma_ioc, rma_iov_count: usize, datatype: c_int, op: c_int,
        context: *mut c_void, data: u64
    }
    fi_atomic_attr { count: usize, size: usize }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    #[test]
    #[ignore = "needs MPI"]
    fn values_and_layouts_are_those_of_the_headers() {
        let headers = ["fi_atomic", "fi_tagged", "fi_errno", "providers/fi_prov"]
            .map(|it| format!("#include <rdma/{it}.h>\n"));
        let claims = [super::values(), super::layouts()].concat();
        let checks = claims.iter().map(|claim| format!("_Static_assert({claim}, \"\");\n"));
        let mut compiler = Command::new("cc")
            .args(["-fsyntax-only", "-xc", "-"])
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        let source = String::from_iter(headers.into_iter().chain(checks));
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        assert!(compiler.wait().unwrap().success());
    }
}
