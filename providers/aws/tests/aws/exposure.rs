//! An annotation that asks for less exposure is honoured, or the Service is refused.

use cloud_api::{Port, Protocol};
use cloud_mocks::cloud::MockCloud;

use crate::scene::*;

const OFFICE: &str = "203.0.113.0/24";
const KINDS: [Pairs; 3] = [&[], &[NLB], &[EXTERNAL, PUBLIC]];

#[tokio::test]
async fn either_annotation_for_the_scheme_makes_every_kind_internal() {
    let (rig, _) = scene(SERVE_EXTERNAL).await;
    for kind in [("type", ""), NLB, EXTERNAL] {
        for asked in [("scheme", "internal"), ("internal", "true")] {
            let service = web(&[kind, asked]);
            assert_eq!(reasons(&rig.apply(&service).await), NOTHING);
            assert!(rig.balancer(&service).internal, "{kind:?} with {asked:?}");
            rig.delete(&service).await;
        }
    }
}

#[tokio::test]
async fn a_scheme_that_is_mistyped_or_contradicted_never_gives_a_public_load_balancer() {
    let (rig, _) = scene(SERVE_EXTERNAL).await;
    for kind in [("type", ""), NLB, EXTERNAL] {
        assert_refused(&rig, &web(&[kind, ("scheme", "private")]), "is not internal or").await;
    }
    assert_refused(&rig, &web(&[EXTERNAL, PUBLIC, ("internal", "true")]), "contradicts").await;

    let service = web(&[NLB, PUBLIC, ("internal", "true")]);
    rig.apply(&service).await;
    assert!(rig.balancer(&service).internal);
}

#[tokio::test]
async fn a_public_load_balancer_that_is_asked_to_be_internal_opens_no_further_port() {
    let (rig, _) = scene("").await;
    for kind in [("type", ""), NLB] {
        rig.apply(&web(&[kind])).await;
        let mut service = web(&[kind, ("scheme", "internal")]);
        assert!(rig.apply(&service).await.warnings[0].is_unmet);

        service.ports.push(Port::new(Protocol::Tcp, 9090, Some(30090)));
        assert_refused(&rig, &service, "only a new Service can be internal").await;
        rig.delete(&service).await;
    }
}

#[tokio::test]
async fn prefix_lists_take_the_place_of_the_whole_internet_on_every_kind() {
    let (rig, _) = scene(SERVE_EXTERNAL).await;
    for kind in KINDS {
        let service = annotated(web(kind), &[("security-group-prefix-lists", "pl-1, pl-2")]);
        rig.apply(&service).await;
        assert_eq!(sources(&rig, &service), ["pl-1", "pl-2"], "{kind:?}");
        assert_eq!(reachable(&rig, &service), 1);

        rig.apply(&from(&service, &[OFFICE])).await;
        assert_eq!(sources(&rig, &service), [OFFICE, "pl-1", "pl-2"]);
        rig.delete(&service).await;
        assert_eq!(rig.cloud.leftovers(), NOTHING);
    }
}

#[tokio::test]
async fn source_ranges_beside_the_users_own_groups_are_refused() {
    let (rig, _) = scene(SERVE_EXTERNAL).await;
    rig.cloud.add_group("sg-mine", &[]);
    for kind in [KINDS[0], KINDS[2]] {
        let service = annotated(from(&web(kind), &[OFFICE]), &[("security-groups", "sg-mine")]);
        assert_refused(&rig, &service, "security groups are yours").await;
    }
}

#[tokio::test]
async fn an_nlb_gets_the_users_groups_whatever_the_mode() {
    let (rig, _) = scene("").await;
    rig.cloud.add_group("sg-mine", &[]);

    rig.apply(&web(&[NLB, ("security-groups", "sg-mine")])).await;

    assert_has(&rig, &["group named-sg-mine"]);
}

#[tokio::test]
async fn an_nlb_whose_nodes_cannot_enforce_its_ranges_gets_a_group_that_does() {
    let (mut rig, _) = scene("").await;
    let hidden = ("target-group-attributes", "preserve_client_ip.enabled=false");
    for (keys, pairs) in [
        ("", &[NLB, hidden][..]),
        ("", &[NLB, ("ip-address-type", "dualstack")]),
        ("DisableSecurityGroupIngress = true", &[NLB]),
    ] {
        configure(&mut rig, keys).await;
        let service = from(&web(pairs), &[OFFICE]);
        rig.apply(&service).await;
        assert_has(&rig, &["description [k8s] Managed SecurityGroup for LoadBalancer"]);
        assert_eq!(sources(&rig, &service), [OFFICE]);
        rig.delete(&service).await;
    }
}

#[tokio::test]
async fn an_nlb_without_a_group_does_not_turn_dual_stack_while_it_has_ranges() {
    let (rig, _) = scene("").await;
    let service = from(&web(&[NLB]), &[OFFICE]);
    rig.apply(&service).await;

    let service = annotated(service, &[("ip-address-type", "dualstack")]);
    assert_refused(&rig, &service, "has no security group").await;
}

#[tokio::test]
async fn an_nlb_that_stays_dual_stack_without_the_annotation_cannot_enforce_ranges_either() {
    let (rig, _) = scene("").await;
    rig.apply(&web(&[NLB])).await;
    rig.apply(&web(&[NLB, ("ip-address-type", "dualstack")])).await;

    let report = rig.apply(&from(&web(&[NLB]), &[OFFICE])).await;

    assert_eq!(reasons(&report), ["SourceRangesIgnored"]);
}

#[tokio::test]
async fn a_classic_load_balancer_that_is_exposed_too_much_still_gets_a_new_certificate() {
    let (rig, _) = scene("").await;
    rig.cloud.add_group("sg-mine", &[]);
    for (from_the_start, later) in [
        (("security-groups", "sg-mine"), ("security-group-prefix-lists", "pl-1")),
        (("type", ""), ("internal", "true")),
    ] {
        rig.apply(&web(&[from_the_start, CERTIFICATE])).await;
        let service = web(&[from_the_start, later, ("ssl-cert", "arn:renewed")]);

        assert!(rig.apply(&service).await.warnings[0].is_unmet);

        assert_has(&rig, &["SSLCertificateId=arn:renewed"]);
        rig.delete(&service).await;
    }
}

#[tokio::test]
async fn a_restriction_whose_name_is_misspelt_gives_no_open_load_balancer() {
    let (rig, _) = scene(SERVE_EXTERNAL).await;
    for kind in KINDS {
        let lists = annotated(web(kind), &[("security-group-prefix-list", "pl-1")]);
        assert_refused(&rig, &lists, "did you mean").await;
        let mut ranges = web(kind);
        let name = "service.beta.kubernetes.io/load-balancer-source-range";
        ranges.annotations.insert(name.into(), OFFICE.into());
        assert_refused(&rig, &ranges, "source-ranges?").await;
    }
    assert_refused(&rig, &web(&[("schema", "internal")]), "scheme?").await;

    let harmless = web(&[("schema", "internet-facing")]);
    assert_eq!(reasons(&rig.apply(&harmless).await), ["UnknownAnnotation"]);
}
