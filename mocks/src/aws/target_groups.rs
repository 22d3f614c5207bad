//! The target groups of network load balancers.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::account::{Account, LoadBalancer, TargetGroup};
use super::classic::settings;
use super::network::{ARN, TARGET, set_attributes};
use super::query::{Answer, Problem, Query, refused, require};

const MATCHER: &str = "Matcher.HttpCode";
pub(super) const ENDS_UNHEALTHY: &str =
    "target_health_state.unhealthy.connection_termination.enabled";
const MAX_TARGETS: usize = 1000;

fn set_probe(settings: &mut Query, q: &Query) -> Answer<()> {
    let mut new = settings.clone();
    new.0.extend(
        q.0.clone()
            .into_iter()
            .filter(|(name, _)| name.to_lowercase().contains("health") || name == MATCHER),
    );
    let interval = new.number("HealthCheckIntervalSeconds", 5..=300)?;
    let timeout = new.number("HealthCheckTimeoutSeconds", 2..=120)?;
    let too_long =
        format!("Health check timeout '{timeout}' must not exceed the interval '{interval}'");
    require(timeout <= interval, "ValidationError", too_long)?;
    new.number("HealthyThresholdCount", 2..=10)?;
    new.number("UnhealthyThresholdCount", 2..=10)?;
    if new.get("HealthCheckProtocol") == Some("TCP") {
        require(q.get("HealthCheckPath").is_none(), "ValidationError", "a TCP probe has no path")?;
        require(q.get(MATCHER).is_none(), "ValidationError", "a TCP probe has no matcher")?;
        new.0.remove("HealthCheckPath");
        new.0.remove(MATCHER);
    }
    *settings = new;
    Ok(())
}

impl Account {
    pub(super) fn serve_target_groups(&mut self, action: &str, q: &Query, now: Instant) -> Answer {
        let targets = q.structs("Targets.member");
        let keys = |group: &TargetGroup| -> Vec<_> {
            targets.iter().map(|it| group.key(&it.text("Id"), it.get("Port"))).collect()
        };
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
                let kind = self.group(q)?.settings.clone();
                targets.iter().try_for_each(|target| self.check_member(&kind, target))?;
                let healthy_at = now + self.slow_states;
                let group = self.group(q)?;
                require(
                    group.members.len() + targets.len() <= MAX_TARGETS
                        || kind.get("TargetType") != Some("ip"),
                    "TooManyTargets",
                    MAX_TARGETS,
                )?;
                for key in keys(group) {
                    group.draining.remove(&key);
                    group.members.entry(key).or_insert(healthy_at);
                }
            }
            "DeregisterTargets" => {
                let attributes = self.group(q)?.attributes.clone();
                let draining = self.draining_target(&attributes, now);
                let group = self.group(q)?;
                let leaving =
                    keys(group).into_iter().filter(|id| group.members.remove(id).is_some());
                group.draining.extend(leaving.map(|id| (id, draining)));
            }
            _ => return Err(Problem::Unknown(format!("elbv2 {action}"))),
        }
        Ok(json!({}))
    }

    /// Validates a target. An IP outside the VPC's subnets must be registered with the `all`
    /// zone, and no other IP may be.
    fn check_member(&self, kind: &Query, target: &Query) -> Answer<()> {
        let id = target.text("Id");
        if kind.get("TargetType") != Some("ip") {
            let runs = self.instances.get(&id).is_some_and(|i| i.state == "running");
            return require(runs, "InvalidTarget", id);
        }
        let address: IpAddr = id.parse().map_err(|_| refused("ValidationError", &id))?;
        let is_of_family = address.is_ipv6() == (kind.get("IpAddressType") == Some("ipv6"));
        require(is_of_family, "ValidationError", format!("{id} is of the other family"))?;
        let mut ranges = self.subnets.values().flat_map(|it| [&it.cidr, &it.ipv6_cidr]);
        let is_inside =
            ranges.any(|range| range.parse().is_ok_and(|it: IpNet| it.contains(&address)));
        let is_private = match address {
            IpAddr::V4(it) => it.is_private() || matches!(it.octets(), [100, 64..128, ..]),
            IpAddr::V6(_) => true,
        };
        require(is_inside || is_private, "InvalidTarget", format!("{id} is publicly routable"))?;
        let has_no_zone = target.get("AvailabilityZone") == Some("all");
        require(is_inside != has_no_zone, "ValidationError", format!("the zone of {id} is wrong"))
    }

    /// Called when a listener is about to forward to the target group.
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
        if q.get("IpAddressType") == Some("ipv6") {
            wanted.0.insert("IpAddressType".into(), "ipv6".into());
        }
        set_probe(&mut wanted, q)?;
        let shows_clients = q.get("TargetType") != Some("ip") || q.text("Protocol").contains("UDP");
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
            ("preserve_client_ip.enabled", &shows_clients.to_string()),
            ("proxy_protocol_v2.enabled", "false"),
            ("deregistration_delay.timeout_seconds", "300"),
            ("deregistration_delay.connection_termination.enabled", "false"),
            ("load_balancing.cross_zone.enabled", "use_load_balancer_configuration"),
            (ENDS_UNHEALTHY, "true"),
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
        let codes = group.as_object_mut().unwrap().remove(MATCHER);
        if group["HealthCheckProtocol"] != "TCP" {
            group["Matcher"] = json!({"HttpCode": codes.unwrap_or("200-399".into())});
        }
        group["TargetGroupArn"] = arn.into();
        group["LoadBalancerArns"] = self.user_of(arn).into_iter().collect();
        group
    }
}
