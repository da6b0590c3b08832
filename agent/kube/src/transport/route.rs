//! Choosing the proxy for a connection, from its endpoint and the environment.

use keylet_core::route::{self, Destination, Proxies, Route};

use super::error::DialError;
use super::url::{Address, ProxyKind, ProxyUrl};
use super::{Endpoint, ProxyVariables};

/// How to reach a server: the result of [`route::choose`], with the proxy's URL parsed.
pub enum ResolvedRoute {
    Direct,
    Through(ProxyUrl),
    AsApiServer,
}

impl ResolvedRoute {
    pub(super) fn into_proxy(self) -> Option<ProxyUrl> {
        if let Self::Through(proxy) = self { Some(proxy) } else { None }
    }
}

/// The proxy that an API server is reached through, if any.
pub fn proxy_for(endpoint: &Endpoint) -> Result<Option<ProxyUrl>, DialError> {
    route_to(Destination::ApiServer, endpoint).map(ResolvedRoute::into_proxy)
}

/// The route to `endpoint`, given its own proxy setting and the environment.
pub fn route_to(destination: Destination, endpoint: &Endpoint) -> Result<ResolvedRoute, DialError> {
    let ProxyVariables { https_proxy, no_proxy } = ProxyVariables::get();
    let configured = endpoint.proxy.as_ref().map(ProxyUrl::with_password);
    let proxies = Proxies {
        configured: configured.as_ref().map(|url| url.expose()),
        https_proxy: https_proxy.as_deref(),
        no_proxy: no_proxy.as_deref().unwrap_or_default(),
    };
    let Address { host, port } = &endpoint.server.address;
    match route::choose(destination, &host.to_string(), *port, proxies) {
        Route::Direct => Ok(ResolvedRoute::Direct),
        Route::AsApiServer => Ok(ResolvedRoute::AsApiServer),
        Route::Proxy(url) => url.parse().map(ResolvedRoute::Through).map_err(DialError::ProxyVariable),
    }
}

/// Whether the API server is reached through an https proxy. That is verified with the CAs of `endpoint` too.
pub fn has_tls_proxy(endpoint: &Endpoint) -> bool {
    matches!(proxy_for(endpoint), Ok(Some(proxy)) if proxy.kind == ProxyKind::Https)
}
