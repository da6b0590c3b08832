//! Formats and parses times and durations.

use std::time::Duration;

use keylet_core::time::ClusterTime;
use time::format_description::well_known::Rfc3339;
use time::{Date, Month, OffsetDateTime};

/// Formats Unix seconds as `2027-12-25T05:11:59Z`. A time beyond the year 9999 shows as the end of that year.
pub fn timestamp(seconds: i64) -> String {
    const LAST: i64 = 253_402_300_799;
    let at =
        OffsetDateTime::from_unix_timestamp(seconds.clamp(0, LAST)).unwrap_or(OffsetDateTime::UNIX_EPOCH);
    let ((year, month, day), (hour, minute, second)) = (at.to_calendar_date(), at.to_hms());
    format!("{year:04}-{:02}-{day:02}T{hour:02}:{minute:02}:{second:02}Z", u8::from(month))
}

/// Like [`timestamp`], with the six decimals that a Lease must have.
pub fn precise_timestamp(time: ClusterTime) -> String {
    timestamp(time.seconds()).replace('Z', &format!(".{:03}000Z", time.0.rem_euclid(1000)))
}

/// Parses an RFC 3339 time into Unix seconds.
pub fn parse_timestamp(text: &str) -> Option<i64> {
    OffsetDateTime::parse(text, &Rfc3339).ok().map(OffsetDateTime::unix_timestamp)
}

/// Formats Unix seconds as `2027-12-25-05-11-59`, as in the kubelet's file names.
pub fn file_stamp(seconds: i64) -> String {
    timestamp(seconds).replace(['T', ':'], "-").replace('Z', "")
}

/// The inverse of [`file_stamp`].
pub fn parse_file_stamp(text: &str) -> Option<i64> {
    let (year, rest) = text.split_once('-')?;
    let fields: Vec<u8> = rest.split('-').map(|field| field.parse().ok()).collect::<Option<_>>()?;
    let [month, day, hour, minute, second] = fields[..] else { return None };
    let date = Date::from_calendar_date(year.parse().ok()?, Month::try_from(month).ok()?, day).ok()?;
    Some(date.with_hms(hour, minute, second).ok()?.assume_utc().unix_timestamp())
}

/// Parses the value of a `Date` header.
pub fn parse_http_date(text: &str) -> Option<ClusterTime> {
    let since_1970 = httpdate::parse_http_date(text).ok()?.duration_since(std::time::UNIX_EPOCH).ok()?;
    Some(ClusterTime::from_seconds(since_1970.as_secs().try_into().ok()?))
}

/// Text that [`parse_duration`] cannot read.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "a duration is a number and a unit (ms, s, m, h or d), such as 90s, 1h30m or 7d, and at most 100 years"
)]
pub struct DurationError;

/// Parses a duration in Go's syntax, with `d` added for days.
pub fn parse_duration(text: &str) -> Result<Duration, DurationError> {
    const UNITS: [(&str, u64); 5] =
        [("ms", 1), ("s", 1000), ("m", 60_000), ("h", 3_600_000), ("d", 86_400_000)];
    const MOST: u64 = 100 * 366 * 86_400_000;
    let text = text.to_ascii_lowercase();
    let mut rest = text.trim();
    if rest == "0" {
        return Ok(Duration::ZERO);
    }
    let mut millis = 0u64;
    loop {
        let (number, tail) =
            rest.split_at(rest.find(|c: char| !c.is_ascii_digit() && c != '.').ok_or(DurationError)?);
        let (unit, scale) =
            UNITS.iter().find(|(unit, _)| tail.trim_start().starts_with(unit)).ok_or(DurationError)?;
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits: u128 = format!("{whole}{fraction}").parse().map_err(|_| DurationError)?;
        let part = 10u128.checked_pow(fraction.len().try_into().unwrap_or(u32::MAX)).and_then(|divisor| {
            u64::try_from(digits.checked_mul(u128::from(*scale))? / divisor).ok()?.checked_add(millis)
        });
        millis = part.filter(|total| *total <= MOST).ok_or(DurationError)?;
        rest = tail.trim_start()[unit.len()..].trim_start();
        if rest.is_empty() {
            return Ok(Duration::from_millis(millis));
        }
    }
}

/// Formats a duration by its two largest units: `182d 12h`, `9m 58s`.
pub fn span(seconds: u64) -> String {
    let parts =
        [(seconds / 86_400, 'd'), (seconds / 3600 % 24, 'h'), (seconds / 60 % 60, 'm'), (seconds % 60, 's')];
    let shown = parts.iter().skip_while(|(count, _)| *count == 0).take(2).filter(|(count, _)| *count > 0);
    let text = shown.map(|(count, unit)| format!("{count}{unit}")).collect::<Vec<_>>().join(" ");
    if text.is_empty() { "0s".to_owned() } else { text }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_past_2038_round_trip() {
        assert_eq!(timestamp(1 << 31), "2038-01-19T03:14:08Z");
        assert_eq!(parse_timestamp("2038-01-19T04:14:08.5+01:00"), Some(1 << 31));
        assert_eq!(parse_file_stamp(&file_stamp(1 << 31)), Some(1 << 31));
        assert_eq!(parse_http_date("Tue, 19 Jan 2038 03:14:08 GMT").unwrap().seconds(), 1 << 31);
    }

    #[test]
    fn durations_are_read_as_go_reads_them() {
        for (text, millis) in
            [("1h30m", 5_400_000), (" 1.5 H", 5_400_000), ("7d", 604_800_000), ("250ms", 250), ("0", 0)]
        {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "5", "h", "-1s", "1w", "1..2s", "1s2", "1 month", "99999999999999999999d"] {
            assert_eq!(parse_duration(text), Err(DurationError), "{text}");
        }
    }

    #[test]
    fn spans_show_two_units() {
        assert_eq!([0, 59, 3600, 90_061].map(span), ["0s", "59s", "1h", "1d 1h"]);
    }
}
