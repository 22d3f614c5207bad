//! Finds what deleted Services, Nodes and PersistentVolumes have left in the account.

mod aws_cli;
mod load_balancers;
mod security_groups;

use std::collections::BTreeSet;
use std::sync::Arc;

use cloud_api::{Error, IpNet, Orphan, Result, Survey, Tags, Uid};

use self::aws_cli::{AwsCli, literal};
use super::Inventory;
use crate::account::Account;
use crate::api::{Tolerate, filter, from_ec2_tags, text};
use crate::cluster_tag::Membership;
use crate::load_balancers::external;
use crate::routes::PodRoutes;

struct Search<'a> {
    account: &'a Account,
    survey: &'a Survey,
    inventory: &'a Inventory,
    cli: AwsCli<'a>,
    /// The cloud names of the Services that exist.
    live: BTreeSet<String>,
    /// The names of the orphaned load balancers.
    balancers: BTreeSet<String>,
    found: Vec<Orphan>,
}

/// `profile` is the AWS profile for the commands to name.
pub(super) async fn search(
    account: &Arc<Account>,
    profile: Option<&str>,
    survey: &Survey,
) -> Result<Vec<Orphan>> {
    let inventory = Inventory::read(account, survey).await?;
    let cluster = &account.site.cluster;
    if !inventory.machines.iter().any(|machine| cluster.marks(&machine.tags)) {
        return Err(Error::invalid(format!("no Node's instance has the tag {}", cluster.key())));
    }
    let mut search = Search {
        account,
        survey,
        inventory: &inventory,
        cli: AwsCli { region: &account.site.region, profile },
        live: survey.cloud_names(),
        balancers: BTreeSet::new(),
        found: Vec::new(),
    };
    search.load_balancers().await?;
    search.target_groups().await?;
    if account.site.config.serves_external {
        search.external_load_balancers().await?;
    }
    search.security_groups();
    if !survey.cluster_cidrs.is_empty() {
        let routes = PodRoutes(account.clone()).stale(&survey.route_request()).await?;
        for (table, destination) in routes {
            search.route(&table, destination);
        }
    }
    search.volumes().await?;
    Ok(search.found)
}

/// The resources of aws-load-balancer-controller are found by the Service's name, not its UID, and
/// nothing in the cloud shows that they were adopted.
fn adoptable(orphan: Orphan, service: &str) -> Orphan {
    orphan.with_caution(format!("a new Service named {service} would adopt it"))
}

impl Search<'_> {
    /// Whether the name is made from the UID of a Service that no longer exists.
    fn is_dead(&self, name: &str) -> bool {
        Uid::is_cloud_name(name) && !self.live.contains(name)
    }

    /// aws-load-balancer-controller uses the same cluster tag, beside tags of its own.
    fn is_ours(&self, tags: &Tags) -> bool {
        self.account.site.cluster.membership(tags) == Membership::Owned
            && !tags.keys().any(|key| key.contains(".k8s.aws/"))
    }

    /// The Service that a resource of aws-load-balancer-controller was created for, if we serve
    /// such Services and no Service of any type has that name.
    fn dead_stack<'a>(&self, tags: &'a Tags) -> Option<&'a String> {
        let site = &self.account.site;
        let live = self.survey.all_services.as_ref().filter(|_| site.config.serves_external)?;
        external::stack_of(site, tags).filter(|stack| !live.contains(*stack))
    }

    /// A new Node may get the pod CIDR, so a route is deleted only while it leads to no instance.
    fn route(&mut self, table: &str, destination: IpNet) {
        let (option, field) = match destination {
            IpNet::V4(_) => ("--destination-cidr-block", "DestinationCidrBlock"),
            IpNet::V6(_) => ("--destination-ipv6-cidr-block", "DestinationIpv6CidrBlock"),
        };
        let cidr = destination.to_string();
        let query = format!(
            "length(RouteTables[0].Routes[?{field} == {} && State == {} && !InstanceId]) == `1`",
            literal(cidr.as_str()),
            literal("blackhole")
        );
        let check = self.cli.check(
            &["ec2", "describe-route-tables", "--route-table-ids", table],
            &query,
            "it leads to an instance, or is gone",
        );
        let orphan = self.cli.orphan(
            "route",
            format!("{cidr} in {table}"),
            "it is within --cluster-cidr, and no Node has this pod CIDR",
            &["ec2", "delete-route", "--route-table-id", table, option, &cidr],
        );
        self.found.push(orphan.only_if([check]));
    }

    async fn volumes(&mut self) -> Result<()> {
        let owned = filter(&format!("tag:{}", self.account.site.cluster.key()), &["owned"]);
        let listed = self.account.apis.ec2.list(
            "DescribeVolumes",
            |c, token| {
                c.describe_volumes()
                    .filters(owned.clone())
                    .max_results(500)
                    .set_next_token(token)
                    .send()
            },
            |page| (page.volumes.unwrap_or_default(), page.next_token),
        );
        let Some(volumes) = listed.await.if_permitted()? else {
            tracing::warn!("volumes were not searched: ec2:DescribeVolumes is denied");
            return Ok(());
        };
        for volume in volumes.iter().filter(|volume| volume.attachments().is_empty()) {
            let id = text(volume.volume_id());
            let tags = from_ec2_tags(volume.tags());
            let created_for = |field: &str| {
                tags.get(&format!("kubernetes.io/created-for/{field}")).map(String::as_str)
            };
            // Installers give the cluster tag to etcd's volumes too, which have no such name.
            let name = tags.get("CSIVolumeName").map(String::as_str).or(created_for("pv/name"));
            let created = volume.create_time.and_then(|time| time.try_into().ok());
            let Some(name) = name.filter(|_| self.survey.lacks_volume(&id, created)) else {
                continue;
            };
            let evidence = format!(
                "the cluster owns it, it was created as {name}, it is detached, and no \
                 PersistentVolume names it"
            );
            let command = ["ec2", "delete-volume", "--volume-id", &id];
            let gib = volume.size.and_then(|size| size.try_into().ok());
            let claim = created_for("pvc/namespace").zip(created_for("pvc/name"));
            let orphan = self.cli.orphan("volume", &id, &evidence, &command);
            self.found.push(orphan.with_data(gib, created, claim));
        }
        Ok(())
    }
}
