//! Malformed and oversized input, and Azure's quotas.

use std::time::{Duration, Instant};

use cloud_api::{ConfigFile, ErrorKind, ProviderFactory, RouteRequest, Setup};
use cloud_conformance::limits::{
    apply_meaningful_text, create_with_meaningful_text, feed_random_storage_text, feed_random_text,
};
use cloud_controller_azure::Azure;
use cloud_mocks::azure::{MockAzure, SECRET};
use cloud_mocks::cloud::MockCloud;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::json;

use crate::places::Stub;
use crate::{INTERNAL, LINK, Rig, add, annotated, plain, rig};

fn forbid_meaningful_text(rig: &Rig) {
    rig.cloud.tap().overhear(|request| {
        let uri = request.uri().to_string();
        assert!(!["evil", "..", "*", "%2A"].iter().any(|text| uri.contains(text)), "{uri}");
    });
}

#[tokio::test]
async fn no_annotation_changes_a_path_or_a_query() {
    let rig = rig().await;
    forbid_meaningful_text(&rig);
    let (mut linked, mut others) = (Azure::default().reference().annotations, Vec::new());
    others
        .extend(linked.extract_if(.., |s| !s.name.contains("-pls-") && !s.name.contains("subnet")));

    apply_meaningful_text(&rig, &plain("web"), &others).await;
    apply_meaningful_text(&rig, &annotated("link", &[80], &[INTERNAL, LINK]), &linked).await;

    assert_ne!(rig.cloud.tap().count("PUT privateLinkServices"), 0);
}

#[tokio::test]
async fn no_annotation_node_name_or_provider_id_causes_a_panic() {
    let base = annotated("web", &[80], &[INTERNAL, LINK]);
    feed_random_text(&rig().await, &base, &Azure::default().reference().annotations).await;
}

fn connect(text: &str) -> cloud_api::Result<()> {
    let mut setup = Setup::new("prod");
    setup.config = Some(ConfigFile::new("azure.json", text));
    let azure = Azure::default().with_transport(Stub::default());
    futures::executor::block_on(azure.connect(&setup)).map(drop)
}

#[tokio::test]
async fn no_config_causes_a_panic_or_shows_its_secret() {
    let cloud = MockAzure::in_process();
    let clean = cloud.config_with(json!({ "resourceManagerEndpoint": null }));
    let junk = r#"(\PC|[\[\]{}:,"'&*!|>#\n\t =-]|[0-9]{1,20}){0,10}"#;
    let damaged = (0..clean.len(), 0..9usize, junk).prop_map(|(at, cut, junk)| {
        format!("{}{junk}{}", &clean[..at], clean.get(at + cut..).unwrap_or_default())
    });
    let keys = Azure::default().reference().config;
    let odd = (prop::sample::select(keys), junk).prop_map(|(key, junk)| {
        cloud.config_with(json!({ "resourceManagerEndpoint": null, key.name: junk }))
    });

    let config =
        Config { failure_persistence: None, rng_seed: RngSeed::Fixed(0), ..Config::default() };
    let outcome = TestRunner::new(config).run(&prop_oneof![damaged, odd], |text| {
        prop_assert!(!connect(&text).is_err_and(|error| error.to_string().contains(SECRET)));
        Ok(())
    });

    outcome.unwrap();
}

#[tokio::test]
async fn a_config_that_is_too_large_or_too_deep_is_refused_at_once() {
    let laughs = (1..30).map(|n| format!("k{n}: &k{n} [*k{0}, *k{0}, *k{0}]\n", n - 1));
    for (text, reason) in [
        (" ".repeat((1 << 20) + 1), "larger than 1 mib"),
        (format!("a: {}{}", "[".repeat(40), "]".repeat(40)), "depth"),
        (format!("a: {}", "[".repeat(500_000)), "line 1"),
        (format!("k0: &k0 [a]\n{}", String::from_iter(laughs)), "line"),
    ] {
        let started = Instant::now();
        let error = connect(&text).unwrap_err().to_string();
        assert!(
            error.starts_with("azure.json: ") && error.to_lowercase().contains(reason),
            "{error}"
        );
        assert!(started.elapsed() < Duration::from_secs(10), "{reason}: {:?}", started.elapsed());
    }
}

#[tokio::test]
async fn a_full_route_table_refuses_only_the_routes_that_do_not_fit() {
    let rig = rig().await;
    rig.cloud.edit("routeTables/routes", |table| {
        for n in 0..399 {
            let properties = json!({ "addressPrefix": format!("172.16.{}.{}/32", n / 200, n % 200), "nextHopType": "None" });
            add(table, "routes", json!({ "name": format!("theirs-{n}"), "properties": properties }));
        }
    });
    for range in ["10.244.0.0/24", "10.244.1.0/24"] {
        rig.edit_node(&rig.add_node(), |node| node.pod_cidrs = vec![range.parse().unwrap()]);
    }
    let request =
        RouteRequest::new(rig.cluster().nodes.clone(), vec!["10.244.0.0/16".parse().unwrap()]);

    let report = rig.provider.routes().unwrap().sync(&request).await.unwrap();

    let errors = Vec::from_iter(report.nodes.into_values().filter_map(Result::err));
    assert!(matches!(&errors[..], [error] if error.kind() == ErrorKind::Exhausted), "{errors:?}");
    assert_eq!(rig.cloud.routes().len(), 1);
}

#[tokio::test]
async fn a_service_with_more_rules_than_a_load_balancer_holds_is_refused_alone() {
    let rig = rig().await;
    let wide = annotated("wide", &Vec::from_iter(1..=1501), &[INTERNAL]);
    let due = [rig.put(&wide), rig.put(&annotated("web", &[8080], &[INTERNAL]))];

    let reports = rig.settle(&due).await;

    let error = reports[&due[0]].state.as_ref().unwrap_err();
    assert!(error.to_string().contains("LoadBalancerRuleCountLimitReached"), "{error}");
    assert_eq!(error.kind(), ErrorKind::Exhausted);
    assert!(reports[&due[1]].state.is_ok());
    assert!(rig.cloud.tap().count("PUT loadBalancers") <= 3);
}

#[tokio::test]
async fn no_storage_parameter_changes_a_path_or_a_filter() {
    let rig = crate::disks::rig().await;
    forbid_meaningful_text(&rig);

    for kind in ["disk", "file"] {
        create_with_meaningful_text(&rig, kind).await;
    }
}

#[tokio::test]
async fn no_storage_parameter_or_volume_id_causes_a_panic() {
    let rig = crate::disks::rig().await;
    for kind in ["disk", "file"] {
        feed_random_storage_text(&rig, kind).await;
    }
}
