//! `kubeconfig` and `ca.crt`: written for kubectl, and read back for an operator's edits.

use std::path::PathBuf;

use keylet_kube::kubeconfig::{KubeconfigError, KubeconfigSource, write};
use keylet_kube::pki::{CaBundle, KeyStore};
use keylet_kube::transport::{Endpoint, Trust};

use super::error::{StoreError, cannot_write};
use super::files::is_damage;
use super::{PRIVATE, Store};

/// What `kubeconfig` and `ca.crt` were found to hold.
pub(super) struct ClientFiles {
    /// The endpoints that the files name and keylet did not write there.
    pub edited_endpoints: Vec<Endpoint>,
    /// Whether the files should be rewritten.
    pub is_stale: bool,
    /// The other files that the kubeconfig refers to.
    pub named_files: Vec<PathBuf>,
}

impl Store {
    /// `known` are the endpoints that keylet may have written. A mix of them comes from a crash, not an edit.
    pub(super) fn read_client_files(
        &self,
        active_endpoint: Option<&Endpoint>,
        known: &[Endpoint],
        key_store: KeyStore,
    ) -> Result<ClientFiles, StoreError> {
        let mut named_files = Vec::new();
        let (named, names_current) = self.read_kubeconfig(&mut named_files, key_store)?;
        named_files.retain(|file| *file != self.layout.kubeconfig && *file != self.layout.ca());
        let bytes = or_absent(self.read(&self.layout.ca(), &mut Vec::new()))?;
        let ca = bytes.and_then(|bytes| CaBundle::from_pem(&bytes).ok()).map(Trust::Roots);

        let is_own = |endpoint: &Endpoint| {
            known.iter().any(|own| own.trust == endpoint.trust)
                && known.iter().any(|own| own.trusting(endpoint.trust.clone()) == *endpoint)
        };
        let with_ca =
            active_endpoint.zip(ca.clone()).map(|(active_endpoint, ca)| active_endpoint.trusting(ca));
        let mut edited_endpoints: Vec<_> =
            named.iter().chain(&with_ca).filter(|endpoint| !is_own(endpoint)).cloned().collect();
        edited_endpoints.dedup();

        let active_endpoint = active_endpoint.or(named.as_ref());
        let ca_is_right = active_endpoint.is_some_and(|active_endpoint| match active_endpoint.trust {
            Trust::System => !known.iter().any(|own| Some(&own.trust) == ca.as_ref()),
            _ => Some(&active_endpoint.trust) == ca.as_ref(),
        });
        let is_right = names_current && ca_is_right && named.as_ref() == active_endpoint;
        // An operator's edit stays in place until it has been seen to work.
        let is_edited = edited_endpoints.iter().any(|endpoint| Some(endpoint) != active_endpoint);
        Ok(ClientFiles { edited_endpoints, is_stale: !is_right && !is_edited, named_files })
    }

    pub(super) fn write_client_files(
        &self,
        active_endpoint: &Endpoint,
        key_store: KeyStore,
    ) -> Result<(), StoreError> {
        let (ca, current) = (self.layout.ca(), self.layout.current());
        match &active_endpoint.trust {
            Trust::Roots(bundle) => self.write(&ca, bundle.to_pem().as_bytes(), 0o644)?,
            _ => keylet_platform::disk::remove_if_present(&*self.disk, &ca).map_err(cannot_write(&ca))?,
        }
        // A kubeconfig that says the same is left as its author wrote it.
        if self.read_kubeconfig(&mut Vec::new(), key_store)? == (Some(active_endpoint.clone()), true) {
            return Ok(());
        }
        let args = &["credential", "--state-dir", &self.layout.state_dir.to_string_lossy()];
        let user = match key_store {
            KeyStore::File => write::User::Files { certificate: &current, key: &current },
            // The plugin tells kubectl's user why this cannot work, and what can.
            KeyStore::Tpm => {
                write::User::TpmFile { file: &current, command: keylet_platform::process::own_path(), args }
            }
        };
        let text = write::kubeconfig(active_endpoint, Some(&ca), &user);
        self.write(&self.layout.kubeconfig, text.expose().as_bytes(), PRIVATE)
    }

    /// The kubeconfig's endpoint, unless that skips verification, and whether it uses the current certificate.
    fn read_kubeconfig(
        &self,
        named_files: &mut Vec<PathBuf>,
        key_store: KeyStore,
    ) -> Result<(Option<Endpoint>, bool), StoreError> {
        let read = self.read_with(&self.layout.kubeconfig, &mut Vec::new(), &mut || {
            named_files.clear();
            let named = KubeconfigSource::file(&self.layout.kubeconfig)
                .open(&*self.disk, named_files)
                .and_then(|mut config| {
                    Ok((
                        config.endpoint()?,
                        config.certificate_file(key_store) == Some(self.layout.current()),
                    ))
                });
            match named {
                Err(KubeconfigError::Unreadable { cause, .. }) => Err(cause),
                named => Ok(named.ok().filter(|(endpoint, _)| endpoint.trust != Trust::SkipVerify)),
            }
        });
        Ok(or_absent(read)?
            .flatten()
            .map_or((None, false), |(endpoint, is_current)| (Some(endpoint), is_current)))
    }
}

/// Treats a file that this user may not read as missing, since `state.json` can restore it.
fn or_absent<T>(read: Result<Option<T>, StoreError>) -> Result<Option<T>, StoreError> {
    match read {
        Err(StoreError::Read { cause, .. }) if !is_damage(&cause) => Ok(None),
        read => read,
    }
}
