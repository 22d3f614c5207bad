//! Decides on a load balancer's own security group.

use cloud_api::{Action, Annotations, Change, Error, Result, Tags};

use super::Step;
use crate::balancers::groups::{Group, Rule, Rules, Source, changes};
use crate::balancers::plan::Facts;
use crate::balancers::spec::{Kind, Spec};
use crate::balancers::steps::{Plan, Stage, Step::Group as Do, listed};
use crate::balancers::{annotations, attributes, names};
use crate::cluster_tag::Membership;

const KIND: &str = "security group";

/// aws-load-balancer-controller gives its groups the same names as we give ours, and this tag.
const OTHER_CONTROLLER: &str = "elbv2.k8s.aws/cluster";

fn name(facts: &Facts, kind: Kind) -> String {
    match kind {
        Kind::Classic => names::classic_group(facts.service),
        Kind::Network => names::network_group(facts.site, facts.service),
    }
}

/// The group that has our name, whatever its tags.
fn namesake<'a>(facts: &Facts<'a>, kind: Kind) -> Option<&'a Group> {
    let name = name(facts, kind);
    facts.seen.groups.values().find(|group| group.name == name)
}

/// The group that has our name and our tag.
pub(in crate::balancers) fn find<'a>(facts: &Facts<'a>, kind: Kind) -> Option<&'a Group> {
    namesake(facts, kind).filter(|group| {
        facts.site.cluster.membership(&group.tags) == Membership::Owned
            && !group.tags.contains_key(OTHER_CONTROLLER)
    })
}

/// The groups that the load balancer should have, the main ones first. Ours is planned, or its
/// removal. `new_tags` are the user's tags that have changed.
pub(in crate::balancers) fn attachable(
    facts: &Facts,
    spec: &Spec,
    new_tags: &Tags,
    plan: &mut Plan,
) -> Result<Vec<String>> {
    let mut named = spec.groups.iter().chain(&spec.extra_groups);
    if let Some(unknown) = named.find(|id| !facts.seen.groups.contains_key(*id)) {
        let vpc = &facts.site.vpc;
        return Err(Error::unready(format!("there is no security group {unknown:?} in {vpc}")));
    }
    let mut groups = spec.groups.clone();
    if groups.is_empty() {
        groups.push(ensure(facts, spec, new_tags, plan)?);
    } else {
        remove(facts, spec.kind, plan);
    }
    for extra in &spec.extra_groups {
        if !groups.contains(extra) {
            groups.push(extra.clone());
        }
    }
    Ok(groups)
}

/// Gives the group's ID, or its name if it has none yet.
fn ensure(facts: &Facts, spec: &Spec, new_tags: &Tags, plan: &mut Plan) -> Result<String> {
    let name = name(facts, spec.kind);
    let none = Rules::new();
    let (id, current) = match namesake(facts, spec.kind) {
        Some(group) => {
            retag(facts, group, new_tags, plan)?;
            (group.id.clone(), &group.rules)
        }
        None => {
            let description = match spec.kind {
                Kind::Classic => {
                    format!("Security group for Kubernetes ELB {} ({})", facts.name, facts.service)
                }
                Kind::Network => "[k8s] Managed SecurityGroup for LoadBalancer".into(),
            };
            let tags = facts.site.cluster.stamp(spec.user_tags.clone());
            let step = Step::Create { name: name.clone(), description, tags };
            plan.add(Stage::Group, Do(step), [Change::new(Action::Create, KIND, &name)]);
            (name.clone(), &none)
        }
    };
    let protocol = if spec.udp { "udp" } else { "tcp" };
    let mut wanted = Rules::new();
    for range in &spec.sources {
        let ports = spec.listeners.iter().map(|l| Rule::port(protocol, l.port, range));
        let rules = ports.chain([Rule::path_mtu(Source::Range(range.clone()))]);
        wanted.extend(rules.map(|rule| (rule, String::new())));
    }
    let (mut missing, mut surplus) = (wanted.clone(), current.clone());
    missing.retain(|rule, _| !current.contains_key(rule));
    surplus.retain(|rule, _| !wanted.contains_key(rule));
    if !missing.is_empty() {
        let said = changes(Action::Create, &name, &missing);
        plan.add(Stage::Admit, Do(Step::Authorize(id.clone(), missing)), said);
    }
    if !surplus.is_empty() {
        let said = changes(Action::Delete, &name, &surplus);
        plan.add(Stage::Detach, Do(Step::Revoke(id.clone(), surplus)), said);
    }
    Ok(id)
}

fn retag(facts: &Facts, group: &Group, new_tags: &Tags, plan: &mut Plan) -> Result<()> {
    let marks = facts.site.cluster.stamp(Tags::new());
    let conflicts = |key: &&String| {
        *key == OTHER_CONTROLLER || marks.get(*key).is_some_and(|v| Some(v) != group.tags.get(*key))
    };
    if let Some(key) = group.tags.keys().find(conflicts) {
        return Err(Error::unready(format!(
            "the security group {} has the name {} of ours, but its tag {key} says that it is not",
            group.id, group.name
        )));
    }
    let tags = attributes::differing(&facts.site.cluster.stamp(new_tags.clone()), &group.tags);
    if !tags.is_empty() {
        let change = Change::new(Action::Update, "tags of", &group.name);
        let change = attributes::describe(change, &group.tags, &tags);
        plan.add(Stage::Group, Do(Step::Tag(group.id.clone(), tags)), [change]);
    }
    Ok(())
}

/// Plans the deletion of our group, unless the Service names it as one of the user's.
pub(in crate::balancers) fn remove(facts: &Facts, kind: Kind, plan: &mut Plan) {
    let annotations = Annotations::new(&facts.service.annotations);
    let mut named =
        [annotations::GROUPS, annotations::EXTRA_GROUPS].map(|a| annotations.list(&a)).concat();
    named.extend(facts.site.config.classic_group.as_deref());
    let Some(group) = find(facts, kind).filter(|group| !named.contains(&group.id.as_str())) else {
        return;
    };
    let stays = |rule: &Rule| {
        rule.source == Source::Group(group.id.clone())
            && (rule.trusted_group().is_none() || facts.site.config.leave_node_groups)
    };
    let others = facts.seen.groups.values().filter(|other| other.id != group.id);
    let holders = listed(others.filter(|other| other.rules.keys().any(stays)).map(|g| &g.id));
    if !holders.is_empty() {
        let why = format!("{} cannot be deleted while your rules in {holders} name it", group.id);
        plan.warn("SecurityGroupInUse", why);
    }
    let change = Change::new(Action::Delete, KIND, &group.name);
    plan.add(Stage::Remove, Do(Step::Delete(group.id.clone())), [change]);
}
