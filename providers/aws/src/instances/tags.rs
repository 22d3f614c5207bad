//! Reads and writes the tags of instances.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use cloud_api::{Action, Change, Error, ErrorKind, InstanceTags, Lookup, Mode, Node, Result, Tags};
use cloud_kit::bisect;
use tokio::time::Instant;

use super::{Ec2Instances, Machine, find};
use crate::api::{Tolerate, ec2_tags};

const RESOURCES_PER_CALL: usize = 1000;

#[derive(Clone, Copy, PartialEq)]
enum Edit {
    Add,
    Remove,
}

impl Ec2Instances {
    /// The change to one instance, unless its tags are certainly up to date.
    fn plan(&self, machine: &Machine, tags: &Tags, edit: Edit, began: Instant) -> Option<Change> {
        let mut change = Change::new(Action::Update, "instance tags", &machine.id);
        let mut needed = false;
        for (key, value) in tags {
            let old = self.tags.view(
                &(machine.id.clone(), key.clone()),
                machine.tags.get(key).cloned(),
                began,
            );
            if !old.surely(|old| (old == Some(value)) == (edit == Edit::Add)) {
                needed = true;
                let new = if edit == Edit::Add { value.as_str() } else { "" };
                change = change.field(key, old.settled().map_or("", String::as_str), new);
            }
        }
        needed.then_some(change)
    }

    async fn taggable(&self, nodes: &[Arc<Node>]) -> Vec<Result<Lookup<Machine>>> {
        let classify = |machine: Option<Machine>| match machine {
            None => Lookup::Gone,
            Some(machine) if machine.is_fargate() => Lookup::Unmanaged,
            Some(machine) => Lookup::Found(machine),
        };
        find(&self.account, nodes).await.into_iter().map(|found| found.map(classify)).collect()
    }

    async fn edit(
        &self,
        nodes: &[Arc<Node>],
        tags: &Tags,
        edit: Edit,
        mode: Mode,
    ) -> Vec<Result<Lookup<Vec<Change>>>> {
        let began = Instant::now();
        let plan = |machine: Machine| (self.plan(&machine, tags, edit, began), machine.id);
        let found = self.taggable(nodes).await.into_iter();
        let plans: Vec<_> = found.map(|found| found.map(|lookup| lookup.map(plan))).collect();
        let mut due = Vec::new();
        for planned in plans.iter().filter(|_| mode == Mode::Apply) {
            if let Ok(Lookup::Found((Some(_), id))) = planned {
                due.push(id.clone());
            }
        }
        let mut failures = HashMap::new();
        for ids in due.chunks(RESOURCES_PER_CALL) {
            // One instance can fail the whole call, and AWS does not say which.
            let is_refusal = |error: &Error| {
                matches!(
                    error.kind(),
                    ErrorKind::Unready | ErrorKind::Denied | ErrorKind::Exhausted
                )
            };
            for (ids, outcome) in
                bisect(ids.to_vec(), |ids| self.write(ids, tags, edit), is_refusal).await
            {
                failures.extend(ids.into_iter().map(|id| (id, outcome.clone())));
            }
        }
        let answer = |planned: Result<Lookup<(Option<Change>, String)>>| {
            let planned = planned?;
            if let Lookup::Found((_, id)) = &planned
                && let Some(result) = failures.get(id)
                && result.clone().tolerate("InvalidInstanceID.NotFound")?.is_none()
            {
                return Ok(Lookup::Gone);
            }
            Ok(planned.map(|(change, _)| change.into_iter().collect()))
        };
        plans.into_iter().map(answer).collect()
    }

    async fn write(&self, ids: Vec<String>, tags: &Tags, edit: Edit) -> Result<()> {
        let mut pending = Vec::new();
        for (id, (key, value)) in ids.iter().flat_map(|id| tags.iter().map(move |tag| (id, tag))) {
            let new = (edit == Edit::Add).then(|| value.clone());
            pending.push((self.tags.begin((id.clone(), key.clone()), new.clone()), new));
        }
        let ec2 = &self.account.apis.ec2;
        let ids = || Some(ids.clone());
        let tags = || Some(ec2_tags(tags));
        if edit == Edit::Add {
            ec2.call("CreateTags", |c| {
                c.create_tags().set_resources(ids()).set_tags(tags()).send()
            })
            .await?;
        } else {
            ec2.call("DeleteTags", |c| {
                c.delete_tags().set_resources(ids()).set_tags(tags()).send()
            })
            .await?;
        }
        pending.into_iter().for_each(|(write, new)| write.stored(new));
        Ok(())
    }
}

#[async_trait]
impl InstanceTags for Ec2Instances {
    async fn read(&self, nodes: &[Arc<Node>]) -> Vec<Result<Lookup<Tags>>> {
        let found = self.taggable(nodes).await.into_iter();
        found.map(|found| found.map(|lookup| lookup.map(|machine| machine.tags))).collect()
    }

    async fn add(
        &self,
        nodes: &[Arc<Node>],
        tags: &Tags,
        mode: Mode,
    ) -> Vec<Result<Lookup<Vec<Change>>>> {
        self.edit(nodes, tags, Edit::Add, mode).await
    }

    async fn remove(
        &self,
        nodes: &[Arc<Node>],
        tags: &Tags,
        mode: Mode,
    ) -> Vec<Result<Lookup<Vec<Change>>>> {
        self.edit(nodes, tags, Edit::Remove, mode).await
    }
}
