//! The checks of routes, of each kind of load balancer, and of session affinity.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use futures::future::join_all;

use crate::client::{self, Hello, OFFICE, OFFICE_RANGE, STRANGER, burst};
use crate::rig::Rig;
use crate::shell::say;
use crate::vpc::GATEWAY;
use crate::workload::{self, AZURE, Kind, Service, annotate};

/// Enough requests that a fair choice between two Pods hits both.
const BURST: usize = 30;

/// The VPC knows the pod CIDRs only from the cloud's route table.
pub async fn routes(rig: &Rig) {
    let pods = workload::replicas(rig).await;
    for (from, to) in [(&pods[0], &pods[1]), (&pods[1], &pods[0])] {
        assert_ne!(from.node, to.node);
        let answer = client::get(GATEWAY, from.address, &format!("/call?{}", to.address)).await;
        let hello = answer.and_then(|body| Hello::parse(&body));
        let hello = hello.unwrap_or_else(|why| panic!("{} to {}: {why}", from.name, to.name));
        assert_eq!((&hello.node, &hello.client), (&to.node, from.address.ip()));
    }
    say("ok: Pods on two Nodes reach each other by our routes, without NAT");
}

async fn all_answered(service: &Service, from: Ipv4Addr) -> Vec<Hello> {
    let answers: Result<_, _> = burst(from, service.address, BURST).await.into_iter().collect();
    answers.unwrap_or_else(|why| panic!("{from} to {}: {why}", service.exposed.name))
}

async fn nodes_that_answer(service: &Service, from: Ipv4Addr) -> BTreeSet<String> {
    all_answered(service, from).await.into_iter().map(|hello| hello.node).collect()
}

pub async fn balancers(rig: &Rig) {
    let mut manifests = Vec::new();
    let mut insiders = Vec::new();
    let mut add = |name: String, manifest, insider| {
        manifests.push((name, manifest));
        insiders.push(insider);
    };
    for kind in Kind::all(rig) {
        // kube-proxy enforces `loadBalancerSourceRanges` but not the annotation, so the annotation
        // tests the cloud alone.
        let mut ranged = kind.service();
        annotate(
            &mut ranged,
            "service.beta.kubernetes.io/load-balancer-source-ranges",
            OFFICE_RANGE,
        );
        add(format!("{}-ranges", kind.name()), ranged.clone(), OFFICE);
        if kind == Kind::Azure {
            annotate(&mut ranged, &format!("{AZURE}-disable-load-balancer-floating-ip"), "true");
            add("azure-no-floating-ip".into(), ranged, OFFICE);
        }
        let mut internal = kind.service();
        let (key, value) = rig.cloud.internal_annotation();
        annotate(&mut internal, key, value);
        add(format!("{}-internal", kind.name()), internal, client::neighbour(rig.cloud.network()));
    }
    let services = workload::expose(rig, manifests).await;
    join_all(services.iter().zip(insiders).map(async |(service, insider)| {
        let name = &service.exposed.name;
        assert_eq!(nodes_that_answer(service, insider).await.len(), 2, "{name} uses one Pod");
        let answers = burst(STRANGER, service.address, BURST).await;
        assert!(answers.iter().all(Result::is_err), "{STRANGER} reached {name}");
        say(format!("ok: {name}: {insider} reaches both Pods, and {STRANGER} reaches none"));
    }))
    .await;
    workload::delete(rig, &services).await;
}

/// With `Local`, the Pod that answers is on the backend that the load balancer chose, so
/// kube-proxy's own affinity cannot pass this check.
pub async fn affinity(rig: &Rig) {
    let manifest = |affinity: &str| {
        let mut service = Kind::Azure.service();
        service["spec"]["externalTrafficPolicy"] = "Local".into();
        service["spec"]["sessionAffinity"] = affinity.into();
        (format!("affinity-{}", affinity.to_lowercase()), service)
    };
    let services = workload::expose(rig, vec![manifest("ClientIP"), manifest("None")]).await;
    let mut used = BTreeSet::new();
    for from in (1..=4).map(client::office) {
        let nodes = nodes_that_answer(&services[0], from).await;
        assert_eq!(nodes.len(), 1, "with ClientIP, {from} reached {nodes:?}");
        used.extend(nodes);
    }
    assert_eq!(used.len(), 2, "all clients reached one backend");
    assert_eq!(nodes_that_answer(&services[1], OFFICE).await.len(), 2, "None is sticky too");
    assert_eq!(all_answered(&services[0], OFFICE).await[0].client, OFFICE);
    say("ok: with sessionAffinity: ClientIP each client stays on one backend, and with None not");
    workload::delete(rig, &services).await;
}
