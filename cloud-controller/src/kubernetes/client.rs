//! Clients of the API server, with the deadline, rate limit and metrics that kube's lacks.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cloud_api::{Error, ErrorKind, Fence, Metrics};
use http::header::{AUTHORIZATION, USER_AGENT};
use http::{HeaderValue, Method, Request, Response};
use kube::client::Body;
use kube::config::AuthInfo;
use kube::{Client, Config};
use tower::BoxError;

use super::account::Account;
use super::kubeconfig;
use crate::cli::{KubeFlags, given};
use crate::metrics::{self, Registry};
use crate::rate_limit::RateLimit;

const DEADLINE: Duration = Duration::from_secs(60);
/// A connection that has been silent for this long is closed, whether it carries a watch or a
/// request or is idle in the pool. A NAT or load balancer can drop one silently.
const READ_TIMEOUT: Duration = Duration::from_secs(12);
/// The API server ends each watch after this long, so that a quiet one is not taken for dead.
pub(super) const WATCH_SECONDS: u32 = 10;
/// Also the name under which the API server records our fields.
const AGENT: &str = concat!("cloud-controller/", env!("CARGO_PKG_VERSION"));

/// Makes clients of one API server. They share connections, and each has its own rate limit.
#[derive(Clone)]
pub(crate) struct Connector {
    config: Config,
    transport: Client,
    qps: f64,
    burst: u32,
    metrics: Arc<Registry>,
    fence: Fence,
    account: Option<Arc<Account>>,
}

impl Connector {
    /// The connector of a controller, which prefers its Pod's service account to kubectl's files.
    pub async fn new(flags: &KubeFlags, metrics: Arc<Registry>) -> Result<Self> {
        let config = kubeconfig::for_controller(given(&flags.kubeconfig)).await?;
        Self::with_config(config, flags, metrics)
    }

    /// The connector of a command that a person runs, which finds the cluster as kubectl does.
    pub async fn for_tool(
        flags: &KubeFlags,
        context: Option<&str>,
        metrics: Arc<Registry>,
    ) -> Result<Self> {
        let config = kubeconfig::for_tool(given(&flags.kubeconfig), context).await?;
        Self::with_config(config, flags, metrics)
    }

    fn with_config(mut config: Config, flags: &KubeFlags, metrics: Arc<Registry>) -> Result<Self> {
        if let Some(master) = given(&flags.master) {
            let url =
                if master.contains("://") { master.into() } else { format!("https://{master}") };
            config.cluster_url = url.parse().with_context(|| format!("--master: {master:?}"))?;
        }
        // As in Go, 0 stands for the client library's own default.
        let qps = if flags.kube_api_qps == 0.0 { 5.0 } else { flags.kube_api_qps };
        let burst = if flags.kube_api_burst == 0 { 10 } else { flags.kube_api_burst };
        let transport = transport(&config)?;
        Ok(Self { config, transport, qps, burst, metrics, fence: Fence::default(), account: None })
    }

    /// The namespace of the kubeconfig's context, or of the Pod.
    pub fn namespace(&self) -> &str {
        Some(&*self.config.default_namespace).filter(|name| !name.is_empty()).unwrap_or("default")
    }

    /// The connector for the HTTPS port's token and access reviews: from `kubeconfig`, else the
    /// Pod's service account, else this one.
    pub async fn for_reviews(&self, kubeconfig: Option<&str>) -> Result<Self> {
        let config = match kubeconfig {
            Some(path) => kubeconfig::from_file(path).await?,
            None => match Config::incluster() {
                // `--master` may be there because the Pod's own address does not work yet.
                Ok(mut pod) => {
                    pod.cluster_url = self.config.cluster_url.clone();
                    pod
                }
                Err(_) => return Ok(self.clone()),
            },
        };
        Ok(Self { transport: transport(&config)?, config, ..self.clone() })
    }

    /// A connector whose clients write only while `fence` is open.
    pub fn fenced(&self, fence: Fence) -> Self {
        Self { fence, ..self.clone() }
    }

    /// A connector whose clients act as a service account of kube-system, created if missing.
    pub async fn as_account(&self, name: &'static str) -> Result<Self> {
        let account = Account::new(self.client(), name);
        account.authorization().await?;
        // A client certificate would override the account's token.
        let mut config = self.config.clone();
        config.auth_info = AuthInfo::default();
        let transport = transport(&config)?;
        Ok(Self { transport, config, account: Some(Arc::new(account)), ..self.clone() })
    }

    /// A client with a rate limit of its own.
    pub fn client(&self) -> Client {
        let shared = Arc::new((self.clone(), RateLimit::new(self.qps, self.burst)));
        let service = tower::service_fn(move |request| {
            let shared = shared.clone();
            async move {
                let (connector, limit) = &*shared;
                if let Some(limit) = limit {
                    limit.take().await;
                }
                connector.send(request).await
            }
        });
        Client::new(service, "default")
    }

    async fn send(&self, mut request: Request<Body>) -> Result<Response<Body>, BoxError> {
        request.headers_mut().insert(USER_AGENT, HeaderValue::from_static(AGENT));
        if let Some(account) = &self.account {
            request.headers_mut().insert(AUTHORIZATION, account.authorization().await?);
        }
        let method = request.method().clone();
        if method != Method::GET {
            self.fence.check()?;
        }
        let is_watch = request.uri().query().is_some_and(|query| query.contains("watch=true"));
        let exchange = async {
            let response = self.transport.send(request).await?;
            if is_watch {
                return Ok(response);
            }
            let (head, body) = response.into_parts();
            Ok::<_, BoxError>(Response::from_parts(head, body.collect_bytes().await?.into()))
        };
        let started = Instant::now();
        let answer = tokio::time::timeout(DEADLINE, exchange).await;
        let answer = answer.unwrap_or_else(|_| Err("no answer within a minute".into()));

        let status = answer.as_ref().map(Response::status);
        if let (Some(account), Ok(http::StatusCode::UNAUTHORIZED)) = (&self.account, &status) {
            account.forget_token().await;
        }
        let host = self.config.cluster_url.authority().map_or("", |host| host.as_str());
        let code = status.as_ref().map_or("<error>", |status| status.as_str());
        self.metrics.count(&metrics::REQUESTS, &[code, host, method.as_str()]);
        let took = started.elapsed().as_secs_f64();
        self.metrics.record(&metrics::REQUEST_TIME, &[host, method.as_str()], took);
        answer
    }
}

fn transport(config: &Config) -> Result<Client> {
    // kube's own retries can outlast a Lease. Our callers retry with backoff.
    let mut config = config.clone();
    config.default_retry = false;
    config.read_timeout = Some(READ_TIMEOUT);
    config.reset_reader_on_write = true;
    Client::try_from(config).context("cannot make a client of the API server")
}

/// Converts an error of the API server into ours. Its code is the reason, such as `NotFound`.
pub(crate) fn explain(error: kube::Error) -> Error {
    match error {
        kube::Error::Api(status) => {
            let kind = match status.code {
                401 | 403 => ErrorKind::Denied,
                409 | 429 => ErrorKind::Busy,
                _ => ErrorKind::Transient,
            };
            Error::new(kind, status.message).with_code(status.reason)
        }
        other => {
            let cause = anyhow::Error::from(other);
            Error::transient(format!("the API server: {}", cause.root_cause()))
        }
    }
}
