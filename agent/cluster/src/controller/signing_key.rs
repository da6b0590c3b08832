//! The `signingkey` controller: runs the [`Rotator`] whenever the Secret of the signing keys changes.

use std::convert::Infallible;

use keylet_kube::api::object::PartialObjectMetadata;

use crate::reconciler::{ControllerRunner, Reflector};
use crate::signing_key::Rotator;

const SECRET: &str = "/api/v1/namespaces/keylet-system/secrets?fieldSelector=metadata.name%3Dsigning-keys";

/// Runs the controller for ever.
pub async fn run(runner: &ControllerRunner) -> Infallible {
    let (secret, mut rotator) = (Reflector::<PartialObjectMetadata>::new(SECRET), Rotator::default());
    runner.run("signingkey", &[&secret], async |client| rotator.advance(client).await).await
}
