//! `keylet fleet`: lists the boxes of a cluster from their check-ins, has them renew, and retires them.

mod admission_policy;
mod enforcement;
mod forget;
mod list;
mod name_usage;
mod policy_spec;
mod records;
mod retire;
mod rotate;

pub use admission_policy::{has_admission_policies, missing_from_policies, narrowed as narrowed_policies};
pub use enforcement::{Enforcement, is_renewal_refused};
pub use forget::{ForgottenBox, forget};
pub use list::{BoxList, BoxProblem, BoxStatus, Health, ReenrolmentMethod, list};
pub use name_usage::{NameUsage, name_usage};
pub use records::{Records, ensure_prepared};
pub use retire::{RetiredBox, retire};
pub use rotate::rotate;
