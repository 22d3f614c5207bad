//! Taking over from aws-load-balancer-controller.
//!
//! That program is not run. Its resources are made here by the calls that its source (3.5) sends,
//! and the hashes in their names were computed apart from our code.

use cloud_api::{Action, Ingress, Mode, Scope, Service, State, Uid};
use cloud_mocks::cloud::{Machine, MockCloud};
use cloud_mocks::tap::{Fault, Refusal};

use crate::scene::*;

const UID: &str = "0a1b2c3d-1111-2222-3333-444455556666";
const BALANCER: &str = "k8s-default-web-8e3c60028a";
const OWN_GROUP: &str = "k8s-default-web-0f857256d7";
const TARGET_GROUP: &str = "k8s-default-web-cd6fb36d9a";
const BACKEND_GROUP: &str = "k8s-traffic-prod-6754af9632";
const THEIRS: &str = "elbv2.k8s.aws/targetGroupBinding=shared";
const RENAMING: &str = "UpdateSecurityGroupRuleDescriptionsIngress";
const POD: &str = "10.0.16.5";
const SUBNETS: [&str; 2] = ["10.0.16.0/20", "10.0.32.0/20"];

fn shop(rig: &Rig, machine: &Machine, pairs: Pairs) -> Service {
    let mut service = annotated(web(&[EXTERNAL, IP, PUBLIC]), pairs);
    service.uid = Uid::new(UID);
    service.ports[0].target_port = Some(8080);
    set_pods(rig, &service, &[pod(POD, machine, &[("", 8080)])]);
    service
}

fn tags(list: &str, stack: &str, resource: &str) -> String {
    let pairs = [
        ("elbv2.k8s.aws/cluster", "prod"),
        ("service.k8s.aws/stack", stack),
        ("service.k8s.aws/resource", resource),
    ];
    let tag = |((key, value), n)| format!("&{list}.{n}.Key={key}&{list}.{n}.Value={value}");
    pairs.into_iter().zip(1..).map(tag).collect()
}

fn make_group(rig: &Rig, name: &str, tags: &str) -> String {
    let query = format!("GroupName={name}&GroupDescription=d&VpcId=vpc-0001{tags}");
    rig.cloud.administer("ec2", "CreateSecurityGroup", &query)["groupId"].as_str().unwrap().into()
}

fn admit(rig: &Rig, group: &str, (from, to): (u16, u16), source: &str, description: &str) {
    let (list, field) =
        if source.starts_with("sg-") { ("Groups", "GroupId") } else { ("IpRanges", "CidrIp") };
    let at = "IpPermissions.1";
    let query = format!(
        "GroupId={group}&{at}.IpProtocol=tcp&{at}.FromPort={from}&{at}.ToPort={to}\
         &{at}.{list}.1.{field}={source}&{at}.{list}.1.Description={description}"
    );
    rig.cloud.administer("ec2", "AuthorizeSecurityGroupIngress", &query);
}

/// Creates the load balancer of the Service `name`, with one Pod behind port 80. Returns its DNS
/// name.
fn make_balancer(
    rig: &Rig,
    name: &str,
    [balancer, target_group]: [&str; 2],
    groups: &[&str],
) -> String {
    let call = |action, query: String| rig.cloud.administer("elbv2", action, &query);
    let tags = |resource: &str| tags("Tags.member", &format!("default/{name}"), resource);
    let groups = groups.iter().zip(1..).map(|(id, n)| format!("&SecurityGroups.member.{n}={id}"));
    let made = call(
        "CreateLoadBalancer",
        format!(
            "Name={balancer}&Type=network&Scheme=internet-facing&IpAddressType=ipv4\
         &SubnetMappings.member.1.SubnetId=subnet-0001&SubnetMappings.member.2.SubnetId=subnet-0002{}{}",
            groups.collect::<String>(),
            tags("LoadBalancer")
        ),
    );
    let lb = &made["LoadBalancers"][0];
    let group = call(
        "CreateTargetGroup",
        format!(
            "Name={target_group}&Port=8080&Protocol=TCP&VpcId=vpc-0001&TargetType=ip\
         &HealthCheckIntervalSeconds=10&HealthCheckTimeoutSeconds=10&HealthyThresholdCount=3\
         &UnhealthyThresholdCount=3{}",
            tags(&format!("default/{name}:80"))
        ),
    );
    let group = group["TargetGroups"][0]["TargetGroupArn"].as_str().unwrap();
    call(
        "RegisterTargets",
        format!("TargetGroupArn={group}&Targets.member.1.Id={POD}&Targets.member.1.Port=8080"),
    );
    call(
        "CreateListener",
        format!(
            "LoadBalancerArn={}&Port=80&Protocol=TCP&DefaultActions.member.1.Type=forward\
         &DefaultActions.member.1.TargetGroupArn={group}{}",
            lb["LoadBalancerArn"].as_str().unwrap(),
            tags("80")
        ),
    );
    lb["DNSName"].as_str().unwrap().into()
}

/// The Nodes' security group rule spans the ports of all TargetGroupBindings, including those of
/// Ingresses. Returns the DNS name and the backend security group.
fn make_with_groups(rig: &Rig, names: [&str; 2]) -> (String, String) {
    const LIST: &str = "TagSpecification.1.Tag";
    let own = make_group(rig, OWN_GROUP, &tags(LIST, "default/web", "ManagedLBSecurityGroup"));
    let backend_tags = format!(
        "&{LIST}.1.Key=elbv2.k8s.aws/cluster&{LIST}.1.Value=prod&{LIST}.2.Key=elbv2.k8s.aws/resource&{LIST}.2.Value=backend-sg"
    );
    let backend = make_group(rig, BACKEND_GROUP, &backend_tags);
    admit(rig, &own, (80, 80), "0.0.0.0/0", "");
    admit(rig, NODES, (3000, 8443), &backend, THEIRS);
    (make_balancer(rig, "web", names, &[&own, &backend]), backend)
}

#[tokio::test]
async fn what_we_make_has_its_names() {
    let (rig, machine) = scene(SERVE_EXTERNAL).await;

    rig.apply(&shop(&rig, &machine, &[])).await;

    let snapshot = rig.cloud.snapshot();
    for name in [BALANCER, OWN_GROUP, TARGET_GROUP, BACKEND_GROUP] {
        assert!(snapshot.iter().any(|line| line.contains(&format!(" {name}: "))), "no {name}");
    }
}

#[tokio::test]
async fn the_one_write_is_our_description_on_the_nodes_rule_and_a_dry_run_says_so() {
    let (mut rig, machine) = scene(SERVE_EXTERNAL).await;
    // The NLB and its target group keep their names when the annotations behind them change.
    let (hostname, _) = make_with_groups(&rig, ["an-earlier-name", "k8s-default-web-0123456789"]);
    let service = shop(&rig, &machine, &[]);
    let uid = rig.put(&service);

    let planned =
        rig.sync(&rig.uids(), Mode::DryRun, Scope::Everything).await.remove(&uid).unwrap();
    assert_eq!(take_writes(&rig), NOTHING);
    let [change] = &planned.changes[..] else { unreachable!("{planned:#?}") };
    assert_eq!((change.action, &*change.fields[0].name), (Action::Update, "Description"));

    let report = rig.apply(&service).await;
    assert_eq!(report.state, Ok(State::Ready(vec![Ingress::Hostname(hostname)])));
    assert_eq!(take_writes(&rig), [RENAMING]);
    assert_eq!(count(&rig, &format!("({THEIRS})")), 0, "that controller would revoke it");
    rig.assert_settled().await;

    rig.delete(&service).await;
    assert_eq!(rig.cloud.leftovers(), NOTHING);
}

#[tokio::test]
async fn a_port_outside_of_its_rule_gets_ours() {
    let (rig, machine) = scene(SERVE_EXTERNAL).await;
    make_with_groups(&rig, [BALANCER, TARGET_GROUP]);
    let service = shop(&rig, &machine, &[]);
    rig.apply(&service).await;

    set_pods(&rig, &service, &[pod("10.0.16.6", &machine, &[("", 9090)])]);
    rig.follow_nodes().await;

    assert!(rig.balancer(&service).listeners[&80].reachable.iter().eq(["10.0.16.6"]));
}

#[tokio::test]
async fn load_balancers_without_groups_share_the_rules_of_a_port_until_the_last_goes() {
    let (mut rig, machine) = scene(SERVE_EXTERNAL).await;
    make_balancer(&rig, "web", [BALANCER, TARGET_GROUP], &[]);
    make_balancer(&rig, "twin", ["twin", "k8s-default-twin-0123456789"], &[]);
    SUBNETS.iter().for_each(|range| admit(&rig, NODES, (8080, 8080), range, THEIRS));
    let service = shop(&rig, &machine, &[]);
    let mut twin = service.clone();
    twin.name = "twin".into();
    twin.uid = Uid::new("1a1b2c3d-1111-2222-3333-444455556666");
    set_pods(&rig, &twin, &rig.cluster().endpoints[&service.uid]);

    rig.apply(&service).await;
    rig.apply(&twin).await;
    assert_eq!(take_writes(&rig), [RENAMING]);
    rig.assert_settled().await;

    rig.delete(&service).await;
    assert_eq!(rig.cloud.rules(NODES), SUBNETS.map(|range| format!("tcp 8080 from {range}")));
    rig.delete(&twin).await;
    assert_eq!(rig.cloud.leftovers(), NOTHING);
}

#[tokio::test]
async fn without_groups_the_nodes_enforce_the_ranges_only_if_they_see_the_clients() {
    let (rig, machine) = scene(SERVE_EXTERNAL).await;
    make_balancer(&rig, "web", [BALANCER, TARGET_GROUP], &[]);
    let preserved = [("target-group-attributes", "preserve_client_ip.enabled=true")];
    let service = shop(&rig, &machine, &preserved);
    rig.apply(&service).await;
    assert_eq!(sources(&rig, &service), ["0.0.0.0/0"]);

    rig.apply(&from(&service, &["203.0.113.0/24"])).await;
    assert_eq!(sources(&rig, &service), [SUBNETS[0], SUBNETS[1], "203.0.113.0/24"]);

    let report = rig.apply(&from(&shop(&rig, &machine, &[]), &["203.0.113.0/24"])).await;
    assert_eq!(reasons(&report), ["SourceRangesIgnored"]);
}

#[tokio::test]
async fn the_load_balancer_of_a_namesake_cluster_in_another_vpc_is_left_alone() {
    let (rig, machine) = scene(SERVE_EXTERNAL).await;
    make_balancer(&rig, "web", ["theirs", "k8s-default-web-0123456789"], &[]);
    rig.cloud.move_to_other_vpc("theirs");
    let before = rig.cloud.snapshot();

    for service in [web(&[]), shop(&rig, &machine, &[])] {
        rig.apply(&service).await;
        rig.delete(&service).await;
        assert_eq!(rig.cloud.snapshot(), before);
    }
}

#[tokio::test]
async fn its_rule_in_a_pods_own_group_is_taken_over_too() {
    let (rig, machine) = scene(SERVE_EXTERNAL).await;
    let (_, backend) = make_with_groups(&rig, [BALANCER, TARGET_GROUP]);
    for (group, port) in [("sg-pod", 8080), ("sg-ingress", 9090)] {
        rig.cloud.add_group(group, &[]);
        admit(&rig, group, (port, port), &backend, THEIRS);
    }

    rig.apply(&shop(&rig, &machine, &[])).await;

    assert_eq!(take_writes(&rig), [RENAMING, RENAMING]);
    assert_eq!(count(&rig, &format!("({THEIRS})")), 1, "only the rule for port 9090");
}

#[tokio::test]
async fn a_classic_service_that_goes_while_tags_are_denied_takes_no_rule_of_the_others() {
    let (mut rig, machine) = scene(SERVE_EXTERNAL).await;
    make_balancer(&rig, "web", [BALANCER, TARGET_GROUP], &[]);
    let classic = cloud_conformance::service("classic", &[80]);
    rig.apply(&shop(&rig, &machine, &[])).await;
    let rules = rig.cloud.rules(NODES);
    rig.apply(&classic).await;
    rig.cloud.tap().fail("DescribeTags", usize::MAX, Fault::Refuse(Refusal::Denied));
    rig.restart().await;

    rig.delete(&classic).await;

    assert_eq!((rig.cloud.rules(NODES), rules.len()), (rules, 2));
}
