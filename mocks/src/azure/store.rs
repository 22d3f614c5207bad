//! The resources of the fake subscription, and the operations that run on them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::GROUP;
use super::document::{children, children_mut, full_type, key, last, list, references, text, top};
use super::history::History;

/// How an operation ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    Succeeds,
    Deletes,
    Fails,
    /// It succeeds late, and a new write of a machine pre-empts it.
    Stuck,
    Preempted,
}

pub(super) struct Operation {
    pub resource: String,
    pub ends: Instant,
    pub ending: Ending,
}

#[derive(Default)]
pub(super) struct Store {
    /// By lower-cased ID. Sub-resources of network resources live inside their parent.
    pub resources: BTreeMap<String, Value>,
    pub operations: Vec<Operation>,
    running: BTreeSet<usize>,
    pub history: History,
    pub serial: u32,
}

impl Store {
    pub(super) fn next(&mut self) -> u32 {
        self.serial += 1;
        self.serial
    }

    /// A resource, or a sub-resource inside one.
    pub(super) fn find(&self, id: &str) -> Option<&Value> {
        let id = id.to_lowercase();
        self.resources.get(&id).or_else(|| {
            let lists = self.resources.get(&top(&id))?["properties"].as_object()?.values();
            lists.flat_map(list).find(|child| {
                child.get("name").is_some() && text(&child["id"]).eq_ignore_ascii_case(&id)
            })
        })
    }

    /// The resources whose innermost type is `kind`.
    pub(super) fn all<'a>(&'a self, kind: &'a str) -> impl Iterator<Item = &'a Value> {
        self.resources.values().filter(move |resource| last(text(&resource["type"])) == kind)
    }

    /// Stores the resource with the values that ARM adds to it and its sub-resources.
    pub(super) fn put(&mut self, id: &str, mut resource: Value, state: &str) {
        let of_compute = id.contains("/Microsoft.Compute/") && !id.contains("/networkInterfaces/");
        let weak = if of_compute { "" } else { "W/" };
        let etag = format!("{weak}\"{}\"", self.next());
        resource["id"] = id.into();
        super::document::default(&mut resource["name"], last(id));
        resource["type"] = full_type(id).into();
        if !id.contains("/disks/") && !id.contains("/snapshots/") {
            resource["etag"] = etag.clone().into();
        }
        resource["properties"]["provisioningState"] = state.into();
        for (kind, items) in resource["properties"].as_object_mut().unwrap() {
            let items = items.as_array_mut().into_iter().flatten();
            for child in items.filter(|child| child.get("name").is_some()) {
                child["id"] = format!("{id}/{kind}/{}", text(&child["name"])).into();
                child["type"] = format!("{}/{kind}", full_type(id)).into();
                child["etag"] = etag.clone().into();
                child["properties"]["provisioningState"] = state.into();
            }
        }
        let before = self.resources.insert(id.to_lowercase(), resource);
        self.history.note(id, before);
    }

    pub(super) fn remove(&mut self, id: &str) {
        let before = self.resources.remove(&id.to_lowercase());
        self.history.note(id, before);
    }

    /// Mutable access to a resource, for a change that does not update its etag.
    pub(super) fn edit(&mut self, id: &str) -> Option<&mut Value> {
        let resource = self.resources.get_mut(&id.to_lowercase())?;
        self.history.note(id, Some(resource.clone()));
        Some(resource)
    }

    /// Renews the etag of each public IP and load balancer that a write starts or stops using.
    pub(super) fn touch_links(&mut self, id: &str, new: &Value) {
        let [old, new] = [self.find(id).unwrap_or(&Value::Null), new].map(|resource| {
            let mut targets = Vec::new();
            references(&resource["properties"], &mut targets);
            targets.into_iter().collect::<BTreeSet<_>>()
        });
        for target in old.symmetric_difference(&new).map(|target| top(target)) {
            let is_linked =
                target.contains("/publicipaddresses/") || target.contains("/loadbalancers/");
            if let Some(resource) =
                self.find(&target).filter(|_| is_linked && !id.eq_ignore_ascii_case(&target))
            {
                let state = text(&resource["properties"]["provisioningState"]).to_owned();
                self.set_state(&target, &state);
            }
        }
    }

    pub(super) fn set_state(&mut self, id: &str, state: &str) {
        if let Some(resource) = self.resources.get(&id.to_lowercase()).cloned() {
            let id = text(&resource["id"]).to_owned();
            self.put(&id, resource, state);
        }
    }

    /// Starts an operation and returns its number.
    pub(super) fn begin(&mut self, operation: Operation) -> usize {
        self.set_state(
            &operation.resource,
            if operation.ending == Ending::Deletes { "Deleting" } else { "Updating" },
        );
        self.running.insert(self.operations.len());
        self.operations.push(operation);
        self.operations.len() - 1
    }

    /// The lower-cased IDs of the resources on which an operation runs.
    pub(super) fn busy(&self) -> impl Iterator<Item = String> {
        self.running.iter().map(|&n| self.operations[n].resource.to_lowercase())
    }

    pub(super) fn is_busy(&self, id: &str) -> bool {
        self.busy().any(|busy| busy.eq_ignore_ascii_case(id))
    }

    pub(super) fn is_stuck(&self, id: &str) -> bool {
        let mut running = self.running.iter().map(|&n| &self.operations[n]);
        running.any(|it| it.ending == Ending::Stuck && it.resource.eq_ignore_ascii_case(id))
    }

    /// Cancels a stuck operation on the resource.
    pub(super) fn preempt(&mut self, id: &str) {
        self.running.retain(|&n| {
            let operation = &mut self.operations[n];
            if operation.ending == Ending::Stuck && operation.resource.eq_ignore_ascii_case(id) {
                operation.ending = Ending::Preempted;
                operation.ends = Instant::now();
            }
            operation.ending != Ending::Preempted
        });
    }

    /// Completes the operations that are due, each backdated to its own end time.
    pub(super) fn advance(&mut self, now: Instant) {
        for n in self.running.clone() {
            let Operation { ref resource, ends, ending } = self.operations[n];
            let id = resource.clone();
            if ends > now {
                continue;
            }
            self.running.remove(&n);
            self.history.backdated_to = Some(ends);
            match ending {
                Ending::Fails => self.set_state(&id, "Failed"),
                Ending::Deletes => self.remove(&id),
                _ => {
                    self.set_state(&id, "Succeeded");
                    self.resources.entry(id.to_lowercase()).and_modify(super::disks::end_detaches);
                }
            }
        }
        self.history.backdated_to = None;
    }

    /// Lists a collection. Each resource lags independently.
    pub(super) fn listing(&mut self, path: &str) -> Vec<Value> {
        let path = path.to_lowercase();
        let scope = path
            .rsplit_once(if path.matches('/').count() > 8 { "/" } else { "/providers/" })
            .unwrap()
            .0;
        let (scope, kind) = (format!("{scope}/"), last(&path));
        let nested = path.matches('/').count() > 8;
        let fits = |id: &str| {
            id.starts_with(&scope)
                && id.rsplit('/').nth(1) == Some(kind)
                && nested == (id.matches('/').count() > 8)
        };
        let ids = self.resources.keys().chain(self.history.ids());
        let ids: BTreeSet<_> = ids.filter(|id| fits(id)).cloned().collect();
        let version = |id: &String| {
            let age = self.history.draw_age();
            self.history.as_of(id, age, self.resources.get(id)).cloned()
        };
        ids.iter().filter_map(version).collect()
    }

    /// The first other resource that refers to `id`, or to something inside it.
    pub(super) fn user_of(&self, id: &str) -> Option<String> {
        let id = id.to_lowercase();
        let inside = format!("{id}/");
        let mut others = self.resources.iter().filter(|(other, _)| **other != top(&id));
        let user = others.find(|(_, resource)| {
            let mut found = Vec::new();
            references(&resource["properties"], &mut found);
            found.iter().any(|target| *target == id || target.starts_with(&inside))
        });
        user.map(|(id, _)| id.clone())
    }

    /// Maps each referenced resource to the IP configurations and rules that referred to it `age`
    /// ago.
    pub(super) fn back_references(
        &self,
        kind: &str,
        age: Duration,
    ) -> BTreeMap<String, Vec<Value>> {
        let mut index = BTreeMap::<_, Vec<_>>::new();
        let lists: &[_] = match kind.to_lowercase().as_str() {
            "publicipaddresses" => &[
                ("loadBalancers", "frontendIPConfigurations"),
                ("networkInterfaces", "ipConfigurations"),
            ],
            "loadbalancers" => &[
                ("loadBalancers", "loadBalancingRules"),
                ("networkInterfaces", "ipConfigurations"),
            ],
            _ => &[],
        };
        for (kind, name) in lists {
            let then = |now| self.history.as_of(&key(now), age, Some(now));
            for child in self.all(kind).filter_map(then).flat_map(|r| children(r, name)) {
                let mut found = Vec::new();
                references(&child["properties"], &mut found);
                for target in BTreeSet::from_iter(found) {
                    index.entry(target).or_default().push(json!({ "id": child["id"] }));
                }
            }
        }
        index
    }

    /// The resource as the reply to its PUT shows it, while the operation still runs.
    pub(super) fn accepted(&self, stored: &Value, status: u16) -> Value {
        let kind = last(text(&stored["type"]));
        let mut shown = Self::render(stored, &self.back_references(kind, Duration::ZERO));
        let properties = shown["properties"].as_object_mut().unwrap();
        properties.remove("instanceView");
        match kind {
            "publicIPAddresses" if status == 201 => drop(properties.remove("ipAddress")),
            "networkInterfaces" => properties["provisioningState"] = "Succeeded".into(),
            _ => {}
        }
        shown
    }

    /// The resource as a reader sees it.
    pub(super) fn render(resource: &Value, index: &BTreeMap<String, Vec<Value>>) -> Value {
        let mut resource = resource.clone();
        let users = |of: &Value| index.get(&key(of)).cloned().unwrap_or_default();
        match last(text(&resource["type"])) {
            "publicIPAddresses" => {
                if let Some(user) = users(&resource).pop() {
                    resource["properties"]["ipConfiguration"] = user;
                }
            }
            "loadBalancers" => {
                for name in ["frontendIPConfigurations", "backendAddressPools", "probes"] {
                    for child in children_mut(&mut resource, name) {
                        let (rules, members): (Vec<_>, Vec<_>) = users(child)
                            .into_iter()
                            .partition(|user| key(user).contains("/loadbalancingrules/"));
                        // Azure lists the NICs twice, with their resource group in upper case.
                        let shout = |it: &Value| json!({ "id": text(&it["id"]).replace(GROUP, &GROUP.to_uppercase()) });
                        let members: Vec<_> = members.iter().map(shout).collect();
                        for (n, member) in
                            members.iter().enumerate().filter(|_| name == "backendAddressPools")
                        {
                            let properties = json!({ "networkInterfaceIPConfiguration": member });
                            let entry =
                                json!({ "name": format!("nic-{n}"), "properties": properties });
                            children_mut(child, "loadBalancerBackendAddresses").push(entry);
                        }
                        for (field, users) in
                            [("loadBalancingRules", rules), ("backendIPConfigurations", members)]
                        {
                            if !users.is_empty() {
                                child["properties"][field] = users.into();
                            }
                        }
                    }
                }
            }
            _ => {}
        }
        resource
    }
}
