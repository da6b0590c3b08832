//! The owner of the box's identities: it applies the settings, renews, answers commands and publishes the status.
//!
//! [`IdentityManager`] is the event loop of the box's own identity, and the only writer of its store:
//!
//! - `inputs` reads the configuration, the store and the bootstrap kubeconfigs, and `reload` decides when;
//! - `plan` turns them into the certificate manager's configuration, with `endpoints` and `hardware`;
//! - `commands` carries requests from other tasks, which `join` and `updates` perform.
//!
//! [`RequestHandler`] answers the command line, and [`ExtraCertificateManager`] keeps one entry of `certificates`.

mod addresses;
mod commands;
mod endpoints;
mod extra;
mod handler;
mod hardware;
mod identity_manager;
mod inputs;
mod join;
mod known_addresses;
mod plan;
mod reload;
mod updates;

pub use self::commands::{CommandSender, Senders, Trigger};
pub use self::extra::ExtraCertificateManager;
pub(crate) use self::extra::extra_store_root;
pub(crate) use self::handler::RequestHandler;
pub(crate) use self::hardware::refusal as hardware_refusal;
pub(crate) use self::identity_manager::IdentityManager;
pub(crate) use self::inputs::Inputs;
pub use self::inputs::{NodeFlags, Options};
pub(crate) use self::plan::Plan;
pub(crate) use self::updates::StoreUpdate;
