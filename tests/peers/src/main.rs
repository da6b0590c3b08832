//! `kube-rs-agent BOOTSTRAP-KUBECONFIG NODE-NAME DIRECTORY` gets a node's certificate, proves it,
//! stores it durably, and sleeps. It has no renewal, retry, reload or report.

use std::error::Error;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::pin::pin;

use futures_util::TryStreamExt;
use k8s_openapi::ByteString;
use k8s_openapi::api::certificates::v1::{CertificateSigningRequest, CertificateSigningRequestSpec};
use kube::api::{ObjectMeta, PostParams, WatchEvent, WatchParams};
use kube::config::{AuthInfo, KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config, ResourceExt};
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [bootstrap, name, directory] = &arguments[..] else {
        return Err("usage: kube-rs-agent BOOTSTRAP-KUBECONFIG NODE-NAME DIRECTORY".into());
    };
    let (kubeconfig, directory) = (Kubeconfig::read_from(bootstrap)?, Path::new(directory));
    let mut config = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;

    let key = KeyPair::generate()?;
    let certificate = request(Client::try_from(config.clone())?, name, &key).await?;

    let staged = directory.join("identity.new");
    let mut file = File::create(&staged)?;
    file.write_all(&[&certificate, key.serialize_pem().as_bytes()].concat())?;
    file.sync_all()?;

    let path = Some(staged.display().to_string());
    config.auth_info = AuthInfo { client_certificate: path.clone(), client_key: path, ..AuthInfo::default() };
    // Anonymous callers may not ask this.
    Client::try_from(config)?.list_core_api_versions().await?;

    fs::rename(staged, directory.join("identity.pem"))?;
    File::open(directory)?.sync_all()?;
    eprintln!("enrolled");
    std::future::pending().await
}

async fn request(client: Client, name: &str, key: &KeyPair) -> Result<Vec<u8>> {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::OrganizationName, "system:nodes");
    parameters.distinguished_name.push(DnType::CommonName, format!("system:node:{name}"));
    let request = CertificateSigningRequest {
        metadata: ObjectMeta { generate_name: Some(format!("{name}-")), ..ObjectMeta::default() },
        spec: CertificateSigningRequestSpec {
            request: ByteString(parameters.serialize_request(key)?.pem()?.into_bytes()),
            signer_name: "kubernetes.io/kube-apiserver-client-kubelet".into(),
            usages: Some(vec!["digital signature".into(), "client auth".into()]),
            ..CertificateSigningRequestSpec::default()
        },
        status: None,
    };

    let requests = Api::<CertificateSigningRequest>::all(client);
    let created = requests.create(&PostParams::default(), &request).await?;
    let only_this = WatchParams::default().fields(&format!("metadata.name={}", created.name_any()));
    let mut events = pin!(requests.watch(&only_this, &created.resource_version().unwrap_or_default()).await?);
    while let Some(event) = events.try_next().await? {
        if let WatchEvent::Modified(request) = event
            && let Some(certificate) = request.status.and_then(|status| status.certificate)
        {
            return Ok(certificate.0);
        }
    }
    Err("the watch ended before the request was signed".into())
}
