//! The real binary when connections go silent, pile up or cannot be verified.

use std::sync::Arc;

use cloud_mocks::cloud::MockCloud;
use cloud_mocks::process::{Process, free_port};
use cloud_mocks::world::World;
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;

use crate::serving::trusting_anyone;

on_both_clouds!(a_missing_ssl_cert_file_is_no_obstacle);

/// Forwards connections to `backend`, and returns its own URL. When `silence` is notified, the open
/// connections stay open but carry no more data.
async fn proxy(backend: String, silence: Arc<Notify>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        loop {
            let (mut client, _) = listener.accept().await.unwrap();
            let mut server = TcpStream::connect(&backend).await.unwrap();
            let silence = silence.clone();
            tokio::spawn(async move {
                tokio::select! {
                    _ = tokio::io::copy_bidirectional(&mut client, &mut server) => {}
                    () = silence.notified() => std::future::pending().await,
                }
            });
        }
    });
    url
}

#[tokio::test]
async fn connections_to_the_api_server_that_go_silent_are_replaced() {
    let (world, silence) = (crate::on_aws().await, Arc::new(Notify::new()));
    let url = proxy(world.cluster.url().replace("https://", ""), silence.clone()).await;
    let _controller = world.start(&[&format!("--master={url}")]);
    world.add_node().await;
    world.expose("before", json!({})).await;

    silence.notify_waiters();

    let after = world.expose("after", json!({})).await;
    assert!(world.cloud.balancer(&after.uid).is_some());
}

#[tokio::test]
async fn idle_clients_cannot_use_up_the_file_descriptors() {
    let (world, port) = (crate::on_aws().await, free_port());
    let controller = world.start(&[&format!("--secure-port={port}")]);
    controller.logged("every Service has been synced once").await;
    let limit = Rlimit { current: Some(200), maximum: Some(200) };
    prlimit(Pid::from_raw(controller.id().cast_signed()), Resource::Nofile, limit).unwrap();

    // Each client keeps its connection open.
    let mut clients = Vec::new();
    for _ in 0..250 {
        let client = trusting_anyone().timeout(std::time::Duration::from_secs(30)).build().unwrap();
        let answer = client.get(format!("https://127.0.0.1:{port}/healthz")).send().await.unwrap();
        assert_eq!((answer.version(), answer.status().as_u16()), (http::Version::HTTP_2, 200));
        clients.push(client);
    }

    world.add_node().await;
}

async fn a_missing_ssl_cert_file_is_no_obstacle(world: World<impl MockCloud>) {
    let mut command = world.command();
    // The fake's CA is then found in the certificate directory, as the system's CAs are.
    if let Some((_, file)) = world.cloud.env().iter().find(|(name, _)| name == "SSL_CERT_FILE") {
        command.env("SSL_CERT_DIR", std::path::Path::new(file).parent().unwrap());
    }
    let _controller = Process::spawn(command.env("SSL_CERT_FILE", "/no/such/bundle.pem"));

    let machine = world.add_node().await;

    assert_eq!(world.node(&machine).await.unwrap()["spec"]["providerID"], machine.provider_id);
}
