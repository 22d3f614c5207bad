//! Plans a load balancer's own security group.

use std::sync::Arc;

use cloud_api::{Action, Annotations, Change, Error, Part, Result, Tags, Want};

use super::Write;
use crate::cluster_tag::Membership;
use crate::load_balancers::groups::{Group, Rule, RuleEdit, Rules, Source};
use crate::load_balancers::plan::PlanInput;
use crate::load_balancers::spec::{Kind, Spec, transports};
use crate::load_balancers::steps::{self, Plan, Stage, Write::Group as Do, listed};
use crate::load_balancers::{annotations, attributes, external, names};

const KIND: &str = "security group";
/// Why source ranges cannot be enforced if the Service or the cloud config names security groups.
pub(in crate::load_balancers) const USERS_GROUPS: &str = "the load balancer's security groups are yours, and are never edited. Restrict the sources \
     there, and remove them from the Service";

/// aws-load-balancer-controller gives its groups the same names as we give ours, and this tag.
const OTHER_CONTROLLER: &str = "elbv2.k8s.aws/cluster";

fn name(input: &PlanInput, kind: Kind) -> String {
    match kind {
        Kind::Classic => names::classic_group(input.service),
        Kind::Network => names::network_group(input.site, input.service),
    }
}

/// The group that has our name, whatever its tags.
fn namesake<'a>(input: &PlanInput<'a>, kind: Kind) -> Option<&'a Group> {
    let name = name(input, kind);
    input.observed.groups.values().find(|group| group.name == name).map(|group| &**group)
}

/// The group that has our name and our tag.
pub(in crate::load_balancers) fn find<'a>(input: &PlanInput<'a>, kind: Kind) -> Option<&'a Group> {
    namesake(input, kind).filter(|group| {
        input.site.cluster.membership(&group.tags) == Membership::Owned && !is_foreign(input, group)
    })
}

/// Whether aws-load-balancer-controller created the group. It always adds a stack tag too, but a
/// user may give our group the same tags through the Service.
fn is_foreign(input: &PlanInput, group: &Group) -> bool {
    let has_stack = group.tags.keys().any(|key| key.ends_with(".k8s.aws/stack"));
    let has_both = has_stack && group.tags.contains_key(OTHER_CONTROLLER);
    let user_tags =
        annotations::pairs(Annotations::new(&input.service.annotations), &annotations::TAGS);
    let may_be_the_users =
        user_tags.contains_key(OTHER_CONTROLLER) && !external::is_selected(input.service);
    has_both && !may_be_the_users && group.name == name(input, Kind::Network)
}

/// The security groups that the load balancer should have, the main ones first. Also plans the
/// creation or removal of ours. `new_tags` are the user's tags that have changed.
pub(in crate::load_balancers) fn attachable(
    input: &PlanInput,
    spec: &Spec,
    new_tags: &Tags,
    plan: &mut Plan,
) -> Result<Vec<String>> {
    let mut named = spec.groups.iter().chain(&spec.extra_groups);
    if let Some(unknown) = named.find(|id| !input.observed.groups.contains_key(*id)) {
        let vpc = &input.site.vpc;
        return Err(Error::unready(format!("there is no security group {unknown:?} in {vpc}")));
    }
    let mut groups = spec.groups.clone();
    if groups.is_empty() {
        groups.push(ensure(input, spec, new_tags, plan)?);
    } else {
        remove(input, spec.kind, plan);
    }
    for extra in &spec.extra_groups {
        if !groups.contains(extra) {
            groups.push(extra.clone());
        }
    }
    Ok(groups)
}

/// Returns the group's ID, or its name if it does not exist yet.
fn ensure(input: &PlanInput, spec: &Spec, new_tags: &Tags, plan: &mut Plan) -> Result<String> {
    let name = name(input, spec.kind);
    let fresh;
    let current = match namesake(input, spec.kind) {
        Some(group) => {
            retag(input, group, new_tags, plan)?;
            group
        }
        None => {
            let description = match spec.kind {
                Kind::Classic => {
                    format!("Security group for Kubernetes ELB {} ({})", input.name, input.service)
                }
                Kind::Network => names::NETWORK_GROUP_DESCRIPTION.into(),
            };
            let tags = input.site.cluster.stamp(spec.user_tags.clone());
            fresh = create(&name, description, tags, Do, plan);
            &fresh
        }
    };
    admit(spec, current, true, plan);
    Ok(current.id.clone())
}

/// Plans a new group. Its name is a placeholder for its ID until it is created.
pub(in crate::load_balancers) fn create(
    name: &str,
    description: String,
    tags: Tags,
    wrap: fn(Write) -> steps::Write,
    plan: &mut Plan,
) -> Arc<Group> {
    let group = Arc::new(Group { id: name.into(), name: name.into(), tags, ..Group::default() });
    let change = Change::new(Action::Create, KIND, name).part(Part::Firewall);
    plan.add(
        Stage::CreateGroup,
        wrap(Write::Create { group: group.clone(), description }),
        [change],
    );
    group
}

/// Plans the group's rules: allow the Service's sources to its ports, and nothing else.
pub(in crate::load_balancers) fn admit(
    spec: &Spec,
    group: &Group,
    path_mtu: bool,
    plan: &mut Plan,
) {
    let mut wanted = Rules::new();
    for source in &spec.exposure.sources {
        for listener in &spec.listeners {
            let rule = |protocol: &&str| Rule::new(protocol, listener.port, source.clone());
            let rules = transports(&listener.protocol).iter().map(rule);
            wanted.extend(rules.map(|rule| (rule, String::new())));
        }
        wanted
            .extend(Rule::path_mtu(source).filter(|_| path_mtu).map(|rule| (rule, String::new())));
    }
    let mut missing = wanted.clone();
    let mut surplus = group.rules.clone();
    missing.retain(|rule, _| !group.has(rule));
    surplus.retain(|rule, _| !wanted.contains_key(rule));
    let on_wanted_port = |rule: &Rule| spec.listeners.iter().any(|it| rule.opens(it.port));
    let (unwanted, spare) = surplus.into_iter().partition(|(rule, _)| on_wanted_port(rule));
    missing.extend(group.to_reassert(&wanted, &unwanted));
    for (stage, action, rules) in [
        (Stage::AllowSources, Action::Create, missing),
        (Stage::RestrictSources, Action::Delete, unwanted),
        (Stage::Detach, Action::Delete, spare),
    ] {
        plan.edit_rules(stage, RuleEdit::new(action, &group.id, rules), &group.name);
    }
}

fn retag(input: &PlanInput, group: &Group, new_tags: &Tags, plan: &mut Plan) -> Result<()> {
    let marks = input.site.cluster.stamp(Tags::new());
    let conflicts = |key: &&String| {
        let value = group.tags.get(*key).filter(|value| !value.is_empty());
        let differs = marks.get(*key).zip(value).is_some_and(|(ours, value)| ours != value);
        differs || (*key == OTHER_CONTROLLER && is_foreign(input, group))
    };
    if let Some(key) = group.tags.keys().find(conflicts) {
        return Err(Error::unready(format!(
            "the security group {} has the name {} of ours, but its tag {key} says that it is not",
            group.id, group.name
        )));
    }
    let tags = attributes::differing(&input.site.cluster.stamp(new_tags.clone()), &group.tags);
    if !tags.is_empty() {
        let change = Change::new(Action::Update, "tags of", &group.name);
        let change = attributes::describe(change, &group.tags, &tags);
        // Without the cluster tag the group does not count as ours. Only the load balancer's tags
        // are diffed against the user's, so the group is tagged first.
        let stage = if tags.keys().any(|key| marks.contains_key(key)) {
            Stage::CreateGroup
        } else {
            Stage::DeleteUnused
        };
        plan.add(stage, Do(Write::Tag { id: group.id.clone(), tags }), [change]);
    }
    Ok(())
}

/// Plans the deletion of our group, unless the Service names it as one of the user's.
pub(in crate::load_balancers) fn remove(input: &PlanInput, kind: Kind, plan: &mut Plan) {
    let annotations = Annotations::new(&input.service.annotations);
    let mut named =
        [annotations::GROUPS, annotations::EXTRA_GROUPS].map(|a| annotations.list(&a)).concat();
    named.extend(input.site.config.classic_group.as_deref());
    let Some(group) = find(input, kind).filter(|group| !named.contains(&group.id.as_str())) else {
        return;
    };
    let stays = |rule: &Rule| {
        rule.source == Source::Group(group.id.clone())
            && (rule.trusted_group().is_none() || input.site.config.leave_node_groups)
    };
    let others = input.observed.groups.values().filter(|other| other.id != group.id);
    let holders = listed(others.filter(|other| other.rules.keys().any(stays)).map(|g| &g.id));
    if !holders.is_empty() {
        let why = format!("{} cannot be deleted while your rules in {holders} name it", group.id);
        plan.warn("SecurityGroupInUse", why);
        if input.service.want == Want::Present {
            return;
        }
    }
    deletion(group, Do, plan);
}

pub(in crate::load_balancers) fn deletion(
    group: &Group,
    wrap: fn(Write) -> steps::Write,
    plan: &mut Plan,
) {
    let write = Write::Delete { id: group.id.clone(), name: group.name.clone() };
    plan.add(Stage::DeleteUnused, wrap(write), [Change::new(Action::Delete, KIND, &group.name)]);
}
