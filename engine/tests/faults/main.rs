//! Jobs of real processes that are killed, stopped, flooded and pestered, on every fabric.
//!
//! `CAMPAIGN=full` runs each test at its full size, and `SOAK_SECONDS=N` sets the soak's length.

mod atomics;
mod deaths;
mod endings;
mod job;
mod pressure;
mod strangers;
mod traffic;

/// Makes a test of each function for each fabric that is named.
macro_rules! on {
    ($fabrics:tt: $($test:ident),+ $(,)?) => {
        $(mod $test { crate::on!(@each $test $fabrics); })+
    };
    (@each $test:ident [$($fabric:ident),+]) => { $(crate::on!(@one $test $fabric);)+ };
    (@one $test:ident verbs) => { crate::on!(@test $test verbs "needs verbs; slow in a guest"); };
    // On the model NIC, a sender that is killed in the middle of a datagram blocks the receiver's ring.
    (@one $test:ident softroce) => { crate::on!(@test $test verbs "needs Soft-RoCE; slow"); };
    (@one $test:ident xdp) => { crate::on!(@test $test xdp "needs veth"); };
    (@one $test:ident slow_xdp) => { crate::on!(@test $test xdp "needs veth; slow"); };
    (@one $test:ident slow_udp) => { crate::on!(@test $test udp "slow"); };
    (@one $test:ident $fabric:ident) => { crate::on!(@test $test $fabric); };
    (@test $test:ident $fabric:ident $($marks:literal)?) => {
        #[test]
        $(#[ignore = $marks])?
        fn $fabric() { super::$test(stringify!($fabric)) }
    };
}
use on;

fn is_full() -> bool {
    std::env::var("CAMPAIGN").is_ok_and(|size| size == "full")
}

/// The full size of a test, or its quick one, or that for an emulated device.
fn size(fabric: &str, [full, quick, emulated]: [u64; 3]) -> u64 {
    match fabric {
        _ if is_full() => full,
        "verbs" => emulated,
        _ => quick,
    }
}
