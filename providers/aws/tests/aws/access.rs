//! How the provider finds its credentials, region and VPC, and what it does with few permissions.

use cloud_api::{ConfigFile, ErrorKind, Node, Purpose, TrafficPolicy};
use cloud_conformance::service;
use cloud_mocks::aws::Metadata;
use cloud_mocks::cloud::MockCloud;

use crate::scene::*;

const ROLE: &str = "arn:aws:iam::210987654321:role/controller";
const SOURCE: &str = "arn:aws:eks:us-east-1:210987654321:cluster/prod";

/// Configures the provider with `keys` in `[Global]`, and with the fake's metadata service.
fn use_metadata(rig: &mut Rig, keys: &str) {
    rig.setup.env.remove("AWS_EC2_METADATA_DISABLED");
    let text = format!(
        "[Global]\n{keys}\n[ServiceOverride \"1\"]\nService=ec2imds\nRegion=any\nURL={}\nSigningRegion=any",
        rig.cloud.url()
    );
    rig.setup.config = Some(ConfigFile::new("cloud.conf", &text));
}

#[tokio::test]
async fn metadata_and_the_instances_tags_give_the_region_the_vpc_and_the_cluster() {
    let (mut rig, machine) = scene("").await;
    rig.cloud.set_tags(id(&machine), &[("KubernetesCluster", "prod")]);
    use_metadata(&mut rig, "");
    rig.restart().await;
    rig.apply(&web(&[NLB])).await;
    assert_has(&rig, &["VpcId=vpc-0001", "tag KubernetesCluster=prod", id(&machine)]);
    assert_eq!(found(&rig, &machine.node_name).await.region.unwrap(), "us-east-1");
}

#[tokio::test]
async fn an_instance_without_one_cluster_id_is_refused() {
    let (mut rig, machine) = scene("").await;
    use_metadata(&mut rig, "");
    for tags in [&[][..], &[(OURS, "owned"), ("kubernetes.io/cluster/other", "shared")]] {
        rig.cloud.set_tags(id(&machine), tags);
        let error = rig.try_restart().await.unwrap_err();
        assert!(error.to_string().contains(id(&machine)), "{error}");
    }
}

#[tokio::test]
async fn a_lone_vpc_wins_over_that_of_the_instance() {
    let (mut rig, _) = scene("").await;
    use_metadata(&mut rig, "VPC = vpc-other");
    rig.restart().await;
    let error = rig.try_apply(&web(&[])).await.state.unwrap_err();
    assert!(error.to_string().starts_with("vpc-other has no subnet"), "{error}");
}

#[tokio::test]
async fn without_metadata_the_missing_keys_are_named_and_nothing_is_called() {
    let (mut rig, _) = scene("").await;
    rig.setup.config = None;
    let error = rig.try_restart().await.unwrap_err();
    assert!(error.to_string().contains("set Region, VPC and KubernetesClusterID"), "{error}");
    assert_eq!(rig.cloud.tap().calls(), []);
}

#[tokio::test]
async fn the_configured_subnet_serves_when_all_belong_to_others() {
    let (rig, _) = scene("SubnetID = subnet-0003").await;
    for n in 0..5 {
        rig.cloud.set_tags(&format!("subnet-000{n}"), &[("kubernetes.io/cluster/other", "owned")]);
    }
    rig.apply(&web(&[])).await;
    assert_eq!([1, 2, 3].map(|n| count(&rig, &format!("subnet subnet-000{n}"))), [0, 0, 1]);
}

#[tokio::test]
async fn the_configured_role_signs_every_call_but_the_one_that_assumes_it() {
    let (mut rig, _) = scene(&format!("RoleARN = {ROLE}")).await;
    rig.cloud.add_role(ROLE, "210987654321", SOURCE);
    let error = rig.try_apply(&web(&[])).await.state.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Denied, "{error}");
    assert!(error.to_string().contains(&format!("sts:AssumeRole {ROLE}")), "{error}");

    configure(&mut rig, &format!("RoleARN = {ROLE}\nSourceARN = {SOURCE}")).await;
    rig.apply(&web(&[])).await;

    assert_eq!(
        rig.cloud.take_signers(),
        [
            "made-up-key us-east-1 sts",
            "role-key us-east-1 ec2",
            "role-key us-east-1 elasticloadbalancing"
        ]
    );
}

#[tokio::test]
async fn an_override_sets_the_region_and_the_name_in_signatures() {
    let keys = "[ServiceOverride \"0\"]\nSigningRegion = elsewhere\nSigningName = proxy\nSigningMethod = v4";
    let (rig, machine) = scene(keys).await;
    found(&rig, &machine.node_name).await;
    assert_eq!(rig.cloud.take_signers(), ["made-up-key elsewhere proxy"]);
}

#[tokio::test]
async fn the_core_paths_work_under_the_published_policy_with_one_warning() {
    let (mut rig, machine) = scene("NLBSecurityGroupMode = Managed").await;
    rig.cloud.enforce_published_policy();
    found(&rig, &machine.node_name).await;
    give_pods(&rig, &machine, &["10.244.0.0/24"]);
    assert_eq!(route(&rig).await.unwrap().nodes[&machine.node_name], Ok(()));
    for kind in ["", "nlb"] {
        let tagged = |team| web(&[("type", kind), ("additional-resource-tags", team)]);
        rig.apply(&tagged("team=a")).await;
        assert_eq!(reasons(&rig.apply(&tagged("team=b")).await), ["PermissionMissing"]);
        assert_eq!(reasons(&rig.apply(&tagged("team=c")).await), NOTHING);
        assert_eq!((count(&rig, "team=a"), count(&rig, "team=b")), (0, 0));

        let mut changed =
            annotated(tagged("team=c"), &[CERTIFICATE, ("ssl-negotiation-policy", "Strict")]);
        changed.traffic_policy = TrafficPolicy::Local { health_check_port: 32000 };
        rig.apply(&changed).await;
        assert_has(&rig, &["Strict", "/healthz"]);
        rig.assert_settled().await;
        rig.delete(&changed).await;
        assert_eq!(rig.cloud.leftovers(), NOTHING);
        rig.restart().await;
    }
}

#[tokio::test]
async fn a_feature_beyond_the_published_policy_names_its_permission_and_holds_no_deletion() {
    let (rig, _) = scene("").await;
    rig.cloud.enforce_published_policy();
    let proxied = web(&[NLB, ("target-group-attributes", "proxy_protocol_v2.enabled=true")]);
    let error = rig.try_apply(&proxied).await.state.unwrap_err();
    assert!(
        error.to_string().starts_with("elasticloadbalancing:ModifyTargetGroupAttributes"),
        "{error}"
    );
    rig.apply(&service("other", &[80])).await;
    rig.delete(&service("other", &[80])).await;
    rig.delete(&proxied).await;
    assert_eq!(rig.cloud.leftovers(), NOTHING);
    let error = look_up(&rig, Node::new("fargate-10.0.0.7"), Purpose::Liveness).await.unwrap_err();
    assert!(error.to_string().starts_with("ec2:DescribeNetworkInterfaces"), "{error}");
}

#[tokio::test]
async fn the_core_paths_work_under_a_policy_with_conditions_on_tags() {
    let (rig, machine) = scene("KubernetesClusterTag = prod\nNLBSecurityGroupMode = Managed").await;
    let legacy = ("KubernetesCluster", "prod");
    for id in [id(&machine), NODES, "rtb-private"] {
        rig.cloud.set_tags(id, &[legacy]);
    }
    rig.cloud.enforce_tag_scoped_policy(legacy.0, legacy.1);
    give_pods(&rig, &machine, &["10.244.0.0/24"]);
    assert_eq!(route(&rig).await.unwrap().nodes[&machine.node_name], Ok(()));
    for kind in ["", "nlb"] {
        rig.apply(&web(&[("type", kind), ("additional-resource-tags", "team=a")])).await;
        let changed = service("web", &[443]);
        let changed = annotated(
            changed,
            &[("type", kind), CERTIFICATE, ("additional-resource-tags", "team=b")],
        );
        rig.apply(&changed).await;
        assert_eq!(count(&rig, "team=a"), 0);
        rig.delete(&changed).await;
        assert_eq!(rig.cloud.leftovers(), NOTHING);
    }
}

#[tokio::test]
async fn a_target_group_that_may_not_inherit_attributes_replaces_the_old_with_a_warning() {
    let (rig, _) = scene("").await;
    rig.cloud.enforce_published_policy();
    rig.apply(&web(&[NLB])).await;
    let report = rig.apply(&web(&[NLB, CERTIFICATE, ("backend-protocol", "ssl")])).await;
    assert_eq!(reasons(&report), ["PermissionMissing"]);
}

#[tokio::test]
async fn our_policy_is_enough_for_the_first_load_balancer_of_an_account() {
    let (rig, _) = scene("").await;
    rig.cloud.remove_service_linked_role();
    rig.apply(&web(&[])).await;

    rig.cloud.remove_service_linked_role();
    rig.cloud.enforce_published_policy();
    let error = rig.try_apply(&service("other", &[80])).await.state.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Denied, "{error}");
}

#[tokio::test]
async fn a_metadata_service_that_is_slow_or_gives_no_token_is_used() {
    let (mut rig, machine) = scene("").await;
    use_metadata(&mut rig, "");
    for (metadata, seconds) in
        [(Metadata::TokenRequired, 3), (Metadata::NoTokens, 0), (Metadata::TokenDropped, 0)]
    {
        rig.cloud.set_metadata(metadata);
        rig.cloud.tap().set_latency(std::time::Duration::from_secs(seconds));
        rig.restart().await;
        assert_eq!(found(&rig, &machine.node_name).await.region.unwrap(), "us-east-1");
    }
    rig.setup.env.insert("AWS_EC2_METADATA_V1_DISABLED".into(), "true".into());
    rig.try_restart().await.unwrap_err();
}
