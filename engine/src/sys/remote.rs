//! Copying from and to another process's memory through the kernel.
//!
//! A process id proves nothing: it may be from another namespace, have been used again, or name a
//! process that has since run `exec`. So each core keeps a random token in its private memory, and
//! every copy looks for it.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use zerocopy::IntoBytes;

/// Where a token is, and what it says.
#[derive(Clone, Copy)]
pub(crate) struct Proof {
    pub address: u64,
    pub value: [u64; 2],
}

/// It is void once dropped.
pub(crate) struct Token(Box<[AtomicU64; 2]>);

impl Token {
    pub fn new() -> io::Result<Token> {
        let value = u128::from_ne_bytes(super::random().map_err(io::Error::other)?);
        Ok(Token(Box::new([value as u64 | 1, (value >> 64) as u64].map(AtomicU64::new))))
    }

    pub fn proof(&self) -> Proof {
        let value = self.0.each_ref().map(|word| word.load(SeqCst));
        Proof { address: self.0.as_ptr().expose_provenance() as u64, value }
    }
}

impl Drop for Token {
    fn drop(&mut self) {
        // SAFETY: the word is live. The write is volatile, since only other processes read it.
        unsafe { self.0[0].as_ptr().write_volatile(0) };
    }
}

/// A process that is said to have this id and this token.
#[derive(Clone, Copy)]
pub(crate) struct Process {
    pub id: libc::pid_t,
    pub proof: Proof,
}

fn piece(address: u64, len: usize) -> libc::iovec {
    libc::iovec { iov_base: std::ptr::without_provenance_mut(address as usize), iov_len: len }
}

fn whole(copied: isize, len: usize) -> io::Result<()> {
    match usize::try_from(copied) {
        Err(_) => Err(io::Error::last_os_error()),
        Ok(copied) if copied < len => Err(io::ErrorKind::UnexpectedEof.into()),
        Ok(_) => Ok(()),
    }
}

impl Process {
    pub fn prove(&self) -> io::Result<()> {
        self.read(0, &mut [])
    }

    /// The token is read in the same system call, and so from the same process.
    pub fn read(&self, address: u64, into: &mut [u8]) -> io::Result<()> {
        let (mut token, len) = ([0_u64; 2], into.len());
        let local = [token.as_mut_bytes(), into]
            .map(|part| libc::iovec { iov_base: part.as_mut_ptr().cast(), iov_len: part.len() });
        let remote = [piece(self.proof.address, 16), piece(address, len)];
        // SAFETY: the kernel writes only the two local slices, and checks the remote addresses.
        let copied =
            unsafe { libc::process_vm_readv(self.id, local.as_ptr(), 2, remote.as_ptr(), 2, 0) };
        whole(copied, 16 + len)?;
        (token == self.proof.value).then_some(()).ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    /// The process has given this range to be written. The token is read just before.
    pub fn write(&self, address: u64, from: &[u8]) -> io::Result<()> {
        self.prove()?;
        let local = libc::iovec { iov_base: from.as_ptr().cast_mut().cast(), iov_len: from.len() };
        // SAFETY: the kernel only reads the local slice. If the process is this one, the range is
        // another core's, which leaves it alone until the single-copy slot says that this writer is
        // done.
        let copied = unsafe {
            libc::process_vm_writev(self.id, &local, 1, &piece(address, from.len()), 1, 0)
        };
        whole(copied, from.len())
    }
}

/// Why local peers that the launcher has not introduced could not copy from this process.
pub(crate) fn obstacle() -> Option<String> {
    let own = Token::new()
        .and_then(|token| Process { id: std::process::id() as _, proof: token.proof() }.prove());
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let may_trace = rustix::thread::capabilities(None)
        .is_ok_and(|set| set.effective.contains(rustix::thread::CapabilitySet::SYS_PTRACE));
    match (own, scope.trim()) {
        (Err(error), _) => Some(format!("process_vm_readv is refused: {error}")),
        (_, "1" | "2") if may_trace => None,
        (_, scope @ ("1" | "2" | "3")) => Some(format!("Yama's ptrace_scope is {scope}")),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_copied_from_or_to_a_process_that_lacks_the_token() {
        let (token, other, mut bytes) = (Token::new().unwrap(), Token::new().unwrap(), [1_u8; 4]);
        let (id, address) =
            (std::process::id() as _, bytes.as_mut_ptr().expose_provenance() as u64);
        let (real, mut copy) = (Process { id, proof: token.proof() }, [0; 4]);
        real.write(address, &[2; 4]).and_then(|()| real.read(address, &mut copy)).unwrap();
        let double =
            Process { id, proof: Proof { address: other.proof().address, ..token.proof() } };
        drop(token);
        for false_one in [double, real, Process { id: 0, ..real }] {
            assert!(
                false_one.write(address, &[3; 4]).is_err()
                    && false_one.read(address, &mut [0; 4]).is_err()
            );
        }
        assert_eq!((copy, *std::hint::black_box(&bytes)), ([2; 4], [2; 4]));
    }
}
