//! The XDP program, which is written out here as instructions and so needs no compiler.
//!
//! One serves an interface, for every core and process. Each receive queue has at most one owner,
//! and only whole datagrams for its address and port are steered to it. All else goes on to the
//! kernel, as does everything once the owner's socket has closed.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddrV4;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use super::packet::HEADERS;
use crate::sys::bpf::{self, Map, Name};
use crate::sys::netlink;

/// The number changes with the layout of the maps.
const NAME: Name = *b"spinwire_1\0\0\0\0\0\0";
const ARRAY: u32 = 2;
const SOCKETS: u32 = 17;

pub(super) struct Program {
    /// By queue: an address and a port as they are on the wire, and the longest IP packet.
    owners: Map<8>,
    sockets: Map<4>,
    _link: OwnedFd,
    pub is_native: bool,
}

impl Program {
    /// Attaches the program, or shares the one that is attached.
    pub fn on(interface: &str) -> io::Result<Arc<Program>> {
        type InterfaceKey = (u32, String, String);
        static ALL: Mutex<BTreeMap<InterfaceKey, Weak<Program>>> = Mutex::new(BTreeMap::new());
        let interface_key = (std::process::id(), crate::sys::network_stack(), interface.to_owned());
        let mut all = ALL.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(program) = all.get(&interface_key).and_then(Weak::upgrade) {
            return Ok(program);
        }
        // Another process may be attaching it, or be the last to let go, at this moment.
        let mut attempts = 0;
        loop {
            let link = netlink::link(interface)?;
            match link
                .program
                .map_or_else(|| Program::attach(&link), |id| Program::share(id, link.is_native))
            {
                Ok(program) => {
                    return Ok(Arc::new(program))
                        .inspect(|new| _ = all.insert(interface_key, Arc::downgrade(new)));
                }
                Err(error)
                    if attempts < 50
                        && matches!(
                            error.raw_os_error(),
                            Some(libc::EBUSY | libc::EEXIST | libc::ENOENT)
                        ) =>
                {
                    attempts += 1
                }
                Err(error) => return Err(error),
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// Loads it, which shows whether this process may, and touches no interface.
    pub fn load(interface: u32, queues: u32) -> io::Result<(OwnedFd, Map<8>, Map<4>)> {
        let (owners, sockets) = (Map::new(ARRAY, queues)?, Map::new(SOCKETS, queues)?);
        Ok((
            bpf::load_xdp(NAME, &code(interface, owners.0.as_raw_fd(), sockets.0.as_raw_fd()))?,
            owners,
            sockets,
        ))
    }

    fn attach(link: &netlink::Link) -> io::Result<Program> {
        let (program, owners, sockets) = Program::load(link.index, link.queues)?;
        // A bond would run it on its members, whose packets no socket on the bond can take.
        let native = if link.kind == "bond" {
            Err(io::ErrorKind::Unsupported.into())
        } else {
            bpf::attach(&program, link.index, true)
        };
        let (_link, is_native) = match native {
            Ok(held) => (held, true),
            Err(error) if matches!(error.raw_os_error(), Some(libc::EBUSY | libc::EEXIST)) => {
                return Err(error);
            }
            Err(error) => {
                let held = bpf::attach(&program, link.index, false)?;
                tracing::warn!(
                    "using generic XDP, which slows the interface's other traffic, since at MTU {} the driver says: {error}",
                    link.mtu
                );
                (held, false)
            }
        };
        Ok(Program { owners, sockets, _link, is_native })
    }

    pub fn share(id: u32, is_native: bool) -> io::Result<Program> {
        let explain = |error: io::Error| match error.kind() {
            io::ErrorKind::PermissionDenied => io::Error::other(
                "it has an XDP program already; if that is another spinwire process's, sharing it needs CAP_SYS_ADMIN",
            ),
            _ => error,
        };
        let (NAME, [owners, sockets]) = bpf::program_with_id(id).map_err(explain)? else {
            return Err(io::Error::other(format!("it has another XDP program, with id {id}")));
        };
        Ok(Program {
            owners: Map::with_id(owners)?,
            sockets: Map::with_id(sockets)?,
            _link: bpf::link_of(id)?,
            is_native,
        })
    }

    /// Gives a queue's datagrams for `own` to the socket that is bound to it.
    pub fn steer(
        &self,
        queue: u32,
        socket: BorrowedFd<'_>,
        own: SocketAddrV4,
        longest: u16,
    ) -> io::Result<()> {
        let ([a, b, c, d], [e, f], [g, h]) =
            (own.ip().octets(), own.port().to_be_bytes(), longest.to_ne_bytes());
        self.owners.set(queue, [a, b, c, d, e, f, g, h])?;
        self.sockets.set(queue, socket.as_raw_fd().to_ne_bytes())
    }
}

/// An operation, its two registers, an offset and a constant.
type Instruction = (u8, u8, u8, i16, i32);

fn code(interface: u32, owners: i32, sockets: i32) -> Vec<[u8; 8]> {
    const BYTE: u8 = 0x71;
    const HALF: u8 = 0x69;
    const WORD: u8 = 0x61;
    const PACKET: u8 = 7;
    const END: u8 = 8;
    const QUEUE: u8 = 6;
    const STACK: u8 = 10;
    const MAP_LOOKUP_ELEM: i32 = 1;
    const REDIRECT_MAP: i32 = 51;
    const XDP_PASS: i32 = 2;
    /// Stands for the distance to the last two instructions.
    const PASS: i16 = i16::MAX;
    const EXIT: Instruction = (0x95, 0, 0, 0, 0);

    let load = |size, to, from, offset| (size, to, from, offset, 0);
    let copy = |to, from| (0xbf, to, from, 0, 0);
    let set = |to, value| (0xb7, to, 0, 0, value);
    let add = |to, value| (0x07, to, 0, 0, value);
    let call = |helper| (0x85, 0, 0, 0, helper);
    let map = |file| [(0x18, 1, 1, 0, file), (0, 0, 0, 0, 0)];
    let pass_if_above = |left, right| (0x2d, left, right, PASS, 0);
    let on_wire = |value: u16| i32::from(value.to_be());
    let expect = |size, offset, value| [load(size, 2, PACKET, offset), (0x55, 2, 0, PASS, value)];
    let expect_owners = |offset, theirs| {
        [load(HALF, 2, PACKET, offset), load(HALF, 3, 0, theirs), (0x5d, 2, 3, PASS, 0)]
    };

    let parts: [&[Instruction]; 17] = [
        &[load(WORD, PACKET, 1, 0), load(WORD, END, 1, 4), load(WORD, QUEUE, 1, 16)],
        // A socket takes packets of its own interface alone, and not of one beneath it.
        &[load(WORD, 2, 1, 12), (0x55, 2, 0, PASS, interface as i32)],
        // It has all its headers, and is IPv4 without options, UDP, and no fragment.
        &[copy(2, PACKET), add(2, HEADERS as i32), pass_if_above(2, END)],
        &expect(HALF, 12, on_wire(0x0800)),
        &expect(BYTE, 14, 0x45),
        &expect(BYTE, 23, 17),
        &[load(HALF, 2, PACKET, 20), (0x45, 2, 0, PASS, on_wire(0x3fff))],
        // Look up the queue's owner.
        &[(0x63, STACK, QUEUE, -4, 0), copy(2, STACK), add(2, -4)],
        &map(owners),
        &[call(MAP_LOOKUP_ELEM), (0x15, 0, 0, PASS, 0)],
        // It is for that address and port, and fits a frame.
        &expect_owners(30, 0),
        &expect_owners(32, 2),
        &expect_owners(36, 4),
        &[load(HALF, 2, PACKET, 16), (0xdc, 2, 0, 0, 16), load(HALF, 3, 0, 6), pass_if_above(2, 3)],
        &map(sockets),
        &[copy(2, QUEUE), set(3, XDP_PASS), call(REDIRECT_MAP), EXIT],
        &[set(0, XDP_PASS), EXIT],
    ];
    let all = parts.concat();
    let encode = |(at, &(operation, to, from, offset, constant)): (usize, &Instruction)| {
        let offset = if offset == PASS { (all.len() - 3 - at) as i16 } else { offset };
        let registers =
            if cfg!(target_endian = "little") { from << 4 | to } else { to << 4 | from };
        let ([a, b], [c, d, e, f]) = (offset.to_ne_bytes(), constant.to_ne_bytes());
        [operation, registers, a, b, c, d, e, f]
    };
    all.iter().enumerate().map(encode).collect()
}
