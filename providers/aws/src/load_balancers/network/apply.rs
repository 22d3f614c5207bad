//! The calls that change a network load balancer.

use std::net::IpAddr;

use aws_sdk_elasticloadbalancingv2::types as elb;
use cloud_api::{Error, Result, Tags};

use super::model::{self, Listener, Mapping, Write};
use super::observe;
use crate::account::Account;
use crate::api::{Apis, Tolerate, of_unknown_outcome};
use crate::load_balancers::apply::{Target, given, register};
use crate::load_balancers::attributes::{Attributes, differing};

/// Sends the write, and fills in what AWS returns.
pub(in crate::load_balancers) async fn apply(
    account: &Account,
    to: &Target,
    write: &mut Write,
) -> Result<()> {
    let apis = &account.apis;
    let name = &to.read.name;
    macro_rules! call {
        ($operation:literal, $method:ident $($rest:tt)*) => {
            apis.elbv2.call($operation, |c| c.$method()$($rest)*.send()).await
        };
    }
    // Creating and modifying take the same settings through builders that share no trait.
    macro_rules! with_probe {
        ($probe:expr, $($call:tt)*) => {
            call!($($call)*
                .health_check_protocol($probe.protocol.as_str().into())
                .health_check_port($probe.port_text())
                .set_health_check_path(Some($probe.path.clone()).filter(|path| !path.is_empty()))
                .set_matcher(matcher(&$probe.codes))
                .health_check_interval_seconds($probe.interval)
                .set_health_check_timeout_seconds($probe.timeout)
                .healthy_threshold_count($probe.healthy)
                .unhealthy_threshold_count($probe.unhealthy))
        };
    }
    macro_rules! with_listener {
        ($listener:ident, $($call:tt)*) => {
            call!($($call)*
                .port($listener.port)
                .protocol($listener.protocol.as_str().into())
                .set_certificates(certificates($listener))
                .set_ssl_policy($listener.tls_policy.clone())
                .set_alpn_policy($listener.alpn.clone().map(|policy| vec![policy]))
                .default_actions(forward(to.arn(&$listener.target))))
        };
    }
    match write {
        Write::Create { lb, tags: wanted } => {
            let made = call!(
                "CreateLoadBalancer",
                create_load_balancer
                    .name(&lb.name)
                    .set_ip_address_type(lb.dual_stack.then_some(elb::IpAddressType::Dualstack))
                    .set_enable_prefix_for_ipv6_source_nat(
                        lb.source_nat.then(|| on_off(true).into())
                    )
                    .r#type(elb::LoadBalancerTypeEnum::Network)
                    .set_scheme(lb.internal.then_some(elb::LoadBalancerSchemeEnum::Internal))
                    .set_subnet_mappings(Some(lb.mappings.iter().map(mapping).collect()))
                    .set_security_groups(Some(lb.groups.clone()).filter(|ids| !ids.is_empty()))
                    .set_tags(tags(wanted))
            )?;
            let made = made.load_balancers().first();
            lb.arn = given(made.and_then(|lb| lb.load_balancer_arn()))?;
            lb.hostname = given(made.and_then(|lb| lb.dns_name()))?;
        }
        Write::Delete(_) => {
            call!("DeleteLoadBalancer", delete_load_balancer.load_balancer_arn(to.arn(name)))
                .tolerate("LoadBalancerNotFound")?;
        }
        Write::Tag(related, new) => {
            // A policy with conditions on tags denies this for listeners that Go left untagged.
            for arn in &*related {
                call!("AddTags", add_tags.resource_arns(arn).set_tags(tags(new))).if_permitted()?;
            }
            call!("AddTags", add_tags.resource_arns(to.arn(name)).set_tags(tags(new)))?;
        }
        Write::SetGroups { ids, exempts_private_link } => {
            let enforced = exempts_private_link.map(|exempts| on_off(!exempts));
            call!(
                "SetSecurityGroups",
                set_security_groups
                    .load_balancer_arn(to.arn(name))
                    .set_security_groups(Some(ids.clone()))
                    .set_enforce_security_group_inbound_rules_on_private_link_traffic(
                        enforced.map(Into::into)
                    )
            )?;
        }
        Write::SetDualStack(on) => {
            let kind = if *on { "dualstack" } else { "ipv4" };
            call!(
                "SetIpAddressType",
                set_ip_address_type.load_balancer_arn(to.arn(name)).ip_address_type(kind.into())
            )?;
        }
        Write::SetSubnets { mappings, source_nat } => {
            call!(
                "SetSubnets",
                set_subnets
                    .load_balancer_arn(to.arn(name))
                    .set_subnet_mappings(Some(mappings.iter().map(mapping).collect()))
                    .enable_prefix_for_ipv6_source_nat(on_off(*source_nat).into())
            )?;
        }
        Write::SetAttributes(new) => {
            let build =
                |(key, value)| elb::LoadBalancerAttribute::builder().key(key).value(value).build();
            let new: Vec<_> = new.iter().map(build).collect();
            call!(
                "ModifyLoadBalancerAttributes",
                modify_load_balancer_attributes
                    .load_balancer_arn(to.arn(name))
                    .set_attributes(Some(new.clone()))
            )?;
        }
        Write::CreateTargetGroup { group, tags: wanted } => {
            let made = with_probe!(
                group.probe,
                "CreateTargetGroup",
                create_target_group
                    .name(&group.name)
                    .vpc_id(&account.site.vpc)
                    .target_type(if group.has_ip_targets { "ip" } else { "instance" }.into())
                    .set_ip_address_type(
                        group.is_ipv6.then_some(elb::TargetGroupIpAddressTypeEnum::Ipv6)
                    )
                    .port(group.port)
                    .protocol(group.protocol.as_str().into())
                    .set_tags(tags(wanted))
            )?;
            let made = made.target_groups().first();
            group.arn = given(made.and_then(|made| made.target_group_arn()))?;
            group.probe.timeout = made.and_then(|made| made.health_check_timeout_seconds);
        }
        Write::DeleteTargetGroup(group) => {
            call!("DeleteTargetGroup", delete_target_group.target_group_arn(to.arn(group)))
                .tolerate("TargetGroupNotFound")?;
        }
        Write::SetProbe { group, probe, .. } => {
            with_probe!(
                probe,
                "ModifyTargetGroup",
                modify_target_group.target_group_arn(to.arn(group))
            )?;
        }
        Write::SetTargetAttributes(group, new) => {
            set_attributes(apis, &to.arn(group), new.clone()).await?
        }
        Write::InheritAttributes(group, inherited) => {
            let arn = to.arn(group);
            let mut new = inherited.clone();
            // Reads may not show the group yet.
            let actual =
                observe::target_attributes(apis, &arn).await.tolerate("TargetGroupNotFound")?;
            if let Some(actual) = actual {
                new = differing(&new, &actual);
                new.retain(|key, _| actual.contains_key(key));
            }
            if !new.is_empty() {
                set_attributes(apis, &arn, new).await?;
            }
        }
        Write::Register(group, new) => {
            let arn = &to.arn(group);
            let send = |some: Vec<model::Target>| async move {
                let some = targets(to, &some);
                call!(
                    "RegisterTargets",
                    register_targets.target_group_arn(arn).set_targets(some.clone())
                )
                .map(drop)
            };
            match new.first().filter(|(id, _)| id.parse::<IpAddr>().is_err()) {
                Some(&(_, port)) => {
                    let on_port =
                        |ids: Vec<String>| send(ids.into_iter().map(|id| (id, port)).collect());
                    let mut ids = new.iter().map(|(id, _)| id.clone()).collect();
                    register(account, &mut ids, on_port).await?;
                    new.retain(|(id, _)| ids.contains(id));
                }
                None => register_addresses(new.clone(), send).await?,
            }
        }
        Write::Deregister(group, old) => {
            let old = targets(to, old);
            call!(
                "DeregisterTargets",
                deregister_targets.target_group_arn(to.arn(group)).set_targets(old.clone())
            )?;
        }
        Write::Certificate(listener, arn, true) => {
            call!(
                "AddListenerCertificates",
                add_listener_certificates
                    .listener_arn(&listener.arn)
                    .certificates(certificate(arn))
            )?;
        }
        Write::Certificate(listener, arn, false) => {
            call!(
                "RemoveListenerCertificates",
                remove_listener_certificates
                    .listener_arn(&listener.arn)
                    .certificates(certificate(arn))
            )?;
        }
        Write::SetListenerAttributes(listener, new) => {
            let build =
                |(key, value)| elb::ListenerAttribute::builder().key(key).value(value).build();
            let new: Vec<_> = new.iter().map(build).collect();
            call!(
                "ModifyListenerAttributes",
                modify_listener_attributes
                    .listener_arn(&listener.arn)
                    .set_attributes(Some(new.clone()))
            )?;
        }
        Write::Listen(listener, wanted) => {
            let made = with_listener!(
                listener,
                "CreateListener",
                create_listener.load_balancer_arn(to.arn(name)).set_tags(tags(wanted))
            )?;
            let made = made.listeners().first();
            listener.arn = given(made.and_then(|made| made.listener_arn()))?;
            if listener.certificate.is_some() && listener.tls_policy.is_none() {
                listener.tls_policy = made.and_then(|made| made.ssl_policy.clone());
            }
        }
        Write::ModifyListener { new, .. } => {
            with_listener!(new, "ModifyListener", modify_listener.listener_arn(&new.arn))?;
            new.alpn.take_if(|policy| policy == "None");
        }
        Write::Unlisten(old) => {
            call!("DeleteListener", delete_listener.listener_arn(&old.arn))
                .tolerate("ListenerNotFound")?;
        }
    }
    Ok(())
}

async fn set_attributes(apis: &Apis, arn: &str, new: Attributes) -> Result<()> {
    let build = |(key, value)| elb::TargetGroupAttribute::builder().key(key).value(value).build();
    let new: Vec<_> = new.into_iter().map(build).collect();
    let call = apis.elbv2.call("ModifyTargetGroupAttributes", |c| {
        c.modify_target_group_attributes()
            .target_group_arn(arn)
            .set_attributes(Some(new.clone()))
            .send()
    });
    call.await.map(drop)
}

/// An IP target outside the VPC's subnets has no zone, and ELB requires the zone `all` for it.
fn targets(to: &Target, all: &[model::Target]) -> Option<Vec<elb::TargetDescription>> {
    let is_outside =
        |address| !to.read.observed.subnets.iter().any(|subnet| subnet.contains(address));
    let describe = |(id, port): &model::Target| {
        let zone = id.parse().is_ok_and(is_outside).then(|| "all".to_owned());
        elb::TargetDescription::builder().id(id).port(*port).set_availability_zone(zone).build()
    };
    Some(all.iter().map(describe).collect())
}

fn on_off(on: bool) -> &'static str {
    if on { "on" } else { "off" }
}

fn matcher(codes: &str) -> Option<elb::Matcher> {
    (!codes.is_empty()).then(|| elb::Matcher::builder().http_code(codes).build())
}

fn tags(tags: &Tags) -> Option<Vec<elb::Tag>> {
    Some(
        tags.iter().map(|(key, value)| elb::Tag::builder().key(key).value(value).build()).collect(),
    )
}

fn mapping(mapping: &Mapping) -> elb::SubnetMapping {
    elb::SubnetMapping::builder()
        .subnet_id(&mapping.subnet)
        .set_allocation_id(mapping.eip.clone())
        .set_private_ipv4_address(mapping.private_ip.clone())
        .set_ipv6_address(mapping.ipv6.clone())
        .set_source_nat_ipv6_prefix(mapping.source_nat_prefix.clone())
        .build()
}

fn certificate(arn: &str) -> elb::Certificate {
    elb::Certificate::builder().certificate_arn(arn).build()
}

fn certificates(listener: &Listener) -> Option<Vec<elb::Certificate>> {
    Some(vec![certificate(listener.certificate.as_ref()?)])
}

fn forward(target_group: String) -> elb::Action {
    let action = elb::Action::builder().r#type(elb::ActionTypeEnum::Forward);
    action.target_group_arn(target_group).build()
}

/// AWS rejects a whole call for one unreachable address, so the batch is bisected.
async fn register_addresses<F: Future<Output = Result<()>>>(
    targets: Vec<model::Target>,
    send: impl Fn(Vec<model::Target>) -> F,
) -> Result<()> {
    let is_unfit =
        |error: &Error| matches!(error.code(), Some("InvalidTarget" | "ValidationError"));
    let outcomes = cloud_kit::bisect(targets, send, is_unfit).await;
    let is_partial = outcomes.iter().any(|(_, outcome)| outcome.is_ok());
    match outcomes.into_iter().find_map(|(_, outcome)| outcome.err()) {
        Some(error) if is_partial => Err(of_unknown_outcome(&error)),
        error => error.map_or(Ok(()), Err),
    }
}
