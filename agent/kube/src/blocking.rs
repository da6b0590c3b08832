//! Running what blocks, such as a sync or a name lookup, off the event loop.

use std::any::Any;

type Work = Box<dyn FnOnce() -> Box<dyn Any + Send> + Send>;

/// As `smol::unblock`, which would add a kilobyte of code for each closure.
pub fn unblock<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> impl Future<Output = T> {
    let work: Work = Box::new(move || Box::new(work()));
    let task = smol::unblock(work);
    async {
        match task.await.downcast() {
            Ok(result) => *result,
            // The box was made from a `T` just above.
            Err(_) => smol::future::pending().await,
        }
    }
}
