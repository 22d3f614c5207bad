//! The real binary, between a real API server and a fake cloud.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "these are tests")]

/// Makes two tests, one for each cloud, of each `async fn(World<impl MockCloud>)`.
macro_rules! on_both_clouds {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[tokio::test]
            async fn aws() {
                super::$name(crate::on_aws().await).await;
            }

            #[tokio::test]
            async fn azure() {
                super::$name(crate::on_azure().await).await;
            }
        }
    )+};
}

mod accounts;
mod aws;
mod azure;
mod connections;
mod csi;
mod drift;
mod election;
mod faults;
mod monitoring;
mod nodes;
mod pod_network;
mod services;
mod serving;
mod start_up;
mod third_cloud;
mod tools;
mod traffic;

use cloud_mocks::aws::MockAws;
use cloud_mocks::azure::MockAzure;
use cloud_mocks::world::World;

const BINARY: &str = env!("CARGO_BIN_EXE_cloud-controller");

async fn on_aws() -> World<MockAws> {
    World::new(BINARY, MockAws::start().await).await
}

async fn on_azure() -> World<MockAzure> {
    World::new(BINARY, MockAzure::start().await).await
}

/// Sends a query to the fake AWS, as an administrator would with the CLI.
async fn by_hand(cloud: &MockAws, query: String) {
    let signature = "AWS4-HMAC-SHA256 Credential=made-up/20260101/us-east-1/any/aws4_request";
    let request = http::Request::builder().header("authorization", signature);
    let answer = cloud.wire().call(request.body(query.into()).unwrap()).await;
    assert_eq!(answer.status(), 200, "{answer:?}");
}
