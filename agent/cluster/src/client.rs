//! The API client of the cluster commands and the controllers, and how their failures are explained.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use keylet_kube::api::list_watch::{self, decode_with_maps};
use keylet_kube::api::{ApiError, Client, Filtered, Pending};
use keylet_kube::clock::Clock;
use keylet_kube::credential::Credential;
use keylet_kube::json::Shape;
use keylet_kube::kubeconfig::KubeconfigSource;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::{Dialer, Endpoint, Trust};
use keylet_platform::disk::RealDisk;
use serde::de::DeserializeOwned;
use smol::future::FutureExt;

/// A [`Client`] with an administrator's or the controller's credential.
///
/// It dereferences to that client, which has `create`, `patch`, `delete` and `clock`. Its own `get` and
/// `list` decode with serde_json, so, unlike a box's, the types that they read may have map fields.
pub struct AdminClient {
    client: Client,
    dialer: Dialer,
}

/// Why a cluster command, or one pass of a controller, failed.
#[derive(Debug)]
pub enum AdminError {
    /// A request failed. [`explain`] turns this into a [`Problem`], given the client that sent it.
    Api(ApiError),
    Other(Problem),
}

impl AdminClient {
    /// A client for `endpoint`. It connects at its first request.
    pub fn new(dialer: &Dialer, endpoint: Endpoint, credential: Credential) -> Self {
        let mut client = Client::new(dialer, endpoint, credential);
        client.reads_untrusted_objects = true;
        Self { client, dialer: dialer.clone() }
    }

    /// A client with the server and the credential of a kubeconfig.
    pub async fn connect(source: &KubeconfigSource, dialer: &Dialer) -> Result<Self, Problem> {
        let access = source.load(&RealDisk, &mut Vec::new())?;
        if access.endpoint.trust == Trust::SkipVerify {
            log::warn!(
                "INSECURE: insecure-skip-tls-verify is set, so whoever answers for {} gets the credential",
                access.endpoint.server
            );
        }
        let credential = keylet_kube::exec_plugin::obtain(&access.login).await?.credential;
        Ok(Self::new(dialer, access.endpoint, credential))
    }

    /// Runs one command to its end with the client of a kubeconfig, and explains any failure.
    pub fn run<T>(
        source: &KubeconfigSource,
        command: impl AsyncFnOnce(&mut Self) -> Result<T, AdminError>,
    ) -> Result<T, Problem> {
        // Only the command itself is compiled for each caller.
        let mut client = Self::connect_blocking(source)?;
        let result = smol::block_on(command(&mut client).boxed_local());
        result.map_err(|error| client.explain_command(error))
    }

    /// As [`AdminClient::connect`], for a command.
    pub fn connect_blocking(source: &KubeconfigSource) -> Result<Self, Problem> {
        smol::block_on(Box::pin(Self::connect(source, &Dialer::default())))
    }

    fn explain_command(&self, error: AdminError) -> Problem {
        match error {
            AdminError::Api(error) if error.is_status(409) => Problem::new(
                Reason::Conflict,
                error,
                "something else wrote at the same moment: run this again",
            ),
            AdminError::Api(error) => explain(&error, self),
            AdminError::Other(problem) => problem,
        }
    }

    /// A client with the same server and credential, for requests beside this one's.
    pub fn with_new_connection(&self) -> Self {
        Self::new(&self.dialer, self.endpoint.clone(), self.credential.clone())
    }

    /// The dialer behind this client, for connections to other servers or with other credentials.
    pub fn dialer(&self) -> &Dialer {
        &self.dialer
    }

    /// Gets one object. `None` if there is none.
    pub async fn get<T: Filtered>(&mut self, path: &str) -> Result<Option<T>, ApiError> {
        get_object(self, path).await
    }

    /// As [`AdminClient::get`], where the caller chooses the members to keep and their limit.
    pub async fn get_shaped<T: DeserializeOwned>(
        &mut self,
        path: &str,
        shape: Shape<'_>,
        max_bytes: usize,
    ) -> Result<Option<T>, ApiError> {
        let kept = self.client.get_filtered(path, shape, max_bytes).await?;
        Ok(kept.map(|kept| decode_with_maps(&kept)).transpose()?)
    }

    /// Passes each object of a collection to `each`. `path` may have a selector as its query.
    pub fn list<'a, T: Filtered>(&'a mut self, path: &'a str, each: impl FnMut(T) + 'a) -> Pending<'a, ()> {
        list_watch::list(&mut self.client, path, each)
    }
}

/// As [`AdminClient::get`], for code that has only the [`Client`].
///
/// [`Client::get`] would decode with a box's JSON library, and so compile each type's decoding a second time.
pub async fn get_object<T: Filtered>(client: &mut Client, path: &str) -> Result<Option<T>, ApiError> {
    let kept = client.get_filtered(path, T::SHAPE, T::MAX_BYTES).await?;
    Ok(kept.map(|kept| decode_with_maps(&kept)).transpose()?)
}

/// The result of `requests`, or [`ApiError::Silence`] if they take longer than `limit` in all.
pub async fn within<T>(clock: &Clock, limit: Duration, requests: Pending<'_, T>) -> Result<T, ApiError> {
    clock.timeout(limit, requests).await.unwrap_or(Err(ApiError::Silence(limit)))
}

/// What to tell an administrator about a request of `client` that failed.
pub fn explain(error: &ApiError, client: &Client) -> Problem {
    let problem = error.to_problem(&client.endpoint.server);
    if error.is_status(401) {
        return Problem::new(
            Reason::TokenRejected,
            problem.message,
            "check the kubeconfig's credential with kubectl",
        );
    }
    problem
}

impl Deref for AdminClient {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl DerefMut for AdminClient {
    fn deref_mut(&mut self) -> &mut Client {
        &mut self.client
    }
}

impl From<ApiError> for AdminError {
    fn from(error: ApiError) -> Self {
        Self::Api(error)
    }
}

impl From<Problem> for AdminError {
    fn from(problem: Problem) -> Self {
        Self::Other(problem)
    }
}
