//! The API of network load balancers.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::account::{Account, LoadBalancer, REGION, TargetGroup, VPC};
use super::classic::{key_values, settings};
use super::query::{Answer, Problem, Query, refused, require};

pub(super) const TARGET: &str = "DefaultActions.member.1.TargetGroupArn";
const DRAINING: Duration = Duration::from_secs(300);
const ARN: &str = "arn:aws:elasticloadbalancing:us-east-1:123456789012";

/// A listener's ARN is made of its load balancer's and its port.
pub(super) fn listener_arn(lb: &LoadBalancer, port: u16) -> String {
    format!("{}/{port}", lb.arn.replace(":loadbalancer/", ":listener/"))
}

fn set_attributes(attributes: &mut Query, q: &Query) -> Answer {
    for (key, value) in q.pairs("Attributes.member") {
        require(attributes.0.insert(key.clone(), value).is_some(), "ValidationError", key)?;
    }
    Ok(json!({"Attributes": key_values(attributes.0.clone())}))
}

fn set_probe(settings: &mut Query, q: &Query) -> Answer<()> {
    let mut new = settings.clone();
    new.0
        .extend(q.0.clone().into_iter().filter(|(name, _)| name.to_lowercase().contains("health")));
    new.number("HealthCheckIntervalSeconds", 5..=300)?;
    new.number("HealthCheckTimeoutSeconds", 2..=120)?;
    new.number("HealthyThresholdCount", 2..=10)?;
    new.number("UnhealthyThresholdCount", 2..=10)?;
    let tcp = new.get("HealthCheckProtocol") == Some("TCP");
    require(
        !tcp || new.get("HealthCheckPath").is_none(),
        "ValidationError",
        "a TCP probe has no path",
    )?;
    *settings = new;
    Ok(())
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
                    found.map(|name| self.show_network(name)).collect(),
                    limit,
                );
            }
            "CreateLoadBalancer" => return self.create_network(q),
            "DeleteLoadBalancer" => {
                let arn = q.need("LoadBalancerArn")?;
                let deleted = self.network.extract_if(.., |_, lb| lb.arn == arn).next();
                self.release(deleted.map(|(_, lb)| lb), now);
            }
            "DescribeLoadBalancerAttributes" | "ModifyLoadBalancerAttributes" => {
                return set_attributes(&mut self.by_arn(q)?.attributes, q);
            }
            "SetSecurityGroups" => {
                let mut lb = self.by_arn(q)?.clone();
                require(
                    !lb.groups.is_empty(),
                    "InvalidConfigurationRequest",
                    "it was made without groups",
                )?;
                lb.groups = q.list("SecurityGroups.member");
                self.check_placement(&lb)?;
                *self.by_arn(q)? = lb;
            }
            "DescribeTags" => {
                let arns = q.list("ResourceArns.member");
                require((1..=20).contains(&arns.len()), "ValidationError", "1 to 20 ARNs")?;
                let tags = arns
                    .iter()
                    .map(|arn| json!({"ResourceArn": arn, "Tags": key_values(self.tags_of(arn))}));
                return Ok(json!({"TagDescriptions": Vec::from_iter(tags)}));
            }
            "AddTags" => self.add_tags(&q.need("ResourceArns.member.1")?, q.pairs("Tags.member")),
            "DescribeListeners" => {
                let lb = self.by_arn(q)?;
                return q.page(
                    "Listeners",
                    lb.listeners.keys().map(|&port| show_listener(lb, port)).collect(),
                    limit,
                );
            }
            "CreateListener" | "ModifyListener" | "DeleteListener" => {
                return self.edit_listener(action, q);
            }
            "DescribeTargetGroups" => {
                let (user, arns) = (q.get("LoadBalancerArn"), q.list("TargetGroupArns.member"));
                let found = self
                    .target_groups
                    .keys()
                    .filter(|arn| user.is_none() || self.user_of(arn) == user)
                    .filter(|arn| arns.is_empty() || arns.contains(arn));
                return q.page(
                    "TargetGroups",
                    found.map(|arn| self.show_group(arn)).collect(),
                    limit,
                );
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
            "DescribeTargetHealth" => {
                let group = self.group(q)?;
                group.draining.retain(|id, until| *until > now && !group.members.contains(id));
                let targets = group.members.iter().chain(group.draining.keys()).map(|id| {
                    let state = if group.members.contains(id) { "healthy" } else { "draining" };
                    json!({"Target": {"Id": id, "Port": group.settings.get("Port")}, "TargetHealth": {"State": state}})
                });
                return Ok(json!({"TargetHealthDescriptions": Vec::from_iter(targets)}));
            }
            "RegisterTargets" | "DeregisterTargets" => {
                let ids: Vec<_> =
                    q.structs("Targets.member").iter().map(|target| target.text("Id")).collect();
                if action == "RegisterTargets" {
                    for id in &ids {
                        require(
                            self.instances.get(id).is_some_and(|i| i.state == "running"),
                            "InvalidTarget",
                            id,
                        )?;
                    }
                    self.group(q)?.members.extend(ids);
                } else {
                    let group = self.group(q)?;
                    let leaving = ids.into_iter().filter(|id| group.members.remove(id));
                    group.draining.extend(leaving.map(|id| (id, now + DRAINING)));
                }
            }
            _ => return Err(Problem::Unknown(format!("elbv2 {action}"))),
        }
        Ok(json!({}))
    }

    fn by_arn(&mut self, q: &Query) -> Answer<&mut LoadBalancer> {
        let arn = q.need("LoadBalancerArn")?;
        self.network
            .values_mut()
            .find(|lb| lb.arn == arn)
            .ok_or_else(|| refused("LoadBalancerNotFound", arn))
    }

    fn group(&mut self, q: &Query) -> Answer<&mut TargetGroup> {
        let arn = q.need("TargetGroupArn")?;
        self.target_groups.get_mut(&arn).ok_or_else(|| refused("TargetGroupNotFound", arn))
    }

    fn user_of(&self, group: &str) -> Option<&str> {
        let uses = |lb: &&LoadBalancer| lb.listeners.values().any(|l| l.get(TARGET) == Some(group));
        self.network.values().find(uses).map(|lb| lb.arn.as_str())
    }

    fn create_network(&mut self, q: &Query) -> Answer {
        let (name, serial) = (q.need("Name")?, self.serial());
        if q.get("Type") != Some("network") {
            return Err(Problem::Unknown("an application load balancer".into()));
        }
        let lb = LoadBalancer {
            arn: format!("{ARN}:loadbalancer/net/{name}/{serial:016x}"),
            hostname: format!("{name}-{serial:016x}.elb.{REGION}.{}", self.domain),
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
            ]),
            ..LoadBalancer::default()
        };
        self.check_placement(&lb)?;
        let kept = self.network.entry(name.clone()).or_insert(lb.clone()).clone();
        require(
            kept.scheme == lb.scheme && kept.subnets == lb.subnets,
            "DuplicateLoadBalancerName",
            &name,
        )?;
        self.add_tags(&kept.arn, q.pairs("Tags.member"));
        Ok(json!({"LoadBalancers": [self.show_network(&name)]}))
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
        ]);
        let (members, draining) = Default::default();
        let group = TargetGroup { settings: wanted, attributes, members, draining };
        self.target_groups.entry(arn.clone()).or_insert(group);
        self.add_tags(&arn, q.pairs("Tags.member"));
        Ok(json!({"TargetGroups": [self.show_group(&arn)]}))
    }

    fn edit_listener(&mut self, action: &str, q: &Query) -> Answer {
        let mut listener = q.clone();
        let is_setting = |name: &str| {
            !["Action", "Version"].contains(&name)
                && !name.starts_with("Tags.")
                && !name.ends_with("erArn")
        };
        listener.0.retain(|name, _| is_setting(name));
        let (mut lb, port) = if action == "CreateListener" {
            (self.by_arn(q)?.clone(), q.number("Port", 1..=65535)? as u16)
        } else {
            let arn = q.need("ListenerArn")?;
            let mut all = self
                .network
                .values()
                .flat_map(|lb| lb.listeners.keys().map(move |&port| (lb, port)));
            let found = all.find(|&(lb, port)| listener_arn(lb, port) == arn);
            let (lb, port) = found.ok_or_else(|| refused("ListenerNotFound", &arn))?;
            listener.0 = lb.listeners[&port].0.clone().into_iter().chain(listener.0).collect();
            (lb.clone(), port)
        };
        let old = lb.listeners.remove(&port);
        let mut answer = json!({});
        if action != "DeleteListener" {
            require(
                action == "ModifyListener" || old.is_none_or(|old| old == listener),
                "DuplicateListener",
                port,
            )?;
            let target = listener.need(TARGET)?;
            require(self.target_groups.contains_key(&target), "TargetGroupNotFound", &target)?;
            require(
                self.user_of(&target).is_none_or(|user| user == lb.arn),
                "TargetGroupAssociationLimit",
                &target,
            )?;
            if listener.need("Protocol")? == "TLS" {
                listener.need("Certificates.member.1.CertificateArn")?;
                listener.0.entry("SslPolicy".into()).or_insert("ELBSecurityPolicy-2016-08".into());
            } else {
                listener
                    .0
                    .retain(|name, _| name != "SslPolicy" && !name.starts_with("Certificates"));
            }
            lb.listeners.insert(port, listener);
            self.add_tags(&listener_arn(&lb, port), q.pairs("Tags.member"));
            answer = json!({"Listeners": [show_listener(&lb, port)]});
        }
        let owner = settings(&[("LoadBalancerArn", &lb.arn)]);
        *self.by_arn(&owner)? = lb;
        Ok(answer)
    }

    fn show_network(&self, name: &str) -> Value {
        let lb = &self.network[name];
        let zones =
            lb.subnets.iter().map(|id| json!({"SubnetId": id, "ZoneName": self.subnets[id].zone}));
        json!({"LoadBalancerArn": lb.arn, "LoadBalancerName": name, "DNSName": lb.hostname,
            "Scheme": lb.scheme, "Type": "network", "VpcId": VPC, "State": {"Code": "active"},
            "AvailabilityZones": Vec::from_iter(zones), "SecurityGroups": lb.groups})
    }

    fn show_group(&self, arn: &str) -> Value {
        let mut group = json!(self.target_groups[arn].settings.0);
        group["TargetGroupArn"] = arn.into();
        group["LoadBalancerArns"] = self.user_of(arn).into_iter().collect();
        group
    }
}

fn show_listener(lb: &LoadBalancer, port: u16) -> Value {
    let listener = &lb.listeners[&port];
    json!({"ListenerArn": listener_arn(lb, port), "LoadBalancerArn": lb.arn, "Port": port,
        "Protocol": listener.get("Protocol"), "SslPolicy": listener.get("SslPolicy"),
        "Certificates": Vec::from_iter(listener.structs("Certificates.member").into_iter().map(|c| c.0)),
        "DefaultActions": [{"Type": "forward", "TargetGroupArn": listener.get(TARGET)}]})
}
