//! `keylet cluster check`, which tests what keylet's guarantees assume of a cluster.
//!
//! It stores nothing: every request is a read, a review or a dry run. A new check is a function that returns a
//! [`Finding`], a variant of [`Check`], and a row in `docs/cluster.md`.

mod admission;
mod approval;
mod authentication;
mod csr_progress;
mod finding;
mod installation;
mod supervisor;

use keylet_kube::api::ApiError;
use serde::Serialize;

pub use self::finding::{Finding, Status};
use crate::client::{AdminClient, AdminError, explain};

/// One assumption about the cluster.
#[derive(Clone, Copy)]
enum Check {
    Init,
    Distribution,
    TokenAuthentication,
    Signer,
    Approval,
    Renewal,
    Controller,
    NodeRestriction,
    AdmissionPolicies,
    Retirement,
}

/// The result of every check, which `-o json` prints.
#[derive(Serialize)]
pub struct Report {
    pub items: Vec<Item>,
}

/// One check with its finding.
#[derive(Serialize)]
pub struct Item {
    /// A stable name for scripts.
    pub name: &'static str,
    /// What holds if the check passes, as a sentence.
    pub guarantee: &'static str,
    #[serde(flatten)]
    pub finding: Finding,
}

impl Check {
    const ALL: [Self; 10] = [
        Self::Init,
        Self::Distribution,
        Self::TokenAuthentication,
        Self::Signer,
        Self::Approval,
        Self::Renewal,
        Self::Controller,
        Self::NodeRestriction,
        Self::AdmissionPolicies,
        Self::Retirement,
    ];

    fn name_and_guarantee(self) -> (&'static str, &'static str) {
        match self {
            Self::Init => ("init", "Boxes and the controller have the rights that this version needs."),
            Self::Distribution => ("distribution", "No box or token gets a certificate without a CSR."),
            Self::TokenAuthentication => ("token-authentication", "A box can join with a bootstrap token."),
            Self::Signer => ("signer", "An approved request gets its certificate."),
            Self::Approval => {
                ("approval", "A box, a --for token or the recovery token cannot take another box's name.")
            }
            Self::Renewal => ("renewal", "A node renews with nobody's help."),
            Self::Controller => ("controller", "--for tokens enrol, devices renew, and boxes recover."),
            Self::NodeRestriction => ("node-restriction", "A node writes only its own Node and Lease."),
            Self::AdmissionPolicies => {
                ("admission-policies", "The cluster can refuse a retired box's writes.")
            }
            Self::Retirement => ("retirement", "A retired box cannot renew or write."),
        }
    }

    async fn run(self, client: &mut AdminClient) -> Result<Finding, AdminError> {
        Ok(match self {
            Self::Init => installation::check(client).await?,
            Self::Distribution => supervisor::check(client).await?,
            Self::TokenAuthentication => authentication::check(client).await?,
            Self::Signer => csr_progress::check_signer(client).await?,
            Self::Approval => approval::check_not_too_wide(client).await?,
            Self::Renewal => approval::check_renewal(client).await?,
            Self::Controller => csr_progress::check_controller(client).await?,
            Self::NodeRestriction => admission::check_node_restriction(client).await?,
            Self::AdmissionPolicies => admission::check_policies(client).await?,
            Self::Retirement => admission::check_retirement(client).await?,
        })
    }
}

impl Report {
    /// How many checks have this status.
    pub fn count(&self, status: Status) -> usize {
        self.items.iter().filter(|item| item.finding.status == status).count()
    }
}

/// Runs every check. One whose requests are refused is [`Status::Unknown`], and stops no other.
///
/// It fails if the server cannot be reached or does not accept the credential.
pub async fn run(client: &mut AdminClient) -> Result<Report, AdminError> {
    client.authenticate("").await?;
    let mut items = Vec::new();
    for check in Check::ALL {
        let finding = match Box::pin(check.run(client)).await {
            Ok(finding) => finding,
            Err(AdminError::Api(error @ ApiError::Status { code: 403, .. })) => Finding::unknown(
                format_args!("the API server answered {error}"),
                "run this as a cluster administrator, who may also impersonate a box",
            ),
            Err(AdminError::Api(
                error @ (ApiError::Status { code: 400 | 402.., .. } | ApiError::Json(_)),
            )) => {
                let problem = explain(&error, client);
                Finding::unknown(problem.message, problem.remedy)
            }
            Err(AdminError::Other(problem)) => Finding::unknown(problem.message, problem.remedy),
            Err(error) => return Err(error),
        };
        let (name, guarantee) = check.name_and_guarantee();
        items.push(Item { name, guarantee, finding });
    }
    Ok(Report { items })
}

#[cfg(test)]
mod tests {
    use super::Check;

    #[test]
    fn every_check_is_in_the_manual() {
        let page = include_str!("../../../../docs/cluster.md");
        for (name, guarantee) in Check::ALL.map(Check::name_and_guarantee) {
            assert!(page.replace('`', "").contains(&format!("| {name} | {guarantee} |")), "{name}");
        }
    }
}
