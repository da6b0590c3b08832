//! Settings that are well-formed, and can never work for one kind of identity or of key.

use keylet_kube::identity::IdentityKind;
use keylet_kube::problem::{Problem, Reason};

use super::{Output, Settings};

impl Settings {
    /// A problem for each setting that cannot work on a box of this `kind`.
    pub fn conflicts_with(&self, kind: &IdentityKind) -> Vec<Problem> {
        let is_node = *kind == IdentityKind::Node;
        let mut problems: Vec<_> =
            self.certificates.iter().filter_map(|entry| entry.conflict_with(kind)).collect();
        if self.node.register && !is_node {
            problems.push(node_needed());
        }
        for token in self.tokens.iter().filter(|token| is_node && token.requester_dir.is_none()) {
            problems.push(app_needed(&token.file));
        }
        problems
    }
}

impl Output {
    /// This entry of `outputs` would hold the box's own key, which is in a TPM.
    pub fn cannot_hold_tpm_key(&self) -> Problem {
        Problem::key_in_tpm(format_args!("the output {}", self.dir.display()))
    }
}

/// `node.register` is on, and the box is not a node.
pub fn node_needed() -> Problem {
    let remedy = "turn `node.register` off, or join as a node";
    Problem::new(Reason::NodeFailed, "only a node identity can keep a Node", remedy)
}

/// A node would request the token for `file` with its own certificate.
pub fn app_needed(file: &std::path::Path) -> Problem {
    Problem::new(
        Reason::TokenRequestFailed,
        format_args!(
            "cannot renew the token in {}: Kubernetes gives a node tokens only for its pods, whatever RBAC says",
            file.display()
        ),
        "name an app identity with `app`, or join this box as a device",
    )
}
