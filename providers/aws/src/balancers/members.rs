//! The instances that belong behind a load balancer.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Action, Annotations, Change, Cluster, Impact, Node, Result, Service, Warning};
use tokio::time::{Instant, sleep};

use super::annotations::{NODE_LABELS, pairs};
use crate::account::Account;
use crate::api::READ_LAG;
use crate::instances::{Locator, Machine, by_id};

/// How long what was read of an instance is trusted.
const TRUST: Duration = Duration::from_secs(30);

pub(super) type Ids = BTreeSet<String>;

/// The instances of a Service's Nodes.
#[derive(Debug, Default)]
pub(super) struct Backends {
    /// Those with the cluster's tag.
    pub machines: Vec<Arc<Machine>>,
    /// Those that EC2 does not list. They are neither added nor removed while they have a Node.
    pub unlisted: Ids,
    pub warnings: Vec<Warning>,
}

/// Who joins and who leaves one list of members.
#[derive(Default)]
pub(super) struct Moves {
    pub join: Ids,
    pub leave: Ids,
    /// Whether an instance cannot join until it runs.
    pub waiting: bool,
}

impl Backends {
    /// A target group takes an instance only while it runs, though it keeps a stopped one.
    pub fn moves(&self, current: &Ids, running_only: bool) -> Moves {
        let absent = self.machines.iter().filter(|m| !current.contains(&m.id));
        let (able, unable): (Vec<_>, Vec<_>) =
            absent.partition(|m| !running_only || m.state == "running");
        let known: BTreeSet<_> =
            self.machines.iter().map(|m| &m.id).chain(&self.unlisted).collect();
        Moves {
            join: able.iter().map(|m| m.id.clone()).collect(),
            waiting: !unable.is_empty(),
            leave: current.iter().filter(|id| !known.contains(id)).cloned().collect(),
        }
    }
}

/// Describes the joining (`Create`) or leaving (`Delete`) of instances.
pub(super) fn change(action: Action, of: &str, ids: &Ids) -> Change {
    let ids = super::steps::listed(ids);
    let change = Change::new(action, "members of", of);
    match action {
        Action::Create => change.field("Instances", "", ids),
        _ => change.field("Instances", ids, "").impact(Impact::InterruptsTraffic),
    }
}

type Entry = (Instant, Option<Arc<Machine>>);

/// What EC2 last said of each instance, shared by all Services.
#[derive(Default)]
pub(super) struct Directory(tokio::sync::Mutex<HashMap<String, Entry>>);

impl Directory {
    /// `None` if the cluster has no Node at all, and members must stay as they are.
    pub async fn backends(
        &self,
        account: &Account,
        cluster: &Cluster,
        service: &Service,
    ) -> Result<Option<Backends>> {
        let Some(nodes) = cluster.backends() else { return Ok(None) };
        let site = &account.site;
        let instance = |node: &Arc<Node>| match Locator::of(node, &site.region) {
            Ok(Locator::Id(id)) if node.provider_id.is_some() => Some((node.clone(), id)),
            _ => None,
        };
        let nodes: Vec<_> = nodes.iter().filter_map(instance).collect();
        let mut known = self.0.lock().await;
        refresh(account, &mut known, nodes.iter().map(|(_, id)| id)).await?;

        let labels = pairs(Annotations::new(&service.annotations), &NODE_LABELS);
        let selected = |node: &Node| {
            let has = |key, value: &String| {
                node.labels.get(key).is_some_and(|actual| value.is_empty() || actual == value)
            };
            labels.iter().all(|(key, value)| has(key, value))
        };
        let (mut backends, mut untagged) = (Backends::default(), Vec::new());
        for (node, id) in nodes.into_iter().filter(|(node, _)| selected(node)) {
            match known.get(&id).and_then(|(_, machine)| machine.clone()) {
                Some(machine) if site.cluster.marks(&machine.tags) => {
                    backends.machines.push(machine)
                }
                Some(_) => untagged.push(node),
                None => drop(backends.unlisted.insert(id)),
            }
        }
        if let Some(first) = untagged.first() {
            let (count, name, key) = (untagged.len(), &first.name, site.cluster.key());
            let why = format!(
                "{count} Nodes, such as {name}, get no traffic: their instances lack the tag {key}"
            );
            backends.warnings.push(Warning::new("UntaggedInstances", why));
        }
        Ok(Some(backends))
    }

    /// Those of the instances that a target group would take.
    pub async fn running(&self, account: &Account, mut ids: Ids) -> Result<Ids> {
        let mut known = self.0.lock().await;
        refresh(account, &mut known, ids.iter()).await?;
        ids.retain(|id| matches!(known.get(id), Some((_, Some(m))) if m.state == "running"));
        Ok(ids)
    }

    /// Has everything read again, after AWS refused an instance.
    pub async fn distrust(&self) {
        self.0.lock().await.retain(|_, (_, machine)| machine.is_none());
    }
}

async fn refresh(
    account: &Account,
    known: &mut HashMap<String, Entry>,
    ids: impl Iterator<Item = &String>,
) -> Result<()> {
    let due = |id: &&String| match known.get(*id) {
        Some((read, Some(machine))) if machine.state == "running" => read.elapsed() > TRUST,
        Some((read, _)) => read.elapsed() > READ_LAG,
        None => true,
    };
    let due: Vec<_> = ids.filter(due).cloned().collect();
    if due.is_empty() {
        return Ok(());
    }
    let mut found = by_id(&account.apis, due.clone()).await?;
    let is_new = |id: &&String| !found.contains_key(*id) && !known.contains_key(*id);
    let new: Vec<_> = due.iter().filter(is_new).cloned().collect();
    if !new.is_empty() {
        // Nothing would bring us back for an instance that was merely too young to be listed.
        sleep(READ_LAG).await;
        found.extend(by_id(&account.apis, new).await?);
    }
    known.retain(|_, (read, _)| read.elapsed() < 120 * TRUST);
    for id in due {
        let machine = found.remove(&id).map(Arc::new);
        known.insert(id, (Instant::now(), machine));
    }
    Ok(())
}
