//! Keeping the library's arithmetic out of the program's floating-point mode.
//!
//! A program may have turned on traps, or flushing to zero, on its own threads and so on those that
//! it starts. The compiler assumes the default mode, and freely computes values that it then drops.

use std::hint::black_box;

/// Runs `work` with no trap on, rounding to nearest, and with subnormal numbers.
#[inline(always)]
pub(crate) fn in_default_mode<T>(work: impl FnOnce() -> T) -> T {
    let mode = register::read();
    if mode & register::CONTROL == register::DEFAULT { work() } else { switched(mode, work) }
}

#[cold]
#[inline(never)]
fn switched<T>(mode: register::Bits, work: impl FnOnce() -> T) -> T {
    struct Restore(register::Bits);

    impl Drop for Restore {
        fn drop(&mut self) {
            register::write(self.0);
        }
    }

    let _restore = Restore(mode);
    register::write(mode & !register::CONTROL | register::DEFAULT);
    // The compiler knows of no tie between arithmetic and the mode, and could move one past the other.
    black_box(black_box(work)())
}

/// MXCSR. Rust does not use the x87 unit, which has a mode of its own.
#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    pub type Bits = u32;
    /// All but the flags of what has happened so far.
    pub const CONTROL: Bits = 0xffc0;
    /// Every exception is masked.
    pub const DEFAULT: Bits = 0x1f80;

    #[inline(always)]
    pub fn read() -> Bits {
        let mut bits = 0;
        // SAFETY: it writes four bytes, to a live integer of that size.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut bits, options(nostack, preserves_flags)) };
        bits
    }

    pub fn write(bits: Bits) {
        // SAFETY: it reads a live integer, which is the default mode or one that this thread had.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const bits, options(nostack)) };
    }
}

/// FPCR.
#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub type Bits = u64;
    pub const CONTROL: Bits = !0;
    pub const DEFAULT: Bits = 0;

    #[inline(always)]
    pub fn read() -> Bits {
        let bits;
        // SAFETY: it only reads a register that every thread may read.
        unsafe { asm!("mrs {}, fpcr", out(reg) bits, options(nostack, preserves_flags)) };
        bits
    }

    pub fn write(bits: Bits) {
        // SAFETY: it is the default mode, or one that this thread had.
        unsafe { asm!("msr fpcr, {}", in(reg) bits, options(nostack)) };
    }
}

/// Elsewhere the mode is left as it is.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub type Bits = u32;
    pub const CONTROL: Bits = !0;
    pub const DEFAULT: Bits = 0;

    pub fn read() -> Bits {
        DEFAULT
    }

    pub fn write(_: Bits) {}
}
