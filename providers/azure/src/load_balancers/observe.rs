//! Reads what a round needs into a [`Snapshot`].

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use cloud_api::{Error, IpNet, Result};
use futures::future::join_all;
use serde_json::Value;
use tokio::sync::OnceCell;

use super::annotations::PIP_GROUP;
use super::plan::public_ip::{self, COLLECTION};
use super::plan::{FRONTENDS, Goal, Side, Task, frontend, names};
use super::spec::named_group;
use crate::Cloud;
use crate::arm::{Json, segment};
use crate::config::region;

pub(crate) struct Snapshot {
    pub balancers: BTreeMap<Side, Value>,
    pub security_group: Option<Value>,
    /// The zones for new resources. An error matters only when one is made.
    pub zones: Result<Vec<String>>,
    /// Destinations of security rules that lie in the virtual network, and that nobody has.
    pub vacant: BTreeSet<IpAddr>,
    /// Public IPs and private link services, by lower-cased ID.
    own: BTreeMap<String, Value>,
    /// How listing each collection went, by lower-cased path.
    listings: BTreeMap<String, Result<()>>,
    subnets: BTreeMap<String, Result<Vec<IpNet>>>,
}

impl Snapshot {
    pub(super) fn balancer(&self, side: Side) -> Option<&Value> {
        self.balancers.get(&side)
    }

    pub(super) fn own(&self, id: &str) -> Option<&Value> {
        self.own.get(&id.to_lowercase())
    }

    pub(super) fn within<'a>(
        &'a self,
        collection: &str,
    ) -> impl Iterator<Item = &'a Value> + use<'a> {
        let start = format!("{}/", collection.to_lowercase());
        let from = self.own.range(start.clone()..);
        from.take_while(move |(id, _)| id.starts_with(&start)).map(|(_, resource)| resource)
    }

    pub(super) fn public_ips(&self) -> impl Iterator<Item = &Value> {
        self.own.values().filter(|resource| !segment(resource.id(), COLLECTION).is_empty())
    }

    /// Fails if the collection could not be listed.
    pub(super) fn listed(&self, collection: &str) -> Result<()> {
        self.listings.get(&collection.to_lowercase()).cloned().unwrap_or(Ok(()))
    }

    /// Empty unless a Service may want its old address in the subnet back.
    pub(super) fn subnet_ranges(&self, id: &str) -> Result<Vec<IpNet>> {
        self.subnets.get(id).cloned().unwrap_or(Ok(Vec::new()))
    }

    pub(super) fn remember(&mut self, id: &str, resource: Option<Value>) {
        match resource {
            Some(resource) => self.own.insert(id.to_lowercase(), resource),
            None => self.own.remove(&id.to_lowercase()),
        };
    }

    /// Lists the collections that it has not listed yet.
    pub(super) async fn list(&mut self, cloud: &Cloud, collections: Vec<String>) {
        let new = collections.into_iter().map(|path| (path.to_lowercase(), path));
        let new: BTreeMap<_, _> = new.filter(|(key, _)| !self.listings.contains_key(key)).collect();
        let answers = join_all(new.values().map(|path| cloud.arm.list(path))).await;
        for (key, answer) in new.into_keys().zip(answers) {
            let keep = |items: Vec<Value>| {
                self.own.extend(items.into_iter().map(|r| (r.id().to_lowercase(), r)))
            };
            let outcome = answer.map(keep);
            self.listings.insert(key, outcome);
        }
    }

    /// Reads those of the resources that no listing showed, since listings lag.
    pub(super) async fn confirm(&mut self, cloud: &Cloud, ids: Vec<String>) -> Vec<Error> {
        let ids: BTreeSet<_> = ids.into_iter().filter(|id| self.own(id).is_none()).collect();
        let answers = join_all(ids.iter().map(|id| cloud.arm.get(id))).await;
        ids.iter()
            .zip(answers)
            .filter_map(|(id, answer)| answer.map(|r| self.remember(id, r)).err())
            .collect()
    }
}

pub(super) async fn snapshot(
    cloud: &Cloud,
    zones: &OnceCell<Vec<String>>,
    tasks: &[&Task],
) -> Result<Snapshot> {
    let (arm, config) = (&cloud.arm, &cloud.config);
    let mut snapshot = Snapshot {
        balancers: BTreeMap::new(),
        security_group: None,
        zones: Ok(Vec::new()),
        vacant: BTreeSet::new(),
        own: BTreeMap::new(),
        listings: BTreeMap::new(),
        subnets: BTreeMap::new(),
    };
    let home = config.network_collection(&config.group, COLLECTION);
    let named = tasks
        .iter()
        .filter(|task| !task.follows())
        .filter_map(|t| named_group(&t.service, &PIP_GROUP));
    let mut collections: Vec<_> =
        named.map(|group| config.network_collection(group, COLLECTION)).collect();
    collections.push(home.clone());
    let ids = Side::BOTH.map(|side| side.balancer_id(config));
    let serves = tasks.iter().any(|task| task.spec().is_some()) && config.edge_zone.is_none();
    let ((), balancers, group, zones) = tokio::join!(
        snapshot.list(cloud, collections),
        join_all(ids.iter().map(|id| arm.get_settled(id))),
        join_all(config.security_group_id.iter().map(|id| arm.get_settled(id))),
        join_all(serves.then(|| zones.get_or_try_init(|| region_zones(cloud)))),
    );
    snapshot.listed(&home)?;
    for (side, balancer) in Side::BOTH.into_iter().zip(balancers) {
        snapshot.balancers.extend(balancer?.map(|balancer| (side, balancer)));
    }
    snapshot.security_group = group.into_iter().next().transpose()?.flatten();
    snapshot.zones = zones.into_iter().next().map_or(Ok(Vec::new()), |zones| zones.cloned());

    let frontends = snapshot.balancer(Side::Public).map_or(&[][..], |lb| lb.items(FRONTENDS));
    let frontends = frontends.iter().filter(|frontend| names::is_of_a_service(frontend.name()));
    let mut expected: Vec<_> =
        frontends.filter_map(|f| f.filled(frontend::PUBLIC_IP)).map(str::to_owned).collect();
    let attached: BTreeSet<_> =
        expected.iter().map(|id| crate::arm::name_of(id).to_lowercase()).collect();
    for task in tasks.iter().filter(|task| matches!(task.goal, Goal::Leave)) {
        let group = named_group(&task.service, &PIP_GROUP).unwrap_or(&config.group);
        let name = names::public_ip(&config.cluster, &task.prefix, None);
        let suffixes = ["", "-IPv6"].into_iter().take(task.service.ip_families.len());
        let names = suffixes
            .map(|suffix| format!("{name}{suffix}"))
            .filter(|n| !attached.contains(&n.to_lowercase()));
        expected.extend(
            names.map(|name| format!("{}/{name}", config.network_collection(group, COLLECTION))),
        );
    }
    required(snapshot.confirm(cloud, expected).await)?;
    find_strays(cloud, &mut snapshot, tasks).await?;
    read_subnets(cloud, &mut snapshot, tasks).await;
    Ok(snapshot)
}

/// A place that we may not read holds nothing of ours, and must not hold up a clean-up.
pub(super) fn required(errors: impl IntoIterator<Item = Error>) -> Result<()> {
    errors.into_iter().find(|error| error.code() != Some("AuthorizationFailed")).map_or(Ok(()), Err)
}

/// Looks for public IPs in resource groups that a Service's annotation named earlier.
async fn find_strays(cloud: &Cloud, snapshot: &mut Snapshot, tasks: &[&Task]) -> Result<()> {
    let known: BTreeSet<_> = snapshot.public_ips().map(public_ip::address).collect();
    let lost_track = |task: &Task| match &task.goal {
        Goal::Leave => true,
        Goal::Serve(spec) if spec.side == Side::Public => {
            task.service.ingress.iter().any(|entry| {
                let entry = entry.to_string();
                !known.contains(&entry)
                    && !spec.additional_ips.iter().any(|ip| ip.to_string() == entry)
            })
        }
        _ => false,
    };
    let own_name =
        |task: &&Task| names::public_ip(&cloud.config.cluster, &task.prefix, None).to_lowercase();
    let own_names: Vec<_> = tasks.iter().filter(|task| lost_track(task)).map(own_name).collect();
    if own_names.is_empty() {
        return Ok(());
    }
    let subscription = &cloud.config.network_subscription;
    let path = format!("/subscriptions/{subscription}/providers/Microsoft.Network/{COLLECTION}");
    let all =
        cloud.arm.list(&path).await.or_else(|error| required([error]).map(|()| Vec::new()))?;
    for ip in all {
        let name = ip.name().to_lowercase();
        if snapshot.own(ip.id()).is_none() && own_names.iter().any(|own| name.starts_with(own)) {
            snapshot.own.insert(ip.id().to_lowercase(), ip);
        }
    }
    Ok(())
}

async fn read_subnets(cloud: &Cloud, snapshot: &mut Snapshot, tasks: &[&Task]) {
    let frontends = snapshot.balancer(Side::Internal).map_or(&[][..], |lb| lb.items(FRONTENDS));
    let held: BTreeSet<_> =
        frontends.iter().map(|f| f.text("properties/privateIPAddress")).collect();
    let subnet = |task: &&Task| {
        let spec = task.spec().filter(|spec| spec.side == Side::Internal)?;
        let lost =
            task.service.ingress.iter().any(|entry| !held.contains(entry.to_string().as_str()));
        cloud.config.subnet_id(spec.subnet.as_deref()).ok().filter(|_| lost)
    };
    let ids: BTreeSet<_> = tasks.iter().filter_map(subnet).collect();
    let ranges = join_all(ids.iter().map(|id| cloud.arm.subnet_ranges(id))).await;
    snapshot.subnets = ids.into_iter().zip(ranges).collect();
}

async fn region_zones(cloud: &Cloud) -> Result<Vec<String>> {
    let path = format!("/subscriptions/{}/providers/Microsoft.Compute", cloud.config.subscription);
    let provider = cloud.arm.get(&path).await?.unwrap_or_default();
    let types =
        provider.items("resourceTypes").iter().filter(|t| t.is("resourceType", "virtualMachines"));
    let mappings = types.flat_map(|kind| kind.items("zoneMappings"));
    let ours = mappings.filter(|mapping| region(mapping.text("location")) == cloud.config.location);
    let zones: BTreeSet<_> =
        ours.flat_map(|mapping| mapping.texts("zones")).map(str::to_owned).collect();
    Ok(zones.into_iter().collect())
}
