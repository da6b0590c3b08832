//! What a box sends to create a CSR: a signed request, and the annotations with which it proves who it is.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keylet_core::limits;
use serde::{Serialize, Serializer};

use crate::json::JsonError;
use crate::pki::{CertificateSpec, EndorsementKey, KeyStore, PkiError, PrivateKey, TpmAnswer, TpmChallenge};

/// A CSR that is ready to be created.
#[derive(Clone)]
pub struct NewCsr {
    pub name: String,
    pub spec: CertificateSpec,
    pem: String,
    pub annotations: Vec<(&'static str, String)>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Object<'a> {
    api_version: &'a str,
    kind: &'a str,
    metadata: Metadata<'a>,
    spec: Spec<'a>,
}

#[derive(Serialize)]
struct Metadata<'a> {
    name: &'a str,
    #[serde(skip_serializing_if = "<[_]>::is_empty", serialize_with = "as_map")]
    annotations: &'a [(&'static str, String)],
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Spec<'a> {
    request: &'a str,
    signer_name: &'a str,
    usages: &'a [&'a str],
    #[serde(skip_serializing_if = "Option::is_none")]
    expiration_seconds: Option<u32>,
}

impl NewCsr {
    /// Signs a request with `key`. One for a key in a TPM offers that TPM's endorsement keys.
    pub async fn sign(name: String, spec: CertificateSpec, key: &PrivateKey) -> Result<Self, PkiError> {
        let csr = Self { name, spec, pem: String::new(), annotations: Vec::new() };
        key.without_blocking(Box::new(|key| csr.signed_by(key))).await
    }

    /// The CSR that answers a challenge to the CSR `name`, which was made with `spec` and `key`.
    pub async fn answer(
        challenge: TpmChallenge,
        name: String,
        spec: &CertificateSpec,
        key: &PrivateKey,
    ) -> Result<Self, PkiError> {
        let spec = CertificateSpec {
            signer: TpmAnswer::SIGNER.to_owned(),
            expiration_seconds: None,
            ..spec.clone()
        };
        let sign = move |key: &PrivateKey| {
            let answer = challenge.answer(key)?.ok_or(PkiError::Unanswerable)?;
            let (name, pem) = (answer.request_name(&name), spec.request_pem(key)?);
            Ok(Self { name, spec, pem, annotations: vec![answer.to_annotation()] })
        };
        key.without_blocking(Box::new(sign)).await
    }

    fn signed_by(mut self, key: &PrivateKey) -> Result<Self, PkiError> {
        self.pem = self.spec.request_pem(key)?;
        if key.store() == KeyStore::Tpm {
            self.annotations.extend(EndorsementKey::all()?.iter().map(EndorsementKey::to_annotation));
        }
        Ok(self)
    }

    pub(super) fn to_json(&self) -> Result<Vec<u8>, JsonError> {
        let object = Object {
            api_version: "certificates.k8s.io/v1",
            kind: "CertificateSigningRequest",
            metadata: Metadata { name: &self.name, annotations: &self.annotations },
            spec: Spec {
                request: &BASE64_STANDARD.encode(&self.pem),
                signer_name: &self.spec.signer,
                usages: &self.spec.usages.iter().map(|usage| usage.name()).collect::<Vec<_>>(),
                expiration_seconds: self.spec.expiration_seconds,
            },
        };
        let mut body = vec![0; limits::REQUEST_BYTES];
        let length = serde_json_core::to_slice(&object, &mut body).map_err(|_| JsonError::TooLarge)?;
        body.truncate(length);
        Ok(body)
    }
}

fn as_map<S: Serializer>(pairs: &&[(&'static str, String)], out: S) -> Result<S::Ok, S::Error> {
    out.collect_map(pairs.iter().map(|(key, value)| (*key, value.as_str())))
}
