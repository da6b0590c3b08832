//! What `keylet token create` prints for a box to join with: a command line, or a bootstrap kubeconfig.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keylet_core::limits;
use keylet_kube::api::Client;
use keylet_kube::credential::Credential;
use keylet_kube::identity::IdentityKind;
use keylet_kube::kubeconfig::write::{self, User};
use keylet_kube::pki::{CaBundle, EnrolmentToken, sha256};
use keylet_kube::secret::Secret;
use keylet_kube::text::hex;
use keylet_kube::transport::url::ServerUrl;
use keylet_kube::transport::{Endpoint, Trust};
use keylet_kube::yaml::Quoted;

use crate::api::cluster_info;
use crate::api::token::TokenScope;
use crate::client::{AdminClient, AdminError};

/// What a box must know, beside a token, to join this cluster: the server's address and its CAs.
pub struct JoinInstructions {
    /// The server as boxes reach it, and so without the administrator's proxy.
    endpoint: Endpoint,
    ca: CaBundle,
}

impl JoinInstructions {
    /// Reads the cluster's CAs. Without a `server`, boxes are given the address that `client` uses.
    pub async fn load(client: &mut AdminClient, server: Option<ServerUrl>) -> Result<Self, AdminError> {
        let ca = cluster_info::published_ca(client).await?;
        let tls_name = client.endpoint.tls_name.clone().filter(|_| server.is_none());
        let server = server.unwrap_or_else(|| {
            let own = &client.endpoint.server;
            if own.address.host.ip().is_some_and(|address| address.is_loopback()) {
                log::warn!("no other box can reach {own}: give the cluster's address with --server");
            }
            own.clone()
        });
        Ok(Self { endpoint: Endpoint { server, tls_name, trust: Trust::Roots(ca.clone()), proxy: None }, ca })
    }

    /// The `keylet join` line. Anonymous requests, as a box would make, show whether k3s's or kubeadm's form works.
    pub async fn command(
        &self,
        admin: &AdminClient,
        token: &EnrolmentToken,
        scope: Option<&TokenScope>,
    ) -> Secret {
        let is_bootstrap_token = matches!(token, EnrolmentToken::Bootstrap(_));
        let mut anonymous = Client::new(admin.dialer(), admin.endpoint.clone(), Credential::default());
        let (server, token) = (self.endpoint.server.to_string(), token.as_secret().expose());
        let address = server.trim_start_matches("https://");
        // A shell would take the brackets of an IPv6 address for a pattern.
        let is_plain = address.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".:-/_".contains(&byte));
        let address =
            if is_plain { address.to_owned() } else { format!("'{}'", address.replace('\'', "'\\''")) };
        let mut line = format!("keylet join {address} --token ");
        match anonymous.get_bytes("/cacerts", limits::DISCOVERY_BYTES).await {
            Ok(k3s) if CaBundle::from_pem(&k3s).is_ok() => {
                line += &format!("K10{}::{token}", hex(&sha256(&k3s)))
            }
            _ => {
                let info = anonymous.resource_version(keylet_kube::api::cluster_info::PATH).await;
                line += token;
                line += &self.ca_flags(matches!(info, Ok(Some(_))), is_bootstrap_token);
            }
        }
        line.extend(self.endpoint.tls_name.as_ref().map(|name| format!(" --tls-server-name {name}")));
        line.extend(scope.and_then(|scope| scope.names.single()).map(|name| format!(" --node-name {name}")));
        line.extend(
            scope
                .filter(|scope| scope.kind != IdentityKind::Node)
                .map(|scope| format!(" --identity {}", scope.kind)),
        );
        Secret::new(line + "\n")
    }

    /// The flags by which a box verifies the server: pins for the CAs in `cluster-info`, or the CAs themselves.
    ///
    /// A bootstrap token always gets pins, since its line may be given to a keylet that has no `--ca-data`.
    fn ca_flags(&self, can_discover: bool, is_bootstrap_token: bool) -> String {
        if !can_discover && !is_bootstrap_token {
            return format!(" --ca-data {}", BASE64_STANDARD.encode(self.ca.to_pem()));
        }
        if !can_discover {
            log::warn!(
                "a box cannot read cluster-info here: run `keylet cluster init`, or where anonymous requests are \
                 off, use --print-bootstrap-kubeconfig"
            );
        }
        self.ca
            .certificates()
            .iter()
            .map(|ca| format!(" --discovery-token-ca-cert-hash {}", ca.pin))
            .collect()
    }

    /// A bootstrap kubeconfig. A named token's scope goes into an extension, which keylet reads on the box.
    pub fn kubeconfig(&self, token: &EnrolmentToken, scope: Option<&TokenScope>) -> Secret {
        let plain = write::kubeconfig(&self.endpoint, None, &User::Token(token));
        let Some(TokenScope { names, kind, .. }) = scope else { return plain };
        let mut extension = format!(
            "\n    extensions:\n    - name: keylet\n      extension:\n        identity: {}\n",
            Quoted(&kind.to_string())
        );
        extension.extend(names.single().map(|name| format!("        nodeName: \"{name}\"\n")));
        Secret::new(plain.expose().replace("\ncontexts:", &(extension + "contexts:")))
    }
}
