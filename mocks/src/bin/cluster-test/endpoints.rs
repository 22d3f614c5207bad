//! The fake cloud's API and metadata service, at addresses that Nodes and Pods can reach.

use std::net::SocketAddr;
use std::sync::Arc;

use cloud_mocks::cloud::Machine;
use cloud_mocks::cluster::TestCluster;
use cloud_mocks::forwarding::MockNetwork;
use parking_lot::Mutex;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{self, AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::vpc::GATEWAY;

const API_PORT: u16 = 8443;
const METADATA_PORT: u16 = 8080;

/// The URL of the cloud's API. The cluster's CA signs its certificate, since every Pod has that CA.
pub fn api_url() -> String {
    format!("https://{GATEWAY}:{API_PORT}")
}

/// The environment of every container. Credentials come from the metadata service or the config.
pub fn env() -> [(&'static str, String); 4] {
    let metadata = format!("http://{GATEWAY}:{METADATA_PORT}");
    [
        ("AWS_ENDPOINT_URL", api_url()),
        ("AWS_EC2_METADATA_SERVICE_ENDPOINT", metadata.clone()),
        ("AZURE_INSTANCE_METADATA_ENDPOINT", metadata),
        ("SSL_CERT_FILE", "/var/run/secrets/kubernetes.io/serviceaccount/ca.crt".into()),
    ]
}

/// Relays the API and the metadata service to the fake's loopback port, while the VPC lasts.
pub async fn serve(
    cloud: Arc<dyn MockNetwork>,
    cluster: &TestCluster,
    machines: Arc<Mutex<Vec<Machine>>>,
) {
    let mut urls = cloud.env().into_iter().map(|(_, value)| value);
    let fake = urls.find_map(|url| url.strip_prefix("http://")?.parse().ok()).unwrap();
    let bind = async |port| TcpListener::bind((GATEWAY, port)).await.unwrap();
    tokio::spawn(serve_api(bind(API_PORT).await, fake, cluster.issue("cloud", "servers")));
    tokio::spawn(serve_metadata(bind(METADATA_PORT).await, fake, cloud, machines));
}

async fn serve_api(listener: TcpListener, fake: SocketAddr, (certificate, key): (String, String)) {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let chain = vec![CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap()];
    let config = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(chain, PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap())
        .unwrap();
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
    loop {
        let (socket, _) = listener.accept().await.unwrap();
        let acceptor = acceptor.clone();
        tokio::spawn(async move {
            socket.set_nodelay(true)?;
            let mut client = acceptor.accept(socket).await?;
            let mut server = TcpStream::connect(fake).await?;
            server.set_nodelay(true)?;
            io::copy_bidirectional(&mut client, &mut server).await
        });
    }
}

/// The fake describes one machine at a time, so requests are serialised, and each is answered for
/// the machine that sent it.
async fn serve_metadata(
    listener: TcpListener,
    fake: SocketAddr,
    cloud: Arc<dyn MockNetwork>,
    machines: Arc<Mutex<Vec<Machine>>>,
) {
    let turn = Arc::new(tokio::sync::Mutex::new(()));
    loop {
        let (socket, peer) = listener.accept().await.unwrap();
        let sender = machines.lock().iter().find(|m| m.ip == peer.ip().to_string()).cloned();
        let Some(machine) = sender else { continue };
        let (cloud, turn) = (cloud.clone(), turn.clone());
        tokio::spawn(async move {
            let mut client = BufReader::new(socket);
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") {
                if client.read_line(&mut head).await? == 0 {
                    return Ok(0);
                }
            }
            let _turn = turn.lock().await;
            cloud.run_on(&machine);
            let mut server = TcpStream::connect(fake).await?;
            server
                .write_all(head.replacen("\r\n", "\r\nconnection: close\r\n", 1).as_bytes())
                .await?;
            io::copy(&mut server, &mut client).await
        });
    }
}
