//! The batch scope: many sends behind one doorbell.

use super::core::Core;

impl Core {
    /// Runs `body`, whose sends and started calls are packed together and leave behind one
    /// doorbell when it returns. That gives short messages a far higher rate.
    ///
    /// They leave earlier if they fill a batch, at any operation that polls or waits, and if the
    /// core is not used for some milliseconds. Scopes may be nested.
    ///
    /// ```
    /// use spinwire::{Config, Rank, Tag};
    ///
    /// spinwire::run(Config::default().cores(2), |core| {
    ///     if core.rank() == Rank(0) {
    ///         return core.batch(|core| (0..64).try_for_each(|n| core.send(Rank(1), Tag(0), &[n])));
    ///     }
    ///     (0..64).try_for_each(|_| core.recv(Rank(0), Tag(0), &mut [0]).map(drop))
    /// })?;
    /// # Ok::<(), spinwire::Error>(())
    /// ```
    pub fn batch<T>(&mut self, body: impl FnOnce(&mut Core) -> T) -> T {
        struct End<'a>(&'a mut Core);
        impl Drop for End<'_> {
            fn drop(&mut self) {
                end_batch(self.0);
            }
        }
        begin_batch(self);
        body(End(self).0)
    }
}

/// Opens a batch scope.
pub fn begin_batch(core: &mut Core) {
    core.enter(|worker| worker.engine.transport.begin_batch());
}

/// Ends the innermost batch scope. False if there is none.
pub fn end_batch(core: &mut Core) -> bool {
    core.enter(|worker| {
        let was_open = worker.engine.transport.end_batch();
        worker.push_out();
        was_open
    })
}
