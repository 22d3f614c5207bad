//! The Services of aws-load-balancer-controller, under `ServeExternalLoadBalancers`.

use cloud_api::{Mode, Scope, Service, State, Survey, Uid, Want};
use cloud_conformance::service;
use cloud_mocks::cloud::MockCloud;

use crate::scene::*;

fn classed(mut service: Service) -> Service {
    service.class = Some("service.k8s.aws/nlb".into());
    service
}

#[tokio::test]
async fn its_defaults_are_that_controllers_and_a_deletion_leaves_nothing() {
    let (mut rig, _) = scene(SERVE_EXTERNAL).await;
    let service = classed(web(&[NLB]));

    assert_eq!(reasons(&rig.apply(&service).await), NOTHING);

    assert_has(
        &rig,
        &[
            "scheme internal",
            "subnet subnet-0004",
            "setting TargetType=instance",
            "setting HealthCheckIntervalSeconds=10",
            "tag elbv2.k8s.aws/cluster=prod",
            "tag service.k8s.aws/stack=default/web",
            "tag service.k8s.aws/resource=LoadBalancer",
            "tag service.k8s.aws/resource=default/web:80",
            "listener 80 tag service.k8s.aws/resource=80",
            "tag service.k8s.aws/resource=ManagedLBSecurityGroup",
            "tag elbv2.k8s.aws/resource=backend-sg",
        ],
    );
    assert_eq!(count(&rig, "subnet subnet-0002"), 0, "only subnets with the role tag are taken");
    assert_eq!((sources(&rig, &service), reachable(&rig, &service)), (vec!["0.0.0.0/0".into()], 1));
    rig.assert_settled().await;
    rig.delete(&service).await;
    assert_eq!(rig.cloud.leftovers(), NOTHING);
}

#[tokio::test]
async fn each_annotation_reaches_its_setting() {
    let (mut rig, _) = scene(SERVE_EXTERNAL).await;
    let service = web(&[
        EXTERNAL,
        PUBLIC,
        ("name", "shop-front"),
        ("subnets", "subnet-0001, subnet-0002"),
        ("eip-allocations", "eipalloc-1, eipalloc-2"),
        ("additional-resource-tags", "team=web"),
        ("attributes", "load_balancing.cross_zone.enabled=true"),
        ("proxy-protocol", "*"),
        (
            "target-group-attributes",
            "stickiness.enabled=true,deregistration_delay.timeout_seconds=9",
        ),
        ("target-group-attributes.80", "deregistration_delay.timeout_seconds=30"),
        ("listener-attributes.TCP-80", "tcp.idle_timeout.seconds=400"),
        ("healthcheck-protocol", "http"),
        ("healthcheck-success-codes", "200-299"),
        ("inbound-sg-rules-on-private-link-traffic", "off"),
        ("enable-icmp-for-path-mtu-discovery", "on"),
    ]);

    let report = rig.apply(&service).await;

    assert_eq!(reasons(&report), NOTHING);
    assert_has(
        &rig,
        &[
            "network shop-front: scheme internet-facing",
            "subnet-0002 AllocationId=eipalloc-2",
            "network shop-front: tag team=web",
            "attribute load_balancing.cross_zone.enabled=true",
            "proxy_protocol_v2.enabled=true",
            "stickiness.enabled=true",
            "timeout_seconds=30",
            "listener 80 attribute tcp.idle_timeout.seconds=400",
            "Matcher.HttpCode=200-299",
            "OnPrivateLinkTraffic=off",
            "icmp 3 from 0.0.0.0/0",
        ],
    );
    rig.assert_settled().await;

    // The name annotation is read only at creation, so the load balancer must be found by its tags.
    let moved = [
        ("name", "other"),
        ("subnets", "subnet-0001,subnet-0003"),
        ("eip-allocations", "eipalloc-1,eipalloc-3"),
    ];
    assert_eq!(rig.apply(&annotated(service, &moved)).await.state, report.state);
    assert_has(
        &rig,
        &["subnet-0001 AllocationId=eipalloc-1", "subnet-0003 AllocationId=eipalloc-3"],
    );
}

#[tokio::test]
async fn what_is_not_served_is_refused_by_name() {
    let (rig, _) = scene(SERVE_EXTERNAL).await;
    for pair in [
        ("multi-cluster-target-group", "true"),
        ("quic-enabled-ports", "80"),
        ("minimum-load-balancer-capacity", "CapacityUnits=3000"),
        ("disable-nlb-sg", "true"),
        ("nlb-target-type", "pod"),
        ("name", "no_underscores"),
        ("eip-allocations", "eipalloc-1"),
        ("security-groups", "missing"),
        ("proxy-protocol-per-target-group", "http"),
    ] {
        assert_refused(&rig, &web(&[EXTERNAL, pair]), &format!("{PREFIX}{}", pair.0)).await;
    }
    let mut weighted = web(&[EXTERNAL]);
    weighted.annotations.insert("service.beta.kubernetes.io/actions.TCP-80".into(), "{}".into());
    assert_refused(&rig, &weighted, "actions.TCP-80 is not supported").await;
}

#[tokio::test]
async fn a_target_group_that_other_clusters_share_loses_no_member() {
    let (rig, machine) = scene(SERVE_EXTERNAL).await;
    rig.apply(&web(&[EXTERNAL])).await;
    rig.add_node();
    rig.remove_node(&machine);

    let shared = web(&[EXTERNAL, ("multi-cluster-target-group", "true")]);
    assert_refused(&rig, &shared, "is not supported").await;
}

#[tokio::test]
async fn a_name_that_is_taken_is_refused() {
    let (rig, _) = scene(SERVE_EXTERNAL).await;
    let theirs =
        "Name=shop&Type=network&Scheme=internal&SubnetMappings.member.1.SubnetId=subnet-0004";
    rig.cloud.administer("elbv2", "CreateLoadBalancer", theirs);

    assert_refused(&rig, &web(&[EXTERNAL, ("name", "shop")]), "a load balancer shop exists").await;
}

#[tokio::test]
async fn the_users_groups_go_by_id_or_name_and_the_nodes_get_a_rule_only_if_asked() {
    let (rig, _) = scene(SERVE_EXTERNAL).await;
    rig.cloud.add_group("sg-mine", &[("Name", "edge")]);
    let service = web(&[EXTERNAL, ("security-groups", "edge")]);

    rig.apply(&service).await;
    assert_has(&rig, &["group named-sg-mine"]);
    assert_eq!(rig.cloud.rules(NODES), NOTHING);

    rig.apply(&annotated(service.clone(), &[("manage-backend-security-group-rules", "true")]))
        .await;
    assert_eq!(reachable(&rig, &service), 1);

    rig.apply(&service).await;
    assert_eq!(rig.cloud.rules(NODES), NOTHING);
    assert_eq!(count(&rig, "backend-sg"), 0);
}

#[tokio::test]
async fn the_backend_group_stays_while_any_load_balancer_has_it() {
    let (rig, _) = scene(SERVE_EXTERNAL).await;
    let [first, second] = ["a", "b"].map(|name| annotated(service(name, &[80]), &[EXTERNAL]));
    rig.apply(&first).await;
    rig.apply(&second).await;
    let [rule] = &rig.cloud.rules(NODES)[..] else { unreachable!("all share one rule") };

    rig.delete(&first).await;
    assert_eq!(reachable(&rig, &second), 1);

    let backend = rule.strip_prefix("all from ").unwrap();
    let theirs = format!(
        "Name=gateway&Type=network&SubnetMappings.member.1.SubnetId=subnet-0001&SecurityGroups.member.1={backend}"
    );
    rig.cloud.administer("elbv2", "CreateLoadBalancer", &theirs);
    rig.delete(&second).await;
    assert_eq!(count(&rig, "backend-sg"), 1);
}

#[tokio::test]
async fn the_type_cannot_change_and_a_deletion_finds_the_load_balancer_whatever_it_says() {
    let (rig, _) = scene(SERVE_EXTERNAL).await;
    for (old, new) in [(EXTERNAL, NLB), (NLB, EXTERNAL), (EXTERNAL, ("type", ""))] {
        rig.apply(&web(&[old])).await;
        assert_refused(&rig, &web(&[new]), "restore the annotation").await;
        rig.delete(&web(&[new])).await;
        assert_eq!(rig.cloud.leftovers(), NOTHING, "{old:?} to {new:?}");
    }
}

#[tokio::test]
async fn deletion_protection_holds_until_the_annotation_turns_it_off() {
    let (rig, _) = scene(SERVE_EXTERNAL).await;
    let mut service = web(&[EXTERNAL, ("attributes", "deletion_protection.enabled=true")]);
    rig.apply(&service).await;

    service.want = Want::Absent;
    let error = rig.try_apply(&service).await.state.unwrap_err();
    assert!(error.to_string().contains("deletion protection"), "{error}");
    assert_eq!(reachable(&rig, &service), 1);

    rig.delete(&annotated(service, &[("attributes", "deletion_protection.enabled=false")])).await;
    assert_eq!(rig.cloud.leftovers(), NOTHING);
}

#[tokio::test]
async fn a_service_that_is_made_again_keeps_the_load_balancer_that_the_old_one_would_delete() {
    let (rig, _) = scene(SERVE_EXTERNAL).await;
    let (old, mut new) = (web(&[EXTERNAL]), web(&[EXTERNAL]));
    let address = rig.apply(&old).await.state;
    new.uid = Uid::new("0a1b2c3d-1111-2222-3333-444455556666");
    rig.put(&new);

    rig.delete(&old).await;

    assert_eq!(rig.apply(&new).await.state, address);
}

#[tokio::test]
async fn without_the_right_to_read_tags_only_external_services_fail() {
    let (mut rig, _) = scene(SERVE_EXTERNAL).await;
    rig.apply(&web(&[EXTERNAL])).await;
    rig.cloud.enforce_published_policy();
    rig.restart().await;

    rig.apply(&service("plain", &[80])).await;
    assert_refused(&rig, &web(&[EXTERNAL]), "DescribeTags").await;
}

#[tokio::test]
async fn while_the_key_is_off_the_service_is_left_alone() {
    let (rig, _) = scene("").await;
    let uid = rig.put(&classed(web(&[])));

    let reports = rig.sync(std::slice::from_ref(&uid), Mode::Apply, Scope::Everything).await;

    assert_eq!(reports[&uid].state, Ok(State::Elsewhere));
    assert_eq!(take_writes(&rig), NOTHING);
}

#[tokio::test]
async fn orphans_are_what_no_service_of_any_type_has_the_name_of() {
    let (rig, _) = scene(SERVE_EXTERNAL).await;
    rig.apply(&web(&[EXTERNAL])).await;
    rig.edit(|cluster| cluster.services.clear());
    let orphans = async |all: &[&str]| {
        let mut survey = Survey::new(cloud_api::Cluster::clone(&rig.cluster()));
        survey.all_services = Some(all.iter().map(|&name| name.into()).collect());
        let found = rig.provider.inspector().unwrap().orphans(&survey).await.unwrap();
        assert!(found.iter().all(|orphan| orphan.caution.is_some()), "a namesake would adopt them");
        found.into_iter().map(|orphan| orphan.kind).collect::<Vec<_>>()
    };

    assert_eq!(orphans(&["default/web"]).await, NOTHING);
    assert_eq!(orphans(&[]).await, ["network load balancer", "target group", "security group"]);
}
