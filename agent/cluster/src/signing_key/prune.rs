//! Dropping old public keys, which ends every token that they signed.

use keylet_kube::api::{Client, object};
use keylet_kube::json::Shape;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::Dialer;
use keylet_kube::yaml::Value;

use super::public;
use super::server::{self, View};
use super::state::State;
use crate::AdminError;
use crate::rollout::roster::Roster;
use crate::rollout::stored::decoded;

/// Drops the key `only`, or else every old one. `confirm` is told which tokens that ends, and may refuse.
pub async fn prune(
    client: &mut Client,
    dialer: &Dialer,
    only: Option<&str>,
    confirm: &dyn Fn(&str) -> Result<(), Problem>,
) -> Result<&'static str, AdminError> {
    let mut state = State::load(client).await?;
    state.require_set_up()?;
    let going = choose(&state, only)?;
    if going.is_empty() {
        return Ok("there is no old key");
    }
    require_unused(client, dialer, &state, &going).await?;
    confirm(&consequences(client, &going).await?)?;
    // A person may have taken hours to answer.
    state = State::load(client).await?;
    require_unused(client, dialer, &state, &going).await?;
    state.keys.retain(|key| !going.contains(&key.id));
    state.pruned.extend(going);
    state.store_bundle(client).await?;
    Ok("pruned; it takes effect as `keylet signing-key sync` runs on each control-plane host")
}

fn choose(state: &State, only: Option<&str>) -> Result<Vec<String>, Problem> {
    let live = [state.current_public(), state.next_public()];
    let old = state.keys.iter().filter(|key| !live.iter().flatten().any(|live| live == *key));
    let going: Vec<_> =
        old.map(|key| key.id.clone()).filter(|id| only.is_none_or(|only| only == id)).collect();
    match only {
        Some(id) if going.is_empty() => Err(Problem::new(
            Reason::NotFound,
            format_args!("{id} is not an old key"),
            "see `keylet signing-key status`; the current and the next key cannot be pruned",
        )),
        _ => Ok(going),
    }
}

async fn require_unused(
    client: &mut Client,
    dialer: &Dialer,
    state: &State,
    going: &[String],
) -> Result<(), AdminError> {
    let roster = Roster::load(client).await?;
    let views = server::look_at_all(&roster, client, dialer, true).await;
    let lack = |view: &View| going.contains(&view.signs_with).then_some("it signs with that key");
    let remedy = "finish the rotation first; see `keylet signing-key status`";
    Ok(server::gate(state, &roster, &views, &lack).require("an old key may still be in use", remedy)?)
}

/// Tokens in Secrets can be named. Bound ones are stored nowhere.
async fn consequences(client: &mut Client, going: &[String]) -> Result<String, AdminError> {
    const PATH: &str = "/api/v1/secrets?fieldSelector=type%3Dkubernetes.io/service-account-token";
    // A token's start has its header, and is no secret.
    const SHAPE: Shape = Shape::Members(&[
        ("metadata", Shape::Members(&[("name", Shape::Message), ("namespace", Shape::Message)])),
        ("data", Shape::Members(&[("token", Shape::Message)])),
    ]);
    let mut text = format!(
        "This ends every token signed with {}:\n  bound tokens minted before the servers switched keys, however \
         long they were to last (kubelets and keylet renew theirs within a day)\n",
        going.join(" or ")
    );
    let mut name = |secret: &Value| {
        let token = decoded(secret, "token");
        let note = match public::signer_of(&token) {
            Some(id) if going.contains(&id) => "",
            None if !token.is_empty() => " (perhaps: it names no key)",
            _ => return,
        };
        let part = |key| object::metadata(secret, key);
        text += &format!("  the token in Secret {}/{}{note}\n", part("namespace"), part("name"));
    };
    object::list(client, PATH, SHAPE, &mut name).await?;
    Ok(text)
}
