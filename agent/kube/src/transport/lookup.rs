//! Resolving a host name, with IPv6 and IPv4 independent of each other.
//!
//! Asked for both at once, musl fails if either query does. Nothing is cached, since a name may move at any time.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::task::Poll;

use dns_lookup::{AddrFamily, AddrInfoHints, SockType};
use keylet_core::{limits, route};
use keylet_platform::reserve::Priority;
use keylet_platform::thread;
use smol::future::{self, FutureExt};

use super::error::{DialError, timed_out};
use super::url::Host;
use crate::clock::with_timeout;

/// A future that borrows.
pub(super) type Pending<'a, T> = std::pin::Pin<Box<dyn Future<Output = T> + 'a>>;

/// Starts lookups.
#[derive(Default)]
pub(super) struct Resolver {
    /// Each thread that resolves a name for renewal holds a clone.
    renewal_threads: Arc<()>,
}

/// The lookup of one name, which gives its addresses as they are found.
pub(super) struct Lookup {
    host: Host,
    running: Vec<Pending<'static, io::Result<Vec<IpAddr>>>>,
    found: Vec<IpAddr>,
    error: io::Error,
}

impl Resolver {
    pub fn start(&self, host: &Host, priority: Priority) -> Lookup {
        let error = io::Error::new(ErrorKind::NotFound, "it has no address");
        let mut lookup = Lookup { host: host.clone(), running: Vec::new(), found: Vec::new(), error };
        if let Some(address) = host.ip() {
            lookup.found.push(address);
        } else if route::is_loopback(&host.to_string()) {
            // Where /etc/hosts lacks it, a resolver could send `localhost` anywhere.
            lookup.found.extend([IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()]);
        } else if priority == Priority::Renewal
            && Arc::strong_count(&self.renewal_threads) > limits::RENEWAL_LOOKUPS
        {
            lookup.error = io::Error::other("earlier lookups have not returned");
        } else {
            for family in [AddrFamily::Inet6, AddrFamily::Inet] {
                let name = host.to_string();
                let counted = (priority == Priority::Renewal).then(|| self.renewal_threads.clone());
                let query = thread::unblock(priority, move || (query(&name, family), counted).0);
                let in_time = async {
                    let found = with_timeout(limits::LOOKUP_TIMEOUT, query).await;
                    found.unwrap_or_else(|| Err(timed_out(limits::LOOKUP_TIMEOUT)))
                };
                lookup.running.push(in_time.boxed_local());
            }
        }
        lookup
    }
}

impl Lookup {
    /// The addresses that have been found since the last call, IPv6 first. `None` when no more will come.
    pub async fn next(&mut self) -> Option<Vec<IpAddr>> {
        while self.found.is_empty() && self.take_answer().await {}
        with_timeout(limits::RESOLUTION_DELAY, self.take_answer()).await;
        Some(std::mem::take(&mut self.found)).filter(|found| !found.is_empty())
    }

    /// Why no address was found.
    pub fn into_error(self) -> DialError {
        DialError::Lookup { host: self.host, cause: self.error }
    }

    /// Waits for one more family. `false` if both have answered.
    async fn take_answer(&mut self) -> bool {
        if self.running.is_empty() {
            return false;
        }
        match first_to_end(&mut self.running).await {
            Ok(mut addresses) => {
                if addresses.iter().any(IpAddr::is_ipv6) {
                    std::mem::swap(&mut addresses, &mut self.found);
                }
                self.found.append(&mut addresses);
            }
            Err(error) => self.error = error,
        }
        true
    }
}

/// Waits for one of `running` to end, and removes it.
pub(super) async fn first_to_end<T>(running: &mut Vec<Pending<'_, T>>) -> T {
    future::poll_fn(|context| {
        for at in 0..running.len() {
            if let Poll::Ready(result) = running[at].poll(context) {
                drop(running.swap_remove(at));
                return Poll::Ready(result);
            }
        }
        Poll::Pending
    })
    .await
}

fn query(name: &str, family: AddrFamily) -> io::Result<Vec<IpAddr>> {
    let hints =
        AddrInfoHints { address: family.into(), socktype: SockType::Stream.into(), ..Default::default() };
    let found = dns_lookup::getaddrinfo(Some(name), None, Some(hints))?;
    Ok(found.flatten().take(limits::ADDRESSES).map(|entry| entry.sockaddr.ip()).collect())
}
