//! What the HTTPS port and a CSI driver's HTTP port share.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::{HeaderValue, Response, StatusCode};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

/// Connections are closed at this age, so that idle ones cannot pile up.
const CONNECTION_LIFE: Duration = Duration::from_secs(10 * 60);
/// Beyond this the oldest connection is closed, so that idle clients cannot use up the file
/// descriptors that probes and the controllers need.
const MAX_CONNECTIONS: usize = 128;

pub(crate) fn listen(address: SocketAddr, share: bool) -> std::io::Result<TcpListener> {
    let bind = |address: SocketAddr| {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.set_reuseport(share)?;
        socket.bind(address)?;
        socket.listen(128)
    };
    // As in Go, 0.0.0.0 means both families where the host has both: probes may come over IPv6.
    let both = SocketAddr::new(std::net::Ipv6Addr::UNSPECIFIED.into(), address.port());
    if address.ip().is_unspecified() {
        bind(both).or_else(|_| bind(address))
    } else {
        bind(address)
    }
}

/// Serves each connection in a task of its own, for as long as this runs.
pub(crate) async fn accept<F>(listener: TcpListener, serve: impl Fn(TcpStream) -> F)
where
    F: Future<Output: Send + 'static> + Send + 'static,
{
    let mut connections = VecDeque::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of file descriptors, most likely.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        connections.retain(|open: &AbortOnDropHandle<_>| !open.is_finished());
        if connections.len() >= MAX_CONNECTIONS {
            connections.pop_front();
        }
        let task = tokio::spawn(timeout(CONNECTION_LIFE, serve(stream)));
        connections.push_back(AbortOnDropHandle::new(task));
    }
}

/// A response with the content type that Prometheus expects.
pub(crate) fn text(status: StatusCode, body: String) -> Response<String> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    let text = HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");
    response.headers_mut().insert(CONTENT_TYPE, text);
    response
}
