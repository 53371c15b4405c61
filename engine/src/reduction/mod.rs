//! The types that collectives carry, and the operations that combine them.
//!
//! Every built-in operation commutes bit for bit, and gives the same bits with any instruction set.

mod arithmetic;
#[allow(unsafe_code)]
mod atomic;
mod element;
#[allow(unsafe_code)]
mod kernel;
mod operator;
mod short;

pub use atomic::{Atomic, Change};
pub(crate) use atomic::{Update, bits_of, from_bits};
pub use element::{Element, Located, Plain};
pub(crate) use element::{Form, type_name};
pub(crate) use kernel::Kernel;
pub(crate) use operator::{Custom, Method};
pub use operator::{CustomOp, Op, Operator};

#[cfg(test)]
mod tests;
