//! What every controller is built from: caches that follow the API server, and the loop that reconciles them.
//!
//! A controller makes a [`Reflector`] for each collection that it needs, and passes them to
//! [`ControllerRunner::run`] with its reconcile function.

mod any_reflector;
mod reflector;
mod runner;

use std::convert::Infallible;
use std::time::Duration;

pub use any_reflector::AnyReflector;
use keylet_core::limits::controller;
use keylet_kube::api::ApiError;
pub use reflector::{CacheEntry, Reflector};
pub use runner::ControllerRunner;
use smol::future::{self, FutureExt};

use crate::client::AdminError;

/// The result of one reconcile pass: on success, how soon to run again even if nothing changes.
///
/// An error is logged once and retried with back-off. A 409 is not logged: another writer was first.
pub type ReconcileResult = Result<Option<Duration>, AdminError>;

/// A boxed future that may borrow, and that stays on its thread.
pub type LocalBoxFuture<'a, T> = std::pin::Pin<Box<dyn Future<Output = T> + 'a>>;

/// Runs tasks that never end, all at once on this thread.
pub async fn run_all<'a>(tasks: impl IntoIterator<Item = LocalBoxFuture<'a, Infallible>>) -> Infallible {
    let none: LocalBoxFuture<'a, Infallible> = Box::pin(future::pending());
    tasks.into_iter().fold(none, |all, task| Box::pin(all.or(task))).await
}

/// How long to wait for something that is due in `seconds` by the cluster's clock, which may be stepped meanwhile.
pub fn requeue_after(seconds: i64) -> Duration {
    Duration::from_secs(seconds.unsigned_abs()).min(controller::SLEEP_MAX)
}

/// Whether `error` concerns only the object at hand, so that a pass can go on to the next.
///
/// Any other error is the fault of the server or the credential, and the next object would meet it too.
pub fn concerns_one_object(error: &ApiError) -> bool {
    matches!(error, ApiError::Json(_) | ApiError::Status { code: 400 | 402..429 | 500, .. })
}
