//! `keylet fleet`: the inventory of boxes, what each last reported, and the commands that renew and retire them.

mod add;
mod admission_policy;
mod enforcement;
mod forget;
mod label;
mod list;
mod name_usage;
mod policy_spec;
mod records;
mod retire;
mod rotate;
mod selector;
mod series;
mod show;
pub mod spreadsheet;
mod status;
mod writes;

pub use add::{AddPlan, Listing, parse_ek};
pub use admission_policy::{has_admission_policies, missing_from_policies, narrowed as narrowed_policies};
pub use enforcement::{Enforcement, is_renewal_refused};
pub use forget::{ForgottenBox, forget};
pub use label::{BoxLabel, LabelArgument, label};
pub use list::{BoxList, Fleet, list};
pub use name_usage::{NameUsage, name_usage};
pub use records::{Records, ensure_prepared, is_on_inventory};
pub use retire::{CertificateEnd, RetiredBox, retire};
pub use rotate::rotate;
pub use selector::{Selection, Selector};
pub use series::write_series;
pub use show::{BoxDetails, DeliveredVolume, show};
pub use status::{BoxProblem, BoxStatus, ReenrolmentMethod, Report, State};
