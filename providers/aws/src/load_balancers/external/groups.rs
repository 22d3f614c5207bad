//! The two security groups of an external NLB. Its own group allows the clients. The backend group
//! has no rules: all load balancers share it, so that one Node rule can allow them all.

use cloud_api::{Annotations, Error, Result, Service, Tags, Want};

use super::{cidr_rules, names, node_rules};
use crate::load_balancers::annotations as a;
use crate::load_balancers::groups::Group;
use crate::load_balancers::names::NETWORK_GROUP_DESCRIPTION;
use crate::load_balancers::plan::PlanInput;
use crate::load_balancers::spec::Spec;
use crate::load_balancers::steps::{Plan, Stage, Write};
use crate::load_balancers::{attributes, own_group};

const BACKEND_DESCRIPTION: &str = "[k8s] Shared Backend SecurityGroup for LoadBalancer";

fn find<'a>(input: &PlanInput<'a>, test: impl Fn(&Group) -> bool) -> Option<&'a Group> {
    input.observed.groups.values().map(|group| &**group).find(|group| test(group))
}

fn own<'a>(input: &PlanInput<'a>) -> Option<&'a Group> {
    let stack = super::stack(&input.site.config, input.cluster, input.service)?;
    find(input, |group| names::stack_of(input.site, &group.tags) == Some(&stack))
}

pub(super) fn backend<'a>(input: &PlanInput<'a>) -> Option<&'a Group> {
    find(input, |group| names::is_backend_group(input.site, &group.tags))
}

fn wants_backend(service: &Service) -> bool {
    let annotations = Annotations::new(&service.annotations);
    service.want == Want::Present
        && super::is_selected(service)
        && (annotations.list(&a::GROUPS).is_empty()
            || a::flag(annotations, &a::MANAGE_RULES).is_ok_and(|on| on))
}

/// Validates a new NLB. `CreateLoadBalancer` would return any existing one with the same name and
/// settings, so the name must be free.
pub(in crate::load_balancers) fn check_creation(input: &PlanInput, spec: &Spec) -> Result<()> {
    let Some(external) = &spec.external else { return Ok(()) };
    let refuse =
        |setting: cloud_api::Setting, why| Err(Error::invalid(format!("{}: {why}", setting.name)));
    let addresses = &spec.addresses;
    let internal = spec.exposure.internal;
    if external.wants_no_groups {
        return refuse(a::NO_GROUPS, "true is not supported for a new load balancer");
    } else if internal && !addresses.eips.is_empty() {
        return refuse(a::EIPS, "the scheme must be internet-facing");
    } else if !internal && !addresses.private_ips.is_empty() {
        return refuse(a::PRIVATE_IPS, "the scheme must be internal");
    }
    let Some(name) = &external.name else { return Ok(()) };
    let rival = input.cluster.services.values().find(|other| {
        other.to_string() != input.service.to_string()
            && super::is_selected(other)
            && Annotations::new(&other.annotations).text(&a::NAME) == Some(name)
    });
    let holder = input.observed.neighbours.stacks.get(name);
    let why = match (rival, holder) {
        (Some(rival), _) => format!("Service {rival} asks for {name} too"),
        (None, Some(stack)) if *stack != Some(input.service.to_string()) => {
            format!("a load balancer {name} exists, and its tags do not give it to this Service")
        }
        _ => return Ok(()),
    };
    Err(Error::unready(format!("{}: {why}", a::NAME.name)))
}

/// The security groups that the NLB should have. Also plans the creation or removal of ours.
pub(in crate::load_balancers) fn attachable(
    input: &PlanInput,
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
        .map(|it| resolve(input, it))
        .collect::<Result<Vec<_>>>()?;
    if groups.is_empty() {
        groups.push(ensure_own(input, spec, new_tags, plan)?);
    } else if let Some(own) = own(input).filter(|own| !groups.contains(&own.id)) {
        remove_own(input, own, plan);
    }
    if wants_backend(input.service) {
        let id = backend(input).map(|group| group.id.clone()).unwrap_or_else(|| {
            let (name, tags) = names::backend_group(input.site);
            own_group::create(&name, BACKEND_DESCRIPTION.into(), tags, Write::SharedGroup, plan);
            name
        });
        groups.retain(|other| *other != id);
        groups.push(id);
    }
    Ok(groups)
}

/// The ID of the group that has this ID or `Name` tag.
fn resolve(input: &PlanInput, name: &str) -> Result<String> {
    let is_meant = |it: &&std::sync::Arc<Group>| {
        it.id == name || it.tags.get("Name").is_some_and(|tag| tag == name)
    };
    match input.observed.groups.values().filter(is_meant).collect::<Vec<_>>()[..] {
        [one] => Ok(one.id.clone()),
        ref found => Err(Error::unready(format!(
            "{}: {name:?} must match one security group of {}, and matches {}",
            a::GROUPS.name,
            input.site.vpc,
            found.len()
        ))),
    }
}

fn ensure_own(input: &PlanInput, spec: &Spec, new_tags: &Tags, plan: &mut Plan) -> Result<String> {
    let fresh;
    let group = match own(input) {
        Some(group) => group,
        None => {
            let name = names::own_group(input.site, input.service);
            if let Some(namesake) = find(input, |group| group.name == name) {
                return Err(Error::unready(format!(
                    "the security group {} has the name {name} of ours, but not its tags",
                    namesake.id
                )));
            }
            let tags = input.tags(spec, "ManagedLBSecurityGroup", &spec.user_tags);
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
    // Only the load balancer's tags are diffed against the user's, so the group is tagged first.
    let tags = attributes::differing(new_tags, &group.tags);
    if !tags.is_empty() {
        let change = input.tag_change(&group.name, &tags);
        let write = own_group::Write::Tag { id: group.id.clone(), tags };
        plan.add(Stage::DeleteUnused, Write::Group(write), [change]);
    }
    own_group::admit(spec, group, spec.external.as_ref().is_some_and(|it| it.path_mtu), plan);
    Ok(group.id.clone())
}

fn remove_own(input: &PlanInput, group: &Group, plan: &mut Plan) {
    if !node_rules::revoke_all_from(input, group, plan) {
        let why = format!("{} cannot be deleted while rules of yours name it", group.id);
        plan.warn("SecurityGroupInUse", why);
        if input.service.want == Want::Present {
            return;
        }
    }
    own_group::deletion(group, Write::Group, plan);
}

/// Deletes the backend group and the Nodes' rules for it, if no Service and no load balancer uses
/// it. The load balancer of an Ingress counts too.
pub(in crate::load_balancers) fn release_backend_group(input: &PlanInput, plan: &mut Plan) {
    let Some(group) = backend(input) else { return };
    let is_named = |service: &Service| {
        let named = Annotations::new(&service.annotations).list(&a::GROUPS);
        service.want == Want::Present && named.contains(&group.id.as_str())
    };
    let is_used = input.cluster.services.values().any(|it| wants_backend(it) || is_named(it))
        || input.observed.neighbours.groups.values().any(|ids| ids.contains(&group.id));
    if !is_used && node_rules::revoke_all_from(input, group, plan) {
        own_group::deletion(group, Write::SharedGroup, plan);
    }
}

/// Removes the security groups and rules of a Service that is deleted or is no longer external.
pub(in crate::load_balancers) fn release(input: &PlanInput, plan: &mut Plan) {
    if !input.observed.neighbours.are_known {
        return;
    }
    let own = own(input);
    own.iter().for_each(|group| remove_own(input, group, plan));
    // The other controller may have just created the backend group for an Ingress, so a Service
    // that never used it leaves it alone.
    let has_deleted_own =
        input.observed.existence.get(&names::own_group(input.site, input.service)) == Some(&false);
    if super::is_selected(input.service) || own.is_some() || has_deleted_own {
        release_backend_group(input, plan);
    }
    if input.service.want == Want::Absent {
        cidr_rules::release(input, plan);
    }
}
