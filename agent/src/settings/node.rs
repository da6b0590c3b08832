//! `node`: whether and how the box is registered as a Node.

use std::net::IpAddr;
use std::time::Duration;

use keylet_core::limits;
use keylet_kube::calendar::parse_duration;
use keylet_kube::labels::{Label, Taint};
use keylet_kube::yaml::Data;

use super::reader::{Field, FieldError, Reader, Section};

/// The `node` section: whether the box registers a Node object, and with which labels and taints.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeSettings {
    pub register: bool,
    pub heartbeat: Duration,
    pub labels: Vec<Label>,
    pub taints: Vec<Taint>,
    /// From `--node-ip`. If it is empty, keylet detects the addresses.
    pub addresses: Vec<IpAddr>,
}

impl Default for NodeSettings {
    fn default() -> Self {
        let (labels, taints, addresses) = Default::default();
        Self { register: false, heartbeat: Duration::from_secs(15), labels, taints, addresses }
    }
}

impl Reader<'_> {
    pub fn node(&mut self, field: Field) -> Result<NodeSettings, FieldError> {
        let mut section = Section::new(field)?;
        let register = section.field("register");
        let heartbeat = section.field("heartbeat");
        let labels = section.field("labels");
        let taints = section.field("taints");
        self.check_keys(section)?;

        let default = NodeSettings::default();
        let label = |(key, value): &(String, _)| {
            let field = Field { key: "labels", value };
            Label::new(key, &field.text()?.unwrap_or_default()).map_err(|cause| field.error(cause))
        };
        Ok(NodeSettings {
            register: register.flag()?,
            heartbeat: heartbeat.read(parse_heartbeat)?.unwrap_or(default.heartbeat),
            labels: match &labels.value.data {
                Data::Map(members) => members.iter().map(label).collect::<Result<_, _>>()?,
                _ => labels.list(str::parse)?,
            },
            taints: taints.list(str::parse)?,
            ..default
        })
    }
}

fn parse_heartbeat(text: &str) -> Result<Duration, &'static str> {
    let span = parse_duration(text)
        .ok()
        .filter(|span| (Duration::from_secs(1)..=limits::HEARTBEAT_MAX).contains(span));
    span.ok_or("expected 1s to 30s: Kubernetes gives a Node up after 40 to 50 s of silence")
}
