//! The conclusion that the `status` of a rollout prints: the next step, and whether it is safe.

use serde::{Serialize, Serializer};

use super::readiness::{Blocker, Readiness};

/// The next step of a rollout and whether it is safe. Every `status` command prints these members.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Verdict {
    pub step: NextStep,
    pub safe: bool,
    /// What the administrator should do.
    pub advice: String,
    pub waiting_for: Vec<Blocker>,
}

/// What has to happen next in the rollout of a CA, a signing key or an address. Scripts depend on the names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NextStep {
    /// The controller makes a signing key.
    Generate,
    /// The new CA or public key is written to the cluster.
    Publish,
    /// Boxes fetch the new CA or prove the new address, or API servers load the new public key.
    Distribute,
    /// The controller makes the next signing key the current one.
    Promote,
    /// API servers load the current signing key, or drop a pruned one.
    Sync,
    /// API servers add the new CA to their client CAs.
    Accept,
    /// The serving certificates and the signer start to use the new CA.
    Switch,
    /// The remaining servers and boxes get certificates of the new CA.
    Migrate,
    /// The administrator withdraws the old CA.
    Remove,
    /// Boxes drop the CA or the address that was withdrawn.
    Forget,
    Done,
}

impl Verdict {
    /// The verdict on a step that is safe once `readiness` passes.
    pub fn new(step: NextStep, advice: impl Into<String>, readiness: Readiness) -> Self {
        Self { step, safe: readiness.is_ready(), advice: advice.into(), waiting_for: readiness.blockers }
    }
}

impl NextStep {
    pub fn name(self) -> &'static str {
        match self {
            Self::Generate => "generate",
            Self::Publish => "publish",
            Self::Distribute => "distribute",
            Self::Promote => "promote",
            Self::Sync => "sync",
            Self::Accept => "accept",
            Self::Switch => "switch",
            Self::Migrate => "migrate",
            Self::Remove => "remove",
            Self::Forget => "forget",
            Self::Done => "done",
        }
    }
}

impl Serialize for NextStep {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.serialize_str(self.name())
    }
}
