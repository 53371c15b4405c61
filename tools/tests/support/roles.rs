//! Programs that tests need beside the command. The test's own program stands in for them.

use std::process::Command;
use std::time::{Duration, Instant};

use spinwire::datagram::{Endpoint, Options};
use spinwire::rpc::Listener;
use spinwire::{Config, Core};

/// Shell text after which `ROLE=NAME $T` runs the calling test again, in that role.
pub fn definition() -> String {
    let (program, test) = (std::env::current_exe().unwrap(), std::thread::current());
    let (program, test) = (program.display(), test.name().unwrap());
    format!("export T=\"{program} --exact {test} --include-ignored --nocapture --quiet\"; ")
}

/// If this process has a role, plays it and exits.
pub fn play() {
    let Ok(role) = std::env::var("ROLE") else { return };
    let config = Config::from_env().unwrap().pin(false).idle("sleep");
    match role.as_str() {
        "parent" => parent(config),
        "service" => service(config),
        "endpoints" => endpoints(config),
        _ => panic!("there is no role {role}"),
    }
    std::process::exit(0);
}

/// The last rank runs `$CHILD`, and waits until all that this starts have closed their output.
fn parent(config: Config) {
    let mut core = Core::open(config).unwrap();
    if core.rank().0 + 1 == core.size() {
        let output = Command::new("bash").args(["-c", "eval \"$CHILD\" 2>&1"]).output().unwrap();
        print!("{}", String::from_utf8_lossy(&output.stdout));
    }
    core.barrier().unwrap();
}

/// Serves at `$AT`, and then prints the address.
fn service(config: Config) {
    let listener = Listener::bind(&std::env::var("AT").unwrap(), config.secret()).unwrap();
    let mut core = Core::open(config).unwrap();
    core.serve(&listener).unwrap();
    println!("at {}", listener.address());
    loop {
        core.idle().unwrap();
    }
}

/// Passes a datagram between two endpoints, bound to `$AT` if that is set, and prints where to.
fn endpoints(config: Config) {
    let at = std::env::var("AT").map(|at| at.parse::<spinwire::datagram::Address>().unwrap());
    let options = at.map_or(Options::default(), |at| Options::default().bind(at.socket().unwrap()));
    let open = || Endpoint::open(&config.clone().fabric("udp"), options.clone()).unwrap();
    let (mut sender, mut receiver) = (open(), open());
    let to = sender.insert(&receiver.address().to_string().parse().unwrap()).unwrap();
    let from = receiver.insert(sender.address()).unwrap();
    let inbox = receiver.alloc(8).unwrap();
    receiver.receive(inbox, 0).unwrap();
    sender.inject(to, b"hello", 0).unwrap();
    let deadline = Instant::now() + Duration::from_secs(30);
    let mut polls = std::iter::repeat_with(|| receiver.poll());
    let got = polls.find(|got| got.is_some() || Instant::now() > deadline).flatten().unwrap();
    assert_eq!((got.peer, &got.buffers[0][..got.len]), (Some(from), &b"hello"[..]));
    println!("at {}", receiver.address());
}
