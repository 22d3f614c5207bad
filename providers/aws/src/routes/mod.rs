//! Routes each Node's pod CIDRs to its instance, in every route table of the cluster.

mod plan;
mod tables;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use aws_sdk_ec2::types::AttributeBooleanValue;
use cloud_api::{Action, Change, Error, IpNet, Mode, Result, RouteReport, RouteRequest, Routes};
use cloud_kit::Observed;
use futures::future::join_all;
use tokio::time::Instant;
use tracing::Instrument;

use self::plan::{NodePlan, RouteChange};
use self::tables::Target;
pub(crate) use self::tables::{Table, tables};
use crate::account::Account;
use crate::api::{Tolerate, may_have_worked};
use crate::instances::{Locator, Machine, find};

pub(crate) struct PodRoutes(pub Arc<Account>);

#[async_trait]
impl Routes for PodRoutes {
    async fn sync(&self, request: &RouteRequest) -> Result<RouteReport> {
        let tables = self.cluster_tables().await?;
        let mut report = RouteReport::default();
        let mut due = Vec::new();
        for node in request.nodes.iter().filter(|node| !node.pod_cidrs.is_empty()) {
            match Locator::of(node, &self.0.site.region) {
                Ok(Locator::Id(id)) if plan::is_routed(node, &id, &tables) => {
                    report.nodes.insert(node.name.clone(), Ok(()));
                }
                _ => due.push(node.clone()),
            }
        }
        let names = due.iter().map(|node| node.name.as_str());
        let found = find(&self.0, &due).await;
        let plans: Vec<_> =
            due.iter().zip(&found).map(|(n, m)| plan::for_node(request, n, m, &tables)).collect();
        let machines: BTreeMap<_, _> = names.zip(found).collect();

        // Stale routes are removed first, since a table's route quota is small.
        let stale = plan::stale(request, &machines, &tables);
        let removals: Vec<_> = stale.iter().map(|step| self.apply(step, request.mode)).collect();
        for result in join_all(removals).await {
            match result {
                Ok(change) => report.changes.push((None, change)),
                Err(error) => report.errors.push(error),
            }
        }
        let span = |node: &str| tracing::error_span!("route", node);
        let work = plans.iter().zip(&due);
        let work: Vec<_> = work
            .map(|(plan, node)| self.route(plan, request.mode).instrument(span(&node.name)))
            .collect();
        for (node, (changes, result)) in due.iter().zip(join_all(work).await) {
            report.changes.extend(changes.into_iter().map(|c| (Some(node.name.clone()), c)));
            report.nodes.insert(node.name.clone(), result);
        }
        Ok(report)
    }
}

impl PodRoutes {
    /// The table and destination of each route that no Node needs.
    pub async fn stale(&self, request: &RouteRequest) -> Result<Vec<(String, IpNet)>> {
        let steps = plan::stale(request, &BTreeMap::new(), &self.cluster_tables().await?);
        Ok(steps.into_iter().map(|step| (step.table, step.destination)).collect())
    }

    pub async fn cluster_tables(&self) -> Result<Vec<Table>> {
        let Account { apis, site, routes, .. } = &*self.0;
        // Syncs do not overlap, so this is after the last write, even on a coarse clock.
        let began = Instant::now() + Duration::from_nanos(1);
        let (mut found, why) = match &site.config.route_table {
            Some(id) => (
                tables(apis, "route-table-id", id).await?,
                format!("RouteTableID: there is no route table {id}"),
            ),
            None => {
                let mut all = tables(apis, "vpc-id", &site.vpc).await?;
                all.retain(|table| site.cluster.marks(&table.tags));
                let vpc = &site.vpc;
                let key = site.cluster.key();
                (
                    all,
                    format!(
                        "no route table in {vpc} has the tag {key}; tag one or set RouteTableID"
                    ),
                )
            }
        };
        for key in routes.keys(began) {
            let Some(table) = found.iter_mut().find(|table| table.id == key.0) else { continue };
            let listed = table.routes.remove(&key.1);
            let instance = match &listed {
                Some(Target::Instance(id)) => Some(id.clone()),
                _ => None,
            };
            let target = match routes.view(&key, instance, began) {
                Observed::Settled(id) => Some(Target::Instance(id)),
                Observed::Absent => None,
                unsure => unsure.versions().next().cloned().map(Target::Maybe).or(listed),
            };
            table.routes.extend(target.map(|target| (key.1, target)));
        }
        if found.is_empty() { Err(Error::unready(why)) } else { Ok(found) }
    }

    async fn route(&self, plan: &NodePlan, mode: Mode) -> (Vec<Change>, Result<()>) {
        let mut changes = Vec::new();
        if let Some(instance) = &plan.forward {
            match self.forward(instance, mode).await {
                Ok(change) => changes.push(change),
                Err(error) => return (changes, Err(error)),
            }
        }
        let mut failure = plan.obstacle.clone();
        for step in &plan.steps {
            match self.apply(step, mode).await {
                Ok(change) => changes.push(change),
                Err(error) => failure = Some(error),
            }
        }
        (changes, failure.map_or(Ok(()), Err))
    }

    async fn forward(&self, machine: &Machine, mode: Mode) -> Result<Change> {
        let ec2 = &self.0.apis.ec2;
        let off = || AttributeBooleanValue::builder().value(false).build();
        match &machine.primary_of_several {
            _ if mode != Mode::Apply => {}
            Some(nic) => {
                let call = ec2.call("ModifyNetworkInterfaceAttribute", |c| {
                    c.modify_network_interface_attribute()
                        .network_interface_id(nic)
                        .source_dest_check(off())
                        .send()
                });
                call.await?;
            }
            None => {
                let call = ec2.call("ModifyInstanceAttribute", |c| {
                    c.modify_instance_attribute()
                        .instance_id(&machine.id)
                        .source_dest_check(off())
                        .send()
                });
                call.await?;
            }
        }
        Ok(Change::new(Action::Update, "instance", &machine.id).field(
            "SourceDestCheck",
            true,
            false,
        ))
    }

    /// Replaces a route by deleting and creating it: existing roles do not grant `ReplaceRoute`.
    async fn apply(&self, step: &RouteChange, mode: Mode) -> Result<Change> {
        let ec2 = &self.0.apis.ec2;
        let key = (step.table.clone(), step.destination);
        let is_v4 = matches!(step.destination, IpNet::V4(_));
        let cidr = |v4: bool| (v4 == is_v4).then(|| step.destination.to_string());
        let is_repeat = step.new.is_some() && step.old == step.new.clone().map(Target::Maybe);
        if mode == Mode::Apply && step.old.is_some() && !is_repeat {
            let pending = self.0.routes.begin(key.clone(), None);
            let call = ec2.call("DeleteRoute", |c| {
                let request = c.delete_route().route_table_id(&step.table);
                let request = request.set_destination_cidr_block(cidr(true));
                request.set_destination_ipv6_cidr_block(cidr(false)).send()
            });
            call.await.tolerate("InvalidRoute.NotFound")?;
            pending.stored(None);
        }
        if let (Mode::Apply, Some(instance)) = (mode, &step.new) {
            let pending = self.0.routes.begin(key, step.new.clone());
            let call = ec2.call("CreateRoute", |c| {
                c.create_route()
                    .route_table_id(&step.table)
                    .set_instance_id(step.interface.is_none().then(|| instance.clone()))
                    .set_network_interface_id(step.interface.clone())
                    .set_destination_cidr_block(cidr(true))
                    .set_destination_ipv6_cidr_block(cidr(false))
                    .send()
            });
            let is_ours = |error: &Error| is_repeat || may_have_worked(error);
            match call.await {
                Ok(_) => {}
                Err(error) if error.code() == Some("RouteAlreadyExists") && is_ours(&error) => {}
                Err(error) if may_have_worked(&error) => return Err(error),
                Err(error) => {
                    pending.refused();
                    return Err(error);
                }
            }
            pending.stored(step.new.clone());
        }
        Ok(step.change())
    }
}
