//! The API of network load balancers.

use serde_json::{Value, json};
use tokio::time::Instant;

use super::account::{Account, LoadBalancer, REGION, VPC};
use super::classic::{key_values, settings};
use super::listeners::check_target;
use super::query::{Answer, Problem, Query, refused, require};

pub(super) const TARGET: &str = "DefaultActions.member.1.TargetGroupArn";
pub(super) const PROTECTION: &str = "deletion_protection.enabled";
pub(super) const ADDRESS_TYPE: &str = "IpAddressType";
pub(super) const SOURCE_NAT: &str = "EnablePrefixForIpv6SourceNat";
const PRIVATE_LINK: &str = "EnforceSecurityGroupInboundRulesOnPrivateLinkTraffic";
/// Each setting of a load balancer with its default.
const DEFAULTS: [(&str, &str); 3] =
    [(ADDRESS_TYPE, "ipv4"), (SOURCE_NAT, "off"), (PRIVATE_LINK, "on")];
pub(super) const ARN: &str = "arn:aws:elasticloadbalancing:us-east-1:123456789012";

/// A listener's ARN is made of its load balancer's and its port.
pub(super) fn listener_arn(lb: &LoadBalancer, port: u16) -> String {
    format!("{}/{port}", lb.arn.replace(":loadbalancer/", ":listener/"))
}

pub(super) fn set_attributes(attributes: &mut Query, q: &Query) -> Answer {
    for (key, value) in q.pairs("Attributes.member") {
        require(attributes.0.insert(key.clone(), value).is_some(), "ValidationError", key)?;
    }
    Ok(json!({"Attributes": key_values(attributes.0.clone())}))
}

fn take_settings(lb: &mut LoadBalancer, q: &Query) {
    for (name, default) in DEFAULTS {
        lb.settings.0.extend(q.get(name).map(|value| (name.into(), value.into())));
        lb.settings.0.retain(|key, value| key != name || value != default);
    }
}

impl Account {
    pub(super) fn elbv2(&mut self, action: &str, q: &Query, now: Instant) -> Answer {
        let limit = self.page_size.min(400);
        match action {
            "DescribeLoadBalancers" => {
                let names = q.list("Names.member");
                for name in &names {
                    require(self.network.contains_key(name), "LoadBalancerNotFound", name)?;
                }
                let found =
                    self.network.keys().filter(|name| names.is_empty() || names.contains(name));
                return q.page(
                    "LoadBalancers",
                    found.map(|name| self.show_network(name, now)).collect(),
                    limit,
                );
            }
            "CreateLoadBalancer" => return self.create_network(q, now),
            "DeleteLoadBalancer" => {
                let arn = q.need("LoadBalancerArn")?;
                if let Ok(lb) = self.by_arn(q) {
                    let protected = lb.attributes.get(PROTECTION) == Some("true");
                    let why = format!(
                        "Load balancer '{arn}' cannot be deleted because deletion protection is enabled"
                    );
                    require(!protected, "OperationNotPermitted", why)?;
                    let why = format!(
                        "Load balancer '{arn}' cannot be deleted because it is currently associated with another service"
                    );
                    require(!lb.has_endpoint_service, "ResourceInUse", why)?;
                }
                let deleted = self.network.extract_if(.., |_, lb| lb.arn == arn).next();
                self.release(deleted.map(|(_, lb)| lb), now);
            }
            "DescribeLoadBalancerAttributes" | "ModifyLoadBalancerAttributes" => {
                return set_attributes(&mut self.by_arn(q)?.attributes, q);
            }
            "SetSecurityGroups" | "SetSubnets" | "SetIpAddressType" => {
                let mut lb = self.by_arn(q)?.clone();
                if action == "SetSecurityGroups" {
                    let why = "it was made without groups";
                    require(!lb.groups.is_empty(), "InvalidConfigurationRequest", why)?;
                    lb.groups = q.list("SecurityGroups.member");
                } else if action == "SetSubnets" {
                    lb.mappings = q.structs("SubnetMappings.member");
                    lb.subnets = lb.mappings.iter().map(|it| it.text("SubnetId")).collect();
                }
                take_settings(&mut lb, q);
                self.check_network(&lb)?;
                *self.by_arn(q)? = lb;
            }
            "DescribeTags" => {
                let arns = q.list("ResourceArns.member");
                require((1..=20).contains(&arns.len()), "ValidationError", "1 to 20 ARNs")?;
                for arn in &arns {
                    if arn.contains(":targetgroup/") {
                        require(self.target_groups.contains_key(arn), "TargetGroupNotFound", arn)?;
                    } else if arn.contains(":loadbalancer/") {
                        self.by_arn(&settings(&[("LoadBalancerArn", arn)]))?;
                    }
                }
                let tags = arns
                    .iter()
                    .map(|arn| json!({"ResourceArn": arn, "Tags": key_values(self.tags_of(arn))}));
                return Ok(json!({"TagDescriptions": Vec::from_iter(tags)}));
            }
            "AddTags" => self.add_tags(&q.need("ResourceArns.member.1")?, q.pairs("Tags.member")),
            _ => return self.serve_listeners(action, q, now),
        }
        Ok(json!({}))
    }

    fn check_network(&self, lb: &LoadBalancer) -> Answer<()> {
        let fits = lb.settings.get(ADDRESS_TYPE).is_some() || lb.settings.get(SOURCE_NAT).is_none();
        require(
            fits,
            "InvalidConfigurationRequest",
            "source NAT needs a dual-stack load balancer",
        )?;
        for listener in lb.listeners.values() {
            check_target(
                lb,
                &listener.text("Protocol"),
                &self.target_groups[&listener.text(TARGET)],
            )?;
        }
        self.check_placement(lb)
    }

    pub(super) fn by_arn(&mut self, q: &Query) -> Answer<&mut LoadBalancer> {
        let arn = q.need("LoadBalancerArn")?;
        self.network
            .values_mut()
            .find(|lb| lb.arn == arn)
            .ok_or_else(|| refused("LoadBalancerNotFound", arn))
    }

    fn create_network(&mut self, q: &Query, now: Instant) -> Answer {
        let (name, serial) = (q.need("Name")?, self.serial());
        if q.get("Type") != Some("network") {
            return Err(Problem::Unknown("an application load balancer".into()));
        }
        require(name.len() <= 32, "ValidationError", &name)?;
        let mut lb = LoadBalancer {
            arn: format!("{ARN}:loadbalancer/net/{name}/{serial:016x}"),
            hostname: format!("{name}-{serial:016x}.elb.{REGION}.{}", self.domain),
            active_at: (!self.slow_states.is_zero()).then(|| now + self.slow_states),
            mappings: q.structs("SubnetMappings.member"),
            scheme: q.get("Scheme").unwrap_or("internet-facing").into(),
            subnets: q
                .structs("SubnetMappings.member")
                .iter()
                .map(|m| m.text("SubnetId"))
                .collect(),
            groups: q.list("SecurityGroups.member"),
            attributes: settings(&[
                ("load_balancing.cross_zone.enabled", "false"),
                ("access_logs.s3.enabled", "false"),
                ("access_logs.s3.bucket", ""),
                ("access_logs.s3.prefix", ""),
                (PROTECTION, "false"),
            ]),
            ..LoadBalancer::default()
        };
        take_settings(&mut lb, q);
        self.check_network(&lb)?;
        self.check_room(&lb.subnets)?;
        self.has_elb_role = true;
        let kept = self.network.entry(name.clone()).or_insert(lb.clone()).clone();
        require(
            kept.scheme == lb.scheme && kept.subnets == lb.subnets && kept.settings == lb.settings,
            "DuplicateLoadBalancerName",
            &name,
        )?;
        self.add_tags(&kept.arn, q.pairs("Tags.member"));
        Ok(json!({"LoadBalancers": [self.show_network(&name, now)]}))
    }

    fn show_network(&self, name: &str, now: Instant) -> Value {
        let lb = &self.network[name];
        let active = lb.active_at.is_none_or(|moment| self.has_come(moment, name, now));
        let state = if active { "active" } else { "provisioning" };
        let zones = lb.subnets.iter().map(|id| {
            let mapping = lb.mappings.iter().find(|it| it.get("SubnetId") == Some(id));
            let given = |name| mapping.and_then(|mapping| mapping.get(name));
            let address = json!({"AllocationId": given("AllocationId"),
                "PrivateIPv4Address": given("PrivateIPv4Address"), "IPv6Address": given("IPv6Address")});
            json!({"SubnetId": id, "ZoneName": self.subnets[id].zone, "LoadBalancerAddresses": [address]})
        });
        let mut shown = json!({"LoadBalancerArn": lb.arn, "LoadBalancerName": name,
            "DNSName": lb.hostname, "Scheme": lb.scheme, "Type": "network", "VpcId": VPC,
            "State": {"Code": state}, "AvailabilityZones": Vec::from_iter(zones),
            "SecurityGroups": lb.groups});
        for (name, default) in DEFAULTS {
            shown[name] = lb.settings.get(name).unwrap_or(default).into();
        }
        shown
    }
}
