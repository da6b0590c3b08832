//! Which distribution of Kubernetes a cluster is, as far as that changes what is safe there.

use std::fmt::{self, Display};

use keylet_kube::api::{ApiError, Client, Filtered, Verb};
use keylet_kube::json::Shape;
use serde::Deserialize;

/// A distribution that names itself in the API server's version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Distribution {
    K3s,
    Rke2,
    K0s,
    /// Any other, such as a cluster that kubeadm made.
    Other,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Version {
    git_version: String,
}

impl Filtered for Version {
    const SHAPE: Shape<'static> = Shape::Members(&[("gitVersion", Shape::ShortText)]);
}

impl Distribution {
    /// Reads the API server's `/version`.
    pub async fn detect(client: &mut Client) -> Result<Self, ApiError> {
        let version: Version =
            client.call((Verb::Get, "/version", &[]), Version::SHAPE, Version::MAX_BYTES).await?;
        Ok(Self::of_version(&version.git_version))
    }

    /// The distribution that a `gitVersion` such as `v1.34.3+k3s1` names.
    pub fn of_version(git_version: &str) -> Self {
        let names = |prefix| git_version.split(['+', '-']).any(|part| part.starts_with(prefix));
        [("k3s", Self::K3s), ("rke2", Self::Rke2), ("k0s", Self::K0s)]
            .into_iter()
            .find_map(|(prefix, distribution)| names(prefix).then_some(distribution))
            .unwrap_or(Self::Other)
    }

    /// Whether it has a supervisor, which signs certificates for anyone in `system:bootstrappers` or
    /// `system:nodes`, without a CSR.
    pub fn has_supervisor(self) -> bool {
        matches!(self, Self::K3s | Self::Rke2)
    }
}

impl Display for Distribution {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::K3s => "k3s",
            Self::Rke2 => "RKE2",
            Self::K0s => "k0s",
            Self::Other => "Kubernetes",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_names_the_distribution() {
        for (version, expected) in [
            ("v1.34.3+k3s1", Distribution::K3s),
            ("v1.34.3-rc1+k3s2", Distribution::K3s),
            ("v1.34.3+k3s-0123abcd", Distribution::K3s),
            ("v1.21.1-k3s1", Distribution::K3s),
            ("v1.34.3+rke2r1", Distribution::Rke2),
            ("v1.34.3+k0s", Distribution::K0s),
            ("v1.34.3", Distribution::Other),
            ("v1.34.3-eks-4096722", Distribution::Other),
            ("", Distribution::Other),
        ] {
            assert_eq!(Distribution::of_version(version), expected, "{version}");
        }
    }
}
