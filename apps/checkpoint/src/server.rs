//! The server: each core is a shard, with a tokio runtime of its own.

use std::io::Write;
use std::rc::Rc;
use std::time::Duration;

use spinwire::asynchronous::AsyncCore;
use spinwire::rpc::{Listener, Shard};
use spinwire::{Config, Seat};
use tokio::signal::unix::{SignalKind, signal};

use crate::protocol::{LENGTH, RESTORE, SAVE};
use crate::store::Store;
use crate::{Error, runtime};

/// How long calls have to end, once the server has been told to stop.
const GRACE: Duration = Duration::from_secs(10);

/// Serves until SIGINT or SIGTERM.
pub fn run(config: Config, address: &str, capacity: usize) -> Result<(), Error> {
    let listener = &Listener::bind(address, config.secret())?;
    std::thread::scope(|scope| {
        let start =
            |seat| scope.spawn(move || runtime()?.block_on(serve(seat, listener, capacity)));
        let threads = Vec::from_iter(spinwire::join(config)?.into_iter().map(start));
        threads.into_iter().try_for_each(|thread| thread.join().map_err(|_| "a core panicked")?)
    })
}

async fn serve(seat: Seat, listener: &Listener, capacity: usize) -> Result<(), Error> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let core = AsyncCore::new(seat.open()?);
    let shard = core.with(|core| Shard { index: core.rank().0, count: core.size() });
    let store = Rc::new(Store::new(shard, capacity / shard.count as usize));
    let [saved, measured, restored] = [(); 3].map(|()| store.clone());
    core.register_typed(SAVE, async move |name, call| saved.save(name, call).await)?;
    core.register_typed(LENGTH, async move |name, call| measured.length(name, call).await)?;
    core.register_typed(RESTORE, async move |name, call| restored.restore(name, call).await)?;
    core.with(|core| core.serve_shard(listener, shard))?;

    core.run_until(async {
        core.barrier().await?;
        if shard.index == 0 {
            writeln!(
                std::io::stdout(),
                "serving at {} (cores: {})",
                listener.address(),
                shard.count
            )?;
        }
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        let drained = tokio::time::timeout(GRACE, core.drain()).await;
        let (count, free) = store.usage();
        let _ = writeln!(
            std::io::stdout(),
            "core {}: {count} checkpoints, {free} bytes free",
            shard.index
        );
        drained.map_err(|_| "some calls had not ended when the time for draining ran out".into())
    })
    .await?
}
