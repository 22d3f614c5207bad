//! Reads classic load balancers.

use std::collections::BTreeMap;

use aws_sdk_elasticloadbalancing::types as elb;
use cloud_api::{Result, Tags};

use super::model::Classic;
use crate::api::{Apis, text};
use crate::load_balancers::attributes::{self as name, Attributes};
use crate::load_balancers::probe::Probe;
use crate::load_balancers::spec::Listener;

/// All of the region, by name.
pub(in crate::load_balancers) async fn list(apis: &Apis) -> Result<BTreeMap<String, Classic>> {
    let read = apis.elb.list(
        "DescribeLoadBalancers",
        |c, marker| c.describe_load_balancers().page_size(400).set_marker(marker).send(),
        |page| (page.load_balancer_descriptions().iter().map(classic).collect(), page.next_marker),
    );
    Ok(read.await?.into_iter().collect())
}

fn classic(lb: &elb::LoadBalancerDescription) -> (String, Classic) {
    let listeners = || lb.listener_descriptions().iter().filter_map(|d| Some((d.listener()?, d)));
    let backends = lb.backend_server_descriptions().iter();
    let classic = Classic {
        hostname: text(lb.dns_name()),
        internal: lb.scheme() == Some("internal"),
        subnets: lb.subnets().to_vec(),
        groups: lb.security_groups().to_vec(),
        listeners: listeners().map(|(found, _)| listener(found)).collect(),
        policies: lb.policies().map(|all| all.other_policies().to_vec()).unwrap_or_default(),
        listener_policies: listeners()
            .map(|(listener, described)| {
                (listener.load_balancer_port, described.policy_names().to_vec())
            })
            .collect(),
        backend_policies: backends
            .filter_map(|backend| Some((backend.instance_port?, backend.policy_names().to_vec())))
            .collect(),
        probe: lb.health_check().map(probe).unwrap_or_default(),
        members: lb.instances().iter().map(|instance| text(instance.instance_id())).collect(),
    };
    (text(lb.load_balancer_name()), classic)
}

fn listener(listener: &elb::Listener) -> Listener {
    let protocol = listener.protocol.to_uppercase();
    let secure = matches!(protocol.as_str(), "SSL" | "HTTPS");
    Listener {
        port: listener.load_balancer_port,
        protocol,
        node_port: listener.instance_port,
        node_protocol: text(listener.instance_protocol()).to_uppercase(),
        certificate: listener.ssl_certificate_id.clone().filter(|_| secure),
    }
}

/// Parses a health check, whose target looks like `HTTP:30080/healthz`.
pub(in crate::load_balancers) fn probe(check: &elb::HealthCheck) -> Probe {
    let (protocol, rest) = check.target.split_once(':').unwrap_or_default();
    let (port, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    Probe {
        protocol: protocol.to_uppercase(),
        port: port.parse().ok(),
        path: path.into(),
        interval: check.interval,
        timeout: Some(check.timeout),
        healthy: check.healthy_threshold,
        unhealthy: check.unhealthy_threshold,
        codes: String::new(),
    }
}

pub(in crate::load_balancers) async fn attributes(
    apis: &Apis,
    balancer: &str,
) -> Result<Attributes> {
    let call = apis.elb.call("DescribeLoadBalancerAttributes", |c| {
        c.describe_load_balancer_attributes().load_balancer_name(balancer).send()
    });
    let Some(all) = call.await?.load_balancer_attributes else { return Ok(Attributes::new()) };
    let log = all.access_log();
    let draining = all.connection_draining();
    let flag = |on: Option<bool>| Some(on.unwrap_or_default().to_string());
    let number = |number: Option<i32>| number.map(|number| number.to_string());
    let values = [
        (name::CROSS_ZONE, flag(all.cross_zone_load_balancing().map(|zones| zones.enabled))),
        (name::LOG, flag(log.map(|log| log.enabled))),
        (name::LOG_BUCKET, log.and_then(|log| log.s3_bucket_name.clone())),
        (name::LOG_PREFIX, log.and_then(|log| log.s3_bucket_prefix.clone())),
        (name::LOG_INTERVAL, number(log.and_then(|log| log.emit_interval))),
        (name::DRAINING, flag(draining.map(|draining| draining.enabled))),
        (name::DRAINING_TIMEOUT, number(draining.and_then(|draining| draining.timeout))),
        (name::IDLE_TIMEOUT, number(all.connection_settings().map(|s| s.idle_timeout))),
    ];
    Ok(values.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect())
}

/// The tags of up to 20 load balancers, by name.
pub(in crate::load_balancers) async fn tags(
    apis: &Apis,
    names: &[String],
) -> Result<Vec<(String, Tags)>> {
    let call = apis.elb.call("DescribeTags", |c| {
        c.describe_tags().set_load_balancer_names(Some(names.to_vec())).send()
    });
    let entry = |found: &elb::TagDescription| {
        let tags = found.tags().iter().map(|tag| (tag.key.clone(), text(tag.value())));
        (text(found.load_balancer_name()), tags.collect())
    };
    Ok(call.await?.tag_descriptions().iter().map(entry).collect())
}
