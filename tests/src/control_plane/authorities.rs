//! Switching a control plane to other CAs, by rewriting the files that its components reload.

use std::sync::Arc;

use super::{Component, ControlPlane, Options};
use crate::http::Message;
use crate::kubeconfig::Kubeconfig;
use crate::pki::{Authority, CertifiedKey, Key, Template};
use crate::{Scratch, wait};

impl ControlPlane {
    /// Rewrites `--client-ca-file`. The server takes a moment to notice.
    pub fn accept_clients_of(&self, cas: &[&Authority]) {
        self.directory.write("client-ca.crt", bundle(cas));
    }

    /// Rewrites the controller manager's signing files.
    pub fn sign_with(&self, ca: &Authority) {
        self.directory.write("signer.key", ca.key_pem());
        self.directory.write("signer.crt", ca.pem());
    }

    /// Restarts the controller manager, so that it signs for `seconds` at most.
    pub fn sign_for(&mut self, seconds: i64) {
        self.options.signing_duration = format!("{seconds}s");
        self.stop_component(Component::ControllerManager);
        self.start_component(Component::ControllerManager).unwrap();
    }

    /// Returns once the server has a certificate of `ca`.
    pub fn serve_with(&mut self, ca: &Arc<Authority>) {
        (self.serving, self.ca) = (serving_pair(ca, &self.options), ca.clone());
        write_serving(&self.directory, &self.serving);
        self.directory.write("ca.crt", ca.pem());
        wait::until("the new serving certificate", || self.try_admin(Message::get("/version")).is_ok());
    }

    /// Rewrites the administrator's kubeconfig.
    pub fn admin_trusts(&self, cas: &[&Authority]) {
        let kubeconfig = Kubeconfig::new(&self.url(), &bundle(cas)).token(&self.admin_token);
        self.directory.write("admin.kubeconfig", kubeconfig.to_string());
    }
}

pub(super) fn serving_pair(ca: &Authority, options: &Options) -> CertifiedKey {
    let mut template =
        Template::server(&["localhost", "127.0.0.1", "::1", "kubernetes.default.svc", "198.51.100.1"]);
    template.names.extend(options.serving_names.iter().cloned());
    template.validity = options.serving_validity.clone();
    ca.issue_for(&template, Key::generate(options.key_type))
}

pub(super) fn write_serving(directory: &Scratch, pair: &CertifiedKey) {
    directory.write("serving.key", pair.key.pem());
    directory.write("serving.crt", pair.certificate.pem());
}

fn bundle(cas: &[&Authority]) -> String {
    cas.iter().map(|ca| ca.pem()).collect()
}
