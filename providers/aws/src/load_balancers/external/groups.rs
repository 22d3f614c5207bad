//! The two security groups of an external load balancer. Its own one admits the clients. The backend
//! group has no rules: all load balancers share it, so that the Nodes can admit them with one rule.

use cloud_api::{Annotations, Error, Result, Service, Tags, Want};

use super::{bare_rules, names, node_rules};
use crate::load_balancers::annotations as a;
use crate::load_balancers::groups::Group;
use crate::load_balancers::names::NETWORK_GROUP_DESCRIPTION;
use crate::load_balancers::plan::Facts;
use crate::load_balancers::spec::Spec;
use crate::load_balancers::steps::{Plan, Stage, Write};
use crate::load_balancers::{attributes, own_group};

const BACKEND_DESCRIPTION: &str = "[k8s] Shared Backend SecurityGroup for LoadBalancer";

fn find<'a>(facts: &Facts<'a>, test: impl Fn(&Group) -> bool) -> Option<&'a Group> {
    facts.seen.groups.values().map(|group| &**group).find(|group| test(group))
}

fn own<'a>(facts: &Facts<'a>) -> Option<&'a Group> {
    let stack = super::stack(&facts.site.config, facts.cluster, facts.service)?;
    find(facts, |group| names::stack_of(facts.site, &group.tags) == Some(&stack))
}

pub(super) fn backend<'a>(facts: &Facts<'a>) -> Option<&'a Group> {
    find(facts, |group| names::is_backend_group(facts.site, &group.tags))
}

fn wants_backend(service: &Service) -> bool {
    let annotations = Annotations::new(&service.annotations);
    service.want == Want::Present
        && super::is_selected(service)
        && (annotations.list(&a::GROUPS).is_empty()
            || a::flag(annotations, &a::MANAGE_RULES).is_ok_and(|on| on))
}

/// `CreateLoadBalancer` answers with any load balancer of that name and those settings.
pub(in crate::load_balancers) fn check_creation(facts: &Facts, spec: &Spec) -> Result<()> {
    let Some(external) = &spec.external else { return Ok(()) };
    let refuse =
        |setting: cloud_api::Setting, why| Err(Error::invalid(format!("{}: {why}", setting.name)));
    let (addresses, internal) = (&spec.addresses, spec.exposure.internal);
    if external.wants_no_groups {
        return refuse(a::NO_GROUPS, "true is not supported for a new load balancer");
    } else if internal && !addresses.eips.is_empty() {
        return refuse(a::EIPS, "the scheme must be internet-facing");
    } else if !internal && !addresses.private_ips.is_empty() {
        return refuse(a::PRIVATE_IPS, "the scheme must be internal");
    }
    let Some(name) = &external.name else { return Ok(()) };
    let rival = facts.cluster.services.values().find(|other| {
        other.to_string() != facts.service.to_string()
            && super::is_selected(other)
            && Annotations::new(&other.annotations).text(&a::NAME) == Some(name)
    });
    let holder = facts.seen.neighbours.stacks.get(name);
    let why = match (rival, holder) {
        (Some(rival), _) => format!("Service {rival} asks for {name} too"),
        (None, Some(stack)) if *stack != Some(facts.service.to_string()) => {
            format!("a load balancer {name} exists, and its tags do not give it to this Service")
        }
        _ => return Ok(()),
    };
    Err(Error::unready(format!("{}: {why}", a::NAME.name)))
}

/// The groups that the load balancer should have. Ours are planned, or the removal of its own.
pub(in crate::load_balancers) fn attachable(
    facts: &Facts,
    spec: &Spec,
    new_tags: &Tags,
    plan: &mut Plan,
) -> Result<Vec<String>> {
    if spec.external.as_ref().is_some_and(|external| external.wants_no_groups) {
        let why = "a network load balancer cannot lose all of its security groups";
        plan.unmet("ImmutableSetting", format!("{}: {why}", a::NO_GROUPS.name));
    }
    // A name may have spaces in it. IDs are sometimes written with spaces between them.
    let named = spec.groups.iter().flat_map(|it| it.split(|c| c == ' ' && it.starts_with("sg-")));
    let mut groups = named
        .filter(|it| !it.is_empty())
        .map(|it| resolve(facts, it))
        .collect::<Result<Vec<_>>>()?;
    if groups.is_empty() {
        groups.push(ensure_own(facts, spec, new_tags, plan)?);
    } else if let Some(own) = own(facts).filter(|own| !groups.contains(&own.id)) {
        remove_own(facts, own, plan);
    }
    if wants_backend(facts.service) {
        let id = backend(facts).map(|group| group.id.clone()).unwrap_or_else(|| {
            let (name, tags) = names::backend_group(facts.site);
            own_group::create(&name, BACKEND_DESCRIPTION.into(), tags, Write::SharedGroup, plan);
            name
        });
        groups.retain(|other| *other != id);
        groups.push(id);
    }
    Ok(groups)
}

/// The ID of the group that has this ID or `Name` tag.
fn resolve(facts: &Facts, name: &str) -> Result<String> {
    let is_meant = |it: &&std::sync::Arc<Group>| {
        it.id == name || it.tags.get("Name").is_some_and(|tag| tag == name)
    };
    match facts.seen.groups.values().filter(is_meant).collect::<Vec<_>>()[..] {
        [one] => Ok(one.id.clone()),
        ref found => Err(Error::unready(format!(
            "{}: {name:?} must match one security group of {}, and matches {}",
            a::GROUPS.name,
            facts.site.vpc,
            found.len()
        ))),
    }
}

fn ensure_own(facts: &Facts, spec: &Spec, new_tags: &Tags, plan: &mut Plan) -> Result<String> {
    let fresh;
    let group = match own(facts) {
        Some(group) => group,
        None => {
            let name = names::own_group(facts.site, facts.service);
            if let Some(namesake) = find(facts, |group| group.name == name) {
                return Err(Error::unready(format!(
                    "the security group {} has the name {name} of ours, but not its tags",
                    namesake.id
                )));
            }
            let tags = facts.tags(spec, "ManagedLBSecurityGroup", &spec.user_tags);
            fresh = own_group::create(
                &name,
                NETWORK_GROUP_DESCRIPTION.into(),
                tags,
                Write::Group,
                plan,
            );
            &fresh
        }
    };
    // Only the load balancer's tags are compared with the user's, so the group gets those first.
    let tags = attributes::differing(new_tags, &group.tags);
    if !tags.is_empty() {
        let change = facts.retagging(&group.name, &tags);
        let write = own_group::Write::Tag { id: group.id.clone(), tags };
        plan.add(Stage::Remove, Write::Group(write), [change]);
    }
    own_group::admit(spec, group, spec.external.as_ref().is_some_and(|it| it.path_mtu), plan);
    Ok(group.id.clone())
}

fn remove_own(facts: &Facts, group: &Group, plan: &mut Plan) {
    if !node_rules::revoke_all_from(facts, group, plan) {
        let why = format!("{} cannot be deleted while rules of yours name it", group.id);
        plan.warn("SecurityGroupInUse", why);
        if facts.service.want == Want::Present {
            return;
        }
    }
    own_group::deletion(group, Write::Group, plan);
}

/// Removes the backend group and the Nodes' rules for it, if no Service and no load balancer has a
/// use for it. The load balancer of an Ingress counts too.
pub(in crate::load_balancers) fn release_backend_group(facts: &Facts, plan: &mut Plan) {
    let Some(group) = backend(facts) else { return };
    let is_named = |service: &Service| {
        let named = Annotations::new(&service.annotations).list(&a::GROUPS);
        service.want == Want::Present && named.contains(&group.id.as_str())
    };
    let is_used = facts.cluster.services.values().any(|it| wants_backend(it) || is_named(it))
        || facts.seen.neighbours.groups.values().any(|ids| ids.contains(&group.id));
    if !is_used && node_rules::revoke_all_from(facts, group, plan) {
        own_group::deletion(group, Write::SharedGroup, plan);
    }
}

/// Removes the groups and rules of a Service that has been external, and now is deleted or is not.
pub(in crate::load_balancers) fn release(facts: &Facts, plan: &mut Plan) {
    if !facts.site.config.serves_external {
        return;
    }
    let own = own(facts);
    own.iter().for_each(|group| remove_own(facts, group, plan));
    // The other controller may have just made the backend group for an Ingress, so a Service that
    // has had no part in it leaves it alone.
    let has_deleted_own =
        facts.seen.existence.get(&names::own_group(facts.site, facts.service)) == Some(&false);
    if super::is_selected(facts.service) || own.is_some() || has_deleted_own {
        release_backend_group(facts, plan);
    }
    if facts.service.want == Want::Absent {
        bare_rules::release(facts, plan);
    }
}
