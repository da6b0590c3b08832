//! Writes the controller's container image as a tar of an OCI image layout. It needs no daemon.

use anyhow::Result;
use keylet_tests::{clock, pki};
use serde_json::{Value, json};

use super::VERSION;
use super::file_tree::{FileTree, gzip};

const MEDIA_TYPE: &str = "application/vnd.oci.image";
/// The user of the Deployment that `cluster init --controller-image` makes.
const USER: &str = "65532:65532";

/// The files of one platform's image.
pub struct Platform {
    /// As Go names it: `amd64` or `arm64`.
    pub architecture: &'static str,
    pub root: FileTree,
}

/// One image, `keylet:VERSION`, with a single layer for each platform. Everything in it is dated `epoch`.
pub fn archive(platforms: &[Platform], epoch: u64) -> Result<Vec<u8>> {
    let mut layout = FileTree::default();
    let mut blob = |kind: &str, contents: Vec<u8>| -> Value {
        let (hash, size) = (pki::sha256(&contents), contents.len());
        layout.add(format!("blobs/sha256/{hash}"), contents);
        json!({"mediaType": format!("{MEDIA_TYPE}.{kind}"), "digest": format!("sha256:{hash}"), "size": size})
    };
    let mut manifests = Vec::new();
    for Platform { architecture, root } in platforms {
        let layer = root.tar(".", epoch)?;
        let config = json!({
            "created": clock::format(epoch.try_into()?),
            "architecture": architecture,
            "os": "linux",
            "config": {
                "User": USER,
                "Entrypoint": ["/usr/bin/keylet"],
                "Cmd": ["controller", "--listen=:8080"],
                "Labels": {"org.opencontainers.image.version": VERSION},
            },
            "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", pki::sha256(&layer))]},
        });
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": format!("{MEDIA_TYPE}.manifest.v1+json"),
            "config": blob("config.v1+json", config.to_string().into()),
            "layers": [blob("layer.v1.tar+gzip", gzip(&layer)?)],
        });
        let mut descriptor = blob("manifest.v1+json", manifest.to_string().into());
        descriptor["platform"] = json!({"architecture": architecture, "os": "linux"});
        manifests.push(descriptor);
    }
    let mut image = blob("index.v1+json", index(&manifests).into());
    image["annotations"] = json!({
        "org.opencontainers.image.ref.name": VERSION,
        "io.containerd.image.name": format!("localhost/keylet:{VERSION}"),
    });
    layout.add("index.json", index(&[image]));
    layout.add("oci-layout", json!({"imageLayoutVersion": "1.0.0"}).to_string());
    layout.tar(".", epoch)
}

fn index(manifests: &[Value]) -> String {
    let media_type = format!("{MEDIA_TYPE}.index.v1+json");
    json!({"schemaVersion": 2, "mediaType": media_type, "manifests": manifests}).to_string()
}
