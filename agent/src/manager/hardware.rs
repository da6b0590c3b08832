//! Noticing, by serial numbers, that the state directory has been moved or copied to other hardware.

use keylet_kube::problem::{Problem, Reason};
use keylet_platform::machine::Serial;

use crate::settings::OnHardwareChange;
use crate::store::StoredCertificate;

/// This box's serial from the same source as `recorded`, if the two differ. One that cannot be read proves nothing.
pub fn differing_serial<'a>(recorded: Option<&Serial>, present: &'a [Serial]) -> Option<&'a Serial> {
    let recorded = recorded?;
    present
        .iter()
        .find(|serial| serial.source == recorded.source)
        .filter(|serial| serial.value != recorded.value)
}

/// The problem to show if `current` was issued on other hardware than that with the `present` serials.
pub fn change(current: &StoredCertificate, present: &[Serial], policy: OnHardwareChange) -> Option<Problem> {
    let (now, before) =
        (&differing_serial(current.hardware.as_ref(), present)?.value, &current.hardware.as_ref()?.value);
    let consequence = match policy {
        OnHardwareChange::Warn => "two boxes may be sharing it",
        OnHardwareChange::Refuse => "its key is not used",
        OnHardwareChange::Enroll => "this box needs a token to enrol afresh",
    };
    Some(Problem::new(
        Reason::HardwareChanged,
        format_args!("the identity was made on hardware {before} and this is {now}, so {consequence}"),
        "if the disk was moved on purpose, run `keylet adopt`; if it is a copy, `keylet reset` and join again",
    ))
}

/// Why `current` must not be used on this hardware, if it must not.
pub fn refusal(current: &StoredCertificate, policy: OnHardwareChange) -> Option<Problem> {
    change(current, &keylet_platform::machine::serials(), policy).filter(|_| policy != OnHardwareChange::Warn)
}
