//! CSRs built by the test, so that they can ask for things that keylet never would.

use keylet_tests::control_plane::CSRS;
use keylet_tests::http::Message;
use keylet_tests::{ControlPlane, clock, pki, wait};
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair, PublicKeyData, SigningKey};
use serde_json::{Value, json};

pub const NODE_SIGNER: &str = "kubernetes.io/kube-apiserver-client-kubelet";
pub const CLIENT_SIGNER: &str = "kubernetes.io/kube-apiserver-client";
pub const SERVING_SIGNER: &str = "kubernetes.io/kubelet-serving";
pub const KEY_SIGNER: &str = "keylet.internal/recovery-key";

/// A user with its groups, which is also a certificate's subject.
#[derive(Clone)]
pub struct Subject {
    pub user: String,
    pub groups: Vec<String>,
}

/// The credential with which a test's request authenticates.
#[derive(Clone, Copy)]
pub enum Requester<'a> {
    Token(&'a str),
    /// The administrator impersonates it.
    User(&'a Subject),
}

/// A CSR that a test builds and submits.
#[derive(Clone)]
pub struct Request {
    pub name: Option<String>,
    pub subject: Subject,
    pub signer: &'static str,
    pub usages: Vec<&'static str>,
    pub expiration_seconds: Option<i64>,
    pub key: Key,
    pub params: CertificateParams,
    pub proof: Option<String>,
    pub annotations: Value,
    /// Stands behind the request's own PEM block.
    pub trailer: String,
    /// What another program has made, to be sent in place of its own PEM.
    pub foreign: Option<String>,
}

/// A private key for a CSR or for recovery.
#[derive(Clone)]
pub struct Key(std::rc::Rc<KeyPair>);

pub fn fresh_name() -> String {
    format!("box-{}", pki::random_hex(8))
}

impl Subject {
    pub fn new(user: &str, groups: &[&str]) -> Subject {
        Subject { user: user.into(), groups: groups.iter().map(|group| group.to_string()).collect() }
    }

    pub fn node(name: &str) -> Subject {
        Subject::new(&format!("system:node:{name}"), &["system:nodes"])
    }

    pub fn device(name: &str) -> Subject {
        Subject::new(&format!("keylet:device:{name}"), &["keylet:devices"])
    }

    pub fn component(user: &str, name: &str) -> Subject {
        Subject::new(user, &[&format!("keylet:component:{name}"), "keylet:components"])
    }

    pub fn app(app: &str, name: &str) -> Subject {
        Subject::new(&format!("keylet:app:{app}:{name}"), &[&format!("keylet:apps:{app}")])
    }

    pub fn and(mut self, group: &str) -> Subject {
        self.groups.push(group.into());
        self
    }
}

impl Requester<'_> {
    pub fn send(self, plane: &ControlPlane, mut request: Message) -> Message {
        match self {
            Requester::Token(token) => plane.request_with(token, request).unwrap(),
            Requester::User(who) => {
                request
                    .headers
                    .extend(who.groups.iter().map(|group| ("Impersonate-Group".into(), group.clone())));
                plane.try_admin(request.with("Impersonate-User", &who.user)).unwrap()
            }
        }
    }
}

impl Key {
    pub fn generate() -> Key {
        Key(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap().into())
    }

    /// As a record has it.
    pub fn public(&self) -> String {
        pki::base64(self.0.subject_public_key_info())
    }

    /// Spelled out here, so that a change of the format shows.
    pub fn prove(&self, request: &Request, at: i64) -> String {
        let groups: String = request.subject.groups.iter().map(|group| format!("O={group}, ")).collect();
        let statement = format!(
            "keylet recovery proof v1\n{}\nsha256:{}\n{at}\n{groups}CN={}",
            request.signer,
            pki::sha256(&request.key.0.subject_public_key_info()),
            request.subject.user
        );
        format!("v1.{at}.{}", pki::base64(self.0.sign(statement.as_bytes()).unwrap()))
    }
}

impl Request {
    /// A proper request for a client certificate.
    pub fn of(subject: &Subject) -> Request {
        let mut params = CertificateParams::default();
        params.distinguished_name = DistinguishedName::new();
        Request {
            name: None,
            subject: subject.clone(),
            signer: if subject.user.starts_with("system:node:") { NODE_SIGNER } else { CLIENT_SIGNER },
            usages: vec!["digital signature", "key encipherment", "client auth"],
            key: Key::generate(),
            params,
            proof: None,
            annotations: json!({}),
            expiration_seconds: None,
            trailer: String::new(),
            foreign: None,
        }
    }

    pub fn serving(subject: &Subject, names: &[&str]) -> Request {
        let usages = vec!["digital signature", "server auth"];
        Request { signer: SERVING_SIGNER, usages, ..Request::of(subject) }.with_names(names)
    }

    pub fn registering(subject: &Subject, key: &Key) -> Request {
        Request { signer: KEY_SIGNER, key: key.clone(), ..Request::of(subject) }
    }

    pub fn with_names(self, names: &[&str]) -> Request {
        let names: Vec<_> = names.iter().map(|name| name.to_string()).collect();
        self.with(|request| {
            request.params.subject_alt_names = CertificateParams::new(names).unwrap().subject_alt_names
        })
    }

    pub fn proved_by(self, key: &Key) -> Request {
        Request { proof: Some(key.prove(&self, clock::now())), ..self }
    }

    pub fn with(mut self, change: impl FnOnce(&mut Request)) -> Request {
        change(&mut self);
        self
    }

    pub fn pem(&self) -> String {
        let mut params = self.params.clone();
        // rcgen holds one value for each type; the same OID under another name makes room for a second.
        let types = [DnType::OrganizationName, DnType::CustomDnType(vec![2, 5, 4, 10])];
        assert!(self.subject.groups.len() <= types.len());
        for (kind, group) in types.into_iter().zip(&self.subject.groups) {
            params.distinguished_name.push(kind, group);
        }
        params.distinguished_name.push(DnType::CommonName, &self.subject.user);
        let text = pki::base64(params.serialize_request(&*self.key.0).unwrap().der());
        let lines: Vec<_> = text.as_bytes().chunks(64).map(|line| str::from_utf8(line).unwrap()).collect();
        let label = "CERTIFICATE REQUEST-----";
        format!("-----BEGIN {label}\n{}\n-----END {label}\n{}", lines.join("\n"), self.trailer)
    }

    pub fn try_submit(&self, plane: &ControlPlane, by: Requester) -> Message {
        let mut metadata =
            json!({"name": self.name.clone().unwrap_or_else(|| format!("csr-{}", pki::random_hex(12)))});
        metadata["annotations"] = self.annotations.clone();
        if let Some(proof) = &self.proof {
            metadata["annotations"]["keylet/recovery-proof"] = json!(proof);
        }
        let spec = json!({"request": pki::base64(self.foreign.clone().unwrap_or_else(|| self.pem())), "signerName": self.signer, "usages": self.usages, "expirationSeconds": self.expiration_seconds});
        by.send(plane, Message::request("POST", CSRS).with_json(&json!({"metadata": metadata, "spec": spec})))
    }

    /// Returns the CSR's name. A binding that was made a moment ago may not count yet.
    #[track_caller]
    pub fn submit(&self, plane: &ControlPlane, by: Requester) -> String {
        let mut reply = self.try_submit(plane, by);
        wait::poll(std::time::Duration::from_secs(10), || {
            (reply.status != 403).then_some(()).or_else(|| {
                reply = self.try_submit(plane, by);
                None
            })
        });
        reply.success().json()["metadata"]["name"].as_str().unwrap().into()
    }

    #[track_caller]
    pub fn is_approved(&self, plane: &ControlPlane, by: Requester) {
        let decision = decision(plane, &self.submit(plane, by));
        assert_eq!(decision["reason"], "KeyletApproved", "{decision}");
    }

    /// Submits it, sees it wait for `fleet add`, and deletes it.
    #[track_caller]
    pub fn waits(&self, plane: &ControlPlane, by: Requester) {
        let name = self.submit(plane, by);
        let path = format!("{CSRS}/{name}");
        wait::until("it to wait", || plane.get(&path)["metadata"]["labels"]["keylet/waiting"] == "true");
        assert_eq!(conditions(plane, &name), None);
        plane.delete(&path);
    }

    #[track_caller]
    pub fn is_denied(&self, plane: &ControlPlane, by: Requester, reason: &str) {
        assert_denied(plane, &self.submit(plane, by), reason);
    }
}

/// The CSR's condition, once it has one. It must not have a second.
#[track_caller]
pub fn decision(plane: &ControlPlane, name: &str) -> Value {
    let conditions = wait::some("a ruling", || conditions(plane, name));
    assert_eq!(conditions.len(), 1, "{conditions:?}");
    conditions[0].clone()
}

pub fn conditions(plane: &ControlPlane, name: &str) -> Option<Vec<Value>> {
    let escaped: String = name.bytes().map(|byte| format!("%{byte:02X}")).collect();
    plane.get(&format!("{CSRS}/{escaped}"))["status"]["conditions"].as_array().cloned()
}

#[track_caller]
pub fn assert_denied(plane: &ControlPlane, name: &str, reason: &str) {
    let decision = decision(plane, name);
    let is_for_that = decision["message"].as_str().unwrap().contains(reason);
    assert!(decision["type"] == "Denied" && is_for_that, "expected a denial for {reason:?}, got {decision}");
}

/// Enrols `who` under `name` with a token of its own, and returns that token.
#[track_caller]
pub fn enrol(plane: &ControlPlane, who: &Subject, name: &str, kind: &str) -> String {
    let token = super::token(plane, &["--for", name, "--identity", kind]);
    Request::of(who).is_approved(plane, Requester::Token(&token));
    token
}
