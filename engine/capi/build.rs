//! Names the shared library. The name has no number, since its interface only ever grows.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libspinwire.so");
    // Threads of the engine's own may outlive a `dlclose`.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
