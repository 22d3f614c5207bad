//! Reads network load balancers, their listeners and their target groups.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use aws_sdk_elasticloadbalancingv2::types as elb;
use cloud_api::{Result, Tags};
use futures::future::try_join_all;

use super::model::{Health, Listener, Mapping, Network, TargetGroup};
use crate::account::Account;
use crate::api::{Apis, text};
use crate::load_balancers::attributes::Attributes;
use crate::load_balancers::probe::Probe;
use crate::load_balancers::spec::Spec;

const PAGE: i32 = 400;

/// The name in an ARN that ends with `/<name>/<id>`.
fn name_in(arn: &str) -> String {
    text(arn.rsplit('/').nth(1))
}

fn protocol(protocol: Option<&elb::ProtocolEnum>) -> String {
    text(protocol.map(elb::ProtocolEnum::as_str))
}

/// The network load balancers of the region, by name and without their listeners.
pub(in crate::load_balancers) async fn list(apis: &Apis) -> Result<BTreeMap<String, Network>> {
    Ok(list_all(apis).await?.0)
}

/// The same, and the security groups of the load balancers of every type, by ARN.
pub(in crate::load_balancers) async fn list_all(
    apis: &Apis,
) -> Result<(BTreeMap<String, Network>, BTreeMap<String, Vec<String>>)> {
    let read = apis.elbv2.list(
        "DescribeLoadBalancers",
        |c, marker| c.describe_load_balancers().page_size(PAGE).set_marker(marker).send(),
        |page| {
            let is_network =
                |lb: &elb::LoadBalancer| lb.r#type() == Some(&elb::LoadBalancerTypeEnum::Network);
            let all = page.load_balancers().iter().map(|lb| (is_network(lb), network(lb)));
            (all.collect(), page.next_marker)
        },
    );
    let all = read.await?;
    let groups = all.iter().map(|(_, lb)| (lb.arn.clone(), lb.groups.clone())).collect();
    let network = all.into_iter().filter(|(is_network, _)| *is_network);
    Ok((network.map(|(_, lb)| (lb.name.clone(), lb)).collect(), groups))
}

fn network(lb: &elb::LoadBalancer) -> Network {
    let failed = lb.state().filter(|s| s.code() == Some(&elb::LoadBalancerStateEnum::Failed));
    let source_nat = lb.enable_prefix_for_ipv6_source_nat();
    let private_link = lb.enforce_security_group_inbound_rules_on_private_link_traffic();
    Network {
        arn: text(lb.load_balancer_arn()),
        name: text(lb.load_balancer_name()),
        vpc: text(lb.vpc_id()),
        stack: None,
        hostname: text(lb.dns_name()),
        failure: failed.map(|state| text(state.reason())),
        listeners: Vec::new(),
        internal: lb.scheme() == Some(&elb::LoadBalancerSchemeEnum::Internal),
        dual_stack: lb.ip_address_type() == Some(&elb::IpAddressType::Dualstack),
        source_nat: source_nat == Some(&elb::EnablePrefixForIpv6SourceNatEnum::On),
        mappings: lb.availability_zones().iter().map(mapping).collect(),
        groups: lb.security_groups().to_vec(),
        exempts_private_link: private_link == Some("off"),
    }
}

fn mapping(zone: &elb::AvailabilityZone) -> Mapping {
    let addresses = || zone.load_balancer_addresses().iter();
    Mapping {
        subnet: text(zone.subnet_id()),
        eip: addresses().find_map(|address| address.allocation_id.clone()),
        private_ip: addresses().find_map(|address| address.private_ipv4_address.clone()),
        ipv6: addresses().find_map(|address| address.ipv6_address.clone()),
        source_nat_prefix: zone.source_nat_ipv6_prefixes().first().cloned(),
    }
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
    let is_http = probe_protocol.starts_with("HTTP");
    let probe = Probe {
        codes: text(group.matcher().and_then(elb::Matcher::http_code).filter(|_| is_http)),
        port: group.health_check_port().and_then(|port| port.parse().ok()),
        path: text(group.health_check_path().filter(|_| is_http)),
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
        port: group.port.unwrap_or_default(),
        has_ip_targets: group.target_type() == Some(&elb::TargetTypeEnum::Ip),
        is_ipv6: group.ip_address_type() == Some(&elb::TargetGroupIpAddressTypeEnum::Ipv6),
        protocol: protocol(group.protocol()),
        probe,
        ..TargetGroup::default()
    }
}

pub(in crate::load_balancers) async fn listeners(
    apis: &Apis,
    arn: &str,
    spec: &Spec,
) -> Result<Vec<Listener>> {
    let entry = |listener: &elb::Listener| {
        let tls = listener.protocol() == Some(&elb::ProtocolEnum::Tls);
        let certificate = listener.certificates().first().filter(|_| tls);
        let target = listener.default_actions().iter().find_map(|action| {
            let weighted = || action.forward_config()?.target_groups().first()?.target_group_arn();
            action.target_group_arn().or_else(weighted)
        });
        Listener {
            arn: text(listener.listener_arn()),
            port: listener.port.unwrap_or_default(),
            protocol: protocol(listener.protocol()),
            certificate: certificate.and_then(|certificate| certificate.certificate_arn.clone()),
            tls_policy: listener.ssl_policy.clone().filter(|_| tls),
            alpn: listener.alpn_policy().first().filter(|it| tls && *it != "None").cloned(),
            target: target.map(name_in).unwrap_or_default(),
            ..Listener::default()
        }
    };
    let read = apis.elbv2.list(
        "DescribeListeners",
        |c, marker| c.describe_listeners().load_balancer_arn(arn).set_marker(marker).send(),
        |page| (page.listeners().iter().map(entry).collect(), page.next_marker),
    );
    try_join_all(read.await?.into_iter().map(|listener| complete(apis, listener, spec))).await
}

/// Reads the listener's extra certificates and attributes, if the Service manages them.
async fn complete(apis: &Apis, mut listener: Listener, spec: &Spec) -> Result<Listener> {
    let arn = &listener.arn;
    if listener.certificate.is_some() && super::listeners::manages_certificates(spec) {
        let read = apis.elbv2.list(
            "DescribeListenerCertificates",
            |c, marker| {
                c.describe_listener_certificates().listener_arn(arn).set_marker(marker).send()
            },
            |page| {
                let extra = page.certificates().iter().filter(|it| it.is_default != Some(true));
                (extra.map(|it| text(it.certificate_arn())).collect(), page.next_marker)
            },
        );
        listener.extra_certificates = read.await?.into_iter().collect();
    }
    if spec.external.as_ref().is_some_and(|it| it.listener_attributes.contains_key(&listener.port))
    {
        let call = apis.elbv2.call("DescribeListenerAttributes", |c| {
            c.describe_listener_attributes().listener_arn(arn).send()
        });
        let pair = |it: &elb::ListenerAttribute| (text(it.key()), text(it.value()));
        listener.attributes = call.await?.attributes().iter().map(pair).collect();
    }
    Ok(listener)
}

/// The group with its targets.
pub(in crate::load_balancers) async fn targets(
    apis: &Apis,
    group: &TargetGroup,
) -> Result<TargetGroup> {
    let call = apis.elbv2.call("DescribeTargetHealth", |c| {
        c.describe_target_health().target_group_arn(&group.arn).send()
    });
    let mut members = BTreeMap::new();
    let mut draining = BTreeSet::new();
    for described in call.await?.target_health_descriptions() {
        let Some(target) = described.target() else { continue };
        // Normalises the address, since IPv6 has many spellings.
        let id = text(target.id());
        let id = id.parse::<IpAddr>().map_or(id, |address| address.to_string());
        let target = (id, target.port.unwrap_or(group.port));
        let state = described.target_health().and_then(elb::TargetHealth::state);
        let health = match state.map(elb::TargetHealthStateEnum::as_str) {
            // An unhealthy target may keep its state when it is deregistered. Go counts it as a
            // member, and aws-load-balancer-controller does not.
            Some(state)
                if state == "draining"
                    || (state == "unhealthy.draining" && group.stack.is_some()) =>
            {
                draining.insert(target);
                continue;
            }
            Some("initial") => Health::Initial,
            Some("healthy") => Health::Healthy,
            _ => Health::Other,
        };
        members.insert(target, health);
    }
    Ok(TargetGroup { members, draining, ..group.clone() })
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
