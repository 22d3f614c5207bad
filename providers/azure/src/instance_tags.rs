//! Tags on the machines behind Nodes, written through Azure's tags API, which merges.
//!
//! An instance of a uniform scale set has no tags of its own: it shows those of its set.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use cloud_api::{Action, Change, Error, InstanceTags, Lookup, Mode, Node, Result, Tags};
use futures::future::join_all;
use serde_json::json;

use crate::arm::{Json, name_of};
use crate::machines::{self, Machine};
use crate::{Cloud, resource_tags};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Operation {
    Merge,
    Delete,
}

#[async_trait]
impl InstanceTags for Cloud {
    async fn read(&self, nodes: &[Arc<Node>]) -> Vec<Result<Lookup<Tags>>> {
        let read = |machine: &Machine| Ok(resource_tags::read(&machine.resource));
        self.machines(nodes).await.iter().map(|answer| machines::and_then(answer, read)).collect()
    }

    async fn add(
        &self,
        nodes: &[Arc<Node>],
        tags: &Tags,
        mode: Mode,
    ) -> Vec<Result<Lookup<Vec<Change>>>> {
        self.retag(nodes, tags, Operation::Merge, mode).await
    }

    async fn remove(
        &self,
        nodes: &[Arc<Node>],
        tags: &Tags,
        mode: Mode,
    ) -> Vec<Result<Lookup<Vec<Change>>>> {
        self.retag(nodes, tags, Operation::Delete, mode).await
    }
}

/// The resource that carries a machine's tags.
fn carrier(machine: &Machine) -> String {
    machine.id.scale_set().unwrap_or_else(|| machine.id.as_str().to_owned())
}

/// Those of `tags` that have to be written, and what that changes.
fn plan(machine: &Machine, tags: &Tags, operation: Operation) -> (Tags, Change) {
    let kind = if machine.id.scale_set().is_some() { "scale set" } else { "virtual machine" };
    let mut change = Change::new(Action::Update, kind, name_of(&carrier(machine)));
    let mut due = Tags::new();
    for (key, value) in tags {
        let old = resource_tags::get(&machine.resource, key);
        let new = (operation == Operation::Merge).then_some(value.as_str());
        if (old == Some(value)) == (operation == Operation::Delete) {
            change = resource_tags::note(change, key, old, new);
            due.insert(key.clone(), value.clone());
        }
    }
    (due, change)
}

impl Cloud {
    async fn retag(
        &self,
        nodes: &[Arc<Node>],
        tags: &Tags,
        operation: Operation,
        mode: Mode,
    ) -> Vec<Result<Lookup<Vec<Change>>>> {
        let answers = self.machines(nodes).await;
        let mut carriers = BTreeMap::<String, Vec<&Machine>>::new();
        for machine in machines::found(&answers) {
            carriers.entry(carrier(machine)).or_default().push(machine);
        }
        let writes = carriers.iter().map(|(id, machines)| async move {
            (id, self.retag_carrier(id, machines, tags, operation, mode).await)
        });
        let outcomes: BTreeMap<_, _> = join_all(writes).await.into_iter().collect();
        let outcome = |m: &Machine| outcomes.get(&carrier(m)).cloned().unwrap_or(Ok(Vec::new()));
        answers.iter().map(|answer| machines::and_then(answer, outcome)).collect()
    }

    async fn retag_carrier(
        &self,
        id: &str,
        machines: &[&Machine],
        tags: &Tags,
        operation: Operation,
        mode: Mode,
    ) -> Result<Vec<Change>> {
        let mut plans = machines.iter().map(|machine| (machine, plan(machine, tags, operation)));
        let Some((machine, (due, change))) = plans.find(|(_, (due, _))| !due.is_empty()) else {
            return Ok(Vec::new());
        };
        if operation == Operation::Delete && machine.id.scale_set().is_some() {
            let named: BTreeSet<_> =
                machines.iter().map(|m| m.id.as_str().to_lowercase()).collect();
            let all = self.arm.list(&format!("{id}/virtualMachines")).await?;
            if all.iter().any(|instance| !named.contains(&instance.id().to_lowercase())) {
                return Err(Error::invalid(format!(
                    "the tags stay: they belong to the scale set {}, which has other instances",
                    name_of(id)
                )));
            }
        }
        if mode == Mode::Apply {
            let operation = if operation == Operation::Merge { "Merge" } else { "Delete" };
            let body = json!({ "operation": operation, "properties": { "tags": due } });
            self.arm
                .patch(&format!("{id}/providers/Microsoft.Resources/tags/default"), &body)
                .await?;
        }
        Ok(vec![change])
    }
}
