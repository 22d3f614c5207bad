//! HTTP clients at chosen addresses. Each request has a connection of its own, and no retry.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use ipnet::Ipv4Net;
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpSocket;

use crate::rig::text;
use crate::shell::exec;

pub const TIMEOUT: Duration = Duration::from_secs(5);
/// The range that Services with source ranges admit.
pub const OFFICE_RANGE: &str = "203.0.113.0/24";
pub const OFFICE: Ipv4Addr = office(10);
/// A client on the internet, outside that range.
pub const STRANGER: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 10);

pub const fn office(host: u8) -> Ipv4Addr {
    Ipv4Addr::new(203, 0, 113, host)
}

/// A client in the cloud's own network.
pub fn neighbour(network: Ipv4Net) -> Ipv4Addr {
    Ipv4Addr::from_bits(network.network().to_bits() + 200)
}

/// Gives the VPC the clients' addresses.
pub fn add_addresses(network: Ipv4Net) {
    for addresses in [OFFICE_RANGE.into(), STRANGER.to_string(), neighbour(network).to_string()] {
        exec(&format!("ip address add {addresses} dev lo"));
    }
}

/// The body of a successful answer.
pub async fn get(from: Ipv4Addr, to: SocketAddrV4, path: &str) -> Result<String, String> {
    let exchange = async {
        let socket = TcpSocket::new_v4()?;
        socket.bind((from, 0).into())?;
        let mut stream = socket.connect(to.into()).await?;
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
        let mut answer = String::new();
        stream.read_to_string(&mut answer).await.map(|_| answer)
    };
    let answer = tokio::time::timeout(TIMEOUT, exchange).await.map_err(|_| "timed out")?;
    let answer = answer.map_err(|error| error.kind().to_string())?;
    match answer.split_once("\r\n\r\n") {
        Some(("HTTP/1.0 200 OK", body)) => Ok(body.into()),
        _ => Err(format!("answered {answer:?}")),
    }
}

/// A Pod's response to `/hello`.
#[derive(Debug)]
pub struct Hello {
    /// The Node of the Pod.
    pub node: String,
    /// The source address that the Pod saw.
    pub client: Ipv4Addr,
}

impl Hello {
    pub fn parse(body: &str) -> Result<Self, String> {
        let hello: Value = serde_json::from_str(body).map_err(|_| format!("answered {body:?}"))?;
        Ok(Self {
            node: text(&hello["node"]).into(),
            client: text(&hello["client"]).parse().unwrap(),
        })
    }
}

pub async fn hello(from: Ipv4Addr, to: SocketAddrV4) -> Result<Hello, String> {
    Hello::parse(&get(from, to, "/hello").await?)
}

/// Sends `count` requests at once.
pub async fn burst(from: Ipv4Addr, to: SocketAddrV4, count: usize) -> Vec<Result<Hello, String>> {
    futures::future::join_all((0..count).map(|_| hello(from, to))).await
}
