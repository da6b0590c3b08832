//! What an administrator does through the API, without the cost of starting kubectl.

use std::io;

use serde_json::{Value, json};

use super::ControlPlane;
use crate::http::Message;
use crate::pki::{self, Certificate, PublicKey};
use crate::{tls, wait};

pub const CSRS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
pub const CLUSTER_INFO: &str = "/api/v1/namespaces/kube-public/configmaps/cluster-info";

/// A CertificateSigningRequest.
#[derive(Clone, Debug)]
pub struct Csr(pub Value);

impl Csr {
    pub fn name(&self) -> &str {
        self.0["metadata"]["name"].as_str().expect("a name")
    }

    /// Who sent it.
    pub fn username(&self) -> &str {
        self.0["spec"]["username"].as_str().expect("a requester")
    }

    pub fn public_key(&self) -> PublicKey {
        PublicKey::of_request(&self.request())
    }

    pub fn certificate(&self) -> Option<Certificate> {
        Certificate::from_pem(&pki::from_base64(self.0["status"]["certificate"].as_str()?))
    }

    pub fn is_pending(&self) -> bool {
        self.0["status"]["conditions"].is_null()
    }

    fn request(&self) -> Vec<u8> {
        pki::from_base64(self.0["spec"]["request"].as_str().expect("a request"))
    }
}

impl ControlPlane {
    pub fn request_with(&self, token: &str, request: Message) -> io::Result<Message> {
        let request = request.with("Authorization", &format!("Bearer {token}"));
        tls::connect(self.address(), &self.serving.certificate, None)?.exchange(&request)
    }

    pub fn try_admin(&self, request: Message) -> io::Result<Message> {
        self.request_with(&self.admin_token, request)
    }

    /// Sends `request` as the administrator and expects success.
    #[track_caller]
    pub fn admin(&self, request: Message) -> Value {
        self.try_admin(request).expect("reach the API server").success().json()
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.admin(Message::get(path))
    }

    #[track_caller]
    pub fn create(&self, collection: &str, object: &Value) -> Value {
        self.admin(Message::request("POST", collection).with_json(object))
    }

    #[track_caller]
    pub fn patch(&self, path: &str, patch: &Value) -> Value {
        let request = Message::request("PATCH", path).with_json(patch);
        self.admin(request.with("Content-Type", "application/merge-patch+json"))
    }

    #[track_caller]
    pub fn delete(&self, path: &str) {
        self.admin(Message::request("DELETE", path));
    }

    /// The requests for the node or device `name`, oldest first.
    pub fn csrs(&self, name: &str) -> Vec<Csr> {
        let subjects = [format!("CN=system:node:{name}"), format!("CN=keylet:device:{name}")];
        let Value::Array(items) = self.get(CSRS)["items"].take() else { return Vec::new() };
        let mut found: Vec<_> = items.into_iter().map(Csr).collect();
        found.retain(|csr| {
            pki::request_subject(&csr.request())
                .split(',')
                .any(|component| subjects.iter().any(|subject| component == subject))
        });
        found.sort_by_key(|csr| csr.0["metadata"]["creationTimestamp"].to_string());
        found
    }

    /// Waits for a CSR of the node `name` that is neither approved nor denied.
    #[track_caller]
    pub fn pending_csr(&self, name: &str) -> Csr {
        wait::some(&format!("a pending CSR of {name}"), || self.csrs(name).into_iter().find(Csr::is_pending))
    }

    pub fn approve(&self, csr: &Csr) {
        self.set_conditions(csr, &["Approved"]);
    }

    pub fn deny(&self, csr: &Csr) {
        self.set_conditions(csr, &["Denied"]);
    }

    /// Marks a request as a signer does that cannot sign it.
    pub fn fail(&self, csr: &Csr) {
        self.set_conditions(csr, &["Approved", "Failed"]);
    }

    /// Approves a request and answers it with `certificate`, in the signer's place.
    pub fn issue(&self, csr: &Csr, certificate: &Certificate) {
        self.approve(csr);
        let status = json!({"status": {"certificate": pki::base64(certificate.pem())}});
        self.patch(&format!("{CSRS}/{}/status", csr.name()), &status);
    }

    fn set_conditions(&self, csr: &Csr, kinds: &[&str]) {
        let condition = |kind| json!({"type": kind, "status": "True", "reason": "ByTest", "message": "ruled by the test"});
        let conditions: Vec<_> = kinds.iter().map(condition).collect();
        self.patch(
            &format!("{CSRS}/{}/approval", csr.name()),
            &json!({"status": {"conditions": conditions}}),
        );
    }
}
