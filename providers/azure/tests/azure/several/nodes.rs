//! Which load balancer a Node goes behind.

use cloud_api::{Attached, Mode, Scope, Service};
use cloud_mocks::azure::Kind;
use cloud_mocks::cloud::{Machine, MockCloud};
use cloud_mocks::tap::{Fault, Refusal};
use serde_json::json;

use super::{add_to_set, keys, names, on, two};
use crate::{INTERNAL, NO_FLOATING_IP, Rig, add_nodes, follow_to_the_end, reached, rig_with};

fn label(rig: &Rig, machine: &Machine, tier: &str) {
    rig.edit_node(machine, |node| node.labels = [("tier", tier)].into());
}

async fn apply_both(rig: &Rig) -> [Service; 2] {
    let services = [on("web", "prod", &[]), on("api", "blue", &[])];
    for service in &services {
        rig.apply(service).await;
    }
    services
}

#[tokio::test]
async fn each_kind_of_primary_set_has_its_load_balancer_whatever_the_selectors_say() {
    let selector = json!({ "nodeSelector": { "matchLabels": { "tier": "any" } } });
    for kind in [Kind::Uniform, Kind::Flexible, Kind::AvailabilitySet] {
        let rig = rig_with(keys(&[("prod", selector.clone()), ("blue", json!({}))])).await;
        let [ours, theirs] = ["blue-set", "other"].map(|set| rig.cloud.launch_in(kind, set));
        for machine in [&ours, &theirs] {
            rig.join(machine);
            label(&rig, machine, "any");
        }

        let [web, api] = apply_both(&rig).await;

        assert_eq!(
            [reached(&rig, &web), reached(&rig, &api)],
            [names(&[&theirs]), names(&[&ours])]
        );
        tokio::time::resume();
    }
}

#[tokio::test]
async fn a_node_follows_its_labels_and_falls_back_on_a_load_balancer_without_a_selector() {
    let selector = json!({ "nodeSelector": { "matchLabels": { "tier": "blue" } } });
    let rig = rig_with(keys(&[("prod", json!({ "nodeSelector": {} })), ("blue", selector)])).await;
    let [first, second] = ["prod", "blue"].map(|name| add_to_set(&rig, name));
    let lone = rig.add_node();
    let [web, api] = apply_both(&rig).await;
    assert_eq!(reached(&rig, &web), names(&[&first, &lone]));

    label(&rig, &lone, "blue");
    follow_to_the_end(&rig).await;

    assert_eq!(reached(&rig, &web), names(&[&first]));
    assert_eq!(reached(&rig, &api), names(&[&second, &lone]));
    let labels = rig.provider.load_balancers().unwrap().node_labels(&web).unwrap();
    assert!(labels.contains(&"tier".into()));
}

#[tokio::test]
async fn nodes_with_a_choice_stay_where_they_are_and_new_ones_even_the_pools_out() {
    let (mut rig, _) = two().await;
    add_nodes(&rig, Kind::Plain, 3);
    let [web, api] = apply_both(&rig).await;
    let before = reached(&rig, &web);
    assert_eq!([before.len(), reached(&rig, &api).len()], [4, 1]);

    add_nodes(&rig, Kind::Plain, 5);
    follow_to_the_end(&rig).await;

    assert_eq!([reached(&rig, &web).len(), reached(&rig, &api).len()], [5, 5]);
    assert!(before.iter().all(|name| reached(&rig, &web).contains(name)));
    let inner = on("inner", "blue", &[INTERNAL]);
    rig.apply(&inner).await;
    assert_eq!(reached(&rig, &inner), reached(&rig, &api));
    rig.assert_settled().await;
}

#[tokio::test]
async fn a_load_balancer_takes_its_nodes_when_it_comes_and_gives_them_back_when_it_goes() {
    let (mut rig, [first, second]) = two().await;
    let (web, api) = (on("web", "prod", &[NO_FLOATING_IP]), on("api", "blue", &[]));
    rig.apply(&web).await;
    assert_eq!(reached(&rig, &web), names(&[&first, &second]));

    // `web` is never synced again.
    let mut report = rig.apply(&api).await;
    while report.members_due.is_some() {
        tokio::time::sleep(report.members_due.unwrap()).await;
        let mut reports =
            rig.sync(std::slice::from_ref(&api.uid), Mode::Apply, Scope::Members).await;
        report = reports.remove(&api.uid).unwrap();
    }
    assert_eq!([reached(&rig, &web), reached(&rig, &api)], [names(&[&first]), names(&[&second])]);
    assert!(!rig.cloud.get("networkSecurityGroups/nsg").to_string().contains(&second.ip));

    rig.delete(&api).await;
    assert_eq!(reached(&rig, &web), names(&[&first, &second]));
    assert!(rig.cloud.get("loadBalancers/blue").is_null());
    rig.assert_settled().await;
}

#[tokio::test]
async fn a_node_on_its_way_to_a_new_load_balancer_is_no_drift_of_the_old_one() {
    let (rig, [first, second]) = two().await;
    let (web, api) = (on("web", "prod", &[NO_FLOATING_IP]), on("api", "blue", &[]));
    rig.apply(&web).await;
    rig.cloud.tap().inject(|call| {
        (call.write && call.operation.contains("backendAddressPools"))
            .then_some(Fault::Refuse(Refusal::Denied))
    });
    assert!(rig.try_apply(&api).await.state.is_err());
    assert_eq!(reached(&rig, &web), names(&[&first, &second]));

    let check = rig.sync(std::slice::from_ref(&web.uid), Mode::DryRun, Scope::Everything).await;
    let plan = rig.sync(&rig.uids(), Mode::DryRun, Scope::Everything).await;

    assert_eq!(check[&web.uid].changes, []);
    assert!(format!("{:?}", plan[&web.uid].changes).contains(&second.ip), "{plan:?}");
}

#[tokio::test]
async fn a_node_whose_machine_cannot_be_read_stays_where_it_is() {
    let (mut rig, _) = two().await;
    let flexible = rig.cloud.launch_in(Kind::Flexible, "other");
    rig.join(&flexible);
    let [web, _] = apply_both(&rig).await;
    rig.restart().await;
    rig.cloud.tap().inject(|call| {
        call.operation.contains("virtualMachines").then_some(Fault::Refuse(Refusal::Denied))
    });
    let new = add_to_set(&rig, "prod");

    let report = rig.apply(&web).await;

    let reached = reached(&rig, &web);
    assert!(reached.contains(&flexible.node_name) && reached.contains(&new.node_name));
    assert!(report.members_due.is_some() && report.warnings[0].reason == "NodeNotInPool");
}

#[tokio::test]
async fn a_load_balancer_without_nodes_says_what_it_needs() {
    let rig = rig_with(keys(&[("prod", json!({})), ("blue", json!({}))])).await;
    add_to_set(&rig, "prod");
    rig.apply(&on("web", "prod", &[])).await;

    let report = rig.apply(&on("api", "blue", &[])).await;

    let missing = report.members.unwrap().missing.unwrap();
    assert!(missing.contains("load balancer blue") && missing.contains("blue-set"), "{missing}");
}

#[tokio::test]
async fn a_drain_counts_only_on_the_nodes_of_the_services_own_load_balancer() {
    let (rig, [first, second]) = two().await;
    let [web, api] = apply_both(&rig).await;
    let (balancers, cluster) = (rig.provider.load_balancers().unwrap(), rig.cluster());
    for (service, machine) in [(&web, &first), (&api, &second)] {
        let filter = balancers.node_filter(service);
        let counted: Vec<_> = cluster.nodes.iter().filter(|it| filter(it)).collect();
        assert!(matches!(counted[..], [node] if node.name == machine.node_name), "{counted:?}");
    }

    rig.edit_node(&second, |node| {
        node.draining = true;
        node.backend = false;
    });
    let attached = async || {
        let reports = rig.sync(&rig.uids(), Mode::Apply, Scope::Members).await;
        assert!(reports[&web.uid].members.as_ref().unwrap().attached.is_empty());
        reports[&api.uid].members.as_ref().unwrap().attached.get(&second.node_name).cloned()
    };
    assert!(matches!(attached().await, Some(Attached::Pinned(_))));
    assert_eq!(reached(&rig, &api), names(&[&second]));

    let successor = add_to_set(&rig, "blue");
    assert_eq!(attached().await, None);
    assert_eq!(reached(&rig, &api), names(&[&successor]));
}
