//! The small parsers: tokens, pins, names, URLs, PEM, durations and times.

use std::fmt::{Debug, Display};
use std::str::FromStr;
use std::time::Duration;

use keylet::settings::{Listen, NameTemplate};
use keylet_kube::calendar;
use keylet_kube::credential::BearerToken;
use keylet_kube::identity::NodeName;
use keylet_kube::pki::{BootstrapToken, CaBundle, CertifiedKey, JoinToken, KeyPin};
use keylet_kube::text::{Printable, percent_decode, percent_encode};
use keylet_kube::transport::url::{ProxyUrl, ServerUrl};

use super::{SECRET, Target, assert_keeps_secret, owned};
use crate::fixtures::{self, Authority};

pub const TOKENS: Target = Target { name: "tokens", check: check_tokens, samples: token_samples };
pub const DURATIONS: Target = Target { name: "durations", check: check_durations, samples: duration_samples };

fn token_samples() -> Vec<Vec<u8>> {
    let hash = "0f".repeat(32);
    owned([
        "abcdef.0123456789abcdef",
        &format!("K10{hash}::abcdef.0123456789abcdef"),
        &format!("sha256:{hash}"),
        "https://[2001:db8::1]:6443/k8s/a?b#c",
        "socks5://me:p%40ss@proxy.example:1080",
        "gw-{mac:eth0}.{serial}",
        "127.0.0.1:8001",
        Authority::new(1).certificate(1).pair.to_pem().expose(),
    ])
}

fn check_tokens(input: &[u8]) -> bool {
    let text = &*String::from_utf8_lossy(input);
    assert_eq!(percent_decode(&percent_encode(text)).as_deref(), Some(text.as_bytes()));
    assert!(!Printable(text).to_string().contains(char::is_control));
    let signer: BootstrapToken = fixtures::token().as_secret().expose().parse().unwrap();
    assert!(!signer.has_signed("content", text));
    assert_keeps_secret(&format!("{:?}", BearerToken::parse(&format!("{SECRET}{text}"))));
    assert_keeps_secret(&shown::<JoinToken>(&format!("abcdef.{SECRET}{text}")));
    if !text.to_lowercase().contains(SECRET) {
        assert_keeps_secret(&shown::<ProxyUrl>(&format!("http://me:{SECRET}{text}@proxy")));
        assert_keeps_secret(&shown::<ServerUrl>(&format!("https://me:{SECRET}@{text}")));
    }
    if let Ok(token) = BearerToken::parse(text) {
        assert!(token.expose().bytes().all(|byte| byte.is_ascii_graphic()));
    }
    if let Ok((server, path)) = ServerUrl::parse_file(text) {
        assert!(format!("{server}{path}").bytes().all(|byte| byte.is_ascii_graphic()));
    }
    let pair = CertifiedKey::from_pem(input).inspect(|pair| {
        assert_eq!(CertifiedKey::from_pem(pair.to_pem().expose().as_bytes()).as_ref(), Ok(pair))
    });
    let bundle = CaBundle::from_pem(input)
        .inspect(|bundle| assert_eq!(CaBundle::from_pem(bundle.to_pem().as_bytes()).as_ref(), Ok(bundle)));
    let token = text.parse::<JoinToken>().inspect(|JoinToken { token, .. }| {
        assert_eq!(token.as_secret().expose().parse().as_ref(), Ok(token));
        assert_eq!(token.id().len(), 6);
    });
    let accepted = [
        pair.is_ok() || bundle.is_ok() || token.is_ok() || text.parse::<NameTemplate>().is_ok(),
        round_trip(text, KeyPin::to_string),
        round_trip(text, NodeName::to_string),
        round_trip(text, ServerUrl::to_string),
        round_trip(text, |proxy: &ProxyUrl| proxy.with_password().expose().to_owned()),
        text.parse::<Listen>().is_ok(),
    ];
    accepted.contains(&true)
}

fn shown<T: FromStr<Err: Debug + Display> + Debug>(text: &str) -> String {
    text.parse::<T>().map_or_else(|error| format!("{error} {error:?}"), |value| format!("{value:?}"))
}

fn round_trip<T: FromStr + PartialEq + Debug>(text: &str, write: fn(&T) -> String) -> bool {
    let Ok(value) = text.parse::<T>() else { return false };
    assert_eq!(write(&value).parse::<T>().ok(), Some(value));
    true
}

fn duration_samples() -> Vec<Vec<u8>> {
    owned([
        "1h30m",
        "1.5 d 250ms",
        "36500d",
        "2038-01-19T04:14:08.5+01:00",
        "2038-01-19-03-14-08",
        "Tue, 19 Jan 2038 03:14:08 GMT",
    ])
}

fn check_durations(input: &[u8]) -> bool {
    let text = &*String::from_utf8_lossy(input);
    let duration = calendar::parse_duration(text).ok().inspect(|duration| {
        assert!(*duration <= Duration::from_secs(100 * 366 * 86_400));
        assert_eq!(calendar::parse_duration(&format!("{}ms", duration.as_millis())), Ok(*duration));
        let shown = calendar::parse_duration(&calendar::span(duration.as_secs())).unwrap();
        assert!(shown <= *duration && *duration - shown <= (*duration / 20).max(Duration::from_secs(1)));
    });
    let times = [
        calendar::parse_timestamp(text),
        calendar::parse_file_stamp(text),
        calendar::parse_http_date(text).map(|time| time.seconds()),
    ];
    let year_1970_to_9999 = 0..253_402_300_800;
    for time in times.into_iter().flatten().filter(|time| year_1970_to_9999.contains(time)) {
        assert_eq!(calendar::parse_timestamp(&calendar::timestamp(time)), Some(time));
        assert_eq!(calendar::parse_file_stamp(&calendar::file_stamp(time)), Some(time));
    }
    duration.is_some() || times.iter().any(Option::is_some)
}
