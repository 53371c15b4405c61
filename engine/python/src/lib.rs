//! `spinwire._native`, on which the Python package is built. `spinwire/_native.pyi` has its signatures.

mod client;
mod collectives;
mod core;
#[allow(unsafe_code)]
mod dlpack;
mod element;
mod error;
mod group;
#[allow(unsafe_code)]
mod memory;
#[allow(unsafe_code)]
mod requests;
mod serving;
#[allow(unsafe_code)]
mod sharing;
mod waiting;

#[pyo3::pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{client::Client, core::Core, group::Group, requests::Status, waiting::Request};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Runs the `spinwire` command, which `program` would start again.
    #[pyfunction]
    fn command(py: Python<'_>, program: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
        py.detach(|| spinwire_cli::main(program, arguments))
    }
}
