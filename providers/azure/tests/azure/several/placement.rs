//! Which load balancer a Service goes on.

use std::time::Duration;

use cloud_api::{Labels, Mode, Scope, Service};
use cloud_mocks::cloud::MockCloud;
use cloud_mocks::tap::{Fault, Refusal};
use serde_json::json;
use tokio::time::Instant;

use super::{add_to_set, home, keys, on, reconfigure, refusal, two};
use crate::{INTERNAL, Rig, annotated, plain, rig_with, users_ip};

fn labelled(name: &str, own: &[(&str, &str)], namespace: Option<&[(&str, &str)]>) -> Service {
    let mut service = plain(name);
    service.labels = own.iter().copied().collect();
    service.namespace_labels = namespace.map(|labels| labels.iter().copied().collect::<Labels>());
    service
}

/// `blue` selects Services by their label, and `green` by their Namespace.
async fn selecting() -> Rig {
    let blue = json!({ "serviceLabelSelector": { "matchLabels": { "colour": "blue" } } });
    let green = json!({ "serviceNamespaceSelector": { "matchLabels": { "team": "green" } } });
    let rig = rig_with(keys(&[("prod", json!({})), ("blue", blue), ("green", green)])).await;
    for name in ["prod", "blue", "green"] {
        add_to_set(&rig, name);
    }
    rig
}

#[tokio::test]
async fn a_new_service_takes_a_load_balancer_that_does_not_exist_and_then_the_one_with_fewest_rules()
 {
    let (mut rig, _) = two().await;
    for (name, ports, expected) in [
        ("wide", &[1, 2, 3][..], "prod"),
        ("a", &[80], "blue"),
        ("b", &[80, 443], "blue"),
        ("c", &[80], "prod"),
    ] {
        let service = annotated(name, ports, &[]);
        rig.apply(&service).await;
        assert_eq!(home(&rig, &service), expected, "{name}");
    }
    rig.assert_settled().await;
}

#[tokio::test]
async fn a_load_balancer_that_exists_without_rules_comes_before_a_new_one() {
    let ((rig, _), web) = (two().await, plain("web"));
    let ip = json!({ "publicIPAddress": { "id": users_ip(&rig, "outbound")["id"] } });
    let properties = json!({ "frontendIPConfigurations": [{ "name": "out", "properties": ip }] });
    let balancer = json!({ "sku": { "name": "Standard" }, "properties": properties });
    rig.cloud.put("loadBalancers/blue", balancer);

    rig.apply(&web).await;

    assert_eq!(home(&rig, &web), "blue");
}

#[tokio::test]
async fn a_burst_is_spread_evenly_with_one_write_of_each_load_balancer() {
    let (rig, _) = two().await;
    let inner = |n| annotated(&format!("inner-{n}"), &[80], &[INTERNAL]);
    let services: Vec<_> = (0..20).flat_map(|n| [plain(&format!("web-{n}")), inner(n)]).collect();

    rig.settle(&services.iter().map(|service| rig.put(service)).collect::<Vec<_>>()).await;

    for name in ["prod", "blue", "prod-internal", "blue-internal"] {
        assert_eq!(services.iter().filter(|it| home(&rig, it) == name).count(), 10, "{name}");
    }
    assert_eq!(rig.cloud.tap().count("PUT loadBalancers"), 4);
}

/// With 50 ms for a call and 1 s for an operation, on the paused clock.
#[tokio::test]
async fn four_load_balancers_take_300_services_as_soon_as_one_takes_75() {
    let fill = async |names: &[&str], annotations: &[(&str, &str)]| {
        let entries: Vec<_> = names.iter().map(|name| (*name, json!({}))).collect();
        let rig = rig_with(keys(&entries)).await;
        for name in names {
            add_to_set(&rig, name);
        }
        rig.cloud.tap().set_latency(Duration::from_millis(50));
        let put = |n| rig.put(&annotated(&format!("web-{n}"), &[80], annotations));
        let (due, started) = ((0..75 * names.len()).map(put).collect::<Vec<_>>(), Instant::now());
        assert!(rig.settle(&due).await.values().all(|report| report.state.is_ok()));
        let elapsed = started.elapsed();
        tokio::time::resume();
        elapsed.as_secs_f64()
    };
    for annotations in [&[][..], &[INTERNAL]] {
        let one = fill(&["prod"], annotations).await;
        let four = fill(&["prod", "a", "b", "c"], annotations).await;

        println!("{four:.2} s against {one:.2} s with {annotations:?}");
        assert!(four <= 1.5 * one);
    }
}

#[tokio::test]
async fn a_selector_that_matches_beats_a_load_balancer_without_one() {
    let rig = selecting().await;
    for (service, expected) in [
        (labelled("a", &[("colour", "blue")], Some(&[])), "blue"),
        (labelled("b", &[("colour", "blue")], Some(&[])), "blue"),
        (labelled("c", &[("team", "green")], Some(&[("colour", "blue")])), "prod"),
        (labelled("d", &[], Some(&[("team", "green")])), "green"),
        (labelled("e", &[("colour", "blue")], Some(&[("team", "green")])), "green"),
    ] {
        rig.apply(&service).await;
        assert_eq!(home(&rig, &service), expected, "{service}");
    }
    assert!(rig.provider.load_balancers().unwrap().needs_namespace_labels());
}

#[tokio::test]
async fn the_annotation_narrows_the_choice_and_overrules_no_selector() {
    let rig = selecting().await;
    let mut web = on("web", " PROD, gone", &[]);
    web.labels = [("colour", "blue")].into();

    let report = rig.apply(&web).await;

    assert_eq!(home(&rig, &web), "prod");
    assert!(report.warnings.iter().any(|it| it.message.contains("\"gone\"")), "{report:?}");
    let error = refusal(&rig, &on("api", "blue", &[])).await;
    assert!(error.ends_with("does not match the serviceLabelSelector of blue"), "{error}");
    let error = refusal(&rig, &on("api", "gone", &[])).await;
    assert!(error.ends_with("these are prod, blue, green"), "{error}");
}

#[tokio::test]
async fn unknown_namespace_labels_place_no_service_and_move_none() {
    let rig = selecting().await;
    rig.apply(&labelled("green", &[], Some(&[("team", "green")]))).await;
    rig.apply(&labelled("other", &[], Some(&[]))).await;
    crate::follow_to_the_end(&rig).await;

    for name in ["green", "other"] {
        assert_eq!(rig.apply(&labelled(name, &[], None)).await.changes, [], "{name}");
    }
    let error = refusal(&rig, &labelled("new", &[], None)).await;
    assert!(error.contains("the labels of the Namespace default"), "{error}");
}

#[tokio::test]
async fn a_load_balancer_that_allows_no_placement_keeps_its_services_and_takes_no_more() {
    let ((mut rig, _), old) = (two().await, on("old", "blue", &[]));
    rig.apply(&old).await;
    let closed = json!({ "allowServicePlacement": false });
    reconfigure(&mut rig, &[("prod", json!({})), ("blue", closed)]).await;

    for name in ["a", "b"] {
        rig.apply(&plain(name)).await;
        assert_eq!(home(&rig, &plain(name)), "prod");
    }
    rig.apply(&annotated("old", &[443], &[INTERNAL])).await;

    assert_eq!(home(&rig, &old), "blue-internal");
    assert!(refusal(&rig, &on("c", "blue", &[])).await.contains("allowServicePlacement: false"));
}

#[tokio::test]
async fn services_that_share_an_address_share_a_load_balancer() {
    let (rig, _) = two().await;
    users_ip(&rig, "mine");
    let public = [("azure-pip-name", "mine")];
    let private = [INTERNAL, ("azure-load-balancer-ipv4", "10.224.9.9")];
    for (stem, annotations) in [("public", &public[..]), ("private", &private)] {
        let [a, b, c] = [1, 2, 3].map(|n| annotated(&format!("{stem}-{n}"), &[n], annotations));

        let together = rig.settle(&[rig.put(&a), rig.put(&b)]).await;
        rig.apply(&c).await;

        assert!(together.values().all(|report| report.state.is_ok()), "{together:?}");
        assert_eq!([home(&rig, &b), home(&rig, &c)], [home(&rig, &a), home(&rig, &a)]);
    }
    assert!(rig.cloud.tap().calls().iter().all(|call| call.status != 400));
}

#[tokio::test]
async fn an_address_on_a_load_balancer_that_does_not_take_the_service_is_refused() {
    let rig = selecting().await;
    let first = labelled("first", &[("colour", "blue")], Some(&[]));
    rig.apply(&first).await;
    let mut second = labelled("second", &[], Some(&[]));
    second.load_balancer_ip = Some(rig.balancer(&first).address);

    assert!(refusal(&rig, &second).await.contains("is on the load balancer blue"));
    second.annotations = on("second", "prod", &[]).annotations;
    assert!(refusal(&rig, &second).await.contains("cannot be combined with a requested address"));
}

#[tokio::test]
async fn a_service_waits_for_no_load_balancer_but_its_own() {
    let (rig, _) = two().await;
    rig.apply(&on("old", "prod", &[])).await;
    rig.cloud.hold("loadBalancers/prod", Duration::from_secs(100));
    let (web, started) = (on("web", "blue", &[]), Instant::now());
    let stuck = annotated("old", &[443], &[(super::ON, "prod")]);

    // The first step also moves a Node off `prod`, and the last releases a public IP.
    let others = async {
        rig.apply(&web).await;
        rig.apply(&on("api", "blue", &[])).await;
        rig.delete(&web).await;
        started.elapsed()
    };
    let (_, elapsed) = tokio::join!(rig.apply(&stuck), others);

    assert!(elapsed < Duration::from_secs(20), "{elapsed:?}");
    assert!(rig.balancer(&stuck).listeners.contains_key(&443));
}

#[tokio::test]
async fn a_load_balancer_that_refuses_writes_fails_only_its_own_services() {
    let (rig, _) = two().await;
    rig.cloud.tap().inject(|call| {
        (call.write && call.target == "blue").then_some(Fault::Refuse(Refusal::Denied))
    });
    let due = [on("web", "prod", &[]), on("api", "blue", &[])].map(|service| rig.put(&service));

    let reports = rig.settle(&due).await;

    assert!(reports[&due[0]].state.is_ok() && reports[&due[1]].state.is_err(), "{reports:?}");
}

#[tokio::test]
async fn a_dry_run_places_a_service_where_it_then_goes() {
    let ((rig, _), web) = (two().await, plain("web"));
    rig.apply(&plain("old")).await;
    rig.cloud.tap().forget();

    let planned = rig.sync(&[rig.put(&web)], Mode::DryRun, Scope::Everything).await;

    assert_eq!(rig.cloud.tap().writes(), []);
    let mut created = planned[&web.uid].changes.iter().filter(|it| it.kind == "load balancer");
    rig.apply(&web).await;
    assert_eq!(created.next().unwrap().name, home(&rig, &web));
}
