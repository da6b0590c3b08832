//! The URLs of servers and proxies.

use std::fmt::{self, Display};
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use rustls::pki_types::ServerName;

use crate::secret::Secret;
use crate::text::percent_decode;

/// Why a URL is invalid. No message repeats the URL, which may hold a password.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum UrlError {
    #[error(
        "only https:// is supported for a server, since no credential may go to one that is not verified"
    )]
    NotHttps,
    #[error("a proxy's URL starts with http://, https:// or socks5://")]
    ProxyScheme,
    #[error(
        "the host is not a DNS name or an IP address; an IPv6 address goes in brackets, as in [2001:db8::1]:6443"
    )]
    Host,
    #[error("the port is not a number from 1 to 65535")]
    Port,
    #[error("the path has a space or another character that must be written as %XX")]
    Path,
    #[error("a server's URL cannot hold a user or password")]
    UserInfo,
    #[error("in the user and the password, each % / ? and # must be written as %XX")]
    Escape,
}

/// A DNS name or an address, without brackets: what is resolved, and what TLS verifies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host(ServerName<'static>);

/// A host and a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub host: Host,
    pub port: u16,
}

/// The URL of an HTTPS server: its address, and any path prefix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServerUrl {
    pub address: Address,
    /// Goes before every request's path. Empty, or `/...` without a slash at the end.
    prefix: String,
}

/// The URL of a proxy, with any user and password.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProxyUrl {
    pub kind: ProxyKind,
    pub address: Address,
    /// `user:password`, as it was written.
    user_info: Option<Secret>,
}

/// The protocol that a proxy speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProxyKind {
    Http,
    Https,
    Socks5,
}

impl Host {
    pub fn tls_name(&self) -> ServerName<'static> {
        self.0.clone()
    }

    pub fn ip(&self) -> Option<IpAddr> {
        if let ServerName::IpAddress(address) = self.0 { Some(address.into()) } else { None }
    }
}

impl FromStr for Host {
    type Err = UrlError;

    fn from_str(text: &str) -> Result<Self, UrlError> {
        let bracketed = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        let text = bracketed.filter(|inner| inner.parse::<Ipv6Addr>().is_ok()).unwrap_or(text);
        match text.parse::<IpAddr>() {
            Ok(address) => Ok(Self(address.into())),
            Err(_) => ServerName::try_from(text.to_ascii_lowercase()).map(Self).map_err(|_| UrlError::Host),
        }
    }
}

impl Display for Host {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0.to_str())
    }
}

impl Address {
    fn parse(text: &str, default_port: u16) -> Result<Self, UrlError> {
        let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
            Some((host, _)) if host.contains(':') && !host.starts_with('[') => return Err(UrlError::Host),
            Some((host, port)) => (host, port.parse().ok().filter(|port| *port > 0).ok_or(UrlError::Port)?),
            None => (text, default_port),
        };
        Ok(Self { host: host.parse()?, port })
    }
}

/// With brackets round an IPv6 address, as URLs, `Host` and CONNECT need them.
impl Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.host.ip() {
            Some(IpAddr::V6(address)) => write!(out, "[{address}]:{}", self.port),
            _ => write!(out, "{}:{}", self.host, self.port),
        }
    }
}

impl ServerUrl {
    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    /// The server alone, and the whole path and query, of a URL that names one file.
    pub fn parse_file(text: &str) -> Result<(Self, String), UrlError> {
        Self::parse_file_at(text, 443)
    }

    pub fn parse_file_at(text: &str, default_port: u16) -> Result<(Self, String), UrlError> {
        let (_, authority, path) = split(text);
        let path = path.split('#').next().filter(|path| is_plain(path)).ok_or(UrlError::Path)?;
        let address = text.parse::<Self>().and_then(|_| Address::parse(authority, default_port))?;
        Ok((Self { address, prefix: String::new() }, format!("/{}", path.strip_prefix('/').unwrap_or(path))))
    }
}

impl FromStr for ServerUrl {
    type Err = UrlError;

    fn from_str(text: &str) -> Result<Self, UrlError> {
        let (scheme, authority, path) = split(text);
        if scheme.is_some_and(|scheme| scheme != "https") {
            return Err(UrlError::NotHttps);
        }
        if authority.contains('@') {
            return Err(UrlError::UserInfo);
        }
        let prefix = path.split(['?', '#']).next().filter(|path| is_plain(path)).ok_or(UrlError::Path)?;
        Ok(Self { address: Address::parse(authority, 443)?, prefix: prefix.trim_end_matches('/').to_owned() })
    }
}

impl Display for ServerUrl {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "https://{}{}", self.address, self.prefix)
    }
}

impl ProxyUrl {
    /// The user and the password, decoded.
    pub fn login(&self) -> Option<(Vec<u8>, Vec<u8>)> {
        let text = self.user_info.as_ref()?.expose();
        let (user, password) = text.split_once(':').unwrap_or((text, ""));
        percent_decode(user).zip(percent_decode(password))
    }

    pub fn with_password(&self) -> Secret {
        let user_info = self.user_info.as_ref().map(|text| format!("{}@", text.expose()));
        Secret::new(format!("{}://{}{}", self.scheme(), user_info.unwrap_or_default(), self.address))
    }

    fn scheme(&self) -> &'static str {
        match self.kind {
            ProxyKind::Http => "http",
            ProxyKind::Https => "https",
            ProxyKind::Socks5 => "socks5",
        }
    }
}

impl FromStr for ProxyUrl {
    type Err = UrlError;

    fn from_str(text: &str) -> Result<Self, UrlError> {
        let (scheme, authority, rest) = split(text);
        // Part of the password would pass for the host, and be logged.
        if rest.contains('@') {
            return Err(UrlError::Escape);
        }
        let (kind, port) = match scheme.as_deref() {
            None | Some("http") => (ProxyKind::Http, 80),
            Some("https") => (ProxyKind::Https, 443),
            Some("socks5" | "socks5h") => (ProxyKind::Socks5, 1080),
            Some(_) => return Err(UrlError::ProxyScheme),
        };
        let (user_info, address) =
            authority.rsplit_once('@').map_or((None, authority), |(user, rest)| (Some(user), rest));
        let user_info = user_info.map(|text| Secret::new(text.to_owned()));
        let url = Self { kind, address: Address::parse(address, port)?, user_info };
        if url.user_info.is_some() && url.login().is_none() { Err(UrlError::Escape) } else { Ok(url) }
    }
}

/// Without the user and password.
impl Display for ProxyUrl {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}://{}", self.scheme(), self.address)
    }
}

/// The scheme, the authority, and all that follows.
fn split(text: &str) -> (Option<String>, &str, &str) {
    let text = text.trim();
    // A query may hold another URL.
    let parts = text.split_once("://").filter(|(scheme, _)| !scheme.contains(['/', '?', '#']));
    let (scheme, rest) = parts.map_or((None, text), |(scheme, rest)| (Some(scheme), rest));
    let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    (scheme.map(str::to_ascii_lowercase), authority, path)
}

fn is_plain(path: &str) -> bool {
    path.bytes().all(|byte| byte.is_ascii_graphic())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn servers_are_normalised() {
        for (text, url) in [
            ("API.example.com:6443", "https://api.example.com:6443"),
            (" HTTPS://a/k8s/clusters/c-1/?x#y", "https://a:443/k8s/clusters/c-1"),
            ("https://[2001:DB8::1]", "https://[2001:db8::1]:443"),
        ] {
            assert_eq!(text.parse::<ServerUrl>().unwrap().to_string(), url);
        }
        assert_eq!("[::1]:1".parse::<ServerUrl>().unwrap().address.host.to_string(), "::1");
    }

    #[test]
    fn what_could_mislead_is_refused() {
        for (text, error) in [
            ("http://a", UrlError::NotHttps),
            ("2001:db8::1:6443", UrlError::Host),
            ("a b:1", UrlError::Host),
            ("a:65536", UrlError::Port),
            ("u:p@a", UrlError::UserInfo),
            ("a/b\r\nX: y", UrlError::Path),
        ] {
            assert_eq!(text.parse::<ServerUrl>(), Err(error), "{text}");
        }
    }

    #[test]
    fn a_proxy_password_is_kept_but_never_shown() {
        let proxy: ProxyUrl = "socks5://me:hunter%402@[::1]".parse().unwrap();
        assert_eq!(proxy.login(), Some((b"me".to_vec(), b"hunter@2".to_vec())));
        assert_eq!(proxy.with_password().expose().parse(), Ok(proxy.clone()));
        assert!(!format!("{proxy} {proxy:?}").contains("hunter"));
    }
}
