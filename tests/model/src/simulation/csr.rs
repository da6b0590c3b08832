//! The model cluster's CSRs, with its approver, signer and cleaner. Each CSR's fate is drawn when it is created.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keylet_core::limits;
use keylet_core::time::ClusterTime;
use keylet_kube::pki::{
    self, Certificate, CertificateSpec, KeyPin, RecoveryClaim, RecoveryKey, RecoveryProof, Subject,
};
use serde_json::{Value, json};
use x509_cert::der::{Decode, Encode};
use x509_cert::request::CertReq;

use super::cluster::{Cluster, Record, Standing};
use super::incident::{DAY, HOUR, Hazard, SECOND, random_span};

/// One CertificateSigningRequest, and the times at which things will happen to it.
pub struct Csr {
    pub name: String,
    /// Whether it asks for the box's own certificate, and not for an extra one or to register a key.
    is_own: bool,
    approved_at: ClusterTime,
    decided_at: ClusterTime,
    pub deleted_at: ClusterTime,
    /// The certificate in PEM. `None` for a request that is denied, or that asks for none.
    certificate: Option<String>,
}

/// What a CSR asks for.
struct Request {
    subject: Subject,
    /// The DER of the SubjectPublicKeyInfo, and the curve point in it.
    public_key: (Vec<u8>, Vec<u8>),
}

impl Csr {
    /// The object as it is at `time`.
    pub fn object(&self, time: ClusterTime) -> Value {
        let approved = json!([{"type": "Approved"}]);
        let status = match &self.certificate {
            None if time >= self.decided_at => json!({"conditions": [{"type": "Denied"}]}),
            Some(pem) if time >= self.decided_at => {
                json!({"conditions": approved, "certificate": BASE64_STANDARD.encode(pem)})
            }
            Some(_) if time >= self.approved_at => json!({"conditions": approved}),
            _ => json!({}),
        };
        json!({"metadata": {"name": self.name, "resourceVersion": "1"}, "status": status})
    }

    /// The watch events from `start` to `end`, each with its time. The first shows the object as it is at `start`.
    pub fn events(&self, start: ClusterTime, end: ClusterTime) -> Vec<(ClusterTime, Value)> {
        let changes =
            [(self.approved_at, "MODIFIED"), (self.decided_at, "MODIFIED"), (self.deleted_at, "DELETED")];
        let changes =
            changes.into_iter().filter(|(at, _)| start < *at && *at < end && *at <= self.deleted_at);
        let event = |(at, kind)| (at, json!({"type": kind, "object": self.object(at)}));
        [(start, "ADDED")].into_iter().chain(changes).map(event).collect()
    }
}

impl Cluster {
    pub fn csr(&self, name: &str, now: ClusterTime) -> Option<&Csr> {
        self.csrs.iter().find(|csr| csr.name == name && now < csr.deleted_at)
    }

    /// How many CSRs for the box's own certificate wait for the approver or the signer.
    pub fn outstanding_csrs(&self, now: ClusterTime) -> usize {
        self.csrs.iter().filter(|csr| csr.is_own && now < csr.decided_at.min(csr.deleted_at)).count()
    }

    /// Creates a CSR from its JSON. `None` if one of that name exists.
    pub fn create_csr(&mut self, object: &Value, has_recovery_token: bool, now: ClusterTime) -> Option<&Csr> {
        let (name, signer) = (object["metadata"]["name"].as_str()?, object["spec"]["signerName"].as_str()?);
        self.csrs.retain(|csr| now < csr.deleted_at);
        if self.csr(name, now).is_some() {
            return None;
        }
        let request = Request::parse(object["spec"]["request"].as_str()?);
        if self.record == Record::Lost {
            self.record = Record::ListedAt(now + random_span(SECOND..HOUR * 12, &mut self.random));
        }
        let listed_at = if let Record::ListedAt(at) = self.record { at.max(now) } else { now };
        let approved_at = self.delayed(listed_at, Hazard::SlowApproval);
        let decided_at = self.delayed(approved_at, Hazard::SlowSigner);
        // Kubernetes deletes a CSR an hour after its decision, or after a day without one.
        let mut deleted_at = if decided_at < now + DAY { decided_at + HOUR } else { now + DAY };
        if self.hits(Hazard::EagerCleaner) {
            deleted_at = now + random_span(SECOND / 100..SECOND * 100, &mut self.random);
        }
        let is_allowed = !has_recovery_token || self.has_valid_proof(object, signer, &request, now);
        let mut certificate = None;
        if signer == RecoveryKey::SIGNER {
            self.recovery_key.get_or_insert(RecoveryKey::from_spki(&request.public_key.0).unwrap());
        } else if is_allowed && !self.hits(Hazard::Denial) {
            certificate = Some(self.sign(&request, signer, decided_at));
        }
        let is_own = signer != RecoveryKey::SIGNER && !request.subject.common_name.contains("extra");
        if is_own {
            self.new_csr = Some(name.to_owned());
        }
        self.csrs.push(Csr {
            name: name.to_owned(),
            is_own,
            approved_at,
            decided_at,
            deleted_at,
            certificate,
        });
        self.csrs.last()
    }

    /// Whether the CSR carries a recent proof, signed by the registered recovery key.
    fn has_valid_proof(&self, object: &Value, signer: &str, request: &Request, now: ClusterTime) -> bool {
        let proof = object["metadata"]["annotations"][RecoveryProof::ANNOTATION].as_str();
        let Some(Ok(proof)) = proof.map(str::parse::<RecoveryProof>) else { return false };
        let claim = RecoveryClaim {
            signer,
            subject: &request.subject,
            key: KeyPin::of_public_key(&request.public_key.0),
        };
        proof.at.abs_diff(now.seconds()) <= limits::controller::PROOF_SKEW.as_secs()
            && self.recovery_key.as_ref().is_some_and(|key| key.has_signed(claim, &proof))
    }

    fn delayed(&mut self, from: ClusterTime, hazard: Hazard) -> ClusterTime {
        let rest = if self.hits(hazard) { self.incident.end.since(from) } else { Duration::ZERO };
        from + rest / self.random.u32(1..3) + Duration::from_millis(self.random.u64(5..1000))
    }

    fn sign(&mut self, request: &Request, signer: &str, signed_at: ClusterTime) -> String {
        let mut end = signed_at + self.lifetime;
        if self.short_lives_left > 0 && self.incident.has_any(&[Hazard::ShortLives, Hazard::EndingCa]) {
            self.short_lives_left -= 1;
            end = signed_at + random_span(SECOND * 2..DAY, &mut self.random);
            if self.incident.has(Hazard::EndingCa) {
                end = self.incident.end;
            }
        }
        let is_for_api_server =
            [CertificateSpec::NODE_SIGNER, CertificateSpec::CLIENT_SIGNER].contains(&signer);
        let standing = if is_for_api_server && self.hits(Hazard::WrongSigner) {
            Standing::Foreign
        } else if is_for_api_server && self.hits(Hazard::UnusableCertificates) {
            Standing::BreaksHandshake
        } else {
            Standing::Trusted
        };
        let pem =
            self.ca.sign(&request.subject, &request.public_key.1, signed_at - limits::SIGNER_BACKDATE..end);
        self.issued.push((Certificate::chain_from_pem(pem.as_bytes()).unwrap().remove(0), standing));
        pem
    }
}

impl Request {
    /// From a CSR's `spec.request`: PEM in base64.
    fn parse(text: &str) -> Self {
        let blocks = pki::pem::blocks(&BASE64_STANDARD.decode(text).unwrap()).unwrap();
        let info = CertReq::from_der(&blocks[0].der).unwrap().info;
        let values = |oid: &str| -> Vec<String> {
            let attributes = info.subject.iter().filter(|attribute| attribute.oid == oid.parse().unwrap());
            attributes.map(|attribute| String::from_utf8(attribute.value.value().to_vec()).unwrap()).collect()
        };
        Self {
            subject: Subject { common_name: values("2.5.4.3").remove(0), organizations: values("2.5.4.10") },
            public_key: (
                info.public_key.to_der().unwrap(),
                info.public_key.subject_public_key.raw_bytes().to_vec(),
            ),
        }
    }
}
