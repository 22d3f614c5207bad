//! Text and sizes that nobody should send.

use std::collections::BTreeMap;

use cloud_api::{ErrorKind, ProviderFactory};
use cloud_conformance::limits::{apply_meaningful_text, feed_random_text};
use cloud_conformance::search::scenarios::web;
use cloud_controller_aws::Aws;
use cloud_mocks::cloud::MockCloud;

use crate::rig;
use crate::scene;

#[tokio::test]
async fn no_annotation_changes_a_path_or_reaches_a_filter() {
    let rig = rig().await;
    rig.add_node();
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
