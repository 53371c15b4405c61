//! The program's floating-point mode neither kills it inside the library nor changes a result.

#![cfg(all(target_arch = "x86_64", target_env = "gnu"))]
#![allow(unsafe_code)]

use std::time::Duration;

use spinwire::monitor::{Monitor, prometheus};
use spinwire::{Config, Core, Diagnosis, Element, Error, Op, bf16, f16};

const EVERY_EXCEPTION: i32 = 0x3d;
const ROUND_UP: i32 = 0x800;

unsafe extern "C" {
    fn feenableexcept(exceptions: i32) -> i32;
    fn fegetexcept() -> i32;
    fn fesetround(direction: i32) -> i32;
}

/// Runs on a thread with every trap on, which passes them to those that it starts.
fn with_traps(test: fn()) {
    let thread = std::thread::spawn(move || {
        // SAFETY: they change only this thread's mode, and the tests do no arithmetic of their own.
        unsafe { assert!(feenableexcept(EVERY_EXCEPTION) != -1 && fesetround(ROUND_UP) == 0) };
        test();
        // SAFETY: it only reads the mode.
        assert_eq!(unsafe { fegetexcept() }, EVERY_EXCEPTION);
    });
    thread.join().unwrap();
}

/// Long enough for the vector instructions.
fn reduce<T: Element>(core: &mut Core, op: Op, operands: [T; 2]) -> T {
    let mut values = [operands[core.rank().0 as usize]; 100];
    core.allreduce(&mut values, op).map(|()| values[99]).unwrap()
}

#[test]
fn reductions_trip_no_trap_and_round_to_nearest() {
    with_traps(|| {
        spinwire::run(Config::default().cores(2), |core| {
            let mut bits = |op, operands| reduce::<f64>(core, op, operands).to_bits();
            assert_eq!(bits(Op::Sum, [1.0, 1e-30]), 1_f64.to_bits());
            assert_eq!(bits(Op::Sum, [f64::MAX; 2]), f64::INFINITY.to_bits());
            assert_eq!(bits(Op::Product, [1e-300; 2]), 0);
            assert_eq!(bits(Op::Min, [1.0, f64::NAN]), f64::NAN.to_bits());
            assert!(reduce(core, Op::Max, [f16::NAN, f16::ONE]).is_nan());
            assert!(reduce(core, Op::Sum, [bf16::MAX; 2]).is_infinite());
            Ok::<_, Error>(())
        })
        .unwrap();
    });
}

#[test]
fn set_up_reports_and_background_threads_trip_no_trap() {
    with_traps(|| {
        let config = Config::default().cores(2).fabric("udp").faults("loss=1.1%");
        assert!(Diagnosis::of_this_host(&Config::default()).unwrap().to_string().contains("Plan"));
        spinwire::run(config, |core| {
            let mut sum =
                core.world().allreduce(Op::Sum).start_in_place(core, vec![f32::MAX; 9999]);
            // The progress thread reduces meanwhile, and the clock is calibrated.
            std::thread::sleep(Duration::from_millis(400));
            sum.wait(core)?;
            let cores = Monitor::of_process(std::process::id())?.look();
            assert!(prometheus(&cores).contains("spinwire_round_trip_seconds{"));
            core.barrier()
        })
        .unwrap();
    });
}
