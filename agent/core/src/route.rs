//! Whether a connection goes direct or through a proxy, by the rules of kubectl.

use core::net::IpAddr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route<'a> {
    Direct,
    /// The proxy's URL, as the operator wrote it.
    Proxy(&'a str),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Proxies<'a> {
    /// The kubeconfig's `proxy-url`. It replaces the environment, `NO_PROXY` included.
    pub configured: Option<&'a str>,
    pub https_proxy: Option<&'a str>,
    pub no_proxy: &'a str,
}

/// `host` is a name or an address without brackets. Nothing is resolved.
pub fn choose<'a>(host: &str, port: u16, proxies: Proxies<'a>) -> Route<'a> {
    if let Some(proxy) = proxies.configured {
        return Route::Proxy(proxy);
    }
    let address = host.parse::<IpAddr>().ok().map(|address| address.to_canonical());
    let local =
        host.eq_ignore_ascii_case("localhost") || address.is_some_and(|address| address.is_loopback());
    let exempt = proxies.no_proxy.split(',').any(|entry| exempts(entry.trim(), host, address, port));
    proxies.https_proxy.filter(|_| !local && !exempt).map_or(Route::Direct, Route::Proxy)
}

fn exempts(entry: &str, host: &str, address: Option<IpAddr>, port: u16) -> bool {
    if entry == "*" {
        return true;
    }
    if let Some((network, length)) = entry.split_once('/') {
        return match (address, network.parse(), length.parse()) {
            (Some(address), Ok(network), Ok(length)) => contains(network, length, address),
            _ => false,
        };
    }
    let name = match entry.rsplit_once(':').filter(|_| entry.parse::<IpAddr>().is_err()) {
        Some((name, only)) if only.parse() == Ok(port) => name.trim_start_matches('[').trim_end_matches(']'),
        Some(_) => return false,
        None => entry,
    };
    if let Some(address) = address {
        return name.parse() == Ok(address);
    }
    let below = name.strip_prefix("*.").or(name.strip_prefix('.'));
    let domain = below.unwrap_or(name);
    match host.len().checked_sub(domain.len()).and_then(|at| host.split_at_checked(at)) {
        Some((front, back)) if !domain.is_empty() && back.eq_ignore_ascii_case(domain) => {
            front.ends_with('.') || (front.is_empty() && below.is_none())
        }
        _ => false,
    }
}

fn contains(network: IpAddr, length: u32, address: IpAddr) -> bool {
    let (shared, width) = match (network, address) {
        (IpAddr::V4(a), IpAddr::V4(b)) => ((a.to_bits() ^ b.to_bits()).leading_zeros(), 32),
        (IpAddr::V6(a), IpAddr::V6(b)) => ((a.to_bits() ^ b.to_bits()).leading_zeros(), 128),
        _ => return false,
    };
    length <= width && shared >= length
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_is_read_as_kubectl_reads_it() {
        for (no_proxy, host, direct) in [
            ("", "api.example.com", false),
            ("", "LocalHost", true),
            ("", "127.9.9.9", true),
            ("", "::1", true),
            ("*", "api.example.com", true),
            ("x, Example.com ", "api.example.com", true),
            ("example.com", "example.com", true),
            ("example.com", "badexample.com", false),
            (".example.com", "example.com", false),
            ("*.example.com", "api.example.com", true),
            ("example.com:6443", "example.com", true),
            ("example.com:443", "example.com", false),
            ("192.0.2.0/25", "192.0.2.127", true),
            ("192.0.2.0/25", "192.0.2.128", false),
            ("0.0.0.0/0", "example.com", false),
            ("2001:db8::/32", "2001:db8::7", true),
            ("2001:db8::7", "2001:db8::7", true),
            ("[2001:db8::7]:6443", "2001:db8::7", true),
            ("2.1", "192.0.2.1", false),
        ] {
            let proxies = Proxies { configured: None, https_proxy: Some("proxy"), no_proxy };
            assert_eq!(choose(host, 6443, proxies) == Route::Direct, direct, "{no_proxy} and {host}");
        }
    }

    #[test]
    fn a_configured_proxy_beats_the_environment() {
        let proxies = Proxies { configured: Some("mine"), https_proxy: Some("theirs"), no_proxy: "*" };
        assert_eq!(choose("localhost", 1, proxies), Route::Proxy("mine"));
    }
}
