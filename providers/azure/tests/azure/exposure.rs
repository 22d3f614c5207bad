//! An annotation that asks for less exposure is honoured, or the Service is refused.

use cloud_api::{ErrorKind, IpFamily, Service};
use cloud_mocks::cloud::MockCloud;

use crate::{DENY, INTERNAL, NO_FLOATING_IP, annotated, plain, rig, sources};

const RANGE: (&str, &str) = ("azure-allowed-ip-ranges", "10.9.0.0/16");
const TAG: (&str, &str) = ("azure-allowed-service-tags", "AzureCloud");
const NO_NSG: (&str, &str) = ("azure-disable-load-balancer-nsg-rule", "true");
const HA_PORTS: (&str, &str) = ("azure-load-balancer-enable-high-availability-ports", "true");
const SUBNET: (&str, &str) = ("azure-load-balancer-internal-subnet", "other");
const AWS_INTERNAL: (&str, &str) = ("aws-load-balancer-scheme", "internal");

fn web(annotations: &[(&str, &str)]) -> Service {
    annotated("web", &[80, 443], annotations)
}

#[tokio::test]
async fn a_restriction_that_would_have_no_effect_is_refused_before_any_write() {
    let rig = rig().await;
    let mut other_prefix = plain("web");
    other_prefix.annotations.insert(format!("service.kubernetes.io/{}", INTERNAL.0), "true".into());
    let mut dual = web(&[INTERNAL, DENY, RANGE]);
    dual.ip_families.push(IpFamily::V6);
    let mut unguarded = web(&[NO_NSG, NO_FLOATING_IP]);
    unguarded.source_ranges = vec![RANGE.1.into()];
    for (service, words) in [
        (web(&[(INTERNAL.0, "True")]), "\"True\" is not"),
        (web(&[(INTERNAL.0, "yes")]), "\"yes\" is not"),
        (web(&[INTERNAL, RANGE, (DENY.0, "yes")]), "source-ranges: \"yes\" is not"),
        (web(&[(NO_NSG.0, "1")]), "nsg-rule: \"1\" is not"),
        (web(&[("port_443_no_lb_rule", "ture")]), "port_443_no_lb_rule: \"ture\" is not"),
        (web(&[("azure-load-balancer-internl", "true")]), "did you mean"),
        (web(&[("azure-allowed-ip-range", RANGE.1)]), "did you mean"),
        (web(&[("loadbalancer-source-ranges", RANGE.1)]), "did you mean"),
        (web(&[("port_443_no-lb-rule", "true")]), "did you mean"),
        (other_prefix, "did you mean"),
        (web(&[SUBNET]), "asks for an internal load balancer"),
        (web(&[AWS_INTERNAL]), "asks for an internal load balancer"),
        (web(&[INTERNAL, DENY]), "denies nothing without source ranges"),
        (web(&[INTERNAL, DENY, TAG]), "denies nothing without source ranges"),
        (web(&[NO_NSG, RANGE]), "needs security rules"),
        (web(&[NO_NSG, TAG]), "needs security rules"),
        (unguarded, "needs security rules"),
        (web(&[INTERNAL, HA_PORTS, ("port_443_no_lb_rule", "true")]), "cannot close a port"),
        (web(&[INTERNAL, DENY, RANGE, HA_PORTS, NO_FLOATING_IP]), "would not take effect"),
        (dual, "would not take effect"),
    ] {
        let error = rig.try_apply(&service).await.state.unwrap_err();

        assert!(error.to_string().contains(words), "{:?}: {error}", service.annotations);
        assert_eq!(error.kind(), ErrorKind::Invalid);
        assert_eq!(rig.cloud.tap().writes(), []);
    }
}

#[tokio::test]
async fn what_leaves_no_doubt_is_served() {
    let rig = rig().await;
    for (annotations, is_internal) in [
        (&[(INTERNAL.0, "false"), SUBNET, AWS_INTERNAL][..], false),
        (&[("azure-load-balancer-internl", "false"), (DENY.0, "False")], false),
        (&[INTERNAL, AWS_INTERNAL, ("azure-load-balancer-internl", "true")], true),
        (&[INTERNAL, ("port_8080_no_lb_rule", "true")], true),
    ] {
        rig.apply(&web(annotations)).await;

        assert_eq!(rig.balancer(&web(&[])).internal, is_internal, "{annotations:?}");
    }
}

#[tokio::test]
async fn a_mistake_in_an_edit_leaves_the_restriction_in_force() {
    let rig = rig().await;
    rig.apply(&web(&[INTERNAL, DENY, RANGE])).await;
    rig.cloud.tap().forget();

    let report = rig.try_apply(&web(&[INTERNAL, (DENY.0, "ture"), RANGE])).await;

    assert!(report.state.is_err());
    assert_eq!(rig.cloud.tap().writes(), []);
    assert_eq!(sources(&rig, &web(&[]), 80), [RANGE.1]);
}
