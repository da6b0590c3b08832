//! `kubeconfig` and `ca.crt`: written for kubectl, and read back for an operator's edits.

use super::{PRIVATE, Store, StoreError};
use crate::config::kubeconfig::Source;
use crate::config::write;
use crate::pki::CaBundle;
use crate::transport::{Endpoint, Trust};

pub(super) struct ClientFiles {
    /// What the files name that keylet did not write there.
    pub offered: Vec<Endpoint>,
    pub is_stale: bool,
}

impl Store {
    /// `known` are the endpoints that keylet may have written, so that a mix of them is a crash's doing.
    pub(super) fn read_client_files(&self, home: Option<&Endpoint>, known: &[Endpoint]) -> ClientFiles {
        let mut touched = Vec::new();
        let mut config = Source::file(&self.layout.kubeconfig).open(&*self.disk, &mut touched).ok();
        let names_current =
            config.as_ref().and_then(|config| config.certificate_file()) == Some(self.layout.current());
        let named = config
            .as_mut()
            .and_then(|config| config.endpoint().ok())
            .filter(|named| named.trust != Trust::Nobody);
        let bytes = self.read(&self.layout.ca(), &mut Vec::new()).ok().flatten();
        let ca = bytes.and_then(|bytes| CaBundle::from_pem(&bytes).ok()).map(Trust::Roots);

        let is_own = |endpoint: &Endpoint| {
            known.iter().any(|own| own.trust == endpoint.trust)
                && known.iter().any(|own| own.trusting(endpoint.trust.clone()) == *endpoint)
        };
        let with_ca = home.zip(ca.clone()).map(|(home, ca)| home.trusting(ca));
        let mut offered: Vec<_> =
            named.iter().chain(&with_ca).filter(|endpoint| !is_own(endpoint)).cloned().collect();
        offered.dedup();

        let home = home.or(named.as_ref());
        let ca_is_right =
            home.is_some_and(|home| home.trust == Trust::System || Some(&home.trust) == ca.as_ref());
        let is_right = names_current && ca_is_right && named.as_ref() == home;
        // An operator's edit stays in place until it has been seen to work.
        let is_edited = offered.iter().any(|endpoint| Some(endpoint) != home);
        ClientFiles { offered, is_stale: !is_right && !is_edited }
    }

    pub(super) fn write_client_files(&self, home: &Endpoint) -> Result<(), StoreError> {
        let (ca, current) = (self.layout.ca(), self.layout.current());
        match &home.trust {
            Trust::Roots(bundle) => self.write(&ca, bundle.to_pem().as_bytes(), 0o644)?,
            _ => keylet_platform::disk::remove_if_present(&*self.disk, &ca)
                .map_err(super::cannot_write(&ca))?,
        }
        // A kubeconfig that says the same is left as its author wrote it.
        let mut touched = Vec::new();
        if let Ok(mut config) = Source::file(&self.layout.kubeconfig).open(&*self.disk, &mut touched)
            && config.certificate_file().as_ref() == Some(&current)
            && config.endpoint().is_ok_and(|named| named == *home)
        {
            return Ok(());
        }
        let text =
            write::kubeconfig(home, Some(&ca), &write::User::Files { certificate: &current, key: &current });
        self.write(&self.layout.kubeconfig, text.expose().as_bytes(), PRIVATE)
    }
}
