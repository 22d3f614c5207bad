//! Reads and writes the tags of instances.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use cloud_api::{Action, Change, ErrorKind, InstanceTags, Lookup, Mode, Node, Result, Tags};
use futures::future::join_all;

use super::{Ec2Instances, Machine, find};
use crate::api::{Tolerate, ec2_tags};

const RESOURCES_PER_CALL: usize = 1000;

#[derive(Clone, Copy, PartialEq)]
enum Edit {
    Add,
    Remove,
}

/// The change to one instance, unless it is as wanted.
fn plan(machine: &Machine, tags: &Tags, edit: Edit) -> Option<Change> {
    let mut change = Change::new(Action::Update, "instance tags", &machine.id);
    let mut needed = false;
    for (key, value) in tags {
        let old = machine.tags.get(key);
        if (old == Some(value)) == (edit == Edit::Remove) {
            needed = true;
            let new = if edit == Edit::Add { value.as_str() } else { "" };
            change = change.field(key, old.map_or("", String::as_str), new);
        }
    }
    needed.then_some(change)
}

impl Ec2Instances {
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
        let plan = |machine: Machine| (plan(&machine, tags, edit), machine.id);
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
            match self.write(ids, tags, edit).await {
                Ok(_) => {}
                // One instance can spoil the call, and AWS does not say which.
                Err(error) if ids.len() > 1 && error.kind() != ErrorKind::Busy => {
                    let singly: Vec<_> =
                        ids.chunks(1).map(|id| self.write(id, tags, edit)).collect();
                    failures.extend(ids.iter().zip(join_all(singly).await));
                }
                Err(error) => failures.extend(ids.iter().map(|id| (id, Err(error.clone())))),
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

    async fn write(&self, ids: &[String], tags: &Tags, edit: Edit) -> Result<()> {
        let ec2 = &self.account.apis.ec2;
        let (ids, tags) = (|| Some(ids.to_vec()), || Some(ec2_tags(tags)));
        if edit == Edit::Add {
            let add = |c: &aws_sdk_ec2::Client| {
                c.create_tags().set_resources(ids()).set_tags(tags()).send()
            };
            ec2.call("CreateTags", add).await.map(drop)
        } else {
            let remove = |c: &aws_sdk_ec2::Client| {
                c.delete_tags().set_resources(ids()).set_tags(tags()).send()
            };
            ec2.call("DeleteTags", remove).await.map(drop)
        }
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
