//! `spinwire ping`.

mod support;

use spinwire::rpc::Listener;
use spinwire::{Config, Core};
use support::{report, run};

#[test]
fn a_service_answers_without_its_program_and_a_failure_names_its_cause() {
    let listener = Listener::bind("127.0.0.1:0", "key").unwrap();
    let mut core = Core::open(Config::default().pin(false)).unwrap();
    core.serve(&listener).unwrap();
    let ping = format!("$S ping ' {} '", listener.address());
    for fabric in ["shm", "udp"] {
        // The marks of a job that it was started in do not make it join.
        let settings = format!("SPINWIRE_KEY=key SPINWIRE_FABRIC={fabric} SPINWIRE_RANK=1");
        let report = report(&format!("{settings} {ping} -c 3"));
        assert!(report["fabric"] == fabric && report["calls"] == 3, "{report}");
    }
    let stdout = run(&format!("SPINWIRE_KEY=key {ping}")).stdout;
    assert!(stdout.starts_with(&format!("{} answers on shm", listener.address())), "{stdout}");

    let fails = |line: &str, status, cause| {
        let ended = run(line);
        assert!(ended.status == Some(status) && ended.stderr.contains(cause), "{}", ended.stderr);
    };
    fails(&ping, 1, "it needs a key");
    fails(&format!("SPINWIRE_KEY=other {ping}"), 1, "it has another key");
    fails("$S ping node1", 2, "is not HOST:PORT");
    drop(listener);
    fails(&ping, 1, "nothing listens there");
}
