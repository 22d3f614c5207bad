//! Routes to the Nodes' pod CIDRs, batched into one write of the route table.

mod plan;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use async_trait::async_trait;
use cloud_api::{
    Change, Error, ErrorKind, IpFamily, IpNet, Lookup, Mode, Node, Result, RouteReport,
    RouteRequest, Routes,
};
use cloud_kit::{MergedWrite, Writer};
use futures::future::join_all;
use parking_lot::Mutex;

pub(crate) use self::plan::stale;
use self::plan::{Table, Wanted};
use crate::Cloud;
use crate::arm::{Condition, MAX_REPLANS, is_content_error, is_stale};
use crate::machines::{self, Machine, is_opted_out};
use crate::resource::network::Nic;
use crate::resource::{Id, Resource};

#[async_trait]
impl Routes for Cloud {
    async fn sync(&self, request: &RouteRequest) -> Result<RouteReport> {
        let unnamed = || Error::unready("set routeTableName in the cloud config");
        let id = self.config.route_table_id.as_ref().ok_or_else(unnamed)?;
        let mut report = RouteReport::default();
        let wanted = self.wanted_routes(request, &mut report).await;
        let table = self.route_table(id).await?;
        let progress =
            Mutex::new(Progress { table, outdated: false, changes: Vec::new(), full: None });
        let write = TableWrite { cloud: self, id, request, progress };

        // `None` stands for the rest of the work: tags, and deleting stale routes.
        let parts: Vec<_> = [None].into_iter().chain(wanted.iter().map(Some)).collect();
        let writer = Writer::default();
        let submissions: Vec<_> =
            parts.iter().map(|part| writer.submit(id, *part, &write)).collect();
        let answers = join_all(submissions).await;

        let Progress { table, changes, .. } = write.progress.into_inner();
        for (part, answer) in parts.into_iter().zip(answers) {
            match (part, answer) {
                (None, Err(error)) => report.errors.push(error),
                (Some(route), Err(error)) if !plan::is_routed(table.as_ref(), route) => {
                    report.nodes.insert(route.node.clone(), Err(error));
                }
                _ => {}
            }
        }
        for change in changes {
            let node =
                Some(plan::node_of(&change.name)).filter(|it| report.nodes.contains_key(*it));
            report.changes.push((node.map(str::to_owned), change));
        }
        Ok(report)
    }
}

struct TableWrite<'a> {
    cloud: &'a Cloud,
    id: &'a Id,
    request: &'a RouteRequest,
    progress: Mutex<Progress>,
}

struct Progress {
    table: Option<Table>,
    /// Whether a write was sent since the table was read.
    outdated: bool,
    changes: Vec<Change>,
    /// The quota error of a single route. All later routes would get it too.
    full: Option<Error>,
}

impl<'a> MergedWrite<Option<&'a Wanted>, ()> for TableWrite<'_> {
    async fn write(&self, _: &str, parts: &[Option<&'a Wanted>]) -> Result<Vec<Result<()>>> {
        let routes: Vec<_> = parts.iter().flatten().copied().collect();
        let full = self.progress.lock().full.clone();
        if let Some(error) = full {
            return Ok(vec![Err(error); parts.len()]);
        }
        for _ in 0..MAX_REPLANS {
            match self.write_once(&routes).await {
                Err(error) if is_stale(&error) => {}
                Err(error) if error.kind() == ErrorKind::Exhausted && parts.len() == 1 => {
                    return Err(self.progress.lock().full.insert(error).clone());
                }
                outcome => return outcome.map(|()| vec![Ok(()); parts.len()]),
            }
        }
        Err(Error::transient(format!("the route table {} keeps changing", self.id.last())))
    }

    fn is_refusal(&self, error: &Error) -> bool {
        is_content_error(error)
    }
}

impl TableWrite<'_> {
    async fn write_once(&self, routes: &[&Wanted]) -> Result<()> {
        if self.progress.lock().outdated {
            let table = self.cloud.route_table(self.id).await?;
            let mut progress = self.progress.lock();
            progress.table = table;
            progress.outdated = false;
        }
        let old = self.progress.lock().table.clone();
        let planned = plan::table(&self.cloud.config, self.id, old.as_ref(), routes, self.request);
        let Some((new, changes)) = planned else { return Ok(()) };
        if self.request.mode == Mode::Apply {
            self.progress.lock().outdated = true;
            let condition =
                old.map_or(Condition::Absent, |old| Condition::etag(old.etag.as_deref()));
            self.cloud.arm.put(self.id, &condition, &new).await?;
        }
        self.progress.lock().changes.extend(changes);
        Ok(())
    }
}

impl Cloud {
    async fn route_table(&self, id: &Id) -> Result<Option<Table>> {
        self.arm.get_settled(id).await?.map(Resource::parse).transpose()
    }

    /// The routes whose next hop is known. Each Node with pod ranges gets its entry in `report`.
    async fn wanted_routes(&self, request: &RouteRequest, report: &mut RouteReport) -> Vec<Wanted> {
        let nodes = request.nodes.iter().filter(|node| !node.pod_cidrs.is_empty());
        report.nodes.extend(nodes.clone().map(|node| (node.name.clone(), Ok(()))));
        let nodes: Vec<_> = nodes.filter(|node| !is_opted_out(node)).collect();

        let lacking =
            |node: &&&Arc<Node>| node.pod_cidrs.iter().any(|r| own_hop(node, r).is_none());
        let lacking: Vec<_> = nodes.iter().filter(lacking).map(|&node| node.clone()).collect();
        let answers = self.machines(&lacking, |vm| vm.primary_nic().cloned()).await;
        let ids: Vec<_> = machines::found(&answers).filter_map(|m| m.details.clone()).collect();
        let nics = self.arm.get_many(ids, |nic: Resource<Nic>| nic).await;
        let answers: BTreeMap<_, _> = lacking.iter().map(|node| &node.name).zip(&answers).collect();
        let hop = |node: &Node, range: &IpNet| {
            let family = IpFamily::of(range.addr());
            let read = |machine: &Machine<Option<Id>>| {
                let nic = machine.details.as_ref().map(|id| nics.get(id)).transpose()?.flatten();
                Ok(nic.and_then(|nic| nic.address(family)))
            };
            let read = answers.get(&node.name).map(|answer| machines::and_then(answer, read));
            match (own_hop(node, range), read.transpose()) {
                (Some(hop), _) | (_, Ok(Some(Lookup::Found(Some(hop))))) => Ok(hop),
                (_, Err(error)) => Err(error),
                _ => Err(Error::unready(format!(
                    "{} has no {family} address to route to",
                    node.name
                ))),
            }
        };

        let mut wanted = Vec::new();
        for node in nodes {
            for &range in &node.pod_cidrs {
                match hop(node, &range) {
                    Ok(hop) => wanted.push(Wanted { node: node.name.clone(), range, hop }),
                    Err(error) => drop(report.nodes.insert(node.name.clone(), Err(error))),
                }
            }
        }
        wanted
    }
}

/// The next hop that the Node's own status gives.
fn own_hop(node: &Node, range: &IpNet) -> Option<IpAddr> {
    node.internal_ips().find(|ip| ip.is_ipv4() == range.addr().is_ipv4())
}
