//! The target groups of network load balancers.

use serde_json::{Value, json};
use tokio::time::Instant;

use super::account::{Account, LoadBalancer, TargetGroup};
use super::classic::settings;
use super::network::{ARN, TARGET, set_attributes};
use super::query::{Answer, Problem, Query, refused, require};

fn set_probe(settings: &mut Query, q: &Query) -> Answer<()> {
    let mut new = settings.clone();
    new.0
        .extend(q.0.clone().into_iter().filter(|(name, _)| name.to_lowercase().contains("health")));
    let interval = new.number("HealthCheckIntervalSeconds", 5..=300)?;
    let timeout = new.number("HealthCheckTimeoutSeconds", 2..=120)?;
    let too_long =
        format!("Health check timeout '{timeout}' must not exceed the interval '{interval}'");
    require(timeout <= interval, "ValidationError", too_long)?;
    new.number("HealthyThresholdCount", 2..=10)?;
    new.number("UnhealthyThresholdCount", 2..=10)?;
    if new.get("HealthCheckProtocol") == Some("TCP") {
        require(q.get("HealthCheckPath").is_none(), "ValidationError", "a TCP probe has no path")?;
        new.0.remove("HealthCheckPath");
    }
    *settings = new;
    Ok(())
}

impl Account {
    pub(super) fn serve_target_groups(&mut self, action: &str, q: &Query, now: Instant) -> Answer {
        let ids: Vec<_> = q.structs("Targets.member").iter().map(|t| t.text("Id")).collect();
        match action {
            "DescribeTargetGroups" => {
                let (user, arns) = (q.get("LoadBalancerArn"), q.list("TargetGroupArns.member"));
                let found = self
                    .target_groups
                    .keys()
                    .filter(|arn| user.is_none() || self.user_of(arn) == user)
                    .filter(|arn| arns.is_empty() || arns.contains(arn));
                let found = found.map(|arn| self.show_group(arn)).collect();
                return q.page("TargetGroups", found, self.page_size.min(400));
            }
            "CreateTargetGroup" => return self.create_group(q),
            "DeleteTargetGroup" => {
                let arn = q.need("TargetGroupArn")?;
                require(self.user_of(&arn).is_none(), "ResourceInUse", &arn)?;
                self.target_groups.remove(&arn);
            }
            "ModifyTargetGroup" => set_probe(&mut self.group(q)?.settings, q)?,
            "DescribeTargetGroupAttributes" | "ModifyTargetGroupAttributes" => {
                return set_attributes(&mut self.group(q)?.attributes, q);
            }
            "DescribeTargetHealth" => return self.target_health(q, now),
            "RegisterTargets" => {
                for id in &ids {
                    let runs = self.instances.get(id).is_some_and(|i| i.state == "running");
                    require(runs, "InvalidTarget", id)?;
                }
                let healthy_at = now + self.slow_states;
                let group = self.group(q)?;
                for id in ids {
                    group.draining.remove(&id);
                    group.members.entry(id).or_insert(healthy_at);
                }
            }
            "DeregisterTargets" => {
                let attributes = self.group(q)?.attributes.clone();
                let draining = self.draining_target(&attributes, now);
                let group = self.group(q)?;
                let leaving = ids.into_iter().filter(|id| group.members.remove(id).is_some());
                group.draining.extend(leaving.map(|id| (id, draining)));
            }
            _ => return Err(Problem::Unknown(format!("elbv2 {action}"))),
        }
        Ok(json!({}))
    }

    /// A listener is about to forward to the group.
    pub(super) fn attach_group(&mut self, arn: &str, now: Instant) {
        if self.probes_attached_only && self.user_of(arn).is_none() {
            let members = self.target_groups.get_mut(arn).unwrap().members.values_mut();
            members.for_each(|healthy_at| *healthy_at = now + self.slow_states);
        }
    }

    pub(super) fn group(&mut self, q: &Query) -> Answer<&mut TargetGroup> {
        let arn = q.need("TargetGroupArn")?;
        self.target_groups.get_mut(&arn).ok_or_else(|| refused("TargetGroupNotFound", arn))
    }

    pub(super) fn user_of(&self, group: &str) -> Option<&str> {
        let uses = |lb: &&LoadBalancer| lb.listeners.values().any(|l| l.get(TARGET) == Some(group));
        self.network.values().find(uses).map(|lb| lb.arn.as_str())
    }

    fn create_group(&mut self, q: &Query) -> Answer {
        let name = q.need("Name")?;
        require(name.len() <= 32, "ValidationError", &name)?;
        let mut wanted = settings(&[
            ("TargetGroupName", &name),
            ("Port", &q.need("Port")?),
            ("Protocol", &q.need("Protocol")?),
            ("VpcId", &q.need("VpcId")?),
            ("TargetType", q.get("TargetType").unwrap_or("instance")),
            ("HealthCheckProtocol", "TCP"),
            ("HealthCheckPort", "traffic-port"),
            ("HealthCheckIntervalSeconds", "30"),
            ("HealthCheckTimeoutSeconds", "10"),
            ("HealthyThresholdCount", "5"),
            ("UnhealthyThresholdCount", "2"),
        ]);
        set_probe(&mut wanted, q)?;
        let new_arn = format!("{ARN}:targetgroup/{name}/{:016x}", self.serial());
        let old =
            self.target_groups.iter().find(|(_, g)| g.settings.text("TargetGroupName") == name);
        require(
            old.is_none_or(|(_, old)| old.settings == wanted),
            "DuplicateTargetGroupName",
            &name,
        )?;
        let arn = old.map_or(new_arn, |(arn, _)| arn.clone());
        let attributes = settings(&[
            ("preserve_client_ip.enabled", "true"),
            ("proxy_protocol_v2.enabled", "false"),
            ("deregistration_delay.timeout_seconds", "300"),
            ("deregistration_delay.connection_termination.enabled", "false"),
            ("load_balancing.cross_zone.enabled", "use_load_balancer_configuration"),
            ("stickiness.enabled", "false"),
            ("stickiness.type", "source_ip"),
            ("target_group_health.dns_failover.minimum_healthy_targets.percentage", "off"),
        ]);
        let (members, draining) = Default::default();
        let group = TargetGroup { settings: wanted, attributes, members, draining };
        self.target_groups.entry(arn.clone()).or_insert(group);
        self.add_tags(&arn, q.pairs("Tags.member"));
        Ok(json!({"TargetGroups": [self.show_group(&arn)]}))
    }

    fn show_group(&self, arn: &str) -> Value {
        let mut group = json!(self.target_groups[arn].settings.0);
        group["TargetGroupArn"] = arn.into();
        group["LoadBalancerArns"] = self.user_of(arn).into_iter().collect();
        group
    }
}
