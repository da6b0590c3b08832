//! Makes the box's credential available to other programs: output directories, token files, volumes, a proxy and webhooks.

mod hook;
mod identity;
mod output_dir;
pub mod outputs;
pub mod proxy;
pub mod tokens;
pub mod volumes;
pub mod webhooks;

use std::convert::Infallible;
use std::io;

pub use identity::follow_identity;
use keylet_core::limits;
use keylet_platform::reserve::{self, Priority};
use smol::LocalExecutor;
use smol::future::BoxedLocal;
use smol::lock::Semaphore;

use crate::system::run_tasks;

pub use output_dir::clear as clear_output;

/// Serves each client that `accept` yields in a task of its own, up to `max_clients` at a time.
///
/// While `priority` has no descriptors left, new clients wait in the listen queue.
pub async fn serve_clients(
    max_clients: usize,
    priority: Priority,
    mut accept: impl AsyncFnMut() -> io::Result<BoxedLocal<()>>,
) -> Infallible {
    let permits = Semaphore::new(max_clients);
    let executor = LocalExecutor::new();
    let accept_loop = async {
        loop {
            let permit = permits.acquire().await;
            match async {
                reserve::check_descriptors(priority)?;
                accept().await
            }
            .await
            {
                Ok(client) => executor.spawn(async move { (client.await, permit).0 }).detach(),
                // The likely cause is a lack of file descriptors, and clients that end will free some.
                Err(error) => {
                    log::debug!("cannot accept a client: {error}");
                    smol::Timer::after(limits::RETRY_MIN).await;
                }
            }
        }
    };
    run_tasks(&executor, accept_loop).await
}
