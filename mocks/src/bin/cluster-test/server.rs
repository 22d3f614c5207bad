//! The HTTP server in the workload's Pods. On SIGTERM it stops listening, finishes the requests
//! that it has, and exits.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;

use crate::client;

pub const PORT: u16 = 8080;
/// A request takes this long, so that some are always in flight.
const WORK: Duration = Duration::from_millis(100);
const DATA: &str = "/data/note";

#[tokio::main(flavor = "current_thread")]
pub async fn main() {
    let mut terminate = signal(SignalKind::terminate()).unwrap();
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, PORT)).await.unwrap();
    let mut requests = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => {
                let (stream, peer) = accepted.unwrap();
                requests.spawn(serve(stream, peer));
            }
            Some(_) = requests.join_next() => {}
            _ = terminate.recv() => break,
        }
    }
    drop(listener);
    let _ = tokio::time::timeout(client::TIMEOUT, requests.join_all()).await;
}

async fn serve(stream: TcpStream, peer: SocketAddr) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        if stream.read_line(&mut head).await? == 0 {
            return Ok(());
        }
    }
    let answer = match answer(head.split(' ').nth(1).unwrap_or_default(), peer).await {
        Some(Ok(body)) => format!("HTTP/1.0 200 OK\r\n\r\n{body}"),
        Some(Err(why)) => format!("HTTP/1.0 500 Internal Server Error\r\n\r\n{why}"),
        None => "HTTP/1.0 404 Not Found\r\n\r\n".into(),
    };
    stream.write_all(answer.as_bytes()).await
}

/// Like many applications, it has nothing at `/`.
async fn answer(path: &str, peer: SocketAddr) -> Option<Result<String, String>> {
    let (route, argument) = path.split_once('?').unwrap_or((path, ""));
    Some(match route {
        "/hello" => {
            tokio::time::sleep(WORK).await;
            let node = std::env::var("NODE").unwrap();
            Ok(json!({"node": node, "client": peer.ip()}).to_string())
        }
        "/call" => client::get(Ipv4Addr::UNSPECIFIED, argument.parse().ok()?, "/hello").await,
        "/write" => {
            std::fs::write(DATA, argument).map(|()| String::new()).map_err(|e| e.to_string())
        }
        "/read" => std::fs::read_to_string(DATA).map_err(|error| error.to_string()),
        _ => return None,
    })
}
