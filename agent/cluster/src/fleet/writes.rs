//! Writing many records, on several connections at once.

use std::cell::Cell;
use std::future::ready;

use keylet_core::limits::fleet::CONCURRENT_WRITES;
use keylet_kube::api::{ApiError, Pending};
use keylet_kube::identity::NodeName;
use smol::future::try_zip;

use crate::AdminClient;
use crate::api::record::{self, RecordUpdate};

/// One write of one record.
#[derive(Debug, PartialEq)]
pub struct RecordWrite {
    pub name: NodeName,
    /// `None` creates the record. Otherwise it is patched, and must be at this resourceVersion unless that is empty.
    pub version: Option<String>,
    pub update: RecordUpdate,
}

/// Makes every write, and stops at the first that fails. `on_progress` is told how many are done.
pub async fn write_all(
    client: &AdminClient,
    writes: &[RecordWrite],
    on_progress: &dyn Fn(usize),
) -> Result<(), ApiError> {
    let (begun, done) = (Cell::new(0), Cell::new(0));
    let writer = async || {
        let mut client = client.with_new_connection();
        while let Some(RecordWrite { name, version, update }) = writes.get(begun.replace(begun.get() + 1)) {
            match version {
                Some(version) => record::patch(&mut client, name, version, update).await?,
                None => record::create(&mut client, name, update).await?,
            }
            done.set(done.get() + 1);
            on_progress(done.get());
        }
        Ok(())
    };
    let mut writers: Pending<()> = Box::pin(ready(Ok(())));
    for _ in 0..CONCURRENT_WRITES {
        let both = try_zip(writers, writer());
        writers = Box::pin(async { both.await.map(drop) });
    }
    let written = writers.await;
    if written.is_err() && done.get() > 0 {
        log::warn!("{} of {} records were written; run this again for the rest", done.get(), writes.len());
    }
    written
}
