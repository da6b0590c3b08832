//! The choice between a direct connection and a proxy. For the API server the rules are kubectl's.

use core::net::IpAddr;

use crate::address_range::AddressRange;

/// The kind of server that a connection is for, which decides the proxy settings that apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    /// The Kubernetes API server.
    ApiServer,
    /// A webhook given as a URL.
    Url,
    /// A webhook given as a Service.
    Service,
}

/// How a connection reaches its destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route<'a> {
    /// Without a proxy.
    Direct,
    /// Through the proxy at this URL, as the operator wrote it. The proxy resolves the host name.
    Proxy(&'a str),
    /// The host is the API server's in-cluster name, so connect to the API server by its own route.
    AsApiServer,
}

/// The proxy settings from the configuration and the environment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Proxies<'a> {
    /// The explicitly configured proxy. For the API server it is the kubeconfig's `proxy-url`, which
    /// overrides the environment, `NO_PROXY` included. For a webhook it is `serviceTunnel`.
    pub configured: Option<&'a str>,
    /// The value of `HTTPS_PROXY`.
    pub https_proxy: Option<&'a str>,
    /// The value of `NO_PROXY`.
    pub no_proxy: &'a str,
}

/// Returns the route to `host`, which is a name or an address without brackets. No name is resolved.
pub fn choose<'a>(destination: Destination, host: &str, port: u16, proxies: Proxies<'a>) -> Route<'a> {
    let is_named = |name: &str| host.trim_end_matches('.').eq_ignore_ascii_case(name);
    let is_api = is_named("kubernetes.default.svc") || is_named("kubernetes.default.svc.cluster.local");
    let exempt =
        proxies.no_proxy.split(',').any(|entry| no_proxy_matches(entry.trim(), host, address(host), port));
    let environment = proxies.https_proxy.filter(|_| !is_loopback(host) && !exempt);
    let proxy = match destination {
        Destination::ApiServer => proxies.configured.or(environment),
        _ if is_api => return Route::AsApiServer,
        Destination::Url => environment,
        Destination::Service => proxies.configured,
    };
    proxy.map_or(Route::Direct, Route::Proxy)
}

/// Whether `host` is `localhost` or a loopback address.
pub fn is_loopback(host: &str) -> bool {
    host.trim_end_matches('.').eq_ignore_ascii_case("localhost")
        || address(host).is_some_and(|address| address.is_loopback())
}

fn address(host: &str) -> Option<IpAddr> {
    host.parse::<IpAddr>().ok().map(|address| address.to_canonical())
}

/// Whether one entry of `NO_PROXY` matches the host and port.
fn no_proxy_matches(entry: &str, host: &str, address: Option<IpAddr>, port: u16) -> bool {
    if entry == "*" {
        return true;
    }
    if entry.contains('/') {
        return address
            .zip(entry.parse::<AddressRange>().ok())
            .is_some_and(|(address, range)| range.contains(address));
    }
    let name = match entry.rsplit_once(':').filter(|_| entry.parse::<IpAddr>().is_err()) {
        Some((name, entry_port)) if entry_port.parse() == Ok(port) => {
            name.trim_start_matches('[').trim_end_matches(']')
        }
        Some(_) => return false,
        None => entry,
    };
    if let Some(address) = address {
        return name.parse() == Ok(address);
    }
    let subdomains_of = name.strip_prefix("*.").or(name.strip_prefix('.'));
    let domain = subdomains_of.unwrap_or(name);
    match host.len().checked_sub(domain.len()).and_then(|at| host.split_at_checked(at)) {
        Some((front, back)) if !domain.is_empty() && back.eq_ignore_ascii_case(domain) => {
            front.ends_with('.') || (front.is_empty() && subdomains_of.is_none())
        }
        _ => false,
    }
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
            assert_eq!(
                choose(Destination::ApiServer, host, 6443, proxies) == Route::Direct,
                direct,
                "{no_proxy} and {host}"
            );
        }
    }

    #[test]
    fn a_configured_proxy_beats_the_environment() {
        let proxies = Proxies { configured: Some("mine"), https_proxy: Some("theirs"), no_proxy: "*" };
        assert_eq!(choose(Destination::ApiServer, "localhost", 1, proxies), Route::Proxy("mine"));
    }

    #[test]
    fn only_a_service_takes_the_tunnel_and_only_a_url_the_environment() {
        let both = Proxies { configured: Some("tunnel"), https_proxy: Some("proxy"), no_proxy: ".lan" };
        let no_tunnel = Proxies { configured: None, ..both };
        for (destination, host, proxies, route) in [
            (Destination::Url, "localhost", both, Route::Direct),
            (Destination::Url, "::ffff:127.0.0.1", both, Route::Direct),
            (Destination::Url, "printer.lan", both, Route::Direct),
            (Destination::Url, "example.com", both, Route::Proxy("proxy")),
            (Destination::Url, "alerts.ops.svc", both, Route::Proxy("proxy")),
            (Destination::Service, "alerts.ops.svc", both, Route::Proxy("tunnel")),
            (Destination::Service, "alerts.ops.svc", no_tunnel, Route::Direct),
            (Destination::Service, "kubernetes.default.svc", both, Route::AsApiServer),
            (Destination::Url, "Kubernetes.Default.svc.", both, Route::AsApiServer),
            (Destination::Url, "kubernetes.default.svc.example.com", both, Route::Proxy("proxy")),
            (Destination::ApiServer, "kubernetes.default.svc", no_tunnel, Route::Proxy("proxy")),
        ] {
            assert_eq!(choose(destination, host, 443, proxies), route, "{destination:?} {host}");
        }
    }
}
