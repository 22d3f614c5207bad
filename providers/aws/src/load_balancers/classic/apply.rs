//! The calls that change a classic load balancer.

use aws_sdk_elasticloadbalancing::error::BuildError;
use aws_sdk_elasticloadbalancing::types as elb;
use cloud_api::{Error, Result, Tags};

use super::model::{Policy, Write};
use super::plan;
use crate::account::Account;
use crate::api::Tolerate;
use crate::load_balancers::apply::{given, register};
use crate::load_balancers::attributes::{self as name, Attributes};
use crate::load_balancers::probe::Probe;
use crate::load_balancers::spec::Listener;

/// Sends the write for the load balancer `name`, and fills in what AWS returns.
pub(in crate::load_balancers) async fn apply(
    account: &Account,
    name: &str,
    write: &mut Write,
) -> Result<()> {
    let api = &account.apis.elb;
    // Every call takes the load balancer's name, and only the create returns anything that we need.
    macro_rules! call {
        ($operation:literal, $method:ident $($rest:tt)*) => {
            api.call($operation, |c| c.$method().load_balancer_name(name)$($rest)*.send()).await
        };
    }
    match write {
        Write::Create { lb, tags: wanted } => {
            let listeners = listeners(&lb.listeners)?;
            let tags = tags(wanted)?;
            let made = call!(
                "CreateLoadBalancer",
                create_load_balancer
                    .set_scheme(lb.internal.then(|| "internal".into()))
                    .set_subnets(Some(lb.subnets.clone()))
                    .set_security_groups(Some(lb.groups.clone()))
                    .set_listeners(listeners.clone())
                    .set_tags(tags.clone())
            )?;
            lb.hostname = given(made.dns_name())?;
            Ok(())
        }
        Write::Delete { .. } => call!("DeleteLoadBalancer", delete_load_balancer).map(drop),
        Write::Tag(new) => {
            let tags = tags(new)?;
            let call = api.call("AddTags", |c| {
                c.add_tags().load_balancer_names(name).set_tags(tags.clone()).send()
            });
            call.await.map(drop)
        }
        Write::SetGroups { groups, .. } => call!(
            "ApplySecurityGroupsToLoadBalancer",
            apply_security_groups_to_load_balancer.set_security_groups(Some(groups.clone()))
        )
        .map(drop),
        Write::AttachSubnets(ids) => call!(
            "AttachLoadBalancerToSubnets",
            attach_load_balancer_to_subnets.set_subnets(Some(ids.clone()))
        )
        .map(drop),
        Write::DetachSubnets(ids) => call!(
            "DetachLoadBalancerFromSubnets",
            detach_load_balancer_from_subnets.set_subnets(Some(ids.clone()))
        )
        .map(drop),
        Write::SetAttributes(all) => {
            let all = attributes(all).map_err(unbuildable)?;
            call!(
                "ModifyLoadBalancerAttributes",
                modify_load_balancer_attributes.load_balancer_attributes(all.clone())
            )
            .map(drop)
        }
        Write::SetProbe(probe) => {
            let check = health_check(probe).map_err(unbuildable)?;
            call!("ConfigureHealthCheck", configure_health_check.health_check(check.clone()))
                .map(drop)
        }
        Write::Listen(new) => {
            let new = listeners(new)?;
            call!(
                "CreateLoadBalancerListeners",
                create_load_balancer_listeners.set_listeners(new.clone())
            )
            .map(drop)
        }
        Write::Unlisten(ports) => call!(
            "DeleteLoadBalancerListeners",
            delete_load_balancer_listeners.set_load_balancer_ports(Some(ports.clone()))
        )
        .map(drop),
        Write::CreatePolicy(Policy { name: policy, kind, attribute: (key, value) }) => {
            let attribute =
                elb::PolicyAttribute::builder().attribute_name(*key).attribute_value(&*value);
            call!(
                "CreateLoadBalancerPolicy",
                create_load_balancer_policy
                    .policy_name(&*policy)
                    .policy_type_name(*kind)
                    .policy_attributes(attribute.clone().build())
            )
            .tolerate("DuplicatePolicyName")
            .map(drop)
        }
        Write::SetListenerPolicies(port, names) => call!(
            "SetLoadBalancerPoliciesOfListener",
            set_load_balancer_policies_of_listener
                .load_balancer_port(*port)
                .set_policy_names(Some(names.clone()))
        )
        .map(drop),
        Write::SetBackendPolicies(port, names) => call!(
            "SetLoadBalancerPoliciesForBackendServer",
            set_load_balancer_policies_for_backend_server
                .instance_port(*port)
                .set_policy_names(Some(names.clone()))
        )
        .map(drop),
        Write::Register(ids) => {
            let send = |ids: Vec<String>| async move {
                call!(
                    "RegisterInstancesWithLoadBalancer",
                    register_instances_with_load_balancer.set_instances(instances(&ids))
                )
                .map(drop)
            };
            register(account, ids, send).await
        }
        Write::Deregister(ids) => {
            // ELB rejects the whole call if one instance was already deregistered by its
            // termination.
            let send = |ids: Vec<String>| async move {
                call!(
                    "DeregisterInstancesFromLoadBalancer",
                    deregister_instances_from_load_balancer.set_instances(instances(&ids))
                )
                .map(drop)
            };
            let has_left = |error: &Error| error.code() == Some("InvalidInstance");
            let outcomes = cloud_kit::bisect(ids.iter().cloned().collect(), send, has_left).await;
            outcomes
                .into_iter()
                .try_for_each(|(_, outcome)| outcome.tolerate("InvalidInstance").map(drop))
        }
    }
}

fn unbuildable(error: BuildError) -> Error {
    Error::invalid(error.to_string())
}

fn instances(ids: &[String]) -> Option<Vec<elb::Instance>> {
    Some(ids.iter().map(|id| elb::Instance::builder().instance_id(id).build()).collect())
}

fn tags(tags: &Tags) -> Result<Option<Vec<elb::Tag>>> {
    let built = tags.iter().map(|(key, value)| elb::Tag::builder().key(key).value(value).build());
    built.collect::<Result<_, _>>().map(Some).map_err(unbuildable)
}

fn listeners(listeners: &[Listener]) -> Result<Option<Vec<elb::Listener>>> {
    let build = |listener: &Listener| {
        elb::Listener::builder()
            .load_balancer_port(listener.port)
            .protocol(&listener.protocol)
            .instance_port(listener.node_port)
            .instance_protocol(&listener.node_protocol)
            .set_ssl_certificate_id(listener.certificate.clone())
            .build()
    };
    listeners.iter().map(build).collect::<Result<_, _>>().map(Some).map_err(unbuildable)
}

fn health_check(probe: &Probe) -> Result<elb::HealthCheck, BuildError> {
    elb::HealthCheck::builder()
        .target(plan::target(probe))
        .interval(probe.interval)
        .set_timeout(probe.timeout)
        .healthy_threshold(probe.healthy)
        .unhealthy_threshold(probe.unhealthy)
        .build()
}

fn attributes(all: &Attributes) -> Result<elb::LoadBalancerAttributes, BuildError> {
    let flag = |name| all.get(name).is_some_and(|value| value == "true");
    let number = |name| all.get(name).and_then(|value| value.parse().ok());
    let log = elb::AccessLog::builder()
        .enabled(flag(name::LOG))
        .set_s3_bucket_name(all.get(name::LOG_BUCKET).cloned())
        .set_s3_bucket_prefix(all.get(name::LOG_PREFIX).cloned())
        .set_emit_interval(number(name::LOG_INTERVAL));
    let draining = elb::ConnectionDraining::builder()
        .enabled(flag(name::DRAINING))
        .set_timeout(number(name::DRAINING_TIMEOUT));
    let zones = elb::CrossZoneLoadBalancing::builder().enabled(flag(name::CROSS_ZONE));
    let idle = elb::ConnectionSettings::builder().set_idle_timeout(number(name::IDLE_TIMEOUT));
    Ok(elb::LoadBalancerAttributes::builder()
        .access_log(log.build())
        .connection_draining(draining.build())
        .cross_zone_load_balancing(zones.build())
        .connection_settings(idle.build()?)
        .build())
}
