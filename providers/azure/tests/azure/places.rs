//! Other Azure clouds, other tenants, edge zones, and metrics.

use std::sync::Arc;

use cloud_api::{ConfigFile, Metric, Metrics, ProviderFactory, Result, async_trait};
use cloud_controller_azure::{Azure, Transport};
use cloud_mocks::azure::{SUBSCRIPTION, resource_id};
use cloud_mocks::cloud::MockCloud;
use cloud_mocks::tap::{Fault, Refusal};
use cloud_mocks::wire::{Request, Response};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{plain, rig, rig_with};

/// Answers for any host without a socket. A token is its tenant's ID, and no resource exists.
#[derive(Clone, Default)]
pub struct Stub(Arc<Mutex<Vec<Request>>>);

#[async_trait]
impl Transport for Stub {
    async fn send(&self, request: Request) -> Result<Response> {
        let path = request.uri().path();
        let (status, body) = match path.strip_suffix("/oauth2/v2.0/token") {
            Some(tenant) => (
                200,
                json!({ "token_type": "Bearer", "access_token": tenant[1..], "expires_in": 3600 }),
            ),
            None => (404, json!({ "error": { "code": "ResourceNotFound" } })),
        };
        self.0.lock().push(request);
        Ok(http::Response::builder().status(status).body(body.to_string().into_bytes()).unwrap())
    }
}

/// The requests that are made for a new Service.
async fn requests(rig: &mut crate::Rig, mut keys: Value) -> Vec<Request> {
    let stub = Stub::default();
    (keys["resourceManagerEndpoint"], keys["securityGroupName"]) = (Value::Null, Value::Null);
    rig.setup.config = Some(ConfigFile::new("azure.json", &rig.cloud.config_with(keys)));
    rig.provider = Azure::default().with_transport(stub.clone()).connect(&rig.setup).await.unwrap();
    rig.try_apply(&crate::annotated(
        "web",
        &[80],
        &[("azure-disable-load-balancer-nsg-rule", "true")],
    ))
    .await;
    let node = [Arc::new(cloud_api::Node::new("node"))];
    rig.provider.instances().unwrap().look_up(&node, cloud_api::Purpose::Liveness).await;
    std::mem::take(&mut stub.0.lock())
}

#[tokio::test]
async fn each_sovereign_cloud_is_reached_at_its_own_hosts() {
    let mut rig = rig().await;
    for (cloud, login, manager) in [
        ("AzurePublicCloud", "login.microsoftonline.com", "management.azure.com"),
        ("AzureChinaCloud", "login.chinacloudapi.cn", "management.chinacloudapi.cn"),
        ("AzureUSGovernmentCloud", "login.microsoftonline.us", "management.usgovcloudapi.net"),
    ] {
        let requests = requests(&mut rig, json!({ "cloud": cloud })).await;

        let (first, rest) = requests.split_first().unwrap();
        assert_eq!(first.uri().host(), Some(login));
        assert!(String::from_utf8_lossy(first.body()).contains(&format!("{manager}%2F.default")));
        assert!(!rest.is_empty() && rest.iter().all(|r| r.uri().host() == Some(manager)));
    }
}

#[tokio::test]
async fn a_network_in_another_tenant_is_written_with_both_tokens() {
    let keys = json!({ "tenantId": "home", "networkResourceTenantID": "away", "networkResourceSubscriptionID": "network" });

    let requests = requests(&mut rig().await, keys).await;

    let of = |subscription: &str| {
        let start = format!("/subscriptions/{subscription}/");
        Vec::from_iter(requests.iter().filter(|request| request.uri().path().starts_with(&start)))
    };
    for (subscription, token) in [(SUBSCRIPTION, "Bearer home"), ("network", "Bearer away")] {
        let all = of(subscription);
        assert!(!all.is_empty() && all.iter().all(|r| r.headers()["authorization"] == token));
    }
    let write = of("network").into_iter().find(|request| request.method() == "PUT").unwrap();
    assert_eq!(write.headers()["x-ms-authorization-auxiliary"], "Bearer home");
}

#[tokio::test]
async fn resources_in_an_edge_zone_name_it_and_have_no_availability_zones() {
    let zone = json!({ "extendedLocationName": "losangeles", "extendedLocationType": "EdgeZone" });
    let (mut rig, web) = (rig_with(zone).await, plain("web"));

    rig.apply(&web).await;

    let ip = format!("publicIPAddresses/prod-{}", web.uid.cloud_name());
    for resource in [&ip, "loadBalancers/prod"].map(|name| rig.cloud.get(name)) {
        assert_eq!(
            resource["extendedLocation"],
            json!({ "name": "losangeles", "type": "EdgeZone" })
        );
        assert!(resource["zones"].is_null());
    }
    rig.assert_settled().await;
}

#[tokio::test]
async fn a_public_ip_is_taken_from_its_prefix_and_given_back() {
    let (mut rig, prefix) = (rig().await, resource_id("Microsoft.Network/publicIPPrefixes/range"));
    rig.cloud.put(&prefix, json!({}));
    let web = crate::annotated("web", &[80], &[("azure-pip-prefix-id", &prefix)]);

    rig.apply(&web).await;

    let frontends = &rig.cloud.get("loadBalancers/prod")["properties"]["frontendIPConfigurations"];
    let ip = rig.cloud.get(frontends[0]["properties"]["publicIPAddress"]["id"].as_str().unwrap());
    assert_eq!(ip["properties"]["publicIPPrefix"]["id"], prefix);
    rig.assert_settled().await;
    rig.delete(&web).await;
    assert_eq!(rig.cloud.leftovers(), [""; 0]);
}

#[derive(Default)]
struct Recorder(Mutex<Vec<String>>);

impl Metrics for Recorder {
    fn record(&self, metric: &Metric, labels: &[&str], _: f64) {
        assert_eq!(labels.len(), metric.labels.len());
        self.0.lock().push(format!("{} {}", metric.name, labels[..2].join(" ")));
    }
}

#[tokio::test]
async fn each_call_is_timed_and_only_real_failures_are_counted() {
    let (mut rig, recorder) = (rig().await, Arc::new(Recorder::default()));
    rig.setup.metrics = recorder.clone();
    rig.restart().await;
    rig.cloud.tap().fail("PUT loadBalancers", 1, Fault::Refuse(Refusal::Throttled));

    rig.apply(&plain("web")).await;

    let mut recorded = recorder.0.lock().clone();
    let timed = recorded.extract_if(.., |line| line.contains("duration_seconds")).count();
    assert_eq!(timed, rig.cloud.tap().calls().iter().filter(|call| call.api == "arm").count());
    let line = |name| format!("cloudprovider_azure_api_request_{name} loadbalancers_put prod-rg");
    assert_eq!(recorded, ["throttled_count", "errors"].map(line));
}
