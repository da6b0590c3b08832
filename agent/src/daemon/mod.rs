//! `keylet run`: builds the manager and the tasks that read its status, and runs them. No decision is made here.

mod configured_tasks;
mod service;
mod status_log;
mod tasks;

pub(crate) use self::service::{run, until_stopped};
pub use self::tasks::Daemon;
