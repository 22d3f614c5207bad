//! The provider on a fake Azure in this process, under the published role and on paused time.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "these are tests")]

mod addresses;
mod disk_classes;
mod disk_histories;
mod disk_machines;
mod disk_nodes;
mod disks;
mod exposure;
mod faults;
mod go_cases;
mod input;
mod isolation;
mod lag;
mod nodes;
mod places;
mod release;
mod roles;
mod rules;
mod scale;
mod search;
mod security;
mod setup;
mod several;
mod share_classes;
mod share_copies;
mod share_histories;
mod share_mounts;
mod share_placement;
mod share_rig;
mod share_search;
mod storage_accounts;

use cloud_api::{ConfigFile, Mode, Report, Result, Scope, Service, async_trait};
use cloud_controller_azure::{Azure, Transport};
use cloud_mocks::azure::{Kind, Manager, MockAzure, Role};
use cloud_mocks::cloud::Machine;
use cloud_mocks::wire::{Request, Response, Wire};
use serde_json::{Value, json};

type Rig = cloud_conformance::Rig<MockAzure>;

struct InProcess(Wire<Manager>);

#[async_trait]
impl Transport for InProcess {
    async fn send(&self, request: Request) -> Result<Response> {
        assert_eq!(request.uri().host(), Some("127.0.0.1"));
        let response = self.0.call(request).await;
        assert_eq!(self.0.tap().surprises(), [""; 0]);
        Ok(response)
    }
}

async fn rig() -> Rig {
    tokio::time::pause();
    let cloud = MockAzure::in_process();
    cloud.state().role = Some(Role::controller());
    cloud.state().operation_time = std::time::Duration::from_secs(1);
    cloud.state().retry_after = 1;
    let azure = Azure::default().with_transport(InProcess(cloud.wire()));
    Rig::new(cloud, azure).await
}

async fn rig_with(keys: Value) -> Rig {
    let mut rig = rig().await;
    rig.setup.config = Some(ConfigFile::new("azure.json", &rig.cloud.config_with(keys)));
    rig.restart().await;
    rig
}

const INTERNAL: (&str, &str) = ("azure-load-balancer-internal", "true");
const NO_FLOATING_IP: (&str, &str) = ("azure-disable-load-balancer-floating-ip", "true");
const LINK: (&str, &str) = ("azure-pls-create", "true");
const DENY: (&str, &str) = ("azure-deny-all-except-load-balancer-source-ranges", "true");

/// A Service with annotations, named without their prefix.
fn annotated(name: &str, ports: &[u16], annotations: &[(&str, &str)]) -> Service {
    let mut service = cloud_conformance::service(name, ports);
    let full = |(key, value): &(&str, &str)| {
        (format!("service.beta.kubernetes.io/{key}"), value.to_string())
    };
    service.annotations.extend(annotations.iter().map(full));
    service
}

fn plain(name: &str) -> Service {
    annotated(name, &[80], &[])
}

fn sources(rig: &Rig, service: &Service, port: u16) -> Vec<String> {
    rig.balancer(service).listeners[&port].sources.iter().cloned().collect()
}

/// The Nodes that traffic to port 80 reaches.
fn reached(rig: &Rig, service: &Service) -> Vec<String> {
    rig.balancer(service).listeners[&80].reachable.iter().cloned().collect()
}

fn restricted(name: &str, range: &str) -> Service {
    let mut service = plain(name);
    service.source_ranges = vec![range.into()];
    service
}

/// Launches machines and adds their Nodes.
fn add_nodes(rig: &Rig, kind: Kind, count: usize) -> Vec<Machine> {
    let machines: Vec<_> = (0..count).map(|_| rig.cloud.launch_as(kind)).collect();
    machines.iter().for_each(|machine| rig.join(machine));
    machines
}

/// Syncs the backends as the controller does: repeatedly, for as long as a report asks for it.
async fn follow_to_the_end(rig: &Rig) {
    for _ in 0..40 {
        let reports = rig.sync(&rig.uids(), Mode::Apply, Scope::Members).await;
        assert!(reports.values().all(|report| report.state.is_ok()), "{reports:?}");
        let Some(delay) = reports.values().filter_map(|it| it.members_due).min() else { return };
        tokio::time::sleep(delay).await;
    }
    panic!("the members never settle");
}

/// Applies a Service once, without the later passes that its report asks for.
async fn sync_once(rig: &Rig, service: &Service) -> Report {
    let uid = rig.put(service);
    rig.sync(std::slice::from_ref(&uid), Mode::Apply, Scope::Everything).await.remove(&uid).unwrap()
}

fn add(resource: &mut Value, list: &str, item: Value) {
    let items = resource["properties"][list].as_array().into_iter().flatten().cloned();
    resource["properties"][list] = items.chain([item]).collect();
}

/// A public IP that the user made.
fn users_ip(rig: &Rig, name: &str) -> Value {
    rig.cloud.public_ip(name, json!({}))
}

mod guarantees {
    cloud_conformance::suite!(crate::rig);
}

mod guarantees_with_address_pools {
    async fn rig() -> crate::Rig {
        crate::rig_with(crate::json!({ "loadBalancerBackendPoolConfigurationType": "nodeIP" }))
            .await
    }

    cloud_conformance::suite!(rig);
}
