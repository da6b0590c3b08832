//! `keylet controller`: independent steps, each a reconciler behind the same list-and-watch loop.

mod mirror;
mod session;

pub use mirror::{Feed, Mirror};
pub use session::{Fault, Pass, Reconciler, Session, Task, both};
