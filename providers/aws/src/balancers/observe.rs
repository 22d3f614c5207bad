//! Reads what the cloud has for one Service, mostly from listings that all Services share.

use std::collections::BTreeMap;
use std::sync::Arc;

use cloud_api::{Cluster, Error, Result, Service, Tags};
use futures::future::{join_all, try_join_all};
use futures::try_join;
use tokio::time::Instant;

use super::attributes::Attributes;
use super::classic::{self, Classic};
use super::groups::{self, Groups};
use super::members::Ids;
use super::network::{self, Network, TargetGroup};
use super::node_rules::Uses;
use super::spec::{Kind, Spec};
use super::subnets::Subnet;
use crate::account::Account;
use crate::api::{Tolerate, filter, from_ec2_tags, text};
use crate::routes::{Table, tables};
use crate::sharing::{Listing, Serve, Turns};

pub(super) const TAGGED_PER_CALL: usize = 20;

/// A snapshot for one Service. What a plan will not look at is left unread.
#[derive(Default)]
pub(super) struct Seen {
    pub classic: Option<Classic>,
    pub network: Option<Network>,
    pub target_groups: Vec<TargetGroup>,
    /// Their members that still run. Read only while the cluster has no Node.
    pub running_targets: Ids,
    pub groups: Arc<Groups>,
    pub subnets: Arc<Vec<Subnet>>,
    /// What all other load balancers use.
    pub others: Uses,
    /// Those of the load balancer of the wanted kind.
    pub attributes: Option<Attributes>,
    pub tags: Option<Tags>,
    /// Whether the tags are needed and may not be read.
    pub tags_denied: bool,
}

impl Seen {
    pub fn hostname(&self, kind: Kind) -> Option<&String> {
        match kind {
            Kind::Classic => self.classic.as_ref().map(|lb| &lb.hostname),
            Kind::Network => self.network.as_ref().map(|lb| &lb.hostname),
        }
    }

    /// The ARNs of its resources by name.
    pub fn arns(&self, name: &str) -> BTreeMap<String, String> {
        let groups = self.target_groups.iter().map(|group| (group.name.clone(), group.arn.clone()));
        groups.chain(self.network.iter().map(|lb| (name.to_owned(), lb.arn.clone()))).collect()
    }
}

pub(super) struct Observer {
    pub account: Arc<Account>,
    classic: Listing<BTreeMap<String, Classic>>,
    network: Listing<BTreeMap<String, Network>>,
    target_groups: Listing<Vec<TargetGroup>>,
    groups: Listing<Groups>,
    subnets: Listing<Vec<Subnet>>,
    tags: Turns<(Kind, String), Result<Tags>>,
}

impl Observer {
    pub fn new(account: Arc<Account>) -> Self {
        Self {
            account,
            classic: Listing::default(),
            network: Listing::default(),
            target_groups: Listing::default(),
            groups: Listing::default(),
            subnets: Listing::default(),
            tags: Turns::default(),
        }
    }

    pub async fn groups(&self, since: Instant) -> Result<Arc<Groups>> {
        self.groups.get(since, groups::list(&self.account)).await
    }

    async fn sharers(
        &self,
        since: Instant,
    ) -> Result<(Arc<BTreeMap<String, Classic>>, Arc<Vec<TargetGroup>>)> {
        try_join!(
            self.classic.get(since, classic::list(&self.account.apis)),
            self.target_groups.get(since, network::list_target_groups(&self.account)),
        )
    }

    /// What each load balancer uses, by its name.
    pub async fn uses(&self, since: Instant) -> Result<BTreeMap<String, Uses>> {
        let (classic, target_groups) = self.sharers(since).await?;
        Ok(uses(&classic, &target_groups))
    }

    /// Which resources the Service has, by listings that began after `since`. That is all that a
    /// deletion needs.
    pub async fn outline(
        &self,
        cluster: &Cluster,
        service: &Service,
        since: Instant,
    ) -> Result<Seen> {
        let name = service.uid.cloud_name();
        let ((classic, target_groups), network, groups) = try_join!(
            self.sharers(since),
            self.network.get(since, network::list(&self.account.apis)),
            self.groups(since),
        )?;
        Ok(Seen {
            classic: classic.get(&name).cloned(),
            network: network.get(&name).cloned(),
            target_groups: network::of_service(
                &self.account.site,
                cluster,
                service,
                &target_groups,
            ),
            others: Uses::of_others(&uses(&classic, &target_groups), &name),
            groups,
            ..Seen::default()
        })
    }

    /// Adds the members and the subnets and, given a `spec`, the settings.
    pub async fn fill_in(
        &self,
        seen: &mut Seen,
        name: &str,
        spec: Option<&Spec>,
        since: Instant,
    ) -> Result<()> {
        let apis = &self.account.apis;
        let existing = spec.and_then(|spec| match (spec.kind, &seen.classic, &seen.network) {
            (Kind::Classic, Some(_), _) => Some((spec, name)),
            (Kind::Network, _, Some(lb)) => Some((spec, lb.arn.as_str())),
            _ => None,
        });
        let subnets = async {
            match spec.is_some() || seen.network.is_some() {
                true => self.subnets.get(since, subnets(&self.account)).await,
                false => Ok(Arc::default()),
            }
        };
        let settings = async {
            Ok(match existing {
                Some((spec, id)) if spec.kind == Kind::Classic => {
                    (Some(classic::attributes(apis, id).await?), Vec::new())
                }
                Some((_, arn)) => {
                    let both =
                        try_join!(network::attributes(apis, arn), network::listeners(apis, arn))?;
                    (Some(both.0), both.1)
                }
                None => (None, Vec::new()),
            })
        };
        let tagged = existing.filter(|(spec, _)| !spec.user_tags.is_empty());
        let tags = async {
            let Some((spec, id)) = tagged else { return Ok(None) };
            self.tags.ask((spec.kind, id.to_owned()), self).await.if_permitted()
        };
        let groups: Vec<_> =
            seen.target_groups.iter().map(|g| self.target_group(g, spec)).collect();
        let (subnets, (attributes, listeners), tags, groups) =
            try_join!(subnets, settings, tags, try_join_all(groups))?;
        seen.tags_denied = tagged.is_some() && tags.is_none();
        (seen.subnets, seen.attributes, seen.tags, seen.target_groups) =
            (subnets, attributes, tags, groups);
        if let Some(lb) = &mut seen.network {
            lb.listeners = listeners;
        }
        Ok(())
    }

    /// Attributes are read if the Service sets some, or if a successor may have to inherit them.
    async fn target_group(&self, group: &TargetGroup, spec: Option<&Spec>) -> Result<TargetGroup> {
        let apis = &self.account.apis;
        let attributes = async {
            let read = network::target_attributes(apis, &group.arn);
            match spec.filter(|spec| spec.kind == Kind::Network) {
                Some(spec) if !spec.target_attributes.is_empty() => read.await.map(Some),
                Some(spec)
                    if spec.listeners.iter().all(|l| network::shape(spec, l) != group.shape) =>
                {
                    read.await.if_permitted()
                }
                _ => Ok(None),
            }
        };
        let (members, attributes) = try_join!(network::members(apis, &group.arn), attributes)?;
        Ok(TargetGroup { members, attributes, ..group.clone() })
    }

    async fn read_tags(&self, kind: Kind, ids: &[String]) -> Vec<(String, Result<Tags>)> {
        let read = match kind {
            Kind::Classic => classic::tags(&self.account.apis, ids).await,
            Kind::Network => network::tags(&self.account.apis, ids).await,
        };
        match read {
            Ok(found) => found.into_iter().map(|(id, tags)| (id, Ok(tags))).collect(),
            Err(error) => ids.iter().map(|id| (id.clone(), Err(error.clone()))).collect(),
        }
    }
}

impl Serve<(Kind, String), Result<Tags>, ()> for Observer {
    async fn serve(
        &self,
        asked: Vec<(Kind, String)>,
        (): &mut (),
        _: &mut Option<Instant>,
    ) -> Vec<Result<Tags>> {
        let of = |kind| Vec::from_iter(asked.iter().filter(|q| q.0 == kind).map(|q| q.1.clone()));
        let ids = [Kind::Classic, Kind::Network].map(|kind| (kind, of(kind)));
        let mut reads = Vec::new();
        for (kind, ids) in &ids {
            reads.extend(ids.chunks(TAGGED_PER_CALL).map(|some| self.read_tags(*kind, some)));
        }
        let found: BTreeMap<_, _> = join_all(reads).await.into_iter().flatten().collect();
        let silent = |id| Err(Error::transient(format!("DescribeTags left {id} out")));
        asked.iter().map(|(_, id)| found.get(id).cloned().unwrap_or_else(|| silent(id))).collect()
    }
}

fn uses(
    classic: &BTreeMap<String, Classic>,
    target_groups: &[TargetGroup],
) -> BTreeMap<String, Uses> {
    let mut all = BTreeMap::<_, Uses>::new();
    for (name, lb) in classic {
        all.entry(name.clone()).or_default().groups.extend(lb.groups.iter().cloned());
    }
    for group in target_groups {
        if let (Some(name), Some(port)) = (&group.balancer, group.probe.port) {
            all.entry(name.clone()).or_default().probe_ports.insert(port);
        }
    }
    all
}

pub(super) async fn subnets(account: &Account) -> Result<Vec<Subnet>> {
    let Account { apis, site } = account;
    let subnets = apis.ec2.list(
        "DescribeSubnets",
        |c, token| {
            let request = c.describe_subnets().filters(filter("vpc-id", &[&site.vpc]));
            request.max_results(1000).set_next_token(token).send()
        },
        |page| (page.subnets.unwrap_or_default(), page.next_token),
    );
    let zones =
        apis.ec2.call("DescribeAvailabilityZones", |c| c.describe_availability_zones().send());
    let (subnets, tables, zones) = try_join!(subnets, tables(apis, "vpc-id", &site.vpc), zones)?;
    let subnet = |subnet: &aws_sdk_ec2::types::Subnet| {
        let id = text(subnet.subnet_id());
        let table = tables.iter().find(|table| table.subnets.contains(&id));
        let mut zones = zones.availability_zones().iter();
        let zone = zones.find(|zone| zone.zone_name() == subnet.availability_zone());
        Subnet {
            zone: text(subnet.availability_zone()),
            cidr: text(subnet.cidr_block()),
            tags: from_ec2_tags(subnet.tags()),
            public: table.or(tables.iter().find(|t| t.main)).is_some_and(|t: &Table| t.public),
            at_edge: zone.and_then(|z| z.zone_type()).is_some_and(|t| t != "availability-zone"),
            id,
        }
    };
    Ok(subnets.iter().map(subnet).collect())
}
