//! Running the tasks of a single-threaded executor.

use smol::LocalExecutor;
use smol::future::{self, FutureExt};

/// How many tasks are polled in a row before other futures get a turn.
const BATCH: usize = 200;

/// Runs the tasks of `executor` until `main` ends.
///
/// `LocalExecutor::run` does the same, but each call holds an 8 KiB queue for work stealing.
pub fn run_tasks<T>(executor: &LocalExecutor, main: impl Future<Output = T>) -> impl Future<Output = T> {
    main.or(async {
        loop {
            for _ in 0..BATCH {
                executor.tick().await;
            }
            future::yield_now().await;
        }
    })
}
