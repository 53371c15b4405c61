//! The operations that a reduction can be given.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use super::arithmetic::sweep;
use super::element::{Element, Plain};
use super::kernel::Kernel;

/// A built-in operation.
///
/// Integers wrap on overflow. Among floats, -0 is less than 0, and a NaN on either side gives NaN,
/// also for `Min` and `Max`. The bitwise operations are for integers only.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// `a + b`
    Sum,
    /// `a * b`
    Product,
    /// The least. For [`Located`](crate::Located) values, with its location.
    Min,
    /// The greatest. For [`Located`](crate::Located) values, with its location.
    Max,
    /// `a & b`
    BitAnd,
    /// `a | b`
    BitOr,
    /// `a ^ b`
    BitXor,
}

impl Op {
    /// In the order of their declaration, which gives their numbers on the wire.
    pub(crate) const ALL: [Op; 7] =
        [Op::Sum, Op::Product, Op::Min, Op::Max, Op::BitAnd, Op::BitOr, Op::BitXor];
}

/// Like a kernel, and told whether `other` comes from higher ranks.
pub(crate) type Custom = Arc<dyn Fn(&mut [u8], Option<&[u8]>, &[u8], bool) + Send + Sync>;

/// A program's own operation, on any [`Plain`] type. It must be associative, and need not commute.
///
/// ```
/// use spinwire::{Config, CustomOp};
///
/// // [a, b] stands for x ↦ ax + b. Lower ranks are applied first.
/// let then = CustomOp::new("then", |f: [i64; 2], g: [i64; 2]| [g[0] * f[0], g[0] * f[1] + g[1]]);
/// let composed = spinwire::run(Config::default().cores(2), |core| {
///     let mut map = [[2, i64::from(core.rank().0)]];
///     core.allreduce(&mut map, &then).map(|()| map[0])
/// })?;
/// assert_eq!(composed, [[4, 1], [4, 1]]);
/// # Ok::<(), spinwire::Error>(())
/// ```
#[derive(Clone)]
pub struct CustomOp<T> {
    apply: Custom,
    checksum: u16,
    element: PhantomData<fn(T, T) -> T>,
}

impl<T: Plain> CustomOp<T> {
    /// The first argument of `combine` always comes from lower members than the second. Ranks
    /// that give a collective operations with different names get a mismatch.
    ///
    /// It runs only on the core's thread, while the program is inside the core. If it panics, the
    /// collective fails and the group is revoked.
    pub fn new(name: &str, combine: impl Fn(T, T) -> T + Send + Sync + 'static) -> CustomOp<T> {
        let apply = move |out: &mut [u8], own: Option<&[u8]>, other: &[u8], other_is_higher| {
            match other_is_higher {
                true => sweep(out, own, other, &combine),
                false => sweep(out, own, other, |own, other| combine(other, own)),
            }
        };
        CustomOp::on_bytes(name, Arc::new(apply))
    }

    pub(crate) fn on_bytes(name: &str, apply: Custom) -> CustomOp<T> {
        let checksum =
            name.bytes().fold(0_u16, |sum, byte| sum.wrapping_mul(251).wrapping_add(byte.into()));
        CustomOp { apply, checksum, element: PhantomData }
    }
}

impl<T> fmt::Debug for CustomOp<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("CustomOp")
    }
}

/// What a reduction of `T` can be given: an [`Op`], or a reference to a [`CustomOp`].
#[diagnostic::on_unimplemented(note = "a struct is reduced by a reference to a `CustomOp`")]
pub trait Operator<'a, T>: Sealed<'a, T> {}

impl<T: Element> Operator<'_, T> for Op {}
impl<'a, T: Plain> Operator<'a, T> for &'a CustomOp<T> {}

/// Public only in name, so that [`Operator`] can grow and cannot be implemented elsewhere.
pub trait Sealed<'a, T> {
    #[doc(hidden)]
    fn method(self) -> Method<'a>;
}

/// An operator without its type. It is `pub` only to appear in a sealed trait.
#[derive(Clone, Copy)]
pub enum Method<'a> {
    /// The collective only moves data.
    None,
    /// The operation, and where to get its kernel.
    Builtin(Op, fn(Op) -> Option<Kernel>),
    /// The program's own, and the checksum of its name.
    Custom(&'a Custom, u16),
}

impl<'a, T: Element> Sealed<'a, T> for Op {
    #[inline]
    fn method(self) -> Method<'a> {
        Method::Builtin(self, Kernel::best::<T::Scalar>)
    }
}

impl<'a, T: Plain> Sealed<'a, T> for &'a CustomOp<T> {
    #[inline]
    fn method(self) -> Method<'a> {
        Method::Custom(&self.apply, self.checksum)
    }
}
