//! The agent that keeps the box's identity, and what `keylet run` puts round it.

mod addresses;
mod agent;
pub mod board;
mod change;
pub mod control;
mod endpoints;
mod extra;
mod hardware;
mod helpers;
mod inputs;
mod join;
pub mod report;
pub mod requests;
mod serve;
mod state_dir;

pub use agent::{Agent, Handle};
pub use change::Change;
pub use extra::extra_store_root;
pub use hardware::refusal as hardware_refusal;
pub use inputs::{Inputs, NodeFlags, Options};
pub use serve::{serve, until_stopped};
pub use state_dir::StateDir;
