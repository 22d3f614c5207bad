//! The fault search on four load balancers.
//!
//! | Name | Takes Services | Takes Nodes |
//! |---|---|---|
//! | `prod` | Without a match elsewhere | Of its availability set, and those whose own load balancer does not exist |
//! | `spare` | The same | With its label |
//! | `blue` | By label | Of its uniform scale set, or with its label |
//! | `green` | By Namespace | Of its flexible scale set, or with its label |

use cloud_api::{Endpoint, Node, Service, TrafficPolicy};
use cloud_conformance::search::{Layout, Scenario, Target, World, histories_of};
use cloud_mocks::azure::{Kind, MockAzure};
use cloud_mocks::cloud::{Machine, MockCloud};
use cloud_mocks::inspect::Facts;
use serde_json::{Value, json};

use super::{ON, keys, local, on};
use crate::{DENY, INTERNAL, NO_FLOATING_IP, Rig, rig_with};

const NAMES: [&str; 4] = ["prod", "spare", "blue", "green"];

async fn rig() -> Rig {
    let having = |key: &str, value: &str| json!({ "matchLabels": { key: value } });
    let entry = |name: &str, more: Option<(&str, Value)>| {
        let nodes = ("nodeSelector", having("home", name));
        [nodes].into_iter().chain(more).collect::<Value>()
    };
    rig_with(keys(&[
        ("prod", json!({})),
        ("spare", entry("spare", None)),
        ("blue", entry("blue", Some(("serviceLabelSelector", having("colour", "blue"))))),
        ("green", entry("green", Some(("serviceNamespaceSelector", having("team", "green"))))),
    ]))
    .await
}

fn launch(cloud: &MockAzure) -> Machine {
    match cloud.launched() % 3 {
        0 => cloud.launch_in(Kind::Uniform, "blue-set"),
        1 => cloud.launch_in(Kind::AvailabilitySet, "prod-set"),
        _ => cloud.launch_in(Kind::Flexible, "green-set"),
    }
}

/// Gives each load balancer a Node that no edit removes.
fn add_residents(world: &mut World<MockAzure>) {
    for name in NAMES {
        let machine = world.rig.cloud.launch();
        world.rig.join(&machine);
        world.rig.edit_node(&machine, |node| node.labels = [("home", name)].into());
    }
}

fn annotation() -> String {
    format!("service.beta.kubernetes.io/{ON}")
}

/// The load balancers that are eligible for the Service.
fn choices(service: &Service) -> Vec<&'static str> {
    let named = service.annotations.get(&annotation());
    let is_named = |name: &&str| named.is_none_or(|list| list.contains(*name));
    let blue = service.labels.contains_key("colour").then_some("blue");
    let green =
        service.namespace_labels.iter().any(|it| it.contains_key("team")).then_some("green");
    let matched: Vec<_> = blue.into_iter().chain(green).filter(is_named).collect();
    if matched.is_empty() {
        ["prod", "spare"].into_iter().filter(is_named).collect()
    } else {
        matched
    }
}

fn may_move(old: &Service, new: &Service) -> bool {
    choices(old).iter().any(|name| !choices(new).contains(name))
}

/// The load balancer that the Node belongs to, whenever that load balancer exists.
fn home(node: &Node) -> &str {
    let of_set = || NAMES.into_iter().find(|name| node.name.starts_with(name));
    node.labels.get("home").or_else(of_set).unwrap_or("prod")
}

/// Among the shared backend pools, only those of `prod` lose Nodes: when a Node's own load balancer
/// is created. A change of the traffic policy keeps only the Nodes that are surely in both pools.
fn keeps(specs: &[Service], node: &Node, endpoints: &[Endpoint]) -> bool {
    let is_local = |spec: &Service| spec.traffic_policy != TrafficPolicy::Cluster;
    let has_pod = endpoints.iter().any(|endpoint| endpoint.node.as_ref() == Some(&node.name));
    specs.iter().all(|spec| match choices(spec) {
        _ if is_local(spec) => has_pod,
        choices if specs.iter().any(is_local) => choices == [home(node)],
        choices => home(node) == "prod" || !choices.contains(&"prod"),
    })
}

fn decide(service: &mut Service) {
    if let [first, _, ..] = choices(service)[..] {
        service.annotations.insert(annotation(), first.into());
    }
}

/// A shared backend pool lasts as long as its load balancer, even if only `Local` Services are
/// left. And a private IP that a Service kept through a move is static.
fn forget_past(facts: &mut Facts) {
    facts.retain(|fact| !fact.contains("/privateIPAllocationMethod"));
    for name in NAMES.into_iter().flat_map(|name| [name.to_owned(), format!("{name}-internal")]) {
        let target = format!("= loadbalancers/{name}/backendaddresspools/prod");
        if !facts.iter().any(|fact| fact.ends_with(&target)) {
            let pool = format!("loadBalancers/{name}: /backendAddressPools/prod/");
            facts.retain(|fact| !fact.starts_with(&pool));
        }
    }
}

fn scenario() -> Scenario<MockAzure> {
    let add_annotations = |service: &mut Service| {
        service.namespace_labels.get_or_insert_default();
    };
    let target =
        Target { rig: || Box::pin(rig()), launch, add_annotations, impact: crate::search::moves };
    let layout = Layout { may_move, keeps, decide, forget_past };
    Scenario::on(target).with_layout(layout).given(add_residents)
}

fn flavour(service: &mut Service, bits: u8) {
    crate::search::flavour(service, bits);
    let (named, is_blue, is_green) = match bits >> 5 {
        0 => (None, false, false),
        1 => (Some("prod"), true, false),
        2 => (Some("spare"), false, false),
        3 => (Some("spare,prod"), false, true),
        4 | 5 => (None, true, false),
        6 => (None, false, true),
        _ => (None, true, true),
    };
    service.annotations.extend(named.map(|names| (annotation(), names.into())));
    service.labels = is_blue.then_some(("colour", "blue")).into_iter().collect();
    service.namespace_labels = Some(is_green.then_some(("team", "green")).into_iter().collect());
}

#[test]
fn random_histories_break_no_invariant() {
    histories_of(scenario(), flavour, 24);
}

fn edit(old: Service, new: Service) -> Scenario<MockAzure> {
    scenario().given(move |w| w.put(old.clone())).when(move |w| w.put(new.clone()))
}

fn guarded(balancer: &str, more: &[(&str, &str)]) -> Service {
    let mut web = on("web", balancer, &[&[INTERNAL, DENY], more].concat());
    web.source_ranges = vec!["10.9.0.0/16".into()];
    web
}

#[test]
fn moving_to_a_load_balancer_that_does_not_exist_yet() {
    edit(on("web", "prod", &[]), on("web", "spare", &[])).search();
}

#[test]
fn moving_the_last_service_off_a_load_balancer() {
    edit(on("web", "spare", &[NO_FLOATING_IP]), on("web", "prod", &[NO_FLOATING_IP])).search();
}

#[test]
fn moving_a_restricted_internal_service() {
    edit(guarded("prod", &[]), guarded("spare", &[])).search();
}

#[test]
fn moving_a_local_service() {
    edit(local(on("web", "spare", &[])), local(on("web", "prod", &[]))).search();
}

#[test]
fn moving_back_in_mid_move() {
    let there = edit(guarded("prod", &[]), guarded("spare", &[]));
    there.meanwhile(|w| w.put(guarded("prod", &[]))).search();
}

#[test]
fn deleting_in_mid_move() {
    let moving = edit(on("web", "prod", &[]), on("web", "spare", &[]));
    moving.meanwhile(|w| w.delete("web")).search();
}

#[test]
fn turning_local_without_floating_ip() {
    let web = guarded("prod", &[NO_FLOATING_IP]);
    edit(web.clone(), local(web)).search();
}
