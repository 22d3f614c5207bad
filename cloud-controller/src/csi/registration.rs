//! Registers the node plugin with the kubelet, as the node-driver-registrar sidecar would.
//!
//! The kubelet sends the socket's path as `:authority`, which our HTTP/2 library rejects. So the
//! headers of each request are replaced without being parsed. That loses the method name, but the
//! body tells the two calls apart, and the kubelet ignores unexpected fields in a reply.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use futures::StreamExt;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response};

use self::proto::registration_server::{Registration, RegistrationServer};
use super::calls::Answer;

#[allow(clippy::all, reason = "generated")]
mod proto {
    tonic::include_proto!("registration");
}

const PREFACE_LENGTH: usize = 24;
const HEADERS: u8 = 0x1;
const CONTINUATION: u8 = 0x9;
const END_STREAM: u8 = 0x1;
const END_HEADERS: u8 = 0x4;
const FIXED_HEADERS: [(&str, &str); 5] = [
    (":method", "POST"),
    (":scheme", "http"),
    (":authority", "localhost"),
    (":path", "/registration.Registration/Call"),
    ("content-type", "application/grpc"),
];

struct Service {
    plugin: proto::Plugin,
    refusals: mpsc::UnboundedSender<String>,
}

#[tonic::async_trait]
impl Registration for Service {
    async fn call(&self, request: Request<proto::Status>) -> Answer<proto::Plugin> {
        let status = request.into_inner();
        if status.plugin_registered {
            tracing::info!("the kubelet has registered {}", self.plugin.name);
        } else if !status.error.is_empty() {
            drop(self.refusals.send(status.error));
        }
        Ok(Response::new(self.plugin.clone()))
    }
}

/// The kubelet forgets the driver when its socket is removed.
struct Socket(PathBuf);

impl Drop for Socket {
    fn drop(&mut self) {
        drop(std::fs::remove_file(&self.0));
    }
}

/// Serves until the kubelet refuses the driver. `endpoint` is the CSI socket's path on the host.
pub(super) async fn serve(folder: &Path, name: &str, endpoint: &str) -> Result<()> {
    let path = folder.join(format!("{name}-reg.sock"));
    let listener =
        super::listen(&path).with_context(|| format!("cannot listen on {}", path.display()))?;
    let _socket = Socket(path);
    let plugin = proto::Plugin {
        r#type: "CSIPlugin".into(),
        name: name.into(),
        endpoint: endpoint.into(),
        supported_versions: vec!["1.0.0".into()],
    };
    let (refusals, mut refused) = mpsc::unbounded_channel();
    let server = tonic::transport::Server::builder()
        .add_service(RegistrationServer::new(Service { plugin, refusals }))
        .serve_with_incoming(UnixListenerStream::new(listener).map(|stream| stream.map(relay)));
    tokio::select! {
        ended = server => ended.context("the registration server failed"),
        Some(why) = refused.recv() => Err(anyhow!("the kubelet refused to register {name}: {why}")),
    }
}

/// The connection, with the headers of its requests replaced.
fn relay(mut stream: UnixStream) -> DuplexStream {
    let (ours, theirs) = tokio::io::duplex(1 << 14);
    tokio::spawn(async move {
        let (from_kubelet, mut to_kubelet) = stream.split();
        let (mut from_server, to_server) = tokio::io::split(ours);
        tokio::select! {
            _ = replace_headers(from_kubelet, to_server) => {}
            _ = tokio::io::copy(&mut from_server, &mut to_kubelet) => {}
        }
    });
    theirs
}

async fn replace_headers(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    // In HPACK, a literal field is a zero byte and then two length-prefixed strings.
    let mut block = Vec::new();
    for (name, value) in FIXED_HEADERS {
        block.push(0);
        for text in [name, value] {
            block.push(text.len() as u8);
            block.extend(text.as_bytes());
        }
    }
    let mut preface = [0; PREFACE_LENGTH];
    from.read_exact(&mut preface).await?;
    to.write_all(&preface).await?;
    loop {
        let mut head = [0; 9];
        from.read_exact(&mut head).await?;
        let [high, middle, low, kind, flags, stream @ ..] = head;
        let mut payload = (&mut from).take(u32::from_be_bytes([0, high, middle, low]).into());
        if kind != HEADERS && kind != CONTINUATION {
            to.write_all(&head).await?;
            tokio::io::copy(&mut payload, &mut to).await?;
            continue;
        }
        tokio::io::copy(&mut payload, &mut tokio::io::sink()).await?;
        if kind == HEADERS {
            let head = [0, 0, block.len() as u8, HEADERS, (flags & END_STREAM) | END_HEADERS];
            to.write_all(&[&head[..], &stream, &block].concat()).await?;
        }
    }
}
