//! Asks an API server which keys it accepts, and which key it signs with.

use keylet_core::limits::rollout::{BUNDLE_BYTES, PROBE_TOKEN_SECONDS};
use keylet_kube::api::{Filtered, Verb};
use keylet_kube::json::Shape;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::Endpoint;
use keylet_kube::transport::url::ServerUrl;
use serde::{Deserialize, Serialize};

use super::public_key::{self, Jwk, PublicKey};
use crate::api::SYSTEM_NAMESPACE;
use crate::rollout::roster::Roster;
use crate::{AdminClient, explain};

/// A service account without rights, whose tokens show which key a server signs with. `rotate` creates it.
pub const PROBE_ACCOUNT: &str = "signing-key-probe";

/// The keys that one running API server uses.
pub struct ServerKeys {
    pub accepts: Vec<PublicKey>,
    /// The id of the key that it signs with. Empty after [`Query::AcceptedKeys`].
    pub signs_with: String,
}

/// How much to ask a server.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Query {
    AcceptedKeys,
    /// This also requests a token, which the controller has no right to do.
    AcceptedKeysAndSigner,
}

/// Each server of the roster, with its keys or the reason that it could not be asked.
pub type AllServerKeys = Vec<(ServerUrl, Result<ServerKeys, Problem>)>;

/// The reply of `/openid/v1/jwks`.
#[derive(Deserialize)]
struct KeySet {
    keys: Option<Vec<Jwk>>,
}

impl Filtered for KeySet {
    const SHAPE: Shape<'static> = Shape::Members(&[("keys", Shape::All)]);
    const MAX_BYTES: usize = BUNDLE_BYTES;
}

#[derive(Serialize)]
struct TokenRequest {
    spec: TokenRequestSpec,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct TokenRequestSpec {
    audiences: [&'static str; 1],
    expiration_seconds: i64,
}

/// The reply to a [`TokenRequest`]. Only the start of the token is kept, which has its header.
#[derive(Deserialize)]
struct TokenReply {
    status: Option<TokenStatus>,
}

#[derive(Deserialize)]
struct TokenStatus {
    token: Option<String>,
}

impl Filtered for TokenReply {
    const SHAPE: Shape<'static> =
        Shape::Members(&[("status", Shape::Members(&[("token", Shape::ShortText)]))]);
}

/// A client for `server`, with the CAs and the credential of `client`.
pub fn client_for(server: &ServerUrl, client: &AdminClient) -> AdminClient {
    let endpoint = Endpoint { server: server.clone(), ..client.endpoint.clone() };
    AdminClient::new(client.dialer(), endpoint, client.credential.clone())
}

/// Asks each server of the roster in turn.
pub async fn ask_all(client: &AdminClient, roster: &Roster, query: Query) -> AllServerKeys {
    let mut answers = Vec::new();
    for url in &roster.servers {
        answers.push((url.clone(), ask(&mut client_for(url, client), query).await));
    }
    answers
}

/// Asks the server of `client`.
pub async fn ask(client: &mut AdminClient, query: Query) -> Result<ServerKeys, Problem> {
    let accepts = accepted_keys(client).await?;
    let signs_with =
        if query == Query::AcceptedKeysAndSigner { signer_id(client).await? } else { String::new() };
    Ok(ServerKeys { accepts, signs_with })
}

async fn accepted_keys(client: &mut AdminClient) -> Result<Vec<PublicKey>, Problem> {
    let key_set = client.get::<KeySet>("/openid/v1/jwks").await.map_err(|error| explain(&error, client))?;
    let key_set = key_set
        .ok_or_else(|| bad_reply(client, "serves no key set", "give it an https --service-account-issuer"))?;
    let keys: Option<_> = key_set.keys.iter().flatten().map(PublicKey::from_jwk).collect();
    let remedy = "rotate an external signer's keys with its own tools";
    keys.ok_or_else(|| bad_reply(client, "has a key that is not from a file", remedy))
}

/// Requests a token, for an audience that no service accepts, and reads which key signed it.
async fn signer_id(client: &mut AdminClient) -> Result<String, Problem> {
    let spec = TokenRequestSpec { audiences: [PROBE_ACCOUNT], expiration_seconds: PROBE_TOKEN_SECONDS };
    let request = TokenRequest { spec };
    for (namespace, account) in [(SYSTEM_NAMESPACE, PROBE_ACCOUNT), ("default", "default")] {
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token");
        match client.write(Verb::Post, &path, &request).await {
            Err(error) if error.is_status(404) => {}
            Err(error) => return Err(explain(&error, client)),
            Ok(TokenReply { status }) => {
                let id = status.and_then(|status| public_key::signer_id(&status.token?));
                return id
                    .ok_or_else(|| bad_reply(client, "mints tokens that name no key", "check its version"));
            }
        }
    }
    let message = "there is no service account to mint a token for";
    Err(Problem::new(Reason::NotFound, message, "`keylet signing-key rotate` makes one"))
}

fn bad_reply(client: &AdminClient, cause: &str, remedy: &str) -> Problem {
    Problem::new(Reason::BadReply, format_args!("{} {cause}", client.endpoint.server), remedy)
}
