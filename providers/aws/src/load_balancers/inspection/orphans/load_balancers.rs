//! Orphaned load balancers and target groups.

use std::collections::BTreeMap;

use cloud_api::{Orphan, Result, Tags, Uid};

use super::{Search, adoptable};
use crate::load_balancers::network::{Network, TargetGroup};
use crate::load_balancers::observe::TAGGED_PER_CALL;
use crate::load_balancers::{classic, names, network};

impl Search<'_> {
    /// The Service that we or Go created a resource for.
    fn owner<'a>(&self, tags: Option<&'a Tags>) -> Option<&'a String> {
        tags.filter(|tags| self.is_ours(tags))?.get(names::SERVICE_TAG)
    }

    async fn tags_by_arn(&self, arns: Vec<String>) -> Result<BTreeMap<String, Tags>> {
        let mut tags = BTreeMap::new();
        for batch in arns.chunks(TAGGED_PER_CALL) {
            tags.extend(network::tags(&self.account.apis, batch).await?);
        }
        Ok(tags)
    }

    /// A UID is never reused, so these need no check.
    pub(super) async fn load_balancers(&mut self) -> Result<()> {
        let evidence = |service: &str| {
            format!(
                "the cluster owns it, it was created for {service}, and no Service has the UID in \
                 its name"
            )
        };
        let inventory = self.inventory;
        let dead: Vec<_> =
            inventory.classic.keys().filter(|it| self.is_dead(it)).cloned().collect();
        for batch in dead.chunks(TAGGED_PER_CALL) {
            for (name, tags) in classic::tags(&self.account.apis, batch).await? {
                let Some(service) = self.owner(Some(&tags)) else { continue };
                let command = ["elb", "delete-load-balancer", "--load-balancer-name", &name];
                let kind = "classic load balancer";
                self.found.push(self.cli.orphan(kind, &name, &evidence(service), &command));
                self.balancers.insert(name);
            }
        }
        let dead: Vec<_> = inventory.network.values().filter(|it| self.is_dead(&it.name)).collect();
        let tags = self.tags_by_arn(dead.iter().map(|nlb| nlb.arn.clone()).collect()).await?;
        for nlb in dead {
            let Some(service) = self.owner(tags.get(&nlb.arn)) else { continue };
            self.found.push(self.nlb(nlb, &evidence(service)));
            self.balancers.insert(nlb.name.clone());
        }
        Ok(())
    }

    pub(super) async fn target_groups(&mut self) -> Result<()> {
        for (group, tags) in self.unused_target_groups().await? {
            let Some(service) = self.owner(Some(&tags)) else { continue };
            // An existing Service may be about to attach it.
            if group.balancer.is_none() && self.survey.has_service(service) {
                continue;
            }
            let evidence = format!(
                "the cluster owns it, it was created for {service}, and no Service's load balancer \
                 uses it"
            );
            self.found.push(self.target_group(&group, &evidence));
        }
        Ok(())
    }

    pub(super) async fn external_load_balancers(&mut self) -> Result<()> {
        let evidence =
            |stack: &str| format!("it is tagged for {stack}, and no Service has that name");
        let inventory = self.inventory;
        let nlbs = || inventory.network.values().filter(|nlb| !Uid::is_cloud_name(&nlb.name));
        let tags = self.tags_by_arn(nlbs().map(|nlb| nlb.arn.clone()).collect()).await?;
        for nlb in nlbs() {
            let Some(stack) = tags.get(&nlb.arn).and_then(|it| self.dead_stack(it)) else {
                continue;
            };
            self.found.push(adoptable(self.nlb(nlb, &evidence(stack)), stack));
            self.balancers.insert(nlb.name.clone());
        }
        for (group, tags) in self.unused_target_groups().await? {
            let Some(stack) = self.dead_stack(&tags) else { continue };
            self.found.push(adoptable(self.target_group(&group, &evidence(stack)), stack));
        }
        Ok(())
    }

    /// Those that are unattached, or attached to an orphan found so far.
    async fn unused_target_groups(&self) -> Result<Vec<(TargetGroup, Tags)>> {
        let is_unused = |group: &&TargetGroup| {
            group.name.starts_with("k8s-")
                && group.balancer.as_ref().is_none_or(|name| self.balancers.contains(name))
        };
        let groups: Vec<_> = self.inventory.target_groups.iter().filter(is_unused).collect();
        let mut tags = self.tags_by_arn(groups.iter().map(|it| it.arn.clone()).collect()).await?;
        Ok(groups.into_iter().filter_map(|it| Some((it.clone(), tags.remove(&it.arn)?))).collect())
    }

    fn nlb(&self, nlb: &Network, evidence: &str) -> Orphan {
        let command = ["elbv2", "delete-load-balancer", "--load-balancer-arn", &nlb.arn];
        self.cli.orphan("network load balancer", &nlb.name, evidence, &command)
    }

    /// Its name has no UID in it, so a new Service of the same name and node port reuses it.
    fn target_group(&self, group: &TargetGroup, evidence: &str) -> Orphan {
        let check = self.cli.check(
            &["elbv2", "describe-target-groups", "--target-group-arns", &group.arn],
            "!(TargetGroups[0].LoadBalancerArns)",
            "a load balancer uses it",
        );
        let command = ["elbv2", "delete-target-group", "--target-group-arn", &group.arn];
        self.cli.orphan("target group", &group.name, evidence, &command).only_if([check])
    }
}
