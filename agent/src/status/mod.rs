//! Where the box's identities stand. The manager publishes this, and every other task only reads it.

mod identity;
mod report;
mod shared;
mod volumes;

pub use self::identity::{ExtraStatus, IdentityStatus};
pub use self::report::{CertificateReport, ReportBuilder, StateName, StatusReport, Timestamp, disk_warnings};
pub use self::shared::{ContactRecorder, ExtraPublisher, SharedStatus, StatusPublisher, Subscription, Topic};
pub use self::volumes::VolumePublisher;
