//! Tags on the VMs behind Nodes, written through Azure's tags API, which merges.
//!
//! An instance of a uniform VMSS has no tags of its own, so the scale set's tags are used.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use cloud_api::{Action, Change, Error, InstanceTags, Lookup, Mode, Node, Result, Tags};
use futures::future::join_all;
use serde_json::{Map, Value, json};

use crate::Cloud;
use crate::arm::{Condition, Json};
use crate::machines::{self, Machine};
use crate::resource::id::scale_set_of;
use crate::resource::{Id, tags};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Operation {
    Merge,
    Delete,
}

#[async_trait]
impl InstanceTags for Cloud {
    async fn read(&self, nodes: &[Arc<Node>]) -> Vec<Result<Lookup<Tags>>> {
        let answers = self.machines(nodes, |vm| vm.tags).await;
        let sets: BTreeSet<_> =
            machines::found(&answers).filter_map(|m| m.id.scale_set()).collect();
        let reads = sets.iter().map(|id| async move { (id, self.tags_of(id).await) });
        let of_sets: BTreeMap<_, _> = join_all(reads).await.into_iter().collect();
        let read = |machine: &Machine<Tags>| {
            let of_set = machine.id.scale_set().and_then(|id| of_sets.get(&id).cloned());
            of_set.unwrap_or_else(|| Ok(machine.details.clone()))
        };
        answers.iter().map(|answer| machines::and_then(answer, read)).collect()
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

/// The resource that has a VM's tags: its uniform VMSS, or the VM itself.
fn tagged_resource(machine: &Machine<()>) -> Id {
    machine.id.scale_set().unwrap_or_else(|| machine.id.id())
}

impl Cloud {
    /// Reads by ID, since a list may still show the tags from before a write.
    async fn tags_of(&self, tagged_resource: &Id) -> Result<Tags> {
        let resource = self.arm.read::<Map<String, Value>>(tagged_resource).await?;
        resource
            .map(|it| it.tags)
            .ok_or_else(|| Error::transient(format!("{tagged_resource} has gone")))
    }

    async fn retag(
        &self,
        nodes: &[Arc<Node>],
        tags: &Tags,
        operation: Operation,
        mode: Mode,
    ) -> Vec<Result<Lookup<Vec<Change>>>> {
        let answers = self.machines(nodes, drop).await;
        let mut resources = BTreeMap::<Id, BTreeSet<Id>>::new();
        for machine in machines::found(&answers) {
            resources.entry(tagged_resource(machine)).or_default().insert(machine.id.id());
        }
        let writes = resources.iter().map(|(id, machines)| async move {
            (id, self.retag_resource(id, machines, tags, operation, mode).await)
        });
        let outcomes: BTreeMap<_, _> = join_all(writes).await.into_iter().collect();
        let outcome =
            |m: &Machine<()>| outcomes.get(&tagged_resource(m)).cloned().unwrap_or(Ok(Vec::new()));
        answers.iter().map(|answer| machines::and_then(answer, outcome)).collect()
    }

    async fn retag_resource(
        &self,
        id: &Id,
        machines: &BTreeSet<Id>,
        asked: &Tags,
        operation: Operation,
        mode: Mode,
    ) -> Result<Vec<Change>> {
        let old = self.tags_of(id).await?;
        let deletes = operation == Operation::Delete;
        let mut due = asked.clone();
        due.retain(|key, value| (tags::find(&old, key) == Some(value)) == deletes);
        if due.is_empty() {
            return Ok(Vec::new());
        }
        let is_set = scale_set_of(id).is_some();
        if deletes && is_set {
            let all = self.arm.list(&id.join("virtualMachines")).await?;
            if all.iter().any(|instance| !machines.contains(&instance.id().into())) {
                return Err(Error::invalid(format!(
                    "the tags stay: they belong to the scale set {}, which has other instances",
                    id.last()
                )));
            }
        }
        if mode == Mode::Apply {
            let operation = if deletes { "Delete" } else { "Merge" };
            let body = json!({ "operation": operation, "properties": { "tags": due } });
            let path = id.join("providers/Microsoft.Resources/tags/default");
            self.arm.patch(&path, &Condition::None, &body).await?;
        }
        let mut new = old.clone();
        for (key, value) in &due {
            tags::set(&mut new, key, Some(value.as_str()).filter(|_| !deletes));
        }
        let kind = if is_set { "scale set" } else { "virtual machine" };
        Ok(vec![tags::describe(Change::new(Action::Update, kind, id.last()), &old, &new)])
    }
}
