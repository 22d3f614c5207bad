//! The driver's HTTP port, with its liveness and its metrics. As in Go, anyone may read them.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Context, Result};
use http::{Request, StatusCode};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;

use crate::metrics::Registry;
use crate::serving::connections;

/// `address` is `HOST:PORT`, or `:PORT` for every address.
pub(super) async fn open(address: &str) -> Result<TcpListener> {
    let full = if address.starts_with(':') { format!("0.0.0.0{address}") } else { address.into() };
    let open = async {
        let mut found: Vec<_> = tokio::net::lookup_host(full).await?.collect();
        // `localhost` has an address of each family, and probes use IPv4.
        found.sort();
        anyhow::Ok(connections::listen(*found.first().context("it has no address")?, false)?)
    };
    open.await.with_context(|| format!("cannot listen on {address}"))
}

pub(super) async fn serve(listener: TcpListener, metrics: Arc<Registry>) {
    let answer = move |request: Request<_>| {
        let (status, body) = match request.uri().path() {
            "/healthz" => (StatusCode::OK, "ok".into()),
            "/metrics" => match metrics.render() {
                Ok(text) => (StatusCode::OK, text),
                Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
            },
            _ => (StatusCode::NOT_FOUND, "see /healthz and /metrics".into()),
        };
        std::future::ready(Ok::<_, Infallible>(connections::text(status, body)))
    };
    connections::accept(listener, |stream| {
        let service = hyper::service::service_fn(answer.clone());
        http1::Builder::new()
            .timer(TokioTimer::new())
            .serve_connection(TokioIo::new(stream), service)
    })
    .await;
}
