//! Where an identity's files are.

use std::path::{Path, PathBuf};

/// The paths of one identity's files. `docs/state.md` says what each holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub state_dir: PathBuf,
    pub cert_dir: PathBuf,
    pub kubeconfig: PathBuf,
    /// The start of each name in `cert_dir`.
    pub prefix: &'static str,
}

impl Layout {
    /// The default layout, with every file under `state_dir`.
    pub fn in_dir(state_dir: &Path) -> Self {
        Self {
            state_dir: state_dir.to_owned(),
            cert_dir: state_dir.join("pki"),
            kubeconfig: state_dir.join("kubeconfig"),
            prefix: "kubelet-client",
        }
    }

    /// The link to the current certificate and its key.
    pub fn current(&self) -> PathBuf {
        self.certificate_file("current.pem")
    }

    /// The key of the outstanding CSR.
    pub fn pending(&self) -> PathBuf {
        self.certificate_file("next.json")
    }

    pub fn ca(&self) -> PathBuf {
        self.state_dir.join("ca.crt")
    }

    pub fn state_file(&self) -> PathBuf {
        self.state_dir.join("state.json")
    }

    pub fn recovery(&self) -> PathBuf {
        self.state_dir.join("recovery.json")
    }

    /// The addresses at which the API server has answered.
    pub fn addresses(&self) -> PathBuf {
        self.state_dir.join("addresses")
    }

    /// The kubeconfig that `join --keep-token` leaves.
    pub fn kept_token(&self) -> PathBuf {
        self.state_dir.join("kept-token.kubeconfig")
    }

    pub(super) fn certificate_file(&self, suffix: &str) -> PathBuf {
        self.cert_dir.join(format!("{}-{suffix}", self.prefix))
    }
}
