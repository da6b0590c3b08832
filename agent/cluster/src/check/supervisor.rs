//! Checks the distribution: k3s and RKE2 have a supervisor, which signs certificates without a CSR.

use keylet_kube::api::lease::Namespace;
use keylet_kube::identity::IdentityKind;

use super::finding::{Finding, some_of};
use crate::client::{AdminClient, AdminError};
use crate::distribution::Distribution;
use crate::fleet::Fleet;
use crate::tokens::safety;

/// Where there is a supervisor, it holds if none of keylet's tokens and boxes is in a group that reaches it.
pub async fn check(client: &mut AdminClient) -> Result<Finding, AdminError> {
    let distribution = Distribution::detect(client).await?;
    if !distribution.has_supervisor() {
        return Ok(Finding::holds(format_args!(
            "this is {distribution}, and not k3s or RKE2, whose supervisor is the only other issuer that keylet knows"
        )));
    }
    let (mut found, mut remedies) = (Vec::new(), Vec::new());
    let unsafe_tokens = safety::unsafe_tokens(client, distribution).await?;
    if let Some(problem) = safety::describe_unsafe(distribution, &unsafe_tokens) {
        let ids: Vec<_> = unsafe_tokens.into_iter().map(|token| token.id).collect();
        found.push(format!("the --for or recovery tokens {}", some_of(&ids)));
        remedies.push(problem.remedy);
    }
    let nodes = node_identities(client).await?;
    if !nodes.is_empty() {
        found.push(format!("the node identities {}, even if retired", some_of(&nodes)));
        remedies.push(
            "enrol those boxes again with --identity device, and let their node certificates expire"
                .to_owned(),
        );
    }
    Ok(if found.is_empty() {
        Finding::holds(format_args!(
            "no box, --for token or recovery token reaches {distribution}'s supervisor; a token without --for does"
        ))
    } else {
        let found = found.join(", and for ");
        Finding::fails(format_args!("{distribution}'s supervisor signs for {found}"), remedies.join("; "))
    })
}

/// The boxes that are in `system:nodes`. One that joined with a stock token may have a check-in and no record.
async fn node_identities(client: &mut AdminClient) -> Result<Vec<String>, AdminError> {
    let fleet = Fleet::read(client).await?;
    let records = fleet.records.iter().filter(|it| it.kind == Some(IdentityKind::Node));
    let checked_in = fleet.reports.iter().filter(|it| it.namespace == Namespace::Nodes);
    let mut names: Vec<_> =
        records.map(|it| it.name.clone()).chain(checked_in.map(|it| it.name.clone())).collect();
    names.sort_unstable();
    names.dedup();
    Ok(names)
}
