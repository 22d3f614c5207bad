//! Routes to the Nodes' pod ranges, all in one write of the route table.

mod plan;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use async_trait::async_trait;
use cloud_api::{Error, IpFamily, IpNet, Lookup, Node, Result, RouteReport, RouteRequest, Routes};
use serde_json::Value;

use self::plan::Wanted;
use crate::Cloud;
use crate::arm::{Halving, is_about_content};
use crate::machines::{self, is_opted_out, private_ip};

#[async_trait]
impl Routes for Cloud {
    async fn sync(&self, request: &RouteRequest) -> Result<RouteReport> {
        let unnamed = || Error::unready("the cloud config names no routeTableName");
        let id = self.config.route_table_id.as_ref().ok_or_else(unnamed)?;
        let mut report = RouteReport::default();
        let wanted = self.wanted_routes(request, &mut report).await;
        let mut table = self.arm.get_settled(id).await?;

        // If Azure refuses the table because of one route, the others still go through.
        let mut groups = Halving::new(wanted.iter().collect());
        while let Some(group) = groups.next() {
            let plan =
                |table: Option<&Value>| Ok(plan::table(&self.config, id, table, &group, request));
            match self.arm.update(request.mode, id, table.clone(), &plan).await {
                Ok((written, changes)) => {
                    table = written;
                    groups.passed();
                    report.changes.extend(changes.into_iter().map(|change| {
                        let node = plan::node_of(&change.name);
                        (report.nodes.contains_key(node).then(|| node.to_owned()), change)
                    }));
                }
                Err(error) if is_about_content(&error) && groups.split(&group, |_| false) => {}
                Err(error) => {
                    let unrouted = |route: &&&Wanted| !plan::is_routed(table.as_ref(), route);
                    let unrouted: Vec<_> = group.iter().filter(unrouted).collect();
                    if unrouted.is_empty() {
                        report.errors.push(error.clone());
                    }
                    report
                        .nodes
                        .extend(unrouted.iter().map(|r| (r.node.clone(), Err(error.clone()))));
                }
            }
        }
        Ok(report)
    }
}

impl Cloud {
    /// The routes whose next hop is known. Each Node with pod ranges gets its entry in `report`.
    async fn wanted_routes(&self, request: &RouteRequest, report: &mut RouteReport) -> Vec<Wanted> {
        let nodes = request.nodes.iter().filter(|node| !node.pod_cidrs.is_empty());
        report.nodes.extend(nodes.clone().map(|node| (node.name.clone(), Ok(()))));
        let nodes: Vec<_> = nodes.filter(|node| !is_opted_out(node)).collect();

        let lacking =
            |node: &&&Arc<Node>| node.pod_cidrs.iter().any(|r| own_hop(node, r).is_none());
        let lacking: Vec<_> = nodes.iter().filter(lacking).map(|&node| node.clone()).collect();
        let answers = self.machines(&lacking).await;
        let interfaces = self.interfaces(&answers).await;
        let answers: BTreeMap<_, _> = lacking.iter().map(|node| &node.name).zip(&answers).collect();
        let hop = |node: &Node, range: &IpNet| {
            let family = IpFamily::of(range.addr());
            let read = |m: &machines::Machine| Ok(private_ip(m.interface(&interfaces)?, family));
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

/// The routes of ours in `table` that no Node has a use for.
pub(crate) fn stale<'a>(table: &'a Value, request: &RouteRequest) -> Vec<&'a Value> {
    use crate::arm::Json;
    let is_stale = |route: &&Value| {
        let range = route.text("properties/addressPrefix").parse::<IpNet>().ok();
        let is_wanted =
            |range: &IpNet| request.nodes.iter().any(|node| node.pod_cidrs.contains(range));
        plan::node_of(route.name()) != route.name()
            && range.is_some_and(|range| request.may_delete(&range) && !is_wanted(&range))
    };
    table.items("properties/routes").iter().filter(is_stale).collect()
}
