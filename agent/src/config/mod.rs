//! Settings and kubeconfigs: text in, valid types out.

mod credential;
mod identity;
pub mod kubeconfig;
mod node_name;
mod settings;
pub mod write;

pub use credential::{BearerToken, Credential, Plugin};
pub use identity::{AppName, Identity, Intended, Kind};
pub use node_name::{NameTemplate, NodeName};
pub use settings::{
    DEFAULT_BOOTSTRAP, DEFAULT_CONFIG, ExtraCertificate, Label, Listen, LocalProxy, NodeSettings,
    OnHardwareChange, Output, Settings, Taint, TokenFile, Webhook,
};
