//! Computes a plan from a Service and its observed resources, with no I/O and no clock.

use cloud_api::{
    Action, Change, Cluster, Error, Impact, Part, Result, Scope, Service, Tags, Uid, Want,
};

use super::annotations::TYPE;
use super::attributes::{self, Attributes};
use super::members::{Backends, Machines};
use super::observed::ObservedState;
use super::spec::{Kind, Spec};
use super::steps::{Plan, Write, listed};
use super::{classic, external, names, network, node_rules, own_group};
use crate::account::Site;

/// The inputs of a plan, except the [`Spec`], which an invalid Service lacks.
pub(super) struct PlanInput<'a> {
    pub site: &'a Site,
    pub cluster: &'a Cluster,
    pub service: &'a Service,
    /// The load balancer's name, or the one that it will get.
    pub name: String,
    pub observed: &'a ObservedState,
    /// `None` leaves the members as they are.
    pub backends: Option<&'a Backends>,
    pub machines: &'a Machines,
    /// Whether writes wait for targets to become healthy. A dry run lists them at once.
    pub waits: bool,
}

pub(super) fn of(input: &PlanInput, spec: Result<&Spec, &Error>, scope: Scope) -> Plan {
    if input.service.want == Want::Absent {
        return delete(input);
    }
    let mut plan = if scope == Scope::Everything {
        let plan = spec.map_err(Error::clone).and_then(|spec| ensure(input, spec));
        plan.unwrap_or_else(|error| Plan { refusal: Some(error), ..sync_members(input, None) })
    } else {
        sync_members(input, spec.ok().filter(|spec| super::limits::check(input, spec).is_ok()))
    };
    plan.warnings.extend(input.backends.iter().flat_map(|backends| backends.warnings.clone()));
    plan
}

/// Plans a full sync of the load balancer to `spec`.
fn ensure(input: &PlanInput, spec: &Spec) -> Result<Plan> {
    super::limits::check(input, spec)?;
    let mut plan = Plan::default();
    if input
        .observed
        .network
        .as_ref()
        .is_some_and(|lb| lb.stack.is_some() != spec.external.is_some())
    {
        return Err(Error::invalid(format!(
            "{}: the Service has a network load balancer of another type; restore the annotation, \
             or make a new Service",
            TYPE.name
        )));
    }
    if let Some(lb) = &input.observed.second_network {
        let why = format!("the Service also has {}, which stays until it is deleted", lb.hostname);
        plan.warn("SecondLoadBalancer", why);
    }
    if let Some(why) = &spec.exposure.misspelling {
        plan.overexposed("MisspeltRestriction", why.clone());
    }
    let other = if spec.kind == Kind::Classic { Kind::Network } else { Kind::Classic };
    match (input.observed.hostname(spec.kind), input.observed.hostname(other)) {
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
            network::delete(input, &mut plan);
            own_group::remove(input, other, &mut plan);
        }
        (_, None) => own_group::remove(input, other, &mut plan),
    }
    match spec.kind {
        Kind::Classic => classic::ensure(input, spec, &mut plan)?,
        Kind::Network => network::ensure(input, spec, &mut plan)?,
    }
    if spec.external.is_none() && input.observed.second_network.is_none() {
        external::release(input, &mut plan);
    }
    let opens_a_port = plan.writes.iter().any(|it| opens_a_port(input, &it.write));
    match plan.overexposure.take().filter(|_| opens_a_port) {
        Some(why) => Err(Error::invalid(why)),
        None => Ok(plan),
    }
}

fn opens_a_port(input: &PlanInput, write: &Write) -> bool {
    use {classic::Write as Classic, network::Write as Network};
    match write {
        // A CLB listener is also recreated for a new certificate. Only our own security group shows
        // whether its port was open; with the user's groups, that is the user's decision.
        Write::Classic(Classic::Listen(new)) => {
            own_group::find(input, Kind::Classic).is_some_and(|own| {
                let was_open = |port| own.rules.keys().any(|rule| rule.covers("tcp", port));
                !new.iter().all(|listener| was_open(listener.port))
            })
        }
        Write::Classic(Classic::Create { .. })
        | Write::Network(Network::Listen(..) | Network::SetDualStack(true)) => true,
        _ => false,
    }
}

/// Plans only the members, and the rules that allow traffic to them.
fn sync_members(input: &PlanInput, spec: Option<&Spec>) -> Plan {
    let mut plan = Plan::default();
    classic::sync_members(input, &mut plan);
    network::sync_members(input, spec, &mut plan);
    plan
}

/// Deletes every leftover resource of either kind, whatever the annotations say now.
fn delete(input: &PlanInput) -> Plan {
    let mut plan = Plan::default();
    node_rules::release(input, &mut plan);
    classic::delete(input, &mut plan);
    network::delete(input, &mut plan);
    own_group::remove(input, Kind::Classic, &mut plan);
    own_group::remove(input, Kind::Network, &mut plan);
    external::release(input, &mut plan);
    plan
}

pub(super) fn scheme(internal: bool) -> &'static str {
    if internal { "internal" } else { "internet-facing" }
}

/// The checks and change descriptions that CLBs and NLBs share.
impl PlanInput<'_> {
    /// The Service that has this node port.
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
        let Some(actual) = &self.observed.tags else { return Tags::new() };
        let ours = self.tags(spec, "", &Tags::new());
        let mut new = spec.user_tags.clone();
        new.retain(|key, value| !ours.contains_key(key) && actual.get(key) != Some(value));
        new
    }

    pub fn tag_change(&self, name: &str, new: &Tags) -> Change {
        let old = self.observed.tags.clone().unwrap_or_default();
        attributes::describe(Change::new(Action::Update, "tags of", name), &old, new)
    }

    /// The current attributes, those that must change, and the description of the change.
    pub fn attribute_changes(&self, spec: &Spec) -> Option<(Attributes, Attributes, Change)> {
        let actual =
            self.observed.attributes.clone().unwrap_or_else(|| attributes::initial(spec.kind));
        let changed = attributes::differing(&spec.attributes, &actual);
        let change = Change::new(Action::Update, spec.kind.to_string(), &self.name);
        let change = attributes::describe(change, &actual, &changed);
        (!changed.is_empty()).then_some((actual, changed, change))
    }

    pub fn check_scheme(&self, spec: &Spec, internal: bool, plan: &mut Plan) {
        let asked = spec.exposure.scheme_annotation.filter(|_| spec.exposure.internal != internal);
        let Some(name) = asked else { return };
        let is = scheme(internal);
        let wanted = scheme(!internal);
        let why =
            format!("{name}: the load balancer stays {is}; only a new Service can be {wanted}");
        if internal {
            plan.unmet("ImmutableSetting", why);
        } else {
            plan.overexposed("ImmutableSetting", why);
        }
    }

    /// Records that the Service's source restrictions cannot be enforced.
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

    pub fn security_group_change(&self, kind: Kind, old: &[String], new: &[String]) -> Change {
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
