//! Orphaned security groups, and the rules that other groups have for orphans.

use cloud_api::{Orphan, OrphanCheck, Uid};

use super::aws_cli::literal;
use super::{Search, adoptable};
use crate::load_balancers::groups::{Group, Rule, Source};
use crate::load_balancers::{names, node_rules};

impl Search<'_> {
    /// Rules come first, since EC2 deletes no group that a rule refers to. Nor does it delete one
    /// that is in use, so a group needs no check.
    pub(super) fn security_groups(&mut self) {
        let groups = self.inventory.groups.values().map(|group| &**group);
        let (orphans, others): (Vec<_>, Vec<_>) = groups.partition(|group| self.is_orphan(group));
        for group in others {
            for (rule, description) in &group.rules {
                let admits = |source: &&&Group| rule.source == Source::Group(source.id.clone());
                let orphan = match orphans.iter().find(admits) {
                    Some(source) => Some(self.rule_for_group(group, rule, source)),
                    None => self.rule_for_node_port(group, rule, description),
                };
                self.found.extend(orphan);
            }
        }
        for group in orphans {
            let evidence = format!(
                "the cluster owns it, its name {} is for a Service that no longer exists, and it is \
                 unused",
                group.name
            );
            let command = ["ec2", "delete-security-group", "--group-id", &group.id];
            let orphan = self.cli.orphan("security group", &group.id, &evidence, &command);
            self.found.push(self.caution_if_external(orphan, group));
        }
    }

    fn is_orphan(&self, group: &Group) -> bool {
        let is_unwanted = match group.name.strip_prefix(names::CLASSIC_GROUP) {
            Some(name) if Uid::is_cloud_name(name) => self.is_dead(name),
            _ => {
                let mut services = self.survey.cluster.services.values();
                names::is_hashed(&group.name)
                    && services.all(|it| names::network_group(&self.account.site, it) != group.name)
            }
        };
        let classic = self.inventory.classic.iter().map(|(name, lb)| (name, &lb.groups));
        let network = self.inventory.network.iter().map(|(name, lb)| (name, &lb.groups));
        let mut live = classic.chain(network).filter(|(name, _)| !self.balancers.contains(*name));
        let is_used = live.any(|(_, ids)| ids.contains(&group.id)) || self.is_on_a_node(group);
        ((is_unwanted && self.is_ours(&group.tags)) || self.dead_stack(&group.tags).is_some())
            && !is_used
    }

    fn is_on_a_node(&self, group: &Group) -> bool {
        self.inventory.machines.iter().any(|machine| machine.groups.contains(&group.id))
    }

    fn caution_if_external(&self, orphan: Orphan, group: &Group) -> Orphan {
        match self.dead_stack(&group.tags) {
            Some(stack) => adoptable(orphan, stack),
            None => orphan,
        }
    }

    /// An annotation can put `source` on a new Service's load balancer, which then needs the rule.
    fn rule_for_group(&self, group: &Group, rule: &Rule, source: &Group) -> Orphan {
        let check = |api, list: &str| {
            let query = format!("!contains({list}[].SecurityGroups[], {})", literal(&*source.id));
            let otherwise = format!("a load balancer has {}", source.id);
            self.cli.check(&[api, "describe-load-balancers"], &query, otherwise)
        };
        let checks = [check("elb", "LoadBalancerDescriptions"), check("elbv2", "LoadBalancers")];
        let orphan = self.revoke(group, rule, &format!("it admits the orphan {}", source.id));
        self.caution_if_external(orphan.only_if(checks), source)
    }

    fn rule_for_node_port(&self, group: &Group, rule: &Rule, description: &str) -> Option<Orphan> {
        let nlb = node_rules::balancer_of(description).filter(|name| self.is_dead(name))?;
        // In a shared group, a rule for an NLB that exists may be another cluster's.
        let is_gone = self.balancers.contains(nlb) || !self.inventory.network.contains_key(nlb);
        let is_clusters = self.is_on_a_node(group) || self.account.site.cluster.marks(&group.tags);
        if !is_gone || !is_clusters {
            return None;
        }
        let evidence = format!("its description names {nlb}, which no Service has");
        let orphan = self.revoke(group, rule, &evidence);
        Some(match rule.ports {
            Some(ports) => orphan.only_if([self.no_target_group_on(ports)]),
            None => orphan.with_caution("it covers all ports, so a new Service may rely on it"),
        })
    }

    /// A new Service that gets the same node port needs the very same rule.
    fn no_target_group_on(&self, (from, to): (i32, i32)) -> OrphanCheck {
        let within = |port: &str| format!("({port} >= `{from}` && {port} <= `{to}`)");
        let query = format!(
            "!(TargetGroups[?VpcId == {} && ({} || {})])",
            literal(&*self.account.site.vpc),
            within("Port"),
            within("to_number(HealthCheckPort)")
        );
        self.cli.check(&["elbv2", "describe-target-groups"], &query, "a target group uses its port")
    }

    fn revoke(&self, group: &Group, rule: &Rule, evidence: &str) -> Orphan {
        let permission = shorthand(rule);
        let command = [
            "ec2",
            "revoke-security-group-ingress",
            "--group-id",
            &group.id,
            "--ip-permissions",
            &permission,
        ];
        self.cli.orphan(
            "security group rule",
            format!("{rule} in {}", group.id),
            evidence,
            &command,
        )
    }
}

/// A rule in the AWS CLI's shorthand syntax.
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
