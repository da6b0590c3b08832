//! The Deployment that runs the controller in the cluster.

use std::str::FromStr;

use keylet_kube::problem::{Problem, Reason};
use keylet_kube::{json, yaml};

use crate::api::manifest::{Body, Kind, Manifest};
use crate::api::{SYSTEM_NAMESPACE, grant};
use crate::controller::{ControllerFlags, ListenAddress};

const DEFAULT_PORT: u16 = 8080;

/// The reference of a container image, such as `registry.example/keylet:0.2.0`.
#[derive(Clone)]
pub struct Image(String);

impl FromStr for Image {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_reference = text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '[')
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-/:@[]".contains(&byte));
        is_reference
            .then(|| Self(text.to_owned()))
            .ok_or("an image is REGISTRY/NAME:TAG or REGISTRY/NAME@DIGEST")
    }
}

/// The Deployment of `image`, which runs `keylet controller` with `flags`.
pub fn manifest(Image(image): &Image, flags: &ControllerFlags) -> Result<Manifest, Problem> {
    let listen = flags.listen.unwrap_or(ListenAddress::Every { port: DEFAULT_PORT });
    if listen.port() == 0 || matches!(listen, ListenAddress::One(address) if !address.ip().is_unspecified()) {
        let cause = format_args!("a kubelet could not probe a pod that listens on {listen}");
        return Err(Problem::new(
            Reason::BadConfiguration,
            cause,
            "give --listen a port alone, such as :8080",
        ));
    }
    let mut args = vec!["controller".to_owned(), format!("--listen={listen}")];
    args.extend(flags.to_args());
    // In this order, nothing that is filled in is searched for a later word.
    let template = include_str!("deployment.yaml").replace("PORT", &listen.port().to_string());
    let (head, tail) = template.split_once("ARGS").unwrap_or_default();
    let text = head.replace("IMAGE", &json::to_string(image)) + &json::to_string(&args) + tail;
    let spec = yaml::parse(text.as_bytes()).map_err(|error| {
        Problem::new(Reason::BadConfiguration, error, "give the controller fewer or shorter flags")
    })?;
    let deployment = Manifest::new(Kind::Deployment, Some(SYSTEM_NAMESPACE), grant::CONTROLLER_ACCOUNT);
    Ok(deployment.with_body(Body::Spec { spec }))
}

/// Takes `replicas` out of a Deployment's manifest, so that applying it keeps the number that the cluster has.
pub(super) fn without_replicas(mut deployment: Manifest) -> Manifest {
    if let Body::Spec { spec: yaml::Value { data: yaml::Data::Map(members), .. } } = &mut deployment.body {
        members.retain(|(name, _)| name != "replicas");
    }
    deployment
}
