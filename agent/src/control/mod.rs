//! The control socket, by which a command such as `keylet status` reaches the running daemon.
//!
//! A command sends one [`Request`] as a line of JSON, and reads lines of progress until the result.

mod protocol;
mod socket;

pub use self::protocol::{Answer, DaemonEnvironment, JoinRequest, Request};
pub use self::socket::{Connection, SOCKET_FILE, connect, listen, no_answer, until_unresponsive};
