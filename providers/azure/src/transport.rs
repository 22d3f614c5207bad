//! Every HTTP request to Azure goes through a [`Transport`].

use std::path::Path;
use std::time::Duration;

use async_trait::async_trait;
use cloud_api::{Error, Result, Setup};
use http::{Request, Response};
use serde_json::Value;
use url::Url;

/// The timeout of one request, including its response body.
const DEADLINE: Duration = Duration::from_secs(60);
const CONNECT_DEADLINE: Duration = Duration::from_secs(10);

/// Carries HTTP requests to Resource Manager, the login host and the metadata service.
#[async_trait]
pub trait Transport: Send + Sync {
    /// Sends one request, once. The caller sets the deadline and retries.
    ///
    /// # Errors
    ///
    /// Only if no answer came. An answer with any status is a success.
    async fn send(&self, request: Request<Vec<u8>>) -> Result<Response<Vec<u8>>>;
}

/// Sends a request with the timeout.
pub(crate) async fn exchange(
    transport: &dyn Transport,
    request: http::request::Builder,
    body: Vec<u8>,
) -> Result<Response<Vec<u8>>> {
    let request = request.body(body).map_err(|e| Error::invalid(format!("bad request: {e}")))?;
    let late = |_| Error::transient(format!("no answer within {}s", DEADLINE.as_secs()));
    tokio::time::timeout(DEADLINE, transport.send(request)).await.map_err(late)?
}

/// Reads a JSON document that needs no token.
pub(crate) async fn get_json(
    transport: &dyn Transport,
    request: http::request::Builder,
) -> Result<Value> {
    let step = format!("GET {}", request.uri_ref().map(ToString::to_string).unwrap_or_default());
    let response = exchange(transport, request, Vec::new()).await.map_err(|e| e.context(&step))?;
    if !response.status().is_success() {
        return Err(Error::transient(format!("{step}: {}", response.status())));
    }
    serde_json::from_slice(response.body()).map_err(|e| Error::transient(format!("{step}: {e}")))
}

/// `base` with another path and query.
pub(crate) fn at(base: &Url, path: &str, query: Option<&str>) -> Url {
    let mut url = base.clone();
    url.set_path(path);
    url.set_query(query);
    url
}

/// An error and its causes on one line.
pub(crate) fn with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

/// The real network, with pooled connections and the system's trust roots.
pub(crate) struct Network {
    proxied: reqwest::Client,
    direct: reqwest::Client,
}

impl Network {
    pub(crate) fn new(setup: &Setup) -> Result<Self> {
        let roots = setup.var("SSL_CERT_FILE").map(|file| roots(setup, file)).unwrap_or_default();
        let build = |builder: reqwest::ClientBuilder| {
            let builder = builder.connect_timeout(CONNECT_DEADLINE);
            let built = builder.redirect(reqwest::redirect::Policy::none()).build();
            built.map_err(|e| Error::invalid(format!("HTTP client: {}", with_causes(&e))))
        };
        Ok(Self {
            proxied: build(reqwest::Client::builder().tls_certs_merge(roots))?,
            direct: build(reqwest::Client::builder().no_proxy().tls_certs_only([]))?,
        })
    }
}

/// As in Go, `SSL_CERT_FILE` adds to the directory of certificates, and may name a missing file.
fn roots(setup: &Setup, file: &str) -> Vec<reqwest::Certificate> {
    let directory = setup.var("SSL_CERT_DIR").is_none().then_some(Path::new("/etc/ssl/certs"));
    let found = rustls_native_certs::load_certs_from_paths(Some(Path::new(file)), directory);
    found.errors.iter().for_each(|error| tracing::warn!("SSL_CERT_FILE is {file}: {error}"));
    let mut store = rustls::RootCertStore::empty();
    let usable = found.certs.iter().filter(|&root| store.add(root.clone()).is_ok());
    usable.filter_map(|root| reqwest::Certificate::from_der(root).ok()).collect()
}

#[async_trait]
impl Transport for Network {
    async fn send(&self, request: Request<Vec<u8>>) -> Result<Response<Vec<u8>>> {
        let failed = |error: reqwest::Error| Error::transient(with_causes(&error));
        // The metadata service refuses requests that came through a proxy.
        let local = request.headers().contains_key("metadata");
        let client = if local { &self.direct } else { &self.proxied };
        let answer = client.execute(request.try_into().map_err(failed)?).await.map_err(failed)?;
        let mut response = Response::new(Vec::new());
        *response.status_mut() = answer.status();
        *response.headers_mut() = answer.headers().clone();
        *response.body_mut() = answer.bytes().await.map_err(failed)?.into();
        Ok(response)
    }
}
