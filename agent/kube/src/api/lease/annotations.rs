//! The JSON in a Lease's annotations: a box's check-in, and an administrator's request to renew.

use std::time::Duration;

use keylet_core::limits;
use keylet_core::time::ClusterTime;
use serde::{Deserialize, Serialize};

use crate::identity::AppName;
use crate::json::{self, lenient};

// The `serde(rename)` attributes that name these annotations must agree.
/// The annotation that holds a check-in.
pub const CHECK_IN: &str = "keylet/check-in";
pub(super) const PROBLEM: &str = "keylet/problem";
pub(super) const VOLUMES: &str = "keylet/volumes";
pub(super) const ROTATE: &str = "keylet/rotate";

/// What a box reports about itself. Times are Unix seconds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CheckIn {
    /// When the box wrote this.
    pub at: i64,
    /// The interval between its check-ins.
    pub every_seconds: i64,
    /// When its certificate expires.
    pub not_after: i64,
    /// When it plans to renew.
    pub renew_at: i64,
    /// Whether it could get a new certificate after this one has expired.
    pub way_back: bool,
    /// Its version of keylet.
    pub version: String,
    /// The CAs that it trusts and has on its disk, each by its short pin.
    pub trusts: Vec<String>,
    /// The short pin of the CA that issued its certificate, if that is one of `trusts`.
    pub issuer: Option<String>,
    /// Any others of `trusts` that have issued its further certificates.
    pub other_issuers: Vec<String>,
    /// The id of the fleet's recovery token that it has on its disk, once its recovery key is registered.
    pub recovery_token: Option<String>,
    /// The address that it uses and then the others that it has proven, each by its
    /// [`short_id`](crate::api::endpoints::short_id). Empty until it has learned one from the cluster.
    pub endpoints: Vec<String>,
    /// Whether it has `volumes`. If not, any annotation that reports some is out of date.
    pub has_volumes: bool,
    /// Its current problem, as `Reason: message`. This has an annotation of its own.
    pub problem: Option<String>,
    /// The reasons of a few warnings that it has beside `problem`.
    pub warnings: Vec<String>,
}

/// What one of a box's volumes holds: an item of the annotation `keylet/volumes`, and of `volumes` in `keylet status`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolumeReport {
    pub dir: String,
    /// Such as `secrets:edge/gw-1`.
    pub object: String,
    /// The object's resourceVersion. `None` until it has arrived.
    pub version: Option<String>,
    /// `None` if there is no hook, or nothing has arrived.
    pub hook: Option<HookState>,
}

/// How the hook of a volume has fared since the files last changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HookState {
    Running,
    Succeeded,
    Failed,
}

/// Which of a box's certificates are to be renewed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum RotationTarget {
    #[default]
    Own,
    /// Only the further certificate of this app.
    App(AppName),
    /// Its own and every further one.
    All,
}

/// An administrator's request that a box renew.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rotation {
    /// Any certificate that the box received after this time meets the request, so it cannot cause a loop.
    pub asked_at: ClusterTime,
    /// The period over which the boxes spread their renewals.
    pub spread: Duration,
    pub target: RotationTarget,
}

/// A [`CheckIn`] as it is written. The names are short because every heartbeat's reply repeats them.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct CheckInJson {
    #[serde(skip_deserializing)]
    v: u8,
    #[serde(deserialize_with = "lenient::integer")]
    at: Option<i64>,
    #[serde(deserialize_with = "lenient::integer")]
    every: Option<i64>,
    #[serde(deserialize_with = "lenient::integer")]
    end: Option<i64>,
    #[serde(deserialize_with = "lenient::integer")]
    renew: Option<i64>,
    #[serde(deserialize_with = "lenient::integer")]
    back: Option<i64>,
    #[serde(deserialize_with = "lenient::text")]
    agent: Option<String>,
    #[serde(deserialize_with = "lenient::text")]
    ca: Option<String>,
    #[serde(deserialize_with = "lenient::text", skip_serializing_if = "Option::is_none")]
    by: Option<String>,
    #[serde(deserialize_with = "lenient::text", skip_serializing_if = "Option::is_none")]
    also: Option<String>,
    #[serde(deserialize_with = "lenient::text", skip_serializing_if = "Option::is_none")]
    rt: Option<String>,
    #[serde(deserialize_with = "lenient::text", skip_serializing_if = "Option::is_none")]
    ep: Option<String>,
    #[serde(deserialize_with = "lenient::integer", skip_serializing_if = "Option::is_none")]
    vol: Option<i64>,
    #[serde(deserialize_with = "lenient::text", skip_serializing_if = "Option::is_none")]
    warn: Option<String>,
}

/// A [`Rotation`] as it is written.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct RotationJson {
    #[serde(skip_deserializing)]
    v: u8,
    #[serde(deserialize_with = "lenient::integer")]
    asked_at_millis: Option<i64>,
    #[serde(deserialize_with = "lenient::integer")]
    spread_seconds: Option<i64>,
    #[serde(default, deserialize_with = "lenient::text", skip_serializing_if = "Option::is_none")]
    app: Option<String>,
}

impl CheckIn {
    /// Whether the annotation was so far from a check-in that not even its time could be read.
    pub fn is_unreadable(&self) -> bool {
        self.at == 0
    }

    /// Whether its keylet is of 0.2 or later. An earlier one follows no link and no limit on lifetimes.
    pub fn is_from_0_2_or_later(&self) -> bool {
        let mut numbers = self.version.split('.').map(|number| number.parse::<u32>().ok());
        numbers.next().flatten().zip(numbers.next().flatten()).is_some_and(|found| found >= (0, 2))
    }

    /// Reads whatever a box has written, so that every box is listed. See [`CheckIn::is_unreadable`].
    pub(super) fn from_annotation(text: &str, problem: Option<String>) -> Self {
        let read: CheckInJson = json::from_bytes(text.as_bytes()).unwrap_or_default();
        let number = |number: Option<i64>| number.unwrap_or(0).clamp(0, 1 << 40);
        let list = |text: Option<String>| {
            text.unwrap_or_default().split_terminator(',').map(str::to_owned).collect()
        };
        Self {
            at: number(read.at),
            every_seconds: number(read.every),
            not_after: number(read.end),
            renew_at: number(read.renew),
            way_back: number(read.back) != 0,
            version: read.agent.unwrap_or_default(),
            trusts: list(read.ca),
            issuer: read.by,
            other_issuers: list(read.also),
            recovery_token: read.rt,
            endpoints: list(read.ep),
            has_volumes: number(read.vol) != 0,
            problem,
            warnings: list(read.warn),
        }
    }

    pub(super) fn to_annotation(&self) -> String {
        let mut written = CheckInJson {
            v: 1,
            at: Some(self.at),
            every: Some(self.every_seconds),
            end: Some(self.not_after),
            renew: Some(self.renew_at),
            back: Some(self.way_back.into()),
            agent: Some(self.version.clone()),
            // With more, the check-in would be too long to be read. One more than any bundle shows that it differs.
            ca: Some(self.trusts[..self.trusts.len().min(limits::rollout::CAS + 1)].join(",")),
            by: self.issuer.clone(),
            also: Some(self.other_issuers.join(",")).filter(|pins| !pins.is_empty()),
            rt: self.recovery_token.clone(),
            ep: Some(self.endpoints.join(",")).filter(|ids| !ids.is_empty()),
            vol: self.has_volumes.then_some(1),
            warn: Some(self.warnings.join(",")).filter(|reasons| !reasons.is_empty()),
        };
        // A reader keeps only so much of the annotation, as it stands in the Lease's JSON.
        if json::to_string(&json::to_string(&written)).len() > limits::MESSAGE_BYTES {
            written.warn = None;
        }
        json::to_string(&written)
    }
}

impl HookState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
        }
    }
}

impl RotationTarget {
    /// Reads the `app` member of a request, which is absent, an app's name, or `*` for all.
    pub fn from_app(app: Option<&str>) -> Option<Self> {
        match app {
            None => Some(Self::Own),
            Some("*") => Some(Self::All),
            Some(app) => app.parse().ok().map(Self::App),
        }
    }

    pub fn to_app(&self) -> Option<String> {
        match self {
            Self::Own => None,
            Self::All => Some("*".to_owned()),
            Self::App(app) => Some(app.to_string()),
        }
    }
}

impl Rotation {
    pub(super) fn from_annotation(text: &[u8]) -> Option<Self> {
        let read: RotationJson = json::from_bytes(text)?;
        let spread = Duration::from_secs(read.spread_seconds?.try_into().ok()?);
        Some(Self {
            asked_at: ClusterTime(read.asked_at_millis?),
            spread,
            target: RotationTarget::from_app(read.app.as_deref())?,
        })
    }

    pub(super) fn to_annotation(&self) -> String {
        let spread_seconds = Some(i64::try_from(self.spread.as_secs()).unwrap_or(i64::MAX));
        json::to_string(&RotationJson {
            v: 1,
            asked_at_millis: Some(self.asked_at.0),
            spread_seconds,
            app: self.target.to_app(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> CheckIn {
        CheckIn::from_annotation(text, None)
    }

    #[test]
    fn a_check_in_is_written_byte_for_byte_as_the_first_release_wrote_it() {
        let least = r#"{"v":1,"at":1,"every":2,"end":3,"renew":4,"back":0,"agent":"0.1.0","ca":""}"#;
        let most = r#"{"v":1,"at":1,"every":2,"end":3,"renew":4,"back":1,"agent":"0.1.0","ca":"a,b,c","by":"a","also":"b,c","rt":"abcdef"}"#;
        for text in [least, most] {
            assert_eq!(read(text).to_annotation(), text);
        }
        let CheckIn { at, every_seconds, not_after, renew_at, other_issuers, .. } = read(most);
        assert_eq!([at, every_seconds, not_after, renew_at], [1, 2, 3, 4]);
        assert_eq!(other_issuers, ["b", "c"]);
    }

    #[test]
    fn the_check_in_of_a_box_that_trusts_many_cas_is_short_enough_to_be_read() {
        let (pin, time) = ("0123456789ab".to_owned(), 1 << 32);
        let longest =
            crate::problem::Reason::ALL.iter().map(|reason| reason.name()).max_by_key(|name| name.len());
        let check_in = CheckIn {
            at: time,
            every_seconds: 86_400,
            not_after: time,
            renew_at: time,
            version: "10.10.10".to_owned(),
            trusts: vec![pin.clone(); 150],
            issuer: Some(pin.clone()),
            other_issuers: vec![pin],
            recovery_token: Some("abcdef".to_owned()),
            endpoints: vec!["abcdef".to_owned(); limits::rollout::ENDPOINTS + 1],
            has_volumes: true,
            warnings: vec![longest.unwrap().to_owned(); limits::REPORTED_WARNINGS],
            ..CheckIn::default()
        };
        let escaped = json::to_string(&check_in.to_annotation());
        assert!(escaped.len() <= limits::MESSAGE_BYTES, "{}", escaped.len());
        let usual = CheckIn { trusts: check_in.trusts[..3].to_vec(), ..check_in };
        assert_eq!(read(&usual.to_annotation()), usual);
    }

    #[test]
    fn a_member_of_the_wrong_type_reads_as_its_default() {
        let empty = read("{}");
        for wrong in ["null", "1.5", "[]", r#"["a"]"#, r#"{"a":[1]}"#] {
            let text = format!(r#"{{"v":{wrong},"at":{wrong},"ca":{wrong},"new":{wrong},"end":3}}"#);
            assert_eq!(read(&text), CheckIn { not_after: 3, ..empty.clone() }, "{wrong}");
        }
        for nonsense in ["", "x", "7", r#"{"at":"#, &"[".repeat(512)] {
            assert_eq!(read(nonsense), empty, "{nonsense}");
            assert!(read(nonsense).is_unreadable());
        }
        let odd = read(r#"{"at":"5","every":-1,"end":9223372036854775807,"agent":2}"#);
        assert_eq!((odd.at, odd.every_seconds, odd.not_after, &*odd.version), (5, 0, 1 << 40, "2"));
    }

    #[test]
    fn versions_are_compared_as_numbers() {
        let is_recent =
            |version: &str| CheckIn { version: version.into(), ..read("") }.is_from_0_2_or_later();
        assert!([env!("CARGO_PKG_VERSION"), "0.2.0", "0.10.1", "1.0.0-rc.1"].into_iter().all(is_recent));
        assert!(!["0.1.0", "0.1.99", "", "2", "x.y"].into_iter().any(is_recent));
    }

    #[test]
    fn a_rotation_needs_its_time_and_its_spread() {
        let rotation = Rotation {
            asked_at: ClusterTime(7),
            spread: Duration::from_secs(60),
            target: RotationTarget::Own,
        };
        assert_eq!(rotation.to_annotation(), r#"{"v":1,"askedAtMillis":7,"spreadSeconds":60}"#);
        for target in
            [RotationTarget::Own, RotationTarget::All, RotationTarget::App("camera".parse().unwrap())]
        {
            let rotation = Rotation { target, ..rotation.clone() };
            assert_eq!(Rotation::from_annotation(rotation.to_annotation().as_bytes()), Some(rotation));
        }
        for wrong in ["", r#"{"askedAtMillis":7}"#, r#"{"askedAtMillis":7,"spreadSeconds":-1}"#] {
            assert_eq!(Rotation::from_annotation(wrong.as_bytes()), None, "{wrong}");
        }
    }
}
