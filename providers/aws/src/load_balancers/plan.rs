//! From what a Service wants and what the cloud has to a plan, with no call and no clock.

use cloud_api::{
    Action, Change, Cluster, Error, Impact, Part, Result, Scope, Service, Tags, Uid, Want,
};

use super::annotations::TYPE;
use super::attributes::{self, Attributes};
use super::members::{Backends, Machines};
use super::seen::Seen;
use super::spec::{Kind, Spec};
use super::steps::{Plan, Write, listed};
use super::{classic, external, names, network, node_rules, own_group};
use crate::account::Site;

/// All that a plan is made from, but for the [`Spec`], which an invalid Service lacks.
pub(super) struct Facts<'a> {
    pub site: &'a Site,
    pub cluster: &'a Cluster,
    pub service: &'a Service,
    /// The load balancer's name, or the one that it will get.
    pub name: String,
    pub seen: &'a Seen,
    /// `None` leaves the members as they are.
    pub backends: Option<&'a Backends>,
    pub machines: &'a Machines,
    /// Whether writes wait for targets to be in service. A dry run lists them at once.
    pub waits: bool,
}

pub(super) fn of(facts: &Facts, spec: Result<&Spec, &Error>, scope: Scope) -> Plan {
    if facts.service.want == Want::Absent {
        return delete(facts);
    }
    let mut plan = if scope == Scope::Everything {
        let plan = spec.map_err(Error::clone).and_then(|spec| ensure(facts, spec));
        plan.unwrap_or_else(|error| Plan { refusal: Some(error), ..follow_nodes(facts, None) })
    } else {
        follow_nodes(facts, spec.ok().filter(|spec| super::limits::check(facts, spec).is_ok()))
    };
    plan.warnings.extend(facts.backends.iter().flat_map(|backends| backends.warnings.clone()));
    plan
}

/// Makes all of the load balancer as `spec` wants it.
fn ensure(facts: &Facts, spec: &Spec) -> Result<Plan> {
    super::limits::check(facts, spec)?;
    let mut plan = Plan::default();
    if facts.seen.network.as_ref().is_some_and(|lb| lb.stack.is_some() != spec.external.is_some()) {
        return Err(Error::invalid(format!(
            "{}: the Service has a network load balancer of another type; restore the annotation, \
             or make a new Service",
            TYPE.name
        )));
    }
    if let Some(lb) = &facts.seen.second_network {
        let why = format!("the Service also has {}, which stays until it is deleted", lb.hostname);
        plan.warn("SecondLoadBalancer", why);
    }
    if let Some(why) = &spec.exposure.misspelling {
        plan.overexposed("MisspeltRestriction", why.clone());
    }
    let other = if spec.kind == Kind::Classic { Kind::Network } else { Kind::Classic };
    match (facts.seen.hostname(spec.kind), facts.seen.hostname(other)) {
        (None, Some(_)) => {
            return Err(Error::invalid(format!(
                "{}: the Service has a {other}, which cannot become a {}; restore the annotation, \
                 or make a new Service",
                TYPE.name, spec.kind
            )));
        }
        (Some(_), Some(hostname)) => plan.warn(
            "SecondLoadBalancer",
            format!("the Service also has the {other} {hostname}, which stays until it is deleted"),
        ),
        (_, None) if other == Kind::Network => {
            network::delete(facts, &mut plan);
            own_group::remove(facts, other, &mut plan);
        }
        (_, None) => own_group::remove(facts, other, &mut plan),
    }
    match spec.kind {
        Kind::Classic => classic::ensure(facts, spec, &mut plan)?,
        Kind::Network => network::ensure(facts, spec, &mut plan)?,
    }
    if spec.external.is_none() && facts.seen.second_network.is_none() {
        external::release(facts, &mut plan);
    }
    let opens_a_port = plan.writes.iter().any(|it| opens_a_port(facts, &it.write));
    match plan.overexposure.take().filter(|_| opens_a_port) {
        Some(why) => Err(Error::invalid(why)),
        None => Ok(plan),
    }
}

fn opens_a_port(facts: &Facts, write: &Write) -> bool {
    use {classic::Write as Classic, network::Write as Network};
    match write {
        // A classic listener is also made again for a new certificate. Only the group in front
        // tells whether its port was open, and in the user's groups that is for the user to say.
        Write::Classic(Classic::Listen(new)) => {
            own_group::find(facts, Kind::Classic).is_some_and(|own| {
                let was_open = |port| own.rules.keys().any(|rule| rule.covers("tcp", port));
                !new.iter().all(|listener| was_open(listener.port))
            })
        }
        Write::Classic(Classic::Create { .. })
        | Write::Network(Network::Listen(..) | Network::SetDualStack(true)) => true,
        _ => false,
    }
}

/// Moves only the members, and the rules that admit traffic to them.
fn follow_nodes(facts: &Facts, spec: Option<&Spec>) -> Plan {
    let mut plan = Plan::default();
    classic::follow_nodes(facts, &mut plan);
    network::follow_nodes(facts, spec, &mut plan);
    plan
}

/// Looks for each leftover of either kind on its own, whatever the annotations say by now.
fn delete(facts: &Facts) -> Plan {
    let mut plan = Plan::default();
    node_rules::release(facts, &mut plan);
    classic::delete(facts, &mut plan);
    network::delete(facts, &mut plan);
    own_group::remove(facts, Kind::Classic, &mut plan);
    own_group::remove(facts, Kind::Network, &mut plan);
    external::release(facts, &mut plan);
    plan
}

pub(super) fn scheme(internal: bool) -> &'static str {
    if internal { "internal" } else { "internet-facing" }
}

/// The rules and descriptions that both kinds share.
impl Facts<'_> {
    /// The Service to which Kubernetes has given this port of the Nodes.
    pub fn owner_of_node_port(&self, port: i32) -> Option<&Uid> {
        let has_port = |service: &&Service| {
            service.want == Want::Present && super::spec::node_ports(service).any(|p| p == port)
        };
        let all = self.cluster.services.values().map(|service| &**service);
        [self.service].into_iter().chain(all).find(has_port).map(|service| &service.uid)
    }

    /// The tags of a new resource. `resource` is what aws-load-balancer-controller calls it.
    pub fn tags(&self, spec: &Spec, resource: &str, user_tags: &Tags) -> Tags {
        match spec.external {
            Some(_) => external::tags(self.site, self.service, resource, user_tags),
            None => names::tags(self.site, self.service, user_tags),
        }
    }

    /// The user's tags that an existing load balancer lacks.
    pub fn new_tags(&self, spec: &Spec) -> Tags {
        let Some(actual) = &self.seen.tags else { return Tags::new() };
        let ours = self.tags(spec, "", &Tags::new());
        let mut new = spec.user_tags.clone();
        new.retain(|key, value| !ours.contains_key(key) && actual.get(key) != Some(value));
        new
    }

    pub fn retagging(&self, name: &str, new: &Tags) -> Change {
        let old = self.seen.tags.clone().unwrap_or_default();
        attributes::describe(Change::new(Action::Update, "tags of", name), &old, new)
    }

    /// The attributes as they are, those that must change, and the description of that.
    pub fn attribute_changes(&self, spec: &Spec) -> Option<(Attributes, Attributes, Change)> {
        let actual = self.seen.attributes.clone().unwrap_or_else(|| attributes::initial(spec.kind));
        let changed = attributes::differing(&spec.attributes, &actual);
        let change = Change::new(Action::Update, spec.kind.to_string(), &self.name);
        let change = attributes::describe(change, &actual, &changed);
        (!changed.is_empty()).then_some((actual, changed, change))
    }

    pub fn check_scheme(&self, spec: &Spec, internal: bool, plan: &mut Plan) {
        let asked = spec.exposure.scheme_annotation.filter(|_| spec.exposure.internal != internal);
        let Some(name) = asked else { return };
        let (is, wanted) = (scheme(internal), scheme(!internal));
        let why =
            format!("{name}: the load balancer stays {is}; only a new Service can be {wanted}");
        if internal {
            plan.unmet("ImmutableSetting", why);
        } else {
            plan.overexposed("ImmutableSetting", why);
        }
    }

    /// Takes note that nothing of ours keeps out the sources that the Service does not name.
    pub fn cannot_restrict(&self, spec: &Spec, why: &str, plan: &mut Plan) {
        if spec.exposure.is_restricted {
            let message = format!("the source ranges and prefix lists cannot be enforced: {why}");
            plan.overexposed("SourceRangesIgnored", message);
        }
    }

    pub fn creation(&self, spec: &Spec, subnets: &[String], groups: &[String]) -> Change {
        let had_address = !self.service.ingress.is_empty();
        Change::new(Action::Create, spec.kind.to_string(), &self.name)
            .part(Part::Address)
            .field("Scheme", "", scheme(spec.exposure.internal))
            .field("Subnets", "", listed(subnets))
            .field("SecurityGroups", "", listed(groups))
            .impact(if had_address { Impact::ChangesAddress } else { Impact::None })
    }

    pub fn deletion(&self, kind: Kind, hostname: &str) -> Change {
        let change = Change::new(Action::Delete, kind.to_string(), &self.name);
        change.field("DNSName", hostname, "").impact(Impact::ChangesAddress)
    }

    pub fn regrouping(&self, kind: Kind, old: &[String], new: &[String]) -> Change {
        let loses = old.iter().any(|id| !new.contains(id));
        Change::new(Action::Update, kind.to_string(), &self.name)
            .part(Part::Firewall)
            .field("SecurityGroups", listed(old), listed(new))
            .impact(if loses { Impact::InterruptsTraffic } else { Impact::None })
    }

    pub fn listener_change(&self, action: Action, port: i32) -> Change {
        let impact =
            if action == Action::Delete { Impact::InterruptsTraffic } else { Impact::None };
        Change::new(action, "listener", format!("{port} of {}", self.name))
            .part(Part::Listener)
            .impact(impact)
    }
}
