//! Finds what Services, Nodes and PersistentVolumes that are gone have left in the account.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use cloud_api::{Error, Orphan, Result, Survey, Tags, Uid};

use super::Inventory;
use crate::account::Account;
use crate::api::{Tolerate, filter, from_ec2_tags, text};
use crate::cluster_tag::Membership;
use crate::load_balancers::groups::{Group, Rule, Source};
use crate::load_balancers::observe::TAGGED_PER_CALL;
use crate::load_balancers::{classic, external, names, network, node_rules};
use crate::routes::PodRoutes;

struct Search<'a> {
    account: &'a Account,
    survey: &'a Survey,
    inventory: Inventory,
    live: BTreeSet<String>,
    /// The names of the load balancers among the orphans.
    balancers: BTreeSet<String>,
    found: Vec<Orphan>,
}

pub(super) async fn search(account: &Arc<Account>, survey: &Survey) -> Result<Vec<Orphan>> {
    let (inventory, cluster) = (Inventory::read(account, survey).await?, &account.site.cluster);
    if !inventory.machines.iter().any(|machine| cluster.marks(&machine.tags)) {
        return Err(Error::invalid(format!("no Node's instance has the tag {}", cluster.key())));
    }
    let mut search = Search {
        account,
        survey,
        inventory,
        live: survey.cloud_names(),
        balancers: BTreeSet::new(),
        found: Vec::new(),
    };
    search.load_balancers().await?;
    search.external_load_balancers().await?;
    search.security_groups();
    if !survey.cluster_cidrs.is_empty() {
        for (table, destination) in
            PodRoutes(account.clone()).stale(&survey.route_request()).await?
        {
            let option = if destination.addr().is_ipv4() {
                "--destination-cidr-block"
            } else {
                "--destination-ipv6-cidr-block"
            };
            let (cidr, evidence) = (
                destination.to_string(),
                "it lies in --cluster-cidr, and no Node has this pod range",
            );
            search.add(
                "route",
                format!("{cidr} in {table}"),
                evidence,
                &["ec2", "delete-route", "--route-table-id", &table, option, &cidr],
            );
        }
    }
    search.volumes().await?;
    Ok(search.found)
}

impl Search<'_> {
    fn add(&mut self, kind: &str, name: String, evidence: &str, arguments: &[&str]) {
        let command = [&["aws"], arguments, &["--region", &self.account.site.region]].concat();
        self.found.push(Orphan::new(kind, name, evidence, &command));
    }

    fn is_dead(&self, name: &str) -> bool {
        Uid::is_cloud_name(name) && !self.live.contains(name)
    }

    /// aws-load-balancer-controller uses the same cluster tag, beside tags of its own.
    fn is_ours(&self, tags: &Tags) -> bool {
        self.account.site.cluster.membership(tags) == Membership::Owned
            && !tags.keys().any(|key| key.contains(".k8s.aws/"))
    }

    /// The Service that each of the resources was made for, if it was made by us or by Go.
    async fn owners(&self, ids: &[String], are_classic: bool) -> Result<BTreeMap<String, String>> {
        let (apis, mut owners) = (&self.account.apis, BTreeMap::new());
        for some in ids.chunks(TAGGED_PER_CALL) {
            let tagged = if are_classic {
                classic::tags(apis, some).await?
            } else {
                network::tags(apis, some).await?
            };
            let ours = tagged.into_iter().filter(|(_, tags)| self.is_ours(tags));
            owners.extend(
                ours.filter_map(|(id, mut tags)| Some((id, tags.remove(names::SERVICE_TAG)?))),
            );
        }
        Ok(owners)
    }

    async fn load_balancers(&mut self) -> Result<()> {
        let evidence = |service: &str| {
            format!(
                "the cluster owns it, it was made for {service}, and no Service has the UID in its name"
            )
        };
        let dead: Vec<_> =
            self.inventory.classic.keys().filter(|name| self.is_dead(name)).cloned().collect();
        for (name, service) in self.owners(&dead, true).await? {
            self.add(
                "classic load balancer",
                name.clone(),
                &evidence(&service),
                &["elb", "delete-load-balancer", "--load-balancer-name", &name],
            );
            self.balancers.insert(name);
        }
        let dead = self.inventory.network.iter().filter(|(name, _)| self.is_dead(name));
        let (names, arns): (Vec<_>, Vec<_>) =
            dead.map(|(name, lb)| (name.clone(), lb.arn.clone())).unzip();
        let owners = self.owners(&arns, false).await?;
        for (name, arn) in names.into_iter().zip(&arns) {
            let Some(service) = owners.get(arn) else { continue };
            self.add(
                "network load balancer",
                name.clone(),
                &evidence(service),
                &["elbv2", "delete-load-balancer", "--load-balancer-arn", arn],
            );
            self.balancers.insert(name);
        }

        let mut groups = self.inventory.target_groups.clone();
        groups.retain(|group| {
            group.name.starts_with("k8s-")
                && group.balancer.as_ref().is_none_or(|name| self.balancers.contains(name))
        });
        let owners = self
            .owners(&Vec::from_iter(groups.iter().map(|group| group.arn.clone())), false)
            .await?;
        for group in groups {
            // An unattached one of a live Service may be about to be attached.
            let Some(service) = owners
                .get(&group.arn)
                .filter(|name| group.balancer.is_some() || !self.survey.has_service(name))
            else {
                continue;
            };
            let evidence = format!(
                "the cluster owns it, it was made for {service}, and no live load balancer uses it"
            );
            self.add(
                "target group",
                group.name,
                &evidence,
                &["elbv2", "delete-target-group", "--target-group-arn", &group.arn],
            );
        }
        Ok(())
    }

    /// The Service that a resource of aws-load-balancer-controller was made for, if we serve those
    /// and no Service of any type has that name.
    fn dead_stack<'a>(&self, tags: &'a Tags) -> Option<&'a String> {
        let site = &self.account.site;
        let live = self.survey.all_services.as_ref().filter(|_| site.config.serves_external)?;
        external::stack_of(site, tags).filter(|stack| !live.contains(*stack))
    }

    async fn external_load_balancers(&mut self) -> Result<()> {
        if !self.account.site.config.serves_external {
            return Ok(());
        }
        let balancers = self.inventory.network.values().filter(|lb| !Uid::is_cloud_name(&lb.name));
        let balancers = balancers.map(|lb| (lb.arn.clone(), lb.name.clone(), None));
        let groups = self.inventory.target_groups.iter().filter(|it| it.name.starts_with("k8s-"));
        let groups = groups.map(|it| (it.arn.clone(), it.name.clone(), Some(it.balancer.clone())));
        let all: Vec<_> = balancers.chain(groups).collect();
        for some in all.chunks(TAGGED_PER_CALL) {
            let arns: Vec<_> = some.iter().map(|(arn, ..)| arn.clone()).collect();
            let tags: BTreeMap<_, _> =
                network::tags(&self.account.apis, &arns).await?.into_iter().collect();
            for (arn, name, user) in some {
                let Some(stack) = tags.get(arn).and_then(|tags| self.dead_stack(tags)) else {
                    continue;
                };
                let evidence = format!("its tags give it to {stack}, and there is no such Service");
                let (kind, command, option) = match user {
                    None => {
                        self.balancers.insert(name.clone());
                        ("network load balancer", "delete-load-balancer", "--load-balancer-arn")
                    }
                    Some(Some(user)) if !self.balancers.contains(user) => continue,
                    Some(_) => ("target group", "delete-target-group", "--target-group-arn"),
                };
                self.add(kind, name.clone(), &evidence, &["elbv2", command, option, arn]);
            }
        }
        Ok(())
    }

    fn is_orphan(&self, group: &Group) -> bool {
        let (Inventory { classic, network, machines, .. }, site) =
            (&self.inventory, &self.account.site);
        let is_unwanted = match group.name.strip_prefix(names::CLASSIC_GROUP) {
            Some(name) if Uid::is_cloud_name(name) => self.is_dead(name),
            _ => {
                names::is_hashed(&group.name)
                    && self
                        .survey
                        .cluster
                        .services
                        .values()
                        .all(|s| names::network_group(site, s) != group.name)
            }
        };
        let users = classic
            .iter()
            .map(|(name, lb)| (name, &lb.groups))
            .chain(network.iter().map(|(name, lb)| (name, &lb.groups)));
        let live =
            users.filter(|(name, _)| !self.balancers.contains(*name)).map(|(_, groups)| groups);
        ((is_unwanted && self.is_ours(&group.tags)) || self.dead_stack(&group.tags).is_some())
            && !live.chain(machines.iter().map(|m| &m.groups)).any(|ids| ids.contains(&group.id))
    }

    /// Rules go first: a group that another refers to cannot be deleted.
    fn security_groups(&mut self) {
        let groups = self.inventory.groups.clone();
        let (orphans, others): (Vec<_>, Vec<_>) =
            groups.values().partition(|group| self.is_orphan(group));
        for group in others {
            let is_a_nodes =
                self.inventory.machines.iter().any(|machine| machine.groups.contains(&group.id));
            let is_the_clusters = is_a_nodes || self.account.site.cluster.marks(&group.tags);
            for (rule, description) in &group.rules {
                // In a shared group, a rule for a load balancer that exists may be another cluster's.
                let is_gone = |name: &&str| {
                    self.is_dead(name)
                        && (self.balancers.contains(*name)
                            || !self.inventory.network.contains_key(*name))
                };
                let evidence =
                    match (&rule.source, node_rules::balancer_of(description).filter(is_gone)) {
                        (Source::Group(id), _) if orphans.iter().any(|orphan| orphan.id == *id) => {
                            format!("it admits the orphan {id}")
                        }
                        (_, Some(name)) if is_the_clusters => {
                            format!("its description names {name}, which no Service has")
                        }
                        _ => continue,
                    };
                let command = [
                    "ec2",
                    "revoke-security-group-ingress",
                    "--group-id",
                    &group.id,
                    "--ip-permissions",
                    &shorthand(rule),
                ];
                self.add(
                    "security group rule",
                    format!("{rule} in {}", group.id),
                    &evidence,
                    &command,
                );
            }
        }
        for group in orphans {
            let evidence = format!(
                "the cluster owns it, its name {} is for a Service that is gone, and nothing live uses it",
                group.name
            );
            self.add(
                "security group",
                group.id.clone(),
                &evidence,
                &["ec2", "delete-security-group", "--group-id", &group.id],
            );
        }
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
            // Installers give the same cluster tag to the volumes of etcd, which have no such name.
            let (id, tags) = (text(volume.volume_id()), from_ec2_tags(volume.tags()));
            let name = tags.get("CSIVolumeName").or(tags.get("kubernetes.io/created-for/pv/name"));
            let created = volume.create_time.and_then(|time| time.try_into().ok());
            if let Some(name) = name.filter(|_| self.survey.lacks_volume(&id, created)) {
                let evidence = format!(
                    "the cluster owns it, it was made as {name}, it is detached, and no PersistentVolume names it"
                );
                self.add(
                    "volume",
                    id.clone(),
                    &evidence,
                    &["ec2", "delete-volume", "--volume-id", &id],
                );
            }
        }
        Ok(())
    }
}

/// A rule as the AWS CLI takes it.
fn shorthand(rule: &Rule) -> String {
    let ports =
        rule.ports.map(|(from, to)| format!("FromPort={from},ToPort={to},")).unwrap_or_default();
    let source = match &rule.source {
        Source::Range(range) if range.contains(':') => format!("Ipv6Ranges=[{{CidrIpv6={range}}}]"),
        Source::Range(range) => format!("IpRanges=[{{CidrIp={range}}}]"),
        Source::Group(id) => format!("UserIdGroupPairs=[{{GroupId={id}}}]"),
        Source::PrefixList(id) => format!("PrefixListIds=[{{PrefixListId={id}}}]"),
    };
    format!("IpProtocol={},{ports}{source}", rule.protocol)
}
