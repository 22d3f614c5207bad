//! Private link services: one for a frontend, configured by the Service that made it.

use std::collections::BTreeSet;

use cloud_api::{Action, Change, Error, Impact, IpFamily, Result};
use serde_json::{Value, json};

use super::{Errand, Facts, Task, frontend, names, public_ip};
use crate::arm::{Edit, Json, Step, name_of};
use crate::load_balancers::annotations::LINK_GROUP;
use crate::load_balancers::spec::{PrivateLink, Spec, named_group};
use crate::resource_tags;

const KIND: &str = "private link service";
const OWNER: &str = "k8s-azure-owner-service";
const FRONTENDS: &str = "properties/loadBalancerFrontendIpConfigurations";
const ADDRESSES: &str = "properties/ipConfigurations";
const POLICIES: &str = "properties/privateLinkServiceNetworkPolicies";

/// Where the Service's private link service may be, the wanted place first.
pub(crate) fn collections(facts: Facts, task: &Task) -> [String; 2] {
    let usual = facts.config.private_link_group.as_str();
    [named_group(&task.service, &LINK_GROUP).unwrap_or(usual), usual]
        .map(|group| facts.config.network_collection(group, "privateLinkServices"))
}

fn on_frontend<'a>(facts: Facts<'a>, task: &Task, frontend_id: &str) -> Result<Option<&'a Value>> {
    let link = collections(facts, task).iter().find_map(|collection| {
        facts
            .snapshot
            .within(collection)
            .find(|l| l.items(FRONTENDS).iter().any(|f| f.is("id", frontend_id)))
    });
    let cluster = |link| resource_tags::get(link, public_ip::CLUSTER[0]).unwrap_or_default();
    match link {
        Some(link) if !cluster(link).trim().eq_ignore_ascii_case(&facts.config.cluster) => {
            Err(Error::unready(format!(
                "the frontend has the {KIND} {}, which is not ours",
                link.name()
            )))
        }
        link => Ok(link),
    }
}

/// Removes the private link service of a frontend that is to go, after its connections.
pub(crate) fn remove(facts: Facts, task: &Task, frontend_id: &str) -> Result<Vec<Errand>> {
    let Some(link) = on_frontend(facts, task, frontend_id)? else { return Ok(Vec::new()) };
    let delete = |kind: &'static str, resource: &Value| Errand {
        id: resource.id().to_owned(),
        observed: Some(Some(resource.clone())),
        plan: Box::new(move |found| {
            let change = |found: &Value| Change::new(Action::Delete, kind, found.name());
            Ok(found.map(|found| {
                Step::new(Edit::Delete, change(found).impact(Impact::InterruptsTraffic))
            }))
        }),
    };
    let connections = link.items("properties/privateEndpointConnections").iter();
    Ok(connections
        .map(|c| delete("private endpoint connection", c))
        .chain([delete(KIND, link)])
        .collect())
}

pub(crate) fn ensure(facts: Facts, task: &Task, spec: &Spec) -> Result<Vec<Errand>> {
    let stack = spec.stacks.iter().find(|stack| stack.family == IpFamily::V4);
    let frontend = stack.and_then(|stack| frontend::observed(facts, task, spec, stack));
    let Some((wanted, frontend)) = spec.private_link.clone().zip(frontend) else {
        return Ok(Vec::new());
    };
    let [collection, _] = collections(facts, task);
    facts.snapshot.listed(&collection)?;
    let frontend_id = format!(
        "{}/frontendIPConfigurations/{}",
        spec.side.balancer_id(facts.config),
        frontend.name()
    );
    let observed = on_frontend(facts, task, &frontend_id)?;
    let service = task.service.to_string();
    let owner = observed.and_then(|link| resource_tags::get(link, OWNER));
    if owner.is_some_and(|owner| !owner.eq_ignore_ascii_case(&service)) {
        return Ok(Vec::new());
    }
    let name = wanted.name.clone().unwrap_or_else(|| format!("pls-{}", frontend.name()));
    if let Some(link) = observed.filter(|link| wanted.name.is_some() && !link.is("name", &name)) {
        return Err(Error::invalid(format!(
            "the {KIND} {} cannot be renamed to {name}",
            link.name()
        )));
    }
    let id = observed.map_or_else(|| format!("{collection}/{name}"), |link| link.id().to_owned());
    let subnet = facts.config.subnet_id(wanted.subnet.as_deref().or(spec.subnet.as_deref()))?;
    let mut policy = facts.config.tags.clone();
    policy.tags.extend([
        (public_ip::CLUSTER[0].into(), facts.config.cluster.clone()),
        (OWNER.into(), service),
    ]);
    let mut template = facts.config.new_resource();
    template.set(FRONTENDS, json!([{ "id": frontend_id }]));

    let (name, nat_subnet) = (name_of(&id).to_owned(), subnet.clone());
    let plan = move |observed: Option<&Value>| {
        let mut link = observed.unwrap_or(&template).clone();
        if !link.items(FRONTENDS).iter().any(|frontend| frontend.is("id", &frontend_id)) {
            return Err(Error::unready(format!("the {KIND} {name} belongs to another frontend")));
        }
        let action = if observed.is_some() { Action::Update } else { Action::Create };
        let change = policy.apply(&mut link, Change::new(action, KIND, &name));
        let change = configure(&mut link, &wanted, &nat_subnet, change);
        Ok((!change.fields.is_empty()).then(|| Step::new(Edit::Put(link), change)))
    };
    if plan(observed)?.is_none() {
        return Ok(Vec::new());
    }
    Ok(vec![
        Errand { id: subnet, observed: None, plan: Box::new(open_subnet) },
        Errand { id, observed: Some(observed.cloned()), plan: Box::new(plan) },
    ])
}

fn open_subnet(observed: Option<&Value>) -> Result<Option<Step>> {
    let missing = || Error::unready(format!("the subnet for the {KIND} does not exist"));
    let mut subnet = observed.ok_or_else(missing)?.clone();
    let change = Change::new(Action::Update, "subnet", subnet.name());
    let change = change.field(name_of(POLICIES), subnet.text(POLICIES), "Disabled");
    subnet.set(POLICIES, "Disabled");
    Ok((!change.fields.is_empty()).then(|| Step::new(Edit::PutAndForget(subnet), change)))
}

fn configure(link: &mut Value, wanted: &PrivateLink, subnet: &str, mut change: Change) -> Change {
    let lists = [
        ("fqdns", &wanted.fqdns),
        ("visibility/subscriptions", &wanted.visibility),
        ("autoApproval/subscriptions", &wanted.auto_approval),
    ];
    for (field, words) in lists {
        let path = format!("properties/{field}");
        let old: BTreeSet<_> = link.texts(&path).map(str::to_owned).collect();
        change = change.field(
            field,
            Vec::from_iter(old).join(" "),
            Vec::from_iter(words.clone()).join(" "),
        );
        link.set(&path, json!(words));
    }
    let proxy = "properties/enableProxyProtocol";
    change = change.field(name_of(proxy), link.flag(proxy), wanted.proxy_protocol);
    link.set(proxy, wanted.proxy_protocol);

    let addresses = nat_addresses(wanted, subnet, &change.name);
    let (old, new) = (summary(link.items(ADDRESSES)), summary(&addresses));
    if old != new {
        link.set(ADDRESSES, addresses);
    }
    let state = if link.in_state("Failed") { "Failed" } else { "Succeeded" };
    change.field("ipConfigurations", old, new).field("provisioningState", state, "Succeeded")
}

fn nat_addresses(wanted: &PrivateLink, subnet: &str, link_name: &str) -> Vec<Value> {
    let build = |index: usize| {
        let fixed = wanted.static_addresses.get(index);
        let dynamic = || format!("-dynamic-{}", index - wanted.static_addresses.len());
        let tail = fixed.map_or_else(dynamic, |ip| format!("-static-{ip}"));
        let head = names::cut(&format!("{}-{link_name}", name_of(subnet)), 80 - tail.len());
        let mut configuration = json!({ "name": head + &tail, "properties": {
            "privateIPAllocationMethod": if fixed.is_some() { "Static" } else { "Dynamic" },
            "privateIPAddressVersion": "IPv4",
            "primary": index == 0,
            "subnet": { "id": subnet },
        }});
        if let Some(ip) = fixed {
            configuration.set("properties/privateIPAddress", ip.to_string());
        }
        configuration
    };
    (0..wanted.address_count).map(build).collect()
}

/// What matters about NAT addresses, without their names and the addresses that Azure chose.
fn summary(configurations: &[Value]) -> String {
    let one = |c: &Value| {
        let c = c.at("properties");
        let fixed = c.is("privateIPAllocationMethod", "Static");
        let address = if fixed { c.text("privateIPAddress") } else { "dynamic" };
        format!("{address} in {}", name_of(c.text("subnet/id")).to_lowercase())
    };
    let mut all: Vec<_> = configurations.iter().map(one).collect();
    all.sort();
    all.join(", ")
}
