//! The few `bpf` system calls that an XDP program and its maps need.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use zerocopy::{IntoBytes, transmute};

const MAP_CREATE: u32 = 0;
const MAP_UPDATE_ELEM: u32 = 2;
const PROG_LOAD: u32 = 5;
const PROG_GET_FD_BY_ID: u32 = 13;
const MAP_GET_FD_BY_ID: u32 = 14;
const OBJ_GET_INFO_BY_FD: u32 = 15;
const LINK_CREATE: u32 = 28;
const LINK_GET_FD_BY_ID: u32 = 30;
const LINK_GET_NEXT_ID: u32 = 31;

const PROG_TYPE_XDP: u32 = 6;
const ATTACH_XDP: u32 = 37;

/// A program's name, padded with zeroes.
pub(crate) type Name = [u8; 16];

/// # Safety
///
/// `words` are the start of the command's `bpf_attr`, and each address in them is live for all that
/// the command reads or writes there.
unsafe fn bpf(command: u32, words: &mut [u32]) -> io::Result<i32> {
    // SAFETY: the kernel uses no more of the words than there are, and the caller vouches for them.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, words.as_mut_ptr(), size_of_val(words)) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}

/// # Safety
///
/// As for [`bpf`], with a command that returns a descriptor.
unsafe fn open(command: u32, words: &mut [u32]) -> io::Result<OwnedFd> {
    super::stdio::reserve();
    // Before Linux 5.11, maps and programs count as locked memory.
    super::limits::allow_locking();
    // SAFETY: the caller vouches for the words, and nothing else owns the new descriptor.
    unsafe { bpf(command, words).map(|file| OwnedFd::from_raw_fd(file)) }
}

fn address<T: ?Sized>(pointer: *const T) -> [u32; 2] {
    transmute!(pointer.cast::<u8>().expose_provenance() as u64)
}

fn number(file: &OwnedFd) -> u32 {
    file.as_raw_fd() as u32
}

/// A map from numbers to values of `N` bytes.
pub(crate) struct Map<const N: usize>(pub OwnedFd);

impl<const N: usize> Map<N> {
    pub fn new(kind: u32, entries: u32) -> io::Result<Self> {
        // SAFETY: it takes no address, and returns a descriptor.
        unsafe { open(MAP_CREATE, &mut [kind, 4, N as u32, entries]) }.map(Map)
    }

    pub fn with_id(id: u32) -> io::Result<Self> {
        // SAFETY: it takes no address, and returns a descriptor.
        let map = unsafe { open(MAP_GET_FD_BY_ID, &mut [id]) }?;
        let mut info = [0; 4];
        // SAFETY: the start of a map's description has no address.
        unsafe { describe(&map, &mut info) }?;
        (info[2..] == [4, N as u32])
            .then_some(Map(map))
            .ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    pub fn set(&self, key: u32, value: [u8; N]) -> io::Result<()> {
        let mut words =
            [[number(&self.0), 0], address(&raw const key), address(&raw const value), [0; 2]];
        // SAFETY: the key and the value are live, and as long as the map's.
        unsafe { bpf(MAP_UPDATE_ELEM, words.as_flattened_mut()) }.map(drop)
    }
}

/// # Safety
///
/// Each address in `info` is live for as much as its count there says.
unsafe fn describe(object: &OwnedFd, info: &mut [u32]) -> io::Result<()> {
    let mut words = [[number(object), size_of_val(info) as u32], address(std::ptr::from_mut(info))];
    // SAFETY: `info` is live for its length, and the caller vouches for what it points to.
    unsafe { bpf(OBJ_GET_INFO_BY_FD, words.as_flattened_mut()) }.map(drop)
}

pub(crate) fn load_xdp(name: Name, code: &[[u8; 8]]) -> io::Result<OwnedFd> {
    let licence = c"MIT OR Apache-2.0".to_bytes_with_nul();
    let mut words = [0; 18];
    words[..6].copy_from_slice(
        [[PROG_TYPE_XDP, code.len() as u32], address(code), address(licence)].as_flattened(),
    );
    words[12..16].as_mut_bytes().copy_from_slice(&name);
    words[17] = ATTACH_XDP;
    // SAFETY: the code and the licence are live, there is no log, and it returns a descriptor.
    unsafe { open(PROG_LOAD, &mut words) }
}

/// The program stays on the interface for as long as any process has the link.
pub(crate) fn attach(program: &OwnedFd, interface: u32, is_native: bool) -> io::Result<OwnedFd> {
    let mode = if is_native { 4 } else { 2 };
    // SAFETY: it takes no address, and returns a descriptor.
    unsafe { open(LINK_CREATE, &mut [number(program), interface, ATTACH_XDP, mode]) }
}

/// A program's name, and the ids of its first two maps.
pub(crate) fn program_with_id(id: u32) -> io::Result<(Name, [u32; 2])> {
    // SAFETY: it takes no address, and returns a descriptor.
    let program = unsafe { open(PROG_GET_FD_BY_ID, &mut [id]) }?;
    let (mut info, mut maps, mut name) = ([0; 20], [0_u32; 2], Name::default());
    info[13] = maps.len() as u32;
    info[14..16].copy_from_slice(&address(&raw mut maps));
    // SAFETY: the only address is that of `maps`, which has room for the count before it.
    unsafe { describe(&program, &mut info) }?;
    name.copy_from_slice(info[16..].as_bytes());
    Ok((name, maps))
}

/// Another hold on the link that a program is attached by.
pub(crate) fn link_of(program: u32) -> io::Result<OwnedFd> {
    let mut ids = [0; 2];
    loop {
        // SAFETY: neither system call takes an address, and the second returns a descriptor. The
        // start of a link's description has no address.
        let (link, info) = unsafe {
            bpf(LINK_GET_NEXT_ID, &mut ids)?;
            ids[0] = ids[1];
            let (link, mut info) = (open(LINK_GET_FD_BY_ID, &mut [ids[0]]), [0; 3]);
            link.iter().try_for_each(|link| describe(link, &mut info))?;
            (link, info)
        };
        if info[2] == program {
            return link;
        }
    }
}
