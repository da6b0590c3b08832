//! The agent that keeps the box's identity, and what `keylet run` puts round it.

mod agent;
mod board;
pub mod control;
mod endpoints;
mod hardware;
mod inputs;
mod join;
mod report;
pub mod requests;
mod serve;
mod site;

pub use agent::{Agent, Handle};
pub use hardware::refusal as hardware_refusal;
pub use inputs::Options;
pub use serve::{serve, until_stopped};
pub use site::Site;
