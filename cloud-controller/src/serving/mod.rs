//! The HTTPS port: health checks for anyone, metrics for those whom the API server allows, and the
//! webhook for readiness gates.

mod authorities;
mod authorizer;
pub(crate) mod connections;
mod tls;
mod webhook;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use cloud_api::Metrics;
use http::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use rustls::pki_types::CertificateDer;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use self::authorities::Authorities;
use self::authorizer::Authorizer;
use crate::cli::{ServingFlags, given};
use crate::health::Health;
use crate::kubernetes::Connector;
use crate::metrics::{self, Registry};
use crate::queue;

/// How often certificates and CAs are reloaded, since they rotate.
const RELOAD_PERIOD: Duration = Duration::from_secs(60);
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);

/// The open port, if there is one. It closes when dropped.
pub(crate) struct Port {
    _server: Option<AbortOnDropHandle<()>>,
}

struct Server {
    flags: ServingFlags,
    identity: tls::Identity,
    reviews: kube::Client,
    /// For the webhook.
    client: kube::Client,
    authorizer: Authorizer,
    metrics: Arc<Registry>,
    health: Health,
}

/// The TLS configuration and the client CAs for a connection.
type Trust = (TlsAcceptor, Arc<Authorities>);

pub(crate) async fn start(
    flags: &ServingFlags,
    connector: &Connector,
    metrics: Arc<Registry>,
    health: Health,
) -> Result<Port> {
    if flags.secure_port == 0 {
        return Ok(Port { _server: None });
    }
    let reviews = connector.for_reviews(given(&flags.authentication_kubeconfig)).await?.client();
    let access = connector.for_reviews(given(&flags.authorization_kubeconfig)).await?.client();
    let authorizer = Authorizer::new(flags, reviews.clone(), access);
    let identity = tls::Identity::new(flags)?;
    let client = connector.client();
    let server = Arc::new(Server {
        flags: flags.clone(),
        identity,
        reviews,
        client,
        authorizer,
        metrics,
        health,
    });
    let trust = server.trust().await?;
    let address = SocketAddr::new(flags.bind_address, flags.secure_port);
    let listener = connections::listen(address, flags.permit_port_sharing)
        .with_context(|| format!("cannot listen on {address}"))?;
    tracing::info!("serving HTTPS on {address}");
    Ok(Port { _server: Some(AbortOnDropHandle::new(tokio::spawn(server.accept(listener, trust)))) })
}

impl Server {
    async fn trust(&self) -> Result<Trust> {
        let authorities = Authorities::load(&self.flags, &self.reviews).await?;
        let config = tls::config(&self.flags, &self.identity, authorities.handshake())?;
        Ok((TlsAcceptor::from(Arc::new(config)), Arc::new(authorities)))
    }

    async fn accept(self: Arc<Self>, listener: TcpListener, trust: Trust) {
        let trust = parking_lot::Mutex::new(trust);
        let reload = async {
            loop {
                tokio::time::sleep(RELOAD_PERIOD).await;
                match self.trust().await {
                    Ok(new) => *trust.lock() = new,
                    Err(error) => tracing::debug!("keeping the old certificates: {error:#}"),
                }
            }
        };
        let serve = |stream| self.clone().serve(stream, trust.lock().clone());
        tokio::join!(reload, connections::accept(listener, serve));
    }

    async fn serve(self: Arc<Self>, stream: TcpStream, (acceptor, authorities): Trust) {
        let Ok(Ok(stream)) = timeout(HANDSHAKE_DEADLINE, acceptor.accept(stream)).await else {
            return;
        };
        let chain: Arc<[_]> = stream.get_ref().1.peer_certificates().unwrap_or_default().into();
        let mut builder = auto::Builder::new(TokioExecutor::new());
        builder.http1().timer(TokioTimer::new());
        let streams = self.flags.http2_max_streams_per_connection;
        builder.http2().max_concurrent_streams(if streams == 0 { 100 } else { streams });
        if self.flags.disable_http2_serving {
            builder = builder.http1_only();
        }
        let service = hyper::service::service_fn(move |request: Request<_>| {
            let server = self.clone();
            let authorities = authorities.clone();
            let chain = chain.clone();
            async move {
                // By default the API server sends a webhook no credentials.
                if server.flags.inject_readiness_gates && request.uri().path() == webhook::PATH {
                    return Ok(webhook::answer(server.client.clone(), request.into_body()).await);
                }
                Ok::<_, Infallible>(server.answer(&request.map(drop), &authorities, &chain).await)
            }
        });
        if let Err(error) = builder.serve_connection(TokioIo::new(stream), service).await {
            tracing::trace!("a connection to the HTTPS port ended: {error}");
        }
    }

    async fn answer(
        &self,
        request: &Request<()>,
        authorities: &Authorities,
        chain: &[CertificateDer<'static>],
    ) -> Response<String> {
        let outcome = |result: Result<String, String>| match result {
            Ok(body) => (StatusCode::OK, body),
            Err(body) => (StatusCode::INTERNAL_SERVER_ERROR, body),
        };
        let (status, body) = match self.authorizer.admit(request, authorities, chain).await {
            Err(refusal) => refusal,
            Ok(()) if ![Method::GET, Method::HEAD].contains(request.method()) => {
                (StatusCode::METHOD_NOT_ALLOWED, "only GET is served".into())
            }
            Ok(()) => match request.uri().path() {
                "/healthz" | "/livez" => outcome(self.health.liveness().map(|()| "ok".into())),
                "/readyz" => outcome(self.health.readiness().map(|()| "ok".into())),
                "/metrics" => outcome(self.render_metrics().map_err(|error| error.to_string())),
                _ => (StatusCode::NOT_FOUND, "see /healthz, /readyz, /livez and /metrics".into()),
            },
        };
        connections::text(status, body)
    }

    fn render_metrics(&self) -> prometheus::Result<String> {
        for name in queue::NAMES {
            let ages = self.health.ages(name);
            let sum = ages.iter().sum::<Duration>();
            let longest = ages.iter().max().copied();
            self.metrics.record(&metrics::QUEUE_UNFINISHED, &[name], sum.as_secs_f64());
            self.metrics.record(
                &metrics::QUEUE_LONGEST,
                &[name],
                longest.unwrap_or_default().as_secs_f64(),
            );
        }
        self.metrics.render()
    }
}
