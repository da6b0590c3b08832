//! Notes in each box's record when its last certificate ends, so that `fleet retire` need not take the box's word.
//!
//! Only the signer decides how long a certificate lasts, and Kubernetes deletes its CSR an hour later.

use std::convert::Infallible;

use keylet_kube::api::{ApiError, Client};
use keylet_kube::calendar::timestamp;

use crate::api::csr;
use crate::api::issued::{IssuedCertificate, SignedCsr};
use crate::api::record::{self, Entry, RecordUpdate};
use crate::client::AdminClient;
use crate::reconciler::{CacheEntry, ControllerRunner, ReconcileResult, Reflector, concerns_one_object};

impl CacheEntry for IssuedCertificate {
    type Object = SignedCsr;
    const CAPACITY: usize = keylet_core::limits::fleet::BOXES;

    fn from_object(csr: SignedCsr) -> Option<Self> {
        csr.certificate()
    }
}

/// Runs for ever.
pub async fn run(runner: &ControllerRunner) -> Infallible {
    let issued = Reflector::new(csr::PATH);
    runner.run("approver", &[&issued], async |client| note_new(client, &issued).await).await
}

async fn note_new(client: &mut AdminClient, issued: &Reflector<IssuedCertificate>) -> ReconcileResult {
    let (mut names, mut result) = (issued.take_changed(usize::MAX).into_iter(), Ok(None));
    while let Some(name) = names.next() {
        let Some(certificate) = issued.get(&name) else { continue };
        let Err(error) = note(client, &certificate).await else { continue };
        issued.requeue(&name);
        if !concerns_one_object(&error) {
            names.for_each(|name| issued.requeue(&name));
            return Err(error.into());
        }
        result = Err(error.into());
    }
    result
}

async fn note(client: &mut Client, certificate: &IssuedCertificate) -> Result<(), ApiError> {
    let record = record::get(client, &certificate.box_name).await?;
    let Some(record) = record.filter(|it| !it.is_unreadable() && it.not_after < Some(certificate.not_after))
    else {
        return Ok(());
    };
    let mut update = RecordUpdate::of(Entry::NotAfter, timestamp(certificate.not_after));
    if certificate.may_follow_unseen(&record) {
        update = update.and(Entry::UnseenBefore, timestamp(client.clock().now().cluster.seconds()));
    }
    record::patch(client, &certificate.box_name, &record.version, &update).await
}
