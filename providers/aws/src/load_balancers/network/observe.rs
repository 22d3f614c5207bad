//! Reads network load balancers, their listeners and their target groups.

use std::collections::{BTreeMap, BTreeSet};

use aws_sdk_elasticloadbalancingv2::types as elb;
use cloud_api::{Result, Tags};

use super::model::{Health, Listener, Network, TargetGroup};
use crate::account::Account;
use crate::api::{Apis, text};
use crate::load_balancers::attributes::Attributes;
use crate::load_balancers::probe::Probe;

const PAGE: i32 = 400;

/// The name in an ARN that ends with `/<name>/<id>`.
fn name_in(arn: &str) -> String {
    text(arn.rsplit('/').nth(1))
}

fn protocol(protocol: Option<&elb::ProtocolEnum>) -> String {
    text(protocol.map(elb::ProtocolEnum::as_str))
}

/// All of the region, by name and without their listeners.
pub(in crate::load_balancers) async fn list(apis: &Apis) -> Result<BTreeMap<String, Network>> {
    let read = apis.elbv2.list(
        "DescribeLoadBalancers",
        |c, marker| c.describe_load_balancers().page_size(PAGE).set_marker(marker).send(),
        |page| (page.load_balancers().iter().filter_map(network).collect(), page.next_marker),
    );
    Ok(read.await?.into_iter().collect())
}

fn network(lb: &elb::LoadBalancer) -> Option<(String, Network)> {
    let failed = lb.state().filter(|s| s.code() == Some(&elb::LoadBalancerStateEnum::Failed));
    let network = Network {
        arn: text(lb.load_balancer_arn()),
        hostname: text(lb.dns_name()),
        failure: failed.map(|state| text(state.reason())),
        listeners: Vec::new(),
        internal: lb.scheme() == Some(&elb::LoadBalancerSchemeEnum::Internal),
        subnets: lb.availability_zones().iter().map(|zone| text(zone.subnet_id())).collect(),
        groups: lb.security_groups().to_vec(),
    };
    let is_network = lb.r#type() == Some(&elb::LoadBalancerTypeEnum::Network);
    is_network.then(|| (text(lb.load_balancer_name()), network))
}

/// All of the VPC, attached or not, without their members.
pub(in crate::load_balancers) async fn list_target_groups(
    account: &Account,
) -> Result<Vec<TargetGroup>> {
    let read = account.apis.elbv2.list(
        "DescribeTargetGroups",
        |c, marker| c.describe_target_groups().page_size(PAGE).set_marker(marker).send(),
        |page| {
            let here =
                page.target_groups().iter().filter(|g| g.vpc_id() == Some(&account.site.vpc));
            (here.map(target_group).collect(), page.next_marker)
        },
    );
    read.await
}

/// Those that one load balancer uses, without their members.
pub(in crate::load_balancers) async fn target_groups_of(
    apis: &Apis,
    arn: &str,
) -> Result<Vec<TargetGroup>> {
    let read = apis.elbv2.list(
        "DescribeTargetGroups",
        |c, marker| c.describe_target_groups().load_balancer_arn(arn).set_marker(marker).send(),
        |page| (page.target_groups().iter().map(target_group).collect(), page.next_marker),
    );
    read.await
}

fn target_group(group: &elb::TargetGroup) -> TargetGroup {
    let probe_protocol = protocol(group.health_check_protocol());
    let probe = Probe {
        port: group.health_check_port().and_then(|port| port.parse().ok()),
        path: text(group.health_check_path().filter(|_| probe_protocol.starts_with("HTTP"))),
        protocol: probe_protocol,
        interval: group.health_check_interval_seconds.unwrap_or_default(),
        timeout: group.health_check_timeout_seconds,
        healthy: group.healthy_threshold_count.unwrap_or_default(),
        unhealthy: group.unhealthy_threshold_count.unwrap_or_default(),
    };
    TargetGroup {
        arn: text(group.target_group_arn()),
        name: text(group.target_group_name()),
        balancer: group.load_balancer_arns().first().map(|arn| name_in(arn)),
        node_port: group.port.unwrap_or_default(),
        protocol: protocol(group.protocol()),
        probe,
        ..TargetGroup::default()
    }
}

pub(in crate::load_balancers) async fn listeners(apis: &Apis, arn: &str) -> Result<Vec<Listener>> {
    let entry = |listener: &elb::Listener| {
        let tls = listener.protocol() == Some(&elb::ProtocolEnum::Tls);
        let certificate = listener.certificates().first().filter(|_| tls);
        let target = listener.default_actions().iter().find_map(elb::Action::target_group_arn);
        Listener {
            arn: text(listener.listener_arn()),
            port: listener.port.unwrap_or_default(),
            protocol: protocol(listener.protocol()),
            certificate: certificate.and_then(|certificate| certificate.certificate_arn.clone()),
            tls_policy: listener.ssl_policy.clone().filter(|_| tls),
            target: target.map(name_in).unwrap_or_default(),
        }
    };
    let read = apis.elbv2.list(
        "DescribeListeners",
        |c, marker| c.describe_listeners().load_balancer_arn(arn).set_marker(marker).send(),
        |page| (page.listeners().iter().map(entry).collect(), page.next_marker),
    );
    read.await
}

/// The group with its targets.
pub(in crate::load_balancers) async fn targets(
    apis: &Apis,
    group: &TargetGroup,
) -> Result<TargetGroup> {
    let call = apis.elbv2.call("DescribeTargetHealth", |c| {
        c.describe_target_health().target_group_arn(&group.arn).send()
    });
    let (mut members, mut draining, mut strays) =
        (BTreeMap::new(), BTreeSet::new(), BTreeSet::new());
    for described in call.await?.target_health_descriptions() {
        let Some(target) = described.target() else { continue };
        let state = described.target_health().and_then(elb::TargetHealth::state);
        let health = match state.map(elb::TargetHealthStateEnum::as_str) {
            Some("draining") => {
                draining.insert(text(target.id()));
                continue;
            }
            Some("initial") => Health::Initial,
            Some("healthy") => Health::Healthy,
            _ => Health::Other,
        };
        match target.port.filter(|&port| port != group.node_port) {
            Some(port) => drop(strays.insert((text(target.id()), port))),
            None => drop(members.insert(text(target.id()), health)),
        }
    }
    Ok(TargetGroup { members, draining, strays, ..group.clone() })
}

pub(in crate::load_balancers) async fn attributes(apis: &Apis, arn: &str) -> Result<Attributes> {
    let call = apis.elbv2.call("DescribeLoadBalancerAttributes", |c| {
        c.describe_load_balancer_attributes().load_balancer_arn(arn).send()
    });
    Ok(call.await?.attributes().iter().map(|a| (text(a.key()), text(a.value()))).collect())
}

pub(in crate::load_balancers) async fn target_attributes(
    apis: &Apis,
    arn: &str,
) -> Result<Attributes> {
    let call = apis.elbv2.call("DescribeTargetGroupAttributes", |c| {
        c.describe_target_group_attributes().target_group_arn(arn).send()
    });
    Ok(call.await?.attributes().iter().map(|a| (text(a.key()), text(a.value()))).collect())
}

/// The tags of up to 20 resources, by ARN.
pub(in crate::load_balancers) async fn tags(
    apis: &Apis,
    arns: &[String],
) -> Result<Vec<(String, Tags)>> {
    let call = apis
        .elbv2
        .call("DescribeTags", |c| c.describe_tags().set_resource_arns(Some(arns.to_vec())).send());
    let entry = |found: &elb::TagDescription| {
        let tags = found.tags().iter().map(|tag| (text(tag.key()), text(tag.value())));
        (text(found.resource_arn()), tags.collect())
    };
    Ok(call.await?.tag_descriptions().iter().map(entry).collect())
}
