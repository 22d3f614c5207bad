//! The guarantees of `LoadBalancers`.

#![allow(missing_docs, reason = "each name is the sentence that it checks")]

use std::collections::BTreeSet;

use cloud_api::{Action, ErrorKind, Mode, Scope, Service, State, Want};
use cloud_mocks::cloud::{Machine, MockCloud};

use crate::{Rig, service};

fn names(machines: &[&Machine]) -> BTreeSet<String> {
    machines.iter().map(|machine| machine.node_name.clone()).collect()
}

fn restricted(name: &str, range: &str) -> Service {
    let mut service = service(name, &[80]);
    service.source_ranges = vec![range.into()];
    service
}

/// Sets up one Node and a fully synced Service on port 80.
async fn serving(rig: &Rig<impl MockCloud>) -> (Machine, Service) {
    let (machine, web) = (rig.add_node(), service("web", &[80]));
    rig.apply(&web).await;
    (machine, web)
}

pub async fn a_service_gets_a_load_balancer_that_reaches_its_backends(rig: Rig<impl MockCloud>) {
    let (one, two, excluded) = (rig.add_node(), rig.add_node(), rig.add_node());
    rig.edit_node(&excluded, |node| node.backend = false);
    let web = service("web", &[80, 443]);

    let report = rig.apply(&web).await;

    let balancer = rig.balancer(&web);
    let Ok(State::Ready(ingress)) = report.state else { unreachable!() };
    assert_eq!(ingress[0].to_string(), balancer.address);
    assert!(report.changes.iter().any(|change| change.action == Action::Create));
    assert_eq!(Vec::from_iter(balancer.listeners.keys()), [&80, &443]);
    for listener in balancer.listeners.values() {
        assert_eq!(listener.members, names(&[&one, &two]));
        assert_eq!(listener.reachable, listener.members);
        assert_eq!(Vec::from_iter(&listener.sources), ["0.0.0.0/0"]);
    }
}

pub async fn a_settled_service_is_not_written_again_even_after_a_restart(
    mut rig: Rig<impl MockCloud>,
) {
    let (_, web) = serving(&rig).await;
    rig.apply(&restricted("admin", "203.0.113.0/24")).await;
    rig.cloud.tap().forget();

    assert_eq!(rig.apply(&web).await.changes, []);
    rig.follow_nodes().await;

    assert_eq!(rig.cloud.tap().writes(), []);
    rig.assert_settled().await;
}

pub async fn a_dry_run_writes_nothing_and_lists_what_is_then_done(rig: Rig<impl MockCloud>) {
    rig.add_node();
    let mut absent = service("web", &[443]);
    absent.want = Want::Absent;
    for web in [service("web", &[80]), service("web", &[443]), absent] {
        let due = [rig.put(&web)];
        rig.cloud.tap().forget();

        let planned = rig.sync(&due, Mode::DryRun, Scope::Everything).await;

        assert_eq!(rig.cloud.tap().writes(), []);
        let done = rig.settle(&due).await;
        // A name can contain a value that the cloud has not assigned yet, so compare only the
        // kinds.
        let [planned, done] = [planned, done].map(|reports| {
            BTreeSet::from_iter(
                reports[&web.uid].changes.iter().map(|c| (c.action, c.kind.clone())),
            )
        });
        assert!(!planned.is_empty());
        assert_eq!(planned, done);
    }
}

pub async fn changing_ports_keeps_the_address(mut rig: Rig<impl MockCloud>) {
    let (machine, web) = serving(&rig).await;
    let before = rig.balancer(&web);

    rig.apply(&service("web", &[443, 8080])).await;

    let after = rig.balancer(&web);
    assert_eq!(after.address, before.address);
    assert_eq!(Vec::from_iter(after.listeners.keys()), [&443, &8080]);
    assert_eq!(after.listeners[&8080].reachable, names(&[&machine]));
    rig.assert_settled().await;
}

pub async fn members_follow_the_nodes(mut rig: Rig<impl MockCloud>) {
    let (old, web) = serving(&rig).await;
    let new = rig.add_node();
    rig.remove_node(&old);

    rig.follow_nodes().await;

    let listener = &rig.balancer(&web).listeners[&80];
    assert_eq!(listener.members, names(&[&new]));
    assert_eq!(listener.reachable, listener.members);
    rig.assert_settled().await;
}

pub async fn a_members_sync_creates_nothing(rig: Rig<impl MockCloud>) {
    rig.add_node();
    rig.put(&service("web", &[80]));

    rig.follow_nodes().await;

    assert_eq!(rig.cloud.tap().writes(), []);
}

pub async fn a_cluster_without_nodes_empties_no_pool(rig: Rig<impl MockCloud>) {
    let (machine, web) = serving(&rig).await;
    let before = rig.balancer(&web);
    rig.remove_node(&machine);

    rig.follow_nodes().await;
    rig.apply(&web).await;

    assert_eq!(rig.balancer(&web), before);
}

pub async fn an_invalid_service_keeps_its_settings_follows_the_nodes_and_can_be_deleted(
    rig: Rig<impl MockCloud>,
) {
    let first = rig.add_node();
    rig.apply(&restricted("web", "203.0.113.0/24")).await;
    let mut broken = restricted("web", "everyone");
    broken.ports = service("web", &[443]).ports;

    let second = rig.add_node();
    let report = rig.try_apply(&broken).await;
    assert_eq!(report.state.unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(rig.balancer(&broken).listeners[&80].members, names(&[&first, &second]));

    rig.remove_node(&first);
    rig.follow_nodes().await;
    rig.apply(&service("other", &[80])).await;
    let listeners = rig.balancer(&broken).listeners;
    assert_eq!(Vec::from_iter(listeners.keys()), [&80]);
    assert_eq!(Vec::from_iter(&listeners[&80].sources), ["203.0.113.0/24"]);
    assert_eq!(listeners[&80].reachable, names(&[&second]));

    rig.delete(&broken).await;
    rig.delete(&service("other", &[80])).await;
    assert_eq!(rig.cloud.leftovers(), [""; 0]);
}

pub async fn a_bad_source_range_creates_nothing_and_holds_up_no_other(rig: Rig<impl MockCloud>) {
    rig.add_node();
    let (bad, good) = (restricted("bad", "10.0.0.0/33"), service("good", &[80]));

    let reports = rig.settle(&[rig.put(&bad), rig.put(&good)]).await;

    let error = reports[&bad.uid].state.clone().unwrap_err();
    assert!(error.to_string().contains("10.0.0.0/33"), "{error}");
    assert_eq!(rig.cloud.balancer(bad.uid.as_str()), None);
    assert!(matches!(reports[&good.uid].state, Ok(State::Ready(_))));
}

pub async fn a_service_that_is_not_due_or_not_listed_is_left_alone(rig: Rig<impl MockCloud>) {
    let (_, edited) = serving(&rig).await;
    let unlisted = restricted("unlisted", "203.0.113.0/24");
    rig.apply(&unlisted).await;
    let before = [rig.balancer(&edited), rig.balancer(&unlisted)];
    rig.put(&service("web", &[443]));
    rig.edit(|cluster| drop(cluster.services.remove(&unlisted.uid)));

    let other = service("other", &[80]);
    rig.apply(&other).await;
    rig.delete(&other).await;

    assert_eq!([rig.balancer(&edited), rig.balancer(&unlisted)], before);
}

pub async fn overlapping_calls_all_get_their_answers(mut rig: Rig<impl MockCloud>) {
    let machine = rig.add_node();
    let services: Vec<_> = (0..8).map(|n| service(&format!("web-{n}"), &[80])).collect();

    futures::future::join_all(services.iter().map(|service| rig.apply(service))).await;

    for service in &services {
        assert_eq!(rig.balancer(service).listeners[&80].reachable, names(&[&machine]));
    }
    rig.assert_settled().await;
}

pub async fn deleting_everything_leaves_nothing(rig: Rig<impl MockCloud>) {
    let (_, public) = serving(&rig).await;
    let mut internal = restricted("internal", "10.0.0.0/8");
    let (key, value) = rig.cloud.internal_annotation();
    internal.annotations.insert(key.into(), value.into());
    rig.apply(&internal).await;
    assert!(rig.balancer(&internal).internal && !rig.balancer(&public).internal);
    assert_ne!(rig.cloud.leftovers(), [""; 0]);

    rig.delete(&public).await;
    rig.delete(&internal).await;

    assert_eq!(rig.cloud.leftovers(), [""; 0]);
}

pub async fn deleting_what_never_existed_writes_nothing(rig: Rig<impl MockCloud>) {
    rig.add_node();

    let report = rig.delete(&service("web", &[80])).await;

    assert_eq!(report.changes, []);
    assert_eq!(rig.cloud.tap().writes(), []);
}
