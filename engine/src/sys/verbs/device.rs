//! Open devices, and what they say of their ports.

use std::ffi::CStr;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use ibverbs_sys as ffi;

use super::{checked, library, made};

pub(crate) struct Device {
    pub(super) context: NonNull<ffi::ibv_context>,
    pub name: String,
}

// SAFETY: libibverbs allows a context to be used from any thread, and from several at once.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    /// The name of each device that is wanted, with what came of opening it.
    pub fn open_where(
        is_wanted: impl Fn(&str) -> bool,
    ) -> io::Result<Vec<(String, io::Result<Device>)>> {
        crate::sys::stdio::reserve();
        if let Err(problem) = library::load() {
            // That matters only on a host with a device.
            let devices = std::fs::read_dir("/sys/class/infiniband").map_or(0, Iterator::count);
            return if devices == 0 { Ok(Vec::new()) } else { Err(io::Error::other(problem)) };
        }
        let mut count = 0;
        // SAFETY: `count` is a live integer.
        let list = match made(unsafe { library::ibv_get_device_list(&mut count) }) {
            Ok(list) => list.as_ptr(),
            // The kernel has no RDMA support.
            Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => return Ok(Vec::new()),
            Err(error) => return Err(error),
        };
        // SAFETY: the list holds `count` devices, which are valid until it is freed.
        let open = |at| unsafe { Device::open(*list.add(at), &is_wanted) };
        let devices = (0..count as usize).filter_map(open).collect();
        // SAFETY: the list is freed once, and devices that were opened stay valid.
        unsafe { library::ibv_free_device_list(list) };
        Ok(devices)
    }

    /// # Safety
    /// `device` comes from a list that has not been freed.
    unsafe fn open(
        device: *mut ffi::ibv_device,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Option<(String, io::Result<Device>)> {
        // SAFETY: the device is valid, and its name is a C string inside it.
        let name = unsafe { CStr::from_ptr(library::ibv_get_device_name(device)) };
        let name = Some(name.to_string_lossy().into_owned()).filter(|name| is_wanted(name))?;
        // SAFETY: the device is valid.
        let open = |()| made(unsafe { library::ibv_open_device(device) });
        let opened = super::fork::protect().and_then(open).and_then(|context| {
            let device = Device { context, name: name.clone() };
            rustix::io::ioctl_fionbio(device.events(), true)?;
            Ok(device)
        });
        Some((name, opened))
    }

    /// Whether it speaks InfiniBand's transport, as RoCE does too. The others lack its UD.
    pub fn has_datagrams(&self) -> bool {
        // SAFETY: the context is open, and keeps its device alive.
        unsafe { (*(*self.context.as_ptr()).device).transport_type == ffi::IBV_TRANSPORT_IB }
    }

    pub fn partition_key(&self, port: u8, index: u16) -> io::Result<u16> {
        let mut key = 0;
        // SAFETY: the context is open, and `key` is live.
        checked(unsafe {
            library::ibv_query_pkey(self.context.as_ptr(), port, index.into(), &mut key)
        })?;
        Ok(u16::from_be(key))
    }

    pub fn limits(&self) -> io::Result<ffi::ibv_device_attr> {
        let mut limits = ffi::ibv_device_attr::default();
        // SAFETY: the context is open, and `limits` is live.
        checked(unsafe { library::ibv_query_device(self.context.as_ptr(), &mut limits) })?;
        Ok(limits)
    }

    pub fn port(&self, number: u8) -> io::Result<ffi::ibv_port_attr> {
        let mut port = ffi::ibv_port_attr::default();
        // SAFETY: the context is open. The call fills a prefix of the zeroed struct, which is how
        // the header's own inline function uses it.
        checked(unsafe {
            library::ibv_query_port(self.context.as_ptr(), number, (&raw mut port).cast())
        })?;
        Ok(port)
    }

    /// The GIDs of all ports. `room` is the sum of their tables' lengths.
    pub fn gids(&self, room: usize) -> io::Result<Vec<ffi::ibv_gid_entry>> {
        let mut entries = vec![ffi::ibv_gid_entry::default(); room];
        let (context, size) = (self.context.as_ptr(), size_of::<ffi::ibv_gid_entry>());
        // SAFETY: the context is open, and there is room for `room` entries of `size` bytes.
        let found =
            unsafe { library::_ibv_query_gid_table(context, entries.as_mut_ptr(), room, 0, size) };
        let failed = |_| io::Error::from_raw_os_error(-found as i32);
        entries.truncate(usize::try_from(found).map_err(failed)?);
        Ok(entries)
    }

    pub fn gid_bytes(entry: &ffi::ibv_gid_entry) -> [u8; 16] {
        // SAFETY: both forms of the union are 16 plain bytes.
        unsafe { entry.gid.raw }
    }

    /// Readable when [`Device::next_event`] has one.
    pub fn events(&self) -> BorrowedFd<'_> {
        // SAFETY: the context is open, and keeps the descriptor open until it is closed.
        unsafe { BorrowedFd::borrow_raw((*self.context.as_ptr()).async_fd) }
    }

    /// An asynchronous event. It is acknowledged here, since destroying a queue pair waits for that.
    pub fn next_event(&self) -> Option<DeviceEvent> {
        use ffi::{IBV_EVENT_QP_ACCESS_ERR, IBV_EVENT_QP_FATAL, IBV_EVENT_QP_REQ_ERR};
        let mut event = ffi::ibv_async_event::default();
        // SAFETY: the context is open and `event` is live. Those three kinds name a queue pair, which
        // stays until the event is acknowledged. That is done once. A description is a static C string.
        unsafe {
            checked(library::ibv_get_async_event(self.context.as_ptr(), &mut event)).ok()?;
            let kind = event.event_type;
            let failed_queue_pair =
                matches!(kind, IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR)
                    .then(|| (*event.element.qp).qp_num);
            library::ibv_ack_async_event(&mut event);
            let text =
                CStr::from_ptr(library::ibv_event_type_str(kind)).to_string_lossy().into_owned();
            Some(DeviceEvent { kind, text, failed_queue_pair })
        }
    }
}

pub(crate) struct DeviceEvent {
    pub kind: ffi::ibv_event_type,
    pub text: String,
    /// The number of the queue pair that has failed, if that is the news.
    pub failed_queue_pair: Option<u32>,
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: the context is open, and all that was made from it held this value alive.
        unsafe { library::ibv_close_device(self.context.as_ptr()) };
    }
}
