//! Collectives whose types are known only at run time.

use std::sync::Arc;

use crate::api::{Collective, Core, Group, forming};
use crate::error::{Error, Result};
use crate::names::Rank;
use crate::reduction::{CustomOp, Element, Form, Kernel, Method, Op};

/// An element's type.
#[derive(Clone, Copy)]
pub struct Type {
    pub(super) form: Form,
    kernel: fn(Op) -> Option<Kernel>,
}

impl Type {
    /// That of `T`.
    #[inline]
    pub const fn of<T: Element>() -> Type {
        Type { form: Form::of::<T>(), kernel: Kernel::best::<T::Scalar> }
    }

    /// So many bytes, on which only a custom operation works.
    #[inline]
    pub const fn opaque(width: usize) -> Type {
        Type { form: Form { width, ..Form::of::<u8>() }, kernel: |_| None }
    }

    /// The bytes in an element.
    #[inline]
    pub const fn width(self) -> usize {
        self.form.width
    }

    /// Makes a collective take its bytes as elements of this type. They must be whole ones.
    #[inline]
    pub fn apply_to(self, mut collective: Collective<'_, u8>) -> Collective<'_, u8> {
        collective.order.form = self.form;
        if let Method::Builtin(_, kernel) = &mut collective.order.method {
            *kernel = self.kernel;
        }
        collective
    }
}

/// A barrier in the form of the other collectives.
#[inline]
pub fn barrier(group: &Group) -> Collective<'_, u8> {
    group.barrier().0
}

/// An operation on runs of elements. `apply(out, own, other, other_is_higher)` writes to `out` the
/// combination of `other` with `own` or, without that, with `out` itself.
pub fn custom_op(
    name: &str,
    apply: impl Fn(&mut [u8], Option<&[u8]>, &[u8], bool) + Send + Sync + 'static,
) -> CustomOp<u8> {
    CustomOp::on_bytes(name, Arc::new(apply))
}

/// Revokes a group whose next collective this core cannot make, for a bad argument.
#[cold]
pub fn refuse(group: &Group, core: &Core) {
    group.refuse(core.worker_cell(), &Error::invalid(""));
}

/// Makes a group without a word to its other members, who each do the same before any uses it.
pub fn labelled_group(core: &mut Core, members: &[Rank], label: u64) -> Result<Group> {
    forming::labelled(core, members, label)
}
