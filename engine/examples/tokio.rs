//! A service with an async handler, and its client, on one tokio runtime. The thread sleeps whenever
//! neither the core nor a task has work.

use std::time::Duration;

use spinwire::asynchronous::AsyncCore;
use spinwire::rpc::{Client, Listener, Method, Procedure};
use spinwire::{Config, Core};

const SHOUT: Method<String, String> = Method::new(Procedure::new(1, 1, 0));

async fn serve_one_client() -> spinwire::Result<String> {
    let listener = Listener::bind("127.0.0.1:0", "")?;
    let core = AsyncCore::new(Core::open(Config::default().idle("sleep").pin(false))?);
    core.register_typed(SHOUT, async |text, _| {
        tokio::time::sleep(Duration::from_millis(20)).await;
        Ok(text.to_uppercase())
    })?;
    core.with(|core| core.serve(&listener))?;

    let client = Client::new(Config::default(), listener.address(), "")?;
    core.run_until(client.call_typed(SHOUT, &"hello".into())).await?
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> spinwire::Result<()> {
    println!("{}", serve_one_client().await?);
    Ok(())
}

#[tokio::test]
async fn a_task_answers_the_call() {
    assert_eq!(serve_one_client().await.unwrap(), "HELLO");
}
