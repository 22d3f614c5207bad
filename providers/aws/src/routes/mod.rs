//! Routes that carry each Node's pod ranges to its instance, in every table of the cluster.

mod plan;
mod tables;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use aws_sdk_ec2::types::AttributeBooleanValue;
use cloud_api::{Action, Change, Error, IpNet, Mode, Result, RouteReport, RouteRequest, Routes};
use futures::future::join_all;

use self::plan::{NodePlan, Step};
pub(crate) use self::tables::{Table, tables};
use crate::account::Account;
use crate::api::Tolerate;
use crate::instances::{Locator, find};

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

        // Stale routes go first: a table has room for few.
        let stale = plan::stale(request, &machines, &tables);
        let removals: Vec<_> = stale.iter().map(|step| self.apply(step, request.mode)).collect();
        for result in join_all(removals).await {
            match result {
                Ok(change) => report.changes.push((None, change)),
                Err(error) => report.errors.push(error),
            }
        }
        let work: Vec<_> = plans.iter().map(|plan| self.route(plan, request.mode)).collect();
        for (node, (changes, result)) in due.iter().zip(join_all(work).await) {
            report.changes.extend(changes.into_iter().map(|c| (Some(node.name.clone()), c)));
            report.nodes.insert(node.name.clone(), result);
        }
        Ok(report)
    }
}

impl PodRoutes {
    /// The table and destination of each route that no Node has a use for.
    pub async fn stale(&self, request: &RouteRequest) -> Result<Vec<(String, IpNet)>> {
        let steps = plan::stale(request, &BTreeMap::new(), &self.cluster_tables().await?);
        Ok(steps.into_iter().map(|step| (step.table, step.destination)).collect())
    }

    pub async fn cluster_tables(&self) -> Result<Vec<Table>> {
        let Account { apis, site } = &*self.0;
        let (found, why) = match &site.config.route_table {
            Some(id) => (
                tables(apis, "route-table-id", id).await?,
                format!("RouteTableID: there is no route table {id}"),
            ),
            None => {
                let mut all = tables(apis, "vpc-id", &site.vpc).await?;
                all.retain(|table| site.cluster.marks(&table.tags));
                let (vpc, key) = (&site.vpc, site.cluster.key());
                (
                    all,
                    format!(
                        "no route table in {vpc} has the tag {key}; tag one or set RouteTableID"
                    ),
                )
            }
        };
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

    async fn forward(&self, instance: &str, mode: Mode) -> Result<Change> {
        if mode == Mode::Apply {
            let call = self.0.apis.ec2.call("ModifyInstanceAttribute", |c| {
                let off = AttributeBooleanValue::builder().value(false).build();
                c.modify_instance_attribute().instance_id(instance).source_dest_check(off).send()
            });
            call.await?;
        }
        Ok(Change::new(Action::Update, "instance", instance).field("SourceDestCheck", true, false))
    }

    /// Replaces a route by deleting and creating it: existing roles do not grant `ReplaceRoute`.
    async fn apply(&self, step: &Step, mode: Mode) -> Result<Change> {
        let ec2 = &self.0.apis.ec2;
        let is_v4 = matches!(step.destination, IpNet::V4(_));
        let cidr = |v4: bool| (v4 == is_v4).then(|| step.destination.to_string());
        if mode == Mode::Apply && step.old.is_some() {
            let call = ec2.call("DeleteRoute", |c| {
                let request = c.delete_route().route_table_id(&step.table);
                let request = request.set_destination_cidr_block(cidr(true));
                request.set_destination_ipv6_cidr_block(cidr(false)).send()
            });
            call.await.tolerate("InvalidRoute.NotFound")?;
        }
        if let (Mode::Apply, Some(instance)) = (mode, &step.new) {
            let call = ec2.call("CreateRoute", |c| {
                c.create_route()
                    .route_table_id(&step.table)
                    .instance_id(instance)
                    .set_destination_cidr_block(cidr(true))
                    .set_destination_ipv6_cidr_block(cidr(false))
                    .send()
            });
            call.await?;
        }
        Ok(step.change())
    }
}
