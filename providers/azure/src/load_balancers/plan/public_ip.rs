//! Public IPs: which one a Service uses, who owns it, and when it is released.

use std::sync::Arc;

use cloud_api::{Action, Change, Error, Impact, IpFamily, Result, Tags, Warning};
use serde_json::{Value, json};

use super::{Errand, FRONTENDS, Facts, RULES, Side, Task, frontend, names, rule};
use crate::arm::{Edit, Json, Step, ancestor, name_of};
use crate::load_balancers::spec::{Spec, Stack};
use crate::resource_tags;

pub(crate) const COLLECTION: &str = "publicIPAddresses";
const KIND: &str = "public IP";
const LABEL: &str = "properties/dnsSettings/domainNameLabel";
const IP_TAGS: &str = "properties/ipTags";
/// Each tag's key, and the one that older releases of the Go controller wrote.
type Key = [&'static str; 2];
const SERVICES: Key = ["k8s-azure-service", "service"];
pub(crate) const CLUSTER: Key = ["k8s-azure-cluster-name", "kubernetes-cluster-name"];
const LABEL_OWNER: Key = ["k8s-azure-dns-label-service", "kubernetes-dns-label-service"];

fn tag(ip: &Value, key: Key) -> Option<&str> {
    key.iter().find_map(|key| resource_tags::get(ip, key)).filter(|value| !value.is_empty())
}

fn retag(ip: &mut Value, [key, older]: Key, value: Option<&str>, change: Change) -> Change {
    let change = resource_tags::write(ip, older, None, change);
    resource_tags::write(ip, key, value, change)
}

/// The Services of this cluster that hold the IP. There is none if it is somebody else's.
pub(crate) fn holders<'a>(ip: &'a Value, cluster: &str) -> Vec<&'a str> {
    let listed =
        tag(ip, SERVICES).filter(|_| !is_foreign(ip, cluster)).unwrap_or_default().split(',');
    listed.map(str::trim).filter(|name| !name.is_empty()).collect()
}

/// Whether the IP is attached to nothing, and not tagged for another cluster.
pub(super) fn is_spare(ip: &Value, cluster: &str) -> bool {
    ip.filled("properties/ipConfiguration/id").is_none() && !is_foreign(ip, cluster)
}

fn is_foreign(ip: &Value, cluster: &str) -> bool {
    tag(ip, CLUSTER).is_some_and(|name| !name.eq_ignore_ascii_case(cluster))
}

pub(crate) fn address(ip: &Value) -> String {
    frontend::address_or_pending(ip.text("properties/ipAddress"), ip.name())
}

fn family(ip: &Value) -> IpFamily {
    if ip.is("properties/publicIPAddressVersion", "IPv6") { IpFamily::V6 } else { IpFamily::V4 }
}

/// The ID of the stack's public IP. Only one of the Service's own may not exist yet.
pub(super) fn choose(facts: Facts, task: &Task, spec: &Spec, stack: &Stack) -> Result<String> {
    let group = &spec.public_ip_group;
    let collection = facts.config.network_collection(group, COLLECTION);
    facts.snapshot.listed(&collection)?;
    let id = |name: &str| format!("{collection}/{name}");
    let missing =
        |what: &str| Error::unready(format!("the resource group {group} has no public IP {what}"));
    if let Some(name) = &stack.public_ip_name {
        return match facts.snapshot.own(&id(name)) {
            Some(ip) if family(ip) == stack.family => Ok(id(name)),
            Some(_) => Err(Error::unready(format!("the public IP {name} is not {}", stack.family))),
            None => Err(missing(name)),
        };
    }
    if let Some(wanted) = stack.address {
        let mut all = facts.snapshot.within(&collection);
        let ip = all.find(|ip| ip.text("properties/ipAddress").parse() == Ok(wanted));
        return ip.map(|ip| id(ip.name())).ok_or_else(|| missing(&wanted.to_string()));
    }
    let base = names::public_ip(&facts.config.cluster, &task.prefix, stack.prefix_id.as_deref());
    let ids = names::variants(&base, stack).map(|name| id(&name));
    let family_at = |id: &String| facts.snapshot.own(id).map(family);
    let chosen = ids.iter().find(|id| family_at(id) == Some(stack.family));
    let chosen = chosen.or_else(|| ids.iter().find(|id| family_at(id).is_none()));
    chosen.cloned().ok_or_else(|| Error::unready(format!("the name {base} is taken")))
}

fn chosen(facts: Facts, task: &Task, spec: &Spec) -> Result<Vec<(String, usize)>> {
    let stacks = spec.stacks.iter().enumerate().filter(|_| spec.side == Side::Public);
    stacks.map(|(index, stack)| Ok((choose(facts, task, spec, stack)?, index))).collect()
}

fn ip_tags(ip: &Value) -> Tags {
    ip.items(IP_TAGS).iter().map(|t| (t.text("ipTagType").into(), t.text("tag").into())).collect()
}

/// The Service's public IPs that it keeps, and whether another has to be made anew because its
/// IP tags cannot change.
pub(crate) fn keepers(facts: Facts, task: &Task, spec: &Spec) -> Result<(Vec<String>, bool)> {
    let (mut kept, mut outdated) = (Vec::new(), false);
    for (id, index) in chosen(facts, task, spec)? {
        let ip = facts.snapshot.own(&id).unwrap_or(&Value::Null);
        let holders = holders(ip, &facts.config.cluster);
        let differs = spec.ip_tags.as_ref().is_some_and(|wanted| *wanted != ip_tags(ip));
        let named = spec
            .stacks
            .get(index)
            .is_some_and(|s| s.address.is_some() || s.public_ip_name.is_some());
        if holders.is_empty() || !differs || facts.config.mutable_ip_tags {
            kept.push(id);
        } else if named
            || holders != [task.service.to_string()]
            || user(facts, &id, Some(task)).is_some()
        {
            let name = ip.name();
            return Err(Error::unready(format!(
                "other IP tags would replace {name}, which is shared or asked for by name"
            )));
        } else {
            outdated = true;
        }
    }
    Ok((kept, outdated))
}

/// What has to happen before the Service's public IPs can be used.
pub(crate) fn prepare(facts: Facts, task: &Task, spec: &Arc<Spec>) -> Result<Vec<Errand>> {
    let mut errands = Vec::new();
    for (id, index) in chosen(facts, task, spec)? {
        let observed = facts.snapshot.own(&id);
        let mut policy = facts.config.tags.clone();
        resource_tags::overlay(&mut policy.tags, &spec.public_ip_tags);
        let wish = Wish {
            name: name_of(&id).to_owned(),
            service: task.service.to_string(),
            cluster: facts.config.cluster.clone(),
            spec: spec.clone(),
            policy,
            template: spec
                .stacks
                .get(index)
                .filter(|_| observed.is_none())
                .map(|s| template(facts, s))
                .transpose()?,
        };
        let unsettled = observed.is_some_and(Json::in_flux);
        if unsettled || wish.plan(observed)?.is_some() {
            let observed = (!unsettled).then(|| observed.cloned());
            errands.push(Errand { id, observed, plan: Box::new(move |ip| wish.plan(ip)) });
        }
    }
    Ok(errands)
}

fn template(facts: Facts, stack: &Stack) -> Result<Value> {
    let mut ip = facts.config.new_resource();
    ip.set("sku/name", "Standard");
    ip.set("properties/publicIPAllocationMethod", "Static");
    ip.set("properties/publicIPAddressVersion", stack.family.to_string());
    if let Some(id) = &stack.prefix_id {
        ip.set("properties/publicIPPrefix/id", id.as_str());
    }
    let zones = facts.snapshot.zones.clone()?;
    if !zones.is_empty() {
        ip.set("zones", zones);
    }
    Ok(ip)
}

struct Wish {
    name: String,
    service: String,
    cluster: String,
    spec: Arc<Spec>,
    policy: resource_tags::TagPolicy,
    template: Option<Value>,
}

impl Wish {
    fn plan(&self, observed: Option<&Value>) -> Result<Option<Step>> {
        let vanished = || Error::transient(format!("the public IP {} vanished", self.name));
        let mut ip = observed.or(self.template.as_ref()).ok_or_else(vanished)?.clone();
        let action = if observed.is_some() { Action::Update } else { Action::Create };
        let mut change = Change::new(action, KIND, &self.name);
        let mut holders = observed.map(|ip| holders(ip, &self.cluster)).unwrap_or_default();
        let ours = observed.is_none() || !holders.is_empty();
        if ours {
            if !holders.iter().any(|name| name.eq_ignore_ascii_case(&self.service)) {
                holders.push(&self.service);
                change = retag(&mut ip, SERVICES, Some(&holders.join(",")), change);
                change = retag(&mut ip, CLUSTER, Some(&self.cluster), change);
            }
            // Another holder may want the tags that this one does not know.
            let mut policy = self.policy.clone();
            policy.kept = policy.kept.filter(|_| holders.len() == 1);
            policy.tags.retain(|key, _| {
                ![SERVICES, CLUSTER, LABEL_OWNER]
                    .as_flattened()
                    .contains(&key.to_lowercase().as_str())
            });
            change = policy.apply(&mut ip, change);
            if let Some(wanted) =
                self.spec.ip_tags.as_ref().filter(|&wanted| *wanted != ip_tags(&ip))
            {
                change = change.field("ipTags", json!(ip_tags(&ip)), json!(wanted));
                let entries =
                    wanted.iter().map(|(kind, tag)| json!({ "ipTagType": kind, "tag": tag }));
                ip.set(IP_TAGS, entries.collect::<Vec<_>>());
            }
            if ip.in_state("Failed") {
                change = change.field("provisioningState", "Failed", "Succeeded");
            }
        }
        if let Some(label) = self.spec.dns_label.as_ref().filter(|label| !ip.is(LABEL, label)) {
            if let Some(owner) =
                tag(&ip, LABEL_OWNER).filter(|o| !o.eq_ignore_ascii_case(&self.service))
            {
                return Err(Error::unready(format!(
                    "the DNS label of {} is set by {owner}",
                    self.name
                )));
            }
            change = change.field("domainNameLabel", ip.text(LABEL), label);
            if label.is_empty() {
                ip.unset("dnsSettings");
            } else {
                ip.set(LABEL, label.as_str());
            }
            if ours {
                let owner = Some(self.service.as_str()).filter(|_| !label.is_empty());
                change = retag(&mut ip, LABEL_OWNER, owner, change);
            }
        }
        Ok((!change.fields.is_empty()).then(|| Step::new(Edit::Put(ip), change)))
    }
}

/// The frontend that has the IP. With `besides`, only if another's rule is on it.
fn user<'a>(facts: Facts<'a>, id: &str, besides: Option<&Task>) -> Option<&'a Value> {
    let balancer = facts.snapshot.balancer(Side::Public)?;
    let frontend = balancer.items(FRONTENDS).iter().find(|f| f.is(frontend::PUBLIC_IP, id))?;
    let Some(task) = besides else { return Some(frontend) };
    let outbound =
        balancer.items("properties/outboundRules").iter().flat_map(|r| r.items(FRONTENDS));
    let inbound = [RULES, "properties/inboundNatRules", "properties/inboundNatPools"].into_iter();
    let inbound = inbound
        .flat_map(|list| balancer.items(list))
        .filter(|r| names::owner(r.name()) != task.prefix);
    let mut used = inbound.map(rule::frontend_name).chain(outbound.map(|f| name_of(f.id())));
    used.any(|name| frontend.is("name", name)).then_some(frontend)
}

/// Lets go of the IPs that the Service holds, but for `kept`. The last holder deletes an IP.
pub(crate) fn release(
    facts: Facts,
    task: &Task,
    held: &[String],
    kept: &[String],
) -> (Vec<Errand>, Vec<Warning>) {
    let (mut errands, mut warnings) = (Vec::new(), Vec::new());
    let own_name = names::public_ip(&facts.config.cluster, &task.prefix, None).to_lowercase();
    for id in held.iter().filter(|id| !kept.iter().any(|kept| kept.eq_ignore_ascii_case(id))) {
        let Some(ip) = facts.snapshot.own(id) else { continue };
        let attached_to = ip.filled("properties/ipConfiguration/id").map(|id| ancestor(id, 1));
        let elsewhere =
            attached_to.is_some_and(|id| !id.eq_ignore_ascii_case(&facts.config.balancer_id));
        // Another cluster of the same name may have a Service of the same name.
        if elsewhere && !ip.name().to_lowercase().starts_with(&own_name) {
            continue;
        }
        let in_use = elsewhere || user(facts, id, None).is_some();
        if in_use && holders(ip, &facts.config.cluster).len() == 1 {
            let message =
                format!("the public IP {} is left to whatever else still uses it", ip.name());
            warnings.push(Warning::new("PublicIPInUse", message));
        }
        let (service, cluster) = (task.service.to_string(), facts.config.cluster.clone());
        let plan =
            move |ip: Option<&Value>| Ok(ip.and_then(|ip| let_go(ip, &service, &cluster, in_use)));
        errands.push(Errand {
            id: id.clone(),
            observed: Some(Some(ip.clone())),
            plan: Box::new(plan),
        });
    }
    (errands, warnings)
}

fn let_go(observed: &Value, service: &str, cluster: &str, in_use: bool) -> Option<Step> {
    let (own, others): (Vec<_>, Vec<_>) =
        holders(observed, cluster).into_iter().partition(|name| name.eq_ignore_ascii_case(service));
    if own.is_empty() {
        return None;
    }
    if others.is_empty() && !in_use {
        let change = Change::new(Action::Delete, KIND, observed.name());
        return Some(Step::new(Edit::Delete, change.impact(Impact::ChangesAddress)));
    }
    let (mut ip, others) = (observed.clone(), others.join(","));
    let change = Change::new(Action::Update, KIND, observed.name());
    let mut change =
        retag(&mut ip, SERVICES, Some(others.as_str()).filter(|list| !list.is_empty()), change);
    if tag(observed, LABEL_OWNER).is_some_and(|owner| owner.eq_ignore_ascii_case(service)) {
        change = retag(&mut ip, LABEL_OWNER, None, change);
    }
    Some(Step::new(Edit::Put(ip), change))
}
