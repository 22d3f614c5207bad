//! The calls that change a network load balancer.

use aws_sdk_elasticloadbalancingv2::types as elb;
use cloud_api::{Result, Tags};

use super::{Front, Mapping, Step, observe};
use crate::api::{Apis, Tolerate};
use crate::balancers::apply::Run;
use crate::balancers::attributes::{Attributes, differing};
use crate::balancers::members::Ids;

const TARGETS_PER_CALL: usize = 100;

pub(in crate::balancers) async fn apply(run: &Run<'_>, step: Step) -> Result<()> {
    let (apis, site) = (&run.observer.account.apis, &run.observer.account.site);
    let balancer = || run.id(&run.name);
    macro_rules! call {
        ($operation:literal, $method:ident $($rest:tt)*) => {
            apis.elbv2.call($operation, |c| c.$method()$($rest)*.send()).await
        };
    }
    // Creating and modifying take the same settings through builders that share no trait.
    macro_rules! with_probe {
        ($probe:ident, $($call:tt)*) => {
            call!($($call)*
                .health_check_protocol($probe.protocol.as_str().into())
                .health_check_port($probe.port_text())
                .set_health_check_path(Some($probe.path.clone()).filter(|path| !path.is_empty()))
                .health_check_interval_seconds($probe.interval)
                .set_health_check_timeout_seconds($probe.timeout)
                .healthy_threshold_count($probe.healthy)
                .unhealthy_threshold_count($probe.unhealthy))
        };
    }
    macro_rules! with_front {
        ($front:ident, $($call:tt)*) => {
            call!($($call)*
                .port($front.port)
                .protocol($front.protocol.as_str().into())
                .set_certificates(certificates(&$front))
                .set_ssl_policy($front.tls_policy.clone())
                .default_actions(forward(run.id(&$front.target))))
        };
    }
    match step {
        Step::Create { internal, subnets, groups, tags: wanted } => {
            let made = call!(
                "CreateLoadBalancer",
                create_load_balancer
                    .name(&run.name)
                    .r#type(elb::LoadBalancerTypeEnum::Network)
                    .set_scheme(internal.then_some(elb::LoadBalancerSchemeEnum::Internal))
                    .set_subnet_mappings(Some(subnets.iter().map(mapping).collect()))
                    .set_security_groups(run.ids(&groups))
                    .set_tags(tags(&wanted))
            )?;
            let made = made.load_balancers().first();
            run.made(&run.name, made.and_then(|lb| lb.load_balancer_arn()))?;
            *run.hostname.lock() = made.and_then(|lb| lb.dns_name.clone());
        }
        Step::Delete => {
            call!("DeleteLoadBalancer", delete_load_balancer.load_balancer_arn(balancer()))
                .tolerate("LoadBalancerNotFound")?;
        }
        Step::Tag(arn, new) => {
            call!("AddTags", add_tags.resource_arns(&arn).set_tags(tags(&new)))?;
        }
        Step::SetGroups(groups) => {
            call!(
                "SetSecurityGroups",
                set_security_groups
                    .load_balancer_arn(balancer())
                    .set_security_groups(run.ids(&groups))
            )?;
        }
        Step::SetAttributes(new) => {
            let build =
                |(key, value)| elb::LoadBalancerAttribute::builder().key(key).value(value).build();
            let new: Vec<_> = new.into_iter().map(build).collect();
            call!(
                "ModifyLoadBalancerAttributes",
                modify_load_balancer_attributes
                    .load_balancer_arn(balancer())
                    .set_attributes(Some(new.clone()))
            )?;
        }
        Step::CreateTargetGroup { name, shape, probe, tags: wanted } => {
            let made = with_probe!(
                probe,
                "CreateTargetGroup",
                create_target_group
                    .name(&name)
                    .vpc_id(&site.vpc)
                    .target_type(elb::TargetTypeEnum::Instance)
                    .port(shape.node_port)
                    .protocol(shape.protocol.as_str().into())
                    .set_tags(tags(&wanted))
            )?;
            run.made(
                &name,
                made.target_groups().first().and_then(|group| group.target_group_arn()),
            )?;
        }
        Step::DeleteTargetGroup(name) => {
            call!("DeleteTargetGroup", delete_target_group.target_group_arn(run.id(&name)))
                .tolerate("TargetGroupNotFound")?;
        }
        Step::SetProbe(name, probe) => {
            with_probe!(
                probe,
                "ModifyTargetGroup",
                modify_target_group.target_group_arn(run.id(&name))
            )?;
        }
        Step::SetTargetAttributes(name, new) => set_attributes(apis, &run.id(&name), new).await?,
        Step::CopyTargetAttributes(name, wanted) => {
            let actual = observe::target_attributes(apis, &run.id(&name)).await?;
            let mut new = differing(&wanted, &actual);
            new.retain(|key, _| actual.contains_key(key));
            if !new.is_empty() {
                set_attributes(apis, &run.id(&name), new).await?;
            }
        }
        Step::Register { group, ids, leaving } => {
            let arn = run.id(&group);
            match register(apis, &arn, &ids).await {
                Err(error) if error.code() == Some("TooManyTargets") && !leaving.is_empty() => {
                    deregister(apis, &arn, &leaving).await?;
                    register(apis, &arn, &ids).await?;
                }
                other => other?,
            }
        }
        Step::Deregister(group, ids) => deregister(apis, &run.id(&group), &ids).await?,
        Step::Listen(front, wanted) => {
            with_front!(
                front,
                "CreateListener",
                create_listener.load_balancer_arn(balancer()).set_tags(tags(&wanted))
            )?;
        }
        Step::ModifyListener(arn, front) => {
            with_front!(front, "ModifyListener", modify_listener.listener_arn(&arn))?;
        }
        Step::Unlisten(arn) => {
            call!("DeleteListener", delete_listener.listener_arn(&arn))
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

async fn register(apis: &Apis, arn: &str, ids: &Ids) -> Result<()> {
    for some in targets(ids).chunks(TARGETS_PER_CALL) {
        let call = apis.elbv2.call("RegisterTargets", |c| {
            c.register_targets().target_group_arn(arn).set_targets(Some(some.to_vec())).send()
        });
        call.await?;
    }
    Ok(())
}

async fn deregister(apis: &Apis, arn: &str, ids: &Ids) -> Result<()> {
    for some in targets(ids).chunks(TARGETS_PER_CALL) {
        let call = apis.elbv2.call("DeregisterTargets", |c| {
            c.deregister_targets().target_group_arn(arn).set_targets(Some(some.to_vec())).send()
        });
        call.await?;
    }
    Ok(())
}

fn targets(ids: &Ids) -> Vec<elb::TargetDescription> {
    ids.iter().map(|id| elb::TargetDescription::builder().id(id).build()).collect()
}

fn tags(tags: &Tags) -> Option<Vec<elb::Tag>> {
    Some(
        tags.iter().map(|(key, value)| elb::Tag::builder().key(key).value(value).build()).collect(),
    )
}

fn mapping((subnet, eip, private_ip): &Mapping) -> elb::SubnetMapping {
    let mapping = elb::SubnetMapping::builder().subnet_id(subnet).set_allocation_id(eip.clone());
    mapping.set_private_ipv4_address(private_ip.clone()).build()
}

fn certificates(front: &Front) -> Option<Vec<elb::Certificate>> {
    let arn = front.certificate.as_ref()?;
    Some(vec![elb::Certificate::builder().certificate_arn(arn).build()])
}

fn forward(target_group: String) -> elb::Action {
    let action = elb::Action::builder().r#type(elb::ActionTypeEnum::Forward);
    action.target_group_arn(target_group).build()
}
