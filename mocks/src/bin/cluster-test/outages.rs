//! Breaks working Services, one cause at a time. Each time requests must fail, a condition must be
//! False, and `doctor service` must stop at the step of that cause.

use std::net::SocketAddrV4;
use std::process::Command;

use cloud_mocks::cloud::CLUSTER;
use cloud_mocks::cluster::User;
use cloud_mocks::inspect::{Inspect, Tampering};
use cloud_mocks::process::run;
use cloud_mocks::tap::{Fault, Refusal};
use serde_json::{Value, json};

use crate::chart::CLOCK_FLAGS;
use crate::client::{STRANGER, burst};
use crate::rig::{Fake, HARSHNESS, Rig, condition, items, text};
use crate::shell::{require, say, wait, write};
use crate::workload::{self, AWS, AZURE, Kind, Service, annotate};
use crate::{endpoints, image, server};

const READY: &str = "cloud-controller/LoadBalancerReady";
const HEALTHY: &str = "cloud-controller/BackendsHealthy";
const NEW_PORT: u16 = 81;
/// Matches what comes from the VPC for a node port, or for kube-proxy's health check.
const NODE_FIREWALL: &str =
    "PREROUTING -t raw -i eth0 -p tcp --syn -m multiport --dports 10256,30000:32767 -j DROP";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Outage {
    /// On Azure, where Services share a load balancer, the Service's frontend.
    BalancerDeleted,
    FirewallClosed,
    ListenerDeleted,
    /// An HTTP probe asks for `/`, and the application answers 404.
    WrongProbePath,
    MembersRemoved,
    NoNodeHasTheLabel,
    NodePortsBlocked,
    NoReadyEndpoint,
    /// The Service gets another port, and the cloud refuses every write.
    PermissionDenied,
}

/// Each outage, with the condition that it makes False and the step at which `doctor` stops.
const OUTAGES: [(Outage, &str, &str); 9] = [
    (Outage::BalancerDeleted, READY, "address"),
    (Outage::FirewallClosed, READY, "firewall"),
    (Outage::ListenerDeleted, READY, "listener"),
    (Outage::WrongProbePath, HEALTHY, "probe"),
    (Outage::MembersRemoved, READY, "members"),
    (Outage::NoNodeHasTheLabel, READY, "members"),
    (Outage::NodePortsBlocked, HEALTHY, "node port"),
    (Outage::NoReadyEndpoint, HEALTHY, "endpoints"),
    (Outage::PermissionDenied, READY, "controller"),
];

pub async fn plant_all(rig: &Rig) {
    let mut wrong = Vec::new();
    for (outage, false_condition, step) in OUTAGES {
        let kinds = Kind::all(rig).into_iter().filter(|&kind| outage.applies_to(kind));
        let manifests: Vec<_> = kinds.map(|kind| manifest(kind, outage)).collect();
        if manifests.is_empty() {
            continue;
        }
        let services = workload::expose(rig, manifests).await;
        for service in &services {
            check_sound(rig, service).await;
        }
        outage.plant(rig, &services).await;
        for service in &services {
            let name = &service.exposed.name;
            let port = if outage == Outage::PermissionDenied { NEW_PORT } else { 80 };
            requests_fail(name, SocketAddrV4::new(*service.address.ip(), port)).await;
            let reason = condition_turns(rig, service, false_condition, "False").await;
            tokio::time::sleep(HARSHNESS.read_lag).await;
            let (status, last) = doctor(rig, service);
            let found = format!(
                "{name}: {false_condition} is False ({reason}), and doctor exits with {status} at {}: {}",
                last["subject"],
                text(&last["message"])
            );
            if status == 1 && last["subject"] == step {
                say(format!("ok: {found}"));
            } else {
                wrong.push(format!("{found}; the cause is at {step:?}"));
            }
        }
        outage.lift(rig);
        workload::delete(rig, &services).await;
    }
    assert!(wrong.is_empty(), "doctor names another cause:\n{}", wrong.join("\n"));
}

fn manifest(kind: Kind, outage: Outage) -> (String, Value) {
    let mut service = kind.service();
    if kind != Kind::Azure {
        annotate(&mut service, &format!("{AWS}-healthcheck-unhealthy-threshold"), "2");
    }
    (format!("{}-{outage:?}", kind.name()).to_lowercase(), service)
}

impl Outage {
    fn applies_to(self, kind: Kind) -> bool {
        match self {
            // An NLB fails open, so requests would succeed.
            Self::WrongProbePath => kind != Kind::Nlb,
            Self::NoNodeHasTheLabel => kind != Kind::Azure,
            _ => true,
        }
    }

    async fn plant(self, rig: &Rig, services: &[Service]) {
        let tamper = |tampering| {
            for Service { exposed, .. } in services {
                match &rig.fake {
                    Fake::Aws(aws) => aws.tamper(&exposed.uid, tampering),
                    Fake::Azure(azure) => azure.tamper(&exposed.uid, tampering),
                }
            }
        };
        let edit = async |patch: Value| {
            for service in services {
                rig.cluster.patch(&service.exposed.path(), &patch).await;
            }
        };
        let annotations = |annotations| json!({"metadata": {"annotations": annotations}});
        match (self, &rig.fake) {
            (Self::BalancerDeleted, Fake::Aws(aws)) => aws.delete_balancers(),
            (Self::BalancerDeleted, Fake::Azure(azure)) => {
                // ARM rejects a load balancer without a frontend.
                let address = json!({"id": azure.public_ip("spare", json!({}))["id"]});
                let spare = json!({"name": "spare", "properties": {"publicIPAddress": address}});
                azure.edit(&format!("loadBalancers/{CLUSTER}"), |balancer| {
                    balancer["properties"]["frontendIPConfigurations"] = json!([spare]);
                    for list in ["loadBalancingRules", "probes"] {
                        balancer["properties"][list] = json!([]);
                    }
                });
            }
            (Self::FirewallClosed, _) => tamper(Tampering::Close),
            (Self::ListenerDeleted, _) => tamper(Tampering::DropListeners),
            (Self::MembersRemoved, _) => tamper(Tampering::DropMembers),
            (Self::WrongProbePath, Fake::Aws(_)) => {
                edit(annotations(json!({
                    format!("{AWS}-healthcheck-protocol"): "HTTP",
                    format!("{AWS}-healthcheck-port"): "traffic-port",
                    format!("{AWS}-healthcheck-path"): "/",
                })))
                .await;
            }
            (Self::WrongProbePath, Fake::Azure(_)) => {
                let protocol = format!("{AZURE}-load-balancer-health-probe-protocol");
                edit(annotations(json!({protocol: "http"}))).await;
            }
            (Self::NoNodeHasTheLabel, _) => {
                edit(annotations(json!({format!("{AWS}-target-node-labels"): "pool=edge"}))).await;
            }
            (Self::NodePortsBlocked, _) => edit_node_firewalls(rig, "--append"),
            (Self::NoReadyEndpoint, _) => edit(json!({"spec": {"selector": {"app": "wbe"}}})).await,
            (Self::PermissionDenied, _) => {
                rig.cloud.tap().inject(|call| call.write.then_some(Fault::Refuse(Refusal::Denied)));
                let port = json!({"name": "http", "port": NEW_PORT, "targetPort": server::PORT});
                edit(json!({"spec": {"ports": [port]}})).await;
            }
        }
    }

    /// Undoes the parts of the outage that deleting the Services would not.
    fn lift(self, rig: &Rig) {
        match self {
            Self::NodePortsBlocked => edit_node_firewalls(rig, "--delete"),
            Self::PermissionDenied => rig.cloud.tap().heal(),
            _ => {}
        }
    }
}

fn edit_node_firewalls(rig: &Rig, action: &str) {
    for node in &rig.nodes {
        run(&mut node.command(&format!("iptables {action} {NODE_FIREWALL}")));
    }
}

/// Checks that, before the outage, requests, conditions and `doctor` all show a working Service.
async fn check_sound(rig: &Rig, service: &Service) {
    let name = &service.exposed.name;
    for kind in [READY, HEALTHY] {
        condition_turns(rig, service, kind, "True").await;
    }
    let answers = burst(STRANGER, service.address, 10).await;
    assert!(answers.iter().all(Result::is_ok), "{name} before its outage: {answers:?}");
    let (status, last) = doctor(rig, service);
    assert_eq!(status, 0, "doctor on {name} before its outage: {last}");
}

async fn requests_fail(name: &str, address: SocketAddrV4) {
    wait(&format!("requests to {name} fail"), async || {
        require(burst(STRANGER, address, 10).await.iter().all(Result::is_err), "some succeed")
    })
    .await;
}

/// Waits until the condition has `status`, and returns its reason.
async fn condition_turns(rig: &Rig, service: &Service, kind: &str, status: &str) -> String {
    wait(&format!("{kind} of {} is {status}", service.exposed.name), async || {
        let object = rig.get(&service.exposed.path()).await?;
        let condition = condition(&object, kind);
        require(condition["status"] == status, condition)?;
        Ok(text(&condition["reason"]).into())
    })
    .await
}

/// The exit status of `doctor service`, and its last finding. Its text goes to the logs.
fn doctor(rig: &Rig, service: &Service) -> (i32, Value) {
    let mut doctor = Command::new(image::product());
    doctor.args(["doctor", "service", &format!("default/{}", service.exposed.name)]);
    doctor.arg("--configure-cloud-routes=false").args(CLOCK_FLAGS);
    doctor.args(["--cluster-name", CLUSTER, "--cloud-provider", rig.cloud.provider()]);
    doctor.arg("--cloud-config").arg(rig.cluster.write("cloud.conf", &rig.cloud_config));
    doctor.arg("--kubeconfig").arg(rig.cluster.kubeconfig(User::Admin));
    doctor.env_clear().envs(rig.cloud.env()).envs(endpoints::env());
    doctor.env("SSL_CERT_FILE", rig.cluster.folder().join("ca.crt"));
    let saved = rig.folder.join(format!("logs/doctor-{}.txt", service.exposed.name));
    write(saved, doctor.output().unwrap().stdout);
    let output = doctor.arg("--output=json").output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    let report: Value = serde_json::from_slice(&output.stdout)
        .unwrap_or_else(|_| panic!("{doctor:?} printed no JSON: {log}"));
    (output.status.code().unwrap(), items(&report["findings"]).last().unwrap().clone())
}
