//! The provider on the fake of AWS, without a socket and under paused time.

#![allow(clippy::unwrap_used, reason = "a broken set-up must fail the test at once")]

mod access;
mod annotations;
mod cluster_tags;
mod ebs;
mod ebs_classes;
mod ebs_histories;
mod ebs_lag;
mod ebs_swap;
mod exposure;
mod external;
mod groups;
mod hand_over;
mod input;
mod ip_targets;
mod lag;
mod listeners;
mod load_balancers;
mod machines;
mod order;
mod probes;
mod recipes;
mod refusals;
mod release;
mod scale;
mod scene;
mod search;

use aws_config::SdkConfig;
use aws_credential_types::Credentials;
use aws_credential_types::provider::SharedCredentialsProvider;
use aws_smithy_runtime_api::client::http::{
    HttpConnector, HttpConnectorFuture, SharedHttpConnector, http_client_fn,
};
use aws_smithy_runtime_api::client::orchestrator::HttpRequest;
use aws_smithy_types::body::SdkBody;
use cloud_conformance::Rig;
use cloud_controller_aws::Aws;
use cloud_mocks::aws::{FakeAws, MockAws};
use cloud_mocks::wire::Wire;

cloud_conformance::suite!(rig);

#[derive(Clone)]
struct InProcess(Wire<FakeAws>);

impl std::fmt::Debug for InProcess {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("InProcess")
    }
}

impl HttpConnector for InProcess {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let request = request.try_into_http1x().unwrap().map(|body| body.bytes().unwrap().to_vec());
        let wire = self.0.clone();
        HttpConnectorFuture::new(async move {
            Ok(wire.call(request).await.map(SdkBody::from).try_into().unwrap())
        })
    }
}

/// The provider under our own IAM policy.
async fn rig() -> Rig<MockAws> {
    let cloud = MockAws::start().await;
    cloud.enforce_policy(include_str!("../../../../deploy/aws/iam-policy.json"));
    tokio::time::pause();
    let connector = SharedHttpConnector::new(InProcess(cloud.wire()));
    let keys = Credentials::new("made-up-key", "made-up-secret", None, None, "test");
    let sdk = SdkConfig::builder()
        .credentials_provider(SharedCredentialsProvider::new(keys))
        .http_client(http_client_fn(move |_, _| connector.clone()));
    Rig::new(cloud, Aws::default().with_sdk_config(sdk.build())).await
}
