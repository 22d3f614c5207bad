//! Reads route tables.

use std::collections::BTreeMap;

use aws_sdk_ec2::types as ec2;
use cloud_api::{IpNet, Result, Tags};

use crate::api::{Apis, filter, from_ec2_tags, text};

#[derive(Clone, Debug, Default)]
pub(crate) struct Table {
    pub id: String,
    pub tags: Tags,
    /// Whether it is the VPC's main table, used by subnets without an explicit one.
    pub main: bool,
    pub subnets: Vec<String>,
    /// Whether it leads to an internet gateway.
    pub public: bool,
    pub routes: BTreeMap<IpNet, Target>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    Instance(String),
    /// Our route to this instance, if a write of unknown outcome has left it there.
    Maybe(String),
    Blackhole,
    /// A gateway, a peering or the like, which is never ours.
    Other,
}

/// The tables whose field `name` is `value`.
pub(crate) async fn tables(apis: &Apis, name: &str, value: &str) -> Result<Vec<Table>> {
    let read = apis.ec2.list(
        "DescribeRouteTables",
        |c, token| {
            let request = c.describe_route_tables().filters(filter(name, &[value]));
            request.max_results(100).set_next_token(token).send()
        },
        |page| (page.route_tables().iter().map(table).collect(), page.next_token),
    );
    read.await
}

fn table(table: &ec2::RouteTable) -> Table {
    let route = |route: &ec2::Route| {
        let destination = route.destination_cidr_block().or(route.destination_ipv6_cidr_block());
        let target = match route.instance_id() {
            _ if route.origin() == Some(&ec2::RouteOrigin::EnableVgwRoutePropagation) => {
                return None;
            }
            _ if route.state() == Some(&ec2::RouteState::Blackhole) => Target::Blackhole,
            Some(id) => Target::Instance(id.into()),
            None => Target::Other,
        };
        Some((destination?.parse().ok()?, target))
    };
    let mut gateways = table.routes().iter().filter_map(ec2::Route::gateway_id);
    Table {
        id: text(table.route_table_id()),
        tags: from_ec2_tags(table.tags()),
        main: table.associations().iter().any(|link| link.main() == Some(true)),
        subnets: table.associations().iter().filter_map(|link| link.subnet_id.clone()).collect(),
        public: gateways.any(|gateway| gateway.starts_with("igw")),
        routes: table.routes().iter().filter_map(route).collect(),
    }
}
