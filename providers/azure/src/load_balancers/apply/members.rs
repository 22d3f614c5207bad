//! Fills and empties backend pools, on the pool itself or on each machine.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use cloud_api::{Change, Cluster, Error, Mode, Node, Result, Uid};
use futures::{StreamExt, stream};
use serde_json::Value;

use super::Round;
use crate::Cloud;
use crate::arm::{Fetched, Json, is_about_content, resource_id, scale_set_of, segment};
use crate::load_balancers::observe::Snapshot;
use crate::load_balancers::plan::members::{self, Pool};
use crate::load_balancers::plan::security_group::admit_nodes;
use crate::load_balancers::plan::{Goal, Side, Task};
use crate::machines::{self, SCALE_SETS};

/// The resources on which the Nodes' memberships are written.
#[derive(Default)]
pub(super) struct Fleet {
    /// By lower-cased ID, each Node's interface or scale set instance, and whether it is a backend.
    holders: BTreeMap<String, (String, bool)>,
    /// The scale sets that have a backend.
    read: Fetched,
    /// Why some Node's machine is not known.
    error: Option<Error>,
}

/// The pools that each resource joins (`true`) or leaves, by its ID.
type Moves<'a> = BTreeMap<String, Vec<(&'a Pool, bool)>>;

pub(super) async fn observe(cloud: &Cloud, cluster: &Cluster) -> Fleet {
    let mut fleet = Fleet::default();
    let backends = members::backends(&cloud.config, cluster);
    let Some(backends) = backends.filter(|_| !cloud.config.pools_hold_addresses) else {
        return fleet;
    };
    let backends: BTreeSet<_> = backends.iter().map(|node| &node.name).collect();
    let (mut to_read, mut plain) = (Vec::new(), Vec::new());
    for (node, id) in cluster.nodes.iter().zip(machines::locate(cloud, &cluster.nodes).await) {
        let backend = backends.contains(&node.name);
        match id.map(|id| id.map(|id| (id.scale_set(), id))) {
            Ok(Some((Some(set), id))) => {
                fleet.holders.insert(id.as_str().to_lowercase(), (id.as_str().to_owned(), backend));
                to_read.extend(backend.then_some(set));
            }
            Ok(Some(_)) => plain.push(node.clone()),
            Ok(None) => {}
            Err(error) => fleet.note(error),
        }
    }
    let interface = |machine: Value| machines::interface_id(&machine).map(str::to_owned);
    for (node, answer) in plain.iter().zip(cloud.machines_as(&plain, interface).await) {
        match machines::and_then(&answer, |machine| Ok(machine.resource.clone())) {
            Ok(cloud_api::Lookup::Found(Some(id))) => {
                fleet.holders.insert(id.to_lowercase(), (id, backends.contains(&node.name)));
            }
            Ok(_) => {}
            Err(error) => fleet.note(error),
        }
    }
    fleet.read = cloud.arm.get_many(to_read).await;
    fleet
}

impl Fleet {
    /// A Node that can never be a member, such as one in another region, fails no Service.
    fn note(&mut self, error: Error) {
        if error.kind() != cloud_api::ErrorKind::Invalid {
            self.error = Some(error);
        }
    }
}

impl<'a> Round<'a> {
    fn work(&self) -> Work<'a> {
        Work { cloud: self.cloud, mode: self.mode, changes: Vec::new(), left_out: false }
    }

    /// Settles the members of each load balancer that a due Service is on.
    pub(super) async fn follow_nodes(&mut self, snapshot: &mut Snapshot, fleet: &Fleet) {
        let config = &self.cloud.config;
        let Some(backends) = members::backends(config, &self.cluster) else { return };
        let is_on = |task: &Task, side| match &task.goal {
            Goal::Serve(spec) => spec.side == side,
            Goal::Follow => self.former.get(&task.prefix).is_some_and(|f| f.sides.contains(&side)),
            Goal::Leave => false,
        };
        let (mut sides, mut uids) = (Vec::new(), Vec::new());
        for (&side, balancer) in &snapshot.balancers {
            let due = self.uids(|task| is_on(task, side));
            if !due.is_empty()
                && !Side::is_preconfigured(side, config)
                && !balancer.is("sku/name", "Basic")
            {
                sides.push((side, Pool::all(config, balancer)));
                uids.extend(due);
            }
        }
        let admitted = self.admit_nodes(snapshot, &uids).await;
        let mut pools = Vec::new();
        for (side, own) in sides {
            let keep = members::admits_no_backend(self.facts(snapshot), side, &backends);
            pools.extend(own.into_iter().map(|pool| Pool { keep, ..pool }));
        }
        let mut work = self.work();
        let outcome = match admitted {
            // A rule that cannot grow is its own Service's trouble, and keeps no Node from the rest.
            Err(error) if !is_about_content(&error) => Err(error),
            _ if config.pools_hold_addresses => work.hold_addresses(&pools, &backends).await,
            _ => work.hold_machines(&pools, fleet).await,
        };
        self.credit(&uids, work.changes);
        let Err(error) = outcome else { return };
        for uid in &uids {
            let Some(entry) = self.entries.get_mut(uid) else { continue };
            entry.error.get_or_insert(error.clone());
            entry.lacks_members = true;
        }
    }

    /// A Node that joined before the rules for node ports name it would be neither admitted nor
    /// guarded.
    async fn admit_nodes(&mut self, snapshot: &mut Snapshot, uids: &[Uid]) -> Result<()> {
        let needed = !uids.is_empty() && self.former.values().any(|f| !f.node_ports.is_empty());
        let Some(group) = snapshot.security_group.as_ref().filter(|_| needed) else {
            return Ok(());
        };
        let facts = self.facts(snapshot);
        let plan = |now: Option<&Value>| Ok(now.and_then(|now| admit_nodes(facts, now)));
        let (after, changes) =
            self.cloud.arm.update(self.mode, group.id(), Some(group.clone()), &plan).await?;
        snapshot.security_group = after;
        self.credit(uids, changes);
        Ok(())
    }

    /// Azure deletes no load balancer whose pools a machine or a scale set names.
    pub(super) async fn empty_pools(&mut self, balancer: &Value, uids: &[Uid]) -> Result<()> {
        let mut work = self.work();
        let outcome =
            work.detach(&Pool::all(&self.cloud.config, balancer), &self.cluster.nodes).await;
        self.credit(uids, work.changes);
        outcome
    }

    /// The pools are shared, so their changes are told once.
    fn credit(&mut self, uids: &[Uid], changes: Vec<Change>) {
        if let Some(entry) = uids.first().and_then(|uid| self.entries.get_mut(uid)) {
            entry.job.changes.extend(changes);
        }
    }
}

struct Work<'a> {
    cloud: &'a Cloud,
    mode: Mode,
    changes: Vec<Change>,
    /// Whether a failed machine could not join.
    left_out: bool,
}

impl Work<'_> {
    async fn hold_addresses(&mut self, pools: &[Pool], nodes: &[Arc<Node>]) -> Result<()> {
        // A pool holds machines or addresses, so a change of the type empties it first.
        if pools.iter().any(|pool| !pool.holders().is_empty()) {
            self.detach(pools, nodes).await?;
        }
        self.set_addresses(pools, nodes).await
    }

    async fn set_addresses(&mut self, pools: &[Pool], nodes: &[Arc<Node>]) -> Result<()> {
        let (arm, config) = (&self.cloud.arm, &self.cloud.config);
        for pool in pools {
            let keep = pool.keep && !nodes.is_empty();
            let plan = |now: Option<&Value>| {
                Ok(now.and_then(|now| members::by_address(config, pool.family, now, nodes, keep)))
            };
            self.changes.extend(
                arm.update(self.mode, &pool.id, Some(pool.resource.clone()), &plan).await?.1,
            );
        }
        Ok(())
    }

    async fn hold_machines(&mut self, pools: &[Pool], fleet: &Fleet) -> Result<()> {
        if pools.is_empty() {
            return Ok(());
        }
        self.set_addresses(pools, &[]).await?;
        let (mut sets, mut joins, mut leaves) = (Moves::new(), Moves::new(), Moves::new());
        for pool in pools {
            let present = pool.holders();
            for (key, (id, _)) in fleet.holders.iter().filter(|(_, (_, backend))| *backend) {
                if !present.contains_key(key) {
                    joins.entry(id.clone()).or_default().push((pool, true));
                }
                if let Some(set) = scale_set_of(id) {
                    let moves = sets.entry(set).or_default();
                    if !moves.iter().any(|(other, _)| other.id == pool.id) {
                        moves.push((pool, true));
                    }
                }
            }
            for (key, id) in present {
                // A machine that is no Node may be booting, and need the pool to get out.
                let unwanted = match fleet.holders.get(&key) {
                    Some((_, backend)) => !backend,
                    None => fleet.error.is_none() && !pool.outbound && scale_set_of(&id).is_none(),
                };
                if unwanted && !pool.keep {
                    leaves.entry(id).or_default().push((pool, false));
                }
            }
        }
        let inherited = self.write(&sets, &fleet.read).await;
        let joined = self.read_and_write(&joins).await;
        if joined.is_err() || fleet.error.is_some() || self.left_out {
            // The old members are all that a pool has until a backend is in it.
            let is_backend = |key| fleet.holders.get(&key).is_some_and(|(_, backend)| *backend);
            let bare = pools.iter().filter(|pool| !pool.holders().into_keys().any(is_backend));
            let bare: BTreeSet<_> = bare.map(|pool| &pool.id).collect();
            leaves
                .values_mut()
                .for_each(|moves| moves.retain(|(pool, _)| !bare.contains(&pool.id)));
            leaves.retain(|_, moves| !moves.is_empty());
        }
        let left = self.dismiss(leaves, fleet).await;
        inherited.and(joined).and(left).and(fleet.error.clone().map_or(Ok(()), Err))
    }

    /// Takes machines out, but for those of a flexible scale set that are not Nodes yet.
    async fn dismiss(&mut self, mut leaves: Moves<'_>, fleet: &Fleet) -> Result<()> {
        let read = self.cloud.arm.get_many(leaves.keys().cloned().collect::<Vec<_>>()).await;
        let machine_of = |id: &String| {
            let interface = read
                .get(id)
                .ok()
                .flatten()
                .filter(|_| !fleet.holders.contains_key(&id.to_lowercase()));
            Some(interface?.filled("properties/virtualMachine/id")?.to_owned())
        };
        let machines =
            self.cloud.arm.get_many(leaves.keys().filter_map(machine_of).collect::<Vec<_>>()).await;
        for id in leaves.keys().cloned().collect::<Vec<_>>() {
            let machine = machine_of(&id).map(|id| machines.get(&id)).transpose()?.flatten();
            if machine.is_some_and(|machine| {
                machine.filled("properties/virtualMachineScaleSet/id").is_some()
            }) {
                leaves.remove(&id);
            }
        }
        self.write(&leaves, &read).await
    }

    async fn detach(&mut self, pools: &[Pool], nodes: &[Arc<Node>]) -> Result<()> {
        let config = &self.cloud.config;
        let all: Vec<_> = pools.iter().map(|pool| (pool, false)).collect();
        let holders: Moves =
            pools.iter().flat_map(Pool::holders).map(|(_, id)| (id, all.clone())).collect();
        // A scale set with no instance in the pool may still name it in its model.
        let ids =
            nodes.iter().filter_map(|node| node.provider_id.as_deref()?.strip_prefix("azure://"));
        let ids =
            ids.chain(holders.keys().map(String::as_str)).filter(|id| scale_set_of(id).is_some());
        let mut groups: BTreeSet<_> =
            ids.map(|id| segment(id, "resourceGroups").to_lowercase()).collect();
        groups.insert(config.group.clone());
        let mut sets = Moves::new();
        for group in groups.iter().filter(|group| crate::arm::is_name(group)) {
            let path = resource_id(&config.subscription, group, SCALE_SETS, "");
            let listed = self.cloud.arm.list(path.trim_end_matches('/')).await?;
            let names_a_pool = |set: &&Value| members::by_machine(config, set, &all).is_some();
            sets.extend(
                listed.iter().filter(names_a_pool).map(|set| (set.id().to_owned(), all.clone())),
            );
        }
        self.read_and_write(&sets).await?;
        self.read_and_write(&holders).await
    }

    async fn read_and_write(&mut self, moves: &Moves<'_>) -> Result<()> {
        let read = self.cloud.arm.get_many(moves.keys().cloned().collect::<Vec<_>>()).await;
        self.write(moves, &read).await
    }

    /// One machine that fails stops no other.
    async fn write(&mut self, moves: &Moves<'_>, read: &Fetched) -> Result<()> {
        let (cloud, mode) = (self.cloud, self.mode);
        let mut writes = Vec::new();
        for (id, moves) in moves {
            writes.push(async move {
                let plan = |now: Option<&Value>| {
                    Ok(now.and_then(|now| members::by_machine(&cloud.config, now, moves)))
                };
                let observed = read.get(id)?;
                let broken = observed.is_some_and(|resource| resource.in_state("Failed"));
                match cloud.arm.update(mode, id, observed.cloned(), &plan).await {
                    // A write often mends a failed machine. One that it does not mend stays out,
                    // and must not keep every Service from being ready.
                    Err(error) if broken && moves.iter().all(|(_, joins)| *joins) => {
                        tracing::warn!("a failed machine stays out of the backend pool: {error}");
                        Ok(None)
                    }
                    outcome => outcome.map(|(_, changes)| Some(changes)),
                }
            });
        }
        let outcomes: Vec<_> =
            stream::iter(writes).buffered(cloud.config.batch_size).collect().await;
        let mut result = Ok(());
        for outcome in outcomes {
            self.left_out |= outcome == Ok(None);
            result =
                result.and(outcome.map(|done| self.changes.extend(done.into_iter().flatten())));
        }
        result
    }
}
