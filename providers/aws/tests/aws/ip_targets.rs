//! Target groups whose targets are Pods.

use std::time::Duration;

use cloud_api::{EndpointState, IpFamily, Service, TargetState};
use cloud_mocks::cloud::{MockCloud, Probe};
use cloud_mocks::tap::{Fault, Refusal};

use crate::scene::*;

/// A Service with no node port, and with a named target port.
fn direct(pairs: Pairs) -> Service {
    let mut service = annotated(web(&[EXTERNAL, IP, PUBLIC]), pairs);
    service.ports[0].name = "http".into();
    service.ports[0].node_port = None;
    service.ports[0].target_port = None;
    service
}

fn members(rig: &Rig) -> Vec<String> {
    let lines = rig.cloud.snapshot().into_iter();
    lines.filter_map(|line| Some(line.split_once(": member ")?.1.to_owned())).collect()
}

#[tokio::test]
async fn ready_and_gated_pods_are_targets_each_on_its_own_port() {
    let (mut rig, machine) = scene(SERVE_EXTERNAL).await;
    let service = direct(&[]);
    let states = [
        EndpointState::Ready,
        EndpointState::Gated,
        EndpointState::NotReady,
        EndpointState::Terminating,
    ];
    let pod = |(state, n): (_, u16)| {
        let mut pod = pod(&format!("10.0.16.{n}"), &machine, &[("http", 8000 + n)]);
        pod.state = state;
        pod
    };
    set_pods(&rig, &service, &states.into_iter().zip(1..).map(pod).collect::<Vec<_>>());

    assert_eq!(reasons(&rig.apply(&service).await), NOTHING);

    assert_eq!(members(&rig), ["10.0.16.1 8001", "10.0.16.2 8002"]);
    assert_eq!(reachable(&rig, &service), 2);
    rig.assert_settled().await;
}

#[tokio::test]
async fn a_terminating_pod_leaves_at_once_even_if_it_is_the_last_and_its_successor_cannot_join() {
    let (rig, machine) = scene(SERVE_EXTERNAL).await;
    let service = direct(&[]);
    let [mut old, new] =
        ["10.244.0.5", "10.244.0.6"].map(|it| pod(it, &machine, &[("http", 8080)]));
    set_pods(&rig, &service, &[old.clone()]);
    rig.apply(&service).await;
    rig.cloud.tap().fail("RegisterTargets", usize::MAX, Fault::Refuse(Refusal::Denied));

    old.state = EndpointState::Terminating;
    set_pods(&rig, &service, &[old, new]);

    assert!(rig.try_apply(&service).await.state.is_err());
    assert_eq!((members(&rig), rig.cloud.draining()), (vec![], vec!["10.244.0.5 8080".into()]));
}

#[tokio::test]
async fn targets_stay_while_the_endpoints_are_unknown_or_have_not_followed_a_renamed_port() {
    let (rig, machine) = scene(SERVE_EXTERNAL).await;
    let mut service = direct(&[]);
    set_pods(&rig, &service, &[pod("10.0.16.5", &machine, &[("http", 8080)])]);
    rig.apply(&service).await;

    service.ports[0].name = "web".into();
    rig.apply(&service).await;
    rig.edit(|cluster| cluster.endpoints.clear());
    rig.apply(&service).await;

    assert_eq!(members(&rig), ["10.0.16.5 8080"]);
}

#[tokio::test]
async fn a_listener_moves_from_nodes_to_pods_once_they_are_in_service() {
    let (rig, machine) = scene(SERVE_EXTERNAL).await;
    rig.apply(&web(&[EXTERNAL, PUBLIC])).await;
    rig.cloud.set_slow_states(Duration::from_secs(60));
    let service = direct(&[]);
    set_pods(&rig, &service, &[pod("10.0.16.5", &machine, &[("http", 8080)])]);

    rig.apply(&service).await;

    assert!(rig.balancer(&service).listeners[&80].reachable.iter().eq(["10.0.16.5"]));
    assert_eq!(count(&rig, "TargetType=instance"), 0);
}

#[tokio::test]
async fn only_the_groups_of_nodes_with_a_pod_get_the_rule() {
    let (rig, first) = scene(SERVE_EXTERNAL).await;
    let second = rig.add_node();
    rig.cloud.add_group("sg-pool", &[(OURS, "owned")]);
    rig.cloud.set_groups(&second, &["sg-pool"]);
    let service = direct(&[]);
    for (machine, rules) in [(&first, 0), (&second, 1)] {
        set_pods(&rig, &service, &[pod("10.0.16.5", machine, &[("http", 8080)])]);
        rig.apply(&service).await;
        assert_eq!(rig.cloud.rules("sg-pool").len(), rules);
    }
}

#[tokio::test]
async fn a_dual_stack_service_registers_its_ipv6_addresses() {
    let (rig, machine) = scene(SERVE_EXTERNAL).await;
    let mut service = direct(&[("ip-address-type", "dualstack")]);
    service.ip_families.push(IpFamily::V6);
    let pods = ["10.0.16.5", "2001:db8:0:2::5"].map(|it| pod(it, &machine, &[("http", 8080)]));
    set_pods(&rig, &service, &pods);

    rig.apply(&service).await;

    assert_eq!(members(&rig), ["2001:db8:0:2::5 8080"]);
}

#[tokio::test]
async fn the_health_checks_name_each_pod_and_the_readiness_gate() {
    let (rig, machine) = scene(SERVE_EXTERNAL).await;
    let service = direct(&[("name", "Shop-Front")]);
    let pods = ["10.0.16.5", "10.0.16.6"].map(|it| pod(it, &machine, &[("http", 8080)]));
    set_pods(&rig, &service, &pods);
    rig.cloud.set_probe("10.0.16.6", 8080, Probe::Refused);
    rig.apply(&service).await;

    let (cluster, health) = (rig.cluster(), rig.provider.backend_health().unwrap());
    assert!(cluster.services[&service.uid].ingress[0].to_string().starts_with("shop-front-"));
    let checks = health.health_checks(&cluster.services[&service.uid], &cluster).await;

    let [check] = &checks.unwrap().unwrap()[..] else { unreachable!("it has one port") };
    let states: Vec<_> = check.endpoints.iter().map(|target| target.state).collect();
    assert_eq!((check.port, states), (8080, vec![TargetState::Healthy, TargetState::Failing]));
    let group = check.readiness_gate.as_ref().unwrap().strip_prefix("target-health.elbv2.k8s.aws/");
    assert_has(&rig, &[&format!("TargetGroupName={}", group.unwrap())]);
}

#[tokio::test]
async fn an_address_that_aws_refuses_is_named_and_keeps_no_other_out() {
    let (rig, machine) = scene(SERVE_EXTERNAL).await;
    let service = direct(&[]);
    let pods = ["10.0.16.5", "10.0.16.6", "203.0.113.9"];
    set_pods(&rig, &service, &pods.map(|it| pod(it, &machine, &[("http", 8080)])));

    let error = rig.try_apply(&service).await.state.unwrap_err().to_string();

    assert!(error.contains(pods[2]), "{error}");
    assert_eq!(members(&rig), ["10.0.16.5 8080", "10.0.16.6 8080"]);
}

#[tokio::test]
async fn a_pod_that_drains_as_unhealthy_leaves_once_and_can_come_back() {
    let (rig, machine) = scene(SERVE_EXTERNAL).await;
    let lingers = "target_health_state.unhealthy.connection_termination.enabled=false";
    let service = direct(&[("target-group-attributes", lingers)]);
    let pods = [pod("10.0.16.5", &machine, &[("http", 8080)])];
    set_pods(&rig, &service, &pods);
    rig.apply(&service).await;
    rig.cloud.set_probe("10.0.16.5", 8080, Probe::Refused);
    set_pods(&rig, &service, &[]);
    rig.apply(&service).await;
    take_writes(&rig);

    rig.apply(&service).await;
    set_pods(&rig, &service, &pods);
    rig.apply(&service).await;

    assert_eq!(take_writes(&rig), ["RegisterTargets"]);
}
