//! The health check results of CLBs and NLBs, read at the lowest priority.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use aws_sdk_elasticloadbalancing::types::InstanceState;
use aws_sdk_elasticloadbalancingv2::types::TargetHealthDescription;
use cloud_api::{
    Annotations, BackendHealth, Cluster, EndpointTarget, HealthCheck, Node, Result, Service,
    Target, TargetState, Uid,
};
use futures::FutureExt;

use super::annotations::{PROBE_PATH, TYPE};
use super::probe::Probe;
use super::{classic, external, members, network};
use crate::account::Account;
use crate::api::{at_low_priority, text};

pub(crate) struct TargetHealth(pub Arc<Account>);

/// An instance's ID or an IP address, its state and AWS's reason.
type Found = (String, TargetState, String);

/// One health check.
struct Check {
    probe: Probe,
    port: i32,
    found: Vec<Found>,
    readiness_gate: Option<String>,
}

/// `None` if the load balancer does not exist.
type Checks = Result<Option<Vec<Check>>>;

#[async_trait]
impl BackendHealth for TargetHealth {
    async fn health_checks(
        &self,
        service: &Service,
        cluster: &Cluster,
    ) -> Result<Option<Vec<HealthCheck>>> {
        let is_external = external::is_selected(service);
        let hostname = service.ingress.first().map(ToString::to_string).filter(|_| is_external);
        let name = hostname.as_deref().and_then(external::name_in_hostname);
        let name = name.map_or_else(|| service.uid.cloud_name(), str::to_owned);
        let wants_network =
            is_external || Annotations::new(&service.annotations).raw(&TYPE) == Some("nlb");
        let mut checks = None;
        // A Service whose type annotation was edited still has a load balancer of the other kind.
        for is_network in [wants_network, !wants_network] {
            let read =
                if is_network { self.network(&name).boxed() } else { self.classic(&name).boxed() };
            match at_low_priority(read).await {
                Err(error) if error.code().is_some_and(|code| code.ends_with("NotFound")) => {}
                read => checks = read?,
            }
            if checks.is_some() {
                break;
            }
        }
        let with_id = |node| Some((members::instance_of(&self.0.site, Arc::as_ref(node))?, node));
        let nodes: BTreeMap<String, &Arc<Node>> =
            cluster.nodes.iter().filter_map(with_id).collect();
        let check = |Check { probe, port, found, readiness_gate }| {
            let mut check = HealthCheck::new(&probe.protocol, port.try_into().unwrap_or_default());
            check.path = probe.path;
            check.path_annotation = PROBE_PATH.name;
            check.readiness_gate = readiness_gate;
            let endpoint = |(id, state, reason): &Found| {
                Some(EndpointTarget::new(id.parse().ok()?, *state, reason))
            };
            check.endpoints = found.iter().filter_map(endpoint).collect();
            let target =
                |(id, state, reason)| Some(Target::new(Arc::clone(nodes.get(&id)?), state, reason));
            check.targets = found.into_iter().filter_map(target).collect();
            check
        };
        Ok(checks.map(|checks| checks.into_iter().map(check).collect()))
    }
}

impl TargetHealth {
    async fn classic(&self, name: &str) -> Checks {
        let elb = &self.0.apis.elb;
        let listed = elb.call("DescribeLoadBalancers", |c| {
            c.describe_load_balancers().load_balancer_names(name).send()
        });
        let listed = listed.await?;
        let Some(lb) = listed.load_balancer_descriptions().first() else { return Ok(None) };
        let probe = lb.health_check().map(classic::probe).unwrap_or_default();
        let health = elb.call("DescribeInstanceHealth", |c| {
            c.describe_instance_health().load_balancer_name(name).send()
        });
        let found = health.await?.instance_states().iter().filter_map(instance).collect();
        let port = probe.port.unwrap_or_default();
        Ok(Some(vec![Check { probe, port, found, readiness_gate: None }]))
    }

    /// Falls back to a case-insensitive search: a name taken from a Service's hostname is lower
    /// case.
    async fn arn_of(&self, name: &str) -> Result<Option<String>> {
        let apis = &self.0.apis;
        let named = apis
            .elbv2
            .call("DescribeLoadBalancers", |c| c.describe_load_balancers().names(name).send());
        match named.await {
            Ok(named) => Ok(named.load_balancers().first().map(|it| text(it.load_balancer_arn()))),
            Err(error)
                if error.code() == Some("LoadBalancerNotFound") && !Uid::is_cloud_name(name) =>
            {
                let mut all = network::list(apis).await?.into_values();
                Ok(all.find(|lb| lb.name.eq_ignore_ascii_case(name)).map(|lb| lb.arn))
            }
            Err(error) => Err(error),
        }
    }

    async fn network(&self, name: &str) -> Checks {
        let elbv2 = &self.0.apis.elbv2;
        let Some(arn) = self.arn_of(name).await? else { return Ok(None) };
        let mut checks = Vec::new();
        for group in network::target_groups_of(&self.0.apis, &arn).await? {
            let health = elbv2.call("DescribeTargetHealth", |c| {
                c.describe_target_health().target_group_arn(&group.arn).send()
            });
            let health = health.await?;
            let targets = health.target_health_descriptions();
            let probed = targets.iter().find_map(|it| it.health_check_port()?.parse().ok());
            let has_gate = group.has_ip_targets && self.0.site.config.serves_external;
            checks.push(Check {
                port: probed.unwrap_or(group.probed_port()),
                found: targets.iter().filter_map(target).collect(),
                readiness_gate: has_gate
                    .then(|| format!("{}{}", external::READINESS_GATE, group.name)),
                probe: group.probe,
            });
        }
        Ok(Some(checks))
    }
}

/// Only the description shows that an instance is being registered or deregistered.
fn instance(instance: &InstanceState) -> Option<Found> {
    let description = text(instance.description());
    let state = if description.contains("deregistration") {
        return None;
    } else if instance.state() == Some("InService") {
        TargetState::Healthy
    } else if description.contains("registration") || description.contains("has not passed") {
        TargetState::Starting
    } else if description.contains("UnhealthyThreshold") {
        TargetState::Failing
    } else {
        TargetState::Unused
    };
    Some((text(instance.instance_id()), state, description))
}

fn target(described: &TargetHealthDescription) -> Option<Found> {
    let health = described.target_health()?;
    let reason = text(health.reason().map(|reason| reason.as_str()));
    let state = match (health.state()?.as_str(), reason.as_str()) {
        ("draining", _) => return None,
        ("healthy", _) => TargetState::Healthy,
        ("initial", _) => TargetState::Starting,
        ("unused" | "unavailable", _) => TargetState::Unused,
        (_, "Target.ResponseCodeMismatch") => TargetState::BadStatus,
        (_, "Target.Timeout") => TargetState::Unreachable,
        _ => TargetState::Failing,
    };
    let words: Vec<_> = [&*reason].into_iter().chain(health.description()).collect();
    Some((text(described.target()?.id()), state, words.join(": ")))
}
