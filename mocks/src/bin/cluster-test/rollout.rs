//! Rolls a Deployment behind IP targets under steady requests, and counts the requests that fail.

use std::net::SocketAddrV4;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cloud_mocks::world;
use serde_json::json;

use crate::chart::{self, Variant};
use crate::replacement::{TIMEOUT, Tally, send_requests};
use crate::rig::{Rig, items, text};
use crate::shell::{require, say, wait};
use crate::workload::{self, AWS, Kind, PODS, Service, annotate};

const NAME: &str = "direct";
const DEPLOYMENT: &str = "/apis/apps/v1/namespaces/default/deployments/direct";
/// On the test's clock, an NLB sends new connections to a deregistered target for 4 s.
const PRE_STOP_SECONDS: u32 = 10;

pub async fn run(rig: &Rig, short: bool) {
    chart::install(rig, Variant::WithGates);
    rig.kubectl("label namespace default elbv2.k8s.aws/pod-readiness-gate-inject=enabled");
    let (service, gate) = expose(rig).await;
    deploy(rig, PRE_STOP_SECONDS).await;
    let failed = roll(rig, &service, &gate, "with a preStop").await;
    assert_eq!(failed, 0, "requests failed");
    say("ok: behind IP targets and readiness gates, a rolling update fails no request");
    if !short {
        rig.cluster.delete(DEPLOYMENT).await;
        deploy(rig, 0).await;
        let failed = roll(rig, &service, &gate, "without a preStop").await;
        assert!(failed > 0, "the test cannot fail");
        say("ok: without a preStop, requests fail");
    }
    rig.cluster.delete(DEPLOYMENT).await;
    workload::delete(rig, &[service]).await;
    rig.kubectl("label namespace default elbv2.k8s.aws/pod-readiness-gate-inject-");
    chart::install(rig, Variant::Usual);
}

/// Creates the Service, and returns it with the readiness gate that its Pods will get.
async fn expose(rig: &Rig) -> (Service, String) {
    let mut manifest = Kind::Nlb.service();
    annotate(&mut manifest, &format!("{AWS}-type"), "external");
    annotate(&mut manifest, &format!("{AWS}-nlb-target-type"), "ip");
    annotate(&mut manifest, &format!("{AWS}-scheme"), "internet-facing");
    annotate(&mut manifest, &format!("{AWS}-healthcheck-healthy-threshold"), "2");
    manifest["spec"]["selector"] = json!({"app": NAME});
    manifest["spec"]["ports"][0]["targetPort"] = "http".into();
    manifest["spec"]["allocateLoadBalancerNodePorts"] = false.into();
    let exposed = world::create_service(&rig.cluster, NAME, manifest).await;
    let (hostname, gate) = wait("the Service names its readiness gate", async || {
        let service = rig.get(&exposed.path()).await?;
        let gate = text(&service["metadata"]["annotations"]["cloud-controller/readiness-gates"]);
        require(!gate.is_empty(), &service["status"])?;
        Ok((
            text(&service["status"]["loadBalancer"]["ingress"][0]["hostname"]).to_owned(),
            gate.to_owned(),
        ))
    })
    .await;
    let address = SocketAddrV4::new(rig.data_plane.resolve(&hostname), 80);
    (Service { exposed, address }, gate)
}

/// One replica, so that only the readiness gate keeps the old Pod until the new one gets traffic.
async fn deploy(rig: &Rig, pre_stop_seconds: u32) {
    no_pods_but(rig, 0).await;
    let labels = json!({"app": NAME});
    let mut spec = workload::pod_spec();
    let container = &mut spec["containers"][0];
    container["ports"] = json!([{"name": "http", "containerPort": crate::server::PORT}]);
    if pre_stop_seconds > 0 {
        container["lifecycle"] = json!({"preStop": {"sleep": {"seconds": pre_stop_seconds}}});
    }
    let deployment = json!({
        "metadata": {"name": NAME},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": spec},
        },
    });
    rig.cluster.create("/apis/apps/v1/namespaces/default/deployments", &deployment).await;
    rig.kubectl(&format!("rollout status deployment/{NAME} {TIMEOUT}"));
}

async fn no_pods_but(rig: &Rig, count: usize) -> Vec<serde_json::Value> {
    wait("the old Pods have ended", async || {
        let pods = rig.cluster.list(&format!("{PODS}?labelSelector=app={NAME}")).await;
        require(pods.len() == count, format!("there are {}", pods.len()))?;
        Ok(pods)
    })
    .await
}

/// Replaces the Pod twice, and says how many requests failed.
async fn roll(rig: &Rig, service: &Service, gate: &str, label: &str) -> usize {
    let done = Arc::new(AtomicBool::new(false));
    let load = tokio::spawn(send_requests(service.address, done.clone()));
    for _ in 0..2 {
        rig.kubectl(&format!("rollout restart deployment/{NAME}"));
        rig.kubectl(&format!("rollout status deployment/{NAME} {TIMEOUT}"));
        let pods = no_pods_but(rig, 1).await;
        assert_eq!(items(&pods[0]["spec"]["readinessGates"]), [json!({"conditionType": gate})]);
    }
    done.store(true, Ordering::Relaxed);
    let Tally { sent, failures } = load.await.unwrap();
    say(format!("rollout: {label}: {} of {sent} requests failed", failures.len()));
    failures.len()
}
