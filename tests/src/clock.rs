//! Wall-clock time as seconds since 1970, which is what certificates and `status` are compared in.

use std::time::{SystemTime, UNIX_EPOCH};

use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

pub const HOUR: i64 = 3600;
pub const DAY: i64 = 24 * HOUR;
pub const YEAR: i64 = 365 * DAY;

pub fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).expect("a clock after 1970").as_secs() as i64
}

pub fn date(seconds: i64) -> OffsetDateTime {
    OffsetDateTime::from_unix_timestamp(seconds).expect("a representable date")
}

/// RFC 3339 in UTC.
pub fn format(seconds: i64) -> String {
    let date = date(seconds);
    format!("{}T{:02}:{:02}:{:02}Z", date.date(), date.hour(), date.minute(), date.second())
}

pub fn parse(text: &str) -> i64 {
    OffsetDateTime::parse(text, &Rfc3339)
        .unwrap_or_else(|error| panic!("{text:?} is not RFC 3339: {error}"))
        .unix_timestamp()
}

/// As in the `Date` header.
pub fn format_http(seconds: i64) -> String {
    let date = date(seconds);
    let (weekday, month) = (date.weekday().to_string(), date.month().to_string());
    format!("{weekday:.3}, {:02} {month:.3} {} {} GMT", date.day(), date.year(), &format(seconds)[11..19])
}
