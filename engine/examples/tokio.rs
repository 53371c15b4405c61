//! Drives a core from tokio. The handler defers each call to an async task, and the thread sleeps
//! whenever neither the core nor a task has work.

use std::cell::RefCell;
use std::error::Error;
use std::rc::Rc;
use std::time::Duration;

use spinwire::rpc::{Bytes, Call, Listener, Procedure};
use spinwire::{Config, Core};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::{LocalSet, spawn_blocking, spawn_local};

const SHOUT: Procedure = Procedure::new(1, 1, 0);

/// Runs the core's loop, and `chores` after each turn, until that future is dropped.
async fn drive(core: &mut Core, mut chores: impl FnMut(&mut Core)) -> Result<(), Box<dyn Error>> {
    let descriptor = core.descriptor()?.try_clone_to_owned()?;
    #[allow(unsafe_code)]
    // SAFETY: it owns the descriptor, which so stays open and the same for as long as it lives.
    let bell = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?;
    loop {
        core.poll();
        chores(core);
        if core.arm()? {
            bell.readable().await?.clear_ready();
        } else {
            tokio::task::yield_now().await;
        }
    }
}

fn client(address: &str) -> spinwire::Result<String> {
    let mut core = Core::open(Config::default().idle("sleep").pin(false))?;
    let (service, mut reply) = (core.connect(address, "")?, Vec::new());
    core.with_timeout(Duration::from_secs(30), |core| {
        core.call(service, SHOUT, b"hello", &mut reply)
    })?;
    Ok(String::from_utf8_lossy(&reply).into())
}

async fn serve_one_client() -> Result<String, Box<dyn Error>> {
    let listener = Listener::bind("127.0.0.1:0", "")?;
    let mut core = Core::open(Config::default().idle("sleep").pin(false))?;
    let (answers, waker) = (Rc::new(RefCell::new(Vec::new())), core.waker());
    let outbox = answers.clone();
    core.register(SHOUT, move |request: Bytes, call: Call| {
        let (loud, (call, _)) = (request.to_ascii_uppercase(), call.defer());
        let (outbox, waker) = (outbox.clone(), waker.clone());
        spawn_local(async move {
            tokio::time::sleep(Duration::from_millis(20)).await;
            outbox.borrow_mut().push((call, loud));
            waker.wake();
        });
    })?;
    core.serve(&listener)?;

    let send_answers = |core: &mut Core| {
        for (call, bytes) in answers.take() {
            core.with_context(|context| context.reply(call, &bytes));
        }
    };
    let address = listener.address().to_owned();
    tokio::select! {
        reply = spawn_blocking(move || client(&address)) => Ok(reply??),
        Err(error) = drive(&mut core, send_answers) => Err(error),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    println!("{}", LocalSet::new().run_until(serve_one_client()).await?);
    Ok(())
}

#[tokio::test]
async fn a_task_answers_the_call() {
    assert_eq!(LocalSet::new().run_until(serve_one_client()).await.unwrap(), "HELLO");
}
