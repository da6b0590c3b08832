//! A stand-in for what k3s, RKE2 and k0s put around a stock API server. None of them is run.
//!
//! It gives the distribution's version. For k3s and RKE2 it also applies the rule by which their supervisor signs
//! certificates: the API server authenticates the caller, who must be in `system:bootstrappers` or `system:nodes`.

use std::path::PathBuf;

use serde_json::json;

use crate::client::self_review;
use crate::http::Message;
use crate::pki::{Certificate, CertifiedKey, Template};
use crate::{Action, ControlPlane, Interceptor, tls};

const SIGNING_PATH: &str = "/v1-k3s/client-kube-proxy.crt";

/// A distribution's front to a [`ControlPlane`].
pub struct Supervisor {
    pub front: Interceptor,
    /// An administrator's kubeconfig that names this front.
    pub kubeconfig: PathBuf,
    serving: Certificate,
}

impl Supervisor {
    /// `build` is what follows the `+` in the version: `k3s1`, `rke2r1` or `k0s`. Only k3s has `/cacerts` here.
    pub fn start(plane: &ControlPlane, build: &'static str) -> Supervisor {
        let (front, serving) = (Interceptor::start(plane), plane.serving.certificate.clone());
        let (address, upstream) = (plane.address(), serving.clone());
        let (ca, client_ca, version) = (plane.ca.pem(), plane.client_ca().clone(), plane.options.version.0);
        front.set_rule(move |seen| match seen.request.path.as_str() {
            "/version" => {
                let version = json!({"gitVersion": format!("v{version}+{build}")});
                Action::Reply(Message::response(200, "").with_json(&version))
            }
            "/cacerts" if build.starts_with("k3s") => Action::Reply(Message::response(200, ca.clone())),
            SIGNING_PATH if build != "k0s" => {
                let groups = match (&seen.certificate, seen.request.header("authorization")) {
                    (Some(certificate), _) => json!([certificate.attribute("O")]),
                    (None, header) => {
                        let review = self_review().with("Authorization", header.unwrap_or_default());
                        let reply =
                            tls::connect(address, &upstream, None).and_then(|mut it| it.exchange(&review));
                        reply.expect("reach the API server").json()["status"]["userInfo"]["groups"].clone()
                    }
                };
                let is_let_in =
                    |group: &serde_json::Value| group == "system:bootstrappers" || group == "system:nodes";
                Action::Reply(match groups.as_array() {
                    None => Message::response(401, ""),
                    Some(groups) if groups.iter().any(is_let_in) => Message::response(
                        200,
                        client_ca.issue(&Template::user("system:kube-proxy")).certificate.pem(),
                    ),
                    Some(_) => Message::response(403, ""),
                })
            }
            _ => Action::Forward,
        });
        let admin = plane.kubeconfig().server(&front.url()).token(plane.admin_token());
        let name = format!("{build}.kubeconfig");
        plane.directory.write(&name, admin.to_string());
        Supervisor { front, kubeconfig: plane.directory.join(&name), serving }
    }

    /// Whether it signs a certificate for the holder of `token`, which must be valid.
    #[track_caller]
    pub fn signs_for_token(&self, token: &str) -> bool {
        self.signs(Message::get(SIGNING_PATH).with("Authorization", &format!("Bearer {token}")), None)
    }

    /// Whether it signs a certificate for the holder of `pair`.
    #[track_caller]
    pub fn signs_for_certificate(&self, pair: &CertifiedKey) -> bool {
        self.signs(Message::get(SIGNING_PATH), Some(pair))
    }

    #[track_caller]
    fn signs(&self, request: Message, pair: Option<&CertifiedKey>) -> bool {
        let reply =
            tls::connect(self.front.address(), &self.serving, pair).and_then(|mut it| it.exchange(&request));
        let status = reply.expect("reach the supervisor").status;
        assert!(matches!(status, 200 | 403), "the supervisor answered {status}");
        status == 200
    }
}
