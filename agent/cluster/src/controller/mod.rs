//! `keylet controller`: independent steps, each a reconciler behind the same list-and-watch loop.

mod approver;
mod cleaner;
mod mirror;
mod session;
mod signer;

use std::time::Duration;

use keylet_core::limits::{self, controller};
use keylet_kube::api::{ApiError, bootstrap_token};
use keylet_kube::yaml::Value;

pub use approver::{Policy, release};
pub use mirror::{ListWatch, Reflector};
pub use session::{Pass, Reconciler, Session, Task, both};

/// The names are those of kube-controller-manager, where it has such a controller.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "lower")]
pub enum Step {
    BootstrapSigner,
    TokenCleaner,
    Approver,
    SigningKey,
}

impl Step {
    pub fn start<'a>(self, session: &'a Session, policy: &Policy) -> Task<'a> {
        match self {
            Self::BootstrapSigner => signer::start(session),
            Self::TokenCleaner => cleaner::start(session),
            Self::Approver => approver::start(session, policy.clone()),
            Self::SigningKey => super::signing_key::start(session),
        }
    }
}

fn token_feed(digest: fn(Value) -> Option<Value>) -> ListWatch {
    let path = bootstrap_token::ALL.to_owned();
    ListWatch { path, shape: bootstrap_token::SHAPE, capacity: limits::OBJECT_BYTES, digest }
}

fn sleep_for(seconds: i64) -> Duration {
    Duration::from_secs(seconds.unsigned_abs()).min(controller::SLEEP_MAX)
}

/// If not, the server or the credential is at fault, and there is no use in going on to the next.
fn concerns_one_object(error: &ApiError) -> bool {
    matches!(error, ApiError::Json(_) | ApiError::Status { code: 400 | 402..429 | 500, .. })
}
