//! Handing a credential to the other programs on the box.

mod identity;
mod output_dir;
pub mod outputs;
pub mod proxy;
pub mod tokens;
pub mod webhooks;

use std::convert::Infallible;
use std::io;

pub use identity::follow_identity;
use keylet_core::limits;
use smol::LocalExecutor;
use smol::future::BoxedLocal;
use smol::lock::Semaphore;

pub use output_dir::clear as clear_output;

/// Serves each client that `accept` yields in a task of its own, `most` at a time.
pub async fn serve_clients(
    most: usize,
    mut accept: impl AsyncFnMut() -> io::Result<BoxedLocal<()>>,
) -> Infallible {
    let places = Semaphore::new(most);
    let executor = LocalExecutor::new();
    let admit = async {
        loop {
            let place = places.acquire().await;
            match accept().await {
                Ok(client) => executor.spawn(async move { (client.await, place).0 }).detach(),
                // Out of descriptors, most likely. Clients that end will free some.
                Err(error) => {
                    log::debug!("cannot accept a client: {error}");
                    smol::Timer::after(limits::RETRY_GAP).await;
                }
            }
        }
    };
    executor.run(admit).await
}
