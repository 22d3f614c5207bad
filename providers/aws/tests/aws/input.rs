//! Malformed and oversized input.

use std::collections::BTreeMap;

use cloud_api::{ErrorKind, ProviderFactory};
use cloud_conformance::Rig;
use cloud_conformance::limits::{
    apply_meaningful_text, create_with_meaningful_text, feed_random_storage_text, feed_random_text,
};
use cloud_conformance::search::scenarios::web;
use cloud_controller_aws::Aws;
use cloud_mocks::aws::MockAws;
use cloud_mocks::cloud::MockCloud;

use crate::rig;
use crate::scene;

fn forbid_meaningful_text(rig: &Rig<MockAws>) {
    rig.cloud.tap().overhear(|request| {
        assert_eq!(request.uri().path_and_query().unwrap(), "/");
        let body = String::from_utf8_lossy(request.body());
        let parameters = BTreeMap::from_iter(body.split('&').filter_map(|p| p.split_once('=')));
        for (name, value) in parameters.iter().filter(|(name, _)| name.starts_with("Filter")) {
            assert!(
                !["evil", "*", "%2A", "%3F"].iter().any(|t| value.contains(t)),
                "{name}={value}"
            );
        }
    });
}

#[tokio::test]
async fn no_annotation_changes_a_path_or_reaches_a_filter() {
    let rig = rig().await;
    rig.add_node();
    forbid_meaningful_text(&rig);

    apply_meaningful_text(&rig, &scene::web(&[]), &Aws::default().reference().annotations).await;

    assert_ne!(rig.cloud.tap().count("DescribeSecurityGroups"), 0);
}

#[tokio::test]
async fn no_annotation_node_name_or_provider_id_causes_a_panic() {
    let (rig, table) = (rig().await, Aws::default().reference().annotations);
    for kind in ["", "nlb"] {
        feed_random_text(&rig, &scene::web(&[("type", kind)]), &table).await;
    }
}

#[tokio::test]
async fn more_ranges_than_a_group_holds_are_refused_and_the_old_ones_stay() {
    let rig = rig().await;
    rig.apply(&web(&[80], &["203.0.113.0/24"])).await;
    let ranges = Vec::from_iter((0..61).map(|n| format!("198.18.{n}.0/24")));
    let wide = web(&[80], &Vec::from_iter(ranges.iter().map(String::as_str)));

    let error = rig.try_apply(&wide).await.state.unwrap_err();

    assert_eq!(error.kind(), ErrorKind::Exhausted);
    assert!(error.to_string().contains("RulesPerSecurityGroupLimitExceeded"), "{error}");
    assert_eq!(Vec::from_iter(&rig.balancer(&wide).listeners[&80].sources), ["203.0.113.0/24"]);
}

#[tokio::test]
async fn a_limit_that_aws_never_raises_is_refused_before_any_write() {
    let rig = rig().await;
    let tagged = |count| {
        let tags = Vec::from_iter((0..count).map(|n| format!("k{n}=v")));
        scene::web(&[("additional-resource-tags", &tags.join(","))])
    };
    let with_ports = |count: u16| {
        let mut service = scene::web(&[("type", "nlb")]);
        service.ports = web(&Vec::from_iter(1..=count), &[]).ports;
        service
    };

    for (service, said) in [
        (with_ports(51), "51 listeners; AWS allows 50"),
        (tagged(49), "51 tags, ours included; AWS allows 50"),
    ] {
        let error = rig.try_apply(&service).await.state.unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(said), "{error}");
    }

    assert_eq!(rig.cloud.tap().writes(), []);
    for largest in [with_ports(50), tagged(48)] {
        rig.apply(&largest).await;
        rig.delete(&largest).await;
    }
}

#[tokio::test]
async fn no_storage_parameter_changes_a_path_or_a_filter() {
    let rig = crate::ebs::rig().await;
    forbid_meaningful_text(&rig);

    create_with_meaningful_text(&rig, "disk").await;
}

#[tokio::test]
async fn no_storage_parameter_or_volume_id_causes_a_panic() {
    let rig = crate::ebs::rig().await;
    feed_random_storage_text(&rig, "disk").await;
}
