//! The `kubeletVersion` of the box's Node, which follows the API server's version.
//!
//! `kubeadm upgrade` refuses to run while any Node reports a version that is too far behind, or is not SemVer.

use serde::Deserialize;

use crate::api::{ApiError, Client, Filtered};
use crate::json::Shape;

/// Marks a Node as keylet's. Every release goes by it, so a box keeps its Node through a rollback.
pub(super) const SUFFIX: &str = "-keylet";
/// What a new Node reports until the server has told its version.
pub const UNKNOWN_VERSION: &str = "v0.0.0-keylet";

/// The reply of `/version`.
#[derive(Deserialize)]
struct ServerVersion {
    #[serde(rename = "gitVersion")]
    git_version: String,
}

impl Filtered for ServerVersion {
    const SHAPE: Shape<'static> = Shape::Members(&[("gitVersion", Shape::ShortText)]);
}

/// Asks the server for its version, and returns the one to report. `None` if it tells none that can be used.
pub async fn version_to_report(client: &mut Client) -> Result<Option<String>, ApiError> {
    Ok(client.get::<ServerVersion>("/version").await?.and_then(|server| with_suffix(&server.git_version)))
}

/// Replaces whatever follows the patch number, such as `+k3s1`, with [`SUFFIX`].
fn with_suffix(server: &str) -> Option<String> {
    let release = server.strip_prefix('v')?.split(['-', '+']).next()?;
    let mut numbers = release.split('.').map(|number| number.parse::<u32>().ok());
    Some(format!("v{}.{}.{}{SUFFIX}", numbers.next()??, numbers.next()??, numbers.next()??))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_is_the_servers_release_with_keylets_suffix() {
        for server in ["v1.34.3", "v1.34.3+k3s1", "v1.34.3-eks-5e0fdde", "v1.34.3-rc.1+abc", "v1.34.03"] {
            assert_eq!(with_suffix(server).as_deref(), Some("v1.34.3-keylet"), "{server}");
        }
        for server in ["", "v", "v1.34", "v1.x.3", "v1.34.99999999999", "unknown"] {
            assert_eq!(with_suffix(server), None, "{server}");
        }
    }
}
