//! What one API server accepts and signs with, asked of that server itself.

use keylet_core::limits;
use keylet_core::limits::rollout::{BUNDLE_BYTES, PROBE_TOKEN_SECONDS};
use keylet_core::promotion::VerifierState;
use keylet_kube::api::{Client, Verb, object};
use keylet_kube::json::Shape;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::url::ServerUrl;
use keylet_kube::transport::{Dialer, Endpoint};
use keylet_kube::yaml::Value;

use super::public::{self, PublicKey};
use super::state::State;
use crate::explain;
use crate::rollout::readiness::Gate;
use crate::rollout::roster::Roster;

/// A service account without rights, which `rotate` makes.
pub const PROBE_ACCOUNT: &str = "signing-key-probe";

#[derive(Default)]
pub struct View {
    pub accepts: Vec<PublicKey>,
    /// The id in a token minted there; empty if none was asked for.
    pub signs_with: String,
}

pub type Views = Vec<(ServerUrl, Result<View, Problem>)>;

/// With the CAs and the credential of `client`.
pub fn client_for(server: &ServerUrl, client: &Client, dialer: &Dialer) -> Client {
    Client::new(
        dialer,
        Endpoint { server: server.clone(), ..client.endpoint.clone() },
        client.credential.clone(),
    )
}

pub async fn look_at_all(roster: &Roster, client: &Client, dialer: &Dialer, mints: bool) -> Views {
    let mut views = Vec::new();
    for url in &roster.servers {
        views.push((url.clone(), Box::pin(look(&mut client_for(url, client, dialer), mints)).await));
    }
    views
}

pub async fn look(client: &mut Client, mints: bool) -> Result<View, Problem> {
    let url = client.endpoint.server.clone();
    let unusable = |cause, remedy| Problem::new(Reason::BadReply, format_args!("{url} {cause}"), remedy);
    let set = object::get(client, "/openid/v1/jwks", Shape::All, BUNDLE_BYTES).await;
    let set = set.map_err(|error| explain(&error, client))?;
    let set =
        set.ok_or_else(|| unusable("serves no key set", "give it an https --service-account-issuer"))?;
    let accepts: Option<_> = set.get("keys").items().iter().map(PublicKey::from_jwk).collect();
    let foreign = || {
        unusable("has a key that is not from a file", "rotate an external signer's keys with its own tools")
    };
    let mut view = View { accepts: accepts.ok_or_else(foreign)?, signs_with: String::new() };
    if !mints {
        return Ok(view);
    }
    // No service takes a token for this audience, and only its start is kept.
    const TOKEN: Shape = Shape::Members(&[("status", Shape::Members(&[("token", Shape::Message)]))]);
    let audiences = [Value::from(PROBE_ACCOUNT)].into_iter().collect();
    let spec = Value::map([("audiences", audiences), ("expirationSeconds", PROBE_TOKEN_SECONDS.into())]);
    let body = Value::map([("spec", spec)]);
    for (namespace, account) in [("keylet-system", PROBE_ACCOUNT), ("default", "default")] {
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token");
        match client.pick((Verb::Post, &path, &body), TOKEN, limits::OBJECT_BYTES).await {
            Err(error) if error.is_status(404) => {}
            Err(error) => return Err(explain(&error, client)),
            Ok(reply) => {
                let id = reply.get("status").text_at("token").and_then(public::signer_of);
                view.signs_with =
                    id.ok_or_else(|| unusable("mints tokens that name no key", "check its version"))?;
                return Ok(view);
            }
        }
    }
    let message = "there is no service account to mint a token for";
    Err(Problem::new(Reason::NotFound, message, "`keylet signing-key rotate` makes one"))
}

/// Open when `lack` finds nothing amiss with any server, and no host is in the middle of a change.
pub fn gate(
    state: &State,
    roster: &Roster,
    views: &Views,
    lack: &dyn Fn(&View) -> Option<&'static str>,
) -> Gate {
    let mut gate = roster.gate();
    for (url, view) in views {
        let (sighting, reason) = match view.as_ref().map(lack) {
            Ok(None) => (VerifierState::Ready, ""),
            Ok(Some(reason)) => (VerifierState::Unready, reason),
            Err(problem) => (VerifierState::Unseen, problem.message.as_str()),
        };
        gate.see("server", url, sighting, reason);
    }
    if let Some(host) = &state.turn {
        gate.see("host", host, VerifierState::Unseen, "it has the turn, and may yet undo its change");
    }
    gate
}

/// Open when the next key may be promoted.
pub fn promotion_gate(state: &State, roster: &Roster, views: &Views) -> Gate {
    let next = state.next_public();
    let lack = |view: &View| next.as_ref().is_none_or(|next| !view.accepts.contains(next));
    gate(state, roster, views, &|view| lack(view).then_some("it lacks the next key"))
}
